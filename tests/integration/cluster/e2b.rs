//! The tests of E2B's SDKs, behind a load balancer that gives each connection to the next host.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};

use crate::support::*;

fn balance(listener: TcpListener) {
    for (number, client) in listener.incoming().flatten().enumerate() {
        let server = TcpStream::connect((Cluster::address(number % 3), 8750)).unwrap();
        let back = (server.try_clone().unwrap(), client.try_clone().unwrap());
        for (mut from, mut to) in [(client, server), back] {
            to.set_nodelay(true).unwrap();
            std::thread::spawn(move || {
                (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write))
            });
        }
    }
}

#[test]
#[ignore = "slow"]
fn e2bs_sdks_work_through_any_host() {
    let cluster =
        Cluster::prepare(60, [Setup { config: "default_image = 'python'", ..Setup::default() }; 3]);
    for (host, daemon) in cluster.hosts.iter().enumerate() {
        daemon.link_image("python");
        cluster.join(host);
    }
    // So what comes to this host is always passed on.
    stdout_of(&mut cluster.hosts[0].command(&["host", "drain"]));
    let listener = TcpListener::bind("127.0.0.1:8750").unwrap();
    std::thread::spawn(move || balance(listener));
    let e2b = E2b::of(&cluster.hosts[0]);
    let mut python = e2b.python("newest");
    python.args(["-m", "pytest", "--basetemp"]).arg(e2b.daemon.scratch().join("pytest"));
    let files = [
        "basics",
        "files",
        "processes",
        "interpreter",
        "lifecycle",
        "secrets",
        "volumes",
        "templates",
    ];
    python.args(files.map(|name| source(&format!("tests/clients/e2b/test_{name}.py"))));
    python.env("IN_CLUSTER", "1");
    println!("{}", stdout_of(&mut python).lines().last().unwrap());
    e2b.check_no_sandbox_is_left();
}
