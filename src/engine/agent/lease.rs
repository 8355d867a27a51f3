//! A call's right to use a sandbox, which stays running until the last one is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::de::IgnoredAny;

use super::channel::Channel;
use crate::engine::capacity::limits;
use crate::engine::sandbox::{Sandbox, TaskCommand};
use crate::engine::{Error, Result, blocking};
use crate::runtime::{FileExporter, Rescuer};
use crate::wire::{AgentRequest, Envs, Identity};

/// Counts as one of a sandbox's `streams` or `tunnels` while it lives.
pub struct CountGuard<'a>(&'a AtomicUsize);

impl<'a> CountGuard<'a> {
    pub fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::SeqCst);
        Self(count)
    }
}

impl Drop for CountGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Keeps a sandbox running, and gives access to its guest agent.
pub struct Lease {
    pub(in crate::engine) sandbox: Arc<Sandbox>,
    pub(in crate::engine) channel: Arc<Channel>,
    pub(in crate::engine) kind: LeaseKind,
    pub(in crate::engine) identity: Identity,
    pub(in crate::engine) is_privileged: bool,
    pub(in crate::engine) exporter: FileExporter,
}

pub enum LeaseKind {
    Full,
    /// Does not count as a use, and so does not put off an idle sandbox's end.
    Inspect,
    /// The guest agent has missed a deadline, and may have hung.
    Unresponsive(Rescuer),
    /// The channel leads to a second guest agent, which serves only files and ends with this lease.
    FilesOnly,
}

impl Lease {
    /// Ends the lease.
    pub fn into_sandbox(self) -> Arc<Sandbox> {
        self.sandbox.clone()
    }

    /// Has the call act as `user`, rather than as the sandbox's own.
    pub fn with_user(mut self, user: Option<String>) -> Result<Self> {
        self.identity =
            limits::with_identity(self.identity.clone(), Identity { user, workdir: None })?;
        Ok(self)
    }

    /// Gives a call about files root's rights. What it makes is still its user's.
    pub fn privileged(mut self) -> Self {
        self.is_privileged = true;
        self
    }

    /// Has the call act in this folder, which is made if need be.
    pub fn with_workdir(mut self, workdir: Option<String>) -> Result<Self> {
        self.identity =
            limits::with_identity(self.identity.clone(), Identity { user: None, workdir })?;
        Ok(self)
    }

    /// Adds to the variables that every later process gets.
    pub(in crate::engine) async fn configure(&self, envs: Envs) -> Result<()> {
        let (meter, stored) = (self.sandbox.meter(), envs.clone());
        self.agent()?.ask::<()>(&AgentRequest::Configure { envs }).await?;
        blocking(move || Ok(meter.map_or(Ok(()), |meter| meter.disk.add_envs(stored))?)).await
    }

    /// For a request that starts a job or touches files.
    pub(super) fn as_caller(&self, request: AgentRequest) -> AgentRequest {
        match self.identity == Identity::default() {
            true => request,
            false => {
                let request = AgentRequest::As(self.identity.clone(), Box::new(request));
                if self.is_privileged { AgentRequest::Privileged(request.into()) } else { request }
            }
        }
    }

    /// Marks the call as an interactive stream of unbounded length, so that nothing waits for its
    /// end.
    pub fn as_stream(&self) -> CountGuard<'_> {
        CountGuard::new(&self.sandbox.streams)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        match self.kind {
            LeaseKind::FilesOnly => self.channel.close(Error::internal("the call is over")),
            LeaseKind::Inspect => self.sandbox.command(TaskCommand::Release { used: false }),
            // By the time of any answer, the guest agent has seen what the call did to files, and
            // says that it is busy until its watchers' readers have too.
            LeaseKind::Full if self.sandbox.watchers.load(Ordering::SeqCst) > 0 => {
                let (sandbox, channel) = (self.sandbox.clone(), self.channel.clone());
                tokio::spawn(async move {
                    let _ = channel.ask::<IgnoredAny>(&AgentRequest::Contexts).await;
                    sandbox.command_once_sent(TaskCommand::Release { used: true })
                });
            }
            LeaseKind::Full | LeaseKind::Unresponsive(_) => {
                self.sandbox.command_once_sent(TaskCommand::Release { used: true })
            }
        }
    }
}
