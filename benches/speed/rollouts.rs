//! Many sandboxes at once.

use std::time::Duration;

use serde_json::{Value, json};

use crate::restoring::Checkpoint;
use crate::starting::{directly, plainly, ready};
use crate::support::{Client, Daemon, check};
use crate::table::{Table, time};

const PANDAS: &str = "import pandas, matplotlib.pyplot";
const EACH: &str = "`runsc create`, `restore` and `exec python3`";

pub fn burst(table: &mut Table) {
    let burst = |daemon: &Daemon, each| {
        let clients = [(); 8].map(|()| daemon.command(&["mcp"]));
        let took = together(clients.into(), |command| {
            let client = Client::stdio(command).initialized();
            (0..each).for_each(|_| directly(&client));
        });
        settle(daemon);
        took
    };
    let plain = || together(vec![(); 8], |()| (0..25).for_each(|_| drop(plainly("1+1"))));
    let (work, baseline) = ("200 `directRunCode` calls, 8 at a time", "The same through runsc");

    let fixed = ready("pool_size = 2", 3);
    burst(&fixed, 1);
    table.measure((&format!("{work}, pool drained"), 3), [(baseline, Some(0.8))], || {
        (burst(&fixed, 25), [plain()])
    });
    drop(fixed);

    let growing = ready("", 3);
    burst(&growing, 12);
    let work = format!("{work}, after an earlier burst");
    table.measure((&work, 1), [(baseline, Some(0.8))], || (burst(&growing, 25), [plain()]));
}

pub fn copies(table: &mut Table) {
    let (daemon, checkpoint) = (ready("autosave = false", 3), Checkpoint::after(Some(PANDAS)));
    let source = daemon.sandbox();
    let snapshot = || {
        check(&source.python(PANDAS), json!({"status": "ok"}));
        source.snapshot()
    };
    let client = &source.client;
    let copy = |snapshot: &Value, count: usize| {
        settle(&daemon);
        let labels = json!({"is": "copy"});
        let new = json!({"from_snapshot": snapshot, "count": count, "metadata": labels});
        let took = time(|| {
            let ids = client.call("createSandbox", new)["sandbox_ids"].take();
            let start = |id| client.start("runCode", json!({"sandbox_id": id, "code": "1+1"}));
            for call in ids.as_array().unwrap().iter().map(start).collect::<Vec<_>>() {
                check(&client.outcome(call).unwrap(), json!({"value": "2"}));
            }
        });
        client.call("killSandbox", json!({"metadata": labels}));
        settle(&daemon);
        took
    };
    let twenty = || together(vec![(); 20], |()| checkpoint.restore_and_run());
    let baseline = format!("{EACH} for each");

    let work = "20 copies of a new snapshot with pandas, until all have answered";
    table.measure((work, 3), [(&baseline, Some(0.5))], || (copy(&snapshot(), 20), [twenty()]));

    let (wanted, work) = (snapshot(), "One copy of a snapshot in demand, to its first result");
    (0..2).for_each(|_| _ = copy(&wanted, 1));
    table.measure((work, 10), [(EACH, Some(0.1))], || {
        (copy(&wanted, 1), [time(|| checkpoint.restore_and_run())])
    });

    copy(&wanted, 20);
    let work = "20 copies of a snapshot in demand, until all have answered";
    table.measure((work, 3), [(&baseline, Some(0.5))], || (copy(&wanted, 20), [twenty()]));
}

/// Waits until the pool has all that it wants.
fn settle(daemon: &Daemon) {
    let mut before = Vec::new();
    loop {
        std::thread::sleep(Duration::from_millis(800));
        let now = daemon.stored("sandboxes");
        if std::mem::replace(&mut before, now.clone()) == now && daemon.is_still(&now) {
            return;
        }
    }
}

/// The results are dropped after the time is taken.
fn together<T: Send, R: Send>(inputs: Vec<T>, work: impl Fn(T) -> R + Sync) -> Duration {
    let work = &work;
    time(|| {
        std::thread::scope(|scope| {
            let spawn = |input| scope.spawn(move || work(input));
            let threads: Vec<_> = inputs.into_iter().map(spawn).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
        })
    })
}
