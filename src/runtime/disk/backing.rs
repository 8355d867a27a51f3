//! Guards an overlay's medium against the host's disk filling up.
//!
//! The medium is a sparse file, so its file system accepts writes for which the host may have
//! no room. That shows only when the kernel writes them back, and the data is then lost without a
//! word to the guest. So the daemon counts the unwritten bytes, closes the disk to new data before
//! the host is full, and detects any writes that were lost.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use nix::sys::stat::{major, minor};

use super::loop_device::BLOCK_BYTES;

pub struct Backing {
    overlay: File,
    image: PathBuf,
    /// ext4's sysfs setting for the blocks that no new write may use, not even root's. Writes that
    /// it has already accepted still get their blocks.
    reserve: PathBuf,
    /// The reserve while the disk is open. While it is closed, the reserve is `all_blocks`.
    usual_reserve: u64,
    all_blocks: u64,
    closed: AtomicBool,
    damaged: AtomicBool,
    unreported: AtomicBool,
}

impl Backing {
    /// None for an overlay that lies on the host's own file system, where a write fails at once if
    /// there is no space.
    pub(super) fn of(overlay: &File, image: PathBuf) -> Result<Option<Self>> {
        let Ok(meta) = image.metadata() else { return Ok(None) };
        let overlay = File::open(format!("/proc/self/fd/{}", overlay.as_raw_fd()))?;
        let device = overlay.metadata()?.dev();
        let device = fs::read_link(format!("/sys/dev/block/{}:{}", major(device), minor(device)));
        let name = device.unwrap_or_default().file_name().unwrap_or_default().to_owned();
        let reserve = PathBuf::from_iter(["/sys/fs/ext4".into(), name, "reserved_clusters".into()]);
        let usual_reserve = (meta.len() / u64::from(BLOCK_BYTES) / 50).min(4096);
        let all_blocks = nix::sys::statvfs::fstatvfs(&overlay)?.blocks();
        // An earlier daemon may have closed it.
        let reserved = fs::read_to_string(&reserve).unwrap_or_default();
        let closed = (reserved.trim().parse() == Ok(all_blocks)).into();
        Ok(Some(Self {
            overlay,
            image,
            reserve,
            usual_reserve,
            all_blocks,
            closed,
            damaged: false.into(),
            unreported: false.into(),
        }))
    }

    /// What the disk holds beyond what the host has given it.
    pub fn unwritten_bytes(&self) -> u64 {
        let bytes = |meta: std::io::Result<fs::Metadata>| meta.map_or(0, |it| it.blocks() * 512);
        bytes(self.overlay.metadata()).saturating_sub(bytes(self.image.metadata()))
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    /// While it is closed, a write that needs a new block fails with "no space left".
    pub fn set_closed(&self, closed: bool) -> Result<()> {
        if self.is_closed() != closed {
            let reserved = if closed { self.all_blocks } else { self.usual_reserve };
            fs::write(&self.reserve, reserved.to_string())
                .with_context(|| format!("writing {:?}", self.reserve))?;
            self.closed.store(closed, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Writes what the kernel would otherwise keep in memory for half a minute, and waits for that.
    pub fn write_back(&self) {
        // Only `syncfs` reports lost metadata. It also repeats errors that are already known.
        if nix::unistd::syncfs(&self.overlay).is_err()
            && !self.damaged.swap(true, Ordering::Relaxed)
        {
            self.unreported.store(true, Ordering::Relaxed);
        }
    }

    /// Whether writing back has failed since the last time that this was asked.
    pub fn has_lost_writes(&self) -> bool {
        // Beyond the file's end there is nothing to wait for, and an error is still reported.
        let (fd, beyond) = (self.overlay.as_raw_fd(), 1 << 60);
        // SAFETY: the call takes only numbers.
        let lost =
            unsafe { libc::sync_file_range(fd, beyond, 0, libc::SYNC_FILE_RANGE_WAIT_BEFORE) } != 0;
        self.damaged.fetch_or(lost, Ordering::Relaxed);
        self.unreported.swap(false, Ordering::Relaxed) || lost
    }

    /// gVisor can die of reading what was lost, or fail to save it.
    pub fn is_damaged(&self) -> bool {
        self.damaged.load(Ordering::Relaxed)
    }
}
