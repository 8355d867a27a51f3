//! A small file system for a state folder, which a test may fill.

use std::fs::File;
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, fallocate};
use nix::mount::{MntFlags, umount2};
use nix::sched::{CloneFlags, unshare};

pub struct StateDisk(PathBuf);

impl StateDisk {
    /// Only this thread and what it starts see the mount.
    pub fn mount(state: &Path, megabytes: u64) -> Self {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        super::shell(&format!(
            "mount --make-rslave /; cd {state:?}/..; truncate -s {megabytes}M disk
            mkfs.ext4 -q -m 0 disk; mount -o loop disk state; rm disk"
        ));
        Self(state.into())
    }

    pub fn free_mb(&self) -> u64 {
        let disk = nix::sys::statvfs::statvfs(&self.0).unwrap();
        (disk.blocks_available() * disk.fragment_size()) >> 20
    }

    /// Takes all but this much at a stroke, until the file is dropped.
    pub fn fill(&self, leave_mb: u64) -> File {
        let file = tempfile::tempfile_in(&self.0).unwrap();
        self.top_up(&file, leave_mb);
        file
    }

    /// Takes what has come free since.
    pub fn top_up(&self, filler: &File, leave_mb: u64) {
        let more = (self.free_mb() + u64::from(leave_mb == 0)).saturating_sub(leave_mb) << 20;
        let end = filler.metadata().unwrap().len();
        let _takes_what_it_can =
            fallocate(filler, FallocateFlags::empty(), end as i64, more as i64);
    }
}

impl Drop for StateDisk {
    fn drop(&mut self) {
        umount2(&self.0, MntFlags::MNT_DETACH).unwrap();
    }
}
