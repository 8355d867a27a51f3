//! Decides when a sandbox runs, pauses, is saved, sleeps and wakes. It does nothing itself.
//!
//! Whatever is wanted of a sandbox joins one queue. The need at its head decides the next step,
//! until it can be served, so nothing is ever refused because of a transition. A step that fails
//! fails that one need and no other.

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
pub enum Need {
    /// It must run, and go on running until the call leaves.
    Call,
    /// Its checkpoint must hold its present state. Calls that are inside are held up, not ended.
    Snapshot,
    /// It must hibernate, once the calls that are inside have left.
    Hibernate,
    /// The same, unless something else is wanted first.
    Rest,
    /// It must hibernate, whoever is inside.
    Leave,
    /// It can be served in any phase.
    Turn,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Resume,
    Pause,
    /// Pause, and make a durable checkpoint. A failure may leave it paused.
    Save,
    /// The same as nobody has asked, at a moment that the task chooses. The guest keeps what it
    /// has started ahead, so a hibernation or a snapshot makes a smaller checkpoint of its own.
    Autosave,
    /// Destroy the instance, whose state is saved.
    Unload,
    Wake,
    /// The need at the head of the queue is met.
    Serve,
}

pub struct Lifecycle<T> {
    phase: Phase,
    queue: VecDeque<(Need, T)>,
    inside: usize,
    busy: bool,
    /// The guest has not run since a checkpoint that it was readied for.
    saved: bool,
    /// A crash would lose something.
    changed: bool,
}

impl<T> Lifecycle<T> {
    pub fn new(phase: Phase) -> Self {
        let saved = phase == Phase::Hibernated;
        Self { phase, queue: VecDeque::new(), inside: 0, busy: false, saved, changed: !saved }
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
        let may_be_running = self.phase == Phase::Running && (self.inside > 0 || self.busy);
        self.changed = self.phase != Phase::Hibernated && (changed || may_be_running);
    }

    pub fn inside(&self) -> usize {
        self.inside
    }

    pub fn head(&self) -> Option<Need> {
        self.queue.front().map(|(need, _)| *need)
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn in_use(&self) -> bool {
        self.inside > 0 || self.has_queue()
    }

    pub fn has_queue(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Whether it is awake, and being hibernated with no call to wait for.
    pub fn is_leaving(&self) -> bool {
        let wanted = matches!(self.queue.front(), Some((Need::Hibernate | Need::Rest, _)));
        wanted && self.inside == 0 && self.phase != Phase::Hibernated
    }

    /// Whether it goes on running after the save that is next.
    pub fn stays(&self) -> bool {
        matches!(self.queue.front(), Some((Need::Snapshot, _)))
    }

    pub fn is_busy(&self) -> bool {
        self.busy
    }

    /// Whether a job is live.
    pub fn set_busy(&mut self, busy: bool) {
        self.busy = busy;
        self.changed |= busy && self.phase == Phase::Running;
    }

    pub fn push(&mut self, need: Need, errand: T) {
        self.queue.push_back((need, errand));
    }

    /// Lets in a visitor who does not wake a sandbox. Returns false if it is not running.
    pub fn try_enter(&mut self) -> bool {
        let running = self.phase == Phase::Running;
        self.inside += usize::from(running);
        running
    }

    pub fn call_left(&mut self) {
        self.inside -= 1;
    }

    /// With a queue and no step, the head is waiting for calls to leave.
    pub fn next_step(&self) -> Option<Step> {
        use Phase::*;
        let Some(&(need, _)) = self.queue.front() else { return self.run_while_needed() };
        Some(match (need, self.phase) {
            (Need::Turn, _) | (Need::Call, Running) => Step::Serve,
            (Need::Call, Paused) => Step::Resume,
            (Need::Call, Hibernated) => Step::Wake,
            (Need::Snapshot, Hibernated) if !self.saved => Step::Wake,
            (_, Hibernated) => Step::Serve,
            (Need::Snapshot, _) if self.saved => Step::Serve,
            (Need::Rest, _) if self.queue.len() > 1 => Step::Serve,
            (Need::Hibernate | Need::Rest, _) if self.inside > 0 => return self.run_while_needed(),
            _ if self.saved => Step::Unload,
            // The agent has a part in a save.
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
        let (need, errand) = self.queue.pop_front()?;
        self.inside += usize::from(need == Need::Call);
        self.changed |= need == Need::Call;
        Some(errand)
    }

    /// Records that a save which failed had paused it.
    pub fn paused(&mut self) {
        self.stop_running();
    }

    /// The hibernation at the head waits no longer for those inside.
    pub fn insist(&mut self) {
        self.queue.front_mut().into_iter().for_each(|(need, _)| *need = Need::Leave);
    }

    /// Takes the errand at the head, unserved.
    pub fn give_up(&mut self) -> Option<T> {
        self.queue.pop_front().map(|(_, errand)| errand)
    }

    /// Takes all errands with this need, unserved.
    pub fn remove(&mut self, unwanted: Need) -> Vec<T> {
        let (removed, kept): (VecDeque<_>, _) =
            self.queue.drain(..).partition(|(need, _)| *need == unwanted);
        self.queue = kept;
        removed.into_iter().map(|(_, errand)| errand).collect()
    }

    /// Nobody knows whether the instance runs, so it must leave before anything else is done.
    pub fn stick(&mut self, errand: T) {
        (self.phase, self.saved, self.changed) = (Phase::Stuck, false, true);
        self.queue.push_front((Need::Leave, errand));
    }

    /// The instance has died, and the sandbox is back at its own checkpoint, or else at its start.
    /// Returns whether anything is lost.
    pub fn fall_back(&mut self, has_checkpoint: bool) -> bool {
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
        match (self.phase, self.inside > 0 || self.busy) {
            (Phase::Paused, true) => Some(Step::Resume),
            (Phase::Running, false) => Some(Step::Pause),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests;
