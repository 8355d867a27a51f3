//! A call's right to use a sandbox, which stays running until the last one is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::channel::Channel;
use crate::engine::Error;
use crate::engine::sandbox::{Sandbox, TaskCommand};
use crate::runtime::Rescuer;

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
            LeaseKind::Full | LeaseKind::Unresponsive(_) => {
                self.sandbox.command_once_sent(TaskCommand::Release { used: true })
            }
        }
    }
}
