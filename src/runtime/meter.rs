//! Measures an instance's CPU, memory and disk use, and adjusts its hard memory limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::cgroup::{Cgroup, Priority};
use super::disk::LiveDisk;
use super::loading::Loading;
use super::overhead::Overhead;
use super::paths::InstancePaths;
use super::proc_tracking::ProcStats;

use crate::util::pidfd::Pidfd;

/// A kill cannot stop a system call that is under way, and one call can fill 2 GiB of memory. So
/// the host's hard limit lies this far above the user's, which can then be enforced more gently.
const HEADROOM_MB: u64 = 2304;
/// During a save, gVisor's heap grows by up to this many times its size.
const SAVE_FACTOR: u64 = 4;

#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct Usage {
    pub memory_bytes: u64,
    pub cpu_seconds: f64,
    pub disk_bytes: u64,
}

enum UsageSource {
    Cgroup(Cgroup),
    Proc(ProcStats),
}

/// Reading it does not wake a paused instance. It keeps the instance's disk open while it lives.
pub struct Meter {
    source: UsageSource,
    pub disk: LiveDisk,
    pub loading: Loading,
    memory_mb: AtomicU64,
    sentry: Arc<Pidfd>,
    overhead: Mutex<Overhead>,
    extra: Mutex<ExtraHeadroom>,
}

/// What the hard limit has beyond its usual headroom.
#[derive(Clone, Copy, Default, PartialEq)]
struct ExtraHeadroom {
    double_headroom: bool,
    for_overhead_mb: u64,
}

/// While this lives, the guest can get no more memory, even within a system call.
pub struct Suspended<'a>(&'a Pidfd);

impl Drop for Suspended<'_> {
    fn drop(&mut self) {
        let _ = self.0.signal(Signal::SIGCONT);
    }
}

impl Meter {
    pub(super) fn new(
        pid: Pid,
        sentry: Arc<Pidfd>,
        paths: &InstancePaths,
        disk: LiveDisk,
        memory_mb: u64,
        loading: Loading,
    ) -> Result<Self> {
        Ok(Self {
            source: match paths.cgroup() {
                Some(cgroup) => UsageSource::Cgroup(cgroup),
                None => UsageSource::Proc(ProcStats::of(pid)?),
            },
            disk,
            loading,
            memory_mb: memory_mb.into(),
            sentry,
            overhead: Overhead::load_saved(paths.heap_baseline()).into(),
            extra: Mutex::default(),
        })
    }

    /// What counts against the user's limit.
    pub fn memory_bytes(&self) -> u64 {
        let (heap, guest) = self.heap_and_guest_bytes();
        heap + guest - self.overhead.lock().bytes_in(heap)
    }

    /// About the size of a checkpoint's own files.
    pub fn checkpoint_bytes(&self) -> u64 {
        self.memory_bytes()
            + if let LiveDisk::Host(_) = self.disk { 0 } else { self.disk.used_bytes() }
    }

    /// About what a save writes.
    pub fn state_bytes(&self) -> u64 {
        self.memory_bytes() + self.disk.bytes_to_save()
    }

    /// What a save would take beyond what is held now.
    pub fn bytes_to_save(&self) -> u64 {
        let heap = self.heap_and_guest_bytes().0;
        let overhead = self.overhead.lock().bytes_in(heap);
        (SAVE_FACTOR * (heap - overhead)).saturating_sub(overhead)
    }

    /// An estimate. Pages are copied, but gVisor's own objects, of which each file is several, are
    /// encoded one by one.
    pub fn time_to_save(&self) -> Duration {
        const PAGE_BYTES_PER_SECOND: f64 = 500e6;
        const OBJECT_BYTES_PER_SECOND: f64 = 30e6;
        const EMPTY_HEAP_BYTES: u64 = 32 << 20;
        let heap = self.heap_and_guest_bytes().0;
        let objects = heap.saturating_sub(self.overhead_bytes() + EMPTY_HEAP_BYTES) as f64;
        let pages = self.state_bytes() as f64;
        Duration::from_secs_f64(pages / PAGE_BYTES_PER_SECOND + objects / OBJECT_BYTES_PER_SECOND)
    }

    pub(super) fn overhead_bytes(&self) -> u64 {
        self.overhead.lock().bytes_in(self.heap_and_guest_bytes().0)
    }

    pub(super) fn before_save(&self) {
        let baseline = self.heap_and_guest_bytes().0.saturating_sub(self.overhead_bytes());
        self.overhead.lock().begin(baseline);
        self.allow_overhead(SAVE_FACTOR * baseline);
    }

    pub(super) fn after_save(&self) {
        self.overhead.lock().end(self.heap_and_guest_bytes().0);
        self.allow_overhead(self.overhead_bytes());
    }

    /// `saved_bytes` is what counted against the limit at the save.
    pub(super) fn after_restore(&self, saved_bytes: u64) {
        let (heap, guest) = self.heap_and_guest_bytes();
        self.extra.lock().for_overhead_mb = extra_to_restore_mb(saved_bytes);
        self.overhead.lock().begin(saved_bytes.saturating_sub(guest).min(heap));
        self.after_save();
    }

    pub(super) fn after_reclaim(&self) {
        self.allow_overhead(self.overhead_bytes());
        self.overhead.lock().forget_if_negligible();
    }

    /// Stops gVisor's kernel, on which all new memory depends. Only for an instance that runs.
    pub fn suspend(&self) -> Suspended<'_> {
        let _ = self.sentry.signal(Signal::SIGSTOP);
        Suspended(&self.sentry)
    }

    pub fn cpu_seconds(&self) -> f64 {
        match &self.source {
            UsageSource::Cgroup(cgroup) => cgroup.cpu_seconds(),
            UsageSource::Proc(stats) => stats.cpu_seconds(),
        }
    }

    /// The user's memory limit, in bytes.
    pub fn memory_limit(&self) -> u64 {
        self.memory_mb.load(Ordering::SeqCst) << 20
    }

    /// The guest goes on showing the size that it booted with.
    pub fn resize(&self, cpus: f64, memory_mb: u64) -> Result<()> {
        self.memory_mb.store(memory_mb, Ordering::SeqCst);
        let held = self.overhead_bytes();
        let mut extra = self.extra.lock();
        extra.for_overhead_mb = extra_for_overhead_mb(held);
        self.cgroup().map_or(Ok(()), |cgroup| cgroup.resize(cpus, self.hard_limit_mb(*extra)))
    }

    pub fn prioritize(&self, priority: Priority) {
        self.cgroup().inspect(|cgroup| cgroup.prioritize(priority));
    }

    /// Doubles the headroom above the memory limit, or puts it back.
    pub fn set_double_headroom(&self, double_headroom: bool) {
        self.change_extra(|extra| extra.double_headroom = double_headroom);
    }

    /// Whether the host has killed a part of gVisor for want of memory.
    pub fn ran_out_of_memory(&self) -> bool {
        self.cgroup().is_some_and(Cgroup::ran_out_of_memory)
    }

    pub fn usage(&self) -> Usage {
        Usage {
            memory_bytes: self.memory_bytes(),
            cpu_seconds: self.cpu_seconds(),
            disk_bytes: self.disk.used_bytes(),
        }
    }

    fn allow_overhead(&self, bytes: u64) {
        self.change_extra(|extra| extra.for_overhead_mb = extra_for_overhead_mb(bytes));
    }

    fn change_extra(&self, change: impl FnOnce(&mut ExtraHeadroom)) {
        let mut extra = self.extra.lock();
        let before = *extra;
        change(&mut extra);
        let cgroup = self.cgroup().filter(|_| *extra != before);
        if let Some(Err(error)) = cgroup.map(|it| it.limit_memory(self.hard_limit_mb(*extra))) {
            tracing::warn!("cannot move the sandbox's memory limit: {error:#}");
        }
    }

    fn hard_limit_mb(
        &self,
        ExtraHeadroom { double_headroom, for_overhead_mb }: ExtraHeadroom,
    ) -> u64 {
        hard_limit_mb(self.memory_limit() >> 20)
            + u64::from(double_headroom) * HEADROOM_MB
            + for_overhead_mb
    }

    /// Memory that is yet to be read from a checkpoint counts already.
    fn heap_and_guest_bytes(&self) -> (u64, u64) {
        let loading = self.loading.bytes();
        let (heap, guest) = match &self.source {
            UsageSource::Cgroup(cgroup) => cgroup.heap_and_guest_bytes(),
            UsageSource::Proc(stats) => stats.heap_and_guest_bytes(),
        };
        (heap, guest.max(loading))
    }

    fn cgroup(&self) -> Option<&Cgroup> {
        match &self.source {
            UsageSource::Cgroup(cgroup) => Some(cgroup),
            UsageSource::Proc(_) => None,
        }
    }
}

pub fn hard_limit_mb(memory_mb: u64) -> u64 {
    memory_mb + HEADROOM_MB
}

/// What to add to the hard limit while a checkpoint that holds this much is restored.
pub fn extra_to_restore_mb(saved_bytes: u64) -> u64 {
    if saved_bytes >> 20 > HEADROOM_MB / SAVE_FACTOR {
        (SAVE_FACTOR * saved_bytes) >> 20
    } else {
        0
    }
}

/// Zero for a small overhead, which fits in the usual headroom.
fn extra_for_overhead_mb(bytes: u64) -> u64 {
    Some(bytes >> 20).filter(|&megabytes| megabytes > HEADROOM_MB / 8).unwrap_or(0)
}
