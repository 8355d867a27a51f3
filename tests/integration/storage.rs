//! What both kinds of storage promise, and how a daemon chooses between them.

use std::io::Write;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

pub const STORAGES: [&str; 2] = ["host", "overlay"];

/// Changes the image in every way that a file system allows.
pub const CHANGE: &str = r#"set -e; mkdir -p a/b 'sp ace'; echo text > a/b/f; ln a/b/f a/link; ln -s /etc/shadow a/sym
head -c 3M /dev/urandom > a/random; truncate -s 1G a/sparse; echo > $'a/new\nline\xff'; echo kept > /tmp/t
chown 12:34 a/b/f a/link; chmod 6751 a/b/f a/link; chmod 500 a/b; touch -d '2001-02-03 04:05:06.789' a/random a/b
rm /etc/debian_version; rm -r /usr/share/doc; mv /etc/apt /etc/moved; echo 10.0.0.1 mine >> /etc/hosts
rm -r /etc/skel; echo file > /etc/skel; rm /etc/issue; mkdir /etc/issue; chmod 600 /etc/passwd"#;

/// All that [`CHANGE`] touches. A time that gVisor chose can differ slightly from the host's.
pub const FINGERPRINT: &str = r#"find a /etc /usr/share/doc 'sp ace' /tmp/t ! -type d -printf '%p %y %m %U:%G %n %s %l\n' \
    -o -printf '%p %m %U:%G\n' 2>&1 | sort | cksum; cat a/b/f a/random /etc/hosts /tmp/t | cksum; stat -c %y a/b a/random"#;

pub fn base(daemon: &Daemon) -> Sandbox {
    daemon.sandbox_with(json!({"image": "base"}))
}

fn doctor(daemon: &Daemon) -> String {
    stdout_of(&mut daemon.command(&["doctor"]))
}

#[test]
fn host_storage_is_chosen_if_runsc_can_save_a_deleted_file_and_doctor_says_which() {
    let daemon = Daemon::on_storage("auto", "");
    for _remembered in [false, true] {
        let report = doctor(&daemon);
        if has_current_runsc() {
            has(report, "storage  host: ");
        } else {
            has(&report, "storage  overlay; ");
            has(report, "cannot save a sandbox that has a deleted file open; run `cryobox setup`");
            assert!(!daemon.pool_file().exists());
        }
        assert_eq!(daemon.stored("probes").len(), 1);
        daemon.check_clean();
        daemon.restart(Signal::SIGTERM);
    }
    daemon.reconfigure("default_image = 'base'\nstorage = 'overlay'");
    has(doctor(&daemon), "remove storage from them");
}

#[test]
fn snapshots_copies_and_wakes_have_every_change_and_share_none_after() {
    for storage in STORAGES {
        let daemon = Daemon::on_storage(storage, "");
        let sandbox = base(&daemon);
        sandbox.output(CHANGE);
        sandbox.bash("mkfifo fifo; exec 3<>fifo 4>>open; echo waiting >&3; echo 1 >&4");
        let (before, snapshot) = (sandbox.output(FINGERPRINT), sandbox.snapshot());
        let copy = daemon.sandbox_with(json!({"from_snapshot": snapshot}));
        sandbox.hibernate();
        for (it, word) in [(&sandbox, "parent"), (&copy, "copy")] {
            assert_eq!(it.output(FINGERPRINT), before, "{storage}");
            let run = it.bash(&format!("head -n 1 <&3; echo {word} >&4; cat open"));
            check(&run, json!({"stdout": format!("waiting\n1\n{word}\n")}));
        }
        sandbox.output("rm -r a");
        sandbox.call("restoreSnapshot", json!({"snapshot_id": snapshot}));
        assert_eq!(sandbox.output(FINGERPRINT), before, "{storage}");
        sandbox.client.call("deleteSnapshot", json!({"snapshot_id": snapshot}));
        copy.hibernate();
        sandbox.call("killSandbox", json!({}));
        assert_eq!(copy.output(FINGERPRINT), before, "{storage}");
    }
}

#[test]
fn a_restart_keeps_files_and_envs_and_moves_a_sandbox_to_todays_storage() {
    let daemon = Daemon::on_storage("overlay", "");
    let sandbox =
        daemon.sandbox_with(json!({"image": "base", "envs": {"A": "it's\n1", "PATH": "/bin:/x"}}));
    sandbox.output(CHANGE);
    let state = format!("{FINGERPRINT}; env | sort; stat -f -c %T /tmp / | uniq | wc -l");
    let before = sandbox.output(&state);
    let mut storage = "overlay";
    for (next, hibernated) in
        [("overlay", false), ("host", true), ("host", false), ("host", true), ("overlay", false)]
    {
        if std::mem::replace(&mut storage, next) != next {
            daemon.reconfigure(&format!("storage = {next:?}"));
        }
        sandbox.bash("k=7; sleep 1000 &");
        if hibernated {
            sandbox.hibernate();
        }
        check(
            &sandbox.call("updateSandbox", json!({"restart": true})),
            json!({"jobs": [], "notes": null}),
        );
        check(&sandbox.bash("echo $k; pgrep sleep"), json!({"stdout": "\n", "notes": null}));
        assert_eq!(sandbox.output(&state), before, "to {next}");
        assert_eq!(daemon.subvolumes().contains(&daemon.instance(&sandbox.id)), next == "host");
    }
}

#[test]
fn a_restart_keeps_each_extended_attribute_or_names_it() {
    let daemon = Daemon::on_storage("overlay", "");
    let sandbox = base(&daemon);
    // Perl is the base image's only way to these calls, which have other numbers on arm64.
    let (set, list) = if cfg!(target_arch = "x86_64") { (188, 194) } else { (5, 11) };
    sandbox.output(&format!(
        r#"touch f; perl -e 'syscall {set}, $f = "f", $n = $_, $v = pack("V5", 2 << 24, 1), 20, 0
            for qw(user.a trusted.b security.capability)'"#
    ));
    let list = format!(
        r#"perl -e '$f = "f"; $n = syscall {list}, $f, $b = "." x 99, 99; print substr($b, 0, $n) =~ tr/\0/ /r'"#
    );
    let before = sandbox.output(&list);
    has(&before, "user.a");
    check(&sandbox.call("updateSandbox", json!({"restart": true})), json!({"notes": null}));
    assert_eq!(sandbox.output(&list).len(), before.len());

    daemon.reconfigure("storage = 'host'");
    let notes = sandbox.call("updateSandbox", json!({"restart": true}))["notes"].to_string();
    let after = sandbox.output(&list);
    for name in before.split_whitespace() {
        assert_ne!(after.contains(name), notes.contains(name), "{name}: {after} {notes}");
    }
}

#[test]
#[ignore = "slow"]
fn a_restart_is_a_way_out_of_a_hung_guest_agent() {
    for storage in STORAGES {
        let daemon = Daemon::on_storage(storage, "");
        let sandbox = daemon.sandbox_with(json!({"image": "base", "envs": {"A": "1"}}));
        sandbox.call("runCommand", json!({"cmd": "echo kept > f; sleep 999", "wait": 1}));
        daemon.hang_agent(&sandbox.id);
        daemon.expect_errors();
        let notes = sandbox.call("updateSandbox", json!({"restart": true}))["notes"].to_string();
        assert_eq!(sandbox.output("cat f"), "kept\n");
        assert_ne!(sandbox.output("echo $A") == "1\n", notes.contains("envs"), "{notes}");
    }
}

#[test]
fn a_restart_that_fails_changes_nothing() {
    let wrapper = r#"case " $* " in *" import-files "*) exit 128;; esac; exec "$RUNSC" "$@""#;
    let daemon = Daemon::with(Setup {
        runsc_wrapper: Some(wrapper),
        storage: Some("overlay"),
        ..Setup::default()
    });
    let sandbox = base(&daemon);
    sandbox.bash("k=7; echo kept > f");
    has(sandbox.refused("updateSandbox", json!({"restart": true}), "unavailable"), "is as it was");
    check(&sandbox.bash("echo $k $(<f)"), json!({"stdout": "7 kept\n", "notes": null}));
}

#[test]
fn a_full_disk_says_so_and_recovers_and_its_limit_can_be_raised() {
    for storage in STORAGES {
        let daemon = Daemon::on_storage(storage, "");
        let sandbox = daemon.sandbox_with(json!({"image": "base", "disk_mb": 64}));
        assert!(daemon.has_limits(&sandbox.id, 2048, 64));
        sandbox.bash("k=7");
        let fill = |name: &str, megabytes| {
            sandbox.command(&format!("yes | head -c {megabytes}M > {name}"))
        };
        says_disk_is_full(text(&fill("big", 100)["stderr"]));
        sandbox.hibernate();
        sandbox.output("rm big");
        eventually("there is room again", || fill("big", 40)["status"] == "ok");

        has(
            sandbox.refused("updateSandbox", json!({"disk_mb": 63}), "invalid_argument"),
            "only be raised",
        );
        check(
            &sandbox.call("updateSandbox", json!({"disk_mb": 200})),
            json!({"disk_mb": 200, "notes": null}),
        );
        check(&fill("more", 100), json!({"status": "ok"}));
        check(&fill("most", 100), json!({"status": "failed"}));
        check(&sandbox.bash("echo $k"), json!({"stdout": "7\n"}));
    }
}

#[test]
fn deleted_files_that_are_open_mapped_or_a_working_folder_survive_a_save() {
    let code = "import mmap, os, tempfile
f = tempfile.TemporaryFile(); f.write(b'x' * (40 << 20)); f.flush(); m = mmap.mmap(f.fileno(), 9)
os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')";
    for storage in STORAGES {
        let daemon = Daemon::on_storage(storage, "");
        let sandbox = daemon.sandbox_with(json!({"disk_mb": 64}));
        check(&sandbox.python(code), json!({"status": "ok"}));
        if storage == "host" && !has_current_runsc() {
            // Written past the test harness, so that it shows although the test passes.
            let aloud = "NOTE: this runsc cannot save deleted open files on host storage; testing only that it says so\n";
            std::io::stderr().write_all(aloud.as_bytes()).unwrap();
            daemon.expect_errors();
            has(
                sandbox.refused("updateSandbox", json!({"hibernate": true}), "conflict"),
                "lives on as it was",
            );
        } else {
            sandbox.hibernate();
        }
        check(&sandbox.python("m[:2], f.seek(0, 2) >> 20"), json!({"value": "(b'xx', 40)"}));
    }
}
