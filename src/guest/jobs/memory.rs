//! Chooses what dies when the sandbox is over its memory limit.
//!
//! The blame goes to whatever has grown most since the last job started, so that a command which
//! runs away does not cost an idle interpreter its variables. A whole job is killed at once:
//! killing its biggest process only makes room for its others.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Jobs;
use crate::guest::cgroup::Cgroup;
use crate::guest::clock;
use crate::wire::{Pressure, Status};

/// 16 MiB. Killing less than this frees nothing worth having, and would stop even an `rm`.
const SIGNIFICANT_PAGES: u64 = 4096;
/// Keeps the cost of measuring off calls that come in quick succession.
const REMEASURE_AFTER: Duration = Duration::from_millis(250);
/// gVisor gives a process's memory back only after it has gone, and on a busy host well after.
const RELEASE_TIME: Duration = Duration::from_millis(1500);

/// The size of each process tree, by its cgroup's name, as of a job's start.
#[derive(Default)]
pub struct MemoryBaseline {
    pages: HashMap<String, u64>,
    taken: Option<Instant>,
    /// No job has run since.
    is_current: bool,
}

impl Jobs {
    /// For a job that is about to start.
    pub(super) fn update_memory_baseline(&mut self) {
        if self.is_measuring_due() {
            self.measure_memory();
        }
        self.baseline.is_current = false;
    }

    /// Spares the next job from waiting for that.
    pub fn measure_memory_if_idle(&mut self) {
        if self.is_measuring_due() && !self.is_busy() {
            self.measure_memory();
            self.baseline.is_current = true;
        }
    }

    fn is_measuring_due(&self) -> bool {
        let is_old = || self.baseline.taken.is_none_or(|at| clock::since(at) >= REMEASURE_AFTER);
        !self.baseline.is_current && is_old() || self.has_unmeasured_interpreter()
    }

    fn measure_memory(&mut self) {
        let pages = self.cgroups().map(|it| (it.name().into(), it.resident_pages())).collect();
        self.baseline = MemoryBaseline { pages, taken: Some(clock::now()), is_current: false };
    }

    /// Kills the process tree that is to blame. Returns whether memory is on its way back.
    pub fn free_memory(&mut self, pressure: Pressure) -> bool {
        if self.table.0.iter().any(|job| job.is_dying_of(Status::OutOfMemory)) {
            return true;
        }
        if self.has_unused_interpreter() {
            self.discard_prestarted();
            self.discarded_for_memory = Some(clock::now());
            return true;
        }
        let is_releasing =
            self.discarded_for_memory.is_some_and(|at| clock::since(at) < RELEASE_TIME);
        if is_releasing && matches!(pressure, Pressure::Fresh) {
            return false;
        }
        let blame = |cgroup: &Arc<Cgroup>| {
            let pages = cgroup.resident_pages();
            let growth =
                pages.saturating_sub(self.baseline.pages.get(cgroup.name()).copied().unwrap_or(0));
            let rank = match pressure {
                Pressure::Fresh | Pressure::Lasting if growth >= SIGNIFICANT_PAGES => {
                    (growth, pages)
                }
                Pressure::Lasting if pages >= SIGNIFICANT_PAGES => (0, pages),
                Pressure::Runaway if pages > 0 => (growth, pages),
                _ => return None,
            };
            Some((rank, cgroup.clone()))
        };
        let Some((_, victim)) = self.cgroups().filter_map(blame).max_by_key(|&(rank, _)| rank)
        else {
            return false;
        };
        let is_victim = |cgroup: Option<&Arc<Cgroup>>| {
            cgroup.is_some_and(|cgroup| Arc::ptr_eq(cgroup, &victim))
        };
        if let Some(session) =
            self.sessions.values_mut().find(|session| is_victim(session.cgroup()))
        {
            session.kill_for_memory(&mut self.table);
        } else if let Some(job) = self.table.0.iter_mut().find(|job| is_victim(job.cgroup.as_ref()))
        {
            if job.is_done() {
                job.notes.push(
                    "the processes that this job left behind were killed, because the \
                 sandbox ran out of memory"
                        .into(),
                );
            }
            job.kill(Status::OutOfMemory);
        }
        victim.kill();
        true
    }

    fn has_unmeasured_interpreter(&self) -> bool {
        let mut cgroups = self.sessions.values().filter_map(|session| session.cgroup());
        cgroups.any(|cgroup| !self.baseline.pages.contains_key(cgroup.name()))
    }

    /// A running cell's cgroup comes twice: as the job's, and as its interpreter's.
    fn cgroups(&self) -> impl Iterator<Item = &Arc<Cgroup>> {
        let jobs = self.table.0.iter().filter_map(|job| job.cgroup.as_ref());
        jobs.chain(self.sessions.values().filter_map(|session| session.cgroup()))
    }
}
