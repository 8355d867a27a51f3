//! Packs: files of compressed chunks, end to end. The index says where each one is.
//!
//! A pack is written once. The space of a chunk that has gone is punched out of it, so no chunk
//! ever moves, and freeing space takes none.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::{Codec, Hash, damaged};

const BUFFER_BYTES: usize = 256 << 10;

/// Where a chunk is.
#[derive(Clone, Copy)]
pub struct Extent {
    pub pack: i64,
    pub start: u64,
    pub length: u32,
}

pub fn path(folder: &Path, pack: i64) -> PathBuf {
    folder.join(format!("{pack:016x}"))
}

pub fn list(folder: &Path) -> io::Result<Vec<i64>> {
    let id = |entry: fs::DirEntry| i64::from_str_radix(entry.file_name().to_str()?, 16).ok();
    Ok(fs::read_dir(folder)?.flatten().filter_map(id).collect())
}

pub struct PackWriter<'a> {
    folder: &'a Path,
    pub id: i64,
    /// Made for the first chunk.
    file: Option<BufWriter<File>>,
    codec: Codec,
    length: u64,
    synced_length: u64,
    max_bytes: u64,
}

impl<'a> PackWriter<'a> {
    /// Beyond `max_bytes`, it fails as if the disk were full.
    pub fn new(folder: &'a Path, max_bytes: u64) -> io::Result<Self> {
        let (id, codec) = (rand::random_range(0..i64::MAX), Codec::new()?);
        Ok(Self { folder, id, file: None, codec, length: 0, synced_length: 0, max_bytes })
    }

    pub fn append(&mut self, data: &[u8]) -> io::Result<Extent> {
        let compressed = self.codec.compress(data)?;
        let extent = Extent { pack: self.id, start: self.length, length: compressed.len() as u32 };
        self.length += compressed.len() as u64;
        if self.length > self.max_bytes {
            return Err(ErrorKind::StorageFull.into());
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                let file = File::create_new(path(self.folder, self.id))?;
                none.insert(BufWriter::with_capacity(BUFFER_BYTES, file))
            }
        };
        file.write_all(compressed).map(|()| extent)
    }

    pub fn sync(&mut self) -> io::Result<()> {
        if let Some(file) = self.file.as_mut().filter(|_| self.synced_length < self.length) {
            file.flush()?;
            file.get_ref().sync_data()?;
            File::open(self.folder)?.sync_all()?;
            self.synced_length = self.length;
        }
        Ok(())
    }
}

pub struct PackReader<'a> {
    folder: &'a Path,
    /// The packs that were used last, the latest at the end.
    open: Vec<(i64, File)>,
    compressed: Vec<u8>,
    codec: Codec,
}

impl<'a> PackReader<'a> {
    const MAX_OPEN: usize = 4;

    pub fn new(folder: &'a Path) -> io::Result<Self> {
        Ok(Self { folder, open: Vec::new(), compressed: Vec::new(), codec: Codec::new()? })
    }

    /// Returns the chunk's data, and the same compressed.
    pub fn read(&mut self, hash: &Hash, extent: Extent) -> io::Result<(&[u8], &[u8])> {
        self.read_compressed(extent).map_err(|error| {
            let pack = path(self.folder, extent.pack);
            if super::is_lost(&error) {
                damaged(format!("cannot read {pack:?}: {error}"))
            } else {
                error
            }
        })?;
        Ok((self.codec.expand(hash, &self.compressed)?, &self.compressed))
    }

    pub fn is_whole(&mut self, hash: &Hash, extent: Extent) -> io::Result<bool> {
        match self.read(hash, extent) {
            Err(error) if error.kind() == ErrorKind::InvalidData => Ok(false),
            read => read.map(|_| true),
        }
    }

    fn read_compressed(&mut self, Extent { pack, start, length }: Extent) -> io::Result<()> {
        let file = match self.open.iter().position(|(id, _)| *id == pack) {
            Some(index) => self.open.remove(index).1,
            None => File::open(path(self.folder, pack))?,
        };
        self.compressed.resize(length as usize, 0);
        file.read_exact_at(&mut self.compressed, start)?;
        if self.open.len() == Self::MAX_OPEN {
            self.open.remove(0);
        }
        self.open.push((pack, file));
        Ok(())
    }
}

/// Frees the gaps between the `live` chunks that hold any of the `dead` offsets. Both are in order.
pub fn trim(path: &Path, live: &[Range<u64>], dead: &[u64]) -> io::Result<()> {
    let file = match File::options().write(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        file => file?,
    };
    if live.is_empty() {
        return fs::remove_file(path);
    }
    let starts = [0].into_iter().chain(live.iter().map(|chunk| chunk.end));
    let ends = live.iter().map(|chunk| chunk.start).chain([file.metadata()?.len()]);
    for (start, end) in starts.zip(ends) {
        if dead.get(dead.partition_point(|&at| at < start)).is_some_and(|&at| at < end) {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            match fallocate(&file, punch, start, end - start) {
                // The space then comes back with the pack's last chunk.
                Err(Errno::OPNOTSUPP) => break,
                punched => punched?,
            }
        }
    }
    Ok(())
}
