//! Host processes: waiting for our children, and looking at gVisor's.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::{Mutex, MutexGuard, RwLock};
use procfs::process::Process;
use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

type Waiting = HashMap<i32, oneshot::Sender<ExitStatus>>;

/// Waits for every child of the daemon, so nothing else in the daemon may.
///
/// runsc leaves a sandbox's processes as orphans. The daemon adopts them, since on a host whose
/// init reaps slowly or not at all they would linger as zombies.
#[derive(Clone, Default)]
pub struct Reaper {
    waiting: Arc<Mutex<Waiting>>,
    /// Shared by all who are starting a child, which must not be reaped before it is listed.
    spawning: Arc<RwLock<()>>,
}

/// A command whose process does not outlive the daemon. Starting it copies the daemon's page
/// tables, so a boot avoids it: our own helper calls [`die_with`] instead.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let (mut command, daemon) = (Command::new(program), Pid::this());
    // SAFETY: the closure makes only system calls, which is safe between fork and exec.
    unsafe { command.pre_exec(move || die_with(daemon)) };
    command
}

/// A child that outlived a crash could go on making what the next daemon has just removed.
pub fn die_with(daemon: Pid) -> io::Result<()> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    if Pid::parent() == daemon { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
}

impl Reaper {
    pub fn start() -> io::Result<Self> {
        nix::sys::prctl::set_child_subreaper(true)?;
        let mut exits = signal(SignalKind::child())?;
        let reaper = Self::default();
        let background = reaper.clone();
        tokio::spawn(async move {
            while exits.recv().await.is_some() {
                background.reap();
            }
        });
        Ok(reaper)
    }

    /// Runs a command to its end, or kills it at the limit.
    pub async fn run(&self, mut command: Command, limit: Duration) -> io::Result<ExitStatus> {
        let (sender, mut exit) = oneshot::channel();
        let pid = {
            let _spawning = self.spawning.read();
            let pid = command.spawn()?.id() as i32;
            self.waiting().insert(pid, sender);
            pid
        };
        drop(command);
        if let Ok(status) = tokio::time::timeout(limit, &mut exit).await {
            return status.map_err(io::Error::other);
        }
        // While the pid is in the table it has not been reaped, and so has not been reused.
        if self.waiting().contains_key(&pid) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        Err(io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {} s", limit.as_secs())))
    }

    fn reap(&self) {
        let _none_is_spawning = self.spawning.write();
        let mut waiting = self.waiting();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if let Some(waiter) = waiting.remove(&pid.as_raw_pid()) {
                let _ = waiter.send(ExitStatus::from_raw(status.as_raw()));
            }
        }
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock()
    }
}

/// `/proc` lists a process's threads in the order of their start.
pub fn second_thread(pid: Pid) -> Option<Pid> {
    let entry = fs::read_dir(format!("/proc/{pid}/task")).ok()?.nth(1)?.ok()?;
    Some(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// Continues all of a stopped process, and has only this thread of it handle the signal.
pub fn continue_through(pid: Pid, thread: Pid) -> nix::Result<()> {
    // SAFETY: the call takes only numbers.
    let sent =
        unsafe { libc::syscall(libc::SYS_tgkill, pid.as_raw(), thread.as_raw(), libc::SIGCONT) };
    nix::errno::Errno::result(sent).map(drop)
}

pub fn has_argument(pid: Pid, is_it: impl Fn(&str) -> bool) -> bool {
    let words = Process::new(pid.as_raw()).and_then(|process| process.cmdline());
    words.is_ok_and(|words| words.iter().any(|word| is_it(word)))
}

/// For each descriptor of a process, its link in `/proc` and the name of its file.
pub fn open_files(pid: Pid) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    links.filter_map(|link| Some((link.path(), fs::read_link(link.path()).ok()?)))
}

/// The open files of a process that have `part` in their names, opened with `O_PATH`.
pub fn files_named(pid: Pid, part: &str) -> impl Iterator<Item = File> {
    let named = open_files(pid).filter(move |(_, file)| file.to_string_lossy().contains(part));
    named.filter_map(|(link, _)| {
        File::options().read(true).custom_flags(libc::O_PATH).open(link).ok()
    })
}
