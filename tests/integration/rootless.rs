//! An ordinary user alone, with a daemon of their own under their home folder.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::support::*;

const USER: u32 = 61001;

fn own(config: &str) -> Setup<'_> {
    Setup { user: Some(USER), on_demand: true, own_images: true, config, ..Setup::default() }
}

fn own_daemon(config: &str) -> Daemon {
    Daemon::with(own(config))
}

fn with_image(daemon: Daemon) -> Daemon {
    let mut tar = std::process::Command::new("tar");
    tar.arg("-C").arg(shared_root("base")).args(["-c", "."]).stdout(std::process::Stdio::piped());
    let mut tar = tar.spawn().unwrap();
    let mut import = daemon.command(&["image", "import", "base", "-"]);
    let imported = import.stdin(tar.stdout.take().unwrap()).output().unwrap();
    assert!(imported.status.success() && tar.wait().unwrap().success(), "{imported:?}");
    daemon
}

#[test]
fn an_ordinary_user_has_mounts_and_volumes_too() {
    let daemon = with_image(own_daemon(""));
    let folder = daemon.scratch().display().to_string();
    shell(&format!(
        "cd {folder}; git init -q; mkdir -p sub/.vscode; touch held roots; chown -R {USER}:{USER} .; chown 0 roots; chmod 600 roots"
    ));
    let id = stdout_of(&mut daemon.command(&[
        "create",
        "--mount",
        &format!("{folder}:/p"),
        "-v",
        "v:/v",
    ]));
    let sandbox = Sandbox { client: daemon.client(), id: id.trim().into() };
    sandbox.bash("exec 7< /p/held; echo 1 | tee /p/new /v/new");
    sandbox
        .output("cd /p; mkdir shut; touch shut/f; chmod 6755 shut/f; chmod 0 shut; ! mv sub old");
    sandbox.hibernate();
    assert_eq!(shell(&format!("stat -c %a {folder}/shut/f")), "755\n");
    shell(&format!("rm {folder}/held"));
    assert_eq!(
        sandbox.output("cat /p/new /v/new; ! cat /p/roots && ! touch /p/.git/hooks/x"),
        "1\n1\n"
    );
    assert_eq!(fs::metadata(format!("{folder}/new")).unwrap().uid(), USER);
}

#[test]
fn sandboxes_run_hibernate_fork_restart_and_are_adopted() {
    let daemon = with_image(own_daemon(""));
    let sandbox = daemon.sandbox();
    assert_eq!(host::status(daemon.pid(), "Uid"), USER.to_string());
    sandbox.bash("k=7; echo hers > f; chown 100 f");
    assert_eq!(sandbox.output("sudo id -u; stat -c %u f /etc/passwd"), "0\n100\n0\n");
    let download = sandbox.call("downloadSandboxFiles", json!({"path": "f"}));
    assert_eq!(fs::metadata(text(&download["files"][0]["host_path"])).unwrap().uid(), USER);

    sandbox.hibernate();
    daemon.check_clean();
    let copy = daemon.sandbox_with(json!({"from_snapshot": sandbox.snapshot()}));
    sandbox.bash("k=8");
    let direct =
        copy.client.start("directRunCode", json!({"language": "bash", "code": "sleep 99"}));
    eventually("the direct run has its sandbox", || daemon.stored("sandboxes").len() == 3);
    kill(Pid::from_raw(daemon.pid()), Signal::SIGKILL).unwrap();
    copy.client.outcome(direct).unwrap_err();
    for round in ["adopted", "woken"] {
        check(&sandbox.bash("echo $k"), json!({"stdout": "8\n", "notes": null}));
        check(&copy.bash("echo $k"), json!({"stdout": "7\n", "notes": null}));
        has(daemon.log(), round);
        assert!(daemon.cli(&["stop"]).status.success());
    }

    let restarted = copy.call("updateSandbox", json!({"restart": true, "disk_mb": 20000}));
    check(&restarted, json!({"disk_mb": 20000}));
    assert_eq!(copy.output("echo $k $(<f); stat -c %u f"), "hers\n100\n");

    for sandbox in [&sandbox, &copy] {
        sandbox.call("killSandbox", json!({}));
    }
    let snapshots = copy.client.call("listSnapshots", json!({}));
    copy.client
        .call("deleteSnapshot", json!({"snapshot_id": snapshots["snapshots"][0]["snapshot_id"]}));
    assert!(daemon.cli(&["image", "rm", "base"]).status.success());
    assert_eq!(daemon.stored("images/roots"), [""; 0]);
}

#[test]
#[ignore = "slow"]
fn a_sandbox_moves_between_daemons_that_are_not_root() {
    let from = with_image(own_daemon(""));
    let sandbox = from.sandbox();
    sandbox.bash("k=7; echo hers > f; chown 100 f");
    let export = from.cli(&["export", &sandbox.id, "-"]);
    assert!(export.status.success(), "{:.999}", String::from_utf8_lossy(&export.stderr));
    let to = own_daemon("");
    let file = to.scratch().join("export");
    fs::write(&file, export.stdout).unwrap();
    for (flags, stdout) in [(&[][..], "7 hers\n100\n0\n"), (&["--files-only"], "hers\n100\n0\n")] {
        let id = stdout_of(to.command(&["import"]).arg(&file).args(flags)).trim().into();
        let run =
            Sandbox { client: to.client(), id }.bash("echo $k $(<f); stat -c %u f /etc/passwd");
        check(&run, json!({"stdout": stdout}));
    }
}

#[test]
fn the_network_and_its_policy_work_through_a_hibernation_and_a_crash() {
    let (daemon, _host) = TestHost::with(own(""));
    let daemon = with_image(daemon);
    let sandbox = daemon.sandbox_with(json!({"allow_hosts": ["a.test"]}));
    let works = || {
        let run = sandbox.command("curl -s https://a.test/hello http://b.test/hello");
        check(&run, json!({"stdout": "hello\n"}));
        has(run["notes"].to_string(), "b.test");
        has(text(&sandbox.command(": </dev/tcp/a.test/81")["stderr"]), "Connection refused");
    };
    works();
    sandbox.hibernate();
    works();
    kill(Pid::from_raw(daemon.pid()), Signal::SIGKILL).unwrap();
    works();
}

#[test]
fn a_limit_holds_or_both_doctor_and_each_creation_say_that_it_does_not() {
    let daemon = with_image(own_daemon(""));
    let client = daemon.client();
    let created = client.call("createSandbox", json!({"memory_mb": 128, "disk_mb": 16}));
    let sandbox = Sandbox { client, id: text(&created["sandbox_id"]).into() };
    let doctor = daemon.cli(&["doctor"]);
    assert!(doctor.status.success(), "{doctor:?}");
    // This user has no login, and so no cgroup.
    has(created["notes"].to_string(), "cpus is not enforced");
    for note in created["notes"].as_array().unwrap() {
        has(String::from_utf8_lossy(&doctor.stdout), &format!("warn  limits   {}", text(note)));
    }

    let fits = sandbox.command("yes | head -c 32M > f")["status"] == "ok";
    assert_eq!(fits, created["notes"].to_string().contains("disk_mb is not enforced"));
    assert!(sandbox.describe()["disk_used_mb"].as_u64().unwrap() >= 15);
    assert_eq!(sandbox.output("rm f; free -m | awk '/Mem/ {print $2}'"), "128\n");
    let run = sandbox.command("head -c 200M /dev/zero | tail -n 1 | sleep 60");
    check(&run, json!({"status": "out_of_memory"}));
    assert!(sandbox.describe()["cpu_seconds"].as_f64().unwrap() > 0.0);
}

#[test]
fn doctor_names_the_remedy_where_user_namespaces_are_forbidden() {
    let daemon = own_daemon("");
    // The limit is set in a user namespace of the test's own, and allows just the one inside that.
    let script = format!(
        r#"echo 1 > /proc/sys/user/max_user_namespaces && exec unshare --map-user={USER} --map-group={USER} sh -c '"$0" doctor; "$0" stop' "$0""#
    );
    let mut command = daemon.program("unshare");
    command.args(["--map-root-user", "sh", "-c", &script]).arg(daemon.public_program());
    let said = String::from_utf8(command.output().unwrap().stdout).unwrap();
    has(&said, "FAIL  runtime  without root, sandboxes need user namespaces");
    has(&said, "user.max_user_namespaces");
}

#[test]
fn a_setting_that_needs_root_is_refused_with_its_line() {
    let refusal =
        own_daemon("directfs = false").client().refused("listSandboxes", json!({}), "unavailable");
    has(&refusal, ".config/cryobox/config.toml");
    has(&refusal, "line 6: directfs needs a daemon that runs as root");
}
