//! Runs that outlast their call, and calls that overlap.

use serde_json::{Value, json};

use crate::support::*;

#[test]
#[ignore = "slow"]
fn a_run_becomes_a_job_at_fifty_seconds_and_its_output_comes_once() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let run = sandbox.command("sleep 90; echo done");
    check(&run, json!({"status": "running", "stdout": "", "exit_code": null}));
    assert!(run["duration_ms"].as_u64().unwrap() >= 49_000);
    check(
        &sandbox.on_job("readJob", &run, json!({})),
        json!({"status": "ok", "stdout": "done\n", "exit_code": 0}),
    );
    check(
        &sandbox.on_job("readJob", &run, json!({})),
        json!({"status": "ok", "stdout": "", "exit_code": 0}),
    );
}

#[test]
fn a_background_job_takes_input_and_is_read_by_cursor() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let job = sandbox
        .call("runCommand", json!({"cmd": "cat; exit 4", "background": true, "stdin": "one\n"}));
    check(&job, json!({"status": "running"}));
    let read =
        |cursor: &Value| sandbox.on_job("readJob", &job, json!({"cursor": cursor, "wait": 0}));
    eventually("the first line is back", || read(&json!("0"))["stdout"] == "one\n");
    let first = read(&json!("0"));

    sandbox.on_job("controlJob", &job, json!({"stdin": "two\n", "close_stdin": true}));
    check(
        &sandbox.on_job("readJob", &job, json!({})),
        json!({"status": "failed", "exit_code": 4, "stdout": "two\n"}),
    );
    check(&read(&first["cursor"]), json!({"stdout": "two\n"}));
    check(&read(&json!(0)), json!({"stdout": "one\ntwo\n", "exit_code": 4}));

    let id = &job["job_id"];
    sandbox.refused("controlJob", json!({"job_id": id, "stdin": "late"}), "conflict");
    sandbox.refused("readJob", json!({"job_id": id, "cursor": "999:0"}), "invalid_argument");
    sandbox.refused("readJob", json!({"job_id": id, "cursor": "next"}), "invalid_argument");
    sandbox.refused("readJob", json!({"job_id": "job-0"}), "not_found");
}

#[test]
fn a_character_split_between_reads_arrives_whole() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let job = sandbox.call(
        "runCommand",
        json!({"cmd": r"printf 'a\342\202'; cat; printf '\254'", "background": true}),
    );
    eventually("the start is read", || {
        sandbox.on_job("readJob", &job, json!({"wait": 0, "cursor": "0"}))["stdout"] == "a"
    });
    sandbox.on_job("controlJob", &job, json!({"close_stdin": true}));
    check(&sandbox.on_job("readJob", &job, json!({})), json!({"stdout": "€"}));
}

#[test]
fn an_unread_job_outlasts_many_later_calls() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let job = sandbox.call("runCommand", json!({"cmd": "echo kept; exit 6", "background": true}));
    for _ in 0..300 {
        sandbox.bash(":");
    }
    check(&sandbox.on_job("readJob", &job, json!({})), json!({"stdout": "kept\n", "exit_code": 6}));
}

#[test]
fn each_signal_ends_a_command() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    for signal in ["interrupt", "terminate", "kill"] {
        let job = sandbox.call(
            "runCommand",
            json!({"cmd": format!(": >{signal}; while :; do :; done"), "background": true}),
        );
        sandbox.await_file(signal);
        sandbox.on_job("controlJob", &job, json!({"signal": signal}));
        check(
            &sandbox.on_job("readJob", &job, json!({})),
            json!({"status": "killed", "exit_code": null}),
        );
    }
    sandbox.await_state("paused");
}

#[test]
fn a_cell_carries_on_as_a_job_and_can_be_interrupted() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let code = "import os, time\nk = 7\nopen('begun', 'w')\nwhile not os.path.exists('go'): time.sleep(.02)\nk * 6";
    let job = sandbox.call("runCode", json!({"code": code, "wait": 0}));
    check(&job, json!({"status": "running"}));
    sandbox.await_file("begun");
    sandbox.on_job("controlJob", &job, json!({"signal": "interrupt"}));
    let interrupted = sandbox.on_job("readJob", &job, json!({}));
    check(&interrupted, json!({"status": "killed", "state_lost": null}));
    has(text(&interrupted["error"]), "KeyboardInterrupt");

    let job = sandbox.call("runCode", json!({"code": code.replace("k = 7", ""), "wait": 0}));
    sandbox.write("go", "");
    check(&sandbox.on_job("readJob", &job, json!({})), json!({"status": "ok", "value": "42"}));
}

#[test]
fn eight_first_calls_share_one_interpreter_and_no_output() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let code = |n| format!("import os, time\nprint({n}); time.sleep(.05); print({n})\nos.getpid()");
    let calls: Vec<u64> =
        (0..8).map(|n| sandbox.start("runCode", json!({"code": code(n)}))).collect();
    let runs: Vec<Value> =
        calls.into_iter().map(|id| sandbox.client.outcome(id).unwrap()).collect();
    for (n, run) in runs.iter().enumerate() {
        check(
            run,
            json!({"status": "ok", "stdout": format!("{n}\n{n}\n"), "value": runs[0]["value"]}),
        );
    }
}

#[test]
fn commands_and_files_do_not_wait_behind_a_cell() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let cell = sandbox.start(
        "runCode",
        json!({"code": "import os\nopen('begun', 'w')\nwhile not os.path.exists('go'): pass"}),
    );
    sandbox.await_file("begun");
    let queued = sandbox.call("runCode", json!({"code": "'next'", "wait": 0.2, "timeout": 5}));
    check(&queued, json!({"status": "running", "duration_ms": 0}));
    has(queued["notes"].to_string(), text(&sandbox.describe()["jobs"][0]["job_id"]));
    assert_eq!(sandbox.output("echo beside"), "beside\n");
    sandbox.write("go", "");
    check(&sandbox.client.outcome(cell).unwrap(), json!({"status": "ok"}));
    check(&sandbox.on_job("readJob", &queued, json!({})), json!({"value": "'next'"}));
}

#[test]
fn cancelling_a_call_ends_its_run() {
    let daemon = Daemon::start();
    let on_socket = Sandbox::create(daemon.socket().initialized(), json!({}));
    for sandbox in [daemon.sandbox(), on_socket] {
        let command =
            sandbox.start("runCommand", json!({"cmd": "setsid sleep 200 & touch a; sleep 200"}));
        let cell =
            sandbox.start("runCode", json!({"code": "k = 7\nopen('b', 'w')\nwhile True: pass"}));
        sandbox.await_file("a");
        sandbox.await_file("b");
        sandbox.client.cancel(command);
        sandbox.client.cancel(cell);
        sandbox.await_state("paused");
        check(&sandbox.command("pgrep sleep"), json!({"exit_code": 1}));
        check(&sandbox.python("k"), json!({"value": "7", "state_lost": null}));
        assert!(sandbox.client.unclaimed.borrow().is_empty(), "a cancelled call gets no reply");
    }
}

#[test]
fn cancelling_a_read_neither_ends_the_job_nor_uses_up_its_output() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let job = sandbox.call("runCommand", json!({"cmd": "cat", "background": true}));
    let read = sandbox.start("readJob", json!({"job_id": job["job_id"]}));
    sandbox.output("sleep .2");
    sandbox.client.cancel(read);
    sandbox.output("sleep .5");
    sandbox.on_job("controlJob", &job, json!({"stdin": "x", "close_stdin": true}));
    check(&sandbox.on_job("readJob", &job, json!({})), json!({"status": "ok", "stdout": "x"}));
}

#[test]
fn a_run_outlives_the_connection_that_started_it() {
    let daemon = Daemon::start();
    for first in [daemon.client(), daemon.socket().initialized()] {
        let first = Sandbox::create(first, json!({}));
        first.start(
            "runCommand",
            json!({"cmd": "touch begun; until [ -e go ]; do sleep .05; done; echo finished"}),
        );
        first.await_file("begun");
        let second = Sandbox { client: daemon.client(), id: first.id.clone() };
        drop(first);
        let job = second.describe()["jobs"][0].take();
        has(text(&job["summary"]), "touch begun");
        second.write("go", "");
        check(
            &second.on_job("readJob", &job, json!({"cursor": "0"})),
            json!({"status": "ok", "stdout": "finished\n"}),
        );
    }
}

#[test]
fn waiting_for_a_port_returns_when_the_server_listens_or_dies() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let start = |cmd: &str, port: u16| {
        sandbox.call("runCommand", json!({"cmd": cmd, "wait_for_port": port}))
    };
    check(
        &start("sleep .3; python3 -m http.server 8000", 8000),
        json!({"status": "running", "port_ready": true}),
    );
    check(
        &start("python3 -m http.server -b ::1 8001 &", 8001),
        json!({"status": "ok", "port_ready": true}),
    );
    sandbox.output("curl -fs localhost:8000 'http://[::1]:8001'");

    let taken = start("python3 -m http.server 8000", 8000);
    check(&taken, json!({"status": "failed", "port_ready": false}));
    has(text(&taken["stderr"]), "Address already in use");
    has(taken["notes"].to_string(), "already listening");
    let slow = sandbox.call(
        "runCommand",
        json!({"cmd": "read go; python3 -m http.server 8002", "wait_for_port": 8002, "wait": 0.1}),
    );
    check(&slow, json!({"status": "running", "port_ready": false}));
    sandbox.on_job("controlJob", &slow, json!({"stdin": "\n"}));
    check(&sandbox.on_job("readJob", &slow, json!({})), json!({"port_ready": true}));
}

#[test]
fn a_long_call_sends_progress_to_a_client_that_asks() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let arguments = json!({"sandbox_id": sandbox.id, "cmd": "sleep 6"});
    sandbox.client.request(
        "tools/call",
        json!({"name": "runCommand", "arguments": arguments, "_meta": {"progressToken": "t"}}),
    );
    let sent = sandbox.client.unclaimed.take();
    assert!(sent.iter().all(|message| message["method"] == "notifications/progress"
        && message["params"]["progressToken"] == "t"));
    assert!(sent[0]["params"]["progress"].as_f64() < sent[1]["params"]["progress"].as_f64());
}

#[test]
fn variables_lost_to_a_cancelled_cell_are_reported_by_the_next() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let cell =
        sandbox.start("runCode", json!({"code": "(open('begun', 'w'), sum(range(10**12)))"}));
    sandbox.await_file("begun");
    sandbox.output("sleep .2");
    sandbox.client.cancel(cell);
    sandbox.await_state("paused");
    check(&sandbox.python("1"), json!({"state_lost": true}));
}
