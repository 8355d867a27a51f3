//! Mends what a guest may have left in a writable mount, once its instance has ended.
//!
//! Neither can be refused as it happens. gVisor makes every file as root, and a system call filter
//! cannot tell a `chmod` in a mount from one on the sandbox's own disk.

use std::fs::{self, File, Metadata, Permissions, ReadDir};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use anyhow::Result;
use nix::unistd::{getegid, geteuid};

use super::host_user::{HostUser, foreign_id};
use crate::util::folder;

const SET_IDS: u32 = libc::S_ISUID | libc::S_ISGID;

/// Seconds and nanoseconds, by the clock that file systems use.
pub type FileTime = (i64, i64);

struct Cleanup<'a> {
    user: &'a HostUser,
    uid: u32,
    gid: u32,
    since: FileTime,
}

/// Gives the user what the guest's root has made, and takes the set-ID bits off each file of theirs
/// that has changed `since` the mount was attached. It goes on after an error, and returns the first.
pub fn run(user: &HostUser, root: File, since: FileTime) -> Result<()> {
    let (uid, gid) = match user {
        HostUser::Other { uid, gid, .. } => (*uid, *gid),
        HostUser::Daemon => (geteuid().as_raw(), getegid().as_raw()),
    };
    let (cleanup, mut result) = (Cleanup { user, uid, gid, since }, Ok(()));
    // By descriptors, since a guest can nest folders deeper than a path can reach.
    let mut open = vec![(fs::read_dir(folder::path_of(&root))?, root)];
    while let Some((names, parent)) = open.last_mut() {
        match names.next().map(|name| cleanup.visit(parent, &name?)) {
            None => drop(open.pop()),
            Some(Ok(inner)) => open.extend(inner),
            Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => {}
            Some(Err(error)) => result = result.and(Err(error)),
        }
    }
    Ok(result?)
}

impl Cleanup<'_> {
    /// Returns a folder that is to be entered.
    fn visit(&self, parent: &File, name: &fs::DirEntry) -> io::Result<Option<(ReadDir, File)>> {
        let seen = name.metadata()?;
        if !seen.is_dir() && !self.has_new_set_id(&seen) && !self.is_foreign(&seen) {
            return Ok(None);
        }
        // The name may lead to something else by now.
        let entry = folder::entry(parent, name.file_name())?;
        let (meta, path) = (entry.metadata()?, folder::path_of(&entry));
        if self.has_new_set_id(&meta) {
            fs::set_permissions(&path, Permissions::from_mode(meta.mode() & !SET_IDS))?;
        }
        if self.is_foreign(&meta) {
            let instead = |id, own| (id == foreign_id(self.uid)).then_some(own);
            chown(&path, instead(meta.uid(), self.uid), instead(meta.gid(), self.gid))?;
        }
        // The guest cannot have been in another user's folder that is closed to its own.
        let is_open = || self.user.act(|| fs::metadata(path.join(".")).is_ok()).unwrap_or(false);
        match meta.is_dir() && (self.is_guests(&meta) || is_open()) {
            true => Ok(Some((fs::read_dir(&path)?, entry))),
            false => Ok(None),
        }
    }

    fn is_guests(&self, meta: &Metadata) -> bool {
        self.uid == 0 || [self.uid, foreign_id(self.uid)].contains(&meta.uid())
    }

    fn is_foreign(&self, meta: &Metadata) -> bool {
        self.is_guests(meta) && [meta.uid(), meta.gid()].contains(&foreign_id(self.uid))
    }

    fn has_new_set_id(&self, meta: &Metadata) -> bool {
        // Some file systems keep only whole seconds.
        let nanoseconds = Some(meta.ctime_nsec()).filter(|&it| it > 0).unwrap_or(i64::MAX);
        let is_new = (meta.ctime(), nanoseconds) >= self.since;
        meta.is_file() && meta.mode() & SET_IDS != 0 && is_new && self.is_guests(meta)
    }
}
