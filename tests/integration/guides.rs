//! The guides in `docs/guides`, followed as a reader would follow them.
//!
//! A guide's `sh` blocks run in order, in one shell. A `text` block is what the `sh` block before
//! it prints, with `...` for any text. A `toml` block is added to the daemon's settings.

use std::fs;
use std::path::Path;

use crate::support::*;

/// Printed after each block, to tell its output from the next one's.
const END_OF_BLOCK: &str = "[end of block]";

#[test]
fn working_on_a_repository() {
    let daemon = Daemon::start();
    follow(&daemon, &guide("repository.md"));
    let program = fs::read_to_string(daemon.scratch().join("greeter/greet.py")).unwrap();
    has(program, "Hello, world");
}

#[test]
fn analysing_data() {
    let daemon = Daemon::start();
    follow(&daemon, &guide("data.md"));
    assert!(fs::read(daemon.scratch().join("totals.png")).unwrap().starts_with(b"\x89PNG"));
}

#[test]
fn forking_rollouts() {
    follow(&Daemon::start(), &guide("rollouts.md"));
}

#[test]
fn using_a_private_index() {
    let (daemon, host) = TestHost::start("");
    // It is for the guide to let the test host in, and not for the fixture.
    let settings = fs::read_to_string(daemon.config()).unwrap();
    fs::write(daemon.config(), settings.split_once("[network]").unwrap().0).unwrap();

    // The guide asks its reader to replace these.
    let guide = guide("private-index.md")
        .replace("mirror.example.com/simple", "a.test/pip")
        .replace("mirror.example.com", "a.test")
        .replace("10.1.2.3", "203.0.113.10")
        .replace(
            "/etc/cryobox/company-ca.pem",
            host.folder.path().join("ca.pem").to_str().unwrap(),
        );
    follow(&daemon, &guide);
    has(host.log(), "greeter-1.0-py3-none-any.whl");
}

#[test]
fn using_a_language_server() {
    // No index is within reach.
    let offline = format!(
        "cryobox cp {:?} lsp:/tmp/wheels\ncryobox exec lsp pip install --no-index -f /tmp/wheels",
        installed("wheels")
    );
    let guide = guide("language-server.md").replace("cryobox exec lsp pip install", &offline);
    follow(&Daemon::start(), &guide);
}

#[test]
fn every_guide_has_a_test() {
    for entry in fs::read_dir(source("docs/guides")).unwrap() {
        has(include_str!("guides.rs"), &format!("guide({:?})", entry.unwrap().file_name()));
    }
}

fn guide(name: &str) -> String {
    fs::read_to_string(source("docs/guides").join(name)).unwrap()
}

/// Runs the guide in the scratch folder, checks the output that it shows, and that it cleans up.
fn follow(daemon: &Daemon, guide: &str) {
    let (script, shown) = parse(guide);
    let path = format!("{}:/usr/bin:/bin", Path::new(CRYOBOX).parent().unwrap().display());
    let home = daemon.scratch();
    fs::write(home.join(".gitconfig"), "[user]\nname = reader\nemail = reader@example.com\n")
        .unwrap();
    let mut bash = daemon.program("bash");
    bash.args(["-euo", "pipefail", "-c", &script]).env("PATH", path).env("HOME", &home);
    let output = stdout_of(bash.current_dir(&home));

    // `cryobox call` exits with 0 even if the code that it ran has failed.
    for status in output.lines().filter(|line| line.trim_start().starts_with("\"status\":")) {
        assert!(status.contains("\"ok\""), "a run has failed:\n{output}");
    }
    let printed: Vec<_> = output.split_terminator(END_OF_BLOCK).collect();
    assert_eq!(printed.len(), shown.len(), "{output}");
    for (printed, shown) in printed.into_iter().zip(shown) {
        let Some(shown) = shown else { continue };
        assert!(fits(printed, shown), "the guide shows:\n{shown}but the block printed:\n{printed}");
    }
    assert_eq!(stdout_of(&mut daemon.command(&["ls", "-q"])), "");
    has(stdout_of(&mut daemon.command(&["call", "listSnapshots"])), "\"snapshots\": []");
}

/// Returns one script for the whole guide, and the output that is shown for each `sh` block.
fn parse(guide: &str) -> (String, Vec<Option<&str>>) {
    let (mut script, mut shown) = (String::new(), Vec::new());
    for block in guide.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => {
                script += &format!("{commands}printf '{END_OF_BLOCK}'\n");
                shown.push(None);
            }
            ("text", output) => {
                let earlier = shown.last_mut().unwrap().replace(output);
                assert_eq!(earlier, None, "one block has two outputs");
            }
            ("toml", settings) => {
                script += &format!("cat >> \"$CRYOBOX_CONFIG\" <<'TOML'\n{settings}TOML\n");
            }
            // An MCP client's configuration.
            ("json", json) => drop(serde_json::from_str::<serde_json::Value>(json).unwrap()),
            (language, _) => panic!("a block in {language:?} would go untested"),
        }
    }
    assert!(shown.iter().any(Option::is_some), "the guide shows no output to check");
    (script, shown)
}

/// Whether `printed` is `shown`, with any text in place of each `...`.
fn fits(printed: &str, shown: &str) -> bool {
    let Some((start, rest)) = shown.split_once("...") else { return printed == shown };
    let Some(printed) = printed.strip_prefix(start) else { return false };
    printed.char_indices().any(|(at, _)| fits(&printed[at..], rest))
}
