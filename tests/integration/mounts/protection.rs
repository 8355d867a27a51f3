//! What keeps a writable mount from harming the host.

use nix::sys::signal::Signal;

use super::*;

/// Those of the commands that succeed in the folder, one on a line.
fn succeeding(sandbox: &Sandbox, folder: &str, commands: &[&str]) -> String {
    let attempts = commands.iter().map(|it| format!("({it}) >/dev/null 2>&1 && echo '{it}'; "));
    sandbox.output(&format!("cd {folder}; {} true", attempts.collect::<String>()))
}

#[test]
fn what_the_host_would_run_is_read_only_and_git_can_still_read() {
    let daemon = Daemon::start();
    on_host(
        &daemon,
        "git init -q p; cd p; mkdir .vscode absent; touch .envrc; git init -q sub/inner; git init -q a/b/c/d/e
        git config -f .gitmodules submodule.a.path absent; git config -f .gitmodules submodule.b.path a/b/c/d/e
        chown -R 61001 .",
    );
    let listing = || on_host(&daemon, "find p/.git | sort");
    let (before, client) = (listing(), sharing(&daemon, "--share-rw"));
    client.refused("createSandbox", mounting(&daemon, &["p:/p:unprotected"]), "forbidden");
    client.refused("createSandbox", mounting(&daemon, &["p/.git:/g:rw"]), "forbidden");
    let sandbox = Sandbox::create(client, mounting(&daemon, &["p:/p"]));
    has(sandbox.output("cd /p; echo 1 > f; git status --short"), "?? f");
    sandbox.output("cd /p; touch g; ln g sub/g");
    let attempts = [
        "touch .git/hooks/pre-commit",
        "echo >> .git/config",
        "echo x > .git/commondir",
        "git add f",
        "mv .git old",
        "ln .git/config hard",
        "touch .vscode/tasks.json",
        "echo >> .envrc",
        "echo >> sub/inner/.git/config",
        "mv sub/inner sub/old",
        "mv sub old",
        "git init absent",
        "echo >> a/b/c/d/e/.git/config",
    ];
    assert_eq!(succeeding(&sandbox, "/p", &attempts), "");
    // An editor replaces a file, which takes the mount off it.
    let gofer_mounts = || shell(&format!("cat /proc/{}/mountinfo", daemon.gofer(&sandbox.id)));
    for restart in [None, Some(Signal::SIGKILL), Some(Signal::SIGTERM)] {
        restart.into_iter().for_each(|signal| daemon.restart(signal));
        sandbox.output("true");
        on_host(
            &daemon,
            "cd p; git config a.b c; touch new; chown 61001 new .git/config; mv new .envrc",
        );
        eventually("it is protected again", || gofer_mounts().contains("/mounts/0/.envrc "));
        assert_eq!(succeeding(&sandbox, "/p", &attempts), "");
    }
    assert_eq!(listing(), before);

    let mount = format!("{}/p:/p:unprotected", daemon.scratch().display());
    let id = stdout_of(&mut daemon.command(&["create", "base", "--mount", &mount]));
    let unprotected = Sandbox { client: daemon.client(), id: id.trim().into() };
    unprotected.hibernate();
    unprotected.output(&format!("cd /p; git add f; {COMMIT} -m first"));
    assert_eq!(on_host(&daemon, "git -C p log --format=%s"), "first\n");
}

#[test]
fn a_protected_name_that_appears_is_protected_from_the_next_wake() {
    let daemon = Daemon::start();
    on_host(&daemon, "mkdir p");
    let sandbox = Sandbox::create(sharing(&daemon, "--share-rw"), mounting(&daemon, &["p:/p"]));
    sandbox.bash("k=7; exec 7>> /p/.envrc");
    sandbox.hibernate();
    on_host(&daemon, "mkdir p/.claude; touch p/.mcp.json");
    has(sandbox.command("true")["notes"].to_string(), "/p/.claude, /p/.mcp.json, /p/.envrc");
    let attempts = ["touch .claude/settings.json", "echo >> .mcp.json", "rm .mcp.json"];
    assert_eq!(succeeding(&sandbox, "/p", &attempts), "");
    // It still wakes with one of them open for writing, and says nothing twice.
    sandbox.hibernate();
    check(&sandbox.bash("echo $k"), json!({"stdout": "7\n", "notes": null}));
    assert_eq!(succeeding(&sandbox, "/p", &attempts), "");
}

#[test]
fn a_search_that_gives_up_says_so() {
    let daemon = Daemon::start();
    on_host(&daemon, "mkdir -p p/many; cd p/many; seq 20001 | xargs touch");
    let created =
        sharing(&daemon, "--share-rw").call("createSandbox", mounting(&daemon, &["p:/p"]));
    has(created["notes"].to_string(), "/p has too many files to search");
}

#[test]
fn a_read_only_mount_is_read_only_through_a_writable_one_around_it() {
    // Without directfs, it is the gofer that renames.
    ["", "directfs = false"].into_iter().map(Daemon::configured).for_each(check_inner_mounts);
}

fn check_inner_mounts(daemon: Daemon) {
    on_host(&daemon, "mkdir -p p/in/data p/more");
    let mounts = mounting(&daemon, &["p:/p", "p/in/data:/p/in/data:ro"]);
    let sandbox = Sandbox::create(sharing(&daemon, "--share-rw"), mounts);
    let attempts = ["touch in/data/f", "mv in/data in/old", "mv in old", "echo >> more/f"];
    assert_eq!(succeeding(&sandbox, "/.cryobox/mounts/0", &attempts), "echo >> more/f\n");
    let more = mounting(&daemon, &["p/more:/more:ro"]);
    let more = merged(more, json!({"from_snapshot": sandbox.snapshot()}));
    let copy = Sandbox::create(sharing(&daemon, "--share-rw"), more);
    assert_eq!(succeeding(&copy, "/.cryobox/mounts/0", &attempts), "");
}

#[test]
fn no_set_id_bit_and_no_file_of_the_guests_root_outlasts_an_instance() {
    let daemon = Daemon::start();
    on_host(
        &daemon,
        "mkdir p; touch p/own target; chown -R 61001:61001 p; chmod 4755 p/own target",
    );
    let arguments = merged(mounting(&daemon, &["p:/p"]), json!({"user": "user"}));
    let sandbox = Sandbox::create(sharing(&daemon, "--share-rw"), arguments);
    let make = |name: &str| {
        let target = daemon.scratch().join("target");
        let cmd = format!(
            "cd /p; mkdir {name}; touch {name}/f; chmod 6755 {name}/f; ln -s {target:?} {name}/link"
        );
        check(
            &sandbox.call("runCommand", json!({"cmd": cmd, "user": "root"})),
            json!({"status": "ok"}),
        );
    };
    let odd =
        || on_host(&daemon, "find p ! -uid 61001 -o ! -gid 61001 -o -perm /6000 | sort | xargs");
    make("first");
    sandbox.output("cd /p; touch users; chmod 6755 users");
    sandbox.hibernate();
    assert_eq!(odd(), "p/own\n");
    make("second");
    daemon.restart(Signal::SIGKILL);
    stdout_of(&mut daemon.command(&["kill", &sandbox.id]));
    assert_eq!(odd(), "p/own\n");
    assert_eq!(on_host(&daemon, "stat -c %u:%a target p/second/f"), "0:4755\n61001:755\n");
}
