//! Images of sandboxes.

use serde_json::json;

use super::*;

#[test]
fn a_commit_has_the_files_as_they_are_and_neither_envs_nor_an_effect_on_the_sandbox() {
    for storage in STORAGES {
        let daemon =
            Daemon::with(Setup { own_images: true, storage: Some(storage), ..Setup::default() });
        daemon.link_image("python");
        // A current gVisor takes no root whose path has a link, as that image's has.
        log_of(&mut daemon.build("stacked", "FROM python"));
        let image = if storage == "overlay" { "stacked" } else { "python" };
        let sandbox = daemon.sandbox_with(json!({"image": image, "envs": {"KEY": "secret"}}));
        sandbox.output(
            "mkdir d; echo text >d/f; ln d/f hard; chown 12:34 d/f; chmod 2750 d/f; ln -s d/f soft
            touch -d @1000 d/f; echo >/tmp/kept; rm -r /usr/share/doc /etc/debian_version",
        );
        let set = sandbox.python("import os; k = 7; os.setxattr('d/f', 'user.colour', b'blue')");
        // Debian's runsc sets none on host storage, and pads those of an image's files.
        let has_xattrs = storage == "overlay" || has_current_runsc();
        assert_eq!(set["status"] == "ok", has_xattrs, "{set}");
        stdout_of(&mut daemon.command(&["image", "commit", &sandbox.id, "mine"]));
        sandbox.output("touch later");
        sandbox.hibernate();
        let made = sandbox.call("createImage", json!({"name": "asleep"}));
        check(&made, json!({"status": "ok"}));
        check(&sandbox.python("k"), json!({"value": "7"}));

        let look = "stat -c '%u:%g %a %h %Y' hard; readlink soft; cat soft; echo ${KEY-none} $PWD
            python3 -c 'import os; print(os.getxattr(\"hard\", \"user.colour\").rstrip(bytes(1)))' || echo none
            ls -d /tmp/kept /usr/share/doc /etc/debian_version later 2>/dev/null; true";
        let colour = if has_xattrs { "b'blue'" } else { "none" };
        let seen = format!("12:34 2750 2 1000\nd/f\ntext\nnone /home/user\n{colour}\n/tmp/kept\n");
        assert_eq!(output_in(&daemon, "mine", look), seen, "{storage}");
        assert_eq!(output_in(&daemon, "asleep", look), format!("{seen}later\n"), "{storage}");
        let found = Command::new("grep").args(["-rq", "secret"]).args(own_layers(&daemon)).status();
        assert_eq!(found.unwrap().code(), Some(1), "{storage}");
    }
}

#[test]
fn a_commit_leaves_out_the_operators_files_although_the_settings_have_changed() {
    let config = "[network]\nfiles = { '~/.netrc' = '/etc/debian_version' }";
    let daemon = with_busybox(Setup { config, ..Setup::default() });
    let sandbox = daemon.sandbox_with(json!({"image": "busybox"}));
    sandbox.output("test -s /root/.netrc");
    daemon.reconfigure("");
    stdout_of(&mut daemon.command(&["image", "commit", &sandbox.id, "mine"]));
    assert_eq!(output_in(&daemon, "mine", "ls -A /root"), "");
}

#[test]
fn an_image_from_before_users_and_a_plain_tarball_keep_their_home_and_path() {
    let daemon = with_busybox(Setup::default());
    let root = publishing::root_of(&daemon, "busybox");
    let stored = r#"{"envs": {"PATH": "/bin"}, "workdir": "/etc"}"#;
    std::fs::write(root.join(".cryobox-image.json"), stored).unwrap();
    let file = daemon.scratch().join("root.tar");
    shell(&format!("tar -C {root:?} -cf {file:?} ."));
    stdout_of(daemon.command(&["image", "import", "old"]).arg(file));
    let seen = output_in(&daemon, "old", "echo $HOME $PWD $PATH");
    assert_eq!(seen, "/home/user /etc /home/user/.local/bin:/bin\n");
}

fn own_layers(daemon: &Daemon) -> Vec<std::path::PathBuf> {
    let roots = daemon.state.join("private/images/roots");
    let all = daemon.stored("images/roots").into_iter().map(|id| roots.join(id));
    all.filter(|path| !path.is_symlink()).collect()
}

#[test]
fn a_model_builds_a_dockerfile_and_takes_up_a_build_that_outlasts_its_call() {
    let daemon = with_busybox(Setup::default());
    let client = daemon.client();
    let dockerfile = "FROM busybox\nARG WORD\nRUN sleep 1; echo $WORD | tee /word";
    let arguments =
        json!({"name": "app", "dockerfile": dockerfile, "build_args": {"WORD": "built"}});
    let begun = client.call("createImage", merged(arguments, json!({"wait": 0})));
    check(&begun, json!({"status": "running"}));
    let made = client.call("createImage", json!({"name": "app"}));
    check(&made, json!({"status": "ok", "languages": []}));
    has(text(&made["log"]), "built\n");
    assert_eq!(output_in(&daemon, "app", "cat /word"), "built\n");
    client.refused("createImage", json!({"name": "app"}), "not_found");

    let failing = json!({"name": "app", "dockerfile": "FROM app\nRUN touch /half; false", "keep_failed": true});
    let failed = client.call("createImage", failing);
    check(&failed, json!({"status": "failed"}));
    has(text(&failed["error"]), "line 2");
    let copying = json!({"name": "app", "dockerfile": "FROM app\nCOPY etc/passwd /"});
    has(text(&client.call("createImage", copying)["error"]), "here-document");
    Sandbox { client, id: text(&failed["sandbox_id"]).into() }.output("test -e /half");
}
