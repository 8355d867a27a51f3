//! Writes a sandbox's record. Its task and its autosave both do, so a lock orders their writes.

use jiff::Timestamp;
use tokio::sync::MutexGuard;

use super::Sandbox;
use crate::artifacts::ArtifactRef;
use crate::engine::storage::{Artifacts, Storage};
use crate::engine::{Result, blocking};
use crate::store::{Checkpoint, Durability, Holding, Record};
use crate::wire::Envs;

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
        let stored = self.store(durability, change).await;
        self.tell_cluster();
        stored
    }

    /// The same for what a caller asks for, which a cluster's database must take first.
    pub async fn commit_everywhere(
        &self,
        durability: Durability,
        change: impl Fn(&mut Record),
    ) -> Result<()> {
        let Some(cluster) = &self.storage.cluster else {
            return self.store(durability, change).await;
        };
        let mut record = self.sandbox.record().clone();
        change(&mut record);
        let committed = async {
            Box::pin(cluster.propose(&record)).await?;
            self.store(durability, change).await
        };
        let committed = committed.await;
        if committed.is_err() || !record.is_last_save_uploaded() {
            self.tell_cluster();
        }
        committed
    }

    /// The first record of a sandbox that has just booted.
    pub async fn commit_new(
        &self,
        (envs, holds_name): (Envs, bool),
        change: impl Fn(&mut Record),
    ) -> Result<()> {
        let Some(cluster) = self.storage.cluster.as_ref().filter(|_| !self.sandbox.ephemeral)
        else {
            return self.store(Durability::Unsynced, change).await;
        };
        let mut record = self.sandbox.record().clone();
        change(&mut record);
        record.holding = Some(cluster.first_holding(&record));
        self.sandbox.record().holding.clone_from(&record.holding);
        let (registered, stored) = tokio::join!(
            Box::pin(cluster.register(&record, envs, holds_name)),
            self.store(Durability::Unsynced, change)
        );
        registered.and(stored)
    }

    /// The database has this already.
    pub async fn note_upload(&self, state: String, at: Timestamp) -> Result<()> {
        let note = |it: &mut Holding| {
            (it.uploaded_state, it.uploaded_at) = (Some(state.clone()), Some(at))
        };
        if self.sandbox.artifacts().is_none() {
            return Ok(());
        }
        self.store(Durability::Unsynced, |record| record.holding.iter_mut().for_each(note)).await
    }

    /// For a sandbox that has left this host. Nothing may be written of it after this.
    pub async fn remove(&self) -> Result<Option<Artifacts>> {
        let (store, id) = (self.storage.store.clone(), self.sandbox.id.clone());
        let artifacts = self.sandbox.artifacts().take();
        blocking(move || Ok(store.remove(&id).map(|()| artifacts)?)).await
    }

    fn tell_cluster(&self) {
        if let Some(cluster) = &self.storage.cluster
            && let Some(sandbox) =
                self.sandbox.mailbox.sandbox().filter(|it| it.record().holding.is_some())
        {
            cluster.note_change(&sandbox);
        }
    }

    async fn store(&self, durability: Durability, change: impl Fn(&mut Record)) -> Result<()> {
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
