//! Where a volume's files are: in a subvolume of the disk pool, or else in a plain folder, whose
//! size nothing limits. Every method but `new_volume` blocks.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::Arc;

use anyhow::Result;

use super::{DiskPool, StorageSetting, btrfs};
use crate::artifacts::{self, ArtifactRef};
use crate::runtime::mounts::Source;
use crate::runtime::{Runtime, blocking, is_disk_full, is_root};
use crate::util::folder::{self, Next};

/// The files last while a clone of this does.
#[derive(Clone)]
pub struct VolumeDisk {
    files: ArtifactRef,
    pool: Option<Arc<DiskPool>>,
}

impl Runtime {
    /// An empty one, which any user of a guest may write to.
    pub async fn new_volume(&self, limit_bytes: u64) -> Result<VolumeDisk> {
        let mut in_pool = is_root() && self.settings.storage != StorageSetting::Overlay;
        let id = format!("vol-{}", hex::encode(rand::random::<[u8; 12]>()));
        if in_pool && let Err(error) = self.disk_pool.prepare(&self.reaper).await {
            if error.chain().any(is_disk_full) {
                return Err(error);
            }
            in_pool = false;
        }
        let volume = self.acquire_volume(&id, in_pool);
        blocking(move || {
            match &volume.pool {
                Some(pool) => pool.mount()?.btrfs.create(volume.id())?,
                None => fs::create_dir(&volume.files.path)?,
            }
            volume.open()?.set_permissions(Permissions::from_mode(0o777))?;
            volume.set_limit(limit_bytes)?;
            volume.sync().map(|()| volume)
        })
        .await
    }

    pub fn acquire_volume(&self, id: &str, in_pool: bool) -> VolumeDisk {
        let files = if in_pool { self.acquire_checkpoint(id) } else { self.volumes.acquire(id) };
        VolumeDisk { files, pool: in_pool.then(|| self.disk_pool.clone()) }
    }

    /// The files as they are now, if they are in the pool. Otherwise the volume itself.
    pub fn snapshot_volume(&self, volume: &VolumeDisk) -> Result<VolumeDisk> {
        let Some(pool) = &volume.pool else { return Ok(volume.clone()) };
        let copy = VolumeDisk { files: self.new_checkpoint(), pool: Some(pool.clone()) };
        pool.mount()?.btrfs.snapshot(volume.id(), copy.id())?;
        Ok(copy)
    }
}

impl VolumeDisk {
    pub fn id(&self) -> &str {
        &self.files.name
    }

    pub fn is_in_pool(&self) -> bool {
        self.pool.is_some()
    }

    pub fn open(&self) -> Result<File> {
        Ok(match &self.pool {
            Some(pool) => File::open(pool.mount()?.btrfs.path(self.id()))?,
            None => File::open(&self.files.path)?,
        })
    }

    pub fn source(&self) -> Result<Source> {
        let Some(pool) = &self.pool else { return Ok(Source::Folder(self.files.path.clone())) };
        Ok(Source::Subvolume { device: pool.mount()?.device.path.clone(), name: self.id().into() })
    }

    /// Has the pool keep this much room, until `user` is released from it.
    pub fn provide_room(&self, user: &str, bytes: u64) {
        if let Some(pool) = &self.pool {
            pool.claim(user);
            pool.provide_for(user, bytes);
        }
    }

    pub fn set_limit(&self, bytes: u64) -> Result<()> {
        let Some(pool) = &self.pool else { return Ok(()) };
        let (id, _) = btrfs::id_and_change_time(&self.open()?)?;
        Ok(pool.mount()?.btrfs.set_quota(id, bytes, bytes)?)
    }

    pub fn used_bytes(&self) -> Result<u64> {
        let (root, mut bytes) = (self.open()?, 0);
        if let Some(pool) = &self.pool {
            let (mounted, (id, _)) = (pool.mount()?, btrfs::id_and_change_time(&root)?);
            return Ok(["referenced", "rsv_data"]
                .map(|it| mounted.btrfs.figure(id, it))
                .iter()
                .sum());
        }
        let count = |found: &folder::Found| {
            bytes += found.meta.blocks() * 512;
            Ok(Next::Enter)
        };
        folder::walk(&root, count, |_, _| Ok(()))?;
        Ok(bytes)
    }

    /// Returns once its files are safely on the disk.
    pub fn sync(&self) -> Result<()> {
        match &self.pool {
            Some(pool) => Ok(pool.mount()?.btrfs.sync()?),
            None => Ok(artifacts::sync(&self.files.path)?),
        }
    }
}
