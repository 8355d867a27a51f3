//! Writes an archive, in which each chunk comes once. Every method blocks.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};

use super::Frame;
use crate::chunks::{self, Chunker, Codec, Cut, Hash, StoredFile};

/// Where an archive's frames go.
pub trait Output {
    /// Adds a chunk by its hash alone, if the data is there already. Returns whether it has.
    fn reuse(&mut self, _: &Hash) -> io::Result<bool> {
        Ok(false)
    }

    fn add(&mut self, frame: &Frame) -> io::Result<()>;
}

impl<W: Write> Output for BufWriter<W> {
    fn add(&mut self, frame: &Frame) -> io::Result<()> {
        frame.write(self)?;
        // So that an output which has gone is noticed before any more work is done for it.
        if matches!(frame, Frame::EndOfBlob(_) | Frame::End) { self.flush() } else { Ok(()) }
    }
}

pub struct Writer<O> {
    output: O,
    /// Each chunk's number.
    sent: HashMap<Hash, u64>,
    codec: Codec,
    blob: blake3::Hasher,
}

impl<W: Write> Writer<BufWriter<W>> {
    pub fn new(output: W) -> io::Result<Self> {
        let mut output = BufWriter::with_capacity(256 << 10, output);
        super::write_header(&mut output)?;
        Self::to(output)
    }
}

impl<O: Output> Writer<O> {
    pub fn to(output: O) -> io::Result<Self> {
        Ok(Self { output, sent: HashMap::new(), codec: Codec::new()?, blob: Default::default() })
    }

    /// Adds what `fill` writes. If that fails or is over `max_bytes`, the blob just ends early, and
    /// the archive can go on. The outer error is the output's.
    pub fn blob<T, E: From<io::Error>>(
        &mut self,
        cut: Cut,
        max_bytes: u64,
        fill: impl FnOnce(&mut (dyn Write + Send)) -> Result<T, E>,
    ) -> io::Result<Result<T, E>>
    where
        O: Send,
    {
        let (mut left, mut is_over) = (max_bytes, false);
        let mut chunker = Chunker::new(cut, |data: &[u8]| {
            is_over |= data.len() as u64 > left;
            if is_over {
                return Err(io::Error::new(
                    io::ErrorKind::FileTooLarge,
                    "it is too large to export",
                ));
            }
            left -= data.len() as u64;
            self.chunk(chunks::hash(data), |codec| Ok(codec.compress(data)?.to_vec()))?
        });
        let filled = fill(&mut chunker);
        let filled = match chunker.finish() {
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Err(error.into()),
            finished => finished.map(|()| filled)?,
        };
        self.end_blob().map(|()| filled)
    }

    /// The same for a file that is in chunks already.
    pub fn stored_blob(&mut self, file: &StoredFile) -> io::Result<io::Result<()>> {
        let (mut read, mut filled) = (file.compressed()?, Ok(()));
        for (index, hash) in file.hashes().enumerate() {
            filled = self.chunk(*hash, |_| read(index))?;
            if filled.is_err() {
                break;
            }
        }
        self.end_blob().map(|()| filled)
    }

    pub fn json(&mut self, value: &impl serde::Serialize, max_bytes: u64) -> io::Result<()>
    where
        O: Send,
    {
        self.blob(Cut::Bytes, max_bytes, |output| Ok(serde_json::to_writer(output, value)?))?
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.output.add(&Frame::End)
    }

    fn chunk(
        &mut self,
        hash: Hash,
        compressed: impl FnOnce(&mut Codec) -> io::Result<Vec<u8>>,
    ) -> io::Result<io::Result<()>> {
        match self.sent.get(&hash) {
            Some(&number) => self.output.add(&Frame::Repeat(number))?,
            None if self.output.reuse(&hash)? => {}
            None => match compressed(&mut self.codec) {
                Ok(data) => self.output.add(&Frame::Chunk(hash, data))?,
                Err(error) => return Ok(Err(error)),
            },
        }
        let number = self.sent.len() as u64;
        self.sent.entry(hash).or_insert(number);
        self.blob.update(&hash);
        Ok(Ok(()))
    }

    fn end_blob(&mut self) -> io::Result<()> {
        let hash = std::mem::take(&mut self.blob).finalize();
        self.output.add(&Frame::EndOfBlob(hash.into()))
    }
}
