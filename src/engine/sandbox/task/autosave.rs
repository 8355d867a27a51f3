//! Saves a changed sandbox automatically, and leaves it awake.
//!
//! The sandbox is blocked only while gVisor writes. The checkpoint is packed, synced and recorded
//! in the background, and until then the one before it counts.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use rustix::time::{ClockId, clock_gettime};
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{BoxedFuture, Exit, Task};
use crate::engine::sandbox::Sandbox;
use crate::engine::sandbox::lifecycle::{Phase, Step};
use crate::engine::snapshots::autosave::{AutosavePermit, Schedule};
use crate::engine::snapshots::checkpoint::Draft;
use crate::engine::{Code, Engine, Error, Result, blocking};
use crate::wire::{Note, Remedy};

/// The delays before another attempt: while the sandbox has a connection that a save would cut, and
/// after a failure.
const CONNECTION_RETRY: Duration = Duration::from_secs(1);
const FAILURE_RETRY: Duration = Duration::from_secs(30);
/// What the runsc command and the kernel's writing take, outside the sandbox's cgroup.
const UNMETERED_CPU: Duration = Duration::from_millis(40);

const HUNG: &str = "its guest agent does not answer";
const DAMAGED: &str = "its files may be damaged; go on in a new sandbox, or from a snapshot";
const OVERLOADED: &str = "more sandboxes have changed than the host can save in time";

#[derive(Default)]
pub struct Autosave {
    pub schedule: Schedule,
    /// Present while one is due, and waits for the host's budget.
    admission: Option<BoxedFuture<AutosavePermit>>,
    sealing: Option<JoinHandle<Result<()>>>,
    /// Tells that to give up.
    superseded: CancellationToken,
}

pub enum Event {
    Admitted(AutosavePermit),
    Sealed(Result<()>),
}

impl Autosave {
    pub async fn next_event(&mut self) -> Option<Event> {
        if self.sealing.is_some() {
            return self.sealed().await.map(Event::Sealed);
        }
        let permit = self.admission.as_mut()?.await;
        self.admission = None;
        Some(Event::Admitted(permit))
    }

    /// Waits until a superseded autosave has cleaned up after itself.
    pub async fn discard(&mut self) {
        std::mem::take(&mut self.superseded).cancel();
        self.sealed().await;
    }

    /// The same without waiting, for an instance that has been replaced.
    pub fn abandon(&mut self) {
        (self.admission, self.sealing) = (None, None);
    }

    async fn sealed(&mut self) -> Option<Result<()>> {
        let sealed = OptionFuture::from(self.sealing.as_mut()).await?;
        self.sealing = None;
        Some(sealed.map_err(Error::internal).flatten())
    }
}

impl Task {
    /// Asks the host's budget for a permit if a save is due. Otherwise returns how long it is until
    /// then.
    pub(super) fn plan_autosave(&mut self) -> Option<Duration> {
        let (Autosave { schedule, admission, sealing, .. }, now) =
            (&mut self.autosave, Instant::now());
        let budget = self.engine.autosaves.as_ref()?;
        let is_wanted = !self.sandbox.ephemeral && sealing.is_none();
        let live =
            self.live.as_ref().filter(|_| is_wanted && self.lifecycle.phase() != Phase::Stuck);
        let Some((live, due)) = live.zip(schedule.due()) else {
            *admission = None;
            return None;
        };
        // Measuring is left until it could matter, which keeps it off the path of calls.
        if due <= now && admission.is_none() {
            schedule.length = live.instance.meter.time_to_save();
        }
        let left = schedule.due()?.saturating_duration_since(now);
        if !left.is_zero() {
            *admission = None;
            return Some(left);
        }
        if admission.is_some() && schedule.is_overdue(now) {
            self.sandbox.set_unsaved(Some(Note::new(OVERLOADED, Remedy::CreateSnapshot)));
        }
        let admit = || budget.admit(self.sandbox.owner.clone(), schedule.length);
        admission.get_or_insert_with(|| Box::pin(admit()));
        None
    }

    pub(super) async fn on_autosave_event(&mut self, event: Event) -> Result<(), Exit> {
        match event {
            Event::Admitted(permit) => return self.run_autosave(permit).await,
            Event::Sealed(result) => self.on_autosave_result(result),
        }
        Ok(())
    }

    /// Waits for a checkpoint that is written but not yet recorded.
    pub(super) async fn finish_autosave(&mut self) {
        if let Some(result) = self.autosave.sealed().await {
            self.on_autosave_result(result);
        }
    }

    async fn run_autosave(&mut self, permit: AutosavePermit) -> Result<(), Exit> {
        let (engine, sandbox) = (self.engine.clone(), self.sandbox.clone());
        let (Some(live), Some(artifacts)) = (&mut self.live, sandbox.artifacts().clone()) else {
            return Ok(());
        };
        // The last checkpoint is worth more than one of a sandbox that has hung or is damaged.
        let has_hung = live.health.borrow().silent;
        if has_hung || sandbox.is_damaged() {
            self.autosave.schedule.retry(FAILURE_RETRY, Instant::now());
            sandbox.set_unsaved(Some(if has_hung { HUNG } else { DAMAGED }.into()));
            return Ok(());
        }
        let harmless = engine.runtime.checkpoint_keeps_connections(&artifacts.binaries).await;
        let block_connections =
            || if harmless { Some(None) } else { sandbox.gateway().hold_connections().map(Some) };
        let Some(_blocked) = block_connections() else {
            self.defer_for_connections();
            return Ok(());
        };
        let reservation =
            match engine.capacity.reserve_for_save(&sandbox, &live.instance.meter, false) {
                Ok(reservation) => reservation,
                Err(error) => {
                    self.on_autosave_result(Err(error));
                    return Ok(());
                }
            };
        let (began, cpu_before) = (Instant::now(), live.instance.meter.cpu_seconds());
        // One that is paused has no call and no job, so its guest agent need not know.
        let running = self.lifecycle.phase() == Phase::Running;
        let jobs = if running { live.freeze().await } else { Vec::new() };
        if let Err(error) = live.pause().await {
            return self.on_pause_error(error).await;
        }
        // The guest may have begun to connect before it was paused.
        if block_connections().is_none() {
            self.lifecycle.paused();
            self.defer_for_connections();
            return Ok(());
        }
        let written = Draft::write(&engine, live, jobs, reservation).await;
        let cpu = (live.instance.meter.cpu_seconds() - cpu_before).max(0.0);
        permit.charge(Duration::from_secs_f64(cpu) + UNMETERED_CPU);
        // The owner is not charged for the CPU time of an autosave.
        sandbox.record().cpu_seconds -= cpu;
        self.autosave.schedule.charge(began.elapsed(), Instant::now());
        self.lifecycle.done(Step::Autosave);

        let (instance, before) = (live.instance.name().to_owned(), sandbox.checkpoint_id());
        let superseded = self.autosave.superseded.clone();
        let sealing = async move {
            let sealed = async {
                seal(&engine, &sandbox, (written?, superseded), &permit, (instance, before)).await
            };
            let sealed = sealed.await;
            drop(permit);
            engine.storage.collect_garbage().await;
            sealed
        };
        self.autosave.sealing = Some(self.engine.tasks.spawn(sealing));
        Ok(())
    }

    fn defer_for_connections(&mut self) {
        let (schedule, now) = (&mut self.autosave.schedule, Instant::now());
        schedule.retry(CONNECTION_RETRY, now);
        if schedule.is_overdue(now) {
            self.sandbox.set_unsaved(Some(
                "it has a connection open, which its old gVisor would cut; a new sandbox on a \
                 current gVisor is saved regardless"
                    .into(),
            ));
        }
    }

    fn on_autosave_result(&mut self, result: Result<()>) {
        let cause = result.err().map(Error::into_note);
        if cause.is_some() {
            self.lifecycle.set_changed(true);
            self.autosave.schedule.retry(FAILURE_RETRY, Instant::now());
        }
        self.sandbox.set_unsaved(cause);
    }
}

/// Records the checkpoint, unless the sandbox has moved on from that instance or that checkpoint.
async fn seal(
    engine: &Arc<Engine>,
    sandbox: &Sandbox,
    (draft, superseded): (Draft, CancellationToken),
    permit: &AutosavePermit,
    (instance, before): (String, Option<String>),
) -> Result<()> {
    let thread_cpu =
        || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let sealed = blocking(move || {
        let start = thread_cpu();
        Ok((draft.seal_packed(&superseded), thread_cpu() - start))
    });
    let (sealed, cpu) = sealed.await?;
    permit.charge(cpu);
    let sealed = sealed.map_err(|error| engine.storage.explain_if_disk_full(error))?;
    let writer = sandbox.record_writer(&engine.storage).await;
    let is_latest = sandbox.checkpoint_id() == before && {
        let record = sandbox.record();
        record.instance == Some(instance) && record.ending.is_none()
    };
    match is_latest {
        false => Ok(()),
        true if sandbox.is_damaged() => Err(Code::Conflict.because(DAMAGED)),
        true => writer.commit_checkpoint(sealed).await,
    }
}
