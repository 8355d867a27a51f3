//! From a checkpoint to an answer.

use serde_json::{Value, json};

use crate::restoring::Checkpoint;
use crate::support::{Daemon, check};
use crate::table::{Table, time};

const BASELINE: &str = "`runsc create` and `restore`";
const ONLY_SPARES: &str = "pool_size = 0\ntemplates = false";

pub fn run(table: &mut Table) {
    for (state, code) in
        [("empty", None), ("with pandas", Some("import pandas, matplotlib.pyplot"))]
    {
        let (daemon, checkpoint) = (Daemon::warm(ONLY_SPARES), Checkpoint::after(code));
        let sandbox = daemon.sandbox();
        code.iter().for_each(|code| check(&sandbox.python(code), json!({"status": "ok"})));
        let list = |id: &Value| {
            sandbox.client.call("listSandboxFiles", json!({"sandbox_id": id, "path": "."}));
        };
        table.measure((&format!("Waking, {state}"), 20), [(BASELINE, Some(0.75))], || {
            sandbox.hibernate();
            daemon.await_still(1);
            let theirs = time(|| checkpoint.restore());
            (time(|| list(&json!(sandbox.id))), [theirs])
        });
        let copy = json!({"from_snapshot": sandbox.snapshot()});
        let work = format!("A copy of a snapshot, {state}");
        table.measure((&work, 20), [(BASELINE, Some(0.75))], || {
            daemon.await_still(2);
            let (theirs, mut id) = (time(|| checkpoint.restore()), Value::Null);
            let ours = time(|| {
                id = sandbox.client.call("createSandbox", copy.clone())["sandbox_id"].take();
                list(&id);
            });
            sandbox.client.call("killSandbox", json!({"sandbox_id": id}));
            (ours, [theirs])
        });
    }
}

pub fn large(table: &mut Table) {
    let code = "import os; held = os.urandom(1 << 20) * 1024";
    let (daemon, checkpoint) = (Daemon::warm(ONLY_SPARES), Checkpoint::after(Some(code)));
    let sandbox = daemon.sandbox();
    check(&sandbox.python(code), json!({"status": "ok"}));
    // Only host storage, and so only a current gVisor, lets the guest run before it is all read.
    let target = daemon.has_host_storage().then_some(0.3);
    let work = "Waking with 1 GiB of memory, to a first Python result";
    table.measure((work, 5), [(BASELINE, target)], || {
        let theirs = time(|| checkpoint.restore());
        sandbox.hibernate();
        daemon.await_still(1);
        let ours = time(|| check(&sandbox.python("1+1"), json!({"value": "2"})));
        daemon.await_still(2);
        (ours, [theirs])
    });
}
