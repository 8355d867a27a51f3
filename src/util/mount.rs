//! Mounts that are held by a descriptor.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::errno::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

/// A bind mount of the file and all mounts below it, which is not attached yet.
pub fn copy(file: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    Ok(open_tree(file, "", flags)?)
}

pub fn attach(tree: impl AsFd, place: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(tree, "", place, "", flags)?)
}

/// Adds `MOUNT_ATTR_` flags to a mount and all below it, and cuts them off from the mounts that
/// they were copied from. With a user namespace, their files' ids are mapped as that says.
pub fn set(tree: impl AsFd, flags: u64, ids: Option<&File>) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: flags | ids.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: ids.map_or(0, |namespace| namespace.as_raw_fd() as u64),
    };
    let (fd, size) = (tree.as_fd().as_raw_fd(), size_of_val(&attributes));
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the call reads a C string and `size` bytes of `attributes`, and both outlive it.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &attributes, size)
    };
    Ok(Errno::result(result).map(drop)?)
}
