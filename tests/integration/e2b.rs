//! E2B's API, judged by E2B's own SDKs and by the frameworks that are built on them.
//!
//! The tests themselves are in `tests/clients/e2b`. Each file there gets a daemon of its own.

use std::collections::BTreeSet;
use std::fs;

use crate::support::*;

/// Declares a test for each file, which runs on one port with the newest SDKs.
macro_rules! files {
    ($($name:ident: $daemon:expr,)*) => {
        const FILES: &[&str] = &[$(stringify!($name)),*];
        $(#[test]
        fn $name() {
            pytest(&$daemon, "newest", stringify!($name));
        })*
    };
}

// `NAME: DAEMON` runs `test_NAME.py`. A file that builds templates needs `with_own_images`.
files! {
    basics: E2b::on_one_port(),
    secrets: E2b::on_one_port(),
    templates: E2b::with_own_images(),
    volumes: E2b::on_one_port(),
    access: E2b::on_one_port(),
    files: E2b::on_one_port(),
    interpreter: E2b::on_one_port(),
    lifecycle: E2b::on_one_port(),
    processes: E2b::on_one_port(),
}

#[track_caller]
fn pytest(e2b: &E2b, environment: &str, name: &str) {
    let mut python = e2b.python(environment);
    python.args(["-m", "pytest"]).arg(source(&format!("tests/clients/e2b/test_{name}.py")));
    let report = stdout_of(python.arg("--basetemp").arg(e2b.daemon.scratch().join("pytest")));
    let summary = report.lines().last().unwrap();
    assert!(!summary.contains("skipped"), "{report}");
    e2b.check_no_sandbox_is_left();
}

fn javascript(e2b: &E2b) {
    // The SDKs need a newer Node than Debian's.
    let mut node = e2b.program(shared_root("full").join("opt/node/bin/node"));
    has(stdout_of(node.arg(source("tests/clients/e2b/basics.mjs"))), "all calls worked");
    e2b.check_no_sandbox_is_left();
}

#[test]
fn every_file_of_tests_is_run() {
    let names = fs::read_dir(source("tests/clients/e2b")).unwrap().filter_map(|entry| {
        let file = entry.unwrap().file_name().into_string().unwrap();
        Some(file.strip_prefix("test_")?.strip_suffix(".py")?.to_owned())
    });
    assert_eq!(names.collect::<BTreeSet<_>>(), FILES.iter().map(|it| it.to_string()).collect());
}

#[test]
fn basics_by_domain() {
    pytest(&E2b::by_domain(), "newest", "basics");
}

#[test]
fn basics_with_older_sdks() {
    pytest(&E2b::on_one_port(), "older", "basics");
}

#[test]
fn basics_with_older_sdks_by_domain() {
    pytest(&E2b::by_domain(), "older", "basics");
}

#[test]
fn basics_in_javascript() {
    javascript(&E2b::on_one_port());
}

#[test]
fn basics_in_javascript_by_domain() {
    javascript(&E2b::by_domain());
}
