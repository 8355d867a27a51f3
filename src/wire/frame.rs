//! Frames: how messages share one byte stream.
//!
//! A message is cut into frames that interleave with those of other messages, so a large one
//! never holds up a small one.
//!
//! | Bytes | Field (little-endian) |
//! |---|---|
//! | 1 | magic |
//! | 1 | flags |
//! | 4 | payload length |
//! | 8 | session |
//! | 4 | request id |
//! | 4 | CRC-32 of the fields above and the payload |
//!
//! The FIFOs outlive a daemon, which may die halfway through a frame in either direction. Its
//! successor writes [`padding`], which completes any torn frame so that it fails its checksum,
//! picks a random session, and ignores all that it reads until that session comes back.

use super::RequestId;

const MAGIC: u8 = 0xC5;
const HEADER: usize = 22;
const CHECKSUM_AT: usize = 18;
const MAX_PAYLOAD: usize = 64 << 10;
const MAX_BATCH: usize = 4 * MAX_PAYLOAD;
const MORE: u8 = 1;
const BUSY: u8 = 2;

/// The size of the largest frame.
pub const MAX_FRAME: usize = HEADER + MAX_PAYLOAD;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub session: u64,
    /// Zero in a frame that only carries `busy`.
    pub id: RequestId,
    /// The message continues in a later frame.
    pub more: bool,
    /// From the guest agent: a job is live, so the sandbox must not be paused.
    pub busy: bool,
}

#[derive(Debug, PartialEq)]
pub struct Frame<Bytes> {
    pub header: Header,
    pub payload: Bytes,
}

/// Cuts a message into batches, each with its `more` flag. A batch is written at once, as a few
/// frames.
pub fn split(message: &[u8]) -> impl Iterator<Item = (&[u8], bool)> {
    let count = message.len().div_ceil(MAX_BATCH);
    message.chunks(MAX_BATCH).enumerate().map(move |(index, part)| (part, index + 1 < count))
}

/// Encodes a batch as frames. An empty batch still gives one frame.
pub fn encode(header: Header, batch: &[u8]) -> Vec<u8> {
    let count = batch.len().div_ceil(MAX_PAYLOAD).max(1);
    let mut bytes = Vec::with_capacity(count * HEADER + batch.len());
    for index in 0..count {
        let payload = &batch[index * MAX_PAYLOAD..batch.len().min((index + 1) * MAX_PAYLOAD)];
        let (start, more) = (bytes.len(), header.more || index + 1 < count);
        bytes.extend([MAGIC, u8::from(more) * MORE + u8::from(header.busy) * BUSY]);
        bytes.extend((payload.len() as u32).to_le_bytes());
        bytes.extend(header.session.to_le_bytes());
        bytes.extend(header.id.to_le_bytes());
        bytes.extend(checksum(&bytes[start..], payload).to_le_bytes());
        bytes.extend_from_slice(payload);
    }
    bytes
}

/// What a daemon writes before its first frame.
pub fn padding() -> Vec<u8> {
    vec![0; MAX_FRAME]
}

fn checksum(fields: &[u8], payload: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(fields);
    hasher.update(payload);
    hasher.finalize()
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("the slice has N bytes")
}

/// Finds frames in a byte stream, and skips whatever else it holds.
#[derive(Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    start: usize,
    session: Option<u64>,
    skipped: u64,
}

impl Decoder {
    /// A decoder that may start in the middle of a frame, and so trusts one session only.
    pub fn for_session(session: u64) -> Self {
        Self { session: Some(session), ..Self::default() }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.drain(..self.start);
        self.start = 0;
        self.buffer.extend_from_slice(bytes);
    }

    /// How many bytes so far were not part of a frame.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    pub fn next_frame(&mut self) -> Option<Frame<&[u8]>> {
        loop {
            let bytes = &self.buffer[self.start..];
            if bytes.is_empty() {
                // An idle sandbox should not hold on to a transfer's buffer.
                (self.buffer, self.start) = (Vec::new(), 0);
                return None;
            }
            let fields = bytes.get(..HEADER)?;
            let length = u32::from_le_bytes(field(fields, 2)) as usize;
            let header = Header {
                session: u64::from_le_bytes(field(fields, 6)),
                id: u32::from_le_bytes(field(fields, 14)),
                more: fields[1] & MORE != 0,
                busy: fields[1] & BUSY != 0,
            };
            let foreign = self.session.is_some_and(|session| session != header.session);
            if fields[0] != MAGIC || length > MAX_PAYLOAD || foreign {
                let noise = memchr::memchr(MAGIC, &bytes[1..]).map_or(bytes.len(), |at| at + 1);
                self.start += noise;
                self.skipped += noise as u64;
                continue;
            }
            let payload = bytes.get(HEADER..HEADER + length)?;
            // A torn frame is skipped whole: its payload is a user's data and may look like frames.
            self.start += HEADER + length;
            if checksum(&fields[..CHECKSUM_AT], payload).to_le_bytes() == field(fields, CHECKSUM_AT)
            {
                return Some(Frame {
                    header,
                    payload: &self.buffer[self.start - length..self.start],
                });
            }
            self.skipped += (HEADER + length) as u64;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::util::testing::seeded;

    fn header(session: u64) -> Header {
        Header { session, id: 7, more: false, busy: true }
    }

    fn decode(mut decoder: Decoder, stream: &[u8], step: usize) -> Vec<Frame<Vec<u8>>> {
        let mut frames = Vec::new();
        for part in stream.chunks(step) {
            decoder.feed(part);
            while let Some(Frame { header, payload }) = decoder.next_frame() {
                frames.push(Frame { header, payload: payload.to_vec() });
            }
        }
        frames
    }

    /// A frame of session 1 whose payload holds a well-formed frame of session 9.
    fn frame_with_a_decoy() -> Vec<u8> {
        encode(header(1), &[&encode(header(9), b"decoy")[..], b"and more"].concat())
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_message_survives_any_read_size(length in 1..200_000usize, step in 1..70_000usize) {
            let message: Vec<u8> = (0..length).map(|n| (n % 251) as u8).collect();
            let stream: Vec<u8> = split(&message)
                .flat_map(|(part, more)| encode(Header { more, ..header(1) }, part))
                .collect();
            let frames = decode(Decoder::default(), &stream, step);
            prop_assert_eq!(frames.iter().position(|f| !f.header.more), Some(frames.len() - 1));
            prop_assert!(frames.into_iter().flat_map(|f| f.payload).eq(message));
        }
    }

    #[test]
    fn the_agent_recovers_from_a_frame_torn_at_any_byte() {
        let torn = frame_with_a_decoy();
        for cut in 0..torn.len() {
            let stream = [&torn[..cut], &padding(), &encode(header(2), b"hello")].concat();
            let hello = Frame { header: header(2), payload: b"hello".to_vec() };
            assert_eq!(decode(Decoder::default(), &stream, 4096), [hello]);
        }
    }

    #[test]
    fn the_daemon_can_start_reading_at_any_byte() {
        let old = frame_with_a_decoy();
        for cut in 0..old.len() {
            let stream = [&old[cut..], &encode(header(2), b"hello")].concat();
            let hello = Frame { header: header(2), payload: b"hello".to_vec() };
            assert_eq!(decode(Decoder::for_session(2), &stream, 5), [hello]);
        }
    }
}
