//! A host whose disk fills up under its sandboxes' overlays.

use std::fs::File;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::support::*;

const WRITE: &str = "head -c 30M /dev/urandom | tee work | cksum";

fn start() -> (Daemon, Sandbox) {
    start_with("")
}

fn start_with(config: &str) -> (Daemon, Sandbox) {
    let daemon = Daemon::with(Setup {
        config,
        disk_mb: Some(2500),
        storage: Some("overlay"),
        ..Setup::default()
    });
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    (daemon, sandbox)
}

/// Has the kernel write the sandbox's disk back, as it would in half a minute, and says whether
/// it could.
fn write_back(sandbox: &Sandbox) -> bool {
    let links = std::fs::read_dir(format!("/proc/{}/fd", host::sentry(&sandbox.id))).unwrap();
    let is_overlay = |link: &std::path::PathBuf| {
        link.read_link().is_ok_and(|file| file.to_string_lossy().contains("runsc-filestore"))
    };
    let overlay = links.map(|link| link.unwrap().path()).find(is_overlay).unwrap();
    File::open(overlay).unwrap().sync_all().is_ok()
}

#[test]
fn a_sandbox_that_would_fill_the_hosts_disk_is_stopped_short_and_no_file_is_damaged() {
    let (daemon, sandbox) = start();
    let hog = daemon.sandbox_with(json!({"image": "base"}));
    assert!(daemon.has_limits(&hog.id, 2048, 10240));
    let sum = sandbox.output(WRITE);
    let _most_of_it = daemon.disk.as_ref().unwrap().fill(500);
    let run = hog.command("yes > big");
    has(text(&run["stderr"]), "No space left");
    has(run["notes"].to_string(), "the host's disk is nearly full");
    has(text(&sandbox.command("echo more > more")["stderr"]), "No space left");
    sandbox.client.refused("createSandbox", json!({}), "unavailable");
    for (sandbox, command, stdout) in
        [(&sandbox, "cksum < work", &*sum), (&hog, "tr -d 'y\\n' < big | head -c 9", "")]
    {
        assert!(write_back(sandbox));
        host::evict(&sandbox.id);
        check(&sandbox.command(command), json!({"stdout": stdout, "damaged_at": null}));
    }

    // The next daemon knows which disks are closed.
    daemon.restart(Signal::SIGKILL);
    hog.output("rm big");
    eventually("there is room again", || sandbox.command("echo more > more")["status"] == "ok");
    check(&sandbox.command("true"), json!({"notes": null}));
}

#[test]
fn what_is_on_its_way_to_a_disk_that_another_program_fills_is_saved_by_the_reserve() {
    // Packing an autosave would free more of the disk than the reserve does.
    let (daemon, mut sandbox) = start_with("autosave = false");
    let mut attempts = 1..=3;
    // A busy kernel may happen to write back in the moment before the daemon notices.
    let (sum, filler) = loop {
        assert!(attempts.next().is_some(), "writes are lost each time");
        let sum = sandbox.output(WRITE);
        let filler = daemon.disk.as_ref().unwrap().fill(1);
        eventually("the reserve is free", || daemon.disk.as_ref().unwrap().free_mb() > 16);
        if write_back(&sandbox) && sandbox.command("true")["damaged_at"].is_null() {
            break (sum, filler);
        }
        drop(filler);
        eventually("there is room", || sandbox.command("true")["notes"].is_null());
        sandbox = daemon.sandbox_with(json!({"image": "base"}));
    };
    has(sandbox.command("true")["notes"].to_string(), "the host's disk is nearly full");
    host::evict(&sandbox.id);
    check(&sandbox.command("cksum < work"), json!({"stdout": sum, "damaged_at": null}));
    sandbox.call("updateSandbox", json!({"metadata": {"the records": "have room"}}));
    drop(filler);
}

#[test]
fn a_write_that_is_lost_all_the_same_is_told_of_once() {
    let (daemon, sandbox) = start();
    let disk = daemon.disk.as_ref().unwrap();
    let lose_writes = || {
        eventually("there is room", || sandbox.command("rm -f work")["notes"].is_null());
        sandbox.output(WRITE);
        kill(Pid::from_raw(daemon.pid()), Signal::SIGSTOP).unwrap();
        let filler = disk.fill(0);
        let written = write_back(&sandbox);
        drop(filler);
        kill(Pid::from_raw(daemon.pid()), Signal::SIGCONT).unwrap();
        !written
    };
    // The kernel may happen to have written it all back already.
    eventually("writes are lost", lose_writes);
    let list = || sandbox.call("listSandboxFiles", json!({"path": "/etc/hosts"}));
    let told = list();
    assert!(told["damaged_at"].is_u64(), "{told}");
    has(told["notes"].to_string(), "may be damaged");
    check(&list(), json!({"damaged_at": null}));
    host::crash(&sandbox.id);
    has(sandbox.command(":")["notes"].to_string(), "lost some of its writes");
}
