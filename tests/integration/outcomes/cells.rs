//! Cells do what the same code does as a script, or say that they do not.

use serde_json::json;

use crate::support::*;

#[test]
fn python_that_works_or_fails_as_a_script_does_so_in_a_cell() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    for code in ["breakpoint()\nassert False", "%%capture\nbreakpoint()\nassert False"] {
        let run = sandbox.python(code);
        check(&run, json!({"status": "failed", "exit_code": 1}));
        has(text(&run["error"]), "BdbQuit");
    }
    let notepad = "\u{feff}# -*- coding: utf-8 -*-\r\nn = 7 \\\r\n    % 4\r\nprint(n, repr('''a\r\nb'''))\r\n";
    check(&sandbox.python(notepad), json!({"stdout": "3 'a\\nb'\n"}));
    check(&sandbox.bash("\u{feff}echo 1"), json!({"stdout": "1\n"}));

    for stream in ["io.TextIOWrapper(sys.stdout.buffer)", "os.fdopen(sys.stdout.fileno(), 'w')"] {
        for _ in 0..3 {
            sandbox.python(&format!("import io, os, sys\nsys.stdout = {stream}"));
            check(&sandbox.python("print(1)"), json!({"stdout": "1\n"}));
        }
    }
}

#[test]
fn a_spawn_pool_works_in_a_script_and_fails_at_once_in_a_cell() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let script = "import multiprocessing as mp, pathlib\ndef square(n): return n * n\nif __name__ == '__main__':
    with mp.get_context('spawn').Pool(1) as pool: squares = pool.map(square, [2, 3])
    pathlib.Path(__file__).with_name('out.txt').write_text(str(squares))";
    let run = sandbox.client.call("directRunCode", json!({"code": script, "is_download": true}));
    check(&run, json!({"status": "ok"}));
    assert_eq!(std::fs::read_to_string(text(&run["download"]["host_path"])).unwrap(), "[4, 9]");

    for code in [script, "mp.get_context('spawn').Pool(1, initializer=square)"] {
        has(text(&sandbox.python(code)["error"]), "square is defined in a cell");
    }
    let imported = "with mp.get_context('spawn').Pool(1) as pool: print(pool.map(abs, [-2]))";
    check(&sandbox.python(imported), json!({"stdout": "[2]\n"}));
    let unguarded = json!({"code": format!("import multiprocessing as mp\n{imported}")});
    check(&sandbox.client.call("directRunCode", unguarded), json!({"stdout": "[2]\n"}));
}

#[test]
fn a_long_value_is_whole_or_marked_and_kept_in_a_file() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    for (language, list, string, huge) in [
        ("python", "list(range(1200))", "'x' * 20000", "['x' * 100] * 10**6"),
        ("js", "[...Array(1200).keys()]", "'x'.repeat(20000)", "Array(1e6).fill('x'.repeat(100))"),
    ] {
        let run = sandbox.cell(language, list);
        check(&run, json!({"truncated": null}));
        has(text(&run["value"]), "1199");

        let run = sandbox.cell(language, string);
        check(&run, json!({"truncated": true, "stdout_path": null, "notes": null}));
        assert_eq!(sandbox.output(&format!("wc -c < {}", run["value_path"])), "20002\n");

        let arguments = json!({"language": language, "code": huge, "max_output_bytes": 4 << 20});
        let run = sandbox.call("runCode", arguments);
        check(&run, json!({"truncated": true}));
        has(run["notes"].to_string(), "too long to be kept whole");
    }
    let run = sandbox.python("raise ValueError('x' * 9999 + 'middle' + 'x' * 9999)");
    sandbox.output(&format!("grep -q xmiddlex {}", run["error_path"]));
}

#[test]
fn python_finds_an_editable_install_and_says_when_a_loaded_module_is_edited() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.python("1");
    // setuptools gives the first a path in a .pth file, and the second an import hook.
    for (name, file) in [("first", "first/src/first/__init__.py"), ("second", "other/second.py")] {
        let folder = file.split('/').next().unwrap();
        sandbox.write(file, "answer = 1");
        let project = format!("[project]\nname = '{name}'\nversion = '1'");
        sandbox.write(&format!("{folder}/pyproject.toml"), &project);
    }
    sandbox.output("pip install --no-index --no-build-isolation -e ./first -e ./other");
    let code = "import first, second\nfirst.answer + second.answer";
    check(&sandbox.python(code), json!({"value": "2", "notes": null}));

    sandbox.write("other/second.py", "answer = 20");
    has(sandbox.python("second.answer")["notes"].to_string(), "second has changed");
    sandbox.write("other/second.py", "answer = 300");
    let reload = "import importlib\nimportlib.reload(second).answer";
    check(&sandbox.python(reload), json!({"value": "300", "notes": null}));
}

#[test]
fn node_finds_a_package_that_it_once_missed_and_npm_gives_no_warning() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    sandbox.write("node_modules/plain.js", "module.exports = 1");
    sandbox.write("mine.js", "module.exports = 2");
    let cells = ["require('q').answer", "(await import('q')).answer", "require('@a/q').answer"];
    for code in cells {
        has(text(&sandbox.cell("js", code)["error"]), "Cannot find");
    }
    for name in ["q", "@a/q"] {
        sandbox.write(&format!("node_modules/{name}/package.json"), r#"{"main": "lib/q.js"}"#);
        sandbox.write(&format!("node_modules/{name}/lib/q.js"), "exports.answer = 42");
    }
    for code in cells {
        check(&sandbox.cell("js", code), json!({"value": "42"}));
    }
    let code = "require.main === module && require('plain') + require('./mine')";
    check(&sandbox.cell("js", code), json!({"value": "3", "notes": null}));
    sandbox.write("mine.js", "module.exports = 3");
    has(sandbox.cell("js", code)["notes"].to_string(), "mine.js has changed");

    // With no network, this passes only if node-gyp uses the headers that came with Node.
    sandbox.write("addon/binding.gyp", "{'targets': [{'target_name': 'a', 'type': 'none'}]}");
    sandbox.write("addon/package.json", r#"{"scripts": {"c": "node-gyp configure --silent"}}"#);
    check(&sandbox.command("cd addon; npm run c"), json!({"status": "ok", "stderr": ""}));
    sandbox.output("grep -q '\"nodedir\": \"/opt/node\"' addon/build/config.gypi");
}
