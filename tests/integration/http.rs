//! Callers over HTTP, their tokens, and the audit log.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

const PING: &str = r#"{"jsonrpc": "2.0", "id": 1, "method": "ping"}"#;

fn ping(web: &Web, headers: &[&str]) -> u16 {
    web.curl("/mcp", &[&Web::POST[..], &["-d", PING], headers].concat()).0
}

fn on_box(web: &Web, tool: &str, arguments: Value) -> Result<Value, String> {
    web.call(tool, merged(json!({"sandbox_id": "box"}), arguments))
}

fn with_box(config: &str) -> (Daemon, Web) {
    let daemon = Daemon::configured(&format!("{}{config}", Web::CONFIG));
    let web = Web::new(&daemon, "alice");
    web.call("createSandbox", json!({"sandbox_name": "box", "image": "base"})).unwrap();
    (daemon, web)
}

#[test]
fn a_token_is_always_needed_is_stored_hashed_and_can_be_replaced_and_revoked() {
    let (daemon, alice) = with_box("");
    let stranger = Web { token: "cryo_guess".into() };
    for route in ["/mcp", "/metrics", "/sandboxes/box/files?path=f"] {
        let method = if route == "/metrics" { "-XGET" } else { "-XPOST" };
        has(curl(&[method, &format!("{URL}{route}")]).1, "www-authenticate: Bearer");
        assert_eq!(stranger.curl(route, &[method]).0, 401);
    }
    assert_eq!(curl(&[&format!("{URL}/healthz")]).0, 200);
    daemon.restart(Signal::SIGKILL);
    assert_eq!(ping(&alice, &[]), 200);
    assert_eq!(
        shell(&format!("grep -rlFs --exclude=disk {} {:?} || true", alice.token, daemon.state)),
        ""
    );

    let token = |arguments: &[&str]| daemon.command(&[&["token"], arguments].concat());
    has(stderr_of(&mut token(&["create", "alice"])), "--replace");
    has(stderr_of(&mut token(&["create", "a b"])), "letters");
    let renewed =
        Web { token: stdout_of(&mut token(&["create", "alice", "--replace"])).trim().into() };
    assert_eq!(ping(&alice, &[]), 401);
    on_box(&renewed, "runCommand", json!({"cmd": "true"})).unwrap();
    on_box(&renewed, "createSnapshot", json!({})).unwrap();
    on_box(&renewed, "downloadSandboxFiles", json!({"path": "/etc/hosts"})).unwrap();
    has(stdout_of(&mut token(&["ls"])), "alice");
    stdout_of(&mut token(&["rm", "alice", "--kill"]));
    assert_eq!(
        (ping(&renewed, &[]), stdout_of(&mut token(&["ls", "--json"]))),
        (401, "[]\n".into())
    );
    daemon.check_clean();
    assert_eq!((daemon.stored("checkpoints"), daemon.stored("../downloads")), (vec![], vec![]));
}

#[test]
fn host_and_origin_are_checked_and_only_loopback_is_served_unasked() {
    let config =
        "public_url = 'https://box.example.com/x/'\nallowed_origins = ['https://app.example.com']";
    let (daemon, web) = with_box(config);
    for (header, status) in [
        ("Host: localhost:1", 200),
        ("Host: BOX.example.com", 200),
        ("Host: evil.example.com:8750", 403),
        ("Host: localhost.example.com", 403),
        ("Origin: https://app.example.com", 200),
        ("Origin: http://app.example.com", 403),
        ("Origin: null", 403),
    ] {
        assert_eq!(ping(&web, &["-H", header]), status, "{header}");
    }
    let download = on_box(&web, "downloadSandboxFiles", json!({"path": "/etc/hosts"})).unwrap();
    has(text(&download["files"][0]["url"]), "https://box.example.com/x/downloads/");
    has(stderr_of(&mut daemon.command(&["serve", "--http", "0.0.0.0:8751"])), "allow_remote");
    has(stderr_of(&mut daemon.command(&["serve", "--http", "http://x"])), "an address and a port");
}

#[test]
fn files_stream_in_and_come_out_by_signed_urls() {
    let (daemon, web) = with_box("");
    let peak = || host::status(daemon.pid(), "VmHWM").parse::<u64>().unwrap();
    let before = peak();
    let file = daemon.scratch().join("big").display().to_string();
    let hash = shell(&format!("head -c 120M /dev/urandom | tee {file} | sha256sum | cut -c-64"));
    has(web.curl("/sandboxes/box/files?path=d/%C3%A9.html", &["-T", &file]).1, hash.trim());
    assert_eq!(web.curl("/sandboxes/box/files", &["-XPUT"]).0, 400);
    assert_eq!(web.curl("/sandboxes/other/files?path=f", &["-XPUT"]).0, 404);
    assert!(peak() < before + (40 << 10));

    let mut broken = TcpStream::connect(&URL[7..]).unwrap();
    let head = format!(
        "Host: localhost\r\nAuthorization: Bearer {}\r\nContent-Length: 9000000",
        web.token
    );
    write!(broken, "PUT /sandboxes/box/files?path=d/%C3%A9.html HTTP/1.1\r\n{head}\r\n\r\n")
        .unwrap();
    broken.write_all(&vec![0; 3 << 20]).and(broken.shutdown(std::net::Shutdown::Write)).unwrap();
    let _ = broken.read(&mut [0]);

    let download = on_box(&web, "downloadSandboxFiles", json!({"path": "d/é.html"})).unwrap();
    let url = text(&download["files"][0]["url"]);
    assert_eq!(shell(&format!("curl -sf --noproxy '*' '{url}' | sha256sum | cut -c-64")), hash);
    let (_, head) = curl(&["-I", url]);
    ["content-disposition: attachment", "application/octet-stream", "nosniff"]
        .into_iter()
        .for_each(|part| has(&head, part));
    for forged in [
        url.replace("expires=", "expires=1"),
        url.replace(".html", ".htm"),
        url.replace("signature", "s"),
    ] {
        assert_eq!(curl(&["-I", &forged]).0, 403);
    }
    stdout_of(&mut daemon.command(&["token", "rm", "alice", "--kill"]));
    assert_eq!(curl(&["-I", url]).0, 403);
}

#[test]
fn one_token_reaches_nothing_of_anothers_and_has_its_own_budget() {
    let (daemon, alice) =
        with_box("[limits]\nmax_sandboxes = 1\n[network]\nallow_private = ['127.0.0.0/8']");
    let bob = Web::new(&daemon, "bob");
    let id = alice.call("listSandboxes", json!({})).unwrap()["sandboxes"][0]["sandbox_id"].take();
    let snapshot = on_box(&alice, "createSnapshot", json!({})).unwrap()["snapshot_id"].take();
    let download = on_box(&alice, "downloadSandboxFiles", json!({"path": "/etc/hosts"})).unwrap();
    for (tool, arguments) in [
        ("runCommand", json!({"sandbox_id": id, "cmd": "true"})),
        ("killSandbox", json!({"sandbox_id": "box"})),
        ("createSandbox", json!({"from_snapshot": snapshot})),
        ("deleteSnapshot", json!({"snapshot_id": snapshot})),
    ] {
        has(bob.call(tool, arguments.clone()).unwrap_err(), "not_found");
        daemon.client().refused(tool, arguments, "not_found");
    }
    assert_eq!(bob.curl(&format!("/sandboxes/{}/files?path=f", text(&id)), &["-XPUT"]).0, 404);
    let url = text(&download["files"][0]["url"]);
    assert_eq!(curl(&[&url.replace("by=alice", "by=bob")]).0, 403);
    assert_eq!(bob.curl(url[URL.len()..].split('?').next().unwrap(), &[]).0, 403);

    has(alice.call("createSandbox", json!({})).unwrap_err(), "limit_exceeded");
    bob.call("createSandbox", json!({"sandbox_name": "box"})).unwrap();
    let upload = |file: &str| {
        on_box(&bob, "writeSandboxFiles", json!({"file_list": [{"save_path": "f", "file": file}]}))
    };
    has(
        upload(&format!("file://{}", text(&download["files"][0]["host_path"]))).unwrap_err(),
        "forbidden",
    );
    has(upload(url).unwrap_err(), "cryobox itself listens");
}

#[test]
fn a_request_that_is_too_large_is_refused_and_hanging_up_cancels_one() {
    let (daemon, web) = with_box("");
    let post = |more: &[&str]| web.curl("/mcp", &[&Web::POST[..], more].concat()).0;
    assert_eq!(post(&["-H", "Content-Length: 999999999", "-d", "x"]), 413);
    let many = daemon.scratch().join("many");
    fs::write(&many, format!("[{}0]", "0,".repeat(100_001))).unwrap();
    assert_eq!(post(&["-d", &format!("@{}", many.display())]), 413);

    let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}});
    let params = json!({"name": "runCommand", "arguments": {"sandbox_id": "box", "cmd": "sleep 999"}, "_meta": meta});
    let body =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).to_string();
    let mut stream = TcpStream::connect(&URL[7..]).unwrap();
    let [_, kind, _, accept] = Web::POST;
    let head =
        format!("Host: localhost\r\n{kind}\r\n{accept}\r\nAuthorization: Bearer {}", web.token);
    let routing =
        "MCP-Protocol-Version: 2026-07-28\r\nMcp-Method: tools/call\r\nMcp-Name: runCommand";
    write!(
        stream,
        "POST /mcp HTTP/1.1\r\n{head}\r\n{routing}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
    let jobs = || web.call("listSandboxes", json!({})).unwrap()["sandboxes"][0]["jobs"].take();
    eventually("it runs", || jobs() != json!([]));
    drop(stream);
    eventually("it has been ended", || jobs() == json!([]));
}

#[test]
fn the_audit_log_and_the_metrics_tell_what_happened_and_no_secret() {
    let (daemon, web) = with_box("");
    on_box(&web, "runCommand", json!({"cmd": "echo hunter2; exit 1", "envs": {"A": "hunter2"}}))
        .unwrap();
    web.call("runCode", json!({"sandbox_id": "a\n{\"b", "code": "hunter2"})).unwrap_err();
    on_box(&web, "writeSandboxFiles", json!({"file_list": []})).unwrap_err();
    let id = on_box(&web, "killSandbox", json!({})).unwrap()["killed"][0].take();
    let log = fs::read_to_string(daemon.state.join("audit.log")).unwrap();
    assert!(!log.contains("hunter2") && !log.contains(&web.token));
    let brief = |line| {
        let entry: Value = serde_json::from_str(line).unwrap();
        json!([entry["owner"], entry["action"], entry["sandbox"], entry["outcome"]])
    };
    let expected = json!([
        ["uid:0", "token create", null, "ok"],
        ["token:alice", "createSandbox", id, "ok"],
        ["token:alice", "runCommand", id, "failed"],
        ["token:alice", "runCode", "a\n{\"b", "not_found"],
        ["token:alice", "writeSandboxFiles", "box", "invalid_argument"],
        ["token:alice", "killSandbox", id, "ok"],
    ]);
    assert_eq!(log.lines().map(brief).collect::<Value>(), expected);
    let (_, metrics) = web.curl("/metrics", &[]);
    has(&metrics, "cryobox_calls_total{action=\"runCommand\",outcome=\"failed\"} 1\n");
    has(&metrics, "cryobox_sandboxes{state=\"paused\"} 0\n");
}
