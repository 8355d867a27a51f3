//! Ports of a sandbox that are exposed on the host's loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::process::CommandExt;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

/// Starts a server that echoes, and exposes it. Returns the host's port.
fn echo_server(sandbox: &Sandbox, address: &str, port: u16) -> u16 {
    let script = "import socket, sys, threading
def echo(peer):
    with peer:
        while data := peer.recv(65536): peer.sendall(data)
server = socket.create_server((sys.argv[1], int(sys.argv[2])), family=socket.getaddrinfo(sys.argv[1], 0)[0][0])
while True: threading.Thread(target=echo, args=server.accept()[:1]).start()";
    sandbox.write("echo.py", script);
    sandbox.call(
        "runCommand",
        json!({"cmd": format!("python3 echo.py {address} {port}"), "wait_for_port": port}),
    );
    let exposed = sandbox.call("exposePort", json!({"port": port}));
    check(&exposed, json!({"url": format!("http://127.0.0.1:{}", exposed["host_port"])}));
    exposed["host_port"].as_u64().unwrap() as u16
}

fn connect(port: u16) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn echoes(mut stream: &TcpStream) -> bool {
    let mut reply = [0; 4];
    stream.write_all(b"ping").and_then(|()| stream.read_exact(&mut reply)).is_ok()
        && reply == *b"ping"
}

#[test]
fn a_connection_wakes_the_sandbox_at_an_address_that_never_changes() {
    let daemon = Daemon::configured("hibernate_after = 1");
    let sandbox = daemon.sandbox_with(json!({"network": "none"}));
    let ports = [echo_server(&sandbox, "127.0.0.1", 8000), echo_server(&sandbox, "::1", 8001)];
    for port in ports {
        sandbox.await_state("hibernated");
        assert!(echoes(&connect(port)));
    }
    let held = connect(ports[0]);
    assert!(echoes(&held));
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert!(echoes(&held), "an open connection keeps it running");
    sandbox.hibernate();
    assert!(!echoes(&held));

    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        daemon.restart(signal);
        check(&sandbox.call("exposePort", json!({"port": 8000})), json!({"host_port": ports[0]}));
        assert!(ports.into_iter().all(|port| echoes(&connect(port))));
    }
    check(&sandbox.describe()["ports"][1], json!({"port": 8001, "host_port": ports[1]}));

    let held = connect(ports[0]);
    assert!(echoes(&held));
    check(
        &sandbox.call("exposePort", json!({"port": 8000, "close": true})),
        json!({"host_port": null}),
    );
    assert!(!echoes(&held));
    sandbox.call("killSandbox", json!({}));
    eventually("nothing listens", || {
        ports.iter().all(|&port| TcpStream::connect(("127.0.0.1", port)).is_err())
    });
}

#[test]
fn bulk_data_a_half_close_and_a_websocket_pass() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    let stream = connect(echo_server(&sandbox, "0.0.0.0", 8000));
    let (sent, mut received): (Vec<u8>, _) =
        ((0..20 << 20).map(|n| (n % 251) as u8).collect(), Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&sent).and_then(|()| stream.shutdown(Shutdown::Write)));
        (&stream).read_to_end(&mut received).unwrap();
    });
    assert!(sent == received);

    let server = r#"node -e 'require("http").createServer().on("upgrade", (_, socket) => {
        socket.write("HTTP/1.1 101 Switching Protocols\r\n\r\n"); socket.pipe(socket) }).listen(8001, "localhost")'"#;
    sandbox.call("runCommand", json!({"cmd": server, "wait_for_port": 8001}));
    let mut stream = connect(
        sandbox.call("exposePort", json!({"port": 8001}))["host_port"].as_u64().unwrap() as u16,
    );
    stream
        .write_all(
            b"GET / HTTP/1.1\r\nHost: localhost\r\nOrigin: http://localhost\r\n\
              Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
        )
        .unwrap();
    let mut head = [0; 36];
    stream.read_exact(&mut head).unwrap();
    assert!(head.starts_with(b"HTTP/1.1 101") && echoes(&stream));

    let nothing = sandbox.call("exposePort", json!({"port": 8002}))["host_port"].as_u64().unwrap();
    assert!(!echoes(&connect(nothing as u16)));
}

#[test]
fn only_the_owner_and_root_may_connect_unless_the_operator_opens_it() {
    const OWNER: u32 = 61001;
    let config = "socket_group = '61001'\n[network]\nallow_private = ['127.0.0.0/8']\n";
    let daemon = Daemon::configured(config);
    let sandbox = Sandbox::create(
        Client::stdio(daemon.command_as(OWNER, OWNER, &["mcp"])).initialized(),
        json!({}),
    );
    let port = echo_server(&sandbox, "127.0.0.1", 8000);
    let may = |uid| {
        let script = format!(
            "import socket; s = socket.create_connection(('127.0.0.1', {port})); s.send(b'x'); assert s.recv(1)"
        );
        let mut python = daemon.program("/usr/bin/python3");
        python
            .args(["-c", &script])
            .uid(uid)
            .gid(uid)
            .current_dir("/")
            .output()
            .unwrap()
            .status
            .success()
    };
    assert_eq!([0, OWNER, OWNER + 1].map(may), [true, true, false]);

    // Through the daemon, any sandbox would pass for root.
    let fetch =
        json!({"file_list": [{"save_path": "f", "file": format!("http://localhost:{port}/")}]});
    has(
        daemon.sandbox().refused("writeSandboxFiles", fetch, "forbidden"),
        "cryobox itself listens",
    );

    daemon.reconfigure(&format!("{config}expose_to = 'everyone'"));
    sandbox.describe();
    assert!(may(OWNER + 1));
}
