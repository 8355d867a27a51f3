//! What is kept ready: it is used, it is used once, and it changes no result.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::*;

const IS_PRELOADED: &str = "import sys; 'pandas' in sys.modules";
/// With the default settings: two sandboxes and a spare.
const STOCK: usize = 3;

fn stocked(config: &str, instances: usize) -> Daemon {
    // The only checkpoint is then the template.
    let daemon = Daemon::warm(&format!("autosave = false\n{config}"));
    eventually("there is a template", || !daemon.stored("checkpoints").is_empty());
    daemon.await_still(instances);
    daemon
}

fn value(sandbox: &Sandbox, code: &str) -> String {
    let run = sandbox.python(code);
    check(&run, json!({"status": "ok", "state_lost": null}));
    text(&run["value"]).into()
}

#[test]
fn a_ready_sandbox_is_used_once_and_has_its_own_randomness() {
    let daemon = stocked("", STOCK);
    let draw = "import random, numpy, tempfile
print(random.random(), numpy.random.rand(), tempfile.mktemp(), open('/proc/sys/kernel/hostname').read())";
    let mut seen = Vec::new();
    for _ in 0..3 {
        let ready = daemon.stored("sandboxes");
        let sandbox = daemon.sandbox();
        assert!(ready.contains(&daemon.instance(&sandbox.id)));
        assert_eq!(value(&sandbox, IS_PRELOADED), "True");
        seen.extend(text(&sandbox.python(draw)["stdout"]).split(' ').take(3).map(String::from));
        seen.push(sandbox.output("test ! -e mark && touch mark && echo $RANDOM$RANDOM$RANDOM"));
        sandbox.call("killSandbox", json!({}));
        daemon.await_still(STOCK);
    }
    assert_eq!(seen.iter().collect::<std::collections::HashSet<_>>().len(), 12, "{seen:?}");
}

#[test]
#[ignore = "slow"]
fn a_first_cell_gives_what_it_would_in_a_cold_sandbox() {
    let (cold, warm) = (Daemon::start(), stocked("pool_size = 0", 1));
    let variable = "import os; os.getenv('A')";
    let edit = "echo 'mark = 1' >> /usr/lib/python3/dist-packages/pandas/core/frame.py";
    let install = "d=$(python3 -m site --user-site); mkdir -p $d; echo 'mark = 2' > $d/numpy.py";
    let chart =
        "import matplotlib.pyplot as p; print(p.get_fignums(), p.rcParams['font.size'], dir(), _)";
    for (new, prepare, code) in [
        (json!({}), None, chart),
        (json!({"envs": {"A": "1"}}), None, variable),
        (json!({}), Some(edit), "import pandas; pandas.core.frame.mark"),
        (json!({}), Some(install), "import numpy; numpy.mark"),
        (json!({}), Some("echo 'mark = 3' > pandas.py"), "import pandas; pandas.mark"),
        (json!({}), Some("echo 'font.size: 7' > matplotlibrc"), chart),
        (
            json!({}),
            Some("ln -sf /usr/share/zoneinfo/Asia/Tokyo /etc/localtime"),
            "import time; time.tzname",
        ),
        (json!({}), Some("pkill -9 python; true"), "1 / 0"),
    ] {
        let [cold, warm] = [&cold, &warm].map(|daemon| {
            let sandbox = daemon.sandbox_with(new.clone());
            prepare.map(|cmd| sandbox.output(cmd));
            let run = merged(sandbox.python(code), json!({"duration_ms": 0}));
            sandbox.call("killSandbox", json!({}));
            run
        });
        assert_eq!(warm, cold);
    }
}

#[test]
fn a_preloaded_python_stays_for_data_and_goes_for_memory_or_a_save() {
    let daemon = stocked("pool_size = 0", 1);
    let sandbox = daemon.sandbox();
    sandbox.write("data.csv", "a\n1\n");
    sandbox.output("cat data.csv");
    assert_eq!(value(&sandbox, IS_PRELOADED), "True");
    sandbox.output("echo >> /usr/lib/python3/dist-packages/numpy/__init__.py");
    has(sandbox.python("import numpy")["notes"].to_string(), "numpy has changed");

    let saved = daemon.sandbox();
    let snapshot = saved.call("createSnapshot", json!({}));
    assert!(snapshot["size"].as_u64().unwrap() < 20 << 20, "{snapshot}");
    assert_eq!(value(&saved, IS_PRELOADED), "False");

    let squeezed = daemon.sandbox();
    // What gVisor itself takes varies, so this grows only until the preloaded Python has gone.
    let grow = r#"import os, sys, time
held = [b"x" * (1750 << 20)]
while os.path.exists("/proc/" + sys.argv[1]):
    held.append(b"x" * (2 << 20))
    time.sleep(0.05)
time.sleep(2)"#;
    squeezed.output(&format!("python3 -c '{grow}' $(pgrep -ox python3)"));
    check(&squeezed.python(IS_PRELOADED), json!({"value": "False", "notes": null}));
}

#[test]
fn a_waiting_shell_runs_a_command_as_a_new_one_does() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.output("ln -s /tmp link");
    for (cmd, cwd) in [
        (
            "echo \"$_\" $0 $# $- $? $SHLVL $SECONDS \"$BASH_EXECUTION_STRING\"; env | sort; shopt; ls /proc/$$/fd",
            "~",
        ),
        ("pwd; declare -p OLDPWD; cd -", "link"),
        ("echo é\nnosuch; echo \"open", "~"),
        ("python3 -c 'import os; os.abort()'", "~"),
        ("ps -o args= -p $$; true", "~"),
    ] {
        // A command that has stdin always gets a new shell.
        let [new, waiting] = [json!(""), Value::Null].map(|stdin| {
            sandbox.await_state("paused");
            let run = sandbox.call("runCommand", json!({"cmd": cmd, "cwd": cwd, "stdin": stdin}));
            merged(run, json!({"duration_ms": 0}))
        });
        assert_eq!(waiting, new);
    }
    sandbox.await_state("paused");
    let waiting =
        value(&sandbox, "import subprocess; int(subprocess.check_output(['pgrep', 'bash']))");
    assert_eq!(sandbox.output("echo -n $$"), waiting);
}

#[test]
fn a_spare_serves_waking_and_one_that_has_died_is_passed_over() {
    let daemon = Daemon::warm("pool_size = 0\ntemplates = false");
    let sandbox = daemon.sandbox();
    sandbox.bash("k=7");
    for kill_it in [false, true] {
        sandbox.hibernate();
        daemon.await_still(1);
        let spare = daemon.stored("sandboxes").remove(0);
        if kill_it {
            let sentry = daemon.sentry(&spare).unwrap();
            kill(Pid::from_raw(sentry), Signal::SIGKILL).unwrap();
            eventually("it has died", || host::status(sentry, "State").is_empty());
        }
        check(&sandbox.bash("echo $k"), json!({"stdout": "7\n"}));
        assert_eq!(daemon.instance(&sandbox.id) == spare, !kill_it);
    }
}

#[test]
#[ignore = "slow"]
fn a_damaged_template_and_a_crash_of_the_daemon_cost_only_time() {
    let daemon = stocked("pool_size = 0", 1);
    let template = daemon.state.join("private/checkpoints").join(&daemon.stored("checkpoints")[0]);
    fs::write(template.join("checkpoint.img"), "damaged").unwrap();
    assert_eq!(value(&daemon.sandbox(), IS_PRELOADED), "False");
    eventually("it is replaced", || !template.exists() && !daemon.stored("checkpoints").is_empty());
    daemon.await_still(2);

    let sandbox = daemon.sandbox();
    assert_eq!(value(&sandbox, &format!("k = 7; {IS_PRELOADED}")), "True");
    daemon.restart(Signal::SIGKILL);
    assert_eq!(value(&sandbox, "k"), "7");
}

#[test]
#[ignore = "slow"]
fn other_shapes_are_stocked_on_demand_and_templates_can_be_off() {
    let daemon = Daemon::warm("pool_size = 1\ntemplates = false\nspares = 0\nautosave = false");
    let hashes = [(); 2].map(|()| {
        let taken = daemon.client().call("listSandboxes", json!({}))["sandboxes"].take();
        daemon.await_still(1 + taken.as_array().unwrap().len());
        let sandbox = daemon.sandbox();
        assert_eq!(value(&sandbox, IS_PRELOADED), "True");
        value(&sandbox, "hash('text')")
    });
    assert!(hashes[0] != hashes[1] && daemon.stored("checkpoints").is_empty());

    let small = || daemon.sandbox_with(json!({"memory_mb": 200, "network": "none"}));
    drop([small(), small()]);
    daemon.await_still(6);
    let ready = small();
    has(daemon.instance(&ready.id), "ahead");
    assert_eq!(ready.output("free -m | awk '/Mem/ {print $2}'; pgrep python; true"), "200\n");
    has(ready.command("curl a.test")["notes"].to_string(), "none");
}

#[test]
fn two_owners_share_no_hash_seed() {
    let daemon = stocked("socket_group = '4242'\npool_size = 0", 1);
    // With this word, the code gets the usual template.
    let code = "print(hash('import'))";
    let hash = |uid| stdout_of(&mut daemon.command_as(uid, 4242, &["run", "-c", code]));
    let first = hash(4243);
    assert_eq!(hash(4243), first, "these should have come from one template");
    assert!(hash(4244) != first && hash(4244) != first);
    eventually("the second has a template too", || hash(4244) == hash(4244));
    assert!(hash(4244) != first && hash(4243) == first);
}
