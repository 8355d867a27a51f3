//! Seeing what sandboxes do, from the command line, and driving a program on a terminal.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn output(daemon: &Daemon, arguments: &[&str]) -> String {
    stdout_of(&mut daemon.command(arguments))
}

#[track_caller]
fn listed(daemon: &Daemon, arguments: &[&str]) -> Value {
    serde_json::from_str(&output(daemon, &[arguments, &["--json"]].concat())).unwrap()
}

fn background(sandbox: &Sandbox, cmd: &str) -> Value {
    sandbox.call("runCommand", json!({"cmd": cmd, "background": true}))
}

#[test]
fn logs_and_ps_show_what_ran_without_waking_or_taking_anything() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"sandbox_name": "box"}));
    sandbox.python("print('from a cell'); 6 * 7");
    sandbox.command("echo to stderr >&2; exit 3");
    // It outlasts the moment after which a job is observed.
    check(&sandbox.command("echo slow; sleep 0.6; echo er"), json!({"job_id": null}));
    output(&daemon, &["exec", "box", "echo", "from exec"]);
    let job = background(&sandbox, "echo first; read line; echo got $line; read line; echo last");
    let id = text(&job["job_id"]);

    let follower = Following::start(&daemon, &["logs", "-f", "box", id]);
    assert_eq!(follower.until("first"), "first\n");
    let [live] = &listed(&daemon, &["ps", "box"]).as_array().unwrap().clone()[..] else { panic!() };
    check(live, json!({"job_id": id, "status": "running"}));
    let age = jiff::Timestamp::now().as_second() - live["started_at"].as_i64().unwrap();
    assert!((0..100).contains(&age), "{live}");
    check(&sandbox.describe()["jobs"][0], json!({"started_at": live["started_at"]}));
    has(output(&daemon, &["ps", "-a", "box"]), "failed (3)");
    has(output(&daemon, &["ps"]), &sandbox.id);

    sandbox.hibernate();
    let logs = daemon.cli(&["logs", "box"]);
    let (stdout, stderr) = (String::from_utf8(logs.stdout).unwrap(), logs.stderr);
    has(&stdout, "python> print('from a cell'); 6 * 7\nfrom a cell\n42\n<== ");
    ["\nslow\ner\n<== ", "\nfrom exec\n<== ", "\nfirst\n"]
        .into_iter()
        .for_each(|part| has(&stdout, part));
    assert_eq!(stderr, b"to stderr\n");
    assert_eq!(output(&daemon, &["ps", "-q", "box"]), format!("{id}\n"));
    check(&listed(&daemon, &["top", "box"])[0], json!({"state": "hibernated"}));
    check(&sandbox.describe(), json!({"state": "hibernated"}));
    sandbox.on_job("controlJob", &job, json!({"stdin": "one\n"}));
    assert_eq!(follower.until("got one"), "got one\n");
    drop(follower);

    // The next daemon has the timeline, and takes up its job.
    daemon.restart(Signal::SIGTERM);
    let mut follower = Following::start(&daemon, &["logs", "-f", "-n", "1", "box", id]);
    assert_eq!(follower.until("got one"), "got one\n");
    sandbox.on_job("controlJob", &job, json!({"stdin": "two\n"}));
    assert_eq!(follower.until("last"), "last\n");
    assert!(follower.0.wait().unwrap().success());
    sandbox.await_state("paused");
    let read = sandbox.on_job("readJob", &job, json!({}));
    assert_eq!(text(&job["stdout"]).to_owned() + text(&read["stdout"]), "first\ngot one\nlast\n");
    let last = || output(&daemon, &["logs", "--json", "-n", "1", "box"]).parse::<Value>().unwrap();
    check(&last(), json!({"job_id": id, "status": "ok", "stdout": "first\ngot one\nlast\n"}));

    background(&sandbox, "echo start; seq 100000; echo end");
    eventually("the flood has ended", || text(&last()["stdout"]).ends_with("100000\nend\n"));
    let flood = text(&last()["stdout"]).to_owned();
    assert!(flood.starts_with("start\n1\n2\n") && flood.len() < 66_000, "{}", flood.len());
    has(flood, " bytes omitted ...]");
    has(stderr_of(&mut daemon.command(&["logs", "box", "job-0"])), "cryobox ps -a box");
    has(stderr_of(&mut daemon.command(&["logs", "nothing"])), "cryobox ls");

    let audit = std::fs::read_to_string(daemon.state.join("audit.log")).unwrap();
    assert!(audit.contains("\"logs\"") && !audit.contains("from a cell"), "{audit}");
    assert_eq!(daemon.stored("timelines"), std::slice::from_ref(&sandbox.id));
    let mut follower = Following::start(&daemon, &["logs", "-f", "-n", "1", "box"]);
    follower.until("<== ");
    sandbox.call("killSandbox", json!({}));
    assert_eq!(daemon.stored("timelines"), [""; 0]);
    assert!(follower.0.wait().unwrap().success());
}

#[test]
fn events_top_ls_and_snapshot_follow_a_sandbox_through_its_life() {
    let daemon = Daemon::start();
    let events = Following::start(&daemon, &["events"]);
    let jobs =
        Following::start(&daemon, &["events", "--json", "-f", "type=job", "-f", "type=secret"]);
    for follower in [&events, &jobs] {
        eventually("it has subscribed", || {
            let mut set = daemon.program("sh");
            set.args(["-c", "echo some-long-value | $0 secret set PROBE --host a.test", CRYOBOX]);
            stdout_of(&mut set);
            follower.1.try_recv().is_ok()
        });
    }
    output(&daemon, &["secret", "rm", "PROBE"]);
    jobs.until("destroy");
    let new = json!({"sandbox_name": "box", "metadata": {"team": "a\x1b[2Jb"}, "network": "none"});
    let sandbox = daemon.sandbox_with(new);
    has(events.until(&sandbox.id), &format!("sandbox create {} (name=box, detail=", sandbox.id));
    sandbox.command("getent hosts blocked.example # \x1b[2J");
    let lines = events.until("job end");
    ["job start job-", "example # \u{fffd}[2J", "network deny blocked.example"]
        .into_iter()
        .for_each(|it| has(&lines, it));
    let event: Value = jobs.until("job").parse().unwrap();
    check(&event, json!({"type": "job", "action": "start", "sandbox_id": sandbox.id}));

    let job = background(&sandbox, "while :; do :; done");
    eventually("it is busy", || listed(&daemon, &["top"])[0]["cpu_percent"].as_f64() > Some(5.0));
    let snapshot = output(&daemon, &["snapshot", "create", "box", "busy"]).trim().to_owned();
    sandbox.on_job("controlJob", &job, json!({"signal": "kill"}));
    has(output(&daemon, &["top"]), "CPU %");
    let port = &sandbox.call("exposePort", json!({"port": 80}))["host_port"];
    let table = output(&daemon, &["ls", "-l", "team=a\x1b[2Jb"]);
    [" CPU ", &format!(" {port}->80 "), " team=a\u{fffd}[2Jb"]
        .into_iter()
        .for_each(|part| has(&table, part));
    assert_eq!(output(&daemon, &["ls", "-q", "-l", "team=other"]), "");

    // A copy has its source, and its timeline has the job that came with it.
    let copy = daemon.sandbox_with(json!({"from_snapshot": "busy"}));
    check(&copy.describe(), json!({"from_snapshot": snapshot}));
    eventually("the job is shown", || output(&daemon, &["logs", &copy.id]).contains("$ while :"));
    assert_eq!(output(&daemon, &["snapshot", "ls", "-q", &copy.id]), "");
    copy.call("killSandbox", json!({}));
    check(&listed(&daemon, &["snapshot", "ls", "box"])[0], json!({"name": "busy"}));
    has(output(&daemon, &["snapshot", "ls"]), &snapshot);
    assert_eq!(output(&daemon, &["snapshot", "restore", "box", "busy"]).trim(), sandbox.id);
    check(
        &listed(&daemon, &["ps", "box"])[0],
        json!({"job_id": job["job_id"], "status": "running"}),
    );
    host::crash(&sandbox.id);
    eventually("the job is lost", || {
        output(&daemon, &["logs", "--json", "box"]).matches("it was lost in a crash").count() == 1
    });
    sandbox.output("true");
    sandbox.hibernate();
    has(stderr_of(&mut daemon.command(&["snapshot", "rm", "nothing", "busy"])), "nothing");
    assert_eq!(listed(&daemon, &["snapshot", "ls"]), json!([]));
    sandbox.call("killSandbox", json!({}));

    let lines = events.until(&format!("sandbox destroy {}", sandbox.id));
    let mut rest = &*lines;
    for part in ["snapshot create", "expose", "restore", "crash", "hibernate", "snapshot destroy"] {
        rest = rest.split_once(part).unwrap_or_else(|| panic!("no {part} in {lines}")).1;
    }
    has(stderr_of(&mut daemon.command(&["events", "-f", "type=container"])), "sandbox, job");
}

#[test]
fn a_debugger_is_driven_on_a_terminal_a_line_at_a_time() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let quick = sandbox.call("runCommand", json!({"cmd": "test -t 0 && echo yes", "tty": true}));
    let rest = |job: &Value| match job["status"] == "running" {
        true => text(&sandbox.on_job("readJob", job, json!({}))["stdout"]).to_owned(),
        false => String::new(),
    };
    assert_eq!(text(&quick["stdout"]).to_owned() + &rest(&quick), "yes\n");

    sandbox.write("bug.py", "x = 6\nbreakpoint()\nprint('over')\n");
    let job =
        sandbox.call("runCommand", json!({"cmd": "python3 bug.py", "tty": true, "wait": 100}));
    check(&job, json!({"status": "running"}));
    let began = std::time::Instant::now();
    let until_prompt = |mut seen: String| {
        while !seen.ends_with("(Pdb) ") {
            let read =
                sandbox.on_job("readJob", &job, json!({"wait_for_output": true, "wait": 100}));
            assert_ne!(read["stdout"], "", "{seen}");
            seen += text(&read["stdout"]);
        }
        seen
    };
    until_prompt(text(&job["stdout"]).into());
    sandbox.on_job("controlJob", &job, json!({"stdin": "p x * 7\n"}));
    has(until_prompt(String::new()), "\n42\n(Pdb) ");
    assert!(began.elapsed().as_secs() < 50);
    let idle = sandbox.on_job("readJob", &job, json!({"wait_for_output": true, "wait": 0.2}));
    check(&idle, json!({"status": "running", "stdout": ""}));
    sandbox.on_job("controlJob", &job, json!({"signal": "kill"}));

    let job = sandbox.call("runCommand", json!({"cmd": "echo ready; cat", "tty": true}));
    sandbox.on_job("controlJob", &job, json!({"close_stdin": true}));
    check(&sandbox.on_job("readJob", &job, json!({})), json!({"status": "ok"}));

    // Output that never pauses ends the wait too.
    let job = background(&sandbox, "while echo more; do sleep 0.01; done");
    let read = sandbox.on_job("readJob", &job, json!({"wait_for_output": true, "wait": 1000}));
    has(text(&read["stdout"]), "more\n");
    sandbox.call("killSandbox", json!({}));
}
