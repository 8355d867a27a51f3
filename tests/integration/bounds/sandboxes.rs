use serde_json::json;

use crate::support::*;

#[test]
fn a_sandbox_has_so_many_live_jobs_and_keeps_so_many_finished_ones() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let cell = |code| json!({"language": "bash", "code": code, "wait": 0});
    let first = sandbox.call("runCode", cell("until [ -e go ]; do sleep .1; done"));
    let queued: Vec<_> = (1..256).map(|_| sandbox.call("runCode", cell(":"))).collect();
    has(sandbox.refused("runCode", cell(":"), "limit_exceeded"), "256 live jobs");
    sandbox.write("go", "");
    sandbox.await_state("paused");

    // What has been read goes first, and so does what `exec` has passed on.
    sandbox.on_job("readJob", &queued[0], json!({}));
    for _ in 0..3 {
        stdout_of(&mut daemon.command(&["exec", &sandbox.id, "true"]));
    }
    let read = |run: &serde_json::Value| json!({"job_id": run["job_id"], "cursor": "0"});
    check(&sandbox.call("readJob", read(&first)), json!({"status": "ok"}));
    for _ in 0..3 {
        sandbox.call("runCommand", json!({"cmd": "cat", "background": true, "timeout": 0.01}));
        sandbox.await_state("paused");
    }
    has(sandbox.refused("readJob", read(&queued[0]), "not_found"), "its last 256");
    check(&sandbox.call("readJob", read(&queued[254])), json!({"status": "ok"}));
}

#[test]
fn finished_jobs_hold_so_much_output() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let runs: Vec<_> = (0..10).map(|_| sandbox.command("head -c 60M /dev/zero")).collect();
    let kept: u64 = sandbox.output("cat /var/log/cryobox/* | wc -c").trim().parse().unwrap();
    assert_eq!(kept >> 20, 8 * 60);
    sandbox.refused("readJob", json!({"job_id": runs[0]["job_id"]}), "not_found");
}

#[test]
fn stdin_edits_pictures_values_and_descriptors_have_their_limits() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let job = sandbox.call("runCommand", json!({"cmd": "sleep 999", "background": true}));
    let feed = json!({"job_id": job["job_id"], "stdin": "a".repeat(8 << 20)});
    (0..2).for_each(|_| drop(sandbox.call("controlJob", feed.clone())));
    has(sandbox.refused("controlJob", feed, "limit_exceeded"), "16 MiB");

    sandbox.output("truncate -s 17M big; yes | head -c 1M > small; printf '\\211PNG\\r\\n\\32\\n' > p; truncate -s 33M p");
    let edit = |path, all| json!({"path": path, "old_text": "y", "new_text": "y".repeat(40), "replace_all": all});
    for (path, all, code, refusal) in [
        ("big", false, "limit_exceeded", "16 MiB"),
        ("small", true, "limit_exceeded", "16 MiB"),
        ("small", false, "conflict", "occurs 524288 times"),
    ] {
        has(sandbox.refused("editSandboxFile", edit(path, all), code), refusal);
    }
    has(sandbox.call("readSandboxFile", json!({"path": "p"}))["notes"].to_string(), "32 MiB");

    let value =
        sandbox.call("runCode", json!({"code": "'a' * (40 << 20)", "max_output_bytes": 4 << 20}));
    assert!((2 << 20..3 << 20).contains(&text(&value["value"]).len()));
    let opens =
        "import os, resource; print(resource.getrlimit(resource.RLIMIT_NOFILE)); os.dup2(1, 65536)";
    let run = sandbox.python(opens);
    check(&run, json!({"status": "failed", "stdout": "(65536, 65536)\n"}));
    assert!(daemon.peak_mb() < 200, "the daemon took {} MiB", daemon.peak_mb());
}
