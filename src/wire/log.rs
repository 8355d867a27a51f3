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
