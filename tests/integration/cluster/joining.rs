//! What keeps a host from joining.

use std::fs;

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
    let alone = fs::read(cluster.hosts[1].config()).unwrap();

    cluster.add_settings(1);
    let error = stderr_of(&mut cluster.serve_command(1));
    has(&error, "the token taken");
    has(&error, "the token revoked");
    assert!(!run(0, &["token", "ls"]).contains("only-1"));

    fs::write(cluster.hosts[1].config(), alone).unwrap();
    cluster.serve(1);
    run(1, &["token", "rm", "taken"]);
    run(1, &["token", "rm", "revoked"]);
    cluster.hosts[1].signal(Signal::SIGTERM);
    (1..3).for_each(|host| cluster.join(host));
    let listed = run(2, &["token", "ls"]);
    ["only-0", "only-1", "taken"].iter().for_each(|name| has(&listed, name));
}

#[test]
#[ignore = "slow"]
fn a_database_whose_certificate_is_to_be_checked_must_show_that_one() {
    let cluster = Cluster::prepare(30, [Setup::default(); 3]);
    let data = cluster.database.query("SHOW data_directory");
    for name in ["server", "other"] {
        shell(&format!(
            "cd {data}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
                -keyout {name}.key -out {name}.crt -subj /CN=database -addext basicConstraints=CA:FALSE \
                -addext subjectAltName=IP:192.0.2.100 2>&1; chown --reference . {name}.key"
        ));
    }
    for (host, name) in ["server", "other"].into_iter().enumerate() {
        cluster.add_settings(host);
        let (path, url) = (cluster.hosts[host].config(), Cluster::database_url());
        let checked = format!("{url}?sslrootcert={data}/{name}.crt");
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(&url, &checked)).unwrap();
    }
    has(stderr_of(&mut cluster.serve_command(0)), "does not support TLS");

    cluster.database.query("ALTER SYSTEM SET ssl = on");
    cluster.database.query("SELECT pg_reload_conf(), pg_sleep(1)");
    has(stderr_of(&mut cluster.serve_command(1)), "certificate");
    cluster.serve(0);
    let secured = "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
        WHERE application_name = 'cryobox'";
    assert_eq!(cluster.database.query(secured), "t");

    // All must be able to start when the test cleans up.
    let path = cluster.hosts[1].config();
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("other.crt", "server.crt"))
        .unwrap();
    cluster.join(2);
}
