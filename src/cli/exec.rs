//! `cryobox exec` and `shell`: a program in a sandbox, as if it ran here.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::Result;
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use rustix::termios::tcgetwinsize;
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use super::client::Client;
use super::{run, variable};
use crate::api::control::{ClientMessage, Connection, ControlRequest, Exec};
use crate::wire::{Command, Envs, TerminalSize};

const INPUT_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
pub struct Target {
    /// The folder to run in [default: the sandbox's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// The user to run as [default: the sandbox's]
    #[arg(short, long)]
    user: Option<String>,
    /// Set a variable, or pass on one of ours; may be repeated
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// The sandbox's id or name
    sandbox: String,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Pass on our stdin
    #[arg(short, long)]
    interactive: bool,
    /// Give the program a terminal
    #[arg(short, long)]
    tty: bool,
    #[command(flatten)]
    target: Target,
    /// The program and its arguments. For a command line, use: sh -c LINE
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<String>,
}

pub async fn shell(client: &Client, target: Target) -> Result<ExitCode> {
    let command = Command::shell().argv;
    exec(client, Arguments { interactive: true, tty: io::stdin().is_terminal(), target, command })
        .await
}

pub async fn exec(client: &Client, arguments: Arguments) -> Result<ExitCode> {
    let Arguments { interactive, tty, target, command: argv } = arguments;
    let term = std::env::var("TERM").unwrap_or("xterm".into());
    let envs: Envs = tty.then(|| ("TERM".into(), term)).into_iter().chain(target.env).collect();
    let (line, terminal) = (argv.join(" "), tty.then(size));
    let command = Command {
        line,
        argv,
        terminal,
        cwd: target.workdir,
        keep_stdin: interactive,
        ..Command::default()
    };
    let connection = client
        .send(
            &ControlRequest::Exec(Exec {
                sandbox: target.sandbox,
                command,
                envs,
                user: target.user,
            }),
            None,
        )
        .await?;

    let (input_taken, raw) = (Notify::new(), (tty && interactive).then(RawMode::enter).flatten());
    let followed = super::until_interrupted(async {
        tokio::select! {
            followed = run::follow(&connection, &input_taken) => followed,
            never = pass_input(&connection, &input_taken, interactive, tty) => match never {},
        }
    });
    let followed = followed.await;
    drop(raw);
    let report = followed?;
    let signal = report.as_ref().and_then(|report| report.signal);
    let code = run::conclude(report)?;
    // As a shell would give it.
    Ok(signal.map_or(code, |signal| (signal as u8).wrapping_add(128).into()))
}

/// Waits for the daemon to acknowledge each message, so that a hang-up is never queued behind
/// unread input.
async fn pass_input(
    connection: &Connection,
    input_taken: &Notify,
    mut open: bool,
    tty: bool,
) -> std::convert::Infallible {
    let (mut stdin, mut bytes) = (tokio::io::stdin(), vec![0; INPUT_BYTES]);
    let mut resized = signal(SignalKind::window_change()).ok().filter(|_| tty);
    loop {
        let (message, count) = tokio::select! {
            count = stdin.read(&mut bytes), if open => (ClientMessage::Input, count.unwrap_or(0)),
            Some(()) = async { resized.as_mut()?.recv().await } => (ClientMessage::Resize(size()), 0),
            else => return std::future::pending().await,
        };
        open &= count > 0 || !matches!(message, ClientMessage::Input);
        let _ = connection.send(&message, &bytes[..count], None).await;
        input_taken.notified().await;
    }
}

fn size() -> TerminalSize {
    let known = [tcgetwinsize(io::stdout()), tcgetwinsize(io::stdin())].into_iter().flatten();
    let mut sizes = known.map(|size| TerminalSize { rows: size.ws_row, columns: size.ws_col });
    sizes.find(|size| size.columns > 0).unwrap_or(TerminalSize { rows: 24, columns: 80 })
}

/// While this lives, our terminal passes every key on, Ctrl-C too.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let before = tcgetattr(io::stdin()).ok()?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.0);
    }
}
