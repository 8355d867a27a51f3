//! Changes to a sandbox that leave its state as it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::lifecycle::RequiredState;
use super::{Sandbox, SandboxRequest};
use crate::engine::capacity::limits::at_most;
use crate::engine::{Code, Description, Engine, NetworkRequest, Result, State};
use crate::wire::Note;

#[derive(Default)]
pub struct Update {
    /// In seconds from now, or `NO_LIFETIME`.
    pub max_alive_time: Option<f64>,
    /// Merged into what there is.
    pub metadata: BTreeMap<String, String>,
    pub access: NetworkRequest,
    pub cpus: Option<f64>,
    pub memory_mb: Option<u64>,
}

impl Engine {
    /// Returns the sandbox, and notes for the caller.
    pub async fn update(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        update: Update,
        hibernate: bool,
    ) -> Result<(Description, Vec<Note>)> {
        let most = self.limits.largest()?;
        self.limits.lifetime(update.max_alive_time)?;
        update.cpus.map(|cpus| at_most("cpus", cpus, most.cpus)).transpose()?;
        update.memory_mb.map(|size| at_most("memory_mb", size, most.memory_mb)).transpose()?;
        let resized = update.memory_mb.is_some_and(|new| new != sandbox.record().config.memory_mb);
        sandbox.ask(|reply| SandboxRequest::Update(Box::new(update), reply)).await?;

        let mut notes = Vec::new();
        if hibernate {
            sandbox.hibernate(RequiredState::Hibernated).await?;
        } else if resized && sandbox.status().state != State::Hibernated {
            // The limit holds already, but the guest learns its size only as it boots or wakes.
            let restarted = async {
                if sandbox.status().in_use || sandbox.gateway.connection_count() > 0 {
                    return Err(Code::Conflict.because("it has a call or a connection open"));
                }
                self.wake_probe.check(self, sandbox.boot_spec()?).await?;
                sandbox.hibernate(RequiredState::Hibernated).await?;
                sandbox.enter().await.map(drop)
            };
            notes.extend(restarted.await.err().map(|error| {
                error.into_note().context(
                    "the new memory limit holds, but programs see it only once the sandbox has \
                     hibernated and woken",
                )
            }));
        }
        Ok((sandbox.describe(&self.limits).await?, notes))
    }
}
