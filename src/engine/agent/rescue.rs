//! Reaches the files of a sandbox whose guest agent has hung.
//!
//! Each call then gets a second guest agent of its own, through `runsc exec`, which serves only
//! files.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::channel::Channel;
use super::lease::LeaseKind;
use crate::engine::{Code, Lease, Result};
use crate::wire::{AgentRequest, Remedy};

const MAX_RESCUES: usize = 16;
const PING_TIMEOUT: Duration = Duration::from_secs(2);

/// Limits how many extra guest agents one sandbox has at once.
pub struct Rescues(Arc<Semaphore>);

impl Default for Rescues {
    fn default() -> Self {
        Self(Semaphore::new(MAX_RESCUES).into())
    }
}

impl Rescues {
    pub fn any(&self) -> bool {
        self.0.available_permits() < MAX_RESCUES
    }

    fn admit(&self) -> Result<OwnedSemaphorePermit> {
        self.0.clone().try_acquire_owned().map_err(|_| {
            Code::Unavailable.because(format!(
                "the sandbox's guest agent has hung, so it takes only {MAX_RESCUES} calls at once; wait \
                 for one to end"
            ))
        })
    }
}

impl Lease {
    /// Pings an unresponsive guest agent, and starts a second one if it does not answer.
    pub(in crate::engine) async fn or_rescue(mut self) -> Result<Self> {
        let LeaseKind::Unresponsive(rescuer) = std::mem::replace(&mut self.kind, LeaseKind::Full)
        else {
            return Ok(self);
        };
        let ping = tokio::time::timeout(PING_TIMEOUT, self.channel.ask::<()>(&AgentRequest::Thaw));
        if ping.await.is_ok() {
            return Ok(self);
        }
        let permit = self.sandbox.rescues.admit()?;
        let (pipes, rescue) = rescuer.start()?;
        let (sandbox, channel) = (self.sandbox.clone(), Channel::open(pipes));
        channel.inherit_features(&self.channel);
        let (identity, exporter) = (self.identity.clone(), self.exporter.clone());
        let kind = LeaseKind::FilesOnly;
        let lease = Self {
            is_privileged: self.is_privileged,
            sandbox,
            channel: channel.clone(),
            kind,
            identity,
            exporter,
        };
        // The first lease keeps the sandbox running until the second guest agent has gone.
        tokio::spawn(async move {
            let cause = rescue.await.err().map(|error| format!(" ({error:#})")).unwrap_or_default();
            channel.close(Code::Interrupted.because(format!(
                "the sandbox's guest agent has hung, and its files could not be reached{cause}; try again"
            )));
            drop(permit);
            drop(self);
        });
        Ok(lease)
    }

    /// The channel, for a request that is not about files and so needs the original guest agent.
    pub(in crate::engine) fn agent(&self) -> Result<&Channel> {
        match self.kind {
            LeaseKind::FilesOnly => Err(Code::Unavailable
                .because(
                    "the sandbox's guest agent does not answer, so nothing can run there now; its files \
                 can still be reached",
                )
                .with(Remedy::ReplaceSandbox)),
            _ => Ok(&self.channel),
        }
    }
}
