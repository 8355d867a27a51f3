//! The file system that holds the state folder.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use nix::fcntl::{FallocateFlags, fallocate};

use crate::procfs;

#[derive(Clone)]
pub struct HostDisk {
    checkpoints: PathBuf,
    disks: PathBuf,
    /// What guests have written that has no place on the host yet.
    owed_bytes: Arc<AtomicU64>,
}

impl HostDisk {
    pub(super) fn new(checkpoints: &Path, disks: PathBuf) -> Self {
        Self { checkpoints: checkpoints.into(), disks, owed_bytes: Arc::default() }
    }

    /// What is free and not owed, for a checkpoint.
    pub fn free_mb(&self) -> Result<u64> {
        self.free_mb_at(&self.checkpoints)
    }

    pub fn free_mb_at(&self, path: &Path) -> Result<u64> {
        let disk = nix::sys::statvfs::statvfs(path)?;
        let free = disk.blocks_available() * disk.fragment_size();
        Ok(free.saturating_sub(self.owed_bytes.load(Ordering::Relaxed)) >> 20)
    }

    /// Returns what is then left for the sandboxes' disks, in MiB.
    pub fn owe(&self, bytes: u64) -> Result<u64> {
        // Blocks that a guest has only set aside, or that the host has compressed, are not coming.
        let memory = if bytes > 0 { fs::read_to_string("/proc/meminfo")? } else { String::new() };
        let unwritten = ["Dirty", "Writeback"].iter().filter_map(|it| procfs::bytes(&memory, it));
        self.owed_bytes.store(bytes.min(unwritten.sum()), Ordering::Relaxed);
        self.free_mb_at(&self.disks)
    }

    /// Keeps space from everyone else, until the file is dropped or the daemon dies.
    pub fn set_aside(&self, megabytes: u64) -> Result<File> {
        let file = tempfile::tempfile_in(&self.disks)?;
        fallocate(&file, FallocateFlags::empty(), 0, (megabytes << 20) as i64)?;
        Ok(file)
    }
}
