//! One job: its processes, its clock, and how it ends.
//!
//! A job is queued (cells only), running, or done. Ending one early goes by steps: it is asked to
//! stop, its other processes are killed, and at last its interpreter too. It counts as done only
//! once all of them are gone. A job that ends by itself may leave processes behind, and stays
//! live until they exit.

use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal as Unix;
use nix::unistd::Pid;

use super::login::Login;
use super::output::{Output, OutputPipes};
use super::port::PortWatch;
use super::{summary, terminal};
use crate::guest::cgroup::Cgroup;
use crate::guest::pipe::{InputPipe, Interest};
use crate::guest::spawn::Exit;
use crate::guest::{Result, clock};
use crate::wire::{
    Cursor, GRACE_MS, JobControl, JobKind, Language, NewJob, Note, RefusalKind, Remedy, SIGNALLED,
    Signal, Status,
};

const MAX_STDIN_BACKLOG: usize = 16 << 20;
const TERMINAL_READS: usize = 64;
const STOP_POLL: Duration = Duration::from_millis(5);
const LEFTOVER_POLL: Duration = Duration::from_millis(200);

/// How a job's own code ended.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub status: Status,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub value: Option<String>,
    pub error: Option<String>,
    /// The interpreter left out part of the value or the error.
    pub cut: bool,
}

impl Outcome {
    pub fn of(status: Status, error: Option<String>) -> Self {
        Self { status, exit_code: None, signal: None, value: None, error, cut: false }
    }
}

impl From<Exit> for Outcome {
    fn from(exit: Exit) -> Self {
        match exit {
            Exit::Code(code) => {
                let status = if code == 0 { Status::Ok } else { Status::Failed };
                Self { exit_code: Some(code), ..Self::of(status, None) }
            }
            Exit::Signal(number) => {
                let sent =
                    [libc::SIGKILL, libc::SIGTERM, libc::SIGINT, libc::SIGHUP].contains(&number);
                let name =
                    Unix::try_from(number).map_or(number.to_string(), |signal| signal.to_string());
                let status = if sent { Status::Killed } else { Status::Failed };
                let error = format!("{SIGNALLED} {name}");
                Self { signal: Some(number), ..Self::of(status, Some(error)) }
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum StopStage {
    Ask,
    KillOthers,
    KillAll,
}

struct Stop {
    status: Status,
    since: Instant,
    applied: Option<StopStage>,
    at_once: bool,
}

pub struct Job {
    pub id: String,
    pub summary: String,
    /// When it was asked for, in unix seconds.
    pub started_at: i64,
    /// Until then, the sandbox keeps running for an observer's next request.
    pub observer_due: Option<Instant>,
    pub has_terminal: bool,
    /// Set for a cell of an interpreter.
    pub language: Option<Language>,
    /// The user that it was started as.
    pub uid: u32,
    /// A cell's context, unless that is the default one.
    pub context: Option<String>,
    /// These two are set for a [`Process`](crate::wire::Process).
    pub label: Option<String>,
    pub user_pid: Option<u32>,
    /// Set for the command of a login shell.
    pub login: Option<Login>,
    /// It is of no use without its first reader.
    pub needs_reader: bool,
    pub port: Option<PortWatch>,
    pub images: Vec<String>,
    pub output: Output,
    /// A command's own pipes. A cell's output comes through its interpreter's.
    pub pipes: OutputPipes,
    pub stdin: InputPipe,
    /// Our side of its terminal, until its program ends.
    pub terminal: Option<OwnedFd>,
    /// Where the next report starts.
    pub cursor: Cursor,
    pub state_lost: bool,
    pub notes: Vec<Note>,
    /// A caller knows the id, so the job is kept after it ends.
    pub id_given_out: bool,
    /// The final result has been given out.
    pub delivered: bool,
    /// The job's processes, while it has any.
    pub cgroup: Option<Arc<Cgroup>>,
    /// The processes that only serve an interpreter, by the ids that users see.
    pub helpers: Vec<u32>,
    /// The shell, or the interpreter, while it runs this job.
    leader: Option<Pid>,
    timeout: Option<Duration>,
    started: Option<Instant>,
    duration: Option<Duration>,
    stop: Option<Stop>,
    interrupted: bool,
    outcome: Option<Outcome>,
    left_behind: usize,
    next_count: Instant,
}

impl Job {
    pub fn new(new: &NewJob, uid: u32) -> Self {
        let (text, label) = match &new.work {
            JobKind::Command(command) => (&command.line, command.label.clone()),
            JobKind::Cell(cell) => (&cell.code, None),
        };
        Self {
            id: new.id.clone(),
            summary: summary::of(text),
            started_at: jiff::Timestamp::now().as_second(),
            observer_due: None,
            has_terminal: matches!(&new.work, JobKind::Command(it) if it.terminal.is_some()),
            language: None,
            uid,
            context: None,
            needs_reader: new.piped && label.is_none(),
            label,
            user_pid: None,
            login: None,
            port: None,
            images: Vec::new(),
            output: Output::new(&new.id, new.piped),
            pipes: OutputPipes::default(),
            stdin: InputPipe::default(),
            terminal: None,
            cursor: Cursor::default(),
            state_lost: false,
            notes: Vec::new(),
            id_given_out: new.piped,
            delivered: false,
            cgroup: None,
            helpers: Vec::new(),
            leader: None,
            timeout: new.timeout_ms.map(Duration::from_millis),
            started: None,
            duration: None,
            stop: None,
            interrupted: false,
            outcome: None,
            left_behind: 0,
            next_count: clock::now(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.duration.is_some()
    }

    pub fn is_live(&self) -> bool {
        !self.is_done() || self.left_behind > 0
    }

    /// Nothing more can happen to this job, and no helper needs it to be watched or killed.
    pub fn is_settled(&self) -> bool {
        let is_in_use = self.is_live() || self.output.log.has_readers();
        !is_in_use && !self.pipes.is_open() && self.cgroup.is_none()
    }

    /// Drops the cgroup once it is empty. No event announces that the last helper has exited.
    pub fn recount_helpers(&mut self) {
        if !self.is_live() {
            self.cgroup.take_if(|cgroup| cgroup.members().is_empty());
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_some()
    }

    pub fn is_dying_of(&self, status: Status) -> bool {
        self.is_live() && self.stop.as_ref().is_some_and(|stop| stop.status == status)
    }

    /// It has yet to end, and has a timeout to make sure that it does.
    pub fn is_bounded(&self) -> bool {
        !self.is_done() && self.timeout.is_some()
    }

    pub fn left_behind(&self) -> usize {
        self.left_behind
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref().filter(|_| self.is_done())
    }

    pub fn status(&self) -> Status {
        self.outcome().map_or(Status::Running, |outcome| outcome.status)
    }

    pub fn duration(&self) -> Duration {
        self.duration.or(self.started.map(clock::since)).unwrap_or_default()
    }

    /// The user's code is now running, in `leader`.
    pub fn begin(&mut self, leader: Pid, cgroup: Arc<Cgroup>) {
        (self.leader, self.cgroup, self.started) = (Some(leader), Some(cgroup), Some(clock::now()));
    }

    /// The user's code has ended, and `leader` is no longer in the job's cgroup.
    pub fn end(&mut self, mut outcome: Outcome) {
        self.leader = None;
        self.stdin = InputPipe::default();
        if self.terminal.take().is_some() {
            // A read gives only a small part of what a terminal holds.
            (0..TERMINAL_READS).for_each(|_| self.pipes.drain(&mut self.output));
            self.pipes = OutputPipes::default();
        }
        let cut_short = self.interrupted && self.language.is_some() && outcome.status != Status::Ok;
        if let Some(status) =
            self.stop.as_ref().map(|stop| stop.status).or(cut_short.then_some(Status::Killed))
        {
            // A command's signal was ours and says nothing; a cell's traceback shows where it was.
            let error =
                outcome.error.filter(|_| self.language.is_some() && outcome.signal.is_none());
            outcome = Outcome::of(status, error);
        }
        if let Some(stop) = &mut self.stop {
            stop.at_once |= self.language.is_some();
        }
        self.outcome = Some(outcome);
        self.next_count = clock::now();
        self.advance();
    }

    /// Starts ending the job and all of its processes. It will report `status`.
    pub fn stop(&mut self, status: Status) {
        let since = clock::now();
        self.stop.get_or_insert(Stop { status, since, applied: None, at_once: false });
    }

    /// Like `stop`, with no grace.
    pub fn kill(&mut self, status: Status) {
        self.stop(status);
        if let Some(stop) = &mut self.stop {
            stop.at_once = true;
            // A run that was being stopped anyway should still say why its variables went.
            if status == Status::OutOfMemory {
                stop.status = status;
            }
        }
    }

    /// Returns how long it is worth waiting for a reaction, in milliseconds.
    pub fn control(&mut self, control: JobControl) -> Result<u64> {
        if let Some(text) = control.stdin.filter(|text| !text.is_empty()) {
            self.feed(text.as_bytes())?;
        }
        match control.close_stdin {
            // As after Ctrl-D, a program on a terminal may go on reading.
            true if self.terminal.is_some() => self.feed(terminal::END_OF_FILE)?,
            true => self.stdin.close(),
            false => {}
        }
        let Some(signal) = control.signal else { return Ok(0) };
        match (signal, &self.cgroup) {
            (Signal::Kill, _) => self.kill(Status::Killed),
            (_, None) => self.stop(Status::Killed),
            (Signal::Terminate, _) if self.language.is_some() => self.stop(Status::Killed),
            (Signal::Terminate, Some(cgroup)) => cgroup.signal(Unix::SIGTERM, None),
            (Signal::Interrupt, Some(cgroup)) => {
                cgroup.signal(Unix::SIGINT, None);
                self.interrupted = true;
            }
        }
        Ok(if self.is_stopping() { 2 * GRACE_MS } else { GRACE_MS / 2 })
    }

    pub fn feed(&mut self, text: &[u8]) -> Result<()> {
        if !self.stdin.is_open() {
            let refusal = RefusalKind::Conflict.because("this job's stdin is closed");
            return Err(refusal.with(Remedy::KeepStdinOpen));
        }
        if self.stdin.backlog() + text.len() > MAX_STDIN_BACKLOG {
            return Err(RefusalKind::Limit.because(format!(
                "a job's unread stdin may be at most {} MiB; write the data to a file instead",
                MAX_STDIN_BACKLOG >> 20
            )));
        }
        self.stdin.send(text);
        Ok(())
    }

    /// Returns whether that was this command's shell.
    pub fn exited(&mut self, pid: Pid, exit: Exit) -> bool {
        let is_ours = self.language.is_none() && self.leader == Some(pid);
        if is_ours {
            self.end(exit.into());
        }
        is_ours
    }

    pub fn advance(&mut self) {
        self.observer_due.take_if(|due| *due <= clock::now());
        if self.times_out_at().is_some_and(|limit| limit <= clock::now()) {
            self.stop(Status::Timeout);
        }
        self.escalate();
        let watched = self.is_live() || self.is_stopping() && self.cgroup.is_some();
        if self.outcome.is_some() && watched && self.next_count <= clock::now() {
            self.count_survivors();
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match (&self.stop, &self.outcome) {
            _ if !self.is_live() => None,
            (Some(_), _) => Some(clock::now() + STOP_POLL),
            (None, Some(_)) => Some(self.next_count),
            (None, None) => self.times_out_at(),
        }
    }

    pub fn interests(&self) -> impl Iterator<Item = Interest<'_>> {
        self.pipes.interests().filter(|_| !self.output.log.is_full()).chain(self.stdin.interest())
    }

    pub fn transfer(&mut self, ready: &[RawFd]) {
        if self.pipes.is_open() {
            self.pipes.drain_ready(ready, &mut self.output);
            if !self.pipes.is_open() {
                self.next_count = clock::now();
            }
        }
        self.stdin.flush();
    }

    fn times_out_at(&self) -> Option<Instant> {
        self.started.filter(|_| self.outcome.is_none())?.checked_add(self.timeout?)
    }

    fn escalate(&mut self) {
        let (Some(stop), Some(cgroup)) = (&mut self.stop, &self.cgroup) else { return };
        let interpreter = self.leader.filter(|_| self.language.is_some());
        let stage = match clock::since(stop.since).as_millis() as u64 {
            elapsed if stop.at_once || elapsed >= GRACE_MS => StopStage::KillAll,
            elapsed if elapsed >= GRACE_MS / 2 && interpreter.is_some() => StopStage::KillOthers,
            elapsed if elapsed >= GRACE_MS / 2 => StopStage::KillAll,
            _ => StopStage::Ask,
        };
        match stage {
            StopStage::KillAll => cgroup.kill(),
            _ if stop.applied == Some(stage) => {}
            StopStage::Ask if interpreter.is_some() => cgroup.signal(Unix::SIGINT, None),
            StopStage::Ask => cgroup.signal(Unix::SIGTERM, None),
            StopStage::KillOthers => {
                // The interpreter may be waiting for a child that ignored the interrupt.
                cgroup.signal(Unix::SIGKILL, interpreter);
                cgroup.signal(Unix::SIGINT, None);
            }
        }
        stop.applied = Some(stage);
    }

    /// Looks at what is left of a job whose own code has ended.
    fn count_survivors(&mut self) {
        let members = self.cgroup.as_ref().map_or(0, |cgroup| cgroup.members().len());
        self.cgroup.take_if(|_| members == 0);
        if self.is_stopping() && members > 0 {
            return;
        }
        if let Some(cgroup) = &self.cgroup {
            self.helpers.retain(|&pid| cgroup.has_user_pid(pid));
        }
        self.left_behind = members.saturating_sub(self.helpers.len());
        self.next_count = clock::now() + LEFTOVER_POLL;
        self.pipes.drain(&mut self.output);
        self.output.log.close();
        self.duration = Some(self.duration());
    }
}
