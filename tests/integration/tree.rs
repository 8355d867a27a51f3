//! Rules of the source tree that no compiler checks.

use std::fs;

use walkdir::WalkDir;

use crate::support::*;

/// Each module, and the others that it may use. Any may use those that are not listed.
const LAYERS: &[(&str, &[&str])] = &[
    ("cli", &["daemon", "mcp", "engine", "runtime", "network", "image", "guest"]),
    ("fuzz", &["mcp", "network", "image"]),
    ("daemon", &["mcp", "engine", "runtime", "network"]),
    ("mcp", &["engine", "store", "network"]),
    ("engine", &["runtime", "network", "image", "store"]),
    ("store", &["network"]),
    ("runtime", &[]),
    ("network", &[]),
    ("image", &[]),
    ("guest", &[]),
];

#[test]
fn dependencies_point_one_way() {
    let is_layer = |name: &str| LAYERS.iter().any(|(layer, _)| *layer == name);
    for (path, code) in files("src") {
        let module = path.split(['/', '.']).next().unwrap();
        let allowed = LAYERS.iter().find(|(layer, _)| *layer == module).map_or(&[][..], |it| it.1);
        for rest in code.split("crate::").skip(1) {
            let named = rest
                .strip_prefix('{')
                .map_or(rest.split([':', ';']), |it| it.split(['}', ';']))
                .next()
                .unwrap();
            for used in named.split(',').map(str::trim).filter(|used| is_layer(used)) {
                assert!(used == module || allowed.contains(&used), "{path} may not use {used}");
            }
        }
    }
}

#[test]
fn every_test_that_a_security_promise_names_exists() {
    let tests: String = files("tests").map(|(_, code)| code).collect();
    let promises = fs::read_to_string(source("SECURITY.md")).unwrap();
    let named = promises.split('`').filter(|it| it.matches('_').count() > 3 && !it.contains(' '));
    let named: Vec<_> = named.collect();
    assert!(named.len() > 20);
    named.iter().for_each(|name| assert!(tests.contains(&format!("fn {name}()")), "{name}"));
}

/// Each Rust file's path below the folder, and its text.
fn files(folder: &str) -> impl Iterator<Item = (String, String)> {
    let root = source(folder);
    let paths = WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
    paths.filter(|path| path.extension() == Some("rs".as_ref())).map(move |path| {
        (
            path.strip_prefix(&root).unwrap().display().to_string(),
            fs::read_to_string(&path).unwrap(),
        )
    })
}
