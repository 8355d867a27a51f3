//! Replacing cryobox, runsc or an image, and opening what other versions have stored.

use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

/// Installs a copy of a program that differs from any other in its last bytes.
fn install(original: &str, at: &Path, mark: &str) {
    let script = r#"from=$(realpath "$(command -v "$1")") && rm -f "$2" && cp "$from" "$2" && echo "$3" >> "$2"
        parts=${from%/*}/gvisor-bin; [ ! -d "$parts" ] || ln -sfn "$parts" "${2%/*}/gvisor-bin""#;
    let status = Command::new("sh").args(["-c", script, "-", original]).arg(at).arg(mark).status();
    assert!(status.unwrap().success());
}

fn runs_from(sandbox: &Sandbox, mark: &str) -> bool {
    let is_gofer = |pid: &i32| host::command_line(*pid).split('\0').any(|word| word == "gofer");
    let gofer = host::members(&sandbox.id).into_iter().find(is_gofer).unwrap();
    fs::read(format!("/proc/{gofer}/exe")).unwrap().ends_with(format!("{mark}\n").as_bytes())
}

#[test]
fn a_sandbox_keeps_the_runsc_that_it_was_born_on() {
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    let runsc = daemon.scratch().join("runsc");
    let serve = || {
        let mut command = daemon.command(&["serve"]);
        command.env("CRYOBOX_RUNSC", &runsc);
        daemon.serve_with(command);
    };
    install(&Daemon::runsc(), &runsc, "first");
    serve();
    let old = daemon.sandbox();
    old.bash("k=7");
    let snapshot = old.snapshot();
    daemon.signal(Signal::SIGTERM);

    install(&Daemon::runsc(), &runsc, "second");
    serve();
    let (new, copy) = (daemon.sandbox(), daemon.sandbox_with(json!({"from_snapshot": snapshot})));
    check(&old.bash("echo $k"), json!({"stdout": "7\n"}));
    assert!(runs_from(&old, "first") && runs_from(&copy, "first") && runs_from(&new, "second"));
    let report = String::from_utf8(daemon.cli(&["doctor"]).stdout).unwrap();
    has(&report, &old.id);
    has(&report, text(&snapshot));
    assert!(!report.contains(&new.id), "{report}");
    daemon.signal(Signal::SIGTERM);

    fs::remove_file(&runsc).unwrap();
    serve();
    check(&copy.bash("echo $k"), json!({"stdout": "7\n"}));
    for sandbox in [&old, &copy] {
        sandbox.call("killSandbox", json!({}));
        assert_eq!(daemon.stored("runscs").len(), 2);
    }
    old.client.call("deleteSnapshot", json!({"snapshot_id": snapshot}));
    assert_eq!(daemon.stored("runscs").len(), 1);
}

#[test]
fn a_replaced_cryobox_adopts_and_wakes_what_the_old_one_made() {
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    let program = daemon.scratch().join("cryobox");
    let serve = |mark| {
        install(CRYOBOX, &program, mark);
        let mut command = daemon.program(&program);
        command.arg("serve");
        daemon.serve_with(command);
    };
    serve("first");
    let (asleep, awake) = (daemon.sandbox(), daemon.sandbox());
    asleep.bash("k=7");
    awake.bash("k=7");
    asleep.hibernate();
    daemon.signal(Signal::SIGKILL);

    serve("second");
    let agent = "tail -n 1 /.cryobox/cryobox | tail -c 6";
    assert_eq!(daemon.sandbox().output(agent), "econd\n");
    awake.hibernate();
    for sandbox in [&asleep, &awake] {
        assert_eq!(daemon.stored("agents").len(), 2);
        check(&sandbox.bash(&format!("echo $k; {agent}")), json!({"stdout": "7\nfirst\n"}));
        sandbox.call("killSandbox", json!({}));
    }
    assert_eq!(daemon.stored("agents").len(), 1);
}

#[test]
fn a_hibernated_sandbox_keeps_its_root_when_the_image_is_rebuilt() {
    let daemon = Daemon::with(Setup { own_images: true, ..Setup::default() });
    let build = |version: &str| {
        fs::write(daemon.scratch().join("version"), version).unwrap();
        let script = r#"tar -C "$1" -c version | "$0" image import tiny -"#;
        let mut command = daemon.program("sh");
        assert!(
            command
                .args(["-c", script, CRYOBOX])
                .arg(daemon.scratch())
                .output()
                .unwrap()
                .status
                .success()
        );
    };
    let version = |sandbox: &Sandbox| {
        sandbox.call("readSandboxFile", json!({"path": "/version"}))["content"].take()
    };
    build("one");
    let old = daemon.sandbox();
    daemon.restart(Signal::SIGTERM);
    build("two");
    daemon.restart(Signal::SIGTERM);
    assert_eq!((version(&old), version(&daemon.sandbox())), (json!("one"), json!("two")));
    assert_eq!(daemon.stored("images/roots").len(), 2);
    old.call("killSandbox", json!({}));
    assert_eq!(daemon.stored("images/roots").len(), 1);
}

#[test]
fn records_of_the_first_format_are_migrated() {
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    let records = rusqlite::Connection::open(daemon.state.join("private/records.db")).unwrap();
    records.execute_batch(include_str!("formats/1.sql")).unwrap();
    drop(records);
    let client = daemon.client();
    let find = |id| client.call("listSandboxes", json!({"sandbox_id": id}))["sandboxes"][0].take();
    let killed = json!({"sandbox_name": "old", "metadata": {"a": "b"}, "memory_mb": 2048, "end_reason": "killed"});
    check(&find("sbx-000000000001"), killed);
    check(&find("sbx-000000000002"), json!({"state": "hibernated"}));
    daemon.sandbox().snapshot();
}

#[test]
fn a_state_folder_of_the_third_format_opens_whole() {
    let setup =
        Setup { on_demand: true, own_images: true, config: Web::CONFIG, ..Setup::default() };
    let daemon = Daemon::with(setup);
    daemon.expect_errors();
    shell(&format!("cd {:?}\n{}", daemon.state, include_str!("formats/3.sh")));
    let records = rusqlite::Connection::open(daemon.state.join("private/records.db")).unwrap();
    records.execute_batch(include_str!("formats/3.sql")).unwrap();
    // A second snapshot has what was the default lifetime, which is long over.
    let second = "INSERT INTO snapshots SELECT 'snap-c00000000000', json_set(record,
        '$.id', 'snap-c00000000000', '$.name', 'default',
        '$.created_at', '2020-01-01T12:00:00.999999999Z', '$.expires_at', '2020-01-08T12:00:00.999999999Z'
    ) FROM snapshots";
    records.execute_batch(second).unwrap();
    drop(records);
    let kept = Sandbox { client: daemon.client(), id: "kept".into() };
    let sandbox = kept.describe();
    check(
        &sandbox,
        json!({"state": "hibernated", "metadata": {"a": "b"}, "allow_hosts": ["*.example.com:443"]}),
    );
    assert_eq!(
        (&sandbox["ports"][0]["port"], &sandbox["jobs"][0]["summary"]),
        (&json!(80), &json!("cat"))
    );
    let snapshots = &kept.client.call("listSnapshots", json!({}))["snapshots"];
    check(&snapshots[0], json!({"name": "saved", "expires_at": 4_102_444_800u64}));
    check(&snapshots[1], json!({"name": "default", "expires_at": null}));
    assert_eq!(Web { token: "example".into() }.curl("/metrics", &[]).0, 200);
    has(curl(&[&format!("{URL}/downloads/4102444800-example/file?by=alice&expires=4102444800&signature=bc6f8abe15bce3779ef06ecc07f96725d10946087990192a01c0257bcb1b4aa5")]).1, "\r\n\r\ndownload\n");
    let fresh = daemon.sandbox_with(json!({"image": "team/tools:1"}));
    check(&fresh.call("readSandboxFile", json!({"path": "file"})), json!({"content": "image\n"}));

    // The checkpoint passes its hash, and gets as far as the runsc that it was born on.
    has(kept.refused("runCommand", json!({"cmd": ":"}), "internal"), "the sandbox's runsc");
    assert_eq!(["checkpoints", "agents", "runscs"].map(|it| daemon.stored(it).len()), [2, 2, 2]);
}

/// `scripts/test.sh --upgrade` has the latest release's program do the first half.
#[test]
fn what_an_earlier_program_has_stored_or_left_running_goes_on() {
    let setup =
        Setup { on_demand: true, own_images: true, config: Web::CONFIG, ..Setup::default() };
    let daemon = Daemon::with(Setup { storage: Some("auto"), ..setup });
    let earlier = |arguments: &[&str]| {
        let mut command =
            daemon.program(std::env::var("CRYOBOX_TEST_EARLIER").unwrap_or(CRYOBOX.into()));
        command.args(arguments);
        command
    };
    daemon.serve_with(earlier(&["serve"]));
    let (root, tarball) = (shared_root("base"), daemon.scratch().join("image.tar"));
    shell(&format!("tar -C {root:?} -cf {tarball:?} ."));
    stdout_of(earlier(&["image", "import", "stored"]).arg(&tarball));
    let token = stdout_of(&mut earlier(&["token", "create", "alice"])).trim().to_owned();
    let [asleep, awake] = [(); 2].map(|()| daemon.sandbox_with(json!({"envs": {"A": "given"}})));
    let work = |sandbox: &Sandbox| {
        sandbox.bash("k=7; echo kept > f");
        sandbox.call("runCommand", json!({"cmd": "cat", "background": true}))
    };
    let (first, second, snapshot) = (work(&asleep), work(&awake), asleep.snapshot());
    asleep.hibernate();
    let earlier_client = Client::stdio(earlier(&["mcp"])).initialized();
    daemon.restart(Signal::SIGKILL);
    let echo = json!({"sandbox_id": awake.id, "cmd": "echo relayed"});
    check(&earlier_client.call("runCommand", echo), json!({"stdout": "relayed\n"}));
    let exec = |arguments: &[&str]| daemon.cli(&[&["exec"], arguments].concat()).status.code();
    assert_eq!(exec(&[&awake.id, "missing"]), Some(127));
    assert_eq!(exec(&["--workdir", "/missing", &awake.id, "true"]), Some(125));
    assert_eq!(Web { token }.curl("/metrics", &[]).0, 200);
    daemon.sandbox_with(json!({"image": "stored"})).output("true");
    check(
        &asleep.client.call("listSnapshots", json!({}))["snapshots"][0],
        json!({"expires_at": null}),
    );
    // One that had no checkpoint gets one, under its own agent.
    awake.output("true");
    awake.await_save();
    host::crash(&awake.id);
    let created = asleep.client.call("createSandbox", json!({"from_snapshot": snapshot}));
    let copy = Sandbox { client: daemon.client(), id: text(&created["sandbox_id"]).into() };
    // The release's guest agent cannot reseed, and the copy must say so.
    let is_refused = created["notes"].to_string().contains("could not be reseeded");
    assert_eq!(is_refused, std::env::var_os("CRYOBOX_TEST_EARLIER").is_some(), "{created}");
    let export = daemon.scratch().join("export");
    stdout_of(daemon.command(&["export", &asleep.id]).arg(&export));
    let id = stdout_of(daemon.command(&["import"]).arg(&export)).trim().into();
    let moved = Sandbox { client: daemon.client(), id };
    for (sandbox, job) in [(&asleep, &first), (&awake, &second), (&copy, &first), (&moved, &first)]
    {
        check(&sandbox.bash("echo $k $(<f)"), json!({"stdout": "7 kept\n"}));
        sandbox.hibernate();
        sandbox.on_job("controlJob", job, json!({"stdin": "fed", "close_stdin": true}));
        check(&sandbox.on_job("readJob", job, json!({})), json!({"stdout": "fed"}));
    }

    // The release's guest agent cannot be observed, so its timeline has what callers have read.
    let job = asleep.call("runCommand", json!({"cmd": "cat", "background": true}));
    let waited = json!({"sandbox_id": asleep.id, "job_id": job["job_id"], "wait_for_output": true});
    asleep.on_job("controlJob", &job, json!({"stdin": "logged", "close_stdin": true}));
    let refusal = asleep.client.outcome(asleep.client.start("readJob", waited)).err();
    assert_eq!(refusal.inspect(|it| has(it, "restart it")).is_some(), is_refused);
    asleep.on_job("readJob", &job, json!({}));
    let logs = || stdout_of(&mut daemon.command(&["logs", &asleep.id]));
    eventually("the job is logged", || logs().contains("$ cat\nlogged\n<== "));
    has(logs(), "\n7 kept\n");

    // A restart brings it up to date, with a guest agent that can reseed.
    check(&asleep.call("updateSandbox", json!({"restart": true})), json!({"notes": null}));
    check(&asleep.bash("echo $k $A $(<f)"), json!({"stdout": "given kept\n"}));
    assert_eq!(daemon.subvolumes().contains(&daemon.instance(&asleep.id)), has_current_runsc());
    let created = asleep.client.call("createSandbox", json!({"from_snapshot": asleep.snapshot()}));
    check(&created, json!({"notes": null}));
}

#[test]
fn records_of_a_newer_format_are_refused_untouched() {
    let daemon = Daemon::start();
    daemon.sandbox();
    daemon.signal(Signal::SIGTERM);
    let records = daemon.state.join("private/records.db");
    rusqlite::Connection::open(&records).unwrap().pragma_update(None, "user_version", 999).unwrap();
    let before = fs::read(&records).unwrap();
    has(daemon.client().refused("listSandboxes", json!({}), "unavailable"), "use a newer cryobox");
    assert!(fs::read(&records).unwrap() == before);
    assert_eq!(daemon.stored("checkpoints").len(), 1);
}
