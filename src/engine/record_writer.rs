//! Writes a sandbox's record. Its task and its autosave both do, and so take turns.

use tokio::sync::MutexGuard;

use super::sandbox::Sandbox;
use super::{Engine, Result, blocking};
use crate::store::{Durability, Record};

pub struct RecordWriter<'a> {
    pub sandbox: &'a Sandbox,
    _turn: MutexGuard<'a, ()>,
}

impl Sandbox {
    pub async fn record_writer(&self) -> RecordWriter<'_> {
        RecordWriter { sandbox: self, _turn: self.writing.lock().await }
    }
}

impl Engine {
    /// Changes the record only if the change can be stored.
    pub(super) async fn commit(
        &self,
        RecordWriter { sandbox, .. }: &RecordWriter<'_>,
        durability: Durability,
        change: impl Fn(&mut Record),
    ) -> Result<()> {
        if !sandbox.throwaway {
            let (store, before) = (self.store.clone(), sandbox.record().clone());
            let mut after = before.clone();
            change(&mut after);
            let saved = blocking(move || {
                let saved = store.save(&after, durability);
                // A write that could not be synced may be there all the same.
                if saved.is_err() && matches!(durability, Durability::Sure) {
                    let _ = store.save(&before, Durability::Lazy);
                }
                Ok(saved?)
            });
            saved.await.map_err(|error| self.blame_disk(error))?;
        }
        change(&mut sandbox.record());
        Ok(())
    }
}
