//! Takes a sandbox with host storage on from its files, when its memory is lost.
//!
//! Memory is valid only with the files that it was saved with. So a sandbox whose files are newer
//! than its checkpoint gets a checkpoint of those alone, and the other is kept as a snapshot.

use jiff::Timestamp;

use super::Task;
use crate::engine::sandbox::boot::BootSpec;
use crate::engine::snapshots::SavedState;
use crate::engine::snapshots::checkpoint::record_of;
use crate::engine::{Error, Result};
use crate::runtime::CheckpointFiles;
use crate::store::{Durability, Reboot, Rollback};
use crate::wire::Remedy;

impl Task {
    /// Destroys an instance with host storage, and returns its files unless the checkpoint has
    /// them.
    pub(super) async fn unsaved_files(&mut self) -> Option<CheckpointFiles> {
        let record = self.sandbox.record().clone();
        let is_wanted = record.config.runsc.host_storage && self.lifecycle.is_changed();
        let name = record.instance.filter(|_| is_wanted)?;
        let disk = self.engine.runtime.acquire_checkpoint(&name);
        // The count goes with the cgroup.
        self.sandbox.record().cpu_seconds +=
            self.live.as_ref().map_or(0.0, |it| it.instance.meter.cpu_seconds());
        // Until all of gVisor has gone, it may still write.
        self.engine.teardown.destroy(&name).await;
        self.engine.runtime.unsaved_files(disk, record.checkpoint.map(|it| it.id)).await
    }

    pub(super) async fn reboot_after_crash(&mut self, files: CheckpointFiles, cause: String) {
        tracing::warn!(sandbox = self.sandbox.id, cause, "going on from its files");
        self.note_reboot(cause, self.live.is_none()).await;
        self.refuse_snapshots();
        self.detach_instance(self.interrupted());
        self.record_files(files).await;
    }

    /// After a boot has failed with `error`: if only the checkpoint's memory is to blame, has the
    /// next boot do without it. Otherwise returns the error.
    pub(super) async fn give_up_memory(&mut self, error: Error) -> Result<()> {
        let has_files = self.sandbox.record().config.runsc.host_storage;
        if !has_files || error.remedy != Some(Remedy::ReplaceCheckpoint) {
            return Err(error);
        }
        let cause = error.message;
        tracing::warn!(sandbox = self.sandbox.id, cause, "going on from its files");
        self.note_reboot(cause, false).await;
        if let Some(checkpoint) = &mut self.sandbox.record().checkpoint {
            (checkpoint.files_only, checkpoint.memory_bytes, checkpoint.jobs) =
                (true, 0, Vec::new());
        }
        Ok(())
    }

    /// Makes the files of the instance that has gone the sandbox's checkpoint.
    pub(super) async fn record_files(&mut self, files: CheckpointFiles) {
        let (checkpoint, files) = record_of(files, Timestamp::now(), Vec::new());
        self.lifecycle.roll_back(true);
        // If this cannot be stored, the next daemon finds the same files by the instance's name.
        self.record_fact(Durability::Synced, |record| {
            (record.checkpoint, record.initial) = (Some(checkpoint), None);
            (record.instance, record.wake_on_start) = (None, false);
        })
        .await;
        if let Some(artifacts) = &mut *self.sandbox.artifacts() {
            (artifacts.checkpoint, artifacts.initial_envs) = (Some(files), None);
        }
        self.engine.storage.collect_garbage().await;
    }

    async fn note_reboot(&mut self, cause: String, after_downtime: bool) {
        let record = self.sandbox.record().clone();
        let to = record.checkpoint.map_or(record.created_at, |checkpoint| checkpoint.at);
        let reboot = Some(Reboot { snapshot: self.preserve_checkpoint().await, after_downtime });
        self.sandbox.note_rollback(Rollback {
            to,
            at: Some(Timestamp::now()),
            to_start: false,
            cause,
            reboot,
        });
    }

    /// Returns the id of a snapshot of the checkpoint, if that has memory.
    async fn preserve_checkpoint(&self) -> Option<String> {
        let BootSpec { config, checkpoint, mut artifacts } = self.boot_spec().ok()?;
        let checkpoint = checkpoint.filter(|it| !it.files_only)?;
        artifacts.checkpoint.as_ref().filter(|files| self.engine.runtime.checkpoints.has(files))?;
        artifacts.initial_envs = None;
        let saved = SavedState { config, checkpoint, artifacts };
        let kept = self.engine.snapshots.preserve(&self.sandbox, saved).await;
        let note = |error: Error| {
            error.into_note().context("its last save could not be kept as a snapshot")
        };
        kept.map_err(|error| self.sandbox.add_notes(vec![note(error)])).ok()
    }
}
