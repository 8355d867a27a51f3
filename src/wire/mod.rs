//! What the daemon and the guest agent say to each other.
//!
//! The daemon sends an [`AgentRequest`]; the guest agent answers it exactly once with a
//! `Result<T, Refusal>`, where the request names `T`. The guest agent sends nothing unasked but its
//! `busy` flag, so bulk data moves only as fast as the daemon asks for it.
//!
//! A checkpoint carries the guest agent that it was made with, so a daemon will meet guest agents
//! of older versions. Names and fields are therefore a stored format, and never change their
//! meaning. See [`Feature`] for how to add to them.

mod account;
mod entries;
mod files;
pub mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod hello;
mod image_config;
mod jobs;
mod language;
mod log;
pub mod message;
mod network;
pub mod project;
mod remedy;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use account::Account;
pub use entries::*;
pub use files::*;
pub use hello::{Feature, Hello, VERSION};
pub use image_config::ImageConfig;
pub use jobs::*;
pub use language::Language;
pub use log::*;
pub use network::*;
pub use remedy::{Note, Remedy};

/// Where the guest agent's own files are mounted in the guest.
pub const AGENT_DIR: &str = "/.cryobox";

/// With host storage, btrfs's figures for the sandbox's quota are mounted here.
pub const QUOTA_DIR: &str = "/.cryobox/quota";

/// Each of a sandbox's mounts is at its number in this folder, as well as at its own path.
pub const MOUNTS_DIR: &str = "/.cryobox/mounts";
/// Host folders and volumes together.
pub const MAX_MOUNTS: usize = 16;

/// `max_exclusive` there is the sandbox's disk limit plus this. The daemon has no other way to tell
/// a program in the guest, and `max_referenced` says only how much is left.
pub const QUOTA_LIMIT_BIAS: u64 = 1 << 60;

/// The names of the guest agent's program, and of its loader unless it is static.
pub const AGENT_PROGRAM: &str = "cryobox";
pub const AGENT_LOADER: &str = "ld.so";

/// The command line that runs one of the guest agent's commands. A guest has its files in `folder`,
/// and the caller in `local`.
pub fn agent_command(folder: &str, local: &std::path::Path, verb: &str) -> Vec<String> {
    let dynamic = local.join(AGENT_LOADER).exists();
    let loader = [format!("{folder}/{AGENT_LOADER}"), "--library-path".into(), folder.into()];
    let program = [format!("{folder}/{AGENT_PROGRAM}"), verb.into()];
    loader.into_iter().filter(|_| dynamic).chain(program).collect()
}

/// gVisor covers an empty `/tmp` with a RAM disk of no set size. So each image has this file, which
/// the guest agent removes. It is empty at a first boot, and otherwise says that the files have
/// been a guest's before.
pub const TMP_PLACEHOLDER: &str = "/tmp/.cryobox";

/// The guest agent writes this script on host storage. It is told from a user's by how it starts.
pub const DF_SCRIPT: &str = "/usr/local/bin/df";
pub const DF_SCRIPT_HEADER: &str =
    "#!/bin/sh\n# Runs the image's df, and has it show this sandbox's disk limit.\n";

/// The guest agent's loader would obey the first of these files in `/etc`. So before a reboot it
/// gets the second name, which the guest agent undoes.
pub const PRELOAD: [&str; 2] = ["ld.so.preload", ".cryobox-ld.so.preload"];

/// The guest's host name.
pub const HOSTNAME: &str = "sandbox";

/// Where the guest agent keeps jobs' output that is too long for its memory.
pub const OUTPUT_FOLDER: &str = "/var/log/cryobox";

/// The home and working folder in cryobox's own images, and in any that names neither.
pub const HOME: &str = "/home/user";

/// Where programs are looked for, unless the image says otherwise.
const PATH: &str =
    "/home/user/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A variable that tells a driver that its sandbox ends with this cell.
pub const LAST_CELL: &str = "CRYOBOX_LAST_CELL";

/// Environment variables, by name.
pub type Envs = BTreeMap<String, String>;

/// Numbers a request within a session. Zero is never used for one.
pub type RequestId = u32;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AgentRequest {
    /// Opens a session, which all other readers of logs have left. Answered by [`Hello`].
    Hello {
        version: u32,
        #[serde(default)]
        readers: Vec<Reader>,
    },
    /// Sets the variables that every later process gets. Answered by `()`.
    Configure {
        envs: Envs,
    },
    /// Starts a job. Answered by a [`Report`] when the job ends or `view.wait_ms` is over.
    Run {
        job: NewJob,
        view: ReportOptions,
    },
    /// Answered like `Run`. Without a cursor, the report starts where the last one ended.
    Read {
        job: String,
        cursor: Option<Cursor>,
        view: ReportOptions,
    },
    /// Reads on in the log of a piped job or a watcher. Without `from`, it starts where the
    /// furthest reader has come. Answered by [`Drained`], with the output as the body.
    Drain {
        job: String,
        wait_ms: u64,
        #[serde(default)]
        reader: u64,
        #[serde(default)]
        from: Option<Position>,
    },
    /// The reader has gone, having come so far. Answered by `()`.
    Detach {
        job: String,
        reader: u64,
        at: Option<Position>,
    },
    /// Answered by an [`Observation`], with the output as the body.
    Observe(Observe),
    /// Answered by a `Vec<Process>`.
    Processes,
    /// Answered by a `Vec<ContextInfo>`.
    Contexts,
    /// Answered by `()`.
    CloseContext {
        id: String,
    },
    Operate {
        path: String,
        operation: FileOperation,
    },
    /// Answered by `()`.
    Watch(NewWatcher),
    /// Answered by `()`.
    Unwatch {
        id: String,
    },
    /// Writes to a job's stdin, or signals it. Answered by its [`Status`].
    #[serde(rename = "control")]
    JobControl {
        job: String,
        control: JobControl,
    },
    /// Ends a job as its timeout would, and drops the `Run` that waits for it. Answered by `()`.
    Cancel {
        job: String,
        request: RequestId,
    },
    /// Answered by a `Vec<LiveJob>`.
    Jobs,
    /// The sandbox is over its memory limit: kill the job that is to blame. Answered by whether
    /// there was one.
    FreeMemory {
        pressure: Pressure,
    },
    /// Answered by an `Option<Lines>`, which is not set for a picture.
    ReadLines(LineRange),
    /// Answered by the number of replacements.
    Edit(Edit),
    /// Answered by a [`Listing`].
    List {
        path: String,
        depth: u32,
        limit: usize,
    },
    /// Starts an upload, whose first chunk is the body. Answered like `Push`.
    Put {
        target: Target,
        more: bool,
    },
    /// Carries the next chunk as the body. Answered by an `Option<Stored>`, set after the last.
    Push {
        transfer: RequestId,
        more: bool,
    },
    /// Starts a download. Answered like `Pull`.
    Get {
        source: Source,
    },
    /// Answered by an `Option<Exported>`, set with the last chunk. The chunk is the body.
    Pull {
        transfer: RequestId,
    },
    /// Drops a waiting `Read`, which is never answered, or a transfer. Answered by `()`.
    Abandon {
        request: RequestId,
    },
    /// Stops the jobs' clock, and puts off all requests until `Thaw` or `Hello`, so that the
    /// sandbox can be saved. Answered like `Jobs`.
    Freeze,
    /// Answered by `()`, frozen or not.
    Thaw,
    /// Has every request that waits for a job answered now. Answered by `()`.
    #[serde(rename = "hasten")]
    ReturnEarly,
    /// Answered by an [`Activity`].
    Activity,
    /// Installs the operator's PEM certificates, and text files by their paths. Answered by `()`.
    #[serde(rename = "furnish")]
    Provision {
        certificates: String,
        files: BTreeMap<String, String>,
    },
    /// Joins a connection to this port on loopback with one to the gateway. Answered by `()`.
    Tunnel {
        port: u16,
        token: u64,
    },
    /// Prestarts a Python interpreter, a shell, or both. Answered by `()`; the guest agent is busy
    /// until they are ready.
    Warm {
        python: bool,
        #[serde(default)]
        without_libraries: bool,
        shell: bool,
        /// The shell is this user's login shell.
        #[serde(default)]
        login: Option<String>,
    },
    /// Writes the body to the job's stdin. Answered by `true` once all of it is written, or by
    /// `false` after `wait_ms`.
    #[serde(rename = "feed")]
    WriteStdin {
        job: String,
        close: bool,
        wait_ms: u64,
    },
    /// Answered by `()`.
    Resize {
        job: String,
        size: TerminalSize,
    },
    /// The sandbox is a new copy of a snapshot, and must draw its own random numbers. Answered by
    /// a `Vec<Note>` on the processes that cannot. What an interpreter cannot reseed is
    /// in the notes of its next cell.
    Reseed,
    /// Answered by a [`FileMemory`].
    FileMemory,
    /// Binds each numbered folder of `MOUNTS_DIR` to its path, unless that has been done. Answered
    /// by `()`.
    Mount {
        paths: Vec<String>,
    },
    /// Has programs trust this PEM certificate, which is the gateway's. Answered by `()`.
    Trust {
        certificate: String,
    },
    /// Has a request that starts a job or touches files done for this identity.
    As(Identity, Box<AgentRequest>),
    /// Has a request about files done with root's rights. What it makes is still its user's.
    Privileged(Box<AgentRequest>),
}

/// Who a call acts as, and where. The default is root, in the image's working folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    /// A name or an id, and optionally `:` and a group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
}

impl AgentRequest {
    /// The most that the daemon reads of the answer. An honest one is well within this.
    pub fn max_answer_bytes(&self) -> usize {
        const SHORT: usize = 256 << 10;
        match self {
            Self::Run { .. } | Self::Read { .. } | Self::Drain { .. } => 12 << 20,
            Self::Processes | Self::Operate { .. } => 32 << 20,
            Self::List { limit, .. } => SHORT + limit * (8 << 10),
            Self::Get { .. } | Self::Pull { .. } => SHORT + CHUNK_BYTES,
            Self::Observe(_) => SHORT + 2 * OBSERVED_BYTES as usize,
            Self::ReadLines(range) => SHORT + 6 * range.max_bytes,
            Self::As(_, request) | Self::Privileged(request) => request.max_answer_bytes(),
            _ => SHORT,
        }
    }
}

/// Why the guest agent did not do what was asked.
#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
    #[serde(default)]
    pub remedy: Option<Remedy>,
}

impl Refusal {
    pub fn with(self, remedy: Remedy) -> Self {
        Self { remedy: Some(remedy), ..self }
    }

    /// A stored guest agent may have its remedies in its messages. This is the one that the daemon
    /// acts on.
    pub fn with_typed_remedy(self) -> Self {
        match self.message.strip_suffix("; for a command line, use: sh -c LINE") {
            Some(message) => Self { message: message.into(), ..self }.with(Remedy::UseShell),
            None => self,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    Invalid,
    NotFound,
    Conflict,
    Limit,
    /// The guest has no program for the language.
    NoLanguage,
    Fault,
}

impl RefusalKind {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { kind: self, message: message.into(), remedy: None }
    }
}
