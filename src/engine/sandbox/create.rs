//! Validates a request for a new sandbox, and starts its task.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::boot::BootSpec;
use super::task::{Origin, Prepared};
use super::{Sandbox, TaskCommand};
use crate::engine::capacity::host_memory;
use crate::engine::capacity::limits::{self, at_most};
use crate::engine::ids::IdKind;
use crate::engine::pool::{Content, imports};
use crate::engine::snapshots::table::Snapshot;
use crate::engine::storage::{self, Artifacts};
use crate::engine::{
    Code, Engine, Error, Lease, NetworkRequest, NewMount, Owner, Result, mounts, secrets,
};
use crate::image::{Image, Named};
use crate::runtime::{Host, MemoryInfo};
use crate::store::{
    Checkpoint, Durability, EndReason, Expiry, Holding, Initial, Mount, MountSource, Record,
    RunscRecord, SandboxConfig,
};
use crate::wire::{Envs, Identity, ImageConfig, InjectedHeader, Language, NetworkMode, Note};

const DEFAULT_CPUS: f64 = 2.0;
const DEFAULT_MEMORY_MB: u64 = 2048;
const DEFAULT_DISK_MB: u64 = 10240;

/// A compiler wants more than a cell does.
const BUILD_MEMORY_MB: u64 = 8192;

const UNLIMITED_VOLUME: &str = "a volume's size is not enforced, because it was made without the \
    disk pool; that needs the cryobox service and btrfs-progs";

/// Stands for the name of an image that a build has made for one of its steps.
pub const BUILD_STEP: &str = "(build step)";

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct NewSandbox {
    pub name: Option<String>,
    pub reuse: bool,
    pub metadata: BTreeMap<String, String>,
    pub envs: Envs,
    pub max_alive_time: Option<f64>,
    pub expiry: Expiry,
    pub template: Option<String>,
    pub image: Option<String>,
    /// Without `image`: the language for which to choose one.
    pub language: Option<Language>,
    /// Its only cell is likely to need no more than Python's standard library.
    pub needs_no_libraries: bool,
    /// In place of `image` or `language`, an image that a build has made. `image` is then only what it is called.
    #[serde(skip)]
    pub build_step: Option<Image>,
    pub from_snapshot: Option<String>,
    pub identity: Identity,
    pub access: NetworkRequest,
    pub cpus: Option<f64>,
    pub memory_mb: Option<u64>,
    pub disk_mb: Option<u64>,
    /// Each host folder has had its grant.
    pub mounts: Vec<NewMount>,
    pub secrets: Vec<String>,
    /// Without them, a copy has its snapshot's.
    pub injected_headers: Option<Vec<InjectedHeader>>,
    /// Without it, a copy has its snapshot's, and any other sandbox is private.
    pub public_traffic: Option<bool>,
    /// The Host header for its previews' servers, with `${PORT}` for the port. Without it, a copy
    /// has its snapshot's.
    pub request_host: Option<String>,
}

impl NewSandbox {
    /// For a sandbox that will run only this code.
    pub fn for_cell(language: Language, code: &str) -> Self {
        let needs_no_libraries = language == Language::PYTHON && imports::are_standard(code);
        Self { language: Some(language), needs_no_libraries, ..Self::default() }
    }
}

/// Ends its sandbox when it is dropped.
pub struct Ephemeral(Arc<Sandbox>);

impl Drop for Ephemeral {
    fn drop(&mut self) {
        self.0.abandoned.cancel();
        self.0
            .command_once_sent(TaskCommand::End(EndReason::Killed, "its one call was over".into()));
    }
}

/// What a new sandbox starts from, with the sizes that it has unless others are asked for.
type BootSource = (SandboxConfig, Option<Checkpoint>, Artifacts);

impl Engine {
    /// The limits of this sandbox that the host cannot enforce.
    pub fn unenforced_limits(&self, record: &Record) -> Vec<String> {
        let mut unenforced_limits =
            self.runtime.unenforced_limits(storage::runsc_options(&record.config));
        let has_no_link =
            !record.config.linked && self.network.settings.ceiling != NetworkMode::None;
        unenforced_limits.extend(has_no_link.then(|| "this sandbox can have no network; its snapshot had none, or `cryobox doctor` says why".into()));
        let is_unlimited = |mount: &Mount| match (&mount.source, record.owner.parse()) {
            (MountSource::Volume(name), Ok(owner)) => {
                self.volumes.get(&owner, name).is_some_and(|volume| !volume.disk.is_in_pool())
            }
            _ => false,
        };
        unenforced_limits
            .extend(record.config.mounts.iter().any(is_unlimited).then(|| UNLIMITED_VOLUME.into()));
        unenforced_limits
    }

    /// Lends `work` a new sandbox, which is destroyed while the result is on its way.
    pub async fn with_ephemeral<T, F>(
        self: &Arc<Self>,
        owner: &Owner,
        new: NewSandbox,
        cancel: &CancellationToken,
        work: impl FnOnce(Lease) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let entered = cancel.run_until_cancelled(self.enter_ephemeral(owner, new)).await;
        let (lease, _ephemeral) = entered.ok_or_else(Error::cancelled)??;
        work(lease).await
    }

    pub(in crate::engine) async fn enter_ephemeral(
        self: &Arc<Self>,
        owner: &Owner,
        new: NewSandbox,
    ) -> Result<(Lease, Ephemeral)> {
        let ephemeral = Ephemeral(self.start(owner, new, true).await?.0);
        Ok((ephemeral.0.enter().await?, ephemeral))
    }

    /// The command of the image that such a sandbox would have.
    pub(super) async fn image_command(
        &self,
        owner: &Owner,
        new: &NewSandbox,
    ) -> Result<Vec<String>> {
        let image = match &new.from_snapshot {
            Some(snapshot) => {
                let snapshot = self.snapshots.obtain(owner, snapshot).await?;
                self.storage.images.load(snapshot.artifacts.image.clone())?
            }
            None => self.images.choose(owner, new.image.as_deref(), new.language).await?.image,
        };
        Some(image.config().command()).filter(|command| !command.is_empty()).ok_or_else(|| {
            Code::InvalidArgument
                .because("the image has neither ENTRYPOINT nor CMD; leave run_image_command out")
        })
    }

    /// Returns the sandbox, which has yet to boot, and whether it is new.
    pub(super) async fn start(
        self: &Arc<Self>,
        owner: &Owner,
        mut new: NewSandbox,
        ephemeral: bool,
    ) -> Result<(Arc<Sandbox>, bool)> {
        let lifetime = self.check(&new)?;
        let snapshot = new.from_snapshot.as_ref().map(|it| self.snapshots.obtain(owner, it));
        let snapshot = futures_util::future::OptionFuture::from(snapshot).await;
        let content = match &snapshot {
            Some(Ok(snapshot)) => Content::Snapshot(snapshot.record.id.clone()),
            _ if new.needs_no_libraries && new.envs.is_empty() => Content::Interpreter,
            _ => Content::Libraries,
        };
        let source = match snapshot {
            Some(snapshot) => snapshot.and_then(|it| self.snapshot_source(&it, &new)),
            None => self.image_source(owner, &new).await,
        };

        let mut notes =
            source.as_ref().map(|it| mounts::not_copied(&it.0.mounts)).unwrap_or_default();
        let source = async { self.fit_out(owner, source?, &new, &mut notes).await }.await;
        let injected = new.injected_headers.as_deref().unwrap_or_default();
        let given = std::mem::replace(&mut new.envs, secrets::variables(&new.secrets, injected));
        new.envs.extend(given);

        // One lock covers the search and the insertion, so that two calls cannot both create.
        let mut index = self.sandboxes.lock();
        if let Some(name) = new.name.as_deref().filter(|_| new.reuse)
            && let Some(existing) = index.find(owner, name)?
        {
            return Ok((existing, false));
        }
        let ((config, checkpoint, mut artifacts), id) = (source?, IdKind::Sandbox.new_id());
        let has_envs = !new.envs.is_empty();
        artifacts.initial_envs =
            (has_envs && !ephemeral).then(|| self.storage.initial_envs.acquire(&id));
        let record = Record {
            config,
            id,
            initial: Some(Initial { has_envs }),
            owner: owner.to_string(),
            name: new.name,
            metadata: new.metadata,
            created_at: Timestamp::now(),
            deadline: None,
            last_used: Timestamp::now(),
            ending: None,
            instance: None,
            checkpoint,
            wake_on_start: false,
            rollback: None,
            rollback_for_terminal: None,
            damaged_at: None,
            ports: BTreeMap::new(),
            cpu_seconds: 0.0,
            expiry: new.expiry,
            suspension: None,
            template: new.template,
            from_snapshot: if let Content::Snapshot(id) = &content {
                Some(id.clone())
            } else {
                None
            },
            holding: None,
        };
        // Where there is a template, cells run as root whoever its user is.
        let Identity { user, workdir } = &record.config.identity;
        let is_roots = user.is_none() || record.template.is_some();
        let is_plain = new.envs.is_empty() && is_roots && workdir.is_none();
        let sandbox = Sandbox::new(self, owner.clone(), record, artifacts, ephemeral);
        index.insert(sandbox.clone(), self.limits.max_sandboxes)?;
        sandbox.add_notes(notes);
        let for_python = is_plain && new.language.is_none_or(|it| it == Language::PYTHON);
        let prepared = Prepared { content, for_python };
        let origin = Origin::New { envs: new.envs, lifetime, prepared, holds_name: new.reuse };
        sandbox.mailbox.start(origin);
        Ok((sandbox, true))
    }

    /// Adds a hibernated sandbox, whose checkpoint is safely on the disk.
    pub(in crate::engine) async fn add_stored(
        self: &Arc<Self>,
        record: Record,
        artifacts: Artifacts,
    ) -> Result<Arc<Sandbox>> {
        let owner = record.owner.parse()?;
        if let Some(cluster) = self.cluster() {
            cluster.directory.forget(&record.id).await?;
        }
        let sandbox = Sandbox::new(self, owner, record.clone(), artifacts, false);
        self.sandboxes.lock().insert(sandbox.clone(), self.limits.max_sandboxes)?;
        let writer = sandbox.record_writer(&self.storage).await;
        let host = self.cluster().map(|cluster| cluster.name().to_owned());
        let holding = host.map(|host| Holding { host, ..Holding::default() });
        let stored = writer
            .commit_everywhere(Durability::Synced, |it| it.holding.clone_from(&holding))
            .await;
        drop(writer);
        sandbox.timeline.note("import", "");
        sandbox.command(match &stored {
            Ok(()) => TaskCommand::Check,
            Err(error) => TaskCommand::End(EndReason::Killed, error.message.clone()),
        });
        if let Some(cluster) = self.cluster() {
            cluster.forget_name(&record).await;
        }
        stored.map(|()| sandbox)
    }

    /// The boot spec of a sandbox that is created with every default.
    pub(in crate::engine) async fn default_boot_spec(&self) -> Result<BootSpec> {
        // An owner who can have no image of their own.
        let (new, nobody) = (NewSandbox::default(), Owner::Token(String::new()));
        self.images.pick(&nobody, None, None)?;
        self.image_boot_spec(&nobody, &new).await
    }

    pub(super) async fn image_boot_spec(
        &self,
        owner: &Owner,
        new: &NewSandbox,
    ) -> Result<BootSpec> {
        let (config, checkpoint, artifacts) = self.image_source(owner, new).await?;
        Ok(BootSpec { config: self.resized(config, new)?, checkpoint, artifacts })
    }

    pub(in crate::engine) async fn host(&self) -> Result<&Host> {
        self.runtime.host().await.map_err(|error| Code::Unavailable.because(format!("{error:#}")))
    }

    async fn image_source(&self, owner: &Owner, new: &NewSandbox) -> Result<BootSource> {
        let host = self.host().await?;
        let Named { name, owner, image } = match new.build_step.clone() {
            Some(image) => {
                let name = new.image.clone().unwrap_or(BUILD_STEP.into());
                Named { name, owner: Some(owner.to_string()), image }
            }
            None => self.images.choose(owner, new.image.as_deref(), new.language).await?,
        };
        let ImageConfig { user, is_build_step, .. } = image.config();
        // An imported image can claim to be one.
        let is_build_step = is_build_step && new.build_step.is_some();
        let (cpus, memory_mb) = match is_build_step {
            true => (f64::MAX, BUILD_MEMORY_MB),
            false => (DEFAULT_CPUS, DEFAULT_MEMORY_MB),
        };
        // Without root, an image's files lose their owners, so its user could not write their own.
        let user = user.filter(|_| nix::unistd::geteuid().is_root());
        let identity =
            limits::with_identity(Identity::default(), Identity { user, workdir: None })?;
        let (most, mut binaries) = (self.limits.largest()?, host.binaries.clone());
        let (policy, linked) = new.access.initial_policy(&self.network).await?;
        binaries.options.linked = linked;
        // Only the overlay lets a step give a file capabilities, and it makes small files sooner.
        binaries.options.host_storage &= !is_build_step;
        let host_storage = binaries.options.host_storage;
        let is_counted = owner.is_some() && !is_build_step;
        let config = SandboxConfig {
            image: name,
            image_digest: image.layer.id().into(),
            imported_image_bytes: if is_counted { image.layer.manifest.size } else { 0 },
            agent_digest: binaries.agent.name.clone(),
            runsc: RunscRecord { host_storage, ..storage::runsc_record(host) },
            languages: image.languages.iter().map(Language::to_string).collect(),
            cpus,
            memory_mb: obtainable_memory_mb()?.min(memory_mb).min(most.memory_mb),
            disk_mb: DEFAULT_DISK_MB.min(most.disk_mb),
            network: policy.mode,
            allow_hosts: policy.entries(),
            deny_hosts: policy.denied_entries(),
            linked,
            identity,
            provisioned: self.network.provisioning.files.keys().cloned().collect(),
            mounts: Vec::new(),
            secrets: Vec::new(),
            injected_headers: Vec::new(),
            public_traffic: false,
            request_host: None,
        };
        Ok((
            config,
            None,
            Artifacts {
                image: image.layer.content,
                binaries,
                checkpoint: None,
                initial_envs: None,
            },
        ))
    }

    fn snapshot_source(&self, snapshot: &Snapshot, new: &NewSandbox) -> Result<BootSource> {
        let (config, checkpoint) = (&snapshot.record.config, &snapshot.record.checkpoint);
        if new.image.as_ref().is_some_and(|image| *image != config.image) {
            return Err(Code::InvalidArgument.because(format!(
                "a copy has its snapshot's image, which is {:?}; leave image out",
                config.image
            )));
        }
        if new.disk_mb.is_some_and(|disk_mb| disk_mb < config.disk_mb) {
            return Err(Code::InvalidArgument.because(format!(
                "a copy's disk cannot be smaller than its snapshot's, which has {} MiB; leave \
                 disk_mb out, or ask for more",
                config.disk_mb
            )));
        }
        if config.runsc.sized_overlay && new.disk_mb.is_some_and(|size| size > config.disk_mb) {
            return Err(Code::InvalidArgument.because(
                "without root, a copy's disk has the size of its snapshot's; leave disk_mb out",
            ));
        }
        if let Some(memory_mb) = new.memory_mb.filter(|&asked| asked < config.memory_mb) {
            limits::check_fits(memory_mb, checkpoint.memory_bytes)?;
        }
        let policy = new.access.next_policy(config, &self.network)?;
        let config = SandboxConfig {
            network: policy.mode,
            allow_hosts: policy.entries(),
            deny_hosts: policy.denied_entries(),
            ..config.clone()
        };
        Ok((config, Some(checkpoint.clone()), snapshot.artifacts.clone()))
    }

    /// Gives the source all that the caller has asked for.
    async fn fit_out(
        &self,
        owner: &Owner,
        source: BootSource,
        new: &NewSandbox,
        notes: &mut Vec<Note>,
    ) -> Result<BootSource> {
        let (config, checkpoint, artifacts) = source;
        let mut config = self.resized(config, new)?;
        if let Some(name) = new.secrets.iter().find(|name| new.envs.contains_key(*name)) {
            let both = format!("{name} is both in envs and in secrets; leave it out of envs");
            return Err(Code::InvalidArgument.because(both));
        }
        config.public_traffic = new.public_traffic.unwrap_or(config.public_traffic);
        config.request_host = new.request_host.clone().or(config.request_host);
        config.injected_headers = new.injected_headers.clone().unwrap_or(config.injected_headers);
        secrets::check_injected(&config.injected_headers)?;
        config.secrets = self.with_secrets(owner, &config.secrets, &new.secrets)?;
        config.mounts = self.with_mounts(owner, (&config, &artifacts), &new.mounts, notes).await?;
        Ok((config, checkpoint, artifacts))
    }

    fn resized(&self, config: SandboxConfig, new: &NewSandbox) -> Result<SandboxConfig> {
        let most = self.limits.largest()?;
        Ok(SandboxConfig {
            disk_mb: at_most("disk_mb", new.disk_mb.unwrap_or(config.disk_mb), most.disk_mb)?,
            cpus: at_most("cpus", new.cpus.unwrap_or(config.cpus.min(most.cpus)), most.cpus)?,
            memory_mb: at_most(
                "memory_mb",
                new.memory_mb.unwrap_or(config.memory_mb),
                most.memory_mb,
            )?,
            identity: limits::with_identity(config.identity.clone(), new.identity.clone())?,
            ..config
        })
    }

    /// Returns the lifetime.
    fn check(&self, new: &NewSandbox) -> Result<Option<Duration>> {
        if new.reuse && new.name.is_none() {
            return Err(Code::InvalidArgument
                .because("reuse needs a sandbox_name to look for; give one, or leave reuse out"));
        }
        new.name.as_deref().map(|name| limits::check_name(IdKind::Sandbox, name)).transpose()?;
        let is_host = |it: &str| {
            it.len() < 260
                && it.replace("${PORT}", "1").parse::<hyper::http::uri::Authority>().is_ok()
        };
        if !new.request_host.as_deref().is_none_or(is_host) {
            return Err(Code::InvalidArgument
                .because("the request host is not a host; write it like localhost:${PORT}"));
        }
        limits::check_metadata(&new.metadata)?;
        limits::check_envs(&new.envs)?;
        self.limits.lifetime(new.max_alive_time)
    }
}

/// A small host's sandboxes are not shown more than they could ever get.
fn obtainable_memory_mb() -> Result<u64> {
    let host = MemoryInfo::of_host()?;
    let obtainable = (host.total_mb - host.reserve_mb()).saturating_sub(host_memory::margin_mb());
    Ok(obtainable.max(limits::MIN_RESOURCES.memory_mb))
}
