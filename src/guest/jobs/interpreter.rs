//! One interpreter process, and the pipes to its driver.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use nix::unistd::Pid;

use super::Launcher;
use super::output::OutputPipes;
use crate::guest::caller::Caller;
use crate::guest::cgroup::{Cgroup, CgroupRoot};
use crate::guest::drivers::{self, Driver, Event};
use crate::guest::pipe::{InputPipe, Interest, OutputPipe};
use crate::guest::spawn::{Program, memory_file};
use crate::wire::Envs;

const STALE_CHECK: &str = "CRYOBOX_DOUBT";
const LIBRARIES: &str = "CRYOBOX_LIBRARIES";
const RESEED: &str = "CRYOBOX_RESEED";
const MAX_EVENT_BYTES: usize = 32 << 20;

/// What may have changed since an interpreter started, of all that it has loaded.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    Nothing,
    /// Files may have come or gone where users keep their own.
    Folders,
    Files,
}

pub struct Interpreter {
    pub pid: Pid,
    /// Holds the interpreter and whatever the current cell starts.
    pub cgroup: Arc<Cgroup>,
    pub pipes: OutputPipes,
    /// How many cells it has been sent.
    pub cells: u64,
    /// The sandbox's variables that were set after it started. Each cell is given them.
    pub late_envs: Envs,
    /// It was started before any cell was submitted.
    pub prestarted: bool,
    pub warming_up: bool,
    pub doubt: Doubt,
    /// For its next cell to reseed it with.
    pub seed: Option<u64>,
    /// A cell has set a seed in a way that the driver cannot see.
    seeded: bool,
    driver: Driver,
    code: File,
    code_bytes: usize,
    requests: InputPipe,
    events: OutputPipe,
    unread: Vec<u8>,
}

impl Interpreter {
    pub fn start(
        driver: Driver,
        path: &Path,
        caller: &Caller,
        launcher: &Launcher,
    ) -> io::Result<Self> {
        if !caller.account.is_root() {
            let shared = Permissions::from_mode(0o1777);
            let _ = fs::create_dir_all(drivers::OUTPUTS)
                .and_then(|()| fs::set_permissions(drivers::OUTPUTS, shared));
        }
        let (mut requests, requests_end) = caller.during(InputPipe::open)??;
        let stdin = File::open("/dev/null")?;
        let (pipes, [stdout, stderr]) = caller.during(OutputPipes::open)??;
        let (events, events_end) = caller.during(OutputPipe::open)??;
        let (source, code) = (memory_file(driver.source)?, memory_file("")?);
        let fds = [
            (stdin.as_fd(), 0),
            (stdout.as_fd(), 1),
            (stderr.as_fd(), 2),
            (source.as_fd(), drivers::SOURCE_FD),
            (code.as_fd(), drivers::CODE_FD),
            (events_end.as_fd(), drivers::EVENTS_FD),
            (requests_end.as_fd(), drivers::REQUESTS_FD),
        ];
        let cgroup = Arc::new(launcher.cgroups.create()?);
        // With its full path as its name, the program finds its own files whatever PATH is.
        let name = path.to_string_lossy();
        let argv = [&[&*name], &driver.command[1..]].concat();
        let program = Program {
            path,
            argv: &argv,
            envs: &launcher.envs_of(caller),
            cwd: &caller.workdir(),
            caller,
            fds: &fds,
            terminal: None,
        };
        let pid = program.spawn(&cgroup)?;
        requests.send(driver.preamble.as_bytes());
        Ok(Self {
            pid,
            cgroup,
            pipes,
            cells: 0,
            late_envs: Envs::new(),
            prestarted: false,
            warming_up: false,
            doubt: Doubt::Nothing,
            seed: None,
            seeded: false,
            driver,
            code,
            code_bytes: 0,
            requests,
            events,
            unread: Vec::new(),
        })
    }

    /// Has the driver get ready. Valid only before the first cell.
    pub fn warm_up(&mut self, libraries: bool) {
        (self.prestarted, self.warming_up) = (true, true);
        let envs = libraries.then(|| (LIBRARIES.into(), "1".into())).into_iter().collect();
        self.requests.send((self.driver.request)(0, &envs).as_bytes());
    }

    pub fn send(&mut self, code: &str, envs: &Envs) -> io::Result<()> {
        self.code.write_all_at(code.as_bytes(), 0)?;
        if code.len() < std::mem::replace(&mut self.code_bytes, code.len()) {
            self.code.set_len(code.len() as u64)?;
        }
        self.cells += 1;
        self.warming_up = false;
        let stale =
            (self.prestarted && self.doubt > Doubt::Nothing && self.cells == 1).then(|| {
                let doubted = if self.doubt == Doubt::Files { "files" } else { "folders" };
                (STALE_CHECK.into(), doubted.into())
            });
        let seed = self.seed.take().filter(|_| !self.seeded);
        self.seeded |= (self.driver.sets_seed)(code);
        let ours = stale.into_iter().chain(seed.map(|seed| (RESEED.into(), seed.to_string())));
        let envs = self.late_envs.clone().into_iter().chain(envs.clone()).chain(ours).collect();
        self.requests.send((self.driver.request)(self.cells, &envs).as_bytes());
        Ok(())
    }

    /// Moves the interpreter to a new cgroup if the last cell left processes running, so that those
    /// stay with that cell's job. Returns whether it moved.
    pub fn leave_cgroup(&mut self, cgroups: &CgroupRoot) -> io::Result<bool> {
        if self.cgroup.members().iter().all(|&pid| pid == self.pid) {
            return Ok(false);
        }
        let fresh = cgroups.create()?;
        fresh.adopt(self.pid)?;
        self.cgroup = Arc::new(fresh);
        Ok(true)
    }

    pub fn interests(&self) -> impl Iterator<Item = Interest<'_>> {
        self.events.interest().into_iter().chain(self.requests.interest())
    }

    pub fn has_events(&self, ready: &[RawFd]) -> bool {
        self.events.interest().is_some_and(|(fd, _)| ready.contains(&fd.as_raw_fd()))
    }

    pub fn flush(&mut self) {
        self.requests.flush();
    }

    /// The driver's new events about the current cell. Anything else on the pipe is dropped.
    pub fn events(&mut self) -> Vec<Event> {
        let searched = self.unread.len();
        self.events.drain(|bytes| self.unread.extend_from_slice(bytes));
        let Some(end) = self.unread[searched..].iter().rposition(|&byte| byte == b'\n') else {
            if self.unread.len() > MAX_EVENT_BYTES {
                self.unread = Vec::new();
            }
            return Vec::new();
        };
        let rest = self.unread.split_off(searched + end + 1);
        let lines = std::mem::replace(&mut self.unread, rest);
        let events =
            lines.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        events.filter(|event: &Event| event.cell == self.cells).collect()
    }
}
