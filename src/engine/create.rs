//! Turns a request for a sandbox into one that is booting, or into the reason why not.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::limits::{self, at_most};
use super::sandbox::Sandbox;
use super::task::{self, Seed};
use super::{Code, Description, Engine, Lease, Owner, Result, host_cpus, ids};
use crate::runtime::{Memory, Resources};
use crate::store::{EndReason, Record};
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
    pub cpus: Option<f64>,
    pub memory_mb: Option<u64>,
    pub disk_mb: Option<u64>,
}

impl Engine {
    /// Returns the sandbox, paused, and whether it is new.
    pub async fn create(
        self: &Arc<Self>,
        owner: &Owner,
        new: NewSandbox,
        cancel: &CancellationToken,
    ) -> Result<(Description, bool)> {
        let (sandbox, created) = self.start(owner, new, false).await?;
        let description = sandbox.describe().await?;
        if created && cancel.is_cancelled() {
            sandbox.start_ending(EndReason::Killed, "the call that made it was cancelled");
        }
        Ok((description, created))
    }

    /// Lends `work` a new sandbox, and destroys that afterwards.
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
                self.0.start_ending(EndReason::Killed, "its one call was over");
            }
        }
        let (sandbox, _) = self.start(owner, new, true).await?;
        let guard = EndOnDrop(sandbox.clone());
        let result = work(sandbox.enter().await?).await;
        drop(guard);
        sandbox.gone().await;
        result
    }

    async fn start(
        self: &Arc<Self>,
        owner: &Owner,
        new: NewSandbox,
        throwaway: bool,
    ) -> Result<(Arc<Sandbox>, bool)> {
        let (resources, lifetime) = self.check(&new)?;
        let host = self
            .runtime
            .host()
            .await
            .map_err(|error| Code::Unavailable.because(format!("{error:#}")))?;
        let image = self.choose_image(new.image.as_deref(), new.language);

        // One lock covers the search and the insertion, so that two calls cannot both create.
        let mut live = self.registry.lock();
        if let Some(name) = new.name.as_deref().filter(|_| new.reuse)
            && let Some(existing) = live.find(owner, name)?
        {
            return Ok((existing, false));
        }
        let (image_name, image) = image?;
        let record = Record {
            id: ids::sandbox(),
            owner: owner.to_string(),
            name: new.name,
            metadata: new.metadata,
            image: image_name,
            image_digest: image.digest.clone(),
            agent_digest: host.agent().into(),
            languages: image.languages.iter().map(Language::to_string).collect(),
            cpus: resources.cpus,
            memory_mb: resources.memory_mb,
            disk_mb: resources.disk_mb,
            network: "none".into(),
            created_at: Timestamp::now(),
            deadline: None,
            last_used: Timestamp::now(),
            ending: None,
        };
        let (sandbox, commands) = Sandbox::new(owner.clone(), record, throwaway);
        live.insert(sandbox.clone(), self.limits.max_sandboxes)?;
        let seed = Seed { image, envs: new.envs, lifetime };
        self.tasks.spawn(task::run(self.clone(), sandbox.clone(), seed, commands));
        Ok((sandbox, true))
    }

    fn check(&self, new: &NewSandbox) -> Result<(Resources, Option<Duration>)> {
        if new.reuse && new.name.is_none() {
            return Err(Code::InvalidArgument
                .because("reuse needs a sandbox_name to look for; give one, or leave reuse out"));
        }
        new.name.as_deref().map(limits::check_name).transpose()?;
        limits::check_metadata(&new.metadata)?;
        limits::check_envs(&new.envs)?;
        let max_cpus = self.limits.cpus.unwrap_or(f64::MAX).min(host_cpus() as f64);
        let ceilings = self.limits.memory_mb.into_iter().chain(self.limits.owner_memory_mb);
        let max_memory = ceilings.fold(Memory::of_host()?.total_mb, u64::min);
        let max_disk = self.limits.disk_mb.min(self.limits.owner_disk_mb.unwrap_or(u64::MAX));
        let resources = Resources {
            disk_mb: at_most(
                "disk_mb",
                new.disk_mb.unwrap_or(DEFAULT_DISK_MB.min(max_disk)),
                max_disk,
            )?,
            cpus: at_most("cpus", new.cpus.unwrap_or(DEFAULT_CPUS.min(max_cpus)), max_cpus)?,
            memory_mb: at_most(
                "memory_mb",
                new.memory_mb.unwrap_or(DEFAULT_MEMORY_MB.min(max_memory)),
                max_memory,
            )?,
        };
        let lifetime = new
            .max_alive_time
            .map(|time| at_most("max_alive_time", time, self.limits.max_alive_time));
        Ok((resources, lifetime.transpose()?.map(Duration::from_secs_f64)))
    }
}
