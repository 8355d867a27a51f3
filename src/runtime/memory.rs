//! The memory that sandboxes can have: the host's, or less where a cgroup above them has a limit,
//! as in a container.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use procfs::{Current, Meminfo};

static ENCLOSING_CGROUPS: OnceLock<Vec<PathBuf>> = OnceLock::new();
/// Those of them that had a limit when last looked at. Reading the others would slow every call
/// that creates a sandbox.
static LIMITING_CGROUPS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

pub struct MemoryInfo {
    pub total_mb: u64,
    pub available_mb: u64,
}

impl MemoryInfo {
    pub fn of_host() -> Result<Self> {
        let cgroups = LIMITING_CGROUPS.lock().clone();
        Ok(Self::of_machine()?.within(&cgroups))
    }

    /// Must be called now and then, since an operator can set a limit at any time.
    pub fn find_limits() {
        let Ok(machine) = Self::of_machine() else { return };
        let is_limiting = |cgroup: &&PathBuf| {
            Self::of_cgroup(cgroup).is_some_and(|it| it.total_mb < machine.total_mb)
        };
        let found =
            ENCLOSING_CGROUPS.get().into_iter().flatten().filter(is_limiting).cloned().collect();
        *LIMITING_CGROUPS.lock() = found;
    }

    fn of_machine() -> Result<Self> {
        let info = Meminfo::current().context("reading /proc/meminfo")?;
        let available = info.mem_available.context("/proc/meminfo has no MemAvailable")?;
        Ok(Self { total_mb: info.mem_total >> 20, available_mb: available >> 20 })
    }

    /// What is left for the host when all sandboxes together are at their cap.
    pub fn reserve_mb(&self) -> u64 {
        (self.total_mb / 10).min(2048)
    }

    /// Names the cgroups that the sandboxes lie under, which stay the same while a daemon runs.
    pub(super) fn count_limits_of(cgroups: Vec<PathBuf>) {
        ENCLOSING_CGROUPS.get_or_init(|| cgroups);
        Self::find_limits();
    }

    fn within(self, cgroups: &[PathBuf]) -> Self {
        let limited = cgroups.iter().filter_map(|it| Self::of_cgroup(it));
        limited.fold(self, |least, next| Self {
            total_mb: least.total_mb.min(next.total_mb),
            available_mb: least.available_mb.min(next.available_mb),
        })
    }

    fn of_cgroup(cgroup: &Path) -> Option<Self> {
        Self::of_v2(cgroup).or_else(|| Self::of_v1(cgroup))
    }

    /// None without a limit. `memory.high` counts as one: sandboxes do not swap, so they stall
    /// there.
    fn of_v2(cgroup: &Path) -> Option<Self> {
        let number = |file| fs::read_to_string(cgroup.join(file)).ok()?.trim().parse::<u64>().ok();
        let limit = ["memory.max", "memory.high"].into_iter().filter_map(number).min()?;
        let stat = fs::read_to_string(cgroup.join("memory.stat")).ok()?;
        let reclaimable = ["active_file", "inactive_file", "slab_reclaimable"];
        let reclaimable = reclaimable.iter().filter_map(|name| figure(&stat, name)).sum();
        Some(Self::from_bytes(limit, number("memory.current")?.saturating_sub(reclaimable)))
    }

    /// The hierarchical limit includes those of the cgroups that a container cannot see. v1's total
    /// use includes kernel caches that it does not tell apart, so the rest is added up instead.
    fn of_v1(cgroup: &Path) -> Option<Self> {
        cgroup.join("memory.limit_in_bytes").exists().then_some(())?;
        let stat = fs::read_to_string(cgroup.join("memory.stat")).ok()?;
        let held = ["total_active_anon", "total_inactive_anon", "total_unevictable"];
        let held = held.iter().filter_map(|name| figure(&stat, name)).sum();
        Some(Self::from_bytes(figure(&stat, "hierarchical_memory_limit")?, held))
    }

    fn from_bytes(limit: u64, held: u64) -> Self {
        Self { total_mb: limit >> 20, available_mb: limit.saturating_sub(held) >> 20 }
    }
}

fn figure(stat: &str, name: &str) -> Option<u64> {
    stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_figure_is_the_least_that_the_host_or_any_v2_cgroup_allows() {
        let folder = tempfile::tempdir().unwrap();
        let bytes = |mb: u64| (mb << 20).to_string();
        let cgroup = |name: &str, max: &str, high: &str, current_mb: u64| {
            let path = folder.path().join(name);
            fs::create_dir(&path).unwrap();
            // Shared memory is part of `file`, and cannot be reclaimed.
            let stat =
                [("file", 500), ("shmem", 200), ("inactive_file", 200), ("active_file", 100)];
            let stat = stat.map(|(name, mb)| format!("{name} {}\n", bytes(mb))).concat();
            for (file, text) in
                [("max", max), ("high", high), ("current", &bytes(current_mb)), ("stat", &stat)]
            {
                fs::write(path.join(format!("memory.{file}")), format!("{text}\n")).unwrap();
            }
            path
        };
        let unlimited = cgroup("unlimited", "max", "max", 600);
        let small = cgroup("small", &bytes(3000), &bytes(1000), 600);
        let crowded = cgroup("crowded", &bytes(4000), "max", 4000);
        let within = |cgroups: &[PathBuf]| {
            let memory = MemoryInfo { total_mb: 8000, available_mb: 900 }.within(cgroups);
            (memory.total_mb, memory.available_mb)
        };
        assert_eq!(within(&[unlimited, folder.path().into()]), (8000, 900));
        assert_eq!(within(std::slice::from_ref(&small)), (1000, 700));
        assert_eq!(within(&[small, crowded]), (1000, 300));
    }
}
