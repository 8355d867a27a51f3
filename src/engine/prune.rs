//! Removes the sandboxes and snapshots that have not been used for a while.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::sandbox::{Command, Sandbox};
use super::{Engine, Owner, Result, State};
use crate::store::Snapshot;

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
    /// Of its checkpoint, which others may share.
    pub size: u64,
}

impl Engine {
    /// A sandbox that is in a call or has a job at work is never pruned.
    pub async fn prune(self: &Arc<Self>, owner: &Owner, prune: Prune) -> Result<Vec<Pruned>> {
        let before = Timestamp::now().checked_sub(prune.older_than).unwrap_or(Timestamp::MIN);
        let caller = owner.to_string();
        let is_stale =
            |whose: &str, last_used| (prune.all_owners || whose == caller) && last_used < before;

        let mut sandboxes = self.registry.lock().all();
        sandboxes.retain(|sandbox| {
            let is_at_work = sandbox.throwaway || sandbox.status().state == State::Running;
            let record = sandbox.record();
            !is_at_work && !record.at_work && is_stale(&record.owner, record.last_used)
        });
        let end = async |sandbox: &Arc<Sandbox>| {
            let listed = of_sandbox(sandbox);
            (prune.dry_run || sandbox.end_if_unused_since(before).await).then_some(listed)
        };
        let sandboxes = join_all(sandboxes.iter().map(end)).await;

        let is_stale = |snapshot: &Snapshot| is_stale(&snapshot.owner, snapshot.last_used);
        let snapshots = match prune.dry_run {
            true => self.snapshots.select(is_stale),
            false => self.remove_snapshots(|snapshot| is_stale(&snapshot.record)).await?,
        };
        let listed: Vec<_> = snapshots.into_iter().map(|it| of_snapshot(&it.record)).collect();
        self.tidy().await;
        let mut pruned: Vec<Pruned> = sandboxes.into_iter().flatten().chain(listed).collect();
        pruned.sort_by_key(|it| it.last_used);
        Ok(pruned)
    }
}

impl Sandbox {
    /// Its own task decides, so that a call which has just come in keeps it.
    async fn end_if_unused_since(&self, time: Timestamp) -> bool {
        let is_kept = self.request(|reply| Command::Prune(time, reply)).await.is_ok();
        !is_kept && {
            self.gone().await;
            self.holds().is_none()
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

fn of_snapshot(Snapshot { id, name, owner, last_used, checkpoint, .. }: &Snapshot) -> Pruned {
    let (id, name, owner) = (id.clone(), name.clone(), owner.clone());
    Pruned { id, name, owner, last_used: *last_used, size: checkpoint.size }
}
