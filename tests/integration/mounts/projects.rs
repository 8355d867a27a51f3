//! `cryobox diff` and `apply`.

use std::process::Command;

use super::*;

fn command(daemon: &Daemon, arguments: &[&str]) -> Command {
    let mut command = daemon.command(arguments);
    command.current_dir(daemon.scratch());
    command
}

#[test]
fn changes_come_back_but_for_what_is_ignored_or_has_changed_on_the_host() {
    let daemon = Daemon::start();
    on_host(
        &daemon,
        &format!(
            "git init -q p; cd p; mkdir -p old/deep kind/empty/too; echo '*.log' > .gitignore; echo local > .git/info/exclude
            for f in edited untouched both run old/deep/gone kind/f tracked.log; do echo 1 > $f; done
            git add -Af; {COMMIT} -m first; cd ..; cp -a p original"
        ),
    );
    let sandbox =
        daemon.sandbox_with(json!({"image": "base", "sandbox_name": "box", "user": "user"}));
    stdout_of(&mut command(&daemon, &["cp", "p", "box:p"]));
    sandbox.output(
        "cd p; : > .git/info/exclude; echo 2 | tee -a edited tracked.log new.log local 'a b'; \
         rm -r old kind; echo 3 > kind; chmod +x run; ln -s edited link; touch .git/hooks/pre-commit",
    );
    let patch = stdout_of(&mut command(&daemon, &["diff", "box:p", "p"]));
    has(&patch, "--- a/edited\n+++ b/edited\n@@ -1 +1,2 @@\n 1\n+2\n");
    has(&patch, "old mode 100644\nnew mode 100755");

    sandbox.output("echo sandbox > p/both");
    on_host(&daemon, "echo host | tee p/both p/untouched");
    has(
        stderr_of(&mut command(&daemon, &["apply", "box:p", "p"])),
        "changed on the host too (both)",
    );
    assert_eq!(on_host(&daemon, "cat p/edited"), "1\n");
    let applied = stdout_of(&mut command(&daemon, &["apply", "--force", "box:p", "p"]));
    let expected = "D kind/f\nD old/deep/gone\nA a b\nM both\nM edited\nA kind\nA link\nM run\nM tracked.log\n";
    assert_eq!(applied, expected);
    let state = on_host(
        &daemon,
        "cd p; cat both untouched link kind; test -x run; ls; test ! -e .git/hooks/pre-commit",
    );
    assert_eq!(
        state,
        "sandbox\nhost\n1\n2\n3\na b\nboth\nedited\nkind\nlink\nrun\ntracked.log\nuntouched\n"
    );

    // The next changes count from there, also in a copy.
    let copy = daemon.sandbox_with(json!({"from_snapshot": sandbox.snapshot()}));
    copy.output("echo 3 >> p/edited");
    assert_eq!(
        stdout_of(&mut command(&daemon, &["apply", &format!("{}:p", copy.id), "p"])),
        "M edited\n"
    );
    assert_eq!(stdout_of(&mut command(&daemon, &["diff", "box:p", "p"])), "");
}

#[test]
fn each_host_folder_gets_the_changes_that_it_lacks() {
    let daemon = Daemon::start();
    on_host(&daemon, "mkdir p; echo 1 | tee p/f p/gone; cp -a p trial; ln -s p link");
    let sandbox = daemon.sandbox_with(json!({"image": "base", "sandbox_name": "box"}));
    stdout_of(&mut command(&daemon, &["cp", "p", "box:p"]));
    let apply = |folder| stdout_of(&mut command(&daemon, &["apply", "box:p", folder]));
    sandbox.output("cd p; echo 2 | tee f new; rm gone");
    assert_eq!(apply("trial"), "D gone\nM f\nA new\n");
    on_host(&daemon, "rm -r trial; cp -a p trial");
    assert_eq!([apply("trial"), apply("p")], ["D gone\nM f\nA new\n"; 2]);
    sandbox.output("cd p; echo 1 > f; rm new");
    assert_eq!([apply("link"), apply("trial")], ["D new\nM f\n"; 2]);
    assert_eq!(apply("p"), "");
}

#[test]
fn apply_writes_what_the_host_would_run_only_when_forced() {
    let daemon = Daemon::start();
    on_host(&daemon, "mkdir p");
    let sandbox = daemon.sandbox_with(json!({"image": "base", "sandbox_name": "box"}));
    sandbox.output("mkdir -p p/.vscode; cd p; touch .envrc .vscode/tasks.json plain");
    has(stderr_of(&mut command(&daemon, &["apply", "box:p", "p"])), "(.envrc, .vscode/tasks.json)");
    assert_eq!(on_host(&daemon, "ls -A p"), "");
    has(stdout_of(&mut command(&daemon, &["apply", "--force", "box:p", "p"])), "A .envrc");
}

#[test]
fn apply_never_writes_through_a_link() {
    let daemon = Daemon::start();
    on_host(&daemon, "mkdir p outside; echo 1 > outside/f; ln -s ../outside p/link");
    let sandbox = daemon.sandbox_with(json!({"image": "base", "sandbox_name": "box"}));
    sandbox.output("mkdir -p p/link; echo 2 > p/link/f; touch p/other");
    has(
        stderr_of(&mut command(&daemon, &["apply", "--force", "box:p", "p"])),
        "in their way (link/f)",
    );
    assert_eq!(on_host(&daemon, "cat outside/f; ls p"), "1\nlink\n");
}
