//! What the daemon and the guest agent say to each other.
//!
//! The daemon sends a [`Request`]; the agent answers it exactly once with a
//! `Result<T, Refusal>`, where the request names `T`. The agent sends nothing unasked but its
//! `busy` flag, so bulk data moves only as fast as the daemon asks for it.
//!
//! A checkpoint carries the agent that it was made with, so a daemon will meet agents of older
//! versions. Add fields with a default and requests under new names; change nothing in place.

mod files;
pub mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod language;
pub mod message;
mod network;
mod profile;
mod runs;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use files::*;
pub use language::Language;
pub use network::*;
pub use profile::Profile;
pub use runs::*;

/// The protocol version, exchanged in [`Request::Hello`].
pub const VERSION: u32 = 2;

/// Where the agent's own files are mounted in the guest.
pub const AGENT_DIR: &str = "/.cryobox";

/// gVisor covers an empty `/tmp` with a RAM disk of no set size. So each image has this file, which
/// the agent removes.
pub const TMP_KEEPER: &str = "/tmp/.cryobox";

/// The guest's host name.
pub const HOSTNAME: &str = "sandbox";

/// The home folder.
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
pub enum Request {
    /// Opens a session. Answered by [`Hello`].
    Hello { version: u32 },
    /// Sets the variables that every later process gets. Answered by `()`.
    Configure { envs: Envs },
    /// Starts a job. Answered by a [`Report`] when the job ends or the view's wait is over.
    Run { job: NewJob, view: View },
    /// Answered like `Run`. Without a cursor, the report starts where the last one ended.
    Read { job: String, cursor: Option<Cursor>, view: View },
    /// Takes a piped job's output. Answered by [`Drained`], with the output as the body.
    Drain { job: String, wait_ms: u64 },
    /// Feeds or signals a job. Answered by its [`Status`].
    Control { job: String, control: Control },
    /// Ends a job as its timeout would, and drops the `Run` that waits for it. Answered by `()`.
    Cancel { job: String, request: RequestId },
    /// Answered by a `Vec<LiveJob>`.
    Jobs,
    /// The sandbox is over its memory limit: kill the job that is to blame. Answered by whether
    /// there was one.
    FreeMemory { pressure: Pressure },
    /// Answered by an `Option<Lines>`, which is not set for a picture.
    ReadLines { path: String, offset: u64, limit: u64 },
    /// Answered by the number of replacements.
    Edit(Edit),
    /// Answered by a [`Listing`].
    List { path: String, depth: u32, limit: usize },
    /// Starts an upload, whose first chunk is the body. Answered like `Push`.
    Put { target: Target, more: bool },
    /// Carries the next chunk as the body. Answered by an `Option<Stored>`, set after the last.
    Push { transfer: RequestId, more: bool },
    /// Starts a download. Answered like `Pull`.
    Get { source: Source },
    /// Answered by an `Option<Exported>`, set with the last chunk. The chunk is the body.
    Pull { transfer: RequestId },
    /// Drops a waiting `Read`, which is never answered, or a transfer. Answered by `()`.
    Abandon { request: RequestId },
    /// Stops the jobs' clock, and puts off all requests until `Thaw` or `Hello`, so that the
    /// sandbox can be saved. Answered like `Jobs`.
    Freeze,
    /// Answered by `()`, frozen or not.
    Thaw,
    /// Has every request that waits for a job answered now. Answered by `()`.
    Hasten,
    /// Answered by an [`Activity`].
    Activity,
    /// Installs the operator's PEM certificates, and text files by their paths. Answered by `()`.
    Furnish { certificates: String, files: BTreeMap<String, String> },
    /// Joins a connection to this port on loopback with one to the gateway. Answered by `()`.
    Tunnel { port: u16, token: u64 },
    /// Starts these ahead of need. Answered by `()`; the agent is busy until they are ready.
    Warm { python: bool, shell: bool },
    /// The body is for the job's stdin. Answered by whether it has room for more, when it has.
    Feed { job: String, close: bool, wait_ms: u64 },
    /// Answered by `()`.
    Resize { job: String, size: Size },
    /// The sandbox is a new copy of a snapshot, and must draw its own random numbers. Answered by
    /// a `Vec<String>` of notes on the processes that cannot. What an interpreter cannot reseed is
    /// in the notes of its next cell.
    Reseed,
    /// Answered by a [`FileMemory`].
    FileMemory,
}

impl Request {
    /// The most that the daemon reads of the answer. An honest one is well within this.
    pub fn max_answer_bytes(&self) -> usize {
        const SHORT: usize = 256 << 10;
        match self {
            Self::Run { .. } | Self::Read { .. } | Self::Drain { .. } => 12 << 20,
            Self::List { limit, .. } => SHORT + limit * (8 << 10),
            Self::Get { .. } | Self::Pull { .. } => SHORT + CHUNK_BYTES,
            _ => SHORT,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
}

/// Why the agent did not do what was asked.
#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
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
        Refusal { kind: self, message: message.into() }
    }
}
