//! The end of an instance, and the end of a sandbox.

use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::oneshot;

use super::{Exit, Task};
use crate::engine::lifecycle::Need;
use crate::engine::sandbox::Errand;
use crate::engine::{Code, Error, Result, registry};
use crate::store::{Durability, EndReason, Ending, Setback};

/// A dying gVisor closes its socket a moment before it counts as dead.
const DEATH_THROES: Duration = Duration::from_secs(1);
/// A job that keeps crashing its sandbox waits for a call after this many times.
const MAX_UNATTENDED_CRASHES: u8 = 3;

pub const NO_ANSWER: &str = "gVisor stopped answering";

impl Task {
    /// A pause or a resume has failed. If gVisor lives, a save and a restore may yet mend that.
    pub(super) async fn stumble(&mut self, error: anyhow::Error) -> Result<(), Exit> {
        if let Some(cause) = self.await_death().await {
            return self.lose(cause).await;
        }
        tracing::error!(sandbox = self.sandbox.id, "{error:#}");
        if std::mem::replace(&mut self.stumbled, true) {
            return self.lose(NO_ANSWER.into()).await;
        }
        self.unstick();
        Ok(())
    }

    /// After gVisor has failed at something: the cause, if that is because it is dying.
    pub(super) async fn await_death(&self) -> Option<String> {
        let awake = self.awake.as_ref()?;
        tokio::time::timeout(DEATH_THROES, awake.instance.exited()).await.ok()?;
        Some(awake.cause_of_death())
    }

    /// Has the sandbox saved and restored, before anything else is done.
    pub(super) fn unstick(&mut self) {
        self.life.stick(Errand::Hibernate(Need::Leave, oneshot::channel().0));
        if !self.closing {
            self.queue(Errand::Enter);
        }
    }

    /// The instance is gone. The sandbox goes back to its checkpoint, or else to its start.
    pub(super) async fn lose(&mut self, mut cause: String) -> Result<(), Exit> {
        cause += self.sandbox.because_of_damage();
        if self.sandbox.throwaway {
            return Err(Exit::Ended(EndReason::Crashed, cause));
        }

        self.finish_autosave().await;
        let record = self.sandbox.record().clone();
        let (saved, to_start) = (record.checkpoint.as_ref(), record.initial.is_some());
        let to = saved.map_or(record.created_at, |checkpoint| checkpoint.at);
        tracing::warn!(sandbox = self.sandbox.id, cause, "going back to its state of {to:.0}");
        if self.life.fall_back(!to_start) {
            self.sandbox.note_setback(Setback { to, at: Some(Timestamp::now()), to_start, cause });
            // From the older checkpoint, a snapshot would not be what was asked for.
            self.life.remove(Need::Snapshot).into_iter().for_each(|it| it.refuse(self.cut_off()));
        }
        self.unattended_crashes = self.unattended_crashes.saturating_add(1);
        let has_jobs = saved.is_some_and(|checkpoint| !checkpoint.jobs.is_empty());
        let at_work = has_jobs && self.unattended_crashes <= MAX_UNATTENDED_CRASHES;
        let name = self.retire(self.cut_off());
        self.amend(Durability::Lazy, |it| (it.instance, it.at_work) = (None, at_work)).await;
        self.destroy(name).await;
        if at_work && !self.closing {
            self.queue(Errand::Enter);
        }
        Ok(())
    }

    /// What the calls get that were in progress when the instance died.
    fn cut_off(&self) -> Error {
        let id = &self.sandbox.id;
        Code::Interrupted.because(format!("sandbox {id} crashed while this call was in progress"))
    }

    /// Lets go of the instance, and gives the calls in progress `error`. Returns its name, which
    /// the caller must destroy.
    pub(super) fn retire(&mut self, error: Error) -> Option<String> {
        (self.idle_watch, self.stumbled) = (None, false);
        self.autosave.abandon();
        self.sandbox.set_unsaved(None);
        let awake = self.awake.take()?;
        awake.channel.close(error);
        self.sandbox.record().cpu_seconds += awake.instance.meter.usage().cpu_seconds;
        Some(awake.instance.name().into())
    }

    pub(super) async fn destroy(&mut self, instance: Option<String>) {
        if let Some(name) = instance {
            self.engine.destroy(&name).await;
        }
    }

    pub(super) async fn finish(&mut self, exit: Exit) {
        self.ports.clear();
        let (farewell, buried) = match exit {
            Exit::Closed => return self.leave().await,
            Exit::Failed(error) => (error, true),
            Exit::Ended(reason, cause) => {
                let buried = self.bury(reason, cause).await;
                (Error::ended(&self.sandbox.record()), buried)
            }
        };
        self.sandbox.set_farewell(farewell.clone());
        self.autosave.discard().await;
        let name = self.retire(farewell);
        self.engine.registry.lock().remove(&self.sandbox);
        self.destroy(name).await;
        self.sandbox.holds().take();
        self.engine.tidy().await;
        // On a full disk, there may be room for the tombstone only now.
        if !buried && let Err(error) = self.commit(Durability::Sure, |_| {}).await {
            tracing::error!(sandbox = self.sandbox.id, "{error}");
        }
    }

    /// Leaves the tombstone. Returns whether that could be stored.
    async fn bury(&mut self, reason: EndReason, cause: String) -> bool {
        tracing::info!(sandbox = self.sandbox.id, reason = reason.name(), cause, "ended");
        let had_checkpoint = {
            let _after_any_autosave = self.sandbox.record_writer().await;
            let (mut record, now) = (self.sandbox.record(), Timestamp::now());
            let deadline = record.deadline.filter(|_| reason == EndReason::Expired);
            let at = deadline.map_or(now, |deadline| deadline.min(now));
            (record.ending, record.setback) = (Some(Ending { at, reason, cause }), None);
            record.checkpoint.take().is_some()
        };
        // A power cut must not bring back a record whose checkpoint is gone.
        let durability = if had_checkpoint { Durability::Sure } else { Durability::Lazy };
        self.commit(durability, |_| {}).await.is_ok()
    }

    /// An instance that could not be saved stays, paused, for the next daemon to adopt.
    async fn leave(&mut self) {
        self.finish_autosave().await;
        self.sandbox.set_farewell(registry::stopping());
        if let Some(awake) = &mut self.awake {
            let _ = awake.pause().await;
            awake.channel.close(
                Code::Interrupted.because("the daemon was stopped, and the call may have run"),
            );
        }
    }
}
