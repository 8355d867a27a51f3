//! Saving a sandbox, hibernating it and waking it.
//!
//! The order of the writes is what makes a crash at any moment harmless. A checkpoint is durable
//! before the record names it, and the one before it stays until then. The record names an instance
//! before any call is let in, and until that instance's state is in the checkpoint.

use futures_util::future::OptionFuture;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::time::Instant;

use super::ending::NO_ANSWER;
use super::{Exit, Task};
use crate::engine::lifecycle::{Need, Phase, Step};
use crate::engine::sandbox::Errand;
use crate::engine::{Code, Error, Result, blocking, registry};
use crate::store::{Durability, EndReason};
use crate::wire::Request;

/// How long a hibernation leaves calls alone, before those that wait for a job are answered early.
const GRACE: Duration = Duration::from_secs(2);
/// How long it waits for the rest, such as transfers, and holds up new calls. Then it fails, or at
/// shutdown cuts them off.
const DRAIN_LIMIT: Duration = Duration::from_secs(4);
const CLOSING_DRAIN_LIMIT: Duration = Duration::from_secs(6);
const DRAIN_POLL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(30);

impl Task {
    pub(super) async fn take_long(&mut self, step: Step) -> Result<(), Exit> {
        let result = match step {
            Step::Save => match self.save().await {
                Ok(saved) => saved,
                Err(error) => return self.stumble(error).await,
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
            // The checkpoint before, or what there is of one that failed.
            self.engine.tidy().await;
        }
        let Err(error) = result else {
            self.life.done(step);
            return Ok(());
        };
        if error.code == Code::Internal {
            self.await_death().await;
        }
        match &self.awake {
            Some(awake) if awake.instance.has_exited() => self.lose(awake.cause_of_death()).await,
            Some(_) if self.stumbled => self.lose(NO_ANSWER.into()).await,
            _ => self.fail(step, error),
        }
    }

    /// Helps calls to leave, and returns how long to wait before doing so again.
    pub(super) async fn drain(&mut self) -> Duration {
        let waited = self.draining_since.get_or_insert_with(Instant::now).elapsed();
        let [streams, tunnels] =
            [&self.sandbox.streams, &self.sandbox.tunnels].map(|it| it.load(Ordering::SeqCst));
        let is_up = waited >= if self.closing { CLOSING_DRAIN_LIMIT } else { DRAIN_LIMIT };
        if waited >= GRACE && tunnels >= self.life.inside() || self.closing && is_up {
            // They are cut only once it is known that the save can be done.
            self.life.insist();
            return Duration::ZERO;
        }
        if is_up || streams > 0 && !self.closing {
            self.draining_since = None;
            let user = if streams > 0 { "`cryobox exec` or `shell`" } else { "a call" };
            let busy =
                format!("{user} is using the sandbox, so it did not hibernate; try again later");
            self.life
                .give_up()
                .into_iter()
                .for_each(|it| it.refuse(Code::Unavailable.because(&busy)));
            return Duration::ZERO;
        }
        if let Some(awake) = self.awake.as_ref().filter(|_| waited >= GRACE) {
            let _ = tokio::time::timeout(DRAIN_POLL, awake.channel.tell(&Request::Hasten)).await;
        }
        DRAIN_POLL
    }

    pub(super) fn start_closing(&mut self) -> Result<(), Exit> {
        if self.sandbox.throwaway {
            return Err(Exit::Ended(EndReason::Killed, "the daemon was stopped".into()));
        }
        while let Some(errand) = self.life.give_up() {
            errand.refuse(registry::stopping());
        }
        (self.closing, self.draining_since) = (true, None);
        // Either may hold a turn at saving, for which the last save would wait for ever.
        (self.idle_watch, self.save_turn) = (None, None);
        self.queue(|reply| Errand::Hibernate(Need::Hibernate, reply));
        Ok(())
    }

    fn fail(&mut self, step: Step, error: Error) -> Result<(), Exit> {
        let (id, cause) = (&self.sandbox.id, &error.message);
        let message = match step {
            Step::Save => {
                let damage = self.sandbox.because_of_damage();
                format!("sandbox {id} could not be saved{damage}, and lives on as it was: {cause}")
            }
            _ => format!("sandbox {id} could not be woken, and stays hibernated: {cause}"),
        };
        tracing::warn!("{message}");
        (self.retry_at, self.draining_since) = (Instant::now() + RETRY, None);
        if self.awake.as_ref().is_some_and(|awake| awake.instance.is_paused()) {
            self.life.paused();
        }
        self.life.give_up().into_iter().for_each(|it| it.refuse(error.code.because(&message)));
        if self.closing { Err(Exit::Closed) } else { Ok(()) }
    }

    /// The outer error is that of a pause.
    async fn save(&mut self) -> anyhow::Result<Result<()>> {
        let (engine, sandbox) = (self.engine.clone(), self.sandbox.clone());
        if let Err(error) = self.check_it_would_wake().await {
            return Ok(Err(error));
        }
        let Some(awake) = &mut self.awake else { return Ok(Err(sandbox.farewell())) };
        let (reservation, _turn) = loop {
            // A daemon that is stopping has no callers left to keep waiting.
            let turn =
                OptionFuture::from(self.closing.then(|| engine.saves.take(&sandbox.owner))).await;
            let error = match engine.reserve_for_save(&sandbox, &awake.instance.meter, self.closing)
            {
                Ok(reservation) => break (reservation, turn),
                Err(error) => error,
            };
            drop(turn);
            // This is its last chance, and the others that are hibernating make room.
            if !self.closing || engine.saves.are_idle() {
                return Ok(Err(error));
            }
            tokio::time::sleep(DRAIN_POLL).await;
        };
        let running = self.life.phase() == Phase::Running;
        if running && !self.life.stays() {
            // Newer versions of gVisor would restore them as if they had ended in good order.
            sandbox.gateway.cut_all().await;
        }
        let jobs = if running { awake.freeze().await } else { Vec::new() };
        awake.pause().await?;
        let saved = async {
            let released = sandbox.gateway.release_syns();
            let draft = engine.write_checkpoint(awake, jobs, reservation).await?;
            drop(released);
            let sealed = blocking(move || draft.seal()).await;
            let sealed = sealed.map_err(|error| engine.blame_disk(error))?;
            sandbox.check_disk();
            engine.record_checkpoint(&sandbox.record_writer().await, sealed).await
        };
        let saved = saved.await;
        if saved.is_ok() {
            self.autosave.discard().await;
            sandbox.set_unsaved(None);
        }
        Ok(saved)
    }

    /// A hibernation that no caller has asked for needs proof, and one that a caller has the lack
    /// of any against it. A sandbox that is stuck has nothing to lose.
    async fn check_it_would_wake(&mut self) -> Result<()> {
        let plan = self.plan()?;
        match self.life.head() {
            _ if self.life.stays() || self.life.phase() == Phase::Stuck => Ok(()),
            Some(Need::Hibernate | Need::Leave) if !self.closing => {
                self.engine.known_not_to_wake(&plan).map_or(Ok(()), Err)
            }
            _ => self.engine.clone().check_wakes(plan).await,
        }
    }

    async fn unload(&mut self) {
        let at_work = self.closing && self.life.is_busy() || self.life.phase() == Phase::Stuck;
        let cut_off =
            "the sandbox had to hibernate, and the call may have run; check before you repeat it";
        let name = self.retire(Code::Interrupted.because(cut_off));
        self.amend(Durability::Sure, |record| (record.instance, record.at_work) = (None, at_work))
            .await;
        self.destroy(name).await;
        tracing::info!(sandbox = self.sandbox.id, "hibernated");
    }

    async fn wake(&mut self) -> Result<()> {
        let (plan, is_initial) = (self.plan()?, self.sandbox.record().initial.is_some());
        let awake = match is_initial {
            true => self.begin_again(&plan).await?,
            false => self.revive(&plan, false).await?,
        };
        let awake = self.install(awake, |_| {}).await?;
        tracing::info!(sandbox = self.sandbox.id, instance = awake.instance.name(), "woken");
        self.awake = Some(awake);
        Ok(())
    }
}
