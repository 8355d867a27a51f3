//! Suspension: a hibernation that its owner, or its deadline, has asked for as a state of its own.
//! Any call ends it.

use jiff::{SignedDuration, Timestamp};

use super::Task;
use crate::engine::sandbox::SandboxRequest;
use crate::engine::sandbox::lifecycle::RequiredState;
use crate::store::{Durability, Record, Suspension};

impl Record {
    /// From now on its deadline is for how long it is kept.
    pub(super) fn suspend(&mut self, suspension: Suspension) {
        self.suspension = Some(suspension);
        self.deadline = from_now(self.expiry.retention_seconds);
    }

    /// One that would end at a deadline gets none, since the caller may know nothing of that.
    pub(super) fn resume(&mut self) {
        if self.suspension.take().is_some() {
            self.deadline = from_now(self.expiry.suspends.and(self.expiry.lifetime_seconds));
        }
    }
}

impl Task {
    pub(super) fn due_suspension(&self) -> Option<Suspension> {
        let record = self.sandbox.record();
        let is_due = record.deadline.is_some_and(|deadline| deadline <= Timestamp::now());
        record.expiry.suspends.filter(|_| is_due && record.suspension.is_none())
    }

    pub(super) async fn suspend(&mut self, suspension: Suspension) {
        self.record_fact(Durability::Synced, |record| record.suspend(suspension)).await;
        self.queue(|reply| SandboxRequest::Hibernate(RequiredState::Hibernated, reply));
    }
}

fn from_now(seconds: Option<u32>) -> Option<Timestamp> {
    Some(Timestamp::now() + SignedDuration::from_secs(seconds?.into()))
}
