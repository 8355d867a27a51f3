//! A sandbox's disk: a file system of its own, in a sparse file, for gVisor's overlay.
//!
//! Older versions of runsc cannot cap the overlay, but any gives a clean "no space left" when the
//! file system under it is full. That file system is never attached to a folder. It lives for as
//! long as a descriptor refers to it, so there is no mount or loop device to clear up, even after
//! a crash.
//!
//! An ordinary user cannot mount a file system, and gets a plain folder, which newer versions of
//! runsc can cap.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, loop_config,
};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen,
};

use super::paths::InstancePaths;
use super::process::Reaper;
use super::{InstanceSpec, Resources, SYSTEM_PATH, blocking, is_root};

pub const BLOCK_BYTES: u32 = 4096;
const LOOP_CONTROL: &str = "/dev/loop-control";

/// Needed only while an instance boots. From then on, gVisor's open file keeps it alive.
pub struct Disk {
    /// The medium, in the terms of runsc's `--overlay2`.
    pub medium: String,
    root: Option<OwnedFd>,
    /// How far the file system exceeds its limit, until [`Disk::remove_slack`].
    slack_bytes: u64,
}

impl Disk {
    pub fn check_host() -> Result<()> {
        ensure!(
            Path::new(LOOP_CONTROL).exists(),
            "disk limits need loop devices; run `modprobe loop` on the host. A container must be \
             privileged, and started after that"
        );
        let found =
            std::env::split_paths(SYSTEM_PATH).any(|folder| folder.join("mkfs.ext4").exists());
        ensure!(found, "disk limits need mkfs.ext4; install e2fsprogs");
        Ok(())
    }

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
            let medium = format!("dir=/proc/self/cwd{}", size.unwrap_or_default());
            return Ok(Self { medium, root: None, slack_bytes: 0 });
        }
        let image = paths.disk();
        let file = File::options().read(true).write(true).create_new(true).open(&image)?;
        file.set_len(limit + slack_bytes)?;
        // It holds one file, which means nothing after a reboot: no journal, and few inodes.
        let mut mkfs = Command::new("mkfs.ext4");
        mkfs.env_clear()
            .env("PATH", SYSTEM_PATH)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        mkfs.args([
            "-q",
            "-F",
            "-b",
            "4096",
            "-m",
            "0",
            "-N",
            "16",
            "-O",
            "^has_journal,^resize_inode,sparse_super2",
        ]);
        mkfs.args(["-E", "nodiscard,lazy_itable_init=1,num_backup_sb=0"]).arg(&image);
        let status = reaper.run(mkfs, Duration::from_secs(60)).await?;
        ensure!(status.success(), "mkfs.ext4 failed ({status})");
        let root = blocking(move || mount(&file)).await?;
        let medium = format!("dir=/proc/{}/fd/{}", std::process::id(), root.as_raw_fd());
        Ok(Self { medium, root: Some(root), slack_bytes })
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
/// near full has slack until [`Disk::remove_slack`].
pub fn slack_bytes(resources: Resources, incoming: u64) -> u64 {
    if incoming > (resources.disk_mb << 20) / 8 { incoming + (64 << 20) } else { 0 }
}

fn mount(image: &File) -> Result<OwnedFd> {
    let (path, _device) = attach(image).context("attaching a loop device")?;
    let context = fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", path)?;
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

/// The device detaches itself when its last user has gone.
fn attach(image: &File) -> io::Result<(String, File)> {
    let control = File::open(LOOP_CONTROL)?;
    // SAFETY: the structure is plain numbers, for which zero is the kernel's default.
    let mut config: loop_config = unsafe { std::mem::zeroed() };
    (config.fd, config.block_size) = (image.as_raw_fd() as u32, BLOCK_BYTES);
    config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32 | LO_FLAGS_DIRECT_IO as u32;
    for _ in 0..1000 {
        // SAFETY: this request takes no argument.
        let number =
            Errno::result(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE as _) })?;
        let path = format!("/dev/loop{number}");
        if !Path::new(&path).exists() {
            make_node(&path, number)?;
        }
        let configure = |device: &File| {
            // SAFETY: this request reads one `loop_config`, and is given the address of one.
            Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE as _, &config) })
        };
        match File::options()
            .read(true)
            .write(true)
            .open(&path)
            .and_then(|device| Ok((configure(&device)?, device)))
        {
            // Somebody else took it first, or is just letting it go.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENXIO)) => {
                std::thread::sleep(Duration::from_millis(1))
            }
            result => return Ok((path, result?.1)),
        }
    }
    Err(Errno::EBUSY.into())
}

/// A container's `/dev` is a copy from when it started, in which no new device ever appears.
fn make_node(path: &str, number: i32) -> io::Result<()> {
    let numbers = fs::read_to_string(format!("/sys/block/loop{number}/dev"))?;
    let parse =
        |(major, minor): (&str, &str)| Some(makedev(major.parse().ok()?, minor.parse().ok()?));
    let device = numbers.trim().split_once(':').and_then(parse).ok_or(Errno::ENODEV)?;
    match mknod(path, SFlag::S_IFBLK, Mode::S_IRUSR | Mode::S_IWUSR, device) {
        Err(Errno::EEXIST) => Ok(()),
        result => Ok(result?),
    }
}
