//! Drives the lifecycle with random calls, timers and failures, against a model of gVisor in which
//! a sandbox's whole state is one number.

use proptest::prelude::*;

use super::*;
use crate::util::testing::seeded;

#[derive(Clone, Debug)]
enum Event {
    /// `HibernatedIfIdle` is the idle timer, and `HibernatedNow` a shutdown that has stopped
    /// waiting for calls.
    Want(RequiredState),
    Inspect,
    CallLeaves,
    Busy(bool),
    /// Takes one step, which fails if it can and this says so.
    Step(bool),
    /// Whether it has a checkpoint of its own.
    GvisorDies(bool),
    /// Fails if this says so.
    Autosave(bool),
    /// A pause or a resume fails.
    PauseFails,
    /// The next daemon adopts the instance, stuck or not.
    DaemonDies(bool),
}

fn event() -> impl Strategy<Value = Event> {
    use RequiredState::*;
    let required_state = prop::sample::select(vec![
        Running,
        Running,
        Running,
        Saved,
        Hibernated,
        HibernatedIfIdle,
        HibernatedNow,
        Any,
    ]);
    prop_oneof![
        8 => required_state.prop_map(Event::Want),
        1 => Just(Event::Inspect),
        5 => Just(Event::CallLeaves),
        2 => any::<bool>().prop_map(Event::Busy),
        24 => prop::bool::weighted(0.15).prop_map(Event::Step),
        1 => any::<bool>().prop_map(Event::GvisorDies),
        2 => prop::bool::weighted(0.15).prop_map(Event::Autosave),
        1 => Just(Event::PauseFails),
        1 => any::<bool>().prop_map(Event::DaemonDies),
    ]
}

struct Instance {
    state: u32,
    /// None if nobody knows.
    pauses: Option<u32>,
}

struct Model {
    lifecycle: Lifecycle<RequiredState>,
    instance: Option<Instance>,
    checkpoint: u32,
    /// The state that users have been led to expect.
    expected: u32,
    queue: VecDeque<RequiredState>,
    active_calls: usize,
}

impl Model {
    fn apply(&mut self, event: Event) {
        match event {
            Event::Want(required_state) => {
                self.lifecycle.push(required_state, required_state);
                self.queue.push_back(required_state);
            }
            Event::Inspect => self.active_calls += usize::from(self.lifecycle.try_enter()),
            Event::CallLeaves if self.active_calls > 0 => {
                self.lifecycle.call_ended();
                self.active_calls -= 1;
            }
            Event::Busy(busy) if self.runs() => self.lifecycle.set_busy(busy),
            Event::Step(fails) => {
                self.lifecycle.next_step().into_iter().for_each(|s| self.take(s, fails))
            }
            Event::Autosave(fails)
                if self.lifecycle.is_changed() && self.lifecycle.phase() != Phase::Stuck =>
            {
                let instance = self.instance.as_mut().unwrap();
                instance.pauses = Some(1);
                self.lifecycle.done(Step::Autosave);
                match fails {
                    true => self.lifecycle.set_changed(true),
                    false => self.checkpoint = instance.state,
                }
            }
            Event::GvisorDies(has_checkpoint) if self.instance.is_some() => {
                self.instance = None;
                if self.lifecycle.roll_back(has_checkpoint) {
                    self.expected = self.checkpoint;
                    self.lifecycle.remove(RequiredState::Saved);
                    self.queue.retain(|&required_state| required_state != RequiredState::Saved);
                }
            }
            Event::PauseFails if self.instance.is_some() => {
                self.instance.iter_mut().for_each(|instance| instance.pauses = None);
                self.lifecycle.mark_stuck(RequiredState::HibernatedNow);
                self.queue.push_front(RequiredState::HibernatedNow);
            }
            Event::DaemonDies(stuck) => {
                let phase = self.instance.as_mut().map_or(Phase::Hibernated, |instance| {
                    instance.pauses = instance.pauses.filter(|_| !stuck).and(Some(0));
                    instance.pauses.map_or(Phase::Stuck, |_| Phase::Running)
                });
                (self.lifecycle, self.queue, self.active_calls) =
                    (Lifecycle::new(phase), [].into(), 0);
            }
            _ => {}
        }
        // A guest that runs may change at any moment.
        if let Some(instance) = self.instance.as_mut().filter(|it| it.pauses == Some(0)) {
            instance.state += 1;
            self.expected += 1;
        }
        let state = self.instance.as_ref().map_or(self.checkpoint, |instance| instance.state);
        assert_eq!(state, self.expected, "state was lost, and nobody was told");
    }

    fn take(&mut self, step: Step, fails: bool) {
        match (step, &mut self.instance) {
            (Step::Serve, _) => return self.serve(),
            (Step::Pause, Some(Instance { pauses: Some(count @ 0), .. })) => {
                assert_eq!(self.active_calls, 0, "a call is inside");
                *count = 1;
            }
            (Step::Resume, Some(Instance { pauses: Some(count @ 1), .. })) => *count = 0,
            (Step::Save, Some(Instance { pauses: pauses @ (Some(0) | None), state })) => {
                *pauses = pauses.and(Some(1));
                self.checkpoint = if fails { self.checkpoint } else { *state };
            }
            (Step::Unload, Some(_)) => {
                assert!(
                    self.active_calls == 0 || self.queue[0] == RequiredState::HibernatedNow,
                    "a call was cut off"
                );
                self.instance = None;
            }
            (Step::Wake, None) => {
                let restored = Instance { state: self.checkpoint, pauses: Some(0) };
                self.instance = (!fails).then_some(restored);
            }
            _ => panic!("gVisor cannot {step:?} now"),
        }
        if fails && matches!(step, Step::Save | Step::Wake) {
            self.lifecycle.paused();
            assert_eq!(self.lifecycle.cancel_head(), Some(self.queue.pop_front().unwrap()));
            if self.lifecycle.phase() == Phase::Stuck
                && (self.active_calls > 0 || self.lifecycle.is_busy())
            {
                self.apply(Event::GvisorDies(true));
            }
        } else {
            self.lifecycle.done(step);
        }
    }

    fn serve(&mut self) {
        let required_state = self.queue.pop_front().unwrap();
        assert_eq!(self.lifecycle.serve(), Some(required_state), "requests are served in order");
        self.active_calls += usize::from(required_state == RequiredState::Running);
        let met = match required_state {
            RequiredState::Running => self.runs(),
            RequiredState::Saved => self.checkpoint == self.expected,
            RequiredState::Hibernated | RequiredState::HibernatedNow => self.instance.is_none(),
            RequiredState::HibernatedIfIdle => self.instance.is_none() || !self.queue.is_empty(),
            RequiredState::Any => true,
        };
        assert!(met, "{required_state:?} was served too soon");
    }

    fn runs(&self) -> bool {
        self.instance.as_ref().is_some_and(|instance| instance.pauses == Some(0))
    }

    /// Runs until nothing is left to do, with no more failures, ending calls when it can.
    fn settle(&mut self) {
        for _ in 0..8 * (self.queue.len() + self.active_calls + 1) {
            match self.lifecycle.next_step() {
                Some(_) => self.apply(Event::Step(false)),
                None if self.active_calls > 0 => {
                    assert!(self.runs() || self.instance.is_none(), "a call waits for ever");
                    self.apply(Event::CallLeaves);
                }
                None => return,
            }
        }
        panic!("the lifecycle goes round in circles");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_request_is_served_and_every_loss_is_reported(events in prop::collection::vec(event(), 0..400)) {
        let mut model = Model {
            lifecycle: Lifecycle::new(Phase::Hibernated),
            instance: None,
            checkpoint: 0,
            expected: 0,
            queue: VecDeque::new(),
            active_calls: 0,
        };
        events.into_iter().for_each(|event| model.apply(event));
        model.settle();
        prop_assert!(model.queue.is_empty());
        prop_assert_eq!(model.runs(), model.lifecycle.is_busy(), "it runs exactly while a job is live");
    }
}
