//! Writing, listing and downloading files.

use std::fs;
use std::process::Command;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::*;

fn put(sandbox: &Sandbox, entry: Value) -> Value {
    sandbox.call("writeSandboxFiles", json!({"file_list": [entry]}))["files"][0].take()
}

fn download(sandbox: &Sandbox, path: &str) -> Value {
    sandbox.call("downloadSandboxFiles", json!({"path": path}))["files"][0].take()
}

fn zip_names(download: &Value) -> Vec<String> {
    let listed =
        Command::new("unzip").args(["-Z1", text(&download["host_path"])]).output().unwrap();
    String::from_utf8(listed.stdout).unwrap().lines().map(String::from).collect()
}

#[test]
fn bytes_make_the_round_trip_and_an_overwrite_truncates() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    let path = "new dir/é 'q'.bin";
    for size in [0, 200_000, 2 << 20, 50_000_000, 3] {
        let mut bytes = vec![0; size];
        SmallRng::seed_from_u64(1).fill_bytes(&mut bytes);
        let facts = json!({"size": size, "sha256": hex::encode(Sha256::digest(&bytes))});
        let file =
            format!("data:application/octet-stream;base64,{}", BASE64_STANDARD.encode(&bytes));
        check(
            &put(&sandbox, json!({"save_path": path, "file": file})),
            merged(facts.clone(), json!({"path": format!("/home/user/{path}")})),
        );
        let copy = download(&sandbox, path);
        check(&copy, facts);
        assert!(fs::read(text(&copy["host_path"])).unwrap() == bytes);
    }
}

#[test]
fn every_tool_shares_one_user_and_one_home() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.write("a/b.txt", "first\n");
    sandbox.output("echo more >> a/b.txt");
    sandbox.bash("echo last >> ~/a/b.txt");
    check(
        &sandbox.python("print(open('a/b.txt').read(), end='')"),
        json!({"stdout": "first\nmore\nlast\n"}),
    );
}

#[test]
fn a_file_can_be_given_in_several_forms_and_saved_to_a_folder() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    for file in
        ["aGk/", "aGk_", "aG\nk/\n", "data:,hi%3F", "DATA:text/plain;charset=utf-8;base64,aGk/"]
    {
        put(&sandbox, json!({"save_path": "f", "file": file, "content": ""}));
        assert_eq!(sandbox.output("cat f && rm f"), "hi?");
    }
    let name = format!("upload-{}", hex::encode(&Sha256::digest("hi?")[..4]));
    check(
        &put(&sandbox, json!({"save_path": "/tmp", "file": "aGk/"})),
        json!({"path": format!("/tmp/{name}")}),
    );
    check(
        &put(&sandbox, json!({"save_path": "new/", "file": "aGk/"})),
        json!({"path": format!("/home/user/new/{name}")}),
    );
}

#[test]
fn an_overwrite_keeps_the_mode_and_goes_through_a_link() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.output("touch run; chmod 750 run; chown 5:6 run; ln -s run link");
    sandbox.write("link", "new");
    assert_eq!(
        sandbox.output("stat -c '%a %u:%g' run; cat run; readlink link; ls -A | wc -l"),
        "750 5:6\nnewrun\n2\n"
    );
}

#[test]
fn a_bad_entry_is_refused_and_changes_nothing() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.output("echo old > kept; mkfifo fifo");
    let good = json!({"save_path": "kept", "content": "new"});
    for (bad, code) in [
        (json!({"save_path": "x", "file": "not base64!"}), "invalid_argument"),
        (json!({"save_path": "x", "file": "/home/me/data"}), "invalid_argument"),
        (json!({"save_path": "x", "file": "aGk/", "content": "both"}), "invalid_argument"),
        (json!({"save_path": "x"}), "invalid_argument"),
        (json!({"save_path": "x", "file": "file:///etc/hostname"}), "forbidden"),
    ] {
        has(
            sandbox.refused("writeSandboxFiles", json!({"file_list": [good, bad]}), code),
            "file_list[1]",
        );
    }
    let write =
        |path: &str| json!({"file_list": [{"save_path": path, "content": "x".repeat(3 << 20)}]});
    sandbox.refused("writeSandboxFiles", write("fifo"), "conflict");
    sandbox.refused("writeSandboxFiles", write("kept/below"), "invalid_argument");
    has(
        sandbox.refused("writeSandboxFiles", write("/.cryobox/x"), "invalid_argument"),
        "read-only",
    );
    assert_eq!(sandbox.output("cat kept; ls -A"), "old\nfifo\nkept\n");
}

#[test]
fn a_folder_downloads_as_a_zip_that_is_safe_to_unpack() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.output(
        "mkdir -p d/sub d/empty; cd d; echo hi > sub/run; chmod +x sub/run; ln -s sub/run inside; mkfifo fifo; \
         ln -s /etc/shadow shadow; ln -s ../../../../etc up; ln -s . here; ln -s here/.. chain; \
         echo odd > $'line\\nbreak'; echo odd > '..\\win'",
    );
    let result = sandbox.call("downloadSandboxFiles", json!({"path": "d"}));
    has(result["notes"].to_string(), "4 left out");
    let zip = &result["files"][0];
    assert_eq!(
        zip_names(zip),
        [".._win", "empty/", "here", "inside", "line_break", "sub/", "sub/run"]
    );

    let unpacked = daemon.scratch();
    assert!(
        Command::new("unzip")
            .args(["-q", text(&zip["host_path"]), "-d"])
            .arg(&unpacked)
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(fs::read_to_string(unpacked.join("inside")).unwrap(), "hi\n");
    assert!(
        Command::new("test").arg("-x").arg(unpacked.join("sub/run")).status().unwrap().success()
    );
    sandbox.refused("downloadSandboxFiles", json!({"path": "d/fifo"}), "invalid_argument");
    sandbox.refused("downloadSandboxFiles", json!({"path": "/dev/zero"}), "invalid_argument");
}

#[test]
fn a_download_has_a_link_and_outlives_its_sandbox() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.output("echo 1 > a; echo 2 > '$(b) c.txt'");
    let reply = sandbox
        .client
        .reply(sandbox.start("downloadSandboxFiles", json!({"path": ["a", "$(b) c.txt"]})));
    let second = &reply["result"]["structuredContent"]["files"][1];
    check(
        &reply["result"]["content"][2],
        json!({"type": "resource_link", "uri": second["url"], "name": "__b__c.txt"}),
    );
    sandbox.call("killSandbox", json!({}));
    assert_eq!(
        fs::read_to_string(text(&second["url"]).strip_prefix("file://").unwrap()).unwrap(),
        "2\n"
    );
}

#[test]
fn a_failed_or_expired_download_leaves_nothing() {
    let daemon = Daemon::with(Setup { config: "limits.download_mb = 2", ..Setup::default() });
    let (sandbox, downloads) = (daemon.sandbox(), daemon.state.join("downloads"));
    sandbox.output("echo > small; truncate -s 9M big");
    sandbox.refused("downloadSandboxFiles", json!({"path": ["small", "missing"]}), "not_found");
    has(sandbox.refused("downloadSandboxFiles", json!({"path": "big"}), "limit_exceeded"), "2 MiB");
    assert_eq!(fs::read_dir(&downloads).unwrap().count(), 0);

    let fresh = download(&sandbox, "small");
    fs::create_dir(downloads.join("1000-expired")).unwrap();
    daemon.signal(nix::sys::signal::Signal::SIGTERM);
    daemon.serve();
    eventually("the expired download is removed", || !downloads.join("1000-expired").exists());
    assert!(fs::exists(text(&fresh["host_path"])).unwrap());
}

#[test]
fn listings_give_types_and_sizes_to_a_depth() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.output("mkdir -p d/e/f; printf abc > d/file; ln -s .. d/loop");
    let entry = |path: &str, kind: &str, size: u64| json!({"name": path.rsplit('/').next(), "path": format!("/home/user/{path}"), "type": kind, "size": size});
    let listed = sandbox
        .call("listSandboxFiles", json!({"path": r#"["d", "~/d/file", "nothing"]"#, "depth": 2}));
    let entries = [
        entry("d/e", "directory", 0),
        entry("d/e/f", "directory", 0),
        entry("d/file", "file", 3),
        entry("d/loop", "symlink", 2),
    ];
    check(
        &listed["paths"][0],
        json!({"path": "/home/user/d", "path_type": "directory", "file_list": entries}),
    );
    check(&listed["paths"][1], json!({"path_type": "file", "file_list": [entries[2]]}));
    check(&listed["paths"][2], json!({"path_type": "not_exists", "file_list": []}));
}

#[test]
#[ignore = "slow"]
fn a_huge_folder_is_listed_in_part_and_says_so() {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox();
    sandbox.output("mkdir many; cd many; seq 100000 | xargs touch");
    let listed = sandbox.call("listSandboxFiles", json!({"path": "many"}));
    assert_eq!(listed["paths"][0]["file_list"].as_array().unwrap().len(), 1000);
    check(&listed["paths"][0], json!({"truncated": true}));
    has(listed["notes"].to_string(), "stops at 1000 entries");
}

#[test]
fn direct_run_exports_what_the_code_created() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let run = |code: &str| client.call("directRunCode", json!({"code": code, "is_download": true}));
    let one = run(
        "import matplotlib.pyplot as plt\nplt.plot([1]); plt.savefig('p.png'); open('/tmp/not-home', 'w');",
    );
    check(&one["download"], json!({"sandbox_path": "/home/user/p.png"}));
    assert!(fs::read(text(&one["download"]["host_path"])).unwrap().starts_with(b"\x89PNG"));

    let several = run("!mkdir d; echo a > d/a; cp -p /etc/passwd b\n1/0");
    check(&several, json!({"status": "failed"}));
    assert_eq!(zip_names(&several["download"]), ["b", "d/a"]);

    let none = run("6 * 7");
    check(&none, json!({"value": "42", "download": null}));
    has(none["notes"].to_string(), "created no file");
    daemon.check_clean();
}
