//! The built program, judged by other people's MCP clients and tools.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::support::*;

fn script(name: &str) -> PathBuf {
    source("tests/clients").join(name)
}

fn venv(program: &str) -> PathBuf {
    installed("venv/bin").join(program)
}

#[test]
fn the_python_sdk_uses_every_tool_in_both_modes() {
    for mode in ["legacy", "2026-07-28"] {
        let daemon = Daemon::with(Setup { on_demand: true, warm: true, ..Setup::default() });
        has(
            stdout_of(
                daemon.program(venv("python")).arg(script("python_sdk.py")).args([CRYOBOX, mode]),
            ),
            "every tool worked",
        );
        assert!(
            !host::command_line(daemon.pid()).is_empty(),
            "the daemon must outlive the client that started it"
        );
    }
}

#[test]
#[ignore = "slow"]
fn the_python_sdk_uses_every_tool_over_http() {
    let daemon = Daemon::configured(Web::CONFIG);
    for mode in ["legacy", "2026-07-28"] {
        let mut python = daemon.program(venv("python"));
        python.arg(script("python_sdk.py")).args([&format!("{URL}/mcp"), mode]);
        has(stdout_of(python.env("TOKEN", Web::new(&daemon, mode).token)), "every tool worked");
    }
}

#[test]
fn the_conformance_scenarios_pass() {
    let daemon = Daemon::configured(Web::CONFIG);
    // The suite needs a newer Node than Debian's.
    let mut node = daemon.program(shared_root("full").join("opt/node/bin/node"));
    node.arg(script("conformance.mjs")).arg(URL).env("TOKEN", Web::new(&daemon, "judge").token);
    has(stdout_of(node.current_dir(daemon.scratch())), "7 scenarios passed");
}

#[test]
fn the_typescript_sdk_runs_code_and_sees_errors() {
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    has(
        stdout_of(daemon.program("node").arg(script("typescript_sdk.mjs")).arg(CRYOBOX)),
        "all calls worked",
    );
}

#[test]
fn tdqs_finds_nothing_that_a_definition_could_mend() {
    let mut lint = Command::new(venv("tdqs"));
    lint.args([
        "lint",
        "--format",
        "json",
        "--fail-on",
        "error",
        "--command",
        &format!("'{CRYOBOX}' mcp"),
    ]);
    let report: Value = serde_json::from_str(&stdout_of(&mut lint)).unwrap();
    let findings = report["findings"].as_array().unwrap().iter();
    let findings: Vec<_> =
        findings.map(|finding| (text(&finding["rule"]), text(&finding["tool"]))).collect();
    // This rule only counts required arguments, of which these two tools need many. It
    // could be silenced only by a schema that calls a required argument optional.
    assert_eq!(
        findings,
        [("shadow-candidate", "writeSandboxFiles"), ("shadow-candidate", "editSandboxFile")]
    );
}
