//! Reads every stored checkpoint, to find damage before a wake does.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::sandbox::boot::BootSpec;
use super::{Engine, Error, Result, blocking};

pub struct Verification {
    pub checkpoints: usize,
    pub chunks: u64,
    /// The id of each sandbox and snapshot whose checkpoint is damaged, with its owner.
    pub affected: BTreeMap<String, String>,
}

impl Verification {
    pub async fn run(engine: &Arc<Engine>, cancel: CancellationToken) -> Result<Self> {
        let engine = engine.clone();
        blocking(move || {
            let go_on = || !cancel.is_cancelled() && !engine.closing.is_cancelled();
            let store = &engine.runtime.checkpoints;
            let (chunks, damaged) = store.chunks.verify(go_on).map_err(Error::internal)?;
            let (mut damaged, mut seen): (HashSet<_>, HashSet<_>) =
                (damaged.into_iter().collect(), [].into());
            let sandboxes = engine.sandboxes.lock().all();
            let sandboxes = sandboxes.into_iter().filter_map(|sandbox| {
                Some((sandbox.id.clone(), sandbox.owner.to_string(), sandbox.boot_spec().ok()?))
            });
            let snapshots = engine.snapshots.table.select(|_| true).into_iter().map(|snapshot| {
                let (record, artifacts) = (snapshot.record.clone(), snapshot.artifacts.clone());
                let (config, checkpoint) = (record.config, Some(record.checkpoint));
                (record.id, record.owner, BootSpec { config, checkpoint, artifacts })
            });
            let mut affected = BTreeMap::new();
            for (id, owner, boot_spec) in sandboxes.chain(snapshots).take_while(|_| go_on()) {
                // The two differ while a save is being recorded.
                let is_its =
                    |name: &String| boot_spec.checkpoint.as_ref().is_some_and(|it| it.id == *name);
                let Some(saved) =
                    boot_spec.saved().filter(|it| !it.files_only && is_its(&it.files.name))
                else {
                    continue;
                };
                let (name, _pin) = (&saved.files.name, store.pin(&saved.files));
                if seen.insert(name.clone())
                    && !store.is_packed(&saved.files).map_err(Error::internal)?
                    && saved.verify().is_err_and(|error| error.is::<crate::runtime::Damaged>())
                {
                    damaged.insert(name.clone());
                }
                affected.extend(damaged.contains(name).then_some((id, owner)));
            }
            let verification = Self { checkpoints: seen.len(), chunks, affected };
            go_on().then_some(verification).ok_or_else(Error::cancelled)
        })
        .await
    }
}
