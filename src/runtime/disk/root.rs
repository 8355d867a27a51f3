//! Gives an instance with host storage its root: the image, with the subvolume over it.
//!
//! An instance is created on an empty folder, so that a spare can serve any sandbox. gVisor opens
//! its root only as the guest starts, through its gofer. Just before that, this swaps the gofer's
//! root for an overlayfs mount. That is mounted nowhere else, and goes when gVisor does.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat, renameat};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, chdir, chroot, fchdir, pivot_root, unlinkat};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, move_mount};

use super::btrfs;
use super::subvolume::{Subvolume, UPPER, WORK};
use crate::layers;
use crate::runtime::ignore_missing;
use crate::runtime::paths::InstancePaths;
use crate::util::{folder, mount as mounts};
use crate::wire::{AGENT_DIR, PRELOAD, QUOTA_DIR, TMP_PLACEHOLDER};

const GOFER_TIMEOUT: Duration = Duration::from_secs(60);
/// These decide the format of `upper`, so none is left to the kernel's default. With the first, a
/// folder of the image can be renamed. With `xino`, a folder keeps its inode number. With `volatile`,
/// a guest's fsync does nothing: the pool's commits are what makes files durable.
const OPTIONS: &str = "redirect_dir=on,index=off,metacopy=off,xino=on,volatile";

/// `is_reboot` says that a new guest is to start on files that another has left. Blocks.
pub fn install(
    subvolume: &Subvolume,
    paths: &InstancePaths,
    image: &[PathBuf],
    is_reboot: bool,
) -> Result<()> {
    let pool = &subvolume.pool;
    let (namespace, old_root) = find_gofer(paths, &pool.empty_root())?;
    let device = &pool.mount()?.device.path;
    let swap = || {
        let root = mount_overlay(device, &paths.folder, &paths.name, image)?;
        if is_reboot {
            let _if_there_is_one =
                folder_in(&root, "etc").map(|etc| renameat(&etc, PRELOAD[0], &etc, PRELOAD[1]));
            mark_reboot(&root).context("preparing /tmp")?;
        }
        swap_root(&namespace, &old_root, &root, &copy_mount(&subvolume.figures())?)
    };
    // The thread leaves the daemon's mount namespace for good.
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, swap)?;
        thread.join().map_err(|_| anyhow!("its thread panicked"))?
    })
}

/// The gofer's mount namespace and root, once it has finished setting them up.
fn find_gofer(paths: &InstancePaths, empty_root: &Path) -> Result<(File, File)> {
    let gofer = paths.gofer().context("gVisor has no gofer")?;
    let (began, empty) = (Instant::now(), empty_root.metadata()?);
    loop {
        let root = File::open(format!("/proc/{gofer}/root"))?;
        if root.metadata().is_ok_and(|it| (it.dev(), it.ino()) == (empty.dev(), empty.ino())) {
            return Ok((File::open(format!("/proc/{gofer}/ns/mnt"))?, root));
        }
        ensure!(began.elapsed() < GOFER_TIMEOUT, "gVisor's gofer has not entered its root");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// overlayfs takes only folders in its caller's namespace, so the pool is mounted in a throw-away
/// one, on `scratch`.
fn mount_overlay(device: &str, scratch: &Path, name: &str, image: &[PathBuf]) -> Result<OwnedFd> {
    let none = None::<&str>;
    unshare(CloneFlags::CLONE_NEWNS).context("making a mount namespace")?;
    mount(none, "/", none, MsFlags::MS_PRIVATE | MsFlags::MS_REC, none)?;
    let pool = btrfs::mount(device)?;
    move_mount(&pool, "", CWD, scratch, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    fchdir(&pool)?;
    chdir(name)?;
    if !Path::new(UPPER).exists() {
        let top = image.first().context("the image has no layer")?.metadata()?;
        fs::create_dir(UPPER)?;
        std::os::unix::fs::chown(UPPER, Some(top.uid()), Some(top.gid()))?;
        fs::set_permissions(UPPER, top.permissions())?;
    }
    // After `volatile`, overlayfs refuses to use the same one again.
    ignore_missing(fs::remove_dir_all(WORK), WORK.as_ref())?;
    fs::create_dir(WORK)?;

    layers::mount_overlay(image, Some((UPPER.as_ref(), WORK.as_ref(), OPTIONS)), scratch)
        .context("overlayfs is missing, or refuses the image or the disk")?;
    copy_mount(scratch)
}

/// See [`TMP_PLACEHOLDER`]. gVisor does not boot if `/tmp` leads to no folder, so whatever the
/// guest has put there instead is moved aside.
fn mark_reboot(root: &OwnedFd) -> io::Result<()> {
    let (tmp, name) = TMP_PLACEHOLDER[1..].split_once('/').ok_or(Errno::EINVAL)?;
    if folder_in(root, tmp).is_err() {
        let _may_be_missing =
            renameat(root, tmp, root, &*format!("{tmp}.{:08x}", rand::random::<u32>()));
        mkdirat(root, tmp, Mode::S_IRWXU)?;
        rustix::fs::chmodat(root, tmp, 0o1777.into(), rustix::fs::AtFlags::empty())?;
    }
    let folder = folder_in(root, tmp)?;
    let _ = unlinkat(&folder, name, UnlinkatFlags::NoRemoveDir);
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    match openat(&folder, name, flags, Mode::S_IRUSR) {
        Err(Errno::EEXIST) => Ok(()),
        file => File::from(file?).write_all(b"reboot"),
    }
}

/// Follows a guest's links as the guest would, and so never out of `root`.
fn folder_in(root: &OwnedFd, name: &str) -> io::Result<File> {
    folder::follow(root, format!("{name}/."))
}

/// `pivot_root` moves every process whose root is the old one.
fn swap_root(namespace: &File, old_root: &File, root: &OwnedFd, quota: &OwnedFd) -> Result<()> {
    setns(namespace, CloneFlags::CLONE_NEWNS).context("entering the gofer's namespace")?;
    fchdir(old_root)?;
    chroot(".")?;
    let agent = copy_mount(AGENT_DIR.as_ref())?;
    // Should some gVisor have opened it already, its guest fails to boot rather than write there.
    mounts::set(old_root, libc::MOUNT_ATTR_RDONLY, None)?;
    mounts::set(quota, libc::MOUNT_ATTR_RDONLY, None)?;
    move_mount(root, "", CWD, "/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    move_mount(&agent, "", root, &AGENT_DIR[1..], MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    move_mount(quota, "", root, &QUOTA_DIR[1..], MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    fchdir(root)?;
    pivot_root(".", ".").context("replacing the gofer's root")?;
    Ok(umount2(".", MntFlags::MNT_DETACH)?)
}

/// A bind mount that is not attached yet.
fn copy_mount(folder: &Path) -> Result<OwnedFd> {
    Ok(mounts::copy(File::open(folder)?)?)
}
