//! Finds, measures and kills an instance's processes through `/proc`, for a rootless daemon that
//! has no cgroup.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use procfs::process::Process;

use super::paths::InstancePaths;
use super::process;
use crate::util::pidfd::Pidfd;
use crate::util::proc::cpu_time;

const KILL_TIMEOUT: Duration = Duration::from_secs(20);

/// The sentry and the gofer, which were given the instance's id and hold its log open. The rest
/// live in the sentry's PID namespace, and die with it.
pub fn members(paths: &InstancePaths) -> Vec<Pid> {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    processes
        .map(|process| Pid::from_raw(process.pid))
        .filter(|&pid| is_member(pid, paths))
        .collect()
}

pub fn kill(paths: &InstancePaths) -> Result<()> {
    let deadline = Instant::now() + KILL_TIMEOUT;
    let open = |pid| Pidfd::open(pid).ok().filter(|_| is_member(pid, paths));
    let members: Vec<Pidfd> = members(paths).into_iter().filter_map(open).collect();
    members.iter().for_each(|member| drop(member.signal(Signal::SIGKILL)));
    while !members.iter().all(Pidfd::has_exited) {
        ensure!(Instant::now() < deadline, "gVisor does not die");
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

fn is_member(pid: Pid, paths: &InstancePaths) -> bool {
    let identity = |file: fs::Metadata| (file.dev(), file.ino());
    // The gofer of older versions has it only at the end of the bundle's path.
    process::has_argument(pid, |word| word.ends_with(&paths.name))
        && fs::metadata(paths.log()).map(identity).is_ok_and(|log| {
            process::open_files(pid)
                .any(|(link, _)| fs::metadata(link).map(identity).ok() == Some(log))
        })
}

/// What `/proc` tells of an instance's use.
pub struct ProcStats {
    sentry: Pid,
    /// The files that hold the guest's memory.
    memory: Vec<File>,
}

impl ProcStats {
    pub fn of(sentry: Pid) -> Result<Self> {
        let memory: Vec<File> = process::files_named(sentry, "runsc-memory").collect();
        ensure!(!memory.is_empty(), "gVisor has no memory file, so no memory limit would hold");
        Ok(Self { sentry, memory })
    }

    pub fn heap_and_guest_bytes(&self) -> (u64, u64) {
        let status = Process::new(self.sentry.as_raw()).and_then(|sentry| sentry.status());
        let heap_kib = status.ok().and_then(|status| status.rssanon).unwrap_or(0);
        let guests = self.memory.iter().flat_map(File::metadata).map(|file| file.blocks() * 512);
        (heap_kib << 10, guests.sum())
    }

    pub fn cpu_seconds(&self) -> f64 {
        let (mut time, mut family) = (Duration::ZERO, vec![self.sentry.as_raw()]);
        while let Some(pid) = family.pop() {
            let Ok(process) = Process::new(pid) else { continue };
            time += process.stat().as_ref().map(cpu_time).unwrap_or_default();
            let threads = process.tasks().into_iter().flatten().flatten();
            family.extend(threads.flat_map(|it| it.children()).flatten().map(u32::cast_signed));
        }
        time.as_secs_f64()
    }
}
