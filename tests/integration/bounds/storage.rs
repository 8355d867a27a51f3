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
