//! Ends sandboxes on any host, and those that have none. The database hears of it first, so that
//! nothing is destroyed while that is away, and nothing that was killed comes back.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;

use super::requests::Request;
use super::{Member, moving, unconfirmed};
use crate::cluster::directory::Row;
use crate::engine::{Code, Filter, Owner, Prune, Pruned, Result};
use crate::store::{EndReason, Ending, Record};

const ATTEMPTS: u32 = 6;
const RETRY: Duration = Duration::from_millis(50);
const KILLS_AT_ONCE: usize = 64;

impl Member {
    /// Returns its id.
    pub async fn kill(self: &Arc<Self>, owner: &Owner, key: &str, cause: &str) -> Result<String> {
        let own = self.engine()?.sandboxes.of_any_owner(key).map(|_| self.host_id.clone());
        let known = own.or_else(|| self.routes.get(&(owner.to_string(), key.into())));
        if let Some(host) = known.filter(|_| crate::engine::ids::IdKind::Sandbox.has_id(key)) {
            match self.kill_on(&host, owner, key, cause).await {
                Ok(true) => return Ok(key.into()),
                Err(error) if error.code != Code::Unavailable || host == self.host_id => {
                    return Err(error);
                }
                _ => {}
            }
        }
        self.kill_row(owner, self.find_row(owner, key).await?, cause).await
    }

    /// Returns their ids.
    pub async fn kill_matching(
        self: &Arc<Self>,
        owner: &Owner,
        filter: &Filter,
        cause: &str,
    ) -> Result<Vec<String>> {
        let rows = self.scan(owner, filter, ("", usize::MAX)).await?;
        let kills: Vec<_> = rows.into_iter().map(|row| self.kill_row(owner, row, cause)).collect();
        let results: Vec<_> = stream::iter(kills).buffered(KILLS_AT_ONCE).collect().await;
        let killed = results.iter().filter(|it| it.is_ok()).count();
        let results =
            results.into_iter().filter(|it| !it.as_ref().is_err_and(|it| it.code == Code::Ended));
        results.collect::<Result<_>>().map_err(|error| match killed {
            0 => error,
            _ => error.halfway(format_args!("only {killed} were killed")),
        })
    }

    pub(super) async fn kill_here(
        self: Arc<Self>,
        owner: Owner,
        ids: Vec<String>,
        cause: String,
    ) -> Result<Vec<String>> {
        let (engine, mut killed) = (self.engine()?, Vec::new());
        for id in ids {
            let _alone = self.moves.lock(&id).await;
            let Some(sandbox) =
                engine.sandboxes.get(&owner, &id).filter(|_| !self.lost.lock().contains_key(&id))
            else {
                continue;
            };
            {
                let _no_change_meanwhile = sandbox.writing.lock().await;
                let record = ended(sandbox.record().clone(), EndReason::Killed, &cause);
                self.propose(&record).await.inspect_err(|_| self.note_change(&sandbox))?;
                // The database needs to hear no more of it.
                sandbox.record().holding = None;
            }
            killed.extend(engine.sandboxes.kill(&[sandbox], &cause).await?);
        }
        Ok(killed)
    }

    /// Returns false if it has changed since the row was read, or has a live host again.
    pub(super) async fn end_without_host(
        &self,
        row: &Row<Record>,
        reason: EndReason,
        cause: &str,
    ) -> Result<bool> {
        let record = ended(row.record.clone(), reason, cause);
        let ended =
            self.directory.end((&record.id, &record.owner), (row.epoch, row.version), &record);
        ended.await.map_err(unconfirmed)
    }

    /// It begins only if every host answers.
    pub(in crate::engine) async fn prune_sandboxes(
        self: &Arc<Self>,
        owner: &Owner,
        prune: Prune,
    ) -> Result<Vec<Pruned>> {
        self.check_lease()?;
        self.reach_all().await?;
        let pruned = self.prune_everywhere(owner, prune).await;
        pruned
            .map_err(|it| if prune.dry_run { it } else { it.halfway("some may have been pruned") })
    }

    /// Of those without a host, only one whose last use is known for certain.
    async fn prune_everywhere(
        self: &Arc<Self>,
        owner: &Owner,
        prune: Prune,
    ) -> Result<Vec<Pruned>> {
        let mut pruned = Vec::new();
        for row in self.directory.without_host::<Record>(false).await? {
            let Record { owner: whose, last_used, wake_on_start, instance, .. } = &row.record;
            if instance.is_none()
                && !wake_on_start
                && prune.covers(owner, whose, *last_used)
                && (prune.dry_run
                    || self.end_without_host(&row, EndReason::Killed, "it was pruned").await?)
            {
                pruned.push(Pruned::of_sandbox(&row.record));
            }
        }
        let hosts = self.live_hosts();
        let asked = hosts.iter().map(|host| {
            self.ask::<Vec<Pruned>>(host, Request::Prune { owner: owner.clone(), prune })
        });
        for answer in join_all(asked).await {
            pruned.extend(answer?);
        }
        Ok(pruned)
    }

    async fn kill_row(
        self: &Arc<Self>,
        owner: &Owner,
        mut row: Row<Record>,
        cause: &str,
    ) -> Result<String> {
        let id = row.record.id.clone();
        for attempt in 0..ATTEMPTS {
            let is_killed = match row.host.as_ref().filter(|_| row.has_live_host) {
                Some(host) => self.kill_on(host, owner, &id, cause).await?,
                None => self.end_without_host(&row, EndReason::Killed, cause).await?,
            };
            if is_killed {
                return Ok(id);
            }
            // It has just left that host, or that host has yet to store it.
            if let Some(host) = row.host.as_ref().filter(|_| row.has_live_host && attempt > 0) {
                let _ = self.ask::<()>(host, Request::TakeOver { id: id.clone() }).await;
            }
            tokio::time::sleep(RETRY * attempt).await;
            row = self.find_row(owner, &id).await?;
        }
        Err(moving(&id))
    }

    async fn kill_on(
        self: &Arc<Self>,
        host: &str,
        owner: &Owner,
        id: &str,
        cause: &str,
    ) -> Result<bool> {
        let request =
            Request::Kill { owner: owner.clone(), ids: vec![id.into()], cause: cause.into() };
        self.routes.forget(&(owner.to_string(), id.into()));
        Ok(!self.ask::<Vec<String>>(host, request).await?.is_empty())
    }
}

fn ended(record: Record, reason: EndReason, cause: &str) -> Record {
    let at =
        record.deadline.filter(|_| reason == EndReason::Expired).unwrap_or_else(Timestamp::now);
    Record {
        ending: Some(Ending { at, reason, cause: cause.into() }),
        checkpoint: None,
        rollback: None,
        ..record
    }
}
