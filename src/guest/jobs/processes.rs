//! Commands that a caller knows by their process id, and can come back to.

use std::fs;

use super::Jobs;
use super::job::Job;
use crate::wire::{Process, Status};

impl Jobs {
    /// Those that run, and those whose end no reader has seen.
    pub fn processes(&self) -> Vec<Process> {
        let unread = self.table.0.iter().filter(|job| !job.delivered);
        let process = |job: &Job| {
            let (id, is_running) = (job.id.clone(), job.status() == Status::Running);
            Some(Process { job: id, pid: job.user_pid?, label: job.label.clone()?, is_running })
        };
        unread.filter_map(process).collect()
    }

    /// The id by which users know the process that has just been started for `job`. They have a
    /// namespace of their own, in which only our children have no parent.
    pub(super) fn find_user_pid(&self, job: &Job) -> Option<u32> {
        let names = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.file_name());
        let mut pids: Vec<u32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
        pids.sort_unstable();
        let is_taken =
            |pid| self.table.0.iter().any(|it| !it.is_done() && it.user_pid == Some(pid));
        let is_leader = |&pid: &u32| {
            let read = |name| fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default();
            let (stat, cgroups) = (read("stat"), read("cgroup"));
            let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
            let has_no_parent = after_name.split(|&byte| byte == b' ').nth(2) == Some(b"0");
            // One that is ending already has left its cgroup.
            let is_ending = !String::from_utf8_lossy(&cgroups).contains("/job-") && !is_taken(pid);
            has_no_parent
                && (is_ending || job.cgroup.as_ref().is_some_and(|it| it.has_user_pid(pid)))
        };
        pids.into_iter().rev().filter(|&pid| pid > 1).find(is_leader)
    }
}
