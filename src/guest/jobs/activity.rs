//! Measures what the live jobs do, by which the daemon tells an idle server from work.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use super::Jobs;
use super::servers::Listeners;
use crate::procfs::cpu_time;
use crate::wire::Activity;

impl Jobs {
    pub fn activity(&self) -> Activity {
        let (mut time, mut fingerprint) = (Duration::ZERO, DefaultHasher::new());
        let live = || self.table.0.iter().filter(|job| job.is_live());
        for group in live().filter_map(|job| job.group.as_ref()) {
            for pid in group.members() {
                let io = group.proc_file(pid, "io").unwrap_or_default();
                (pid, io.lines().find(|line| line.starts_with("wchar"))).hash(&mut fingerprint);
                time += cpu_time(&group.proc_file(pid, "stat").unwrap_or_default());
            }
        }
        let listeners = Listeners::now();
        Activity {
            cpu_ms: time.as_millis() as u64,
            fingerprint: fingerprint.finish(),
            bounded: live().any(|job| job.is_bounded()),
            only_servers: live()
                .all(|job| job.group.as_ref().is_some_and(|group| listeners.is_server(group))),
        }
    }
}
