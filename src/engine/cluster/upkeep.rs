//! The cluster's periodic work. What needs doing only once is done by the live host with the lowest
//! id, and does no harm if two hosts take themselves for that.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::hosts::OwnerUsage;
use super::replica::SNAPSHOT;
use super::{Failures, Member};
use crate::cluster::catalog::Expected;
use crate::cluster::directory::Row;
use crate::engine::{Engine, Result};
use crate::store::{EndReason, Record};

const TOMBSTONE_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
/// For this many leases, a host that is gone stays listed, and an archive outlives its last use.
const GRACE_LEASES: u32 = 20;
const TAKEOVERS_AT_ONCE: usize = 8;

impl Member {
    pub(super) fn start_upkeep(self: &Arc<Self>, engine: &Engine) {
        let lease = self.lease.length;
        self.repeat(engine, "look after sandboxes without a host", lease / 3, Self::attend_to_due);
        self.repeat(engine, "trim the cache", lease, |it| async move { it.trim_cache().await });
        self.repeat(engine, "clear out the cluster's leftovers", lease * 4, Self::clear_out);
        tokio::spawn(engine.closing.clone().run_until_cancelled_owned(self.clone().keep_sharing()));
    }

    fn repeat<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        engine: &Engine,
        what: &'static str,
        period: Duration,
        work: fn(Arc<Self>) -> F,
    ) {
        let (member, mut failures) = (self.clone(), Failures::default());
        tokio::spawn(engine.closing.clone().run_until_cancelled_owned(async move {
            loop {
                sleep(period).await;
                if member.lease.is_held() {
                    failures.note(what, &work(member.clone()).await);
                }
            }
        }));
    }

    fn is_first(&self) -> bool {
        self.live_hosts().first() == Some(&self.host_id)
    }

    /// Uploads what this host has and the cluster lacks: at the start, and whenever there is more.
    async fn keep_sharing(self: Arc<Self>) {
        let mut failures = Failures::default();
        loop {
            let shared = self.share_local().await;
            failures.note("upload this host's images and snapshots", &shared);
            let pause = if shared.is_ok() { Duration::MAX } else { self.lease.length / 3 };
            let _ = timeout(pause, self.has_unshared.notified()).await;
        }
    }

    pub(super) async fn share_local(self: &Arc<Self>) -> Result<()> {
        let engine = self.engine()?;
        for (place, item) in self.local_items(&engine)? {
            if self.replica.get(&place).is_none() {
                self.put(&place, &item, Expected::Unknown).await?;
            }
        }
        let images = self.transfer(|transfer| {
            let (engine, archives) = (&transfer.engine, &transfer.member.archives);
            // A host that cannot run sandboxes yet has no programs.
            if let Ok(host) = transfer.wait(engine.host()) {
                transfer.send_programs(&host.binaries)?;
                transfer.wait(archives.keep_for_host(
                    &transfer.member.host_id,
                    &super::archives::program_names(&host.binaries),
                ))?;
            }
            engine
                .storage
                .images
                .list_all()?
                .iter()
                .try_for_each(|it| transfer.send_layer(&it.image.layer))
        });
        images.await.and(self.share_local_snapshots().await)
    }

    /// Those that had jobs go on elsewhere, and those that are past their time end.
    async fn attend_to_due(self: Arc<Self>) -> Result<()> {
        let usage = self.directory.usage_without_host().await?.into_iter();
        let usage = usage.map(|(owner, sandboxes, disk_bytes)| {
            (owner, OwnerUsage { sandboxes, disk_bytes, memory_bytes: 0 })
        });
        self.view.write().without_host = HashMap::from_iter(usage);
        if !self.is_first() {
            return Ok(());
        }
        let engine = self.engine()?;
        engine.snapshots.remove_expired_shared().await?;
        let mut rows = self.directory.without_host::<Record>(true).await?;
        rows.retain(|row| self.check_is_free(row).is_ok());
        let due: Vec<_> = rows.into_iter().map(|row| self.clone().attend_to(row)).collect();
        let results: Vec<_> = stream::iter(due).buffer_unordered(TAKEOVERS_AT_ONCE).collect().await;
        results.into_iter().collect()
    }

    async fn attend_to(self: Arc<Self>, row: Row<Record>) -> Result<()> {
        let Record { deadline, expiry, suspension, wake_on_start, .. } = &row.record;
        let is_to_suspend = expiry.suspends.is_some() && suspension.is_none();
        let cause = match deadline {
            Some(end) if *end <= Timestamp::now() && !is_to_suspend => {
                "it reached its max_alive_time"
            }
            None if row.is_uploaded && !wake_on_start => {
                "it was idle for longer than this host's operator allows"
            }
            _ => return self.rehome(&row).await.map(drop),
        };
        self.end_without_host(&row, EndReason::Expired, cause).await.map(drop)
    }

    async fn clear_out(self: Arc<Self>) -> Result<()> {
        if !self.is_first() || !self.lease.may_judge_others() {
            return Ok(());
        }
        let (grace, volumes) = (self.lease.length * GRACE_LEASES, self.shared_volumes(None));
        self.directory.forget_ended(TOMBSTONE_LIFETIME).await?;
        self.catalog.forget_removed(SNAPSHOT, TOMBSTONE_LIFETIME).await?;
        self.hosts.forget(grace, &Vec::from_iter(volumes.into_iter().map(|it| it.host))).await?;
        Ok(self.archives.collect(grace).await?)
    }
}
