//! One client: it makes calls, and holds every answer to what it has been told before.

use std::any::Any;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::ledger::Ledger;
use crate::owner::{Connection, Owner};
use crate::support::*;
use crate::{Stage, acts, mischief};

pub const MEMORY_MB: u64 = 256;
pub const DISK_MB: u64 = 64;

const DAMAGE: &str = "lost some of its writes";

/// Gives up, with None, at the first call that fails.
pub type Act = (&'static str, fn(&mut Worker) -> Option<()>);

pub struct Worker<'a> {
    pub stage: &'a Stage<'a>,
    pub owner: &'a Owner,
    connection: Connection,
    pub name: String,
    pub uses_python: bool,
    pub random: StdRng,
    pub id: Option<String>,
    pub ledger: Ledger,
    /// What its snapshot holds.
    pub snapshot: Option<Ledger>,
    pub last_number: u64,
    /// It has killed a part of its sandbox's gVisor, and no result has said so yet.
    pub has_crashed: bool,
    /// A second client, which reads nothing.
    pub unheeding: Option<Box<dyn Any>>,
}

impl<'a> Worker<'a> {
    pub fn new(stage: &'a Stage<'a>, owner: &'a Owner, index: usize, seed: u64) -> Self {
        Self {
            stage,
            owner,
            connection: owner.connect(stage.daemon),
            name: format!("{}-{index}", owner.name),
            uses_python: index < 4,
            random: StdRng::seed_from_u64(seed + index as u64),
            id: None,
            ledger: Ledger::new(),
            snapshot: None,
            last_number: 0,
            has_crashed: false,
            unheeding: None,
        }
    }

    pub fn work(mut self) {
        let mut acts = Vec::new();
        while !self.stage.over.load(Ordering::Relaxed) {
            if acts.is_empty() {
                let hogs = if self.owner.is_greedy { mischief::HOGS } else { &[] };
                acts = [acts::ALL, &acts::OFTEN.repeat(3), mischief::ANYONES, hogs].concat();
                acts.shuffle(&mut self.random);
            }
            if self.id.is_none() && acts::create(&mut self).is_none() {
                self.think(1000);
                continue;
            }
            let ((name, act), since) = (acts.pop().unwrap(), Instant::now());
            act(&mut self).inspect(|()| self.stage.tally.count(&format!("act {name}")));
            if !self.owner.is_greedy {
                // Now and then for long enough that the sandbox hibernates, and longer on a slow host.
                let longest = if self.random.random_ratio(1, 30) { 16_000 } else { 600 };
                self.think(longest + 3 * since.elapsed().as_millis() as u64);
            }
        }
        self.clear_up();
    }

    pub fn think(&mut self, longest_ms: u64) {
        self.stage.wait(Duration::from_millis(self.random.random_range(0..longest_ms)));
    }

    pub fn call(&self, tool: &str, arguments: Value) -> Result<Value, String> {
        let since = Instant::now();
        let outcome = self.connection.call(tool, arguments);
        self.stage.tally.time(self.owner.name, since.elapsed());
        self.stage.tally.count(&match &outcome {
            Ok(_) => format!("tool {tool}"),
            Err(error) if error.starts_with("internal: ") && !error.contains(DAMAGE) => {
                format!("error {error}")
            }
            Err(error) => format!("error {}", error.split(':').next().unwrap()),
        });
        outcome
    }

    /// For a call that only a full disk may refuse.
    #[track_caller]
    pub fn attempt(&self, tool: &str, arguments: Value) -> Option<Value> {
        let outcome = self.call(tool, arguments);
        outcome.inspect_err(|error| assert!(blames_the_disk(error), "{tool}: {error}")).ok()
    }

    /// Calls a tool on its sandbox, and takes note of whatever the answer says was lost.
    #[track_caller]
    pub fn on(&mut self, tool: &str, arguments: Value) -> Option<Value> {
        let outcome = self.call(tool, merged(json!({"sandbox_id": self.id.as_ref()?}), arguments));
        let context =
            format!("{} {:?}, {tool}: {:.2000}", self.name, self.id, format!("{outcome:?}"));
        let result = match outcome {
            Ok(result) => result,
            Err(error) => {
                assert!(!error.starts_with("ended: "), "{context}");
                let by_crash = self.may_have_crashed(&error) && !error.starts_with("internal: ");
                let is_excused = self.ledger.is_damaged
                    || [DAMAGE, "may be damaged"].iter().any(|it| error.contains(it));
                assert!(by_crash || is_excused || blames_the_disk(&error), "{context}");
                return None;
            }
        };
        if let Some(at) = result["damaged_at"].as_i64() {
            let way =
                *self.stage.tally.fillings.lock().unwrap().range(..=at).next_back().unwrap().1;
            self.stage.tally.count(&format!("warning of damage, with the disk filled {way}"));
            self.ledger.is_damaged = true;
        }
        if result["rolled_back_to"].is_u64() {
            assert!(self.may_have_crashed(&result["notes"].to_string()), "{context}");
            let to_start = result["notes"].to_string().contains("to its start");
            self.stage.tally.count(if to_start {
                "rollback to the start"
            } else {
                "rollback by a crash"
            });
            self.ledger.roll_back();
        } else if result["state_lost"] == true {
            self.stage.tally.count("loss of variables");
            self.ledger.variable.may_hold(0);
        }
        Some(result)
    }

    /// For a run that must go well unless it could not write.
    #[track_caller]
    pub fn run(&mut self, tool: &str, arguments: Value) -> Option<Value> {
        let run = self.on(tool, arguments)?;
        let is_excused = self.ledger.is_damaged || run.to_string().contains("o space left");
        assert!(run["status"] == "ok" || is_excused, "{run}");
        (run["status"] == "ok").then_some(run)
    }

    fn may_have_crashed(&self, words: &str) -> bool {
        self.has_crashed || words.contains(DAMAGE)
    }

    fn clear_up(mut self) {
        self.unheeding = None;
        eventually("the sandbox can be read", || {
            self.id.is_none() || acts::verify(&mut self).is_some()
        });
        acts::kill(&mut self);
        eventually("the snapshot is gone", || {
            self.snapshot.is_none() || acts::delete_snapshot(&mut self).is_some()
        });
    }
}

fn blames_the_disk(error: &str) -> bool {
    error.starts_with("unavailable: ") && error.contains("disk")
        || error.starts_with("limit_exceeded: ") && error.contains("no space left")
}
