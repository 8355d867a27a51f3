//! Tools that run code.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::download::Download;
use super::network::Network;
use super::outcome::{DEFAULT_WAIT, Outcome, ViewOptions};
use super::{Effect, EncodedPicture, ResourceLink, Tool, ToolCall};
use crate::service::{Lease, NetworkRequest, NewSandbox, Result, RunOptions};
use crate::wire::{Cell, Command, Envs, JobKind, Language, Note, Report, Source, TerminalSize};

const DEFAULT_TIMEOUT: f64 = 300.0;
/// For a program on a terminal that may print nothing until it is given input.
const PROMPT_WAIT: f64 = 5.0;
/// Wide, so that programs wrap few lines.
const TERMINAL: TerminalSize = TerminalSize { rows: 50, columns: 200 };
/// Added to an ephemeral run's timeout, for the interpreter to start and to stop.
const EPHEMERAL_MARGIN: f64 = 90.0;

/// The language that a caller means, with a note if that is a guess.
pub fn language_named(name: Option<&str>) -> (Language, Option<Note>) {
    let Some(name) = name else { return (Language::PYTHON, None) };
    let guess = || {
        let known = Language::all().map(Language::name).collect::<Vec<_>>().join(", ");
        let name = format!("{name:.40}");
        (
            Language::PYTHON,
            Some(format!(
                "the language {name:?} is unknown, so the code ran as Python; the languages are \
                 {known}"
            ).into()),
        )
    };
    Language::named(name).map_or_else(guess, |language| (language, None))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Options {
    /// Environment variables for this call only.
    envs: Envs,
    /// The user to run as. Default: the sandbox's.
    user: Option<String>,
    /// Seconds that the code may run before it is ended, with every process that it started.
    /// Default 300.
    #[schemars(range(min = 0, max = 2592000))]
    timeout: Option<f64>,
    #[serde(flatten)]
    view: ViewOptions,
}

impl Options {
    async fn run(
        self,
        call: &ToolCall<'_>,
        sandbox: &str,
        work: JobKind,
        note: Option<Note>,
    ) -> Result<Outcome> {
        let (background, port, has_terminal) = match &work {
            JobKind::Command(it) => (it.keep_stdin, it.port, it.terminal.is_some()),
            JobKind::Cell(_) => (false, None, false),
        };
        let timeout = self.timeout.or((!background).then_some(DEFAULT_TIMEOUT));
        let options = RunOptions { envs: self.envs, timeout: timeout.map(Duration::from_secs_f64) };
        let mut view = self.view.view(match port {
            None if has_terminal => PROMPT_WAIT,
            None if background => 0.0,
            _ => DEFAULT_WAIT,
        });
        view.until_output = has_terminal && port.is_none();
        let lease = call.enter_to_wait(sandbox, &mut view).await?.with_user(self.user)?;
        let mut run = call.run(&lease, work, options, view).await?;
        run.report.notes.extend(note);
        Ok(Outcome::of(run, call, &lease).await)
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct RunCode {
    /// The sandbox's id or name.
    sandbox_id: String,
    /// The code. In Python, top-level await, %magics and !commands work as in a notebook.
    code: String,
    /// python (the default), bash, js, ts, r and java each keep their own state. go, rust, c and
    /// cpp compile and run a whole program. The sandbox's image must have the language.
    language: Option<String>,
    /// Start a fresh interpreter first, ending any cell that is running. Files stay.
    #[serde(default)]
    reset: bool,
    #[serde(flatten)]
    options: Options,
}

impl Tool for RunCode {
    const NAME: &str = "runCode";
    const TITLE: &str = "Run code in a sandbox";
    const DESCRIPTION: &str = "\
        Run a cell of code in a sandbox's interpreter, like a notebook: variables, imports and \
        the working folder carry over to the next call. Use it for analysis and step-by-step \
        work. For builds, tests and servers use runCommand instead, since cells of one language \
        run one at a time. Stdin is empty. Returns status, stdout, stderr, the last expression's \
        value, charts as images, and any error; if the status is \"running\", follow the job \
        with readJob.";
    const EFFECT: Effect = Effect::Changes;
    const OPEN_WORLD: bool = true;
    type Output = Outcome;

    async fn run(self, call: &ToolCall<'_>) -> Result<Outcome> {
        let (language, note) = language_named(self.language.as_deref());
        let work = JobKind::Cell(Cell { reset: self.reset, ..Cell::new(language, self.code) });
        self.options.run(call, &self.sandbox_id, work, note).await
    }

    fn pictures(output: Outcome) -> Vec<EncodedPicture> {
        output.pictures
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct RunCommand {
    /// The sandbox's id or name.
    sandbox_id: String,
    /// The command line, for `bash -c`. It may have several lines.
    cmd: String,
    /// The folder to run in. Default: the sandbox's workdir.
    cwd: Option<String>,
    /// Text for the command's standard input. Default: none.
    stdin: Option<String>,
    /// For servers and long jobs: return at once with a job_id. The job has no timeout unless you
    /// give one, and its stdin stays open for controlJob.
    #[serde(default)]
    background: bool,
    /// To start a server: run in the background, and return once it listens on this TCP port, or
    /// with its log if it dies first.
    wait_for_port: Option<u16>,
    /// For a REPL or debugger: run in the background on a terminal, and return at the first output.
    /// Type with controlJob.
    #[serde(default)]
    tty: bool,
    #[serde(flatten)]
    options: Options,
}

impl Tool for RunCommand {
    const NAME: &str = "runCommand";
    const TITLE: &str = "Run a shell command in a sandbox";
    const DESCRIPTION: &str = "\
        Run a command line in a fresh bash in a sandbox. Use it for builds, tests, git, \
        installs and servers; several can run at once. Files and background processes last, but \
        `cd` and variables do not: for those, use runCode with language \"bash\" instead. Without \
        tty, nothing prompts or pages. Returns status, exit_code, stdout and \
        stderr; if the status is \"running\", follow the job with readJob.";
    const EFFECT: Effect = Effect::Changes;
    const OPEN_WORLD: bool = true;
    type Output = Outcome;

    async fn run(self, call: &ToolCall<'_>) -> Result<Outcome> {
        let (port, keep_stdin) =
            (self.wait_for_port, self.background || self.tty || self.wait_for_port.is_some());
        let command = Command {
            line: self.cmd,
            cwd: self.cwd,
            stdin: self.stdin,
            keep_stdin,
            port,
            terminal: self.tty.then_some(TERMINAL),
            ..Command::default()
        };
        self.options.run(call, &self.sandbox_id, JobKind::Command(command), None).await
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct DirectRunCode {
    /// The code.
    code: String,
    /// python (the default), bash, js, ts, r, java, go, rust, c or cpp.
    language: Option<String>,
    /// Environment variables for the code.
    #[serde(default)]
    envs: Envs,
    /// Seconds that the code may run. Default 50.
    #[schemars(range(min = 0, max = 86400))]
    timeout: Option<f64>,
    /// Save to the host the files that the code creates under /home/user: one as it is, several as
    /// a zip.
    #[serde(default)]
    is_download: bool,
    /// The root file system, as for createSandbox. Default: one that has the language.
    image: Option<String>,
    /// Network access, as for createSandbox.
    network: Option<Network>,
}

#[derive(Serialize, JsonSchema)]
pub struct DirectOutcome {
    #[serde(flatten)]
    outcome: Outcome,
    /// With is_download: the files that the code created.
    #[serde(skip_serializing_if = "Option::is_none")]
    download: Option<Download>,
}

impl Tool for DirectRunCode {
    const NAME: &str = "directRunCode";
    const TITLE: &str = "Run code once";
    const DESCRIPTION: &str = "\
        Run one piece of code in a new sandbox that is destroyed straight afterwards. Use it for \
        a calculation or a quick check that needs no earlier state. Nothing carries over, so for \
        work in several steps use createSandbox and runCode instead. Returns status, stdout, \
        stderr, the last expression's value and any error, and with is_download the host path of \
        the files that it created.";
    const EFFECT: Effect = Effect::Adds;
    const OPEN_WORLD: bool = true;
    type Output = DirectOutcome;

    async fn run(self, call: &ToolCall<'_>) -> Result<DirectOutcome> {
        let (language, note) = language_named(self.language.as_deref());
        let new = NewSandbox {
            envs: self.envs,
            image: self.image,
            access: NetworkRequest { network: self.network.map(Into::into), ..Default::default() },
            ..NewSandbox::for_cell(language, &self.code)
        };
        let work = JobKind::Cell(Cell::new(language, self.code));
        let timeout = self.timeout.unwrap_or(DEFAULT_WAIT);
        let options = RunOptions::last_cell(Some(Duration::from_secs_f64(timeout)));
        let view = ViewOptions::default().view(timeout + EPHEMERAL_MARGIN);
        let run = call.with_ephemeral(new, |lease| async move {
            let mut run = call.run(&lease, work, options, view).await?;
            drop_references_to_the_sandbox(&mut run.report);
            run.report.notes.extend(note);
            let download = if self.is_download {
                export(call, &lease, &mut run.report.notes).await
            } else {
                None
            };
            Ok(DirectOutcome { outcome: Outcome::of(run, call, &lease).await, download })
        });
        run.await
    }

    fn links(output: &DirectOutcome) -> Vec<ResourceLink> {
        output.download.iter().map(Download::link).collect()
    }

    fn pictures(output: DirectOutcome) -> Vec<EncodedPicture> {
        output.outcome.pictures
    }
}

fn drop_references_to_the_sandbox(report: &mut Report) {
    (report.cursor, report.left_behind) = (None, 0);
    if let Some(truncation) = &mut report.truncation {
        (truncation.stdout_path, truncation.stderr_path, truncation.files_cut) =
            (None, None, false);
        report.notes.push(
            "to get all of the output, use runCode in a sandbox, or write it to a \
         file with is_download"
                .into(),
        );
    }
}

/// The code has run, so a failure here is a note and must not hide its result.
async fn export(call: &ToolCall<'_>, lease: &Lease, notes: &mut Vec<Note>) -> Option<Download> {
    let download =
        async { Download::keep(call.download(lease, Source::Created).await?, call, notes).await };
    match download.await {
        Ok(download) => Some(download),
        Err(error) => {
            notes.push(error.into_note().context("nothing was downloaded"));
            None
        }
    }
}
