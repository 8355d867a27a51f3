//! Tests of the built program, on real gVisor sandboxes. `scripts/test.sh` prepares the host.

#[path = "../support/mod.rs"]
mod support;

mod bash;
mod cli;
mod clients;
mod commands;
mod files;
mod images;
mod isolation;
mod jobs;
mod lifecycle;
mod protocol;
mod python;
mod sharing;
mod users;
