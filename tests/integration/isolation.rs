//! What a guest can see and do, and the limits that the host puts on it.

use std::fs;
use std::net::TcpListener;

use serde_json::json;
use walkdir::WalkDir;

use crate::support::*;

#[test]
fn the_cgroup_limits_are_set_and_the_guest_is_sized_by_them() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"cpus": 0.5, "memory_mb": 300}));
    let limit = |names: &[&str]| host::cgroup_file(&sandbox.id, names);
    assert_eq!(limit(&["cpu.cfs_quota_us", "cpu.max"]).split(' ').next(), Some("50000"));
    assert_eq!(
        limit(&["memory.limit_in_bytes", "memory.max"]),
        ((300u64 + 2304) << 20).to_string()
    );
    assert_eq!(limit(&["pids.max"]), "8192");
    assert!(host::members(&sandbox.id).contains(&host::sentry(&sandbox.id)));
    assert_eq!(
        sandbox.output("awk '/MemTotal/ {print $2 / 1024}' /proc/meminfo; ulimit -u"),
        "300\n512\n"
    );
}

#[test]
fn gvisors_own_processes_are_confined_and_hold_nothing_of_the_daemons() {
    const SYS_MODULE_RAWIO_AND_ADMIN: u64 = 1 << 16 | 1 << 17 | 1 << 21;
    for config in ["", "directfs = false"] {
        let daemon = Daemon::configured(config);
        let sandbox = daemon.sandbox();
        let is_gofer = |pid: &i32| host::command_line(*pid).split('\0').any(|word| word == "gofer");
        let sentry = host::sentry(&sandbox.id);
        let gofer = host::members(&sandbox.id).into_iter().find(is_gofer).unwrap();
        let link = |pid: i32, name: &str| fs::read_link(format!("/proc/{pid}/{name}")).unwrap();
        for pid in [sentry, gofer] {
            assert_eq!(["Seccomp", "NoNewPrivs"].map(|field| host::status(pid, field)), ["2", "1"]);
            for namespace in ["ns/mnt", "ns/net", "ns/ipc", "ns/uts"] {
                assert_ne!(link(pid, namespace), link(daemon.pid(), namespace), "{namespace}");
            }
            let held = u64::from_str_radix(&host::status(pid, "CapEff"), 16).unwrap();
            assert!(
                held & SYS_MODULE_RAWIO_AND_ADMIN == 0
                    || link(pid, "ns/user") != link(daemon.pid(), "ns/user")
            );
            assert!(!fs::exists(format!("/proc/{pid}/root{}", daemon.state.display())).unwrap());
            assert!(
                !fs::read_to_string(format!("/proc/{pid}/environ")).unwrap().contains("host-only")
            );
            for file in fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten() {
                let file = fs::read_link(file.path()).unwrap_or_default().display().to_string();
                let is_the_daemons =
                    file.contains(daemon.state.to_str().unwrap()) && !file.contains(&sandbox.id);
                assert!(!is_the_daemons, "{file}");
            }
        }
        if !config.is_empty() {
            assert_eq!(host::status(sentry, "CapEff").trim_matches('0'), "");
        }
    }
}

#[test]
fn a_guest_sees_no_host_file_process_variable_or_port() {
    let daemon = Daemon::start();
    let secret = daemon.scratch().join("secret");
    fs::write(&secret, "host-only").unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let sandbox = daemon.sandbox();

    check(
        &sandbox.command(&format!("test -e {secret:?} || test -e {:?}", daemon.state)),
        json!({"exit_code": 1}),
    );
    sandbox.refused("downloadSandboxFiles", json!({"path": secret}), "not_found");
    sandbox.refused(
        "downloadSandboxFiles",
        json!({"path": format!("/.cryobox/../../..{}", secret.display())}),
        "not_found",
    );
    assert_eq!(sandbox.output("exec ps -e -o comm="), "init\nps\n");
    assert!(!sandbox.output("env; cat /proc/*/environ /proc/mounts; true").contains("host-only"));
    assert_eq!(sandbox.output("ip -o link | cut -d: -f2 | sort -r"), " lo\n eth0\n");
    let connect = sandbox
        .command(&format!("exec 3<>/dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port()));
    has(text(&connect["stderr"]), "refused");
}

#[test]
fn a_guest_sees_nothing_of_a_neighbour_and_cannot_change_the_image() {
    let daemon = Daemon::start();
    let first = daemon.sandbox_with(json!({"envs": {"MINE": "first"}}));
    first.output("for d in ~ /tmp /dev/shm /usr/bin; do touch $d/mark; done; rm /usr/bin/jq");
    first.call(
        "runCommand",
        json!({"cmd": "python3 -m http.server -b 127.0.0.1 8123", "background": true}),
    );
    eventually("the server answers its own sandbox", || {
        first.command("curl -s 127.0.0.1:8123")["status"] == "ok"
    });

    let second = daemon.sandbox();
    assert_eq!(
        second.output(
            "ls {~,/tmp,/dev/shm,/usr/bin}/mark 2>/dev/null; pgrep python; echo \"$MINE\"; which jq"
        ),
        "\n/usr/bin/jq\n"
    );
    check(&second.command("curl -s 127.0.0.1:8123"), json!({"exit_code": 7}));
    let job = first.describe()["jobs"][0]["job_id"].take();
    second.refused("readJob", json!({"job_id": job}), "not_found");
}

#[test]
fn a_denied_system_call_fails() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    // Without the filter, gVisor gives the size of its log and "bad file descriptor".
    let code = "import ctypes, errno\nlibc = ctypes.CDLL(None, use_errno=True)\n\
                for call in (lambda: libc.klogctl(10, None, 0), lambda: libc.setns(-1, 0)):\n    \
                print(call(), errno.errorcode[ctypes.get_errno()])";
    check(&sandbox.python(code), json!({"stdout": "-1 EPERM\n-1 EPERM\n"}));
    sandbox.write("denied.py", code);
    assert_eq!(sandbox.output("python3 denied.py"), "-1 EPERM\n-1 EPERM\n");
}

#[test]
fn users_have_only_the_small_set_of_capabilities() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let sets = sandbox.output("awk '/^Cap(Prm|Eff|Bnd)/ {print $2}' /proc/self/status | uniq; awk '/^CapPrm/ {print $2}' /proc/1/status");
    assert_eq!(sets, "00000000a00405fb\n0000000000000000\n");
    for cmd in ["umount /proc", "mount -t proc proc /mnt", "touch /.cryobox/cryobox"] {
        check(&sandbox.command(cmd), json!({"status": "failed"}));
    }
}

#[test]
fn the_agents_descriptors_are_out_of_reach() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let state_size = || {
        WalkDir::new(&daemon.state)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_name() != "audit.log")
            .map(|entry| entry.metadata().map_or(0, |meta| meta.len()))
            .sum::<u64>()
    };
    sandbox.python("k = 7");
    let before = state_size();
    for cmd in ["cat /proc/1/fd/0; yes >/proc/1/fd/1; yes >/proc/1/fd/2", "yes >/proc/1/fd/2"] {
        check(
            &sandbox.call("runCommand", json!({"cmd": cmd, "timeout": 1})),
            json!({"stdout": ""}),
        );
    }
    assert!(!sandbox.output("ls -l /proc/*/fd/; true").contains("host:"));
    // The file tools run inside the agent, so they must not reach its descriptors either.
    for path in ["/proc/self/fd/0", "/dev/stdin", "/proc/thread-self/fd/1"] {
        sandbox.refused("downloadSandboxFiles", json!({"path": path}), "not_found");
    }
    // The timeline has grown by a few entries.
    assert!(state_size().abs_diff(before) < 64 << 10);
    check(&sandbox.python("k"), json!({"value": "7"}));
}

#[test]
fn values_of_envs_are_never_shown_logged_or_recorded() {
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    let mut command = daemon.command(&["mcp"]);
    command.env("CRYOBOX_LOG", "trace");
    let sandbox = Sandbox::create(
        Client::stdio(command).initialized(),
        json!({"envs": {"TOKEN": "hunter2"}}),
    );
    daemon.socket().initialized().call(
        "runCommand",
        json!({"sandbox_id": sandbox.id, "cmd": "true", "envs": {"A": "hunter2"}}),
    );
    let refusal = sandbox.refused(
        "runCommand",
        json!({"cmd": "true", "envs": {"TOKEN=hunter2": "hunter2"}}),
        "invalid_argument",
    );
    assert!(!refusal.contains("hunter2") && !sandbox.describe().to_string().contains("hunter2"));
    // What the sandbox holds is stored for as long as it lives, and no longer.
    sandbox.call("killSandbox", json!({}));
    daemon.check_clean();
    for entry in WalkDir::new(&daemon.state)
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file())
    {
        assert!(
            !String::from_utf8_lossy(&fs::read(entry.path()).unwrap_or_default())
                .contains("hunter2"),
            "{entry:?}"
        );
    }
}
