//! Fills the state folder's disk now and then, in each of the ways in which that happens.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::Shared;
use crate::support::*;

const FULL_FOR: Duration = Duration::from_secs(3);
const LONGEST_CALM: Duration = Duration::from_secs(45);
const HOG_DISK_MB: u64 = 4000;

type Way = fn(&Shared);

pub fn work(shared: &Shared, round: u32, length: Duration) {
    let ways: [(&str, Way); 4] = [
        ("by a sandbox", by_a_sandbox),
        ("for good", for_good),
        ("steadily", steadily),
        ("at a stroke", at_a_stroke),
    ];
    for (name, fill) in ways.iter().cycle().skip(2 * round as usize) {
        if !shared.wait(LONGEST_CALM.min(length * 2 / 5)) {
            return;
        }
        shared.stats.fillings.lock().unwrap().insert(jiff::Timestamp::now().as_second(), name);
        fill(shared);
        shared.stats.count(&format!("disk filled {name}"));
        // Any write that was lost now shows.
        shared.daemon.stored("sandboxes").iter().for_each(|instance| host::evict(instance));
    }
}

fn disk<'a>(shared: &'a Shared) -> &'a StateDisk {
    shared.daemon.disk.as_ref().unwrap()
}

fn by_a_sandbox(shared: &Shared) {
    let (client, mut made) = (shared.daemon.client(), None);
    let new = json!({"sandbox_name": "root-filler", "image": "base", "disk_mb": HOG_DISK_MB});
    eventually("there is room for the hog", || {
        made = client.outcome(client.start("createSandbox", new.clone())).ok();
        made.is_some()
    });
    let hog = Sandbox { client, id: text(&made.unwrap()["sandbox_id"]).into() };
    // While it has a job with a timeout, it stays awake.
    hog.call("runCommand", json!({"cmd": "cat", "background": true, "timeout": 300}));
    assert!(shared.daemon.has_limits(&hog.id, 2048, HOG_DISK_MB));
    let _most_of_it = disk(shared).fill(200);
    if shared.daemon.has_host_storage() {
        // Writing all that the disk pool has set aside would take minutes.
        hog.call(
            "runCommand",
            json!({"cmd": "while fallocate -l 100M $((++n)); do :; done", "wait": 100}),
        );
    }
    let mut run = hog.call("runCommand", json!({"cmd": "yes > big", "wait": 100}));
    // It gets little CPU among the others, who also free space meanwhile.
    for _ in 0..3 {
        if run["status"] == "running" && run["stderr"] == "" {
            run = hog.on_job("readJob", &run, json!({"wait": 100}));
        }
    }
    has(run.to_string(), "No space left");
    std::thread::sleep(FULL_FOR);
    hog.call("killSandbox", json!({}));
}

/// At 200 MiB a second, and then for good.
fn steadily(shared: &Shared) {
    let filler = disk(shared).fill(1200);
    for leave_mb in (0..60).rev().map(|step| step * 20) {
        disk(shared).top_up(&filler, leave_mb);
        std::thread::sleep(Duration::from_millis(100));
    }
    for_good(shared);
}

fn at_a_stroke(shared: &Shared) {
    let _filler = disk(shared).fill(0);
    std::thread::sleep(FULL_FOR);
}

/// Takes the daemon's reserve too, as soon as that is let go.
fn for_good(shared: &Shared) {
    let (filler, since) = (disk(shared).fill(0), Instant::now());
    while since.elapsed() < FULL_FOR {
        disk(shared).top_up(&filler, 0);
        std::thread::sleep(Duration::from_millis(2));
    }
}
