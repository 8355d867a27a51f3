//! A mounted btrfs file system, through the kernel's own interface. Every method blocks.

use std::collections::HashSet;
use std::ffi::c_char;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use linux_raw_sys::btrfs::*;
use linux_raw_sys::ioctl::*;
use nix::errno::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen,
};

use crate::wire::QUOTA_LIMIT_BIAS;

/// A power cut loses what was written in this many seconds, and while the last commit ran.
const COMMIT_SECONDS: &str = "10";

pub struct Btrfs {
    top: File,
    /// Its folder in sysfs for quota groups.
    qgroups: PathBuf,
    _mount: OwnedFd,
}

/// Returns a mount that is attached to no folder. All mounts of one device are one file system.
pub fn mount(device: &str) -> io::Result<OwnedFd> {
    mount_subvolume(device, "/")
}

pub fn mount_subvolume(device: &str, name: &str) -> io::Result<OwnedFd> {
    let context = fsopen("btrfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "subvol", name)?;
    fsconfig_set_string(&context, "source", device)?;
    fsconfig_set_string(&context, "commit", COMMIT_SECONDS)?;
    // With the first, each commit has the files as they were at one moment, although a guest's
    // fsync does nothing. A discard would give the device's blocks back to the host.
    for flag in ["flushoncommit", "nodiscard"] {
        fsconfig_set_flag(&context, flag)?;
    }
    fsconfig_create(&context)?;
    mount_harmlessly(&context)
}

/// For a file system that guests write to.
fn mount_harmlessly(context: &OwnedFd) -> io::Result<OwnedFd> {
    let harmless = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOSUID;
    Ok(fsmount(
        context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        harmless | MountAttrFlags::MOUNT_ATTR_NOATIME,
    )?)
}

impl Btrfs {
    /// Mounts it, with simple quotas on.
    pub fn open(device: &str) -> io::Result<Self> {
        let mount = mount(device)?;
        let top = File::open(format!("/proc/self/fd/{}", mount.as_raw_fd()))?;
        let id =
            hex::encode(ioctl::<btrfs_ioctl_fs_info_args>(&top, BTRFS_IOC_FS_INFO, |_| {})?.fsid);
        let uuid = [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-");
        let btrfs =
            Self { top, qgroups: format!("/sys/fs/btrfs/{uuid}/qgroups").into(), _mount: mount };
        let enable = |it: &mut btrfs_ioctl_quota_ctl_args| {
            it.cmd = BTRFS_QUOTA_CTL_ENABLE_SIMPLE_QUOTA.into()
        };
        match ioctl(&btrfs.top, BTRFS_IOC_QUOTA_CTL, enable) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Err(io::Error::other(
                "this kernel's btrfs has no simple quotas; use Linux 6.7 or later",
            )),
            enabled => enabled.map(|_| btrfs),
        }
    }

    /// A path to the subvolume, which is valid only in this process.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.top.as_raw_fd()).into()
    }

    pub fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(self.path(""))?
            .map(|it| Ok(it?.file_name().to_string_lossy().into()))
            .collect()
    }

    pub fn create(&self, name: &str) -> io::Result<()> {
        self.call_with_text(BTRFS_IOC_SUBVOL_CREATE, name, 0)
    }

    /// Returns once the snapshot is safely on the device.
    pub fn snapshot(&self, source: &str, name: &str) -> io::Result<()> {
        let source = File::open(self.path(source))?;
        self.call_with_text(BTRFS_IOC_SNAP_CREATE, name, source.as_raw_fd())
    }

    /// Its space comes back after a later commit.
    pub fn delete(&self, name: &str) -> io::Result<()> {
        self.call_with_text(BTRFS_IOC_SNAP_DESTROY, name, 0)
    }

    /// The number of the latest transaction.
    pub fn generation(&self) -> io::Result<u64> {
        let ask =
            |it: &mut btrfs_ioctl_fs_info_args| it.flags = BTRFS_FS_INFO_FLAG_GENERATION.into();
        Ok(ioctl(&self.top, BTRFS_IOC_FS_INFO, ask)?.generation)
    }

    /// `shown` goes into a second limit, which is never reached. See [`QUOTA_LIMIT_BIAS`].
    pub fn set_quota(&self, id: u64, bytes: u64, shown: u64) -> io::Result<()> {
        let limit = |it: &mut btrfs_ioctl_qgroup_limit_args| {
            (it.qgroupid, it.lim.max_rfer, it.lim.max_excl) = (id, bytes, QUOTA_LIMIT_BIAS + shown);
            it.lim.flags = (BTRFS_QGROUP_LIMIT_MAX_RFER | BTRFS_QGROUP_LIMIT_MAX_EXCL).into();
        };
        ioctl(&self.top, BTRFS_IOC_QGROUP_LIMIT, limit).map(drop)
    }

    /// The folder with the figures of a subvolume's quota group.
    pub fn figures(&self, id: u64) -> PathBuf {
        self.qgroups.join(format!("0_{id}"))
    }

    /// One of the figures of a subvolume's quota group. This does not block.
    pub fn try_figure(&self, id: u64, name: &str) -> io::Result<u64> {
        fs::read_to_string(self.figures(id).join(name))?.trim().parse().map_err(io::Error::other)
    }

    /// Zero if it cannot be read.
    pub fn figure(&self, id: u64, name: &str) -> u64 {
        self.try_figure(id, name).unwrap_or_default()
    }

    /// A deleted subvolume's quota group must stay for as long as any of its data does. The kernel
    /// does not remove it after that.
    pub fn remove_empty_quota_groups(&self) -> io::Result<()> {
        let groups = fs::read_dir(&self.qgroups)?.flatten();
        let ids: Vec<u64> = groups
            .filter_map(|it| it.file_name().to_str()?.strip_prefix("0_")?.parse().ok())
            .collect();
        let id_of =
            |name: &String| Some(id_and_change_time(&File::open(self.path(name)).ok()?).ok()?.0);
        let existing: HashSet<u64> = self.list()?.iter().filter_map(id_of).collect();
        let is_empty =
            |id| fs::read(self.figures(id).join("referenced")).is_ok_and(|it| it == b"0\n");
        for id in ids {
            if id >= BTRFS_FIRST_FREE_OBJECTID.into() && !existing.contains(&id) && is_empty(id) {
                let remove = |it: &mut btrfs_ioctl_qgroup_create_args| it.qgroupid = id;
                let _may_be_busy = ioctl(&self.top, BTRFS_IOC_QGROUP_CREATE, remove);
            }
        }
        Ok(())
    }

    /// Commits all changes, and starts freeing the space of deleted subvolumes.
    pub fn sync(&self) -> io::Result<()> {
        ioctl::<u64>(&self.top, BTRFS_IOC_SYNC, |_| {}).map(drop)
    }

    /// Shrinking moves whatever lies beyond the new end.
    pub fn resize(&self, bytes: u64) -> io::Result<()> {
        self.call_with_text(BTRFS_IOC_RESIZE, &bytes.to_string(), 0)
    }

    /// Its size, and the bytes that files can still have.
    pub fn size_and_free(&self) -> io::Result<(u64, u64)> {
        let space = nix::sys::statvfs::fstatvfs(&self.top)?;
        Ok((
            space.blocks() * space.fragment_size(),
            space.blocks_available() * space.fragment_size(),
        ))
    }

    fn call_with_text(&self, request: u32, text: &str, fd: i32) -> io::Result<()> {
        let fill = |it: &mut btrfs_ioctl_vol_args| {
            it.fd = fd.into();
            it.name.iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
        };
        ioctl(&self.top, request, fill).map(drop)
    }
}

/// A subvolume's id, and when any of its files last changed.
pub fn id_and_change_time(subvolume: &File) -> io::Result<(u64, (u64, u32))> {
    let info =
        ioctl::<btrfs_ioctl_get_subvol_info_args>(subvolume, BTRFS_IOC_GET_SUBVOL_INFO, |_| {})?;
    Ok((info.treeid, (info.ctime.sec, info.ctime.nsec)))
}

/// `T` is the kernel's structure for this request, which must hold only numbers.
fn ioctl<T: Copy>(file: &File, request: u32, fill: impl FnOnce(&mut T)) -> io::Result<T> {
    // A request's number includes the size of its structure.
    assert!((request >> 16 & 0x1fff) as usize <= size_of::<T>());
    // SAFETY: this module passes only structures of plain numbers.
    let mut argument: T = unsafe { std::mem::zeroed() };
    fill(&mut argument);
    // SAFETY: the kernel reads and writes no more than the size that was checked above.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), request as _, &raw mut argument) })?;
    Ok(argument)
}
