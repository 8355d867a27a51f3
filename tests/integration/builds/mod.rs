//! Making images: from Dockerfiles and from sandboxes.

mod caching;
mod commits;
mod failures;
mod instructions;
mod owners;
mod publishing;

use std::process::Command;

use serde_json::json;

use crate::support::*;

const STORAGES: [&str; 2] = ["overlay", "host"];

fn with_busybox(setup: Setup) -> Daemon {
    let daemon = Daemon::with(Setup { own_images: true, ..setup });
    daemon.build_busybox();
    daemon
}

fn on_storage(storage: &str) -> Daemon {
    with_busybox(Setup { storage: Some(storage), ..Setup::default() })
}

/// Of a build that must succeed.
#[track_caller]
fn log_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    log
}

/// What a command prints in a new sandbox.
#[track_caller]
fn output_in(daemon: &Daemon, image: &str, cmd: &str) -> String {
    let sandbox = daemon.sandbox_with(json!({"image": image}));
    let output = sandbox.output(cmd);
    sandbox.call("killSandbox", json!({}));
    output
}
