//! Memory that is not the user's doing: that of a save, and the host's own running out.

use serde_json::json;

use crate::support::*;

const GROW: &str =
    "import time\nx = []\nfor _ in range(300): x.append(b'x' * (10 << 20)); time.sleep(.005)";

/// Lowers the cap on all sandboxes together, as a small host would have it.
fn cap(daemon: &Daemon, megabytes: u64) {
    let bytes = (megabytes << 20).to_string();
    for folder in host::cgroups(&daemon.cgroup_name()) {
        let files = ["memory.limit_in_bytes", "memory.max"].map(|file| folder.join(file));
        files
            .iter()
            .filter(|file| file.exists())
            .for_each(|file| std::fs::write(file, &bytes).unwrap());
    }
    assert_eq!(
        host::cgroup_file(&daemon.cgroup_name(), &["memory.limit_in_bytes", "memory.max"]),
        bytes
    );
}

/// All that gVisor's own process holds, in MiB.
fn heap_mb(sandbox: &Sandbox) -> u64 {
    host::status(host::sentry(&sandbox.id), "RssAnon").parse::<u64>().unwrap() >> 10
}

#[test]
fn at_the_hosts_cap_idle_sandboxes_hibernate_and_then_the_grower_alone_is_killed() {
    let daemon = Daemon::start();
    let [idle, steady, grower] = [(); 3].map(|()| daemon.sandbox());
    cap(&daemon, 1300);
    idle.python("x = b'x' * (200 << 20)");
    let cmd = "python3 -c 'import sys; x = b\"x\" * (300 << 20); open(\"full\", \"w\"); sys.stdin.read()'";
    let job = steady.call("runCommand", json!({"cmd": cmd, "background": true}));
    steady.await_file("full");
    grower.write("f", "kept");
    assert!(daemon.has_limits(&grower.id, 2048, 10240));

    for _ in 0..2 {
        let run = grower.python(GROW);
        check(&run, json!({"status": "out_of_memory", "rolled_back_to": null}));
        has(run["notes"].to_string(), "the host");
    }
    assert_eq!(grower.output("cat f"), "kept");
    check(&idle.describe(), json!({"state": "hibernated"}));
    check(&idle.python("len(x) >> 20"), json!({"value": "200", "notes": null}));
    check(
        &steady.on_job("readJob", &job, json!({"wait": 0})),
        json!({"status": "running", "notes": null}),
    );

    // Many small calls add up, and so do two growers at once.
    grower.python("x = []");
    let mut runs =
        std::iter::repeat_with(|| grower.python("x.append(b'x' * (10 << 20))")).take(200);
    let last = runs.find(|run| run["status"] != "ok" || run["state_lost"] == true).unwrap();
    check(&last, json!({"rolled_back_to": null}));
    eventually("its memory is back", || {
        grower.output("true");
        grower.describe()["memory_used_mb"].as_u64().unwrap() < 150
    });
    idle.python("del x");
    for (sandbox, call) in
        [&idle, &grower].map(|it| (it, it.start("runCode", json!({"code": GROW}))))
    {
        check(
            &sandbox.client.outcome(call).unwrap(),
            json!({"status": "out_of_memory", "rolled_back_to": null}),
        );
    }
    assert!(!daemon.log().contains("going back"), "{}", daemon.log());
}

#[test]
#[ignore = "slow"]
fn what_a_save_or_a_wake_takes_is_not_the_users_and_is_given_back() {
    let daemon = Daemon::on_storage("overlay", "");
    let sandbox = daemon.sandbox_with(json!({"memory_mb": 256}));
    assert!(daemon.has_limits(&sandbox.id, 256, 10240));
    let files = "for n in range(50_000): open(f'/tmp/{n}', 'w').close()\nk = 42";
    check(&sandbox.call("runCode", json!({"code": files, "wait": 110})), json!({"status": "ok"}));
    let (before, fits) = (heap_mb(&sandbox), json!({"value": "42", "state_lost": null}));

    sandbox.snapshot();
    let allocate = "import time; x = b'x' * (20 << 20); time.sleep(.3); del x; k";
    check(&sandbox.python(allocate), fits.clone());
    eventually("the save's memory is back", || heap_mb(&sandbox) < before + 80);

    sandbox.hibernate();
    check(&sandbox.python(allocate), fits);
    check(
        &sandbox.python("x = b'x' * (250 << 20); time.sleep(5)"),
        json!({"status": "out_of_memory"}),
    );
}
