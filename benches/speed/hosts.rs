//! Calls and creations in a cluster of three, and the queries that they take.

use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::database::{self, Trace, queries_during};
use crate::support::{Cluster, Daemon, Sandbox, Setup, check, eventually, stdout_of, text};
use crate::table::{GAP, Table, time};

const LEASE_SECONDS: u64 = 30;
const CELLS: usize = 100;

pub fn run(table: &mut Table) {
    let config = "default_image = 'python'\npool_size = 1";
    let single = Daemon::warm("pool_size = 1");
    let cluster =
        Cluster::prepare(LEASE_SECONDS, [Setup { config, warm: true, ..Setup::default() }; 3]);
    for (host, daemon) in cluster.hosts.iter().enumerate() {
        daemon.link_image("python");
        cluster.join(host);
    }
    // A snapshot is acknowledged only once the bucket has the image and the programs too.
    let sandbox = cluster.hosts[0].sandbox();
    sandbox.client.call("deleteSnapshot", json!({"snapshot_id": sandbox.snapshot()}));
    let holder = cluster.holder(0, &sandbox.id);
    let through =
        |host: usize| Sandbox { client: cluster.hosts[host % 3].client(), id: sandbox.id.clone() };
    let (local, remote) = (through(holder), through(holder + 1));
    sleep(Duration::from_secs(10));

    let cell = |sandbox: &Sandbox| time(|| check(&sandbox.python("1+1"), json!({"value": "2"})));
    let baseline = [("The same on its own host", Some(2.0))];
    table.measure(("A Python cell through another host, paused", CELLS), baseline, || {
        let [ours, theirs] = [&remote, &local].map(|it| (sleep(GAP), cell(it)).1);
        (ours, [theirs])
    });
    table.measure(
        ("A Python cell through another host, straight after another", CELLS),
        baseline,
        || {
            let [ours, theirs] = [&remote, &local].map(|it| [(); 3].map(|()| cell(it))[2]);
            (ours, [theirs])
        },
    );
    let cells = queries_during(&cluster.database, || (0..CELLS).for_each(|_| _ = cell(&remote)));
    let on_path = cells.iter().filter(|it| it.parameters.contains(&sandbox.id)).count();
    table.compare(
        ("Queries about a sandbox", on_path as f64),
        ("Its cells", CELLS as f64),
        "",
        0.0,
    );
    sandbox.call("killSandbox", json!({}));

    creations(table, &cluster, &single);
    let trace = trace(&cluster);
    let lengths = [&trace.creation, &trace.ending].map(Vec::len);
    println!("| Queries for a creation; for its end | {}; {} | | | | | |", lengths[0], lengths[1]);
    drop((local, remote, sandbox, cluster, single));
    database::simulate(table, &trace);
}

fn creations(table: &mut Table, cluster: &Cluster, single: &Daemon) {
    let clients = [cluster.hosts[0].client(), single.client()];
    let all = || cluster.hosts.iter().chain([single]);
    for (work, runs) in [
        ("`createSandbox` in a cluster, pool warm", false),
        ("The same, and a first Python result", true),
    ] {
        table.measure((work, 40), [("On a single host", Some(2.0))], || {
            let [ours, theirs] = clients.each_ref().map(|client| {
                eventually("every pool is full", || all().all(|it| it.is_still(&it.stored("sandboxes"))));
                sleep(GAP);
                let mut made = Value::Null;
                let took = time(|| {
                    made = json!({"sandbox_id": client.call("createSandbox", json!({}))["sandbox_id"]});
                    runs.then(|| client.call("runCode", json!({"sandbox_id": made["sandbox_id"], "code": "1+1"})))
                });
                client.call("killSandbox", made);
                sleep(5 * GAP);
                took
            });
            (ours, [theirs])
        });
    }
}

/// What one sandbox asks of the database in its life, and what one idle host does in a lease.
fn trace(cluster: &Cluster) -> Trace {
    let mut made = Value::Null;
    let mut creation = queries_during(&cluster.database, || {
        made = cluster.call(0, "createSandbox", json!({}));
        cluster.call(0, "runCode", json!({"sandbox_id": made["sandbox_id"], "code": "1+1"}));
    });
    let sandbox = text(&made["sandbox_id"]).to_owned();
    let mut ending = queries_during(&cluster.database, || {
        _ = cluster.call(0, "killSandbox", json!({"sandbox_id": sandbox}))
    });
    for queries in [&mut creation, &mut ending] {
        queries.retain(|it| it.parameters.contains(&sandbox));
    }
    let period = Duration::from_secs(LEASE_SECONDS);
    let mut idle = queries_during(&cluster.database, || sleep(period));
    let listed = stdout_of(&mut cluster.hosts[0].command(&["host", "ls", "--json"]));
    let hosts: Vec<Value> = serde_json::from_str(&listed).unwrap();
    let hosts: Vec<_> = hosts.iter().map(|host| text(&host["id"]).to_owned()).collect();
    // The host with the lowest id does more, for the whole cluster.
    let ordinary = (0..3).max_by_key(|&it| &hosts[it]).unwrap();
    idle.retain(|it| it.client == Cluster::address(ordinary));
    Trace { dump: cluster.database.dump(), sandbox, hosts, creation, ending, idle, period }
}
