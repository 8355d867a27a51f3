//! Chunks: pieces of data that are cut by their content, named by their hash, and compressed.
//!
//! | File | Job |
//! |---|---|
//! | `chunker` | Where to cut |
//! | `store` | Folders, kept as lists of chunks that they share |
//! | `put` | Adding one |
//! | `stored_file` | Reading them back |
//! | `index` | The store's database |
//! | `pack` | The files that hold its chunks |
//!
//! Damage is always an error of the kind `InvalidData`, and nothing else is.

mod chunker;
mod index;
mod pack;
mod put;
mod store;
mod stored_file;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind};

use zstd::bulk::{Compressor, Decompressor};

pub use chunker::{Chunker, Cut};
pub use store::ChunkStore;
pub use stored_file::StoredFile;

/// BLAKE3, of the data before it is compressed.
pub type Hash = [u8; 32];

/// No chunk is larger, even when compressed.
pub const MAX_BYTES: usize = 1 << 20;
const ZSTD_LEVEL: i32 = 1;

pub fn hash(data: &[u8]) -> Hash {
    blake3::hash(data).into()
}

pub fn damaged(what: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what.into())
}

/// Whether this error of reading a file says that its data is gone.
pub fn is_lost(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof)
        || error.raw_os_error() == Some(libc::EIO)
}

/// Compresses and expands chunks. Each result lasts until the next.
pub struct Codec {
    compressor: Compressor<'static>,
    decompressor: Decompressor<'static>,
    buffer: Vec<u8>,
}

impl Codec {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            compressor: Compressor::new(ZSTD_LEVEL)?,
            decompressor: Decompressor::new()?,
            buffer: Vec::with_capacity(MAX_BYTES),
        })
    }

    pub fn compress(&mut self, data: &[u8]) -> io::Result<&[u8]> {
        self.compressor.compress_to_buffer(data, &mut self.buffer)?;
        Ok(&self.buffer)
    }

    /// The only way to a chunk's data, so that none is used unverified.
    pub fn expand(&mut self, expected: &Hash, compressed: &[u8]) -> io::Result<&[u8]> {
        match self.decompressor.decompress_to_buffer(compressed, &mut self.buffer) {
            Ok(_) if hash(&self.buffer) == *expected => Ok(&self.buffer),
            _ => Err(damaged(format!("chunk {} does not match its hash", hex::encode(expected)))),
        }
    }
}
