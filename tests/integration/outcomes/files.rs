//! What the tools do to files, and say of them.

use serde_json::json;

use crate::support::*;

#[test]
fn a_change_reaches_watchers_and_hard_links_and_spares_a_program_in_use() {
    let daemon = Daemon::start();
    let sandbox = daemon.full_sandbox();
    sandbox.write("app.js", "require('fs').writeFileSync('seen-1', '')");
    sandbox.output("ln app.js link.js; cp /usr/bin/sleep program");
    let cmd = "node --watch app.js";
    let job = sandbox.call("runCommand", json!({"cmd": cmd, "background": true, "wait": 0}));
    for round in 1..=3 {
        sandbox.await_file(&format!("seen-{round}"));
        eventually("node waits for a change", || {
            let run = sandbox.on_job("readJob", &job, json!({"wait": 0}));
            text(&run["stdout"]).contains("Waiting for file changes")
        });
        let (old, new) = (format!("seen-{round}"), format!("seen-{}", round + 1));
        sandbox
            .call("editSandboxFile", json!({"path": "app.js", "old_text": old, "new_text": new}));
    }
    sandbox.write("link.js", "1");
    assert_eq!(sandbox.output("cat app.js"), "1");
    sandbox.output("ln program in-use");
    sandbox.write("program", "");
    sandbox.output("cmp in-use /usr/bin/sleep && test ! -s program");

    sandbox.write("run", "#!/bin/bash\ntouch begun; read line\necho old\n");
    let job = sandbox.call("runCommand", json!({"cmd": "bash run", "background": true}));
    sandbox.await_file("begun");
    sandbox.write("run", &"echo new\n".repeat(20));
    sandbox.on_job("controlJob", &job, json!({"stdin": "\n"}));
    check(&sandbox.on_job("readJob", &job, json!({})), json!({"stdout": "old\n"}));
}

#[test]
fn a_file_that_has_no_room_to_grow_stays_as_it_was() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base", "memory_mb": 256, "disk_mb": 64}));
    assert!(daemon.has_limits(&sandbox.id, 256, 64));
    sandbox.write("kept", "old");
    // Room for the upload, but not for a second copy.
    sandbox.command("ln kept link; head -c 12M /dev/zero > room; yes > big; rm room");
    eventually("the room is free", || {
        sandbox.command("head -c 9M /dev/zero > room; s=$?; rm room; exit $s")["status"] == "ok"
    });
    let write = json!({"file_list": [{"save_path": "kept", "content": "x".repeat(8 << 20)}]});
    says_disk_is_full(sandbox.refused("writeSandboxFiles", write, "limit_exceeded"));
    assert_eq!(sandbox.output("cat kept link"), "oldold");
}

#[test]
fn running_out_of_memory_by_making_files_is_blamed_on_the_files() {
    let daemon = Daemon::on_storage("overlay", "");
    let sandbox = daemon.sandbox_with(json!({"memory_mb": 128, "disk_mb": 512}));
    assert!(daemon.has_limits(&sandbox.id, 128, 512));
    let run = sandbox.command("python3 -Sc 'x = b\"x\" * (200 << 20); input()' < /dev/zero");
    has(run["notes"].to_string(), "Use less at a time");
    let run = sandbox.python("import os\nos.mkdir('many')\nfor n in range(300000): os.close(os.open(f'many/{n}', os.O_CREAT))");
    check(&run, json!({"status": "out_of_memory"}));
    has(run["notes"].to_string(), "mostly in /home/user/many:");
}

#[test]
fn another_encoding_a_url_and_a_long_job_are_told_for_what_they_are() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    sandbox.output(r"printf 'caf\351' > latin; (printf x; yes é | head -20000 | tr -d '\n') > cut");
    let notes = |path| sandbox.call("readSandboxFile", json!({"path": path}))["notes"].to_string();
    has(notes("latin"), "not UTF-8");
    assert!(!notes("cut").contains("UTF-8"));

    let url = json!({"path": "file:///home/user/latin"});
    for tool in ["readSandboxFile", "downloadSandboxFiles"] {
        has(sandbox.refused(tool, url.clone(), "invalid_argument"), "is a URL");
    }
    has(sandbox.refused("listSandboxFiles", url, "forbidden"), "shared folder");

    let long = format!("cd /tmp\n{}sleep 98\n", "export A=1\n".repeat(50));
    for cmd in ["cd /tmp\n\n  sleep 99", &long] {
        sandbox.call("runCommand", json!({"cmd": cmd, "background": true, "wait": 0}));
    }
    let jobs = sandbox.describe()["jobs"].take();
    check(&jobs[0], json!({"summary": "cd /tmp; sleep 99"}));
    let summary = text(&jobs[1]["summary"]);
    assert!(summary.starts_with("cd /tmp; ") && summary.ends_with("; sleep 98"), "{summary}");
    assert!(summary.chars().count() < 120);
}
