//! Where a sandbox's files are. Every instance has one of two kinds of storage:
//!
//! | Storage | What the guest writes goes to | Files |
//! |---|---|---|
//! | Host | A btrfs subvolume, which outlives gVisor | `pool`, `pool_size`, `subvolume`, `quota`, `root`, `changes` |
//! | Overlay | gVisor's own overlay, and so into each checkpoint | `overlay`, `backing` |
//!
//! `choice` decides which new sandboxes get.

mod backing;
mod btrfs;
mod changes;
mod choice;
mod extents;
mod loop_device;
mod overlay;
mod pool;
mod pool_size;
mod quota;
mod root;
mod subvolume;
mod volume;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;

use super::paths::InstancePaths;
use super::process::{self, Reaper};
use super::{CheckpointFiles, InstanceSpec, Runtime, SYSTEM_PATH, blocking};
use crate::wire::Envs;
use backing::Backing;
use overlay::Medium;
use subvolume::{SLACK_BYTES, Subvolume};

pub use btrfs::mount_subvolume;
pub use choice::{Storage, StorageSetting};
pub use overlay::{check_host, slack_bytes};
pub use pool::DiskPool;
pub use volume::VolumeDisk;

/// The disk of an instance that has not started yet.
pub enum Disk {
    /// It has a subvolume from [`Disk::before_start`] on.
    Host(Arc<DiskPool>, Option<Box<Subvolume>>),
    Overlay(Medium),
}

/// The disk of an instance that has.
pub enum LiveDisk {
    Host(Box<Subvolume>),
    /// With the file in which gVisor keeps what the guest has written.
    Overlay(File, Option<Backing>),
}

impl Disk {
    pub(super) async fn create(
        runtime: &Runtime,
        paths: &InstancePaths,
        instance_spec: &InstanceSpec,
    ) -> Result<Self> {
        if instance_spec.binaries.options.host_storage {
            runtime.disk_pool.prepare(&runtime.reaper).await?;
            return Ok(Self::Host(runtime.disk_pool.clone(), None));
        }
        Ok(Self::Overlay(Medium::create(paths, instance_spec, &runtime.reaper).await?))
    }

    /// The value of runsc's `--overlay2`.
    pub(super) fn overlay2(&self) -> String {
        match self {
            Self::Host(..) => "none".into(),
            Self::Overlay(medium) => format!("root:{}", medium.name),
        }
    }

    /// Gives the instance the image's files, and the checkpoint's. gVisor does that for its
    /// overlay.
    pub(super) async fn before_start(
        &mut self,
        paths: &InstancePaths,
        instance_spec: &InstanceSpec,
        checkpoint: Option<&CheckpointFiles>,
    ) -> Result<()> {
        let Self::Host(pool, slot) = self else { return Ok(()) };
        let (pool, paths, checkpoint) = (pool.clone(), paths.clone(), checkpoint.cloned());
        let (image, limit) =
            (instance_spec.image_layers.clone(), instance_spec.resources.disk_mb << 20);
        let made = blocking(move || {
            let subvolume = pool
                .add(&paths.name, checkpoint.as_ref(), limit)
                .context("making the sandbox's disk")?;
            let is_reboot = checkpoint.as_ref().is_some_and(|it| it.files_only);
            let mounted = subvolume
                .quota
                .with_room(SLACK_BYTES, || root::install(&subvolume, &paths, &image, is_reboot));
            mounted.context("mounting the sandbox's disk")?;
            // A restore writes out the deleted files that were open. The guest can get at this
            // slack for a moment, so it must not grow with what is in use.
            subvolume.quota.allow(checkpoint.map_or(0, |it| it.size) + SLACK_BYTES)?;
            Ok(subvolume.into())
        });
        *slot = Some(made.await?);
        Ok(())
    }

    /// Sets the limit, which had slack for a restore.
    pub(super) async fn after_start(self, paths: &InstancePaths, sentry: Pid) -> Result<LiveDisk> {
        match self {
            Self::Host(_, subvolume) => {
                let subvolume = subvolume.context("the sandbox has no disk")?;
                blocking(move || subvolume.quota.allow(0).map(|()| LiveDisk::Host(subvolume))).await
            }
            Self::Overlay(medium) => {
                medium.remove_slack().await?;
                LiveDisk::in_overlay(sentry, paths)
            }
        }
    }
}

impl LiveDisk {
    pub(super) async fn on_host(
        pool: Arc<DiskPool>,
        paths: &InstancePaths,
        disk_mb: u64,
    ) -> Result<Self> {
        let name = paths.name.clone();
        blocking(move || {
            let disk = Self::Host(Subvolume::open(&pool, &name, disk_mb << 20, None)?.into());
            disk.resize(disk_mb).map(|()| disk)
        })
        .await
    }

    pub(super) fn in_overlay(sentry: Pid, paths: &InstancePaths) -> Result<Self> {
        let file = process::files_named(sentry, "runsc-filestore").next();
        let file = file.context("gVisor has no overlay file, so no disk limit would hold")?;
        let backing = Backing::of(&file, paths.disk())?;
        Ok(Self::Overlay(file, backing))
    }

    pub fn used_bytes(&self) -> u64 {
        match self {
            Self::Host(subvolume) => subvolume.quota.used_bytes(),
            Self::Overlay(file, _) => file.metadata().map_or(0, |file| file.blocks() * 512),
        }
    }

    /// What a save must write of it.
    pub fn bytes_to_save(&self) -> u64 {
        match self {
            Self::Host(subvolume) => subvolume.quota.unwritten_bytes(),
            Self::Overlay(..) => self.used_bytes(),
        }
    }

    /// Whether writes fail because the host's disk is full.
    pub fn is_closed(&self) -> bool {
        match self {
            Self::Host(subvolume) => subvolume.pool.is_full(),
            Self::Overlay(_, backing) => backing.iter().any(Backing::is_closed),
        }
    }

    /// Present if a full host disk could damage it.
    pub fn backing(&self) -> Option<&Backing> {
        match self {
            Self::Host(_) => None,
            Self::Overlay(_, backing) => backing.as_ref(),
        }
    }

    /// Blocks. An overlay gets a new size only when it is restored.
    pub fn resize(&self, disk_mb: u64) -> Result<()> {
        let Some(subvolume) = self.subvolume() else { return Ok(()) };
        subvolume.pool.provide_for(&subvolume.name, disk_mb << 20);
        subvolume.quota.set_limit(disk_mb << 20)
    }

    /// Whether its figures and its limit need [`Self::refresh`] to stay right.
    pub fn needs_refreshing(&self) -> bool {
        self.subvolume().is_some()
    }

    /// Whether the wrong writes could fail or succeed, for want of a refresh.
    pub fn is_refresh_urgent(&self) -> bool {
        self.subvolume().is_some_and(|it| it.quota.is_tight() || it.quota.is_doubtful())
    }

    /// Takes account of what the guest has deleted. Unless it `is_urgent`, it may put that off.
    /// Blocks.
    pub fn refresh(&self, is_urgent: bool) -> Result<()> {
        self.subvolume().map_or(Ok(()), |it| it.quota.refresh(is_urgent))
    }

    /// The variables that the guest agent has been given, for a boot on these files.
    pub fn envs(&self) -> Result<Envs> {
        self.subvolume().map_or(Ok(Envs::new()), Subvolume::envs)
    }

    /// Blocks.
    pub fn add_envs(&self, envs: Envs) -> Result<()> {
        self.subvolume().map_or(Ok(()), |subvolume| subvolume.add_envs(envs))
    }

    /// Blocks until the files are safely stored, for the checkpoint with this id.
    pub(super) fn save(&self, checkpoint: &str) -> Result<()> {
        self.subvolume().map_or(Ok(()), |subvolume| subvolume.snapshot(checkpoint))
    }

    fn subvolume(&self) -> Option<&Subvolume> {
        match self {
            Self::Host(subvolume) => Some(subvolume),
            Self::Overlay(..) => None,
        }
    }
}

fn is_installed(program: &str) -> bool {
    std::env::split_paths(SYSTEM_PATH).any(|folder| folder.join(program).exists())
}

async fn mkfs(program: &str, options: &str, image: &Path, reaper: &Reaper) -> Result<()> {
    let mut mkfs = process::command(program);
    mkfs.env_clear().env("PATH", SYSTEM_PATH).args(options.split_whitespace()).arg(image);
    mkfs.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let status = reaper.run(mkfs, Duration::from_secs(60)).await?;
    ensure!(status.success(), "{program} failed ({status})");
    Ok(())
}
