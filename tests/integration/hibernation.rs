//! Sandboxes that go to disk and come back.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use nix::mount::{MsFlags, mount, umount};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn hibernations_by_request_and_by_timer_lose_nothing() {
    count_through_hibernations(6);
}

#[test]
#[ignore = "slow"]
fn fifty_hibernations_lose_nothing() {
    count_through_hibernations(50);
}

fn count_through_hibernations(times: usize) {
    let daemon = Daemon::configured("hibernate_after = 0.2");
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    for round in 0..times {
        let run = sandbox.bash("n=$((n + 1)); echo >> ~/count; echo >> /tmp/count");
        check(&run, json!({"status": "ok", "state_lost": null, "notes": null}));
        if round % 2 == 0 { sandbox.hibernate() } else { sandbox.await_state("hibernated") }
    }
    daemon.check_clean();
    assert_eq!(daemon.stored("checkpoints").len(), 1);
    check(&sandbox.describe(), json!({"memory_used_mb": 0}));
    let counts = sandbox.bash("echo $n; wc -l < ~/count; wc -l < /tmp/count");
    check(&counts, json!({"stdout": format!("{times}\n").repeat(3)}));
}

#[test]
fn hibernation_works_without_directfs() {
    let daemon = Daemon::configured("directfs = false");
    let sandbox = daemon.sandbox();
    assert_eq!(shell("stat -c %u /dev/null"), "0\n");
    sandbox.bash("k=7");
    sandbox.hibernate();
    check(&sandbox.bash("echo $k"), json!({"stdout": "7\n"}));
}

#[test]
fn every_language_keeps_its_variables_and_its_random_sequence() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "full", "envs": {"A": "b"}}));
    let cells = [("python", "k = 6"), ("js", "let k = 6"), ("r", "k <- 6"), ("java", "int k = 6;")];
    for (language, code) in cells {
        check(&sandbox.cell(language, code), json!({"status": "ok"}));
    }
    sandbox.python("import random; state = random.getstate()");
    sandbox.hibernate();
    for (language, _) in cells {
        let run = sandbox.cell(language, "k * 7");
        has(format!("{}{}", run["value"], run["stdout"]), "42");
    }
    check(&sandbox.python("state == random.getstate()"), json!({"value": "True"}));
    assert_eq!(sandbox.output("echo $A"), "b\n");
    // The agent's hold on its jobs has come through too.
    let run =
        sandbox.call("runCommand", json!({"cmd": "setsid sleep 99 & sleep 99", "timeout": 0.5}));
    check(&run, json!({"status": "timeout"}));
    check(&sandbox.command("pgrep sleep"), json!({"exit_code": 1}));
    sandbox.command("kill -9 -1; kill -9 1");
    check(&sandbox.python("1 + 1"), json!({"value": "2", "state_lost": true}));
}

#[test]
fn jobs_at_work_keep_a_sandbox_awake() {
    let daemon = Daemon::configured("hibernate_after = 3");
    let jobs = [
        json!({"cmd": "python3 -c 'import time\nf = open(\"lines\", \"w\", 1)\nfor _ in range(20): f.write(\"x\\n\"); time.sleep(1)'", "background": true}),
        json!({"cmd": "sleep 19; seq 20 > lines", "wait": 0}),
    ];
    let sandboxes = jobs.map(|job| {
        let sandbox = daemon.sandbox();
        sandbox.call("runCommand", job);
        sandbox
    });
    for sandbox in &sandboxes {
        sandbox.await_state("hibernated");
        check(&sandbox.describe(), json!({"jobs": []}));
        assert_eq!(sandbox.output("wc -l < lines"), "20\n");
    }
}

#[test]
fn an_idle_server_hibernates_and_a_pools_workers_do_not_prevent_it() {
    let daemon = Daemon::configured("hibernate_after = 2");
    let sandbox = daemon.sandbox();
    sandbox.python("from concurrent.futures import ProcessPoolExecutor\npool = ProcessPoolExecutor(2)\npool.submit(abs, -1).result()");
    let server = json!({"cmd": "python3 -m http.server 8000", "wait_for_port": 8000});
    let job = sandbox.call("runCommand", server);
    sandbox.await_state("hibernated");
    check(&sandbox.describe()["jobs"][0], json!({"job_id": job["job_id"], "status": "running"}));
    has(sandbox.output("curl -s localhost:8000"), "Directory listing");
    check(&sandbox.python("pool.submit(abs, -2).result()"), json!({"value": "2"}));
}

#[test]
fn servers_on_loopback_answer_after_a_hibernation() {
    hibernate_servers(3);
}

#[test]
#[ignore = "slow"]
fn servers_on_loopback_answer_after_each_of_fifty_hibernations() {
    hibernate_servers(50);
}

fn hibernate_servers(times: usize) {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    let node = "node -e 'require(\"http\").createServer((_, r) => r.end(\"node\")).listen(8001)'";
    sandbox.write("index.html", "python ");
    for (cmd, port) in [("python3 -m http.server 8000", 8000), (node, 8001)] {
        sandbox.call("runCommand", json!({"cmd": cmd, "wait_for_port": port}));
    }
    for _ in 0..times {
        sandbox.hibernate();
        assert_eq!(sandbox.output("curl -sm 20 localhost:8000 localhost:8001"), "python node");
    }
}

#[test]
fn calls_that_race_the_timer_and_each_other_all_succeed() {
    let daemon = Daemon::configured("hibernate_after = 0.05");
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let (add, hibernate) =
        (json!({"language": "bash", "code": "n=$((n + 1))"}), json!({"hibernate": true}));
    for round in 0..24 {
        sleep(Duration::from_millis(30 + 5 * round));
        let mut calls = vec![sandbox.start("runCode", add.clone())];
        if round % 4 == 0 {
            calls.extend([0, 1].map(|_| sandbox.start("updateSandbox", hibernate.clone())));
        }
        calls.push(sandbox.start("runCode", add.clone()));
        calls.into_iter().for_each(|call| drop(sandbox.client.outcome(call).unwrap()));
    }
    check(&sandbox.bash("echo $n"), json!({"stdout": "48\n"}));
}

#[test]
fn a_run_in_progress_becomes_a_job_whose_timeout_waits_for_it() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let cmd = "touch begun; until [ -e go ]; do sleep 0.1; done; echo done";
    let call = sandbox.start("runCommand", json!({"cmd": cmd, "timeout": 15}));
    sandbox.await_file("begun");
    sandbox.hibernate();
    let run = sandbox.client.outcome(call).unwrap();
    check(&run, json!({"status": "running"}));
    has(run["notes"].to_string(), "hibernate");
    sleep(Duration::from_secs(15));
    sandbox.write("go", "");
    check(&sandbox.on_job("readJob", &run, json!({})), json!({"status": "ok", "stdout": "done\n"}));
}

#[test]
fn a_stop_hibernates_everything_and_jobs_go_on_at_the_next_start() {
    let daemon = Daemon::start();
    let (idle, working) = (daemon.sandbox(), daemon.sandbox());
    idle.python("k = 7");
    let call = working.start("runCommand", json!({"cmd": "touch begun; sleep 8; echo done"}));
    working.await_file("begun");
    daemon.signal(Signal::SIGTERM);
    assert_eq!(daemon.traces(), [""; 0]);
    let run = working.client.outcome(call).unwrap();

    daemon.serve();
    working.await_state("paused");
    check(&working.on_job("readJob", &run, json!({})), json!({"status": "ok"}));
    check(&idle.describe(), json!({"state": "hibernated"}));
    check(&idle.python("k"), json!({"value": "7", "rolled_back_to": null}));
}

#[test]
fn a_hibernated_sandbox_expires_and_can_be_killed() {
    let daemon = Daemon::start();
    let (expiring, killed) = (daemon.sandbox(), daemon.sandbox());
    for sandbox in [&expiring, &killed] {
        sandbox.hibernate();
    }
    check(
        &expiring.call("updateSandbox", json!({"max_alive_time": 1})),
        json!({"state": "hibernated"}),
    );
    killed.call("killSandbox", json!({}));
    eventually("the checkpoints are gone", || daemon.stored("checkpoints").is_empty());
    has(expiring.refused("runCommand", json!({"cmd": "true"}), "ended"), "(expired)");
}

#[test]
fn a_full_disk_fails_the_hibernation_and_not_the_sandbox() {
    // The second disk fills only once the daemon has seen that there is room.
    let wrapper = r#"case " $* " in *" checkpoint "*) cd "$(dirname "$0")"; ! rm scratch/fill || cat /dev/zero > scratch/disk/filler;; esac; exec "$RUNSC" "$@""#;
    let (config, runsc_wrapper) = ("autosave = false", Some(wrapper));
    let daemon = Daemon::with(Setup { config, runsc_wrapper, on_demand: true, ..Setup::default() });
    daemon.expect_errors();
    let disk = daemon.scratch().join("disk");
    fs::create_dir(&disk).unwrap();
    mount(Some("small"), &disk, Some("tmpfs"), MsFlags::empty(), Some("size=600m")).unwrap();
    fs::create_dir(disk.join("checkpoints")).unwrap();
    std::os::unix::fs::symlink(disk.join("checkpoints"), daemon.state.join("private/checkpoints"))
        .unwrap();
    daemon.serve();
    let sandbox = daemon.sandbox();
    sandbox.python("k = 1");
    sandbox.hibernate();
    let good = daemon.stored("checkpoints");
    sandbox.python("k = 2");

    fs::write(daemon.scratch().join("fill"), "").unwrap();
    has(
        sandbox.refused("updateSandbox", json!({"hibernate": true}), "unavailable"),
        "disk is full",
    );
    has(sandbox.refused("createSnapshot", json!({}), "unavailable"), "MiB of disk free");
    check(&sandbox.python("k += 1; k"), json!({"value": "3"}));
    // The good one may have been packed by now.
    assert!(daemon.stored("checkpoints").iter().all(|name| good.contains(name)));

    let stopped = daemon.cli(&["stop"]);
    assert!(!stopped.status.success());
    has(String::from_utf8_lossy(&stopped.stderr), &sandbox.id);
    fs::remove_file(disk.join("filler")).unwrap();
    daemon.restart(Signal::SIGKILL);
    check(&sandbox.python("k"), json!({"value": "3", "rolled_back_to": null}));
    sandbox.call("killSandbox", json!({}));
    daemon.signal(Signal::SIGTERM);
    umount(&disk).unwrap();
}

#[test]
fn a_sandbox_whose_own_disk_is_full_and_larger_than_its_memory_wakes() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base", "memory_mb": 128, "disk_mb": 300}));
    says_disk_is_full(sandbox.command("yes > big")["stderr"].to_string());
    let sum = sandbox.output("cksum big");
    for _ in 0..2 {
        sandbox.hibernate();
        assert!(sandbox.describe()["disk_used_mb"].as_u64().unwrap() > 280);
        assert_eq!(sandbox.output("cksum big"), sum);
    }
    says_disk_is_full(sandbox.command("yes | head -c 50M > more")["stderr"].to_string());
    sandbox.output("rm big");
}

#[test]
fn a_failed_restore_loses_nothing() {
    let wrapper = r#""$RUNSC" "$@" || exit; case " $* " in *" restore "*) ! rm "$(dirname "$0")/scratch/fail";; esac"#;
    let daemon = Daemon::with(Setup { runsc_wrapper: Some(wrapper), ..Setup::default() });
    daemon.expect_errors();
    let (sandbox, fail) = (daemon.sandbox(), daemon.scratch().join("fail"));
    let snapshot = sandbox.snapshot();
    sandbox.bash("k=7");
    fs::write(&fail, "").unwrap();
    sandbox.refused("restoreSnapshot", json!({"snapshot_id": snapshot}), "internal");
    sandbox.hibernate();
    fs::write(&fail, "").unwrap();
    has(sandbox.refused("runCommand", json!({"cmd": "true"}), "internal"), "stays hibernated");
    daemon.check_clean();
    check(&sandbox.bash("echo $k"), json!({"stdout": "7\n"}));
}

#[test]
fn a_damaged_checkpoint_is_refused_and_kept() {
    let daemon = Daemon::on_storage("overlay", "");
    daemon.expect_errors();
    let sandbox = daemon.sandbox();
    sandbox.bash("k=7");
    sandbox.hibernate();
    let folder = daemon.state.join("private/checkpoints").join(&daemon.stored("checkpoints")[0]);
    let pages = folder.join("pages.img");
    let mut bytes = fs::read(&pages).unwrap();
    let middle = bytes.len() / 2;
    for sound in [false, true] {
        bytes[middle] ^= 1;
        fs::write(&pages, &bytes).unwrap();
        if !sound {
            has(sandbox.refused("runCommand", json!({"cmd": "true"}), "internal"), "is damaged");
            daemon.check_clean();
        }
    }
    check(&sandbox.bash("echo $k"), json!({"stdout": "7\n"}));
}

#[test]
fn a_host_short_of_memory_hibernates_what_is_idle() {
    let daemon = Daemon::configured("hibernate_after = 0\nmin_free_memory_mb = 100000000");
    let (working, idle) = (daemon.sandbox(), daemon.sandbox());
    working.command("sleep 1000 &");
    idle.bash("k=7");
    idle.await_state("hibernated");
    check(&working.describe(), json!({"state": "running"}));
    check(&idle.bash("echo $k"), json!({"stdout": "7\n"}));
}

#[test]
fn the_least_recently_used_sandbox_makes_room_first() {
    let daemon = Daemon::configured("[limits]\nowner_memory_mb = 500");
    let sandboxes = [(); 3].map(|()| daemon.sandbox());
    for index in [1, 0, 2] {
        sandboxes[index].python("x = b'x' * (125 << 20)");
    }
    sandboxes[2].await_state("paused");
    daemon.sandbox();
    let states = sandboxes.each_ref().map(|sandbox| sandbox.describe()["state"].take());
    assert_eq!(states, ["paused", "hibernated", "paused"]);
    check(&sandboxes[1].python("len(x) >> 20"), json!({"value": "125"}));
}

#[test]
fn an_update_changes_limits_and_lifetime_with_the_state_intact() {
    let daemon = Daemon::start();
    let arguments =
        json!({"memory_mb": 256, "max_alive_time": 100, "metadata": {"a": "1", "b": "1"}});
    let sandbox = daemon.sandbox_with(arguments);
    sandbox.python("k = 7");
    let hog = "python3 -c 'import time; x = b\"x\" * (500 << 20); time.sleep(2)'";
    check(&sandbox.command(hog), json!({"status": "out_of_memory"}));

    let change =
        json!({"memory_mb": 1024, "cpus": 0.5, "max_alive_time": 5000, "metadata": {"b": "2"}});
    let updated = sandbox.call("updateSandbox", change);
    check(
        &updated,
        json!({"memory_mb": 1024, "cpus": 0.5, "metadata": {"a": "1", "b": "2"}, "notes": null}),
    );
    assert!(
        updated["expires_at"].as_i64().unwrap() >= updated["created_at"].as_i64().unwrap() + 5000
    );
    has(host::cgroup_file(&sandbox.id, &["cpu.cfs_quota_us", "cpu.max"]), "50000");
    assert_eq!(sandbox.output("free -m | awk '/Mem/ {print $2}'"), "1024\n");
    check(&sandbox.command(hog), json!({"status": "ok"}));
    check(&sandbox.python("x = b'x' * (200 << 20); k"), json!({"value": "7"}));

    has(sandbox.refused("updateSandbox", json!({"memory_mb": 128}), "conflict"), "MiB");
    sandbox.refused("updateSandbox", json!({"cpus": 10_000}), "limit_exceeded");
    daemon.restart(Signal::SIGKILL);
    check(&sandbox.describe(), json!({"memory_mb": 1024, "expires_at": updated["expires_at"]}));
}

#[test]
fn with_a_shell_open_nothing_stalls_or_is_cut_for_a_save_that_does_not_happen() {
    let (daemon, _host) = TestHost::start("");
    let sandbox = daemon.sandbox_with(json!({"memory_mb": 512}));
    let connect = "import http.client\nc = http.client.HTTPConnection('a.test'); c.connect()";
    check(&sandbox.python(connect), json!({"status": "ok"}));
    let mut shell = daemon.command(&["exec", "-i", &sandbox.id, "sh", "-c", "touch open; cat"]);
    let mut shell = shell.stdin(std::process::Stdio::piped()).spawn().unwrap();
    sandbox.await_file("open");

    let updated = sandbox.call("updateSandbox", json!({"memory_mb": 1024}));
    has(updated["notes"].to_string(), "the new memory limit holds");
    has(sandbox.refused("updateSandbox", json!({"hibernate": true}), "unavailable"), "shell");
    let request = "x = b'x' * (600 << 20); c.request('GET', '/'); c.getresponse().status";
    check(&sandbox.python(request), json!({"value": "200"}));
    drop(shell.stdin.take());
    assert!(shell.wait().unwrap().success());
    sandbox.call("killSandbox", json!({}));
}

#[test]
fn the_time_that_a_wake_takes_is_part_of_the_wait() {
    let wrapper = r#"case " $* " in *" restore "*) sleep 6;; esac; exec "$RUNSC" "$@""#;
    let daemon = Daemon::with(Setup { runsc_wrapper: Some(wrapper), ..Setup::default() });
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    sandbox.hibernate();
    check(
        &sandbox.call("runCommand", json!({"cmd": "sleep 6.5", "wait": 8})),
        json!({"status": "running"}),
    );
    sandbox.call("killSandbox", json!({}));
}
