//! From a checkpoint to an answer.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::plain::Plain;
use crate::support::{Daemon, check};
use crate::table::{Table, time};

const BASELINE: (&str, Option<f64>) = ("`runsc create` and `restore`", Some(0.75));

pub fn run(table: &mut Table) {
    for (state, code) in
        [("empty", None), ("with pandas", Some("import pandas, matplotlib.pyplot"))]
    {
        let daemon = Daemon::warm("pool_size = 0\ntemplates = false");
        // Plain runsc can restore only a checkpoint that has its files in it.
        let baseline = Daemon::on_storage("overlay", "");
        let (sandbox, twin) = (daemon.sandbox(), baseline.sandbox());
        for sandbox in [&sandbox, &twin] {
            code.iter().for_each(|code| check(&sandbox.python(code), json!({"status": "ok"})));
        }
        twin.hibernate();
        let list = |id: &Value| {
            sandbox.client.call("listSandboxFiles", json!({"sandbox_id": id, "path": "."}));
        };
        table.measure((&format!("Waking, {state}"), 20), [BASELINE], || {
            sandbox.hibernate();
            daemon.await_still(1);
            let theirs = restore_by_hand(&baseline);
            (time(|| list(&json!(sandbox.id))), [theirs])
        });
        let copy = json!({"from_snapshot": sandbox.snapshot()});
        table.measure((&format!("A copy of a snapshot, {state}"), 20), [BASELINE], || {
            daemon.await_still(2);
            let (theirs, mut id) = (restore_by_hand(&baseline), Value::Null);
            let ours = time(|| {
                id = sandbox.client.call("createSandbox", copy.clone())["sandbox_id"].take();
                list(&id);
            });
            sandbox.client.call("killSandbox", json!({"sandbox_id": id}));
            (ours, [theirs])
        });
    }
}

/// Restores the daemon's only checkpoint, with its own spec, and with no network.
fn restore_by_hand(daemon: &Daemon) -> Duration {
    let folder = daemon.state.join("private/checkpoints").join(&daemon.stored("checkpoints")[0]);
    let mut spec: Value =
        serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    spec["linux"]["cgroupsPath"] = format!("baseline-{}", std::process::id()).into();
    let flags = &["--network=none", "--oci-seccomp", "--net-disconnect-ok"];
    time(|| Plain::create(&spec, flags).restored(&folder))
}
