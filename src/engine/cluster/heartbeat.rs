//! Holds the host's lease, pauses everything when that runs out, and takes it up again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::watch;
use tokio::time::sleep;

use super::{Failures, Member};
use crate::engine::Result;
use crate::engine::sandbox::TaskCommand;

/// What the last renewal has learnt of the database.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Pulse {
    revision: i64,
    database_started_at: SystemTime,
}

impl Member {
    /// Returns the task that renews the lease, which must outlive all of the engine's own.
    pub(super) fn start_heartbeat(self: &Arc<Self>, first: Pulse) -> tokio::task::JoinHandle<()> {
        let (sender, pulses) = watch::channel(first);
        let member = self.clone();
        tokio::spawn(async move {
            tokio::join!(member.keep_lease(sender), member.watch_lease(), member.follow(pulses));
        })
    }

    /// Renews the lease, or begins it anew. Nothing is resumed before this host knows which of its
    /// sandboxes the others have taken meanwhile.
    pub(super) async fn renew(&self) -> Result<Pulse> {
        let (renewal, (profile, load)) = (self.lease.begin_renewal(), self.view.read().own.clone());
        let renewed = self.hosts.renew(&*profile, &load).await?;
        // The lease has a connection of its own. A revoked token must not go on working for that.
        let is_outdated = self.replica.failing_for().is_some_and(|time| time > self.lease.length);
        let is_held = if is_outdated { self.lease.is_held() } else { self.lease.extend(renewal) };
        if !is_held {
            self.read_hosts().await?;
            self.reconcile().await?;
            self.catch_up().await?;
            self.lease.begin(renewal);
            tracing::info!(host = self.name, "this host holds its lease");
            self.check_all();
            self.has_unshared.notify_one();
        }
        Ok(Pulse { revision: renewed.revision, database_started_at: renewed.database_started_at })
    }

    async fn keep_lease(&self, pulses: watch::Sender<Pulse>) {
        let mut failures = Failures::default();
        loop {
            sleep(self.lease.heartbeat() / if failures.0 { 2 } else { 1 }).await;
            let renewed = self.renew().await.map(|pulse| pulses.send_modify(|it| *it = pulse));
            failures.note("renew the lease", &renewed);
        }
    }

    async fn watch_lease(&self) {
        let mut was_held = true;
        loop {
            let is_held = self.lease.is_held();
            if std::mem::replace(&mut was_held, is_held) && !is_held {
                tracing::warn!(
                    "the lease has run out, so every sandbox is paused until it is back"
                );
            }
            // Each time, since it may have been back for a moment.
            if !is_held {
                self.check_all();
            }
            // A timer stands still while the machine sleeps, and the lease does not.
            let most = self.lease.heartbeat();
            sleep(if is_held { self.lease.time_left().min(most) } else { most }).await;
        }
    }

    /// Keeps the view of the hosts and the copy of the catalog fresh.
    async fn follow(self: &Arc<Self>, mut pulses: watch::Receiver<Pulse>) {
        let (mut failures, mut started_at) =
            (Failures::default(), pulses.borrow().database_started_at);
        while pulses.changed().await.is_ok() {
            let Pulse { revision, database_started_at } = *pulses.borrow_and_update();
            let followed = async {
                if database_started_at != started_at {
                    self.reload_catalog().await?;
                    self.reconcile().await?;
                    started_at = database_started_at;
                }
                if revision > self.replica.revision() || self.replica.failing_for().is_some() {
                    self.catch_up().await?;
                }
                self.measure_load().await.and(self.read_hosts().await)
            };
            failures.note("follow the cluster", &followed.await);
        }
    }

    /// Compares each sandbox here with what the database gives to this host.
    async fn reconcile(&self) -> Result<()> {
        let sandboxes = self.engine()?.sandboxes.lock().all();
        let held: HashMap<_, _> = self.directory.held().await?.into_iter().collect();
        for sandbox in sandboxes {
            let Some(epoch) = sandbox.record().holding.as_ref().map(|it| it.epoch) else {
                continue;
            };
            match held.get(&sandbox.id).filter(|it| it.epoch == epoch) {
                Some(held) => self.adopt_row(&sandbox, held),
                None => self.restore_row(&sandbox).await?,
            }
        }
        Ok(())
    }

    fn check_all(&self) {
        let sandboxes = self.engine().map(|engine| engine.sandboxes.active()).unwrap_or_default();
        sandboxes.iter().for_each(|sandbox| sandbox.command(TaskCommand::Check));
    }
}
