//! Saves, copies and rollbacks of a sandbox that has mounts.

use super::*;

/// Holds files in every way that there is.
const HOLD: &str = "import ctypes, mmap, os
os.chdir('/p/work')
log, kept = open('/p/log', 'a', buffering=1), open('/p/kept')
gone, data = open('/p/deep/er/gone'), open('/ro/data')
mapped = mmap.mmap(os.open('/p/mapped', os.O_RDONLY), 0, prot=mmap.PROT_READ)
libc = ctypes.CDLL(None)
assert libc.inotify_add_watch(libc.inotify_init(), b'/p/watched', 2) > 0
x = 42";

#[test]
fn it_wakes_and_is_copied_whatever_has_become_of_the_hosts_files() {
    let daemon = Daemon::warm("");
    on_host(
        &daemon,
        "mkdir -p ro p/work p/watched p/deep/er; echo 1 | tee ro/data p/kept p/mapped p/deep/er/gone; chown -R 61001 p ro",
    );
    let arguments = merged(mounting(&daemon, &["p:/p", "ro:/ro:ro"]), json!({"image": "python"}));
    let sandbox = Sandbox::create(sharing(&daemon, "--share-rw"), arguments);
    check(&sandbox.python(HOLD), json!({"status": "ok"}));
    // gVisor still knows it by its old name.
    on_host(&daemon, "mv p/watched p/renamed");
    let snapshot = sandbox.snapshot();
    sandbox.hibernate();
    on_host(&daemon, "rm -r p/deep p/mapped ro/data; echo longer > p/kept");
    let modified = || on_host(&daemon, "stat -c %y ro");
    let before = modified();
    let woken =
        sandbox.python("log.write('a\\n'); open('new', 'w').close(); x, kept.read(), gone.read()");
    check(&woken, json!({"value": "(42, 'longer\\n', '')", "notes": null}));
    assert_eq!(modified(), before);
    assert_eq!(
        on_host(&daemon, "cat p/log; find p ro | sort | xargs"),
        "a\np p/kept p/log p/renamed p/work p/work/new ro\n"
    );

    let copy = daemon
        .client()
        .call("createSandbox", json!({"from_snapshot": snapshot, "volumes": {"/v": "v"}}));
    has(copy["notes"].to_string(), "/p, /ro are in a mount or volume, which this copy shares");
    let copy = Sandbox { client: daemon.client(), id: text(&copy["sandbox_id"]).into() };
    check(&copy.python("log.write('b\\n'); open('/v/f', 'w').write('v')"), json!({"status": "ok"}));
    let rolled_back = copy.call("restoreSnapshot", json!({"snapshot_id": snapshot}));
    has(rolled_back["notes"].to_string(), "were not rolled back");
    assert_eq!(copy.output("cat /p/log /v/f"), "a\nb\nv");

    // The whole folder goes, and comes back.
    copy.hibernate();
    on_host(&daemon, "mv p away");
    let without = copy.python("print(x); log.write('lost?\\n')");
    check(&without, json!({"status": "failed", "stdout": "42\n"}));
    has(without["notes"].to_string(), "/p is not mounted");
    copy.hibernate();
    on_host(&daemon, "mv away p");
    check(&copy.python("os.listdir()"), json!({"value": "['new']"}));
}

#[test]
fn a_save_that_gvisor_refuses_says_why_and_loses_nothing() {
    let daemon = Daemon::start();
    on_host(&daemon, "mkdir p; echo 1 | tee p/replaced p/deleted");
    let sandbox = Sandbox::create(sharing(&daemon, "--share-rw"), mounting(&daemon, &["p:/p"]));
    sandbox.bash("k=7; exec 7< /p/deleted; rm /p/deleted");
    let hibernate =
        || sandbox.client.outcome(sandbox.start("updateSandbox", json!({"hibernate": true})));
    match hibernate() {
        Ok(_) => assert!(has_current_runsc()),
        Err(error) => has(error, "a process is using \"deleted\""),
    }
    check(&sandbox.bash("cat <&7; exec 7< /p/replaced"), json!({"stdout": "1\n"}));
    on_host(&daemon, "echo 2 > p/next; mv p/next p/replaced");
    assert_eq!(sandbox.output("cat /p/replaced"), "2\n");
    has(hibernate().unwrap_err(), "a process is using \"replaced\"");
    check(&sandbox.bash("exec 7<&-"), json!({"status": "ok"}));
    sandbox.hibernate();
    check(&sandbox.bash("echo $k"), json!({"stdout": "7\n"}));
}

#[test]
fn a_restart_keeps_its_mounts_and_an_export_leaves_them_behind() {
    let daemon = Daemon::start();
    on_host(&daemon, "mkdir p; echo private > p/f");
    let sandbox = Sandbox::create(sharing(&daemon, "--share-rw"), mounting(&daemon, &["p:/p"]));
    sandbox.bash("exec 7< /p/f; echo own > ~/own");
    let export = daemon.scratch().join("export");
    stdout_of(daemon.command(&["export", &sandbox.id]).arg(&export));
    for options in [&["import"][..], &["import", "--files-only"]] {
        let id = stdout_of(daemon.command(options).arg(&export)).trim().into();
        let run = Sandbox { client: daemon.client(), id }.command("cat ~/own; grep -r private /p");
        check(&run, json!({"stdout": "own\n"}));
        has(run["notes"].to_string(), "/p is not mounted");
    }
    sandbox.call("updateSandbox", json!({"restart": true}));
    assert_eq!(sandbox.output("cat ~/own /p/*"), "own\nprivate\n");
}
