//! Hosts that differ from this one: containers, and those on which the set-up meets trouble.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::EntryType::Regular;
use tempfile::TempDir;
use walkdir::WalkDir;

use crate::support::*;

/// A cgroup, which is removed with those below it.
struct Cgroup(PathBuf);

impl Cgroup {
    fn under(parent: &Path) -> Self {
        Self(tempfile::Builder::new().prefix("container-").tempdir_in(parent).unwrap().keep())
    }

    /// Runs the daemon as in a privileged container: this cgroup is all that it sees at `mount`,
    /// and its `/dev` is a copy, here with no loop device in it.
    fn serve(&self, daemon: &Daemon, mount: &str) {
        let script = r#"echo $$ >"$1/cgroup.procs"
            mount --bind "$1" "$2"
            mount -t tmpfs dev "$3"
            cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/loop-control "$3"
            mount --move "$3" /dev
            exec unshare --cgroup "$4" serve"#;
        let dev = daemon.scratch().join("dev");
        fs::create_dir(&dev).unwrap();
        let mut command = daemon.program("unshare");
        command.args(["--mount", "sh", "-ec", script, "-"]).arg(&self.0).arg(mount);
        command.arg(dev).arg(CRYOBOX);
        daemon.serve_with(command);
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        eventually("the container's cgroup is gone", || {
            let entries = WalkDir::new(&self.0).contents_first(true).into_iter().flatten();
            entries.for_each(|entry| drop(fs::remove_dir(entry.path())));
            !self.0.exists() || std::thread::panicking()
        });
    }
}

#[test]
fn in_a_container_sandboxes_get_loop_devices_and_only_its_memory() {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    let (mount, own, limit_file) = match own.lines().find_map(|line| line.split_once(":memory:")) {
        Some((_, own)) => ("/sys/fs/cgroup/memory", own, "memory.limit_in_bytes"),
        None => ("/sys/fs/cgroup", "", "memory.max"),
    };
    let container = Cgroup::under(format!("{mount}{own}").as_ref());
    let limit = |mb: u64| fs::write(container.0.join(limit_file), (mb << 20).to_string()).unwrap();
    limit(1000);
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    container.serve(&daemon, mount);

    let sandbox = daemon.sandbox();
    assert_eq!(sandbox.output("echo hello"), "hello\n");
    assert!(sandbox.describe()["memory_mb"].as_u64().unwrap() < 900);
    let cap = fs::read_to_string(container.0.join(daemon.cgroup_name()).join(limit_file)).unwrap();
    assert_eq!(cap.trim(), (900 << 20).to_string());
    let client = daemon.client();
    let refusal = client.refused("createSandbox", json!({"memory_mb": 1001}), "limit_exceeded");
    has(refusal, "at most 1000");
    sandbox.call("killSandbox", json!({}));

    // The page cache is room all the same.
    let reader = Cgroup::under(&container.0);
    let (procs, file) = (reader.0.join("cgroup.procs"), daemon.scratch().join("sparse"));
    shell(&format!("echo $$ >{procs:?}; truncate -s 400M {file:?}; cat {file:?} >/dev/null"));
    limit(600);
    daemon.sandbox().call("killSandbox", json!({}));

    limit(200);
    has(client.refused("createSandbox", json!({}), "unavailable"), "MiB of memory free");
}

/// Where the host's controllers are on v1, this is as far as v2 goes. tests/vm has the rest.
#[test]
fn a_v2_container_has_its_top_cgroup_emptied_and_missing_controllers_named() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
    shell("mount --make-rslave /; mount -t tmpfs none /sys/fs/cgroup");
    shell("mount -t cgroup2 none /sys/fs/cgroup");
    let outer = Cgroup::under("/sys/fs/cgroup".as_ref());
    let container = Cgroup::under(&outer.0);
    let daemon = Daemon::with(Setup { on_demand: true, ..Setup::default() });
    container.serve(&daemon, "/sys/fs/cgroup");

    let refusal = daemon.client().refused("createSandbox", json!({}), "unavailable");
    has(refusal, "lacks these controllers: cpu, memory, pids");
    assert_eq!(fs::read_to_string(container.0.join("cgroup.procs")).unwrap(), "");
}

/// Serves a folder, in this thread's network namespace.
struct Mirror {
    folder: TempDir,
    server: Child,
}

impl Mirror {
    const HOST: &str = "127.0.0.1:8000";

    fn start() -> Self {
        let folder = tempfile::tempdir_in("/var/tmp").unwrap();
        let mut server = Command::new("/usr/bin/python3");
        server.arg(source("tests/hosts/mirror.py")).arg(folder.path()).stdin(Stdio::piped());
        let mirror = Self { server: server.spawn().unwrap(), folder };
        eventually("the mirror listens", || TcpStream::connect(Self::HOST).is_ok());
        mirror
    }

    fn add(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn add_blob(&self, repository: &str, kind: &str, bytes: &[u8]) -> Value {
        let digest = format!("sha256:{}", hex::encode(Sha256::digest(bytes)));
        self.add(&format!("v2/{repository}/blobs/{digest}"), bytes);
        let kind = format!("application/vnd.oci.image.{kind}");
        json!({"mediaType": kind, "digest": digest, "size": bytes.len()})
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.server.kill().unwrap();
        self.server.wait().unwrap();
    }
}

#[test]
fn the_set_up_says_when_it_keeps_debians_runsc_and_later_replaces_it() {
    use nix::sched::CloneFlags;
    nix::sched::unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).unwrap();
    shell("ip link set lo up; mount --make-rslave /; mount -t tmpfs none /usr/local/bin");
    let mirror = Mirror::start();
    let runsc = |version| {
        format!("#!/bin/sh\n[ $1 = flags ] && echo -net-disconnect-ok || echo {version}\n")
    };
    mirror.add("debian/runsc", runsc("0.0~20240729.0"));
    mirror.add("release/runsc", runsc("release"));
    mirror.add("release/gvisor-bin/gvisor_sentry", "");
    mirror.add("release/containerd-shim-runsc-v1", "");
    // The host's programs are those in `tools`, which has neither apt nor bzip2.
    let folder = mirror.folder.path().display();
    shell(&format!(
        "cd {folder}; chmod +x */runsc; mkdir tools bz2 zstd
        for name in bash curl cut dirname mkfs.ext4 mktemp rm sha512sum sleep tar uname; do
            ln -s $(command -v $name) tools
        done
        tar -cf release.tar -C release ."
    ));
    let archive = fs::read(mirror.folder.path().join("release.tar")).unwrap();
    mirror.add("zstd/gvisor.tar.zstd", zstd::encode_all(&archive[..], 1).unwrap());
    shell(&format!(
        "cd {folder}; bzip2 <release.tar >bz2/gvisor.tar.bz2
        for file in */gvisor.tar.*; do sha512sum $file >$file.sha512; done"
    ));
    let set_up = |release: &str, path: &str| {
        let mut command = Command::new("/bin/bash");
        let script = r#"source "$0"; PATH=$1; ensure_runsc upstream; runsc --version"#;
        command.args(["-euo", "pipefail", "-c", script]).arg(source("scripts/lib.sh"));
        command.arg(format!("/usr/local/bin:{path}")).env_clear().env("HOME", "/nonexistent");
        command.env("GVISOR_URL", format!("http://{}/{release}", Mirror::HOST));
        command
    };
    let (bare, debian) = (format!("{folder}/tools"), format!("{folder}/debian:/usr/bin:/usr/sbin"));

    has(stderr_of(&mut set_up("absent", &bare)), "absent cannot be downloaded; check the network");
    has(stderr_of(&mut set_up("bz2", &bare)), "then run this again: bzip2");
    has(stderr_of(&mut set_up("zstd", &bare)), "then run this again: zstd");
    let kept = set_up("absent", &debian).output().unwrap();
    assert_eq!(kept.stdout, b"0.0~20240729.0\n");
    has(String::from_utf8(kept.stderr).unwrap(), "Warning: sandboxes will run on Debian's older");

    assert_eq!(stdout_of(&mut set_up("bz2", &debian)), "release\n");
    assert_eq!(
        shell("cd /usr/local/bin; echo * */*"),
        "gvisor-bin runsc gvisor-bin/gvisor_sentry\n"
    );
    assert_eq!(set_up("absent", &debian).output().unwrap().stderr, b"");
}

#[test]
fn a_host_that_cannot_verify_debians_archive_pulls_the_substitute_image() {
    let daemon = Daemon::with(Setup { own_images: true, ..Setup::default() });
    let mirror = Mirror::start();
    let substitute = fs::read_to_string(source("images/python/substitute")).unwrap();
    let (repository, tag) = substitute.trim().split_once(':').unwrap();
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let config = json!({"architecture": architecture, "os": "linux"}).to_string();
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": mirror.add_blob(repository, "config.v1+json", config.as_bytes()),
        "layers": [mirror.add_blob(repository, "layer.v1.tar", &tarball(&[(Regular, "bin/sh", "")]))],
    });
    mirror.add(&format!("v2/{repository}/manifests/{tag}"), manifest.to_string());
    let proxy = format!("http://{}", Mirror::HOST);
    let apt_config = mirror.add("apt.conf", format!("Acquire::http::Proxy {proxy:?};"));
    let mut fetch = daemon.program(source("scripts/fetch-images.sh"));
    fetch.env("APT_CONFIG", apt_config).env("http_proxy", proxy).env("no_proxy", "127.0.0.1");
    fetch.env("CRYOBOX", CRYOBOX).env("CRYOBOX_IMAGE_CACHE", daemon.scratch());
    let output = fetch.env("CRYOBOX_REGISTRY", Mirror::HOST).output().unwrap();

    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{said}");
    has(said, "since this host's keys cannot verify Debian");
    has(stdout_of(&mut daemon.command(&["image", "ls", "--json"])), r#""name": "python""#);
}
