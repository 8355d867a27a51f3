//! Creating, pausing, finding and ending sandboxes.

use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

fn ids(listed: &Value) -> Vec<&str> {
    listed["sandboxes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|sandbox| text(&sandbox["sandbox_id"]))
        .collect()
}

/// Watches from the host for a quiet spell. The first can be spoiled by work that was winding down.
fn check_gains_no_cpu_time(id: &str) {
    eventually("the sandbox uses no CPU", || {
        let before = host::cpu_microseconds(id);
        sleep(Duration::from_secs(1));
        host::cpu_microseconds(id) == before
    });
}

#[test]
fn a_sandbox_pauses_after_creation_and_after_each_call() {
    let daemon = Daemon::configured("autosave = false");
    let sandbox = daemon.sandbox();
    check(
        &sandbox.describe(),
        json!({"state": "paused", "image": "python", "memory_mb": 2048, "network": "public", "languages": ["python", "bash", "c", "cpp"]}),
    );
    check_gains_no_cpu_time(&sandbox.id);

    sandbox.python("import threading\nn = 0\ndef spin():\n    global n\n    while True: n += 1\nthreading.Thread(target=spin).start()");
    check_gains_no_cpu_time(&sandbox.id);
    let before = host::cpu_microseconds(&sandbox.id);
    check(&sandbox.describe(), json!({"state": "paused"}));
    assert_eq!(host::status(host::sentry(&sandbox.id), "State"), "T", "listing woke the sandbox");
    check(&sandbox.python("n > 0"), json!({"value": "True"}));
    assert!(host::cpu_microseconds(&sandbox.id) > before);
}

#[test]
fn no_runsc_process_is_started_for_a_call() {
    let wrapper = r#"echo >> "$(dirname "$0")/scratch/runs"; exec "$RUNSC" "$@""#;
    let config = "autosave = false";
    let daemon = Daemon::with(Setup { config, runsc_wrapper: Some(wrapper), ..Setup::default() });
    let runs = daemon.scratch().join("runs");
    let sandbox = daemon.sandbox();
    let before = std::fs::read(&runs).unwrap();
    for n in 0..200 {
        check(&sandbox.python(&format!("{n}")), json!({"value": n.to_string()}));
    }
    sandbox.output("true");
    check(&sandbox.describe(), json!({"state": "paused"}));
    assert_eq!(std::fs::read(&runs).unwrap(), before);
}

#[test]
fn without_the_control_socket_pausing_falls_back_to_runsc() {
    // With another root, the socket is not where the daemon looks for it.
    let wrapper = r#"case $1 in --root=*) shift; set -- --root="$(dirname "$0")/scratch" "$@";; esac; exec "$RUNSC" "$@""#;
    let daemon = Daemon::with(Setup { runsc_wrapper: Some(wrapper), ..Setup::default() });
    daemon.scratch();
    let sandbox = daemon.sandbox();
    sandbox.bash("k=7");
    check_gains_no_cpu_time(&sandbox.id);
    check(&sandbox.bash("echo $k"), json!({"stdout": "7\n"}));
    has(daemon.log(), "pausing through runsc");
}

#[test]
fn a_kill_leaves_a_tombstone_and_nothing_else() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"sandbox_name": "doomed"}));
    assert!(!daemon.traces().is_empty());
    let in_flight = sandbox.start("runCommand", json!({"cmd": "touch begun; sleep 100"}));
    sandbox.await_file("begun");
    check(&sandbox.call("killSandbox", json!({})), json!({"killed": [sandbox.id]}));
    assert_eq!(daemon.traces(), [""; 0]);
    daemon.check_clean();

    has(sandbox.client.outcome(in_flight).unwrap_err(), "ended: ");
    has(sandbox.refused("runCode", json!({"code": "1"}), "ended"), "(killed)");
    sandbox.client.refused("runCode", json!({"sandbox_id": "doomed", "code": "1"}), "ended");
    sandbox.client.refused(
        "runCode",
        json!({"sandbox_id": "sbx-000000000000", "code": "1"}),
        "not_found",
    );
    check(&sandbox.describe(), json!({"state": "ended", "end_reason": "killed"}));
    check(&sandbox.client.call("listSandboxes", json!({})), json!({"sandboxes": []}));
}

#[test]
fn a_sandbox_expires_whether_paused_or_busy() {
    let daemon = Daemon::start();
    let (paused, busy) = (
        daemon.sandbox_with(json!({"max_alive_time": 3.5})),
        daemon.sandbox_with(json!({"max_alive_time": 8})),
    );
    has(busy.command("true")["notes"].to_string(), "max_alive_time");
    has(busy.refused("runCommand", json!({"cmd": "sleep 100"}), "ended"), "(expired)");
    daemon.check_clean();
    has(paused.refused("runCommand", json!({"cmd": "true"}), "ended"), " at 20");
    check(&paused.describe(), json!({"state": "ended", "end_reason": "expired"}));
}

#[test]
fn a_failed_creation_leaves_nothing() {
    for verb in ["create", "start"] {
        // The step really happens, so that there is something to leave.
        let wrapper =
            format!(r#""$RUNSC" "$@" || exit; case " $* " in *" {verb} "*) exit 128;; esac"#);
        let daemon = Daemon::with(Setup { runsc_wrapper: Some(&wrapper), ..Setup::default() });
        daemon.expect_errors();
        let client = daemon.client();
        has(
            client.refused("createSandbox", json!({}), "internal"),
            &format!("runsc {verb} failed"),
        );
        assert_eq!(daemon.traces(), [""; 0]);
        daemon.check_clean();
        check(&client.call("listSandboxes", json!({})), json!({"sandboxes": []}));
    }
}

#[test]
fn a_cancelled_creation_or_direct_run_leaves_nothing() {
    let daemon = Daemon::start();
    let client = daemon.client();
    for (tool, arguments) in [
        ("createSandbox", json!({})),
        ("directRunCode", json!({"code": "while True: pass", "timeout": 200})),
    ] {
        let call = client.start(tool, arguments);
        let sandboxes = daemon.state.join("private/sandboxes");
        eventually("the boot has begun", || std::fs::read_dir(&sandboxes).unwrap().count() > 0);
        client.cancel(call);
        daemon.check_clean();
    }
}

#[test]
fn direct_runs_share_nothing_and_leave_nothing() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let run = |arguments| client.call("directRunCode", arguments);
    check(
        &run(
            json!({"language": "bash", "code": "ls; touch f; echo $A; sleep 99 &", "envs": {"A": 1}}),
        ),
        json!({"stdout": "1\n", "job_id": null}),
    );
    check(
        &run(json!({"language": "bash", "code": "ls; seq 99999; sleep 99", "timeout": 1})),
        json!({"status": "timeout", "truncated": true, "stdout_path": null}),
    );
    daemon.check_clean();
}

#[test]
fn a_name_is_a_label_that_reuse_can_find() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let reuse = json!({"sandbox_name": "work", "reuse": true});
    let racing: Vec<u64> = (0..4).map(|_| client.start("createSandbox", reuse.clone())).collect();
    let found: Vec<Value> = racing.into_iter().map(|id| client.outcome(id).unwrap()).collect();
    assert!(found.iter().all(|sandbox| sandbox["sandbox_id"] == found[0]["sandbox_id"]));
    assert_eq!(found.iter().filter(|sandbox| sandbox["created"] == true).count(), 1);
    let by_name = json!({"sandbox_id": "work", "cmd": "true"});
    check(&client.call("runCommand", by_name.clone()), json!({"status": "ok"}));

    let second = client.call("createSandbox", json!({"sandbox_name": "work"}));
    let conflict = client.refused("runCommand", by_name, "conflict");
    has(&conflict, text(&second["sandbox_id"]));
    has(&conflict, text(&found[0]["sandbox_id"]));
    client.refused("createSandbox", reuse, "conflict");
    client.refused("createSandbox", json!({"reuse": true}), "invalid_argument");
}

#[test]
fn metadata_selects_what_to_list_and_kill_and_lists_come_in_pages() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let create = |n: u32| {
        client.start(
            "createSandbox",
            json!({"image": "base", "metadata": {"run": "r", "odd": n % 2}}),
        )
    };
    for call in (0..52).map(create).collect::<Vec<_>>() {
        client.outcome(call).unwrap();
    }
    let first = client.call("listSandboxes", json!({}));
    let second = client.call("listSandboxes", json!({"cursor": first["next_cursor"]}));
    assert_eq!(
        (ids(&first).len(), ids(&second).len(), &second["next_cursor"]),
        (50, 2, &Value::Null)
    );

    let odd = json!({"metadata": {"run": "r", "odd": "1"}});
    let listed = client.call("listSandboxes", odd.clone());
    check(&client.call("killSandbox", odd), json!({"killed": ids(&listed)}));
    assert_eq!(ids(&client.call("listSandboxes", json!({}))).len(), 26);
    client.refused("killSandbox", json!({"metadata": {}}), "invalid_argument");
}

#[test]
fn requests_above_the_ceilings_are_refused_with_the_figure() {
    let config = "[limits]\nmax_sandboxes = 1\nmax_alive_time = 600\ncpus = 1\nmemory_mb = 512";
    let daemon = Daemon::with(Setup { config, ..Setup::default() });
    let client = daemon.client();
    for (arguments, figure) in [
        (json!({"max_alive_time": 1e300}), "600"),
        (json!({"cpus": 1.5}), "most 1"),
        (json!({"memory_mb": 513}), "512"),
    ] {
        has(client.refused("createSandbox", arguments, "limit_exceeded"), figure);
    }
    has(client.refused("createSandbox", json!({"image": "../x"}), "not_found"), "python");
    client.refused("createSandbox", json!({"network": "everything"}), "invalid_argument");
    check(&client.call("createSandbox", json!({})), json!({"cpus": 1.0, "memory_mb": 512}));
    client.refused("createSandbox", json!({}), "limit_exceeded");
    client.refused("directRunCode", json!({"code": "1"}), "limit_exceeded");
}
