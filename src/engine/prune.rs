//! Removes the sandboxes and snapshots that have not been used for a while.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::sandbox::{Sandbox, TaskCommand};
use super::snapshots::table::Snapshot;
use super::{Engine, Owner, Result, State};
use crate::store::SnapshotRecord;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Prune {
    pub older_than: Duration,
    pub dry_run: bool,
    pub all_owners: bool,
}

/// A sandbox or a snapshot.
#[derive(Serialize, Deserialize)]
pub struct Pruned {
    pub id: String,
    pub name: Option<String>,
    pub owner: String,
    pub last_used: Timestamp,
    /// The size of its checkpoint, which others may share.
    pub size: u64,
}

impl Prune {
    /// A sandbox that is in a call or has a running job is never pruned.
    pub async fn run(self, engine: &Engine, owner: &Owner) -> Result<Vec<Pruned>> {
        let before = Timestamp::now().checked_sub(self.older_than).unwrap_or(Timestamp::MIN);
        let caller = owner.to_string();
        let is_stale =
            |whose: &str, last_used| (self.all_owners || whose == caller) && last_used < before;

        let mut sandboxes = engine.sandboxes.lock().all();
        sandboxes.retain(|sandbox| {
            let is_active = sandbox.ephemeral || sandbox.status().state == State::Running;
            let record = sandbox.record();
            !is_active && !record.wake_on_start && is_stale(&record.owner, record.last_used)
        });
        let end = async |sandbox: &Arc<Sandbox>| {
            let listed = of_sandbox(sandbox);
            (self.dry_run || sandbox.end_if_unused_since(before).await).then_some(listed)
        };
        let sandboxes = join_all(sandboxes.iter().map(end)).await;

        let is_stale =
            |Snapshot { record, .. }: &Snapshot| is_stale(&record.owner, record.last_used);
        let (snapshots, of) = (&engine.snapshots, |it: &Arc<Snapshot>| of_snapshot(&it.record));
        let listed: Vec<_> = match self.dry_run {
            true => snapshots.table.select(is_stale).iter().map(of).collect(),
            false => snapshots.remove(is_stale).await?.iter().map(of_snapshot).collect(),
        };
        let mut pruned: Vec<Pruned> = sandboxes.into_iter().flatten().chain(listed).collect();
        pruned.sort_by_key(|it| it.last_used);
        Ok(pruned)
    }
}

impl Sandbox {
    /// Its own task decides, so that a call which has just come in keeps it.
    async fn end_if_unused_since(&self, time: Timestamp) -> bool {
        let is_kept = self.request(|reply| TaskCommand::Prune(time, reply)).await.is_ok();
        !is_kept && {
            self.gone().await;
            self.artifacts().is_none()
        }
    }
}

fn of_sandbox(sandbox: &Sandbox) -> Pruned {
    let record = sandbox.record();
    Pruned {
        id: record.id.clone(),
        name: record.name.clone(),
        owner: record.owner.clone(),
        last_used: record.last_used,
        size: record.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.size),
    }
}

fn of_snapshot(
    SnapshotRecord { id, name, owner, last_used, checkpoint, .. }: &SnapshotRecord,
) -> Pruned {
    let (id, name, owner) = (id.clone(), name.clone(), owner.clone());
    Pruned { id, name, owner, last_used: *last_used, size: checkpoint.size }
}
