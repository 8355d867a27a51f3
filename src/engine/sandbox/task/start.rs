//! How a task gets an instance: it boots one, or takes over an earlier daemon's.

use std::time::Duration;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use tokio::time::Instant;

use super::{Exit, Task};
use crate::engine::capacity::admission::Footprint;
use crate::engine::cluster::Standing;
use crate::engine::pool::{Content, Ready};
use crate::engine::sandbox::boot::{BootSpec, Purpose};
use crate::engine::sandbox::create::BUILD_STEP;
use crate::engine::sandbox::lifecycle::{Lifecycle, Phase};
use crate::engine::sandbox::live_instance::LiveInstance;
use crate::engine::sandbox::{SandboxRequest, initial_envs, ports};
use crate::engine::{Error, Result};
use crate::network::Link;
use crate::store::{Durability, Record};
use crate::wire::Envs;

pub enum Origin {
    /// If the record has a checkpoint, the sandbox starts as a copy of that.
    New {
        envs: Envs,
        /// Counted from the end of the boot.
        lifetime: Option<Duration>,
        prepared: Prepared,
        /// In a cluster, it must be the only one of its name that was made for reuse.
        holds_name: bool,
    },
    Recorded,
}

/// What would be of use to a new sandbox, of all that the pool can prepare.
pub struct Prepared {
    pub content: Content,
    /// A Python that has been started ahead is worth a restore.
    pub for_python: bool,
}

impl Task {
    pub(super) async fn start(&mut self, origin: Origin) -> Result<(), Exit> {
        match origin {
            Origin::New { envs, lifetime, prepared, holds_name } => {
                self.create((envs, holds_name), lifetime, &prepared).await.map_err(Exit::Failed)
            }
            Origin::Recorded => self.recover().await,
        }
    }

    pub(super) fn boot_spec(&self) -> Result<BootSpec> {
        self.sandbox.boot_spec()
    }

    /// Boots a running instance from the boot spec's checkpoint.
    pub(super) async fn restore_instance(
        &self,
        boot_spec: &BootSpec,
        is_new: bool,
    ) -> Result<Box<LiveInstance>> {
        let (engine, sandbox) = (&self.engine, &*self.sandbox);
        let mut live =
            engine.boot_for(&sandbox.owner, Purpose::Sandbox(sandbox), boot_spec, is_new).await?;
        live.connect(sandbox.gateway(), false);
        let name = live.instance.name().to_owned();
        let equipped = engine.equip(sandbox, &mut live, &boot_spec.config).await;
        engine.teardown.destroy_on_error(&name, equipped.map(|()| live)).await
    }

    /// Names a restored instance in the record, durably, or else destroys it. No call may get in
    /// before this, or a crash would lose its work unreported.
    pub(super) async fn record_instance(
        &mut self,
        live: Box<LiveInstance>,
        change: impl Fn(&mut Record),
    ) -> Result<Box<LiveInstance>> {
        let name = live.instance.name().to_owned();
        let committed = self.commit(Durability::Synced, |record| {
            (record.instance, record.wake_on_start) = (Some(name.clone()), false);
            change(record);
        });
        let installed = committed.await.map(|()| live);
        self.engine.teardown.destroy_on_error(&name, installed).await
    }

    async fn create(
        &mut self,
        (envs, holds_name): (Envs, bool),
        lifetime: Option<Duration>,
        prepared: &Prepared,
    ) -> Result<()> {
        let boot_spec = self.boot_spec()?;
        if let Some(artifact) = boot_spec.artifacts.initial_envs.clone() {
            initial_envs::write(artifact, &envs)
                .await
                .map_err(|it| self.engine.storage.explain_if_disk_full(it))?;
        }
        let (live, phase) = match self.first_instance(&boot_spec, envs.clone(), prepared).await {
            Err(error) => {
                self.give_up_memory(error).await?;
                self.first_instance(&self.boot_spec()?, envs.clone(), prepared).await?
            }
            Ok(booted) => booted,
        };
        let name = self.live.insert(live).instance.name().to_owned();
        self.mark_used();
        let now = Timestamp::now();
        let writer = self.sandbox.record_writer(&self.engine.storage).await;
        let committed = writer.commit_new((envs, holds_name), |record| {
            (record.created_at, record.last_used) = (now, now);
            record.deadline = lifetime.map(|lifetime| now + lifetime);
            record.instance = Some(name.clone());
        });
        committed.await?;
        drop(writer);
        self.lifecycle = Lifecycle::at_start(phase);
        self.sandbox.note_creation();
        let (sandbox, owner) = (&self.sandbox.id, &self.sandbox.owner);
        tracing::info!(sandbox, %owner, instance = name, "started");
        Ok(())
    }

    /// A running instance of a sandbox that has crashed with no checkpoint of its own.
    pub(super) async fn boot_from_start(&self, boot_spec: &BootSpec) -> Result<Box<LiveInstance>> {
        let envs =
            OptionFuture::from(boot_spec.artifacts.initial_envs.clone().map(initial_envs::read))
                .await;
        if envs == Some(None) {
            let lost =
                "any envs that the sandbox was created with are lost; pass them with each call";
            self.sandbox.add_notes(vec![lost.into()]);
        }
        let envs = envs.flatten().unwrap_or_default();
        let prepared = Prepared { content: Content::Libraries, for_python: envs.is_empty() };
        let (mut live, _) = self.first_instance(boot_spec, envs, &prepared).await?;
        let (name, resumed) = (live.instance.name().to_owned(), live.resume().await);
        self.engine
            .teardown
            .destroy_on_error(&name, resumed.map(|()| live).map_err(Error::from))
            .await
    }

    /// An instance of the sandbox as it starts: its image or a copy of its snapshot, with its envs.
    async fn first_instance(
        &self,
        boot_spec: &BootSpec,
        envs: Envs,
        prepared: &Prepared,
    ) -> Result<(Box<LiveInstance>, Phase)> {
        let (config, is_copy) = (&boot_spec.config, boot_spec.checkpoint.is_some());
        let (mut live, mut phase) = match self.take_ready(boot_spec, &prepared.content).await? {
            Some(Ready { live, notes }) => {
                self.sandbox.add_notes(notes);
                // The owner is not charged for the CPU time spent in the pool.
                self.sandbox.record().cpu_seconds -= live.instance.meter.cpu_seconds();
                (live, Phase::Paused)
            }
            None if is_copy => (self.restore_instance(boot_spec, true).await?, Phase::Running),
            None => (self.boot_image(boot_spec, prepared).await?, Phase::Running),
        };
        live.connect(self.sandbox.gateway(), !is_copy);
        let personalize = async {
            if is_copy && phase == Phase::Running {
                self.sandbox.add_notes(live.reseed().await);
            } else if !config.mounts.is_empty() || config.is_intercepted() {
                live.resume().await?;
                self.engine.equip(&self.sandbox, &mut live, config).await?;
                phase = Phase::Running;
            }
            if !envs.is_empty() {
                live.resume().await?;
                live.configure(envs).await?;
                phase = Phase::Running;
            }
            Ok(())
        };
        let (done, name) = (personalize.await, live.instance.name().to_owned());
        self.engine.teardown.destroy_on_error(&name, done.map(|()| (live, phase))).await
    }

    async fn take_ready(&self, boot_spec: &BootSpec, content: &Content) -> Result<Option<Ready>> {
        let (engine, owner) = (&self.engine, &self.sandbox.owner);
        engine.capacity.admit(owner, Footprint::READY).await?;
        // No other sandbox will have a build step's image. After a crash, a copy no longer knows
        // its snapshot.
        let is_pooled = boot_spec.config.image != BUILD_STEP
            && boot_spec.checkpoint.is_some() == matches!(content, Content::Snapshot(_));
        Ok(is_pooled.then(|| engine.pool.take(boot_spec, content, owner)).flatten())
    }

    /// A running instance of the boot spec's image, from a template if that is quicker.
    async fn boot_image(
        &self,
        boot_spec: &BootSpec,
        Prepared { content, for_python }: &Prepared,
    ) -> Result<Box<LiveInstance>> {
        let (engine, owner) = (&self.engine, &self.sandbox.owner);
        let purpose = Purpose::Sandbox(&self.sandbox);
        let _permit = purpose.wait_for(engine.boots.acquire(owner)).await?;
        // Others may have booted while this one waited.
        engine.capacity.admit(owner, Footprint::of_boot(boot_spec, true)).await?;
        let template = for_python.then(|| engine.pool.template(boot_spec, content, owner));
        if let Some(template) = template.flatten() {
            match engine.boot(purpose, boot_spec, Some(&template), false).await {
                Ok(live) => return Ok(live),
                Err(error) => tracing::warn!("a template is unusable: {error}"),
            }
            engine.pool.reject(&template);
        }
        let live = engine.boot(purpose, boot_spec, None, false).await?;
        let (name, provisioned) = (live.instance.name().to_owned(), engine.provision(&live).await);
        engine.teardown.destroy_on_error(&name, provisioned.map(|()| live)).await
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
            self.lifecycle.roll_back(record.initial.is_none());
            if record.wake_on_start {
                self.queue(SandboxRequest::Enter);
            }
            return Ok(());
        };
        // The time of last use is saved lazily, and must not make it look unused.
        self.mark_used();
        self.lifecycle = Lifecycle::new(Phase::Running);
        self.autosave.schedule.work_ended(Instant::now());
        let Some(live) = self.adopt(name).await else {
            let cause = match self.engine.runtime.panic_of(name) {
                Some(panic) => format!("gVisor died while no daemon ran ({panic})"),
                None => "the host restarted, or gVisor died while no daemon ran".into(),
            };
            return self.on_crash(cause).await;
        };
        tracing::info!(sandbox = self.sandbox.id, "adopted");
        let is_lost = matches!(self.standing(), Standing::Taken | Standing::Ended);
        let live = self.live.insert(live);
        // The last daemon may have died in the middle of changing these.
        let _ = live.instance.meter.resize(record.config.cpus, record.config.memory_mb);
        if live.instance.is_stuck() {
            self.queue_recovery();
            return Ok(());
        }
        if is_lost {
            return Ok(());
        }
        let connected = async {
            live.resume().await?;
            anyhow::Ok(live.handshake(true, Vec::new()).await?)
        };
        match connected.await {
            Ok(()) => Ok(()),
            Err(error) => self.on_pause_error(error).await,
        }
    }

    /// An instance that still has processes is not given up at the first failure.
    async fn adopt(&self, name: &str) -> Option<Box<LiveInstance>> {
        let (runtime, boot_spec) = (&self.engine.runtime, self.boot_spec().ok()?);
        let BootSpec { config, artifacts, .. } = &boot_spec;
        for retry_delay in [10, 100, 1000, 3000, 0].map(Duration::from_millis) {
            match runtime.adopt(name, &artifacts.binaries, boot_spec.resources()).await {
                Ok((instance, pipes)) => {
                    // Its state matters more than its network, which its next waking brings back.
                    let link = OptionFuture::from(config.linked.then(|| Link::build(instance.pid)));
                    let link = link.await.transpose().inspect_err(|error| {
                        tracing::error!(sandbox = self.sandbox.id, "{error:#}")
                    });
                    let mut live = LiveInstance::new(
                        &self.engine,
                        (instance, pipes),
                        link.unwrap_or_default(),
                    );
                    live.connect(self.sandbox.gateway(), false);
                    self.engine.resume_mounts(&self.sandbox.owner, &mut live, &config.mounts).await;
                    return Some(live);
                }
                Err(error) => tracing::warn!(sandbox = self.sandbox.id, "cannot adopt: {error:#}"),
            }
            if !runtime.has_processes(name) {
                break;
            }
            tokio::time::sleep(retry_delay).await;
        }
        None
    }
}
