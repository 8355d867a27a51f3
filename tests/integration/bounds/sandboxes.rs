use serde_json::json;

use crate::support::*;

#[test]
fn a_sandbox_has_so_many_live_jobs_and_keeps_so_many_finished_ones() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let cell = |code| json!({"language": "bash", "code": code, "wait": 0});
    let first = sandbox.call("runCode", cell("until [ -e go ]; do sleep .1; done"));
    let queued: Vec<_> = (1..256).map(|_| sandbox.call("runCode", cell(":"))).collect();
    has(sandbox.refused("runCode", cell(":"), "limit_exceeded"), "256 live jobs");
    sandbox.write("go", "");
    sandbox.await_state("paused");

    // What has been read goes first, and so does what `exec` has passed on.
    sandbox.on_job("readJob", &queued[0], json!({}));
    for _ in 0..3 {
        stdout_of(&mut daemon.command(&["exec", &sandbox.id, "true"]));
    }
    let read = |run: &serde_json::Value| json!({"job_id": run["job_id"], "cursor": "0"});
    check(&sandbox.call("readJob", read(&first)), json!({"status": "ok"}));
    for _ in 0..3 {
        sandbox.call("runCommand", json!({"cmd": "cat", "background": true, "timeout": 0.01}));
        sandbox.await_state("paused");
    }
    has(sandbox.refused("readJob", read(&queued[0]), "not_found"), "its last 256");
    check(&sandbox.call("readJob", read(&queued[254])), json!({"status": "ok"}));
}

#[test]
#[ignore = "slow"]
fn finished_jobs_hold_so_much_output() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "base"}));
    let runs: Vec<_> = (0..10).map(|_| sandbox.command("head -c 60M /dev/zero")).collect();
    let kept: u64 = sandbox.output("cat /var/log/cryobox/* | wc -c").trim().parse().unwrap();
    assert_eq!(kept >> 20, 8 * 60);
    sandbox.refused("readJob", json!({"job_id": runs[0]["job_id"]}), "not_found");
}

#[test]
fn stdin_edits_pictures_values_and_descriptors_have_their_limits() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    daemon.forget_peak();
    let job = sandbox.call("runCommand", json!({"cmd": "sleep 999", "background": true}));
    let feed = json!({"job_id": job["job_id"], "stdin": "a".repeat(8 << 20)});
    (0..2).for_each(|_| drop(sandbox.call("controlJob", feed.clone())));
    has(sandbox.refused("controlJob", feed, "limit_exceeded"), "16 MiB");

    sandbox.output("truncate -s 17M big; yes | head -c 1M > small; printf '\\211PNG\\r\\n\\32\\n' > p; truncate -s 33M p");
    let edit = |path, all| json!({"path": path, "old_text": "y", "new_text": "y".repeat(40), "replace_all": all});
    for (path, all, code, refusal) in [
        ("big", false, "limit_exceeded", "16 MiB"),
        ("small", true, "limit_exceeded", "16 MiB"),
        ("small", false, "conflict", "occurs 524288 times"),
    ] {
        has(sandbox.refused("editSandboxFile", edit(path, all), code), refusal);
    }
    has(sandbox.call("readSandboxFile", json!({"path": "p"}))["notes"].to_string(), "32 MiB");

    let value =
        sandbox.call("runCode", json!({"code": "'a' * (40 << 20)", "max_output_bytes": 4 << 20}));
    assert!((2 << 20..3 << 20).contains(&text(&value["value"]).len()));
    let opens =
        "import os, resource; print(resource.getrlimit(resource.RLIMIT_NOFILE)); os.dup2(1, 65536)";
    let run = sandbox.python(opens);
    check(&run, json!({"status": "failed", "stdout": "(65536, 65536)\n"}));
    assert!(daemon.peak_mb() < 200, "the daemon took {} MiB", daemon.peak_mb());
}

#[test]
fn a_cell_says_when_pictures_notes_or_earlier_output_are_left_out() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let run = sandbox.python(
        "from PIL import Image; from IPython.display import HTML
display(*[Image.new('1', (1, 1))] * 101, *[HTML('a')] * 21)",
    );
    assert_eq!(run["images"].as_array().unwrap().len(), 100);
    let notes = run["notes"].to_string();
    assert_eq!(notes.matches("was saved to").count(), 20);
    for note in ["first 6 pictures", "100 of 101 pictures", "20 of 21 notes"] {
        has(&notes, note);
    }

    // The thread prints while a command, and no cell, keeps the sandbox running.
    sandbox.python(
        "import os, threading; os.mkfifo('go'); os.mkfifo('done')
def chat(): open('go').read(); print(end='a' * 100_000 + 'z'); open('done', 'w').close()
threading.Thread(target=chat).start()",
    );
    sandbox.output(": > go; cat done; sleep .5");
    let run = sandbox.call("runCode", json!({"code": "pass", "max_output_bytes": 1 << 20}));
    let (marker, kept) = text(&run["stdout"]).split_once('\n').unwrap();
    has(marker, "bytes from between cells omitted");
    assert!(kept.ends_with("az") && (64 << 10..100_000).contains(&kept.len()));
}

#[test]
#[ignore = "slow"]
fn finished_jobs_hold_so_much_memory_but_one_with_a_pools_workers_stays() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.python("import multiprocessing; pool = multiprocessing.Pool(2)");
    // Each holds 128 KiB.
    let flood = json!({"code": "import os; [os.write(fd, bytes(65536)) for fd in (1, 2)]", "max_output_bytes": 100});
    let runs: Vec<_> = (0..140).map(|_| sandbox.call("runCode", flood.clone())).collect();
    sandbox.refused("readJob", json!({"job_id": runs[0]["job_id"]}), "not_found");
    sandbox.on_job("readJob", &runs[20], json!({}));
    sandbox.call("runCode", json!({"code": "", "reset": true}));
    eventually("the workers have gone", || sandbox.output("pgrep -c python") == "1\n");
}

#[test]
#[ignore = "slow"]
fn python_forgets_the_text_of_its_oldest_cells_and_keeps_what_they_made() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.python("import linecache\ndef f(): return [linecache.getline('<cell 1>', 1), 7]");
    check(&sandbox.python("f()"), json!({"value": "['import linecache\\n', 7]"}));
    (0..5).for_each(|_| drop(sandbox.python(&format!("0 #{}", "a".repeat(7 << 20)))));
    check(&sandbox.python("f()"), json!({"value": "['', 7]"}));
}

#[test]
fn a_picture_that_is_too_long_or_does_not_fit_in_the_message_is_left_out() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let code = "import os; from PIL import Image; Image.new('1', (65536, 1)).save('long.png')
print('a' * (4 << 20)); display(*[Image.frombytes('RGB', (550, 550), os.urandom(907500))] * 2)";
    let call = sandbox.start("runCode", json!({"code": code, "max_output_bytes": 4 << 20}));
    let blocks = sandbox.client.reply(call)["result"]["content"].take();
    check(&blocks[1], json!({"type": "image"}));
    has(text(&blocks[2]["text"]), "do not fit");
    has(
        sandbox.call("readSandboxFile", json!({"path": "long.png"}))["notes"].to_string(),
        "too large",
    );
}
