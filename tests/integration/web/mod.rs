//! What the HTTP listener has beside the APIs: users' own tokens, TLS and previews.

mod browser;
mod env;
mod previews;
mod tls;

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::json;

use crate::support::*;

/// The variables that `cryobox e2b env` sets.
fn exports(mut command: Command) -> BTreeMap<String, String> {
    let pair = |line: &str| {
        let (name, value) = line.strip_prefix("export ").unwrap().split_once('=').unwrap();
        (name.into(), value.into())
    };
    stdout_of(command.args(["e2b", "env"])).lines().map(pair).collect()
}

/// Starts `tests/hosts/preview_app.py`, and returns the link to it.
fn serve_app(sandbox: &Sandbox) -> String {
    sandbox.write("app.py", include_str!("../../hosts/preview_app.py"));
    sandbox.call("runCommand", json!({"cmd": "python3 app.py", "wait_for_port": 8000}));
    link_to(sandbox, 8000)
}

fn link_to(sandbox: &Sandbox, port: u16) -> String {
    text(&sandbox.call("exposePort", json!({"port": port}))["preview_url"]).into()
}
