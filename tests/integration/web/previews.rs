//! Sandboxes' ports, reached by host name.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{link_to, serve_app};
use crate::support::*;

const NO_SUCH_ID: &str = "sbx-000000000000";

fn with_app() -> (Daemon, Sandbox, String) {
    let daemon = Daemon::configured(Web::CONFIG);
    let sandbox = daemon.sandbox();
    let link = serve_app(&sandbox);
    (daemon, sandbox, link)
}

fn origin(id: &str, port: u16) -> String {
    format!("http://{port}-{id}.localhost:8750")
}

fn body((_, response): (u16, String)) -> String {
    response.split_once("\r\n\r\n").unwrap().1.into()
}

#[track_caller]
fn check_error(response: (u16, String), code: u16, message: &str) {
    assert_eq!(response.0, code, "{}", response.1);
    let error: Value = serde_json::from_str(&body(response)).unwrap();
    check(&error, json!({"code": code}));
    has(text(&error["message"]), message);
    has(text(&error["sandboxId"]), "sbx-");
}

/// Sends a request's head to the app, and reads up to the line `until`.
fn open(link: &str, path: &str, headers: &str, until: &str) -> BufReader<TcpStream> {
    let (host, query) = link["http://".len()..].split_once('/').unwrap();
    let mut stream = TcpStream::connect(&URL["http://".len()..]).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    write!(stream, "GET {path}{query} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n").unwrap();
    let mut reader = BufReader::new(stream);
    assert!((&mut reader).lines().any(|line| line.unwrap() == until));
    reader
}

#[test]
fn an_id_alone_gets_nothing_from_a_private_preview_and_does_not_wake_it() {
    let (daemon, sandbox, link) = with_app();
    let (url, nowhere) = (origin(&sandbox.id, 8000), origin(NO_SUCH_ID, 8000));
    let (query, stranger) = (link.split_once('?').unwrap().1, Web::new(&daemon, "bob").token);
    link_to(&sandbox, 8001);
    sandbox.hibernate();
    let unknown = body(curl(&[&nowhere])).replace(NO_SUCH_ID, &sandbox.id);
    assert_eq!(body(curl(&[&url])), unknown);
    let by_headers = [&format!("E2b-Sandbox-Id: {}", sandbox.id), "E2b-Sandbox-Port: 8000"];
    for arguments in [
        &[&*format!("{url}/healthz")][..],
        &[&link.replace("pass=.", "pass=.1")],
        &[&link.replace("pass=.", "pass=bob.")],
        &[&format!("{}/?{query}", origin(&sandbox.id, 8001))],
        &[&url, "-H", "e2b-traffic-access-token: bob.00", "--oauth2-bearer", "e2b_00"],
        &[URL, "-H", by_headers[0], "-H", by_headers[1]],
    ] {
        check_error(curl(arguments), 403, "A preview needs");
    }
    for url in [&url, &nowhere] {
        check_error(curl(&[url, "--oauth2-bearer", &stranger]), 502, "The sandbox was not found");
    }
    check(&sandbox.describe(), json!({"state": "hibernated"}));

    let key = &exports(daemon.command(&[]))["E2B_API_KEY"];
    assert_eq!(curl(&[&url, "--oauth2-bearer", key]).0, 200);
    check_error(curl(&[&origin(&sandbox.id, 9), "--oauth2-bearer", key]), 502, "port is not open");
    let on_api = curl(&[URL, "-H", by_headers[0], "-H", by_headers[1], "--oauth2-bearer", key]).1;
    ["Host: localhost:8000", "content-security-policy: sandbox"]
        .into_iter()
        .for_each(|part| has(&on_api, part));
    has(fs::read_to_string(daemon.state.join("audit.log")).unwrap(), r#""action":"preview""#);
    sandbox.call("killSandbox", json!({}));
    assert_eq!(body(curl(&[&url])), unknown);
}

#[test]
fn a_sandbox_sees_none_of_our_credentials_and_its_pages_reach_no_other_origin() {
    let (daemon, sandbox, link) = with_app();
    let (url, pass) = (origin(&sandbox.id, 8000), link.split_once('?').unwrap().1);
    let (status, head) = curl(&[&format!("{url}/a?b=%20&{pass}"), "-H", "Accept: text/html"]);
    assert_eq!(status, 303);
    has(&head, &format!("location: {url}/a?b=%20\r\n"));
    has(&head, &format!("set-cookie: {pass}; Path=/; Max-Age=86400; HttpOnly; SameSite=Lax\r\n"));

    let web = Web { token: exports(daemon.command(&[]))["E2B_API_KEY"].clone() };
    let (cookies, api_key) = (format!("a=1; {pass}; b=2"), format!("X-API-Key: {}", web.token));
    let traffic = "e2b-traffic-access-token: x";
    let seen = body(curl(&[
        &link,
        "-b",
        &cookies,
        "--oauth2-bearer",
        &web.token,
        "-H",
        &api_key,
        "-H",
        traffic,
    ]));
    ["GET / HTTP/1.1", "Cookie: a=1; b=2\n"].into_iter().for_each(|part| has(&seen, part));
    assert!(!seen.to_lowercase().contains("e2b") && !seen.contains("cryobox"), "{seen}");
    has(curl(&[&link, "--oauth2-bearer", "the-apps"]).1, "Authorization: Bearer the-apps");

    let (sibling, other) = (origin(&sandbox.id, 3000), origin(NO_SUCH_ID, 8000));
    for (headers, status) in [
        (&[][..], 200),
        (&[&*format!("Origin: {sibling}")], 200),
        (&[&format!("Origin: {other}")], 403),
        (&["Origin: null"], 403),
        (&["Sec-Fetch-Site: same-site", &format!("Referer: {other}/")], 403),
        (&["Sec-Fetch-Site: cross-site", "Sec-Fetch-Mode: navigate"], 200),
    ] {
        let headers = headers.iter().flat_map(|header| ["-H", header]);
        let arguments: Vec<_> = [&url, "-b", pass].into_iter().chain(headers).collect();
        assert_eq!(curl(&arguments).0, status, "{arguments:?}");
    }
    assert_eq!(web.curl("/metrics", &["-H", &format!("Origin: {url}")]).0, 403);
    has(curl(&[&format!("{url}/metrics"), "--oauth2-bearer", &web.token]).1, "GET /metrics");
}

#[test]
fn a_link_outlives_a_restart_and_ends_with_its_port_or_its_token() {
    let (daemon, sandbox, link) = with_app();
    let web = Web { token: exports(daemon.command(&[]))["E2B_API_KEY"].clone() };
    let exposed = web.call("exposePort", json!({"sandbox_id": sandbox.id, "port": 8000})).unwrap();
    let statuses = || [&link, text(&exposed["preview_url"])].map(|link| curl(&[link]).0);
    daemon.restart(Signal::SIGTERM);
    assert_eq!(statuses(), [200, 200]);
    stdout_of(&mut daemon.command(&["token", "rm", "_uid-0"]));
    assert_eq!(statuses(), [200, 403]);
    let closed = sandbox.call("exposePort", json!({"port": 8000, "close": true}));
    check(&closed, json!({"preview_url": null}));
    assert_eq!(statuses(), [403, 403]);
}

#[test]
fn anyone_reaches_a_sandbox_with_public_traffic_and_hears_of_its_end() {
    let (daemon, sandbox, _) = with_app();
    daemon.signal(Signal::SIGTERM);
    // Only E2B's API sets these.
    let update = "UPDATE sandboxes SET record = json_set(record, '$.public_traffic', json('true'), \
        '$.request_host', 'app.test:${PORT}')";
    let records = rusqlite::Connection::open(daemon.state.join("private/records.db")).unwrap();
    records.execute(update, []).unwrap();
    drop(records);
    daemon.serve();
    let url = origin(&sandbox.id, 8000);
    has(curl(&[&url]).1, "Host: app.test:8000");
    check_error(curl(&[&origin(&sandbox.id, 9)]), 502, "port is not open");
    sandbox.call("killSandbox", json!({}));
    check_error(curl(&[&url]), 502, "The sandbox was not found");
}

#[test]
fn a_preview_streams_both_ways_and_carries_upgrades() {
    let (daemon, sandbox, link) = with_app();
    let file = daemon.scratch().join("big").display().to_string();
    daemon.forget_peak();
    let before = daemon.peak_mb();
    shell(&format!(
        "head -c 100M /dev/urandom >{file}; curl -sf --noproxy '*' -T {file} '{link}' | cmp - {file}"
    ));
    assert!(daemon.peak_mb() < before + 30);
    let many = format!(
        "curl -sZ --parallel-immediate --parallel-max 200 --noproxy '*' '{link}&n=[1-200]' | grep -c 'GET /?n='"
    );
    assert_eq!(shell(&many), "200\n");
    check_error(curl(&[&link.replace("/?", "/garbage?")]), 502, "no HTTP response");

    let mut socket =
        open(&link, "/", "Connection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n", "");
    let mut reply = [0; 4];
    socket.get_mut().write_all(b"ping").and_then(|()| socket.read_exact(&mut reply)).unwrap();
    assert_eq!(&reply, b"ping");
    let mut cut = open(&link, "/stream", "", "first");
    sandbox.hibernate();
    assert!(!socket.read(&mut reply).is_ok_and(|bytes| bytes > 0));
    let mut rest = String::new();
    let _ = cut.read_to_string(&mut rest);
    assert!(!rest.contains("0\r\n\r\n"), "a stream that is cut must not look whole");

    let stream = open(&link, "/stream", "", "first");
    sandbox.write("go", "");
    assert!(stream.lines().any(|line| line.unwrap() == "last"));
}

#[test]
fn a_client_that_hangs_up_lets_the_sandbox_sleep() {
    let daemon = Daemon::configured(&format!("hibernate_after = 1\n{}", Web::CONFIG));
    let sandbox = daemon.sandbox();
    let link = serve_app(&sandbox);
    drop(open(&link, "/stream", "", "first"));
    drop(open(&link, "/", "Connection: Upgrade\r\nUpgrade: websocket\r\n", ""));
    sandbox.write("go", "");
    sandbox.await_state("hibernated");
    assert_eq!(curl(&[&link]).0, 200);
}
