//! The task that owns one sandbox, until that ends or is parked, or the daemon stops.
//!
//! Only this task touches the instance, so transitions never overlap. Every way of ending, a failed
//! boot included, goes through the same teardown, which no caller can cut short. Long steps are
//! boxed, which keeps the task small.

mod autosave;
mod changes;
mod ending;
mod fencing;
mod hibernation;
mod reboot;
mod restart;
mod start;
mod suspension;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::lifecycle::{Lifecycle, Phase, RequiredState, Step};
use super::live_instance::LiveInstance;
use super::ports::PortListener;
use super::{
    Presence, ReplySender, Sandbox, SandboxRequest, SandboxStatus, State, TaskCommand, idle,
    registry,
};
use crate::engine::agent::lease::{Lease, LeaseKind};
use crate::engine::capacity::disk_use;
use crate::engine::cluster::Standing;
use crate::engine::{Engine, Error, Result};
use crate::store::{Durability, EndReason, Record};
use crate::util::quota::FairPermit;
use crate::wire::LiveJob;

pub use start::{Origin, Prepared};

/// Calls come in runs, so a sandbox is not paused until this long after one.
const PAUSE_DELAY: Duration = Duration::from_millis(25);

/// Timers stand still while the host is suspended, and deadlines are in wall time.
const CLOCK_CHECK: Duration = Duration::from_secs(30);

type BoxedFuture<T> = Pin<Box<dyn Future<Output = T> + Send + Sync>>;

pub async fn run(
    engine: Arc<Engine>,
    sandbox: Arc<Sandbox>,
    origin: Origin,
    mut commands: mpsc::UnboundedReceiver<TaskCommand>,
) {
    let mut task = Task {
        engine,
        sandbox,
        lifecycle: Lifecycle::new(Phase::Hibernated),
        live: None,
        ports: BTreeMap::new(),
        inspectors: Vec::new(),
        idle_watch: None,
        save_permit: None,
        autosave: Default::default(),
        unattended_crashes: 0,
        draining_since: None,
        closing: false,
        pause_failed: false,
        retry_at: Instant::now(),
        pause_at: Instant::now(),
        halted_jobs: Vec::new(),
    };
    let mut result = Box::pin(task.start(origin)).await;
    let exit = loop {
        match result {
            Ok(()) => result = task.run_once(&mut commands).await,
            Err(exit) => break exit,
        }
    };
    let is_parked = matches!(exit, Exit::Parked);
    // Whoever still waits is answered only when the task and the queue are dropped, after this.
    Box::pin(task.finish(exit)).await;
    if !is_parked {
        task.engine.sandboxes.set_active(&task.sandbox, false);
    }
}

/// Why the task is over. It travels as an error, so that `?` leaves the loop.
enum Exit {
    Ended(EndReason, String),
    /// The sandbox's first boot failed.
    Failed(Error),
    /// It lives on, and its next command starts another task.
    Parked,
    /// It lives on, for the next daemon.
    Closed,
    /// It is another host's now.
    Moved,
}

struct Task {
    engine: Arc<Engine>,
    sandbox: Arc<Sandbox>,
    lifecycle: Lifecycle<SandboxRequest>,
    /// Present in every phase but `Hibernated`.
    live: Option<Box<LiveInstance>>,
    /// By the port in the sandbox.
    ports: BTreeMap<u16, PortListener>,
    inspectors: Vec<ReplySender<Option<Lease>>>,
    /// Ends when it is time to hibernate.
    idle_watch: Option<BoxedFuture<FairPermit>>,
    /// For the hibernation that follows.
    save_permit: Option<FairPermit>,
    autosave: autosave::Autosave,
    /// Crashes since the sandbox's last call.
    unattended_crashes: u8,
    /// Since when a hibernation has waited for calls to end.
    draining_since: Option<Instant>,
    closing: bool,
    /// gVisor has failed to pause or resume. If it cannot be saved either, it is given up.
    pause_failed: bool,
    /// After a failed save, no automatic hibernation is tried before this.
    retry_at: Instant,
    pause_at: Instant,
    /// Those that were live when its host lost its lease.
    halted_jobs: Vec<LiveJob>,
}

impl Task {
    async fn run_once(
        &mut self,
        commands: &mut mpsc::UnboundedReceiver<TaskCommand>,
    ) -> Result<(), Exit> {
        while let Ok(command) = commands.try_recv() {
            self.accept(command).await?;
        }
        if self.standing() != Standing::Held {
            return Box::pin(self.stand_by(commands)).await;
        }
        if let Some(live) = &mut self.live {
            let health = *live.health.borrow_and_update();
            if health.broken {
                return Box::pin(self.on_crash("its guest agent broke the protocol".into())).await;
            }
            // A guest agent that has hung cannot end its jobs, so they must not run unwatched.
            let busy = health.busy && !health.silent;
            if busy != self.lifecycle.is_busy() {
                self.idle_watch = None;
            }
            if self.lifecycle.is_busy() {
                self.mark_active();
                if !busy {
                    self.autosave.schedule.work_ended(Instant::now());
                }
            }
            self.lifecycle.set_busy(busy);
        }
        if let Some(suspension) = self.due_suspension() {
            Box::pin(self.suspend(suspension)).await;
        }
        self.hibernate_if_suspended();
        let mut wait_limit = self.time_left()?.min(CLOCK_CHECK);
        self.autosave.schedule.set_changed(self.lifecycle.is_changed(), Instant::now());
        let mut step = self.lifecycle.next_step();
        if let Some(delay) = self.pause_delay().filter(|_| step == Some(Step::Pause)) {
            (step, wait_limit) = (None, wait_limit.min(delay));
        }
        self.publish(step);
        self.live.iter().for_each(|live| self.sandbox.tell_unsent(&live.channel));
        if let Some(step) = step {
            return self.take_step(step).await;
        }
        if self.lifecycle.has_queue() {
            wait_limit = wait_limit.min(Box::pin(self.drain()).await);
        } else {
            self.on_idle();
            if self.may_park() && self.sandbox.mailbox.park(commands) {
                return Err(Exit::Parked);
            }
            let settling = self.live.as_mut().and_then(|live| live.instance.settle());
            let others = self.plan_autosave().into_iter().chain(settling);
            wait_limit = others.fold(wait_limit, Duration::min);
        }
        self.wait(commands, wait_limit).await
    }

    async fn wait(
        &mut self,
        commands: &mut mpsc::UnboundedReceiver<TaskCommand>,
        wait_limit: Duration,
    ) -> Result<(), Exit> {
        tokio::select! {
            // Callers come before all background work.
            biased;
            Some(command) = commands.recv() => return self.accept(command).await,
            Some(()) = OptionFuture::from(self.live.as_mut().map(|live| live.changed())) => {}
            Some(permit) = OptionFuture::from(self.idle_watch.as_mut()) => {
                (self.idle_watch, self.save_permit) = (None, Some(permit));
                self.queue(|reply| SandboxRequest::Hibernate(RequiredState::HibernatedIfIdle, reply));
            }
            Some(event) = self.autosave.next_event(), if !self.lifecycle.has_queue() => {
                Box::pin(self.on_autosave_event(event)).await?
            }
            () = tokio::time::sleep(wait_limit) => {}
        }
        match self.live.as_ref().filter(|live| live.instance.has_exited()) {
            Some(live) => Box::pin(self.on_crash(live.exit_cause())).await,
            None => Ok(()),
        }
    }

    async fn accept(&mut self, command: TaskCommand) -> Result<(), Exit> {
        match command {
            TaskCommand::Queue(request) if self.closing => request.refuse(registry::stopping()),
            TaskCommand::Queue(request)
                if request.required_state() == RequiredState::HibernatedIfIdle
                    && !self.may_hibernate() => {}
            TaskCommand::Queue(request) => self.lifecycle.push(request.required_state(), request),
            TaskCommand::Inspect(inspector) => self.inspectors.push(inspector),
            TaskCommand::Release { used } => {
                self.lifecycle.call_ended();
                if used {
                    self.pause_at = Instant::now() + PAUSE_DELAY;
                    self.mark_used();
                    self.autosave.schedule.work_ended(Instant::now());
                }
            }
            TaskCommand::Record => Box::pin(self.record_fact(Durability::Unsynced, |_| {})).await,
            TaskCommand::Check => {}
            TaskCommand::End(reason, cause) => return Err(Exit::Ended(reason, cause)),
            TaskCommand::Prune(time, kept) => {
                let is_active = self.closing || self.lifecycle.in_use() || self.lifecycle.is_busy();
                if !is_active && self.sandbox.record().last_used < time {
                    return Err(Exit::Ended(EndReason::Killed, "it was pruned".into()));
                }
                let _ = kept.send(Ok(()));
            }
            TaskCommand::Depart(wakes, reply) => Box::pin(self.depart(wakes, reply)).await?,
            TaskCommand::Close => self.start_closing()?,
        }
        Ok(())
    }

    async fn take_step(&mut self, step: Step) -> Result<(), Exit> {
        let result = match (step, &mut self.live) {
            // A call that comes just after a crash can wait for the recovery, and need not fail.
            (Step::Serve, Some(live)) if live.instance.has_exited() => {
                let cause = live.exit_cause();
                return Box::pin(self.on_crash(cause)).await;
            }
            (Step::Serve, _) => return self.serve().await,
            (Step::Pause, Some(live)) => live.pause().await,
            (Step::Resume, Some(live)) => live.resume().await,
            _ => return Box::pin(self.take_slow_step(step)).await,
        };
        match result {
            Ok(()) => self.lifecycle.done(step),
            Err(error) => Box::pin(self.on_pause_error(error)).await?,
        }
        Ok(())
    }

    async fn serve(&mut self) -> Result<(), Exit> {
        match self.lifecycle.serve() {
            Some(SandboxRequest::Enter(reply)) => {
                self.idle_watch = None;
                self.autosave.schedule.call_began();
                // The task's own requests have nobody waiting, and end no suspension.
                if !reply.is_closed() && self.sandbox.record().suspension.is_some() {
                    Box::pin(self.record_fact(Durability::Synced, Record::resume)).await;
                }
                // The last call may have deleted files to make room for this one.
                let meter = self.live.as_ref().map(|live| live.instance.meter.clone());
                if let Some(meter) = meter.filter(|meter| meter.disk.is_refresh_urgent()) {
                    Box::pin(disk_use::refresh(meter, true)).await;
                }
                if reply.send(self.lease(LeaseKind::Full)).is_ok() {
                    self.unattended_crashes = 0;
                }
            }
            Some(SandboxRequest::Hibernate(..)) if self.closing => return Err(Exit::Closed),
            Some(SandboxRequest::Hibernate(_, reply)) => drop(reply.send(Ok(()))),
            Some(SandboxRequest::Save(is_use, reply)) => drop(reply.send(self.saved(is_use))),
            Some(SandboxRequest::Update(update, reply)) => {
                drop(reply.send(Box::pin(self.update(&update)).await))
            }
            Some(SandboxRequest::Restore(snapshot, reply)) => {
                drop(reply.send(Box::pin(self.restore(&snapshot)).await))
            }
            Some(SandboxRequest::Restart(_, disk_mb, reply)) => {
                drop(reply.send(Box::pin(self.restart(disk_mb)).await))
            }
            Some(SandboxRequest::Expose(port, open, reply)) => {
                drop(reply.send(Box::pin(self.expose(port, open)).await))
            }
            None => {}
        }
        (self.draining_since, self.save_permit) = (None, None);
        Ok(())
    }

    /// Whoever asks for the sandbox's state is not kept waiting for it to settle.
    fn pause_delay(&self) -> Option<Duration> {
        let delay = self.pause_at.checked_duration_since(Instant::now());
        delay.filter(|_| self.inspectors.is_empty() && !self.lifecycle.has_queue())
    }

    /// Nothing is asked of the sandbox that it is not already doing.
    fn on_idle(&mut self) {
        self.save_permit = None;
        if self.idle_watch.is_none() && !self.lifecycle.in_use() {
            self.idle_watch = self.watch_idleness();
        }
        for inspector in std::mem::take(&mut self.inspectors) {
            let lease = self.lifecycle.try_enter().then(|| self.lease(LeaseKind::Inspect));
            let _ = inspector.send(lease.transpose());
        }
    }

    /// Whatever the hibernation would have to wait for is waited for here, where a call can still
    /// cancel it.
    fn watch_idleness(&self) -> Option<BoxedFuture<FairPermit>> {
        let period = self.engine.hibernate_after.filter(|_| !self.sandbox.ephemeral)?;
        let channel = &self.live.as_ref()?.channel;
        let jobs = self
            .lifecycle
            .is_busy()
            .then(|| idle::quiet_for(period, channel.clone(), self.sandbox.gateway().clone()));
        let (quiet_at, retry_at) = (Instant::now() + period, self.retry_at);
        let (engine, sandbox) = (self.engine.clone(), self.sandbox.clone());
        Some(Box::pin(async move {
            match jobs {
                Some(quiet) => {
                    tokio::time::sleep_until(retry_at).await;
                    quiet.await;
                }
                None => tokio::time::sleep_until(quiet_at.max(retry_at)).await,
            }
            if let Ok(boot_spec) = sandbox.boot_spec() {
                let _ = engine.wake_probe.check(&engine, boot_spec).await;
            }
            engine.saves.acquire(&sandbox.owner).await
        }))
    }

    /// Whether it can hibernate to free memory, without disturbing a call or a job.
    fn may_hibernate(&self) -> bool {
        let live = matches!(self.lifecycle.phase(), Phase::Paused | Phase::Running);
        let unused = !self.lifecycle.in_use() && !self.lifecycle.is_busy();
        live && unused && !self.sandbox.ephemeral && self.retry_at <= Instant::now()
    }

    fn may_park(&self) -> bool {
        let is_unused = self.live.is_none() && !self.lifecycle.in_use() && !self.closing;
        is_unused && !self.sandbox.needs_task(&self.engine.limits)
    }

    fn publish(&self, step: Option<Step>) {
        let state = match self.lifecycle.phase() {
            Phase::Running => State::Running,
            Phase::Paused | Phase::Stuck => State::Paused,
            Phase::Hibernated => State::Hibernated,
        };
        let gauges =
            |it: &LiveInstance| (Arc::downgrade(&it.instance.meter), Arc::downgrade(&it.growth));
        let (meter, growth) = self.live.as_deref().map(gauges).unwrap_or_default();
        let idle = step.is_none_or(|step| step == Step::Pause) && self.may_hibernate();
        let (hibernating, in_use) =
            (self.lifecycle.is_hibernating(), self.lifecycle.active_calls() > 0);
        let status = SandboxStatus { state, idle, hibernating, in_use, meter, growth };
        let before = std::mem::replace(&mut *self.sandbox.status(), status).state;
        if (before == State::Hibernated) != (state == State::Hibernated) {
            self.sandbox.timeline.note_hibernated(state == State::Hibernated);
        }
        let presence = self.live.as_ref().map_or(Presence::Hibernated, |it| it.channel.presence());
        if self.sandbox.presence.send_if_modified(|it| std::mem::replace(it, presence) != presence)
        {
            self.live.iter().for_each(|live| self.sandbox.note_session(&live.channel));
        }
    }

    /// Queues a request of the task's own, for whose answer nobody waits.
    fn queue<T>(&mut self, request: impl FnOnce(ReplySender<T>) -> SandboxRequest) {
        let request = request(oneshot::channel().0);
        self.lifecycle.push(request.required_state(), request);
    }

    fn lease(&self, kind: LeaseKind) -> Result<Lease> {
        let live = self.live.as_ref().ok_or_else(|| Error::internal("the sandbox is not awake"))?;
        let is_unresponsive = matches!(kind, LeaseKind::Full) && live.health.borrow().silent;
        let kind =
            if is_unresponsive { LeaseKind::Unresponsive(live.instance.rescuer()) } else { kind };
        Ok(Lease {
            sandbox: self.sandbox.clone(),
            channel: live.channel.clone(),
            kind,
            identity: self.sandbox.record().config.identity.clone(),
            is_privileged: false,
            exporter: live.instance.file_exporter(),
        })
    }

    fn mark_used(&mut self) {
        self.mark_active();
        self.idle_watch = None;
    }

    fn mark_active(&self) {
        self.sandbox.record().last_used = Timestamp::now();
        *self.sandbox.idle_since.lock() = Instant::now();
    }

    fn time_left(&self) -> Result<Duration, Exit> {
        let Some(end) = self.sandbox.expires_at(&self.engine.limits) else {
            return Ok(Duration::MAX);
        };
        let left = Duration::try_from(Timestamp::now().duration_until(end));
        let expired = |cause: &str| Err(Exit::Ended(EndReason::Expired, cause.into()));
        let (is_to_suspend, deadline) =
            (self.due_suspension().is_some(), self.sandbox.record().deadline);
        match (left, deadline) {
            (Ok(left), _) => Ok(left),
            (Err(_), _) if is_to_suspend => Ok(Duration::ZERO),
            (Err(_), Some(_)) => expired("it reached its max_alive_time"),
            (Err(_), None) if self.lifecycle.in_use() || self.lifecycle.is_busy() => {
                Ok(CLOCK_CHECK)
            }
            (Err(_), None) => expired("it was idle for longer than this host's operator allows"),
        }
    }

    /// Changes the record only if the change can be stored, in a cluster's database too.
    async fn commit(&mut self, durability: Durability, change: impl Fn(&mut Record)) -> Result<()> {
        let writer = self.sandbox.record_writer(&self.engine.storage).await;
        writer.commit_everywhere(durability, change).await
    }

    /// Stores the record as it is. A cluster hears of it later.
    async fn store_record(&self, durability: Durability) -> Result<()> {
        self.sandbox.record_writer(&self.engine.storage).await.commit(durability, |_| {}).await
    }

    /// Records something that has already happened, so the change stays even if it cannot be
    /// stored.
    async fn record_fact(&mut self, durability: Durability, change: impl FnOnce(&mut Record)) {
        change(&mut self.sandbox.record());
        if let Err(error) = self.store_record(durability).await {
            tracing::warn!(sandbox = self.sandbox.id, "{error}");
        }
    }
}
