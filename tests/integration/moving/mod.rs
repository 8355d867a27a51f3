//! Exports, imports, backups and restores, between two daemons.

mod backups;
mod buckets;
mod exports;
mod forgeries;

use std::fs;

use tar::EntryType::{Directory, Symlink};

use crate::support::*;

/// A key as `age-keygen` writes it, whose bytes are 1 to 32.
const KEY: &str = "# created: 2026-01-01T00:00:00Z
AGE-SECRET-KEY-1QYPQXPQ9QCRSSZG2PVXQ6RS0ZQG3YYC5Z5TPWXQERGD3C8G7RUSQGPQYEE
";

/// A daemon with an empty state folder.
fn empty(storage: &str, config: &str) -> Daemon {
    Daemon::with(Setup { own_images: true, storage: Some(storage), config, ..Setup::default() })
}

/// One whose only image is `tiny`, which is quick to move.
fn with_tiny_image(storage: &str, config: &str) -> Daemon {
    let (daemon, mut tar) = (empty(storage, config), tar::Builder::new(Vec::new()));
    tar.append_path_with_name(installed("debs/bin/busybox"), "bin/busybox").unwrap();
    let mut header = tar::Header::new_gnu();
    header.set_size(0);
    header.set_mode(0o755);
    header.set_entry_type(Directory);
    tar.append_data(&mut header, "etc", &[][..]).unwrap();
    header.set_entry_type(Symlink);
    for name in ["sh", "cat", "head", "sleep", "md5sum"] {
        tar.append_link(&mut header, format!("bin/{name}"), "busybox").unwrap();
    }
    let path = scratch_file(&daemon, "tiny.tar");
    fs::write(&path, tar.into_inner().unwrap()).unwrap();
    stdout_of(&mut daemon.command(&["image", "import", "tiny", &path]));
    daemon
}

fn scratch_file(daemon: &Daemon, name: &str) -> String {
    daemon.scratch().join(name).display().to_string()
}

/// The sandbox whose id a command prints.
#[track_caller]
fn imported(daemon: &Daemon, command: &mut std::process::Command) -> Sandbox {
    Sandbox { id: stdout_of(command).trim().into(), client: daemon.client() }
}
