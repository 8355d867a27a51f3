//! Sandboxes are saved unasked, so that a crash loses at most their last moments.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

/// Makes `runsc checkpoint` wait for as long as the file `scratch/hold` names its sandbox.
pub const HOLDING: &str = r#"at=$(dirname "$0")/scratch; for name; do :; done
case " $* " in *" checkpoint "*) echo "$name" >> "$at/saves"
    while grep -qs "${name%-*}" "$at/hold"; do sleep .05; done;; esac; exec "$RUNSC" "$@""#;

fn power_cut(daemon: &Daemon, sandboxes: &[&Sandbox]) {
    daemon.signal(Signal::SIGKILL);
    sandboxes.iter().for_each(|sandbox| host::crash(&sandbox.id));
    fs::remove_dir_all(daemon.state.join("live")).unwrap();
    daemon.serve();
}

#[test]
fn soon_after_its_last_call_a_sandbox_survives_a_crash_and_a_power_cut() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.python("k = 7; open('f', 'w').write('kept')");
    let sentry = host::sentry(&sandbox.id);
    sandbox.await_save();
    check(&sandbox.describe(), json!({"state": "paused"}));
    assert_eq!(host::sentry(&sandbox.id), sentry);

    host::crash(&sandbox.id);
    let whole = json!({"value": "(7, 'kept')", "state_lost": null, "notes": null});
    check(&sandbox.python("k, open('f').read()"), whole);

    sandbox.python("k = 8");
    sandbox.await_save();
    power_cut(&daemon, &[&sandbox]);
    check(&sandbox.python("k, open('f').read()"), json!({"value": "(8, 'kept')"}));
    eventually("only the last save is kept", || daemon.checkpoints().len() == 1);
}

#[test]
fn a_job_is_saved_with_no_call_and_goes_on_by_itself_after_a_crash() {
    let daemon = Daemon::on_storage("overlay", "");
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let cmd = "while :; do echo $((++n)) >> log; sleep 1; done";
    sandbox.call("runCommand", json!({"cmd": cmd, "background": true}));
    // The first is for the call.
    sandbox.await_save();
    sandbox.await_save();
    let instance = daemon.instance(&sandbox.id);
    host::crash(&sandbox.id);
    eventually("it runs again", || {
        daemon.instance_of(&sandbox.id).is_some_and(|it| it != instance)
    });

    let run = sandbox.command("sleep 1.5; cat log");
    has(run["notes"].to_string(), "went back to its checkpoint");
    let numbers: Vec<usize> = text(&run["stdout"]).lines().map(|it| it.parse().unwrap()).collect();
    assert!(numbers.len() > 20 && numbers.iter().zip(1..).all(|(a, b)| *a == b), "{numbers:?}");
}

#[test]
fn with_no_checkpoint_it_goes_back_to_its_start_and_says_so() {
    let daemon = Daemon::on_storage("overlay", "autosave = false");
    let fresh = daemon.sandbox_with(json!({"image": "base", "envs": {"A": "first"}}));
    let parent = daemon.sandbox_with(json!({"image": "base"}));
    parent.bash("k=7");
    let copy = json!({"from_snapshot": parent.snapshot(), "envs": {"A": "second"}});
    let copy = daemon.sandbox_with(copy);
    let check_start = || {
        for (sandbox, start) in [(&fresh, "first\n"), (&copy, "second7\n")] {
            let run = sandbox.bash("echo $A$k; ls; k=8; touch f");
            check(&run, json!({"stdout": start, "state_lost": true}));
            has(run["notes"].to_string(), "went back to its start");
        }
    };
    for sandbox in [&fresh, &copy] {
        sandbox.bash("k=8; touch f");
        host::crash(&sandbox.id);
    }
    check_start();
    power_cut(&daemon, &[&fresh, &copy]);
    check_start();

    // It can be copied from there too, and its variables are then in the checkpoint alone.
    host::crash(&fresh.id);
    fresh.await_state("hibernated");
    let second = daemon.sandbox_with(json!({"from_snapshot": fresh.snapshot()}));
    assert_eq!(second.output("echo $A"), "first\n");
    copy.call("killSandbox", json!({}));
    assert_eq!(daemon.stored("envs"), [""; 0]);
}

#[test]
fn a_connection_is_never_cut_and_a_direct_run_is_never_saved() {
    let daemon = Daemon::with(Setup { runsc_wrapper: Some(HOLDING), ..Setup::default() });
    let saves = daemon.scratch().join("saves");
    let (sandbox, witness) = (daemon.sandbox(), daemon.sandbox_with(json!({"image": "base"})));
    let echo = "import socket\nc = socket.create_server(('', 80)).accept()[0]\nwhile d := c.recv(9): c.send(d)";
    sandbox.write("echo.py", echo);
    let port = sandbox.call("exposePort", json!({"port": 80}))["host_port"].as_u64().unwrap();
    sandbox.call("runCommand", json!({"cmd": "python3 echo.py", "wait_for_port": 80}));
    let mut stream = TcpStream::connect(("127.0.0.1", port as u16)).unwrap();
    let mut echoes = || stream.write_all(b"\x01").and(stream.read_exact(&mut [0])).is_ok();
    assert!(echoes());

    let direct = json!({"language": "bash", "image": "base", "code": "sleep 6"});
    let direct = sandbox.client.start("directRunCode", direct);
    sandbox.output("touch f");
    for _ in 0..2 {
        witness.output("true");
        witness.await_save();
    }
    assert!(echoes());
    sandbox.client.outcome(direct).unwrap();
    let is_ours = |line: &str| line.starts_with(&sandbox.id) || line.starts_with(&witness.id);
    assert!(fs::read_to_string(saves).unwrap().lines().all(is_ours));

    drop(stream);
    sandbox.await_save();
}

#[test]
fn outside_connections_come_through_whether_open_or_still_being_dialled() {
    let (daemon, _host) = TestHost::start("");
    let (sandbox, witness) = (daemon.sandbox(), daemon.sandbox_with(json!({"image": "base"})));
    let connect = "import http.client, select, socket
c = http.client.HTTPConnection('a.test'); c.connect()
s = socket.socket(); s.setblocking(False); s.connect_ex(('void.test', 80))";
    check(&sandbox.python(connect), json!({"status": "ok"}));
    for _ in 0..2 {
        witness.output("true");
        witness.await_save();
    }
    let request = "c.request('GET', '/'); c.getresponse().status, select.select([], [s], [], 0)[1]";
    check(&sandbox.python(request), json!({"value": "(200, [])", "notes": null}));
    sandbox.call("killSandbox", json!({}));
}

#[test]
fn no_call_waits_for_another_sandboxs_save_and_a_stop_waits_for_them_all() {
    let config = "hibernate_after = 1";
    let daemon = Daemon::with(Setup { config, runsc_wrapper: Some(HOLDING), ..Setup::default() });
    let (hold, saves) = (daemon.scratch().join("hold"), daemon.scratch().join("saves"));
    let new = || daemon.sandbox_with(json!({"image": "base"}));
    new().await_state("hibernated");

    // These take every turn that there is, of those that nobody asks for and of those asked for.
    let count = std::thread::available_parallelism().unwrap().get();
    let mut held = String::new();
    let mut hog = || {
        let hog = new();
        let job = hog.call(
            "runCommand",
            json!({"cmd": "cat", "wait": 0, "background": true, "timeout": 600}),
        );
        held += &format!("{}\n", hog.id);
        fs::write(&hold, &held).unwrap();
        hog.on_job("controlJob", &job, json!({"close_stdin": true}));
        check(&hog.on_job("readJob", &job, json!({})), json!({"status": "ok"}));
        hog
    };
    let (idle, asked): (Vec<_>, Vec<_>) = (0..count).map(|_| (hog(), hog())).unzip();
    let calls: Vec<_> = asked.iter().map(|it| it.start("createSnapshot", json!({}))).collect();
    let stuck = || {
        fs::read_to_string(&saves).unwrap().lines().filter(|it| held.contains(&it[..16])).count()
    };
    eventually("their saves have begun", || stuck() > count);

    let other = new();
    std::thread::sleep(std::time::Duration::from_secs(4));
    other.output("true");
    other.snapshot();
    other.call("killSandbox", json!({}));
    other.refused("runCommand", json!({"cmd": "true"}), "ended");

    // The daemon stops while more are waiting for a turn than there are turns.
    let waiting: Vec<_> = (0..=count).map(|_| new()).collect();
    std::thread::sleep(std::time::Duration::from_secs(2));
    let mut stop = daemon.command(&["stop"]).spawn().unwrap();
    eventually("it is stopping", || daemon.log().contains("stopping"));
    fs::remove_file(hold).unwrap();
    eventually("it has stopped", || stop.try_wait().unwrap().is_some());
    assert!(stop.wait().unwrap().success());
    daemon.restart(Signal::SIGKILL);
    asked.iter().zip(calls).for_each(|(sandbox, call)| drop(sandbox.client.outcome(call)));
    for sandbox in idle.iter().chain(&asked).chain(&waiting) {
        check(&sandbox.describe(), json!({"state": "hibernated", "rolled_back_to": null}));
    }
}

#[test]
fn a_save_that_cannot_be_done_is_told_once() {
    let wrapper = r#"case " $* " in *" checkpoint "*) [ ! -e "$(dirname "$0")/scratch/fail" ] || exit 128;; esac; exec "$RUNSC" "$@""#;
    let daemon = Daemon::with(Setup { runsc_wrapper: Some(wrapper), ..Setup::default() });
    let (sandbox, fail) =
        (daemon.sandbox_with(json!({"image": "base"})), daemon.scratch().join("fail"));
    fs::write(&fail, "").unwrap();
    sandbox.bash("k=7");
    eventually("the save has failed", || daemon.log().contains("cannot autosave"));
    has(sandbox.bash(":")["notes"].to_string(), "are not saved");
    check(&sandbox.bash("echo $k"), json!({"stdout": "7\n", "notes": null}));
    fs::remove_file(fail).unwrap();
}
