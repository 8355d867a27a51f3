//! The tools, commands and settings that every release owes to the one before.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const SURFACE: &str = "tests/integration/formats/surface.txt";

/// A line for each thing in a schema that a program may rely on.
fn describe(place: &str, schema: &Value, lines: &mut BTreeSet<String>) {
    lines.insert(format!("{place}: {}", schema["type"].as_str().unwrap_or("any")));
    lines.extend(
        schema["enum"].as_array().into_iter().flatten().map(|it| format!("{place} = {it}")),
    );
    let required = schema["required"].as_array().cloned().unwrap_or_default();
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        // An argument must stay optional, and a result's field must stay certain.
        let (is_required, is_input) = (required.contains(&json!(name)), place.contains(" in"));
        let promise = if is_input { "may be left out" } else { "is always there" };
        lines.extend((is_required != is_input).then(|| format!("{place}.{name} {promise}")));
        describe(&format!("{place}.{name}"), field, lines);
    }
    if schema["items"].is_object() {
        describe(&format!("{place}[]"), &schema["items"], lines);
    }
}

fn commands(words: &[&str], lines: &mut BTreeSet<String>) {
    let (help, name) = (stdout_of(Command::new(CRYOBOX).args(words).arg("-h")), words.join(" "));
    let section =
        |title| help.split(title).nth(1).unwrap_or_default().split("\n\n").next().unwrap();
    let options =
        section("Options:\n").lines().filter(|line| line.len() - line.trim_start().len() <= 6);
    let flags = options.flat_map(|line| {
        line.split([' ', ',']).filter(|it| !it.is_empty()).take_while(|it| it.starts_with('-'))
    });
    let shared = ["--config", "--help", "--state-dir", "-h"];
    lines.insert(format!("command {name}").trim().into());
    lines.extend(
        flags
            .filter(|flag| words.is_empty() || !shared.contains(flag))
            .map(|flag| format!("command {name} {flag}")),
    );
    let entries = section("Commands:\n")
        .lines()
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    for word in entries.filter(|word| !["", "help"].contains(word)) {
        commands(&[words, &[word]].concat(), lines);
    }
}

fn surface() -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    let mut server = Command::new(CRYOBOX);
    server.arg("mcp");
    let listed = Client::stdio(server).initialized().request("tools/list", json!({}));
    for tool in listed["result"]["tools"].as_array().unwrap() {
        describe(&format!("tool {} in", text(&tool["name"])), &tool["inputSchema"], &mut lines);
        describe(&format!("tool {} out", text(&tool["name"])), &tool["outputSchema"], &mut lines);
    }
    commands(&[], &mut lines);
    let mut table = "";
    for line in include_str!("../../scripts/config.toml").lines().filter(|it| !it.starts_with("# "))
    {
        let line = line.trim_start_matches('#');
        table = if line.starts_with('[') { line } else { table };
        let key = line.split_once(" = ");
        lines.extend(key.map(|(key, _)| format!("setting {table}{key}")));
    }
    lines
}

#[test]
fn no_tool_command_or_setting_is_taken_away() {
    let (now, recorded) = (surface(), fs::read_to_string(source(SURFACE)).unwrap());
    let recorded: BTreeSet<String> = recorded.lines().map(String::from).collect();
    let gone: Vec<_> = recorded.difference(&now).collect();
    assert!(gone.is_empty(), "this would break programs: {gone:#?}");
    for (argument, _) in now.difference(&recorded).filter_map(|line| line.split_once(": ")) {
        let parent = argument.rsplit_once('.').map(|(parent, _)| format!("{parent}: object"));
        let is_demanded =
            argument.contains(" in.") && !now.contains(&format!("{argument} may be left out"));
        let is_in_use =
            !argument.ends_with("[]") && parent.is_some_and(|it| recorded.contains(&it));
        assert!(!(is_demanded && is_in_use), "a new argument must be optional: {argument}");
    }
    let updated = installed("surface.txt");
    fs::write(&updated, now.iter().map(|line| format!("{line}\n")).collect::<String>()).unwrap();
    assert!(now == recorded, "to promise what is new, copy {updated:?} to {SURFACE}");
}
