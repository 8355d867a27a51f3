//! Boots an instance from a [`BootSpec`]. A failure leaves nothing behind.

use futures_util::FutureExt;
use futures_util::future::OptionFuture;

use super::Sandbox;
use super::live_instance::LiveInstance;
use crate::engine::capacity::admission::Footprint;
use crate::engine::storage::Artifacts;
use crate::engine::{Code, Engine, Error, Owner, Result, blocking, ids};
use crate::image;
use crate::network::{Link, Provisioning};
use crate::runtime::mounts::Attached;
use crate::runtime::{
    self, CreatedContainer, Damaged, InstanceSpec, Priority, Resources, RunscFailure, Runtime,
};
use crate::store::{Checkpoint, SandboxConfig};
use crate::wire::{AgentRequest, Envs, Remedy, certificate_variables};

/// What to make an instance of.
#[derive(Clone)]
pub struct BootSpec {
    pub config: SandboxConfig,
    pub checkpoint: Option<Checkpoint>,
    pub artifacts: Artifacts,
}

impl BootSpec {
    pub fn saved(&self) -> Option<runtime::CheckpointFiles> {
        let (Checkpoint { hash, size, memory_bytes, disk_bytes, files_only, .. }, files) =
            self.checkpoint.clone().zip(self.artifacts.checkpoint.clone())?;
        Some(runtime::CheckpointFiles { files, hash, size, memory_bytes, disk_bytes, files_only })
    }

    /// Whether its artifacts are those that it names.
    pub fn has_own_artifacts(&self) -> bool {
        let (config, Artifacts { image, binaries, checkpoint, .. }) =
            (&self.config, &self.artifacts);
        self.checkpoint.as_ref().map(|it| &it.id) == checkpoint.as_ref().map(|it| &it.name)
            && [&config.image_digest, &config.agent_digest, &config.runsc.digest]
                == [&image.name, &binaries.agent.name, &binaries.runsc.name]
    }

    /// What a restore reads, and each copy then holds for itself.
    pub fn restored_bytes(&self) -> u64 {
        self.checkpoint.as_ref().filter(|it| !it.files_only).map_or(0, |it| it.size)
    }

    pub fn without_envs(&self) -> Self {
        Self {
            artifacts: Artifacts { initial_envs: None, ..self.artifacts.clone() },
            ..self.clone()
        }
    }

    pub fn resources(&self) -> Resources {
        let SandboxConfig { cpus, memory_mb, disk_mb, .. } = self.config;
        Resources { cpus, memory_mb, disk_mb }
    }

    pub fn instance_spec(
        &self,
        runtime: &Runtime,
        from: Option<&runtime::CheckpointFiles>,
    ) -> Result<InstanceSpec> {
        let (image, resources) = (&self.artifacts.image, self.resources());
        let image = (image, image::view_of(image)?.layers);
        Ok(InstanceSpec::new(runtime, image, &self.artifacts.binaries, resources, from)?)
    }
}

impl Sandbox {
    /// The boot spec that the sandbox's record describes.
    pub fn boot_spec(&self) -> Result<BootSpec> {
        let artifacts = self.artifacts().clone().ok_or_else(|| self.exit_error())?;
        let record = self.record();
        Ok(BootSpec {
            config: record.config.clone(),
            checkpoint: record.checkpoint.clone(),
            artifacts,
        })
    }
}

/// Whom an instance is for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// The pool, a probe, or a look at a checkpoint. It gets stand-ins for any mounts.
    Daemon,
    /// The same, on a sandbox's behalf.
    Copy(&'a Sandbox),
    /// It is to be the sandbox's own.
    Sandbox(&'a Sandbox),
}

impl Purpose<'_> {
    /// Waits for a turn to boot, unless the sandbox is given up first.
    pub async fn wait_for<T>(self, turn: impl Future<Output = T>) -> Result<T> {
        match self {
            Self::Sandbox(sandbox) => {
                sandbox.abandoned.run_until_cancelled(turn).await.ok_or_else(Error::cancelled)
            }
            Self::Daemon | Self::Copy(_) => Ok(turn.await),
        }
    }
    fn readers(&self) -> Vec<crate::wire::Reader> {
        match self {
            Self::Sandbox(sandbox) => sandbox.readers.lock().attached.iter().cloned().collect(),
            Self::Daemon | Self::Copy(_) => Vec::new(),
        }
    }
}

/// An instance after `runsc create`: it has its network link, and no guest yet.
pub struct CreatedInstance {
    pub container: CreatedContainer,
    link: Option<Link>,
}

impl Engine {
    /// Boots a running instance from the boot spec's checkpoint, if any, once the host and the
    /// owner's budget can take it. It has no network yet.
    pub(in crate::engine) async fn boot_for(
        &self,
        owner: &Owner,
        purpose: Purpose<'_>,
        boot_spec: &BootSpec,
        is_new: bool,
    ) -> Result<Box<LiveInstance>> {
        let footprint = Footprint::of_boot(boot_spec, is_new);
        // Freeing memory can be slow, so most of it is done before taking a permit that others wait
        // for.
        self.capacity.admit(owner, footprint).await?;
        let is_large = boot_spec.restored_bytes() >= runtime::LARGE_BYTES;
        let large = is_large.then(|| purpose.wait_for(self.large_restores.acquire(owner)));
        let large = OptionFuture::from(large).await.transpose()?;
        let _permit = purpose.wait_for(self.boots.acquire(owner)).await?;
        self.capacity.admit(owner, footprint).await?;
        let saved = boot_spec.saved();
        let allow_hung = !is_new && saved.as_ref().is_some_and(|it| !it.files_only);
        let live = self.boot(purpose, boot_spec, saved.as_ref(), allow_hung).await?;
        if let Some(permit) = large {
            // Until then, the next admission would not see all the memory that this one takes.
            tokio::spawn(live.instance.meter.loading.clone().done().map(|()| drop(permit)));
        }
        Ok(live)
    }
    /// Starts a guest afresh, or else `from` a checkpoint, and connects to its guest agent.
    /// With `allow_hung`, a guest agent that does not answer is not an error.
    pub(in crate::engine) async fn boot(
        &self,
        purpose: Purpose<'_>,
        boot_spec: &BootSpec,
        from: Option<&runtime::CheckpointFiles>,
        allow_hung: bool,
    ) -> Result<Box<LiveInstance>> {
        let store = self.runtime.checkpoints.clone();
        let verify = |it| blocking(move || store.unpack(&it).map_err(explain_if_damaged));
        // This keeps the checkpoint unpacked for as long as it lives.
        let verified =
            OptionFuture::from(from.cloned().map(verify)).map(Option::transpose).shared();
        let (sandbox_id, mounts_of) = match purpose {
            Purpose::Daemon => (None, None),
            Purpose::Copy(sandbox) => (Some(&*sandbox.id), None),
            Purpose::Sandbox(sandbox) => (Some(&*sandbox.id), Some(&sandbox.owner)),
        };
        let start = async |CreatedInstance { mut container, link },
                           instance_spec: &InstanceSpec| {
            let name = container.name().to_owned();
            let started = async {
                // A template holds nobody's work and reaches nothing yet, so it may start before it
                // is verified.
                if boot_spec.checkpoint.is_some() {
                    verified.clone().await?;
                }
                container.prepare(instance_spec, from).await?;
                let (mounts, mut attached) = (&boot_spec.config.mounts, None);
                let is_own = |it: &&runtime::CheckpointFiles| {
                    boot_spec.checkpoint.is_some() && !it.files_only
                };
                if let Some(from) = from.filter(is_own)
                    && !mounts.is_empty()
                    && instance_spec.has_slots()
                {
                    let attachments = self.attachments(mounts_of, mounts, &name).await;
                    attached =
                        Some(self.runtime.attach_for_restore(&container, attachments, from).await?);
                }
                // Only a sandbox's task stops gVisor once the rest has been read.
                let may_load_later = matches!(purpose, Purpose::Sandbox(_));
                let started = container.start(instance_spec, from, may_load_later).await;
                let mount_outcomes = OptionFuture::from(attached.map(Attached::finish)).await;
                verified.clone().await?;
                let mut live =
                    LiveInstance::new(self, started.map_err(explain_if_other_cpu)?, link);
                live.mount_outcomes = mount_outcomes;
                live.handshake(allow_hung, purpose.readers()).await?;
                if from.is_some_and(|it| it.files_only) {
                    let meter = live.instance.meter.clone();
                    let envs = blocking(move || Ok(meter.disk.envs()?)).await?;
                    live.execute(&AgentRequest::Configure { envs }).await?;
                }
                Ok(live)
            };
            self.teardown.destroy_on_error(&name, started.await).await
        };
        let booted = async {
            let instance_spec = boot_spec.instance_spec(&self.runtime, from)?;
            // No step's root is ever booted twice.
            let is_pooled = boot_spec.config.image != super::create::BUILD_STEP;
            if let Some(spare) =
                sandbox_id.filter(|_| is_pooled).and_then(|_| self.pool.take_spare(&instance_spec))
            {
                match start(spare, &instance_spec).await {
                    Ok(live) => return Ok(live),
                    Err(error) => tracing::warn!("a spare did not start: {error}"),
                }
            }
            start(self.create_instance(sandbox_id, &instance_spec).await?, &instance_spec).await
        };
        match booted.await {
            // Damage comes first, since it would explain any other failure.
            Err(error) => verified.await.and(Err(error)),
            booted => booted,
        }
    }

    pub(in crate::engine) async fn create_instance(
        &self,
        sandbox_id: Option<&str>,
        instance_spec: &InstanceSpec,
    ) -> Result<CreatedInstance> {
        let name = ids::instance(sandbox_id);
        let priority = if sandbox_id.is_some() { Priority::Normal } else { Priority::Low };
        let made = async {
            let container = self.runtime.create(&name, instance_spec, priority).await?;
            let link =
                OptionFuture::from(instance_spec.is_linked().then(|| Link::build(container.pid)));
            Ok(CreatedInstance { link: link.await.transpose()?, container })
        };
        self.teardown.destroy_on_error(&name, made.await).await
    }

    pub(in crate::engine) async fn discard(&self, live: Box<LiveInstance>) {
        let name = live.instance.name().to_owned();
        drop(live);
        self.teardown.destroy(&name).await;
    }

    /// Installs the operator's certificates, files and variables in a freshly started guest.
    pub(in crate::engine) async fn provision(&self, live: &LiveInstance) -> Result<()> {
        let Provisioning { certificates, files } = self.network.provisioning.clone();
        if !certificates.is_empty() || !files.is_empty() {
            live.execute(&AgentRequest::Provision { certificates, files }).await?;
        }
        live.configure(self.operators_envs()).await
    }

    pub(in crate::engine) fn operators_envs(&self) -> Envs {
        let mut envs = certificate_variables(&self.network.provisioning.certificates);
        envs.extend(self.network.settings.envs.clone());
        envs
    }
}

fn explain_if_damaged(error: anyhow::Error) -> Error {
    match error.downcast_ref::<Damaged>() {
        Some(damaged) => {
            Code::Internal.because(damaged.to_string()).with(Remedy::ReplaceCheckpoint)
        }
        None => error.into(),
    }
}

fn explain_if_other_cpu(error: anyhow::Error) -> Error {
    match error.downcast_ref::<RunscFailure>().filter(|it| it.is_for_other_cpu) {
        Some(failure) => Code::Internal
            .because(format!("its checkpoint needs another kind of CPU ({failure})"))
            .with(Remedy::ReplaceCheckpoint),
        None => error.into(),
    }
}
