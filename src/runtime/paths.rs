//! The files and processes that one instance has on the host.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::stat::Mode;
use nix::unistd::Pid;
use tokio::net::unix::pipe;

use super::cgroup::{Cgroup, CgroupTree};
use super::{ignore_missing, proc_tracking, process};

const FIFO_BYTES: i32 = 1 << 20;
const TO_AGENT: &str = "in";
const FROM_AGENT: &str = "out";
const PAUSE_STATE: &str = "stance";

/// The daemon's ends of a guest agent's stdin and stdout.
pub struct Pipes {
    pub to_agent: pipe::Sender,
    pub from_agent: pipe::Receiver,
}

#[derive(Clone)]
pub struct InstancePaths {
    pub name: String,
    /// The bundle. It is created first and removed last, since it is how a later daemon learns of
    /// the rest.
    pub folder: PathBuf,
    /// Shared with the other instances.
    pub run_dir: PathBuf,
}

impl InstancePaths {
    pub fn spec(&self) -> PathBuf {
        self.folder.join("config.json")
    }

    pub fn disk(&self) -> PathBuf {
        self.folder.join("disk")
    }

    pub fn log(&self) -> PathBuf {
        self.folder.join("runsc.log")
    }

    pub fn panic_log(&self) -> PathBuf {
        self.folder.join("panic.log")
    }

    pub fn heap_baseline(&self) -> PathBuf {
        self.folder.join("heap-baseline")
    }

    pub fn writable_mounts(&self) -> PathBuf {
        self.folder.join("mounts.json")
    }

    pub fn pid_file(&self) -> PathBuf {
        self.folder.join("pid")
    }

    /// The pid of the sentry, gVisor's kernel. It may have been reused since.
    pub fn sentry(&self) -> Result<Pid> {
        let pid = fs::read_to_string(self.pid_file())?;
        Ok(Pid::from_raw(pid.trim().parse().context("reading runsc's pid file")?))
    }

    /// gVisor's file proxy.
    pub fn gofer(&self) -> Option<Pid> {
        self.members()
            .into_iter()
            .find(|&member| process::has_argument(member, |word| word == "gofer"))
    }

    pub fn pause_state(&self) -> PathBuf {
        self.run_file(PAUSE_STATE)
    }

    /// None for an instance that has none, or whose folder is gone.
    pub fn cgroup(&self) -> Option<Cgroup> {
        Some(CgroupTree::load_saved(&self.folder)?.load(&self.name))
    }

    pub fn members(&self) -> Vec<Pid> {
        self.cgroup().map_or_else(|| proc_tracking::members(self), |cgroup| cgroup.members())
    }

    pub fn runsc_root(&self) -> PathBuf {
        self.run_dir.join("runsc")
    }

    /// runsc puts the control socket at the first of these whose path is short enough.
    pub fn sockets(&self) -> [PathBuf; 3] {
        [self.runsc_root(), "/var/run".into(), "/tmp".into()]
            .map(|folder| folder.join(format!("runsc-{}.sock", self.name)))
    }

    /// Makes the FIFOs, and returns them as the sandbox's stdin and stdout.
    pub fn make_fifos(&self) -> Result<(File, File)> {
        for path in [TO_AGENT, FROM_AGENT].map(|end| self.run_file(end)) {
            nix::unistd::mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR)
                .with_context(|| format!("creating {path:?}"))?;
        }
        Ok((self.open_fifo(TO_AGENT)?, self.open_fifo(FROM_AGENT)?))
    }

    pub fn pipes(&self) -> Result<Pipes> {
        Ok(Pipes {
            to_agent: pipe::Sender::from_file(self.open_fifo(TO_AGENT)?)?,
            from_agent: pipe::Receiver::from_file(self.open_fifo(FROM_AGENT)?)?,
        })
    }

    /// Whether the guest agent has written something that the daemon has yet to read.
    pub fn has_unread_output(&self) -> Result<bool> {
        Ok(rustix::io::ioctl_fionread(self.open_fifo(FROM_AGENT)?)? > 0)
    }

    pub fn remove_run_files(&self) -> Result<()> {
        let name = &self.name;
        let state = ["state", "lock"]
            .map(|kind| self.runsc_root().join(format!("{name}_sandbox:{name}.{kind}")));
        let ours = [TO_AGENT, FROM_AGENT, PAUSE_STATE].map(|kind| self.run_file(kind));
        let files = state.into_iter().chain(self.sockets()).chain(ours);
        // Outside our own folders, it may be that we can neither find nor remove a socket.
        let files = files.filter(|file| file.symlink_metadata().is_ok());
        let removals: Vec<_> =
            files.map(|file| ignore_missing(fs::remove_file(&file), &file)).collect();
        removals.into_iter().collect()
    }

    pub fn remove_folder(&self) -> Result<()> {
        ignore_missing(fs::remove_dir_all(&self.folder), &self.folder)
    }

    /// Opens it for both reading and writing, so that neither side ever sees an end of file or
    /// SIGPIPE when the other goes away.
    fn open_fifo(&self, end: &str) -> Result<File> {
        let path = self.run_file(end);
        let fifo = File::options().read(true).write(true).open(&path);
        let fifo = fifo.with_context(|| format!("opening {path:?}"))?;
        // A smaller buffer is only slower.
        let _ = fcntl(&fifo, FcntlArg::F_SETPIPE_SZ(FIFO_BYTES));
        Ok(fifo)
    }

    fn run_file(&self, kind: &str) -> PathBuf {
        self.run_dir.join(format!("{}.{kind}", self.name))
    }
}
