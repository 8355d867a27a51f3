//! Host folders and volumes.

mod folders;
mod projects;
mod protection;
mod sleeping;
mod volumes;

use serde_json::{Value, json};

use crate::support::*;

const USER: u32 = 61001;
const COMMIT: &str = "git -c user.name=t -c user.email=t@example.com commit -q";

/// Runs a script in the scratch folder.
#[track_caller]
fn on_host(daemon: &Daemon, script: &str) -> String {
    let scratch = daemon.scratch();
    shell(&format!(
        "cd {scratch:?}; git() {{ command git -c safe.directory='*' \"$@\"; }}; {script}"
    ))
}

/// A client that shares the whole scratch folder.
fn sharing(daemon: &Daemon, flag: &str) -> Client {
    let mut command = daemon.command(&["mcp", flag]);
    command.arg(daemon.scratch());
    Client::stdio(command).initialized()
}

/// The arguments for a sandbox with these mounts of the scratch folder.
fn mounting(daemon: &Daemon, mounts: &[&str]) -> Value {
    let mounts: Vec<_> =
        mounts.iter().map(|it| format!("{}/{it}", daemon.scratch().display())).collect();
    json!({"image": "base", "mounts": mounts})
}
