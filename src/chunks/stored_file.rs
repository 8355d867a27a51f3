//! Reads a file back from the chunk store. Every method that can fail blocks.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use super::index::Chunk;
use super::pack::PackReader;
use super::{ChunkStore, Hash};

const MAX_UNPACK_THREADS: usize = 4;

pub struct StoredFile<'a> {
    pub(super) store: &'a ChunkStore,
    pub(super) chunks: Vec<Chunk>,
}

impl StoredFile<'_> {
    pub fn hashes(&self) -> impl Iterator<Item = &Hash> {
        self.chunks.iter().map(|chunk| &chunk.hash)
    }

    /// Returns a function that gives the compressed data of the chunk at an index, verified.
    pub fn compressed(&self) -> io::Result<impl FnMut(usize) -> io::Result<Vec<u8>>> {
        let mut reader = PackReader::new(&self.store.packs)?;
        Ok(move |index: usize| Ok(self.read(&mut reader, &self.chunks[index])?.1.to_vec()))
    }

    pub fn read_all(&self) -> io::Result<Vec<u8>> {
        let (mut reader, mut data) = (PackReader::new(&self.store.packs)?, Vec::new());
        for chunk in &self.chunks {
            data.extend_from_slice(self.read(&mut reader, chunk)?.0);
        }
        Ok(data)
    }

    /// Fills an empty file, on several cores. Zeros become holes.
    pub fn unpack(&self, file: &File) -> io::Result<()> {
        let size = |chunks: &[Chunk]| chunks.iter().map(|it| u64::from(it.size)).sum::<u64>();
        let threads = std::thread::available_parallelism()?.get().min(MAX_UNPACK_THREADS);
        let write = |chunks: &[Chunk], mut offset: u64| {
            let mut reader = PackReader::new(&self.store.packs)?;
            for chunk in chunks {
                let data = self.read(&mut reader, chunk)?.0;
                if data.iter().any(|&byte| byte != 0) {
                    file.write_all_at(data, offset)?;
                }
                offset += data.len() as u64;
            }
            io::Result::Ok(())
        };
        file.set_len(size(&self.chunks))?;
        std::thread::scope(|scope| {
            let (mut workers, mut offset) = (Vec::new(), 0);
            for part in self.chunks.chunks(self.chunks.len().div_ceil(threads).max(1)) {
                let worker = std::thread::Builder::new();
                workers.push(worker.spawn_scoped(scope, move || write(part, offset))?);
                offset += size(part);
            }
            let panicked = |_| Err(io::Error::other("unpacking panicked"));
            workers.into_iter().try_for_each(|worker| worker.join().unwrap_or_else(panicked))
        })
    }

    /// A chunk that is found to be damaged is shared no further. The next folder that has its data
    /// mends it.
    fn read<'r>(
        &self,
        reader: &'r mut PackReader,
        chunk: &Chunk,
    ) -> io::Result<(&'r [u8], &'r [u8])> {
        reader.read(&chunk.hash, chunk.extent).inspect_err(|error| {
            if error.kind() == ErrorKind::InvalidData {
                let _ = self.store.writer.lock().set_damaged(chunk, true);
            }
        })
    }
}
