//! Each test waits for several deadlines at once, since each takes up to a minute.

use serde_json::{Value, json};

use crate::support::*;

fn upload(url: &str) -> Value {
    json!({"file_list": [{"save_path": "f", "file": url}]})
}

#[test]
#[ignore = "slow"]
fn a_stuck_interpreter_file_step_and_dial_are_given_up_on_and_rescues_are_few() {
    let (daemon, _host) = TestHost::start("");
    daemon.expect_errors();
    let [slow, hung] = [(); 2].map(|()| daemon.sandbox_with(json!({"image": "base"})));
    slow.output("printf '#!/bin/sh\\nexec sleep 999' | install /dev/stdin /usr/local/bin/python3");
    hung.command("sleep 999 &");
    daemon.hang_agent(&hung.id);
    let start = slow.start("runCode", json!({"code": "1", "wait": 100}));
    let step = hung.start("listSandboxFiles", json!({"path": "/"}));

    let dial = slow.call("runCommand", json!({"cmd": "curl -sS void.test", "wait": 100}));
    has(text(&dial["stderr"]), "Failed to connect");
    has(dial["notes"].to_string(), "could not connect to void.test:80: timed out");
    let start = slow.client.outcome(start).unwrap();
    check(&start, json!({"status": "failed"}));
    has(text(&start["error"]), "over 60 s to start");
    has(hung.client.outcome(step).unwrap_err(), "internal: ");

    // The server never answers, so the first reply is the refusal.
    (0..17).for_each(|_| _ = hung.start("writeSandboxFiles", upload("http://a.test:9/")));
    has(hung.client.next_reply().to_string(), "only 16 calls at once");
    hung.call("killSandbox", json!({}));
}

#[test]
#[ignore = "slow: it waits for ten minutes"]
fn a_fetch_that_never_ends_is_cut_off() {
    let (daemon, _host) = TestHost::start("");
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let call = sandbox.start("writeSandboxFiles", upload("http://a.test/trickle"));
    std::thread::sleep(std::time::Duration::from_secs(600) - PATIENCE / 2);
    has(sandbox.client.outcome(call).unwrap_err(), "600 s to finish");
    assert_eq!(sandbox.output("ls -A"), "");
}
