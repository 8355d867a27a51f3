//! Many sandboxes at once: batches, copies that are made ahead, and large restores.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

const GROUP: u32 = 4242;

fn create_many(daemon: &Daemon, arguments: Value) -> Vec<Sandbox> {
    let created = daemon.client().call("createSandbox", arguments);
    assert_eq!(created["sandbox_id"], created["sandbox_ids"][0]);
    let sandbox = |id| Sandbox { id: text(id).into(), client: daemon.client() };
    created["sandbox_ids"].as_array().unwrap().iter().map(sandbox).collect()
}

fn live(daemon: &Daemon) -> usize {
    daemon.client().call("listSandboxes", json!({}))["sandboxes"].as_array().unwrap().len()
}

#[test]
fn a_batch_is_made_whole_or_not_at_all() {
    let daemon = Daemon::configured("[limits]\nmax_sandboxes = 12\nowner_memory_mb = 150");
    let client = daemon.client();
    let refused = |arguments, code| client.refused("createSandbox", arguments, code);
    has(refused(json!({"count": 101}), "limit_exceeded"), "100");
    has(refused(json!({"count": 0}), "invalid_argument"), "count");
    let reused = json!({"count": 2, "reuse": true, "sandbox_name": "a"});
    has(refused(reused, "invalid_argument"), "either reuse or count");
    has(refused(json!({"count": 13}), "limit_exceeded"), "limit of 12");
    has(refused(json!({"count": 10}), "limit_exceeded"), "at most 9 fit");
    let failed = refused(json!({"count": 3, "user": "nosuch", "image": "base"}), "not_found");
    has(failed, "no sandbox was created");
    assert_eq!((live(&daemon), daemon.stored("sandboxes").len()), (0, 0));

    let call = client.start("createSandbox", json!({"count": 9, "image": "base"}));
    eventually("one is booting", || !daemon.stored("sandboxes").is_empty());
    client.cancel(call);
    eventually("none is left", || daemon.stored("sandboxes").is_empty() && live(&daemon) == 0);

    let create = ["create", "--count", "3", "--label", "a=b", "base"];
    let printed = stdout_of(&mut daemon.command(&create));
    let killed = client.call("killSandbox", json!({"metadata": {"a": "b"}}))["killed"].take();
    let killed: HashSet<_> = killed.as_array().unwrap().iter().map(text).collect();
    assert_eq!((killed.len(), printed.lines().collect()), (3, killed));
}

#[test]
fn copies_of_a_snapshot_in_demand_are_made_ahead_and_go_with_it() {
    let daemon = Daemon::warm("templates = false\nautosave = false\nspares = 0");
    let source = daemon.sandbox_with(json!({"image": "base", "user": "user"}));
    source.bash("k=7; echo kept > file; echo 'echo profile > file' > ~/.bash_profile");
    let snapshot = source.snapshot();
    let copy = json!({"from_snapshot": snapshot, "count": 3, "envs": {"A": "own"}});
    // The source, and two of the default shape.
    const OTHERS: usize = 3;
    let mut drawn = HashSet::new();
    for ahead in [0, 0, 3] {
        daemon.await_still(OTHERS + ahead);
        let ready = daemon.stored("sandboxes");
        for copy in create_many(&daemon, copy.clone()) {
            assert_eq!(ready.contains(&daemon.instance(&copy.id)), ahead > 0);
            let run = copy.bash("echo $k $A $(<file); echo changed > file");
            check(&run, json!({"stdout": "7 own kept\n", "state_lost": null}));
            assert!(drawn.insert(copy.bash("echo $RANDOM$RANDOM$RANDOM")["stdout"].to_string()));
            copy.call("killSandbox", json!({}));
        }
        // The next batch is then a burst of its own.
        std::thread::sleep(Duration::from_millis(2100));
    }
    daemon.await_still(OTHERS + 3);
    source.call("killSandbox", json!({}));
    source.client.call("deleteSnapshot", json!({"snapshot_id": snapshot}));
    assert_eq!((daemon.stored("sandboxes").len(), daemon.stored("checkpoints").len()), (2, 0));
}

#[test]
fn what_is_made_ahead_has_nothing_of_another_owner() {
    let config = format!("socket_group = '{GROUP}'\npool_size = 1\ntemplates = false");
    let daemon = Daemon::warm(&config);
    let [first, second] = [4243, 4244].map(|uid| {
        let daemon = &daemon;
        move || Client::stdio(daemon.command_as(uid, GROUP, &["mcp"])).initialized()
    });
    let marked = Sandbox::create(first(), json!({"image": "base", "envs": {"MARK": "mark"}}));
    marked.bash("echo mark | tee /tmp/mark /dev/shm/mark ~/mark; mark=mark");
    let snapshot = marked.call("createSnapshot", json!({"name": "start"}))["snapshot_id"].take();
    // Its copies, the spares and the ready sandboxes are all made while its sandboxes come and go.
    let copy = || Sandbox::create(first(), json!({"from_snapshot": "start"}));
    copy();
    std::thread::sleep(Duration::from_millis(300));
    copy();
    // Three sandboxes, a ready copy, and a ready sandbox and a spare of the default shape. On the
    // overlay, the other image needs a spare of its own.
    daemon.await_still(if daemon.has_host_storage() { 6 } else { 7 });
    let (ready, used) = (daemon.stored("sandboxes"), copy());
    assert!(ready.contains(&daemon.instance(&used.id)));
    check(&used.bash("echo $mark"), json!({"stdout": "mark\n"}));
    used.call("killSandbox", json!({}));

    second().refused("createSandbox", json!({"from_snapshot": snapshot}), "not_found");
    let search = "cat /tmp/mark /dev/shm/mark ~/mark 2>/dev/null; echo -n $MARK$mark";
    let own = Sandbox::create(second(), json!({"image": "base"}));
    own.call("createSnapshot", json!({"name": "start"}));
    for new in [json!({"image": "base"}), json!({"from_snapshot": "start"}), json!({})] {
        check(&Sandbox::create(second(), new).bash(search), json!({"stdout": ""}));
    }
}

#[test]
fn code_without_libraries_gets_a_smaller_template_and_the_same_result() {
    let daemon = Daemon::warm("pool_size = 0\nspares = 0");
    eventually("there is a template", || daemon.stored("checkpoints").len() == 1);
    daemon.await_still(0);
    let client = daemon.client();
    let run = |code: &str| {
        let run = client.call("directRunCode", json!({"code": code}));
        merged(run, json!({"duration_ms": 0}))
    };
    let (code, probe) =
        ("import re\nprint(__file__); {'b': 1, 'a': 1 / 3}", "'pan' 'das' in sys.modules");
    let with_libraries = run(code);
    eventually("a smaller one is in use", || {
        run(&format!("import sys; {probe}"))["value"] == "False"
    });
    assert_eq!(daemon.stored("checkpoints").len(), 2);
    assert_eq!(run(code), with_libraries);
    check(&run(&format!("import sys, numpy; {probe}")), json!({"value": "True"}));
    let draw = || run("import random; random.random()")["value"].take();
    assert_ne!(draw(), draw());
}

#[test]
fn a_large_sandbox_is_whole_however_soon_it_is_used_after_waking() {
    let daemon = Daemon::configured("autosave = false");
    let sandbox = daemon.sandbox();
    // The daemon watches gVisor for a file of this name.
    sandbox.python("file = open('pages.img', 'w')");
    let fill = "import os, zlib; held = os.urandom(1 << 20) * 300; zlib.crc32(held)";
    let sum = sandbox.python(fill)["value"].take();
    sandbox.hibernate();
    check(&sandbox.python("1"), json!({"value": "1"}));
    assert!(sandbox.describe()["memory_used_mb"].as_u64().unwrap() > 300);
    let copy = json!({"from_snapshot": sandbox.snapshot(), "count": 2});
    for copy in create_many(&daemon, copy) {
        check(&copy.python("zlib.crc32(held)"), json!({"value": sum}));
    }
    daemon.await_still(3);
}
