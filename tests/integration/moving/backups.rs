//! Everything at once, with its ids, owners, images and tokens.

use std::fs;

use serde_json::json;

use super::{KEY, empty, scratch_file, with_tiny_image};
use crate::support::*;

#[test]
fn an_encrypted_backup_brings_back_everything_and_can_be_restored_twice() {
    let shared = "socket_group = '61000'";
    let from = with_tiny_image("overlay", shared);
    let as_alice =
        |daemon: &Daemon| Client::stdio(daemon.command_as(61001, 61000, &["mcp"])).initialized();
    let old = from.sandbox_with(json!({"sandbox_name": "old"}));
    old.output("echo overlay > f");
    from.reconfigure(&format!("storage = 'host'\n{shared}"));
    let hers = Sandbox::create(as_alice(&from), json!({"envs": {"TOKEN": "her-secret"}}));
    let job = hers
        .call("runCommand", json!({"cmd": "echo host > f; read a; echo $a$a", "background": true}));
    hers.await_file("f");
    let snapshot = hers.snapshot();
    stdout_of(&mut from.command(&["token", "create", "ci"]));
    let last_use = || stdout_of(&mut from.command(&["prune", "--dry-run", "--older-than", "1s"]));
    eventually("one is idle", || last_use().contains(&old.id));

    let [file, key] = ["backup", "key"].map(|name| scratch_file(&from, name));
    fs::write(&key, format!("\u{feff}{}", KEY.replace('\n', " \r\n"))).unwrap();
    has(stderr_of(&mut from.command_as(61001, 61000, &["backup", "/dev/null"])), "only root");
    stdout_of(&mut from.command(&["backup", &file, "--key", &key]));
    has(last_use(), &old.id);
    assert!(fs::read(&file).unwrap().starts_with(b"age-encryption.org/v1\n"));

    let to = empty("host", shared);
    has(stderr_of(&mut to.command(&["restore", &file])), "--key");
    has(stderr_of(&mut to.command(&["import", &file, "--key", &key])), "cryobox restore");
    let (old, hers) = (
        Sandbox { client: to.client(), id: old.id },
        Sandbox { client: as_alice(&to), id: hers.id },
    );
    for (restored, log) in
        [("2 sandboxes and 1 snapshots", "overlay\nx\n"), ("0 sandboxes", "overlay\nx\nx\n")]
    {
        let output = to.cli(&["restore", &file, "--key", &key]);
        assert!(output.status.success(), "{output:?}");
        has(String::from_utf8_lossy(&output.stderr), restored);
        assert_eq!(old.output("echo x >> f; cat f"), log);
    }
    hers.on_job("controlJob", &job, json!({"stdin": "ab\n"}));
    check(&hers.on_job("readJob", &job, json!({})), json!({"status": "ok", "stdout": "abab\n"}));
    let copy = Sandbox::create(as_alice(&to), json!({"from_snapshot": snapshot}));
    assert_eq!(copy.output("echo $TOKEN; cat f"), "her-secret\nhost\n");
    has(stdout_of(&mut to.command(&["token", "ls"])), "ci");
    has(stdout_of(&mut to.command(&["image", "ls"])), "tiny");
    for sandbox in [hers, copy] {
        sandbox.call("killSandbox", json!({}));
    }
}

#[test]
fn a_damaged_checkpoint_is_reported_and_spoils_neither_its_files_nor_the_rest() {
    let from = with_tiny_image("host", "autosave = false");
    let [harmed, whole] = [(); 2].map(|()| from.sandbox());
    harmed.output("echo harmed > f");
    harmed.hibernate();
    let folder = from.state.join("private/checkpoints").join(&from.checkpoints()[0]);
    fs::write(folder.join("checkpoint.img"), "rot").unwrap();
    whole.output("echo whole > f");
    let file = scratch_file(&from, "backup");
    has(
        stderr_of(&mut from.command(&["backup", &file])),
        &format!("{}: its memory is missing", harmed.id),
    );

    let to = empty("host", "");
    let said = stderr_of(&mut to.command(&["restore", &file]));
    assert!(said.contains(&harmed.id) && said.contains("restored 1 sandboxes"), "{said}");
    stdout_of(&mut to.command(&["restore", &file, "--files-only"]));
    for (id, word) in [(harmed.id, "harmed\n"), (whole.id, "whole\n")] {
        assert_eq!(Sandbox { client: to.client(), id }.output("cat f"), word);
    }
}

#[test]
fn a_backup_has_the_volumes_and_no_secrets_value() {
    let from = with_tiny_image("host", "");
    assert!(from.set_secret("TOKEN --host a.test", "the-value").status.success());
    let sandbox = from.sandbox_with(json!({"volumes": {"/data": "kept"}, "secrets": ["TOKEN"]}));
    sandbox.output(
        "cd /data; mkdir d; echo 1 > d/f; chmod 500 d; chown 7:8 d/f; ln d/f hard; \
         ln -s /etc/hostname link; truncate -s 90G sparse",
    );
    let describe =
        "cd /data; stat -c '%n %a %u:%g %h %s' d/f hard link sparse; stat -c %a d; cat hard";
    let (before, file) = (sandbox.output(describe), scratch_file(&from, "backup"));
    has(String::from_utf8(from.cli(&["backup", &file]).stderr).unwrap(), "no secret's value");
    let to = empty("overlay", "");
    for _ in 0..2 {
        stdout_of(&mut to.command(&["restore", &file]));
    }
    assert_eq!(Sandbox { client: to.client(), id: sandbox.id.clone() }.output(describe), before);
    assert_eq!(stdout_of(&mut to.command(&["secret", "ls", "--json"])), "[]\n");
}
