//! The state machine that decides when a sandbox runs, pauses, is saved, hibernates and wakes. It
//! does no I/O.
//!
//! Every request joins one queue. The [`RequiredState`] of the request at its head decides the next
//! step, until that request can be served, so nothing is ever refused because of a transition. A
//! step that fails fails only that request.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Running,
    Paused,
    /// A pause or a resume was cut short, or failed. It can only be saved and restored.
    Stuck,
    /// There is a checkpoint, and no instance.
    Hibernated,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequiredState {
    /// It must run, and go on running until the call ends.
    Running,
    /// Its checkpoint must hold its present state. Active calls are delayed, not ended.
    Saved,
    /// It must hibernate, once the active calls have ended.
    Hibernated,
    /// The same, unless another request arrives first.
    HibernatedIfIdle,
    /// It must hibernate, even with active calls.
    HibernatedNow,
    /// It can be served in any phase.
    Any,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Resume,
    Pause,
    /// Pause, and make a durable checkpoint. A failure may leave it paused.
    Save,
    /// A save that nobody asked for, at a moment that the task chooses. The guest keeps the
    /// processes that it started in advance, so a hibernation or a snapshot makes a smaller
    /// checkpoint of its own.
    Autosave,
    /// Destroy the instance, whose state is saved.
    Unload,
    Wake,
    /// The request at the head of the queue has its required state.
    Serve,
}

pub struct Lifecycle<T> {
    phase: Phase,
    queue: VecDeque<(RequiredState, T)>,
    active_calls: usize,
    busy: bool,
    /// The guest has not run since a checkpoint that it was readied for.
    saved: bool,
    /// A crash would lose something.
    changed: bool,
}

impl<T> Lifecycle<T> {
    pub fn new(phase: Phase) -> Self {
        let saved = phase == Phase::Hibernated;
        Self { phase, queue: VecDeque::new(), active_calls: 0, busy: false, saved, changed: !saved }
    }

    /// For a sandbox that is just as its record would make it again.
    pub fn at_start(phase: Phase) -> Self {
        Self { changed: false, ..Self::new(phase) }
    }

    pub fn is_changed(&self) -> bool {
        self.changed
    }

    /// For an autosave that has failed, or a rollback.
    pub fn set_changed(&mut self, changed: bool) {
        let may_be_running = self.phase == Phase::Running && (self.active_calls > 0 || self.busy);
        self.changed = self.phase != Phase::Hibernated && (changed || may_be_running);
    }

    pub fn active_calls(&self) -> usize {
        self.active_calls
    }

    pub fn head(&self) -> Option<RequiredState> {
        self.queue.front().map(|(required_state, _)| *required_state)
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn in_use(&self) -> bool {
        self.active_calls > 0 || self.has_queue()
    }

    pub fn has_queue(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Whether it is awake, and being hibernated with no call to wait for.
    pub fn is_hibernating(&self) -> bool {
        let wanted = matches!(
            self.queue.front(),
            Some((RequiredState::Hibernated | RequiredState::HibernatedIfIdle, _))
        );
        wanted && self.active_calls == 0 && self.phase != Phase::Hibernated
    }

    /// Whether it goes on running after the save that is next.
    pub fn stays_awake(&self) -> bool {
        matches!(self.queue.front(), Some((RequiredState::Saved, _)))
    }

    pub fn is_busy(&self) -> bool {
        self.busy
    }

    /// Whether a job is live.
    pub fn set_busy(&mut self, busy: bool) {
        self.busy = busy;
        self.changed |= busy && self.phase == Phase::Running;
    }

    pub fn push(&mut self, required_state: RequiredState, request: T) {
        self.queue.push_back((required_state, request));
    }

    /// Admits a call that must not wake the sandbox. Returns false if it is not running.
    pub fn try_enter(&mut self) -> bool {
        let running = self.phase == Phase::Running;
        self.active_calls += usize::from(running);
        running
    }

    pub fn call_ended(&mut self) {
        self.active_calls -= 1;
    }

    /// With a queue and no step, the head is waiting for calls to end.
    pub fn next_step(&self) -> Option<Step> {
        use Phase::*;
        let Some(&(required_state, _)) = self.queue.front() else { return self.run_while_needed() };
        Some(match (required_state, self.phase) {
            (RequiredState::Any, _) | (RequiredState::Running, Running) => Step::Serve,
            (RequiredState::Running, Paused) => Step::Resume,
            (RequiredState::Running, Hibernated) => Step::Wake,
            (RequiredState::Saved, Hibernated) if !self.saved => Step::Wake,
            (_, Hibernated) => Step::Serve,
            (RequiredState::Saved, _) if self.saved => Step::Serve,
            (RequiredState::HibernatedIfIdle, _) if self.queue.len() > 1 => Step::Serve,
            (RequiredState::Hibernated | RequiredState::HibernatedIfIdle, _)
                if self.active_calls > 0 =>
            {
                return self.run_while_needed();
            }
            _ if self.saved => Step::Unload,
            // The guest agent must run to prepare for a save.
            (_, Paused) => Step::Resume,
            (_, Running | Stuck) => Step::Save,
        })
    }

    /// Records any step but `Serve`.
    pub fn done(&mut self, step: Step) {
        match step {
            Step::Resume | Step::Wake => {
                (self.phase, self.saved, self.changed) = (Phase::Running, false, true);
            }
            Step::Pause | Step::Save | Step::Autosave => {
                self.stop_running();
                self.saved = step == Step::Save;
                self.changed &= step == Step::Pause;
            }
            Step::Unload => (self.phase, self.busy) = (Phase::Hibernated, false),
            Step::Serve => {}
        }
    }

    pub fn serve(&mut self) -> Option<T> {
        let (required_state, request) = self.queue.pop_front()?;
        self.active_calls += usize::from(required_state == RequiredState::Running);
        self.changed |= required_state == RequiredState::Running;
        Some(request)
    }

    /// Records that a save which failed had paused it.
    pub fn paused(&mut self) {
        self.stop_running();
    }

    /// The hibernation at the head waits no longer for active calls.
    pub fn force_hibernation(&mut self) {
        self.queue
            .front_mut()
            .into_iter()
            .for_each(|(required_state, _)| *required_state = RequiredState::HibernatedNow);
    }

    /// Removes the request at the head without serving it.
    pub fn cancel_head(&mut self) -> Option<T> {
        self.queue.pop_front().map(|(_, request)| request)
    }

    /// Removes all requests with this required state without serving them.
    pub fn remove(&mut self, unwanted: RequiredState) -> Vec<T> {
        let (removed, kept): (VecDeque<_>, _) =
            self.queue.drain(..).partition(|(required_state, _)| *required_state == unwanted);
        self.queue = kept;
        removed.into_iter().map(|(_, request)| request).collect()
    }

    /// Nobody knows whether the instance runs, so it must be saved and destroyed before anything
    /// else is done.
    pub fn mark_stuck(&mut self, request: T) {
        (self.phase, self.saved, self.changed) = (Phase::Stuck, false, true);
        self.queue.push_front((RequiredState::HibernatedNow, request));
    }

    /// The instance has died, and the sandbox is back at its own checkpoint, or else at its start.
    /// Returns whether anything is lost.
    pub fn roll_back(&mut self, has_checkpoint: bool) -> bool {
        self.done(Step::Unload);
        self.saved = has_checkpoint;
        std::mem::take(&mut self.changed)
    }

    fn stop_running(&mut self) {
        if self.phase == Phase::Running {
            self.phase = Phase::Paused;
        }
    }

    fn run_while_needed(&self) -> Option<Step> {
        match (self.phase, self.active_calls > 0 || self.busy) {
            (Phase::Paused, true) => Some(Step::Resume),
            (Phase::Running, false) => Some(Step::Pause),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests;
