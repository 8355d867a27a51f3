//! How connections start: a guest's going out, and a browser's coming in.

use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

/// `outcome` gives a server's greeting, or the name of the error from `connect`.
const CONNECT: &str = "import socket
def outcome(host, port):
    try:
        connection = socket.create_connection((host, port), timeout=60)
    except OSError as error:
        return type(error).__name__
    with connection:
        return connection.recv(5).decode()";

#[test]
fn a_connect_succeeds_only_if_the_policy_and_the_far_end_allow_it() {
    let (daemon, host) = TestHost::start("");
    let sandbox = daemon.sandbox_with(json!({"allow_hosts": ["a.test", "pair.test", "void.test"]}));
    sandbox.python(CONNECT);
    let refuses = || {
        for (address, note) in [
            ("'a.test', 81", "could not connect to a.test:81: connection refused"),
            ("'203.0.113.12', 7", "blocked 203.0.113.12:7: it is not in allow_hosts"),
        ] {
            let run = sandbox.python(&format!("outcome({address})"));
            check(&run, json!({"value": "'ConnectionRefusedError'"}));
            has(run["notes"].to_string(), note);
        }
        check(&sandbox.python("outcome('a.test', 7)"), json!({"value": "'ready'"}));
    };
    refuses();
    daemon.restart(Signal::SIGKILL);
    refuses();

    // Each port is open at one of the name's two addresses.
    let fallbacks = sandbox.python("{outcome('pair.test', port) for port in (10, 11)}");
    check(&fallbacks, json!({"value": "{'ready'}"}));

    // The guest sends its SYN again after a second, and that must not count as another connection.
    let unanswered =
        "silent = socket.socket(); silent.settimeout(1.5); silent.connect(('void.test', 7))";
    has(text(&sandbox.python(unanswered)["error"]), "TimeoutError");
    assert_eq!(shell("ss -Htn state syn-sent dst 203.0.113.13").lines().count(), 1);

    // These share a source port, which the redirect cannot keep for all of them.
    let shared = "held = [socket.socket() for _ in range(3)]
for each, to in zip(held, [('203.0.113.10', 7), ('203.0.113.10', 10), ('203.0.113.11', 11)]):
    each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1); each.bind(('', 4000)); each.connect(to)
{each.recv(5) for each in held}";
    check(&sandbox.python(shared), json!({"value": "{b'ready'}"}));
    assert_eq!(host.log().matches("echo opened").count(), 7, "each was dialled once");

    // An older gVisor cannot save a guest whose `connect` is unanswered.
    sandbox.python(
        "silent = socket.socket(); silent.setblocking(False); silent.connect_ex(('void.test', 7))",
    );
    let copy = daemon.sandbox_with(json!({"from_snapshot": sandbox.snapshot()}));
    for sandbox in [&sandbox, &copy] {
        check(&sandbox.python("outcome('a.test', 7)"), json!({"value": "'ready'"}));
    }
}

#[test]
fn an_exposed_port_refuses_http_with_a_foreign_host_or_origin() {
    let daemon = Daemon::configured("[network]\nexpose_hosts = ['*.preview.example']");
    let sandbox = daemon.sandbox();
    let server = "python3 -m http.server --protocol HTTP/1.1 2>/tmp/log";
    sandbox.call("runCommand", json!({"cmd": server, "wait_for_port": 8000}));
    sandbox.output("touch fine foreign");
    let url = sandbox.call("exposePort", json!({"port": 8000}))["url"].take();
    let (fine, foreign) = (format!("{}/fine", text(&url)), format!("{}/foreign", text(&url)));
    let get = |url: &str, headers: &[&str]| {
        let headers = headers.iter().flat_map(|header| ["-H", header]);
        curl(&Vec::from_iter(headers.chain([url])))
    };
    for headers in [
        &[][..],
        &["Host: localhost:1234", "Origin: http://127.0.0.1:5678"],
        &["Host: [::1]", "Origin: http://app.localhost"],
        &["Origin: null", "Sec-Fetch-Site: same-origin"],
        &["Host: a.preview.example", "Origin: https://a.preview.example"],
    ] {
        assert_eq!(get(&fine, headers).0, 200, "{headers:?}");
    }
    for headers in [
        &["Host: rebound.example"][..],
        &["Host: localhost.rebound.example", "Sec-Fetch-Site: same-origin"],
        &["Origin: https://other.example"],
        &["Origin: null", "Sec-Fetch-Site: cross-site"],
        &["Origin: https://other.example", "Connection: Upgrade", "Upgrade: websocket"],
    ] {
        let (status, response) = get(&foreign, headers);
        assert_eq!(status, 403, "{headers:?}");
        has(response, "network.expose_hosts");
    }
    let later =
        ["--noproxy", "*", "-sS", "-w", "%{num_connects} new", "-H", "Origin: null", &foreign];
    let (status, responses) = curl(&[&[&fine, "--next"], &later[..]].concat());
    assert_eq!(status, 200);
    has(responses, "network.expose_hosts.\n0 new");
    let log = sandbox.output("cat /tmp/log");
    assert!(log.contains("/fine") && !log.contains("/foreign"), "{log}");
}

#[test]
fn the_stdio_server_exits_when_its_client_has_gone_and_the_run_goes_on() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let mut server =
        daemon.command(&["mcp"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let cmd = "touch begun; until [ -e go ]; do sleep 0.1; done; touch done";
    let params = json!({
        "name": "runCommand",
        "arguments": {"sandbox_id": sandbox.id, "cmd": cmd, "wait": 600, "timeout": 600},
        "_meta": {
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {},
        },
    });
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
    writeln!(server.stdin.as_ref().unwrap(), "{request}").unwrap();
    sandbox.await_file("begun");
    drop((server.stdin.take(), server.stdout.take()));
    eventually("it has exited", || server.try_wait().unwrap().is_some());
    assert!(server.wait().unwrap().success());
    sandbox.output("touch go");
    sandbox.await_file("done");
}
