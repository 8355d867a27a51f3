//! Bash cells.

use serde_json::json;

use crate::support::*;

#[test]
fn the_shell_keeps_state_through_errexit_and_comes_back_after_exit() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    check(
        &sandbox.bash("cd /tmp; X=1; set -euo pipefail; false; echo no"),
        json!({"status": "failed", "exit_code": 1, "stdout": "", "state_lost": null}),
    );
    check(&sandbox.bash("echo $X $PWD"), json!({"stdout": "1 /tmp\n", "stderr": ""}));
    check(&sandbox.bash("exit 5"), json!({"exit_code": 5, "state_lost": true, "stderr": ""}));
    check(
        &sandbox.bash("echo alive"),
        json!({"status": "ok", "stdout": "alive\n", "state_lost": null}),
    );
}

#[test]
fn no_ordinary_mistake_costs_the_shell() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    sandbox.bash("declare -A kept=([a]=1)");
    for (code, exit_code, stdout) in [
        ("echo \"open", 2, ""),
        ("set -u; echo $unset; echo no", 1, ""),
        ("set -e; f() { g; echo no; }; g() { (exit 7); echo no; }; f; echo no", 7, ""),
        (
            "set -e; false || echo handled; if false; then :; fi; x=$(false) || true; echo end",
            0,
            "handled\nend\n",
        ),
        ("set -e; trap 'echo caught' ERR; true", 0, ""),
        ("exec 3>/dev/null >/dev/null; cat; read -r line", 1, ""),
        ("PS1=prompt IFS=x; echo 'wow!!'", 0, "wow!!\n"),
        ("set -e; false; echo no", 1, ""),
    ] {
        check(
            &sandbox.bash(code),
            json!({"exit_code": exit_code, "stdout": stdout, "state_lost": null}),
        );
        check(&sandbox.bash("echo \"${kept[a]}\""), json!({"stdout": "1\n", "stderr": ""}));
    }
}

#[test]
fn a_timeout_interrupts_the_cell_and_keeps_the_shell() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    sandbox.bash("k=7");
    for code in [
        "while :; do :; done",
        "setsid sleep 99 & sleep 99; echo no",
        "for n in 1 2 3; do sleep 99; done",
    ] {
        let run = sandbox.call(
            "runCode",
            json!({"language": "bash", "code": code, "timeout": 0.5, "envs": {"ONCE": "x"}}),
        );
        check(&run, json!({"status": "timeout", "stdout": "", "state_lost": null}));
        check(
            &sandbox.bash("echo $k ${ONCE-gone}; pgrep sleep"),
            json!({"stdout": "7 gone\n", "stderr": ""}),
        );
    }
}
