//! What is left when the daemon, gVisor, the agent or the whole host fails.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn the_next_daemon_adopts_every_sandbox_and_runs_no_call_twice() {
    let daemon = Daemon::start();
    let (paused, working, asleep) = (daemon.sandbox(), daemon.sandbox(), daemon.sandbox());
    for sandbox in [&paused, &working, &asleep] {
        sandbox.bash("k=7");
    }
    asleep.hibernate();
    let cmd = "echo once >> runs; until [ -e go ]; do sleep 0.1; done; echo done";
    let in_flight = working.start("runCommand", json!({"cmd": cmd}));
    working.await_file("runs");
    let direct =
        paused.client.start("directRunCode", json!({"code": "import time; time.sleep(99)"}));
    eventually("the direct run has its sandbox", || daemon.stored("sandboxes").len() == 3);
    let sentry = host::sentry(&paused.id);
    daemon.signal(Signal::SIGKILL);
    has(working.client.outcome(in_flight).unwrap_err(), "interrupted: ");
    has(paused.client.outcome(direct).unwrap_err(), "interrupted: ");

    // The clients start the next daemon themselves.
    let job = working.describe()["jobs"][0].take();
    assert_eq!(daemon.stored("sandboxes").len(), 2);
    working.write("go", "");
    check(&working.on_job("readJob", &job, json!({})), json!({"status": "ok", "stdout": "done\n"}));
    assert_eq!(working.output("cat runs"), "once\n");
    for sandbox in [&paused, &working, &asleep] {
        check(&sandbox.bash("echo $k"), json!({"stdout": "7\n", "notes": null}));
    }
    assert_eq!(host::sentry(&paused.id), sentry);
}

#[test]
fn a_sandbox_caught_between_a_pause_and_its_note_is_adopted_too() {
    let daemon = Daemon::start();
    let (paused, running) = (daemon.sandbox(), daemon.sandbox());
    paused.bash("k=7");
    running.bash("k=7; sleep 1000 &");
    paused.await_state("paused");
    daemon.signal(Signal::SIGKILL);
    for instance in daemon.stored("sandboxes") {
        fs::write(daemon.state.join(format!("live/{instance}.stance")), "?").unwrap();
    }
    daemon.serve();
    running.await_state("running");
    for sandbox in [&paused, &running] {
        check(&sandbox.bash("echo $k"), json!({"stdout": "7\n", "rolled_back_to": null}));
    }
    running.output("pgrep sleep");
}

#[test]
fn after_a_crash_it_goes_back_and_the_next_result_says_to_when() {
    let daemon = Daemon::on_storage("overlay", "autosave = false");
    let sandbox = daemon.sandbox();
    sandbox.python("k = 1");
    sandbox.hibernate();
    let saved_at = sandbox.describe()["saved_at"].take();
    sandbox.python("k = 2");
    let in_flight = sandbox.start("runCommand", json!({"cmd": "touch begun; sleep 100"}));
    sandbox.await_file("begun");
    host::crash(&sandbox.id);
    let error = sandbox.client.outcome(in_flight).unwrap_err();
    has(&error, "interrupted: ");
    has(&error, "went back to its checkpoint of 20");

    daemon.restart(Signal::SIGTERM);
    check(&sandbox.describe(), json!({"state": "hibernated", "rolled_back_to": saved_at}));
    let run = sandbox.python("k");
    check(&run, json!({"value": "1", "state_lost": true, "rolled_back_to": saved_at}));
    has(run["notes"].to_string(), "gVisor died");
    check(&sandbox.python("k"), json!({"state_lost": null, "rolled_back_to": null, "notes": null}));

    host::crash(&sandbox.id);
    let files = json!({"file_list": [{"save_path": "f", "content": ""}]});
    check(&sandbox.call("writeSandboxFiles", files), json!({"rolled_back_to": saved_at}));
}

#[test]
fn a_reboot_costs_only_what_was_not_saved_and_says_so() {
    let daemon = Daemon::on_storage("overlay", "autosave = false");
    let (asleep, saved, unsaved) = (daemon.sandbox(), daemon.sandbox(), daemon.sandbox());
    for sandbox in [&asleep, &saved] {
        sandbox.bash("k=1");
        sandbox.hibernate();
    }
    saved.bash("k=2");
    daemon.signal(Signal::SIGKILL);
    for sandbox in [&saved, &unsaved] {
        host::crash(&sandbox.id);
    }
    fs::remove_dir_all(daemon.state.join("live")).unwrap();

    daemon.serve();
    daemon.check_clean();
    check(&asleep.bash("echo $k"), json!({"stdout": "1\n", "notes": null}));
    let run = saved.bash("echo $k");
    check(&run, json!({"stdout": "1\n", "state_lost": true}));
    has(run["notes"].to_string(), "the host restarted");
    has(unsaved.command("true")["notes"].to_string(), "went back to its start");
}

#[test]
fn a_death_in_the_middle_of_a_save_is_not_taken_for_a_failed_save() {
    // runsc reports the failure a moment before gVisor counts as dead.
    let wrapper = r#"case " $* " in *" checkpoint "*) pid=$(cat pid); (sleep .2; kill -9 "$pid") & exit 128;; esac; exec "$RUNSC" "$@""#;
    let config = "autosave = false";
    let daemon = Daemon::with(Setup { config, runsc_wrapper: Some(wrapper), ..Setup::default() });
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    sandbox.output("touch f");
    has(
        sandbox.call("updateSandbox", json!({"hibernate": true}))["notes"].to_string(),
        "gVisor died",
    );
}

#[test]
fn when_the_agent_hangs_the_call_ends_and_the_files_can_be_rescued() {
    let daemon = Daemon::start();
    daemon.expect_errors();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let snapshot = sandbox.snapshot();
    sandbox.command("echo precious > f; sleep 1000 &");
    daemon.hang_agent(&sandbox.id);
    has(
        sandbox.refused("runCommand", json!({"cmd": "true", "wait": 0}), "internal"),
        "did not answer",
    );
    sandbox.await_state("paused");
    has(
        sandbox.refused("runCommand", json!({"cmd": "true"}), "unavailable"),
        "downloadSandboxFiles",
    );
    check(&sandbox.call("readSandboxFile", json!({"path": "f"})), json!({"content": "precious\n"}));
    let download = sandbox.call("downloadSandboxFiles", json!({"path": "f"}));
    assert_eq!(fs::read(text(&download["files"][0]["host_path"])).unwrap(), b"precious\n");
    sandbox.await_state("paused");
    sandbox.call("restoreSnapshot", json!({"snapshot_id": snapshot}));
    sandbox.output("true");
}

#[test]
fn every_way_in_tells_of_a_rollback() {
    let daemon = Daemon::on_storage("overlay", "autosave = false");
    let sandbox = daemon.sandbox_with(json!({"image": "base", "sandbox_name": "s"}));
    sandbox.snapshot();
    let folder = daemon.scratch().display().to_string();
    let said = |arguments: &[&str]| String::from_utf8(daemon.cli(arguments).stderr).unwrap();
    for arguments in [
        &["cp", &folder, "s:"][..],
        &["cp", "s:/etc/hosts", &folder],
        &["cp", "s:/nothing", &folder],
        &["exec", "s", "true"],
    ] {
        sandbox.write("f", "lost");
        host::crash(&sandbox.id);
        sandbox.await_state("hibernated");
        has(said(&["create", "--reuse", "--name", "s"]), "went back");
        has(said(arguments), "went back");
        assert_eq!(said(&["exec", "s", "true"]), "");
        check(&sandbox.command("true"), json!({"state_lost": true}));
    }

    // Someone who only ever uses a terminal hears of each crash once, and of that one.
    let fresh = daemon.sandbox_with(json!({"image": "base", "sandbox_name": "t"}));
    for place in ["its start", "its checkpoint"] {
        said(&["exec", "t", "true"]);
        host::crash(&fresh.id);
        fresh.await_state("hibernated");
        has(said(&["exec", "t", "true"]), place);
        daemon.restart(Signal::SIGTERM);
        assert_eq!(said(&["exec", "t", "true"]), "");
    }
}
