//! Messages about logs: the output of a piped job, or the events of a watcher.
//!
//! A log has three streams and any number of readers. Each `Drain` says how far its reader has
//! come, so an answer that is lost is sent again. The writer blocks while a reader lags.

use serde::{Deserialize, Serialize};

use super::Report;

/// Byte offsets into stdout, stderr and the events, which are lines of JSON.
pub type Position = [u64; 3];

/// The id of a job or a watcher, and the number of one of its readers.
pub type Reader = (String, u64);

/// The reader that a log has from its start.
pub const FIRST_READER: u64 = 0;

#[derive(Debug, Serialize, Deserialize)]
pub struct Drained {
    /// The body is this many bytes of stdout, then stderr, then the events.
    pub stdout_len: usize,
    #[serde(default)]
    pub events_len: usize,
    /// Where the body ends.
    #[serde(default)]
    pub next: Position,
    /// How many bytes before the body are gone, since they were written while nobody read.
    #[serde(default)]
    pub skipped: u64,
    /// Set once the job has ended and all of its output is handed over.
    pub report: Option<Report>,
}

/// The most of each stream that an [`Observation`] has.
pub const OBSERVED_BYTES: u64 = 64 << 10;

/// Waits until a job ends or has output past `from`, and changes nothing.
#[derive(Debug, Serialize, Deserialize)]
pub struct Observe {
    pub job: String,
    /// Byte offsets into stdout and stderr.
    pub from: [u64; 2],
    /// The daemon knows that the job's own code has ended.
    pub is_done: bool,
    /// How long to let output gather. Without it, the answer comes at once.
    pub pause_ms: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Observation {
    /// The body is this many bytes of stdout, and then stderr.
    pub stdout_len: usize,
    /// Where those two start in their streams.
    pub starts: [u64; 2],
    /// It has no output.
    pub report: Report,
    /// Nothing of the job is left, and its output ends here.
    pub is_last: bool,
}
