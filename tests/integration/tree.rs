//! Rules of the source tree that no compiler checks.

use std::fs;

use walkdir::WalkDir;

use crate::support::*;

/// Each layer, and the others that it may use. Any may use the modules that are no layer.
const LAYERS: &[(&str, &[&str])] = &[
    ("cli", &["daemon", "api", "guest", "image"]),
    ("fuzz", &["api", "network", "image"]),
    ("daemon", &["api", "service", "engine"]),
    ("api", &["service"]),
    ("service", &["engine"]),
    ("engine", &["runtime", "network", "image", "store", "cluster"]),
    ("cluster", &[]),
    ("runtime", &[]),
    ("network", &[]),
    ("image", &[]),
    ("store", &[]),
    ("guest", &[]),
];

#[test]
fn dependencies_point_one_way() {
    let is_layer = |name: &str| LAYERS.iter().any(|(layer, _)| *layer == name);
    for (path, code) in files("src") {
        let module = path.split(['/', '.']).next().unwrap();
        let allowed = LAYERS.iter().find(|(layer, _)| *layer == module).map_or(&[][..], |it| it.1);
        for used in names_after("crate::", &code).filter(|used| is_layer(used)) {
            assert!(used == module || allowed.contains(&used), "{path} may not use {used}");
        }
    }
}

#[test]
fn no_api_uses_another_but_for_the_tools_on_the_control_socket() {
    let is_api = |name: &str| source("src/api").join(name).is_dir();
    for (path, code) in files("src/api") {
        let Some((api, _)) = path.split_once('/') else { continue };
        let used = names_after("api::", &code).chain(names_after("super::super::", &code));
        for used in used.filter(|used| is_api(used) && *used != api) {
            assert_eq!((api, used), ("control", "mcp"), "{path} may not use {used}");
        }
    }
}

#[test]
fn no_tool_is_named_below_the_apis() {
    let reference = fs::read_to_string(source("docs/tools.md")).unwrap();
    let headings = reference.lines().filter_map(|line| line.strip_prefix("## "));
    let tools: Vec<_> = headings.filter(|it| !it.contains(' ')).collect();
    assert!(tools.contains(&"createSandbox"), "{tools:?}");
    let is_below = |path: &str| !path.starts_with("api/") && !path.starts_with("cli/");
    for (path, code) in files("src").filter(|(path, _)| is_below(path)) {
        tools.iter().for_each(|tool| assert!(!code.contains(tool), "{path} names {tool}"));
    }
}

/// The first segment of each path that follows `prefix`, also within braces.
fn names_after<'a>(prefix: &'a str, code: &'a str) -> impl Iterator<Item = &'a str> {
    let is_in_name = |it: char| it.is_alphanumeric() || it == '_';
    code.split(prefix).skip(1).flat_map(move |rest| {
        let paths = match rest.strip_prefix('{') {
            Some(list) => list.split(';').next().unwrap().split(',').collect(),
            None => vec![rest],
        };
        let names = paths.into_iter().map(move |it| it.trim().split(|it| !is_in_name(it)).next());
        names.flatten().filter(|name| !name.is_empty())
    })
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
