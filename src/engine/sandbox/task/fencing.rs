//! What a sandbox does in a cluster while it may not run, and how it leaves its host.

use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, timeout};

use super::{Exit, Task};
use crate::engine::cluster::{self, Member, Standing};
use crate::engine::sandbox::lifecycle::{Phase, Step};
use crate::engine::sandbox::{ReplySender, TaskCommand};
use crate::engine::snapshots::checkpoint::Draft;
use crate::engine::{Error, Result, blocking};

const RETRY: Duration = Duration::from_secs(5);

impl Task {
    pub(super) fn standing(&self) -> Standing {
        self.engine.cluster().map_or(Standing::Held, |cluster| cluster.standing(&self.sandbox))
    }

    /// Takes the place of every other step. The guest never runs in it.
    pub(super) async fn stand_by(
        &mut self,
        commands: &mut UnboundedReceiver<TaskCommand>,
    ) -> Result<(), Exit> {
        let (engine, standing) = (self.engine.clone(), self.standing());
        let Some(cluster) = engine.cluster().filter(|_| standing != Standing::Held) else {
            return Ok(());
        };
        self.halt(cluster).await?;
        self.refuse_callers(match standing {
            Standing::Unsure => cluster.without_lease(),
            _ => cluster::moving(&self.sandbox.id),
        });
        self.publish(None);
        if standing == Standing::Ended {
            return Err(Exit::Moved);
        }
        if self.closing {
            if let Err(error) = self.save_halted().await {
                tracing::warn!(sandbox = self.sandbox.id, "cannot be saved: {error}");
            } else if self.live.is_some() {
                self.unload().await;
            }
            return Err(Exit::Closed);
        }
        if standing == Standing::Taken && self.retry_at <= Instant::now() {
            match self.keep_unsent_work(cluster).await {
                Ok(()) => return Err(Exit::Moved),
                Err(error) => tracing::warn!(
                    sandbox = self.sandbox.id,
                    "cannot keep its latest work yet: {error}"
                ),
            }
            self.retry_at = Instant::now() + RETRY;
        }
        let settling = self.live.as_mut().and_then(|live| live.instance.settle());
        match timeout(settling.unwrap_or(RETRY), commands.recv()).await {
            Ok(Some(command)) => self.accept(command).await,
            _ => Ok(()),
        }
    }

    /// It leaves only if it is hibernated, nothing is asked of it, and the bucket has all of it.
    pub(super) async fn depart(
        &mut self,
        wakes: bool,
        reply: ReplySender<bool>,
    ) -> Result<(), Exit> {
        let is_at_rest = self.live.is_none() && !self.lifecycle.in_use() && !self.closing;
        let released = match self.engine.cluster().filter(|_| is_at_rest) {
            Some(cluster) => cluster.release(&self.sandbox, wakes).await,
            None => Ok(false),
        };
        let has_left = matches!(released, Ok(true));
        let _ = reply.send(released);
        if has_left { Err(Exit::Moved) } else { Ok(()) }
    }

    async fn halt(&mut self, cluster: &Member) -> Result<(), Exit> {
        let Some(live) = &mut self.live else { return Ok(()) };
        if live.instance.has_exited() {
            let cause = live.exit_cause();
            return self.on_crash(cause).await;
        }
        if self.lifecycle.phase() != Phase::Running {
            return Ok(());
        }
        // So that its jobs' timeouts do not count the pause. A late host has no time for that.
        let time = if cluster.lease.has_only_just_ended() {
            cluster.lease.length / 20
        } else {
            Duration::ZERO
        };
        self.halted_jobs = live.freeze_within(time).await;
        match live.pause().await {
            Ok(()) => self.lifecycle.paused(),
            Err(error) => self.on_crash(format!("gVisor could not be paused ({error:#})")).await?,
        }
        self.idle_watch = None;
        Ok(())
    }

    /// The task's own requests wait, such as a wake for its jobs.
    fn refuse_callers(&mut self, error: Error) {
        let queued: Vec<_> = std::iter::from_fn(|| self.lifecycle.cancel_head()).collect();
        for request in queued {
            match request.is_awaited() {
                true => request.refuse(error.clone()),
                false => self.lifecycle.push(request.required_state(), request),
            }
        }
        self.inspectors.drain(..).for_each(|inspector| drop(inspector.send(Ok(None))));
    }

    async fn save_halted(&mut self) -> Result<()> {
        self.finish_autosave().await;
        let is_saved = !self.lifecycle.is_changed() && self.sandbox.record().initial.is_none();
        let Some(live) = self.live.as_mut().filter(|_| !is_saved) else { return Ok(()) };
        let (engine, sandbox) = (&self.engine, &self.sandbox);
        let reservation = engine.capacity.reserve_for_save(sandbox, &live.instance.meter, true)?;
        sandbox.gateway().cut_all().await;
        let jobs = if self.lifecycle.is_busy() { self.halted_jobs.clone() } else { Vec::new() };
        let draft = Draft::write(engine, live, jobs, reservation).await?;
        let sealed = blocking(move || draft.seal()).await?;
        sandbox.record_writer(&engine.storage).await.commit_checkpoint(sealed).await?;
        self.lifecycle.done(Step::Autosave);
        Ok(())
    }

    /// Another host has gone on from the last upload. Whatever is newer here becomes a snapshot.
    async fn keep_unsent_work(&mut self, cluster: &std::sync::Arc<Member>) -> Result<()> {
        if self.lifecycle.is_changed() {
            self.save_halted().await?;
        }
        self.finish_autosave().await;
        let record = self.sandbox.record().clone();
        if record.is_last_save_uploaded() || record.initial.is_some() {
            return Ok(());
        }
        let saved = self.saved(false)?;
        let at: Timestamp = saved.checkpoint.at.min(record.last_used);
        let snapshot = self.engine.snapshots.preserve_at_any_cost(&self.sandbox, *saved).await?;
        tracing::warn!(
            sandbox = record.id,
            snapshot,
            "another host has it, so its latest work is kept as a snapshot"
        );
        let note = format!(
            "the host {} is back, and snapshot {snapshot} has the sandbox as it was there at {at:.0}, \
             with the work that was lost",
            cluster.name()
        );
        tokio::spawn(cluster.clone().tell_new_host(record.id, note.into()));
        Ok(())
    }
}
