//! An archive is untrusted input.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::{Value, json};
use tar::EntryType::{Regular, Symlink};

use super::{empty, imported, scratch_file, with_tiny_image};
use crate::support::*;

const HEADER: &[u8] = b"cryobox archive 1\n";

/// An export of one sandbox, read and written here as docs/moving.md describes it.
#[derive(Clone)]
struct Archive(Vec<Vec<(blake3::Hash, Vec<u8>)>>);

impl Archive {
    fn read(path: &str) -> Self {
        let (bytes, mut chunks, mut blobs) =
            (fs::read(path).unwrap(), Vec::new(), vec![Vec::new()]);
        let mut rest = bytes.strip_prefix(HEADER).unwrap();
        let mut take = |count: usize| rest.split_off(..count).unwrap();
        loop {
            let number = match take(1) {
                b"C" => {
                    let hash = blake3::Hash::from_slice(take(32)).unwrap();
                    let length = u32::from_le_bytes(take(4).try_into().unwrap());
                    chunks.push((hash, take(length as usize).to_vec()));
                    chunks.len() - 1
                }
                b"R" => usize::from_le_bytes(take(8).try_into().unwrap()),
                b"E" => {
                    take(32);
                    blobs.push(Vec::new());
                    continue;
                }
                _ => return Self(blobs[..blobs.len() - 1].to_vec()),
            };
            blobs.last_mut().unwrap().push(chunks[number].clone());
        }
    }

    fn write(&self, path: &str) {
        let mut bytes = HEADER.to_vec();
        for blob in &self.0 {
            let mut hashes = blake3::Hasher::new();
            for (hash, data) in blob {
                hashes.update(hash.as_bytes());
                bytes.extend(
                    [b"C", &hash.as_bytes()[..], &(data.len() as u32).to_le_bytes(), data].concat(),
                );
            }
            bytes.extend([b"E", &hashes.finalize().as_bytes()[..]].concat());
        }
        fs::write(path, [&bytes[..], b"Z"].concat()).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap();
    }

    fn json(&self, blob: usize) -> Value {
        let data = self.0[blob].iter().flat_map(|(_, data)| zstd::decode_all(&data[..]).unwrap());
        serde_json::from_slice(&data.collect::<Vec<_>>()).unwrap()
    }

    fn with(&self, blob: usize, data: &[u8]) -> Self {
        let mut forged = self.clone();
        forged.0[blob] = vec![(blake3::hash(data), zstd::encode_all(data, 1).unwrap())];
        forged
    }

    fn edited(&self, blob: usize, edit: impl FnOnce(&mut Value)) -> Self {
        let mut value = self.json(blob);
        edit(&mut value);
        self.with(blob, value.to_string().as_bytes())
    }

    fn image_blob(&self) -> usize {
        let files = |program: &Value| program["files"].as_array().unwrap().len();
        1 + self.json(0)["programs"].as_array().unwrap().iter().map(files).sum::<usize>()
    }
}

fn export(daemon: &Daemon) -> (Archive, String) {
    let (sandbox, file) = (daemon.sandbox(), scratch_file(daemon, "export"));
    sandbox.output("echo kept > f");
    let output = daemon.cli(&["export", &sandbox.id, &file]);
    assert!(output.status.success(), "{output:?}");
    (Archive::read(&file), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn only_the_administrator_imports_memory_and_no_forgery_writes_outside_the_store() {
    let sound = export(&with_tiny_image("host", "")).0;
    let to = empty(
        "host",
        "socket_group = '61000'\n[limits]\nmemory_mb = 500\nimage_mb = 20\n[network]\nceiling = 'none'",
    );
    let (file, outside) = (scratch_file(&to, "forged"), scratch_file(&to, "outside"));
    let as_alice =
        |more: &[&str]| to.command_as(61001, 61000, &[&["import", &file], more].concat());
    sound.write(&file);
    has(stderr_of(&mut as_alice(&[])), "only root and the daemon's own user may import memory");
    has(stderr_of(&mut as_alice(&["--files-only", "--owner", "uid:0"])), "another owner");

    let (image, state) = (sound.image_blob(), sound.image_blob() + 1);
    let memory = sound.json(state)["memory"].take();
    let spec =
        state + 3 + memory.as_array().unwrap().iter().position(|it| it == "config.json").unwrap();
    let hook = json!({"prestart": [{"path": "/bin/touch", "args": ["touch", outside]}]});
    let mount = json!({"destination": "/host", "type": "bind", "source": "/", "options": ["bind"]});
    let roomy = sound.edited(state, |it| it["checkpoint"]["size"] = json!(1 << 28));
    for (forged, cause) in [
        (roomy.edited(spec, |it| it["hooks"] = hook), "OCI spec"),
        (roomy.edited(spec, |it| it["mounts"].as_array_mut().unwrap().push(mount)), "OCI spec"),
        (sound.edited(state, |it| it["memory"][0] = json!(outside)), "bad name"),
        (sound.edited(state, |it| it["checkpoint"]["size"] = json!(1)), "too large"),
        (
            sound.edited(state, |it| it["sandboxes"][0]["name"] = json!("a\u{1b}")),
            "control character",
        ),
        (sound.edited(0, |it| it["arch"] = json!("vax")), "architecture vax"),
        (sound.with(image, &tarball(&[(Regular, "../../outside", "x")])), "climbs"),
        (sound.with(0, &b"[".repeat(100_000)), "cannot read the archive"),
        (Archive(sound.0[..state + 2].to_vec()), "less than it lists"),
    ] {
        forged.write(&file);
        has(stderr_of(&mut to.command(&["import", &file])), cause);
        to.check_clean();
        assert_eq!(to.stored("images/roots"), [""; 0]);
    }

    // Its files are written by a guest, its image gets the name of its content, and its limits are
    // ours.
    let change = |path: &str, kind: Value| {
        let attributes = json!({"mode": 0o644, "owner": [0, 0], "mtime": [0, 0], "xattrs": []});
        json!({"path": {"Unix": path.as_bytes()}, "kind": kind, "attributes": attributes})
            .to_string()
            + "\n"
    };
    let changes = change("/link", json!({"Symlink": {"Unix": b"/../../etc"}}))
        + &change("/link/planted", json!({"File": 0}));
    let forged = sound.with(state + 2, (changes + "null\n").as_bytes());
    let forged = forged.edited(0, |it| it["images"][0]["digest"] = json!("../x"));
    forged.edited(state, |it| it["config"]["image_digest"] = json!("../x")).write(&file);
    let output = as_alice(&["--files-only"]).output().unwrap();
    has(String::from_utf8_lossy(&output.stderr), "memory_mb was lowered");
    let hers = Client::stdio(to.command_as(61001, 61000, &["mcp"])).initialized();
    let hers =
        Sandbox { client: hers, id: String::from_utf8(output.stdout).unwrap().trim().into() };
    check(&hers.describe(), json!({"memory_mb": 500, "network": "none"}));
    hers.output("cat /etc/planted");
    assert_eq!(to.stored("images/roots")[0].len(), 64);
    hers.call("killSandbox", json!({}));
    sound.with(image, &tarball(&[(Symlink, "l", &outside), (Regular, "l/x", "x")])).write(&file);
    let _works_or_not = to.cli(&["import", &file, "--files-only"]);
    assert!(!Path::new(&outside).exists() && !Path::new("/etc/planted").exists());
}

#[test]
fn a_runsc_from_an_archive_runs_only_if_the_operator_allows_its_hash() {
    let from = with_tiny_image("overlay", "");
    let other = scratch_file(&from, "runsc");
    let copy = format!(
        r#"r=$(realpath "$(command -v {})"); cp "$r" runsc; echo >> runsc; ln -s "${{r%/*}}/gvisor-bin""#,
        Daemon::runsc()
    );
    stdout_of(std::process::Command::new("sh").args(["-ec", &copy]).current_dir(from.scratch()));
    from.signal(nix::sys::signal::SIGTERM);
    let mut serve = from.command(&["serve"]);
    serve.env("CRYOBOX_RUNSC", other);
    from.serve_with(serve);
    let (sound, said) = export(&from);
    let hash = said.split("the hash ").nth(1).unwrap().trim();

    let to = empty("overlay", "");
    let file = scratch_file(&to, "export");
    let programs = sound.json(0)["programs"].take();
    let first = if programs[0]["kind"] == "runsc" {
        1
    } else {
        1 + programs[0]["files"].as_array().unwrap().len()
    };
    sound.with(first, b"#!/bin/sh\n").write(&file);
    has(
        stderr_of(&mut to.command(&["import", &file, "--allow-runsc", hash])),
        "does not match its hash",
    );
    sound.write(&file);
    has(stderr_of(&mut to.command(&["import", &file])), &format!("--allow-runsc {hash}"));
    assert_eq!(to.stored("runscs").len(), 1);
    let sandbox = imported(&to, &mut to.command(&["import", &file, "--allow-runsc", hash]));
    assert_eq!((sandbox.output("cat f"), to.stored("runscs").len()), ("kept\n".into(), 2));
}
