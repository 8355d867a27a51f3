//! Uploads from the host, by `file://` and `--share`.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

/// Runs a script in the scratch folder, then shares its `shared` folder.
fn sharing(daemon: &Daemon, script: &str) -> Sandbox {
    let mut shell = daemon.program("sh");
    shell
        .args(["-ec", &format!("mkdir shared; cd shared; {script}")])
        .current_dir(daemon.scratch());
    assert!(shell.status().unwrap().success());
    let mut command = daemon.command(&["mcp", "--share"]);
    command.arg(daemon.scratch().join("shared"));
    Sandbox::create(Client::stdio(command).initialized(), json!({}))
}

fn upload(from: &Path, to: &str) -> Value {
    json!({"file_list": [{"save_path": to, "file": format!("file://{}", from.display())}]})
}

#[test]
fn only_files_under_a_shared_folder_are_read() {
    let daemon = Daemon::start();
    let sandbox = sharing(
        &daemon,
        "echo 'echo ran' > 'a b'; chmod +x 'a b'; echo no > ../secret; ln -s ../secret link; mkfifo fifo",
    );
    let shared = daemon.scratch().join("shared");
    let written = sandbox.call("writeSandboxFiles", upload(&shared.join("a%20b"), "~"));
    check(&written["files"][0], json!({"path": "/home/user/a b", "size": 9}));
    assert_eq!(sandbox.output("'./a b'"), "ran\n");

    for (name, code) in [
        ("link", "forbidden"),
        ("../secret", "forbidden"),
        ("../absent", "forbidden"),
        ("absent", "not_found"),
        ("fifo", "invalid_argument"),
    ] {
        sandbox.refused("writeSandboxFiles", upload(&shared.join(name), "x"), code);
    }
    let on_socket = Sandbox { client: daemon.socket().initialized(), id: sandbox.id.clone() };
    has(
        on_socket.refused("writeSandboxFiles", upload(&shared.join("a%20b"), "x"), "forbidden"),
        "--share",
    );
}

#[test]
fn a_repository_merges_with_its_modes_links_and_git_but_not_what_git_ignores() {
    let daemon = Daemon::start();
    let sandbox = sharing(
        &daemon,
        "git init -q; mkdir build empty; printf 'build\\n*.log\\nlogs\\n' > .gitignore; echo x > run; chmod 755 run; \
         ln -s /etc/hostname link; touch build/a build/b tracked.log; git add -A; git add -f tracked.log; \
         git -c user.name=t -c user.email=t@example.com commit -qm first",
    );
    sandbox.write("repo/mine", "was here");
    sandbox.write("repo/run", "replaced");
    let source = upload(&daemon.scratch().join("shared"), "repo");
    let written = sandbox.call("writeSandboxFiles", source.clone());
    assert!(written["files"][0]["file_count"].as_u64().unwrap() > 4);
    has(written["notes"].to_string(), "2 git-ignored files");
    let state =
        sandbox.output("cd repo; git status --short; git reflog | wc -l; readlink link; ls");
    assert_eq!(state, "?? mine\n1\n/etc/hostname\nempty\nlink\nmine\nrun\ntracked.log\n");

    check(
        &sandbox.call("writeSandboxFiles", merged(source, json!({"include_ignored": true}))),
        json!({"notes": null}),
    );
    assert_eq!(sandbox.output("ls repo/build"), "a\nb\n");
}
