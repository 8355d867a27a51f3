//! The end of an instance, and the end of a sandbox.

use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::oneshot;

use super::{Exit, Task};
use crate::engine::sandbox::lifecycle::RequiredState;
use crate::engine::sandbox::{SandboxRequest, registry};
use crate::engine::{Code, Error, Result};
use crate::store::{Durability, EndReason, Ending, Rollback};

/// A dying gVisor closes its socket a moment before it counts as dead.
const EXIT_WAIT: Duration = Duration::from_secs(1);
/// A job that keeps crashing its sandbox waits for a call after this many times.
const MAX_UNATTENDED_CRASHES: u8 = 3;

pub const NO_ANSWER: &str = "gVisor stopped answering";

impl Task {
    /// A pause or a resume has failed. If gVisor lives, a save and a restore may yet mend that.
    pub(super) async fn on_pause_error(&mut self, error: anyhow::Error) -> Result<(), Exit> {
        if let Some(cause) = self.await_exit().await {
            return self.on_crash(cause).await;
        }
        tracing::error!(sandbox = self.sandbox.id, "{error:#}");
        if std::mem::replace(&mut self.pause_failed, true) {
            return self.on_crash(NO_ANSWER.into()).await;
        }
        self.queue_recovery();
        Ok(())
    }

    /// After a gVisor error, waits briefly for it to exit. Returns the cause if it does.
    pub(super) async fn await_exit(&self) -> Option<String> {
        let live = self.live.as_ref()?;
        tokio::time::timeout(EXIT_WAIT, live.instance.exited()).await.ok()?;
        Some(live.exit_cause())
    }

    /// Has the sandbox saved and restored, before anything else is done.
    pub(super) fn queue_recovery(&mut self) {
        self.lifecycle.mark_stuck(SandboxRequest::Hibernate(
            RequiredState::HibernatedNow,
            oneshot::channel().0,
        ));
        if !self.closing {
            self.queue(SandboxRequest::Enter);
        }
    }

    /// The instance is gone. The sandbox goes back to its checkpoint, or else to its start, unless
    /// it has newer files on the host.
    pub(super) async fn on_crash(&mut self, mut cause: String) -> Result<(), Exit> {
        cause += self.sandbox.damage_suffix();
        if self.sandbox.ephemeral {
            return Err(Exit::Ended(EndReason::Crashed, cause));
        }

        self.sandbox.timeline.note("crash", &cause);
        self.finish_autosave().await;
        if let Some(files) = self.unsaved_files().await {
            self.reboot_after_crash(files, cause).await;
            return Ok(());
        }
        let record = self.sandbox.record().clone();
        let (saved, to_start) = (record.checkpoint.as_ref(), record.initial.is_some());
        let to = saved.map_or(record.created_at, |checkpoint| checkpoint.at);
        tracing::warn!(sandbox = self.sandbox.id, cause, "going back to its state of {to:.0}");
        if self.lifecycle.roll_back(!to_start) {
            self.sandbox.note_rollback(Rollback {
                to,
                at: Some(Timestamp::now()),
                to_start,
                cause,
                reboot: None,
            });
            self.refuse_snapshots();
        }
        self.unattended_crashes = self.unattended_crashes.saturating_add(1);
        let has_jobs = saved.is_some_and(|checkpoint| !checkpoint.jobs.is_empty());
        let wake_on_start = has_jobs && self.unattended_crashes <= MAX_UNATTENDED_CRASHES;
        let name = self.detach_instance(self.interrupted());
        self.record_fact(Durability::Unsynced, |it| {
            (it.instance, it.wake_on_start) = (None, wake_on_start)
        })
        .await;
        self.destroy(name.or(record.instance)).await;
        if wake_on_start && !self.closing {
            self.queue(SandboxRequest::Enter);
        }
        Ok(())
    }

    /// After a crash, a snapshot would not be what was asked for.
    pub(super) fn refuse_snapshots(&mut self) {
        let queued = self.lifecycle.remove(RequiredState::Saved);
        queued.into_iter().for_each(|it| it.refuse(self.interrupted()));
    }

    /// What the calls get that were in progress when the instance died.
    pub(super) fn interrupted(&self) -> Error {
        let id = &self.sandbox.id;
        Code::Interrupted.because(format!("sandbox {id} crashed while this call was in progress"))
    }

    /// Detaches the instance, and gives the calls in progress `error`. Returns its name, which the
    /// caller must destroy.
    pub(super) fn detach_instance(&mut self, error: Error) -> Option<String> {
        (self.idle_watch, self.pause_failed) = (None, false);
        self.autosave.abandon();
        self.sandbox.set_unsaved(None);
        let live = self.live.take()?;
        live.channel.close(error);
        self.sandbox.timeline.on_session_end(live.channel.session(), live.channel.is_hibernated());
        self.sandbox.record().cpu_seconds += live.instance.meter.usage().cpu_seconds;
        Some(live.instance.name().into())
    }

    pub(super) async fn destroy(&mut self, instance: Option<String>) {
        if let Some(name) = instance {
            self.engine.teardown.destroy(&name).await;
        }
    }

    pub(super) async fn finish(&mut self, exit: Exit) {
        self.ports.clear();
        let (exit_error, has_tombstone) = match exit {
            Exit::Parked => return,
            Exit::Closed => return self.leave_for_next_daemon().await,
            Exit::Moved => return self.leave_for_other_host().await,
            // A cluster's database may have got it all the same.
            Exit::Failed(error) if self.sandbox.record().holding.is_some() => {
                let cause = "it could not be created".into();
                (error, self.write_tombstone(EndReason::Crashed, cause).await)
            }
            Exit::Failed(error) => (error, true),
            Exit::Ended(reason, cause) => {
                let has_tombstone = self.write_tombstone(reason, cause).await;
                (Error::ended(&self.sandbox.record()), has_tombstone)
            }
        };
        self.sandbox.set_exit_error(exit_error.clone());
        self.autosave.discard().await;
        let ending = self.sandbox.record().ending.clone();
        self.sandbox.timeline.end(ending.map(|ending| ending.cause)).await;
        let name = self.detach_instance(exit_error);
        self.unregister();
        self.destroy(name).await;
        self.sandbox.artifacts().take();
        self.engine.storage.collect_garbage().await;
        // On a full disk, there may be space for the tombstone only now.
        if !has_tombstone && let Err(error) = self.store_record(Durability::Synced).await {
            tracing::error!(sandbox = self.sandbox.id, "{error}");
        }
    }

    /// Records how the sandbox ended. Returns whether that could be stored.
    async fn write_tombstone(&mut self, reason: EndReason, cause: String) -> bool {
        tracing::info!(sandbox = self.sandbox.id, reason = reason.name(), cause, "ended");
        let had_checkpoint = {
            let _after_any_autosave = self.sandbox.record_writer(&self.engine.storage).await;
            let (mut record, now) = (self.sandbox.record(), Timestamp::now());
            let deadline = record.deadline.filter(|_| reason == EndReason::Expired);
            let at = deadline.map_or(now, |deadline| deadline.min(now));
            (record.ending, record.rollback) = (Some(Ending { at, reason, cause }), None);
            record.checkpoint.take().is_some()
        };
        // A power cut must not bring back a record whose checkpoint is gone.
        let durability = if had_checkpoint { Durability::Synced } else { Durability::Unsynced };
        self.store_record(durability).await.is_ok()
    }

    fn unregister(&self) {
        self.engine.sandboxes.lock().remove(&self.sandbox);
        self.engine.cluster().inspect(|cluster| cluster.forget(&self.sandbox));
    }

    /// It stays in the registry until nothing of it is left, since it may be about to come back.
    async fn leave_for_other_host(&mut self) {
        let id = self.sandbox.id.clone();
        self.sandbox.set_exit_error(crate::engine::cluster::moving(&id));
        self.autosave.discard().await;
        let name = self.detach_instance(Code::Interrupted.because(format!(
            "sandbox {id} has gone on elsewhere from its last upload, without what this call did"
        )));
        let removed = self.sandbox.record_writer(&self.engine.storage).await.remove().await;
        self.destroy(name).await;
        // Its files can go only once nothing here refers to them.
        if let Err(error) = removed.map(drop) {
            tracing::warn!(sandbox = id, "{error}");
        }
        self.sandbox.timeline.end(None).await;
        self.engine.storage.collect_garbage().await;
        self.unregister();
        tracing::info!(sandbox = id, "has left this host");
    }

    /// An instance that could not be saved stays, paused, for the next daemon to adopt.
    async fn leave_for_next_daemon(&mut self) {
        self.finish_autosave().await;
        self.sandbox.set_exit_error(registry::stopping());
        if let Some(live) = &mut self.live {
            let _ = live.pause().await;
            live.instance.stop().await;
            live.channel.close(
                Code::Interrupted.because("the daemon was stopped, and the call may have run"),
            );
        }
    }
}
