//! Hosts and the database go away.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{adding, sum_in};
use crate::support::*;

/// A busy machine must not make a host miss it.
const LEASE_SECONDS: u64 = 12;

/// The id of the snapshot that keeps what a host had not uploaded, once that host is back.
fn kept_work(cluster: &Cluster, through: usize, known: &[&Value]) -> Value {
    let mut found = None;
    eventually("its latest work is a snapshot", || {
        let listed = cluster.call(through, "listSnapshots", json!({}));
        let mut ids = listed["snapshots"].as_array().unwrap().iter().map(|it| &it["snapshot_id"]);
        found = ids.find(|id| !known.contains(id)).cloned();
        found.is_some()
    });
    found.unwrap()
}

fn sum_of_copy(cluster: &Cluster, through: usize, snapshot: &Value) -> u64 {
    let copy = cluster.call(through, "createSandbox", json!({"from_snapshot": snapshot}));
    let sum = cluster.add(through, text(&copy["sandbox_id"]), 0);
    cluster.call(through, "killSandbox", json!({"sandbox_id": copy["sandbox_id"]}));
    sum
}

fn start() -> Cluster {
    Cluster::start(LEASE_SECONDS, "autosave = false")
}

#[test]
fn a_host_that_is_cut_off_pauses_before_another_goes_on_and_keeps_its_work() {
    let mut cluster = start();
    let id = &cluster.counter(0, json!({}));
    let holder = cluster.holder(0, id);
    let other = (holder + 1) % 3;
    cluster.add(other, id, 1);
    cluster.upload(other, id);
    let saved_at = cluster.describe(other, id)["uploaded_at"].take();
    cluster.add(other, id, 1);
    let busy = json!({"sandbox_id": id, "cmd": "while :; do sleep 0.1; done", "wait": 0});
    cluster.call(other, "runCommand", busy);
    let instance = [cluster.hosts[holder].instance(id)];
    assert!(!cluster.hosts[holder].is_still(&instance));

    cluster.set_link(holder, false);
    // Its connections have yet to notice, so a call could be cut off.
    eventually("the host is lost", || cluster.states(other)[holder] == "lost");
    assert!(cluster.hosts[holder].is_still(&instance));
    has(
        cluster.try_call(holder, "runCommand", adding(id, 1)).unwrap_err(),
        "it is safe to try again",
    );
    let run = cluster.call(other, "runCommand", adding(id, 10));
    check(&run, json!({"rolled_back_to": saved_at}));
    has(run["notes"].to_string(), &format!("its host {} was lost", Cluster::name(holder)));
    assert_eq!(sum_in(&run), 11);

    cluster.heal();
    let kept = kept_work(&cluster, other, &[]);
    assert_eq!(sum_of_copy(&cluster, other, &kept), 2);
    let run = cluster.call(holder, "runCommand", adding(id, 0));
    assert_eq!(sum_in(&run), 11);
    has(run["notes"].to_string(), text(&kept));
}

#[test]
#[ignore = "slow"]
fn a_dead_hosts_sandboxes_and_snapshots_come_back_elsewhere() {
    let mut cluster = start();
    let id = &cluster.counter(0, json!({}));
    let holder = cluster.holder(0, id);
    let other = (holder + 1) % 3;
    cluster.add(other, id, 1);
    cluster.upload(other, id);
    cluster.add(other, id, 1);
    let snapshot =
        cluster.call(other, "createSnapshot", json!({"sandbox_id": id}))["snapshot_id"].take();
    cluster.add(other, id, 1);
    cluster.hosts[holder].signal(Signal::SIGKILL);

    assert_eq!(sum_of_copy(&cluster, other, &snapshot), 2);
    let run = cluster.call(other, "runCommand", adding(id, 0));
    assert!(run["rolled_back_to"].is_i64() && [1, 2].contains(&sum_in(&run)), "{run}");
    cluster.heal();
    assert_eq!(sum_of_copy(&cluster, other, &kept_work(&cluster, other, &[&snapshot])), 3);
}

#[test]
#[ignore = "slow"]
fn nothing_is_destroyed_while_the_database_or_the_bucket_is_away() {
    let mut cluster = start();
    let id = &cluster.counter(0, json!({}));
    cluster.add(1, id, 1);
    let sandbox = json!({"sandbox_id": id});
    let is_refused = |cluster: &Cluster, tool, arguments: &Value| {
        let error = cluster.try_call(1, tool, arguments.clone()).unwrap_err();
        assert!(
            error.starts_with("unavailable: ") && error.contains("safe to try again"),
            "{error}"
        );
    };

    cluster.database.stop();
    for (tool, arguments) in
        [("killSandbox", &sandbox), ("createSandbox", &json!({})), ("createSnapshot", &sandbox)]
    {
        is_refused(&cluster, tool, arguments);
    }
    let is_unready = |host| curl(&[&format!("{}/readyz", Cluster::url(host))]).0 == 503;
    eventually("every lease has run out", || (0..3).all(is_unready));
    is_refused(&cluster, "runCommand", &adding(id, 1));
    std::thread::sleep(std::time::Duration::from_secs(LEASE_SECONDS));
    cluster.database.serve();
    assert_eq!([2, 1, 0].map(|host| cluster.add(host, id, 1)), [2, 3, 4]);

    let holder = Cluster::name(cluster.holder(1, id));
    shell("nft add table inet faults; nft add chain inet faults input '{ type filter hook input priority 0; }'
        nft add rule inet faults input tcp dport 9001 reject with tcp reset");
    is_refused(&cluster, "createSnapshot", &sandbox);
    assert!(!cluster.hosts[1].cli(&["host", "drain", holder]).status.success());
    assert_eq!(cluster.add(1, id, 1), 5);
    shell("nft delete table inet faults");
    stdout_of(&mut cluster.hosts[1].command(&["host", "drain", holder]));
    assert_eq!(cluster.add(1, id, 1), 6);
    assert_eq!(cluster.call(1, "listSnapshots", json!({}))["snapshots"], json!([]));
    assert_eq!(stdout_of(&mut cluster.hosts[1].command(&["ls", "-q"])).trim(), id);
}

#[test]
#[ignore = "slow"]
fn what_needs_a_host_that_is_away_is_refused_and_can_be_repeated() {
    let mut cluster = Cluster::start(60, "");
    let fails = |arguments: &[&str]| stderr_of(&mut cluster.hosts[1].command(arguments));
    let token = Web::new(&cluster.hosts[0], "alice").token;
    let (key, url) = (format!("X-API-Key: {token}"), format!("{}/sandboxes", Cluster::url(0)));
    assert_eq!(curl(&[&url, "-H", &key, "--json", r#"{"templateID": "busybox"}"#]).0, 201);
    stdout_of(&mut cluster.hosts[0].command(&["volume", "create", "data"]));
    let id = &cluster.counter(0, json!({"volumes": {"/data": "data"}}));

    cluster.set_link(0, false);
    has(fails(&["prune", "--older-than", "0s"]), "safe to try again");
    has(fails(&["token", "rm", "--kill", "alice"]), "the token is revoked");
    cluster.set_link(0, true);
    let repeat = || cluster.hosts[1].cli(&["token", "rm", "--kill", "alice"]).status.success();
    eventually("the rest of what it owned has gone", repeat);

    let backup = cluster.hosts[0].scratch().join("all.backup").display().to_string();
    stdout_of(&mut cluster.hosts[0].command(&["backup", &backup]));
    cluster.hosts[0].signal(Signal::SIGTERM);
    has(fails(&["volume", "rm", "data"]), id);
    has(fails(&["restore", &backup]), &format!("{id} is not restored"));
    cluster.heal();
    assert_eq!(cluster.add(1, id, 1), 1);
}

#[test]
#[ignore = "slow"]
fn a_call_that_waits_for_the_database_does_not_keep_its_sandbox_running() {
    let cluster = Cluster::start(4, "autosave = false");
    let id = &cluster.counter(0, json!({}));
    let busy = json!({"sandbox_id": id, "cmd": "while :; do sleep 0.1; done", "wait": 0});
    cluster.call(0, "runCommand", busy);
    let holder = cluster.holder(0, id);
    let instance = [cluster.hosts[holder].instance(id)];

    cluster.set_link(holder, false);
    let change = json!({"sandbox_id": id, "metadata": {"a": "b"}});
    let client = cluster.hosts[holder].socket().initialized();
    let call = client.start("updateSandbox", change);
    eventually("the host is lost", || cluster.states((holder + 1) % 3)[holder] == "lost");
    assert!(cluster.hosts[holder].is_still(&instance));
    has(client.outcome(call).unwrap_err(), "unavailable: ");
}

#[test]
#[ignore = "slow"]
fn a_host_that_cannot_read_the_clusters_changes_stops_serving() {
    let cluster = start();
    let token = Web::new(&cluster.hosts[1], "alice").token;
    let is_admitted = || {
        let url = format!("{}/metrics", Cluster::url(0));
        curl(&[&url, "-H", &format!("Authorization: Bearer {token}")]).0 == 200
    };
    assert!(is_admitted());
    // Only the lease's connection is left to it.
    let rules = cluster.database.query("SHOW hba_file");
    let reload = |text: &str| {
        std::fs::write(&rules, format!("{text}host all all all trust\n")).unwrap();
        cluster.database.query("SELECT pg_reload_conf(), pg_sleep(0.5)");
    };
    reload(&format!("host all all {}/32 reject\n", Cluster::address(0)));
    cluster.database.query(&format!(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE client_addr = '{}' AND query NOT LIKE '%INSERT INTO hosts%'",
        Cluster::address(0)
    ));
    stdout_of(&mut cluster.hosts[1].command(&["token", "rm", "alice"]));
    eventually("the token no longer works there", || !is_admitted());
    reload("");
}
