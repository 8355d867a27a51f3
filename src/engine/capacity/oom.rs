//! Stands in for the out-of-memory killer that gVisor lacks.
//!
//! If a sandbox reached its cgroup's limit, the host would kill all of it, files included. So the
//! cgroup has headroom, and while the sandbox runs this watches it and has the guest agent kill the
//! offender.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::sleep;

use super::Capacity;
use super::host_memory::Growth;
use crate::engine::agent::channel::Channel;
use crate::engine::host_cpus;
use crate::runtime::Meter;
use crate::wire::{AgentRequest, Pressure};

const MIN_INTERVAL: Duration = Duration::from_millis(5);
const MAX_INTERVAL: Duration = Duration::from_millis(100);
/// Faster than any guest can allocate, which makes it safe to poll less often when far from the
/// limit.
const BYTES_PER_SECOND: f64 = 4e9;
const RUNAWAY_BYTES: u64 = 512 << 20;
const OVER_LIMIT_INTERVAL: Duration = Duration::from_millis(20);
/// After this many answers with no fall in between, the use is lasting. They take three seconds on
/// an idle host. Time itself would not do: on a busy host, gVisor may have had no chance to free
/// anything.
const LASTING_POLLS: u32 = 150;
/// gVisor gives a dead process's memory back gradually. Until it stops falling, nobody else is
/// blamed.
const SETTLE: Duration = Duration::from_millis(300);

/// Runs until it is dropped.
pub async fn watch(
    capacity: Weak<Capacity>,
    meter: Arc<Meter>,
    channel: Arc<Channel>,
    growth: Arc<Growth>,
) {
    // A short call is over before the first poll, and pays nothing.
    let mut pause = MIN_INTERVAL;
    loop {
        sleep(pause).await;
        let (used, limit) = (meter.memory_bytes(), meter.memory_limit());
        if used > limit {
            growth.killed.store(false, std::sync::atomic::Ordering::SeqCst);
            enforce_limit(&meter, &channel).await;
            pause = MIN_INTERVAL;
            continue;
        }
        let Some(capacity) = capacity.upgrade() else { return };
        let of_host = capacity.guard_host_memory((&meter, used), &channel, &growth).await;
        // Every core could be allocating for some sandbox.
        let left = (limit - used).min(of_host / host_cpus() as u64);
        pause = Duration::from_secs_f64(left as f64 / BYTES_PER_SECOND)
            .clamp(MIN_INTERVAL, MAX_INTERVAL);
    }
}

/// Returns when the use is under the limit.
async fn enforce_limit(meter: &Meter, channel: &Channel) {
    let _headroom = DoubleHeadroom::new(meter);
    let (mut lowest, mut polls_since_fall) = (u64::MAX, 0);
    while let Some(used) = Some(meter.memory_bytes()).filter(|&used| used > meter.memory_limit()) {
        let pressure = match used.saturating_sub(lowest) {
            RUNAWAY_BYTES.. => Pressure::Runaway,
            _ if polls_since_fall < LASTING_POLLS || lowest == u64::MAX => Pressure::Fresh,
            rise if rise > meter.memory_limit() / 4 => Pressure::Runaway,
            _ => Pressure::Lasting,
        };
        if matches!(channel.ask(&AgentRequest::FreeMemory { pressure }).await, Ok(true)) {
            settle(meter).await;
            lowest = u64::MAX;
            continue;
        }
        // Measured after the answer: until then, a dying process's last call may have been adding.
        let unexplained = meter.memory_bytes();
        polls_since_fall = if unexplained < lowest { 0 } else { polls_since_fall + 1 };
        lowest = lowest.min(unexplained);
        sleep(OVER_LIMIT_INTERVAL).await;
    }
}

/// One huge system call can block the guest agent too, so that the offender starts another before
/// it is killed. While this lives, the cgroup has headroom for both.
struct DoubleHeadroom<'a>(&'a Meter);

impl<'a> DoubleHeadroom<'a> {
    fn new(meter: &'a Meter) -> Self {
        meter.set_double_headroom(true);
        Self(meter)
    }
}

impl Drop for DoubleHeadroom<'_> {
    fn drop(&mut self) {
        // Lowering a limit below the use would be the very kill that all this avoids.
        if self.0.memory_bytes() < self.0.memory_limit() + RUNAWAY_BYTES {
            self.0.set_double_headroom(false);
        }
    }
}

/// Waits until the use is under the limit, or has stopped falling.
pub async fn settle(meter: &Meter) {
    let (mut last, mut steady) = (u64::MAX, Duration::ZERO);
    while steady < SETTLE {
        let used = meter.memory_bytes();
        if used <= meter.memory_limit() {
            return;
        }
        steady = if used < last { Duration::ZERO } else { steady + MIN_INTERVAL };
        last = used;
        sleep(MIN_INTERVAL).await;
    }
}
