//! Process trees, tracked by the guest's own cgroups.
//!
//! A process can leave its parent, group and session, but not its cgroup: the hierarchy is
//! reachable only through a descriptor that the guest agent holds.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use nix::fcntl::{OFlag, openat, readlinkat};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{Pid, UnlinkatFlags, getpgid, gettid, unlinkat};
use procfs::FromRead;
use procfs::process::Stat;

const MANY_PROCESSES: usize = 32;
/// How many of a process's descriptors are looked at.
const MAX_OPEN_FILES: usize = 1024;

/// The root of the hierarchy.
#[derive(Clone)]
pub struct CgroupRoot {
    root: Arc<OwnedFd>,
    /// The guest agent's own `/proc`, from before it was replaced by the users'.
    proc: Arc<OwnedFd>,
}

impl CgroupRoot {
    pub fn mount() -> io::Result<Self> {
        const AT: &str = "/.cryobox-groups";
        fs::create_dir(AT)?;
        mount(Some("cgroup"), AT, Some("cgroup"), MsFlags::empty(), Some("pids"))?;
        let root = File::open(AT)?;
        umount2(AT, MntFlags::MNT_DETACH)?;
        fs::remove_dir(AT)?;
        Ok(Self { root: Arc::new(root.into()), proc: Arc::new(File::open("/proc")?.into()) })
    }

    pub fn create(&self) -> io::Result<Cgroup> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let name = format!("job-{}", NEXT.fetch_add(1, Ordering::Relaxed));
        mkdirat(&self.root, name.as_str(), Mode::S_IRWXU)?;
        Ok(Cgroup { cgroups: self.clone(), name, list: OnceLock::new() })
    }

    fn open(&self, path: &str, access: OFlag) -> io::Result<File> {
        Ok(openat(&self.root, path, access | OFlag::O_CLOEXEC, Mode::empty())?.into())
    }

    fn write(&self, path: &str, value: impl ToString) -> io::Result<()> {
        self.open(path, OFlag::O_WRONLY)?.write_all(value.to_string().as_bytes())
    }
}

/// One process tree. Process ids are the guest agent's, not those that users see.
pub struct Cgroup {
    cgroups: CgroupRoot,
    name: String,
    /// Kept open, since it is read after every cell.
    list: OnceLock<File>,
}

impl Cgroup {
    /// Calls `spawn` from inside the cgroup, so that its child is a member from the start.
    pub fn within<T>(&self, spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let thread = gettid();
        self.cgroups.write(&self.file("tasks"), thread)?;
        let result = spawn();
        self.cgroups.write("tasks", thread)?;
        result
    }

    /// Moves one process here. Its children stay where they are.
    pub fn adopt(&self, pid: Pid) -> io::Result<()> {
        self.cgroups.write(&self.file("cgroup.procs"), pid)
    }

    /// The live members, oldest first.
    pub fn members(&self) -> Vec<Pid> {
        if self.list.get().is_none() {
            let file = self.cgroups.open(&self.file("cgroup.procs"), OFlag::O_RDONLY);
            let _ = file.map(|file| self.list.set(file));
        }
        let text = self.list.get().and_then(read_small).unwrap_or_default();
        let pids = text.lines().filter_map(|line| line.parse().ok());
        pids.filter(|&pid| pid > 1).map(Pid::from_raw).collect()
    }

    /// Unique among all cgroups that this guest has had.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The pages that the members have in memory, with shared ones counted for each.
    pub fn resident_pages(&self) -> u64 {
        let pages = |pid| self.proc_file(pid, "statm")?.split(' ').nth(1)?.parse::<u64>().ok();
        self.members().into_iter().filter_map(pages).sum()
    }

    pub fn stat(&self, pid: Pid) -> Option<Stat> {
        Stat::from_read(self.proc_file(pid, "stat")?.as_bytes()).ok()
    }

    /// One of a member's files in `/proc`.
    pub fn proc_file(&self, pid: Pid, name: &str) -> Option<String> {
        let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC;
        let file = openat(&self.cgroups.proc, &*format!("{pid}/{name}"), flags, Mode::empty());
        read_small(&file.ok()?.into())
    }

    /// What one of a member's descriptors leads to, such as `socket:[7]`.
    pub fn open_file(&self, pid: Pid, fd: u32) -> Option<String> {
        readlinkat(&self.cgroups.proc, &*format!("{pid}/fd/{fd}")).ok()?.into_string().ok()
    }

    pub fn open_files(&self, pid: Pid) -> impl Iterator<Item = String> {
        let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let folder = openat(&self.cgroups.proc, &*format!("{pid}/fd"), flags, Mode::empty());
        let entries = folder.ok().and_then(|folder| rustix::fs::Dir::new(folder).ok());
        let entries = entries.into_iter().flatten().map_while(Result::ok).take(MAX_OPEN_FILES);
        entries.filter_map(move |entry| {
            self.open_file(pid, entry.file_name().to_str().ok()?.parse().ok()?)
        })
    }

    /// Whether the process that users know as `pid` is a member.
    pub fn has_user_pid(&self, pid: u32) -> bool {
        let text = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        text.lines().any(|line| line.rsplit('/').next() == Some(&self.name))
    }

    /// Signals parents before their children, so that none goes on to its next command.
    pub fn signal(&self, signal: Signal, except: Option<Pid>) {
        let members = self.members();
        // Among hundreds of busy processes each of our system calls waits its turn, and one call
        // for each of them would take minutes. One call to their process group stops them all.
        let process_group = members
            .last()
            .filter(|_| members.len() > MANY_PROCESSES)
            .and_then(|&pid| getpgid(Some(pid)).ok());
        let signal_group =
            |signal| process_group.filter(|id| id.as_raw() > 1).map(|id| killpg(id, signal));
        signal_group(Signal::SIGSTOP);
        let members = if process_group.is_some() { self.members() } else { members };
        for pid in members.into_iter().filter(|&pid| Some(pid) != except) {
            let _ = kill(pid, signal);
        }
        signal_group(Signal::SIGCONT);
    }

    /// Kills every member, and forbids forks for good so that a fork loop cannot outrun it.
    pub fn kill(&self) {
        let _ = self.cgroups.write(&self.file("pids.max"), 0);
        self.signal(Signal::SIGKILL, None);
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.name)
    }
}

/// In one system call, which is enough for a list of all the processes that a guest may have.
fn read_small(file: &File) -> Option<String> {
    let mut bytes = [0; 16 << 10];
    let count = file.read_at(&mut bytes, 0).ok()?;
    Some(String::from_utf8_lossy(&bytes[..count]).into())
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = unlinkat(&self.cgroups.root, self.name.as_str(), UnlinkatFlags::RemoveDir);
    }
}
