//! Turns a request for a sandbox into one that is booting, or into the reason why not.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::boot::Plan;
use super::holds::{self, Holds};
use super::ids::Kind;
use super::limits::{self, at_most};
use super::sandbox::{Command, Sandbox};
use super::task::{self, Origin};
use super::{Access, Code, Description, Engine, Lease, Owner, Result, host_memory};
use crate::network::Mode;
use crate::runtime::Memory;
use crate::store::{Checkpoint, EndReason, Initial, Machine, Record, Runsc};
use crate::wire::{Envs, Language};

const DEFAULT_CPUS: f64 = 2.0;
const DEFAULT_MEMORY_MB: u64 = 2048;
const DEFAULT_DISK_MB: u64 = 10240;

#[derive(Default)]
pub struct NewSandbox {
    pub name: Option<String>,
    pub reuse: bool,
    pub metadata: BTreeMap<String, String>,
    pub envs: Envs,
    pub max_alive_time: Option<f64>,
    pub image: Option<String>,
    /// Without `image`: the language for which to choose one.
    pub language: Option<Language>,
    pub from_snapshot: Option<String>,
    pub access: Access,
    pub cpus: Option<f64>,
    pub memory_mb: Option<u64>,
    pub disk_mb: Option<u64>,
}

/// What a new sandbox starts from, with the sizes that it has unless others are asked for.
type Source = (Machine, Option<Checkpoint>, Holds);

impl Engine {
    /// Returns the sandbox, and whether it is new.
    pub async fn create(
        self: &Arc<Self>,
        owner: &Owner,
        new: NewSandbox,
        cancel: &CancellationToken,
    ) -> Result<(Description, bool)> {
        let (sandbox, created) = self.start(owner, new, false).await?;
        let description = sandbox.describe(&self.limits).await?;
        if created && cancel.is_cancelled() {
            // Under the lock, so that nobody can come upon it between the look and its end.
            let mut live = self.registry.lock();
            if !sandbox.was_named.load(Ordering::Relaxed) {
                live.remove(&sandbox);
                sandbox.command(Command::End(
                    EndReason::Killed,
                    "the call that made it was cancelled",
                ));
            }
        }
        Ok((description, created))
    }

    /// The limits of this sandbox that the host cannot enforce.
    pub fn gaps(&self, record: &Record) -> Vec<String> {
        let mut gaps = self.runtime.gaps(holds::manner(&record.machine));
        let cut_off = !record.machine.linked && self.network.settings.ceiling != Mode::None;
        gaps.extend(cut_off.then(|| "this sandbox can have no network; its snapshot had none, or `cryobox doctor` says why".into()));
        gaps
    }

    /// Lends `work` a new sandbox, which is destroyed while the result is on its way.
    pub async fn with_throwaway<T, F>(
        self: &Arc<Self>,
        owner: &Owner,
        new: NewSandbox,
        work: impl FnOnce(Lease) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        struct EndOnDrop(Arc<Sandbox>);
        impl Drop for EndOnDrop {
            fn drop(&mut self) {
                self.0.command_once_sent(Command::End(EndReason::Killed, "its one call was over"));
            }
        }
        let (sandbox, _) = self.start(owner, new, true).await?;
        let guard = EndOnDrop(sandbox);
        work(guard.0.enter().await?).await
    }

    async fn start(
        self: &Arc<Self>,
        owner: &Owner,
        new: NewSandbox,
        throwaway: bool,
    ) -> Result<(Arc<Sandbox>, bool)> {
        let lifetime = self.check(&new)?;
        let source = match &new.from_snapshot {
            Some(snapshot) => self.snapshot_source(owner, snapshot, &new),
            None => self.image_source(&new).await,
        };

        // One lock covers the search and the insertion, so that two calls cannot both create.
        let mut live = self.registry.lock();
        if let Some(name) = new.name.as_deref().filter(|_| new.reuse)
            && let Some(existing) = live.find(owner, name)?
        {
            return Ok((existing, false));
        }
        let ((machine, checkpoint, mut holds), id) = (source?, Kind::Sandbox.new_id());
        let has_envs = !new.envs.is_empty();
        holds.initial_envs = (has_envs && !throwaway).then(|| self.initial_envs.hold(&id));
        let record = Record {
            machine: self.resized(machine, &new)?,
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
            at_work: false,
            setback: None,
            setback_for_terminal: None,
            damaged_at: None,
            ports: BTreeMap::new(),
            cpu_seconds: 0.0,
        };
        let (sandbox, commands) =
            Sandbox::new(&self.network, owner.clone(), record, holds, throwaway);
        live.insert(sandbox.clone(), self.limits.max_sandboxes)?;
        let for_python =
            new.envs.is_empty() && new.language.is_none_or(|it| it == Language::PYTHON);
        let origin = Origin::New { envs: new.envs, lifetime, for_python };
        self.tasks.spawn(task::run(self.clone(), sandbox.clone(), origin, commands));
        Ok((sandbox, true))
    }

    /// What a sandbox is made of that asks for nothing.
    pub(super) async fn default_plan(&self) -> Result<Plan> {
        let new = NewSandbox::default();
        self.choose_image(None, None)?;
        let (machine, checkpoint, holds) = self.image_source(&new).await?;
        Ok(Plan { machine: self.resized(machine, &new)?, checkpoint, holds })
    }

    async fn image_source(&self, new: &NewSandbox) -> Result<Source> {
        let host = self.runtime.host().await;
        let host = host.map_err(|error| Code::Unavailable.because(format!("{error:#}")))?;
        let (name, image) = self.choose_image(new.image.as_deref(), new.language)?;
        let (most, mut kit) = (self.limits.largest()?, host.kit.clone());
        let (policy, linked) = self.first_policy(&new.access).await?;
        kit.manner.linked = linked;
        let machine = Machine {
            image: name,
            image_digest: image.content.name.clone(),
            agent_digest: kit.agent.name.clone(),
            runsc: Runsc {
                digest: kit.runsc.name.clone(),
                version: host.runsc_version.clone(),
                directfs: kit.manner.directfs,
                sized_overlay: kit.manner.sized_overlay,
            },
            languages: image.languages.iter().map(Language::to_string).collect(),
            cpus: DEFAULT_CPUS,
            memory_mb: default_memory_mb()?.min(most.memory_mb),
            disk_mb: DEFAULT_DISK_MB.min(most.disk_mb),
            network: policy.mode,
            allow_hosts: policy.rules,
            linked,
        };
        Ok((
            machine,
            None,
            Holds { image: image.content, kit, checkpoint: None, initial_envs: None },
        ))
    }

    fn snapshot_source(&self, owner: &Owner, snapshot: &str, new: &NewSandbox) -> Result<Source> {
        let snapshot = self.use_snapshot(owner, snapshot)?;
        let (machine, checkpoint) = (&snapshot.record.machine, &snapshot.record.checkpoint);
        if new.image.as_ref().is_some_and(|image| *image != machine.image) {
            return Err(Code::InvalidArgument.because(format!(
                "a copy has its snapshot's image, which is {:?}; leave image out",
                machine.image
            )));
        }
        if new.disk_mb.is_some_and(|disk_mb| disk_mb < machine.disk_mb) {
            return Err(Code::InvalidArgument.because(format!(
                "a copy's disk cannot be smaller than its snapshot's, which has {} MiB; leave \
                 disk_mb out, or ask for more",
                machine.disk_mb
            )));
        }
        if machine.runsc.sized_overlay && new.disk_mb.is_some_and(|size| size > machine.disk_mb) {
            return Err(Code::InvalidArgument.because(
                "without root, a copy's disk has the size of its snapshot's; leave disk_mb out",
            ));
        }
        if let Some(memory_mb) = new.memory_mb.filter(|&asked| asked < machine.memory_mb) {
            limits::check_fits(memory_mb, checkpoint.memory_bytes)?;
        }
        let policy = self.next_policy(machine, &new.access)?;
        let machine =
            Machine { network: policy.mode, allow_hosts: policy.rules, ..machine.clone() };
        Ok((machine, Some(checkpoint.clone()), snapshot.holds.clone()))
    }

    fn resized(&self, machine: Machine, new: &NewSandbox) -> Result<Machine> {
        let most = self.limits.largest()?;
        Ok(Machine {
            disk_mb: at_most("disk_mb", new.disk_mb.unwrap_or(machine.disk_mb), most.disk_mb)?,
            cpus: at_most("cpus", new.cpus.unwrap_or(machine.cpus.min(most.cpus)), most.cpus)?,
            memory_mb: at_most(
                "memory_mb",
                new.memory_mb.unwrap_or(machine.memory_mb),
                most.memory_mb,
            )?,
            ..machine
        })
    }

    /// Returns the lifetime.
    fn check(&self, new: &NewSandbox) -> Result<Option<Duration>> {
        if new.reuse && new.name.is_none() {
            return Err(Code::InvalidArgument
                .because("reuse needs a sandbox_name to look for; give one, or leave reuse out"));
        }
        new.name.as_deref().map(|name| limits::check_name(Kind::Sandbox, name)).transpose()?;
        limits::check_metadata(&new.metadata)?;
        limits::check_envs(&new.envs)?;
        self.limits.lifetime(new.max_alive_time)
    }
}

/// A small host's sandboxes are not shown more than they could ever get.
fn default_memory_mb() -> Result<u64> {
    let host = Memory::of_host()?;
    let obtainable = (host.total_mb - host.reserve_mb()).saturating_sub(host_memory::margin_mb());
    Ok(obtainable.clamp(limits::LEAST.memory_mb, DEFAULT_MEMORY_MB))
}
