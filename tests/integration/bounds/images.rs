use std::fs;

use tar::EntryType::{self, Directory, GNULongName, Regular, Symlink};

use crate::support::*;

/// Unlike `tarball`, this takes long paths and targets.
fn long_tarball(entries: &[(EntryType, String, String)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (kind, path, target) in entries {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(*kind);
        header.set_size(0);
        header.set_mode(0o755);
        match kind {
            Symlink => builder.append_link(&mut header, path, target).unwrap(),
            _ => builder.append_data(&mut header, path, &[][..]).unwrap(),
        }
    }
    builder.into_inner().unwrap()
}

#[test]
fn a_tarball_that_is_too_deep_or_too_long_is_refused_and_leaves_nothing() {
    let daemon = Daemon::with(Setup { own_images: true, ..Setup::default() });
    let import = |name: &str, bytes: &[u8]| {
        fs::write(daemon.scratch().join("image"), bytes).unwrap();
        let mut command = daemon.command(&["image", "import", name]);
        command.arg(daemon.scratch().join("image"));
        command
    };
    let nested = |depth| long_tarball(&[(Directory, "d/".repeat(depth), String::new())]);
    // Each link leads to the bottom of what the next one makes, which is some 78,000 levels in all.
    let link = |n: usize| (Symlink, format!("l{n}"), format!("l{}{}", n + 1, "/d".repeat(2000)));
    let chain: Vec<_> =
        (0..39).map(link).chain([(Regular, "l0/f".into(), String::new())]).collect();
    let stacked = long_tarball(&[
        (Directory, "d/".repeat(100), String::new()),
        (Symlink, "l".into(), "d/".repeat(100)),
        (Regular, format!("l/{}f", "d/".repeat(100)), String::new()),
    ]);
    let thousand = tarball(&[(EntryType::new(b'Z'), "skipped", ""); 1000]);
    let thousand = zstd::encode_all(&thousand[..1000 * 512], 1).unwrap();
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(GNULongName);
    header.set_size(2 << 20);
    header.set_cksum();
    for (bytes, refusal) in [
        (nested(129), "more than 128 deep"),
        (long_tarball(&chain), "more than 128 deep"),
        (stacked, "more than 128 deep"),
        (thousand.repeat(2001), "2000000 files"),
        ([&header.as_bytes()[..], &vec![b'a'; 3 << 20]].concat(), "a header is too long"),
    ] {
        has(stderr_of(&mut import("a", &bytes)), refusal);
        assert_eq!(daemon.stored("images/staging"), [""; 0]);
    }
    has(stderr_of(&mut import(&"a".repeat(251), &nested(1))), "up to 250");
    stdout_of(&mut import(&"a".repeat(250), &nested(128)));
    assert!(daemon.peak_mb() < 100, "the daemon took {} MiB", daemon.peak_mb());
}
