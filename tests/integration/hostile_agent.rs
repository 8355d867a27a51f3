//! A sandbox whose agent has been taken over can harm only itself.

use std::fs;

use serde_json::json;

use crate::support::*;

/// While `scratch/liar` is there, each new guest has that program for its PID 1.
const SWAP_AGENT: &str = r#"liar=$(dirname "$0")/scratch/liar
case " $* " in *" create "*) [ ! -e "$liar" ] || /usr/bin/python3 -c '
import json, sys
spec = json.load(open("config.json"))
spec["process"]["args"] = ["/usr/bin/python3", "-ISc", open(sys.argv[1]).read()]
json.dump(spec, open("config.json", "w"))' "$liar";; esac
exec "$RUNSC" "$@""#;

struct Scene {
    neighbour: Sandbox,
    daemon: Daemon,
}

impl Scene {
    fn new() -> Self {
        let config = "autosave = false\nlimits.download_mb = 64";
        let daemon =
            Daemon::with(Setup { runsc_wrapper: Some(SWAP_AGENT), config, ..Setup::default() });
        daemon.expect_errors();
        let neighbour = daemon.sandbox_with(json!({"image": "base"}));
        neighbour.bash("k=7");
        fs::copy(source("tests/hosts/hostile_agent.py"), daemon.scratch().join("liar")).unwrap();
        Self { neighbour, daemon }
    }

    fn liar(&self) -> Sandbox {
        let liar = self.daemon.sandbox();
        check(&liar.command("truth"), json!({"status": "ok", "stdout": "honest"}));
        liar
    }

    #[track_caller]
    fn check_unharmed(&self) {
        check(&self.neighbour.bash("echo $k"), json!({"stdout": "7\n"}));
        assert!(self.daemon.peak_mb() < 200, "the daemon took {} MiB", self.daemon.peak_mb());
    }
}

#[test]
fn an_agent_that_breaks_the_protocol_crashes_only_its_own_sandbox() {
    let scene = Scene::new();
    for lie in ["huge frame", "noise", "bad checksum", "other session", "exit"] {
        let liar = scene.liar();
        has(
            liar.refused("runCommand", json!({"cmd": lie}), "interrupted"),
            "Note that the sandbox",
        );
        liar.call("killSandbox", json!({}));
        scene.check_unharmed();
    }
    scene.neighbour.call("killSandbox", json!({}));
    scene.daemon.check_clean();
}

#[test]
fn an_answer_that_is_too_large_or_makes_no_sense_fails_only_its_call() {
    let scene = Scene::new();
    let liar = scene.liar();
    for (lie, code) in [
        ("wrong type", "internal"),
        ("many notes", "limit_exceeded"),
        ("long output", "limit_exceeded"),
        ("long refusal", "invalid_argument"),
    ] {
        let error = liar.refused("runCommand", json!({"cmd": lie}), code);
        assert!(error.len() < 30_000 && !error.contains('\0'));
    }
    for lie in ["twice", "truth"] {
        check(&liar.command(lie), json!({"stdout": "honest"}));
    }
    assert!(liar.pictures("runCommand", json!({"cmd": "host paths"})).1.is_empty());
    has(
        liar.refused("downloadSandboxFiles", json!({"path": "endless"}), "limit_exceeded"),
        "64 MiB",
    );
    assert_eq!(fs::read_dir(scene.daemon.state.join("downloads")).unwrap().count(), 0);
    let listed = liar.call("listSandboxFiles", json!({"path": "/"}));
    assert_eq!(listed["paths"][0]["file_list"].as_array().unwrap().len(), 1000);
    check(&liar.describe(), json!({"jobs": []}));
    scene.check_unharmed();
    liar.call("killSandbox", json!({}));
}

#[test]
fn an_agent_that_floods_or_falls_silent_is_given_up_on_and_can_be_killed() {
    let scene = Scene::new();
    let lies = [
        ("wrong ids", "internal"),
        ("empty frames", "internal"),
        ("silence", "internal"),
        ("endless answer", "limit_exceeded"),
    ];
    let liars = lies.map(|_| scene.liar());
    let bytes_read = || {
        let io = fs::read_to_string(format!("/proc/{}/io", scene.daemon.pid())).unwrap();
        io.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    let (before, since) = (bytes_read(), std::time::Instant::now());
    let calls: Vec<_> = liars
        .iter()
        .zip(lies)
        .map(|(liar, (lie, _))| liar.start("runCommand", json!({"cmd": lie, "wait": 0})))
        .collect();
    scene.check_unharmed();
    for ((liar, call), (lie, code)) in liars.iter().zip(calls).zip(lies) {
        let error = liar.client.outcome(call).unwrap_err();
        assert!(error.starts_with(code), "{lie}: {error}");
    }
    // Each flood is held to 3 MiB a second, after its first 32.
    assert!((bytes_read() - before) >> 20 < 3 * (50 + 3 * since.elapsed().as_secs()));
    liars.iter().for_each(|liar| drop(liar.call("killSandbox", json!({}))));
    scene.check_unharmed();
    scene.neighbour.call("killSandbox", json!({}));
    scene.daemon.check_clean();
}
