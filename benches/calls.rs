//! Times calls through MCP on stdio, beside plain runsc on the same image.
//!
//! Each row alternates between the two, so that the machine's noise falls on both alike. The
//! program fails if a ratio of medians misses its target.

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/support/mod.rs"]
mod support;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use support::{Daemon, Sandbox, check, eventually, host};

const WARM_UP: usize = 5;

struct Row {
    name: String,
    tool: &'static str,
    arguments: Value,
    baseline: &'static [&'static str],
    target: Option<f64>,
    rounds: usize,
}

fn rows() -> Vec<Row> {
    let cell = |language: &str, code: &str, baseline, target, rounds| Row {
        name: format!("{language}: `{code}`"),
        tool: "runCode",
        arguments: json!({"language": language, "code": code}),
        baseline,
        target,
        rounds,
    };
    vec![
        Row {
            name: "command: `true`".into(),
            tool: "runCommand",
            arguments: json!({"cmd": "true"}),
            baseline: &["bash", "-c", "true"],
            target: Some(0.6),
            rounds: 200,
        },
        cell("python", "1+1", &["python3", "-c", "1"], Some(0.05), 200),
        cell("bash", "true", &["bash", "-c", "true"], Some(0.1), 200),
        cell("js", "1+1", &["node", "-e", "1"], Some(0.1), 100),
        cell("ts", "1+1", &["tsc", "--version"], None, 30),
        cell("r", "1+1", &["Rscript", "-e", "1"], None, 30),
        cell("java", "1+1", &["javac", "-version"], None, 30),
    ]
}

fn main() -> ExitCode {
    let daemon = Daemon::start();
    let sandbox = daemon.sandbox_with(json!({"image": "full"}));
    let plain = Plain::start(&daemon, "full");
    println!(
        "| On a paused sandbox | Median ms | p99 ms | `runsc exec` of | Median ms | Ratio | Target |"
    );
    println!("|---|---|---|---|---|---|---|");
    let filter =
        std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let missed = rows()
        .iter()
        .filter(|row| row.name.contains(&filter))
        .filter(|row| !measure(row, &sandbox, &plain))
        .count();
    if missed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns whether the row meets its target.
fn measure(row: &Row, sandbox: &Sandbox, plain: &Plain) -> bool {
    let sentry = host::sentry(&sandbox.id);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..WARM_UP + row.rounds {
        eventually("the sandbox is paused", || host::status(sentry, "State") == "T");
        ours.push(time(|| {
            check(&sandbox.call(row.tool, row.arguments.clone()), json!({"status": "ok"}))
        }));
        theirs.push(time(|| plain.runsc(&[&["exec", Plain::ID], row.baseline].concat())));
    }
    let (median, p99, baseline) =
        (quantile(&ours, 0.5), quantile(&ours, 0.99), quantile(&theirs, 0.5));
    let (ratio, command) = (median / baseline, row.baseline.join(" "));
    let met = row.target.is_none_or(|target| ratio <= target);
    let target = row
        .target
        .map(|target| format!("{target}{}", if met { "" } else { " (missed)" }))
        .unwrap_or_default();
    println!(
        "| {} | {median:.2} | {p99:.2} | `{command}` | {baseline:.1} | {ratio:.3} | {target} |",
        row.name
    );
    met
}

fn time(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

/// In milliseconds, leaving out the warm-up.
fn quantile(samples: &[Duration], fraction: f64) -> f64 {
    let mut sorted = samples[WARM_UP..].to_vec();
    sorted.sort();
    sorted[((sorted.len() - 1) as f64 * fraction).round() as usize].as_secs_f64() * 1000.0
}

/// A running container with runsc's defaults, and no network.
struct Plain {
    bundle: PathBuf,
}

impl Plain {
    const ID: &str = "baseline";

    fn start(daemon: &Daemon, image: &str) -> Self {
        let images = daemon.state.join("private/images").canonicalize().unwrap();
        let root = images
            .join("roots")
            .join(fs::read_link(images.join("names").join(image)).unwrap())
            .join("rootfs");
        let process = json!({"args": ["sleep", "infinity"], "cwd": "/", "user": {"uid": 0, "gid": 0}, "env": ["PATH=/usr/local/bin:/usr/bin"]});
        let plain = Self { bundle: daemon.scratch() };
        let spec = json!({"ociVersion": "1.0.0", "root": {"path": root}, "process": process});
        fs::write(plain.bundle.join("config.json"), spec.to_string()).unwrap();
        plain.runsc(&["create", Self::ID]);
        plain.runsc(&["start", Self::ID]);
        plain
    }

    fn runsc(&self, arguments: &[&str]) {
        let mut command = Command::new(Daemon::runsc());
        command
            .arg("--root")
            .arg(self.bundle.join("root"))
            .arg(format!("--overlay2=root:dir={}", self.bundle.display()));
        command
            .args(["--network=none", "--ignore-cgroups"])
            .args(arguments)
            .current_dir(&self.bundle);
        let status = command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()
            .unwrap();
        assert!(status.success(), "runsc {arguments:?} failed");
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        self.runsc(&["delete", "--force", Self::ID]);
        let _ = nix::mount::umount(&self.bundle.join("root/null-netns"));
    }
}
