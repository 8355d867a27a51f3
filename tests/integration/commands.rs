//! `runCommand`.

use serde_json::json;

use crate::support::*;

#[test]
fn a_child_left_behind_lives_on_and_keeps_the_sandbox_running() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let run = sandbox.command("(while sleep .1; do echo t; done) & echo up");
    check(&run, json!({"status": "ok", "exit_code": 0}));
    has(text(&run["stdout"]), "up\n");

    let replay = || sandbox.on_job("readJob", &run, json!({"cursor": "0"}));
    eventually("the child has kept writing", || {
        text(&replay()["stdout"]).matches("t\n").count() > 3
    });
    let listed = sandbox.describe();
    check(&listed, json!({"state": "running"}));
    check(&listed["jobs"][0], json!({"job_id": run["job_id"], "status": "ok"}));

    sandbox.on_job("controlJob", &run, json!({"signal": "kill"}));
    check(&sandbox.describe(), json!({"state": "paused", "jobs": []}));
}

#[test]
fn the_sandbox_pauses_when_the_last_leftover_exits() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.command("setsid sh -c 'until [ -e go ]; do sleep .05; done' >/dev/null 2>&1 &");
    check(&sandbox.describe(), json!({"state": "running"}));
    sandbox.write("go", "");
    sandbox.await_state("paused");
}

#[test]
fn the_command_line_reaches_the_shell_untouched() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.output("cat > n <<'Z'\n  $HOME\nZ");
    assert_eq!(sandbox.output("cat n"), "  $HOME\n");
    let open_quote = sandbox.command("echo \"open");
    check(&open_quote, json!({"status": "failed", "exit_code": 2}));
    has(text(&open_quote["stderr"]), "unexpected EOF");
    assert_eq!(sandbox.output("echo ok # note"), "ok\n");
    check(&sandbox.command("--version"), json!({"exit_code": 127}));
    assert_eq!(sandbox.output(&format!("x={}; echo ${{#x}}", "a".repeat(300_000))), "300000\n");
    has(sandbox.refused("runCommand", json!({"cmd": "a\0b"}), "invalid_argument"), "NUL");
    sandbox.refused("runCommand", json!({"cmd": "#".repeat(9 << 20)}), "limit_exceeded");
}

#[test]
fn nothing_waits_for_a_person() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    assert_eq!(sandbox.output("cat"), "");
    sandbox.output(
        "git init -q r; cd r; for n in $(seq 30); do git commit -q --allow-empty -m c$n; done",
    );
    has(sandbox.output("cd r; git -p log"), "    c1\n");
    has(text(&sandbox.command("cd r; git commit --allow-empty")["stderr"]), "empty commit message");
    has(text(&sandbox.command("python3 -c 'input()'")["stderr"]), "EOFError");
    has(text(&sandbox.python("input()")["error"]), "EOFError");
}

#[test]
fn cwd_and_stdin_are_honoured() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.output("mkdir sub");
    let run = sandbox.call(
        "runCommand",
        json!({"cmd": "pwd; wc -c", "cwd": "~/sub", "stdin": "x".repeat(1 << 20)}),
    );
    check(&run, json!({"stdout": "/home/user/sub\n1048576\n"}));
    has(
        sandbox.refused("runCommand", json!({"cmd": "true", "cwd": "nowhere"}), "not_found"),
        "/home/user/nowhere",
    );
    sandbox.output("rm -r /home/user");
    assert_eq!(sandbox.output("pwd"), "/home/user\n");
}

#[test]
fn a_timeout_ends_the_whole_tree_and_no_other_job() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let other = sandbox.call("runCommand", json!({"cmd": "cat", "background": true}));
    let cmd =
        "setsid sh -c 'sleep 3; touch late' & (trap '' TERM; sleep 60) & echo begun; sleep 60";
    let run = sandbox.call("runCommand", json!({"cmd": cmd, "timeout": 1}));
    check(
        &run,
        json!({"status": "timeout", "stdout": "begun\n", "exit_code": null, "job_id": null}),
    );
    assert_eq!(sandbox.output("pgrep -x sleep; sleep 3; ls"), "");
    check(&sandbox.on_job("readJob", &other, json!({"wait": 0})), json!({"status": "running"}));
}

#[test]
fn output_is_exact_and_always_valid_text() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    assert_eq!(sandbox.output(r"printf 'x\n\n\ny'"), "x\n\n\ny");
    assert_eq!(sandbox.output(r"printf '\342\202'; sleep .3; printf '\254'"), "€");
    assert_eq!(sandbox.output(r"printf 'a\377\0b'"), "a\u{fffd}␀b");
    check(
        &sandbox.command("echo out >/dev/stdout; echo err >/dev/stderr"),
        json!({"stdout": "out\n", "stderr": "err\n"}),
    );
}

#[test]
fn a_progress_bar_shows_its_last_state_unless_raw() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let cmd = r"for n in $(seq 5000); do printf '\r\033[32m%4d/5000\033[0m' $n; done";
    check(&sandbox.command(cmd), json!({"stdout": "5000/5000", "truncated": null}));
    let raw =
        sandbox.call("runCommand", json!({"cmd": cmd, "raw": true, "max_output_bytes": 1 << 20}));
    assert_eq!(
        text(&raw["stdout"]),
        (1..=5000).map(|n| format!("\r\x1b[32m{n:4}/5000\x1b[0m")).collect::<String>()
    );
}

#[test]
fn a_flood_keeps_its_head_and_tail_and_costs_the_daemon_nothing() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let peak_kib = || host::status(daemon.pid(), "VmHWM").parse::<u64>().unwrap();
    let before = peak_kib();
    let run = sandbox.command("seq 20000000; echo VERDICT; exit 3");
    check(
        &run,
        json!({"status": "failed", "exit_code": 3, "truncated": true, "stdout_bytes": 168888905, "stderr_bytes": 0}),
    );
    let stdout = text(&run["stdout"]);
    assert!(
        stdout.starts_with("1\n2\n")
            && stdout.ends_with("\n20000000\nVERDICT\n")
            && stdout.len() <= 10240
    );
    assert!(peak_kib() - before < 8 << 10);

    check(&run, json!({"stderr_path": null}));
    let out = text(&run["stdout_path"]);
    sandbox.output(&format!("seq 20000000 | head -c 64M | cmp - {out}"));
    has(run["notes"].to_string(), "64 MiB");
}

#[test]
fn both_streams_share_the_bound_and_fit_in_one_message() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let run = sandbox
        .call("runCommand", json!({"cmd": "seq 1000; echo why >&2", "max_output_bytes": 200}));
    check(&run, json!({"stderr": "why\n", "truncated": true}));
    assert!(text(&run["stdout"]).len() <= 196);
    assert_eq!(sandbox.output(&format!("wc -l < {}", text(&run["stdout_path"]))), "1000\n");

    let cmd = r"head -c 4000000 /dev/zero | tr '\0' '\1'";
    check(
        &sandbox.call("runCommand", json!({"cmd": cmd, "max_output_bytes": 4 << 20})),
        json!({"truncated": true}),
    );
    let cmd = r"head -c 4000000 /dev/zero | tr '\0' a";
    let whole = sandbox.call("runCommand", json!({"cmd": cmd, "max_output_bytes": 4 << 20}));
    assert_eq!(text(&whole["stdout"]).len(), 4_000_000);
}

#[test]
fn exit_codes_and_signals_are_the_users_own() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    for code in [128, 137] {
        check(
            &sandbox.command(&format!("exit {code}")),
            json!({"status": "failed", "exit_code": code}),
        );
    }
    check(&sandbox.command("kill -9 $$"), json!({"status": "killed", "exit_code": null}));
    check(
        &sandbox.command("kill -SEGV $$"),
        json!({"status": "failed", "error": "ended by signal SIGSEGV"}),
    );
    check(&sandbox.command("yes | head -1"), json!({"stdout": "y\n", "stderr": ""}));
}

#[test]
fn killing_everything_costs_only_the_variables() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.write("kept", "still here");
    for cmd in ["pkill -9 python; kill -9 -1; kill -9 1", "kill -9 1", "pkill -9 python"] {
        sandbox.python("x = 1");
        sandbox.command(cmd);
        check(&sandbox.python("1+1"), json!({"status": "ok", "value": "2", "state_lost": true}));
        check(&sandbox.python("'x' in dir()"), json!({"value": "False", "state_lost": null}));
        assert_eq!(sandbox.output("cat kept; cat /proc/1/comm"), "still hereinit\n");
    }
    sandbox.command("kill -STOP 1");
    assert_eq!(sandbox.output("echo alive"), "alive\n");
}

#[test]
fn the_python_image_has_its_tools_and_a_working_sudo() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"envs": {"KEPT": "yes"}}));
    check(
        &sandbox.command("sudo sh -c 'echo $HOME $KEPT'; sudo -u nobody id -un"),
        json!({"stdout": "/home/user yes\nnobody\n", "stderr": ""}),
    );
    sandbox.write("a.c", "#include <stdio.h>\nint main(void) { puts(\"built\"); }");
    assert_eq!(sandbox.output("cc a.c && ./a.out"), "built\n");
    sandbox.output("curl --version && pip --version && getent hosts $(hostname)");
    let plot = "import numpy, pandas, matplotlib.pyplot as plt\npandas.Series(numpy.arange(3)).plot()\nplt.savefig('p.png')";
    check(&sandbox.python(plot), json!({"status": "ok", "stderr": ""}));
    has(sandbox.output("file p.png"), "PNG image");
}
