//! Reading and editing one file.

use serde_json::json;

use crate::support::*;

#[test]
fn an_edit_changes_only_the_bytes_that_it_names() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.output(
        r"printf 'cc\ta.c\r\n# caf\351 abc\r\nend\r\nend\r\n' > run; chmod 751 run; cp run before",
    );
    let edit = |old: &str, new: &str| json!({"path": "run", "old_text": old, "new_text": new});
    check(&sandbox.call("editSandboxFile", edit("a.c", "b.c")), json!({"replacements": 1}));
    assert_eq!(sandbox.output("cmp -l before run | wc -l; stat -c %a run"), "1\n751\n");

    has(sandbox.refused("editSandboxFile", edit("end", "x"), "conflict"), "lines [3, 4]");
    has(sandbox.refused("editSandboxFile", edit("cc b.c", "x"), "not_found"), "line 1:");
    sandbox.refused("editSandboxFile", edit("", "x"), "invalid_argument");
    sandbox.call("editSandboxFile", edit("abc\nend", "abc\nnew\nend"));
    check(
        &sandbox.call("editSandboxFile", merged(edit("end\n", ""), json!({"replace_all": true}))),
        json!({"replacements": 2}),
    );
    sandbox.output(r"printf 'cc\tb.c\r\n# caf\351 abc\r\nnew\r\n' | cmp - run");
}

#[test]
fn edits_sent_at_once_all_land() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.write("f", "abcdefgh");
    let edit = |letter: char| json!({"path": "f", "old_text": letter, "new_text": letter.to_ascii_uppercase()});
    for call in
        ('a'..='h').map(|letter| sandbox.start("editSandboxFile", edit(letter))).collect::<Vec<_>>()
    {
        sandbox.client.outcome(call).unwrap();
    }
    assert_eq!(sandbox.output("cat f"), "ABCDEFGH");
}

#[test]
fn reading_is_bounded_whatever_the_file() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"memory_mb": 128}));
    sandbox.output(
        "seq 20000 > log; cp log short; truncate -s 2G log; (head -c 50M /dev/zero | tr '\\0' x; echo; echo next) > line; \
         mkfifo fifo; printf 'Köln\\nzwei\\n' | iconv -t UTF-16 > wide",
    );
    let read = |arguments| sandbox.call("readSandboxFile", arguments);
    let wanted: String = (10..=20).map(|n| format!("{n}\n")).collect();
    check(
        &read(json!({"path": "log", "offset": 10, "limit": 11})),
        json!({"content": wanted, "next_offset": 21}),
    );
    check(
        &read(json!({"path": "short", "offset": 20000})),
        json!({"content": "20000\n", "next_offset": null}),
    );
    has(read(json!({"path": "short", "offset": 30000}))["notes"].to_string(), "only 20000 lines");

    let line = read(json!({"path": "line"}));
    assert_eq!((text(&line["content"]).len(), &line["next_offset"]), (32 << 10, &json!(2)));
    has(line["notes"].to_string(), "line 1 is cut");
    check(&read(json!({"path": "line", "offset": 2})), json!({"content": "next\n"}));
    check(&read(json!({"path": "wide"})), json!({"content": "Köln\nzwei\n"}));
    for path in ["fifo", "~", "/dev/zero", "/usr/bin/ls"] {
        sandbox.refused("readSandboxFile", json!({"path": path}), "invalid_argument");
    }
}
