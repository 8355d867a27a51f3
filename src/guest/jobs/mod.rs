//! Jobs: every command and cell, from its request until its result has been read.
//!
//! A job that ends within its own call is forgotten at once. One whose id has been given out is
//! kept, up to a budget, so that its output and exit code can be read later.

mod activity;
mod command;
mod contexts;
mod interpreter;
mod job;
mod login;
mod memory;
mod observers;
mod output;
mod port;
mod prestart;
mod processes;
mod report;
mod reseed;
mod servers;
mod session;
mod spare_shell;
mod summary;
mod terminal;
mod text;
mod waiters;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::time::Instant;

use nix::unistd::Pid;

use super::caller::Caller;
use super::cgroup::CgroupRoot;
use super::drivers::{self, Runner};
use super::log::Log;
use super::pipe::Interest;
use super::spawn::Exit;
use super::{Result, environment};
use crate::wire::{
    Cell, Command, Envs, JobControl, JobKind, Language, LiveJob, MAX_LIVE_JOBS, NewJob, Note,
    Reader, RefusalKind, Remedy, Report, Status,
};
use contexts::SessionKey;
use job::Job;
use login::Login;
use session::LanguageSession;
use spare_shell::SpareShell;

pub use interpreter::Doubt;
pub use observers::Observers;
pub use waiters::{WaitFor, Waiters};

const MAX_KEPT: usize = 256;
const MAX_KEPT_MEMORY: u64 = 16 << 20;
const MAX_KEPT_DISK: u64 = 512 << 20;

/// What is needed to start a process.
struct Launcher {
    cgroups: CgroupRoot,
    /// Root's variables.
    envs: Envs,
    /// Those of them that the sandbox was given.
    configured: Envs,
}

impl Launcher {
    fn envs_of(&self, Caller { account, .. }: &Caller) -> Cow<'_, Envs> {
        if account.is_root() {
            return Cow::Borrowed(&self.envs);
        }
        let mut envs = environment::defaults(account);
        envs.extend(self.configured.clone());
        Cow::Owned(envs)
    }
}

/// The jobs, oldest first.
#[derive(Default)]
struct JobTable(Vec<Job>);

impl JobTable {
    fn get(&mut self, id: &str) -> Option<&mut Job> {
        self.0.iter_mut().rev().find(|job| job.id == id)
    }

    fn require(&mut self, id: &str) -> Result<&mut Job> {
        self.get(id).ok_or_else(|| {
            RefusalKind::NotFound.because(format!(
                "this sandbox has no job {id:?}; use a job_id from one of its results (it keeps \
                 its last {MAX_KEPT} finished jobs, fewer if their output was large)"
            ))
        })
    }

    /// Forgets the oldest finished jobs beyond the budget, starting with those already read.
    fn trim(&mut self) {
        self.0.iter_mut().for_each(Job::recount_helpers);
        loop {
            let kept = || self.0.iter().enumerate().filter(|(_, job)| job.is_settled());
            let memory: u64 = kept().map(|(_, job)| job.output.memory()).sum();
            let disk: u64 = kept().map(|(_, job)| job.output.disk()).sum();
            if kept().count() <= MAX_KEPT && memory <= MAX_KEPT_MEMORY && disk <= MAX_KEPT_DISK {
                return;
            }
            let Some((index, _)) = kept().min_by_key(|(_, job)| !job.delivered) else { return };
            self.0.remove(index);
        }
    }
}

pub struct Jobs {
    launcher: Launcher,
    table: JobTable,
    /// Each user has their own.
    sessions: BTreeMap<SessionKey, LanguageSession>,
    baseline: memory::MemoryBaseline,
    /// When a prestarted interpreter that had to make room was last seen.
    discarded_for_memory: Option<Instant>,
    spare_shell: SpareShell,
}

impl Jobs {
    pub fn new(cgroups: CgroupRoot) -> Self {
        let envs = environment::defaults(environment::root());
        let launcher = Launcher { cgroups, envs, configured: Envs::new() };
        Self {
            launcher,
            table: JobTable::default(),
            sessions: BTreeMap::new(),
            baseline: memory::MemoryBaseline::default(),
            discarded_for_memory: None,
            spare_shell: SpareShell::default(),
        }
    }

    pub fn configure(&mut self, envs: Envs) {
        self.discard_prestarted();
        self.sessions.values_mut().for_each(|session| session.configure(&envs));
        self.launcher.envs.extend(envs.clone());
        self.launcher.configured.extend(envs);
    }

    pub fn start(&mut self, new: NewJob, caller: Caller) -> Result<()> {
        if self.table.0.iter().filter(|job| job.is_live()).count() >= MAX_LIVE_JOBS {
            let message = format!("the sandbox already has {MAX_LIVE_JOBS} live jobs");
            return Err(RefusalKind::Limit.because(message).with(Remedy::EndJobs));
        }
        self.table.trim();
        let mut job = Job::new(&new, caller.account.uid);
        self.update_memory_baseline();
        match new.work {
            JobKind::Command(command) => {
                if command.is_login {
                    let cwd = command::working_folder(command.cwd.as_deref())?;
                    job.login = Some(Login { account: caller.account.clone(), cwd });
                }
                let is_plain =
                    new.envs.is_empty() && (caller.account.is_root() || command.is_login);
                if !(is_plain && self.spare_shell.run(&mut job, &command)) {
                    // The command may change how bash starts, which would make the spare shell
                    // stale.
                    self.spare_shell.discard();
                    command::start(&mut job, command, new.envs, &caller, &self.launcher)?
                }
            }
            JobKind::Cell(cell) => self.start_cell(&mut job, cell, new.envs, caller)?,
        }
        if job.label.is_some() {
            job.user_pid = self.find_user_pid(&job);
        }
        // Any job but a cell of the interpreter that is started ahead.
        if (job.language, job.uid, &job.context) != (Some(Language::PYTHON), 0, &None) {
            self.doubt(Doubt::Files);
        }
        self.table.0.push(job);
        Ok(())
    }

    fn start_cell(&mut self, job: &mut Job, cell: Cell, envs: Envs, caller: Caller) -> Result<()> {
        let language = cell.language;
        match drivers::of(language)
            .ok_or_else(|| RefusalKind::Fault.because(format!("{language} has no driver")))?
        {
            Runner::Interpreter(driver) => {
                (job.language, job.context) =
                    (Some(language), cell.context.as_ref().map(|it| it.id.clone()));
                let key = (language, job.uid, job.context.clone());
                cell.context.iter().try_for_each(|context| self.check_context(&key, context))?;
                if !caller.is_default() && cell.context.is_none() {
                    self.discard_prestarted();
                }
                let new = || LanguageSession::new(key.clone(), driver);
                let session = self.sessions.entry(key.clone()).or_insert_with(new);
                if cell.context.as_ref().is_none_or(|context| context.is_new) {
                    session.caller = caller;
                }
                session.submit(job, cell, envs, &mut self.table, &self.launcher)
            }
            Runner::Compiler(compiler) => {
                environment::require_program(language.program(), &self.launcher.envs)?;
                let command = Command {
                    line: compiler.command_line(),
                    stdin: Some(cell.code),
                    cwd: Some(caller.workdir().display().to_string()),
                    ..Command::default()
                };
                command::start(job, command, envs, &caller, &self.launcher)
            }
        }
    }

    /// If this job is a cell that waits for another, says which.
    fn queue_note(&mut self, id: &str) -> Option<Note> {
        let session = self.sessions.values().find(|session| session.is_queued(id))?;
        let ahead = self.table.get(session.current_job()?)?;
        ahead.id_given_out = true;
        let text =
            format!("this cell has not started: it waits for {} ({:?})", ahead.id, ahead.summary);
        Some(Note::new(text, Remedy::InterruptCell))
    }

    /// Returns how long it is worth waiting for the job to react, in milliseconds.
    pub fn control(&mut self, id: &str, control: JobControl) -> Result<u64> {
        self.table.require(id)?.control(control)
    }

    pub fn cancel(&mut self, id: &str) {
        if let Some(job) = self.table.get(id) {
            job.output.log.keep_only(id, &[]);
            job.stop(Status::Killed);
        }
    }

    /// The other readers have gone with the previous session.
    pub fn keep_only(&mut self, readers: &[Reader]) {
        for job in self.table.0.iter_mut().filter(|job| job.output.log.has_readers()) {
            job.output.log.keep_only(&job.id, readers);
            if job.needs_reader && !job.output.log.has_readers() {
                job.stop(Status::Killed);
            }
        }
    }

    pub fn log(&mut self, id: &str) -> Result<&mut Log> {
        Ok(&mut self.table.require(id)?.output.log)
    }

    /// On a piped job that has just started.
    pub fn first_report(&mut self, id: &str) -> Result<Report> {
        report::without_output(self.table.require(id)?)
    }

    /// On one whose log a reader has read to the end.
    pub fn last_report(&mut self, id: &str) -> Result<Report> {
        self.first_report(id).inspect(|_| self.delivered(id))
    }

    /// Whether the sandbox has anything to run for.
    pub fn is_busy(&self) -> bool {
        let is_busy =
            |job: &Job| job.is_live() || job.output.log.has_readers() || job.observer_due.is_some();
        self.table.0.iter().any(is_busy) || self.is_warming()
    }

    pub fn list_live(&mut self) -> Vec<LiveJob> {
        let live = self.table.0.iter_mut().filter(|job| job.is_live());
        live.map(|job| {
            job.id_given_out = true;
            let (id, summary, started_at) =
                (job.id.clone(), job.summary.clone(), Some(job.started_at));
            LiveJob { id, summary, status: job.status(), started_at }
        })
        .collect()
    }

    /// Does whatever time, or the last event, has made due.
    pub fn advance(&mut self) {
        self.spare_shell.advance();
        for job in &mut self.table.0 {
            job.advance();
        }
        for session in self.sessions.values_mut() {
            session.advance(&mut self.table, &self.launcher);
        }
        self.sessions.retain(|_, session| !session.is_over());
    }

    pub fn deadline(&self) -> Option<Instant> {
        let jobs = self.table.0.iter().flat_map(|job| [job.deadline(), job.observer_due]);
        let jobs = jobs.flatten().chain(self.spare_shell.deadline());
        jobs.chain(self.sessions.values().filter_map(LanguageSession::deadline)).min()
    }

    pub fn interests(&self) -> impl Iterator<Item = Interest<'_>> {
        let jobs = self.table.0.iter().flat_map(Job::interests).chain(self.spare_shell.interest());
        jobs.chain(self.sessions.values().flat_map(|session| session.interests(&self.table)))
    }

    /// Moves data through the pipes that are `ready`.
    pub fn transfer(&mut self, ready: &[RawFd]) {
        self.spare_shell.transfer(ready);
        for job in &mut self.table.0 {
            job.transfer(ready);
        }
        for session in self.sessions.values_mut() {
            session.transfer(ready, &mut self.table, &self.launcher);
        }
    }

    pub fn exited(&mut self, pid: Pid, exit: Exit) {
        self.spare_shell.exited(pid);
        for job in &mut self.table.0 {
            if job.exited(pid, exit) && (job.uid == 0 || job.login.is_some()) {
                self.spare_shell.want(job.login.clone());
            }
        }
        for session in self.sessions.values_mut() {
            session.exited(pid, exit, &mut self.table, &self.launcher);
        }
    }

    /// Records that a finished job's result has gone out.
    fn delivered(&mut self, id: &str) {
        let Some(job) = self.table.get(id).filter(|job| job.is_done()) else { return };
        let first_time = !std::mem::replace(&mut job.delivered, true);
        let key = job.language.map(|language| (language, job.uid, job.context.clone()));
        if let Some(session) = key.and_then(|key| self.sessions.get_mut(&key))
            && job.state_lost
            && first_time
        {
            session.loss_reported();
        }
        if !job.id_given_out && job.cgroup.is_none() && job.observer_due.is_none() {
            self.table.0.retain(|job| job.id != id);
        }
    }
}
