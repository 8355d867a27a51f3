//! cryobox: gVisor sandboxes for AI agents, served over MCP.
//!
//! One program is the daemon, its clients, and the agent inside each sandbox.
//! `docs/architecture.md` says how the modules fit together.

#![warn(unused_crate_dependencies)]

mod allocator;
mod cli;
mod clock;
mod daemon;
mod descriptors;
mod engine;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod guest;
mod image;
mod locked;
mod mcp;
mod namespace;
mod network;
mod outline;
mod procfs;
mod quota;
mod runtime;
mod shelf;
mod store;
#[cfg(test)]
mod testing;
mod wire;

/// Runs the command that the process's arguments name.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
