//! The commands, and starting the daemon on demand.

use std::fs;
use std::io::{Read, Write};
use std::process::{Output, Stdio};

use serde_json::{Value, json};

use crate::support::*;

fn parts(output: &Output) -> (Option<i32>, String, String) {
    (
        output.status.code(),
        String::from_utf8_lossy(&output.stdout).into(),
        String::from_utf8_lossy(&output.stderr).into(),
    )
}

#[test]
fn run_takes_code_a_file_or_stdin_and_passes_on_the_outcome() {
    let daemon = Daemon::start();
    assert_eq!(
        parts(&daemon.cli(&["run", "-c", "print('a'); 6 * 7"])),
        (Some(0), "a\n42\n".into(), "".into())
    );
    let (code, _, stderr) = parts(&daemon.cli(&["run", "-c", "1/0"]));
    assert!(code == Some(1) && stderr.contains("ZeroDivisionError"));

    let file = daemon.scratch().join("script.sh");
    fs::write(&file, "echo out; echo err >&2; exit 9").unwrap();
    assert_eq!(
        parts(&daemon.cli(&["run", file.to_str().unwrap()])),
        (Some(9), "out\n".into(), "err\n".into())
    );

    let mut child = daemon
        .command(&["run", "-l", "bash", "--timeout", "0.5"])
        .stdin(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"sleep 99").unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(124));
    assert_eq!(daemon.cli(&["run", "--image", "nope", "-c", "1"]).status.code(), Some(125));
}

#[test]
fn run_passes_on_every_byte_however_much_there_is() {
    let daemon = Daemon::start();
    let output = daemon.cli(&[
        "run",
        "-l",
        "bash",
        "-c",
        r"printf '\377\r\033[1m'; head -c 100000000 /dev/zero",
    ]);
    assert!(output.status.success() && output.stdout.starts_with(b"\xff\r\x1b[1m\0"));
    assert_eq!(output.stdout.len(), 100_000_006);
}

#[test]
fn run_streams_and_its_sandbox_goes_when_it_does() {
    let daemon = Daemon::start();
    let mut child = daemon
        .command(&["run", "-l", "bash", "-c", "echo up; sleep 200"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0; 3]).unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    daemon.check_clean();
}

#[test]
fn call_prints_a_result_or_an_error() {
    let daemon = Daemon::start();
    assert!(daemon.cli(&["call", "createSandbox", r#"{"sandbox_name": "n"}"#]).status.success());
    let run = daemon.cli(&["call", "runCommand", r#"{"sandbox_id": "n", "cmd": "exit 3"}"#]);
    check(&serde_json::from_slice::<Value>(&run.stdout).unwrap(), json!({"exit_code": 3}));
    for (arguments, said) in [
        (["call", "runCode", "{}"], "invalid_argument: "),
        (["call", "runCode", "{"], "JSON object"),
        (["call", "runcode", "{}"], "runCode?"),
    ] {
        let (code, stdout, stderr) = parts(&daemon.cli(&arguments));
        assert_eq!((code, stdout), (Some(1), "".into()));
        has(stderr, said);
    }
}

#[test]
fn doctor_boots_a_sandbox_or_names_the_remedy() {
    let (code, stdout, _) = parts(&Daemon::start().cli(&["doctor"]));
    assert_eq!(code, Some(0), "{stdout}");
    has(stdout, "ran a command");

    let without_flag = r#""$RUNSC" "$@" 2>&1 | grep -v -e -overlay2"#;
    let daemon = Daemon::with(Setup {
        own_images: true,
        runsc_wrapper: Some(without_flag),
        ..Setup::default()
    });
    let (code, stdout, _) = parts(&daemon.cli(&["doctor"]));
    assert_eq!(code, Some(1));
    ["is too old", "cryobox setup", "no image"].iter().for_each(|part| has(&stdout, part));
}

#[test]
fn on_a_host_that_is_not_ready_the_handshake_works_and_tools_give_the_remedy() {
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    let mut command = daemon.command(&["mcp"]);
    command.env("CRYOBOX_RUNSC", "/nowhere/runsc");
    has(
        Client::stdio(command).initialized().refused(
            "directRunCode",
            json!({"code": "1"}),
            "unavailable",
        ),
        "cryobox setup",
    );

    let daemon = Daemon::with(Setup {
        on_demand: true,
        config: "[limits]\nmax_sandbox = 1",
        ..Setup::default()
    });
    let refusal = daemon.client().refused("createSandbox", json!({}), "unavailable");
    ["line 7", "max_sandboxes"].iter().for_each(|part| has(&refusal, part));
}

#[test]
fn racing_clients_start_one_daemon_and_get_another_after_a_stop() {
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    let clients: Vec<Client> = (0..4).map(|_| daemon.client()).collect();
    for round in 1..=2 {
        let calls: Vec<u64> =
            clients.iter().map(|client| client.start("listSandboxes", json!({}))).collect();
        clients.iter().zip(calls).for_each(|(client, call)| drop(client.outcome(call).unwrap()));
        assert_eq!(daemon.log().matches("serving").count(), round);
        let (code, _, stderr) = parts(&daemon.cli(&["serve"]));
        assert!(code == Some(3) && stderr.contains("another daemon"));

        let pid = daemon.pid();
        assert!(daemon.cli(&["stop"]).status.success());
        assert_eq!(host::command_line(pid), "", "stop returned before the daemon had gone");
    }
}
