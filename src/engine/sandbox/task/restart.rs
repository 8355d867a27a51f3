//! Restarts a sandbox on its files, with the gVisor, guest agent and storage that new ones get.
//!
//! A disk on the host is simply kept. Any other move needs a copy, which is made between two
//! instances that are not the sandbox's, so that a failure changes nothing.

use super::Task;
use crate::artifacts::ArtifactRef;
use crate::engine::sandbox::boot::{BootSpec, Purpose};
use crate::engine::sandbox::live_instance::LiveInstance;
use crate::engine::snapshots::checkpoint::Draft;
use crate::engine::storage::{self, Artifacts};
use crate::engine::{Code, Error, Result, blocking};
use crate::store::{Checkpoint, Durability, SandboxConfig};
use crate::wire::Envs;

impl Task {
    /// Leaves it hibernated.
    pub(super) async fn restart(&mut self, disk_mb: Option<u64>) -> Result<()> {
        self.mark_used();
        let (old, host) = (self.boot_spec()?, self.engine.host().await?);
        let mut binaries = host.binaries.clone();
        binaries.options.linked = old.config.linked;
        let config = SandboxConfig {
            agent_digest: binaries.agent.name.clone(),
            runsc: storage::runsc_record(host),
            disk_mb: old.config.disk_mb.max(disk_mb.unwrap_or_default()),
            ..old.config.clone()
        };
        let artifacts =
            Artifacts { binaries, checkpoint: None, initial_envs: None, ..old.artifacts.clone() };
        let new = BootSpec { config, checkpoint: None, artifacts };

        let keeps_disk = old.config.runsc.host_storage && new.config.runsc.host_storage;
        let is_at_rest = self.live.is_none() && self.sandbox.record().initial.is_none();
        let saved = match (keeps_disk, is_at_rest) {
            (true, _) if self.live.is_some() => self.stop_on_files().await?,
            (true, true) => files_of(&old)?,
            (false, true) => self.copy_files(old, &new).await.map_err(|error| {
                error.context(format_args!(
                    "sandbox {} could not be restarted, and is as it was",
                    self.sandbox.id
                ))
            })?,
            _ => {
                return Err(Code::Conflict
                    .because("the sandbox has just crashed or been rolled back; try again"));
            }
        };
        let (checkpoint, files) = saved;
        self.commit(Durability::Synced, |record| {
            (record.config, record.checkpoint) = (new.config.clone(), Some(checkpoint.clone()));
        })
        .await?;
        *self.sandbox.artifacts() = Some(Artifacts { checkpoint: Some(files), ..new.artifacts });
        self.engine.storage.collect_garbage().await;
        tracing::info!(sandbox = self.sandbox.id, "restarted");
        Ok(())
    }

    /// Ends the instance, and keeps its disk.
    async fn stop_on_files(&mut self) -> Result<(Checkpoint, ArtifactRef)> {
        self.finish_autosave().await;
        let interrupted = "the sandbox was restarted while this call was in progress";
        let name = self.detach_instance(Code::Interrupted.because(interrupted)).unwrap_or_default();
        let disk = self.engine.runtime.acquire_checkpoint(&name);
        self.engine.teardown.destroy(&name).await;
        match self.engine.runtime.unsaved_files(disk, None).await {
            Some(files) => self.record_files(files).await,
            None => self.on_crash("its disk has gone".into()).await.unwrap_or_default(),
        }
        files_of(&self.boot_spec()?)
    }

    /// Returns a checkpoint of a new guest that has the files and envs of the old one.
    async fn copy_files(
        &self,
        mut old: BootSpec,
        new: &BootSpec,
    ) -> Result<(Checkpoint, ArtifactRef)> {
        if old.config.runsc.host_storage {
            old.checkpoint = Some(files_of(&old)?.0);
        }
        let source = self.boot_copy(&old).await?;
        let filled = async {
            let envs = source.read_envs(&new.artifacts.binaries).await;
            let target = self.boot_copy(new).await?;
            let copied = source.instance.copy_files_to(&target.instance).await;
            let copied = copied.map_err(|error| Code::Unavailable.because(format!("{error:#}")));
            let name = target.instance.name().to_owned();
            let copied = copied.map(|note| (target, envs, note));
            self.engine.teardown.destroy_on_error(&name, copied).await
        };
        let filled = filled.await;
        self.engine.discard(source).await;
        let (mut target, envs, note) = filled?;
        let saved = self.save_copy(&mut target, envs).await;
        self.engine.discard(target).await;
        saved.inspect(|_| self.sandbox.add_notes(note.into_iter().map(Into::into).collect()))
    }

    /// It can reach nothing.
    async fn boot_copy(&self, boot_spec: &BootSpec) -> Result<Box<LiveInstance>> {
        self.engine
            .boot_for(&self.sandbox.owner, Purpose::Copy(&self.sandbox), boot_spec, false)
            .await
    }

    async fn save_copy(
        &self,
        target: &mut LiveInstance,
        envs: Result<Envs>,
    ) -> Result<(Checkpoint, ArtifactRef)> {
        let (envs, lost) =
            envs.map_or_else(|error| (Envs::new(), Some(error)), |envs| (envs, None));
        target.configure(envs).await?;
        let reservation = self.engine.capacity.reserve_to_save(&target.instance.meter, false)?;
        target.freeze().await;
        target.pause().await?;
        let draft = Draft::write(&self.engine, target, Vec::new(), reservation).await?;
        let saved = blocking(move || draft.seal()).await?;
        let lost = lost.map(|error| {
            format!(
                "its envs could not be read ({}), and are lost; pass them with each call",
                error.message
            )
        });
        self.sandbox.add_notes(lost.into_iter().map(Into::into).collect());
        Ok(saved)
    }
}

/// The boot spec's checkpoint, without its memory.
fn files_of(boot_spec: &BootSpec) -> Result<(Checkpoint, ArtifactRef)> {
    let saved = boot_spec.checkpoint.clone().zip(boot_spec.artifacts.checkpoint.clone());
    let (checkpoint, files) = saved.ok_or_else(|| Error::internal("there is no checkpoint"))?;
    Ok((Checkpoint { files_only: true, memory_bytes: 0, jobs: Vec::new(), ..checkpoint }, files))
}
