//! A host that reaches the outside through its company's proxy.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::support::*;

fn behind_a_proxy(more: &str) -> (Daemon, TestHost) {
    let config = format!("proxy = 'http://localhost:3128'\nproxy_login = 'FOLDER/login'\n{more}");
    let (daemon, host) =
        TestHost::with(Setup { config: &config, on_demand: true, ..Setup::default() });
    set_login(&host, "user:p@ss\r\n");
    daemon.serve();
    (daemon, host)
}

fn set_login(host: &TestHost, login: &str) {
    let file = host.folder.path().join("login");
    fs::write(&file, login).unwrap();
    shell(&format!("chmod 600 {file:?}"));
}

fn start_proxy(daemon: &Daemon) -> Server {
    let mut python = Command::new("/usr/bin/python3");
    Server::start(
        python.arg(source("tests/hosts/proxy.py")).arg(daemon.scratch().join("asked")),
        3128,
    )
}

/// What the proxy has been asked since the last time.
fn asked(daemon: &Daemon) -> String {
    let log = daemon.scratch().join("asked");
    let lines = fs::read_to_string(&log).unwrap_or_default();
    fs::write(log, "").unwrap();
    lines
}

#[test]
fn programs_and_fetches_go_through_the_proxy_with_no_setting_of_their_own() {
    let (daemon, _host) = behind_a_proxy("no_proxy = ['b.test']");
    let (proxy, sandbox) = (start_proxy(&daemon), daemon.sandbox_with(json!({"image": "base"})));
    for (url, request) in [
        ("https://a.test/hello", "CONNECT a.test:443\n"),
        ("http://a.test/hello", "GET http://a.test/hello\n"),
        ("http://outside.test/hello", "GET http://outside.test/hello\n"),
        ("https://b.test/hello", ""),
    ] {
        check(
            &sandbox.command(&format!("curl -fsS {url}")),
            json!({"stdout": "hello\n", "notes": null}),
        );
        assert_eq!(asked(&daemon), request);
        let upload = json!({"file_list": [{"save_path": "f", "file": url}]});
        check(&sandbox.call("writeSandboxFiles", upload)["files"][0], json!({"size": 6}));
        assert_eq!(asked(&daemon), request);
    }
    assert_eq!(sandbox.output("head -n 1 </dev/tcp/outside.test/7"), "ready\n");
    assert_eq!(
        sandbox.output("curl -fsS a.test/mib/20 a.test/mib/1 | wc -c"),
        format!("{}\n", 21 << 20)
    );
    check(&sandbox.command("curl -fsS a.test/short >/dev/null"), json!({"status": "failed"}));

    let notes = |cmd| sandbox.command(cmd)["notes"].to_string();
    has(notes(": </dev/tcp/a.test/9"), "a.test:9: the operator's proxy answered 403");
    drop(proxy);
    has(notes("curl -s a.test"), "the operator's proxy cannot be reached");
}

#[test]
fn the_policy_holds_behind_a_proxy_whose_login_no_sandbox_sees() {
    let (daemon, host) = behind_a_proxy("");
    let _proxy = start_proxy(&daemon);
    let open = daemon.sandbox_with(json!({"image": "base", "deny_hosts": ["outside.test"]}));
    let listed = daemon.sandbox_with(json!({"image": "base", "allow_hosts": ["a.test"]}));
    for (sandbox, arguments) in [
        (&open, "private.test"),
        (&open, "198.51.100.10"),
        (&open, "outside.test"),
        (&open, "-X trace a.test"),
        (&open, "-H 'Host: private.test' a.test"),
        (&open, "-H 'Host: b.test' a.test"),
        (&listed, "https://b.test"),
        (&listed, "outside.test"),
        (&listed, "-H 'Host: b.test' a.test"),
    ] {
        let run = sandbox.command(&format!("curl -fsS {arguments}"));
        assert!(run["status"] == "failed" && run["notes"].is_array(), "{run}");
    }
    assert_eq!(asked(&daemon), "");
    open.output("curl -fsS --request-target http://private.test/hello a.test");
    assert_eq!(asked(&daemon), "GET http://a.test/hello\n");

    open.output("curl -fsS --connect-to ::a.test: twin.test/hello");
    assert_eq!(asked(&daemon), "GET http://twin.test/hello\n");
    let page = open.output("curl -sSi unknown.test");
    assert!(page.starts_with("HTTP/1.1 503") && !page.contains("Basic"), "{page}");

    set_login(&host, "user:wrong-password");
    daemon.restart(nix::sys::signal::SIGTERM);
    for url in ["https://a.test", "http://a.test"] {
        let said = open.command(&format!("curl -fsS {url}")).to_string();
        has(&said, "check network.proxy_login");
        assert!(!format!("{said}{}", daemon.log()).contains("wrong-password"));
    }
}
