//! The audit log: a line of JSON for each call, with who, what, on what, and the outcome.
//!
//! It is given no code, path, variable or output, so none can reach it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;

use crate::engine::Owner;

/// At this size the log is rotated, replacing the previous old one.
const MAX_BYTES: u64 = 64 << 20;
const MAX_SUBJECT_BYTES: usize = 128;

pub struct AuditLog {
    path: PathBuf,
    /// The open file and its size. None until it is needed, and after a failure.
    file: Mutex<Option<(File, u64)>>,
}

#[derive(Clone, Copy)]
pub struct AuditEntry<'a> {
    pub owner: &'a Owner,
    pub action: &'a str,
    pub sandbox: Option<&'a str>,
    /// Anything else that the call is about: a snapshot, an image or a token.
    pub subject: Option<&'a str>,
    pub outcome: &'a str,
    pub took: Duration,
}

impl AuditLog {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: Mutex::default() }
    }

    pub fn write(&self, entry: AuditEntry) {
        let clip = |text: &str| text[..text.floor_char_boundary(MAX_SUBJECT_BYTES)].to_owned();
        let line = json!({
            "time": format!("{:.3}", Timestamp::now()),
            "owner": entry.owner.to_string(),
            "action": entry.action,
            "sandbox": entry.sandbox.map(clip),
            "subject": entry.subject.map(clip),
            "outcome": entry.outcome,
            "ms": entry.took.as_millis() as u64,
        });
        if let Err(error) = self.append(&format!("{line}\n")) {
            tracing::warn!("cannot write the audit log ({error}), which lacks {line}");
        }
    }

    fn append(&self, line: &str) -> io::Result<()> {
        let mut slot = self.file.lock();
        if slot.take_if(|(_, size)| *size > MAX_BYTES).is_some() {
            fs::rename(&self.path, self.path.with_extension("log.old"))?;
        }
        let open = || {
            let file = File::options().append(true).create(true).mode(0o600).open(&self.path)?;
            file.metadata().map(|meta| (file, meta.len()))
        };
        let (mut file, size) = slot.take().map_or_else(open, Ok)?;
        file.write_all(line.as_bytes())?;
        *slot = Some((file, size + line.len() as u64));
        Ok(())
    }
}
