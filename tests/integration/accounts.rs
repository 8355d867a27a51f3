//! The users inside a sandbox, and the environment that its programs get.

use serde_json::json;

use crate::support::*;

#[test]
fn commands_cells_terminals_and_file_tools_act_as_the_user_that_they_are_given() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.output("useradd -m dev; echo private >/etc/private; chmod 600 /etc/private");
    let as_dev = |tool, arguments| sandbox.call(tool, merged(arguments, json!({"user": "dev"})));
    let cmd = "echo $(id -un) $HOME $USER >/dev/stdout";
    check(&as_dev("runCommand", json!({"cmd": cmd})), json!({"stdout": "dev /home/dev dev\n"}));
    let at_a_terminal = ["exec", "-t", "-u", "dev", &sandbox.id, "sh", "-c", cmd];
    assert_eq!(stdout_of(&mut daemon.command(&at_a_terminal)), "dev /home/dev dev\r\n");

    sandbox.python("who = 'root'");
    let cell = as_dev("runCode", json!({"code": "import getpass; who = getpass.getuser(); who"}));
    check(&cell, json!({"value": "'dev'"}));
    check(&sandbox.python("who"), json!({"value": "'root'"}));
    check(
        &as_dev("runCode", json!({"language": "bash", "code": "id -un"})),
        json!({"stdout": "dev\n"}),
    );

    let upload = |path| json!({"file_list": [{"save_path": path, "content": "a"}]});
    as_dev("writeSandboxFiles", upload("/tmp/new/file"));
    sandbox.write("/home/dev/by/root", "a");
    let owners = sandbox.output("stat -c %U /tmp/new /tmp/new/file /home/dev/by /home/dev/by/root");
    assert_eq!(owners, "dev\n".repeat(4));
    let private = json!({"path": "/etc/private", "old_text": "private", "new_text": "mine"});
    for (tool, arguments) in [
        ("writeSandboxFiles", upload("/etc/new")),
        ("readSandboxFile", json!({"path": "/etc/private"})),
        ("downloadSandboxFiles", json!({"path": "/etc/private"})),
        ("editSandboxFile", private),
    ] {
        let id = sandbox.start(tool, merged(arguments, json!({"user": "dev"})));
        has(sandbox.client.outcome(id).unwrap_err(), "ermission denied");
    }
    let unknown = json!({"cmd": "true", "user": "nobody2"});
    has(sandbox.refused("runCommand", unknown, "not_found"), "useradd");
}

#[test]
fn a_sandboxs_user_workdir_and_envs_last_through_sleep_and_copies() {
    let daemon = Daemon::start();
    let arguments = json!({"user": "user", "workdir": "/srv/app", "envs": {"A": "1", "B": "2"}});
    let sandbox = daemon.sandbox_with(arguments);
    sandbox.write("file", "text\n");
    check(
        &sandbox.python("import os; os.getuid(), os.getcwd()"),
        json!({"value": "(1000, '/srv/app')"}),
    );
    sandbox.call("updateSandbox", json!({"envs": {"B": "3"}}));
    check(&sandbox.python("os.environ['B']"), json!({"value": "'3'"}));
    sandbox.hibernate();
    let copy = daemon.sandbox_with(json!({"from_snapshot": sandbox.snapshot()}));
    for sandbox in [sandbox, copy] {
        let output = sandbox.output("echo $(id -un) $PWD $A$B $(stat -c %U file)");
        assert_eq!(output, "user /srv/app 13 user\n");
        let as_root = sandbox.call("runCommand", json!({"cmd": "id -u", "user": "root"}));
        check(&as_root, json!({"stdout": "0\n"}));
    }
    daemon.client().refused("createSandbox", json!({"user": "missing"}), "not_found");
}

#[test]
fn sudo_needs_no_password_where_runsc_has_set_uid_and_doctor_says_where_not() {
    let daemon = Daemon::start();
    let run = daemon.sandbox_with(json!({"user": "user"})).command("sudo -n id -u");
    let doctor = String::from_utf8(daemon.cli(&["doctor"]).stdout).unwrap();
    match has_current_runsc() {
        true => check(&run, json!({"stdout": "0\n"})),
        false => check(&run, json!({"status": "failed"})),
    }
    assert_eq!(doctor.contains("set-user-ID"), !has_current_runsc(), "{doctor}");
}

#[test]
fn a_sandboxs_path_chooses_its_interpreters() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.output("python3 -m venv --without-pip /opt/env");
    sandbox.call("updateSandbox", json!({"envs": {"PATH": "/opt/env/bin:/usr/bin"}}));
    check(&sandbox.python("import sys; sys.prefix"), json!({"value": "'/opt/env'"}));
}

#[test]
fn root_can_attach_a_debugger_to_a_process_that_is_not_its_child() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let pid = sandbox.output("sleep 600 >/dev/null 2>&1 & echo $!");
    let attach = format!("import ctypes; ctypes.CDLL(None).ptrace(16, {}, 0, 0)", pid.trim());
    check(&sandbox.python(&attach), json!({"value": "0"}));
}

#[test]
fn the_default_image_reads_excel_parquet_and_yaml_and_has_pytest_and_requests() {
    let daemon = Daemon::start();
    let code = "import pandas as pd, pytest, requests, yaml
table = pd.DataFrame(yaml.safe_load('{a: [1, 2], b: [x, y]}'))
table.to_excel('t.xlsx', index=False); table.to_parquet('t.parquet')
table.equals(pd.read_excel('t.xlsx')), table.equals(pd.read_parquet('t.parquet'))";
    check(&daemon.sandbox().python(code), json!({"value": "(True, True)"}));
}

#[test]
#[ignore = "slow"]
fn cells_run_on_python_3_6() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let mut copy = daemon.command(&["cp"]);
    stdout_of(copy.arg(installed("python3.6")).arg(format!("{}:/opt/old", sandbox.id)));
    sandbox.call("updateSandbox", json!({"envs": {"PATH": "/opt/old/bin:/usr/bin"}}));
    let run = sandbox.python("import random, sys; k = 7; print('é'); sys.version_info[:2]");
    check(&run, json!({"stdout": "é\n", "value": "(3, 6)"}));
    has(sandbox.python("1 / 0").to_string(), "ZeroDivisionError");
    let endless = json!({"code": "while True: pass", "timeout": 1});
    check(&sandbox.call("runCode", endless), json!({"status": "timeout"}));
    let copy = daemon.sandbox_with(json!({"from_snapshot": sandbox.snapshot()}));
    check(&copy.python("k"), json!({"value": "7"}));
    assert_ne!(copy.python("random.random()")["value"], sandbox.python("random.random()")["value"]);
}
