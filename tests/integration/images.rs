//! Importing and removing images.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde_json::json;
use sha2::{Digest, Sha256};
use tar::EntryType::{Char, Directory, Link, Regular, Symlink};

use crate::support::*;

fn empty_daemon() -> Daemon {
    Daemon::with(Setup { own_images: true, config: "limits.image_mb = 1", ..Setup::default() })
}

/// Returns the unpacked root, or the error.
fn import(daemon: &Daemon, name: &str, bytes: &[u8]) -> Result<PathBuf, String> {
    let file = daemon.scratch().join("image");
    fs::write(&file, bytes).unwrap();
    let output = daemon.cli(&["image", "import", name, file.to_str().unwrap()]);
    let root = daemon
        .state
        .join(format!("private/images/roots/{}/rootfs", hex::encode(Sha256::digest(bytes))));
    if output.status.success() { Ok(root) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

fn count(daemon: &Daemon, folder: &str) -> usize {
    fs::read_dir(daemon.state.join("private/images").join(folder)).unwrap().count()
}

#[test]
fn owners_modes_times_and_links_are_kept_and_devices_are_not() {
    let daemon = empty_daemon();
    let entries = [
        (Directory, "./d/", ""),
        (Regular, "./d/f", "text"),
        (Link, "hard", "./d/f"),
        (Symlink, "soft", "/d/f"),
        (Char, "device", ""),
    ];
    let root = import(&daemon, "mine", &gzip(&tarball(&entries))).unwrap();
    let file = root.join("d/f").metadata().unwrap();
    assert_eq!(
        (file.uid(), file.gid(), file.mode() & 0o7777, file.mtime(), file.nlink()),
        (12, 34, 0o4751, 56, 2)
    );
    assert_eq!(root.join("d").metadata().unwrap().uid(), 12);
    assert_eq!(fs::read_link(root.join("soft")).unwrap(), PathBuf::from("/d/f"));
    assert!(!root.join("device").exists());
}

#[test]
fn no_entry_reaches_outside_the_store() {
    let daemon = empty_daemon();
    let outside = daemon.scratch().join("outside");
    fs::create_dir(&outside).unwrap();
    let victim = outside.join("victim");
    fs::write(&victim, "untouched").unwrap();
    let (folder, file) = (outside.to_str().unwrap(), victim.to_str().unwrap());
    let climb = format!("../../../../../../..{folder}");
    for entries in [
        vec![(Regular, file, "x")],
        vec![(Regular, "../../../../../../scratch/outside/new", "x")],
        vec![(Symlink, "l", folder), (Regular, "l/victim", "x")],
        vec![(Symlink, "l", &climb), (Regular, "l/new", "x")],
        vec![(Symlink, "l", file), (Regular, "l", "x")],
        vec![(Symlink, "l", folder), (Directory, "l", "")],
        vec![(Link, "l", file), (Regular, "l", "x")],
        vec![(Symlink, "tmp", folder)],
    ] {
        let _ = import(&daemon, "hostile", &tarball(&entries));
        let meta = victim.metadata().unwrap();
        assert_eq!(
            (fs::read_to_string(&victim).unwrap().as_str(), meta.nlink(), meta.uid()),
            ("untouched", 1, 0),
            "{entries:?}"
        );
        assert_eq!(
            (fs::read_dir(&outside).unwrap().count(), outside.metadata().unwrap().uid()),
            (1, 0),
            "{entries:?}"
        );
    }
}

#[test]
fn a_bad_tarball_is_refused_with_the_cause_and_the_old_image_stays() {
    let daemon = empty_daemon();
    let whole = tarball(&[(Regular, "a", &"a".repeat(1024)), (Regular, "b", "b")]);
    let old = import(&daemon, "mine", &whole).unwrap();
    let zipped = gzip(&whole);
    let mut corrupt = zipped.clone();
    corrupt[zipped.len() - 6] ^= 1;
    for (bytes, cause) in [
        (&whole[..700], "truncated"),
        (&whole[..1536], "truncated"),
        (&zipped[..zipped.len() / 2], "truncated"),
        (&zipped[..zipped.len() - 3], "truncated"),
        (&[], "truncated"),
        (&corrupt, "damaged"),
        (&tarball(&[(Regular, "manifest.json", r#"[{"Layers": []}]"#)]), "older format"),
        (&[b'x'; 2048], "not a tar file"),
        (b"\xfd7zXZ\0", "truncated"),
        (
            &gzip(&tarball(&[(Regular, "big", &"0".repeat(2 << 20))])),
            "limit_exceeded: the image holds more than limits.image_mb",
        ),
    ] {
        has(import(&daemon, "mine", bytes).unwrap_err(), cause);
        assert_eq!(
            (count(&daemon, "roots"), count(&daemon, "staging"), old.exists()),
            (1, 0, true)
        );
    }
    has(import(&daemon, "../name", &whole).unwrap_err(), "not an image name");
}

#[test]
fn a_root_is_stored_once_and_kept_until_its_last_name_and_sandbox_go() {
    let daemon = empty_daemon();
    let first = tarball(&[(Regular, "version", "1")]);
    import(&daemon, "a", &first).unwrap();
    let root = import(&daemon, "team/b:1", &first).unwrap();
    assert_eq!(count(&daemon, "roots"), 1);
    has(String::from_utf8(daemon.cli(&["image", "ls"]).stdout).unwrap(), "team/b:1");

    // The root has no libc and no shell: the agent needs nothing from it.
    let sandbox = daemon.sandbox_with(json!({"image": "a"}));
    import(&daemon, "a", &tarball(&[(Regular, "version", "22")])).unwrap();
    assert!(daemon.cli(&["image", "rm", "team/b:1"]).status.success());
    assert!(!daemon.cli(&["image", "rm", "team/b:1"]).status.success());
    check(
        &sandbox.call("downloadSandboxFiles", json!({"path": "/version"}))["files"][0],
        json!({"size": 1}),
    );
    has(
        sandbox.refused("runCommand", json!({"cmd": "true"}), "invalid_argument"),
        "neither bash nor sh",
    );

    sandbox.call("killSandbox", json!({}));
    assert!(!root.exists());
    assert_eq!(count(&daemon, "roots"), 1);
}
