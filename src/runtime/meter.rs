//! What an instance uses, and the room that it has.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use nix::unistd::Pid;

use super::backing::Backing;
use super::cgroup::{Cgroup, Priority};
use super::loose::Gauges;
use super::places::Places;
use super::process;

/// A kill cannot stop a system call that is under way, and one call can fill 2 GiB of memory. So
/// the host's hard limit lies this far above the user's, which can then be enforced more gently.
const HEADROOM_MB: u64 = 2304;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub memory_bytes: u64,
    pub cpu_seconds: f64,
    pub disk_bytes: u64,
}

impl Usage {
    /// About the size of a checkpoint.
    pub fn state_bytes(&self) -> u64 {
        self.memory_bytes + self.disk_bytes
    }
}

enum Account {
    Cgroup(Cgroup),
    Loose(Gauges),
}

/// Reading wakes nothing. Holding one keeps the disk alive.
pub struct Meter {
    account: Account,
    /// The file in which gVisor keeps what the guest has written.
    overlay: File,
    pub backing: Option<Backing>,
    memory_mb: AtomicU64,
}

impl Meter {
    pub(super) fn new(sentry: Pid, places: &Places, memory_mb: u64) -> Result<Self> {
        let overlay = process::files_named(sentry, "runsc-filestore").next();
        let overlay = overlay.context("gVisor has no overlay file, so no disk limit would hold")?;
        Ok(Self {
            account: match places.cgroup() {
                Some(cgroup) => Account::Cgroup(cgroup),
                None => Account::Loose(Gauges::of(sentry)?),
            },
            backing: Backing::of(&overlay, places.disk())?,
            overlay,
            memory_mb: memory_mb.into(),
        })
    }

    pub fn memory_bytes(&self) -> u64 {
        match &self.account {
            Account::Cgroup(cgroup) => cgroup.memory_bytes(),
            Account::Loose(gauges) => gauges.memory_bytes(),
        }
    }

    pub fn cpu_seconds(&self) -> f64 {
        match &self.account {
            Account::Cgroup(cgroup) => cgroup.cpu_seconds(),
            Account::Loose(gauges) => gauges.cpu_seconds(),
        }
    }

    /// The user's memory limit, in bytes.
    pub fn memory_limit(&self) -> u64 {
        self.memory_mb.load(Ordering::SeqCst) << 20
    }

    /// The guest goes on showing the size that it booted with.
    pub fn resize(&self, cpus: f64, memory_mb: u64) -> Result<()> {
        self.memory_mb.store(memory_mb, Ordering::SeqCst);
        self.cgroup().map_or(Ok(()), |cgroup| cgroup.resize(cpus, hard_limit_mb(memory_mb)))
    }

    pub fn prioritize(&self, priority: Priority) {
        self.cgroup().inspect(|cgroup| cgroup.prioritize(priority));
    }

    /// Doubles the room above the memory limit, or puts it back.
    pub fn stretch(&self, stretched: bool) {
        let megabytes =
            hard_limit_mb(self.memory_limit() >> 20) + u64::from(stretched) * HEADROOM_MB;
        if let Some(Err(error)) = self.cgroup().map(|cgroup| cgroup.limit_memory(megabytes)) {
            tracing::warn!("cannot move the sandbox's memory limit: {error:#}");
        }
    }

    /// Whether the host has killed a part of gVisor for want of memory.
    pub fn ran_out_of_memory(&self) -> bool {
        self.cgroup().is_some_and(Cgroup::ran_out_of_memory)
    }

    pub fn usage(&self) -> Usage {
        Usage {
            memory_bytes: self.memory_bytes(),
            cpu_seconds: self.cpu_seconds(),
            disk_bytes: self.overlay.metadata().map_or(0, |file| file.blocks() * 512),
        }
    }

    fn cgroup(&self) -> Option<&Cgroup> {
        match &self.account {
            Account::Cgroup(cgroup) => Some(cgroup),
            Account::Loose(_) => None,
        }
    }
}

pub fn hard_limit_mb(memory_mb: u64) -> u64 {
    memory_mb + HEADROOM_MB
}
