//! Running out of memory, processes, disk and CPU, without losing the sandbox.

use serde_json::{Value, json};

use crate::support::*;

/// A sandbox whose limits have been read back from the host, so that it is safe to run hogs in.
fn limited(daemon: &Daemon, memory_mb: u64, more: Value) -> Sandbox {
    let sandbox =
        daemon.sandbox_with(merged(json!({"memory_mb": memory_mb, "disk_mb": 512}), more));
    assert!(daemon.has_limits(&sandbox.id, memory_mb, 512));
    sandbox
}

#[test]
fn each_way_to_run_out_of_memory_costs_only_the_offender() {
    run_out_of_memory(5);
}

#[test]
#[ignore = "slow"]
fn a_hundred_runs_out_of_memory_in_a_row_cost_only_the_offenders() {
    run_out_of_memory(100);
}

fn run_out_of_memory(times: usize) {
    let daemon = Daemon::start();
    let sandbox = limited(&daemon, 256, json!({}));
    sandbox.python("k = 7");
    sandbox.output("echo kept > file; truncate -s 3G big");
    let bystander = sandbox.call("runCommand", json!({"cmd": "cat", "background": true}));
    let hogs = [
        "python3 -Sc 'x = b\"x\" * (2 << 30); input()'",
        "python3 -Sc 'x = []\nwhile True: x.append(\"x\" * 5000 + str(len(x)))'",
        "python3 -Sc 'x = open(\"big\").read(); input()'",
        "python3 -Sc 'import os; [os.fork() for _ in range(4)]; x = b\"x\" * (200 << 20); input()'",
        "head -c 1G /dev/zero > /dev/shm/full; python3 -Sc 'x = b\"x\" * (150 << 20); input()'",
    ];
    for hog in hogs.iter().cycle().take(times) {
        let run = sandbox.call("runCommand", json!({"cmd": hog, "background": true, "wait": 100}));
        check(&run, json!({"status": "out_of_memory", "exit_code": null}));
        assert_eq!(sandbox.output("rm -f /dev/shm/full; cat file"), "kept\n");
    }
    check(&sandbox.python("k"), json!({"value": "7", "state_lost": null}));
    check(&sandbox.on_job("readJob", &bystander, json!({"wait": 0})), json!({"status": "running"}));
}

#[test]
fn a_cell_that_runs_out_of_memory_loses_its_variables_and_no_file() {
    let daemon = Daemon::start();
    let sandbox = limited(&daemon, 256, json!({}));
    sandbox.python("open('file', 'w').write('kept')");
    sandbox.bash("k=7; truncate -s 3G big");
    for hog in ["x = b'x' * (2 << 30)", "x = open('big').read()"] {
        let run = sandbox.python(hog);
        check(&run, json!({"status": "out_of_memory", "state_lost": true}));
        has(run["notes"].to_string(), "256 MiB");
        check(&sandbox.python("open('file').read()"), json!({"value": "'kept'"}));
    }
    check(&sandbox.bash("echo $k"), json!({"stdout": "7\n"}));
}

#[test]
fn the_blame_goes_to_what_grew_and_not_to_what_is_biggest() {
    let daemon = Daemon::start();
    let sandbox = limited(&daemon, 512, json!({}));
    sandbox.python("data = b'x' * (330 << 20)");
    let creeping = "python3 -Sc 'import time; x = []\nwhile True: x.append(b\"x\" * (4 << 20)); time.sleep(.02)'";
    check(&sandbox.command(creeping), json!({"status": "out_of_memory"}));
    check(&sandbox.python("len(data) >> 20"), json!({"value": "330"}));
}

#[test]
fn memory_that_no_process_maps_is_blamed_on_its_writer() {
    let daemon = Daemon::start();
    let sandbox = limited(&daemon, 256, json!({}));
    sandbox.python("k = 7");
    let hog = "python3 -Sc 'import os; f = os.memfd_create(\"m\")\nwhile True: os.write(f, b\"x\" * (1 << 20))'";
    check(&sandbox.command(hog), json!({"status": "out_of_memory"}));
    check(&sandbox.python("k"), json!({"value": "7"}));
}

#[test]
#[ignore = "slow"]
fn forks_fail_at_the_limit_and_nobody_else_notices() {
    let daemon = Daemon::start();
    let (sandbox, neighbour) = (limited(&daemon, 2048, json!({"cpus": 1})), daemon.sandbox());
    sandbox.bash("k=7");
    let code = "#include <stdio.h>\n#include <unistd.h>\nint main() { while (fork() >= 0); fclose(fopen(\"failed\", \"w\")); for (;;) { sleep(10); fork(); } }";
    let job = sandbox.call("runCode", json!({"language": "c", "code": code, "wait": 0}));
    sandbox.await_file("failed");
    assert_eq!(neighbour.output("echo fine"), "fine\n");
    check(&sandbox.bash("echo $k"), json!({"stdout": "7\n"}));
    sandbox.on_job("controlJob", &job, json!({"signal": "kill"}));
    sandbox.await_state("paused");
    assert_eq!(sandbox.output("echo back | cat"), "back\n");
}

#[test]
fn a_full_disk_gives_no_space_left_and_recovers() {
    // A save frees the blocks that hold only zeros, which would make room again.
    let daemon = Daemon::configured("autosave = false");
    let sandbox = limited(&daemon, 256, json!({}));
    sandbox.python("k = 7");
    sandbox.write("kept", "old");
    sandbox.output("head -c 400M /dev/zero > /tmp/a");
    assert!((400..420).contains(&sandbox.describe()["disk_used_mb"].as_u64().unwrap()));
    says_disk_is_full(text(&sandbox.command("head -c 400M /dev/zero > b")["stderr"]));

    let overwrite = json!({"file_list": [{"save_path": "kept", "content": "x".repeat(5 << 20)}]});
    says_disk_is_full(sandbox.refused("writeSandboxFiles", overwrite, "limit_exceeded"));
    assert!(sandbox.output("seq 1000000; cat kept").ends_with("1000000\nold"));

    sandbox.output("rm /tmp/a b; head -c 400M /dev/zero > c");
    check(&sandbox.python("k"), json!({"value": "7"}));
}

#[test]
fn python_starts_on_a_full_disk() {
    let daemon = Daemon::start();
    let sandbox = limited(&daemon, 256, json!({}));
    sandbox.command("yes > big; for n in $(seq 5000); do echo > $n || break; done");
    check(&sandbox.python("import os; os.remove('big')\n%pwd"), json!({"value": "'/home/user'"}));
}

#[test]
fn a_sandbox_with_no_cpu_to_spare_still_answers() {
    let daemon = Daemon::start();
    let sandbox = limited(&daemon, 256, json!({"cpus": 1}));
    let job = sandbox.call("runCommand", json!({"cmd": "for n in $(seq 8); do while :; do :; done & done; touch up; wait", "background": true}));
    sandbox.await_file("up");
    eventually("its CPU time is counted", || {
        sandbox.describe()["cpu_seconds"].as_f64().unwrap() > 2.0
    });
    check(&sandbox.describe()["jobs"][0], json!({"job_id": job["job_id"]}));
    check(
        &sandbox.on_job("controlJob", &job, json!({"signal": "kill"})),
        json!({"status": "killed"}),
    );
    sandbox.call("killSandbox", json!({}));
}

#[test]
#[ignore = "slow"]
fn programs_see_the_sandboxs_size_and_start_at_the_default_limits() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    assert_eq!(sandbox.output("nproc; free -m | awk '/Mem/ {print $2}'"), "2\n2048\n");
    check(
        &sandbox.python("import numpy; held = numpy.ones(50 << 20).sum()"),
        json!({"status": "ok"}),
    );
    check(&sandbox.cell("js", "require('os').totalmem() / 2 ** 20"), json!({"value": "2048"}));
    let heap = sandbox.cell("java", "Runtime.getRuntime().maxMemory() >> 20");
    assert!((512..2048).contains(&text(&heap["value"]).parse::<u32>().unwrap()), "{heap}");
    assert!((100..2048).contains(&sandbox.describe()["memory_used_mb"].as_u64().unwrap()));
}

#[test]
fn an_owner_over_budget_is_refused_with_the_figure() {
    let config = "[limits]\ndisk_mb = 600\nowner_memory_mb = 300\nowner_disk_mb = 1000";
    let daemon = Daemon::with(Setup { config, ..Setup::default() });
    let (first, second) = (limited(&daemon, 256, json!({})), limited(&daemon, 256, json!({})));
    let refused = |arguments| first.client.refused("createSandbox", arguments, "limit_exceeded");
    has(refused(json!({"disk_mb": 601})), "600");
    has(refused(json!({"memory_mb": 301})), "300");

    for sandbox in [&first, &second] {
        // With a job, it cannot be hibernated to make room.
        sandbox.command("sleep 1000 &");
    }
    for sandbox in [&first, &second] {
        sandbox.python("x = b'x' * (110 << 20)");
    }
    has(refused(json!({})), "memory, and your budget is 300 MiB");
    second.call("killSandbox", json!({}));
    first.output("truncate -s 1000M sparse");
    first.call("downloadSandboxFiles", json!({"path": "sparse"}));
    has(refused(json!({})), "your budget is 1000 MiB");
}

#[test]
fn a_host_with_a_full_disk_is_unavailable() {
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    // A small file system, in a mount namespace that only the daemon is in.
    let script = r#"i=$(readlink "$1/images") && mount -t tmpfs -o size=200m,mode=700 small "$1" && ln -s "$i" "$1/images" && exec "$0" mcp"#;
    let mut command = daemon.program("unshare");
    command.args(["--mount", "sh", "-c", script, CRYOBOX]).arg(daemon.state.join("private"));
    let error =
        Client::stdio(command).initialized().refused("createSandbox", json!({}), "unavailable");
    // A current runsc is too large even to be copied there.
    assert!(error.contains("MiB of disk free") || error.contains("No space left"), "{error}");
}
