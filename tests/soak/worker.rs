//! One client: it makes calls, and holds every answer to what it has been told before.

use std::any::Any;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::model::Model;
use crate::owner::{Connection, Owner};
use crate::support::*;
use crate::{Shared, actions, faults};

pub const MEMORY_MB: u64 = 256;
pub const DISK_MB: u64 = 64;

const DAMAGE: &str = "lost some of its writes";

/// Gives up, with None, at the first call that fails.
pub type Action = (&'static str, fn(&mut Worker) -> Option<()>);

pub struct Worker<'a> {
    pub shared: &'a Shared<'a>,
    pub owner: &'a Owner,
    connection: Connection,
    pub name: String,
    pub uses_python: bool,
    pub random: StdRng,
    pub id: Option<String>,
    pub model: Model,
    /// What its snapshot holds.
    pub snapshot: Option<Model>,
    pub last_number: u64,
    /// It has killed a part of its sandbox's gVisor, and no result has said so yet.
    pub has_crashed: bool,
    /// A second client, which reads nothing.
    pub unread_connection: Option<Box<dyn Any>>,
}

impl<'a> Worker<'a> {
    pub fn new(shared: &'a Shared<'a>, owner: &'a Owner, index: usize, seed: u64) -> Self {
        Self {
            shared,
            owner,
            connection: owner.connect(shared.daemon),
            name: format!("{}-{index}", owner.name),
            uses_python: index < 4,
            random: StdRng::seed_from_u64(seed + index as u64),
            id: None,
            model: Model::new(),
            snapshot: None,
            last_number: 0,
            has_crashed: false,
            unread_connection: None,
        }
    }

    pub fn work(mut self) {
        let mut actions = Vec::new();
        while !self.shared.over.load(Ordering::Relaxed) {
            if actions.is_empty() {
                let hogs = if self.owner.is_greedy { faults::HOGS } else { &[] };
                actions = [actions::ALL, &actions::OFTEN.repeat(3), faults::COMMON, hogs].concat();
                actions.shuffle(&mut self.random);
            }
            if self.id.is_none() && actions::create(&mut self).is_none() {
                self.think(1000);
                continue;
            }
            let ((name, action), since) = (actions.pop().unwrap(), Instant::now());
            action(&mut self).inspect(|()| self.shared.stats.count(&format!("action {name}")));
            if !self.owner.is_greedy {
                // Now and then for long enough that the sandbox hibernates, and longer on a slow
                // host.
                let longest = if self.random.random_ratio(1, 30) { 16_000 } else { 600 };
                self.think(longest + 3 * since.elapsed().as_millis() as u64);
            }
        }
        self.clear_up();
    }

    pub fn think(&mut self, longest_ms: u64) {
        self.shared.wait(Duration::from_millis(self.random.random_range(0..longest_ms)));
    }

    pub fn call(&self, tool: &str, arguments: Value) -> Result<Value, String> {
        let since = Instant::now();
        let outcome = self.connection.call(tool, arguments);
        self.shared.stats.time(self.owner.name, since.elapsed());
        self.shared.stats.count(&match &outcome {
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
                let is_excused = self.model.is_damaged
                    || [DAMAGE, "may be damaged"].iter().any(|it| error.contains(it));
                assert!(by_crash || is_excused || blames_the_disk(&error), "{context}");
                return None;
            }
        };
        if let Some(at) = result["damaged_at"].as_i64() {
            let way =
                *self.shared.stats.fillings.lock().unwrap().range(..=at).next_back().unwrap().1;
            self.shared.stats.count(&format!("warning of damage, with the disk filled {way}"));
            self.model.is_damaged = true;
        }
        if result["rolled_back_to"].is_u64() {
            assert!(self.may_have_crashed(&result["notes"].to_string()), "{context}");
            let to_start = result["notes"].to_string().contains("to its start");
            self.shared.stats.count(if to_start {
                "rollback to the start"
            } else {
                "rollback by a crash"
            });
            self.model.roll_back(self.shared.daemon.has_host_storage());
        } else if result["notes"].to_string().contains("has restarted") {
            assert!(self.has_crashed && result["state_lost"] == true, "{context}");
            self.shared.stats.count("restart on its files");
            self.model.variable.holds(0);
        } else if result["state_lost"] == true {
            self.shared.stats.count("loss of variables");
            self.model.variable.may_hold(0);
        }
        Some(result)
    }

    /// For a run that must go well unless it could not write.
    #[track_caller]
    pub fn run(&mut self, tool: &str, arguments: Value) -> Option<Value> {
        let run = self.on(tool, merged(json!({"wait": 110}), arguments))?;
        let is_excused = self.model.is_damaged || is_about_a_full_disk(&run.to_string());
        assert!(run["status"] == "ok" || is_excused, "{run}");
        (run["status"] == "ok").then_some(run)
    }

    fn may_have_crashed(&self, words: &str) -> bool {
        self.has_crashed || words.contains(DAMAGE)
    }

    fn clear_up(mut self) {
        self.unread_connection = None;
        eventually("the sandbox can be read", || {
            self.id.is_none() || actions::verify(&mut self).is_some()
        });
        actions::kill(&mut self);
        eventually("the snapshot is gone", || {
            self.snapshot.is_none() || actions::delete_snapshot(&mut self).is_some()
        });
    }
}

fn blames_the_disk(error: &str) -> bool {
    error.starts_with("unavailable: ") && error.contains("disk")
        || error.starts_with("limit_exceeded: ")
            && (is_about_a_full_disk(error) || error.contains("left of the disk"))
}
