//! Measures what the live jobs do, by which the daemon tells an idle server from work.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use super::Jobs;
use super::servers::Listeners;
use crate::util::proc::cpu_time;
use crate::wire::Activity;

impl Jobs {
    pub fn activity(&self) -> Activity {
        let (mut time, mut fingerprint) = (Duration::ZERO, DefaultHasher::new());
        let live = || self.table.0.iter().filter(|job| job.is_live());
        for cgroup in live().filter_map(|job| job.cgroup.as_ref()) {
            for pid in cgroup.members() {
                let io = cgroup.proc_file(pid, "io").unwrap_or_default();
                (pid, io.lines().find(|line| line.starts_with("wchar"))).hash(&mut fingerprint);
                time += cgroup.stat(pid).as_ref().map(cpu_time).unwrap_or_default();
            }
        }
        let listeners = Listeners::now();
        Activity {
            cpu_ms: time.as_millis() as u64,
            fingerprint: fingerprint.finish(),
            bounded: live().any(|job| job.is_bounded()),
            only_servers: live()
                .all(|job| job.cgroup.as_ref().is_some_and(|cgroup| listeners.is_server(cgroup))),
        }
    }
}
