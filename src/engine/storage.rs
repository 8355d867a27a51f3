//! What the engine keeps on the disk: the records, and the artifacts that they refer to.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::capacity::host_disk::OPEN_ABOVE_MB;
use super::{Code, Error, HostDisk, Member, Result, blocking};
use crate::artifacts::{ArtifactRef, ArtifactStore};
use crate::image::ImageStore;
use crate::runtime::{Host, RunscOptions, Runtime, RuntimeBinaries};
use crate::store::{Checkpoint, RunscRecord, SandboxConfig, Store};

const TOMBSTONE_LIFETIME: SignedDuration = SignedDuration::from_hours(7 * 24);

pub struct Storage {
    pub store: Arc<Store>,
    pub(super) images: ImageStore,
    pub(super) initial_envs: ArtifactStore,
    /// Present if the records are shared with other hosts.
    pub(super) cluster: Option<Arc<Member>>,
    runtime: Arc<Runtime>,
}

/// What a sandbox or a snapshot is made of. It stays on the disk while this lives, which must be
/// for as long as a durable record names it.
#[derive(Clone)]
pub struct Artifacts {
    pub image: ArtifactRef,
    pub binaries: RuntimeBinaries,
    pub checkpoint: Option<ArtifactRef>,
    pub initial_envs: Option<ArtifactRef>,
}

pub fn runsc_options(SandboxConfig { runsc, linked, .. }: &SandboxConfig) -> RunscOptions {
    let RunscRecord { directfs, sized_overlay, host_storage, .. } = *runsc;
    RunscOptions { directfs, sized_overlay, host_storage, linked: *linked }
}

pub fn runsc_record(Host { binaries, runsc_version, .. }: &Host) -> RunscRecord {
    let RunscOptions { directfs, sized_overlay, host_storage, .. } = binaries.options;
    let (digest, version) = (binaries.runsc.name.clone(), runsc_version.clone());
    RunscRecord { digest, version, directfs, sized_overlay, host_storage }
}

impl Storage {
    pub(super) fn open(
        state: &Path,
        store: Arc<Store>,
        runtime: Arc<Runtime>,
        cluster: Option<Arc<Member>>,
    ) -> anyhow::Result<Self> {
        let images = ImageStore::open(state.join("images"))?;
        let initial_envs = ArtifactStore::open(&state.join("envs"))?;
        Ok(Self { store, images, initial_envs, cluster, runtime })
    }

    pub fn disk(&self) -> &HostDisk {
        &self.runtime.disk
    }

    /// For a record of an earlier daemon's. `unpacked` has the checkpoints that it left so.
    pub(super) fn acquire(
        &self,
        config: &SandboxConfig,
        checkpoint: Option<&Checkpoint>,
        unpacked: &HashSet<String>,
    ) -> Artifacts {
        let (runsc, options) = (&config.runsc.digest, runsc_options(config));
        let acquire = |Checkpoint { id, size, hash, .. }: &Checkpoint| {
            let files = self.runtime.acquire_checkpoint(id);
            if unpacked.contains(id) {
                self.runtime.checkpoints.adopt(&files, *size, hash);
            }
            files
        };
        Artifacts {
            image: self.images.acquire(&config.image_digest),
            binaries: self.runtime.acquire_binaries(runsc, &config.agent_digest, options),
            checkpoint: checkpoint.map(acquire),
            initial_envs: None,
        }
    }

    /// Removes the artifacts that have lost their last reference.
    pub(super) async fn collect_garbage(self: &Arc<Self>) {
        let storage = self.clone();
        let collected = blocking(move || {
            let (files, images) = (storage.runtime.collect(), storage.images.collect());
            storage.initial_envs.collect(|_| false).map_err(Error::internal)?;
            files?;
            Ok(images?)
        });
        if let Err(error) = collected.await {
            tracing::warn!("cannot remove unused files: {error}");
        }
    }

    /// Removes old tombstones, and the artifacts that an earlier daemon left unreferenced. Blocks.
    pub(super) fn sweep(&self) -> Result<()> {
        let (files, images) = (self.runtime.sweep(), self.images.sweep());
        self.initial_envs.sweep(|_| false).map_err(Error::internal)?;
        self.store.forget_ended_before(Timestamp::now() - TOMBSTONE_LIFETIME)?;
        files?;
        Ok(images?)
    }

    /// Blames an internal error on the disk if that was just nearly full. Many programs take part
    /// in a boot, a save or a write of a record, and few of them say so. The failed step must have
    /// changed nothing.
    pub(super) fn explain_if_disk_full(&self, error: Error) -> Error {
        let is_full = || self.disk().least_free_mb().is_ok_and(|free| free < OPEN_ABOVE_MB);
        if error.code != Code::Internal || !is_full() {
            return error;
        }
        tracing::warn!("with the disk full: {error}");
        Error::disk_full()
    }
}
