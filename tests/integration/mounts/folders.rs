//! What a sandbox can do in a host folder, and who may give it one.

use nix::sys::signal::Signal;

use super::*;

#[test]
fn edits_show_on_both_sides_and_only_shared_folders_can_be_mounted() {
    let daemon = Daemon::start();
    on_host(
        &daemon,
        "mkdir -p data/sub; echo 1 > data/a.csv; ln -s /etc out; chown -R 61001:61001 data",
    );
    let url = format!("file://{}/data", daemon.scratch().display());
    let reader = sharing(&daemon, "--share");
    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "0"}});
    has(reader.request("initialize", hello)["result"]["instructions"].to_string(), "scratch");
    let listed = reader.call("listSandboxFiles", json!({"path": url}));
    check(&listed["paths"][0]["file_list"][0], json!({"path": format!("{url}/a.csv"), "size": 2}));
    reader.refused("listSandboxFiles", json!({"path": format!("{url}/../out")}), "forbidden");
    for (mount, code) in [
        ("data:/data:rw", "forbidden"),
        ("out:/data", "forbidden"),
        ("..:/data", "forbidden"),
        ("absent:/data", "not_found"),
        ("data/a.csv:/data", "invalid_argument"),
        ("data:/proc/x", "invalid_argument"),
        ("data", "invalid_argument"),
    ] {
        reader.refused("createSandbox", mounting(&daemon, &[mount]), code);
    }
    let data = mounting(&daemon, &["data:/data"]);
    daemon.socket().initialized().refused("createSandbox", data.clone(), "forbidden");
    let created = reader.call("createSandbox", data.clone());
    has(created["notes"].to_string(), "--share-rw");
    let reader = Sandbox { client: reader, id: text(&created["sandbox_id"]).into() };
    for path in ["/data", "/.cryobox/mounts/0", "/.cryobox/mounts/1", "/.cryobox/mounts"] {
        has(reader.command(&format!("touch {path}/new"))["stderr"].to_string(), "Read-only");
    }

    let writer = Sandbox::create(sharing(&daemon, "--share-rw"), data);
    writer.output("cd /data; echo 2 >> a.csv; mkdir -p new/deep; echo 3 > new/deep/b; ln -s /etc/hostname link");
    writer.write("/data/c", "4\n");
    let owners = on_host(
        &daemon,
        "cd data; cat a.csv new/deep/b c; stat -c %u:%g new new/deep/b c link | uniq",
    );
    assert_eq!(owners, "1\n2\n3\n4\n61001:61001\n");
    on_host(&daemon, "cd data; echo 5 > next; mv next a.csv; rm c");
    assert_eq!(
        reader.output("cd /data; cat a.csv link; ls"),
        "5\nsandbox\na.csv\nlink\nnew\nsub\n"
    );

    let as_user = merged(mounting(&daemon, &["data:/home/user"]), json!({"user": "user"}));
    Sandbox::create(sharing(&daemon, "--share-rw"), as_user)
        .output("echo 6 > mine; echo 7 >> sub/../mine");
    assert_eq!(on_host(&daemon, "stat -c %u:%g data/mine"), "61001:61001\n");
    let state = format!("{}:/x", daemon.state.parent().unwrap().display());
    has(stderr_of(&mut daemon.command(&["create", "--mount", &state])), "cryobox's own files");
}

#[test]
fn a_mount_gives_no_more_than_its_caller_could_open() {
    let daemon = Daemon::configured("socket_group = '61000'");
    on_host(
        &daemon,
        "mkdir -m 700 closed; mkdir -p own/a own/b/inner; echo no | tee closed/f own/a/roots own/a/others
        chown 61001 own own/a own/b own/b/inner; chown 61002 own/a/others; chmod 600 own/a/*",
    );
    let create = |mount: &str| {
        let mut command = daemon.command_as(USER, 61000, &["create", "base", "--mount", mount]);
        command.current_dir(daemon.scratch());
        command
    };
    has(stderr_of(&mut create("closed:/m")), "may not open");
    let id = stdout_of(create("own/a:/m").args(["-v", "./own/b/inner:/n"])).trim().into();
    let client = Client::stdio(daemon.command_as(USER, 61000, &["mcp"])).initialized();
    let sandbox = Sandbox { client, id };
    let attempts =
        "cd /m; cat roots others; chmod 644 roots; chown 0 others; echo x >> others; cat *";
    for restart in [None, Some(Signal::SIGKILL), Some(Signal::SIGTERM)] {
        restart.into_iter().for_each(|signal| daemon.restart(signal));
        check(&sandbox.command(attempts), json!({"status": "failed", "stdout": ""}));
    }
    sandbox.hibernate();
    on_host(
        &daemon,
        "rm -r own/a own/b; ln -s ../closed own/a; mkdir -m 700 own/b; mkdir own/b/inner; touch own/b/inner/f",
    );
    let run = sandbox.command("ls /m /n | grep -c NOT_MOUNTED; cat /m/f /n/f; echo x > /m/new");
    check(&run, json!({"status": "failed", "stdout": "2\n"}));
    has(run["notes"].to_string(), "a link has taken its place");
    has(run["notes"].to_string(), "may not open");
}

#[test]
fn a_token_gets_only_the_folders_that_the_settings_name() {
    let daemon = Daemon::configured(Web::CONFIG);
    on_host(&daemon, "mkdir in out; echo 1 > in/f");
    let scratch = daemon.scratch().display().to_string();
    let shares = format!("{}[shares]\nci = ['{scratch}/in', '{scratch}/out:rw']", Web::CONFIG);
    daemon.reconfigure(&shares);
    let [web, other] = ["ci", "other"].map(|name| Web::new(&daemon, name));
    let both = mounting(&daemon, &["in:/in", "out:/out"]);
    has(other.call("createSandbox", both.clone()).unwrap_err(), "forbidden");
    has(web.call("createSandbox", mounting(&daemon, &[".:/all"])).unwrap_err(), "forbidden");
    let list = json!({"path": format!("file://{scratch}/in")});
    has(other.call("listSandboxFiles", list.clone()).unwrap_err(), "forbidden");
    has(web.call("listSandboxFiles", list).unwrap().to_string(), "/in/f");

    let id = web.call("createSandbox", both).unwrap()["sandbox_id"].take();
    let run = |cmd: &str| web.call("runCommand", json!({"sandbox_id": id, "cmd": cmd})).unwrap();
    check(&run("cp /in/f /out && ! touch /in/g"), json!({"status": "ok"}));
    daemon.reconfigure(&shares.replace(":rw", ""));
    let narrowed = run("cat /in/f /out/f");
    check(&narrowed, json!({"status": "failed", "stdout": "1\n"}));
    has(narrowed["notes"].to_string(), "no longer shares");
}
