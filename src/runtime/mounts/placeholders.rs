//! gVisor restores a guest only if every file that it had open is still at its path. So for the
//! moment of the restore, whatever has gone is replaced by something empty.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use rustix::fs::{AtFlags, OFlags, fstatvfs, mkdirat, unlinkat};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, fsconfig_create, fsconfig_reconfigure,
    fsconfig_set_string, fsmount, fsopen, fspick,
};

use super::held::Held;
use super::host_user::HostUser;
use crate::util::folder;

const NOTICE: &str = "NOT_MOUNTED.txt";

/// Empty files and folders in a real folder. Dropping this removes those that are still empty, so
/// the guest is left with a deleted file open, as if it had been awake all along.
pub struct Placeholders {
    user: HostUser,
    root: File,
    made: Vec<Made>,
}

struct Made {
    path: PathBuf,
    inode: u64,
    /// When its folder had last been modified, before and after.
    folder_times: [Option<SystemTime>; 2],
}

impl Placeholders {
    pub fn make(user: HostUser, root: File, held: &[Held]) -> Result<Self> {
        let mut placeholders = Self { user, root, made: Vec::new() };
        let Self { user, root, made } = &mut placeholders;
        for entry in held {
            let before = folder_time(root, &entry.path);
            let inode = user.act(|| provide(root, entry))?.map_err(|error| {
                let path = &entry.path;
                anyhow!("a process has {path:?} open there, which cannot be opened again ({error})")
            })?;
            made.extend(inode.map(|inode| {
                let folder_times = [before, folder_time(root, &entry.path)];
                Made { path: entry.path.clone(), inode, folder_times }
            }));
        }
        Ok(placeholders)
    }
}

impl Drop for Placeholders {
    fn drop(&mut self) {
        let remove = |Made { path, inode, folder_times: [before, after] }: &Made| {
            let (meta, (parent, name)) =
                (folder::entry(&self.root, path)?.metadata()?, split(&self.root, path)?);
            if meta.ino() == *inode && (meta.is_dir() || meta.len() == 0) {
                let flags = if meta.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                let is_untouched = folder_time(&self.root, path) == *after;
                unlinkat(&parent, name, flags)?;
                // Build tools and backups would take the folder for changed.
                if let Some(before) = before.filter(|_| is_untouched) {
                    folder::open(parent, ".", OFlags::DIRECTORY)?.set_modified(before)?;
                }
            }
            io::Result::Ok(())
        };
        let _ = self.user.act(|| self.made.iter().rev().for_each(|it| drop(remove(it))));
    }
}

/// Returns the inode of what it has made, if anything.
fn provide(root: &File, Held { path, is_folder }: &Held) -> io::Result<Option<u64>> {
    match folder::entry(root, path).and_then(|entry| entry.metadata()) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error),
        Ok(meta) if if *is_folder { meta.is_dir() } else { meta.is_file() } => return Ok(None),
        Ok(_) => return Err(io::Error::other("something of another kind has taken its place")),
    }
    if *is_folder {
        let (parent, name) = split(root, path)?;
        mkdirat(parent, name, 0o777.into())?;
    } else {
        folder::open(root, path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
    }
    Ok(Some(folder::entry(root, path)?.metadata()?.ino()))
}

fn folder_time(root: &File, path: &Path) -> Option<SystemTime> {
    split(root, path).ok()?.0.metadata().ok()?.modified().ok()
}

fn split<'a>(root: &File, path: &'a Path) -> io::Result<(File, &'a std::ffi::OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    Ok((folder::open(root, parent, OFlags::PATH)?, name))
}

/// Takes the place of a whole folder, for an instance's life.
pub struct StandIn {
    pub tree: OwnedFd,
}

impl StandIn {
    pub fn new(cause: &str, held: &[Held]) -> Result<Self> {
        let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "mode", "755")?;
        fsconfig_create(&context)?;
        let flags = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOSUID;
        let tree = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?;
        let root = File::from(tree.try_clone()?);
        writeln!(folder::open(&root, NOTICE, OFlags::WRONLY | OFlags::CREATE)?, "{cause}")?;
        held.iter().try_for_each(|entry| provide(&root, entry).map(drop))?;
        Ok(Self { tree })
    }

    /// Leaves no room, so that a write fails rather than gets lost. It cannot be made read-only,
    /// since the guest may have its files open for writing.
    pub fn close(&self) -> Result<()> {
        let flags = FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC;
        // The guest is running, and may take more between the count and the change.
        let shrink = || {
            let space = fstatvfs(&self.tree)?;
            let (blocks, inodes) = (space.f_blocks - space.f_bfree, space.f_files - space.f_ffree);
            let context = fspick(&self.tree, "", flags)?;
            fsconfig_set_string(&context, "nr_blocks", blocks.max(1).to_string())?;
            fsconfig_set_string(&context, "nr_inodes", inodes.to_string())?;
            fsconfig_reconfigure(&context)
        };
        Ok((0..100).map(|_| shrink()).find(Result::is_ok).unwrap_or_else(shrink)?)
    }
}
