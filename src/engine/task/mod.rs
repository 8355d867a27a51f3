//! The task that owns one sandbox, from its boot or adoption until it ends or the daemon stops.
//!
//! Only this task touches the instance, so transitions never overlap. Every
//! way of ending, a failed boot included, goes through the same teardown, which no caller can cut
//! short. Long steps are boxed, since a hibernated sandbox costs the daemon this task's size.

mod autosave;
mod changes;
mod ending;
mod sleep;
mod start;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::awake::Awake;
use super::lifecycle::{Lifecycle, Need, Phase, Step};
use super::ports::Listening;
use super::sandbox::{Command, Errand, Lease, Reach, Reply, Sandbox, State, Status};
use super::{Engine, Error, Result, idle, registry};
use crate::locked::Locked;
use crate::quota::Turn;
use crate::store::{Durability, EndReason, Record};
pub use start::Origin;

/// Timers stand still while the host is suspended, and deadlines are in wall time.
const CLOCK_CHECK: Duration = Duration::from_secs(30);

/// How often gVisor's heap is looked at, while it gives back what a save took.
const RECLAIM_POLL: Duration = Duration::from_millis(500);

type Watch<T> = Pin<Box<dyn Future<Output = T> + Send + Sync>>;

pub async fn run(
    engine: Arc<Engine>,
    sandbox: Arc<Sandbox>,
    origin: Origin,
    mut commands: mpsc::UnboundedReceiver<Command>,
) {
    let mut task = Task {
        engine,
        sandbox,
        life: Lifecycle::new(Phase::Hibernated),
        awake: None,
        ports: BTreeMap::new(),
        visitors: Vec::new(),
        idle_watch: None,
        save_turn: None,
        autosave: Default::default(),
        unattended_crashes: 0,
        draining_since: None,
        closing: false,
        stumbled: false,
        retry_at: Instant::now(),
    };
    let mut result = Box::pin(task.start(origin)).await;
    let exit = loop {
        match result {
            Ok(()) => result = task.turn(&mut commands).await,
            Err(exit) => break exit,
        }
    };
    // Whoever still waits is answered only when the task and the queue are dropped, after this.
    Box::pin(task.finish(exit)).await;
}

/// Why the task is over. It travels as an error, so that `?` leaves the loop.
enum Exit {
    Ended(EndReason, String),
    /// The sandbox never came to be.
    Failed(Error),
    /// It lives on, for the next daemon.
    Closed,
}

struct Task {
    engine: Arc<Engine>,
    sandbox: Arc<Sandbox>,
    life: Lifecycle<Errand>,
    /// Present in every phase but `Hibernated`.
    awake: Option<Box<Awake>>,
    /// By the port in the sandbox.
    ports: BTreeMap<u16, Listening>,
    visitors: Vec<Reply<Option<Lease>>>,
    /// Ends when it is time to hibernate.
    idle_watch: Option<Watch<Turn>>,
    /// For the hibernation that follows.
    save_turn: Option<Turn>,
    autosave: autosave::Autosave,
    /// Since its last call.
    unattended_crashes: u8,
    /// Since when a hibernation has waited for calls to leave.
    draining_since: Option<Instant>,
    closing: bool,
    /// gVisor has failed to pause or resume. If it cannot be saved either, it is given up.
    stumbled: bool,
    /// After a failed save, none is tried unasked before this.
    retry_at: Instant,
}

impl Task {
    async fn turn(&mut self, commands: &mut mpsc::UnboundedReceiver<Command>) -> Result<(), Exit> {
        while let Ok(command) = commands.try_recv() {
            self.accept(command).await?;
        }
        if let Some(awake) = &mut self.awake {
            let health = *awake.health.borrow_and_update();
            if health.broken {
                return Box::pin(self.lose("its agent broke the protocol".into())).await;
            }
            // An agent that has hung cannot end its jobs, so they must not run unwatched.
            let busy = health.busy && !health.silent;
            if busy != self.life.is_busy() {
                self.idle_watch = None;
            }
            if self.life.is_busy() {
                self.note_work();
                if !busy {
                    self.autosave.schedule.work_ended(Instant::now());
                }
            }
            self.life.set_busy(busy);
        }
        let mut patience = self.time_left()?.min(CLOCK_CHECK);
        self.autosave.schedule.set_changed(self.life.is_changed(), Instant::now());
        let step = self.life.next_step();
        self.publish(step);
        if let Some(step) = step {
            return self.take(step).await;
        }
        if self.life.has_queue() {
            patience = patience.min(Box::pin(self.drain()).await);
        } else {
            self.settle();
            let reclaims = self.awake.as_mut().is_some_and(|awake| awake.instance.reclaim());
            let others = self.plan_autosave().into_iter().chain(reclaims.then_some(RECLAIM_POLL));
            patience = others.fold(patience, Duration::min);
        }
        self.wait(commands, patience).await
    }

    async fn wait(
        &mut self,
        commands: &mut mpsc::UnboundedReceiver<Command>,
        patience: Duration,
    ) -> Result<(), Exit> {
        tokio::select! {
            // Callers come before all that is done unasked.
            biased;
            Some(command) = commands.recv() => return self.accept(command).await,
            Some(()) = OptionFuture::from(self.awake.as_mut().map(|awake| awake.changed())) => {}
            Some(turn) = OptionFuture::from(self.idle_watch.as_mut()) => {
                (self.idle_watch, self.save_turn) = (None, Some(turn));
                self.queue(|reply| Errand::Hibernate(Need::Rest, reply));
            }
            Some(event) = self.autosave.next_event(), if !self.life.has_queue() => {
                Box::pin(self.on_autosave_event(event)).await?
            }
            () = tokio::time::sleep(patience) => {}
        }
        match self.awake.as_ref().filter(|awake| awake.instance.has_exited()) {
            Some(awake) => Box::pin(self.lose(awake.cause_of_death())).await,
            None => Ok(()),
        }
    }

    async fn accept(&mut self, command: Command) -> Result<(), Exit> {
        match command {
            Command::Queue(errand) if self.closing => errand.refuse(registry::stopping()),
            Command::Queue(errand) if errand.need() == Need::Rest && !self.may_rest() => {}
            Command::Queue(errand) => self.life.push(errand.need(), errand),
            Command::Visit(visitor) => self.visitors.push(visitor),
            Command::Leave { used } => {
                self.life.call_left();
                if used {
                    self.note_use();
                    self.autosave.schedule.work_ended(Instant::now());
                }
            }
            Command::Record => Box::pin(self.amend(Durability::Lazy, |_| {})).await,
            Command::End(reason, cause) => return Err(Exit::Ended(reason, cause.into())),
            Command::Prune(time, kept) => {
                let is_at_work = self.closing || self.life.in_use() || self.life.is_busy();
                if !is_at_work && self.sandbox.record().last_used < time {
                    return Err(Exit::Ended(EndReason::Killed, "it was pruned".into()));
                }
                let _ = kept.send(Ok(()));
            }
            Command::Close => self.start_closing()?,
        }
        Ok(())
    }

    async fn take(&mut self, step: Step) -> Result<(), Exit> {
        let result = match (step, &mut self.awake) {
            (Step::Serve, _) => return self.serve().await,
            (Step::Pause, Some(awake)) => awake.pause().await,
            (Step::Resume, Some(awake)) => awake.resume().await,
            _ => return Box::pin(self.take_long(step)).await,
        };
        match result {
            Ok(()) => self.life.done(step),
            Err(error) => Box::pin(self.stumble(error)).await?,
        }
        Ok(())
    }

    async fn serve(&mut self) -> Result<(), Exit> {
        match self.life.serve() {
            Some(Errand::Enter(reply)) => {
                self.idle_watch = None;
                self.autosave.schedule.call_began();
                if reply.send(self.lease(Reach::Full)).is_ok() {
                    self.unattended_crashes = 0;
                }
            }
            Some(Errand::Hibernate(..)) if self.closing => return Err(Exit::Closed),
            Some(Errand::Hibernate(_, reply)) => drop(reply.send(Ok(()))),
            Some(Errand::Save(reply)) => drop(reply.send(self.saved())),
            Some(Errand::Update(update, reply)) => {
                drop(reply.send(Box::pin(self.update(&update)).await))
            }
            Some(Errand::Restore(snapshot, reply)) => {
                drop(reply.send(Box::pin(self.restore(&snapshot)).await))
            }
            Some(Errand::Expose(port, open, reply)) => {
                drop(reply.send(Box::pin(self.expose(port, open)).await))
            }
            None => {}
        }
        (self.draining_since, self.save_turn) = (None, None);
        Ok(())
    }

    /// Nothing is asked of the sandbox that it is not already doing.
    fn settle(&mut self) {
        self.save_turn = None;
        if self.idle_watch.is_none() && !self.life.in_use() {
            self.idle_watch = self.watch_idleness();
        }
        for visitor in std::mem::take(&mut self.visitors) {
            let lease = self.life.try_enter().then(|| self.lease(Reach::Visit));
            let _ = visitor.send(lease.transpose());
        }
    }

    /// Whatever the hibernation would have to wait for is waited for here, where a call can still
    /// call it off.
    fn watch_idleness(&self) -> Option<Watch<Turn>> {
        let spell = self.engine.hibernate_after.filter(|_| !self.sandbox.throwaway)?;
        let channel = &self.awake.as_ref()?.channel;
        let jobs = self
            .life
            .is_busy()
            .then(|| idle::quiet_for(spell, channel.clone(), self.sandbox.gateway.clone()));
        let (quiet_at, retry_at) = (Instant::now() + spell, self.retry_at);
        let (engine, sandbox) = (self.engine.clone(), self.sandbox.clone());
        Some(Box::pin(async move {
            match jobs {
                Some(quiet) => {
                    tokio::time::sleep_until(retry_at).await;
                    quiet.await;
                }
                None => tokio::time::sleep_until(quiet_at.max(retry_at)).await,
            }
            if let Ok(plan) = sandbox.plan() {
                let _ = engine.clone().check_wakes(plan).await;
            }
            engine.saves.take(&sandbox.owner).await
        }))
    }

    /// Whether it can hibernate to make room, and harm nobody.
    fn may_rest(&self) -> bool {
        let awake = matches!(self.life.phase(), Phase::Paused | Phase::Running);
        let unused = !self.life.in_use() && !self.life.is_busy();
        awake && unused && !self.sandbox.throwaway && self.retry_at <= Instant::now()
    }

    fn publish(&self, step: Option<Step>) {
        let state = match self.life.phase() {
            Phase::Running => State::Running,
            Phase::Paused | Phase::Stuck => State::Paused,
            Phase::Hibernated => State::Hibernated,
        };
        let gauges = |it: &Awake| (Arc::downgrade(&it.instance.meter), Arc::downgrade(&it.growth));
        let (meter, growth) = self.awake.as_deref().map(gauges).unwrap_or_default();
        let idle = step.is_none_or(|step| step == Step::Pause) && self.may_rest();
        let (leaving, in_use) = (self.life.is_leaving(), self.life.inside() > 0);
        *self.sandbox.status() = Status { state, idle, leaving, in_use, meter, growth };
    }

    /// Queues an errand of the task's own, for whose answer nobody waits.
    fn queue<T>(&mut self, errand: impl FnOnce(Reply<T>) -> Errand) {
        let errand = errand(oneshot::channel().0);
        self.life.push(errand.need(), errand);
    }

    fn lease(&self, reach: Reach) -> Result<Lease> {
        let awake =
            self.awake.as_ref().ok_or_else(|| Error::internal("the sandbox is not awake"))?;
        let doubtful = matches!(reach, Reach::Full) && awake.health.borrow().silent;
        let reach = if doubtful { Reach::Doubtful(awake.instance.rescuer()) } else { reach };
        Ok(Lease { sandbox: self.sandbox.clone(), channel: awake.channel.clone(), reach })
    }

    fn note_use(&mut self) {
        self.note_work();
        self.idle_watch = None;
    }

    fn note_work(&self) {
        self.sandbox.record().last_used = Timestamp::now();
        *self.sandbox.idle_since.locked() = Instant::now();
    }

    fn time_left(&self) -> Result<Duration, Exit> {
        let Some(end) = self.sandbox.expires_at(&self.engine.limits) else {
            return Ok(Duration::MAX);
        };
        let left = Duration::try_from(Timestamp::now().duration_until(end));
        let expired = |cause: &str| Err(Exit::Ended(EndReason::Expired, cause.into()));
        match (left, self.sandbox.record().deadline) {
            (Ok(left), _) => Ok(left),
            (Err(_), Some(_)) => expired("it reached its max_alive_time"),
            (Err(_), None) if self.life.in_use() || self.life.is_busy() => Ok(CLOCK_CHECK),
            (Err(_), None) => expired("it was idle for longer than this host's operator allows"),
        }
    }

    /// Changes the record only if the change can be stored.
    async fn commit(&mut self, durability: Durability, change: impl Fn(&mut Record)) -> Result<()> {
        self.engine.commit(&self.sandbox.record_writer().await, durability, change).await
    }

    /// Changes the record to say what has happened anyway.
    async fn amend(&mut self, durability: Durability, change: impl FnOnce(&mut Record)) {
        change(&mut self.sandbox.record());
        if let Err(error) = self.commit(durability, |_| {}).await {
            tracing::warn!(sandbox = self.sandbox.id, "{error}");
        }
    }
}
