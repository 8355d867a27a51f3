//! cryobox: gVisor sandboxes for AI agents, served over MCP.
//!
//! One program is the daemon, its clients, and the guest agent inside each sandbox.
//! `docs/architecture.md` says how the modules fit together.

#![warn(unused_crate_dependencies)]

mod api;
mod archive;
mod artifacts;
mod chunks;
mod cli;
mod cluster;
mod daemon;
mod dockerfile;
mod engine;
mod file_changes;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod guest;
mod image;
mod layers;
mod network;
mod runtime;
mod service;
mod store;
mod util;
mod wire;

/// Runs the command that the process's arguments name.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
