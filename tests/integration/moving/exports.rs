//! One sandbox or snapshot, through a file or a pipe.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::json;

use super::{empty, imported, scratch_file, with_tiny_image};
use crate::storage::{CHANGE, FINGERPRINT};
use crate::support::*;

const SERVER: &str = r#"perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 80, Listen => 5);
    while (1) { $c = $s->accept or next; sysread $c, $_, 999; print $c "HTTP/1.0 200 OK\r\n\r\n", ++$n; close $c }'"#;

fn moves_whole_and_as_files(from_storage: &str, to_storage: &str) {
    let from = Daemon::on_storage(from_storage, "");
    let new = json!({"image": "base", "sandbox_name": "demo", "envs": {"A": "it's"}, "metadata": {"a": "b"}, "memory_mb": 300});
    let sandbox = from.sandbox_with(new);
    sandbox.output(CHANGE);
    sandbox.output("mv /usr/share/perl5 /etc/moved/deep; rm -r /etc/skel; mkdir /etc/skel; touch /etc/moved/deep/new");
    sandbox.bash("k=7; exec 3>>open");
    let server = sandbox.call("runCommand", json!({"cmd": SERVER, "wait_for_port": 80}));
    check(&server, json!({"status": "running"}));
    let visit = |sandbox: &Sandbox| {
        let url = sandbox.call("exposePort", json!({"port": 80}))["url"].take();
        shell(&format!("curl -sS --noproxy '*' {}", text(&url)))
    };
    let (count, before) = (visit(&sandbox).parse::<u32>().unwrap(), sandbox.output(FINGERPRINT));
    let file = scratch_file(&from, "demo.cryobox");
    let mut export =
        from.command(&["export", "demo", &file]).stderr(Stdio::null()).spawn().unwrap();
    while export.try_wait().unwrap().is_none() {
        check(&sandbox.bash("echo $k; sleep .5"), json!({"stdout": "7\n", "state_lost": null}));
    }
    assert!(export.wait().unwrap().success());
    assert_eq!(fs::metadata(&file).unwrap().mode() & 0o777, 0o600);

    let to = empty(to_storage, "");
    let whole = imported(&to, &mut to.command(&["import", &file]));
    to.restart(Signal::SIGTERM);
    check(
        &whole.describe(),
        json!({"sandbox_name": "demo", "metadata": {"a": "b"}, "memory_mb": 300}),
    );
    check(&whole.bash("echo $k $A >&3; cat open"), json!({"stdout": "7 it's\n", "notes": null}));
    assert_eq!(
        (visit(&whole), whole.output(FINGERPRINT)),
        ((count + 1).to_string(), before.clone())
    );

    has(stderr_of(&mut to.command(&["import", &file])), "--name");
    let files =
        imported(&to, &mut to.command(&["import", &file, "--files-only", "--name", "files"]));
    check(&files.bash("echo $k $A"), json!({"stdout": "it's\n", "notes": null}));
    assert_eq!(files.output(FINGERPRINT), before);
    assert_eq!(to.subvolumes().contains(&to.instance(&files.id)), to_storage == "host");
    assert_eq!(to.stored("images/roots").len(), 1);
    for sandbox in [whole, files] {
        sandbox.call("killSandbox", json!({}));
    }
    assert_eq!(to.stored("images/roots"), [""; 0]);
}

#[test]
fn a_sandbox_on_host_storage_moves_whole_or_as_files_to_an_empty_daemon() {
    moves_whole_and_as_files("host", "overlay");
}

#[test]
fn a_sandbox_on_the_overlay_moves_whole_or_as_files_to_an_empty_daemon() {
    moves_whole_and_as_files("overlay", "host");
}

#[test]
fn a_packed_snapshot_moves_through_a_pipe_and_says_if_it_needs_another_cpu() {
    let from = with_tiny_image("host", "unpacked_mb = 0");
    let sandbox = from.sandbox();
    sandbox.output("echo kept > f; busybox truncate -s 900G holes; echo end >> holes; sleep 999 &");
    sandbox.call("createSnapshot", json!({"name": "good"}));
    from.await_packing();
    has(stderr_of(&mut from.command(&["export", "nothing", "-"])), "no sandbox or snapshot");
    let to = empty("host", "");
    let import = |arguments: &[&str]| {
        let mut export = from.command(&["export", "good", "-"]);
        let mut export = export.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let output = to.command(arguments).stdin(export.stdout.take().unwrap()).output().unwrap();
        assert!(export.wait().unwrap().success() && output.status.success(), "{output:?}");
    };
    import(&["import", "-"]);
    let copy = to.sandbox_with(json!({"from_snapshot": "good"}));
    assert_eq!(
        copy.output("cat f /proc/*/comm | busybox grep -x -e kept -e sleep"),
        "kept\nsleep\n"
    );

    assert_eq!(copy.output("busybox stat -c %s holes"), format!("{}\n", (900u64 << 30) + 4));

    // A wrapper is known by its path, so only its own daemon can import what it has saved.
    let wrapper = r#"case " $* " in *" restore "*) echo '{"level": "error", "msg": "incompatible FeatureSet"}' >> runsc.log; exit 128;; esac
        exec "$RUNSC" "$@""#;
    let other = Daemon::with(Setup {
        runsc_wrapper: Some(wrapper),
        storage: Some("host"),
        ..Setup::default()
    });
    let (file, sandbox) = (scratch_file(&other, "f"), other.sandbox_with(json!({"image": "base"})));
    sandbox.output("echo kept > f");
    stdout_of(&mut other.command(&["export", &sandbox.id, &file]));
    let refusal = stderr_of(&mut other.command(&["import", &file]));
    ["another kind of CPU", "--files-only"].iter().for_each(|it| has(&refusal, it));
    assert_eq!(
        imported(&other, &mut other.command(&["import", &file, "--files-only"])).output("cat f"),
        "kept\n"
    );
}

#[test]
fn a_sandbox_whose_disk_is_full_can_be_imported() {
    let daemon = with_tiny_image("host", "");
    let (sandbox, file) = (daemon.sandbox_with(json!({"disk_mb": 32})), scratch_file(&daemon, "f"));
    says_disk_is_full(text(&sandbox.command("echo kept > z; cat /dev/urandom > a")["stderr"]));
    let sums = sandbox.output("md5sum a z");
    stdout_of(&mut daemon.command(&["export", &sandbox.id, &file]));
    let whole = imported(&daemon, &mut daemon.command(&["import", &file]));
    check(&whole.describe(), json!({"disk_mb": 32}));
    daemon.reconfigure("storage = 'overlay'");
    let files = imported(&daemon, &mut daemon.command(&["import", &file, "--files-only"]));
    [whole, files].iter().for_each(|it| assert_eq!(it.output("md5sum a z"), sums));
}

#[test]
fn a_transfer_that_stalls_or_is_interrupted_leaves_nothing_and_does_not_hold_up_a_stop() {
    let daemon = with_tiny_image("overlay", "");
    let (sandbox, file) = (daemon.sandbox(), scratch_file(&daemon, "f"));
    fs::write(&file, "an older export").unwrap();
    has(stderr_of(&mut daemon.command(&["export", "nothing", &file])), "not_found");
    has(stderr_of(&mut daemon.command(&["export", &sandbox.id, "/dev/full"])), "No space left");
    assert_eq!(fs::read_to_string(&file).unwrap(), "an older export");
    assert_eq!(fs::read_dir(daemon.scratch()).unwrap().count(), 2);

    let mut stalled = [&["export", &sandbox.id, "-"][..], &["import", "-"]].map(|arguments| {
        let mut command = daemon.command(arguments);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()
    });
    let [export, import] = &mut stalled;
    let start = &mut export.stdout.as_mut().unwrap().take(4 << 20);
    std::io::copy(start, import.stdin.as_mut().unwrap()).unwrap();
    has(stderr_of(&mut daemon.command(&["import", &file])), "in progress");
    daemon.restart(Signal::SIGTERM);
    for mut child in stalled {
        drop(child.stdout.take());
        assert!(!child.wait().unwrap().success());
    }
    daemon.check_clean();
}

#[test]
fn an_archive_of_the_first_format_still_imports() {
    let daemon = empty("overlay", "");
    let sample = source("tests/integration/formats/1.archive");
    let sandbox = imported(&daemon, daemon.command(&["import"]).arg(sample));
    for (path, content) in [("f", "kept"), ("/etc/issue", "image\n")] {
        check(&sandbox.call("readSandboxFile", json!({"path": path})), json!({"content": content}));
    }
}
