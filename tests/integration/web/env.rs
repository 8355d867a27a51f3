//! `cryobox e2b env`, and the token that it gives to a user.

use std::net::TcpListener;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn env_turns_http_on_for_good_and_gives_the_same_key_each_time() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    check(&sandbox.call("exposePort", json!({"port": 80})), json!({"preview_url": null}));
    let (pid, variables) = (daemon.pid(), exports(daemon.command(&[])));
    let web = Web { token: variables["E2B_API_KEY"].clone() };
    assert!(hex::decode(web.token.strip_prefix("e2b_").unwrap()).is_ok());
    let urls = ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"];
    assert_eq!((urls.map(|name| &*variables[name]), variables.len()), ([URL; 3], 4));
    assert_eq!((web.curl("/metrics", &[]).0, daemon.pid()), (200, pid));

    daemon.restart(Signal::SIGKILL);
    assert_eq!(web.curl("/metrics", &[]).0, 200);
    assert_eq!(exports(daemon.command(&[])), variables);

    daemon.signal(Signal::SIGTERM);
    let _taken = TcpListener::bind(&URL["http://".len()..]).unwrap();
    daemon.serve();
    assert_eq!(exports(daemon.command(&[]))["E2B_API_URL"], "http://127.0.0.1:8751");
    assert_eq!(curl(&["http://127.0.0.1:8751/healthz"]).0, 200);
}

#[test]
fn a_users_key_acts_for_them_alone_and_gives_no_host_folder() {
    let daemon = Daemon::configured("socket_group = '61000'");
    let as_alice = |arguments: &[&str]| daemon.command_as(61001, 61000, arguments);
    let key = |command| Web { token: exports(command)["E2B_API_KEY"].clone() };
    let (alice, root) = (key(as_alice(&[])), key(daemon.command(&[])));
    let made = alice.call("createSandbox", json!({"image": "base"})).unwrap();
    let id = text(&made["sandbox_id"]);
    assert_eq!(stdout_of(&mut as_alice(&["ls", "-q"])).trim(), id);
    let run = |web: &Web, id| web.call("runCommand", json!({"sandbox_id": id, "cmd": "true"}));
    has(run(&root, id).unwrap_err(), "not_found");
    let own = daemon.sandbox_with(json!({"image": "base"}));
    run(&root, &own.id).unwrap();

    let mount = json!({"mounts": [format!("{}:/work", daemon.scratch().display())]});
    has(root.call("createSandbox", mount).unwrap_err(), "forbidden");
    let files =
        json!([{"save_path": "f", "file": format!("file://{}", daemon.config().display())}]);
    let upload = root.call("writeSandboxFiles", json!({"sandbox_id": own.id, "file_list": files}));
    has(upload.unwrap_err(), "forbidden");

    has(stderr_of(&mut daemon.command(&["token", "create", "_uid-5"])), "starts with a letter");
    has(stderr_of(&mut as_alice(&["token", "rm", "_uid-0"])), "only root");
    stdout_of(&mut as_alice(&["token", "rm", "_uid-61001", "--kill"]));
    assert_eq!(alice.curl("/metrics", &[]).0, 401);
    run(&key(as_alice(&[])), id).unwrap();
    stdout_of(&mut as_alice(&["kill", id]));
}
