//! Carries a WebSocket, and masks the messages that come to the guest.
//!
//! A value may span the frames of a message, so those are cut anew.

use std::io;

use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::mask::{Masker, Patterns};

const IS_FINAL: u8 = 0x80;
/// An extension's bits, and in the next byte a mask's. Each would hide the payload.
const EXTENSIONS: u8 = 0x70;
const IS_MASKED: u8 = 0x80;
const OPCODE: u8 = 0x0f;
const IS_CONTROL: u8 = 0x08;
const PIECE_BYTES: u64 = 32 << 10;

pub async fn carry(guest: Upgraded, server: Upgraded, patterns: Patterns) -> io::Result<()> {
    let (mut from_guest, to_guest) = tokio::io::split(TokioIo::new(guest));
    let (from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
    tokio::select! {
        sent = tokio::io::copy(&mut from_guest, &mut to_server) => sent.map(drop),
        received = mask_frames(BufReader::new(from_server), to_guest, patterns) => received,
    }
}

async fn mask_frames(
    mut input: impl AsyncRead + Unpin,
    mut output: impl AsyncWrite + Unpin,
    patterns: Patterns,
) -> io::Result<()> {
    let mut message = Masker::new(patterns.clone());
    while let Ok(first) = input.read_u8().await {
        let mut left = match input.read_u8().await? {
            second if second & IS_MASKED != 0 || first & EXTENSIONS != 0 => {
                return Err(io::ErrorKind::InvalidData.into());
            }
            126 => input.read_u16().await?.into(),
            127 => input.read_u64().await?,
            length => length.into(),
        };
        // A control frame may come in the middle of a message.
        let (mut opcode, mut control) = (first & OPCODE, Masker::new(patterns.clone()));
        let masker = if opcode & IS_CONTROL == 0 { &mut message } else { &mut control };
        loop {
            let mut piece = vec![0; left.min(PIECE_BYTES) as usize];
            left -= input.read_exact(&mut piece).await? as u64;
            let (mut payload, is_final) = (masker.push(&piece), left == 0 && first & IS_FINAL != 0);
            if is_final {
                payload.extend(masker.finish());
            }
            let first = std::mem::take(&mut opcode) | if is_final { IS_FINAL } else { 0 };
            output.write_all(&frame(first, &payload)).await?;
            if left == 0 {
                break output.flush().await?;
            }
        }
    }
    output.shutdown().await
}

fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
    let length = match payload.len() {
        length @ ..126 => vec![length as u8],
        length @ ..=0xffff => [&[126][..], &(length as u16).to_be_bytes()].concat(),
        length => [&[127][..], &(length as u64).to_be_bytes()].concat(),
    };
    [&[first][..], &length, payload].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_value_that_spans_frames_is_masked_and_a_ping_between_them_passes() {
        let sent = [frame(1, b"is top-"), frame(0x89, b"ping"), frame(0x80, b"secret!")].concat();
        let (mut got, patterns) = (Vec::new(), Patterns::of(["top-secret"].into_iter()));
        mask_frames(&sent[..], &mut got, patterns).await.unwrap();
        let meant = [frame(1, b""), frame(0x89, b"ping"), frame(0x80, b"is **********!")];
        assert_eq!(got, meant.concat());
    }
}
