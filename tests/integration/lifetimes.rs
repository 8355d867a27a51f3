//! Nothing is destroyed unless someone has asked for that.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

fn snapshots(client: &Client) -> Vec<Value> {
    serde_json::from_value(client.call("listSnapshots", json!({}))["snapshots"].take()).unwrap()
}

/// Stops the daemon, and starts it as if all that it has stored were last used years ago.
fn let_years_pass(daemon: &Daemon) {
    daemon.signal(Signal::SIGTERM);
    let records = rusqlite::Connection::open(daemon.state.join("private/records.db")).unwrap();
    for table in ["sandboxes", "snapshots"] {
        let then = "'2020-01-01T00:00:00Z'";
        let change = format!("json_set(record, '$.last_used', {then}, '$.created_at', {then})");
        records.execute_batch(&format!("UPDATE {table} SET record = {change}")).unwrap();
    }
    drop(records);
    daemon.serve();
}

#[test]
fn things_last_until_a_caller_says_otherwise_which_can_be_taken_back() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    sandbox.bash("k=7");
    let snapshot = sandbox.call("createSnapshot", json!({"name": "s"}));
    check(&snapshot, json!({"expires_at": null}));
    check(&sandbox.describe(), json!({"expires_at": null}));
    has(stdout_of(&mut daemon.command(&["ls"])), "never");

    let set = |seconds: f64| {
        let snapshot = json!({"snapshot_id": "s", "max_alive_time": seconds});
        [
            sandbox.call("updateSandbox", json!({"max_alive_time": seconds})),
            sandbox.client.call("updateSnapshot", snapshot),
        ]
        .map(|it| it["expires_at"].is_i64())
    };
    assert_eq!((set(600.0), set(-1.0)), ([true; 2], [false; 2]));
    sandbox.refused("updateSandbox", json!({"max_alive_time": -0.5}), "invalid_argument");
    let_years_pass(&daemon);
    check(&sandbox.bash("echo $k"), json!({"stdout": "7\n"}));
    check(&snapshots(&sandbox.client)[0], json!({"name": "s", "expires_at": null}));

    set(1.0);
    eventually("both have expired", || daemon.stored("checkpoints").is_empty());
}

#[test]
fn the_operators_limit_counts_neither_downtime_nor_work_nor_copying() {
    let daemon = Daemon::start();
    let new = || daemon.sandbox_with(json!({"image": "base"}));
    let (idle, working) = (new(), new());
    working.call("runCommand", json!({"cmd": "sleep 1000", "background": true}));
    for name in ["copied", "unused"] {
        idle.call("createSnapshot", json!({"name": name}));
    }
    std::fs::write(
        daemon.config(),
        "pool_size = 0\ntemplates = false\n[limits]\nmax_idle_time = 8",
    )
    .unwrap();
    let_years_pass(&daemon);
    sleep(Duration::from_secs(2));
    assert!(idle.describe()["expires_at"].is_i64() && idle.describe()["state"] == "hibernated");

    eventually("what is idle has gone", || {
        let copy = daemon.sandbox_with(json!({"from_snapshot": "copied"}));
        copy.call("killSandbox", json!({}));
        sleep(Duration::from_secs(1));
        idle.describe()["state"] == "ended" && snapshots(&idle.client).len() == 1
    });
    has(idle.refused("runCommand", json!({"cmd": "true"}), "ended"), "operator");
    sleep(Duration::from_secs(2));
    check(&working.describe(), json!({"state": "running"}));
}

#[test]
fn prune_removes_only_the_callers_own_things_that_are_unused() {
    let daemon = Daemon::configured("socket_group = '4242'\n[limits]\nmax_sandboxes = 3");
    let new = || daemon.sandbox_with(json!({"image": "base"}));
    let (old, used, working) = (new(), new(), new());
    has(old.client.refused("createSandbox", json!({}), "limit_exceeded"), "cryobox prune");
    let (old_snapshot, used_snapshot) = (old.snapshot(), old.snapshot());
    working.call("runCommand", json!({"cmd": "sleep 1000", "background": true}));
    let as_other = |arguments: &[&str]| daemon.command_as(4243, 4242, arguments);
    let others = stdout_of(&mut as_other(&["create", "base"]));
    let_years_pass(&daemon);
    used.call("restoreSnapshot", json!({"snapshot_id": used_snapshot}));
    let pruned = |arguments: &[&str]| {
        let table = stdout_of(daemon.command(&["prune"]).args(arguments));
        let mut ids: Vec<String> =
            table.lines().skip(1).map(|row| row.split(' ').next().unwrap().into()).collect();
        ids.sort();
        ids
    };

    assert_eq!(pruned(&["--older-than", "9000d"]), [""; 0]);
    has(stderr_of(&mut daemon.command(&["prune", "--older-than", "7"])), "unit");
    for arguments in [&["--dry-run"][..], &[]] {
        assert_eq!(pruned(arguments), [&old.id, text(&old_snapshot)]);
    }
    has(old.refused("runCommand", json!({"cmd": "true"}), "ended"), "pruned");
    has(stderr_of(&mut as_other(&["prune", "--all-owners"])), "only root");
    assert_eq!(pruned(&["--all-owners"]), [others.trim()]);
    assert_eq!(pruned(&["--older-than", "0s"]), [&used.id, text(&used_snapshot)]);
    working.call("killSandbox", json!({}));
    assert_eq!(daemon.stored("checkpoints"), [""; 0]);
}

#[test]
fn a_cancelled_creation_does_not_take_the_sandbox_of_whoever_reused_it() {
    let wrapper = r#"case " $* " in *" start "*) until [ -e "$(dirname "$0")/scratch/go" ]; do sleep .05; done;; esac; exec "$RUNSC" "$@""#;
    let daemon = Daemon::with(Setup { runsc_wrapper: Some(wrapper), ..Setup::default() });
    let (client, go) = (daemon.socket().initialized(), daemon.scratch().join("go"));
    let reuse = json!({"sandbox_name": "work", "reuse": true, "image": "base"});
    let first = client.start("createSandbox", reuse.clone());
    eventually("the boot has begun", || daemon.stored("sandboxes").len() == 1);
    let second = client.start("createSandbox", reuse);
    client.cancel(first);
    client.call("listSandboxes", json!({}));
    std::fs::write(go, "").unwrap();
    check(&client.outcome(second).unwrap(), json!({"created": false}));
    check(
        &client.call("runCommand", json!({"sandbox_id": "work", "cmd": "sleep 1"})),
        json!({"status": "ok"}),
    );
}
