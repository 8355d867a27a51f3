//! Keeps all sandboxes together from running the host out of memory, where the kernel would kill
//! one of them whole.
//!
//! Once little is left, each sandbox that is growing is suspended. Idle ones hibernate, and if that
//! is not enough, the job that has grown fastest is killed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Capacity;
use crate::engine::agent::channel::Channel;
use crate::engine::{Result, host_cpus};
use crate::runtime::{MemoryInfo, Meter};
use crate::wire::{AgentRequest, Pressure};

/// Smaller growth is ignored, since a kill would free too little.
const GROWTH_BYTES: u64 = 16 << 20;
/// Growth is measured over at least this long.
const WINDOW: Duration = Duration::from_secs(1);
const READING_MAX_AGE: Duration = Duration::from_millis(5);
const STEP: Duration = Duration::from_millis(20);
/// Shorter than the channel's timeout, since a suspended guest agent cannot answer.
const SUSPENSION_LIMIT: Duration = Duration::from_secs(20);
/// The part of a suspension that may be spent on hibernating idle sandboxes.
const EVICTION_LIMIT: Duration = Duration::from_secs(15);
/// How long a dead process's memory may take to come back, before another is blamed.
const SETTLE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct HostMemoryGuard {
    /// What was last found to be free, in MiB, and when.
    reading: Mutex<Option<(u64, Instant)>>,
    /// By how much each suspended instance has grown, by the address of its `Growth`.
    growers: Mutex<HashMap<usize, u64>>,
    enforcing: tokio::sync::Mutex<()>,
}

/// The recent memory growth of one instance. It lasts through pauses, so that many short calls add
/// up.
#[derive(Default)]
pub struct Growth {
    /// What it used at the start of this window and of the one before, and when this one began.
    windows: Mutex<Option<([u64; 2], Instant)>>,
    /// The last job to be killed for memory was killed for the host's sake.
    pub killed: AtomicBool,
}

impl Growth {
    /// While the host is short, the window stays open.
    fn measure(&self, used: u64, is_short: bool) -> u64 {
        let mut windows = self.windows.lock();
        let (starts, since) = windows.get_or_insert(([used; 2], Instant::now()));
        if !is_short && since.elapsed() > WINDOW {
            (*starts, *since) = ([starts[1], used], Instant::now());
        }
        *starts = starts.map(|start| start.min(used));
        used - starts[0]
    }

    fn forget(&self) {
        *self.windows.lock() = None;
    }
}

/// Takes an instance off the list of growers.
struct GrowerEntry<'a>(&'a HostMemoryGuard, usize);

impl Drop for GrowerEntry<'_> {
    fn drop(&mut self) {
        self.0.growers.lock().remove(&self.1);
    }
}

/// The memory kept free: enough for what guests take between two polls, and until a kill takes
/// effect.
pub fn margin_mb() -> u64 {
    (256 + 32 * host_cpus() as u64).min(2048)
}

impl Capacity {
    /// What sandboxes can still get, of the host and under their common cap.
    pub(in crate::engine) fn free_memory_mb(&self) -> Result<u64> {
        let of_host = MemoryInfo::of_host()?.available_mb;
        Ok(self.runtime.free_under_cap_mb().map_or(of_host, |under_cap| under_cap.min(of_host)))
    }

    /// Checks the host's memory for one running instance. Returns how much is left before the
    /// margin, in bytes.
    pub(in crate::engine) async fn guard_host_memory(
        &self,
        (meter, used): (&Meter, u64),
        channel: &Channel,
        growth: &Arc<Growth>,
    ) -> u64 {
        let headroom_mb = self.recent_free_mb().saturating_sub(margin_mb());
        let grown = growth.measure(used, headroom_mb == 0);
        if headroom_mb == 0 && grown >= GROWTH_BYTES {
            let entry = GrowerEntry(&self.host_memory, Arc::as_ptr(growth) as usize);
            self.host_memory.growers.lock().insert(entry.1, grown);
            let suspended = meter.suspend();
            let verdict = timeout(SUSPENSION_LIMIT, self.choose_victim(entry.1)).await;
            drop(suspended);
            if matches!(verdict, Ok(Some(_))) {
                self.kill_for_host(meter, channel, growth).await;
            }
            // Without a verdict, it is suspended again at the next poll.
            if verdict.is_ok() {
                growth.forget();
            }
        }
        headroom_mb << 20
    }

    /// Returns None if the shortage is over. Otherwise this instance must lose a job, and the
    /// others stay suspended for as long as the result lives.
    async fn choose_victim(&self, grower: usize) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        let evict_until = Instant::now() + EVICTION_LIMIT;
        loop {
            let enforcing = self.host_memory.enforcing.lock().await;
            // More than the margin, or the next shortage would follow at once.
            let _ = timeout_at(evict_until, self.free_memory(margin_mb() + margin_mb() / 4)).await;
            if self.free_memory_mb().unwrap_or(u64::MAX) > margin_mb() {
                return None;
            }
            // Other growing instances may be about to join the list.
            sleep(STEP).await;
            let growers = self.host_memory.growers.lock().clone();
            if growers.into_iter().max_by_key(|&(_, grown)| grown).is_some_and(|it| it.0 == grower)
            {
                return Some(enforcing);
            }
        }
    }

    async fn kill_for_host(&self, meter: &Meter, channel: &Channel, growth: &Growth) {
        let is_critical = self.recent_free_mb() < margin_mb() / 2;
        let pressure = if is_critical { Pressure::Runaway } else { Pressure::Fresh };
        let before = meter.memory_bytes();
        // Before the kill, since the job's result can come before the answer to this.
        growth.killed.store(true, Ordering::SeqCst);
        let killed = matches!(channel.ask(&AgentRequest::FreeMemory { pressure }).await, Ok(true));
        let began = Instant::now();
        while killed && began.elapsed() < SETTLE && self.recent_free_mb() <= margin_mb() {
            if meter.memory_bytes() > before + 4 * GROWTH_BYTES {
                break;
            }
            sleep(READING_MAX_AGE).await;
        }
    }

    /// Cached, because many instances poll every few milliseconds.
    fn recent_free_mb(&self) -> u64 {
        let mut reading = self.host_memory.reading.lock();
        let recent = reading.filter(|(_, at)| at.elapsed() < READING_MAX_AGE);
        let read = || (self.free_memory_mb().unwrap_or(u64::MAX >> 20), Instant::now());
        reading.insert(recent.unwrap_or_else(read)).0
    }
}
