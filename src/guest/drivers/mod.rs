//! How each language runs: in a lasting interpreter under a small driver, or compiled afresh.
//!
//! A driver's stdin, stdout and stderr are the cell's, so no output can be mistaken for protocol.
//! It talks to the guest agent over three other descriptors:
//!
//! - [`REQUESTS_FD`] brings a line for each cell: its number, then `NAME=HEX` for each variable
//!   that it alone gets, with spaces between;
//! - [`CODE_FD`] is a file that holds that cell's code;
//! - [`EVENTS_FD`] takes two [`Event`]s for each cell, as lines of JSON: one when an interrupt
//!   would reach the cell, and one when the cell has ended and its output is written.
//!
//! SIGINT must end the running cell and leave the interpreter alive. Between cells it does nothing.
//! A cell that gets the variable [`LAST_CELL`](crate::wire::LAST_CELL) ends as a script would, when
//! its threads and timers have. Pictures and other rich output go to new files in `/tmp/outputs`.
//!
//! The first cell in a copy of a snapshot has `CRYOBOX_RESEED` among its variables: a whole number,
//! from which the driver reseeds each generator that the user's code has not seeded. The cell
//! itself does not get it.
//!
//! A cell that has `CRYOBOX_NOTEBOOK` among its variables is reported as a notebook would report
//! it. The cell itself does not get the variable. Between its two events come its outputs, as they
//! happen, each after stdout and stderr have been flushed:
//!
//! ```text
//! {"cell": N, "output": {"type": "result", "is_main_result": BOOL, "data": {MIME: VALUE, ...}}}
//! {"cell": N, "output": {"type": "error", "name": TEXT, "value": TEXT, "traceback": TEXT}}
//! ```
//!
//! - `data` is a Jupyter MIME bundle, with binary types in base64 and JSON types as JSON. Python
//!   adds `application/json` for a dict or a list, `e2b/data` for a pandas DataFrame, and
//!   `e2b/chart` for a matplotlib figure. The main result is the value of the last expression.
//! - A line is strict JSON of at most 16 MiB. A larger result loses those three forms, and if
//!   that is not enough, it is replaced by a `text/plain` that says so.
//! - A cell that fails or is interrupted sends one error, as its last output.
//! - Nothing is saved to `/tmp/outputs`, and [`Finished`] has no value, error or images.
//!
//! Only the drivers for Python, JavaScript and TypeScript send outputs. The others report such a
//! cell in [`Finished`] as usual, and to R and bash the variable is an ordinary one. Java's gives
//! the cell its environment as system properties too, which is where E2B's clients look for it.
//!
//! Python's driver may be sent cell 0 before any other: a warm-up, with one event at its end. With
//! the variable `CRYOBOX_LIBRARIES`, that imports the large libraries. If what it has loaded has
//! gone stale by its first real cell, it exits without starting that.

use std::os::fd::RawFd;

use serde::Deserialize;

use crate::wire::{CellEvent, Envs, Language};

/// A file that holds the driver's own source. These numbers are clear of those that scripts use.
pub const SOURCE_FD: RawFd = 60;
pub const CODE_FD: RawFd = 61;
pub const EVENTS_FD: RawFd = 62;
pub const REQUESTS_FD: RawFd = 63;

/// Where drivers save pictures and other rich output.
pub const OUTPUTS: &str = "/tmp/outputs";

const SOURCE: &str = "/proc/self/fd/60";

pub enum Runner {
    Interpreter(Driver),
    Compiler(Compiler),
}

#[derive(Clone, Copy)]
pub struct Driver {
    pub source: &'static str,
    /// The program, then its arguments.
    pub command: &'static [&'static str],
    /// Sent before the first cell.
    pub preamble: &'static str,
    /// The line that asks for a cell, given its number and the variables that it alone gets.
    pub request: fn(u64, &Envs) -> String,
    /// Whether this code sets a seed, for a driver that cannot tell.
    pub sets_seed: fn(&str) -> bool,
}

pub struct Compiler {
    file: &'static str,
    /// Turns that file into `main`, in a folder of their own. `$OLDPWD` is the user's folder.
    build: &'static str,
}

#[derive(Deserialize)]
pub struct Event {
    pub cell: u64,
    pub output: Option<CellEvent>,
    pub finished: Option<Finished>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Finished {
    pub exit_code: i32,
    pub value: Option<String>,
    pub error: Option<String>,
    /// The value or the error was too long to send whole.
    pub cut: bool,
    /// The paths of the pictures that the cell showed.
    pub images: Vec<String>,
    /// Processes that only serve the interpreter, such as a pool's idle workers.
    pub helpers: Vec<u32>,
    pub notes: Vec<String>,
}

#[rustfmt::skip]
pub fn of(language: Language) -> Option<Runner> {
    let driver = |source, command| {
        Runner::Interpreter(Driver { source, command, preamble: "", request, sets_seed: |_| false })
    };
    let compiler = |file, build| Runner::Compiler(Compiler { file, build });
    Some(match language.name() {
        "python" => driver(PYTHON, &["python3", "-c", include_str!("python/loader.py")]),
        "js" => driver(include_str!("node.cjs"), &["node", "--preserve-symlinks-main", SOURCE]),
        "ts" => driver(include_str!("node.cjs"), &["node", "--preserve-symlinks-main", SOURCE, "ts"]),
        "r" => driver(include_str!("r.R"), &["Rscript", SOURCE]),
        "java" => driver(include_str!("Driver.java"), JAVA),
        "bash" => Runner::Interpreter(BASH),
        "go" => compiler("main.go", "go build -o main main.go"),
        "rust" => compiler("main.rs", "rustc --edition 2021 -C opt-level=1 -C overflow-checks \
         main.rs"),
        "c" => compiler("main.c", r#"gcc -O2 -iquote "$OLDPWD" -o main main.c -lm"#),
        "cpp" => compiler("main.cpp", r#"g++ -std=c++20 -O2 -iquote "$OLDPWD" -o main main.cpp"#),
        _ => return None,
    })
}

#[rustfmt::skip]
const PYTHON: &str = concat!(
    "\x0ccryobox_cell\n", include_str!("python/cryobox_cell.py"),
    "\x0ccryobox_events\n", include_str!("python/cryobox_events.py"),
    "\x0ccryobox_json\n", include_str!("python/cryobox_json.py"),
    "\x0ccryobox_axes\n", include_str!("python/cryobox_axes.py"),
    "\x0ccryobox_charts\n", include_str!("python/cryobox_charts.py"),
    "\x0ccryobox_bundles\n", include_str!("python/cryobox_bundles.py"),
    "\x0ccryobox_notebook\n", include_str!("python/cryobox_notebook.py"),
    "\x0ccryobox_display\n", include_str!("python/cryobox_display.py"),
    "\x0ccryobox_random\n", include_str!("python/cryobox_random.py"),
    "\x0ccryobox_imports\n", include_str!("python/cryobox_imports.py"),
    "\x0ccryobox_script\n", include_str!("python/cryobox_script.py"),
    "\x0ccryobox_shells\n", include_str!("python/cryobox_shells.py"),
    "\x0ccryobox_ahead\n", include_str!("python/cryobox_ahead.py"),
    "\x0ccryobox_main\n", include_str!("python/cryobox_main.py"),
);

#[rustfmt::skip]
const JAVA: &[&str] = &[
    "java", "-XX:+UseSerialGC", "-XX:MaxRAMPercentage=60", "-XX:-UsePerfData",
    "--add-opens=java.base/java.lang=ALL-UNNAMED", "--add-opens=java.base/java.util=ALL-UNNAMED",
    "--add-opens=java.base/java.util.concurrent=ALL-UNNAMED", "--source", "17", SOURCE,
];

/// The shell reads its requests as commands, from what it takes for a terminal's stdin.
const BASH: Driver = Driver {
    source: include_str!("bash.sh"),
    command: &[
        "bash",
        "-c",
        r#"exec -a bash "$BASH" --norc --noprofile --noediting +H -i <&63 64>&2 2>/dev/null"#,
    ],
    preamble: "source /proc/self/fd/60\n",
    request: bash_request,
    sets_seed: assigns_random,
};

impl Compiler {
    /// A command line that builds the code on its stdin, then becomes the program, so that the
    /// program's end is the job's. Its output is written line by line, or a crash would lose it.
    pub fn command_line(&self) -> String {
        let Self { file, build } = self;
        format!(
            r#"d=$(mktemp -d) && trap 'rm -rf "$d"' EXIT && cd "$d" && cat >{file} && {build} &&
            exec 8<main && cd "$OLDPWD" && rm -r "$d" && exec $(command -v stdbuf && echo -oL) /proc/self/fd/8"#
        )
    }
}

fn request(cell: u64, envs: &Envs) -> String {
    let variables: String =
        envs.iter().map(|(name, value)| format!(" {name}={}", hex::encode(value))).collect();
    format!("{cell}{variables}\n")
}

/// Sourced at the top level, not in a function, so that `declare` makes lasting variables.
fn bash_request(cell: u64, envs: &Envs) -> String {
    let variables: String =
        envs.iter().map(|(name, value)| format!(" {name}={}", quote(value))).collect();
    format!(
        "__cryobox_begin {cell}{variables};\\builtin . /dev/fd/61 </dev/null >&63 2>&64 62>&- 63>&- 64>&-\n"
    )
}

fn assigns_random(code: &str) -> bool {
    let is_in_name = |character: char| character.is_alphanumeric() || "_${".contains(character);
    code.match_indices("RANDOM=").any(|(at, _)| !code[..at].ends_with(is_in_name))
}

/// As one word for bash.
pub fn quote(value: &str) -> String {
    let escaped = value.bytes().map(|byte| match byte {
        b'\'' | b'\\' | ..b' ' | 0x7f.. => format!("\\x{byte:02x}"),
        _ => char::from(byte).to_string(),
    });
    format!("$'{}'", escaped.collect::<String>())
}
