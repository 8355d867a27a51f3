//! Kills the daemon at seeded random moments, under clients that do everything at once.
//!
//! `CRYOBOX_TEST_KILLS` sets the number of kills, and `CRYOBOX_TEST_SEED` the seed.

use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::support::*;

const CLIENTS: u64 = 3;

/// What a sandbox must hold: a number in a variable, and another in a file. Each write is of a
/// larger number than any before it.
#[derive(Clone, Default)]
struct Expected {
    variable: Vec<u64>,
    file: Vec<u64>,
}

struct Worker<'a> {
    client: Client,
    name: String,
    random: StdRng,
    /// A value that was acknowledged comes first. The others were cut off, and may have been done.
    sandbox: Option<Expected>,
    snapshot: Option<Expected>,
    writes: u64,
    acknowledged: &'a AtomicU64,
}

impl Worker<'_> {
    /// None if the daemon died first.
    #[track_caller]
    fn attempt(&self, tool: &str, arguments: Value) -> Option<Result<Value, String>> {
        match self.client.outcome(self.client.start(tool, arguments)) {
            Err(error) if error.starts_with("interrupted: the daemon went away") => None,
            Err(error) if error.starts_with("unavailable: the daemon could not start: signal") => {
                None
            }
            outcome => {
                self.acknowledged.fetch_add(1, Ordering::Relaxed);
                Some(outcome)
            }
        }
    }

    #[track_caller]
    fn on_sandbox(&self, tool: &str, arguments: Value) -> Option<Value> {
        let result =
            self.attempt(tool, merged(json!({"sandbox_id": self.name}), arguments))?.unwrap();
        check(&result, json!({"rolled_back_to": null, "state_lost": null}));
        Some(result)
    }

    fn insist<T>(&self, attempt: impl Fn() -> Option<T>) -> T {
        std::iter::repeat_with(attempt).flatten().next().unwrap()
    }

    fn step(&mut self) {
        let Some(mut expected) = self.sandbox.take() else { return self.create() };
        self.writes += 1;
        let n = self.writes;
        let note = |values: &mut Vec<u64>, result: Option<Value>| {
            values.retain(|_| result.is_none());
            values.push(n);
        };
        match self.random.random_range(0..40) {
            0 => return self.kill(),
            1 => {
                let snapshot = json!({"name": self.name, "replace": true});
                self.insist(|| self.on_sandbox("createSnapshot", snapshot.clone()));
                self.snapshot = Some(expected.clone());
            }
            2 if self.snapshot.is_some() => {
                self.insist(|| {
                    self.on_sandbox("restoreSnapshot", json!({"snapshot_id": self.name}))
                });
                expected = self.snapshot.clone().unwrap();
            }
            3..=5 => {
                self.on_sandbox("updateSandbox", json!({"hibernate": true}));
                std::thread::sleep(Duration::from_millis(self.random.random_range(0..800)));
            }
            6..=15 => {
                let files =
                    json!({"file_list": [{"save_path": "n", "content": format!("{n:<65500}")}]});
                note(&mut expected.file, self.on_sandbox("writeSandboxFiles", files));
            }
            16..=30 => {
                // A cell that ran twice would find its own number.
                let code = format!("(( ${{v:-0}} < {n} )) || twice=1; v={n}");
                let cell = json!({"language": "bash", "code": code});
                note(&mut expected.variable, self.on_sandbox("runCode", cell));
            }
            _ => self.verify(&expected),
        }
        self.sandbox = Some(expected);
    }

    fn create(&mut self) {
        let snapshot = self.snapshot.clone().filter(|_| self.random.random());
        let from = snapshot.as_ref().map(|_| &self.name);
        let new = json!({"sandbox_name": self.name, "reuse": true, "image": "base", "from_snapshot": from});
        self.insist(|| self.attempt("createSandbox", new.clone())).unwrap();
        self.sandbox = Some(snapshot.unwrap_or(Expected { variable: vec![0], file: vec![0] }));
    }

    fn kill(&self) {
        let killed = self.insist(|| self.attempt("killSandbox", json!({"sandbox_id": self.name})));
        assert!(killed.as_ref().err().is_none_or(|error| error.contains("(killed)")), "{killed:?}");
    }

    fn verify(&self, expected: &Expected) {
        let cell =
            json!({"language": "bash", "code": "echo ${twice:-0} ${v:-0} $(cat n || echo 0)"});
        let run = self.insist(|| self.on_sandbox("runCode", cell.clone()));
        let found: Vec<u64> =
            text(&run["stdout"]).split_whitespace().map(|n| n.parse().unwrap()).collect();
        let sound = found[0] == 0
            && expected.variable.contains(&found[1])
            && expected.file.contains(&found[2]);
        assert!(
            sound,
            "{} has {found:?}, not {:?} and {:?}",
            self.name, expected.variable, expected.file
        );
    }

    fn finish(self) {
        if let Some(expected) = &self.sandbox {
            self.verify(expected);
            self.kill();
        }
        if self.snapshot.is_some() {
            self.client.call("deleteSnapshot", json!({"snapshot_id": self.name}));
        }
    }
}

/// Tells the workers to finish, when it is dropped.
struct Over<'a>(&'a AtomicBool);

impl Drop for Over<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// The present daemon. A dead one's socket lasts a moment longer if it was just starting a child.
fn listener(daemon: &Daemon) -> Option<i32> {
    let socket = UnixStream::connect(daemon.state.join("control.sock")).ok()?;
    let pid = getsockopt(&socket, sockopt::PeerCredentials).unwrap().pid();
    Some(pid).filter(|&pid| !host::status(pid, "State").is_empty())
}

#[test]
fn nothing_acknowledged_is_lost_however_often_the_daemon_is_killed() {
    let (kills, seed) = (setting("CRYOBOX_TEST_KILLS", 25), setting("CRYOBOX_TEST_SEED", 1));
    // With spares, which each kill leaves as debris. No daemon would live to finish a template.
    // Every checkpoint is packed at once, so kills also fall amid packing and removing chunks.
    let config = "pool_size = 0\ntemplates = false\nunpacked_mb = 0";
    let daemon = Daemon::with(Setup { on_demand: true, warm: true, config, ..Setup::default() });
    let (over, acknowledged) = (&AtomicBool::new(false), &AtomicU64::new(0));
    std::thread::scope(|scope| {
        let work = |index| {
            let command = daemon.command(&["mcp"]);
            scope.spawn(move || {
                let mut worker = Worker {
                    client: Client::stdio(command).initialized(),
                    name: format!("worker-{index}"),
                    random: StdRng::seed_from_u64(seed * 1000 + index),
                    sandbox: None,
                    snapshot: None,
                    writes: 0,
                    acknowledged,
                };
                while !over.load(Ordering::Relaxed) {
                    worker.step();
                }
                worker.finish();
            })
        };
        let workers: Vec<_> = (1..=CLIENTS).map(work).collect();
        let mut random = StdRng::seed_from_u64(seed);
        let _even_if_this_fails = Over(over);
        for round in (0..kills).take_while(|_| !workers.iter().any(|worker| worker.is_finished())) {
            // The clients start each daemon.
            let mut found = None;
            eventually("a daemon listens", || {
                found = listener(&daemon);
                found.is_some() || workers.iter().any(|worker| worker.is_finished())
            });
            let Some(pid) = found else { break };
            // On a slow machine, every daemon could otherwise die before its first answer.
            let enough = acknowledged.load(Ordering::Relaxed) + 3 * (round % 2);
            eventually("calls are answered", || acknowledged.load(Ordering::Relaxed) >= enough);
            std::thread::sleep(Duration::from_millis(random.random_range(0..1500)));
            kill(Pid::from_raw(pid), Signal::SIGKILL).unwrap();
            eventually("the daemon is dead", || host::status(pid, "State").is_empty());
        }
    });
    check(&daemon.client().call("listSandboxes", json!({})), json!({"sandboxes": []}));
    assert!(daemon.cli(&["stop"]).status.success());
    assert_eq!(daemon.traces(), [""; 0]);
    assert_eq!((daemon.checkpoints(), daemon.stored("chunks/packs")), (vec![], vec![]));
    let calls = acknowledged.load(Ordering::Relaxed);
    println!(
        "{kills} kills, {calls} calls answered, {} adoptions",
        daemon.log().matches("adopted").count()
    );
    assert!(calls > kills);
}
