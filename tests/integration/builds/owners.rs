//! Each owner's own images, beside the operator's.

use std::fs;

use serde_json::{Value, json};

use super::*;

const GROUP: u32 = 61000;
const ALICE: u32 = 61001;
const BOB: u32 = 61002;

fn client_as(daemon: &Daemon, uid: u32) -> Client {
    Client::stdio(daemon.command_as(uid, GROUP, &["mcp"])).initialized()
}

fn build(client: &Client, name: &str, steps: &str) -> Value {
    client
        .call("createImage", json!({"name": name, "dockerfile": format!("FROM busybox\n{steps}")}))
}

#[test]
fn an_owners_images_and_cache_are_their_own_and_the_operators_cannot_be_replaced() {
    let daemon = with_busybox(Setup { config: "socket_group = \"61000\"", ..Setup::default() });
    let (alice, bob) = (client_as(&daemon, ALICE), client_as(&daemon, BOB));
    let step = "RUN echo ran-$((1)); head -c 8 /dev/urandom | od -x >/drawn";
    has(text(&build(&alice, "app", step)["log"]), "ran-1");
    for other in [&bob, &daemon.client()] {
        assert_eq!(other.call("listImages", json!({}))["images"].as_array().unwrap().len(), 1);
        other.refused("createSandbox", json!({"image": "app"}), "not_found");
    }
    has(text(&build(&bob, "app", step)["log"]), "ran-1");
    let [hers, his] = [alice, bob].map(|client| Sandbox::create(client, json!({"image": "app"})));
    assert_ne!(hers.output("cat /drawn"), his.output("cat /drawn"));
    his.client.refused("createImage", json!({"name": "x", "sandbox_id": hers.id}), "not_found");

    let as_alice =
        |arguments: &[&str]| daemon.command_as(ALICE, GROUP, &[&["image"], arguments].concat());
    hers.refused("createImage", json!({"name": "busybox"}), "forbidden");
    for arguments in [&["rm", "busybox"][..], &["import", "busybox", "/etc/passwd"]] {
        has(stderr_of(&mut as_alice(arguments)), "forbidden");
    }
    stdout_of(&mut as_alice(&["commit", &hers.id, "second"]));
    stdout_of(&mut as_alice(&["rm", "app"]));
    let listed: Value = serde_json::from_str(&stdout_of(&mut as_alice(&["ls", "--json"]))).unwrap();
    check(&listed[0], json!({"name": "busybox", "shared": true}));
    check(&listed[1], json!({"name": "second", "shared": false}));
    his.client.call("createSandbox", json!({"image": "app"}));
}

#[test]
fn an_owners_images_count_in_their_budget_and_go_with_their_token() {
    let config = format!("limits.owner_disk_mb = 110\n{}", Web::CONFIG);
    let daemon = with_busybox(Setup { config: &config, ..Setup::default() });
    let (web, layers) = (Web::new(&daemon, "team"), daemon.stored("images/roots").len());
    let make = |name: &str| {
        let dockerfile = format!("FROM busybox\nRUN yes | head -c 40000000 >/{name}");
        web.call("createImage", json!({"name": name, "dockerfile": dockerfile}))
    };
    check(&make("first").unwrap(), json!({"status": "ok"}));
    // The step's own disk still counts while its layer is made.
    has(format!("{:?}", make("second")), "budget");
    web.call("createImage", json!({"name": "first", "dockerfile": "FROM scratch"})).unwrap();
    check(&make("second").unwrap(), json!({"status": "ok"}));
    stdout_of(&mut daemon.command(&["token", "rm", "team", "--kill"]));
    eventually("its layers have gone", || daemon.stored("images/roots").len() == layers);
}

#[test]
fn a_pull_for_a_caller_reaches_only_what_a_sandbox_may() {
    let (daemon, host) = TestHost::with(Setup { own_images: true, ..Setup::default() });
    daemon.build_busybox();
    let layout = publishing::unpacked_layout(&daemon, "busybox");
    let index: Value =
        serde_json::from_slice(&fs::read(layout.join("index.json")).unwrap()).unwrap();
    let manifest = text(&index["manifests"][0]["digest"]);
    shell(&format!(
        "cd {:?}; mkdir -p www/v2/tools/blobs www/v2/tools/manifests; cd www/v2/tools
        for blob in {layout:?}/blobs/sha256/*; do cp $blob blobs/sha256:${{blob##*/}}; done
        cp blobs/{manifest} manifests/1",
        host.folder.path()
    ));
    let (_registry, client) = (Server::registry(&daemon), daemon.client());
    stdout_of(&mut daemon.command(&["image", "push", "busybox", "127.0.0.1:5000/tools:1"]));
    let from = |host| json!({"name": "app", "dockerfile": format!("FROM {host}/tools:1")});
    for host in ["private.test", "127.0.0.1:5000"] {
        has(client.refused("createImage", from(host), "forbidden"), "cannot pull");
    }
    assert!(!host.log().contains("/v2/"));
    check(&client.call("createImage", from("a.test")), json!({"status": "ok"}));
    assert_eq!(output_in(&daemon, "app", "id -un dev"), "dev\n");
}

#[test]
fn a_daemon_without_root_builds_and_commits_too() {
    let daemon = with_busybox(Setup { user: Some(61005), on_demand: true, ..Setup::default() });
    log_of(&mut daemon.build("app", "FROM busybox\nRUN echo built >/file; rm /bin/vi"));
    let sandbox = daemon.sandbox_with(json!({"image": "app"}));
    sandbox.output("echo changed >>/file");
    stdout_of(&mut daemon.command(&["image", "commit", &sandbox.id, "app"]));
    assert_eq!(output_in(&daemon, "app", "cat /file; test ! -L /bin/vi"), "built\nchanged\n");
}
