//! Volumes.

use nix::sys::signal::Signal;

use super::*;

fn with_volume(volume: &str) -> Value {
    json!({"image": "base", "volumes": {"/data": volume}})
}

#[test]
fn a_volume_is_shared_outlives_its_sandboxes_and_is_its_owners_alone() {
    let daemon = Daemon::configured(Web::CONFIG);
    let writer = daemon.sandbox_with(merged(with_volume("cache"), json!({"user": "user"})));
    let reader = daemon.sandbox_with(with_volume("cache:ro"));
    writer.output("echo 1 > /data/f");
    assert_eq!(reader.output("cat /data/f; stat -c %U /data/f; ! rm /data/f"), "1\nuser\n");
    let web = Web::new(&daemon, "ci");
    let hers = web.call("createSandbox", with_volume("cache")).unwrap()["sandbox_id"].take();
    let listed = web.call("runCommand", json!({"sandbox_id": hers, "cmd": "ls /data"})).unwrap();
    check(&listed, json!({"status": "ok", "stdout": ""}));
    stdout_of(&mut daemon.command(&["token", "rm", "--kill", "ci"]));
    for name in ["../x", "/tmp", ""] {
        daemon.client().refused("createSandbox", with_volume(name), "invalid_argument");
    }

    has(stderr_of(&mut daemon.command(&["volume", "rm", "cache"])), &writer.id);
    stdout_of(&mut daemon.command(&["kill", &writer.id, &reader.id]));
    daemon.restart(Signal::SIGKILL);
    assert_eq!(stdout_of(&mut daemon.command(&["volume", "ls", "-q"])), "cache\n");
    let id = stdout_of(&mut daemon.command(&["create", "base", "-v", "cache:/c"]));
    assert_eq!(stdout_of(&mut daemon.command(&["exec", id.trim(), "cat", "/c/f"])), "1\n");
    let snapshot = Sandbox { client: daemon.client(), id: id.trim().into() }.snapshot();
    stdout_of(&mut daemon.command(&["kill", id.trim()]));
    has(stderr_of(&mut daemon.command(&["volume", "rm", "cache"])), text(&snapshot));
    daemon.client().call("deleteSnapshot", json!({"snapshot_id": snapshot}));
    stdout_of(&mut daemon.command(&["volume", "rm", "cache"]));
    assert_eq!([daemon.stored("volumes"), daemon.subvolumes()].concat(), [""; 0]);
}

#[test]
fn a_volume_has_a_limit_and_counts_in_the_budget() {
    let daemon = Daemon::on_storage("host", "");
    stdout_of(&mut daemon.command(&["volume", "create", "small", "--size", "32m"]));
    let sandbox = daemon.sandbox_with(merged(with_volume("small"), json!({"disk_mb": 64})));
    let listed = || {
        serde_json::from_str::<Value>(&stdout_of(&mut daemon.command(&["volume", "ls", "--json"])))
            .unwrap()
    };
    check(&listed()[0], json!({"size_mb": 32, "is_limited": true, "sandboxes": [sandbox.id]}));
    says_disk_is_full(sandbox.command("head -c 100M /dev/zero > /data/big")["stderr"].to_string());
    stdout_of(&mut daemon.command(&["volume", "create", "small", "--size", "128m"]));
    sandbox.output("cd /data; rm big; head -c 70M /dev/zero > big; sync big");
    stdout_of(&mut daemon.command(&["kill", &sandbox.id]));
    daemon.reconfigure("[limits]\nowner_disk_mb = 64");
    has(
        daemon.client().refused("createSandbox", json!({"image": "base"}), "limit_exceeded"),
        "volumes",
    );
    stdout_of(&mut daemon.command(&["volume", "rm", "small"]));
}
