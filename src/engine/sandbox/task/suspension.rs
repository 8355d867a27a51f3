//! Suspension: a hibernation that its owner, or its deadline, has asked for as a state of its own.
//! Any call ends it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use super::Task;
use crate::engine::sandbox::SandboxRequest;
use crate::engine::sandbox::lifecycle::RequiredState;
use crate::store::{Durability, Record, Suspension};

const RETRY: Duration = Duration::from_secs(5);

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

    /// A call may have kept it from hibernating, or a recovery may have woken it.
    pub(super) fn hibernate_if_suspended(&mut self) {
        let is_free = self.live.is_some() && !self.lifecycle.in_use() && !self.closing;
        if is_free && self.retry_at <= Instant::now() && self.sandbox.record().suspension.is_some()
        {
            self.retry_at = Instant::now() + RETRY;
            self.queue(|reply| SandboxRequest::Hibernate(RequiredState::Hibernated, reply));
        }
    }
}

fn from_now(seconds: Option<u32>) -> Option<Timestamp> {
    Some(Timestamp::now() + SignedDuration::from_secs(seconds?.into()))
}
