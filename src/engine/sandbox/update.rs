//! Changes to a sandbox that leave its files as they are.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::lifecycle::RequiredState;
use super::{Sandbox, SandboxRequest};
use crate::engine::capacity::limits::{at_most, check_envs};
use crate::engine::{Code, Description, Engine, NetworkRequest, Result, State, secrets};
use crate::store::{Expiry, SandboxConfig, Suspension};
use crate::wire::{Envs, InjectedHeader, Note};

#[derive(Default)]
pub struct Update {
    /// In seconds from now, or `NO_LIFETIME`. It also ends a suspension.
    pub max_alive_time: Option<f64>,
    pub expiry: Option<Expiry>,
    /// It goes with `hibernate`.
    pub suspend: Option<Suspension>,
    /// Merged into what there is.
    pub metadata: BTreeMap<String, String>,
    /// So are these.
    pub envs: Envs,
    pub access: NetworkRequest,
    /// They replace those that it has.
    pub injected_headers: Option<Vec<InjectedHeader>>,
    pub cpus: Option<f64>,
    pub memory_mb: Option<u64>,
    pub disk_mb: Option<u64>,
    /// These two follow the changes above.
    pub restart: bool,
    pub hibernate: bool,
}

impl Update {
    /// In words, and with no value.
    fn changed(&self, has_envs: bool) -> Vec<&'static str> {
        let NetworkRequest { network, allow_hosts, deny_hosts } = &self.access;
        let parts = [
            ("lifetime", self.max_alive_time.is_some()),
            ("labels", !self.metadata.is_empty()),
            ("envs", has_envs),
            ("network", network.is_some() || allow_hosts.is_some() || deny_hosts.is_some()),
            ("cpus", self.cpus.is_some()),
            ("memory", self.memory_mb.is_some()),
            ("disk", self.disk_mb.is_some()),
        ];
        parts.into_iter().filter(|part| part.1).map(|part| part.0).collect()
    }
}

impl Engine {
    /// Returns the sandbox, and notes for the caller.
    pub async fn update(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        mut update: Update,
    ) -> Result<(Description, Vec<Note>)> {
        let most = self.limits.largest()?;
        self.limits.lifetime(update.max_alive_time)?;
        update.cpus.map(|cpus| at_most("cpus", cpus, most.cpus)).transpose()?;
        update.memory_mb.map(|size| at_most("memory_mb", size, most.memory_mb)).transpose()?;
        let (before, restart, hibernate) =
            (sandbox.record().config.clone(), update.restart, update.hibernate);
        update.disk_mb.map(|size| at_most("disk_mb", size, most.disk_mb)).transpose()?;
        update.disk_mb.map(|size| check_disk_mb(size, &before, restart)).transpose()?;
        // The instance that has the files until then may be unable to take it.
        let disk_mb_on_restart = update.disk_mb.take_if(|_| restart);
        let new_memory = update.memory_mb.is_some_and(|new| new != before.memory_mb);
        let new_overlay =
            update.disk_mb.is_some_and(|new| new != before.disk_mb) && !before.runsc.host_storage;
        let envs = std::mem::take(&mut update.envs);
        check_envs(&envs)?;
        let injected = update.injected_headers.as_deref().unwrap_or_default();
        secrets::check_injected(injected)?;
        if !injected.is_empty() && !before.is_intercepted() {
            self.begin_trusting(sandbox).await?;
        }
        let changed = update.changed(!envs.is_empty());
        sandbox.ask(|reply| SandboxRequest::Update(Box::new(update), reply)).await?;
        if !changed.is_empty() {
            sandbox.timeline.note("update", &changed.join(", "));
        }
        if !envs.is_empty() {
            sandbox.enter().await?.configure(envs).await?;
        }
        if restart {
            self.restart(sandbox, disk_mb_on_restart).await?;
            sandbox.timeline.note("restart", "");
        }

        let mut notes = Vec::new();
        if hibernate {
            sandbox.hibernate(RequiredState::Hibernated).await?;
        } else if restart {
            sandbox.enter().await?;
        } else if (new_memory || new_overlay) && sandbox.status().state != State::Hibernated {
            // A guest learns its size, and an overlay gets its own, only at a boot or a wake.
            let restarted = async {
                if sandbox.status().in_use || sandbox.gateway().connection_count() > 0 {
                    return Err(Code::Conflict.because("it has a call or a connection open"));
                }
                self.wake_probe.check(self, sandbox.boot_spec()?).await?;
                sandbox.hibernate(RequiredState::Hibernated).await?;
                sandbox.enter().await.map(drop)
            };
            notes.extend(restarted.await.err().map(|error| {
                error.into_note().context(match new_overlay {
                    true => {
                        "the new limits hold in full only once the sandbox has hibernated and woken"
                    }
                    false => {
                        "the new memory limit holds, but programs see it only once the sandbox has \
                     hibernated and woken"
                    }
                })
            }));
        }
        Ok((sandbox.describe(&self.limits).await?, notes))
    }

    /// Leaves the sandbox hibernated, with its files and none of its processes.
    async fn restart(&self, sandbox: &Sandbox, disk_mb: Option<u64>) -> Result<()> {
        let host_storage = self.host().await?.binaries.options.host_storage;
        let is_initial = sandbox.record().initial.is_some();
        if is_initial {
            // It may have no files of its own yet.
            sandbox.enter().await?;
        }
        let keeps_disk = host_storage && sandbox.record().config.runsc.host_storage;
        let required_state =
            if keeps_disk { RequiredState::Any } else { RequiredState::Hibernated };
        sandbox.ask(|reply| SandboxRequest::Restart(required_state, disk_mb, reply)).await
    }
}

pub(super) fn check_disk_mb(disk_mb: u64, config: &SandboxConfig, restart: bool) -> Result<()> {
    let refuse = |why: &str| Err(Code::InvalidArgument.because(why));
    match disk_mb.cmp(&config.disk_mb) {
        Ordering::Less => {
            refuse(&format!("disk_mb can only be raised; ask for {} or more", config.disk_mb))
        }
        Ordering::Greater if config.runsc.sized_overlay && !restart => refuse(
            "without root, a disk can grow only in a restart, which keeps only files; set restart too",
        ),
        _ => Ok(()),
    }
}
