//! Decides whether the host can take a boot or a save. It goes by measured use, because limits are
//! ceilings and most sandboxes use a small part of theirs. Memory is freed by hibernating idle
//! sandboxes, the least recently used first.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Capacity;
use super::budgets::check_budget;
use crate::engine::sandbox::Sandbox;
use crate::engine::sandbox::boot::BootSpec;
use crate::engine::sandbox::lifecycle::RequiredState;
use crate::engine::{Code, Owner, Result};
use crate::runtime::{MemoryInfo, Meter};

use crate::wire::Remedy;

/// With less than this free, a boot would endanger the existing sandboxes.
pub const MIN_FREE_MB: u64 = 256;
/// The disk kept free for the records, when insisting on `MIN_FREE_MB` would cost someone their
/// work.
pub const LAST_DISK_MB: u64 = 32;
/// About what gVisor and the guest agent take by themselves.
const EMPTY_SANDBOX_MB: u64 = 16;
const EVICTION_LIMIT: Duration = Duration::from_secs(40);
const EVICTION_POLL: Duration = Duration::from_millis(10);

/// What an instance needs, with a margin.
#[derive(Clone, Copy)]
pub struct Footprint {
    memory_mb: u64,
    disk_mb: u64,
    /// An owner who is over the disk budget must still be able to get in and free some.
    within_disk_budget: bool,
}

impl Footprint {
    /// Of a new sandbox that the pool has booted already.
    pub const READY: Self =
        Self { memory_mb: MIN_FREE_MB, disk_mb: MIN_FREE_MB, within_disk_budget: true };
    pub fn of_boot(BootSpec { config, checkpoint, .. }: &BootSpec, is_new: bool) -> Self {
        let (memory, disk) =
            checkpoint.as_ref().map_or((0, 0), |it| (it.memory_bytes, it.disk_bytes));
        let disk = if config.runsc.host_storage { 0 } else { disk };
        Self {
            memory_mb: (memory >> 20) + MIN_FREE_MB,
            disk_mb: (disk >> 20) + if is_new { MIN_FREE_MB } else { LAST_DISK_MB },
            within_disk_budget: is_new,
        }
    }
}

/// The disk and the memory, in MiB, that saves in progress may still take.
pub type ReservedForSaves = Arc<Mutex<(u64, u64)>>;

/// One save's share of [`ReservedForSaves`], released on drop.
pub struct SaveReservation {
    total: ReservedForSaves,
    disk_mb: u64,
    memory_mb: u64,
}

impl Drop for SaveReservation {
    fn drop(&mut self) {
        let mut total = self.total.lock();
        *total = (total.0 - self.disk_mb, total.1 - self.memory_mb);
    }
}

impl Capacity {
    /// Ensures that the host, and the owner's budget, can take one more instance now.
    pub(in crate::engine) async fn admit(&self, owner: &Owner, footprint: Footprint) -> Result<()> {
        self.sandboxes.lock().check_open()?;
        check_free_disk(self.runtime.disk.free_mb()?, footprint.disk_mb)?;
        if footprint.within_disk_budget {
            self.check_disk_budget(owner)?;
        }
        let within_budget = || {
            check_budget("memory", self.limits.owner_memory_mb, || {
                let here: u64 = self.usage_of(owner).map(|usage| usage.memory_bytes).sum();
                here + self.usage_elsewhere(owner).memory_bytes
            })
        };
        self.evict_until(Some(owner), within_budget).await?;
        self.free_memory(footprint.memory_mb).await
    }

    /// Refuses at once a batch of new sandboxes that could not all be awake together. Otherwise
    /// the later ones would have the earlier ones hibernate.
    pub(in crate::engine) fn check_batch(
        &self,
        owner: &Owner,
        count: usize,
        bytes_each: u64,
    ) -> Result<()> {
        self.check_count(owner, count)?;
        let each_mb = bytes_each.div_ceil(1 << 20).max(EMPTY_SANDBOX_MB);
        let refusal = |code: Code, room: &str, room_mb: u64| match room_mb / each_mb {
            fit if fit < count as u64 => Err(code.because(format!(
                "{count} sandboxes of {each_mb} MiB each need more memory than {room}, which is \
                 {room_mb} MiB; at most {fit} fit, so ask for fewer at a time"
            ))),
            _ => Ok(()),
        };
        let (idle, busy): (Vec<_>, _) =
            self.sandboxes.active().into_iter().partition(|sandbox| sandbox.status().idle);
        let bytes = |sandbox: &Arc<Sandbox>| sandbox.meter().map_or(0, |it| it.memory_bytes());
        if let Some(budget_mb) = self.limits.owner_memory_mb {
            let held: u64 = busy.iter().filter(|it| it.owner == *owner).map(bytes).sum();
            let left_mb =
                budget_mb.saturating_sub((held + self.usage_elsewhere(owner).memory_bytes) >> 20);
            refusal(Code::LimitExceeded, "your budget has room for", left_mb)?;
        }
        let mut room_mb = self.free_memory_mb()?;
        let needed_mb = count as u64 * each_mb + MIN_FREE_MB;
        // Measuring every sandbox is slow, and seldom needed.
        if room_mb < needed_mb {
            let idle: u64 = idle.iter().map(bytes).sum();
            room_mb += (idle + self.pool.memory_bytes()) >> 20;
        }
        refusal(Code::Unavailable, "the host can free", room_mb.saturating_sub(MIN_FREE_MB))
    }

    /// Hibernates idle sandboxes until there is this much memory for others.
    pub(in crate::engine) async fn free_memory(&self, wanted_mb: u64) -> Result<()> {
        self.free_until(|| check_free_memory(self.free_memory_mb()?, wanted_mb)).await
    }

    /// Hibernates idle sandboxes until the host's own programs have this much.
    pub(in crate::engine) async fn free_host_memory(&self, wanted_mb: u64) -> Result<()> {
        self.free_until(|| check_free_memory(MemoryInfo::of_host()?.available_mb, wanted_mb)).await
    }

    async fn free_until(&self, enough: impl Fn() -> Result<()>) -> Result<()> {
        if enough().is_ok() {
            return Ok(());
        }
        self.pool.empty().await;
        self.evict_until(None, enough).await
    }

    /// Fails if the save cannot be done now, before anything is paused or cut for it.
    pub(in crate::engine) fn reserve_for_save(
        &self,
        sandbox: &Sandbox,
        meter: &Meter,
        last_chance: bool,
    ) -> Result<SaveReservation> {
        if sandbox.rescues.any() {
            return Err(Code::Unavailable.because("its files are being rescued; try again later"));
        }
        self.reserve_to_save(meter, last_chance)
    }

    /// The same for an instance that is no sandbox's.
    pub(in crate::engine) fn reserve_to_save(
        &self,
        meter: &Meter,
        last_chance: bool,
    ) -> Result<SaveReservation> {
        let (disk_mb, memory_mb) = (meter.checkpoint_bytes() >> 20, meter.bytes_to_save() >> 20);
        let (free_disk, free_memory) = (self.runtime.disk.free_mb()?, self.free_memory_mb()?);
        let kept_mb = if last_chance { LAST_DISK_MB } else { MIN_FREE_MB };
        let mut total = self.reserved_for_saves.lock();
        check_free_disk(free_disk.saturating_sub(total.0), disk_mb + kept_mb)?;
        check_free_memory(free_memory.saturating_sub(total.1), memory_mb)?;
        *total = (total.0 + disk_mb, total.1 + memory_mb);
        Ok(SaveReservation { total: self.reserved_for_saves.clone(), disk_mb, memory_mb })
    }

    async fn evict_until(
        &self,
        owner: Option<&Owner>,
        check: impl Fn() -> Result<()>,
    ) -> Result<()> {
        if check().is_ok() {
            return Ok(());
        }
        let evict = async {
            let _one_at_a_time = self.evicting.lock().await;
            while check().is_err() {
                let mut sandboxes = self.sandboxes.active();
                sandboxes.retain(|sandbox| owner.is_none_or(|owner| sandbox.owner == *owner));
                if sandboxes.iter().any(|sandbox| sandbox.status().hibernating) {
                    tokio::time::sleep(EVICTION_POLL).await;
                    continue;
                }
                let idle = sandboxes.iter().filter(|sandbox| sandbox.status().idle);
                let Some(oldest) = idle.min_by_key(|it| it.record().last_used) else { return };
                // Its task refuses if a request has come in the meantime, and logs a failure.
                if oldest.hibernate(RequiredState::HibernatedIfIdle).await.is_err() {
                    tokio::time::sleep(EVICTION_POLL).await;
                }
            }
        };
        let _ = tokio::time::timeout(EVICTION_LIMIT, evict).await;
        check()
    }
}

fn check_free_disk(free_mb: u64, needed_mb: u64) -> Result<()> {
    if free_mb < needed_mb {
        let message =
            format!("the host has only {free_mb} MiB of disk free, and this needs {needed_mb}");
        return Err(Code::Unavailable.because(message).with(Remedy::FreeHostDisk));
    }
    Ok(())
}

fn check_free_memory(free_mb: u64, needed_mb: u64) -> Result<()> {
    if free_mb < needed_mb {
        return Err(Code::Unavailable.because(format!(
            "the host has only {free_mb} MiB of memory free, and this needs {needed_mb}; end a \
             sandbox, or try again later"
        )));
    }
    Ok(())
}
