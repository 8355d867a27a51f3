//! Tools for runs that outlast their call.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::outcome::{DEFAULT_WAIT, Outcome, RunStatus, ViewOptions, parse_cursor};
use super::{Effect, EncodedPicture, Tool, ToolCall};
use crate::service::Result;
use crate::wire::{self, JobControl};

#[derive(Deserialize, JsonSchema)]
pub struct ReadJob {
    /// The sandbox's id or name.
    sandbox_id: String,
    /// The job_id from a run's result, or from listSandboxes.
    job_id: String,
    /// Where to read from: a cursor from an earlier result, or "0" for the start. Default: where
    /// the last read ended.
    cursor: Option<String>,
    /// Return as soon as there is new output.
    #[serde(default)]
    wait_for_output: bool,
    #[serde(flatten)]
    view: ViewOptions,
}

impl Tool for ReadJob {
    const NAME: &str = "readJob";
    const TITLE: &str = "Read a job's output";
    const DESCRIPTION: &str = "\
        Wait for a job to end, and get the output that you have not seen yet. Use it after \
        runCode or runCommand returned a job_id, and again for as long as the status is \
        \"running\"; for a server or a REPL, set wait_for_output, or wait to 0. It never stops \
        the job: use controlJob for that. Returns the same fields as the run itself, with the exit \
        code or value once it has ended.";
    const EFFECT: Effect = Effect::Reads;
    type Output = Outcome;

    async fn run(self, call: &ToolCall<'_>) -> Result<Outcome> {
        let cursor = self.cursor.as_deref().map(parse_cursor).transpose()?;
        let mut view = self.view.view(DEFAULT_WAIT);
        view.until_output = self.wait_for_output;
        let lease = call.enter_to_wait(&self.sandbox_id, &mut view).await?;
        let run = call.read_job(&lease, self.job_id, cursor, view).await?;
        Ok(Outcome::of(run, call, &lease).await)
    }

    fn pictures(output: Outcome) -> Vec<EncodedPicture> {
        output.pictures
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct ControlJob {
    /// The sandbox's id or name.
    sandbox_id: String,
    /// The job_id from a run's result, or from listSandboxes.
    job_id: String,
    /// Text to send to a background command's standard input. End a line with "\n".
    stdin: Option<String>,
    /// Close its standard input, after any text.
    #[serde(default)]
    close_stdin: bool,
    /// Sent to all of the job's processes. "interrupt" is Ctrl-C, and keeps a cell's variables.
    /// "terminate" asks the job to exit. "kill" ends it at once, and loses a running cell's
    /// variables.
    signal: Option<Signal>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Signal {
    Interrupt,
    Terminate,
    Kill,
}

#[derive(Serialize, JsonSchema)]
pub struct Controlled {
    /// The job's status, after a moment for it to react to a signal.
    status: RunStatus,
}

impl Tool for ControlJob {
    const NAME: &str = "controlJob";
    const TITLE: &str = "Signal a job or send it input";
    const DESCRIPTION: &str = "\
        Send input or a signal to a job. Use it to interrupt a slow cell, stop a server, or \
        answer a background command that reads stdin. The sandbox and its other jobs go on; to \
        destroy everything, use killSandbox instead. Returns the job's status only; get its \
        output with readJob.";
    const EFFECT: Effect = Effect::Changes;
    type Output = Controlled;

    async fn run(self, call: &ToolCall<'_>) -> Result<Controlled> {
        let signal = self.signal.map(|signal| match signal {
            Signal::Interrupt => wire::Signal::Interrupt,
            Signal::Terminate => wire::Signal::Terminate,
            Signal::Kill => wire::Signal::Kill,
        });
        let control = JobControl { stdin: self.stdin, close_stdin: self.close_stdin, signal };
        let lease = call.enter(&self.sandbox_id).await?;
        let status = call.control_job(&lease, self.job_id, control).await?;
        Ok(Controlled { status: status.into() })
    }
}
