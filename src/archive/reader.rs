//! Reads an archive, which may be hostile, in one pass and in bounded memory. Every method blocks.
//!
//! Any chunk may be repeated later, so all are kept in unnamed files meanwhile. An error of the
//! kind `InvalidData` is the archive's fault, and one of the kind `FileTooLarge` is a limit.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::Frame;
use crate::chunks::{Codec, Hash, damaged};

/// What a chunk takes in the spool and its index, beyond its data.
const OVERHEAD_BYTES: u64 = 45;

/// `Read` gives the current blob.
pub struct Reader<R> {
    input: BufReader<R>,
    spool: Spool,
    codec: Codec,
    /// Hashes the hashes of the current blob's chunks, until it ends.
    blob: Option<blake3::Hasher>,
    /// How much more the current blob may hold.
    allowance: u64,
    unread: io::Cursor<Vec<u8>>,
    blobs_begun: u64,
    /// After a failure of the stream, nothing more of it makes sense.
    failure: Option<(ErrorKind, String)>,
}

struct Spool {
    frames: File,
    /// Each frame's offset, in 8 bytes.
    offsets: File,
    count: u64,
    room: u64,
}

impl<R: Read> Reader<R> {
    /// It keeps up to `max_bytes` on the disk that has the folder `scratch`.
    pub fn new(input: R, scratch: &Path, max_bytes: u64) -> io::Result<Self> {
        let mut input = BufReader::with_capacity(256 << 10, input);
        super::read_header(&mut input)?;
        let (frames, offsets) = (tempfile::tempfile_in(scratch)?, tempfile::tempfile_in(scratch)?);
        Ok(Self {
            input,
            spool: Spool { frames, offsets, count: 0, room: max_bytes },
            codec: Codec::new()?,
            blob: None,
            allowance: 0,
            unread: Default::default(),
            blobs_begun: 0,
            failure: None,
        })
    }

    /// Moves on to the next blob, of which up to `max_bytes` can be read.
    pub fn next_blob(&mut self, max_bytes: u64) -> io::Result<&mut Self> {
        self.end_blob()?;
        (self.blob, self.allowance) = (Some(Default::default()), max_bytes);
        self.blobs_begun += 1;
        Ok(self)
    }

    pub fn read_blob(&mut self, max_bytes: u64) -> io::Result<Vec<u8>> {
        let mut data = Vec::new();
        self.next_blob(max_bytes)?.read_to_end(&mut data).map(|_| data)
    }

    pub fn blobs_begun(&self) -> u64 {
        self.blobs_begun
    }

    /// Skips the rest of the current blob. Only after this, or after reading it to its end, is it
    /// known to have had the right chunks.
    pub fn end_blob(&mut self) -> io::Result<()> {
        self.unread = Default::default();
        while self.next_chunk()?.is_some() {}
        Ok(())
    }

    pub fn finish(&mut self) -> io::Result<()> {
        self.end_blob()?;
        match Frame::read(&mut self.input)? {
            Frame::End => Ok(()),
            _ => Err(damaged("it has more than it lists")),
        }
    }

    fn next_chunk(&mut self) -> io::Result<Option<(Hash, Vec<u8>)>> {
        if let Some((kind, message)) = &self.failure {
            return Err(io::Error::new(*kind, message.clone()));
        }
        let chunk = self.read_chunk();
        chunk.inspect_err(|error| self.failure = Some((error.kind(), error.to_string())))
    }

    fn read_chunk(&mut self) -> io::Result<Option<(Hash, Vec<u8>)>> {
        let Some(blob) = &mut self.blob else { return Ok(None) };
        let frame = match Frame::read(&mut self.input)? {
            Frame::Repeat(number) => self.spool.get(number)?,
            Frame::Chunk(hash, data) => self.spool.add(hash, data)?,
            other => other,
        };
        match frame {
            Frame::Chunk(hash, data) => {
                blob.update(&hash);
                Ok(Some((hash, data)))
            }
            Frame::EndOfBlob(hash) if blob.finalize() == hash => {
                self.blob = None;
                Ok(None)
            }
            Frame::EndOfBlob(_) => Err(damaged("a part of it does not match its hash")),
            _ => Err(damaged("it has less than it lists")),
        }
    }
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.position() == self.unread.get_ref().len() as u64 {
            let Some((hash, compressed)) = self.next_chunk()? else { return Ok(0) };
            let data = self.codec.expand(&hash, &compressed)?;
            let left = self.allowance.checked_sub(data.len() as u64);
            self.allowance = left.ok_or_else(|| too_large("a part of it is too large"))?;
            self.unread = io::Cursor::new(data.to_vec());
        }
        self.unread.read(buffer)
    }
}

impl Spool {
    fn add(&mut self, hash: Hash, data: Vec<u8>) -> io::Result<Frame> {
        let room = self.room.checked_sub(data.len() as u64 + OVERHEAD_BYTES);
        self.room = room.ok_or_else(|| too_large("it is too large"))?;
        let (offset, frame) = (self.frames.seek(SeekFrom::End(0))?, Frame::Chunk(hash, data));
        frame.write(&mut self.frames)?;
        self.offsets.write_all_at(&offset.to_le_bytes(), 8 * self.count)?;
        self.count += 1;
        Ok(frame)
    }

    fn get(&mut self, number: u64) -> io::Result<Frame> {
        if number >= self.count {
            return Err(damaged("it repeats a chunk that it does not have"));
        }
        let mut offset = [0; 8];
        self.offsets.read_exact_at(&mut offset, 8 * number)?;
        self.frames.seek(SeekFrom::Start(u64::from_le_bytes(offset)))?;
        Frame::read(&mut self.frames)
    }
}

fn too_large(message: &str) -> io::Error {
    io::Error::new(ErrorKind::FileTooLarge, message)
}
