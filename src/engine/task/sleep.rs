//! Saving a sandbox, hibernating it and waking it.
//!
//! The order of the writes is what makes a crash at any moment harmless. A checkpoint is durable
//! before the record names it, and the one before it stays until then. The record names an instance
//! before any call is let in, and until that instance's state is in the checkpoint.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::ending::NO_ANSWER;
use super::{Exit, Task};
use crate::engine::lifecycle::{Need, Phase, Step};
use crate::engine::sandbox::Errand;
use crate::engine::{Code, Error, Result, registry};
use crate::store::{Checkpoint, Durability, EndReason};
use crate::wire::{LiveJob, Request};

/// How long a hibernation leaves calls alone, before those that wait for a job are answered early.
const GRACE: Duration = Duration::from_secs(2);
/// How long it waits for the rest, such as transfers. Then it fails, or at shutdown cuts them off.
const DRAIN_LIMIT: Duration = Duration::from_secs(40);
const CLOSING_DRAIN_LIMIT: Duration = Duration::from_secs(6);
const DRAIN_POLL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(30);

impl Task {
    pub(super) async fn take_long(&mut self, step: Step) -> Result<(), Exit> {
        let result = match step {
            Step::Save => {
                let Some(awake) = &mut self.awake else { return Ok(()) };
                let running = self.life.phase() == Phase::Running;
                if running && !self.life.stays() {
                    // Newer versions of gVisor would restore them as if they had ended in good order.
                    self.sandbox.gateway.cut_all().await;
                }
                let jobs = if running { awake.freeze().await } else { Vec::new() };
                match awake.pause().await {
                    Ok(()) => self.save(jobs).await,
                    Err(error) => return self.stumble(error).await,
                }
            }
            Step::Wake => self.wake().await,
            _ => {
                self.unload().await;
                Ok(())
            }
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
        if waited >= if self.closing { CLOSING_DRAIN_LIMIT } else { DRAIN_LIMIT } {
            self.draining_since = None;
            let busy =
                "a call is still using the sandbox, so it did not hibernate; try again later";
            self.life
                .give_up()
                .into_iter()
                .for_each(|it| it.refuse(Code::Unavailable.because(busy)));
            if self.closing {
                self.queue(|reply| Errand::Hibernate(Need::Leave, reply));
            }
            return Duration::ZERO;
        }
        if let Some(awake) = self.awake.as_ref().filter(|_| waited >= GRACE) {
            let hasten = async {
                awake.channel.tell(&Request::Hasten).await;
                self.sandbox.gateway.cut_all().await;
            };
            let _ = tokio::time::timeout(DRAIN_POLL, hasten).await;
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
        self.life.failed(step).into_iter().for_each(|it| it.refuse(error.code.because(&message)));
        if self.closing { Err(Exit::Closed) } else { Ok(()) }
    }

    /// The instance is paused.
    async fn save(&mut self, jobs: Vec<LiveJob>) -> Result<()> {
        let engine = self.engine.clone();
        let Some(awake) = &mut self.awake else { return Err(self.sandbox.farewell()) };
        if self.sandbox.rescues.any() {
            return Err(Code::Unavailable.because("its files are being rescued; try again later"));
        }
        let (at, usage) = (Timestamp::now(), awake.instance.meter.usage());
        let written = {
            let _turn = engine.saves.take(&self.sandbox.owner).await;
            engine.check_space_to_save(usage, self.closing)?;
            let written = awake.instance.checkpoint(engine.runtime.new_checkpoint()).await;
            written.map_err(|error| engine.blame_disk(error.into()))?
        };
        if awake.instance.has_exited() {
            return Err(Error::internal(awake.cause_of_death()));
        }
        self.sandbox.check_disk();
        let checkpoint = Checkpoint {
            id: written.files.name.clone(),
            at,
            size: written.size,
            hash: written.hash,
            memory_bytes: usage.memory_bytes,
            disk_bytes: usage.disk_bytes,
            jobs,
        };
        self.commit(Durability::Sure, |record| record.checkpoint = Some(checkpoint.clone()))
            .await?;
        self.sandbox.holds().iter_mut().for_each(|it| it.checkpoint = Some(written.files.clone()));
        Ok(())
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
        let awake = self.revive(&self.plan()?, false).await?;
        let awake = self.install(awake, |_| {}).await?;
        tracing::info!(sandbox = self.sandbox.id, instance = awake.instance.name(), "woken");
        self.awake = Some(awake);
        Ok(())
    }
}
