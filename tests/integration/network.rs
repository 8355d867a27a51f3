//! What sandboxes can reach, and what they cannot.

use std::net::TcpListener;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

/// Holds a connection to the echo server in `held`, and gives `ask(held)` to try it.
const HOLD: &str = "import socket
def ask(connection):
    try:
        connection.sendall(b'*'); return connection.recv(1) == b'*'
    except ConnectionError:
        return False
held = socket.create_connection(('a.test', 7), timeout=30); held.recv(6)";

/// Asserts that curl fails without a timeout, and returns the run's notes.
#[track_caller]
fn blocked(sandbox: &Sandbox, curl: &str) -> String {
    let run = sandbox.command(&format!("curl -fsSL -m 40 {curl}"));
    assert!(run["status"] == "failed" && run["exit_code"] != 28, "{run}");
    run["notes"].to_string()
}

#[track_caller]
fn reaches(sandbox: &Sandbox, url: &str) {
    let run = sandbox.command(&format!("curl -fsSL {url}/hello"));
    check(&run, json!({"stdout": "hello\n", "notes": null}));
}

fn upload(url: &str) -> Value {
    json!({"file_list": [{"save_path": "f", "file": url}]})
}

#[test]
#[ignore = "slow"]
fn every_kind_of_client_reaches_an_allowed_host_and_installs_from_it() {
    let mirrors = "envs = { PIP_INDEX_URL = 'https://a.test/pip', npm_config_registry = 'https://a.test/npm/' }
        files = { '/etc/apt/sources.list' = 'FOLDER/sources.list' }";
    let (daemon, _host) = TestHost::start(mirrors);
    let sandbox = daemon.sandbox_with(json!({"image": "full", "allow_hosts": ["a.test"]}));
    check(&sandbox.command("env | grep -i proxy"), json!({"stdout": ""}));
    reaches(&sandbox, "https://a.test");
    let java = "import java.net.*; import java.net.http.*;
        HttpClient.newHttpClient().send(HttpRequest.newBuilder(URI.create(\"http://a.test/hello\")).build(), HttpResponse.BodyHandlers.ofString()).body()";
    for (language, code) in [
        ("python", "import urllib.request; urllib.request.urlopen('https://a.test/hello').read()"),
        (
            "python",
            "import socket; s = socket.create_connection(('a.test', 7)); s.sendall(b'hello'); s.shutdown(1); assert (said := s.makefile().read()).endswith('bye\\n'); said",
        ),
        ("js", "await (await fetch('https://a.test/hello')).text()"),
        ("java", java),
    ] {
        let run = sandbox.cell(language, code);
        check(&run, json!({"status": "ok", "notes": null}));
        has(text(&run["value"]), "hello");
    }
    for (cmd, said) in [
        ("pip install -q greeter && python3 -m greeter", "from pip"),
        ("npm install greeter && node -r greeter -e 0", "from npm"),
        ("apt-get update && apt-get install -y greeter && cat /usr/share/greeter", "from apt"),
        ("git clone https://a.test/git/.git g && cat g/greeting", "from git"),
    ] {
        has(sandbox.output(cmd), said);
    }
}

#[test]
fn a_list_is_enforced_by_name_address_port_and_what_the_client_asks_for() {
    let (daemon, host) = TestHost::start("");
    let rules = ["https://a.test/some/path", "*.wild.test:80", "private.test"];
    let sandbox = daemon.sandbox_with(json!({"allow_hosts": rules}));
    let listed = json!({"network": "allowlist", "allow_hosts": ["a.test", "*.wild.test:80", "private.test"]});
    check(&sandbox.describe(), listed);
    reaches(&sandbox, "http://a.test");
    reaches(&sandbox, "http://x.wild.test");
    assert_eq!(blocked(&sandbox, "a.test/status/403"), "null");
    for (curl, named) in [
        ("b.test/hello", "b.test: it is not in allow_hosts"),
        ("secret.example/", "secret.example"),
        ("203.0.113.11/hello", "203.0.113.11:80"),
        ("x.wild.test:7", "x.wild.test:7"),
        ("-H 'Host: twin.test' a.test/fronted", "twin.test"),
        ("--resolve twin.test:443:203.0.113.10 https://twin.test/fronted", "twin.test"),
        ("a.test/kept -: -fsS -H 'Host: twin.test' a.test/fronted", "twin.test"),
        ("--resolve a.test:80:203.0.113.11 a.test/fronted", "203.0.113.11:80"),
        ("private.test/hello", "private.test: it is not a public address"),
        ("a.test/redirect/http://198.51.100.10/hello", "198.51.100.10:80"),
    ] {
        has(blocked(&sandbox, curl), named);
    }
    has(blocked(&sandbox, "a.test:81"), "could not connect to a.test:81: connection refused");
    let udp = "import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.settimeout(30); s.connect(('a.test', 123)); s.send(b'x'); s.recv(1)";
    has(text(&sandbox.python(udp)["error"]), "ConnectionRefusedError");

    sandbox.command("getent hosts unknown.wild.test");
    let log = host.log();
    assert!(
        log.contains("unknown") && !log.contains("secret") && !log.contains("fronted"),
        "{log}"
    );
    for hosts in [json!(["a.test/path"]), json!(["*"])] {
        sandbox.refused("updateSandbox", json!({"allow_hosts": hosts}), "invalid_argument");
    }
    sandbox.refused("updateSandbox", json!({"allow_hosts": vec!["a.test"; 257]}), "limit_exceeded");
    sandbox.call("updateSandbox", json!({"allow_hosts": []}));
    blocked(&sandbox, "a.test/hello");
}

#[test]
fn public_is_the_default_and_reaches_neither_a_private_host_nor_this_one() {
    let (daemon, _host) = TestHost::start("");
    let own = TcpListener::bind("203.0.113.1:8000").unwrap();
    own.set_nonblocking(true).unwrap();
    let sandbox = daemon.sandbox();
    check(&sandbox.describe(), json!({"network": "public"}));
    reaches(&sandbox, "https://b.test");
    for url in ["private.test", "198.51.100.10", "own.test:8000", "203.0.113.1:8000"] {
        has(blocked(&sandbox, url), "not a public address");
    }
    assert!(own.accept().is_err());

    let direct = |network| {
        let run = json!({"language": "bash", "code": "curl -s a.test/hello", "network": network});
        sandbox.client.call("directRunCode", run)["status"].take()
    };
    assert_eq!([direct("public"), direct("none")], ["ok", "failed"]);
}

#[test]
fn a_change_of_policy_cuts_what_it_forbids_and_lasts() {
    let (daemon, host) = TestHost::start("");
    let sandbox = daemon.sandbox();
    sandbox.python(HOLD);
    sandbox.call("updateSandbox", json!({"allow_hosts": "a.test:7"}));
    check(&sandbox.python("ask(held)"), json!({"value": "True"}));
    check(&sandbox.call("updateSandbox", json!({"network": "none"})), json!({"network": "none"}));
    eventually("the server has seen the end", || host.log().contains("echo closed"));
    check(&sandbox.python("ask(held)"), json!({"value": "False"}));

    let copy = daemon.sandbox_with(json!({"from_snapshot": sandbox.snapshot()}));
    sandbox.hibernate();
    daemon.restart(Signal::SIGKILL);
    for sandbox in [&sandbox, &copy] {
        has(blocked(sandbox, "a.test/hello"), "network is \\\"none\\\"");
        blocked(sandbox, "203.0.113.10/hello");
    }
    sandbox.call("updateSandbox", json!({"network": "public"}));
    reaches(&sandbox, "http://a.test");
}

#[test]
fn the_network_comes_through_hibernation_a_fork_and_a_crash_and_the_host_is_untouched() {
    let (daemon, _host) = TestHost::start("");
    let host_network =
        || shell("ip -br link; ip -br address; ip route show table all; ip rule; nft list ruleset");
    let before = host_network();
    let sandbox = daemon.sandbox_with(json!({"allow_hosts": ["a.test"]}));
    let recovers = |sandbox: &Sandbox| {
        check(&sandbox.python("ask(held)"), json!({"value": "False"}));
        // By an address that it had from an earlier gateway.
        reaches(sandbox, "http://203.0.113.10");
        reaches(sandbox, "https://a.test");
        blocked(sandbox, "b.test/hello");
        sandbox.python(HOLD);
        assert_eq!(host_network(), before);
    };
    sandbox.python(HOLD);
    sandbox.hibernate();
    // One that only reads must hear of it too.
    has(text(&sandbox.python("held.recv(1)")["error"]), "Connection");
    recovers(&sandbox);
    recovers(&daemon.sandbox_with(json!({"from_snapshot": sandbox.snapshot()})));
    reaches(&sandbox, "https://a.test");
    daemon.signal(Signal::SIGKILL);
    assert_eq!(host_network(), before);
    daemon.serve();
    recovers(&sandbox);
}

#[test]
fn the_operators_ceiling_binds_every_caller_and_sandboxes_that_exist() {
    let (daemon, _host) = TestHost::start("ceiling = 'allowlist'\nallow_hosts = ['a.test']");
    let (default, wider) =
        (daemon.sandbox(), daemon.sandbox_with(json!({"allow_hosts": ["*.test"]})));
    default.client.refused("createSandbox", json!({"network": "public"}), "forbidden");
    wider.refused("updateSandbox", json!({"network": "public"}), "forbidden");
    for sandbox in [&default, &wider] {
        reaches(sandbox, "http://a.test");
        has(blocked(sandbox, "b.test/hello"), "operator");
    }

    daemon.reconfigure("[network]\nceiling = 'none'\nallow_private = ['203.0.113.8/29']");
    has(blocked(&default, "a.test/hello"), "operator");
    let unlinked = daemon.sandbox_with(json!({"image": "base"}));
    assert_eq!(unlinked.output("ip -o link | cut -d' ' -f2"), "lo:\n");
    daemon.reconfigure("");
    unlinked.refused("updateSandbox", json!({"network": "public"}), "conflict");
    let copy = unlinked.client.call("createSandbox", json!({"from_snapshot": unlinked.snapshot()}));
    check(&copy, json!({"network": "none"}));
}

#[test]
fn a_sandboxs_connections_are_bounded_and_a_neighbours_are_its_own() {
    let (daemon, _host) = TestHost::start("");
    let sandbox = daemon.sandbox();
    let flood = "import socket
def opens():
    try:
        held.append(socket.create_connection(('203.0.113.10', 7))); return held[-1].recv(1) == b'r'
    except ConnectionError:
        return False
held = []; sum(opens() for _ in range(520))";
    let run = sandbox.python(flood);
    check(&run, json!({"value": "512"}));
    has(run["notes"].to_string(), "may have 512");
    reaches(&daemon.sandbox(), "http://a.test");
    sandbox.python("held.clear()");
    eventually("there is room again", || sandbox.python("opens()")["value"] == "True");
}

#[test]
fn a_url_is_fetched_under_the_policy_and_a_failure_leaves_the_old_file() {
    let (daemon, host) = TestHost::start("");
    let sandbox =
        daemon.sandbox_with(json!({"allow_hosts": ["a.test", "private.test"], "disk_mb": 64}));
    let written = sandbox.call("writeSandboxFiles", upload("http://a.test/mib/20"));
    check(&written["files"][0], json!({"size": 20 << 20}));
    has(sandbox.output("sha256sum f"), text(&written["files"][0]["sha256"]));
    let into_folder =
        json!({"file_list": [{"save_path": "/tmp", "file": "https://a.test/hello?x=1"}]});
    check(
        &sandbox.call("writeSandboxFiles", into_folder)["files"][0],
        json!({"path": "/tmp/hello"}),
    );
    sandbox.call("writeSandboxFiles", upload("http://a.test/redirect/https://a.test/hello"));

    for (url, code) in [
        ("http://b.test/denied", "forbidden"),
        ("http://a.test/redirect/http://b.test/denied", "forbidden"),
        ("http://a.test/redirect/http://private.test/denied", "forbidden"),
        ("http://a.test/redirect/http://198.51.100.10/denied", "forbidden"),
        ("http://a.test/redirect/file:///etc/passwd", "unavailable"),
        ("http://a.test/status/404", "not_found"),
        ("http://a.test/status/500", "unavailable"),
        ("http://a.test/short", "unavailable"),
        ("http://a.test/mib/100", "limit_exceeded"),
        ("http://", "invalid_argument"),
    ] {
        sandbox.refused("writeSandboxFiles", upload(url), code);
        eventually("only the old file is there", || sandbox.output("ls -A; cat f") == "f\nhello\n");
    }
    assert!(!host.log().contains(" /denied"));
}

#[test]
fn what_a_run_has_sent_arrives_although_its_sandbox_pauses_or_ends() {
    let (daemon, host) = TestHost::start("");
    let sandbox = daemon.sandbox();
    sandbox.output("head -c 9000000 /dev/zero >/dev/tcp/a.test/9");
    let once = json!({"language": "bash", "code": "head -c 8000000 /dev/zero >/dev/tcp/a.test/9"});
    sandbox.client.call("directRunCode", once);
    for size in ["9000000", "8000000"] {
        eventually("all of it has arrived", || host.log().contains(size));
    }
}

#[test]
fn a_deny_list_wins_cuts_what_it_forbids_and_lasts() {
    let (daemon, _host) = TestHost::start("deny_hosts = ['*.wild.test']");
    let sandbox = daemon.sandbox_with(json!({"deny_hosts": ["twin.test", "b.test:443"]}));
    reaches(&sandbox, "https://a.test");
    reaches(&sandbox, "http://b.test");
    for curl in ["twin.test", "https://b.test", "--connect-to ::a.test: https://twin.test"] {
        has(blocked(&sandbox, curl), "it is in deny_hosts");
    }
    has(blocked(&sandbox, "x.wild.test"), "operator");
    sandbox.refused("writeSandboxFiles", upload("https://b.test/hello"), "forbidden");

    let before = sandbox.snapshot();
    sandbox.python(HOLD);
    sandbox.call("updateSandbox", json!({"deny_hosts": ["a.test"], "allow_hosts": ["*.test"]}));
    check(&sandbox.python("ask(held)"), json!({"value": "False"}));
    sandbox.call("restoreSnapshot", json!({"snapshot_id": before}));
    daemon.restart(Signal::SIGTERM);
    let copy = daemon.sandbox_with(json!({"from_snapshot": sandbox.snapshot()}));
    for sandbox in [&sandbox, &copy] {
        check(&sandbox.describe(), json!({"deny_hosts": ["a.test"]}));
        has(blocked(sandbox, "a.test"), "it is in deny_hosts");
    }
    sandbox.call("updateSandbox", json!({"deny_hosts": []}));
    reaches(&sandbox, "http://a.test");
}
