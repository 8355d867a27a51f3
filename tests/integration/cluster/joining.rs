//! A host that joins must hide nothing of the cluster's, and bring back nothing that is revoked.

use nix::sys::signal::Signal;

use crate::support::*;

#[test]
#[ignore = "slow"]
fn a_host_whose_names_clash_is_refused_and_keeps_what_it_has() {
    let cluster = Cluster::prepare(30, [Setup::default(); 3]);
    let run =
        |host: usize, arguments: &[&str]| stdout_of(&mut cluster.hosts[host].command(arguments));
    cluster.join(0);
    cluster.serve(1);
    for host in [0, 1] {
        for name in ["taken", "revoked", &format!("only-{host}")] {
            run(host, &["token", "create", name]);
        }
    }
    run(0, &["token", "rm", "revoked"]);
    cluster.hosts[1].signal(Signal::SIGTERM);
    let alone = std::fs::read(cluster.hosts[1].config()).unwrap();

    cluster.add_settings(1);
    let error = stderr_of(&mut cluster.serve_command(1));
    has(&error, "the token taken");
    has(&error, "the token revoked");
    assert!(!run(0, &["token", "ls"]).contains("only-1"));

    std::fs::write(cluster.hosts[1].config(), alone).unwrap();
    cluster.serve(1);
    run(1, &["token", "rm", "taken"]);
    run(1, &["token", "rm", "revoked"]);
    cluster.hosts[1].signal(Signal::SIGTERM);
    (1..3).for_each(|host| cluster.join(host));
    let listed = run(2, &["token", "ls"]);
    ["only-0", "only-1", "taken"].iter().for_each(|name| has(&listed, name));
}
