//! A stateful language: a queue of cells, and the interpreter that runs them one at a time.
//!
//! The interpreter starts with the first cell, and again after each death. A cell's clock runs
//! from the moment that the driver reports starting it, and until then it gets no signal and can
//! safely be handed to another interpreter.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::contexts::SessionKey;
use super::interpreter::{Doubt, Interpreter};
use super::job::{Job, Outcome};
use super::output::{IdleOutput, Sink};
use super::{JobTable, Launcher};
use crate::guest::caller::Caller;
use crate::guest::cgroup::Cgroup;
use crate::guest::drivers::{Driver, Finished};
use crate::guest::pipe::Interest;
use crate::guest::spawn::Exit;
use crate::guest::{Result, clock, environment, refuse};
use crate::wire::{Cell, CellEvent, Envs, GRACE_MS, LAST_CELL, Language, Note, Refusal, Status};

const KILLED_FOR_MEMORY: &str =
    "the interpreter was killed since its last cell, because the sandbox ran out of memory";
const CUT: &str =
    "the value or error is too long to be kept whole; have the code write it to a file";
const NOTEBOOK: &str = "CRYOBOX_NOTEBOOK";
const MAX_IMAGES: usize = 100;
const MAX_NOTES: usize = 20;
const START_TIMEOUT: Duration = Duration::from_secs(60);
const GRACE: Duration = Duration::from_millis(GRACE_MS);

struct Pending {
    job: String,
    code: String,
    envs: Envs,
}

/// A cell that has been sent to the interpreter.
struct Current {
    cell: Pending,
    /// When to give up on the interpreter, until it starts the cell.
    start_by: Option<Instant>,
}

pub struct LanguageSession {
    language: Language,
    context: Option<String>,
    pub opened: Instant,
    /// Its context has been closed, and it stays only until its interpreter has gone.
    pub is_closed: bool,
    notebook_cells: u64,
    driver: Driver,
    /// Whom the next interpreter is started for.
    pub caller: Caller,
    interpreter: Option<Interpreter>,
    current: Option<Current>,
    queue: VecDeque<Pending>,
    idle_output: IdleOutput,
    /// We have killed the interpreter, and are waiting for it to go.
    dying: bool,
    /// Its death was asked for, so there is no loss to report.
    resetting: bool,
    /// Variables are gone, and no result has said so yet.
    lost: bool,
    /// The idle interpreter was killed for its memory, and no result has said so yet.
    killed_for_memory: bool,
}

impl LanguageSession {
    pub fn new((language, _, context): SessionKey, driver: Driver) -> Self {
        Self {
            language,
            context,
            opened: clock::now(),
            is_closed: false,
            notebook_cells: 0,
            driver,
            caller: Caller::root(),
            interpreter: None,
            current: None,
            queue: VecDeque::new(),
            idle_output: IdleOutput::default(),
            dying: false,
            resetting: false,
            lost: false,
            killed_for_memory: false,
        }
    }

    pub fn submit(
        &mut self,
        job: &mut Job,
        cell: Cell,
        mut envs: Envs,
        table: &mut JobTable,
        launcher: &Launcher,
    ) -> Result<()> {
        if self.interpreter.is_none() || cell.reset {
            let is_new = cell.context.as_ref().is_some_and(|context| context.is_new);
            self.program(launcher).inspect_err(|_| self.is_closed |= is_new)?;
        }
        if cell.reset {
            self.reset(table);
        }
        // Libraries read variables as they are imported.
        if envs.keys().any(|name| name != LAST_CELL) {
            self.discard_unused();
        }
        if cell.as_notebook {
            self.notebook_cells += 1;
            job.output.log.add_event(&CellEvent::Count { count: self.notebook_cells });
            envs.insert(NOTEBOOK.into(), "1".into());
        }
        self.queue.push_back(Pending { job: job.id.clone(), code: cell.code, envs });
        Ok(())
    }

    pub fn close(&mut self, table: &mut JobTable) {
        self.reset(table);
        self.is_closed = true;
    }

    pub fn is_over(&self) -> bool {
        self.is_closed && self.interpreter.is_none() && self.queue.is_empty()
    }

    pub fn configure(&mut self, envs: &Envs) {
        self.interpreter.iter_mut().for_each(|running| running.late_envs.extend(envs.clone()));
    }

    pub fn reseed(&mut self, seed: u64) {
        self.interpreter.iter_mut().for_each(|interpreter| interpreter.seed = Some(seed));
    }

    /// Starts the interpreter ahead of its first cell, and has it get ready for that.
    pub fn warm_up(&mut self, libraries: bool, launcher: &Launcher) -> Result<()> {
        let interpreter = self.started(launcher)?;
        if interpreter.cells == 0 {
            interpreter.warm_up(libraries);
        }
        Ok(())
    }

    pub fn is_warming_up(&self) -> bool {
        self.interpreter.as_ref().is_some_and(|interpreter| interpreter.warming_up)
    }

    pub fn is_unused(&self) -> bool {
        self.interpreter.as_ref().is_some_and(|interpreter| interpreter.cells == 0)
    }

    pub fn discard_unused(&mut self) {
        if self.is_unused() {
            self.kill_interpreter();
        }
    }

    pub fn doubt(&mut self, doubt: Doubt) {
        self.interpreter.iter_mut().for_each(|it| it.doubt = it.doubt.max(doubt));
    }

    pub fn loss_reported(&mut self) {
        self.lost = false;
    }

    pub fn advance(&mut self, table: &mut JobTable, launcher: &Launcher) {
        self.queue.retain(|cell| match table.get(&cell.job) {
            Some(job) if job.is_stopping() => {
                job.end(Outcome::of(Status::Killed, None));
                false
            }
            job => job.is_some(),
        });
        self.watch_start(table);
        while self.current.is_none() && !self.dying {
            let Some(cell) = self.queue.pop_front() else { break };
            let Some(job) = table.get(&cell.job) else { continue };
            job.state_lost |= self.lost;
            if std::mem::take(&mut self.killed_for_memory) {
                job.notes.push(KILLED_FOR_MEMORY.into());
            }
            match self.dispatch(&cell, launcher) {
                Ok(()) => {
                    self.idle_output.move_to(&mut job.output);
                    self.current =
                        Some(Current { cell, start_by: Some(clock::now() + START_TIMEOUT) });
                }
                Err(Refusal { message, remedy, .. }) => {
                    job.notes.extend(remedy.map(|it| Note::new("the cell did not start", it)));
                    job.end(Outcome::of(Status::Failed, Some(message)));
                }
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.current.as_ref().filter(|_| !self.dying)?.start_by
    }

    pub fn interests<'a>(
        &'a self,
        table: &JobTable,
    ) -> impl Iterator<Item = Interest<'a>> + use<'a> {
        let is_current =
            |job: &&Job| self.current.as_ref().is_some_and(|current| current.cell.job == job.id);
        let current = table.0.iter().rev().find(is_current);
        let blocked = current.is_some_and(|job| job.output.log.is_full());
        let open = self.interpreter.iter().filter(move |_| !blocked);
        open.flat_map(|interpreter| interpreter.pipes.interests().chain(interpreter.interests()))
    }

    pub fn transfer(&mut self, ready: &[RawFd], table: &mut JobTable, launcher: &Launcher) {
        let Some(mut interpreter) = self.interpreter.take() else { return };
        interpreter.flush();
        interpreter.pipes.drain_ready(ready, self.sink(table));
        if interpreter.has_events(ready) {
            self.read_events(&mut interpreter, table, launcher);
        }
        self.interpreter = Some(interpreter);
    }

    pub fn exited(&mut self, pid: Pid, exit: Exit, table: &mut JobTable, launcher: &Launcher) {
        let Some(mut interpreter) = self.interpreter.take_if(|interpreter| interpreter.pid == pid)
        else {
            return;
        };
        self.read_events(&mut interpreter, table, launcher);
        interpreter.pipes.drain(self.sink(table));
        self.dying = false;
        let reset = std::mem::take(&mut self.resetting);

        let current = self.current.take();
        let unstarted = current.as_ref().is_some_and(|current| current.start_by.is_some());
        let had_state = interpreter.cells > u64::from(unstarted);
        self.lost |= had_state && !reset;
        for cell in self.queue.iter().filter(|_| had_state && !reset) {
            table.get(&cell.job).into_iter().for_each(|job| job.state_lost = true);
        }
        if let Some(Current { cell, .. }) = current
            && let Some(job) = table.get(&cell.job)
        {
            job.state_lost |= had_state;
            match (unstarted, had_state || interpreter.prestarted) {
                (false, _) => job.end(exit.into()),
                (true, true) => self.queue.push_front(cell),
                (true, false) => job.end(self.failed_start(exit)),
            }
        }
        self.hand_over_pipes(interpreter, table);
    }

    /// The running interpreter's processes.
    pub fn cgroup(&self) -> Option<&Arc<Cgroup>> {
        self.interpreter.as_ref().map(|interpreter| &interpreter.cgroup)
    }

    /// Kills the interpreter for the memory that it holds.
    pub fn kill_for_memory(&mut self, table: &mut JobTable) {
        match self.current.as_ref().and_then(|current| table.get(&current.cell.job)) {
            Some(job) => job.kill(Status::OutOfMemory),
            None => self.killed_for_memory = true,
        }
        self.kill_interpreter();
    }

    pub fn current_job(&self) -> Option<&str> {
        self.current.as_ref().map(|current| &*current.cell.job)
    }

    pub fn is_queued(&self, job: &str) -> bool {
        self.queue.iter().any(|cell| cell.job == job)
    }

    fn program(&self, Launcher { envs, .. }: &Launcher) -> Result<PathBuf> {
        environment::require_program(self.language.program(), envs)?;
        environment::require_program(self.driver.command[0], envs)
    }

    fn has_run(&self, job: &Job) -> bool {
        (job.language, job.uid, &job.context)
            == (Some(self.language), self.caller.account.uid, &self.context)
    }

    fn reset(&mut self, table: &mut JobTable) {
        let cells = self.current.iter().map(|current| &current.cell).chain(&self.queue);
        for cell in cells {
            if let Some(job) = table.get(&cell.job) {
                job.notes.push("a later call reset the interpreter".into());
                job.kill(Status::Killed);
            }
        }
        self.kill_interpreter();
        (self.resetting, self.lost, self.notebook_cells) = (self.dying, false, 0);
        self.idle_output = IdleOutput::default();
    }

    fn kill_interpreter(&mut self) {
        if let Some(interpreter) = &self.interpreter {
            let _ = kill(interpreter.pid, Signal::SIGKILL);
            self.dying = true;
        }
    }

    /// Gives up on an interpreter that does not get round to starting its cell.
    fn watch_start(&mut self, table: &mut JobTable) {
        let Some(Current { cell, start_by: Some(start_by) }) = &mut self.current else { return };
        let now = clock::now();
        if table.get(&cell.job).is_some_and(|job| job.is_stopping()) {
            let has_state =
                self.interpreter.as_ref().is_some_and(|interpreter| interpreter.cells > 1);
            *start_by = (*start_by).min(if has_state { now + GRACE } else { now });
        }
        if *start_by <= now {
            self.kill_interpreter();
        }
    }

    fn dispatch(&mut self, cell: &Pending, launcher: &Launcher) -> Result<()> {
        let sent = self.started(launcher)?.send(&cell.code, &cell.envs);
        sent.map_err(|error| refuse(format_args!("start {}", self.language), error))
    }

    fn started(&mut self, launcher: &Launcher) -> Result<&mut Interpreter> {
        let interpreter = match self.interpreter.take() {
            Some(interpreter) => interpreter,
            None => {
                Interpreter::start(self.driver, &self.program(launcher)?, &self.caller, launcher)
                    .map_err(|error| refuse(format_args!("start {}", self.language), error))?
            }
        };
        Ok(self.interpreter.insert(interpreter))
    }

    fn read_events(
        &mut self,
        interpreter: &mut Interpreter,
        table: &mut JobTable,
        launcher: &Launcher,
    ) {
        for event in interpreter.events() {
            if std::mem::take(&mut interpreter.warming_up) {
                interpreter.pipes.drain(&mut self.idle_output);
                self.idle_output = IdleOutput::default();
            }
            let Some(current) = &mut self.current else { return };
            let Some(job) = table.get(&current.cell.job) else { return };
            if current.start_by.take().is_some() {
                job.begin(interpreter.pid, interpreter.cgroup.clone());
            }
            if let Some(output) = event.output {
                interpreter.pipes.drain(&mut job.output);
                job.output.log.add_event(&output);
            }
            if let Some(finished) = event.finished {
                // The driver wrote the cell's output before this event, so it is all in the pipes.
                interpreter.pipes.drain(&mut job.output);
                if !interpreter.leave_cgroup(&launcher.cgroups).unwrap_or(false) {
                    job.cgroup = None;
                }
                finish(job, finished);
                self.current = None;
            }
        }
    }

    /// Output belongs to the running cell, or else to the last one that left a process running.
    fn sink<'a>(&'a mut self, table: &'a mut JobTable) -> &'a mut dyn Sink {
        let owns = |job: &&mut Job| match &self.current {
            Some(current) => current.cell.job == job.id,
            None => self.has_run(job) && job.left_behind() > 0,
        };
        match table.0.iter_mut().rev().find(owns) {
            Some(job) => &mut job.output,
            None => &mut self.idle_output,
        }
    }

    fn failed_start(&self, exit: Exit) -> Outcome {
        let cause = match exit {
            Exit::Code(code) => format!("exited with code {code}"),
            Exit::Signal(_) => {
                format!("was killed, or took over {} s to start,", START_TIMEOUT.as_secs())
            }
        };
        let error = format!("{} {cause} before it could run the code; see stderr", self.language);
        Outcome::of(Status::Failed, Some(error))
    }

    /// Ends a dead interpreter's helpers, and keeps its pipes open for the processes that remain.
    fn hand_over_pipes(&self, interpreter: Interpreter, table: &mut JobTable) {
        let mut pipes = Some(interpreter.pipes);
        for job in table.0.iter_mut().rev().filter(|job| self.has_run(job)) {
            if job.left_behind() == 0 {
                if job.is_done() && job.cgroup.is_some() {
                    job.kill(Status::Killed);
                }
            } else if let Some(pipes) = pipes.take_if(|_| !job.pipes.is_open()) {
                job.pipes = pipes;
            }
        }
    }
}

fn finish(job: &mut Job, finished: Finished) {
    job.helpers = finished.helpers;
    job.images =
        first(finished.images, MAX_IMAGES, "pictures in /tmp/outputs are listed", &mut job.notes);
    let notes = first(finished.notes, MAX_NOTES, "notes are given", &mut job.notes);
    job.notes.extend(notes.into_iter().map(Note::from));
    job.notes.extend(finished.cut.then(|| CUT.into()));
    job.end(Outcome {
        value: finished.value,
        error: finished.error,
        cut: finished.cut,
        ..Exit::Code(finished.exit_code).into()
    });
}

/// Says so in `notes` if any are left out.
fn first(mut all: Vec<String>, most: usize, what: &str, notes: &mut Vec<Note>) -> Vec<String> {
    if all.len() > most {
        notes.push(format!("only the first {most} of {} {what}", all.len()).into());
    }
    all.truncate(most);
    all
}
