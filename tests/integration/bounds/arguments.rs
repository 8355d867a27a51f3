use serde_json::{Value, json};

use crate::support::*;

const MIB: usize = 1 << 20;

fn long(length: usize) -> String {
    "a".repeat(length)
}

fn files(count: usize) -> Value {
    vec![json!({"save_path": "f", "content": ""}); count].into()
}

#[test]
fn each_argument_is_refused_beyond_its_limit_with_the_limit_named() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let many_envs: Value = (0..6).map(|n| (format!("A{n}"), long(90 << 10))).collect();
    let hidden = format!("[{}0]", "0,".repeat(4 * MIB));
    for (tool, arguments, limit) in [
        ("runCode", json!({"code": long(8 * MIB + 1)}), "8388608"),
        ("runCommand", json!({"cmd": long(8 * MIB + 1)}), "8388608"),
        ("runCommand", json!({"cmd": ":", "stdin": long(8 * MIB + 1)}), "8388608"),
        ("controlJob", json!({"job_id": "j", "stdin": long(8 * MIB + 1)}), "8388608"),
        (
            "editSandboxFile",
            json!({"path": "f", "old_text": long(8 * MIB + 1), "new_text": ""}),
            "8388608",
        ),
        (
            "editSandboxFile",
            json!({"path": "f", "old_text": "a", "new_text": long(8 * MIB + 1)}),
            "8388608",
        ),
        ("runCommand", json!({"cmd": ":", "envs": {"A": long(100 << 10)}}), "102400"),
        ("runCommand", json!({"cmd": ":", "envs": many_envs}), "524288"),
        ("runCommand", json!({"cmd": ":", "envs": hidden}), "100000 values"),
        ("runCommand", json!({"cmd": ":", "envs": "[".repeat(128)}), "127 levels"),
        ("updateSandbox", json!({"metadata": {"a": long(16 << 10)}}), "16384"),
        ("createSnapshot", json!({"name": long(129)}), "128"),
        ("readSandboxFile", json!({"path": long(4097)}), "4096"),
        ("listSandboxFiles", json!({"path": hidden}), "4096"),
        ("runCommand", json!({"cmd": ":", "cwd": long(4097)}), "4096"),
        ("readJob", json!({"job_id": long(4097)}), "4096"),
        ("runCommand", json!({"cmd": ":", "timeout": 2_592_001}), "2592000"),
        ("runCommand", json!({"cmd": ":", "wait": 86_401}), "86400"),
        ("runCommand", json!({"cmd": ":", "max_output_bytes": 4 * MIB + 1}), "4194304"),
        ("listSandboxFiles", json!({"path": "/", "depth": 65}), "64"),
        ("listSandboxFiles", json!({"path": vec!["/"; 101]}), "100"),
        ("downloadSandboxFiles", json!({"path": vec!["/"; 101]}), "100"),
        ("writeSandboxFiles", json!({"file_list": files(1001)}), "1000"),
        ("updateSandbox", json!({"allow_hosts": vec!["a.test"; 257]}), "256"),
    ] {
        let error = sandbox.refused(tool, arguments, "limit_exceeded");
        assert!(error.contains(limit) && error.len() < 300, "{tool}: {error:.500}");
    }
    for (tool, arguments, refusal) in [
        ("directRunCode", json!({"code": "", "timeout": 86_401}), "at most 86400"),
        ("createSandbox", json!({"sandbox_name": long(129)}), "limit is 128"),
        ("createSandbox", json!({"cpus": 0.09}), "at least 0.1"),
        ("createSandbox", json!({"memory_mb": 127}), "at least 128"),
        ("createSandbox", json!({"disk_mb": 15}), "at least 16"),
        (
            "createSandbox",
            json!({"allow_hosts": [format!("{}a", "a.".repeat(127))]}),
            "is not a host",
        ),
    ] {
        has(sandbox.client.outcome(sandbox.client.start(tool, arguments)).unwrap_err(), refusal);
    }
    assert!(daemon.peak_mb() < 150, "the daemon took {} MiB", daemon.peak_mb());

    let most = json!({"cmd": "wc -c", "stdin": long(8 * MIB), "envs": {"A": long((100 << 10) - 1)}, "timeout": 2_592_000});
    check(&sandbox.call("runCommand", most), json!({"stdout": "8388608\n"}));
    sandbox.call("writeSandboxFiles", json!({"file_list": files(1000)}));
}

#[test]
fn the_control_socket_counts_values_too() {
    let daemon = Daemon::start();
    let arguments = daemon.scratch().join("arguments");
    std::fs::write(&arguments, format!(r#"{{"envs": [{}0]}}"#, "0,".repeat(2 * MIB))).unwrap();
    let mut call = daemon.command(&["call", "createSandbox", "-"]);
    has(stderr_of(call.stdin(std::fs::File::open(arguments).unwrap())), "at most 100000 values");
    assert!(daemon.peak_mb() < 80, "the daemon took {} MiB", daemon.peak_mb());
}
