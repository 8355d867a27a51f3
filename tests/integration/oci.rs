//! OCI images: from a layout, and from a registry on loopback.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::EntryType::{Directory, Regular, Symlink};

use crate::support::*;

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
const OWN: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// An image for this host and one for another, under one index.
struct Layout {
    folder: PathBuf,
    /// The manifests, and then the index.
    documents: Vec<Value>,
}

impl Layout {
    /// The image has no libc: only a static busybox, in a folder that its PATH names.
    fn new(daemon: &Daemon) -> Self {
        let mut layout = Self { folder: daemon.scratch().join("layout"), documents: Vec::new() };
        fs::create_dir_all(layout.folder.join("blobs/sha256")).unwrap();
        let mut programs = tar::Builder::new(Vec::new());
        programs.append_path_with_name(installed("debs/bin/busybox"), "opt/bin/busybox").unwrap();
        let lower = tarball(&[
            (Symlink, "opt/bin/sh", "busybox"),
            (Symlink, "opt/bin/bash", "missing"),
            (Regular, "opt/bin/node", ""),
            (Regular, "app/gone", ""),
            (Symlink, "dev/shm", "../run/shm"),
            (Regular, "app/kept", ""),
            (Regular, "app/opaque/old", ""),
            (Regular, "app/opaque/sub/old", ""),
            (Regular, "app/becomes-a-file/old", ""),
            (Symlink, "link", daemon.scratch().to_str().unwrap()),
        ]);
        let upper = tarball(&[
            (Regular, "app/.wh.gone", ""),
            (Regular, "./app/opaque/sub/new", ""),
            (Regular, "app/opaque/.wh..wh..opq", ""),
            (Regular, "app/becomes-a-file", ""),
            (Regular, ".wh.link", ""),
            (Directory, "app/empty", ""),
        ]);
        let layers = [
            layout.add(LAYER, &programs.into_inner().unwrap()),
            layout.add(&format!("{LAYER}+gzip"), &gzip(&lower)),
            layout.add(&format!("{LAYER}+zstd"), &zstd::encode_all(&upper[..], 1).unwrap()),
            layout.add(LAYER, &[0; 1024]),
        ];
        let manifests = ["s390x", OWN].map(|architecture| {
            let run = json!({"Env": ["PATH=/opt/bin", "GREETING=a=b"], "WorkingDir": "/app", "Cmd": null});
            let config = json!({"architecture": architecture, "os": "linux", "config": run});
            let config = layout.add(CONFIG, config.to_string().as_bytes());
            let manifest = layout.document(MANIFEST, json!({"config": config, "layers": layers}));
            merged(manifest, json!({"platform": {"os": "linux", "architecture": architecture}}))
        });
        let index = json!({"schemaVersion": 2, "manifests": [layout.document(INDEX, json!({"manifests": manifests}))]});
        fs::write(layout.folder.join("index.json"), index.to_string()).unwrap();
        fs::write(layout.folder.join("oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#).unwrap();
        layout
    }

    fn add(&self, kind: &str, bytes: &[u8]) -> Value {
        let blob = json!({"mediaType": kind, "digest": format!("sha256:{}", hex::encode(Sha256::digest(bytes))), "size": bytes.len()});
        fs::write(self.path(&blob), bytes).unwrap();
        blob
    }

    fn document(&mut self, kind: &str, fields: Value) -> Value {
        let document = merged(json!({"schemaVersion": 2, "mediaType": kind}), fields);
        let blob = self.add(kind, document.to_string().as_bytes());
        self.documents.push(blob.clone());
        blob
    }

    fn path(&self, blob: &Value) -> String {
        format!("{}/blobs/{}", self.folder.display(), text(&blob["digest"]).replace(':', "/"))
    }

    fn push(&self, repository: &str, tag: &str) {
        let api = format!("http://127.0.0.1:5000/v2/{repository}");
        for file in fs::read_dir(self.folder.join("blobs/sha256")).unwrap().flatten() {
            let (_, begun) = curl(&["-XPOST", &format!("{api}/blobs/uploads/")]);
            let place = begun.lines().find_map(|line| line.strip_prefix("Location: ")).unwrap();
            let url = format!("{place}&digest=sha256:{}", file.file_name().display());
            assert_eq!(curl(&["-T", file.path().to_str().unwrap(), &url]).0, 201);
        }
        for blob in &self.documents {
            let name = if blob["mediaType"] == INDEX { tag } else { text(&blob["digest"]) };
            let kind = format!("Content-Type: {}", text(&blob["mediaType"]));
            assert_eq!(
                curl(&["-H", &kind, "-T", &self.path(blob), &format!("{api}/manifests/{name}")]).0,
                201
            );
        }
    }
}

fn empty_daemon() -> Daemon {
    Daemon::with(Setup { own_images: true, ..Setup::default() })
}

#[track_caller]
fn check_image(daemon: &Daemon, name: &str) {
    let sandbox = daemon.sandbox_with(json!({"image": name, "envs": {"MINE": "1"}}));
    check(&sandbox.describe(), json!({"languages": ["js"]}));
    sandbox.write("written", "");
    let listing =
        "./becomes-a-file ./empty ./kept ./opaque ./opaque/sub ./opaque/sub/new ./written";
    assert_eq!(
        sandbox.output("echo $PWD $GREETING $MINE $(busybox find . -mindepth 1 | busybox sort); test ! -L /link"),
        format!("/app a=b 1 {listing}\n")
    );
    sandbox.call("killSandbox", json!({}));
}

#[test]
fn a_layout_is_imported_from_a_folder_or_a_tar_and_its_digests_are_checked() {
    let daemon = empty_daemon();
    let layout = Layout::new(&daemon);
    let folder = layout.folder.to_str().unwrap();
    stdout_of(&mut daemon.command(&["image", "import", "folder", folder]));
    check_image(&daemon, "folder");
    let mut piped = daemon.program("sh");
    stdout_of(piped.args([
        "-c",
        r#"tar -C "$1" -cz . | "$0" image import tar -"#,
        CRYOBOX,
        folder,
    ]));
    // Four layers, and the configuration.
    assert_eq!(daemon.stored("images/roots").len(), 5);
    check_image(&daemon, "tar");
    for name in ["folder", "tar"] {
        stdout_of(&mut daemon.command(&["image", "rm", name]));
    }

    let refused = || stderr_of(&mut daemon.command(&["image", "import", "tar", folder]));
    let empty = layout.path(&layout.add(LAYER, &[0; 1024]));
    fs::write(&empty, tarball(&[(Regular, "intruder", "")])).unwrap();
    has(refused(), "does not match its digest");
    fs::remove_file(empty).unwrap();
    has(refused(), "lacks the blob");
    fs::write(
        layout.folder.join("index.json"),
        json!({"manifests": [layout.documents[0]]}).to_string(),
    )
    .unwrap();
    has(refused(), "is not for linux/");
    assert_eq!(daemon.stored("images/staging"), [""; 0]);
    eventually("no layer is left", || daemon.stored("images/roots").is_empty());
}

#[test]
fn a_layout_is_read_as_other_tools_write_it_and_held_to_its_limits() {
    let daemon = empty_daemon();
    let mut layout = Layout::new(&daemon);
    let (own, folder) = (layout.documents[1].clone(), layout.folder.clone());
    let import = |manifests: Value| {
        fs::write(folder.join("index.json"), json!({"manifests": manifests}).to_string()).unwrap();
        daemon.command(&["image", "import", "a", folder.to_str().unwrap()])
    };
    let unpadded = layout.add(LAYER, &tarball(&[(Regular, "file", "text")])[..516]);
    let mut image = |kind: &str, config: Value, layers: usize| {
        let config = layout.add(kind, config.to_string().as_bytes());
        layout.document(MANIFEST, json!({"config": config, "layers": vec![&unpadded; layers]}))
    };
    let plain = image("application/octet-stream", json!({"config": {"WorkingDir": ""}}), 1);
    let platform = json!({"platform": {"os": "linux", "architecture": OWN}});
    for (manifests, refusal) in [
        (json!([image(CONFIG, json!({}), 500)]), "over 499 layers"),
        (json!([image(CONFIG, json!({"a": "a".repeat(4 << 20)}), 1)]), "over 4 MiB"),
        (json!([image(CONFIG, json!({"os": "windows"}), 1)]), "is not for linux/"),
        (json!([image("application/vnd.example.chart+json", json!({}), 1)]), "no image"),
        (json!([merged(own.clone(), platform), plain]), "several images"),
    ] {
        has(stderr_of(&mut import(manifests)), refusal);
    }
    let nested =
        (0..4).fold(plain.clone(), |it, _| layout.document(INDEX, json!({"manifests": [it]})));
    has(stderr_of(&mut import(json!([nested]))), "within 4 indexes");

    let attestation = json!({"annotations": {"io.containerd.manifest.subject": plain["digest"]}});
    stdout_of(&mut import(json!([merged(own, attestation), unpadded, plain])));
    let listed = daemon
        .sandbox_with(json!({"image": "a"}))
        .call("listSandboxFiles", json!({"path": ["~", "/file"]}));
    check(&listed["paths"][0], json!({"path": "/"}));
    check(&listed["paths"][1]["file_list"][0], json!({"size": 4}));
}

#[test]
fn an_image_is_pulled_by_tag_or_digest_and_with_a_token_through_faults() {
    let daemon = empty_daemon();
    let (layout, _registry) = (Layout::new(&daemon), Server::registry(&daemon));
    layout.push("team/tools", "1");
    let pull = |arguments: &[&str]| daemon.command(&[&["image", "pull"], arguments].concat());
    let by_digest = format!("127.0.0.1:5000/team/tools@{}", text(&layout.documents[2]["digest"]));
    for reference in ["localhost:5000/team/tools:1", &by_digest] {
        stdout_of(&mut pull(&[reference]));
        check_image(&daemon, reference);
        stdout_of(&mut daemon.command(&["image", "rm", reference]));
    }
    has(stderr_of(&mut pull(&["127.0.0.1:5000/team/tools:2"])), "check the name and the tag");
    has(stderr_of(&mut pull(&["127.0.0.1:5000/Team"])), "lower case");

    let _front = Server::start(
        Command::new("/usr/bin/python3").arg(source("tests/hosts/registry_front.py")),
        5001,
    );
    let private = ["127.0.0.1:5001/team/tools:1", "--name", "private"];
    has(stderr_of(&mut pull(&private)), "--username");
    fs::write(daemon.scratch().join("password"), "secret\n").unwrap();
    let password = fs::File::open(daemon.scratch().join("password")).unwrap();
    stdout_of(pull(&private).args(["-u", "user", "--password-stdin"]).stdin(password));
    let saved = json!({"auths": {"127.0.0.1:5001": {"auth": "dXNlcjpzZWNyZXQ="}}});
    fs::write(daemon.scratch().join("config.json"), saved.to_string()).unwrap();
    stdout_of(pull(&private).env("DOCKER_CONFIG", daemon.scratch()));
    check_image(&daemon, "private");
    let limited =
        stderr_of(pull(&["127.0.0.1:5001/limited"]).env("DOCKER_CONFIG", daemon.scratch()));
    has(limited, "log in with `docker login`");
}

#[test]
fn a_download_that_was_broken_off_goes_on_where_it_was() {
    let daemon = empty_daemon();
    let (layout, registry) = (Layout::new(&daemon), Server::registry(&daemon));
    layout.push("team/tools", "1");
    let (stored, temporary) = (daemon.scratch().join("registry"), daemon.scratch().join("tmp"));
    let blob = shell(&format!("find {stored:?} -name data -size +100k")).trim().to_owned();
    let mut bytes = fs::read(&blob).unwrap();
    let mut pull = daemon.command(&["image", "pull", "127.0.0.1:5000/team/tools:1", "--name", "a"]);
    pull.env("TMPDIR", &temporary);
    fs::write(&blob, &bytes[..100_000]).unwrap();
    has(stderr_of(&mut pull), "try again");

    // Fetching the start again would now fail.
    drop(registry);
    bytes[..100_000].fill(0);
    fs::write(&blob, bytes).unwrap();
    let _registry = Server::registry(&daemon);
    stdout_of(&mut pull);
    check_image(&daemon, "a");
    assert_eq!(fs::read_dir(temporary).unwrap().count(), 0);
}

#[test]
fn setup_pulls_a_substitute_where_it_cannot_build() {
    let daemon = Daemon::with(Setup {
        own_images: true,
        on_demand: true,
        user: Some(61004),
        ..Setup::default()
    });
    let _registry = Server::registry(&daemon);
    Layout::new(&daemon).push("mirror/python", "3.13");
    // A host without apt.
    let path = daemon.scratch().join("bin").display().to_string();
    shell(&format!("cp -rs /usr/bin {path}; rm {path}/apt-get"));
    let mut setup = daemon.command(&["setup"]);
    has(
        stdout_of(setup.env("PATH", path).env("CRYOBOX_REGISTRY", "127.0.0.1:5000/mirror")),
        "mcpServers",
    );
    let sandbox = daemon.sandbox_with(json!({"image": "python"}));
    assert_eq!(sandbox.output("echo $PWD $HOME $GREETING"), "/home/user /home/user a=b\n");
}
