//! What the hosts and the bucket keep, and for how long.

use serde_json::json;

use crate::support::*;

#[test]
#[ignore = "slow"]
fn hosts_drop_what_the_bucket_has_and_the_bucket_what_nothing_needs() {
    let setup = Setup { config: "default_image = 'busybox'", ..Setup::default() };
    let mut cluster = Cluster::prepare(5, [setup; 3]);
    cluster.more_settings = "cache_mb = 0";
    (0..3).for_each(|host| cluster.join(host));
    cluster.hosts[0].build_busybox();
    let id = &cluster.counter(0, json!({}));
    cluster.add(0, id, 1);
    cluster.call(0, "createSnapshot", json!({"sandbox_id": id, "name": "one"}));
    cluster.add(0, id, 1);
    cluster.upload(0, id);
    eventually("no host has a checkpoint", || {
        cluster.hosts.iter().all(|host| host.checkpoints().is_empty())
    });

    let kinds = "SELECT string_agg(DISTINCT split_part(name, '-', 1), ' ') FROM archives";
    let unused = "SELECT count(*) FROM packs
        WHERE name NOT IN (SELECT unnest(packs) FROM archives)";
    let has_only = |expected: &str| {
        cluster.database.query(
            "UPDATE archives SET unused_since = unused_since - interval '1 day';
            UPDATE packs SET used_at = used_at - interval '1 day'",
        );
        cluster.database.query(kinds) == expected && cluster.database.query(unused) == "0"
    };
    cluster.call(1, "killSandbox", json!({"sandbox_id": cluster.counter(1, json!({}))}));
    stdout_of(&mut cluster.hosts[1].command(&["image", "rm", "busybox"]));
    let aged = "SELECT count(*) FROM archives WHERE name LIKE 'timeline-%'";
    eventually("the leftovers have gone", || {
        has_only("agent layer runsc state timeline") && cluster.database.query(aged) == "1"
    });
    let copy = cluster.call(1, "createSandbox", json!({"from_snapshot": "one"}));
    assert_eq!([cluster.add(2, id, 0), cluster.add(2, text(&copy["sandbox_id"]), 0)], [2, 1]);

    for id in [id, text(&copy["sandbox_id"])] {
        cluster.call(0, "killSandbox", json!({"sandbox_id": id}));
    }
    cluster.call(0, "deleteSnapshot", json!({"snapshot_id": "one"}));
    // An archive is unused only once those that need it have gone.
    let count = || cluster.database.query("SELECT count(*) FROM archives");
    while !has_only("agent runsc") {
        let before = count();
        eventually("only the hosts' programs are left", || {
            has_only("agent runsc") || count() != before
        });
    }
    let objects = cluster.s3.keys("cluster/packs/").len().to_string();
    assert_eq!(objects, cluster.database.query("SELECT count(*) FROM packs"));
}

#[test]
#[ignore = "slow"]
fn what_is_imported_or_restored_works_on_every_host() {
    let cluster = Cluster::start(30, "");
    let command = |host: usize, arguments: &[&str]| {
        let mut command = cluster.hosts[host].command(arguments);
        command.current_dir(cluster.hosts[0].scratch());
        command
    };
    let run = |host, arguments: &[&str]| stdout_of(&mut command(host, arguments));
    let id = &cluster.counter(0, json!({"sandbox_name": "first"}));
    let holder = cluster.holder(0, id);
    let (near, far) = ((holder + 1) % 3, (holder + 2) % 3);
    cluster.add(0, id, 1);
    cluster.upload(0, id);

    run(near, &["export", "first", "first.cryobox"]);
    has(stderr_of(&mut command(near, &["import", "first.cryobox"])), "is in use");
    run(near, &["import", "first.cryobox", "--name", "second"]);
    run(near, &["host", "drain"]);
    assert_eq!(cluster.add(far, "second", 10), 11);
    assert_ne!(cluster.holder(far, "second"), near);

    run(holder, &["backup", "all.backup"]);
    run(far, &["restore", "all.backup"]);
    assert_eq!(cluster.holder(far, id), holder);
    cluster.call(near, "killSandbox", json!({"sandbox_id": id}));
    run(near, &["image", "rm", "busybox"]);
    run(far, &["restore", "all.backup"]);
    assert_eq!(cluster.add(holder, "first", 1), 2);
    cluster.counter(holder, json!({}));
}
