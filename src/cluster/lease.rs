//! Until when this host may run sandboxes.
//!
//! The database counts a lease from when a renewal reaches it, and the host from when it sent that.
//! The host also stops a fifth early. So it has paused everything before another may take over,
//! and no two clocks need to agree.

use std::time::Duration;

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

pub struct HostLease {
    pub length: Duration,
    term: Mutex<Term>,
}

/// In time since the boot, which goes on while the machine sleeps.
#[derive(Default)]
struct Term {
    began: Duration,
    ends: Duration,
}

/// When a renewal was sent.
#[derive(Clone, Copy)]
pub struct Renewal(Duration);

fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

impl HostLease {
    pub(super) fn new(length: Duration) -> Self {
        Self { length, term: Mutex::default() }
    }

    pub fn heartbeat(&self) -> Duration {
        self.length / 10
    }

    pub fn is_held(&self) -> bool {
        !self.time_left().is_zero()
    }

    pub fn time_left(&self) -> Duration {
        self.term.lock().ends.saturating_sub(now())
    }

    /// Returns once it is no longer held.
    pub async fn lapse(&self) {
        while self.is_held() {
            tokio::time::sleep(self.time_left().min(self.heartbeat())).await;
        }
    }

    /// After it has ended here, and while there is ample time before it ends in the database.
    pub fn has_only_just_ended(&self) -> bool {
        now().checked_sub(self.term.lock().ends).is_some_and(|late| late < self.length / 20)
    }

    /// After an outage of the database every lease has run out. A host that has held its own for a
    /// whole term knows that the others have had the same chance.
    pub fn may_judge_others(&self) -> bool {
        let (term, now) = (self.term.lock(), now());
        now < term.ends && now - term.began >= self.length
    }

    pub fn begin_renewal(&self) -> Renewal {
        Renewal(now())
    }

    /// Returns false if it has run out meanwhile. Others may then have taken sandboxes over, so it
    /// must be begun anew.
    pub fn extend(&self, Renewal(sent): Renewal) -> bool {
        let mut term = self.term.lock();
        let is_held = now() < term.ends;
        if is_held {
            term.ends = sent + self.length * 4 / 5;
        }
        is_held
    }

    pub fn begin(&self, Renewal(sent): Renewal) {
        *self.term.lock() = Term { began: now(), ends: sent + self.length * 4 / 5 };
    }

    pub fn give_up(&self) {
        *self.term.lock() = Term::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_that_has_run_out_is_not_extended_by_a_late_answer() {
        let lease = HostLease::new(Duration::from_secs(10));
        assert!(!lease.extend(lease.begin_renewal()) && !lease.is_held());
        lease.begin(Renewal(now().saturating_sub(Duration::from_secs(9))));
        assert!(!lease.is_held() && !lease.extend(lease.begin_renewal()));
        lease.begin(lease.begin_renewal());
        assert!(lease.extend(lease.begin_renewal()) && !lease.may_judge_others());
        assert!(lease.time_left() <= Duration::from_secs(8));
    }
}
