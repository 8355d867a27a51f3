//! A `bash -c` that is started before its command is known, since starting is most of a short
//! command's time.
//!
//! It waits in its start-up file. The command is then written over its last argument, so that it
//! runs just as it would have from the start. `eval` would word errors differently, and would keep
//! the shell as the parent of a lone program, which hides how that ended.
//!
//! It is of the kind that the last command had: root's plain shell, or some user's login shell.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, PipeWriter, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

use super::job::Job;
use super::login::Login;
use super::output::OutputPipes;
use super::{Launcher, command, login};
use crate::guest::caller::Caller;
use crate::guest::cgroup::Cgroup;
use crate::guest::drivers::quote;
use crate::guest::pipe::{Interest, OutputPipe};
use crate::guest::spawn::{Program, memory_file};
use crate::guest::{clock, environment};
use crate::wire::Command;

const ARGUMENT_BYTES: usize = 4000;
/// What runs if this bash has kept a copy of its argument.
const PLACEHOLDER: &str = r#"eval "$BASH_EXECUTION_STRING""#;
/// Closing descriptor 8 says that it is ready. The rest comes on 9, when there is a command.
const WAIT: &str = "exec 8>&-; . /proc/self/fd/9; : bash";
const START_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct SpareShell {
    wanted: bool,
    /// Set if it is a login shell.
    login: Option<Login>,
    /// The profiles take too long, so running them ahead would only waste the time.
    has_slow_login: bool,
    shell: Option<Shell>,
    /// Shells that have been killed but not yet reaped.
    dying: Vec<(Pid, Cgroup)>,
}

struct Shell {
    pid: Pid,
    cgroup: Cgroup,
    pipes: OutputPipes,
    command_pipe: PipeWriter,
    /// The address of its last argument.
    argument: usize,
    /// While it starts: a pipe that closes when it is ready, and the deadline for that.
    starting: Option<(OutputPipe, Instant)>,
}

impl SpareShell {
    pub fn want(&mut self, login: Option<Login>) {
        if self.shell.is_none() {
            (self.wanted, self.login) = (!(login.is_some() && self.has_slow_login), login);
        }
    }

    pub fn login(&self) -> Option<&Login> {
        self.login.as_ref()
    }

    pub fn exists(&self) -> bool {
        self.shell.is_some() || !self.dying.is_empty()
    }

    pub fn is_starting(&self) -> bool {
        self.wanted || self.deadline().is_some()
    }

    /// Starts a shell if one is wanted. A failure is ignored, since it only makes commands slower.
    pub fn renew(&mut self, launcher: &Launcher) {
        let wanted = std::mem::take(&mut self.wanted);
        // These change how bash starts.
        let is_plain = |name: &String| {
            !name.starts_with("BASH")
                && !["SHELLOPTS", "POSIXLY_CORRECT", "CDPATH", "OLDPWD"].contains(&&**name)
        };
        if wanted && self.shell.is_none() && launcher.envs.keys().all(is_plain) {
            let _ = self.start(launcher);
        }
    }

    /// Returns whether the command has been taken on.
    pub fn run(&mut self, job: &mut Job, command: &Command) -> bool {
        let is_plain = command.argv.is_empty() && command.stdin.is_none() && !command.keep_stdin;
        let suits = is_plain && command.line.len() <= ARGUMENT_BYTES && job.login == self.login;
        let caller = self.caller();
        let Some(shell) = self.shell.as_mut().filter(|_| suits) else { return false };
        let cwd = command::working_folder(command.cwd.as_deref()).and_then(|cwd| {
            cwd.canonicalize().map_err(|error| crate::guest::refuse("enter the folder", error))
        });
        let Some(cwd) = cwd.as_ref().ok().and_then(|cwd| cwd.to_str()) else { return false };
        if caller.during(|| shell.send_command(command, cwd)).flatten().is_err() {
            self.discard();
        }
        let Some(Shell { pid, cgroup, pipes, .. }) = self.shell.take() else { return false };
        job.begin(pid, Arc::new(cgroup));
        job.pipes = pipes;
        true
    }

    pub fn discard(&mut self) {
        self.wanted = false;
        if let Some(Shell { pid, cgroup, .. }) = self.shell.take() {
            let _ = kill(pid, Signal::SIGKILL);
            self.dying.push((pid, cgroup));
        }
    }

    pub fn exited(&mut self, pid: Pid) {
        self.shell.take_if(|shell| shell.pid == pid);
        self.dying.retain(|(dying, _)| *dying != pid);
    }

    pub fn advance(&mut self) {
        if self.deadline().is_some_and(|deadline| deadline <= clock::now()) {
            self.has_slow_login |= self.login.is_some();
            self.discard();
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        Some(self.shell.as_ref()?.starting.as_ref()?.1)
    }

    pub fn interest(&self) -> Option<Interest<'_>> {
        self.shell.as_ref()?.starting.as_ref()?.0.interest()
    }

    pub fn transfer(&mut self, ready: &[RawFd]) {
        if self.interest().is_some_and(|(fd, _)| ready.contains(&fd.as_raw_fd())) {
            self.shell.iter_mut().for_each(|shell| shell.starting = None);
        }
    }

    fn caller(&self) -> Caller {
        self.login.clone().map_or_else(Caller::root, |login| Caller::of_account(login.account))
    }

    fn start(&mut self, launcher: &Launcher) -> io::Result<()> {
        let caller = self.caller();
        let mut envs = launcher.envs_of(&caller).into_owned();
        let path = environment::find_program("bash", &envs).ok_or(io::ErrorKind::NotFound)?;
        let (pipes, [stdout, stderr]) = caller.during(OutputPipes::open)??;
        let (ready, ready_end) = OutputPipe::open()?;
        let first = match self.login.is_some() {
            true => login::start_up(&envs),
            false => "unset BASH_ENV; exec 7<&-".into(),
        };
        let (stdin, start_up) =
            (File::open("/dev/null")?, memory_file(&format!("{first}; {WAIT}"))?);
        let (command_end, command_pipe) = caller.during(io::pipe)??;
        let fds = [
            (stdin.as_fd(), 0),
            (stdout.as_fd(), 1),
            (stderr.as_fd(), 2),
            (start_up.as_fd(), 7),
            (ready_end.as_fd(), 8),
            (command_end.as_fd(), 9),
        ];
        envs.insert("BASH_ENV".into(), "/proc/self/fd/7".into());
        let (line, cgroup) = (format!("{PLACEHOLDER:ARGUMENT_BYTES$}"), launcher.cgroups.create()?);
        let options: &[&str] = if self.login.is_some() { &["bash", "-l"] } else { &["bash"] };
        let argv = [options, &["-c", "--", &line]].concat();
        let program = Program {
            path: &path,
            argv: &argv,
            envs: &envs,
            cwd: self.login.as_ref().map_or("/".as_ref(), |login| &login.cwd),
            caller: &caller,
            fds: &fds,
            terminal: None,
        };
        let pid = program.spawn(&cgroup)?;
        let environment: usize =
            envs.iter().map(|(name, value)| name.len() + value.len() + 2).sum();
        let Some(argument) =
            caller.during(|| find_argument(&cgroup, pid, environment)).ok().flatten()
        else {
            let _ = kill(pid, Signal::SIGKILL);
            self.dying.push((pid, cgroup));
            return Ok(());
        };
        let starting = Some((ready, clock::now() + START_TIMEOUT));
        // So that `ps` does not show the padding.
        let shell = Shell { pid, cgroup, pipes, command_pipe, argument, starting };
        let shell = self.shell.insert(shell);
        caller.during(|| shell.set_argument(PLACEHOLDER))?
    }
}

impl Shell {
    fn set_argument(&self, line: &str) -> io::Result<()> {
        let mut bytes = line.as_bytes().to_vec();
        bytes.resize(ARGUMENT_BYTES, 0);
        let remote = [RemoteIoVec { base: self.argument, len: ARGUMENT_BYTES }];
        let count = process_vm_writev(self.pid, &[IoSlice::new(&bytes)], &remote)?;
        (count == ARGUMENT_BYTES).then_some(()).ok_or(io::ErrorKind::WriteZero.into())
    }

    /// The shell runs the command once `command_pipe` is closed.
    fn send_command(
        &mut self,
        Command { line, markers, is_login, .. }: &Command,
        cwd: &str,
    ) -> io::Result<()> {
        self.set_argument(line)?;
        // A user's job may have stopped it, along with everything else.
        kill(self.pid, Signal::SIGCONT)?;
        let (line, cwd) = (quote(line), quote(cwd));
        let markers: String = markers
            .iter()
            .map(|(name, value)| format!(" {}", quote(&format!("{name}={value}"))))
            .collect();
        // A login shell has started in its folder, and its profiles may have left that.
        let enter =
            if *is_login { String::new() } else { format!("cd {cwd} || exit; unset OLDPWD;") };
        let script = format!(
            "exec 9<&-; {enter} export OLDPWD{markers}; SECONDS=0 BASH_EXECUTION_STRING={line}"
        );
        self.command_pipe.write_all(script.as_bytes())
    }
}

/// The arguments lie at the top of the stack, with only the environment and a path above them.
fn find_argument(cgroup: &Cgroup, pid: Pid, environment_bytes: usize) -> Option<usize> {
    let maps = cgroup.proc_file(pid, "maps")?;
    let stack = maps.lines().find(|line| line.ends_with("[stack]"))?;
    let top = usize::from_str_radix(stack.split(['-', ' ']).nth(1)?, 16).ok()?;
    let mut bytes = vec![0; environment_bytes + 2 * ARGUMENT_BYTES];
    let remote = RemoteIoVec { base: top.checked_sub(bytes.len())?, len: bytes.len() };
    process_vm_readv(pid, &mut [IoSliceMut::new(&mut bytes)], &[remote]).ok()?;
    Some(remote.base + memchr::memmem::find(&bytes, PLACEHOLDER.as_bytes())?)
}
