//! What must hold of frames and messages, whatever the bytes.

use super::frame::{self, Decoder, Header};
use super::{AgentRequest, Drained, Exported, Listing, LiveJob, Refusal, Report, message};

pub fn frames(data: &[u8]) {
    let Some((&step, data)) = data.split_first() else { return };
    let header = Header { session: 0x5e55_1011_5e55_1011, id: 7, more: false, busy: step % 2 == 1 };
    assert_eq!(decode(data, usize::from(step) + 1), decode(data, usize::MAX));

    // After anything at all, the padding brings the stream back into step.
    let resumed = [data, &frame::padding(), &frame::encode(header, data)].concat();
    let tail = &data[data.len().saturating_sub(1) & !0xffff..];
    assert_eq!(decode(&resumed, 1 << 14).pop(), Some((header, tail.to_vec())));

    type Answer<T> = Result<T, Refusal>;
    let message = [&(data.len() as u32).to_le_bytes(), data].concat();
    for bytes in [data, &message] {
        survives::<AgentRequest>(bytes);
        survives::<Answer<Report>>(bytes);
        survives::<Answer<Drained>>(bytes);
        survives::<Answer<Listing>>(bytes);
        survives::<Answer<Option<Exported>>>(bytes);
        survives::<Answer<Vec<LiveJob>>>(bytes);
    }
}

fn decode(stream: &[u8], step: usize) -> Vec<(Header, Vec<u8>)> {
    let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
    for part in stream.chunks(step) {
        decoder.feed(part);
        while let Some(frame) = decoder.next_frame() {
            frames.push((frame.header, frame.payload.to_vec()));
        }
    }
    frames
}

/// A message that can be read can be sent on, and is then the same.
fn survives<T: serde::Serialize + serde::de::DeserializeOwned>(bytes: &[u8]) {
    if let Ok((head, body)) = message::decode::<T>(bytes.to_vec()) {
        let sent = message::encode(&head, &body);
        let (head, body) = message::decode::<T>(sent.clone()).unwrap();
        assert_eq!(message::encode(&head, &body), sent);
    }
}
