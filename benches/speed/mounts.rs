//! What mounts and secrets cost.

use serde_json::{Value, json};

use crate::support::{ApiHost, Client, Daemon, Sandbox, TestHost, check, text};
use crate::table::{Table, time};

const TOKEN: &str = "sk-live-7f3a9c1e5b2d4068";
const SOURCES: &str = include_str!("disks.sh");
const REQUESTS: &str = "import os, requests, time
session = requests.Session()
session.headers['Authorization'] = 'Bearer ' + os.environ['TOKEN']
def one():
    began = time.perf_counter()
    assert session.get('https://a.test:8443/hello').ok
    return time.perf_counter() - began";

pub fn mounts(table: &mut Table) {
    let daemon = Daemon::warm("autosave = false");
    let (folder, mut command) = (daemon.scratch(), daemon.command(&["mcp", "--share-rw"]));
    command.arg(&folder);
    let client = Client::stdio(command).initialized();
    let mounts = json!([format!("{}:/work", folder.display())]);
    let first_result = |mounts: &Value| {
        daemon.await_still(3);
        let took = time(|| {
            client.call("createSandbox", json!({"sandbox_name": "new", "mounts": mounts}));
            client.call("runCode", json!({"sandbox_id": "new", "code": "1"}))
        });
        client.call("killSandbox", json!({"sandbox_id": "new"}));
        took
    };
    let work = ("`createSandbox` with a mount, and a first Python result", 20);
    table.measure(work, [("Without a mount", None)], || {
        (first_result(&mounts), [first_result(&json!([]))])
    });

    let sandbox = Sandbox::create(client, json!({"image": "full", "mounts": mounts}));
    let run = |cwd: &str, cmd: &str| {
        let run = sandbox.call("runCommand", json!({"cmd": cmd, "cwd": cwd, "wait": 110}));
        check(&run, json!({"status": "ok"}));
    };
    run("~", SOURCES);
    run("~", "cp -a repository tests /work; git -C /work/repository status");
    for (work, cmd) in [
        ("`git status`", "git -C repository status"),
        ("A pytest run", "python3 -m pytest -q tests"),
    ] {
        table.measure(
            (&format!("{work} in a mount"), 20),
            [("On the sandbox's disk", None)],
            || (time(|| run("/work", cmd)), [time(|| run("~", cmd))]),
        );
    }
}

pub fn secrets(table: &mut Table) {
    let (daemon, host) = TestHost::start("");
    let _api = ApiHost::start(&host, TOKEN);
    assert!(daemon.set_secret("TOKEN --host a.test:8443", TOKEN).status.success());
    let sandboxes = [json!({"secrets": ["TOKEN"]}), json!({"envs": {"TOKEN": TOKEN}})];
    let sandboxes = sandboxes.map(|arguments| daemon.sandbox_with(arguments));
    sandboxes.iter().for_each(|it| check(&it.python(REQUESTS), json!({"status": "ok"})));
    let work = ("An HTTPS request with a secret, on a kept connection", 40);
    table.measure(work, [("With the token in envs", Some(1.5))], || {
        let [with, without] = sandboxes.each_ref().map(|sandbox| {
            let median = sandbox.python("sorted(one() for _ in range(21))[10]");
            std::time::Duration::from_secs_f64(text(&median["value"]).parse().unwrap())
        });
        (with, [without])
    });
}
