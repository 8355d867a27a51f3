//! A large file, in and out.

use std::fs;

use serde_json::json;

use crate::support::{Client, Daemon, Sandbox, shell, text};
use crate::table::{Table, time};

pub fn run(table: &mut Table) {
    let daemon = Daemon::start();
    let folder = daemon.scratch().display().to_string();
    shell(&format!("head -c 1000000000 /dev/urandom >{folder}/big"));
    let client = Client::stdio(daemon.command(&["mcp", "--share", &folder])).initialized();
    let sandbox = Sandbox::create(client, json!({}));
    let peak = || daemon.peak_mb() as f64;
    let round_trip = |name: &str| {
        let file = json!({"save_path": "f", "file": format!("file://{folder}/{name}")});
        sandbox.call("writeSandboxFiles", json!({"file_list": [file]}));
        sandbox.call("downloadSandboxFiles", json!({"path": "f"}))["files"][0]["host_path"].take()
    };
    shell(&format!("head -c 100000000 {folder}/big >{folder}/small"));
    daemon.forget_peak();
    round_trip("small");
    let before = peak();
    table.measure(("A 1 GB file, in and out", 3), [("`cp` there and back", Some(4.0))], || {
        shell("sync");
        let mut copy = json!(null);
        let ours = time(|| copy = round_trip("big"));
        fs::remove_file(text(&copy)).unwrap();
        sandbox.output("rm f");
        shell("sync");
        let theirs = time(|| shell(&format!("cd {folder}; cp big there; cp there back")));
        shell(&format!("cd {folder}; rm there back"));
        (ours, [theirs])
    });
    table.compare(
        ("The daemon's peak memory for that", peak()),
        ("For 100 MB", before),
        "MiB",
        1.5,
    );
}
