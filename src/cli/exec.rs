//! `cryobox exec` and `shell`: a program in a sandbox, as if it ran here.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::Result;
use nix::sys::signal::Signal;
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use rustix::termios::tcgetwinsize;
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use super::client::Client;
use super::{run, variable};
use crate::daemon::control::{Exec, Link, Remark, Request};
use crate::wire::{Command, Envs, NO_PROGRAM, SIGNALLED, Size};

const INPUT_BYTES: usize = 256 << 10;
const SHELL: &str = "[ -x \"$SHELL\" ] || SHELL=sh; exec \"$SHELL\"";

#[derive(clap::Args)]
pub struct Place {
    /// The folder to run in [default: the home folder]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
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
    place: Place,
    /// The program and its arguments. For a command line, use: sh -c LINE
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<String>,
}

pub async fn shell(client: &Client, place: Place) -> Result<ExitCode> {
    let command = ["sh", "-c", SHELL].map(String::from).into();
    exec(client, Arguments { interactive: true, tty: io::stdin().is_terminal(), place, command })
        .await
}

pub async fn exec(client: &Client, arguments: Arguments) -> Result<ExitCode> {
    let Arguments { interactive, tty, place, command: argv } = arguments;
    let term = std::env::var("TERM").unwrap_or("xterm".into());
    let envs: Envs = tty.then(|| ("TERM".into(), term)).into_iter().chain(place.env).collect();
    let (line, terminal) = (argv.join(" "), tty.then(size));
    let command = Command {
        line,
        argv,
        terminal,
        cwd: place.workdir,
        keep_stdin: interactive,
        ..Command::default()
    };
    let link =
        client.send(&Request::Exec(Exec { sandbox: place.sandbox, command, envs }), None).await?;

    let (fed, raw) = (Notify::new(), (tty && interactive).then(Raw::enter).flatten());
    let followed = super::until_interrupted(async {
        tokio::select! {
            followed = run::follow(&link, &fed) => followed,
            never = pass_input(&link, &fed, interactive, tty) => match never {},
        }
    });
    let followed = followed.await;
    drop(raw);
    // The codes that a shell would give.
    let report = match followed {
        Err(error) if error.to_string().contains(NO_PROGRAM) => {
            super::remark(&error.to_string());
            return Ok(127.into());
        }
        other => other?,
    };
    let signal = report
        .as_ref()
        .and_then(|it| it.error.as_ref()?.strip_prefix(SIGNALLED)?.trim().parse().ok());
    let code = run::conclude(report)?;
    Ok(signal.map_or(code, |signal: Signal| (128 + signal as u8).into()))
}

/// Sends no more until the last has been taken, so that the daemon always hears us hang up.
async fn pass_input(
    link: &Link,
    fed: &Notify,
    mut open: bool,
    tty: bool,
) -> std::convert::Infallible {
    let (mut stdin, mut bytes) = (tokio::io::stdin(), vec![0; INPUT_BYTES]);
    let mut resized = signal(SignalKind::window_change()).ok().filter(|_| tty);
    loop {
        let (remark, count) = tokio::select! {
            count = stdin.read(&mut bytes), if open => (Remark::Input, count.unwrap_or(0)),
            Some(()) = async { resized.as_mut()?.recv().await } => (Remark::Resize(size()), 0),
            else => return std::future::pending().await,
        };
        open &= count > 0 || !matches!(remark, Remark::Input);
        let _ = link.send(&remark, &bytes[..count], None).await;
        fed.notified().await;
    }
}

fn size() -> Size {
    let known = [tcgetwinsize(io::stdout()), tcgetwinsize(io::stdin())].into_iter().flatten();
    let mut sizes = known.map(|size| Size { rows: size.ws_row, columns: size.ws_col });
    sizes.find(|size| size.columns > 0).unwrap_or(Size { rows: 24, columns: 80 })
}

/// While this lives, our terminal passes every key on, Ctrl-C too.
struct Raw(Termios);

impl Raw {
    fn enter() -> Option<Self> {
        let before = tcgetattr(io::stdin()).ok()?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.0);
    }
}
