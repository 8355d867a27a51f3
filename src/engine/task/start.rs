//! How a task comes by an instance: it boots one, or takes over an earlier daemon's.

use std::time::Duration;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use tokio::time::Instant;

use super::{Exit, Task};
use crate::engine::admission::Room;
use crate::engine::awake::Awake;
use crate::engine::boot::Plan;
use crate::engine::lifecycle::{Lifecycle, Phase};
use crate::engine::pool::Start;
use crate::engine::sandbox::Errand;
use crate::engine::{Error, Result, initial_envs, ports};
use crate::network::Link;
use crate::store::{Durability, Record};
use crate::wire::{Envs, Request};

pub enum Origin {
    /// If the record has a checkpoint, the sandbox starts as a copy of that.
    New {
        envs: Envs,
        /// Counted from the end of the boot.
        lifetime: Option<Duration>,
        /// A Python that has been started ahead may be of use.
        for_python: bool,
    },
    Recorded,
}

impl Task {
    pub(super) async fn start(&mut self, origin: Origin) -> Result<(), Exit> {
        match origin {
            Origin::New { envs, lifetime, for_python } => {
                self.create(envs, lifetime, for_python).await.map_err(Exit::Failed)
            }
            Origin::Recorded => self.recover().await,
        }
    }

    pub(super) fn plan(&self) -> Result<Plan> {
        self.sandbox.plan()
    }

    /// Boots a running instance from the plan's checkpoint.
    pub(super) async fn revive(&self, plan: &Plan, is_new: bool) -> Result<Box<Awake>> {
        let (engine, sandbox) = (&self.engine, &self.sandbox);
        let room = Room::to_boot(plan.checkpoint.as_ref(), is_new);
        // Making room can be slow, so most of it is done before others have to wait for it.
        engine.make_room(&sandbox.owner, room).await?;
        let _turn = engine.boots.take(&sandbox.owner).await;
        engine.make_room(&sandbox.owner, room).await?;
        let mut awake =
            engine.boot(Some(&sandbox.id), plan, plan.saved().as_ref(), !is_new).await?;
        awake.connect(&sandbox.gateway, false);
        Ok(awake)
    }

    /// Names a revived instance in the record, durably, or else destroys it. No call may get in
    /// before this, or a crash would lose its work without a word.
    pub(super) async fn install(
        &mut self,
        awake: Box<Awake>,
        change: impl Fn(&mut Record),
    ) -> Result<Box<Awake>> {
        let name = awake.instance.name().to_owned();
        let committed = self.commit(Durability::Sure, |record| {
            (record.instance, record.at_work) = (Some(name.clone()), false);
            change(record);
        });
        let installed = committed.await.map(|()| awake);
        self.engine.destroy_on_error(&name, installed).await
    }

    async fn create(
        &mut self,
        envs: Envs,
        lifetime: Option<Duration>,
        for_python: bool,
    ) -> Result<()> {
        let plan = self.plan()?;
        if let Some(place) = plan.holds.initial_envs.clone() {
            initial_envs::write(place, &envs).await.map_err(|it| self.engine.blame_disk(it))?;
        }
        let (awake, phase) = self.begin(&plan, envs, for_python).await?;
        let name = self.awake.insert(awake).instance.name().to_owned();
        self.note_use();
        let now = Timestamp::now();
        self.commit(Durability::Lazy, |record| {
            (record.created_at, record.last_used) = (now, now);
            record.deadline = lifetime.map(|lifetime| now + lifetime);
            record.instance = Some(name.clone());
        })
        .await?;
        self.life = Lifecycle::at_start(phase);
        let (sandbox, owner) = (&self.sandbox.id, &self.sandbox.owner);
        tracing::info!(sandbox, %owner, instance = name, "started");
        Ok(())
    }

    /// A running instance of a sandbox that has crashed with no checkpoint of its own.
    pub(super) async fn begin_again(&self, plan: &Plan) -> Result<Box<Awake>> {
        let envs =
            OptionFuture::from(plan.holds.initial_envs.clone().map(initial_envs::read)).await;
        if envs == Some(None) {
            let lost =
                "any envs that the sandbox was created with are lost; pass them with each call";
            self.sandbox.add_notes(vec![lost.into()]);
        }
        let envs = envs.flatten().unwrap_or_default();
        let for_python = envs.is_empty();
        let (mut awake, _) = self.begin(plan, envs, for_python).await?;
        let (name, resumed) = (awake.instance.name().to_owned(), awake.resume().await);
        self.engine.destroy_on_error(&name, resumed.map(|()| awake).map_err(Error::from)).await
    }

    /// An instance of the sandbox as it starts: its image or a copy of its snapshot, with its envs.
    async fn begin(
        &self,
        plan: &Plan,
        envs: Envs,
        for_python: bool,
    ) -> Result<(Box<Awake>, Phase)> {
        let (mut awake, mut phase) = match plan.checkpoint {
            Some(_) => (self.revive(plan, true).await?, Phase::Running),
            None => {
                let (mut awake, phase) = self.obtain(plan, for_python).await?;
                awake.connect(&self.sandbox.gateway, true);
                (awake, phase)
            }
        };
        if phase == Phase::Paused {
            // What it took to get ready is not the owner's doing.
            self.sandbox.record().cpu_seconds -= awake.instance.meter.cpu_seconds();
        }
        let personalize = async {
            if plan.checkpoint.is_some() {
                self.sandbox.add_notes(awake.reseed().await);
            }
            if !envs.is_empty() {
                awake.resume().await?;
                awake.order(&Request::Configure { envs }).await?;
                phase = Phase::Running;
            }
            Ok(())
        };
        let (done, name) = (personalize.await, awake.instance.name().to_owned());
        self.engine.destroy_on_error(&name, done.map(|()| (awake, phase))).await
    }

    /// An instance of the plan's image, by the quickest way that there is.
    async fn obtain(&self, plan: &Plan, for_python: bool) -> Result<(Box<Awake>, Phase)> {
        let (engine, id) = (&self.engine, Some(&*self.sandbox.id));
        let make_room = || engine.make_room(&self.sandbox.owner, Room::to_boot(None, true));
        make_room().await?;
        let template = match engine.pool.take(plan, &self.sandbox.owner) {
            Start::Ready(awake) => return Ok((awake, Phase::Paused)),
            Start::Template(template) => Some(template).filter(|_| for_python),
            Start::Cold => None,
        };
        let _turn = engine.boots.take(&self.sandbox.owner).await;
        // Others may have booted while this one waited.
        make_room().await?;
        if let Some(template) = template {
            match engine.boot(id, plan, Some(&template), false).await {
                Ok(awake) => return Ok((awake, Phase::Running)),
                Err(error) => tracing::warn!("a template is unusable: {error}"),
            }
            engine.pool.reject(&template);
        }
        let awake = engine.boot(id, plan, None, false).await?;
        let name = awake.instance.name().to_owned();
        let furnished = engine.furnish(&awake).await;
        engine.destroy_on_error(&name, furnished.map(|()| (awake, Phase::Running))).await
    }

    async fn recover(&mut self) -> Result<(), Exit> {
        let record = self.sandbox.record().clone();
        for (&port, &host_port) in &record.ports {
            self.ports.insert(
                port,
                ports::listen(&self.engine.network, &self.sandbox, port, host_port, None),
            );
        }
        let Some(name) = &record.instance else {
            self.life.fall_back(record.initial.is_none());
            if record.at_work {
                self.queue(Errand::Enter);
            }
            return Ok(());
        };
        // The time of last use is saved lazily, and must not make it look unused.
        self.note_use();
        self.life = Lifecycle::new(Phase::Running);
        self.autosave.schedule.work_ended(Instant::now());
        let Some(awake) = self.adopt(name).await else {
            let cause = match self.engine.runtime.panic_of(name) {
                Some(panic) => format!("gVisor died while no daemon ran ({panic})"),
                None => "the host restarted, or gVisor died while no daemon ran".into(),
            };
            self.engine.destroy(name).await;
            return self.lose(cause).await;
        };
        tracing::info!(sandbox = self.sandbox.id, "adopted");
        let awake = self.awake.insert(awake);
        // The last daemon may have died in the middle of changing these.
        let _ = awake.instance.meter.resize(record.machine.cpus, record.machine.memory_mb);
        if awake.instance.is_stuck() {
            self.unstick();
            return Ok(());
        }
        let greeted = async {
            awake.resume().await?;
            anyhow::Ok(awake.greet(true).await?)
        };
        match greeted.await {
            Ok(()) => Ok(()),
            Err(error) => self.stumble(error).await,
        }
    }

    /// An instance that still has processes is not given up at the first failure.
    async fn adopt(&self, name: &str) -> Option<Box<Awake>> {
        let (runtime, Plan { machine, holds, .. }) = (&self.engine.runtime, self.plan().ok()?);
        for patience in [10, 100, 1000, 3000, 0].map(Duration::from_millis) {
            match runtime.adopt(name, &holds.kit, machine.memory_mb).await {
                Ok((instance, pipes)) => {
                    // Its state matters more than its network, which its next waking brings back.
                    let link =
                        OptionFuture::from(machine.linked.then(|| Link::build(instance.pid)));
                    let link = link.await.transpose().inspect_err(|error| {
                        tracing::error!(sandbox = self.sandbox.id, "{error:#}")
                    });
                    let mut awake =
                        Awake::new(&self.engine, (instance, pipes), link.unwrap_or_default());
                    awake.connect(&self.sandbox.gateway, false);
                    return Some(awake);
                }
                Err(error) => tracing::warn!(sandbox = self.sandbox.id, "cannot adopt: {error:#}"),
            }
            if !runtime.has_processes(name) {
                break;
            }
            tokio::time::sleep(patience).await;
        }
        None
    }
}
