//! Entering the host's namespaces, as root or as an ordinary user. Only for helper processes: the
//! kernel lets no process with threads change its user namespace.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{Pid, getegid, geteuid};

/// Makes an ordinary user root, in a new user namespace.
pub fn become_root() -> Result<()> {
    if geteuid().is_root() {
        return Ok(());
    }
    let (user, group) = (format!("0 {} 1", geteuid()), format!("0 {} 1", getegid()));
    unshare(CloneFlags::CLONE_NEWUSER).context("making a user namespace")?;
    for (file, text) in [("setgroups", "deny"), ("uid_map", &user), ("gid_map", &group)] {
        fs::write(Path::new("/proc/self").join(file), text)
            .context("setting up a user namespace")?;
    }
    Ok(())
}

/// Makes an ordinary user root over the network namespace of one of their own processes.
pub fn become_root_over(pid: Pid) -> Result<()> {
    if geteuid().is_root() {
        return Ok(());
    }
    join_user_namespace(related(&network_of(pid)?, libc::NS_GET_USERNS)?)
}

/// Makes an ordinary user root over this namespace of an instance's, and over all its others.
pub fn become_root_around(namespace: &File) -> Result<()> {
    if geteuid().is_root() {
        return Ok(());
    }
    let (own, mut outermost) =
        (fs::metadata("/proc/self/ns/user")?, related(namespace, libc::NS_GET_USERNS)?);
    loop {
        match related(&outermost, libc::NS_GET_PARENT)? {
            parent if parent.metadata()?.ino() == own.ino() => {
                return join_user_namespace(outermost);
            }
            parent => outermost = parent,
        }
    }
}

/// The namespace's owner or parent, as `request` says.
fn related(namespace: &File, request: libc::Ioctl) -> Result<File> {
    // SAFETY: these requests take no argument.
    let related = unsafe { libc::ioctl(namespace.as_raw_fd(), request) };
    // SAFETY: the call has just made this descriptor, and nothing else owns it.
    Ok(unsafe { File::from_raw_fd(Errno::result(related)?) })
}

fn join_user_namespace(namespace: File) -> Result<()> {
    setns(namespace, CloneFlags::CLONE_NEWUSER).context("joining the sandbox's user namespace")
}

pub fn join_network_of(pid: Pid) -> Result<()> {
    let network = network_of(pid)?;
    become_root_over(pid)?;
    setns(network, CloneFlags::CLONE_NEWNET).context("joining the sandbox's network namespace")
}

fn network_of(pid: Pid) -> Result<File> {
    File::open(format!("/proc/{pid}/ns/net")).context("finding the sandbox's network namespace")
}
