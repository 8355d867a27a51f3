//! A stream of bytes between two hosts, and the messages and files that go over one.

use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf};

use crate::wire::message;

const MAX_MESSAGE_BYTES: u32 = 256 << 20;
const PART_BYTES: usize = 256 << 10;

pub struct Stream {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
}

pub struct Incoming(pub(super) Pin<Box<dyn AsyncRead + Send>>);

/// Dropping it ends this direction.
pub struct Outgoing(pub(super) DuplexStream);

impl Outgoing {
    pub async fn send(&mut self, head: &(impl Serialize + Sync)) -> io::Result<()> {
        self.send_with(head, &[]).await
    }

    pub async fn send_with(
        &mut self,
        head: &(impl Serialize + Sync),
        body: &[u8],
    ) -> io::Result<()> {
        self.send_part(&message::encode(head, body)).await
    }

    /// An empty part follows the last, so that a break cannot pass for the end.
    pub async fn send_content(&mut self, mut content: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut buffer = vec![0; PART_BYTES];
        loop {
            let count = content.read(&mut buffer).await?;
            self.send_part(&buffer[..count]).await?;
            if count == 0 {
                return Ok(());
            }
        }
    }

    async fn send_part(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat()).await
    }
}

/// No method is safe to cancel and call again.
impl Incoming {
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        Ok(self.receive_with().await?.0)
    }

    pub async fn receive_with<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<u8>)> {
        let decoded = message::decode(self.receive_part().await?);
        decoded.map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
    }

    pub async fn receive_content(&mut self, mut output: impl AsyncWrite + Unpin) -> io::Result<()> {
        loop {
            match self.receive_part().await? {
                part if part.is_empty() => return output.flush().await,
                part => output.write_all(&part).await?,
            }
        }
    }

    /// The file has no name, and is on the disk of `folder`. `has_room` is asked before each part.
    pub async fn receive_file(
        &mut self,
        folder: &Path,
        has_room: impl Fn() -> bool,
    ) -> io::Result<File> {
        let mut file = tokio::fs::File::from(tempfile::tempfile_in(folder)?);
        while let part @ [_, ..] = &self.receive_part().await?[..] {
            has_room().then_some(()).ok_or(ErrorKind::StorageFull)?;
            file.write_all(part).await?;
        }
        file.flush().await?;
        let mut file = file.into_std().await;
        file.rewind().map(|()| file)
    }

    /// For a stream on which the other end has no more to say.
    pub async fn closed(&mut self) {
        let _ = tokio::io::copy(&mut self.0, &mut tokio::io::sink()).await;
    }

    /// Of a content, the last is empty.
    pub async fn receive_part(&mut self) -> io::Result<Vec<u8>> {
        let length = self.0.read_u32_le().await?;
        if length > MAX_MESSAGE_BYTES {
            return Err(io::Error::new(ErrorKind::InvalidData, "a message is too large"));
        }
        let mut bytes = vec![0; length as usize];
        self.0.read_exact(&mut bytes).await.map(|_| bytes)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        to: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.incoming.0.as_mut().poll_read(cx, to)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.outgoing.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.outgoing.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.outgoing.0).poll_shutdown(cx)
    }
}
