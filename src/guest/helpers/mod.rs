//! Short programs that run in a guest, beside its guest agent or in place of one.

pub mod df;
mod export;
mod import;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Write, stdin, stdout};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::Result;

use super::environment;
use crate::file_changes::{self, BUFFER_BYTES};
use crate::layers::View;
use crate::wire::{AGENT_DIR, Envs};

#[derive(clap::Subcommand)]
pub enum Helper {
    /// Keep a deleted file open, to see whether gVisor can save that
    #[command(hide = true)]
    HoldDeletedFile,
    /// Print the variables that the sandbox was given, as JSON
    #[command(hide = true)]
    PrintEnvs,
    /// Send what differs from the files that import-files lists
    #[command(hide = true)]
    ExportFiles,
    /// List this sandbox's files, and apply what export-files sends
    #[command(hide = true)]
    ImportFiles,
    /// Apply what export-files has sent
    #[command(hide = true)]
    ApplyFiles,
    /// Run df, and have it show the sandbox's disk limit
    #[command(hide = true)]
    Df { arguments: Vec<OsString> },
}

impl Helper {
    pub fn run(self) -> Result<()> {
        // Outside a sandbox, these would stop every process or overwrite any file.
        let program = std::env::args_os().next().unwrap_or_default();
        anyhow::ensure!(Path::new(&program).starts_with(AGENT_DIR), "this runs only in a sandbox");
        match self {
            Self::HoldDeletedFile => hold_deleted_file(),
            Self::PrintEnvs => print_envs(),
            Self::ExportFiles => export::run(),
            Self::ImportFiles => {
                let (mut input, own) = (buffered_stdin(), View { layers: vec!["/".into()] });
                file_changes::answer_listings(&own, &mut input, buffered_stdout()?)?;
                import::run(input)
            }
            Self::ApplyFiles => import::run(buffered_stdin()),
            Self::Df { arguments } => df::run(arguments),
        }
    }
}

fn buffered_stdin() -> impl BufRead {
    BufReader::with_capacity(BUFFER_BYTES, stdin())
}

/// Unlike `stdout`, this does not write at each line's end.
fn buffered_stdout() -> Result<BufWriter<File>> {
    Ok(BufWriter::with_capacity(BUFFER_BYTES, stdout().as_fd().try_clone_to_owned()?.into()))
}

fn hold_deleted_file() -> Result<()> {
    let mut file = File::create("/deleted")?;
    file.write_all(b"content")?;
    fs::remove_file("/deleted")?;
    writeln!(stdout())?;
    loop {
        std::thread::park();
    }
}

fn print_envs() -> Result<()> {
    let defaults = environment::defaults(environment::root());
    let text = |text: OsString| text.to_string_lossy().into_owned();
    let all = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
    let given: Envs = all.filter(|(name, value)| defaults.get(name) != Some(value)).collect();
    Ok(writeln!(stdout(), "{}", serde_json::to_string(&given)?)?)
}
