//! Messages about jobs.

use serde::{Deserialize, Serialize};

use super::{Envs, Language, Note};

/// How much of each output stream is kept in a file.
pub const OUTPUT_FILE_BYTES: u64 = 64 << 20;

/// How a report's error starts if a signal ended the job. The signal's name follows.
pub const SIGNALLED: &str = "ended by signal";

/// How many jobs may be live in one sandbox.
pub const MAX_LIVE_JOBS: usize = 256;

/// How long a job that is being ended gets before it is killed outright.
pub const GRACE_MS: u64 = 2000;

#[derive(Debug, Serialize, Deserialize)]
pub struct NewJob {
    /// Chosen by the daemon, so that it can cancel the job before any reply.
    pub id: String,
    pub work: JobKind,
    pub envs: Envs,
    pub timeout_ms: Option<u64>,
    /// Its log has a reader from the start, who gets the output byte for byte by `Drain`.
    pub piped: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobKind {
    Command(Command),
    Cell(Cell),
}

impl JobKind {
    /// Such a job outlives the call that starts it, and its readers wait through a hibernation.
    pub fn is_programmatic(&self) -> bool {
        match self {
            Self::Command(command) => command.label.is_some(),
            Self::Cell(cell) => cell.as_notebook || cell.context.is_some(),
        }
    }
}

/// A command line for a fresh shell.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Command {
    pub line: String,
    pub cwd: Option<String>,
    pub stdin: Option<String>,
    pub keep_stdin: bool,
    /// Report as soon as the job listens on this TCP port.
    pub port: Option<u16>,
    /// Run this program and no shell. The line then only describes it.
    #[serde(default)]
    pub argv: Vec<String>,
    #[serde(default)]
    pub terminal: Option<TerminalSize>,
    /// With this, it is listed as a [`Process`].
    #[serde(default)]
    pub label: Option<String>,
    /// The shell reads its profiles. It goes with a label.
    #[serde(default)]
    pub is_login: bool,
    /// Variables that those do not read, so that the shell can have started without them.
    #[serde(default)]
    pub markers: Envs,
}

impl Command {
    /// The user's own shell, for a person to type into.
    pub fn shell() -> Self {
        let argv = ["sh", "-c", "[ -x \"$SHELL\" ] || SHELL=sh; exec \"$SHELL\""];
        Self { line: "$SHELL".into(), argv: argv.map(String::from).into(), ..Self::default() }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Process {
    pub job: String,
    /// As the sandbox's own programs see it.
    pub pid: u32,
    pub label: String,
    pub is_running: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// Code for a language's interpreter.
#[derive(Debug, Serialize, Deserialize)]
pub struct Cell {
    pub language: Language,
    pub code: String,
    pub reset: bool,
    /// The interpreter to run it in, if not the language's default one.
    #[serde(default)]
    pub context: Option<Context>,
    /// Its results and errors go to its log as events, each a [`CellEvent`].
    #[serde(default)]
    pub as_notebook: bool,
}

impl Cell {
    pub fn new(language: Language, code: String) -> Self {
        Self { language, code, reset: false, context: None, as_notebook: false }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Context {
    pub id: String,
    /// The cell opens it, in the caller's working folder.
    pub is_new: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ContextInfo {
    pub id: String,
    pub language: Language,
    pub cwd: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum CellEvent {
    /// How many such cells its interpreter has been given, this one included.
    Count {
        count: u64,
    },
    /// `data` has the value in each of its forms, by their MIME types.
    Result {
        is_main_result: bool,
        data: serde_json::Map<String, serde_json::Value>,
    },
    Error {
        name: String,
        value: String,
        traceback: String,
    },
}

/// When to report on a job, and in what shape.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReportOptions {
    pub wait_ms: u64,
    /// Shared by both streams, the value and the error.
    pub max_bytes: usize,
    pub raw: bool,
    /// Lowers `max_bytes` for text that would grow too much when the caller encodes it.
    pub encoded: Option<EncodedLimit>,
    /// Report as soon as there is new output, and that has paused for a moment.
    #[serde(default)]
    pub until_output: bool,
}

impl ReportOptions {
    /// For output as it was written, by a caller who does not encode it.
    pub fn raw(wait_ms: u64, max_bytes: usize) -> Self {
        Self { wait_ms, max_bytes, raw: true, encoded: None, until_output: false }
    }
}

/// The most that text may take once it is encoded, and how many bytes each of its own becomes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EncodedLimit {
    pub max_bytes: usize,
    /// For a quote or a backslash.
    pub quote: u8,
    /// For a line break or a tab.
    pub whitespace: u8,
    /// For any other control character.
    pub control: u8,
    pub plain: u8,
}

impl EncodedLimit {
    pub fn size_of(&self, text: &str) -> usize {
        let size = |byte| match byte {
            b'"' | b'\\' => self.quote,
            b'\n' | b'\r' | b'\t' => self.whitespace,
            ..b' ' => self.control,
            _ => self.plain,
        };
        text.bytes().map(size).map(usize::from).sum()
    }
}

/// Byte offsets into a job's two streams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    pub stdout: u64,
    pub stderr: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Failed,
    Timeout,
    OutOfMemory,
    Killed,
    #[default]
    Running,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Failed => "failed",
            Self::Timeout => "timeout",
            Self::OutOfMemory => "out_of_memory",
            Self::Killed => "killed",
            Self::Running => "running",
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub status: Status,
    pub stdout: String,
    pub stderr: String,
    pub duration_ms: u64,
    pub exit_code: Option<i32>,
    /// The signal that ended the job, unless we sent it.
    pub signal: Option<i32>,
    pub value: Option<String>,
    pub error: Option<String>,
    /// The paths of the pictures that the code showed.
    pub images: Vec<String>,
    pub state_lost: bool,
    pub port_ready: Option<bool>,
    /// How many of its processes have outlived the code.
    pub left_behind: usize,
    /// Set if the guest agent keeps the job for later reads.
    pub cursor: Option<Cursor>,
    pub truncation: Option<Truncation>,
    pub notes: Vec<Note>,
    /// Of a [`Process`].
    pub pid: Option<u32>,
}

impl Report {
    /// Reads the signal from `error`, for a stored guest agent that lacks
    /// [`Feature::ExitSignal`](super::Feature).
    pub fn signal_in_error(&self) -> Option<i32> {
        let name = self.error.as_ref()?.strip_prefix(SIGNALLED)?.trim();
        name.parse::<nix::sys::signal::Signal>().ok().map(|signal| signal as i32)
    }
}

/// Where to find what a report left out.
#[derive(Debug, Serialize, Deserialize)]
pub struct Truncation {
    pub stdout_bytes: u64,
    pub stderr_bytes: u64,
    pub stdout_path: Option<String>,
    pub stderr_path: Option<String>,
    #[serde(default)]
    pub value_path: Option<String>,
    #[serde(default)]
    pub error_path: Option<String>,
    /// The files stop short of the streams.
    pub files_cut: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JobControl {
    pub stdin: Option<String>,
    pub close_stdin: bool,
    pub signal: Option<Signal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    Interrupt,
    Terminate,
    Kill,
}

/// A job in progress, or one that left processes behind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LiveJob {
    pub id: String,
    pub summary: String,
    pub status: Status,
    /// In unix seconds. An older guest agent does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<i64>,
}

/// What the live jobs have done so far. Two of these tell whether they did anything in between.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Activity {
    pub cpu_ms: u64,
    /// Changes when a process starts, ends or writes anything.
    pub fingerprint: u64,
    /// A job with a timeout is in progress, and so will end by itself.
    pub bounded: bool,
    /// Every job is a server. Any other that is quiet may be waiting for a timer.
    #[serde(default)]
    pub only_servers: bool,
}

/// How a sandbox is over its memory limit, which decides what may be killed for it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pressure {
    /// The excess may be a dead process's, on its way back. Only what has grown may die.
    Fresh,
    /// It has not fallen for a while. Anything large may die.
    Lasting,
    /// It is rising fast, in a way that no process's size shows. Anything may die.
    Runaway,
}
