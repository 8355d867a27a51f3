//! What the HTTP listener has beside the APIs: users' own tokens, TLS and previews.

mod browser;
mod console;
mod env;
mod previews;
mod tls;

use serde_json::json;

use crate::support::*;

/// Starts `tests/hosts/preview_app.py`, and returns the link to it.
fn serve_app(sandbox: &Sandbox) -> String {
    sandbox.write("app.py", include_str!("../../hosts/preview_app.py"));
    sandbox.call("runCommand", json!({"cmd": "python3 app.py", "wait_for_port": 8000}));
    link_to(sandbox, 8000)
}

fn link_to(sandbox: &Sandbox, port: u16) -> String {
    text(&sandbox.call("exposePort", json!({"port": port}))["preview_url"]).into()
}
