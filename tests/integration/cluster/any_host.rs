//! Any host answers any request, and a single host brings along what it had.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::moving;
use crate::support::*;

const SECRET: &str = "a-value-for-nobody-to-read";

#[test]
fn hosts_join_answer_for_one_another_and_hand_their_sandboxes_over() {
    let setup = Setup { config: "default_image = 'busybox'", ..Setup::default() };
    let cluster = Cluster::prepare(60, [setup; 3]);
    let [a, b, c] = &cluster.hosts[..] else { unreachable!() };

    cluster.serve(0);
    a.build_busybox();
    has(stderr_of(&mut a.command(&["host", "ls"])), "in no cluster");
    let id = &cluster.counter(0, json!({"sandbox_name": "old"}));
    cluster.add(0, id, 1);
    cluster.call(0, "createSnapshot", json!({"sandbox_id": id, "name": "early"}));
    let token = &Web::new(a, "alice").token;
    let mut set = a.command(&["secret", "set", "KEY", "--host", "example.com"]);
    let mut set = set.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    set.stdin.take().unwrap().write_all(SECRET.as_bytes()).unwrap();
    assert!(set.wait().unwrap().success());
    a.signal(Signal::SIGTERM);
    (0..3).for_each(|host| cluster.join(host));

    assert_eq!(cluster.states(1), ["ready"; 3]);
    assert_eq!([cluster.add(1, "old", 1), cluster.add(2, id, 1)], [2, 3]);
    assert_eq!(cluster.holder(2, id), 0);
    has(stdout_of(&mut c.command(&["secret", "ls"])), "KEY");
    has(stdout_of(&mut b.command(&["image", "ls"])), "busybox");
    let dump = cluster.database.dump();
    assert!(!dump.contains(SECRET) && !dump.contains(&hex::encode(SECRET)));

    let sums = || [0, 1, 2].map(|host| cluster.add(host, id, 0));
    assert_eq!(
        [sums(), cluster.database.while_stopped(sums)],
        [[3; 3]; 2],
        "a call needs no query"
    );
    copies_spread(&cluster);
    commands_cross_hosts(&cluster, id);
    http_crosses_hosts(&cluster, token);
    moving::drain_and_stop(&cluster, id);
}

fn copies_spread(cluster: &Cluster) {
    let is_shared =
        || cluster.call(1, "listSnapshots", json!({}))["snapshots"][0]["name"] == "early";
    eventually("the snapshot has come along", is_shared);
    let order = json!({"from_snapshot": "early", "count": 3, "metadata": {"kind": "copy"}});
    let made = cluster.call(1, "createSandbox", order);
    let ids: Vec<_> = made["sandbox_ids"].as_array().unwrap().iter().map(text).collect();
    assert!(ids.iter().all(|id| cluster.add(2, id, 10) == 11));
    let holders: Vec<_> = ids.iter().map(|id| cluster.holder(0, id)).collect();
    assert!(holders.iter().any(|host| *host != holders[0]), "{holders:?}");
    let killed = cluster.call(2, "killSandbox", json!({"metadata": {"kind": "copy"}}));
    assert_eq!(killed["killed"].as_array().unwrap().len(), 3);
    has(cluster.try_call(0, "runCommand", super::adding(ids[0], 1)).unwrap_err(), "ended: ");
    let again = cluster.call(2, "createSandbox", json!({"sandbox_name": "old", "reuse": true}));
    check(&again, json!({"created": false, "host": "a"}));
}

/// The sandbox is on the first host, and the user is on the second.
fn commands_cross_hosts(cluster: &Cluster, id: &str) {
    let b = &cluster.hosts[1];
    let (folder, run) = (b.scratch(), |arguments: &[&str]| {
        stdout_of(b.command(arguments).current_dir(b.scratch()))
    });
    let content: Vec<u8> = (0..3_000_000u32).map(|it| (it % 251) as u8).collect();
    fs::write(folder.join("sent"), &content).unwrap();
    run(&["cp", "sent", "old:/tmp/file"]);
    run(&["cp", "old:/tmp/file", "back"]);
    assert!(fs::read(folder.join("back")).unwrap() == content);
    let mut exec = b.command(&["exec", "-i", "old", "wc", "-c"]);
    assert_eq!(
        stdout_of(exec.stdin(fs::File::open(folder.join("sent")).unwrap())).trim(),
        "3000000"
    );
    assert_eq!(b.cli(&["exec", "old", "sh", "-c", "exit 7"]).status.code(), Some(7));
    has(run(&["logs", "old"]), "/dev/shm/sum");
    has(run(&["ls"]), "HOST");
    has(run(&["doctor"]), "the bucket and 2 other hosts");

    let file =
        json!({"file": format!("file://{}/sent", folder.display()), "save_path": "/tmp/shared"});
    let written = json!({"sandbox_id": id, "file_list": [file]}).to_string();
    run(&["call", "writeSandboxFiles", &written, "--share", "."]);
    let asked = json!({"sandbox_id": id, "path": "/tmp/shared"});
    let download = cluster.call(1, "downloadSandboxFiles", asked)["files"][0].take();
    assert!(text(&download["host_path"]).starts_with(b.state.to_str().unwrap()), "{download}");
    assert!(fs::read(text(&download["host_path"])).unwrap() == content);

    let again = json!({"file": download["host_path"], "save_path": "/tmp/again"});
    cluster.call(1, "writeSandboxFiles", json!({"sandbox_id": id, "file_list": [again]}));
    cluster.output(1, id, "cmp /tmp/again /tmp/file");

    let events = Following::start(b, &["events", "-f", "type=job"]);
    eventually("an event comes from the other host", || {
        cluster.add(0, id, 0);
        events.1.try_recv().is_ok_and(|line| line.contains(id))
    });
    run(&["image", "commit", "old", "committed"]);
    has(stdout_of(&mut cluster.hosts[2].command(&["image", "ls"])), "committed");
}

fn websocket_echoes(host: usize, headers: &str) {
    let mut socket = TcpStream::connect((Cluster::address(host), 8750)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket";
    write!(socket, "GET / HTTP/1.1\r\n{headers}\r\n{upgrade}\r\n\r\n").unwrap();
    let mut lines = BufReader::new(socket.try_clone().unwrap()).lines().map(Result::unwrap);
    has(lines.next().unwrap(), " 101 ");
    lines.find(String::is_empty).unwrap();
    socket.write_all(b"ping\n").unwrap();
    assert_eq!(lines.next().unwrap(), "ping");
}

fn http_crosses_hosts(cluster: &Cluster, token: &str) {
    let request = |host: usize, route: &str, more: &[&str]| {
        let (status, response) =
            curl(&[&[&*format!("{}{route}", Cluster::url(host))], more].concat());
        (status, response.split_once("\r\n\r\n").unwrap().1.to_owned())
    };
    let json = |(status, body): (u16, String)| {
        assert!(status < 300, "{status} {body}");
        serde_json::from_str::<Value>(&body).unwrap()
    };
    let (bearer, key) = (&format!("Authorization: Bearer {token}"), &format!("X-API-Key: {token}"));
    let tool = |host, name: &str, arguments| {
        let body = Web::request(name, arguments);
        let mut reply =
            json(request(host, "/mcp", &[&Web::POST[..], &["-H", bearer, "-d", &body]].concat()));
        assert_ne!(reply["result"]["isError"], true, "{reply}");
        reply["result"]["structuredContent"].take()
    };

    let made = json(request(
        1,
        "/sandboxes",
        &[
            "-H",
            key,
            "--json",
            r#"{"templateID": "busybox", "network": {"allowPublicTraffic": false}}"#,
        ],
    ));
    let id = text(&made["sandboxID"]);
    let described = tool(0, "listSandboxes", json!({"sandbox_id": id}));
    let holder = (0..3).find(|&it| described["sandboxes"][0]["host"] == Cluster::name(it)).unwrap();
    let (near, far) = ((holder + 1) % 3, (holder + 2) % 3);
    has(cluster.try_call(near, "runCommand", super::adding(id, 1)).unwrap_err(), "not_found: ");

    json(request(
        near,
        &format!("/sandboxes/{id}/files?path=/srv/index.html"),
        &["-H", bearer, "-X", "PUT", "-d", "hello"],
    ));
    let (sandbox, access) = (
        format!("E2b-Sandbox-Id: {id}"),
        format!("X-Access-Token: {}", text(&made["envdAccessToken"])),
    );
    let read = |access: &str| {
        request(
            far,
            "/files?path=/srv/index.html",
            &["-H", &sandbox, "-H", "E2b-Sandbox-Port: 49983", "-H", access],
        )
    };
    assert_eq!((read(&access), read("X-Access-Token: alice.00").0), ((200, "hello".into()), 401));
    assert_eq!(
        request(
            far,
            &format!("/sandboxes/{id}/timeout"),
            &["-H", key, "--json", r#"{"timeout": 900}"#]
        )
        .0,
        204
    );
    assert_eq!(json(request(near, "/v2/sandboxes", &["-H", key]))[0]["sandboxID"], id);

    let download =
        tool(near, "downloadSandboxFiles", json!({"sandbox_id": id, "path": "/srv/index.html"}));
    let route = text(&download["files"][0]["url"]).strip_prefix(&Cluster::url(near)).unwrap();
    assert_eq!(request(far, route, &[]), (200, "hello".into()));

    tool(far, "runCommand", json!({"sandbox_id": id, "cmd": "httpd -p 8000 -h /srv"}));
    let name = format!("Host: 8000-{id}.localhost");
    assert_eq!(request(near, "/", &["-H", &name, "-H", bearer]), (200, "hello".into()));
    assert_eq!(request(near, "/", &["-H", &name]).0, 403);

    let echo = r#"printf 'HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n'"#;
    let echo = format!("while read -r line && [ ${{#line}} -gt 1 ]; do :; done; {echo}; cat");
    let files = json!([{"content": echo, "save_path": "/srv/echo"}]);
    tool(far, "writeSandboxFiles", json!({"sandbox_id": id, "file_list": files}));
    let listen = "nc -ll -p 8001 -e sh /srv/echo >/dev/null 2>&1 & until nc 127.0.0.1 8001 </dev/null; do sleep 0.1; done";
    tool(far, "runCommand", json!({"sandbox_id": id, "cmd": listen}));
    websocket_echoes(near, &format!("Host: 8001-{id}.localhost\r\n{bearer}"));

    let session = json(request(
        near,
        "/console/api/sign-in",
        &["--json", &json!({"token": token}).to_string()],
    ));
    let session = format!("Authorization: Bearer {}", text(&session["key"]));
    let console = |host, route: &str, body: Value| {
        json(request(
            host,
            &format!("/console/api/{route}"),
            &["-H", &session, "--json", &body.to_string()],
        ))
    };
    let place = json!({"sandbox": id, "path": "/srv/index.html"});
    check(
        &console(far, "action", merged(place.clone(), json!({"action": "view_file"}))),
        json!({"text": "hello"}),
    );
    let code = console(near, "download", place);
    assert_eq!(
        request(far, &format!("/console/api/download/{}", text(&code)), &[]),
        (200, "hello".into())
    );
    assert_eq!(console(far, "action", json!({"action": "search", "search": {}})), json!([id]));

    stdout_of(&mut cluster.hosts[far].command(&["token", "rm", "--kill", "alice"]));
    assert!((0..3).all(|host| request(host, "/v2/sandboxes", &["-H", key]).0 == 401));
    eventually("its sandbox has gone", || {
        cluster.hosts[holder].traces().iter().all(|it| !it.contains(id))
    });
}
