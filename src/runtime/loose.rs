//! Keeps track of an instance that has no cgroup, as an ordinary user's may not.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::places::Places;
use super::process::{self, Process};
use crate::procfs;

const KILL_LIMIT: Duration = Duration::from_secs(20);

/// gVisor's kernel and its file proxy, which were given the instance's id and hold its log open.
/// The rest live in the kernel's PID namespace, and die with it.
pub fn members(places: &Places) -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.map(Pid::from_raw).filter(|&pid| is_member(pid, places)).collect()
}

pub fn kill(places: &Places) -> Result<()> {
    let deadline = Instant::now() + KILL_LIMIT;
    let open = |pid| Process::open(pid).ok().filter(|_| is_member(pid, places));
    let members: Vec<Process> = members(places).into_iter().filter_map(open).collect();
    members.iter().for_each(|member| drop(member.signal(Signal::SIGKILL)));
    while !members.iter().all(Process::has_exited) {
        ensure!(Instant::now() < deadline, "gVisor does not die");
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

fn is_member(pid: Pid, places: &Places) -> bool {
    let identity = |file: fs::Metadata| (file.dev(), file.ino());
    process::has_argument(pid, &places.name)
        && fs::metadata(places.log()).map(identity).is_ok_and(|log| {
            process::open_files(pid)
                .any(|(link, _)| fs::metadata(link).map(identity).ok() == Some(log))
        })
}

/// What `/proc` tells of an instance's use.
pub struct Gauges {
    sentry: Pid,
    /// The files that hold the guest's memory.
    memory: Vec<File>,
}

impl Gauges {
    pub fn of(sentry: Pid) -> Result<Self> {
        let memory: Vec<File> = process::files_named(sentry, "runsc-memory").collect();
        ensure!(!memory.is_empty(), "gVisor has no memory file, so no memory limit would hold");
        Ok(Self { sentry, memory })
    }

    pub fn heap_and_guest_bytes(&self) -> (u64, u64) {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.sentry)).unwrap_or_default();
        let guests = self.memory.iter().flat_map(File::metadata).map(|file| file.blocks() * 512);
        (procfs::bytes(&status, "RssAnon").unwrap_or(0), guests.sum())
    }

    pub fn cpu_seconds(&self) -> f64 {
        let (mut time, mut family) = (Duration::ZERO, vec![self.sentry.to_string()]);
        while let Some(pid) = family.pop() {
            let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
            time += procfs::cpu_time(&stat);
            for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten()
            {
                let children = fs::read_to_string(thread.path().join("children"));
                family.extend(children.unwrap_or_default().split_whitespace().map(String::from));
            }
        }
        time.as_secs_f64()
    }
}
