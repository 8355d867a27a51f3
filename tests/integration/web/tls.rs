//! HTTPS, from the daemon's own authority and from the operator's files.

use std::fs;
use std::process::Command;

use super::serve_app;
use crate::support::*;

/// Every name leads to the listener.
const RESOLVE: [&str; 2] = ["--connect-to", "::127.0.0.1:8750"];

#[test]
fn a_domain_gets_https_from_an_authority_that_can_vouch_for_nothing_else() {
    let daemon = Daemon::configured(&format!("{}domain = 'box.test'", Web::CONFIG));
    let variables = exports(daemon.command(&[]));
    let names = ["E2B_API_KEY", "E2B_DOMAIN", "NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"];
    assert!(variables.keys().eq(names), "{variables:?}");
    assert_eq!(variables["E2B_DOMAIN"], "box.test:8750");
    let bundle = &variables["SSL_CERT_FILE"];
    assert!(fs::read_to_string(bundle).unwrap().matches("BEGIN CERT").count() > 1);
    let authority =
        shell(&format!("openssl x509 -noout -text -in {:?}", daemon.state.join("ca.pem")));
    ["Name Constraints: critical", "DNS:box.test", "IP:0.0.0.0/0"]
        .into_iter()
        .for_each(|it| has(&authority, it));

    let https = |more: &[&str]| curl(&[&RESOLVE, &["--cacert", bundle][..], more].concat());
    for url in ["https://api.box.test:8750/metrics", "https://box.test/metrics"] {
        assert_eq!(https(&[url, "--oauth2-bearer", &variables["E2B_API_KEY"]]).0, 200);
    }
    assert_eq!(https(&["https://other.box.test/metrics"]).0, 403);
    assert_eq!(curl(&[&format!("{URL}/healthz")]).0, 200);

    let sandbox = daemon.sandbox();
    let (link, host) = (serve_app(&sandbox), format!("8000-{}.box.test:8750", sandbox.id));
    let seen = https(&[&link, "-H", &format!("Origin: https://{host}")]).1;
    let forwarded = format!("X-Forwarded-Host: {host}");
    ["Host: localhost:8000", "Origin: http://localhost:8000", &forwarded]
        .into_iter()
        .for_each(|it| has(&seen, it));
    has(https(&[&link, "-H", "Origin: https://a.test"]).1, "Origin: https://a.test");
    has(https(&[&link.replace("/?", "/redirect?")]).1, &format!("location: https://{host}/to"));
    let cookie = https(&[&link, "-H", "Accept: text/html"]).1;
    ["set-cookie: __Host-", "; Secure"].into_iter().for_each(|it| has(&cookie, it));

    let before = fs::read(daemon.state.join("ca.pem")).unwrap();
    daemon.reconfigure(&format!(
        "{}domain = 'box.test'\npublic_url = 'https://api.box.test'",
        Web::CONFIG
    ));
    assert_eq!(fs::read(daemon.state.join("ca.pem")).unwrap(), before);
    assert_eq!(exports(daemon.command(&[]))["E2B_DOMAIN"], "box.test");
    let proxied = link.replace("https:", "http:").replace(":8750", "");
    let redirected = curl(&[RESOLVE[0], RESOLVE[1], &proxied, "-H", "Accept: text/html"]).1;
    has(redirected, &format!("location: https://8000-{}.box.test/\r\n", sandbox.id));
}

#[test]
fn certificate_files_are_reloaded_and_other_machines_must_use_them() {
    let daemon = Daemon::start();
    let folder = daemon.scratch().display().to_string();
    shell(&format!(
        "cd {folder}; ip address add 203.0.113.5/32 dev lo
        for name in old new; do
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name \
                -addext subjectAltName=IP:203.0.113.5 -keyout $name.key -out $name.pem
        done
        cp old.pem cert; cp old.key key"
    ));
    let files = format!("tls_certificate = '{folder}/cert'\ntls_key = '{folder}/key'");
    daemon.reconfigure(&format!("[http]\nlisten = '0.0.0.0:8750'\n{files}"));
    let token = Web::new(&daemon, "alice").token;
    let has_certificate = |name: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-sf", "--noproxy", "*", "--cacert", &format!("{folder}/{name}.pem")]);
        curl.args(["--oauth2-bearer", &token, "https://203.0.113.5:8750/metrics"]);
        curl.output().unwrap().status.success()
    };
    assert!(has_certificate("old") && !has_certificate("new"));
    has(curl(&["http://203.0.113.5:8750/healthz"]).1, "must use https://");

    shell(&format!("cd {folder}; cp new.pem cert"));
    eventually("half a renewal is noticed", || {
        assert!(has_certificate("old"));
        daemon.log().contains("keeping the old certificate")
    });
    shell(&format!("cd {folder}; cp new.key key"));
    eventually("the new certificate is served", || has_certificate("new"));
}

#[test]
fn a_bad_tls_setting_is_named() {
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    for (setting, error) in [
        ("domain = 'https://box.test'", "line 3: http.domain must be"),
        ("domain = 'localhost'", "with a dot"),
        ("tls_key = '/key'", "needs tls_certificate"),
        ("tls_key = '/no/key'\ntls_certificate = '/no/cert'", "cannot serve TLS with \"/no/cert\""),
    ] {
        fs::write(daemon.config(), format!("{}{setting}", Web::CONFIG)).unwrap();
        has(stderr_of(&mut daemon.command(&["serve"])), error);
    }
}
