//! Keeps one output stream within fixed bounds, however much is written to it.
//!
//! The first bytes stay in memory. A longer stream also goes to a file, up to a cap or a full
//! disk, and from there on only its latest bytes are kept, and those that a reader has yet to get.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::wire::{OUTPUT_FILE_BYTES, OUTPUT_FOLDER};
const HEAD_BYTES: usize = 64 << 10;
const TAIL_BYTES: usize = 2 << 20;

pub struct Spool {
    path: PathBuf,
    /// Whether it gets a file without being asked to.
    spills: bool,
    /// Nothing from here on is dropped.
    pub keep_from: Option<u64>,
    len: u64,
    head: Vec<u8>,
    file: Option<File>,
    /// How much of the stream's start the file holds.
    saved: u64,
    /// What came after the head and the file, or the end of that.
    tail: VecDeque<u8>,
}

/// Part of a stream: all of it in `start`, or its two ends with a gap between them.
pub struct Excerpt {
    pub start: Vec<u8>,
    pub gap: u64,
    pub end: Vec<u8>,
}

impl Spool {
    pub fn new(name: String, spills: bool) -> Self {
        Self::at(Path::new(OUTPUT_FOLDER).join(name), spills)
    }

    fn at(path: PathBuf, spills: bool) -> Self {
        let (keep_from, len, head, file, saved, tail) = Default::default();
        Self { path, spills, keep_from, len, head, file, saved, tail }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn memory(&self) -> u64 {
        (self.head.len() + self.tail.len()) as u64
    }

    pub fn disk(&self) -> u64 {
        self.saved
    }

    pub fn append(&mut self, bytes: &[u8]) {
        let before = self.len;
        if before as usize + bytes.len() > HEAD_BYTES && self.tail.is_empty() && self.spills {
            self.save();
        }
        self.len += bytes.len() as u64;
        self.head.extend_from_slice(&bytes[..bytes.len().min(HEAD_BYTES - self.head.len())]);
        if self.saved == before {
            self.write(bytes);
        }
        let unkept = &bytes[self.kept_from_start().saturating_sub(before) as usize..];
        let room = self.keep_from.map_or(0, |from| (self.len - from) as usize).max(TAIL_BYTES);
        let unkept = &unkept[unkept.len().saturating_sub(room)..];
        self.tail.drain(..(self.tail.len() + unkept.len()).saturating_sub(room));
        self.tail.extend(unkept);
    }

    /// Makes sure that the stream has a file, and returns its path.
    pub fn save(&mut self) -> Option<&Path> {
        if self.file.is_none() {
            fs::create_dir_all(self.path.parent()?).ok()?;
            self.file = Some(File::create_new(&self.path).ok()?);
            self.write(&self.head.clone());
        }
        Some(&self.path)
    }

    /// The stream from `from` on, with at most `window` bytes from each end.
    pub fn excerpt(&self, from: u64, window: usize) -> Excerpt {
        let window = window as u64;
        let start = self.read(from, self.len.min(from + 2 * window));
        if from + start.len() as u64 == self.len {
            return Excerpt { start, gap: 0, end: Vec::new() };
        }
        let start = start[..start.len().min(window as usize)].to_vec();
        let mut end_at = self.len.saturating_sub(window).max(from + start.len() as u64);
        let mut end = self.read(end_at, self.len);
        if end_at + (end.len() as u64) < self.len {
            end_at = end_at.max(self.tail_start());
            end = self.read(end_at, self.len);
        }
        Excerpt { gap: end_at - from - start.len() as u64, start, end }
    }

    /// The offset of the first byte that is kept, from `from` on.
    pub fn first_kept(&self, from: u64) -> u64 {
        let is_there = from < self.head.len() as u64
            || !self.read(from, self.saved.clamp(from, from + 1)).is_empty();
        if is_there { from } else { from.max(self.tail_start()) }
    }

    fn kept_from_start(&self) -> u64 {
        self.saved.max(self.head.len() as u64)
    }

    fn tail_start(&self) -> u64 {
        self.len - self.tail.len() as u64
    }

    fn write(&mut self, bytes: &[u8]) {
        let Some(file) = &self.file else { return };
        let bytes = &bytes[..bytes.len().min((OUTPUT_FILE_BYTES - self.saved) as usize)];
        if file.write_all_at(bytes, self.saved).is_ok() {
            self.saved += bytes.len() as u64;
        }
    }

    /// As much of the range as is kept without a break, from its start.
    pub fn read(&self, from: u64, to: u64) -> Vec<u8> {
        let mut bytes = Vec::new();
        let at = |bytes: &Vec<u8>| from + bytes.len() as u64;
        bytes.extend(
            self.head.get(from as usize..self.head.len().min(to as usize)).unwrap_or_default(),
        );
        if let Some(file) = &self.file {
            let mut part = vec![0; self.saved.min(to).saturating_sub(at(&bytes)) as usize];
            // Users can shorten the file; what they removed becomes part of the gap.
            if file.read_exact_at(&mut part, at(&bytes)).is_ok() {
                bytes.append(&mut part);
            }
        }
        if let Some(skip) = at(&bytes).checked_sub(self.tail_start()) {
            let (mut skip, mut wanted) = (skip as usize, (to - at(&bytes)) as usize);
            for part in <[_; 2]>::from(self.tail.as_slices()) {
                let rest = &part[skip.min(part.len())..];
                bytes.extend_from_slice(&rest[..wanted.min(rest.len())]);
                (skip, wanted) =
                    (skip.saturating_sub(part.len()), wanted.saturating_sub(rest.len()));
            }
        }
        bytes
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        if self.file.is_some() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::util::testing::seeded;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, ..seeded() })]

        #[test]
        fn an_excerpt_is_the_two_true_ends_of_the_stream(
            writes in prop::collection::vec(prop_oneof![0..99usize, 0..900_000usize], 0..8),
            has_disk: bool,
            from in 0.0..1.0f64,
            window in 1..400_000usize,
        ) {
            let folder = tempfile::tempdir().unwrap();
            let folder = if has_disk { folder.path() } else { Path::new("/dev/null") };
            let mut spool = Spool::at(folder.join("out"), true);
            let mut stream = Vec::new();
            for length in writes {
                let start = stream.len();
                stream.extend((start..start + length).map(|n| (n % 251) as u8));
                spool.append(&stream[start..]);
            }
            let wanted = &stream[(stream.len() as f64 * from) as usize..];
            let excerpt = spool.excerpt((stream.len() - wanted.len()) as u64, window);

            prop_assert!(wanted.starts_with(&excerpt.start) && wanted.ends_with(&excerpt.end));
            prop_assert_eq!(excerpt.start.len() + excerpt.gap as usize + excerpt.end.len(), wanted.len());
            prop_assert!(excerpt.gap == 0 || excerpt.end.len() == window);
            prop_assert!(!has_disk || excerpt.gap == 0 || excerpt.start.len() == window);
            prop_assert!(spool.memory() <= (HEAD_BYTES + TAIL_BYTES) as u64);
        }
    }
}
