//! Who may connect, and what each user sees.

use std::os::unix::process::CommandExt;

use serde_json::json;

use crate::support::*;

const GROUP: u32 = 61000;
const ALICE: u32 = 61001;
const BOB: u32 = 61002;

fn client_as(daemon: &Daemon, uid: u32, gid: u32) -> Client {
    Client::stdio(daemon.command_as(uid, gid, &["mcp"])).initialized()
}

/// Whether a user can do something to a path, by a line of Python that is given it as `p`.
fn can(daemon: &Daemon, uid: u32, gid: u32, action: &str, path: &str) -> bool {
    let mut python = daemon.program("/usr/bin/python3");
    python
        .args(["-c", &format!("import os, socket, sys; p = sys.argv[1]; {action}"), path])
        .uid(uid)
        .gid(gid)
        .current_dir("/");
    python.output().unwrap().status.success()
}

#[test]
fn the_sockets_admit_only_the_owner_and_the_configured_group() {
    for (config, admitted) in [("", false), ("socket_group = \"61000\"", true)] {
        let daemon = Daemon::with(Setup { config, ..Setup::default() });
        for socket in ["cryobox.sock", "control.sock"] {
            let connects = |gid| {
                can(
                    &daemon,
                    ALICE,
                    gid,
                    "socket.socket(socket.AF_UNIX).connect(p)",
                    daemon.state.join(socket).to_str().unwrap(),
                )
            };
            assert_eq!((connects(GROUP), connects(ALICE)), (admitted, false));
        }
        has(
            client_as(&daemon, ALICE, ALICE).refused("listSandboxes", json!({}), "forbidden"),
            "socket_group",
        );
    }
}

#[test]
fn each_user_sees_only_their_own_sandboxes_snapshots_and_downloads() {
    let daemon = Daemon::with(Setup { config: "socket_group = \"61000\"", ..Setup::default() });
    let named = json!({"sandbox_name": "work", "metadata": {"a": "b"}});
    let alices = Sandbox::create(client_as(&daemon, ALICE, GROUP), named.clone());
    alices.write("f", "hers");
    let snapshot = alices.snapshot();
    daemon.restart(nix::sys::signal::SIGTERM);
    for other in [client_as(&daemon, BOB, GROUP), daemon.socket().initialized()] {
        for arguments in [json!({}), json!({"sandbox_id": alices.id}), named.clone()] {
            check(&other.call("listSandboxes", arguments), json!({"sandboxes": []}));
        }
        other.refused("runCommand", json!({"sandbox_id": alices.id, "cmd": "true"}), "not_found");
        other.refused("killSandbox", json!({"sandbox_id": "work"}), "not_found");
        check(&other.call("listSnapshots", json!({})), json!({"snapshots": []}));
        other.refused("createSandbox", json!({"from_snapshot": snapshot}), "not_found");
        other.refused("deleteSnapshot", json!({"snapshot_id": snapshot}), "not_found");
        check(&other.call("killSandbox", json!({"metadata": {"a": "b"}})), json!({"killed": []}));
    }

    let download = alices.call("downloadSandboxFiles", json!({"path": "f"}));
    let path = text(&download["files"][0]["host_path"]);
    assert!(can(&daemon, ALICE, GROUP, "assert open(p).read() == 'hers'", path));
    assert!(!can(&daemon, ALICE, GROUP, "os.remove(p)", path));
    assert!(!can(&daemon, BOB, GROUP, "open(p)", path));
    for folder in ["downloads", "private", "live"] {
        assert!(!can(
            &daemon,
            ALICE,
            GROUP,
            "os.listdir(p)",
            daemon.state.join(folder).to_str().unwrap()
        ));
    }

    alices.call("killSandbox", json!({}));
    client_as(&daemon, BOB, GROUP).refused(
        "runCommand",
        json!({"sandbox_id": alices.id, "cmd": "true"}),
        "not_found",
    );
}

#[test]
fn only_root_stops_the_daemon() {
    let daemon = Daemon::configured("socket_group = \"61000\"");
    has(stderr_of(&mut daemon.command_as(ALICE, GROUP, &["stop"])), "forbidden: only root");
    assert!(daemon.command_as(ALICE, GROUP, &["image", "ls"]).output().unwrap().status.success());
}

#[test]
fn a_user_with_no_daemon_is_told_how_to_get_one() {
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    has(
        client_as(&daemon, ALICE, ALICE).refused("createSandbox", json!({}), "unavailable"),
        "sudo cryobox serve",
    );
}
