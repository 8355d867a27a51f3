use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;

use crate::support::*;

fn allow_many_files() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
}

fn first_line(stream: impl Read) -> String {
    BufReader::new(stream).lines().next().map(Result::unwrap).unwrap_or_default()
}

#[test]
fn a_user_with_too_many_connections_is_told_so_and_another_is_not() {
    allow_many_files();
    let daemon = Daemon::configured("socket_group = '61000'");
    let connect = |socket| UnixStream::connect(daemon.state.join(socket)).unwrap();
    let held =
        ["cryobox.sock", "control.sock"].map(|it| Vec::from_iter((0..2048).map(|_| connect(it))));
    has(first_line(connect("cryobox.sock")), "you have 2048 connections");
    has(stderr_of(&mut daemon.command(&["ls"])), "you have 2048 connections");
    stdout_of(&mut daemon.command_as(61001, 61000, &["ls"]));
    drop(held);
    eventually("there is room again", || daemon.cli(&["ls"]).status.success());
}

#[test]
fn a_users_messages_have_so_much_room_and_short_ones_always_fit() {
    let daemon = Daemon::start();
    let sandbox = Sandbox::create(daemon.socket().initialized(), json!({"image": "base"}));
    let begin = |_| {
        let mut stream = UnixStream::connect(daemon.state.join("cryobox.sock")).unwrap();
        (0..85).for_each(|_| stream.write_all(&[b' '; 1 << 20]).unwrap());
        stream
    };
    let unfinished: Vec<_> = (0..6).map(begin).collect();
    for (arguments, refusal) in [
        (json!({"cmd": ":", "stdin": "a".repeat(8 << 20)}), "unavailable: your requests"),
        (json!({"cmd": "printf %4000000s", "max_output_bytes": 4 << 20}), "its answer was dropped"),
    ] {
        let reply = sandbox.client.reply(sandbox.start("runCommand", arguments));
        has(text(&reply["error"]["message"]), refusal);
    }
    assert_eq!(sandbox.output("echo short"), "short\n");
    assert!(daemon.peak_mb() < 512 + 150, "the daemon took {} MiB", daemon.peak_mb());
    drop(unfinished);
}

#[test]
#[ignore = "slow"]
fn http_refuses_a_crowd_a_long_head_a_greedy_token_and_silence() {
    allow_many_files();
    let daemon = Daemon::configured(Web::CONFIG);
    let (web, other) = (Web::new(&daemon, "greedy"), Web::new(&daemon, "other"));
    assert_eq!(web.curl("/metrics", &["-H", &format!("A: {}", "a".repeat(100 << 10))]).0, 431);

    let id = web.call("createSandbox", json!({"image": "base"})).unwrap()["sandbox_id"].take();
    let idle = host::descriptors(daemon.pid());
    let flood = json!({"language": "bash", "code": "printf %4000000s", "image": "base", "max_output_bytes": 4 << 20});
    let flood = Web::request("directRunCode", flood);
    let _deaf = other.begin("POST /mcp", flood.len(), &flood);
    // These count 10, 32 and 470.
    let mut unfinished = vec![
        web.begin("POST /mcp", 10 << 20, &" ".repeat(9 << 20)),
        web.begin(&format!("PUT /sandboxes/{}/files?path=f", text(&id)), 9, ""),
    ];
    eventually("the upload has begun", || {
        web.call("listSandboxes", json!({})).unwrap()["sandboxes"][0]["state"] == "running"
    });
    unfinished.extend((0..470).map(|_| web.begin("POST /mcp", 9, "{")));
    eventually("the token has had its share", || {
        // A probe counts too, and may have taken the place of the last.
        unfinished.extend((unfinished.len() < 475).then(|| web.begin("POST /mcp", 9, "{")));
        web.curl("/mcp", &["-d", "{}"]).0 == 429
    });
    other.call("listSandboxes", json!({})).unwrap();

    let connect = || TcpStream::connect(&URL["http://".len()..]).unwrap();
    let silent: Vec<_> = (0..4096).map(|_| connect()).collect();
    has(first_line(connect()), "503");
    // After 30 seconds.
    has(first_line(&unfinished[0]), "400");
    silent[0].set_read_timeout(Some(PATIENCE)).unwrap();
    assert!(["", "HTTP/1.1 408 Request Timeout"].contains(&&*first_line(&silent[0])));
    drop((unfinished, silent));
    eventually("the connections have gone", || host::descriptors(daemon.pid()) <= idle);
    web.call("listSandboxes", json!({})).unwrap();
    assert!(daemon.peak_mb() < 300, "the daemon took {} MiB", daemon.peak_mb());
}

#[test]
#[ignore = "slow"]
fn fetches_are_few_and_follow_neither_a_long_trail_nor_a_silent_server() {
    let (daemon, _host) = TestHost::start("[limits]\ndownload_mb = 2");
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let upload = |url: &str| json!({"file_list": [{"save_path": "f", "file": url}]});
    let trail = |length| {
        upload(&format!("http://a.test{}/hello", "/redirect/http://a.test".repeat(length)))
    };
    sandbox.call("writeSandboxFiles", trail(10));
    has(sandbox.refused("writeSandboxFiles", trail(11), "unavailable"), "redirects");

    has(
        sandbox.refused("writeSandboxFiles", upload("http://a.test/mib/3"), "limit_exceeded"),
        "2 MiB",
    );

    let calls: Vec<_> =
        (0..65).map(|_| sandbox.start("writeSandboxFiles", upload("http://a.test:9/"))).collect();
    let errors: String =
        calls.into_iter().map(|call| sandbox.client.outcome(call).unwrap_err()).collect();
    assert_eq!(
        ["fetching 64 URLs", "30 s to answer"].map(|it| errors.matches(it).count()),
        [1, 64]
    );
}

#[test]
fn a_sandbox_exposes_so_many_ports_and_each_has_so_many_connections() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let ports: Vec<_> =
        (8000..8032).map(|port| sandbox.call("exposePort", json!({"port": port}))).collect();
    has(sandbox.refused("exposePort", json!({"port": 80}), "limit_exceeded"), "32 ports");

    let server =
        "import socket; held = []; server = socket.create_server((\"\", 8000), backlog=200)
while True: held.append(server.accept()[0]); held[-1].send(b\"%d\\n\" % len(held))";
    sandbox.call(
        "runCommand",
        json!({"cmd": format!("python3 -Sc '{server}'"), "wait_for_port": 8000}),
    );
    let connect = || {
        TcpStream::connect(("127.0.0.1", ports[0]["host_port"].as_u64().unwrap() as u16)).unwrap()
    };
    let mut held: Vec<_> = (0..128).map(|_| connect()).inspect(|it| drop(first_line(it))).collect();
    let waiting = connect();
    waiting.set_read_timeout(Some(std::time::Duration::from_secs(1))).unwrap();
    assert!((&waiting).read(&mut [0]).is_err());
    let reset = libc::linger { l_onoff: 1, l_linger: 0 };
    nix::sys::socket::setsockopt(&held.pop().unwrap(), nix::sys::socket::sockopt::Linger, &reset)
        .unwrap();
    waiting.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(first_line(&waiting), "129");
    sandbox.call("killSandbox", json!({}));
}

#[test]
fn the_hosts_last_free_port_is_found_and_the_next_is_refused() {
    allow_many_files();
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let others = (20_000..32_000).filter(|&port| port != 25_000);
    let _taken: Vec<_> =
        others.map(|port| TcpListener::bind(("127.0.0.1", port)).unwrap()).collect();
    check(&sandbox.call("exposePort", json!({"port": 80})), json!({"host_port": 25_000}));
    has(sandbox.refused("exposePort", json!({"port": 81}), "unavailable"), "no port free");
}
