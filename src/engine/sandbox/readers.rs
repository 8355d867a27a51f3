//! The followers of a sandbox's logs, whom its guest agent must go on waiting for after a wake.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Presence, Sandbox, TaskCommand};
use crate::engine::agent::channel::Channel;
use crate::wire::{AgentRequest, Reader};

#[derive(Default)]
pub struct Readers {
    pub attached: BTreeSet<Reader>,
    /// What followers have left to say whose own channel was closed.
    unsent: Vec<AgentRequest>,
}

impl Sandbox {
    /// Wakes nothing. A guest agent that wakes later learns from its greeting who has gone.
    pub(in crate::engine) fn tell_later(&self, request: AgentRequest) {
        self.readers.lock().unsent.push(request);
        if matches!(*self.presence.borrow(), Presence::Awake { .. }) {
            self.command(TaskCommand::Check);
        }
    }

    pub(super) fn tell_unsent(&self, channel: &Arc<Channel>) {
        for request in std::mem::take(&mut self.readers.lock().unsent) {
            channel.tell_in_order(request);
        }
    }
}
