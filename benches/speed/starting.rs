//! From nothing to a first result.

use std::time::Duration;

use serde_json::json;

use crate::peer::{self, Peer};
use crate::plain::Plain;
use crate::support::{Client, Daemon, check, eventually};
use crate::table::{GAP, Table, time};

const FIRST: &str = "`runsc create`, `start`, `exec python3`";
const ANALYSIS: &str = "import pandas, matplotlib.pyplot as pyplot
frame = pandas.DataFrame({'x': range(100)}); pyplot.plot(frame.x.cumsum())
pyplot.savefig('/tmp/chart.png'); pyplot.close()";

pub fn warm(table: &mut Table) {
    let (daemon, mut peers) = (ready("", 3), ["gvisor", "temenos"].map(Peer::start));
    let client = daemon.client();
    let work = "`createSandbox` and a first Python result, pool warm";
    let baselines = [(FIRST, Some(0.02)), (peer::GVISOR, None), (peer::TEMENOS, None)];
    table.measure((work, 20), baselines, || {
        std::thread::sleep(GAP);
        let ours = first_result(&client, "1+1");
        daemon.await_still(3);
        (ours, [time(|| plainly("1+1")), peers[0].round()[0], peers[1].round()[0]])
    });
    table.measure(
        ("`directRunCode`, pool warm", 40),
        [("The same, and `delete`", Some(0.04))],
        || {
            std::thread::sleep(GAP);
            let ours = time(|| directly(&client));
            settle(&daemon, 3);
            (ours, [time(|| drop(plainly("1+1")))])
        },
    );
    let sandbox = daemon.sandbox();
    let baselines = [(peer::GVISOR, None), (peer::TEMENOS, None)];
    table.measure(("A later Python result", 10), baselines, || {
        let theirs = peers.each_mut().map(|peer| peer.round()[1]);
        (time(|| check(&sandbox.python("1+1"), json!({"value": "2"}))), theirs)
    });
}

pub fn pool_off(table: &mut Table) {
    let daemon = ready("pool_size = 0", 1);
    let client = daemon.client();
    for (work, code, target) in [
        ("`createSandbox` and a first Python result, pool off", "1+1", 0.9),
        ("The same with a pandas and pyplot chart, pool off", ANALYSIS, 0.2),
    ] {
        table.measure((work, 20), [(FIRST, Some(target))], || {
            let ours = first_result(&client, code);
            daemon.await_still(1);
            (ours, [time(|| plainly(code))])
        });
    }
}

/// A daemon that has its template, and this many instances made ahead.
pub fn ready(config: &str, instances: usize) -> Daemon {
    let daemon = Daemon::warm(config);
    eventually("there is a template", || !daemon.stored("checkpoints").is_empty());
    daemon.await_still(instances);
    daemon
}

/// Waits for what goes on after a result.
fn settle(daemon: &Daemon, instances: usize) {
    std::thread::sleep(Duration::from_millis(100));
    daemon.await_still(instances);
}

pub fn first_result(client: &Client, code: &str) -> Duration {
    let mut id = json!(null);
    let took = time(|| {
        id = client.call("createSandbox", json!({}))["sandbox_id"].take();
        let run = client.call("runCode", json!({"sandbox_id": id, "code": code}));
        check(&run, json!({"status": "ok"}));
    });
    client.call("killSandbox", json!({"sandbox_id": id}));
    took
}

pub fn directly(client: &Client) {
    check(&client.call("directRunCode", json!({"code": "1+1"})), json!({"value": "2"}));
}

pub fn plainly(code: &str) -> Plain {
    Plain::start("python").exec(&["python3", "-c", code])
}
