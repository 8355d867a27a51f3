//! Frameworks for agents that are written for E2B, run unchanged: their own checks of a sandbox,
//! and the programs in `examples/` that use them.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

/// Runs a file of `tests/clients/e2b/judges`, and checks pytest's counts.
#[track_caller]
fn judge(file: &str, counts: &str) {
    let e2b = E2b::on_one_port();
    let mut python = e2b.newer_python("judges");
    python.args([
        "-m",
        "pytest",
        "--noconftest",
        "--disable-warnings",
        "--disable-plugin-autoload",
    ]);
    python
        .args(["-p", "asyncio", "-p", "timeout"])
        .arg(source("tests/clients/e2b/judges").join(file));
    python.env("BUSYBOX", installed("debs/bin/busybox")).env("LANGSMITH_TRACING", "false");
    let report = stdout_of(&mut python);
    let (summary, _time) = report.lines().last().unwrap().split_once(" in ").unwrap();
    let found: Vec<_> = summary.split(", ").filter(|it| !it.contains("warning")).collect();
    assert_eq!(found.join(", "), counts, "{report}");
    e2b.check_no_sandbox_is_left();
}

#[track_caller]
fn example(environment: &str, file: &str, answer: &str) {
    let e2b = E2b::on_one_port();
    let mut python = e2b.python(environment);
    python.arg(source("examples").join(file)).env("HF_HUB_DISABLE_TELEMETRY", "1");
    let output = stdout_of(&mut python);
    assert_eq!(output.lines().find(|line| *line == answer), Some(answer), "{output}");
    e2b.check_no_sandbox_is_left();
}

#[test]
#[ignore = "slow"]
fn inspects_checks_pass_but_for_the_known_failures() {
    judge("inspect_checks.py", "42 passed, 8 xfailed");
}

#[test]
#[ignore = "slow"]
fn langchains_tests_pass() {
    // One of them only checks that the other 85 are not overridden.
    judge("langchain_checks.py", "86 passed");
}

#[test]
fn an_openai_agent_uses_a_shell() {
    example("older", "openai_agent.py", "The total is 42");
}

#[test]
fn a_smolagent_runs_code() {
    example("newest", "smolagent.py", "The mean is 14.0");
}

#[test]
#[ignore = "slow"]
fn harbor_builds_a_task_and_rewards_only_its_solution() {
    let e2b = E2b::with_own_images();
    for (agent, reward) in [("oracle", 1.0), ("nop", 0.0)] {
        let mut harbor = e2b.newer_python("harbor");
        harbor.args(["-c", "from harbor.cli.main import app; app()", "run", "--env", "e2b"]);
        harbor.args(["--agent", agent, "--job-name", agent, "--path"]);
        harbor.arg(source("examples/harbor_task"));
        harbor.env("HARBOR_TELEMETRY", "0").env("LITELLM_LOCAL_MODEL_COST_MAP", "True");
        let output = stdout_of(&mut harbor);
        let job = fs::read_dir(e2b.daemon.scratch().join("jobs").join(agent)).unwrap();
        let trial = job.map(|entry| entry.unwrap().path()).find(|it| it.is_dir()).expect(&output);
        let result: Value =
            serde_json::from_slice(&fs::read(trial.join("result.json")).unwrap()).unwrap();
        check(&result, json!({"exception_info": null}));
        check(&result["verifier_result"], json!({"rewards": {"reward": reward}}));
    }
    e2b.check_no_sandbox_is_left();
}
