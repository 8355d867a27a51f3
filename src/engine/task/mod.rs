//! The task that owns one sandbox, from its boot or adoption until it ends or the daemon stops.
//!
//! Only this task touches the instance or writes the record, so transitions never overlap. Every
//! way of ending, a failed boot included, goes through the same teardown, which no caller can cut
//! short. Long steps are boxed, since a hibernated sandbox costs the daemon this task's size.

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
use super::sandbox::{Command, Errand, Lease, Reach, Reply, Sandbox, State, Status, expires_at};
use super::{Engine, Error, Result, blocking, idle, registry};
use crate::store::{Durability, EndReason, Record};
pub use start::Origin;

/// Timers stand still while the host is suspended, and deadlines are in wall time.
const CLOCK_CHECK: Duration = Duration::from_secs(30);

type Watch = Pin<Box<dyn Future<Output = ()> + Send + Sync>>;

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
    idle_watch: Option<Watch>,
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
        let mut patience = self.time_left()?.min(CLOCK_CHECK);
        if let Some(awake) = &mut self.awake {
            let health = *awake.health.borrow_and_update();
            if health.broken {
                return Box::pin(self.lose("its agent broke the protocol".into())).await;
            }
            // An agent that has hung cannot end its jobs, so they must not run unwatched.
            let busy = health.busy && !health.silent;
            self.idle_watch.take_if(|_| busy != self.life.is_busy());
            self.life.set_busy(busy);
        }
        let step = self.life.next_step();
        self.publish(step);
        if let Some(step) = step {
            return self.take(step).await;
        }
        if self.life.has_queue() {
            patience = patience.min(Box::pin(self.drain()).await);
        } else {
            self.settle();
        }
        self.wait(commands, patience).await
    }

    async fn wait(
        &mut self,
        commands: &mut mpsc::UnboundedReceiver<Command>,
        patience: Duration,
    ) -> Result<(), Exit> {
        tokio::select! {
            Some(command) = commands.recv() => return self.accept(command).await,
            () = tokio::time::sleep(patience) => {}
            Some(()) = OptionFuture::from(self.idle_watch.as_mut()) => {
                self.idle_watch = None;
                self.queue(|reply| Errand::Hibernate(Need::Rest, reply));
            }
            Some(()) = OptionFuture::from(self.awake.as_mut().map(|awake| awake.changed())) => {}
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
                }
            }
            Command::Record => Box::pin(self.amend(Durability::Lazy, |_| {})).await,
            Command::End(reason, cause) => return Err(Exit::Ended(reason, cause.into())),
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
                drop(reply.send(self.lease(Reach::Full)));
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
        self.draining_since = None;
        Ok(())
    }

    /// Nothing is asked of the sandbox that it is not already doing.
    fn settle(&mut self) {
        if self.idle_watch.is_none() && !self.life.in_use() {
            self.idle_watch = self.watch_idleness();
        }
        for visitor in std::mem::take(&mut self.visitors) {
            let lease = self.life.try_enter().then(|| self.lease(Reach::Visit));
            let _ = visitor.send(lease.transpose());
        }
    }

    fn watch_idleness(&self) -> Option<Watch> {
        let spell = self.engine.hibernate_after.filter(|_| !self.sandbox.throwaway)?;
        let channel = &self.awake.as_ref()?.channel;
        let jobs = self
            .life
            .is_busy()
            .then(|| idle::quiet_for(spell, channel.clone(), self.sandbox.gateway.clone()));
        let (quiet_at, retry_at) = (Instant::now() + spell, self.retry_at);
        Some(Box::pin(async move {
            match jobs {
                Some(quiet) => {
                    tokio::time::sleep_until(retry_at).await;
                    quiet.await;
                }
                None => tokio::time::sleep_until(quiet_at.max(retry_at)).await,
            }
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
        let meter = self.awake.as_ref().map(|awake| Arc::downgrade(&awake.instance.meter));
        let idle = step.is_none_or(|step| step == Step::Pause) && self.may_rest();
        let leaving = self.life.is_leaving();
        *self.sandbox.status() = Status { state, idle, leaving, meter: meter.unwrap_or_default() };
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
        self.sandbox.record().last_used = Timestamp::now();
        self.idle_watch = None;
    }

    fn time_left(&self) -> Result<Duration, Exit> {
        let record = self.sandbox.record();
        let left = Duration::try_from(Timestamp::now().duration_until(expires_at(&record)));
        let expired = |cause: &str| Err(Exit::Ended(EndReason::Expired, cause.into()));
        match (left, record.deadline) {
            (Ok(left), _) => Ok(left),
            (Err(_), Some(_)) => expired("it reached its max_alive_time"),
            (Err(_), None) if self.life.in_use() => Ok(CLOCK_CHECK),
            (Err(_), None) => expired("it was not used for 24 hours"),
        }
    }

    /// Changes the record only if the change can be stored.
    async fn commit(&mut self, durability: Durability, change: impl Fn(&mut Record)) -> Result<()> {
        if !self.sandbox.throwaway {
            let (engine, mut record) = (self.engine.clone(), self.sandbox.record().clone());
            change(&mut record);
            let saved = blocking(move || Ok(engine.store.save(&record, durability)?)).await;
            saved.map_err(|error| self.engine.blame_disk(error))?;
        }
        change(&mut self.sandbox.record());
        Ok(())
    }

    /// Changes the record to say what has happened anyway.
    async fn amend(&mut self, durability: Durability, change: impl FnOnce(&mut Record)) {
        change(&mut self.sandbox.record());
        if let Err(error) = self.commit(durability, |_| {}).await {
            tracing::warn!(sandbox = self.sandbox.id, "{error}");
        }
    }
}
