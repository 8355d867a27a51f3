//! Whether time and memory grow faster than the work, at ten times a usual size.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tar::EntryType::Regular;

use crate::support::{Daemon, Sandbox, Setup, stdout_of, tarball, text};
use crate::table::{Table, time};

/// Ten times, and half again for noise and for caches that the larger size outgrows.
const MOST: f64 = 15.0;
const ROUNDS: usize = 5;

/// Gets a sandbox ready for work of a size, and returns that work.
type Prepare = fn(&Daemon, Sandbox, usize) -> Box<dyn Fn()>;

/// Each has its larger size.
const WORKS: &[(&str, usize, Prepare)] = &[
    ("8 MB of `stdin`", 8_000_000, |_, sandbox, size| {
        calling(sandbox, "runCommand", json!({"cmd": "wc", "stdin": "a\n".repeat(size / 2)}))
    }),
    ("4 MB of output, with redraws", 4_000_000, |_, sandbox, size| {
        let cmd = format!("yes $'a\\r\\e[1mb' | head -c {size}");
        calling(sandbox, "runCommand", json!({"cmd": cmd, "max_output_bytes": size}))
    }),
    ("1,000 `envs`", 1000, |_, sandbox, size| {
        let envs: Value = (0..size).map(|n| (format!("A{n}"), "b")).collect();
        calling(sandbox, "runCode", json!({"code": "1", "envs": envs}))
    }),
    ("Writing 1,000 files", 1000, |_, sandbox, size| {
        let files: Value = (0..size).map(|n| json!({"save_path": n, "content": "a"})).collect();
        calling(sandbox, "writeSandboxFiles", json!({"file_list": files}))
    }),
    ("Downloading a folder of 10,000", 10_000, |_, sandbox, size| {
        sandbox.output(&format!("mkdir d; cd d; seq {size} | xargs touch"));
        calling(sandbox, "downloadSandboxFiles", json!({"path": "d"}))
    }),
    ("An edit in 4,000,000 places", 4_000_000, |_, sandbox, size| {
        sandbox.output(&format!("yes | head -n {size} > f"));
        let edit = json!({"path": "f", "old_text": "y", "new_text": "y", "replace_all": true});
        calling(sandbox, "editSandboxFile", edit)
    }),
    ("250 cells in line", 250, |_, sandbox, size| {
        Box::new(move || {
            let calls: Vec<_> =
                (0..size).map(|_| sandbox.start("runCode", json!({"code": "1"}))).collect();
            calls.into_iter().for_each(|call| drop(sandbox.client.outcome(call).unwrap()));
        })
    }),
    ("Hibernating and waking with 500 MB", 500, |_, sandbox, size| {
        sandbox.output(&format!("head -c {size}M /dev/urandom > f"));
        Box::new(move || drop((sandbox.hibernate(), sandbox.output("true"))))
    }),
    ("Listing 10,000 sandboxes, and each by name", 10_000, listing),
];

pub fn run(table: &mut Table) {
    for &(work, size, prepare) in WORKS {
        let daemons = [(); 2].map(|()| Daemon::start());
        let ready = |index: usize, size| prepare(&daemons[index], daemons[index].sandbox(), size);
        compare(table, work, &daemons, [ready(0, size), ready(1, size / 10)]);
    }
    let daemons = [(); 2].map(|()| Daemon::with(Setup { own_images: true, ..Setup::default() }));
    let works = [importing(&daemons[0], 100_000), importing(&daemons[1], 10_000)];
    compare(table, "Importing an image of 100,000 files", &daemons, works);
}

/// The first of each pair has ten times the work.
fn compare(
    table: &mut Table,
    work: &str,
    daemons: &[Daemon; 2],
    [large, small]: [Box<dyn Fn() + '_>; 2],
) {
    daemons.iter().for_each(Daemon::forget_peak);
    table.measure((work, ROUNDS), [("A tenth of it", Some(MOST))], || {
        (time(&large), [time(&small)])
    });
    let [large, small] = daemons.each_ref().map(|daemon| daemon.peak_mb() as f64);
    table.compare(
        ("The daemon's peak memory for that", large),
        ("A tenth of it", small),
        "MiB",
        10.0,
    );
}

fn calling(sandbox: Sandbox, tool: &'static str, arguments: Value) -> Box<dyn Fn()> {
    Box::new(move || {
        let result = sandbox.call(tool, arguments.clone());
        assert!(
            result["status"].is_null() || result["status"] == "ok",
            "{:.1000}",
            result.to_string()
        );
    })
}

/// The sandboxes share one checkpoint, as copies do.
fn listing(daemon: &Daemon, sandbox: Sandbox, size: usize) -> Box<dyn Fn()> {
    daemon.signal(Signal::SIGTERM);
    let records = rusqlite::Connection::open(daemon.state.join("private/records.db")).unwrap();
    let copies = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?),
        copies(id, name) AS (SELECT printf('sbx-%012d', i), 'n' || i FROM n)
        INSERT INTO sandboxes SELECT copies.id, owner, copies.name, NULL,
            json_set(record, '$.id', copies.id, '$.name', copies.name) FROM copies, sandboxes";
    records.execute(copies, [size as i64 - 1]).unwrap();
    daemon.serve();
    Box::new(move || {
        let (mut query, mut count) = (json!({}), 0);
        while count == 0 || !query["cursor"].is_null() {
            let mut page = sandbox.client.call("listSandboxes", query.clone());
            for found in page["sandboxes"].as_array().unwrap() {
                let name = found.get("sandbox_name").unwrap_or(&found["sandbox_id"]);
                sandbox.client.refused(
                    "restoreSnapshot",
                    json!({"sandbox_id": text(name), "snapshot_id": "none"}),
                    "not_found",
                );
                count += 1;
            }
            query["cursor"] = page["next_cursor"].take();
        }
        assert_eq!(count, size);
    })
}

fn importing(daemon: &Daemon, size: usize) -> Box<dyn Fn() + '_> {
    let paths: Vec<_> = (0..size).map(|n| format!("{}/{n}", n % 100)).collect();
    let entries: Vec<_> = paths.iter().map(|path| (Regular, &**path, "a")).collect();
    let file = daemon.scratch().join("image");
    fs::write(&file, tarball(&entries)).unwrap();
    Box::new(move || drop(stdout_of(daemon.command(&["image", "import", "a"]).arg(&file))))
}
