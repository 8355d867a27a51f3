//! When a sandbox that has changed is saved automatically, and how much of the host that may take.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::engine::{Owner, host_cpus};
use crate::util::quota::{FairPermit, FairSemaphore};

/// A save cannot be cancelled, so it waits for a gap between calls: this long, and ten times its
/// own likely length.
const QUIET_PERIOD: Duration = Duration::from_secs(3);
/// Once changes are this old, a save interrupts whatever is running. From two thirds of this age,
/// it starts as soon as a call ends, when another call is least likely. For a long save the age is
/// raised to keep within `TIME_SHARE`.
const MAX_UNSAVED_AGE: Duration = Duration::from_secs(45);
/// The share of a sandbox's time for which autosaves may block it.
const TIME_SHARE: f64 = 0.05;
/// Shares of the host's CPU. Long saves have their own, so that they never keep a short one
/// waiting.
const SMALL_SHARE: f64 = 0.07;
const LARGE_SHARE: f64 = 0.03;
const LONG: Duration = Duration::from_secs(1);
/// How much of a share that went unused can be spent at once.
const CARRY_OVER: Duration = Duration::from_secs(20);

/// Spreads work out so that it takes a share of the time.
struct RateLimit {
    share: f64,
    /// When all work so far is paid for.
    next: Instant,
}

impl RateLimit {
    fn new(share: f64) -> Self {
        let now = Instant::now();
        Self { share, next: now.checked_sub(CARRY_OVER).unwrap_or(now) }
    }

    fn charge(&mut self, work: Duration, now: Instant) {
        let earliest = now.checked_sub(CARRY_OVER).unwrap_or(now);
        self.next = self.next.max(earliest) + work.div_f64(self.share);
    }
}

/// When one sandbox's next autosave is due.
pub struct Schedule {
    /// The time of the oldest unsaved change.
    changed_at: Option<Instant>,
    /// When the last call ended, unless another has begun or a save has followed.
    quiet_since: Option<Instant>,
    limit: RateLimit,
    /// The likely length of a save, as last estimated.
    pub length: Duration,
}

impl Default for Schedule {
    fn default() -> Self {
        Self {
            changed_at: None,
            quiet_since: None,
            limit: RateLimit::new(TIME_SHARE),
            length: Duration::ZERO,
        }
    }
}

impl Schedule {
    pub fn set_changed(&mut self, changed: bool, now: Instant) {
        self.changed_at = changed.then(|| self.changed_at.unwrap_or(now));
    }

    pub fn call_began(&mut self) {
        self.quiet_since = None;
    }

    /// A call or the last job has ended.
    pub fn work_ended(&mut self, now: Instant) {
        self.quiet_since = Some(now);
    }

    /// A save has blocked the sandbox for this long.
    pub fn charge(&mut self, blocked: Duration, now: Instant) {
        self.limit.charge(blocked, now);
        (self.changed_at, self.quiet_since) = (None, None);
    }

    /// The last save did not happen, so it is due again after `pause`.
    pub fn retry(&mut self, pause: Duration, now: Instant) {
        self.limit.next = self.limit.next.max(now + pause);
        self.quiet_since.get_or_insert(now);
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        self.changed_at.is_some_and(|at| now > at + self.max_unsaved_age() * 4 / 3)
    }

    pub fn due(&self) -> Option<Instant> {
        let changed_at = self.changed_at?;
        let (until_quiet, max_unsaved_age) =
            (QUIET_PERIOD.max(10 * self.length), self.max_unsaved_age());
        let (overdue, latest) =
            (changed_at + max_unsaved_age * 2 / 3, changed_at + max_unsaved_age);
        let when_quiet =
            self.quiet_since.map(|at| if at < overdue { at + until_quiet } else { at });
        Some(when_quiet.unwrap_or(latest).min(latest).max(self.limit.next))
    }

    fn max_unsaved_age(&self) -> Duration {
        MAX_UNSAVED_AGE.max(self.length.div_f64(TIME_SHARE))
    }
}

/// What all autosaves together may take of the host's CPU.
pub struct Budget {
    small: Arc<BudgetClass>,
    large: Arc<BudgetClass>,
}

struct BudgetClass {
    semaphore: FairSemaphore<Owner>,
    limit: Mutex<RateLimit>,
}

/// Permission for one autosave.
pub struct AutosavePermit {
    class: Arc<BudgetClass>,
    _permit: FairPermit,
}

impl Default for Budget {
    fn default() -> Self {
        let class = |share: f64| {
            let limit = RateLimit::new(share * host_cpus() as f64).into();
            Arc::new(BudgetClass {
                semaphore: FairSemaphore::new(host_cpus().div_ceil(4) + 1),
                limit,
            })
        };
        Self { small: class(SMALL_SHARE), large: class(LARGE_SHARE) }
    }
}

impl Budget {
    pub fn admit(
        &self,
        owner: Owner,
        length: Duration,
    ) -> impl Future<Output = AutosavePermit> + use<> {
        let class = if length < LONG { self.small.clone() } else { self.large.clone() };
        async move {
            let permit = class.semaphore.acquire(&owner).await;
            let next = || Some(class.limit.lock().next).filter(|&at| at > Instant::now());
            while let Some(at) = next() {
                sleep_until(at).await;
            }
            AutosavePermit { class, _permit: permit }
        }
    }
}

impl AutosavePermit {
    pub fn charge(&self, cpu: Duration) {
        self.class.limit.lock().charge(cpu, Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(100);

    /// For an hour of a call every `gap` ticks, with saves that take `cost`: the share of the time
    /// that they took, the oldest change that one saved, and how many did not follow a call at
    /// once.
    fn simulate(gap: u32, cost: Duration) -> (f64, Duration, u32) {
        let (mut schedule, start) = (Schedule::default(), Instant::now());
        let (mut blocked, mut oldest, mut untimely) = (Duration::ZERO, Duration::ZERO, 0);
        for tick in 0..36_000 {
            let now = start + TICK * tick;
            if tick % gap == 0 {
                schedule.call_began();
                schedule.set_changed(true, now);
                schedule.work_ended(now);
            }
            if schedule.due().is_some_and(|due| due <= now) {
                oldest = oldest.max(now - schedule.changed_at.unwrap());
                (blocked, untimely) = (blocked + cost, untimely + u32::from(tick % gap != 0));
                schedule.charge(cost, now);
            }
        }
        (blocked.as_secs_f64() / 3600.0, oldest, untimely)
    }

    #[test]
    fn a_steady_client_is_saved_within_a_minute_and_right_after_a_call() {
        let (_, oldest, untimely) = simulate(20, 3 * TICK);
        assert_eq!((oldest, untimely), (Duration::from_secs(30), 0));
    }

    #[test]
    fn a_small_sandbox_is_saved_soon_after_each_call_that_stands_alone() {
        assert_eq!(simulate(100, 3 * TICK).1, QUIET_PERIOD);
    }

    #[test]
    fn saving_takes_a_twentieth_of_the_time_whatever_it_costs() {
        for (gap, cost) in [(35, 3), (35, 10), (1, 50), (100, 100)] {
            let share = simulate(gap, cost * TICK).0;
            assert!((0.045..0.053).contains(&share), "{gap} {cost}: {share}");
        }
    }

    #[test]
    fn a_job_is_saved_without_any_call() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        assert_eq!(schedule.due(), None);
        schedule.set_changed(true, now);
        assert_eq!(schedule.due(), Some(now + MAX_UNSAVED_AGE));
    }
}
