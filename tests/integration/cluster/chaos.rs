//! Seeded faults, under clients that go to any host and check every write that was acknowledged.
//!
//! `CRYOBOX_TEST_KILLS` sets the number of faults, and `CRYOBOX_TEST_SEED` the seed.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::support::*;

const LEASE_SECONDS: u64 = 6;
const CLIENTS: u64 = 3;
const MAX_SNAPSHOTS: usize = 4;

enum Outcome {
    Done(Value),
    /// It has not run.
    Refused,
    Unknown,
}

/// Each write appends a new number to a file on disk, and to one in memory.
struct Writer {
    token: String,
    id: String,
    random: StdRng,
    count: u64,
    /// What the sandbox must hold, with the second in which each was acknowledged.
    acknowledged: BTreeMap<u64, i64>,
    refused: Vec<u64>,
    /// An answer has been lost since the last, and may have had the notice of a rollback.
    has_missed: bool,
    snapshots: Vec<(Value, Vec<u64>)>,
    checks: u64,
    rollbacks: u64,
}

impl Writer {
    fn call(&mut self, tool: &str, arguments: Value) -> Outcome {
        let url = Cluster::url(self.random.random_range(0..3)) + "/mcp";
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "--connect-timeout", "1", "-m", "100", &url]);
        curl.args(Web::POST).args(["--oauth2-bearer", &self.token, "-w", "\n%{num_connects}"]);
        let output = curl.args(["-d", &Web::request(tool, arguments)]).output().unwrap();
        let response = String::from_utf8(output.stdout).unwrap();
        let (body, connections) = response.rsplit_once('\n').unwrap();
        let mut result =
            serde_json::from_str(body).map_or(Value::Null, |mut it: Value| it["result"].take());
        let error = result["content"][0]["text"].as_str().unwrap_or(body).to_owned();
        match result["structuredContent"].take() {
            done @ Value::Object(_) => Outcome::Done(done),
            _ if connections == "0" || error.starts_with("unavailable: ") => Outcome::Refused,
            _ if !output.status.success() || error.starts_with("interrupted: ") => Outcome::Unknown,
            _ => panic!("{tool} on {}: {body}", self.id),
        }
    }

    fn insist(&mut self, tool: &str, arguments: Value) -> Value {
        let mut result = None;
        eventually(&format!("{tool} succeeds"), || {
            if let Outcome::Done(done) = self.call(tool, arguments.clone()) {
                result = Some(done);
            }
            result.is_some()
        });
        result.unwrap()
    }

    fn step(&mut self) {
        let sandbox = json!({"sandbox_id": self.id});
        let outcome = match self.random.random_range(0..30) {
            0 | 1 => self.call("updateSandbox", merged(sandbox, json!({"hibernate": true}))),
            2 if self.snapshots.len() < MAX_SNAPSHOTS => self.call("createSnapshot", sandbox),
            _ => {
                self.write();
                return;
            }
        };
        match outcome {
            Outcome::Done(result) => {
                self.allow_for(&result["rolled_back_to"]);
                // After a lost answer, nobody knows what the sandbox held.
                if result["snapshot_id"].is_string() && !self.has_missed {
                    let held = self.acknowledged.keys().copied().collect();
                    self.snapshots.push((result["snapshot_id"].clone(), held));
                }
            }
            Outcome::Unknown => self.has_missed = true,
            Outcome::Refused => {}
        }
    }

    /// Returns whether it was acknowledged.
    fn write(&mut self) -> bool {
        self.count += 1;
        let cmd = format!("echo {} | tee -a /dev/shm/log >>/log; {READ}", self.count);
        let run = match self.call("runCommand", json!({"sandbox_id": self.id, "cmd": cmd})) {
            Outcome::Done(run) => run,
            outcome => {
                self.refused.extend(matches!(outcome, Outcome::Refused).then_some(self.count));
                self.has_missed |= matches!(outcome, Outcome::Unknown);
                return false;
            }
        };
        self.allow_for(&run["rolled_back_to"]);
        if std::mem::take(&mut self.has_missed) {
            let listed = self.insist("listSandboxes", json!({"sandbox_id": self.id}));
            let (to, held) = (&listed["sandboxes"][0]["rolled_back_to"], logs_in(&run));
            if self.acknowledged.keys().any(|it| !held[0].contains(it)) {
                self.allow_for(to);
            }
        }
        self.acknowledged.insert(self.count, jiff::Timestamp::now().as_second());
        for held in logs_in(&run) {
            let lost: Vec<_> = self.acknowledged.iter().filter(|it| !held.contains(it.0)).collect();
            assert!(lost.is_empty(), "{} has lost {lost:?}: {run}", self.id);
            assert!(self.refused.iter().all(|it| !held.contains(it)), "a refused write ran: {run}");
            assert!(
                held.iter().all(|one| held.iter().filter(|it| *it == one).count() == 1),
                "{run}"
            );
        }
        self.checks += 1;
        true
    }

    fn allow_for(&mut self, rolled_back_to: &Value) {
        if let Some(time) = rolled_back_to.as_i64() {
            self.acknowledged.retain(|_, at| *at < time);
            self.rollbacks += 1;
        }
    }

    fn check_at_the_end(&mut self) {
        eventually("a last write is acknowledged", || self.write());
        for (snapshot, expected) in self.snapshots.clone() {
            let copy = self.insist("createSandbox", json!({"from_snapshot": snapshot}));
            let sandbox = json!({"sandbox_id": copy["sandbox_id"]});
            let run = self.insist("runCommand", merged(sandbox.clone(), json!({"cmd": READ})));
            let is_whole = |held: &Vec<u64>| expected.iter().all(|it| held.contains(it));
            assert!(
                logs_in(&run).iter().all(is_whole),
                "{snapshot} lacks some of {expected:?}: {run}"
            );
            self.insist("killSandbox", sandbox);
        }
    }
}

const READ: &str = "echo $(cat /log); echo $(cat /dev/shm/log)";

fn logs_in(run: &Value) -> [Vec<u64>; 2] {
    check(run, json!({"status": "ok"}));
    let numbers = |line: &str| line.split_whitespace().map(|it| it.parse().unwrap()).collect();
    Vec::from_iter(text(&run["stdout"]).lines().map(numbers)).try_into().unwrap()
}

fn cause_fault(cluster: &mut Cluster, random: &mut StdRng, kind: u64) {
    let host = random.random_range(0..3);
    let leases: f64 = [0.2, 1.5, 2.5][random.random_range(0..3)];
    let wait = |leases: f64| sleep(Duration::from_secs(LEASE_SECONDS).mul_f64(leases));
    let name = ["kill", "partition", "stop", "database", "restart"][kind as usize % 5];
    // A shorter stop would be no fault.
    let leases = if name == "stop" { leases.max(1.5) } else { leases };
    println!("{} {name}, host {host}, for {leases} leases", jiff::Timestamp::now());
    match name {
        "kill" => cluster.hosts[host].signal(Signal::SIGKILL),
        "partition" => cluster.set_link(host, false),
        "database" => cluster.database.stop(),
        "restart" => cluster.hosts[host].signal(Signal::SIGTERM),
        _ => {
            let daemon = Pid::from_raw(cluster.hosts[host].pid());
            kill(daemon, Signal::SIGSTOP).unwrap();
            wait(leases);
            return kill(daemon, Signal::SIGCONT).unwrap();
        }
    }
    wait(leases);
}

#[test]
#[ignore = "slow"]
fn no_acknowledged_write_is_lost_unannounced_whatever_fails() {
    let (seed, faults) = (setting("CRYOBOX_TEST_SEED", 1), setting("CRYOBOX_TEST_KILLS", 15));
    let mut cluster = Cluster::start(LEASE_SECONDS, "");
    let token = Web::new(&cluster.hosts[0], "clients").token;
    let new_writer = |number| {
        let mut writer = Writer {
            token: token.clone(),
            id: String::new(),
            random: StdRng::seed_from_u64(seed * 100 + number),
            count: 0,
            acknowledged: BTreeMap::new(),
            refused: Vec::new(),
            has_missed: false,
            snapshots: Vec::new(),
            checks: 0,
            rollbacks: 0,
        };
        writer.id = text(&writer.insist("createSandbox", json!({}))["sandbox_id"]).into();
        writer
    };
    let (mut writers, is_over) =
        (Vec::from_iter((0..CLIENTS).map(new_writer)), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for writer in &mut writers {
            scope.spawn(|| {
                // It stops by itself even if the faults never end.
                for _ in (0..faults * 400).take_while(|_| !is_over.load(SeqCst)) {
                    writer.step();
                    sleep(Duration::from_millis(250));
                }
            });
        }
        let mut random = StdRng::seed_from_u64(seed);
        for number in 0..faults {
            sleep(Duration::from_millis(random.random_range(1000..5000)));
            cause_fault(&mut cluster, &mut random, seed + number);
            cluster.heal();
        }
        is_over.store(true, SeqCst);
    });
    for writer in &mut writers {
        writer.check_at_the_end();
        let (checks, rollbacks, snapshots) =
            (writer.checks, writer.rollbacks, writer.snapshots.len());
        println!("{}: {checks} writes, {rollbacks} rollbacks, {snapshots} snapshots", writer.id);
        assert!(checks > faults);
    }
    stdout_of(&mut cluster.hosts[0].command(&["token", "rm", "--kill", "clients"]));
}
