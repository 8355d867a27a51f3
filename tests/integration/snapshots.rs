//! Snapshots, their copies, and rolling back.

use std::collections::HashSet;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn copies_are_independent_and_outlive_the_parent_the_snapshot_and_the_daemon() {
    let daemon = Daemon::start();
    let arguments = json!({"sandbox_name": "parent", "memory_mb": 512, "envs": {"A": "b"}, "metadata": {"k": "v"}});
    let parent = daemon.sandbox_with(arguments);
    parent.python("x = [1]");
    let job = parent.call("runCommand", json!({"cmd": "echo one > f; cat", "background": true}));
    parent.await_file("f");
    parent.call("createSnapshot", json!({"name": "ready"}));
    check(&parent.python("x.append('later'); x"), json!({"value": "[1, 'later']"}));
    parent.call("killSandbox", json!({}));
    daemon.restart(Signal::SIGTERM);

    let calls =
        [(); 8].map(|()| parent.client.start("createSandbox", json!({"from_snapshot": "ready"})));
    let copies = calls.map(|call| {
        let copy = parent.client.outcome(call).unwrap();
        check(
            &copy,
            json!({"sandbox_name": null, "metadata": {}, "memory_mb": 512, "image": "python"}),
        );
        Sandbox { client: daemon.client(), id: text(&copy["sandbox_id"]).into() }
    });
    parent.client.call("deleteSnapshot", json!({"snapshot_id": "ready"}));
    for (n, copy) in copies.iter().enumerate() {
        copy.python(&format!("x.append({n}); open('f', 'a').write('{n}')"));
        copy.on_job("controlJob", &job, json!({"stdin": n.to_string(), "close_stdin": true}));
    }
    copies[0].hibernate();
    for (n, copy) in copies.iter().enumerate() {
        check(&copy.python("x"), json!({"value": format!("[1, {n}]")}));
        assert_eq!(copy.output("cat f; echo $A"), format!("one\n{n}b\n"));
        check(&copy.on_job("readJob", &job, json!({})), json!({"stdout": n.to_string()}));
        copy.call("killSandbox", json!({}));
    }
    assert_eq!(daemon.stored("checkpoints"), [""; 0]);
}

#[test]
fn new_sandboxes_and_copies_draw_different_random_numbers() {
    let daemon = Daemon::start();
    let draw = |sandbox: &Sandbox| {
        let cells = [
            ("python", "random.random()"),
            ("python", "numpy.random.rand()"),
            ("js", "Math.random()"),
        ];
        cells.map(|(language, code)| text(&sandbox.cell(language, code)["value"]).to_owned())
    };
    let fresh = [(); 2].map(|()| {
        let sandbox = daemon.full_sandbox();
        sandbox.python("import random, numpy");
        (draw(&sandbox), sandbox)
    });
    assert_eq!(fresh.iter().flat_map(|(numbers, _)| numbers).collect::<HashSet<_>>().len(), 6);

    let parent = &fresh[0].1;
    let copy = daemon.sandbox_with(json!({"from_snapshot": parent.snapshot()}));
    assert!(draw(&copy).iter().zip(draw(parent)).all(|(its, parents)| *its != parents));
    let entropy = "head -c 16 /dev/urandom | cksum";
    assert_ne!(copy.output(entropy), parent.output(entropy));
}

#[test]
fn a_copy_may_differ_in_limits_and_envs_and_not_in_image() {
    let daemon = Daemon::start();
    let parent = daemon.sandbox_with(json!({"envs": {"A": "1", "B": "1"}, "disk_mb": 100}));
    parent.python("import os; x = b'x' * (100 << 20)");
    let from = |more| merged(json!({"from_snapshot": parent.snapshot()}), more);
    let copy =
        daemon.sandbox_with(from(json!({"envs": {"B": "2"}, "memory_mb": 512, "disk_mb": 300})));
    check(&copy.python("os.environ['A'] + os.environ['B']"), json!({"value": "'12'"}));
    let seen = copy.output("echo $A$B; free -m | awk '/Mem/ {print $2}'; yes | head -c 200M > f");
    assert_eq!(seen, "12\n512\n");
    for (more, code) in [
        (json!({"image": "base"}), "invalid_argument"),
        (json!({"disk_mb": 50}), "invalid_argument"),
        (json!({"memory_mb": 128}), "conflict"),
        (json!({"from_snapshot": "none"}), "not_found"),
    ] {
        parent.client.refused("createSandbox", from(more), code);
    }
}

#[test]
fn a_restore_rolls_back_under_the_same_id_as_often_as_asked() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"sandbox_name": "work"}));
    sandbox.python("k = 1; open('f', 'w').write('old')");
    let restore = json!({"snapshot_id": sandbox.snapshot()});
    for asleep in [false, true] {
        sandbox.python("k = 2; open('f', 'w').write('new')");
        let call = sandbox.start("runCommand", json!({"cmd": "touch begun; sleep 100"}));
        sandbox.await_file("begun");
        if asleep {
            sandbox.hibernate();
        }
        let restored = sandbox.call("restoreSnapshot", restore.clone());
        check(
            &restored,
            json!({"sandbox_id": sandbox.id, "sandbox_name": "work", "jobs": [], "state": "paused", "rolled_back_to": null}),
        );
        assert_eq!(sandbox.client.outcome(call).is_ok(), asleep);
        check(
            &sandbox.python("k, open('f').read()"),
            json!({"value": "(1, 'old')", "notes": null}),
        );
        assert_eq!(daemon.stored("checkpoints").len(), 1);
        assert_eq!(daemon.stored("sandboxes").len(), 1);
    }
}

#[test]
fn snapshots_disturb_no_run_or_transfer_in_progress() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let sum = sandbox.output("head -c 40M /dev/urandom > big; sha256sum big");
    let run =
        sandbox.start("runCommand", json!({"cmd": "until [ -e go ]; do sleep 0.1; done; echo ok"}));
    let content = "x".repeat(20 << 20);
    for _ in 0..4 {
        let download = sandbox.start("downloadSandboxFiles", json!({"path": "big"}));
        let upload = sandbox.start(
            "writeSandboxFiles",
            json!({"file_list": [{"save_path": "up", "content": content}]}),
        );
        sandbox.call("createSnapshot", json!({"name": "last", "replace": true}));
        has(&sum, text(&sandbox.client.outcome(download).unwrap()["files"][0]["sha256"]));
        let sent = sandbox.client.outcome(upload).unwrap();
        has(sandbox.output("sha256sum up"), text(&sent["files"][0]["sha256"]));
    }
    sandbox.write("go", "");
    check(&sandbox.client.outcome(run).unwrap(), json!({"status": "ok", "stdout": "ok\n"}));
    let copy = daemon.sandbox_with(json!({"from_snapshot": "last"}));
    assert_eq!(copy.output("sha256sum big"), sum);
}

#[test]
fn snapshots_have_unique_names_come_in_pages_and_expire() {
    let daemon = Daemon::configured("[limits]\nmax_snapshots = 52");
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let client = &sandbox.client;
    let first = sandbox.call("createSnapshot", json!({"name": "a"}));
    assert!(first["size"].as_u64().unwrap() > 0);

    has(
        sandbox.refused("createSnapshot", json!({"name": "a"}), "conflict"),
        text(&first["snapshot_id"]),
    );
    sandbox.refused("createSnapshot", json!({"name": first["snapshot_id"]}), "invalid_argument");
    let second = sandbox.call("createSnapshot", json!({"name": "a", "replace": true}));
    check(&client.call("listSnapshots", json!({})), json!({"snapshots": [second]}));
    client.refused("deleteSnapshot", json!({"snapshot_id": first["snapshot_id"]}), "not_found");

    let ids: Vec<_> = (0..51).map(|_| sandbox.snapshot()).collect();
    sandbox.refused("createSnapshot", json!({}), "limit_exceeded");
    let page = client.call("listSnapshots", json!({}));
    let rest = client.call("listSnapshots", json!({"cursor": page["next_cursor"]}));
    assert_eq!([&page, &rest].map(|page| page["snapshots"].as_array().unwrap().len()), [50, 2]);
    for id in ids {
        check(&client.call("deleteSnapshot", json!({"snapshot_id": id})), json!({"deleted": id}));
    }

    sandbox.call("createSnapshot", json!({"name": "a", "replace": true, "max_alive_time": 1}));
    sandbox.call("killSandbox", json!({}));
    eventually("the snapshot has expired", || daemon.stored("checkpoints").is_empty());
    client.refused("createSandbox", json!({"from_snapshot": "a"}), "not_found");
}

#[test]
fn checkpoints_count_against_the_disk_budget_and_never_lock_their_owner_out() {
    let daemon = Daemon::configured("[limits]\nowner_disk_mb = 100");
    let sandbox = daemon.sandbox();
    sandbox.python("x = b'x' * (100 << 20)");
    let snapshot = sandbox.snapshot();
    has(sandbox.refused("createSnapshot", json!({}), "limit_exceeded"), "your budget is 100 MiB");
    sandbox.client.refused("createSandbox", json!({}), "limit_exceeded");
    sandbox.hibernate();
    check(&sandbox.call("runCode", json!({"code": "1", "reset": true})), json!({"status": "ok"}));
    sandbox.hibernate();
    sandbox.client.call("deleteSnapshot", json!({"snapshot_id": snapshot}));
    daemon.sandbox();
}
