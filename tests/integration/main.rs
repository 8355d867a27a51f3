//! Tests of the built program, on real gVisor sandboxes. `scripts/test.sh` prepares the host.

#[path = "../support/mod.rs"]
mod support;

mod bash;
mod bounds;
mod cli;
mod clients;
mod commands;
mod crashes;
mod examples;
mod files;
mod hibernation;
mod host_disk;
mod http;
mod images;
mod isolation;
mod jobs;
mod kills;
mod languages;
mod lies;
mod lifecycle;
mod limits;
mod network;
mod oci;
mod outcomes;
mod people;
mod pictures;
mod pool;
mod ports;
mod promises;
mod protocol;
mod python;
mod rootless;
mod sharing;
mod snapshots;
mod terminal;
mod text_files;
mod tree;
mod upgrades;
mod users;
mod work;
