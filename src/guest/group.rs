//! Process trees, tracked by the guest's own cgroups.
//!
//! A process can leave its parent, group and session, but not its cgroup: the hierarchy is
//! reachable only through a descriptor that the agent holds.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::fcntl::{OFlag, openat};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{Pid, UnlinkatFlags, gettid, unlinkat};

/// The root of the hierarchy.
#[derive(Clone)]
pub struct Groups(Arc<OwnedFd>);

impl Groups {
    pub fn mount() -> io::Result<Self> {
        const AT: &str = "/.cryobox-groups";
        fs::create_dir(AT)?;
        mount(Some("cgroup"), AT, Some("cgroup"), MsFlags::empty(), Some("pids"))?;
        let root = File::open(AT)?;
        umount2(AT, MntFlags::MNT_DETACH)?;
        fs::remove_dir(AT)?;
        Ok(Self(Arc::new(root.into())))
    }

    pub fn create(&self) -> io::Result<Group> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let name = format!("job-{}", NEXT.fetch_add(1, Ordering::Relaxed));
        mkdirat(&self.0, name.as_str(), Mode::S_IRWXU)?;
        Ok(Group { groups: self.clone(), name })
    }

    fn open(&self, path: &str, access: OFlag) -> io::Result<File> {
        Ok(openat(&self.0, path, access | OFlag::O_CLOEXEC, Mode::empty())?.into())
    }

    fn write(&self, path: &str, value: impl ToString) -> io::Result<()> {
        self.open(path, OFlag::O_WRONLY)?.write_all(value.to_string().as_bytes())
    }
}

/// One process tree. Process ids are the agent's, not those that users see.
pub struct Group {
    groups: Groups,
    name: String,
}

impl Group {
    /// Calls `spawn` from inside the group, so that its child is a member from the start.
    pub fn within<T>(&self, spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let thread = gettid();
        self.groups.write(&self.file("tasks"), thread)?;
        let result = spawn();
        self.groups.write("tasks", thread)?;
        result
    }

    /// Moves one process here. Its children stay where they are.
    pub fn adopt(&self, pid: Pid) -> io::Result<()> {
        self.groups.write(&self.file("cgroup.procs"), pid)
    }

    /// The live members, oldest first.
    pub fn members(&self) -> Vec<Pid> {
        let file = self.groups.open(&self.file("cgroup.procs"), OFlag::O_RDONLY);
        let text = file.and_then(io::read_to_string).unwrap_or_default();
        let pids = text.lines().filter_map(|line| line.parse().ok());
        pids.filter(|&pid| pid > 1).map(Pid::from_raw).collect()
    }

    /// Whether the process that users know as `pid` is a member.
    pub fn has_user_pid(&self, pid: u32) -> bool {
        let text = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        text.lines().any(|line| line.rsplit('/').next() == Some(&self.name))
    }

    /// Signals parents before their children, so that none goes on to its next command.
    pub fn signal(&self, signal: Signal, except: Option<Pid>) {
        for pid in self.members().into_iter().filter(|&pid| Some(pid) != except) {
            let _ = kill(pid, signal);
        }
    }

    /// Kills every member, and forbids forks for good so that a fork loop cannot outrun it.
    pub fn kill(&self) {
        let _ = self.groups.write(&self.file("pids.max"), 0);
        self.signal(Signal::SIGKILL, None);
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.name)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = unlinkat(&self.groups.0, self.name.as_str(), UnlinkatFlags::RemoveDir);
    }
}
