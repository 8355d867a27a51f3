//! The command line. The public commands, except `serve`, are clients of the daemon.

mod admin;
mod arguments;
mod call;
mod client;
mod console;
mod copy;
mod e2b;
mod events;
mod exec;
mod hosts;
mod images;
mod jobs;
mod launch;
mod progress;
mod project;
mod prune;
mod relay;
mod run;
mod sandboxes;
mod secrets;
mod setup;
mod share;
mod snapshots;
mod systemd;
mod table;
mod tokens;
mod transfer;
mod volumes;

use std::ffi::OsString;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::api::mcp;
use crate::daemon::{self, AlreadyRunning, Options};
use crate::guest;
use arguments::{Cli, Command, pair, variable};
use client::Client;

/// What `serve` exits with when another daemon has the state folder.
const EXIT_ALREADY_RUNNING: u8 = 3;
/// What `run` exits with when the code could not be run, as `docker run` and `timeout` do.
const EXIT_NOT_RUN: u8 = 125;

/// Enough that uploads, fetches and a mass teardown leave some for the records.
const BLOCKING_THREADS: usize = 4096;

#[derive(Debug, thiserror::Error)]
#[error("ended by signal {0}")]
struct Interrupted(i32);

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let runs_code = matches!(cli.command, Command::Run(_) | Command::Exec(_) | Command::Shell(_));
    let failure = if runs_code { EXIT_NOT_RUN } else { 1 };
    dispatch(cli).unwrap_or_else(|error| {
        if let Some(Interrupted(signal)) = error.downcast_ref() {
            return ExitCode::from(128 + *signal as u8);
        }
        let _ = writeln!(std::io::stderr(), "cryobox: {error:#}");
        ExitCode::from(if error.is::<AlreadyRunning>() { EXIT_ALREADY_RUNNING } else { failure })
    })
}

fn dispatch(cli: Cli) -> Result<ExitCode> {
    match cli.command {
        Command::Guest => return guest::main().map(|()| ExitCode::SUCCESS),
        Command::Rescue => return guest::rescue().map(|()| ExitCode::SUCCESS),
        Command::Helper(helper) => return helper.run().map(|()| ExitCode::SUCCESS),
        Command::Confine { confinement, program, arguments } => {
            return Err(daemon::confine_helper(&confinement, program, arguments));
        }
        Command::Link { sentry } => return daemon::link_helper(sentry).map(|()| ExitCode::SUCCESS),
        Command::Mount { as_service } => {
            return daemon::mount_helper(as_service).map(|()| ExitCode::SUCCESS);
        }
        _ => {}
    }
    start_logging();
    let options = options(cli.state_dir, cli.config)?;
    let mut runtime = match cli.command {
        Command::Serve { .. } => {
            crate::util::allocator::limit_arenas();
            tokio::runtime::Builder::new_multi_thread()
        }
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = runtime.enable_all().max_blocking_threads(BLOCKING_THREADS).build()?;
    let result = runtime.block_on(execute(cli.command, options));
    // A read of stdin may still be waiting, and cannot be cancelled.
    runtime.shutdown_background();
    result
}

async fn execute(command: Command, options: Options) -> Result<ExitCode> {
    let client = Client::new(options.clone());
    match command {
        Command::Serve { http } => daemon::serve(options, http).await?,
        Command::Mcp { share, plain } => relay::serve(client, share.into(), plain).await,
        Command::Run(arguments) => return run::run(&client, arguments).await,
        Command::Call { tool, json, share } => {
            call::call(&client, &tool, json, share.into()).await?
        }
        Command::Create(new) => sandboxes::create(&client, *new).await?,
        Command::Ls(arguments) => sandboxes::list(&client, arguments).await?,
        Command::Ps(arguments) => jobs::ps(&client, arguments).await?,
        Command::Logs(arguments) => jobs::logs(&client, arguments).await?,
        Command::Top(arguments) => events::top(&client, arguments).await?,
        Command::Events(arguments) => events::events(&client, arguments).await?,
        Command::Console { no_open } => console::console(&client, no_open).await?,
        Command::Snapshot(command) => return snapshots::run(&client, command).await,
        Command::Exec(arguments) => return exec::exec(&client, arguments).await,
        Command::Shell(target) => return exec::shell(&client, target).await,
        Command::Cp(arguments) => copy::copy(&client, arguments).await?,
        Command::Diff(folders) => until_interrupted(project::diff(&client, folders)).await?,
        Command::Apply { folders, force } => project::apply(&client, folders, force).await?,
        Command::Volume(command) => volumes::run(&client, command).await?,
        Command::Secret(command) => secrets::run(&client, command).await?,
        Command::Kill { sandboxes } => return sandboxes::kill(&client, sandboxes).await,
        Command::Prune(arguments) => prune::prune(&client, arguments).await?,
        Command::Export { subject, target } => {
            return transfer::export(&client, Some(subject), target).await;
        }
        Command::Import(arguments) => return transfer::import(&client, arguments).await,
        Command::Backup(target) => return transfer::export(&client, None, target).await,
        Command::Restore(source) => return transfer::restore(&client, source).await,
        Command::Image(command) => images::run(&client, command).await?,
        Command::Token(command) => tokens::run(&client, command).await?,
        Command::Host(command) => hosts::run(&client, command).await?,
        Command::E2b(command) => e2b::run(&client, command).await?,
        Command::Completions { shell } => print(&completions(shell))?,
        Command::Setup(arguments) => return setup::setup(arguments, &options),
        Command::DaemonUid => print(&format!("{}\n", client.layout()?.daemon_uid()))?,
        Command::Doctor { verify } => return admin::doctor(&client, verify).await,
        Command::Stop => admin::stop(&client).await?,
        Command::ToolReference => print(&mcp::reference())?,
        Command::Guest
        | Command::Rescue
        | Command::Helper(_)
        | Command::Confine { .. }
        | Command::Mount { .. }
        | Command::Link { .. } => {
            unreachable!("these start before the async runtime")
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Paths are made absolute, since a daemon that is started on demand runs in another folder.
fn options(state_dir: Option<OsString>, config: Option<OsString>) -> Result<Options> {
    let given =
        |value: Option<OsString>| value.filter(|value| !value.is_empty()).map(PathBuf::from);
    let absolute = |path: Option<PathBuf>| path.map(std::path::absolute).transpose();
    let runsc = given(std::env::var_os("CRYOBOX_RUNSC"));
    let is_bare_name = runsc.as_ref().is_some_and(|runsc| runsc.components().count() == 1);
    Ok(Options {
        state_dir: absolute(given(state_dir))?,
        config: absolute(given(config))?,
        runsc: if is_bare_name { runsc } else { absolute(runsc)? },
    })
}

fn start_logging() {
    // These log whole requests, which hold code and secrets, so no setting turns them on.
    let wanted = std::env::var("CRYOBOX_LOG").unwrap_or_else(|_| "info".into());
    let filter = EnvFilter::new(format!(
        "{wanted},rmcp=off,reqwest=off,hyper_util=off,axum=off,object_store=off,h2=off,tokio_postgres=off"
    ));
    let logger = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .log_internal_errors(false);
    logger.with_ansi(std::io::stderr().is_terminal()).with_writer(std::io::stderr).init();
}

/// Unlike `print!`, ignores a broken pipe, as when the output goes to `head`.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()).and_then(|()| std::io::stdout().flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}

/// Prints a message on stderr, apart from the result.
fn warn(text: &str) {
    let _ = writeln!(std::io::stderr(), "cryobox: {}", printable(text));
}

fn print_notes(result: &serde_json::Value) {
    result["notes"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|note| note.as_str())
        .for_each(warn);
}

/// Text from elsewhere must not drive the user's terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// A signal ends `work` in good order, so that it clears up after itself.
async fn until_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let arrival = async |kind: SignalKind| {
        signal(kind)?.recv().await;
        Err(Interrupted(kind.as_raw_value()).into())
    };
    tokio::select! {
        result = work => result,
        result = arrival(SignalKind::interrupt()) => result,
        result = arrival(SignalKind::terminate()) => result,
        result = arrival(SignalKind::hangup()) => result,
    }
}

/// For large files. `/tmp` is often in memory.
fn temporary_folder() -> PathBuf {
    std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into()).into()
}

/// A temporary folder that other users cannot enter.
fn private_folder(parent: impl AsRef<Path>) -> std::io::Result<tempfile::TempDir> {
    let mode = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    tempfile::Builder::new().prefix(".cryobox-").permissions(mode).tempdir_in(parent)
}

fn completions(shell: clap_complete::Shell) -> String {
    let whole = Cli::command();
    let shown = whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = clap::Command::new("cryobox").args(whole.get_arguments()).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "cryobox", &mut script);
    String::from_utf8_lossy(&script).into()
}
