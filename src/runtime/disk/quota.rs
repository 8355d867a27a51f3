//! Holds a subvolume to its limit.
//!
//! btrfs's full quota groups would count just what we want, but deleting a snapshot then stalls the
//! pool for a second or more for each 50,000 files. Its simple quotas cost nothing, but count all
//! that a subvolume has written and that any snapshot still has, and nothing that it has inherited.
//!
//! So the kernel enforces a simple quota, and this moves that by the difference. It finds the
//! difference by counting the subvolume's extents, now and then while the files change.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::pool::Mounted;
use super::{btrfs, extents};

/// Counting takes one part in this many of the time, or in the second if the disk is nearly full.
const REST: u32 = 20;
const REST_IF_TIGHT: u32 = 2;
/// A deleted file that is closed later frees its space with no sign.
const MAX_AGE_IF_TIGHT: Duration = Duration::from_secs(1);

const NEGLIGIBLE_BYTES: u64 = 4 << 20;

pub struct Quota {
    mounted: Arc<Mounted>,
    subvolume: File,
    pub id: u64,
    limit: AtomicU64,
    /// What the subvolume holds, less what the kernel counts.
    difference: AtomicI64,
    /// What the kernel counted when that was found.
    counted: AtomicU64,
    /// Locked while the kernel's limit is worked out and set.
    last_count: Mutex<Count>,
}

struct Count {
    /// When the files had last changed.
    changed_at: Option<(u64, u32)>,
    /// A change may have been under way, so one more count is due.
    is_settled: bool,
    ended: Instant,
    took: Duration,
}

impl Quota {
    /// `inherited` is what a new subvolume holds. Any other is counted. Blocks, as do all that can
    /// fail.
    pub fn open(
        mounted: Arc<Mounted>,
        name: &str,
        limit: u64,
        inherited: Option<u64>,
    ) -> Result<Self> {
        let subvolume =
            File::open(mounted.btrfs.path(name)).context("finding the sandbox's disk")?;
        let (id, changed_at) = btrfs::id_and_change_time(&subvolume)?;
        let count = Count {
            changed_at: Some(changed_at),
            is_settled: true,
            ended: Instant::now(),
            took: Duration::ZERO,
        };
        let difference = (inherited.unwrap_or_default() as i64).into();
        let quota = Self {
            mounted,
            subvolume,
            id,
            limit: limit.into(),
            difference,
            counted: 0.into(),
            last_count: count.into(),
        };
        if inherited.is_none() {
            quota.count(&mut quota.last_count.lock())?;
        }
        Ok(quota)
    }

    /// After a deletion, this can be too high until [`Self::refresh`].
    pub fn used_bytes(&self) -> u64 {
        let counted = self.mounted.btrfs.figure(self.id, "referenced") + self.unwritten_bytes();
        counted.saturating_add_signed(self.difference.load(Relaxed))
    }

    pub fn unwritten_bytes(&self) -> u64 {
        self.mounted.btrfs.figure(self.id, "rsv_data")
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    /// Whether a guest could soon reach its limit, so that a stale count would matter.
    pub fn is_tight(&self) -> bool {
        self.used_bytes() > self.limit() / 4 * 3
    }

    /// Whether the count may be too low. That is so after a snapshot has gone which had the last
    /// reference to data that this subvolume wrote.
    pub fn is_doubtful(&self) -> bool {
        self.mounted.btrfs.figure(self.id, "referenced") + NEGLIGIBLE_BYTES
            < self.counted.load(Relaxed)
    }

    pub fn set_limit(&self, limit: u64) -> Result<()> {
        self.limit.store(limit, Relaxed);
        self.allow(0)
    }

    /// Lets the subvolume exceed its limit by this much, until the next count or change of limit.
    pub fn allow(&self, slack: u64) -> Result<()> {
        let _no_count = self.last_count.lock();
        self.enforce(slack)
    }

    /// Lets the daemon itself write this much, although the guest may have used all of its limit.
    pub fn with_room<T>(&self, bytes: u64, write: impl FnOnce() -> Result<T>) -> Result<T> {
        let _no_count = self.last_count.lock();
        self.enforce(self.used_bytes().saturating_sub(self.limit()) + bytes)?;
        let written = write();
        self.enforce(0).and(written)
    }

    /// Counts again if the files have changed. Unless it `is_urgent`, not too soon after the last
    /// time.
    pub fn refresh(&self, is_urgent: bool) -> Result<()> {
        let (mut last, is_tight) = (self.last_count.lock(), self.is_tight());
        let (age, rest) = (last.ended.elapsed(), if is_tight { REST_IF_TIGHT } else { REST });
        let has_changed = last.changed_at != Some(btrfs::id_and_change_time(&self.subvolume)?.1);
        let is_old = is_tight && age > MAX_AGE_IF_TIGHT.max(last.took * REST);
        let is_stale = has_changed || !last.is_settled || is_old;
        if !(is_stale || self.is_doubtful()) || !is_urgent && age < last.took * rest {
            return Ok(());
        }
        let began = Instant::now();
        let enforced = self.count_and_enforce(&mut last, is_tight);
        last.is_settled &= enforced.is_ok();
        (last.ended, last.took) = (Instant::now(), began.elapsed());
        enforced
    }

    fn count_and_enforce(&self, last: &mut Count, is_tight: bool) -> Result<()> {
        let before = self.difference.load(Relaxed);
        self.count(last)?;
        // Until a commit, the kernel too is about to give back the room of a deleted file.
        if is_tight && self.difference.load(Relaxed) + NEGLIGIBLE_BYTES as i64 <= before {
            self.mounted.btrfs.sync()?;
            self.count(last)?;
        }
        self.enforce(0)
    }

    fn count(&self, last: &mut Count) -> Result<()> {
        let (began, btrfs) = (Instant::now(), &self.mounted.btrfs);
        let changed_at = Some(btrfs::id_and_change_time(&self.subvolume)?.1);
        let generation = btrfs.generation()?;
        let counted = btrfs.try_figure(self.id, "referenced")?;
        let unwritten = btrfs.try_figure(self.id, "rsv_data")?;
        let (all, newest) =
            extents::count(&self.subvolume, generation).context("measuring the sandbox's disk")?;
        // Until a transaction commits, the kernel counts its extents as unwritten.
        let held = all - newest.min(unwritten);
        self.difference.store(held as i64 - counted as i64, Relaxed);
        self.counted.store(counted, Relaxed);
        let is_settled = last.changed_at == changed_at && unwritten == 0;
        *last = Count { changed_at, is_settled, ended: Instant::now(), took: began.elapsed() };
        Ok(())
    }

    fn enforce(&self, slack: u64) -> Result<()> {
        let for_kernel =
            (self.limit() + slack).saturating_add_signed(-self.difference.load(Relaxed));
        let set = self.mounted.btrfs.set_quota(self.id, for_kernel, self.limit());
        set.context("limiting the sandbox's disk")
    }
}
