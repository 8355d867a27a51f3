//! Grows and shrinks the disk pool.
//!
//! Its file has real blocks from end to end, so no write that btrfs has accepted can fail for want
//! of space on the host. A guest is told what is free in the pool, and programs such as apt believe
//! that. So the pool has room for all that any one sandbox may write, as far as the host can spare
//! it.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use super::pool::{Claim, DiskPool, Mounted};

const MIB: u64 = 1 << 20;
pub const MIN_BYTES: u64 = 256 * MIB;
/// Kept free beyond the largest limit, for metadata and for the other sandboxes.
const MARGIN: u64 = 1024 * MIB;
const MOST_FREE: u64 = 16 * 1024 * MIB;
/// What the pool leaves to the host, for checkpoints and records.
const LEFT_TO_HOST: u64 = 384 * MIB;
/// It is not resized by less, and counts as full with less free.
const STEP: u64 = 32 * MIB;
/// A limit counts for this long after its sandbox has gone, so that the next need not wait.
const DEMAND_LIFETIME: Duration = Duration::from_secs(60);
const SHRINK_RETRY: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(1);
const INTERVAL_IF_SHORT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Sizing {
    /// Locked during a resize.
    state: Mutex<State>,
    /// The space of some deleted subvolumes may not have come back yet.
    pub has_deletions: AtomicBool,
    is_full: AtomicBool,
    /// Something has been written that should not wait for the next regular commit.
    pub needs_commit: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The largest recent limit, and when a sandbox last had it.
    demand: Option<(u64, Instant)>,
    shrink_failed_at: Option<Instant>,
}

impl DiskPool {
    pub fn is_full(&self) -> bool {
        self.sizing.is_full.load(Ordering::Relaxed)
    }

    /// Resizes it if that is due, and returns how long the next look can wait. Blocks.
    pub fn balance(&self) -> Result<Duration> {
        let mut state = self.sizing.state.lock();
        let Some(mounted) = self.if_mounted() else { return Ok(INTERVAL) };
        let (wanted, target) = self.wanted_and_target(&mounted, &mut state)?;
        let needs_space =
            self.sizing.has_deletions.swap(false, Ordering::Relaxed) && target < wanted;
        if self.sizing.needs_commit.swap(false, Ordering::Relaxed) || needs_space {
            mounted.btrfs.sync()?;
        }
        let grown = mounted.grow(target);
        if state.shrink_failed_at.is_none_or(|at| at.elapsed() > SHRINK_RETRY) {
            state.shrink_failed_at = mounted.shrink(target).err().map(|_| Instant::now());
        }
        let free = mounted.btrfs.size_and_free()?.1;
        self.sizing.is_full.store(free < 2 * STEP, Ordering::Relaxed);
        grown.map(|()| if target < wanted.min(2 * MARGIN) { INTERVAL_IF_SHORT } else { INTERVAL })
    }

    /// Makes room for an instance with this limit, if that can be done at once. Blocks.
    pub(super) fn provide_for(&self, name: &str, limit_bytes: u64) {
        let raise = |claim: &mut Claim| claim.limit_bytes = claim.limit_bytes.max(limit_bytes);
        self.in_use.lock().get_mut(name).into_iter().for_each(raise);
        let state = self.sizing.state.try_lock_for(INTERVAL);
        if let Some((mut state, mounted)) = state.zip(self.if_mounted()) {
            let target = self.wanted_and_target(&mounted, &mut state);
            let _tried_again_soon = target.and_then(|(_, target)| mounted.grow(target));
        }
    }

    /// The free space that sandboxes could use, and what the pool should have.
    fn wanted_and_target(&self, mounted: &Mounted, state: &mut State) -> Result<(u64, u64)> {
        let largest =
            self.in_use.lock().values().map(|it| it.limit_bytes).max().unwrap_or_default();
        state.demand.take_if(|(limit, at)| *limit <= largest || at.elapsed() > DEMAND_LIFETIME);
        let (limit, _) = *state.demand.get_or_insert((largest, Instant::now()));
        let (wanted, free) = ((limit + MARGIN).min(MOST_FREE), mounted.btrfs.size_and_free()?.1);
        Ok((wanted, target(wanted, free, self.host.free_mb()? << 20)))
    }
}

impl Sizing {
    pub fn shrink_to_fit(&self, mounted: &Mounted) -> Result<()> {
        let _no_other_resize = self.state.lock();
        mounted.btrfs.sync()?;
        let _only_a_courtesy = mounted.shrink(4 * STEP);
        Ok(())
    }
}

impl Mounted {
    /// Brings the free space up to `target`, if it is well short of that.
    fn grow(&self, target: u64) -> Result<()> {
        let (size, free) = self.btrfs.size_and_free()?;
        let lacking = target.saturating_sub(free);
        if lacking < (target / 8).clamp(STEP, MARGIN / 2) {
            return Ok(());
        }
        let (length, size) = (self.file.metadata()?.len(), (size + lacking) / MIB * MIB);
        if size > length {
            allocate(&self.file, length..size).inspect_err(|_| drop(self.file.set_len(length)))?;
        }
        self.file.sync_all()?;
        self.device.update_capacity()?;
        Ok(self.btrfs.resize(size)?)
    }

    /// Brings the free space down to `target`, if it is well above that.
    fn shrink(&self, target: u64) -> Result<()> {
        let (size, free) = self.btrfs.size_and_free()?;
        let excess = free.saturating_sub(target).min(size.saturating_sub(MIN_BYTES));
        if excess < (target / 4).max(2 * STEP) {
            return Ok(());
        }
        // btrfs gives out space in large pieces, so not all that is free can be cut off.
        let resize = |cut: u64| {
            let size = (size - cut) / MIB * MIB;
            self.btrfs.resize(size).map(|()| size)
        };
        let size =
            resize(excess).or_else(|_| resize(excess / 2)).or_else(|_| resize(excess / 4))?;
        self.btrfs.sync()?;
        self.file.set_len(size)?;
        Ok(self.device.update_capacity()?)
    }
}

/// Gives this part of the file real blocks. XFS wants that much free even if it has them already.
pub fn allocate(file: &File, part: Range<u64>) -> Result<()> {
    Ok(fallocate(file, FallocateFlags::empty(), part.start, part.end - part.start)?)
}

/// The pool takes no more than half of what is free, in it and on the host together.
fn target(wanted: u64, free: u64, free_on_host: u64) -> u64 {
    wanted.min((free + free_on_host).saturating_sub(LEFT_TO_HOST) / 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guests_can_have_nearly_all_of_the_hosts_disk_but_never_the_last_of_it() {
        let (mut on_host, mut written) = (50_000 * MIB, 0);
        while let step @ STEP.. = target(MOST_FREE, 0, on_host) {
            (on_host, written) = (on_host - step, written + step);
        }
        assert!(on_host >= LEFT_TO_HOST && written > 49_500 * MIB, "{on_host} {written}");
    }

    #[test]
    fn a_host_that_is_full_gets_most_of_the_pools_free_space() {
        assert!(target(MOST_FREE, 10_000 * MIB, 0) < 5000 * MIB);
    }
}
