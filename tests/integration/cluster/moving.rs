//! Sandboxes leave a host with their memory.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

/// The sandbox has a counter at 3, and is on the first host.
pub fn drain_and_stop(cluster: &Cluster, id: &str) {
    stdout_of(&mut cluster.hosts[0].command(&["volume", "create", "data"]));
    let pinned = cluster.call(2, "createSandbox", json!({"volumes": {"/data": "data"}}));
    check(&pinned, json!({"host": "a"}));
    has(pinned["notes"].to_string(), "stays on the host a");
    let pinned = text(&pinned["sandbox_id"]);
    let job = json!({"sandbox_id": id, "cmd": "while [ ! -e /tmp/end ]; do sleep 0.2; done; echo over", "wait": 0});
    let job = cluster.call(1, "runCommand", job)["job_id"].take();

    let drained = cluster.hosts[1].cli(&["host", "drain", "a"]);
    assert!(drained.status.success(), "{drained:?}");
    has(String::from_utf8_lossy(&drained.stdout), "moved 1 sandbox");
    has(String::from_utf8_lossy(&drained.stderr), pinned);
    assert_eq!(cluster.states(2), ["draining", "ready", "ready"]);
    assert_eq!([0, 1].map(|host| curl(&[&format!("{}/readyz", Cluster::url(host))]).0), [503, 200]);
    let second = cluster.holder(0, id);
    assert_ne!(second, 0);
    assert_eq!(cluster.add(0, id, 1), 4);
    assert_ne!(cluster.call(0, "createSandbox", json!({}))["host"], "a");

    cluster.hosts[second].signal(Signal::SIGTERM);
    let third = 3 - second;
    assert_eq!((cluster.holder(0, id), &*cluster.states(0)[second]), (third, "stopped"));
    assert_eq!(cluster.add(0, id, 1), 5);
    assert_eq!(cluster.output(third, id, "touch /tmp/end; wc -c </tmp/file").trim(), "3000000");
    let ended = cluster.call(0, "readJob", json!({"sandbox_id": id, "job_id": job, "wait": 60}));
    check(&ended, json!({"status": "ok", "stdout": "over\n"}));
    has(stdout_of(&mut cluster.hosts[0].command(&["logs", id])), "/dev/shm/sum");
}

#[test]
#[ignore = "slow"]
fn a_sandbox_sees_only_the_cpu_features_that_every_host_has() {
    let weaker = r#"case " $* " in *" cpu-features "*) "$RUNSC" "$@" | sed 's/,avx2,/,/' ;; *) exec "$RUNSC" "$@" ;; esac"#;
    let setup = Setup { config: "default_image = 'busybox'", ..Setup::default() };
    let cluster =
        Cluster::prepare(30, [Setup { runsc_wrapper: Some(weaker), ..setup }, setup, setup]);
    (0..3).for_each(|host| cluster.join(host));
    cluster.hosts[1].build_busybox();
    stdout_of(&mut cluster.hosts[0].command(&["host", "drain"]));
    let id = &cluster.counter(1, json!({}));
    has(shell("cat /proc/cpuinfo"), " avx2 ");
    // The runsc of 2024 cannot pin them.
    let flags = cluster.output(1, id, "grep -m1 flags /proc/cpuinfo");
    assert_eq!(flags.contains(" avx2 "), !has_current_runsc(), "{flags}");
    cluster.add(1, id, 1);
    stdout_of(&mut cluster.hosts[cluster.holder(1, id)].command(&["host", "drain"]));
    assert_eq!(cluster.add(0, id, 1), 2);
}
