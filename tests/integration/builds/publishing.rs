//! Saving and pushing, as other tools see the result.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::*;

fn save(daemon: &Daemon, name: &str) -> PathBuf {
    let file = daemon.scratch().join("saved.tar");
    stdout_of(daemon.command(&["image", "save", name, "-o"]).arg(&file));
    file
}

pub fn unpacked_layout(daemon: &Daemon, name: &str) -> PathBuf {
    let (file, folder) = (save(daemon, name), daemon.scratch().join("layout"));
    shell(&format!("rm -rf {folder:?}; mkdir {folder:?}; tar -C {folder:?} -xf {file:?}"));
    folder
}

/// The root that umoci makes of an image whose tag is `latest`.
pub fn root_of(daemon: &Daemon, name: &str) -> PathBuf {
    let (layout, bundle) = (unpacked_layout(daemon, name), daemon.scratch().join("bundle"));
    shell(&format!("rm -rf {bundle:?}; umoci unpack --image {layout:?}:latest {bundle:?}"));
    bundle.join("rootfs")
}

pub fn files_of(daemon: &Daemon, name: &str) -> Vec<String> {
    shell(&format!("cd {:?}; find .", root_of(daemon, name))).lines().map(String::from).collect()
}

pub fn config_of(daemon: &Daemon, name: &str) -> Value {
    let inspected = shell(&format!("skopeo inspect --config oci-archive:{:?}", save(daemon, name)));
    serde_json::from_str::<Value>(&inspected).unwrap()["config"].take()
}

#[test]
fn skopeo_and_umoci_accept_a_saved_image_and_so_does_an_import() {
    let daemon = with_busybox(Setup::default());
    let dockerfile = "FROM busybox
        RUN rm /bin/vi; mkdir /app; echo text >/app/f; ln /app/f /app/hard; chown 7:8 /app/f; chmod 4750 /app/f
        ENV A=b
        LABEL team=x
        EXPOSE 80
        USER dev
        WORKDIR /app
        CMD serve";
    log_of(&mut daemon.build("app", dockerfile));
    let expected = json!({
        "User": "dev", "WorkingDir": "/app", "Cmd": ["/bin/sh", "-c", "serve"],
        "Labels": {"team": "x"}, "ExposedPorts": {"80/tcp": {}},
    });
    check(&config_of(&daemon, "app"), expected);
    let look = "stat -c '%u:%g %a %h' app/f; cat app/hard; test ! -L bin/vi";
    let seen = "7:8 4750 2\ntext\n";
    assert_eq!(shell(&format!("cd {:?}; {look}", root_of(&daemon, "app"))), seen);

    let file = save(&daemon, "app");
    shell(&format!(
        "skopeo copy -q docker-archive:{file:?} dir:{:?}",
        daemon.scratch().join("copy")
    ));
    assert!(daemon.cli(&["image", "save", "app"]).stdout == fs::read(&file).unwrap());
    stdout_of(daemon.command(&["image", "import", "back"]).arg(file));
    assert_eq!(output_in(&daemon, "back", &format!("cd /; {look}; echo $A")), format!("{seen}b\n"));
    has(stderr_of(&mut daemon.command(&["image", "save", "missing"])), "there is no image");
}

#[test]
fn pushed_images_share_their_layers_in_a_registry_and_in_a_pull() {
    let daemon = with_busybox(Setup::default());
    let _registry = Server::registry(&daemon);
    for word in ["one", "two"] {
        let name = format!("127.0.0.1:5000/team/app:{word}");
        log_of(&mut daemon.build(&name, format!("FROM busybox\nCOPY <<EOF /word\n{word}\nEOF")));
        let digest = stdout_of(&mut daemon.command(&["image", "push", &name]));
        let inspect = "skopeo inspect --tls-verify=false --format {{.Digest}} docker://";
        assert_eq!(shell(&format!("{inspect}{name}")), digest);
        stdout_of(&mut daemon.command(&["image", "rm", &name]));
    }
    for command in [&["rm", "busybox"][..], &["prune"]] {
        stdout_of(daemon.command(&["image"]).args(command));
    }
    log_of(&mut daemon.build("first", "FROM 127.0.0.1:5000/team/app:one"));
    log_of(&mut daemon.build("node", "FROM first"));
    log_of(&mut daemon.build("first", "FROM node"));
    for registrys in ["node:latest", "docker.io/library/node"] {
        let mut build = daemon.build("app", format!("FROM {registrys}"));
        let mut child = build.stderr(std::process::Stdio::piped()).spawn().unwrap();
        let mut said =
            std::io::BufRead::lines(std::io::BufReader::new(child.stderr.take().unwrap()));
        has(said.next().unwrap().unwrap(), "pulling docker.io/library/node");
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    // The second pull cannot be fetching the lower layer.
    shell(&format!("find {:?} -name data -size +100k -delete -print | grep .", daemon.scratch()));
    stdout_of(&mut daemon.command(&[
        "image",
        "pull",
        "127.0.0.1:5000/team/app:two",
        "--name",
        "second",
    ]));
    assert_eq!(output_in(&daemon, "second", "cat /word"), "two\n");
    assert_eq!(shell(&format!("find {:?} -name busybox -type f | wc -l", daemon.state)), "1\n");
}
