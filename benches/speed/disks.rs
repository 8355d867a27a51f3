//! Host storage: a large disk beside an empty one, and everyday tools beside the overlay.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Daemon, Sandbox, Setup, check, eventually, shell};
use crate::table::{Table, time};

const DATA_MB: f64 = 2048.0;
const FILL: &str = "import os
for n in range(50_000):
    if n % 100 == 0: os.makedirs(f'data/{n // 100}')
    with open(f'data/{n // 100}/{n}', 'wb') as file: file.write(os.urandom(4096))
for n in range(8):
    with open(f'data/large{n}', 'wb') as file:
        for _ in range(232): file.write(os.urandom(1 << 20))";

/// Makes, from what the image has, all that the tools work on.
const SOURCES: &str = include_str!("disks.sh");
const TOOLS: &[(&str, &str)] = &[
    ("`pip install` from a local wheel", "pip install -q --no-index --target out *.whl"),
    (
        "`npm install` from a local tarball",
        "npm install --silent --offline --no-audit --prefix out ./npm-*.tgz",
    ),
    ("`git clone` and `status`", "git clone -q repository out && git -C out status"),
    ("A C build", "mkdir out && make -s -j2 -C out -f ../c/Makefile"),
    ("A pytest run", "python3 -m pytest -q --basetemp out tests"),
    ("Creating 10,000 small files", "mkdir out && for n in {1..10000}; do echo $n > out/$n; done"),
];

pub fn saving(table: &mut Table) {
    let config = "pool_size = 0\ntemplates = false\nautosave = false";
    let daemon =
        Daemon::with(Setup { config, warm: true, storage: Some("host"), ..Setup::default() });
    let (full, empty) = (daemon.sandbox(), daemon.sandbox());
    empty.python("import os");
    check(&full.call("runCode", json!({"code": FILL, "wait": 110})), json!({"status": "ok"}));
    let memory = |sandbox: &Sandbox| sandbox.describe()["memory_used_mb"].as_f64().unwrap();
    let work = ("Memory that 50,000 files and 2 GiB take", memory(&full) - memory(&empty));
    table.compare(work, ("The budget", 20.0), "MiB", 1.0);

    let mut compare = |work: &str, round: &dyn Fn(&Sandbox) -> Duration| {
        let work = format!("{work}, with those files");
        table.measure((&work, 20), [("With none", Some(1.5))], || (round(&full), [round(&empty)]));
    };
    let touch = |sandbox: &Sandbox| {
        sandbox.python("open('changed', 'w').close()");
        daemon.await_still(3);
    };
    compare("A snapshot", &|sandbox| {
        touch(sandbox);
        time(|| {
            sandbox.call(
                "createSnapshot",
                json!({"name": format!("of-{}", sandbox.id), "replace": true}),
            )
        })
    });
    compare("Hibernating", &|sandbox| {
        touch(sandbox);
        let took = time(|| sandbox.hibernate());
        sandbox.python("1");
        took
    });
    compare("Waking", &|sandbox| {
        sandbox.hibernate();
        daemon.await_still(2);
        time(|| check(&sandbox.python("1"), json!({"value": "1"})))
    });
    let copy_of = |sandbox: &Sandbox| {
        let new = json!({"from_snapshot": format!("of-{}", sandbox.id)});
        let id = sandbox.client.call("createSandbox", new)["sandbox_id"].take();
        check(
            &sandbox.client.call("runCode", json!({"sandbox_id": id, "code": "1"})),
            json!({"value": "1"}),
        );
        id
    };
    compare("A copy", &|sandbox| {
        daemon.await_still(3);
        let mut id = Value::Null;
        let took = time(|| id = copy_of(sandbox));
        sandbox.client.call("killSandbox", json!({"sandbox_id": id}));
        took
    });

    // Or the space of what was deleted would come back in the meantime.
    let pool = daemon.pool().unwrap();
    eventually("the pool has settled", || {
        shell(&format!("btrfs filesystem sync {pool:?}/; btrfs subvolume list -d {pool:?}/"))
            .is_empty()
    });
    let before = daemon.pool_used();
    let _copies: Vec<_> = (0..20).map(|_| copy_of(&full)).collect();
    let added = daemon.pool_used().saturating_sub(before) as f64 / f64::from(1 << 20);
    table.compare(("Disk that 20 copies add", added), ("The files", DATA_MB), "MiB", 0.02);
}

pub fn tools(table: &mut Table) {
    let daemons = ["host", "overlay"].map(|storage| {
        Daemon::with(Setup {
            config: "autosave = false",
            warm: true,
            storage: Some(storage),
            ..Setup::default()
        })
    });
    let settle = |instances| daemons.iter().for_each(|daemon| daemon.await_still(instances));
    daemons
        .iter()
        .for_each(|it| eventually("there is a template", || !it.stored("checkpoints").is_empty()));
    let mut compare = |work: (&str, usize), target, round: &dyn Fn(usize) -> Duration| {
        let label = format!("{}, on host storage", work.0);
        table.measure((&label, work.1), [("On the overlay", target)], || (round(0), [round(1)]));
    };
    let clients = daemons.each_ref().map(Daemon::client);
    compare(("`createSandbox` and a first Python result", 40), Some(1.1), &|index| {
        settle(3);
        crate::starting::first_result(&clients[index], "1+1")
    });

    let sandboxes = daemons.each_ref().map(Daemon::full_sandbox);
    let run = |index: usize, cmd: &str| {
        check(
            &sandboxes[index].call("runCommand", json!({"cmd": cmd, "wait": 110})),
            json!({"status": "ok"}),
        );
    };
    (0..2).for_each(|index| run(index, SOURCES));
    compare(("A Python cell", 200), Some(1.1), &|index| {
        std::thread::sleep(Duration::from_millis(20));
        time(|| check(&sandboxes[index].python("1+1"), json!({"value": "2"})))
    });
    for (index, &(work, cmd)) in TOOLS.iter().enumerate() {
        compare((work, 3), (index + 1 < TOOLS.len()).then_some(1.5), &|index| {
            let took = time(|| run(index, cmd));
            run(index, "rm -r out");
            took
        });
    }
}
