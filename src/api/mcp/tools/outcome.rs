//! The result of a run, and the options that shape it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::pictures::{self, EncodedPicture};
use super::{ToolCall, is_false, worded};
use crate::service::{Code, Lease, Result, Run};
use crate::wire::{Cursor, EncodedLimit, Note, OUTPUT_FILE_BYTES, Report, ReportOptions, Status};

/// Under the minute after which many clients give up.
pub const DEFAULT_WAIT: f64 = 50.0;
const DEFAULT_OUTPUT_BYTES: usize = 10240;
/// Some clients close the connection on a message over 10 MiB. A result holds each text twice: as
/// JSON, and as that JSON inside a string.
const IN_ONE_MESSAGE: EncodedLimit = EncodedLimit {
    max_bytes: 9 << 20,
    quote: 2 + 4,
    whitespace: 2 + 3,
    control: 6 + 7,
    plain: 1 + 1,
};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ViewOptions {
    /// Seconds for which this call blocks. After that the run goes on, and the result has status
    /// "running" and a job_id. Default 50.
    #[schemars(range(min = 0, max = 86400))]
    wait: Option<f64>,
    /// The most output to return; the middle of anything longer is left out. Default 10240.
    #[schemars(range(max = 4194304))]
    max_output_bytes: Option<usize>,
    /// Keep colour codes and every redraw of a progress bar.
    raw: bool,
}

impl ViewOptions {
    pub fn view(&self, default_wait: f64) -> ReportOptions {
        ReportOptions {
            wait_ms: (self.wait.unwrap_or(default_wait) * 1000.0).ceil() as u64,
            max_bytes: self.max_output_bytes.unwrap_or(DEFAULT_OUTPUT_BYTES),
            raw: self.raw,
            encoded: Some(IN_ONE_MESSAGE),
            until_output: false,
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunStatus {
    Ok,
    Failed,
    Timeout,
    OutOfMemory,
    Killed,
    Running,
}

impl From<Status> for RunStatus {
    fn from(status: Status) -> Self {
        match status {
            Status::Ok => Self::Ok,
            Status::Failed => Self::Failed,
            Status::Timeout => Self::Timeout,
            Status::OutOfMemory => Self::OutOfMemory,
            Status::Killed => Self::Killed,
            Status::Running => Self::Running,
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Outcome {
    /// How the code ended, or "running" if it has not yet.
    status: RunStatus,
    /// Standard output that has not been returned before.
    stdout: String,
    /// Standard error that has not been returned before.
    stderr: String,
    /// How long the code has run.
    duration_ms: u64,
    /// Present only if the code ended by itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
    /// The last expression's value, as text.
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<String>,
    /// The exception with its traceback, or the signal that ended the code.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    /// The files of the pictures that the code showed, which follow as images.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    images: Vec<String>,
    #[serde(skip)]
    pub pictures: Vec<EncodedPicture>,
    /// With wait_for_port: whether the job has listened on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    port_ready: Option<bool>,
    /// Earlier variables are gone. Files are not, unless rolled_back_to is present.
    #[serde(default, skip_serializing_if = "is_false")]
    state_lost: bool,
    /// For readJob and controlJob. Present if there is more to read or to stop.
    #[serde(skip_serializing_if = "Option::is_none")]
    job_id: Option<String>,
    /// Where this output ends, for readJob.
    #[serde(skip_serializing_if = "Option::is_none")]
    cursor: Option<String>,
    /// Things that you should know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
    /// The middle of some output was left out.
    #[serde(default, skip_serializing_if = "is_false")]
    truncated: bool,
    /// If truncated: the full size of stdout.
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_bytes: Option<u64>,
    /// If truncated: the full size of stderr.
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr_bytes: Option<u64>,
    /// If truncated: a file in the sandbox with the first 64 MiB of stdout, unless that is empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_path: Option<String>,
    /// If truncated: a file in the sandbox with the first 64 MiB of stderr, unless that is empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr_path: Option<String>,
    /// If the value was shortened: a file in the sandbox that holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    value_path: Option<String>,
    /// If the error was shortened: a file in the sandbox that holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    error_path: Option<String>,
}

impl Outcome {
    pub async fn of(Run { job, mut report }: Run, call: &ToolCall<'_>, lease: &Lease) -> Self {
        let pictures =
            pictures::fetch(call, (lease, Some(&job)), &report.images, &mut report.notes).await;
        report.notes.extend(advice(&report).into_iter().map(Note::from));
        let truncation = report.truncation.as_ref();
        // The files last only as long as the job is kept.
        let files = truncation.filter(|_| report.cursor.is_some());
        Self {
            status: report.status.into(),
            duration_ms: report.duration_ms,
            exit_code: report.exit_code,
            state_lost: report.state_lost,
            job_id: report.cursor.map(|_| job),
            cursor: report.cursor.map(|cursor| format!("{}:{}", cursor.stdout, cursor.stderr)),
            truncated: truncation.is_some(),
            stdout_bytes: truncation.map(|whole| whole.stdout_bytes),
            stderr_bytes: truncation.map(|whole| whole.stderr_bytes),
            stdout_path: files.and_then(|files| files.stdout_path.clone()),
            stderr_path: files.and_then(|files| files.stderr_path.clone()),
            value_path: files.and_then(|files| files.value_path.clone()),
            error_path: files.and_then(|files| files.error_path.clone()),
            port_ready: report.port_ready,
            images: report.images,
            pictures,
            stdout: report.stdout,
            stderr: report.stderr,
            value: report.value,
            error: report.error,
            notes: worded(report.notes),
        }
    }
}

fn advice(report: &Report) -> Vec<String> {
    let mut notes = Vec::new();
    if report.left_behind > 0 {
        notes.push(format!(
            "{} of this job's processes are still running, and keep the sandbox awake while they work; readJob \
             shows their output and controlJob ends them",
            report.left_behind
        ));
    }
    if report.truncation.as_ref().is_some_and(|truncation| truncation.files_cut) {
        let cap = OUTPUT_FILE_BYTES >> 20;
        notes.push(format!(
            "the output files are incomplete: each stops at {cap} MiB, or when the disk is full"
        ));
    }
    notes
}

pub fn parse_cursor(text: &str) -> Result<Cursor> {
    let offsets = if text == "0" { Some(("0", "0")) } else { text.split_once(':') };
    let cursor = offsets.and_then(|(out, err)| {
        Some(Cursor { stdout: out.parse().ok()?, stderr: err.parse().ok()? })
    });
    cursor.ok_or_else(|| {
        Code::InvalidArgument.because(
            "the cursor is not one of ours; pass one \
     that this job returned, or \"0\" to start over",
        )
    })
}
