//! The file system that holds the state folder.

use std::error::Error;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::Mutex;
use procfs::{Current, Meminfo};

#[derive(Clone)]
pub struct HostDisk {
    checkpoints: PathBuf,
    disks: PathBuf,
    /// Bytes that guests have written, and for which the host has not yet allocated blocks.
    unwritten_bytes: Arc<AtomicU64>,
    /// The least that has been found free of late, in MiB, and when.
    lowest: Arc<Mutex<Option<(u64, Instant)>>>,
}

/// For how long a low reading is remembered.
const RECENTLY: Duration = Duration::from_secs(10);

/// Whether this error, of a system call or of runsc, means that the disk is full.
pub fn is_disk_full(error: &(dyn Error + 'static)) -> bool {
    error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::StorageFull)
        || error.downcast_ref() == Some(&Errno::ENOSPC)
        || error.downcast_ref() == Some(&rustix::io::Errno::NOSPC)
}

impl HostDisk {
    pub(super) fn new(checkpoints: &Path, disks: PathBuf) -> Self {
        Self {
            checkpoints: checkpoints.into(),
            disks,
            unwritten_bytes: Arc::default(),
            lowest: Arc::default(),
        }
    }

    /// The space available for a checkpoint: what is free, less the unwritten bytes.
    pub fn free_mb(&self) -> Result<u64> {
        let (free, mut lowest) = (self.free_mb_at(&self.checkpoints)?, self.lowest.lock());
        lowest.take_if(|(least, at)| free <= *least || at.elapsed() > RECENTLY);
        lowest.get_or_insert((free, Instant::now()));
        Ok(free)
    }

    /// The least that has been free in the last few seconds. The disk pool gives back space as soon
    /// as the disk is full, so by the time that a failure is looked into, it may no longer be.
    pub fn least_free_mb(&self) -> Result<u64> {
        let now = self.free_mb()?;
        Ok(self.lowest.lock().map_or(now, |(least, _)| least))
    }

    pub fn free_mb_at(&self, path: &Path) -> Result<u64> {
        let disk = nix::sys::statvfs::statvfs(path)?;
        let free = disk.blocks_available() * disk.fragment_size();
        Ok(free.saturating_sub(self.unwritten_bytes.load(Ordering::Relaxed)) >> 20)
    }

    /// Returns what is then left for the sandboxes' disks, in MiB.
    pub fn set_unwritten(&self, bytes: u64) -> Result<u64> {
        // Blocks that a guest has only preallocated, or that the host has compressed, will never be
        // written. So the host's dirty pages are an upper bound.
        let memory = (bytes > 0).then(Meminfo::current).transpose()?;
        let unwritten = memory.map_or(0, |memory| memory.dirty + memory.writeback);
        self.unwritten_bytes.store(bytes.min(unwritten), Ordering::Relaxed);
        self.free_mb_at(&self.disks)
    }

    /// Keeps space from everyone else, until the file is dropped or the daemon dies.
    pub fn preallocate(&self, megabytes: u64) -> Result<File> {
        let file = tempfile::tempfile_in(&self.disks)?;
        fallocate(&file, FallocateFlags::empty(), 0, (megabytes << 20) as i64)?;
        Ok(file)
    }
}
