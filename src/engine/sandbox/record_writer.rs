//! Writes a sandbox's record. Its task and its autosave both do, so a lock orders their writes.

use tokio::sync::MutexGuard;

use super::Sandbox;
use crate::artifacts::ArtifactRef;
use crate::engine::storage::Storage;
use crate::engine::{Result, blocking};
use crate::store::{Checkpoint, Durability, Record};

pub struct RecordWriter<'a> {
    sandbox: &'a Sandbox,
    storage: &'a Storage,
    _exclusive: MutexGuard<'a, ()>,
}

impl Sandbox {
    pub async fn record_writer<'a>(&'a self, storage: &'a Storage) -> RecordWriter<'a> {
        RecordWriter { sandbox: self, storage, _exclusive: self.writing.lock().await }
    }
}

impl RecordWriter<'_> {
    /// Changes the record only if the change can be stored.
    pub async fn commit(&self, durability: Durability, change: impl Fn(&mut Record)) -> Result<()> {
        if !self.sandbox.ephemeral {
            let (store, before) = (self.storage.store.clone(), self.sandbox.record().clone());
            let mut after = before.clone();
            change(&mut after);
            let saved = blocking(move || {
                let saved = store.save(&after, durability);
                // A write that could not be synced may be there all the same.
                if saved.is_err() && matches!(durability, Durability::Synced) {
                    let _ = store.save(&before, Durability::Unsynced);
                }
                Ok(saved?)
            });
            saved.await.map_err(|error| self.storage.explain_if_disk_full(error))?;
        }
        change(&mut self.sandbox.record());
        Ok(())
    }

    /// Records the checkpoint as the sandbox's own, and only then releases the previous one.
    pub async fn commit_checkpoint(
        &self,
        (checkpoint, files): (Checkpoint, ArtifactRef),
    ) -> Result<()> {
        let committed = self.commit(Durability::Synced, |record| {
            (record.checkpoint, record.initial) = (Some(checkpoint.clone()), None);
        });
        committed.await?;
        if let Some(artifacts) = &mut *self.sandbox.artifacts() {
            (artifacts.checkpoint, artifacts.initial_envs) = (Some(files), None);
        }
        Ok(())
    }
}
