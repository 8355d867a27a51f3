//! Drivers: the small programs that run cells inside an interpreter.
//!
//! A driver's stdout and stderr are the cell's, so no output can pass for protocol. It talks to
//! the agent over three other descriptors, which it keeps from the programs that it starts:
//!
//! - stdin, which it replaces with `/dev/null` for the user's code, brings one line for each cell;
//! - [`CODE_FD`] is a file that holds that cell's code;
//! - [`EVENTS_FD`] takes two [`Event`]s for each cell, as lines of JSON: one when an interrupt
//!   would reach the cell, and one when the cell has ended and its output is written.
//!
//! SIGINT must end the running cell and leave the interpreter alive. Between cells it does nothing.

use std::os::fd::RawFd;

use serde::Deserialize;

use crate::wire::{Envs, Language};

/// A file that holds the driver's own source. These numbers are clear of those that scripts use.
pub const SOURCE_FD: RawFd = 60;
pub const CODE_FD: RawFd = 61;
pub const EVENTS_FD: RawFd = 62;

pub struct Driver {
    pub source: &'static str,
    pub arguments: &'static [&'static str],
    /// Sent before the first cell.
    pub greeting: &'static str,
    /// The line that asks for a cell, given its number and the variables that it alone gets.
    pub request: fn(u64, &Envs) -> String,
}

#[derive(Deserialize)]
pub struct Event {
    pub cell: u64,
    pub finished: Option<Finished>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Finished {
    pub exit_code: i32,
    pub value: Option<String>,
    pub error: Option<String>,
    /// Processes that only serve the interpreter, such as a pool's idle workers.
    pub helpers: Vec<u32>,
    pub notes: Vec<String>,
}

pub fn of(language: Language) -> &'static Driver {
    match language {
        Language::Python => &Driver {
            source: include_str!("python.py"),
            arguments: &["/proc/self/fd/60"],
            greeting: "",
            request: json_request,
        },
        Language::Bash => &Driver {
            source: include_str!("bash.sh"),
            arguments: &[
                "-c",
                "exec -a bash \"$BASH\" --norc --noprofile --noediting +H -i 64>&2 2>/dev/null",
            ],
            greeting: "source /proc/self/fd/60\n",
            request: bash_request,
        },
    }
}

fn json_request(cell: u64, envs: &Envs) -> String {
    format!("{}\n", serde_json::json!({ "cell": cell, "envs": envs }))
}

/// Sourced at the top level, not in a function, so that `declare` makes lasting variables.
fn bash_request(cell: u64, envs: &Envs) -> String {
    let assignments: String =
        envs.iter().map(|(name, value)| format!("{name}={} ", quote(value))).collect();
    format!(
        "__cryobox_begin {cell};{assignments}\\builtin . /dev/fd/61 </dev/null >&63 2>&64 62>&- 63>&- 64>&-\n"
    )
}

fn quote(value: &str) -> String {
    let escaped = value.bytes().map(|byte| match byte {
        b'\'' | b'\\' | ..b' ' | 0x7f.. => format!("\\x{byte:02x}"),
        _ => char::from(byte).to_string(),
    });
    format!("$'{}'", escaped.collect::<String>())
}
