//! Vite's development server, in a sandbox, and Chromium on the host.

use serde_json::json;

use super::link_to;
use crate::support::*;

const PAGE: &str = r#"<body><script type="module" src="/main.js"></script></body>"#;
const MODULE: &str = "document.body.textContent = 'before'; import.meta.hot.accept();";

#[test]
fn vite_reloads_a_module_through_a_preview_on_localhost_and_under_a_domain() {
    let daemon = Daemon::configured(Web::CONFIG);
    let mount = format!("{}:/opt/node_modules:ro", source("tests/clients/node_modules").display());
    let id = stdout_of(&mut daemon.command(&["create", "--image", "full", "--mount", &mount]));
    let sandbox = Sandbox { client: daemon.client(), id: id.trim().into() };
    sandbox.write("app/index.html", PAGE);
    sandbox.write("app/main.js", MODULE);
    let vite = "cd app && node /opt/node_modules/vite/bin/vite.js";
    sandbox.call("runCommand", json!({"cmd": vite, "wait_for_port": 5173}));
    let reload = || {
        // Playwright needs a newer Node than Debian's.
        let mut node = daemon.program(shared_root("full").join("opt/node/bin/node"));
        node.arg(source("tests/clients/hot_reload.mjs")).arg(link_to(&sandbox, 5173));
        node.args([CRYOBOX, "exec", &sandbox.id, "sed", "-i", "s/before/after/", "app/main.js"]);
        has(stdout_of(node.env("HOME", daemon.scratch())), "reloaded in place");
    };
    reload();

    sandbox.write("app/main.js", MODULE);
    daemon.reconfigure(&format!("{}domain = 'box.test'", Web::CONFIG));
    let (store, authority) = (daemon.scratch().join(".pki/nssdb"), daemon.state.join("ca.pem"));
    shell(&format!(
        "mkdir -p {store:?}; certutil -d sql:{store:?} -A -t C,, -n cryobox -i {authority:?}"
    ));
    reload();
}
