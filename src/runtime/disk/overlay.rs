//! The medium of gVisor's overlay: a file system of its own, in a sparse file.
//!
//! Older versions of runsc cannot cap the overlay, but any gives a clean "no space left" when the
//! file system under it is full. That file system is never attached to a folder. It lives for as
//! long as a descriptor refers to it, so there is no mount or loop device to clear up, even after
//! a crash.
//!
//! An ordinary user cannot mount a file system, and gets a plain folder, which newer versions of
//! runsc can cap.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen,
};

use super::loop_device::LoopDevice;
use super::{is_installed, mkfs};
use crate::runtime::paths::InstancePaths;
use crate::runtime::process::Reaper;
use crate::runtime::{InstanceSpec, Resources, blocking, is_root};

/// It holds one file, which means nothing after a reboot: no journal, and few inodes.
const MKFS_OPTIONS: &str = "-q -F -b 4096 -m 0 -N 16 -O ^has_journal,^resize_inode,sparse_super2 \
    -E nodiscard,lazy_itable_init=1,num_backup_sb=0";

/// Needed only while an instance boots. From then on, gVisor's open file keeps it alive.
pub struct Medium {
    /// In the terms of runsc's `--overlay2`.
    pub name: String,
    root: Option<OwnedFd>,
    /// How far the file system exceeds its limit, until [`Medium::remove_slack`].
    slack_bytes: u64,
}

pub fn check_host() -> Result<()> {
    ensure!(
        LoopDevice::is_supported(),
        "disk limits need loop devices; run `modprobe loop` on the host. A container must be \
         privileged, and started after that"
    );
    ensure!(is_installed("mkfs.ext4"), "disk limits need mkfs.ext4; install e2fsprogs");
    Ok(())
}

impl Medium {
    pub async fn create(
        paths: &InstancePaths,
        instance_spec: &InstanceSpec,
        reaper: &Reaper,
    ) -> Result<Self> {
        let (limit, slack_bytes) =
            (instance_spec.resources.disk_mb << 20, instance_spec.disk_slack_bytes);
        if !is_root() {
            // runsc runs in the bundle, whose real path may have characters that the flag forbids.
            let size =
                instance_spec.binaries.options.sized_overlay.then(|| format!(",size={limit}"));
            let name = format!("dir=/proc/self/cwd{}", size.unwrap_or_default());
            return Ok(Self { name, root: None, slack_bytes: 0 });
        }
        let image = paths.disk();
        let file = File::options().read(true).write(true).create_new(true).open(&image)?;
        file.set_len(limit + slack_bytes)?;
        mkfs("mkfs.ext4", MKFS_OPTIONS, &image, reaper).await?;
        let root = blocking(move || mount(&file)).await?;
        let name = format!("dir=/proc/{}/fd/{}", std::process::id(), root.as_raw_fd());
        Ok(Self { name, root: Some(root), slack_bytes })
    }

    /// Fills the slack with a file that is never written and so costs the host nothing.
    pub async fn remove_slack(self) -> Result<()> {
        let Some(root) = self.root.filter(|_| self.slack_bytes > 0) else { return Ok(()) };
        blocking(move || {
            let ballast = File::create(format!("/proc/self/fd/{}/ballast", root.as_raw_fd()))?;
            match fallocate(ballast, FallocateFlags::empty(), 0, self.slack_bytes as i64) {
                Err(Errno::ENOSPC) => Ok(()),
                result => result.context("limiting the sandbox's disk"),
            }
        })
        .await
    }
}

/// What a restore writes can take more blocks than it did before, so a disk that will be anywhere
/// near full has slack until [`Medium::remove_slack`].
pub fn slack_bytes(resources: Resources, incoming: u64) -> u64 {
    if incoming > (resources.disk_mb << 20) / 8 { incoming + (64 << 20) } else { 0 }
}

fn mount(image: &File) -> Result<OwnedFd> {
    let device = LoopDevice::attach(image).context("attaching a loop device")?;
    let context = fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", &device.path)?;
    // `discard` gives the space of deleted files back to the host.
    for flag in ["discard", "nobarrier", "noinit_itable"] {
        fsconfig_set_flag(&context, flag)?;
    }
    fsconfig_create(&context).context("mounting the disk")?;
    Ok(fsmount(
        &context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOSUID,
    )?)
}
