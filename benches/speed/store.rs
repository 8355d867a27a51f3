//! The checkpoint store: what sleeping sandboxes take, and what packing costs and saves.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::{
    Daemon, S3, Sandbox, Setup, check, eventually, host, setting, shell, stdout_of,
};
use crate::table::{Table, time};

const MIB: f64 = 1048576.0;
const RECORDS: u64 = 100_000;
const PANDAS: &str = "import pandas, matplotlib.pyplot";

/// Different work for each number.
fn cell(n: u64) -> String {
    match n % 4 {
        0 => format!(
            "import json; rows = [{{'id': i, 'text': str(i * {n})}} for i in range(500)]; len(json.dumps(rows))"
        ),
        1 => format!("import numpy; a = numpy.arange({n}, {n} + 5000); a.std()"),
        2 => format!(
            "import pandas; f = pandas.DataFrame({{'a': range({n}, {n} + 200)}}); f.describe()"
        ),
        _ => format!(
            "def f(n): return n if n < 2 else f(n - 1) + f(n - 2)\nopen('out', 'w').write(str(f(15) * {n}))"
        ),
    }
}

/// A daemon with the default pool, once it has its template.
fn with_template(config: &str, disk_mb: Option<u64>) -> Daemon {
    let daemon = Daemon::with(Setup { config, warm: true, disk_mb, ..Setup::default() });
    eventually("there is a template", || !daemon.stored("checkpoints").is_empty());
    daemon.await_still(3);
    daemon
}

pub fn sleeping(table: &mut Table) {
    let count = setting("CRYOBOX_TEST_SLEEPERS", 1000);
    let daemon = with_template("unpacked_mb = 0", None);
    let (mut client, mut whole) = (daemon.client(), 0.0);
    for n in 0..count {
        let sandbox = Sandbox::create(client, json!({"metadata": {"in": "crowd"}}));
        check(&sandbox.python(&cell(n)), json!({"status": "ok"}));
        sandbox.hibernate();
        if n == 0 {
            whole = sandbox.call("createSnapshot", json!({}))["size"].as_f64().unwrap() / MIB;
        }
        // Only the template stays as it is.
        eventually("packing keeps up", || {
            daemon.stored("checkpoints").len() <= if n + 1 < count { 8 } else { 1 }
        });
        client = sandbox.client;
    }
    let store = shell(&format!("du -sB1 {:?}", daemon.state.join("private/chunks")));
    let store: u64 = store.split_whitespace().next().unwrap().parse().unwrap();
    let disks = if daemon.has_host_storage() { daemon.pool_used() } else { 0 };
    let work =
        format!("Disk for each of {count} hibernated Python sandboxes, of {whole:.0} MiB unpacked");
    table.compare(
        (&work, (store + disks) as f64 / MIB / count as f64),
        ("The budget", 3.0),
        "MiB",
        1.0,
    );
    client.call("killSandbox", json!({"metadata": {"in": "crowd"}}));
}

pub fn autosave(table: &mut Table) {
    // A daemon's own disk stays with the thread that mounts it.
    std::thread::scope(|scope| drop(scope.spawn(|| count_autosave_writes(table))));
}

fn count_autosave_writes(table: &mut Table) {
    let daemon = with_template("", Some(20_000));
    let device = shell(&format!("basename $(findmnt -no SOURCE {:?})", daemon.state));
    let written = || {
        shell(&format!("sync -f {:?}", daemon.state));
        let stat = std::fs::read_to_string(format!("/sys/block/{}/stat", device.trim())).unwrap();
        stat.split_whitespace().nth(6).unwrap().parse::<f64>().unwrap() * 512.0 / MIB
    };
    let sandbox = daemon.sandbox();
    let mut rounds = [(); 9].map(|()| {
        let before = written();
        sandbox.python("x = globals().get('x', 0) + 1");
        sandbox.await_save();
        std::thread::sleep(Duration::from_secs(2));
        written() - before
    });
    rounds.sort_by(f64::total_cmp);
    let whole = sandbox.call("createSnapshot", json!({}))["size"].as_f64().unwrap() / MIB;
    let work = "Bytes that reach the disk for an autosave after a small cell";
    table.compare((work, rounds[rounds.len() / 2]), ("Its checkpoint", whole), "MiB", 0.05);
}

pub fn waking(table: &mut Table) {
    let config = "pool_size = 0\ntemplates = false";
    let daemons = [&format!("{config}\nunpacked_mb = 0"), config].map(Daemon::warm);
    let sandboxes = daemons.each_ref().map(Daemon::sandbox);
    sandboxes.iter().for_each(|it| check(&it.python(PANDAS), json!({"status": "ok"})));
    table.measure(
        ("Waking a packed sandbox, with pandas", 20),
        [("One that slept recently", Some(2.0))],
        || {
            sandboxes.iter().for_each(Sandbox::hibernate);
            daemons[0].await_packing();
            let [packed, recent] = sandboxes.each_ref().map(|sandbox| {
                std::thread::sleep(Duration::from_secs(1));
                time(|| sandbox.call("listSandboxFiles", json!({"path": "."})))
            });
            (packed, [recent])
        },
    );
}

pub fn bucket(table: &mut Table) {
    let daemon = with_template("", None);
    let (s3, sandbox) = (S3::start(false), daemon.sandbox());
    let [first, second] = [1, 2].map(|n| {
        let before = s3.uploaded();
        sandbox.python(&cell(n));
        stdout_of(s3.configure(&mut daemon.command(&["export", &sandbox.id, "s3://bucket"])));
        (s3.uploaded() - before) as f64 / MIB
    });
    table.compare(
        ("A second export to a bucket, after a small cell", second),
        ("The first", first),
        "MiB",
        0.05,
    );
}

/// The records and the index are copies of one real sandbox's, so none of the others could wake.
pub fn records(table: &mut Table) {
    /// About as many as each of the sleeping sandboxes adds.
    const CHUNKS_EACH: u64 = 400;
    let daemon = Daemon::configured("unpacked_mb = 0");
    let sandbox = daemon.sandbox();
    sandbox.hibernate();
    daemon.await_packing();
    daemon.signal(Signal::SIGTERM);
    let run = |file: &str, count: u64, insert: &str| {
        let numbers = format!(
            "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})"
        );
        let database = rusqlite::Connection::open(daemon.state.join("private").join(file)).unwrap();
        let quick =
            "PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF; PRAGMA cache_size = -2000000";
        database
            .execute_batch(&format!("{quick}; {numbers} {insert}; PRAGMA journal_mode = WAL"))
            .unwrap();
    };
    let copy = "INSERT INTO sandboxes SELECT format('sbx-%012x', n), owner, NULL, NULL,
        json_set(record, '$.id', format('sbx-%012x', n), '$.checkpoint.id', format('%020x', n))
        FROM numbers, (SELECT * FROM sandboxes LIMIT 1)";
    run("records.db", RECORDS, copy);
    let copy = "INSERT INTO manifests SELECT format('%020x', n), file, chunks FROM numbers, (SELECT * FROM manifests LIMIT 3)";
    run("chunks/index.db", RECORDS, copy);
    let invent = format!(
        "INSERT INTO chunks (hash, size, pack, start, length, refs)
        SELECT unhex(format('%012x%052x', n, 0)), 16384, n / {CHUNKS_EACH}, n % {CHUNKS_EACH} * 4000, 4000, 1 FROM numbers"
    );
    run("chunks/index.db", RECORDS * CHUNKS_EACH, &invent);

    let start = time(|| {
        daemon.serve();
        daemon.socket().initialized().call("listSandboxes", json!({}))
    });
    let work = "The daemon's start with 100,000 sandboxes, to a first answer";
    table.compare((work, start.as_secs_f64() * 1e3), ("The budget", 2e3), "ms", 1.0);
    sandbox.output(":");
    sandbox.hibernate();
    daemon.await_packing();
    std::thread::sleep(Duration::from_secs(10));
    let resident = host::status(daemon.pid(), "VmRSS").parse::<f64>().unwrap() / 1024.0;
    table.compare(("Its memory with them", resident), ("The budget", 300.0), "MiB", 1.0);

    daemon.signal(Signal::SIGTERM);
    run("records.db", 1, &format!("DELETE FROM sandboxes WHERE id != '{}'", sandbox.id));
    std::fs::remove_dir_all(daemon.state.join("private/chunks")).unwrap();
    daemon.serve();
}
