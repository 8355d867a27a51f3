//! One instance's subvolume in the disk pool.
//!
//! | Entry | What it is |
//! |---|---|
//! | `upper` | What the guest has changed of its image, in overlayfs's format |
//! | `work` | overlayfs's scratch folder |
//! | `envs.json` | The sandbox's variables, which the guest agent has only in its memory |
//!
//! A guest has made all that is in `upper`. So nothing here opens a file there, or follows a link.

use std::fs::{self, File, Metadata};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use walkdir::WalkDir;

use super::pool::{DiskPool, Mounted};
use crate::wire::Envs;

pub const UPPER: &str = "upper";
pub const WORK: &str = "work";
const ENVS: &str = "envs.json";
/// Added to the quota while the daemon itself writes, since the guest may have used all of that.
pub const SLACK_BYTES: u64 = 16 << 20;

pub struct Subvolume {
    pub(super) name: String,
    pub(super) pool: Arc<DiskPool>,
    mounted: Arc<Mounted>,
    id: u64,
}

impl Subvolume {
    pub(super) fn open(pool: &Arc<DiskPool>, name: &str) -> Result<Self> {
        let mounted = pool.mount()?;
        let id = mounted.btrfs.id_of(name).context("finding the sandbox's disk")?;
        Ok(Self { name: name.into(), pool: pool.clone(), mounted, id })
    }

    /// Files that were deleted count until the next commit.
    pub(super) fn used_bytes(&self) -> u64 {
        self.mounted.btrfs.figure(self.id, "referenced") + self.unwritten_bytes()
    }

    pub(super) fn unwritten_bytes(&self) -> u64 {
        self.mounted.btrfs.figure(self.id, "rsv_data")
    }

    pub(super) fn figures(&self) -> PathBuf {
        self.mounted.btrfs.figures(self.id)
    }

    pub(super) fn set_quota(&self, bytes: u64) -> Result<()> {
        self.mounted.btrfs.set_quota(self.id, bytes).context("limiting the sandbox's disk")
    }

    pub(super) fn snapshot(&self, name: &str) -> Result<()> {
        self.mounted.btrfs.snapshot(&self.name, name).context("saving the sandbox's disk")
    }

    pub(super) fn envs(&self) -> Result<Envs> {
        match fs::read(self.mounted.btrfs.path(&self.name).join(ENVS)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Envs::new()),
            text => Ok(serde_json::from_slice(&text?)?),
        }
    }

    /// They are safe within a second, like a new sandbox's record.
    pub(super) fn add_envs(&self, envs: Envs) -> Result<()> {
        let (mut all, folder) = (self.envs()?, self.mounted.btrfs.path(&self.name));
        all.extend(envs);
        let (draft, limit) = (folder.join("envs.new"), self.pool.limit_of(&self.name));
        self.set_quota(limit.max(self.used_bytes()) + SLACK_BYTES)?;
        let written = File::create(&draft)
            .and_then(|mut file| file.write_all(&serde_json::to_vec(&all)?))
            .and_then(|()| fs::rename(draft, folder.join(ENVS)));
        self.set_quota(limit)?;
        self.pool.sizing.needs_commit.store(true, Ordering::Relaxed);
        written.context("storing the sandbox's envs")
    }

    /// Whether nothing has changed since `other` and this were one. Nothing may be writing to either.
    ///
    /// Any change to an entry moves its ctime, which no guest can set, and a removal moves its
    /// folder's. Mounting moves the ctime of `upper` itself, and of overlayfs's whiteouts.
    pub(super) fn has_same_files_as(&self, other: &str) -> bool {
        let [ours, theirs] = [&*self.name, other].map(|it| self.mounted.btrfs.path(it).join(UPPER));
        let stamp = |meta: Metadata, is_top: bool| {
            let is_whiteout = meta.file_type().is_char_device();
            let ctime = (!is_top && !is_whiteout).then(|| (meta.ctime(), meta.ctime_nsec()));
            (
                ctime,
                meta.ino(),
                meta.modified().ok(),
                meta.len(),
                meta.mode(),
                meta.uid(),
                meta.gid(),
            )
        };
        // A folder comes before what is in it, so no path in `theirs` leads through a link.
        WalkDir::new(&ours).into_iter().all(|entry| {
            let stamps = entry.ok().and_then(|entry| {
                let twin =
                    theirs.join(entry.path().strip_prefix(&ours).ok()?).symlink_metadata().ok()?;
                Some([entry.metadata().ok()?, twin].map(|meta| stamp(meta, entry.depth() == 0)))
            });
            stamps.is_some_and(|[ours, theirs]| ours == theirs)
        })
    }
}
