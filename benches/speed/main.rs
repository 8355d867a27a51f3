//! Times cryobox through MCP on stdio, beside plain runsc on the same image.
//!
//! Each row alternates between the two, so that the machine's noise falls on both alike. The
//! program fails if a figure misses its target. Arguments pick the parts whose names contain them.

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/support/mod.rs"]
mod support;

mod calls;
mod chart;
mod crowd;
mod database;
mod disks;
mod files;
mod growth;
mod hosts;
mod images;
mod mounts;
mod network;
mod peer;
mod plain;
mod restoring;
mod rollouts;
mod sdk;
mod starting;
mod steady;
mod store;
mod table;
mod waking;

use std::process::ExitCode;

use table::Table;

type Part = fn(&mut Table);

const PARTS: &[(&str, Part)] = &[
    ("warm", starting::warm),
    ("off", starting::pool_off),
    ("burst", rollouts::burst),
    ("copies", rollouts::copies),
    ("calls", calls::run),
    ("e2b", sdk::run),
    ("steady", steady::run),
    ("waking", waking::run),
    ("large", waking::large),
    ("disks", disks::saving),
    ("tools", disks::tools),
    ("store", store::sleeping),
    ("autosave", store::autosave),
    ("packed", store::waking),
    ("bucket", store::bucket),
    ("records", store::records),
    ("images", images::run),
    ("files", files::run),
    ("network", network::run),
    ("mounts", mounts::mounts),
    ("secrets", mounts::secrets),
    ("density", crowd::density),
    ("crowd", crowd::run),
    ("growth", growth::run),
    ("cluster", hosts::run),
];

fn main() -> ExitCode {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    let mut table = Table::begin();
    for (name, run) in PARTS {
        if wanted.is_empty() || wanted.iter().any(|part| name.contains(part)) {
            run(&mut table);
        }
    }
    let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/performance.svg");
    std::fs::write(path, chart::draw(&table.bars)).unwrap();
    println!("\nThe chart is in {path}");
    if table.missed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
