//! Starts users' processes, and collects them when they end.
//!
//! `std::process::Command` falls back to `fork` to start a session or pass a descriptor, and
//! copying an address space is the slowest thing gVisor does. `posix_spawn` needs no copy.

use std::ffi::{CString, c_char, c_int};
use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use rustix::process::WaitOptions;

use super::caller::Caller;
use super::cgroup::Cgroup;
use crate::wire::Envs;

pub struct Program<'a> {
    pub path: &'a Path,
    /// With the program's name first.
    pub argv: &'a [&'a str],
    pub envs: &'a Envs,
    pub cwd: &'a Path,
    pub caller: &'a Caller,
    /// Each descriptor, and the number that the program knows it by.
    pub fds: &'a [(BorrowedFd<'a>, RawFd)],
    /// Becomes its stdio. It must open that itself, to be controlled by it.
    pub terminal: Option<&'a Path>,
}

impl Program<'_> {
    /// Starts the program in `cgroup`, as the leader of a new session.
    pub fn spawn(&self, cgroup: &Cgroup) -> io::Result<Pid> {
        let path = CString::new(self.path.as_os_str().as_bytes())?;
        let cwd = CString::new(self.cwd.as_os_str().as_bytes())?;
        let argv = Strings::new(self.argv.iter().map(|arg| arg.to_string()))?;
        let envp = Strings::new(self.envs.iter().map(|(name, value)| format!("{name}={value}")))?;
        let (mut moves, _copies) = self.moves()?;
        let terminal =
            self.terminal.map(|path| CString::new(path.as_os_str().as_bytes())).transpose()?;
        moves.extend(terminal.iter().flat_map(|_| [[0, 1], [0, 2]]));
        let flags = libc::POSIX_SPAWN_SETSID as c_int
            | libc::POSIX_SPAWN_SETSIGMASK as c_int
            | libc::POSIX_SPAWN_SETSIGDEF as c_int;

        let spawn = || {
            let (mut actions, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
            let (actions, attributes) = (actions.as_mut_ptr(), attributes.as_mut_ptr());
            let mut pid = 0;
            // SAFETY: both structures are initialised before use and destroyed after it, and the
            // strings and descriptors that they name outlive the call.
            let errno = unsafe {
                libc::posix_spawn_file_actions_init(actions);
                libc::posix_spawnattr_init(attributes);
                let mut errno = libc::posix_spawn_file_actions_addchdir_np(actions, cwd.as_ptr());
                if let Some(path) = &terminal {
                    errno = errno.max(libc::posix_spawn_file_actions_addopen(
                        actions,
                        0,
                        path.as_ptr(),
                        libc::O_RDWR,
                        0,
                    ));
                }
                for &[from, to] in &moves {
                    errno = errno.max(libc::posix_spawn_file_actions_adddup2(actions, from, to));
                }
                libc::posix_spawnattr_setsigmask(attributes, SigSet::empty().as_ref());
                libc::posix_spawnattr_setsigdefault(
                    attributes,
                    SigSet::from(Signal::SIGPIPE).as_ref(),
                );
                libc::posix_spawnattr_setflags(attributes, flags as _);
                if errno == 0 {
                    let (argv, envp) = (argv.pointers.as_ptr(), envp.pointers.as_ptr());
                    errno =
                        libc::posix_spawn(&mut pid, path.as_ptr(), actions, attributes, argv, envp);
                }
                libc::posix_spawn_file_actions_destroy(actions);
                libc::posix_spawnattr_destroy(attributes);
                errno
            };
            if errno == 0 {
                Ok(Pid::from_raw(pid))
            } else {
                Err(io::Error::from_raw_os_error(errno))
            }
        };
        cgroup.within(|| self.caller.during(spawn)?)
    }

    /// The `dup2` calls to make. A source that one of them would overwrite is copied first.
    fn moves(&self) -> io::Result<(Vec<[RawFd; 2]>, Vec<OwnedFd>)> {
        let targets: Vec<RawFd> = self.fds.iter().map(|&(_, target)| target).collect();
        let clear = targets.iter().max().map_or(0, |highest| highest + 1);
        let (mut moves, mut copies) = (Vec::new(), Vec::new());
        for &(fd, target) in self.fds {
            let mut source = fd.as_raw_fd();
            if targets.contains(&source) {
                source = copies.push_mut(rustix::io::fcntl_dupfd_cloexec(fd, clear)?).as_raw_fd();
            }
            moves.push([source, target]);
        }
        Ok((moves, copies))
    }
}

/// A null-terminated array of C strings.
struct Strings {
    pointers: Vec<*mut c_char>,
    _storage: Vec<CString>,
}

impl Strings {
    fn new(strings: impl Iterator<Item = String>) -> io::Result<Self> {
        let storage = strings.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers = storage.iter().map(|string| string.as_ptr().cast_mut());
        Ok(Self { pointers: pointers.chain([std::ptr::null_mut()]).collect(), _storage: storage })
    }
}

/// A file with no name, so that a script can be run on a full or read-only disk.
pub fn memory_file(text: &str) -> io::Result<File> {
    let mut file = File::from(memfd_create("cryobox", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(text.as_bytes())?;
    Ok(file)
}

/// How a process ended.
#[derive(Clone, Copy, Debug)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

/// Collects one dead child. `nix` cannot report a death by a real-time signal, and would lose that
/// child.
pub fn next_exit(wait: bool) -> Option<(Pid, Exit)> {
    let options = if wait { WaitOptions::empty() } else { WaitOptions::NOHANG };
    let (pid, status) = rustix::process::wait(options).ok()??;
    let by_itself = Exit::Code(status.exit_status().unwrap_or_default());
    Some((
        Pid::from_raw(pid.as_raw_pid()),
        status.terminating_signal().map_or(by_itself, Exit::Signal),
    ))
}
