use std::fs::{self, File};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn the_logs_start_anew_when_they_are_long() {
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    let logs = [("audit.log", 64 << 20), ("daemon.log", 10 << 20)];
    let size = |name: &str| fs::metadata(daemon.state.join(name)).map_or(0, |meta| meta.len());
    for (name, limit) in logs {
        File::create(daemon.state.join(name)).unwrap().set_len(limit + 1).unwrap();
    }
    daemon.sandbox_with(json!({"image": "base"})).call("killSandbox", json!({}));
    for (name, limit) in logs {
        assert!(
            (1..10_000).contains(&size(name)) && size(&format!("{name}.old")) > limit,
            "{name}"
        );
    }
}

#[test]
fn only_the_newest_tombstones_are_kept() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    sandbox.call("killSandbox", json!({}));
    daemon.signal(Signal::SIGTERM);
    let records = rusqlite::Connection::open(daemon.state.join("private/records.db")).unwrap();
    let later = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100001)
        INSERT INTO sandboxes SELECT i, owner, NULL, ended_at + i, '{}' FROM n, sandboxes";
    records.execute_batch(later).unwrap();
    daemon.serve();
    let count = || records.query_row("SELECT count(*) FROM sandboxes", [], |row| row.get(0));
    eventually("the oldest have gone", || count() == Ok(100_000));
    sandbox.refused("runCommand", json!({"cmd": ":"}), "not_found");

    let age = "UPDATE sandboxes SET ended_at = ended_at - iif(id = '9', 6, 8) * 86400000";
    records.execute_batch(age).unwrap();
    daemon.restart(Signal::SIGTERM);
    eventually("those over a week old have gone", || count() == Ok(1));
}

#[test]
fn the_operators_names_and_files_have_their_limits() {
    let daemon = Daemon::start();
    has(stderr_of(&mut daemon.command(&["token", "create", &"a".repeat(65)])), "up to 64");
    let (long, config) = (daemon.scratch().join("long"), daemon.scratch().join("config"));
    fs::write(&long, "#".repeat((1 << 20) + 1)).unwrap();
    fs::write(&config, format!("network.files.a = {long:?}")).unwrap();
    let serve = |state: &str, config| {
        let mut command = daemon.command(&["serve", "--config"]);
        stderr_of(command.arg(config).arg("--state-dir").arg(daemon.scratch().join(state)))
    };
    has(serve("other", &long), "larger than 1 MiB");
    has(serve("other", &config), "larger than 1 MiB");
    has(serve(&"a".repeat(94), &config), "too long a path");
}

#[test]
fn downloads_in_one_call_or_in_many_at_once_count_towards_the_budget() {
    let daemon = Daemon::configured("limits.owner_disk_mb = 100");
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    sandbox.output("truncate -s 60M f");
    sandbox.refused("downloadSandboxFiles", json!({"path": ["f", "f", "f"]}), "limit_exceeded");
    let calls = [(); 8].map(|()| sandbox.start("downloadSandboxFiles", json!({"path": "f"})));
    let kept = calls.into_iter().filter(|&call| sandbox.client.outcome(call).is_ok()).count();
    assert!((1..=2).contains(&kept), "{kept} were kept");
    assert_eq!(fs::read_dir(daemon.state.join("downloads")).unwrap().count(), kept);
}

#[test]
fn a_teardown_that_fails_is_tried_again() {
    let daemon = Daemon::start();
    daemon.expect_errors();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let obstacle =
        daemon.state.join("private/sandboxes").join(daemon.instance(&sandbox.id)).join("x");
    // A mount point cannot be removed.
    let in_its_namespace =
        |line| shell(&format!("nsenter --mount --target {} {line} {obstacle:?}", daemon.pid()));
    fs::create_dir(&obstacle).unwrap();
    in_its_namespace("mount -t tmpfs none");
    sandbox.call("killSandbox", json!({}));
    in_its_namespace("umount");
    has(daemon.log(), "teardown failed");
    daemon.check_clean();
}
