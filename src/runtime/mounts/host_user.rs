//! Opens a host folder with its user's rights, and mounts it so that a guest has no more.
//!
//! Under a root daemon, gVisor opens files as root. The mount's id mapping makes the host user's
//! files root's, and leaves all others without an owner. Root has no special rights over those.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, anyhow};
use nix::sched::{CloneFlags, clone};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{Gid, Uid, User, getgrouplist, setfsgid, setfsuid, setgroups};
use rustix::fs::OFlags;

use super::HostFolder;
use crate::util::{folder, mount};

const NOGROUP: u32 = 65534;
/// A mapping has at most 340 lines.
const MAX_GROUPS: usize = 200;

pub enum HostUser {
    /// The helper has the right rights as it is.
    Daemon,
    Other {
        uid: u32,
        gid: u32,
        groups: Vec<Gid>,
    },
}

impl HostUser {
    /// A daemon without root serves only its own user.
    pub fn open(host: &HostFolder, has_root: bool) -> Result<(Self, File)> {
        let open = || folder::open(File::open("/")?, &host.path, OFlags::DIRECTORY);
        let user =
            if has_root && host.uid != 0 { Self::with_id(host.uid, None)? } else { Self::Daemon };
        let opened = user.act(open)?.map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT) => anyhow!("there is no such folder on the host"),
            Some(libc::ELOOP) => anyhow!("a link has taken its place on the host"),
            Some(libc::ENOTDIR) => anyhow!("it is not a folder on the host"),
            Some(libc::EACCES) => anyhow!("its user may not open it on the host"),
            _ => error.into(),
        })?;
        let meta = opened.metadata()?;
        match user {
            Self::Daemon if has_root => Ok((Self::with_id(meta.uid(), Some(meta.gid()))?, opened)),
            user => Ok((user, opened)),
        }
    }

    /// `gid` is for a user who has no account.
    fn with_id(uid: u32, gid: Option<u32>) -> Result<Self> {
        let Some(user) = User::from_uid(Uid::from_raw(uid))? else {
            return Ok(Self::Other { uid, gid: gid.unwrap_or(NOGROUP), groups: Vec::new() });
        };
        let groups = getgrouplist(&CString::new(user.name)?, user.gid)?;
        Ok(Self::Other { uid, gid: user.gid.as_raw(), groups })
    }

    /// Runs `work` with this user's rights to files.
    pub fn act<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let Self::Other { uid, gid, groups } = self else { return Ok(work()) };
        setgroups(groups)?;
        let before = (setfsgid(Gid::from_raw(*gid)), setfsuid(Uid::from_raw(*uid)));
        // The call reports a failure in no other way.
        anyhow::ensure!(setfsuid(Uid::from_raw(*uid)).as_raw() == *uid, "cannot act as its user");
        let result = work();
        let _ = (setfsuid(before.1), setfsgid(before.0));
        setgroups(&[])?;
        Ok(result)
    }

    /// A mount of the folder, in which this user's files have the guest's ids.
    pub fn copy_mount(&self, opened: &File, guest_ids: (u32, u32)) -> Result<OwnedFd> {
        let tree = mount::copy(opened).context("it cannot be mounted")?;
        if let Self::Other { uid, gid, groups } = self
            && (*uid, guest_ids) != (0, (0, 0))
        {
            let others = groups.iter().map(|group| group.as_raw());
            let others = others.filter(|group| ![*gid, guest_ids.1, 0].contains(group));
            let others: std::collections::BTreeSet<_> = others.take(MAX_GROUPS).collect();
            let others: String = others.iter().map(|id| format!("{id} {id} 1\n")).collect();
            let mapping = |host: u32, guest: u32| match guest {
                0 => format!("{host} 0 1\n"),
                _ => format!("{host} {guest} 1\n{} 0 1\n", foreign_id(*uid)),
            };
            let ids =
                namespace(&mapping(*uid, guest_ids.0), &(mapping(*gid, guest_ids.1) + &others))?;
            mount::set(&tree, 0, Some(&ids)).map_err(|error| {
                anyhow!(
                    "its file system cannot show one user's files as another's ({error}); move \
                     it to a local disk, or copy it in"
                )
            })?;
        }
        Ok(tree)
    }
}

/// gVisor makes every file as root, and then gives it to its user. So if that is not root, root
/// needs an id on the host too. This is one that no account has, and each host user has their own.
pub fn foreign_id(uid: u32) -> u32 {
    0x7ffd_ffff - (uid & 0x07ff_ffff)
}

/// A user namespace with these maps. Only a process can make one.
fn namespace(users: &str, groups: &str) -> Result<File> {
    let (wait, mut stack) = (Box::new(|| nix::unistd::sleep(60) as isize), vec![0; 64 << 10]);
    // SAFETY: the child has memory of its own, and makes one system call.
    let child = unsafe { clone(wait, &mut stack, CloneFlags::CLONE_NEWUSER, Some(libc::SIGCHLD)) }
        .context("making a user namespace")?;
    let namespace = fs::write(format!("/proc/{child}/uid_map"), users)
        .and_then(|()| fs::write(format!("/proc/{child}/gid_map"), groups))
        .and_then(|()| File::open(format!("/proc/{child}/ns/user")));
    kill(child, Signal::SIGKILL).and_then(|()| waitpid(child, None))?;
    namespace.context("mapping ids")
}
