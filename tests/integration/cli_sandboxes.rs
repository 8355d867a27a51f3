//! The commands by which people make, use and end sandboxes.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::*;

/// Runs a script in the scratch folder, with cryobox on the path and a sandbox called box.
#[track_caller]
fn typed(daemon: &Daemon, script: &str) -> String {
    let script =
        format!("PATH=${{0%/*}}:$PATH; cryobox create --name box --reuse >/dev/null; {script}");
    let mut bash = daemon.program("bash");
    stdout_of(bash.args(["-euo", "pipefail", "-c", &script, CRYOBOX]).current_dir(daemon.scratch()))
}

#[test]
fn sandboxes_are_made_listed_and_killed() {
    let daemon = Daemon::start();
    let id = typed(
        &daemon,
        "B=2 cryobox create base -m 1g --cpus 1 -e A=1 -e B -l team=x --allow-host a.test",
    );
    let listed: Value =
        serde_json::from_str(&typed(&daemon, "cryobox ls --json -l team=x")).unwrap();
    check(
        &listed[0],
        json!({"sandbox_id": id.trim(), "image": "base", "memory_mb": 1024, "network": "allowlist"}),
    );
    assert_eq!(typed(&daemon, &format!("cryobox exec {} printenv A B", id.trim())), "1\n2\n");
    assert_eq!(
        typed(&daemon, "cryobox ls | awk '{print $2, $4}' | LC_ALL=C sort"),
        "- base\nNAME IMAGE\nbox python\n"
    );
    has(stderr_of(&mut daemon.command(&["create", "-m", "much"])), "512m or 4g");
    has(stderr_of(&mut daemon.command(&["kill", "nobody", "box"])), "not_found");
    assert_eq!(typed(&daemon, "cryobox kill $(cryobox ls -q) | wc -l; cryobox ls -q"), "2\n");
    let completed = "source <(cryobox completions bash); COMP_WORDS=(cryobox c) COMP_CWORD=1
        set +u; _cryobox cryobox c cryobox; echo ${COMPREPLY[@]}";
    assert_eq!(typed(&daemon, completed), "call create console cp completions\n");
}

#[test]
fn exec_passes_on_arguments_bytes_and_the_exit_code() {
    let daemon = Daemon::start();
    for (script, said) in [
        ("cryobox exec -w /tmp -e A='$b c' box -- printf '%s|' -x '$A' 'a b'", "-x|$A|a b|"),
        (
            "cryobox exec -w /tmp -e A='$b c' box sh -c 'echo $PWD $A; echo e >&2; exit 3' 2>&1 || echo $?",
            "/tmp $b c\ne\n3\n",
        ),
        (
            "head -c 30M /dev/urandom >in; cryobox exec -i box cat <in | cmp - in; echo same",
            "same\n",
        ),
        (
            "echo unread | cryobox exec box cat; { yes || true; } | cryobox exec -i box head -n 1",
            "y\n",
        ),
        ("cryobox exec box yes | head -n 1 || echo $?", "y\n141\n"),
        ("cryobox exec box nosuch 2>&- || echo $?", "127\n"),
        ("cryobox exec box ./nosuch 2>&- || echo $?", "127\n"),
        ("cryobox exec box sh -c 'kill $$' 2>&- || echo $?", "143\n"),
        ("echo 'echo $((6 * 7)); exit 4' | cryobox shell box || echo $?", "42\n4\n"),
        ("cryobox exec box sh -c '(sleep 1; seq 999999; touch done) &' >/dev/null", ""),
        ("cryobox exec box sh -c 'until [ -e done ]; do sleep 0.1; done'", ""),
    ] {
        assert_eq!(typed(&daemon, script), said, "{script}");
    }
    let sandbox = Sandbox { client: daemon.client(), id: "box".into() };
    let mut exec =
        daemon.command(&["exec", "box", "sleep", "999"]).stdout(Stdio::null()).spawn().unwrap();
    eventually("it runs", || sandbox.describe()["jobs"][0]["summary"] == "sleep 999");
    exec.kill().and_then(|()| exec.wait()).unwrap();
    sandbox.await_state("paused");
}

#[test]
fn cp_copies_files_and_folders_both_ways_as_docker_does() {
    let daemon = Daemon::start();
    let script = "mkdir -p d/sub d/empty; echo 1 >'d/sub/é f'; echo true >d/run; chmod +x d/run
        ln -s run d/link; echo '*' >d/.gitignore; head -c 9M /dev/urandom >d/big
        cryobox cp d box:new; cryobox cp d box:/tmp; cryobox cp d/. box:/srv; cryobox cp d/run box:
        cryobox exec box sh -c './run && new/run && /tmp/d/run && /srv/link'
        mkdir into; cryobox cp box:new back; cryobox cp box:new into; cryobox cp box:new/. into
        diff -r d back; diff -r d into/new; cmp d/big into/big; test -L back/link; back/run
        cryobox cp box:run renamed; ./renamed; cryobox cp box:run into/new/sub; into/new/sub/run
        ln -s /dev/null null; cryobox cp box:run null && exit 1; test -L null; rm null
        cryobox cp box:missing renamed 2>&1 || ./renamed; ls -A";
    let said = typed(&daemon, script);
    assert!(said.contains("not_found") && said.ends_with("\nback\nd\ninto\nrenamed\n"), "{said}");
    has(stderr_of(&mut daemon.command(&["cp", "a", "b"])), "SANDBOX:PATH");
    has(stderr_of(&mut daemon.command(&["cp", "missing", "box:"])), "cannot read");
}

#[test]
fn cp_and_a_downloads_url_take_files_from_one_sandbox_to_another() {
    let daemon = Daemon::configured(Web::CONFIG);
    let new = |name| {
        daemon.sandbox_with(json!({"sandbox_name": name, "image": "base", "network": "none"}))
    };
    let (from, to) = (new("from"), new("to"));
    from.output("mkdir -p d/sub; echo 'echo ran' >d/é; chmod +x d/é; ln -s ../é d/sub/link");
    for (source, target) in [("d", "/tmp"), ("d", "renamed"), ("d/.", "/srv"), ("d/é", "one")] {
        stdout_of(&mut daemon.command(&["cp", &format!("from:{source}"), &format!("to:{target}")]));
    }
    assert_eq!(to.output("/tmp/d/sub/link; renamed/é; /srv/é; ./one"), "ran\n".repeat(4));

    let download = from.call("downloadSandboxFiles", json!({"path": "d/é"}))["files"][0].take();
    let upload = |id: &str, file| json!({"sandbox_id": id, "file_list": [{"save_path": "/opt/", "file": file}]});
    for place in [&download["url"], &download["host_path"]] {
        let written = to.call("writeSandboxFiles", upload(&to.id, place));
        check(&written["files"][0], json!({"path": "/opt/é", "sha256": download["sha256"]}));
    }
    let web = Web::new(&daemon, "other");
    let theirs = web.call("createSandbox", json!({"image": "base", "network": "none"})).unwrap();
    let id = text(&theirs["sandbox_id"]);
    has(web.call("writeSandboxFiles", upload(id, &download["url"])).unwrap_err(), "forbidden");
    let own =
        web.call("downloadSandboxFiles", json!({"sandbox_id": id, "path": "/etc/passwd"})).unwrap();
    web.call("writeSandboxFiles", upload(id, &own["files"][0]["url"])).unwrap();
    web.call("killSandbox", json!({"sandbox_id": id})).unwrap();
}
