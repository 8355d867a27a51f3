//! The disk pool: one btrfs file system, in a file, with a subvolume for each instance and each
//! checkpoint that has host storage.
//!
//! It is a file even if the state folder is on btrfs, since its quotas and mount options would slow
//! down all else there. Like an overlay's medium, it is attached to no folder, and stays mounted
//! for as long as the daemon or a sandbox uses it.
//!
//! A subvolume has its instance's or checkpoint's name, and lasts while the store of checkpoints
//! has a reference to that name. So an instance's disk becomes a checkpoint just by being referred
//! to.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::fs::{IFlags, ioctl_setflags};
use rustix::mount::{FsOpenFlags, fsopen};

use super::btrfs::Btrfs;
use super::loop_device::LoopDevice;
use super::pool_size::{self, Sizing};
use super::subvolume::Subvolume;
use super::{is_installed, mkfs};
use crate::artifacts::{ArtifactRef, ArtifactStore};
use crate::runtime::process::Reaper;
use crate::runtime::{CheckpointFiles, HostDisk, blocking};
use crate::wire::AGENT_DIR;

const FILE: &str = "pool.btrfs";
/// Without `-K`, it would give the file's blocks back to the host.
const MKFS_OPTIONS: &str = "-q -f -K -m single -d single";
/// How long the kernel may take to unmount what the last daemon had.
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct DiskPool {
    folder: PathBuf,
    pub(super) host: HostDisk,
    checkpoints: ArtifactStore,
    /// The subvolumes of instances.
    pub(super) in_use: Mutex<HashMap<String, Claim>>,
    mounted: Mutex<Option<Arc<Mounted>>>,
    creating: tokio::sync::Mutex<()>,
    pub(super) sizing: Sizing,
}

pub(super) struct Claim {
    _subvolume: ArtifactRef,
    pub limit_bytes: u64,
}

pub(super) struct Mounted {
    pub btrfs: Btrfs,
    pub device: LoopDevice,
    pub file: File,
}

impl DiskPool {
    /// Nothing is made or mounted until it is needed.
    pub fn new(state: &Path, host: HostDisk, checkpoints: ArtifactStore) -> Result<Arc<Self>> {
        // runsc refuses a path that passes through a symlink.
        let folder = state.canonicalize()?.join("disks");
        let (in_use, mounted, creating, sizing) = Default::default();
        Ok(Arc::new(Self { folder, host, checkpoints, in_use, mounted, creating, sizing }))
    }

    /// What an instance has as its root until it starts.
    pub fn empty_root(&self) -> PathBuf {
        self.folder.join("empty")
    }

    /// Makes the pool if there is none, and mounts it.
    pub async fn prepare(self: &Arc<Self>, reaper: &Reaper) -> Result<()> {
        let _one_at_a_time = self.creating.lock().await;
        fs::create_dir_all(self.empty_root().join(&AGENT_DIR[1..]))?;
        if !self.folder.join(FILE).exists() {
            self.create(reaper).await?;
        }
        let pool = self.clone();
        blocking(move || pool.mount().map(drop)).await
    }

    /// Keeps an instance's subvolume, if it has one, until [`Self::release`].
    pub fn claim(&self, name: &str) {
        let claim = || Claim { _subvolume: self.checkpoints.acquire(name), limit_bytes: 0 };
        self.in_use.lock().entry(name.into()).or_insert_with(claim);
    }

    pub fn release(&self, name: &str) {
        self.in_use.lock().remove(name);
    }

    /// Makes an instance's subvolume, empty or as a snapshot of `source`. Blocks, as do all below.
    pub(super) fn add(
        self: &Arc<Self>,
        name: &str,
        source: Option<&CheckpointFiles>,
        limit: u64,
    ) -> Result<Subvolume> {
        let btrfs = &self.mount()?.btrfs;
        self.claim(name);
        self.provide_for(name, limit);
        match source {
            Some(source) => btrfs.snapshot(&source.files.name, name)?,
            None => btrfs.create(name)?,
        }
        Subvolume::open(self, name, limit, Some(source.map_or(0, |it| it.disk_bytes)))
    }

    /// The bytes in an instance's subvolume, unless that is missing or has the same files as
    /// `saved`.
    pub fn unsaved_bytes(self: &Arc<Self>, name: &str, saved: Option<&str>) -> Result<Option<u64>> {
        if !self.mount()?.btrfs.path(name).try_exists()? {
            return Ok(None);
        }
        // It may become a checkpoint, and those outlast a power cut.
        self.mount()?.btrfs.sync()?;
        let subvolume = Subvolume::open(self, name, 0, None)?;
        let is_saved = saved.is_some_and(|saved| subvolume.has_same_files_as(saved));
        Ok((!is_saved).then(|| subvolume.quota.used_bytes()))
    }

    /// Deletes those of these that are subvolumes.
    pub fn delete(&self, names: &[String]) -> Result<()> {
        let Some(mounted) = self.if_mounted() else { return Ok(()) };
        let delete = |name: &String| {
            if mounted.btrfs.path(name).try_exists()? {
                mounted.btrfs.delete(name).with_context(|| format!("deleting the disk {name}"))?;
                self.sizing.has_deletions.store(true, Ordering::Relaxed);
            }
            Ok(())
        };
        names.iter().map(delete).collect::<Vec<_>>().into_iter().collect()
    }

    /// Has the next collection remove every subvolume that nothing refers to.
    pub fn sweep(&self) -> Result<()> {
        if self.folder.join(FILE).exists() {
            let btrfs = &self.mount()?.btrfs;
            btrfs.list()?.iter().for_each(|name| drop(self.checkpoints.acquire(name)));
            btrfs.remove_empty_quota_groups()?;
        }
        Ok(())
    }

    /// Gives its free space back to the host, and lets it be unmounted.
    pub fn close(&self) -> Result<()> {
        self.remove_if_empty()?;
        let mounted = self.mounted.lock().take();
        mounted.map_or(Ok(()), |mounted| self.sizing.shrink_to_fit(&mounted))
    }

    pub fn remove_if_empty(&self) -> Result<()> {
        let (Ok(_not_in_preparation), mut slot) = (self.creating.try_lock(), self.mounted.lock())
        else {
            return Ok(());
        };
        if slot.take_if(|it| it.btrfs.list().is_ok_and(|names| names.is_empty())).is_some() {
            fs::remove_file(self.folder.join(FILE))?;
        }
        Ok(())
    }

    pub(super) fn if_mounted(&self) -> Option<Arc<Mounted>> {
        self.mounted.lock().clone()
    }

    pub(super) fn mount(&self) -> Result<Arc<Mounted>> {
        let mut slot = self.mounted.lock();
        if let Some(mounted) = &*slot {
            return Ok(mounted.clone());
        }
        let path = self.folder.join(FILE);
        let mounted = Mounted::open(&path).with_context(|| format!("mounting {path:?}"))?;
        Ok(slot.insert(mounted.into()).clone())
    }

    async fn create(&self, reaper: &Reaper) -> Result<()> {
        ensure!(is_installed("mkfs.btrfs"), "mkfs.btrfs is missing; install btrfs-progs");
        let kernel = fsopen("btrfs", FsOpenFlags::FSOPEN_CLOEXEC);
        kernel.context("this kernel has no btrfs; try `sudo modprobe btrfs`")?;
        let draft = self.folder.join("pool.new");
        let file = File::create(&draft)?;
        // On a host that has btrfs itself, a write could otherwise need blocks beyond those given.
        let _ = ioctl_setflags(&file, IFlags::NOCOW);
        let made = async {
            pool_size::allocate(&file, 0..pool_size::MIN_BYTES)?;
            mkfs("mkfs.btrfs", MKFS_OPTIONS, &draft, reaper).await?;
            let (draft, folder) = (draft.clone(), self.folder.clone());
            blocking(move || {
                file.sync_all()?;
                fs::rename(draft, folder.join(FILE))?;
                Ok(crate::artifacts::sync(&folder)?)
            })
            .await
        };
        made.await.inspect_err(|_| drop(fs::remove_file(&draft)))
    }
}

impl Mounted {
    fn open(path: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        // A copy from a backup may have holes.
        let meta = file.metadata()?;
        if meta.blocks() * 512 < meta.len() {
            pool_size::allocate(&file, 0..meta.len())?;
        }
        let device = attach_once(&file, path)?;
        Ok(Self { btrfs: Btrfs::open(&device.path)?, device, file })
    }
}

/// Two devices on one file would destroy it. A device keeps the open file that it was given, and
/// with it this lock, so the lock says whether an earlier daemon's device is still there.
fn attach_once(file: &File, path: &Path) -> Result<LoopDevice> {
    let began = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return LoopDevice::attach(file).context("attaching a loop device"),
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) => {}
        }
        if let Some(device) = LoopDevice::find(file, path)? {
            return Ok(device);
        }
        ensure!(began.elapsed() < UNMOUNT_TIMEOUT, "another program has locked it");
        std::thread::sleep(Duration::from_millis(10));
    }
}
