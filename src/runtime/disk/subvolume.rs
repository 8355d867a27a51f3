//! One instance's subvolume in the disk pool.
//!
//! | Entry | What it is |
//! |---|---|
//! | `upper` | What the guest has changed of its image, in overlayfs's format |
//! | `work` | overlayfs's scratch folder |
//! | `envs.json` | The sandbox's variables, which the guest agent has only in its memory |
//!
//! A guest has made all that is in `upper`, so nothing follows a link there.

use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use walkdir::WalkDir;

use super::pool::{DiskPool, Mounted};
use super::quota::Quota;
use crate::wire::Envs;

pub const UPPER: &str = "upper";
pub const WORK: &str = "work";
const ENVS: &str = "envs.json";
/// More than the daemon itself ever writes there.
pub const SLACK_BYTES: u64 = 16 << 20;

pub struct Subvolume {
    pub(super) name: String,
    pub(super) pool: Arc<DiskPool>,
    mounted: Arc<Mounted>,
    pub(super) quota: Quota,
}

pub(super) fn read_envs(subvolume: &Path) -> Result<Envs> {
    match fs::read(subvolume.join(ENVS)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Envs::new()),
        text => Ok(serde_json::from_slice(&text?)?),
    }
}

impl Subvolume {
    /// `inherited` is what a new subvolume holds. Any other is measured.
    pub(super) fn open(
        pool: &Arc<DiskPool>,
        name: &str,
        limit: u64,
        inherited: Option<u64>,
    ) -> Result<Self> {
        let mounted = pool.mount()?;
        let quota = Quota::open(mounted.clone(), name, limit, inherited)?;
        Ok(Self { name: name.into(), pool: pool.clone(), mounted, quota })
    }

    pub(super) fn figures(&self) -> PathBuf {
        self.mounted.btrfs.figures(self.quota.id)
    }

    pub(super) fn snapshot(&self, name: &str) -> Result<()> {
        self.mounted.btrfs.snapshot(&self.name, name).context("saving the sandbox's disk")
    }

    pub(super) fn envs(&self) -> Result<Envs> {
        read_envs(&self.mounted.btrfs.path(&self.name))
    }

    /// They are safe within a second, like a new sandbox's record.
    pub(super) fn add_envs(&self, envs: Envs) -> Result<()> {
        let (mut all, folder) = (self.envs()?, self.mounted.btrfs.path(&self.name));
        all.extend(envs);
        let written = self.quota.with_room(SLACK_BYTES, || {
            let draft = folder.join("envs.new");
            fs::write(&draft, serde_json::to_vec(&all)?)?;
            Ok(fs::rename(draft, folder.join(ENVS))?)
        });
        self.pool.sizing.needs_commit.store(true, Ordering::Relaxed);
        written.context("storing the sandbox's envs")
    }

    /// Whether nothing has changed since `other` and this were one. Nothing may be writing to
    /// either.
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
