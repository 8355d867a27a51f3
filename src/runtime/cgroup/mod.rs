//! Host cgroups, v1 or v2: one for each instance, under a parent that caps them all together.

mod tree;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::cpuacct::CpuAcctController;
use cgroups_rs::fs::memory::MemController;
use cgroups_rs::fs::pid::PidController;
use cgroups_rs::fs::{self as cgroupfs, Controller, MaxValue, hierarchies};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::ignore_missing;
use super::spec::GUEST_TASKS;

pub use tree::CgroupTree;

const CONTROLLERS: [&str; 4] = ["cpu", "cpuacct", "memory", "pids"];
const CPU_PERIOD_US: u64 = 100_000;
const KILL_TIMEOUT: Duration = Duration::from_secs(20);
const MIN_KILL_POLL: Duration = Duration::from_millis(2);
const MAX_KILL_POLL: Duration = Duration::from_millis(50);

/// Reaching this limit crashes gVisor, so it lies well beyond what the guest's own limit allows.
const HOST_TASKS: i64 = 16 * GUEST_TASKS as i64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resources {
    pub cpus: f64,
    pub memory_mb: u64,
    pub disk_mb: u64,
}

/// An instance's share of a busy CPU, against the other instances.
#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    Normal,
    /// A tenth of the normal share. With much less, a boot would reach its time limit.
    Low,
}

pub fn version() -> u8 {
    if hierarchies::is_cgroup2_unified_mode() { 2 } else { 1 }
}

/// Each limit is read back, because a controller that is missing can fail without an error.
pub struct Cgroup {
    inner: cgroupfs::Cgroup,
    limits_cpu: bool,
}

impl Cgroup {
    pub fn members(&self) -> Vec<Pid> {
        let members = self.memory().map(Controller::procs).unwrap_or_default();
        // v2 lists a process that has just lost its id as 0, which to `kill` means our own group.
        let pids = members.iter().map(|member| member.pid as i32).filter(|&pid| pid > 0);
        pids.map(Pid::from_raw).collect()
    }

    /// A process with one thread joins by writing 0 to each of these. On v1, moving just a thread
    /// spares the kernel a slow lock.
    pub fn cgroup_procs(&self) -> Vec<PathBuf> {
        let procs_file = if self.inner.v2() { "cgroup.procs" } else { "tasks" };
        self.used_folders().into_iter().map(|folder| folder.join(procs_file)).collect()
    }

    pub fn resize(&self, cpus: f64, memory_mb: u64) -> Result<()> {
        if self.limits_cpu {
            self.limit_cpu(cpus).context("setting the CPU limit")?;
        }
        self.limit_memory(memory_mb).context("setting the memory limit")
    }

    /// Has no effect without the cpu controller.
    pub fn prioritize(&self, priority: Priority) {
        let normal = if self.inner.v2() { 100 } else { 1024 };
        let shares = if priority == Priority::Low { normal / 10 } else { normal };
        let _ = self.inner.controller_of::<CpuController>().map(|cpu| cpu.set_shares(shares));
    }

    pub fn limit_memory(&self, megabytes: u64) -> Result<()> {
        let (memory, bytes) = (self.memory()?, (megabytes << 20) as i64);
        // On v1 the limit with swap may never be the lower of the two. Not every host has one.
        if !self.inner.v2() {
            let _ = memory.set_memswap_limit(-1);
        }
        memory.set_limit(bytes)?;
        let _ = memory.set_memswap_limit(if self.inner.v2() { 0 } else { bytes });
        let file = if self.inner.v2() { "memory.max" } else { "memory.limit_in_bytes" };
        let limit = fs::read_to_string(memory.path().join(file))?;
        ensure!(limit.trim() == bytes.to_string(), "the limit did not take effect");
        Ok(())
    }

    /// Whether the host has killed a member for want of memory.
    pub fn ran_out_of_memory(&self) -> bool {
        let file = if self.inner.v2() { "memory.events" } else { "memory.oom_control" };
        self.sum_counters(file, &["oom_kill"]) > 0
    }

    /// The memory that the kernel cannot reclaim: gVisor's own heap, and the guest's memory, which
    /// counts as shared. The guest's files count as cache.
    pub fn heap_and_guest_bytes(&self) -> (u64, u64) {
        let stat = self.memory_file("memory.stat");
        (sum(&stat, &[if self.inner.v2() { "anon" } else { "rss" }]), sum(&stat, &["shmem"]))
    }

    /// The limit, less the unreclaimable memory of this cgroup and its descendants.
    pub fn free_bytes(&self) -> Option<u64> {
        let (limit, usage, cache) = match self.inner.v2() {
            true => ("memory.max", "memory.current", ["active_file", "inactive_file"]),
            false => (
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                ["total_active_file", "total_inactive_file"],
            ),
        };
        let number = |file| self.memory_file(file).trim().parse::<u64>().ok();
        let held = number(usage)?.saturating_sub(self.sum_counters("memory.stat", &cache));
        Some(number(limit)?.saturating_sub(held))
    }

    pub fn cpu_seconds(&self) -> f64 {
        if self.inner.v2() {
            // The file is there even without the cpu controller.
            return self.sum_counters("cpu.stat", &["usage_usec"]) as f64 / 1e6;
        }
        let cpuacct: Option<&CpuAcctController> = self.inner.controller_of();
        let usage = cpuacct.and_then(|it| fs::read_to_string(it.path().join("cpuacct.usage")).ok());
        usage.and_then(|text| text.trim().parse::<f64>().ok()).unwrap_or_default() / 1e9
    }

    /// Kills the members, waits for them, and removes the cgroup.
    pub fn remove(&self) -> Result<()> {
        let began = Instant::now();
        loop {
            let members = self.members();
            for &member in &members {
                let _ = kill(member, Signal::SIGKILL);
            }
            let is_late = began.elapsed() > KILL_TIMEOUT;
            if members.is_empty() || is_late {
                let removals: Vec<_> = self.folders().map(|it| (it, fs::remove_dir(it))).collect();
                // A cgroup stays busy for a moment after its last process has left the list.
                let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::ResourceBusy;
                if is_late || !removals.iter().any(|it| it.1.as_ref().is_err_and(is_busy)) {
                    return removals.into_iter().try_for_each(|(at, it)| ignore_missing(it, at));
                }
            }
            // On a busy host, looking often would only take CPU from the processes that are dying.
            std::thread::sleep((began.elapsed() / 4).clamp(MIN_KILL_POLL, MAX_KILL_POLL));
        }
    }

    /// cgroups-rs would switch on every controller in every cgroup above, which are not ours.
    fn create(&self) -> Result<()> {
        for folder in self.used_folders() {
            fs::create_dir_all(folder).with_context(|| format!("creating {folder:?}"))?;
            for controller in CONTROLLERS.iter().filter(|_| self.inner.v2()) {
                let _ =
                    fs::write(folder.join("../cgroup.subtree_control"), format!("+{controller}"));
            }
        }
        Ok(())
    }

    /// cgroups-rs would read a dozen files for these, and this is called every few milliseconds.
    fn sum_counters(&self, file: &str, names: &[&str]) -> u64 {
        sum(&self.memory_file(file), names)
    }

    fn memory_file(&self, file: &str) -> String {
        let path = self.memory().ok().map(|memory| memory.path().join(file));
        path.and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default()
    }

    fn memory(&self) -> Result<&MemController> {
        self.inner.controller_of().context("the memory controller is not available")
    }

    fn limit_cpu(&self, cpus: f64) -> Result<()> {
        let cpu: &CpuController =
            self.inner.controller_of().context("the cpu controller is not available")?;
        let quota = (cpus * CPU_PERIOD_US as f64).round() as i64;
        cpu.set_cfs_quota_and_period(Some(quota), Some(CPU_PERIOD_US))?;
        ensure!(cpu.cfs_quota()? == quota, "the limit did not take effect");
        Ok(())
    }

    fn limit_tasks(&self) -> Result<()> {
        let pids: &PidController =
            self.inner.controller_of().context("the pids controller is not available")?;
        pids.set_pid_max(MaxValue::Value(HOST_TASKS))?;
        ensure!(
            pids.get_pid_max()? == MaxValue::Value(HOST_TASKS),
            "the limit did not take effect"
        );
        Ok(())
    }

    /// The cgroup's folder in every hierarchy, whether we use it or not.
    fn folders(&self) -> impl Iterator<Item = &Path> {
        self.inner.subsystems().iter().map(|each| each.to_controller().path())
    }

    fn used_folders(&self) -> Vec<&Path> {
        let subsystems = self.inner.subsystems().iter();
        let used = subsystems.filter(|each| CONTROLLERS.contains(&&*each.controller_name()));
        let mut folders: Vec<_> = used.map(|each| each.to_controller().path()).collect();
        folders.sort();
        folders.dedup();
        folders
    }
}

/// Adds up the named lines of a table of `NAME NUMBER`.
fn sum(table: &str, names: &[&str]) -> u64 {
    let rows = table.lines().filter_map(|line| line.split_once(' '));
    rows.filter(|(name, _)| names.contains(name))
        .filter_map(|(_, number)| number.parse::<u64>().ok())
        .sum()
}
