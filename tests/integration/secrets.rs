//! Secrets that code can use and cannot read.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

const VALUE: &str = "sk-live-7f3a9c1e5b2d4068";
const API: &str = "https://a.test:8443";
const CURL: &str = r#"curl -sS -H "Authorization: Bearer $TOKEN""#;

/// Guests have the operator's authority too, so only a trust store without it proves ours.
const ONLY_OURS: &str = "openssl s_client -connect a.test:8443 </dev/null 2>&1 | grep ^issuer";

fn set(daemon: &Daemon, arguments: &str, value: &str) {
    let output = daemon.set_secret(arguments, value);
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn common_clients_use_a_secret_unchanged() {
    let (daemon, host) = TestHost::start("");
    let _api = ApiHost::start(&host, VALUE);
    set(&daemon, "TOKEN --host a.test:8443", &format!("\u{feff}{VALUE}\r\n"));
    // The image has no httpx.
    let packages = stdout_of(
        std::process::Command::new(installed("venv/bin/python"))
            .args(["-c", "import site; print(site.getsitepackages()[0], end='')"]),
    );
    let create =
        ["create", "full", "--secret", "TOKEN", "--mount", &format!("{packages}:/packages:ro")];
    let id = stdout_of(&mut daemon.command(&create)).trim().into();
    let sandbox = Sandbox { client: daemon.client(), id };
    has(sandbox.output(ONLY_OURS), "cryobox gateway");
    sandbox.write("Get.java", JAVA);
    let login = "https://user:$TOKEN@a.test:8443";
    let python = format!(
        "import os; h = {{'Authorization': 'Bearer ' + os.environ['TOKEN']}}; u = '{API}/hello'"
    );
    let node = "const headers = {authorization: `Bearer ${process.env.TOKEN}`}";
    for (command, expected) in [
        (format!("{CURL} {API}/version {API}/version"), "2.0\n2.0\n"),
        (format!("{CURL} --http1.1 {API}/version {API}/version"), "1.1\n1.1\n"),
        (format!("head -c 5000000 /dev/zero | {CURL} -T - {API}/count"), "5000000\n"),
        (format!("{CURL} -N {API}/events -m 3 2>&- | head -1"), "data: first\n"),
        (format!("git clone -q {login}/git/.git repo && cat repo/greeting"), "from git\n"),
        (format!("pip install -q -i {login}/pip greeter && python3 -m greeter"), "from pip\n"),
        (
            format!(
                "npm install --silent --no-audit --registry {API}/npm \
                 --//a.test:8443/:_authToken=$TOKEN greeter && node -r greeter -e ''"
            ),
            "from npm\n",
        ),
        (
            format!(
                "python3 -c \"{python}; import requests; print(requests.get(u, headers=h).text)\""
            ),
            "hello\n\n",
        ),
        (
            format!(
                "PYTHONPATH=/packages python3 -c \"{python}; import httpx; print(httpx.get(u, headers=h).text)\""
            ),
            "hello\n\n",
        ),
        (
            format!(
                "node -e '{node}; fetch(\"{API}/hello\", {{headers}}).then(r => r.text()).then(console.log)'"
            ),
            "hello\n\n",
        ),
        (
            format!(
                "node -e '{node}; const s = new WebSocket(\"wss://a.test:8443\", {{headers}}); \
                 s.onopen = () => s.send(1); s.onmessage = m => console.log(m.data)'"
            ),
            "true Bearer ************************\n",
        ),
        ("java Get.java".into(), "2.0\n"),
    ] {
        let run = sandbox.call("runCommand", json!({"cmd": command, "wait": 110}));
        check(&run, json!({"status": "ok", "stdout": expected}));
    }
}

const JAVA: &str = r#"import java.net.URI; import java.net.http.*;
class Get { public static void main(String[] arguments) throws Exception {
  var request = HttpRequest.newBuilder(URI.create("https://a.test:8443/version"))
      .header("Authorization", "Bearer " + System.getenv("TOKEN")).build();
  System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
} }"#;

#[test]
fn a_secret_goes_only_to_its_hosts_and_never_comes_back() {
    let (daemon, host) = TestHost::start("");
    let _api = ApiHost::start(&host, VALUE);
    set(&daemon, "TOKEN --host a.test:8443 a.test:8080 x.wild.test:8443", VALUE);
    let sandbox = daemon.sandbox_with(json!({"image": "base", "secrets": ["TOKEN"]}));
    let (stars, mut results) = ("*".repeat(VALUE.len()), String::new());
    let mut curl = |arguments: &str| {
        let run = sandbox.command(&format!("{CURL} {arguments}"));
        results += &run.to_string();
        format!("{}{}", text(&run["stdout"]), run["notes"])
    };
    for version in ["--http1.1", "--http2"] {
        assert_eq!(curl(&format!("{version} -i {API}/echo")).matches(&stars).count(), 2);
        has(curl(&format!("{version} --compressed {API}/gzip")), &stars);
        has(curl(&format!("{version} --compressed {API}/br")), "cannot be checked");
        has(curl(&format!("{version} -H 'Host: twin.test' {API}/echo")), "another Host");
        has(curl(&format!("{version} -X TRACE {API}/echo")), "TRACE");
    }
    has(curl(&format!("--location-trusted {API}/redirect")), "unauthorized");
    // Another name at the same address, no TLS, and a certificate for another name.
    has(curl("https://twin.test:8443/echo"), "unauthorized");
    has(curl("http://a.test:8080/echo"), "unauthorized");
    has(curl("-k https://x.wild.test:8443/echo"), "could not verify");
    has(sandbox.output(&format!("curl -sS -u me:$TOKEN {API}/echo")), "****************");
    let stranger = daemon
        .sandbox_with(json!({"image": "base", "envs": {"TOKEN": sandbox.output("printf $TOKEN")}}));
    has(stranger.output(&format!("{CURL} {API}/echo")), "unauthorized");
    for line in host.log().lines().filter(|line| line.ends_with(VALUE)) {
        assert!(line.starts_with("api a.test:8443 "), "{line}");
    }

    // A new value holds from the next request, also on a connection that is open.
    let twice = format!(
        "mkfifo go; {CURL} --http1.1 -o one {API}/hello -o go {API}/hello -o two {API}/hello"
    );
    let job = sandbox.call("runCommand", json!({"cmd": twice, "background": true}));
    eventually("two requests have come", || host.log().matches(" hello ").count() == 2);
    set(&daemon, "TOKEN --allow-http", "the-second-value");
    ApiHost::want(&host, "the-second-value");
    sandbox.output("cat go");
    check(&sandbox.on_job("readJob", &job, json!({})), json!({"status": "ok"}));
    assert_eq!(
        sandbox.output(&format!("cat two; {CURL} http://a.test:8080/hello")),
        "hello\nhello\n"
    );
    has(
        sandbox.output(&format!("{CURL} -H 'Host: a.test' http://b.test:8080/hello")),
        "unauthorized",
    );
    set(&daemon, "TOKEN", VALUE);
    ApiHost::want(&host, VALUE);

    daemon.restart(Signal::SIGTERM);
    let copy = daemon.sandbox_with(json!({"from_snapshot": sandbox.snapshot()}));
    has(copy.output(&format!("{CURL} {API}/echo | tee kept")), &stars);
    copy.hibernate();
    let export = daemon.scratch().join("export");
    stdout_of(daemon.command(&["export", &copy.id]).arg(&export));
    let imported = stdout_of(daemon.command(&["import"]).arg(&export));
    let imported = Sandbox { client: daemon.client(), id: imported.trim().into() };
    has(imported.output(&format!("{CURL} {API}/echo")), "unauthorized");

    // The import has unpacked all that the export holds.
    let (state, sentry) =
        (daemon.state.display(), daemon.sentry(&daemon.instance(&imported.id)).unwrap());
    let search = format!(
        "cd {state}; grep -rlF {VALUE} *.log private/checkpoints private/records.db* private/secrets; \
         for file in /proc/{sentry}/fd/*; do case $(readlink $file) in *memfd*|*filestore*) \
         grep -cF {VALUE} $file || :;; esac; done"
    );
    let found = shell(&search);
    let found: Vec<_> = found.lines().filter(|line| *line != "0").collect();
    assert!(matches!(found[..], [only] if only.starts_with("private/secrets/")), "{found:?}");
    assert!(!results.contains(VALUE) && !copy.describe().to_string().contains(VALUE));
    let audit = fs::read_to_string(daemon.state.join("audit.log")).unwrap();
    has(audit, &format!(r#""secret use","sandbox":"{}","subject":"TOKEN a.test""#, copy.id));

    stdout_of(&mut daemon.command(&["secret", "rm", "TOKEN"]));
    has(copy.output(&format!("{CURL} {API}/echo")), "unauthorized");
}

#[test]
fn a_value_does_not_come_back_in_ranges_in_a_transfer_coding_or_once_it_is_replaced() {
    let (daemon, host) = TestHost::start("");
    let _api = ApiHost::start(&host, VALUE);
    set(&daemon, "TOKEN --host a.test:8443", VALUE);
    let sandbox = daemon.sandbox_with(json!({"image": "base", "secrets": ["TOKEN"]}));
    let curl = |arguments: &str| sandbox.output(&format!("{CURL} --http1.1 {arguments}"));
    let asking = "-r 0-9 -H 'If-Range: x' -H 'Request-Range: bytes=0-9' -H 'TE: gzip, trailers'";
    assert_eq!(curl(&format!("{asking} {API}/asked")), "te=trailers\n");
    assert_eq!(curl(&format!("-H 'TE: gzip' {API}/asked")), "\n");
    assert_eq!(sandbox.output(&format!("curl -sS -r 0-9 {API}/asked")), "range=bytes=0-9\n");
    has(curl(&format!("--raw {API}/coded")), "cannot be checked");

    let masked = format!("{}\n", "*".repeat(VALUE.len()));
    set(&daemon, "TOKEN", "the-second-value");
    assert_eq!(curl(&format!("{API}/stored")), masked);
    stdout_of(&mut daemon.command(&["secret", "rm", "TOKEN"]));
    assert_eq!(curl(&format!("{API}/stored")), masked);
}

#[test]
fn secrets_belong_to_their_owner_and_a_bad_one_is_refused() {
    let daemon = Daemon::configured(Web::CONFIG);
    for (arguments, value, cause) in [
        ("A --host a.test", "short", "fewer than 8"),
        ("A --host a.test", "two lines\nof text", "several lines"),
        ("A", VALUE, "at least one host"),
        ("1-A --host a.test", VALUE, "variable"),
        ("A --host a.test/path", VALUE, "not a host"),
    ] {
        let error = String::from_utf8(daemon.set_secret(arguments, value).stderr).unwrap();
        assert!(error.contains(cause) && !error.contains(value), "{error}");
    }
    let utf16: Vec<u8> =
        format!("\u{feff}{VALUE}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(daemon.set_secret("MINE --host a.test", utf16).status.success());
    has(stdout_of(&mut daemon.command(&["secret", "ls"])), "MINE  a.test");

    let web = Web::new(&daemon, "ci");
    let create = |name| web.call("createSandbox", json!({"image": "base", "secrets": [name]}));
    has(create("MINE").unwrap_err(), "no secret");
    assert_eq!(web.curl("/secrets/HERS?host=b.test&host=*.c.test", &["-XPUT", "-d", VALUE]).0, 200);
    let (_, listed) = web.curl("/secrets", &[]);
    assert!(
        listed.contains(r#"["b.test","*.c.test"]"#)
            && !listed.contains("MINE")
            && !listed.contains(VALUE)
    );
    check(&create("HERS").unwrap(), json!({"secrets": ["HERS"]}));
    assert_eq!(
        ["MINE", "HERS"].map(|name| web.curl(&format!("/secrets/{name}"), &["-XDELETE"]).0),
        [404, 200]
    );
    assert_eq!(curl(&[&format!("{URL}/secrets")]).0, 401);
}

#[test]
fn an_injected_header_reaches_only_its_host_and_its_secret_never_comes_back() {
    let (daemon, host) = TestHost::start(Web::CONFIG);
    let (_api, web) = (ApiHost::start(&host, VALUE), Web::new(&daemon, "ci"));
    let e2b = |method: &str, route: &str, body: serde_json::Value| {
        let (key, body) = (format!("X-API-Key: {}", web.token), body.to_string());
        let (status, reply) =
            curl(&[&format!("{URL}{route}"), "-X", method, "-H", &key, "-d", &body]);
        assert!(status < 300, "{reply}");
        serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap_or(json!({}))
    };
    let rules = |value: &str| {
        let rule =
            json!([{"transform": {"headers": {"Authorization": format!("Bearer {value}")}}}]);
        json!({"rules": {"a.test:8443": rule, "a.test:8080": rule}})
    };
    let get = |sandbox: &serde_json::Value, url: &str| {
        let cmd = format!("curl -sS -H 'Authorization: Bearer own' {url}");
        let run = web.call("runCommand", json!({"sandbox_id": sandbox["sandboxID"], "cmd": cmd}));
        run.unwrap().to_string()
    };
    let (echo, masked) = (&format!("{API}/echo"), &format!("Bearer {}", "*".repeat(VALUE.len())));
    let network = rules("${e2b.secrets.api-key}");
    e2b("POST", "/secrets", json!({"name": "api-key", "value": VALUE}));
    let first = e2b("POST", "/sandboxes", json!({"templateID": "base", "network": network}));
    has(get(&first, echo), masked);
    has(get(&first, "https://twin.test:8443/echo"), "unauthorized");
    has(get(&first, "http://a.test:8080/echo"), "unauthorized");

    let second = e2b("POST", "/sandboxes", json!({"templateID": "base"}));
    let route = format!("/sandboxes/{}/network", text(&second["sandboxID"]));
    has(get(&second, echo), "unauthorized");
    e2b("PUT", &route, rules(VALUE));
    has(get(&second, echo), VALUE);
    e2b("PUT", &route, json!({}));
    has(get(&second, echo), "unauthorized");

    daemon.restart(Signal::SIGKILL);
    has(get(&first, echo), masked);
    e2b("DELETE", "/secrets/api-key", json!({}));
    has(get(&first, echo), "Authorization was not sent");

    // A secret that names its hosts goes to no other, whatever a rule says.
    assert!(web.curl("/secrets/BOUND?host=b.test:8443", &["-X", "PUT", "-d", VALUE]).0 < 300);
    e2b("PUT", &route, rules("${e2b.secrets.BOUND}"));
    has(get(&second, echo), "Authorization was not sent");

    // Nor does a rule give the sandbox the secret's placeholder.
    assert!(web.curl("/secrets/RULED?host=a.test:8443", &["-X", "PUT", "-d", VALUE]).0 < 300);
    let rule = json!([{"transform": {"headers": {"X-Other": "${e2b.secrets.RULED}"}}}]);
    e2b("PUT", &route, json!({"rules": {"a.test:8443": rule}}));
    let cmd =
        format!("curl -sS -H 'Authorization: Bearer cryobox-secret-RULED-placeholder' {echo}");
    let run = web.call("runCommand", json!({"sandbox_id": second["sandboxID"], "cmd": cmd}));
    has(run.unwrap().to_string(), "unauthorized");
}
