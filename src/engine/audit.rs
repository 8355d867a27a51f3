//! The audit log: a line of JSON for each call, with who, what, on what, and the outcome.
//!
//! It is given no code, path, variable or output, so none can reach it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;

use jiff::Timestamp;
use serde_json::json;

use super::{Engine, Owner, Result};
use crate::locked::Locked;

/// Then it is renamed, and takes the place of the one before.
const MAX_BYTES: u64 = 64 << 20;
const MAX_SUBJECT_BYTES: usize = 128;

pub struct Audit {
    path: PathBuf,
    /// With its size. None until it is needed, and after a failure.
    file: Mutex<Option<(File, u64)>>,
}

/// A call that has begun.
pub struct Deed<'a> {
    owner: &'a Owner,
    action: &'a str,
    began: Instant,
    sandbox: Option<String>,
    /// Anything else that it is about: a snapshot, an image or a token.
    pub subject: Option<String>,
}

impl Audit {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: Mutex::default() }
    }

    fn append(&self, line: &str) -> io::Result<()> {
        let mut slot = self.file.locked();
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

impl Engine {
    /// `sandbox` is as the caller named it. A name is looked up now, since the call may end it.
    pub fn begin<'a>(&self, owner: &'a Owner, action: &'a str, sandbox: Option<&str>) -> Deed<'a> {
        let identify = |name: &str| {
            let found = self.registry.lock().find(owner, name).ok().flatten();
            found.map_or_else(|| name.into(), |sandbox| sandbox.id.clone())
        };
        Deed { owner, action, began: Instant::now(), sandbox: sandbox.map(identify), subject: None }
    }

    /// `status` is that of a run, if the call gave one. Each of `sandboxes`, which it has made or
    /// ended, gets a line.
    pub fn conclude<T>(
        &self,
        deed: Deed,
        result: &Result<T>,
        status: Option<&str>,
        sandboxes: &[&str],
    ) {
        let outcome =
            result.as_ref().map_or_else(|error| error.code.name(), |_| status.unwrap_or("ok"));
        self.metrics.count_call(deed.action, outcome, deed.began.elapsed());
        if sandboxes.is_empty() {
            self.record(&deed, outcome, None);
        }
        sandboxes.iter().for_each(|id| self.record(&deed, outcome, Some(id)));
    }

    pub(super) fn record(&self, deed: &Deed, outcome: &str, sandbox: Option<&str>) {
        let clip = |text: &str| text[..text.floor_char_boundary(MAX_SUBJECT_BYTES)].to_owned();
        let line = json!({
            "time": format!("{:.3}", Timestamp::now()),
            "owner": deed.owner.to_string(),
            "action": deed.action,
            "sandbox": deed.sandbox.as_deref().or(sandbox).map(clip),
            "subject": deed.subject.as_deref().map(clip),
            "outcome": outcome,
            "ms": deed.began.elapsed().as_millis() as u64,
        });
        if let Err(error) = self.audit.append(&format!("{line}\n")) {
            tracing::warn!("cannot write the audit log ({error}), which lacks {line}");
        }
    }
}
