//! Removes the sandboxes and snapshots that have not been used for a while.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::sandbox::{Sandbox, TaskCommand};
use super::{Engine, Owner, Result, State};
use crate::store::{Record, SnapshotRecord};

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
        let mut pruned = match engine.cluster() {
            Some(cluster) => cluster.prune_sandboxes(owner, self).await?,
            None => self.sandboxes_here(engine, owner).await,
        };
        let snapshots = &engine.snapshots;
        let is_stale = |it: &SnapshotRecord| self.covers(owner, &it.owner, it.last_used);
        snapshots.catch_up().await?;
        match self.dry_run {
            true => pruned
                .extend(snapshots.select(None, is_stale).iter().map(|it| of_snapshot(&it.record))),
            false => pruned.extend(snapshots.remove(None, is_stale).await?.iter().map(of_snapshot)),
        }
        pruned.sort_by_key(|it| it.last_used);
        Ok(pruned)
    }

    pub(super) async fn sandboxes_here(self, engine: &Engine, owner: &Owner) -> Vec<Pruned> {
        let (mut sandboxes, before) = (engine.sandboxes.lock().all(), self.cutoff());
        sandboxes.retain(|sandbox| {
            let is_active = sandbox.ephemeral || sandbox.status().state == State::Running;
            let record = sandbox.record();
            !is_active
                && !record.wake_on_start
                && self.covers(owner, &record.owner, record.last_used)
        });
        let end = async |sandbox: &Arc<Sandbox>| {
            let listed = Pruned::of_sandbox(&sandbox.record());
            (self.dry_run || sandbox.end_if_unused_since(before).await).then_some(listed)
        };
        join_all(sandboxes.iter().map(end)).await.into_iter().flatten().collect()
    }

    pub(super) fn covers(self, caller: &Owner, owner: &str, last_used: Timestamp) -> bool {
        (self.all_owners || owner == caller.to_string()) && last_used < self.cutoff()
    }

    fn cutoff(self) -> Timestamp {
        Timestamp::now().checked_sub(self.older_than).unwrap_or(Timestamp::MIN)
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

impl Pruned {
    pub(super) fn of_sandbox(record: &Record) -> Self {
        Self {
            id: record.id.clone(),
            name: record.name.clone(),
            owner: record.owner.clone(),
            last_used: record.last_used,
            size: record.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.size),
        }
    }
}

fn of_snapshot(
    SnapshotRecord { id, name, owner, last_used, checkpoint, .. }: &SnapshotRecord,
) -> Pruned {
    let (id, name, owner) = (id.clone(), name.clone(), owner.clone());
    Pruned { id, name, owner, last_used: *last_used, size: checkpoint.size }
}
