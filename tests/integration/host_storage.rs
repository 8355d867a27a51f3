//! What host storage adds: files outlive gVisor, copies share them, and a full host damages none.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::storage::{CHANGE, FINGERPRINT, base};
use crate::support::*;

fn start() -> Daemon {
    Daemon::on_storage("host", "autosave = false")
}

fn snapshot_named_in(result: &Value) -> String {
    let notes = result["notes"].to_string();
    notes[notes.find("snap-").unwrap_or_else(|| panic!("{result}"))..][..17].into()
}

#[test]
fn after_a_crash_every_file_is_there_and_the_last_save_is_a_snapshot() {
    let daemon = start();
    let sandbox = daemon.sandbox_with(json!({"image": "base", "envs": {"A": "given"}}));
    sandbox.bash("k=7; echo old > f");
    sandbox.hibernate();
    sandbox.output(CHANGE);
    let before = sandbox.output(FINGERPRINT);
    let in_flight =
        sandbox.start("runCommand", json!({"cmd": "echo new > f; touch begun; sleep 100"}));
    sandbox.await_file("begun");
    host::crash(&sandbox.id);
    has(sandbox.client.outcome(in_flight).unwrap_err(), "its files are kept");

    daemon.restart(Signal::SIGKILL);
    let run = sandbox.bash("echo $A$k $(<f)");
    check(&run, json!({"stdout": "given new\n", "state_lost": true, "rolled_back_to": null}));
    assert_eq!(sandbox.output(FINGERPRINT), before);
    check(&sandbox.bash("k=8"), json!({"state_lost": null, "notes": null}));

    // A second crash has no save to keep, and any tool tells of it.
    sandbox.output("rm /tmp/t");
    host::crash(&sandbox.id);
    sandbox.await_state("hibernated");
    let copy =
        daemon.sandbox_with(json!({"from_snapshot": sandbox.snapshot(), "envs": {"B": "too"}}));
    assert_eq!(
        copy.output("echo $A $B $(<f); ls -A /tmp; stat -c %d / /tmp | uniq | wc -l"),
        "given too new\n1\n"
    );
    copy.output("touch changed");
    host::crash(&copy.id);
    check(&copy.call("readSandboxFile", json!({"path": "f"})), json!({"state_lost": true}));
    assert_eq!(copy.output("echo $A $B"), "given too\n");
    assert_eq!(
        sandbox.client.call("listSnapshots", json!({}))["snapshots"].as_array().unwrap().len(),
        2
    );

    sandbox.call("restoreSnapshot", json!({"snapshot_id": snapshot_named_in(&run)}));
    check(&sandbox.bash("echo $k $(<f)"), json!({"stdout": "7 old\n"}));
}

#[test]
fn a_crash_with_no_room_for_a_snapshot_keeps_the_files_and_says_so() {
    let daemon = Daemon::on_storage("host", "autosave = false\n[limits]\nmax_snapshots = 1");
    let sandbox = base(&daemon);
    sandbox.snapshot();
    sandbox.output("echo saved > f");
    sandbox.hibernate();
    sandbox.output("echo new > f");
    host::crash(&sandbox.id);
    let run = sandbox.command("cat f");
    check(&run, json!({"stdout": "new\n", "state_lost": true}));
    has(run["notes"].to_string(), "could not be kept as a snapshot");
}

#[test]
fn short_calls_and_saves_see_the_room_of_a_saved_file_that_was_deleted() {
    let daemon = start();
    let sandbox = daemon.sandbox_with(json!({"image": "base", "disk_mb": 100}));
    sandbox.output("fallocate -l 60M big");
    sandbox.hibernate();
    sandbox.output("rm big");
    eventually("there is room", || sandbox.command("fallocate -l 60M next")["status"] == "ok");
    sandbox.hibernate();
    sandbox.output("rm next");
    std::thread::sleep(std::time::Duration::from_secs(1));
    sandbox.hibernate();
    check(&sandbox.describe(), json!({"disk_used_mb": 0}));
}

#[test]
fn variables_come_back_only_with_the_files_that_they_were_saved_with() {
    let daemon = start();
    let sandbox = daemon.sandbox();
    let map = "import mmap, os; k = 7; os.makedirs('d'); open('d/g', 'w').close()
f = open('d/f', 'w+b', 0); f.write(b'a' * 4096); m = mmap.mmap(f.fileno(), 0); m[0] = 98";
    sandbox.python(map);
    sandbox.hibernate();
    let saved = sandbox.snapshot();
    let hide =
        "s = os.stat('d'); os.remove('d/g'); os.utime('d', ns=(s.st_atime_ns, s.st_mtime_ns))";
    for (change, is_change) in [
        ("k = 8; open('d/f').read()", false),
        ("m[1] = 99", true),
        ("os.chmod('d/f', 0o600)", true),
        (hide, true),
        ("os.mkdir('/top')", true),
    ] {
        sandbox.call("restoreSnapshot", json!({"snapshot_id": saved}));
        check(&sandbox.python(change), json!({"status": "ok"}));
        host::crash(&sandbox.id);
        let run = sandbox.python("globals().get('k', 0)");
        check(&run, json!({"value": if is_change { "0" } else { "7" }, "state_lost": true}));
        assert_eq!(run["rolled_back_to"].is_null(), is_change, "{change}");
        assert!(!is_change || snapshot_named_in(&run) == saved);
    }

    // gVisor does not see a write through a mapping, and must still restore the file.
    sandbox.call("restoreSnapshot", json!({"snapshot_id": saved}));
    for byte in 1..3 {
        sandbox.python(&format!("m[{byte}] = 99"));
        sandbox.hibernate();
    }
    check(&sandbox.python("open('d/f').read(4)"), json!({"value": "'bcca'", "notes": null}));
}

#[test]
fn files_that_were_never_saved_outlive_the_daemon_and_gvisor_together() {
    let daemon = start();
    let sandbox = daemon.sandbox_with(json!({"image": "base", "envs": {"A": "given"}}));
    sandbox.output("echo kept > f");
    daemon.signal(Signal::SIGKILL);
    host::crash(&sandbox.id);
    fs::remove_dir_all(daemon.state.join("live")).unwrap();
    daemon.serve();
    let run = sandbox.command("echo $A $(<f)");
    check(&run, json!({"stdout": "given kept\n", "state_lost": true}));
    has(run["notes"].to_string(), "if the host lost power");

    // The next daemon finds the pool that a sandbox has kept mounted.
    sandbox.await_state("paused");
    daemon.restart(Signal::SIGKILL);
    check(&sandbox.command("cat f"), json!({"stdout": "kept\n", "notes": null}));
    assert_eq!(host::loop_devices(&daemon.state).len(), 1);
}

#[test]
fn a_checkpoint_that_cannot_be_restored_does_not_strand_the_files() {
    let wrapper = r#"case " $* " in *" restore "*) ! why=$(cat "$(dirname "$0")/scratch/why") ||
        { echo "{\"level\": \"error\", \"msg\": \"$why\"}" >> runsc.log; exit 128; };; esac; exec "$RUNSC" "$@""#;
    let setup = Setup {
        config: "autosave = false",
        runsc_wrapper: Some(wrapper),
        storage: Some("host"),
        ..Setup::default()
    };
    let daemon = Daemon::with(setup);
    daemon.expect_errors();
    let (sandbox, why) = (base(&daemon), daemon.scratch().join("why"));
    let sleep = || {
        sandbox.bash("k=7; echo kept > f");
        sandbox.hibernate();
    };
    let check_reboot = |sandbox: &Sandbox, cause: &str| {
        let run = sandbox.bash("echo $k $(<f)");
        check(&run, json!({"stdout": "kept\n", "state_lost": true}));
        has(run["notes"].to_string(), cause);
        snapshot_named_in(&run)
    };
    sleep();
    let folder = daemon.state.join("private/checkpoints").join(&daemon.stored("checkpoints")[0]);
    fs::write(folder.join("checkpoint.img"), "damaged").unwrap();
    let damaged = check_reboot(&sandbox, "is damaged");
    let copy = sandbox.client.call("createSandbox", json!({"from_snapshot": damaged}));
    has(copy["notes"].to_string(), "is damaged");
    assert_eq!(
        Sandbox { client: daemon.client(), id: text(&copy["sandbox_id"]).into() }.output("cat f"),
        "kept\n"
    );

    sleep();
    fs::write(&why, "incompatible FeatureSet: missing features").unwrap();
    let other_cpu = check_reboot(&sandbox, "another kind of CPU");
    fs::remove_file(&why).unwrap();
    sandbox.call("restoreSnapshot", json!({"snapshot_id": other_cpu}));
    check(&sandbox.bash("echo $k"), json!({"stdout": "7\n"}));

    // Any other failure may pass, so the choice is the caller's.
    sleep();
    fs::write(&why, "no reason").unwrap();
    has(sandbox.refused("runCommand", json!({"cmd": ":"}), "internal"), "with restart");
    sandbox.call("updateSandbox", json!({"restart": true}));
    assert_eq!(sandbox.output("cat f"), "kept\n");
}

#[test]
fn copies_share_their_files_and_df_shows_each_its_own_limit() {
    let daemon = start();
    let sandbox = daemon.sandbox_with(json!({"image": "base", "disk_mb": 300}));
    sandbox.output("head -c 100M /dev/urandom > data");
    let snapshot = sandbox.call("createSnapshot", json!({}));
    assert!((100..120).contains(&(snapshot["size"].as_u64().unwrap() >> 20)), "{snapshot}");
    let before = daemon.pool_used();
    let copy = json!({"from_snapshot": snapshot["snapshot_id"], "disk_mb": 500});
    let copies = [(); 3].map(|()| daemon.sandbox_with(copy.clone()));
    copies[0].hibernate();
    assert!(daemon.pool_used() - before < 2 << 20);
    for (sandbox, limit) in [(&sandbox, 300), (&copies[0], 500)] {
        let shown = sandbox.output("df -m --output=size,used,avail . | tail -n 1");
        let [size, used, free] =
            shown.split_whitespace().map(|it| it.parse().unwrap()).collect::<Vec<u64>>()[..]
        else {
            panic!("{shown}")
        };
        assert!(
            size == limit && (100..105).contains(&used) && size.abs_diff(used + free) < 2,
            "{shown}"
        );
    }
    check(&sandbox.command("df /missing"), json!({"exit_code": 1}));
    // Whatever else asks is never told that less is free than it may write.
    let large = daemon.sandbox_with(json!({"image": "base", "disk_mb": 3000}));
    large.output("fallocate -l 2900M large; rm large");
}

#[test]
fn the_limit_counts_the_files_that_a_sandbox_has_whatever_its_snapshots_hold() {
    let daemon = start();
    let sandbox = daemon.sandbox_with(json!({"image": "base", "disk_mb": 64}));
    assert!(daemon.has_limits(&sandbox.id, 2048, 64));
    let used = || sandbox.describe()["disk_used_mb"].as_u64().unwrap();
    for (round, wakes) in [true, false, false, true].into_iter().enumerate() {
        says_disk_is_full(text(&sandbox.command("yes | head -c 200M > big")["stderr"]));
        sandbox.snapshot();
        if wakes {
            sandbox.hibernate();
        }
        says_disk_is_full(text(&sandbox.command("yes | head -c 9M > more")["stderr"]));
        let size: u64 = sandbox.output("cat big more | wc -c").trim().parse().unwrap();
        assert!(
            (58..66).contains(&(size >> 20)) && used().abs_diff(size >> 20) < 2,
            "{round}: {size}"
        );
        sandbox.output("rm -f big more");
        eventually("there is room", || {
            sandbox.command("yes | head -c 50M > big")["status"] == "ok"
        });
        sandbox.output("rm big");
        eventually("it is empty", || used() == 0);
    }
}

#[test]
fn a_full_host_damages_no_file_whoever_has_filled_it() {
    let daemon =
        Daemon::with(Setup { disk_mb: Some(2000), storage: Some("host"), ..Setup::default() });
    let (disk, sandbox, hog) = (daemon.disk.as_ref().unwrap(), base(&daemon), base(&daemon));
    let check_file = |sum: &str| {
        daemon.pool_used();
        host::evict(&sandbox.id);
        check(&sandbox.command("cksum < work"), json!({"stdout": sum, "damaged_at": null}));
    };
    let write = || sandbox.output("head -c 30M /dev/urandom | tee work | cksum");

    // The daemon can do nothing about this one.
    let sum = write();
    kill(Pid::from_raw(daemon.pid()), Signal::SIGSTOP).unwrap();
    let filler = disk.fill(0);
    daemon.pool_used();
    kill(Pid::from_raw(daemon.pid()), Signal::SIGCONT).unwrap();
    check_file(&sum);
    eventually("the pool has given space back", || disk.free_mb() > 100);
    drop(filler);

    assert!(daemon.has_limits(&hog.id, 2048, 10240));
    let (sum, _most_of_it) = (write(), disk.fill(300));
    has(text(&hog.command("yes > big")["stderr"]), "No space left");
    eventually("it is told why", || {
        hog.command("yes >> big")["notes"].to_string().contains("nearly full")
    });
    check_file(&sum);
    hog.call("killSandbox", json!({}));
    eventually("there is room again", || {
        sandbox.command("yes | head -c 100M > more")["status"] == "ok"
    });
    sandbox.hibernate();
    check_file(&sum);
}

#[test]
fn what_a_guest_makes_on_its_disk_harms_neither_the_host_nor_a_neighbour() {
    let daemon = start();
    let (sandbox, neighbour) = (daemon.sandbox_with(json!({"disk_mb": 16})), base(&daemon));
    let outside = daemon.scratch();
    fs::write(outside.join("secret"), "host-only").unwrap();
    let attempts = format!(
        r#"import os, stat
def refused(call, *arguments):
    try: call(*arguments)
    except OSError: return True
os.system('cp /bin/sh suid; chmod 6777 suid; mkdir d; ln -s {0} link; ln -s ../../../envs.json up; rm -r /tmp; ln -s {0} /tmp')
[refused(open, 'link/secret'), refused(open, 'up'), refused(os.mknod, 'disk', stat.S_IFBLK, os.makedev(7, 0)),
 refused(os.mknod, 'whiteout', stat.S_IFCHR, 0), refused(os.setxattr, 'd', 'trusted.overlay.redirect', b'/etc'),
 refused(os.setxattr, 'suid', 'security.selinux', b'x'), refused(open, '/.cryobox/quota/max_referenced', 'w'),
 refused(os.setxattr, 'd', 'user.overlay.redirect', b'/etc') or True].count(True)"#,
        outside.display()
    );
    check(&sandbox.python(&attempts), json!({"value": "8"}));

    // It is mounted only for gVisor, and there harmlessly.
    assert_eq!(host::mounts(&daemon.state), [""; 0]);
    let is_gofer = |pid: &i32| host::command_line(*pid).split('\0').any(|word| word == "gofer");
    let gofer = host::members(&sandbox.id).into_iter().find(is_gofer).unwrap();
    has(fs::read_to_string(format!("/proc/{gofer}/mountinfo")).unwrap(), " / / rw,nosuid,nodev");
    for path in [
        format!("/proc/{gofer}/root/home/user/suid").into(),
        daemon.pool().unwrap(),
        daemon.pool_file(),
    ] {
        let mut look = std::process::Command::new("setpriv");
        has(
            stderr_of(
                look.args(["--reuid=61111", "--regid=61111", "--clear-groups", "stat", "-L"])
                    .arg(path),
            ),
            "denied",
        );
    }

    // The daemon itself goes over these files at a reboot, and as it deletes them.
    sandbox.output(
        "mkdir -p $(printf 'd/%.0s' {1..1500})
        echo '__attribute__((constructor)) void f() { if (getpid() == 1) __builtin_trap(); }' > p.c
        gcc -shared -include unistd.h -o /p.so p.c; echo /p.so > /etc/ld.so.preload",
    );
    host::crash(&sandbox.id);
    let run = sandbox.command("ls -A d; cat /etc/ld.so.preload");
    check(&run, json!({"stdout": "d\n/p.so\n", "state_lost": true}));
    assert!(daemon.has_limits(&sandbox.id, 2048, 16));
    let flood = "import os\nfor n in range(10**6): os.symlink('x' * 3000, f'flood{n}')";
    let run = sandbox.call("runCode", json!({"code": flood, "wait": 110}));
    has(run.to_string(), "quota exceeded");
    neighbour.output("yes | head -c 50M > f");
    let used = daemon.pool_used();
    assert!(used < 100 << 20, "the pool holds {used} bytes");
    sandbox.call("killSandbox", json!({}));
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(outside.join("secret")).unwrap(), "host-only");
}
