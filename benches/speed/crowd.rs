//! What many sandboxes cost while nobody uses them.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::plain::{self, Plain};
use crate::support::{Client, Daemon, Sandbox, check, host};
use crate::table::{Table, time};

const HIBERNATED: usize = 1000;
const PAUSED: usize = 300;
const SPELL: Duration = Duration::from_secs(20);

pub fn run(table: &mut Table) {
    let daemon = Daemon::configured("hibernate_after = 0");
    hibernated(table, &daemon);
    fill(&daemon, PAUSED, |sandbox| drop(sandbox.output("true")));
    daemon.await_still(PAUSED);
    let alone = Daemon::start();
    let sandboxes = [daemon.sandbox(), alone.sandbox()];
    let work = "A cell beside 300 paused and 1,000 hibernated";
    table.measure((work, 400), [("With one sandbox", Some(1.2))], || {
        let [crowded, alone] = sandboxes.each_ref().map(|sandbox| {
            std::thread::sleep(Duration::from_millis(20));
            time(|| check(&sandbox.python("1+1"), json!({"value": "2"})))
        });
        (crowded, [alone])
    });
    sandboxes[0].client.call("killSandbox", json!({"metadata": {"in": "crowd"}}));
}

/// Only what paused sandboxes take.
pub fn density(table: &mut Table) {
    let daemon = Daemon::configured("hibernate_after = 0\nautosave = false");
    paused(table, &daemon);
    daemon.client().call("killSandbox", json!({"metadata": {"in": "crowd"}}));
}

fn hibernated(table: &mut Table, daemon: &Daemon) {
    let resident = || host::status(daemon.pid(), "VmRSS").parse::<f64>().unwrap() / 1024.0;
    let before = resident();
    fill(daemon, HIBERNATED, Sandbox::hibernate);
    let work = "What 1,000 hibernated sandboxes add to the daemon";
    table.compare((work, resident() - before), ("The budget", 20.0), "MiB", 1.0);
    daemon.signal(Signal::SIGTERM);
    let start = time(|| {
        daemon.serve();
        daemon.socket().initialized().call("listSandboxes", json!({}))
    });
    let work = ("Its start with them, to a first answer", start.as_secs_f64() * 1e3);
    table.compare(work, ("The budget", 1e3), "ms", 1.0);
}

fn paused(table: &mut Table, daemon: &Daemon) {
    fill(daemon, PAUSED, |sandbox| drop(sandbox.output("true")));
    daemon.await_still(PAUSED);
    let (mut spec, cgroup) = (plain::spec("base"), format!("baseline-{}", std::process::id()));
    spec["linux"] = json!({"cgroupsPath": cgroup});
    let _empty = Plain::create(&spec, &["--network=none"]).started();
    let before = cpu_seconds(daemon);
    std::thread::sleep(SPELL);
    let share = (cpu_seconds(daemon) - before) / SPELL.as_secs_f64();
    let each = memory_mb(&daemon.cgroup_name()) / PAUSED as f64;
    let work = "Memory of each of 300 paused `base` sandboxes";
    table.compare((work, each), ("An empty gVisor sandbox", memory_mb(&cgroup)), "MiB", 1.3);
    table.compare(("Their CPU, with the daemon's", share * 100.0), ("A core", 100.0), "%", 0.01);
}

fn fill(daemon: &Daemon, count: usize, then: fn(&Sandbox)) {
    std::thread::scope(|scope| {
        for command in [(); 4].map(|()| daemon.command(&["mcp"])) {
            scope.spawn(move || {
                let mut client = Client::stdio(command).initialized();
                for _ in 0..count / 4 {
                    let new = json!({"image": "base", "metadata": {"in": "crowd"}});
                    let sandbox = Sandbox::create(client, new);
                    then(&sandbox);
                    client = sandbox.client;
                }
            });
        }
    });
}

/// What cannot be written out, of a cgroup and those below it.
fn memory_mb(cgroup: &str) -> f64 {
    let table = host::cgroup_file(cgroup, &["memory.stat"]);
    let is_v1 = table.contains("total_rss");
    let counted = if is_v1 { ["total_rss", "total_shmem"] } else { ["anon", "shmem"] };
    let rows = table.lines().filter_map(|line| line.split_once(' '));
    let bytes = rows.filter(|(name, _)| counted.contains(name)).map(|(_, it)| it.parse::<f64>());
    bytes.flatten().sum::<f64>() / f64::from(1 << 20)
}

fn cpu_seconds(daemon: &Daemon) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", daemon.pid())).unwrap();
    let ticks: f64 = stat.split(' ').skip(13).take(2).flat_map(str::parse::<f64>).sum();
    ticks / 100.0 + host::cpu_microseconds(&daemon.cgroup_name()) as f64 / 1e6
}
