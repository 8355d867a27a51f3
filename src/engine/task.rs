//! The task that owns one sandbox, from its boot to its teardown.
//!
//! Only this task touches the instance, so transitions never overlap. Every way of ending, a
//! failed boot included, goes through the same teardown, which no caller can cut short.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot, watch};

use super::channel::{Channel, Health};
use super::lifecycle::{Lifecycle, State, Step};
use super::sandbox::{Command, Lease, Sandbox, expires_at};
use super::{Engine, Error, Result, blocking, memory};
use crate::image::Image;
use crate::runtime::{Blueprint, Instance, Resources};
use crate::store::{EndReason, Ending};
use crate::wire::{Envs, Request};

/// Timers stand still while the host is suspended, and deadlines are in wall time.
const CLOCK_CHECK: Duration = Duration::from_secs(30);

/// What a sandbox starts from.
pub struct Seed {
    pub image: Arc<Image>,
    pub envs: Envs,
    /// Counted from the end of the boot.
    pub lifetime: Option<Duration>,
}

pub async fn run(
    engine: Arc<Engine>,
    sandbox: Arc<Sandbox>,
    seed: Seed,
    mut commands: mpsc::UnboundedReceiver<Command>,
) {
    // Whoever still waits is answered only when these are dropped, after the teardown.
    let mut waiting = Waiting::default();
    match boot(&engine, &sandbox, &seed).await {
        Ok((instance, channel)) => {
            let health = channel.health();
            let mut task = Task {
                sandbox: &sandbox,
                instance,
                channel,
                health,
                life: Lifecycle::new(),
                memory_watch: None,
                waiting: &mut waiting,
            };
            let ending = task.serve(&mut commands).await;
            let error = bury(&engine, &sandbox, ending).await;
            task.channel.close(error.clone());
            sandbox.set_farewell(error);
        }
        Err(error) => sandbox.set_farewell(error),
    }
    engine.registry.remove(&sandbox.id);
    if let Err(error) = engine.runtime.destroy(&sandbox.id).await {
        tracing::error!(
            sandbox = sandbox.id,
            "teardown failed, and is left to the next start: {error:#}"
        );
    }
    if Arc::into_inner(seed.image).is_some() {
        engine.collect_images().await;
    }
}

async fn boot(
    engine: &Arc<Engine>,
    sandbox: &Arc<Sandbox>,
    seed: &Seed,
) -> Result<(Instance, Arc<Channel>)> {
    let _turn = engine.boots.acquire().await;
    engine.check_room(&sandbox.owner)?;
    let resources = {
        let record = sandbox.record();
        Resources { cpus: record.cpus, memory_mb: record.memory_mb, disk_mb: record.disk_mb }
    };
    let blueprint = Blueprint { id: sandbox.id.clone(), root: seed.image.root.clone(), resources };
    let (instance, pipes) = engine.runtime.boot(&blueprint).await?;
    let _ = sandbox.meter.set(Arc::downgrade(&instance.meter));
    let channel = Channel::open(pipes);
    let introduce = async {
        channel.greet().await?;
        channel.ask::<()>(&Request::Configure { envs: seed.envs.clone() }).await?;
        {
            let mut record = sandbox.record();
            (record.created_at, record.last_used) = (Timestamp::now(), Timestamp::now());
            record.deadline = seed.lifetime.map(|lifetime| record.created_at + lifetime);
        }
        save(engine, sandbox).await
    };
    let introduced = tokio::select! {
        result = introduce => result,
        () = instance.exited() => Err(Error::internal(format_args!("the sandbox died as it \
         started: {}", cause_of_death(&instance, resources.memory_mb)))),
    };
    introduced.inspect_err(|error| channel.close(error.clone()))?;
    tracing::info!(sandbox = sandbox.id, owner = %sandbox.owner, "started");
    Ok((instance, channel))
}

/// Leaves the tombstone. Returns what calls get from now on.
async fn bury(
    engine: &Arc<Engine>,
    sandbox: &Arc<Sandbox>,
    (reason, cause): (EndReason, String),
) -> Error {
    tracing::info!(sandbox = sandbox.id, reason = reason.name(), cause, "ended");
    sandbox.record().ending = Some(Ending { at: Timestamp::now(), reason, cause });
    if let Err(error) = save(engine, sandbox).await {
        tracing::error!(sandbox = sandbox.id, "{error}");
    }
    Error::ended(&sandbox.record())
}

async fn save(engine: &Arc<Engine>, sandbox: &Sandbox) -> Result<()> {
    if sandbox.throwaway {
        return Ok(());
    }
    let (engine, record) = (engine.clone(), sandbox.record().clone());
    blocking(move || Ok(engine.store.save(&record)?)).await
}

fn cause_of_death(instance: &Instance, memory_mb: u64) -> String {
    if instance.ran_out_of_memory() {
        return format!("it ran out of memory, with memory_mb at {memory_mb}");
    }
    "gVisor died".into()
}

#[derive(Default)]
struct Waiting {
    calls: VecDeque<oneshot::Sender<Lease>>,
    visitors: Vec<oneshot::Sender<(State, Option<Lease>)>>,
}

struct Task<'a> {
    sandbox: &'a Arc<Sandbox>,
    instance: Instance,
    channel: Arc<Channel>,
    health: watch::Receiver<Health>,
    life: Lifecycle,
    /// Present while users' code may be running.
    memory_watch: Option<BoxFuture<'static, ()>>,
    waiting: &'a mut Waiting,
}

/// Why the sandbox ends. It travels as an error, so that `?` leaves the loop.
type End = (EndReason, String);

impl Task<'_> {
    async fn serve(&mut self, commands: &mut mpsc::UnboundedReceiver<Command>) -> End {
        loop {
            if let Err(end) = self.turn(commands).await {
                return end;
            }
        }
    }

    async fn turn(&mut self, commands: &mut mpsc::UnboundedReceiver<Command>) -> Result<(), End> {
        while let Ok(command) = commands.try_recv() {
            self.accept(command)?;
        }
        let time_left = self.time_left()?;
        let health = *self.health.borrow_and_update();
        if health.broken {
            return Err((EndReason::Crashed, "its agent broke the protocol".into()));
        }
        self.life.set_busy(health.busy);
        if let Some(step) = self.life.next_step() {
            return self.take(step).await;
        }
        for visitor in std::mem::take(&mut self.waiting.visitors) {
            let lease = self.life.try_enter().then(|| self.lease(false));
            let _ = visitor.send((self.life.state(), lease));
        }
        tokio::select! {
            Some(command) = commands.recv() => self.accept(command),
            _ = self.health.changed() => Ok(()),
            () = tokio::time::sleep(time_left.min(CLOCK_CHECK)) => Ok(()),
            () = self.instance.exited() => Err(self.crash()),
            Some(()) = OptionFuture::from(self.memory_watch.as_mut()) => Ok(()),
        }
    }

    fn accept(&mut self, command: Command) -> Result<(), End> {
        match command {
            Command::Enter(caller) => {
                self.life.call_arrived();
                self.waiting.calls.push_back(caller);
            }
            Command::Visit(visitor) => self.waiting.visitors.push(visitor),
            Command::Leave { used } => {
                self.life.call_left();
                if used {
                    self.sandbox.record().last_used = Timestamp::now();
                }
            }
            Command::End(reason, cause) => return Err((reason, cause)),
        }
        Ok(())
    }

    async fn take(&mut self, step: Step) -> Result<(), End> {
        let result = match step {
            Step::Pause => {
                self.memory_watch = None;
                self.instance.pause().await
            }
            Step::Resume => self.instance.resume().await,
            Step::Admit => {
                self.memory_watch.get_or_insert_with(|| {
                    let limit = self.sandbox.record().memory_mb << 20;
                    Box::pin(memory::watch(
                        self.instance.meter.clone(),
                        self.channel.clone(),
                        limit,
                    ))
                });
                let caller = self.waiting.calls.pop_front();
                caller.into_iter().for_each(|caller| drop(caller.send(self.lease(true))));
                Ok(())
            }
        };
        self.life.done(step);
        result.map_err(|error| {
            tracing::error!(sandbox = self.sandbox.id, "{step:?} failed: {error:#}");
            self.crash()
        })
    }

    fn time_left(&self) -> Result<Duration, End> {
        let record = self.sandbox.record();
        match (
            Duration::try_from(Timestamp::now().duration_until(expires_at(&record))),
            record.deadline,
        ) {
            (Ok(left), _) => Ok(left),
            (Err(_), Some(_)) => Err((EndReason::Expired, "it reached its max_alive_time".into())),
            (Err(_), None) if self.life.in_use() => Ok(CLOCK_CHECK),
            (Err(_), None) => Err((EndReason::Expired, "it was not used for 24 hours".into())),
        }
    }

    fn lease(&self, used: bool) -> Lease {
        Lease { sandbox: self.sandbox.clone(), channel: self.channel.clone(), used }
    }

    fn crash(&self) -> End {
        (EndReason::Crashed, cause_of_death(&self.instance, self.sandbox.record().memory_mb))
    }
}
