//! Decides when a sandbox runs and when it pauses. It does nothing itself.
//!
//! Calls are never refused because of a transition: they wait until the sandbox runs.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Running,
    Paused,
    Ended,
}

/// What the sandbox's task must do next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Resume,
    /// Let in the call that has waited longest.
    Admit,
    Pause,
}

#[derive(Debug)]
pub struct Lifecycle {
    state: State,
    waiting: usize,
    inside: usize,
    busy: bool,
}

impl Lifecycle {
    /// For a sandbox that has just booted.
    pub fn new() -> Self {
        Self { state: State::Running, waiting: 0, inside: 0, busy: false }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn in_use(&self) -> bool {
        self.waiting + self.inside > 0
    }

    pub fn call_arrived(&mut self) {
        self.waiting += 1;
    }

    /// Lets in a visitor who does not wake a sandbox. Returns false if it is not running.
    pub fn try_enter(&mut self) -> bool {
        let running = self.state == State::Running;
        self.inside += usize::from(running);
        running
    }

    pub fn call_left(&mut self) {
        self.inside -= 1;
    }

    pub fn set_busy(&mut self, busy: bool) {
        self.busy = busy;
    }

    pub fn next_step(&self) -> Option<Step> {
        match self.state {
            State::Paused if self.waiting > 0 || self.busy => Some(Step::Resume),
            State::Running if self.waiting > 0 => Some(Step::Admit),
            State::Running if self.inside == 0 && !self.busy => Some(Step::Pause),
            _ => None,
        }
    }

    pub fn done(&mut self, step: Step) {
        match step {
            Step::Resume => self.state = State::Running,
            Step::Admit => (self.waiting, self.inside) = (self.waiting - 1, self.inside + 1),
            Step::Pause => self.state = State::Paused,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[derive(Clone, Debug)]
    enum Event {
        Arrive,
        Visit,
        Leave,
        Busy(bool),
        Settle,
    }

    fn event() -> impl Strategy<Value = Event> {
        use Event::*;
        prop_oneof![
            Just(Arrive),
            Just(Visit),
            Just(Leave),
            Just(Settle),
            any::<bool>().prop_map(Busy)
        ]
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_sandbox_runs_exactly_while_it_is_needed(events in prop::collection::vec(event(), 0..80)) {
            let mut life = Lifecycle::new();
            let (mut pauses, mut waiting, mut inside, mut busy) = (0, 0, 0, false);
            for event in events {
                match event {
                    Event::Arrive => {
                        life.call_arrived();
                        waiting += 1;
                    }
                    Event::Visit => inside += i32::from(life.try_enter()),
                    Event::Leave if inside == 0 => {}
                    Event::Leave => {
                        life.call_left();
                        inside -= 1;
                    }
                    Event::Busy(now) => {
                        life.set_busy(now);
                        busy = now;
                    }
                    Event::Settle => {
                        while let Some(step) = life.next_step() {
                            match step {
                                Step::Pause => pauses += 1,
                                Step::Resume => pauses -= 1,
                                Step::Admit => (waiting, inside) = (waiting - 1, inside + 1),
                            }
                            life.done(step);
                            prop_assert!(pauses == 0 || pauses == 1, "pauses must alternate with \
                             resumes");
                        }
                        prop_assert_eq!(waiting, 0);
                        prop_assert_eq!(pauses == 0, inside > 0 || busy);
                    }
                }
                prop_assert!(pauses == 0 || inside == 0, "a call is inside a paused sandbox");
            }
        }
    }
}
