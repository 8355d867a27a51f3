//! The console: its screens in Chromium, and who may use its routes.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn every_screen_of_the_console_works_and_keeps_hostile_text_as_text() {
    let (daemon, _host) =
        TestHost::with(Setup { on_demand: true, own_images: true, ..Setup::default() });
    daemon.link_image("python");
    // Playwright needs a newer Node than Debian's.
    let mut node = daemon.program(shared_root("full").join("opt/node/bin/node"));
    node.arg(source("tests/clients/console/main.mjs"));
    has(
        stdout_of(node.env("CRYOBOX", CRYOBOX).env("HOME", daemon.scratch())),
        "every screen works",
    );
    let audit = std::fs::read_to_string(daemon.state.join("audit.log")).unwrap();
    ["console.sandbox.kill", "console.terminal"].into_iter().for_each(|action| has(&audit, action));
    assert!(!audit.contains("sleep 1000") && !audit.contains("hunter2"));
}

/// The status, and the body's last line.
fn post(key: &str, route: &str, body: Value, more: &[&str]) -> (u16, Value) {
    let (url, body) = (format!("{URL}/console/api/{route}"), body.to_string());
    let (status, response) = curl(&[&["--oauth2-bearer", key, "-d", &body, &url], more].concat());
    (status, response.trim().lines().last().unwrap().parse().unwrap())
}

fn sign_in(credential: Value) -> String {
    text(&post("none", "sign-in", credential, &[]).1["key"]).into()
}

fn code_of(command: &mut Command) -> Value {
    json!({"code": stdout_of(command).trim().split_once("/console/#code=").unwrap().1})
}

#[test]
fn an_idle_server_hibernates_and_stays_so_while_the_console_and_logs_look_at_it() {
    let daemon = Daemon::configured("hibernate_after = 0.5");
    let (key, sandbox) = (sign_in(code_of(&mut daemon.command(&["console"]))), daemon.sandbox());
    let mut logs =
        daemon.command(&["logs", "-f", &sandbox.id]).stdout(Stdio::null()).spawn().unwrap();
    let screen = json!({"screen": "sandbox", "id": sandbox.id}).to_string();
    let stream = Web { token: key }.begin("POST /console/api/live", screen.len(), &screen);
    let mut frames = BufReader::new(stream).lines().map(Result::unwrap);
    let server = "echo serving; python3 -m http.server 8000";
    sandbox.call("runCommand", json!({"cmd": server, "wait_for_port": 8000}));
    let began = Instant::now();
    for part in [r#""start":"serving\n"#, r#""state":"hibernated""#] {
        frames.find(|frame| frame.contains(part) || began.elapsed() > PATIENCE);
    }
    assert!(began.elapsed() < PATIENCE);
    stdout_of(&mut daemon.command(&["top", &sandbox.id]));
    check(&sandbox.describe(), json!({"state": "hibernated"}));
    sandbox.call("killSandbox", json!({}));
    assert!(logs.wait().unwrap().success());
}

#[test]
fn the_console_shows_an_owner_only_their_own_and_refuses_forged_requests() {
    let daemon = Daemon::configured("socket_group = '61000'");
    let sandbox = daemon.sandbox();
    let code = code_of(&mut daemon.command(&["console"]));
    let admin = sign_in(code.clone());
    assert_eq!(post("none", "sign-in", code, &[]).0, 401);
    assert_eq!(post("none", "sign-in", json!({"token": "e2b_00"}), &[]).0, 401);
    let (search, kill) = (
        json!({"action": "search", "search": {}}),
        json!({"action": "kill", "sandbox": sandbox.id}),
    );
    assert_eq!(post(&admin, "action", search.clone(), &[]), (200, json!([sandbox.id])));

    let page = curl(&["-L", &format!("{URL}/console")]).1;
    ["default-src 'none'; script-src 'self';", "frame-ancestors 'none'"]
        .into_iter()
        .for_each(|it| has(&page, it));
    assert!(!page.contains("unsafe-") && !page.to_lowercase().contains("set-cookie"));
    assert_eq!(curl(&[&format!("{URL}/console/../mod.rs")]).0, 404);
    for header in ["Origin: http://127.0.0.1:9", "Sec-Fetch-Site: same-site"] {
        assert_eq!(post(&admin, "action", kill.clone(), &["-H", header]).0, 403, "{header}");
    }

    // Root's key for E2B's API is root's, and yet no administrator.
    let variables = exports(daemon.command(&[]));
    let as_program = sign_in(json!({"token": variables["E2B_API_KEY"]}));
    let member = sign_in(code_of(&mut daemon.command_as(4242, 61000, &["console"])));
    let token = Web::new(&daemon, "team.a").token;
    let stranger = sign_in(json!({"token": token}));
    let refusal = |key: &str, route, body| post(key, route, body, &[]).1["error"]["code"].clone();
    for key in [&as_program, &member, &stranger] {
        assert_eq!(refusal(key, "live", json!({"screen": "host"})), "forbidden");
        assert_eq!(refusal(key, "action", json!({"action": "doctor"})), "forbidden");
        assert_eq!(
            refusal(key, "action", json!({"action": "create_token", "name": "x"})),
            "forbidden"
        );
        assert_eq!(post(&key.replace(".owner.", ".admin."), "action", search.clone(), &[]).0, 401);
    }
    for key in [&member, &stranger] {
        assert_eq!(post(key, "action", search.clone(), &[]), (200, json!([])));
        let size = json!({"rows": 9, "columns": 80});
        for (route, body) in [
            ("action", kill.clone()),
            ("action", json!({"action": "picture", "sandbox": sandbox.id, "name": "job-0.0"})),
            ("live", json!({"screen": "sandbox", "id": sandbox.id})),
            ("terminal", json!({"sandbox": sandbox.id, "size": size})),
            ("download", json!({"sandbox": sandbox.id, "path": "/etc/passwd"})),
            (&format!("upload?sandbox={}&path=x", sandbox.id), json!("")),
        ] {
            assert_eq!(post(key, route, body, &[]).1["error"]["code"], "not_found", "{route}");
        }
    }
    // A token is not a session key, and a key is good for nothing but the console.
    assert_eq!(post(&token, "action", search.clone(), &[]).0, 401);
    assert_eq!(Web { token: admin.clone() }.curl("/metrics", &[]).0, 401);

    let picture =
        json!({"action": "picture", "sandbox": sandbox.id, "name": "../../../records.db"});
    assert_eq!(refusal(&admin, "action", picture), "not_found");
    for host in ["*.com", "0.0.0.0/0"] {
        let allow = json!({"action": "allow_host", "sandbox": sandbox.id, "host": host});
        assert_eq!(refusal(&admin, "action", allow), "invalid_argument");
    }
    stdout_of(&mut daemon.command(&["token", "rm", "_uid-0"]));
    assert_eq!(post(&admin, "action", search, &[]).0, 401);
}
