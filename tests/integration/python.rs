//! Python cells.

use serde_json::json;

use crate::support::*;

#[test]
fn cells_keep_state_and_give_their_last_value() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    check(
        &sandbox.python("for n in (1,2):\n    a=n\n\n    print(a)"),
        json!({"status": "ok", "stdout": "1\n2\n", "value": null}),
    );
    check(&sandbox.python("a*10"), json!({"stdout": "", "value": "20", "job_id": null}));
    check(&sandbox.python("_ + 1"), json!({"value": "21"}));
    check(&sandbox.python("a;"), json!({"value": null}));
    check(&sandbox.python(""), json!({"status": "ok"}));
    check(
        &sandbox.python(
            "print('\\ud800', end='') if 0 else type('S', (), {'__repr__': lambda s: '\\ud800'})()",
        ),
        json!({"value": "?"}),
    );
    let long = sandbox.python("'x' * 10**7");
    assert!(long["truncated"] == true && text(&long["value"]).len() <= 10240);
}

#[test]
fn an_error_shows_the_users_frames_only() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.python("import json\ndef parse():\n    return json.loads('{')");
    let run = sandbox.python("print('before')\nparse()");
    check(&run, json!({"status": "failed", "stdout": "before\n", "stderr": ""}));
    let error = text(&run["error"]);
    for part in [
        "\"<cell 2>\", line 2",
        "\"<cell 1>\", line 3, in parse\n    return json.loads('{')",
        "JSONDecodeError",
    ] {
        has(error, part);
    }
    assert!(!error.contains("/usr/lib") && !error.contains("/proc"), "{error}");
    has(text(&sandbox.python("def f(:")["error"]), "SyntaxError");
    has(text(&sandbox.python("%nosuchmagic")["error"]), "nosuchmagic");
}

#[test]
fn a_timeout_interrupts_and_kills_only_if_it_must() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    for (code, survives) in [
        ("while True: pass", true),
        ("await asyncio.Event().wait()", true),
        ("os.system('trap \"\" INT; setsid sleep 99 & sleep 99')", true),
        ("sum(range(10**12))", false),
    ] {
        sandbox.python("import asyncio, os\nk = 7");
        let run = sandbox.call(
            "runCode",
            json!({"code": format!("print('so far', end='')\n{code}"), "timeout": 2}),
        );
        let lost = if survives { json!(null) } else { json!(true) };
        check(
            &run,
            json!({"status": "timeout", "stdout": "so far", "exit_code": null, "state_lost": lost}),
        );
        check(
            &sandbox.python("'k' in dir()"),
            json!({"value": if survives { "True" } else { "False" }, "state_lost": null}),
        );
        check(&sandbox.command("pgrep sleep"), json!({"exit_code": 1}));
    }
}

#[test]
fn exiting_ends_the_cell_and_a_hard_exit_only_the_interpreter() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    check(
        &sandbox.python("import os, sys\nk = open('f', 'w').write('abc')\nsys.exit(3)"),
        json!({"status": "failed", "exit_code": 3, "state_lost": null, "stderr": ""}),
    );
    check(&sandbox.python("exit()"), json!({"status": "ok", "exit_code": 0}));
    check(&sandbox.python("k"), json!({"value": "3"}));
    check(
        &sandbox.python("os._exit(4)"),
        json!({"status": "failed", "exit_code": 4, "state_lost": true}),
    );
    check(&sandbox.python("open('f').read()"), json!({"value": "'abc'", "state_lost": null}));
}

#[test]
fn reset_gives_a_fresh_interpreter_even_behind_a_stuck_cell() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let stuck = sandbox.call(
        "runCode",
        json!({"code": "k = 7\nopen('begun', 'w')\nsum(range(10**12))", "wait": 0}),
    );
    sandbox.await_file("begun");
    check(
        &sandbox.call("runCode", json!({"code": "'k' in dir()", "reset": true})),
        json!({"value": "False", "state_lost": null}),
    );
    check(&sandbox.on_job("readJob", &stuck, json!({})), json!({"status": "killed"}));
}

#[test]
fn both_ways_of_running_coroutines_work() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.python("import asyncio\nasync def f():\n    await asyncio.sleep(0)\n    return 5");
    for code in ["asyncio.run(f())", "await f()", "asyncio.run(f())", "await f()"] {
        check(&sandbox.python(code), json!({"value": "5", "stderr": ""}));
    }
}

#[test]
fn a_process_pool_works_and_its_idle_workers_let_the_sandbox_pause() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let code = "import concurrent.futures as cf, multiprocessing as mp\ndef square(n): return n * n\n\
                pool, other = cf.ProcessPoolExecutor(2), mp.Pool(2)\nlist(pool.map(square, [2, 3])) + other.map(square, [4])";
    check(&sandbox.python(code), json!({"value": "[4, 9, 16]", "notes": null, "job_id": null}));
    check(&sandbox.describe(), json!({"state": "paused"}));
    check(&sandbox.python("pool.submit(square, 5).result()"), json!({"value": "25"}));
    sandbox.call("runCode", json!({"code": "", "reset": true}));
    eventually("the workers go with their interpreter", || {
        sandbox.output("pgrep -c python") == "1\n"
    });
}

#[test]
fn a_process_started_by_a_cell_is_a_job_that_later_timeouts_spare() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let run = sandbox.python("import subprocess\nchild = subprocess.Popen(['sleep', '200'])");
    check(&sandbox.describe(), json!({"state": "running"}));
    sandbox.call("runCode", json!({"code": "while True: pass", "timeout": 0.2}));
    check(&sandbox.python("child.poll() is None"), json!({"value": "True"}));
    sandbox.on_job("controlJob", &run, json!({"signal": "kill"}));
    check(&sandbox.python("child.wait()"), json!({"value": "-9", "state_lost": null}));
    check(&sandbox.describe(), json!({"state": "paused"}));

    let threaded = sandbox
        .python("import threading, time\nthreading.Thread(target=lambda: time.sleep(99)).start()");
    has(threaded["notes"].to_string(), "threads run only while the sandbox is awake");
}

#[test]
fn all_ways_of_writing_arrive_in_order_and_none_passes_for_protocol() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    check(
        &sandbox.python("import os\nprint('a'); os.system('echo b'); os.write(1, b'c\\n');"),
        json!({"stdout": "a\nb\nc\n"}),
    );
    let fake = r#"{"cell":2,"finished":{"exit_code":9}}"#;
    let run = sandbox.python(&format!(
        "import sys, time\nprint('{fake}'); print('{fake}', file=sys.stderr); time.sleep(.1); 1"
    ));
    check(&run, json!({"status": "ok", "value": "1", "stdout": format!("{fake}\n")}));
    check(
        &sandbox.python("child = os.fork()\nchild and os.waitpid(child, 0)[1]"),
        json!({"value": "0"}),
    );
    check(&sandbox.python("'in step'"), json!({"value": "'in step'"}));
}

#[test]
fn a_package_can_be_installed_and_imported_without_a_restart() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let wheels = "import zipfile\nfor name in ('mylib', 'otherlib'):\n  with zipfile.ZipFile(f'{name}-1-py3-none-any.whl', 'w') as z:\n    \
        z.writestr(f'{name}.py', 'answer = 42')\n    \
        z.writestr(f'{name}-1.dist-info/METADATA', f'Metadata-Version: 2.1\\nName: {name}\\nVersion: 1\\n')\n    \
        z.writestr(f'{name}-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n')\n    \
        z.writestr(f'{name}-1.dist-info/RECORD', '')";
    check(&sandbox.python(wheels), json!({"status": "ok"}));
    has(text(&sandbox.python("import mylib")["error"]), "ModuleNotFoundError");
    let wheel = sandbox.output("base64 mylib-1-py3-none-any.whl && rm mylib*");
    sandbox.call(
        "writeSandboxFiles",
        json!({"file_list": [{"save_path": "up/mylib-1-py3-none-any.whl", "file": wheel}]}),
    );
    check(
        &sandbox.command("pip install up/mylib-1-py3-none-any.whl"),
        json!({"status": "ok", "stderr": ""}),
    );
    check(&sandbox.python("import mylib\nmylib.answer"), json!({"value": "42"}));
    let magic = sandbox
        .python("%pip install -q otherlib-1-py3-none-any.whl\nimport otherlib\notherlib.answer");
    check(&magic, json!({"value": "42", "stdout": ""}));
    check(
        &sandbox.python("folder = 'up'\n!ls {folder}"),
        json!({"stdout": "mylib-1-py3-none-any.whl\n"}),
    );
}

#[test]
fn a_users_module_is_importable_and_cannot_break_the_interpreter() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.write("json.py", "raise SystemExit('shadowed')");
    sandbox.write("mine.py", "def f():\n    raise ValueError('mine')");
    has(text(&sandbox.python("import mine\nmine.f()")["error"]), "/home/user/mine.py\", line 2");
}

#[test]
fn an_image_without_ipython_gets_the_plain_driver() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.output("mv /usr/lib/python3/dist-packages/IPython /tmp");
    check(
        &sandbox
            .python("import asyncio, sys\nk = await asyncio.sleep(0, 6)\n'IPython' in sys.modules"),
        json!({"value": "False"}),
    );
    check(
        &sandbox.call("runCode", json!({"code": "while True: pass", "timeout": 0.2})),
        json!({"status": "timeout"}),
    );
    check(&sandbox.python("k * 7"), json!({"value": "42"}));
    has(text(&sandbox.python("\n1/0")["error"]), "line 2, in <module>\n    1/0");
}

#[test]
fn an_interpreter_that_cannot_start_says_why() {
    let daemon = Daemon::start();
    let run = daemon.sandbox_with(json!({"envs": {"PYTHONHOME": "/nowhere"}})).python("1");
    check(&run, json!({"status": "failed", "state_lost": null}));
    has(text(&run["error"]), "before it could run the code");
    has(text(&run["stderr"]), "encodings");
}

#[test]
#[ignore = "slow"]
fn envs_are_the_same_bytes_everywhere_and_a_calls_own_do_not_last() {
    let value = "a,b \"c\" $d\ne 'é' \\";
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "full", "envs": {"A": value}}));
    let cell =
        |language: &str, code: &str| ("runCode", json!({"language": language, "code": code}));
    let shell = r#"cd .; printf '%s|%s' "$(printenv A)" "$(printenv B || echo unset)""#;
    for (tool, arguments) in [
        (
            "runCode",
            json!({"code": "import os; print(os.environ['A'], os.getenv('B', 'unset'), sep='|', end='')"}),
        ),
        ("runCode", json!({"language": "bash", "code": shell})),
        cell("js", "void process.stdout.write(`${process.env.A}|${process.env.B ?? 'unset'}`)"),
        cell("ts", "void process.stdout.write(`${process.env.A}|${process.env.B ?? 'unset'}`)"),
        cell("r", "cat(Sys.getenv('A'), Sys.getenv('B', 'unset'), sep = '|')"),
        cell(
            "java",
            r#"System.out.print(System.getenv("A") + "|" + System.getenv().getOrDefault("B", "unset"));"#,
        ),
        cell(
            "c",
            "#include <stdio.h>\n#include <stdlib.h>\nint main() { printf(\"%s|%s\", getenv(\"A\"), getenv(\"B\") ?: \"unset\"); }",
        ),
        ("runCommand", json!({"cmd": shell})),
    ] {
        let with_envs = merged(arguments.clone(), json!({"envs": {"A": "other", "B": value}}));
        check(&sandbox.call(tool, with_envs), json!({"stdout": format!("other|{value}")}));
        check(&sandbox.call(tool, arguments), json!({"stdout": format!("{value}|unset")}));
    }
    sandbox.refused("runCommand", json!({"cmd": "true", "envs": {"A;B": "x"}}), "invalid_argument");
}

#[test]
fn languages_are_matched_loosely_and_a_missing_one_names_an_image() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    check(&sandbox.cell("Python3", "1+1"), json!({"value": "2", "notes": null}));
    check(&sandbox.cell("SH", "echo $((1+1))"), json!({"stdout": "2\n"}));
    let unknown = sandbox.cell("cobol", "1+1");
    check(&unknown, json!({"value": "2"}));
    has(unknown["notes"].to_string(), "ran as Python");

    let base = daemon.sandbox_with(json!({"image": "base"}));
    has(base.refused("runCode", json!({"code": "1"}), "invalid_argument"), "which has");
    has(
        sandbox.refused("runCode", json!({"language": "node", "code": "1"}), "invalid_argument"),
        "use the image \"full\"",
    );
    check(
        &sandbox.client.call("directRunCode", json!({"language": "JavaScript", "code": "1+1"})),
        json!({"value": "2"}),
    );
}
