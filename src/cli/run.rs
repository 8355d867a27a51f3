//! `cryobox run`: code in a throw-away sandbox, as if it ran here.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

use super::client::{self, Client};
use crate::api::control::{Connection, ControlRequest, Event, RunOnce};
use crate::wire::{Language, Report, Status};

const EXIT_TIMEOUT: u8 = 124;
const EXIT_KILLED: u8 = 137;
const EXIT_BROKEN_PIPE: u8 = 141;

#[derive(clap::Args)]
pub struct Arguments {
    /// A file of code, or - for stdin [default: stdin]
    #[arg(conflicts_with = "code")]
    file: Option<PathBuf>,
    /// The code itself
    #[arg(short, long, allow_hyphen_values = true)]
    code: Option<String>,
    /// The language [default: by the file's extension, or else python]
    #[arg(short, long)]
    language: Option<String>,
    /// The image [default: one that has the language]
    #[arg(long)]
    image: Option<String>,
    /// End the code after this many seconds, and exit with 124 [default: never]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
}

pub async fn run(client: &Client, arguments: Arguments) -> Result<ExitCode> {
    let connection = client.send(&ControlRequest::Run(arguments.read()?), None).await?;
    conclude(follow(&connection, &Notify::new()).await?)
}

/// Passes on a run's output, and returns its report, or none if our own reader has gone.
pub async fn follow(connection: &Connection, input_taken: &Notify) -> Result<Option<Report>> {
    loop {
        let received = client::next(connection).await?;
        let written = match received.message {
            Event::Stdout => pass_on(tokio::io::stdout(), &received.body).await,
            Event::Stderr => pass_on(tokio::io::stderr(), &received.body).await,
            Event::Taken => {
                input_taken.notify_one();
                continue;
            }
            done => return Ok(Some(client::result(done)?)),
        };
        match written {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(None),
            other => other.context("cannot write the output")?,
        }
    }
}

/// A reader that has stalled must not keep us from hearing signals.
async fn pass_on(mut stream: impl AsyncWrite + Unpin, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

impl Arguments {
    fn read(self) -> Result<RunOnce> {
        let extension =
            self.file.as_ref().and_then(|file| Language::named(file.extension()?.to_str()?));
        let code = match (self.code, self.file) {
            (Some(code), _) => code,
            (None, Some(file)) if file.as_os_str() != "-" => {
                std::fs::read_to_string(&file).with_context(|| format!("cannot read {file:?}"))?
            }
            (None, dash) => {
                ensure!(
                    dash.is_some() || !io::stdin().is_terminal(),
                    "there is no code to run; give -c CODE, a file, or code on stdin"
                );
                io::read_to_string(io::stdin()).context("cannot read stdin")?
            }
        };
        let timeout =
            self.timeout.filter(|&seconds| seconds != 0.0).map(Duration::try_from_secs_f64);
        Ok(RunOnce {
            code: code.trim_start_matches('\u{feff}').into(),
            language: self.language.or(extension.map(|language| language.to_string())),
            image: self.image,
            timeout: timeout
                .transpose()
                .context("--timeout must be a positive number of seconds")?,
        })
    }
}

pub fn conclude(report: Option<Report>) -> Result<ExitCode> {
    let Some(report) = report else { return Ok(EXIT_BROKEN_PIPE.into()) };
    if let Some(value) = report.value {
        super::print(&format!("{value}\n"))?;
    }
    let (code, verdict) = match report.status {
        Status::Timeout => (EXIT_TIMEOUT, Some("the code timed out")),
        Status::OutOfMemory => (EXIT_KILLED, Some("the code ran out of memory")),
        Status::Killed => (EXIT_KILLED, None),
        Status::Ok | Status::Failed | Status::Running => {
            (report.exit_code.unwrap_or(1) as u8, None)
        }
    };
    let pictures = (!report.images.is_empty())
        .then_some("the code showed pictures, which only the tools can return");
    let notes = report
        .notes
        .iter()
        .map(|note| note.text.as_str())
        .chain(pictures)
        .chain(verdict)
        .map(|note| format!("cryobox: {note}"));
    for line in report.error.clone().into_iter().chain(notes) {
        writeln!(io::stderr(), "{line}")?;
    }
    Ok(code.into())
}
