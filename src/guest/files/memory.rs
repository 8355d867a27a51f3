//! Estimates the memory that files take, to explain why a sandbox has run out.
//!
//! gVisor keeps a record in memory of each file in its overlay, and all of a file in
//! `/dev`. It counts neither, so the folders that have changed since the boot are searched.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use walkdir::{DirEntry, WalkDir};

use crate::guest::environment;
use crate::wire::{FileMemory, QUOTA_DIR};

const BYTES_PER_FILE: u64 = 2 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);
/// Deeper folders count towards the one above them, which bounds the tally.
const DEPTH_NAMED: usize = 4;

pub fn estimate(booted: SystemTime) -> FileMemory {
    let (home, started) = (environment::workdir(), Instant::now());
    let booted = booted.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    let is_searched = |entry: &DirEntry| {
        let path = entry.path();
        let has_changed = || entry.metadata().is_ok_and(|meta| meta.ctime() as u64 >= booted);
        !entry.file_type().is_dir()
            || !["/proc", "/sys"].map(Path::new).contains(&path)
                && (home.starts_with(path) || path.starts_with("/dev") || has_changed())
    };
    // Only host storage has a quota.
    let entries =
        WalkDir::new(if Path::new(QUOTA_DIR).join("referenced").exists() { "/dev" } else { "/" })
            .into_iter()
            .filter_entry(is_searched)
            .flatten();

    let (mut total, mut folders) = (FileMemory::default(), BTreeMap::<PathBuf, u64>::new());
    for entry in entries.take_while(|_| started.elapsed() < TIMEOUT) {
        let in_memory = entry.path().starts_with("/dev").then(|| entry.metadata().ok()).flatten();
        let bytes = BYTES_PER_FILE + in_memory.map_or(0, |meta| meta.blocks() * 512);
        (total.bytes, total.file_count) = (total.bytes + bytes, total.file_count + 1);
        for folder in entry
            .path()
            .ancestors()
            .skip((entry.path().iter().count() - 1).saturating_sub(DEPTH_NAMED).max(1))
        {
            *folders.entry(folder.into()).or_default() += bytes;
        }
    }
    let innermost = folders.iter().rfind(|&(_, &bytes)| bytes > total.bytes / 2);
    FileMemory {
        folder: innermost.map_or("/".into(), |(folder, _)| folder.display().to_string()),
        ..total
    }
}
