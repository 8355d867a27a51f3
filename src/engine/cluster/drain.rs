//! Gives sandboxes up with all of their state: in a drain, for want of room, and when the daemon
//! stops.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::placement::Needs;
use super::records::Standing;
use super::requests::Request;
use super::{Member, detached, moving};
use crate::engine::sandbox::lifecycle::RequiredState;
use crate::engine::{Code, Result, Sandbox, State, host_cpus};
use crate::store::{Durability, Record};

/// A call that was let in before a move began can wake the sandbox again.
const ATTEMPTS: usize = 3;

#[derive(Default, Serialize, Deserialize)]
pub struct DrainReport {
    pub moved: usize,
    /// Those that have a mount or a volume, by id.
    pub pinned: Vec<String>,
    /// Each one's id, and the cause.
    pub failures: Vec<(String, String)>,
}

impl Member {
    /// `host` is an id or a name. It takes no new sandboxes until its daemon restarts.
    pub async fn drain(self: &Arc<Self>, host: Option<&str>) -> Result<DrainReport> {
        let Some(asked) = host else { return self.ask(&self.host_id, Request::Drain).await };
        self.read_hosts().await?;
        let mut hosts = self.live_hosts();
        hosts.retain(|id| id == asked || self.name_of(id) == asked);
        match &hosts[..] {
            [host] => self.ask(host, Request::Drain).await,
            [] => Err(Code::NotFound
                .because(format!("no live host is called {asked:.100?}; see `cryobox host ls`"))),
            _ => Err(Code::Conflict.because(format!(
                "several hosts have that name; use one of their ids: {}",
                hosts.join(", ")
            ))),
        }
    }

    pub(super) async fn drain_here(self: Arc<Self>) -> Result<DrainReport> {
        self.read_hosts().await?;
        if !self.has_room_elsewhere(&Needs::default()) {
            return Err(Code::Conflict.because("no other host is ready and has room, so its sandboxes would have nowhere to go; add one first"));
        }
        self.begin_draining().await?;
        let (engine, mut report) = (self.engine()?, DrainReport::default());
        // A creation may have been on its way.
        loop {
            let mut left = engine.sandboxes.lock().all();
            left.retain(|it| {
                !it.ephemeral
                    && !report.pinned.contains(&it.id)
                    && report.failures.iter().all(|failed| failed.0 != it.id)
            });
            if left.is_empty() {
                break;
            }
            let (pinned, movable): (Vec<_>, _) =
                left.into_iter().partition(|it| it.record().config.has_mounts());
            report.pinned.extend(pinned.iter().map(|it| it.id.clone()));
            for (id, moved) in self.for_each(movable, Self::move_away).await {
                match moved {
                    Ok(()) => report.moved += 1,
                    Err(error) if error.code == Code::Ended => {}
                    Err(error) => report.failures.push((id, error.message)),
                }
            }
        }
        if let Err(error) = self.share_local().await {
            report.failures.push(("an image or a snapshot".into(), error.message));
        }
        Ok(report)
    }

    /// For a daemon that is stopping, while it still serves. What is awake moves, and the rest is
    /// uploaded and stays here too, so that a quick restart has little to fetch.
    pub async fn move_out(self: &Arc<Self>) {
        let member = self.clone();
        let work = async move {
            member.check_lease()?;
            member.begin_draining().await?;
            let mut sandboxes = member.engine()?.sandboxes.lock().all();
            sandboxes.retain(|it| !it.ephemeral && !it.record().config.has_mounts());
            sandboxes.sort_by_key(|it| it.status().state == State::Hibernated);
            for (id, result) in member.for_each(sandboxes, Self::move_or_upload).await {
                result.unwrap_or_else(|it| {
                    tracing::warn!(sandbox = id, "it stays on this host: {it}")
                });
            }
            member.share_local().await
        };
        let logged = async {
            detached(work).await.unwrap_or_else(|it| tracing::warn!("not all is uploaded: {it}"))
        };
        self.has_moved_out.get_or_init(|| logged).await;
    }

    /// Nothing runs here any more, so the others need not wait for the lease to run out.
    pub(in crate::engine) async fn leave(&self) {
        self.heartbeat.get().inspect(|task| task.abort());
        let was_held = self.lease.is_held();
        self.lease.give_up();
        let left = async {
            self.flush_records().await?;
            // Whoever took such a one over at once would lose its latest work.
            let mut sandboxes = self.engine()?.sandboxes.lock().all();
            sandboxes.retain(|it| {
                let record = it.record();
                !record.config.has_mounts()
                    && (record.instance.is_some() || !record.is_last_save_uploaded())
            });
            if sandboxes.is_empty() {
                self.hosts.leave().await?;
                self.broadcast_change(None).await;
            }
            Result::<()>::Ok(())
        };
        if was_held && let Err(error) = left.await {
            tracing::warn!("the lease is left to run out: {error}");
        }
    }

    /// Calls wait meanwhile. One that was awake goes to another host at once, and any other to
    /// whichever host is next asked for it.
    pub(super) async fn move_away(self: Arc<Self>, sandbox: Arc<Sandbox>) -> Result<()> {
        let alone = self.moves.lock(&sandbox.id).await;
        let was_awake = sandbox.status().state != State::Hibernated;
        let mut has_jobs = false;
        let released = async {
            for _ in 0..ATTEMPTS {
                has_jobs |= self.hibernate_and_upload(&sandbox).await?;
                if sandbox.depart(has_jobs).await? {
                    return Ok(());
                }
            }
            Err(Code::Unavailable.because("calls kept waking it; try again"))
        };
        if let Err(error) = released.await {
            if has_jobs {
                let _so_that_they_go_on = sandbox.enter().await;
            }
            let has_moved = sandbox.artifacts().is_none() && sandbox.record().ending.is_none();
            return if has_moved { Ok(()) } else { Err(error) };
        }
        drop(alone);
        let row = if was_awake { self.directory.get::<Record>(&sandbox.id).await? } else { None };
        match row.filter(|it| !it.has_ended && !it.has_live_host) {
            Some(row) if self.rehome(&row).await? == self.host_id => {
                Err(Code::Conflict.because("no other host could restore it; see their logs"))
            }
            _ => Ok(()),
        }
    }

    /// For the sandbox's task, while that is hibernated. Returns whether it may go.
    pub(in crate::engine) async fn release(
        &self,
        sandbox: &Arc<Sandbox>,
        wakes: bool,
    ) -> Result<bool> {
        let writer = sandbox.writing.lock().await;
        let mut record = sandbox.record().clone();
        let Some(epoch) =
            record.holding.as_ref().map(|it| it.epoch).filter(|_| record.is_last_save_uploaded())
        else {
            return Ok(false);
        };
        record.wake_on_start |= wakes;
        let released = async {
            self.propose(&record).await?;
            drop(writer);
            let is_released = self.directory.release(&sandbox.id, epoch).await?;
            is_released.then_some(true).ok_or_else(|| moving(&sandbox.id))
        };
        // Only its answer may have been lost, which the outbox finds out.
        released.await.inspect_err(|_| self.note_change(sandbox))
    }

    async fn move_or_upload(self: Arc<Self>, sandbox: Arc<Sandbox>) -> Result<()> {
        let is_awake = sandbox.status().state != State::Hibernated;
        if is_awake && self.has_room_elsewhere(&Needs::default()) {
            return self.move_away(sandbox).await;
        }
        if !is_awake && sandbox.record().is_last_save_uploaded() {
            return Ok(());
        }
        if self.hibernate_and_upload(&sandbox).await? {
            let engine = self.engine()?;
            let writer = sandbox.record_writer(&engine.storage).await;
            writer
                .commit(Durability::Synced, |it| it.wake_on_start = it.instance.is_none())
                .await?;
        }
        Ok(())
    }

    /// Returns whether it had jobs running.
    async fn hibernate_and_upload(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<bool> {
        if self.standing(sandbox) != Standing::Held {
            return Err(moving(&sandbox.id));
        }
        let was_running = sandbox.status().state == State::Running;
        // A shell or a long transfer would keep it here for ever.
        if sandbox.hibernate(RequiredState::Hibernated).await.is_err() {
            sandbox.hibernate(RequiredState::HibernatedNow).await?;
        }
        let has_jobs = was_running
            && sandbox.record().checkpoint.as_ref().is_some_and(|it| !it.jobs.is_empty());
        if let Err(error) = self.upload(sandbox).await {
            if has_jobs {
                let _so_that_they_go_on = sandbox.enter().await;
            }
            return Err(error);
        }
        Ok(has_jobs)
    }

    async fn begin_draining(self: &Arc<Self>) -> Result<()> {
        self.is_draining.store(true, Ordering::SeqCst);
        self.measure_load().await?;
        let (profile, load) = self.view.read().own.clone();
        self.hosts.renew(&*profile, &load).await?;
        self.broadcast_change(None).await;
        self.read_hosts().await
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::SeqCst)
    }

    async fn for_each<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        sandboxes: Vec<Arc<Sandbox>>,
        work: fn(Arc<Self>, Arc<Sandbox>) -> F,
    ) -> Vec<(String, Result<()>)> {
        let member = self.clone();
        let each = stream::iter(sandboxes).map(move |sandbox| {
            let (id, work) = (sandbox.id.clone(), work(member.clone(), sandbox));
            async { (id, detached(work).await) }
        });
        each.buffer_unordered(host_cpus()).collect().await
    }
}
