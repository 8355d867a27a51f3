//! JavaScript, TypeScript, R, Java and the compiled languages.

use serde_json::json;

use crate::support::*;

#[test]
#[ignore = "slow"]
fn every_interpreter_survives_an_interrupt_and_can_be_reset_or_exit() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    for (language, define, spin, wait, exit, exit_code, seven) in [
        (
            "js",
            "let k = 7",
            "for (;;) {}",
            "await new Promise(() => {})",
            "process.exit(2)",
            2,
            "7",
        ),
        (
            "ts",
            "let k: number = 7",
            "for (;;) {}",
            "await new Promise(() => {})",
            "process.exit(2)",
            2,
            "7",
        ),
        ("r", "k <- 7", "repeat {}", "Sys.sleep(99)", "quit()", 0, "[1] 7"),
        (
            "java",
            "int k = 7;",
            "while (true) {}",
            "Thread.sleep(99000);",
            "System.exit(1);",
            1,
            "7",
        ),
    ] {
        let run = |code: &str, options| {
            sandbox.call("runCode", merged(json!({"language": language, "code": code}), options))
        };
        check(
            &run(define, json!({})),
            json!({"status": "ok", "stdout": "", "stderr": "", "value": null, "notes": null}),
        );
        for code in [spin, wait] {
            check(
                &run(code, json!({"timeout": 1.5})),
                json!({"status": "timeout", "state_lost": null}),
            );
            check(&run("k", json!({})), json!({"status": "ok", "value": seven}));
        }
        check(&sandbox.describe(), json!({"state": "paused"}));
        check(&run("k", json!({"reset": true})), json!({"status": "failed", "state_lost": null}));
        check(&run(exit, json!({})), json!({"exit_code": exit_code, "state_lost": true}));
        check(&run("3 + 4", json!({})), json!({"value": seven, "state_lost": null}));
    }
}

#[test]
fn javascript_redeclares_awaits_and_finishes_what_it_started() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    let js = |code| sandbox.cell("js", code);
    let error = js("const r = JSON.parse(\"{\")");
    has(text(&error["error"]), "at cell-1:1");
    assert!(!text(&error["error"]).contains("node:"), "{error}");
    check(&js("const r = await Promise.resolve(1)"), json!({"status": "ok"}));
    check(&js("const r = 2; r"), json!({"value": "2"}));

    has(text(&js("var keep=1; Promise.reject(new Error(\"x\"))")["error"]), "Error: x");
    has(text(&js("setTimeout(() => { throw new Error('late') }, 50); 1")["error"]), "Error: late");
    has(text(&js("\nlet = = 1")["error"]), ":2:");
    check(&js("keep"), json!({"value": "1", "stderr": ""}));

    check(
        &js(
            "async function m(){await new Promise(r=>setTimeout(r,200)); console.log(\"end\")}; m()",
        ),
        json!({"stdout": "end\n", "value": null}),
    );
    check(
        &js("m(); ({ a: [1n, NaN] })"),
        json!({"stdout": "end\n", "value": "{ a: [ 1n, NaN ] }"}),
    );
    check(&js("console.log('x'.repeat(1e6))"), json!({"stdout_bytes": 1_000_001}));
    check(
        &js("import * as os from 'node:os'\nos.hostname()"),
        json!({"value": "'sandbox'", "stderr": ""}),
    );
}

#[test]
fn an_npm_package_can_be_installed_and_used_without_a_restart() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    has(text(&sandbox.cell("js", "require('mylib')")["error"]), "Cannot find module");
    sandbox.write("/tmp/p/package.json", r#"{"name": "mylib", "version": "1.0.0"}"#);
    sandbox.write("/tmp/p/index.js", "exports.answer = 42");
    sandbox.output("npm install --offline ./$(npm pack --silent /tmp/p)");
    check(&sandbox.cell("js", "require('mylib').answer"), json!({"value": "42"}));
    check(&sandbox.cell("js", "import { answer } from 'mylib'; answer"), json!({"value": "42"}));
}

#[test]
fn typescript_is_transpiled_and_its_errors_keep_their_lines() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    let ts = |code| sandbox.cell("ts", code);
    check(
        &ts(
            "import path from \"node:path\"; enum E {A}; const s: string = path.basename(\"/p/q\")",
        ),
        json!({"status": "ok"}),
    );
    check(&ts("s"), json!({"value": "'q'"}));
    check(&ts("export const t = path.extname('a.b') + E[0]; t"), json!({"value": "'.bA'"}));
    has(
        text(
            &ts(
                "interface I {\n  a: 1\n}\nimport {\n  EOL\n} from 'node:os'\n\nenum F { B }\nthrow new Error('here')",
            )["error"],
        ),
        "cell-4:9:",
    );
    has(text(&ts("let a = 1\nlet b: = 2")["error"]), "cell-5:2");
}

#[test]
fn r_prints_values_and_reports_warnings_and_errors_in_their_call() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    let r = |code| sandbox.cell("r", code);
    check(
        &r("as.integer(\"z\")"),
        json!({"status": "ok", "value": "[1] NA", "stderr": "Warning: NAs introduced by coercion\n"}),
    );
    check(
        &r("1\nc <- paste <- 'é\"'\nc"),
        json!({"stdout": "[1] 1\n", "value": "[1] \"é\\\"\"", "stderr": ""}),
    );
    r("f <- function() {\n  stop('bad')\n}");
    let error = r("\nf()");
    ["Error in f(): bad", "<cell 3>:2: stop('bad')", "<cell 4>:2: f()"]
        .iter()
        .for_each(|part| has(text(&error["error"]), part));
    has(text(&r("1 +* 2")["error"]), "unexpected");
}

#[test]
fn java_runs_snippets_and_whole_programs() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    let java = |code| sandbox.cell("java", code);
    java("int x = 6;");
    check(&java("x * 7"), json!({"value": "42"}));
    let program = "package a.b;\nimport java.util.List;\n\npublic class Main {\n  public static void main(String[] args) {\n    System.out.println(List.of(new Helper().n));\n  }\n}\nclass Helper { int n = 5; }";
    check(&java(program), json!({"status": "ok", "stdout": "[5]\n", "value": null}));
    has(text(&java("int a = 1;\nString s = a;")["error"]), "<cell 4>:2: error: incompatible types");
    let thrown = java("int f() {\n  return 1 / (x - 6);\n}\nf()");
    ["java.lang.ArithmeticException", "at f <cell 5>:2", "at <cell 5>:4"]
        .iter()
        .for_each(|part| has(text(&thrown["error"]), part));
}

#[test]
fn the_java_driver_passes_the_compilers_lint() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    sandbox.write("Driver.java", include_str!("../../src/guest/drivers/Driver.java"));
    check(
        &sandbox.command("javac -Xlint:all -Werror Driver.java"),
        json!({"status": "ok", "stderr": ""}),
    );
}

#[test]
fn compiled_languages_run_a_program_or_show_the_compilers_errors() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    for (language, program, place) in [
        (
            "go",
            "package main\nimport (\"fmt\"; \"os\")\nfunc main() { fmt.Println(WHAT); os.Exit(3) }",
            "main.go:3:",
        ),
        ("rust", "fn main() {\n println!(\"{}\", WHAT); std::process::exit(3) }", "main.rs:2:"),
        ("c", "#include <stdio.h>\nint main() { printf(\"%d\\n\", WHAT); return 3; }", "main.c:2:"),
        (
            "C++",
            "#include <cstdio>\nint main() { std::printf(\"%d\\n\", WHAT); return 3; }",
            "main.cpp:2:",
        ),
    ] {
        check(
            &sandbox.cell(language, &program.replace("WHAT", "42")),
            json!({"exit_code": 3, "stdout": "42\n", "stderr": ""}),
        );
        let broken = sandbox.cell(language, program);
        check(&broken, json!({"status": "failed", "stdout": ""}));
        has(text(&broken["stderr"]), place);
    }
    check(
        &sandbox.cell(
            "c",
            "#include <stdio.h>\nint main() { puts(\"before\"); *(volatile int *)0 = 1; }",
        ),
        json!({"stdout": "before\n", "error": "ended by signal SIGSEGV"}),
    );
    check(
        &sandbox.call(
            "runCode",
            json!({"language": "c", "code": "int main() { for (;;); }", "timeout": 2}),
        ),
        json!({"status": "timeout"}),
    );
    assert_eq!(sandbox.output("ls -A /tmp"), "");
    sandbox.output("mvn --version && cargo --version && npm --version && R CMD config CC");
}

#[test]
fn with_only_sh_commands_and_file_tools_still_work() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    sandbox.output("rm /usr/bin/bash");
    sandbox.write("f", "text");
    assert_eq!(sandbox.output("echo $0; cat f"), "sh\ntext");
}

#[test]
fn images_are_listed_with_their_languages_and_versions() {
    let daemon = Daemon::start();
    let listed = daemon.client().call("listImages", json!({}));
    let image = |name: &str| {
        listed["images"].as_array().unwrap().iter().find(|image| image["name"] == name).unwrap()
    };
    check(image("python"), json!({"default": true, "languages": ["python", "bash", "c", "cpp"]}));
    let versions = &image("full")["versions"];
    assert_eq!(versions.as_object().unwrap().len(), 10, "{versions}");
    assert!(
        text(&versions["python"]).starts_with("3.") && text(&versions["js"]).starts_with("24.")
    );
}

#[test]
fn a_throwaway_run_ends_as_a_script_would() {
    let daemon = Daemon::start();
    let client = daemon.client();
    for (language, code, exit_code) in [
        (
            "js",
            "setTimeout(() => { console.log('end'); process.exitCode = 3 }, 3500); undefined",
            3,
        ),
        (
            "python",
            "import threading, time\nthreading.Thread(target=lambda: (time.sleep(.3), print('end'))).start()",
            0,
        ),
        (
            "java",
            "// void main(\nclass A { /* void main() */ }\nnew Thread(() -> { try { Thread.sleep(3500); } catch (Exception e) {} System.out.println(\"end\"); }).start();",
            0,
        ),
    ] {
        let run = client.call("directRunCode", json!({"language": language, "code": code}));
        check(&run, json!({"stdout": "end\n", "exit_code": exit_code, "notes": null}));
    }
}

#[test]
fn ordinary_code_neither_breaks_a_driver_nor_fails_in_silence() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    check(&sandbox.cell("js", "function process() {}; const Buffer = 5; 1"), json!({"value": "1"}));
    check(&sandbox.cell("js", "Buffer"), json!({"value": "5"}));
    has(text(&sandbox.cell("js", "let Buffer = 6")["error"]), "same keyword");
    has(
        sandbox.cell("js", "void require('http').createServer().listen(8124)")["notes"].to_string(),
        "only while the sandbox is awake",
    );
    check(
        &sandbox.cell("r", "k <- 7; closeAllConnections(); k"),
        json!({"value": "[1] 7", "state_lost": null}),
    );
    has(
        text(&sandbox.cell("java", "\nclass Q { Strng s; }")["error"]),
        "<cell 1>:2: error: Q needs [class Strng]",
    );
    check(&sandbox.python("%pip install --no-index absent"), json!({"status": "failed"}));
    has(sandbox.python("!exit 3")["notes"].to_string(), "exited with code 3");
}
