//! Saving a sandbox, hibernating it and waking it.
//!
//! The order of the writes is what makes a crash at any moment harmless. A checkpoint is durable
//! before the record names it, and the one before it stays until then. The record names an instance
//! before any call is let in, and until that instance's state is in the checkpoint.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::time::Instant;

use super::ending::NO_ANSWER;
use super::{Exit, Task};
use crate::engine::sandbox::lifecycle::{Phase, RequiredState, Step};
use crate::engine::sandbox::live_instance::LiveInstance;
use crate::engine::sandbox::{SandboxRequest, registry};
use crate::engine::snapshots::checkpoint::Draft;
use crate::engine::{Code, Error, Result, blocking};
use crate::store::{Durability, EndReason};
use crate::wire::{AgentRequest, Remedy};

/// How long a hibernation leaves calls alone, before those that wait for a job are answered early.
const GRACE: Duration = Duration::from_secs(2);
/// How long it waits for other calls, such as transfers, while it blocks new ones. Then it fails,
/// or at shutdown cuts them off.
const DRAIN_LIMIT: Duration = Duration::from_secs(4);
const CLOSING_DRAIN_LIMIT: Duration = Duration::from_secs(6);
const DRAIN_POLL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(30);

impl Task {
    pub(super) async fn take_slow_step(&mut self, step: Step) -> Result<(), Exit> {
        let result = match step {
            Step::Save => match self.save().await {
                Ok(saved) => saved,
                Err(error) => return self.on_pause_error(error).await,
            },
            Step::Wake => self.wake().await,
            // Its checkpoint may be a snapshot's, for which nothing was checked.
            _ => match self.check_it_would_wake().await {
                Ok(()) => {
                    self.unload().await;
                    Ok(())
                }
                Err(error) => return self.fail(Step::Save, error),
            },
        };
        if step == Step::Save {
            // Removes the previous checkpoint, or the remains of one that failed.
            self.engine.storage.collect_garbage().await;
        }
        let Err(error) = result else {
            self.lifecycle.done(step);
            return Ok(());
        };
        if error.code == Code::Internal {
            self.await_exit().await;
        }
        match &self.live {
            Some(live) if live.instance.has_exited() => self.on_crash(live.exit_cause()).await,
            Some(_) if self.pause_failed => self.on_crash(NO_ANSWER.into()).await,
            _ => self.fail(step, error),
        }
    }

    /// Hurries active calls so that a hibernation can start. Returns how long to wait before doing
    /// so again.
    pub(super) async fn drain(&mut self) -> Duration {
        let waited = self.draining_since.get_or_insert_with(Instant::now).elapsed();
        let [streams, tunnels] =
            [&self.sandbox.streams, &self.sandbox.tunnels].map(|it| it.load(Ordering::SeqCst));
        let is_up = waited >= if self.closing { CLOSING_DRAIN_LIMIT } else { DRAIN_LIMIT };
        if waited >= GRACE && tunnels >= self.lifecycle.active_calls() || self.closing && is_up {
            // They are cut only once it is known that the save can be done.
            self.lifecycle.force_hibernation();
            return Duration::ZERO;
        }
        if is_up || streams > 0 && !self.closing {
            self.draining_since = None;
            let user = if streams > 0 { "an open shell or `cryobox exec`" } else { "a call" };
            let busy =
                format!("{user} is using the sandbox, so it did not hibernate; try again later");
            self.lifecycle
                .cancel_head()
                .into_iter()
                .for_each(|it| it.refuse(Code::Unavailable.because(&busy)));
            return Duration::ZERO;
        }
        if let Some(live) = self.live.as_ref().filter(|_| waited >= GRACE) {
            let _ = tokio::time::timeout(DRAIN_POLL, live.channel.tell(&AgentRequest::ReturnEarly))
                .await;
        }
        DRAIN_POLL
    }

    pub(super) fn start_closing(&mut self) -> Result<(), Exit> {
        if self.sandbox.ephemeral {
            return Err(Exit::Ended(EndReason::Killed, "the daemon was stopped".into()));
        }
        while let Some(request) = self.lifecycle.cancel_head() {
            request.refuse(registry::stopping());
        }
        (self.closing, self.draining_since) = (true, None);
        // Either may hold a save permit, for which the last save would wait for ever.
        (self.idle_watch, self.save_permit) = (None, None);
        self.queue(|reply| SandboxRequest::Hibernate(RequiredState::Hibernated, reply));
        Ok(())
    }

    fn fail(&mut self, step: Step, error: Error) -> Result<(), Exit> {
        let id = &self.sandbox.id;
        let error = error.context(match step {
            Step::Save => {
                let damage = self.sandbox.damage_suffix();
                format!("sandbox {id} could not be saved{damage}, and lives on as it was")
            }
            _ => format!("sandbox {id} could not be woken, and stays hibernated"),
        });
        let has_files = step == Step::Wake && self.sandbox.record().config.runsc.host_storage;
        let error = if has_files && error.code == Code::Internal {
            error.with(Remedy::Restart)
        } else {
            error
        };
        tracing::warn!("{}", error.message);
        (self.retry_at, self.draining_since) = (Instant::now() + RETRY, None);
        if self.live.as_ref().is_some_and(|live| live.instance.is_paused()) {
            self.lifecycle.paused();
        }
        self.lifecycle.cancel_head().into_iter().for_each(|it| it.refuse(error.clone()));
        if self.closing { Err(Exit::Closed) } else { Ok(()) }
    }

    /// The outer error is that of a pause.
    async fn save(&mut self) -> anyhow::Result<Result<()>> {
        let (engine, sandbox) = (self.engine.clone(), self.sandbox.clone());
        if let Err(error) = self.check_it_would_wake().await {
            return Ok(Err(error));
        }
        let Some(live) = &mut self.live else { return Ok(Err(sandbox.exit_error())) };
        let (reservation, _permit) = loop {
            // A daemon that is stopping has no callers left to keep waiting.
            let permit =
                OptionFuture::from(self.closing.then(|| engine.saves.acquire(&sandbox.owner)))
                    .await;
            let error = match engine.capacity.reserve_for_save(
                &sandbox,
                &live.instance.meter,
                self.closing,
            ) {
                Ok(reservation) => break (reservation, permit),
                Err(error) => error,
            };
            drop(permit);
            // This is its last chance, and the others that are hibernating free memory.
            if !self.closing || engine.saves.is_idle() {
                return Ok(Err(error));
            }
            tokio::time::sleep(DRAIN_POLL).await;
        };
        let running = self.lifecycle.phase() == Phase::Running;
        if running && !self.lifecycle.stays_awake() {
            // Newer versions of gVisor would restore the connections as if they had closed
            // normally.
            sandbox.gateway().cut_all().await;
        }
        let jobs = if running { live.freeze().await } else { Vec::new() };
        live.pause().await?;
        let saved = async {
            let released = sandbox.gateway().release_syns();
            let draft = Draft::write(&engine, live, jobs, reservation).await?;
            drop(released);
            let sealed = blocking(move || draft.seal()).await;
            let sealed = sealed.map_err(|error| engine.storage.explain_if_disk_full(error))?;
            sandbox.check_disk();
            sandbox.record_writer(&engine.storage).await.commit_checkpoint(sealed).await
        };
        let saved = saved.await;
        if saved.is_ok() {
            self.autosave.discard().await;
            sandbox.set_unsaved(None);
        }
        Ok(saved)
    }

    /// An automatic hibernation needs a wake probe that has passed. One that a caller asks for
    /// needs only that none has failed. A stuck sandbox has nothing to lose.
    async fn check_it_would_wake(&mut self) -> Result<()> {
        let boot_spec = self.boot_spec()?;
        match self.lifecycle.head() {
            _ if self.lifecycle.stays_awake() || self.lifecycle.phase() == Phase::Stuck => Ok(()),
            Some(RequiredState::Hibernated | RequiredState::HibernatedNow) if !self.closing => {
                self.engine.wake_probe.known_failure(&boot_spec).map_or(Ok(()), Err)
            }
            _ => self.engine.wake_probe.check(&self.engine, boot_spec).await,
        }
    }

    pub(super) async fn unload(&mut self) {
        let wake_on_start =
            self.closing && self.lifecycle.is_busy() || self.lifecycle.phase() == Phase::Stuck;
        let interrupted =
            "the sandbox had to hibernate, and the call may have run; check before you repeat it";
        self.live.iter().for_each(|live| live.channel.mark_hibernated());
        let name = self.detach_instance(Code::Interrupted.because(interrupted));
        self.record_fact(Durability::Synced, |record| {
            (record.instance, record.wake_on_start) = (None, wake_on_start)
        })
        .await;
        self.destroy(name).await;
        tracing::info!(sandbox = self.sandbox.id, "hibernated");
    }

    async fn wake(&mut self) -> Result<()> {
        let live = match self.boot_as_recorded().await {
            Err(error) => {
                self.give_up_memory(error).await?;
                self.boot_as_recorded().await?
            }
            Ok(live) => live,
        };
        let live = self.record_instance(live, |_| {}).await?;
        tracing::info!(sandbox = self.sandbox.id, instance = live.instance.name(), "woken");
        self.live = Some(live);
        Ok(())
    }

    async fn boot_as_recorded(&self) -> Result<Box<LiveInstance>> {
        let (boot_spec, is_initial) = (self.boot_spec()?, self.sandbox.record().initial.is_some());
        match is_initial {
            true => self.boot_from_start(&boot_spec).await,
            false => self.restore_instance(&boot_spec, false).await,
        }
    }
}
