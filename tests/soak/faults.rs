//! What goes wrong on purpose: hogs, clients that vanish or stop reading, and gVisor's death.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rand::RngExt;
use serde_json::{Value, json};

use crate::actions::verify;
use crate::owner::Owner;
use crate::support::*;
use crate::worker::{Action, DISK_MB, MEMORY_MB, Worker};

pub const COMMON: &[Action] =
    &[("vanish", vanish), ("stop reading", stop_reading), ("crash", crash)];

pub const HOGS: &[Action] = &[
    ("hog CPU", |it| {
        hog(it, "for n in 1 2 3 4; do (while :; do :; done) & done; wait", 2, "timeout")
    }),
    ("hog memory", |it| {
        hog(it, "perl -e '$x = q(x) x shift; sleep' 1000000000", 90, "out_of_memory")
    }),
    ("hog forks", |it| hog(it, "while :; do sleep 100 & done", 3, "timeout")),
    ("hog disk", |it| hog(it, "yes > big; status=$?; rm big; exit $status", 90, "failed")),
    ("hog output", |it| hog(it, "yes | head -c 30M", 90, "ok")),
];

fn hog(worker: &mut Worker, cmd: &str, timeout: u64, status: &str) -> Option<()> {
    verify(worker)?;
    worker.shared.daemon.has_limits(worker.id.as_ref()?, MEMORY_MB, DISK_MB).then_some(())?;
    let run = worker.on(
        "runCommand",
        json!({"cmd": cmd, "timeout": timeout, "wait": 110, "max_output_bytes": 1 << 20}),
    )?;
    // Enough processes take all of a small sandbox's memory, and a busy host can make any hog late.
    let found = text(&run["status"]);
    let fair = [status, if status == "timeout" { "out_of_memory" } else { "timeout" }];
    assert!(fair.contains(&found), "{cmd}: {:.1000}", run.to_string());
    if found != status {
        worker.shared.stats.count(&format!("{found} in place of {status}"));
    }
    worker.on("runCommand", json!({"cmd": "rm -f /var/log/cryobox/*"}))?;
    verify(worker)
}

/// These go to the sandbox that the owner's clients share for the purpose. In its own, such a call
/// could take the one result that tells of a loss.
fn send_without_reading(worker: &mut Worker, count: usize, arguments: Value) -> Option<()> {
    let shared = json!({"sandbox_name": shared_name(worker.owner), "reuse": true, "image": "base", "cpus": 0.5, "memory_mb": MEMORY_MB, "disk_mb": DISK_MB});
    let id = worker.attempt("createSandbox", shared)?["sandbox_id"].take();
    let arguments = merged(json!({"sandbox_id": id}), arguments);
    worker.unread_connection = Some(worker.owner.call_without_reading(
        worker.shared.daemon,
        count,
        "runCommand",
        arguments,
    ));
    Some(())
}

pub fn shared_name(owner: &Owner) -> String {
    format!("{}-shared", owner.name)
}

fn vanish(worker: &mut Worker) -> Option<()> {
    send_without_reading(worker, 2, json!({"cmd": "sleep 1"}))?;
    worker.think(200);
    worker.unread_connection = None;
    Some(())
}

/// It stays, with its answers unread, until the next such client.
fn stop_reading(worker: &mut Worker) -> Option<()> {
    send_without_reading(worker, 4, json!({"cmd": "printf %60000s", "max_output_bytes": 60_000}))
}

/// Kills gVisor's kernel or its file proxy, in the middle of a call or between two.
fn crash(worker: &mut Worker) -> Option<()> {
    worker.random.random_ratio(1, 2).then_some(())?;
    let id = worker.id.clone()?;
    verify(worker)?;
    let part = if worker.random.random() { "boot" } else { "gofer" };
    let instance = worker.shared.daemon.instance_of(&id)?;
    let is_part = |pid: &i32| {
        let line = host::command_line(*pid);
        [part, &instance].iter().all(|wanted| line.split('\0').any(|word| word == *wanted))
    };
    let victim = host::cgroups(&instance).into_iter().find_map(|folder| {
        let members = std::fs::read_to_string(folder.join("cgroup.procs")).ok()?;
        members.lines().map(|pid| pid.parse().unwrap()).find(is_part)
    })?;
    let delay = std::time::Duration::from_millis(worker.random.random_range(0..300));
    worker.has_crashed = true;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(delay);
            is_part(&victim).then(|| kill(Pid::from_raw(victim), Signal::SIGKILL))
        });
        match worker.random.random_range(0..3) {
            0 => {
                worker.on("updateSandbox", json!({"hibernate": true})).map(|_| worker.model.save())
            }
            1 => worker.on("runCommand", json!({"cmd": "sleep .2"})).map(drop),
            _ => None,
        }
    });
    eventually("the victim has gone", || host::status(victim, "State").is_empty());
    eventually("the sandbox is back", || verify(worker).is_some());
    worker.has_crashed = false;
    Some(())
}
