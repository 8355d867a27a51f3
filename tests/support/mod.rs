//! Drives the real daemon on real runsc, for tests and benchmarks.

mod api_host;
mod archives;
mod chunks;
mod client;
mod cluster;
mod daemon;
mod disk;
mod disk_pool;
mod e2b;
mod following;
pub mod host;
mod images;
mod leftovers;
mod network;
mod postgres;
mod registry;
mod s3;
mod sandbox;
mod web;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub use api_host::ApiHost;
pub use archives::{gzip, tarball};
pub use client::Client;
pub use cluster::Cluster;
pub use daemon::{CRYOBOX, Daemon, Setup, has_current_runsc, shared_root};
pub use disk::StateDisk;
pub use e2b::{E2b, exports};
pub use following::Following;
pub use network::TestHost;
pub use postgres::Postgres;
pub use registry::Server;
pub use s3::S3;
pub use sandbox::Sandbox;
use serde_json::Value;
pub use web::{URL, Web, curl};

/// Far more than anything should take, so that a slow machine fails no test.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE / 2;
    while !condition() {
        assert!(Instant::now() < deadline, "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Asserts that `actual` has each of the fields of `expected`. Null stands for an absent field.
#[track_caller]
pub fn check(actual: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&actual[key], value, "in `{key}` of {:.3000}", actual.to_string());
    }
}

#[track_caller]
pub fn has(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is not in {:.6000}", text.as_ref());
}

/// In the words of either storage.
pub fn is_about_a_full_disk(text: &str) -> bool {
    ["no space left", "quota exceeded"].iter().any(|words| text.to_lowercase().contains(words))
}

#[track_caller]
pub fn says_disk_is_full(text: impl AsRef<str>) {
    assert!(is_about_a_full_disk(text.as_ref()), "{:.6000}", text.as_ref());
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

pub fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// A file of the checkout.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Something that scripts/test.sh has put in the target folder.
pub fn installed(path: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name(path)
}

/// Of a command that must succeed.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().expect("scripts/test.sh installs the programs that tests need");
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into());
    assert!(output.status.success(), "{command:?}: {stdout}{stderr}");
    stdout
}

#[track_caller]
pub fn shell(script: &str) -> String {
    stdout_of(Command::new("sh").args(["-ec", script]).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"))
}

/// A number from the environment, by which a test can be made longer.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Of a command that must fail.
#[track_caller]
pub fn stderr_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stderr).unwrap()
}
