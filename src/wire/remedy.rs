//! Advice that goes with an error or a note.
//!
//! How a caller ends a job or reads a file depends on the API that they use. So the layers below
//! say only which remedy applies, and each API puts that in its own words. Advice that is the same
//! for every API, such as "use a shorter name", is part of the text.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    RunDoctor,
    /// The host's disk is full.
    FreeHostDisk,
    /// The sandbox's own is.
    DeleteFiles,
    FindSandbox,
    CreateSandbox,
    KillSandboxes,
    /// The owner's budget of memory or disk is used up.
    FreeBudget,
    ExtendLifetime,
    RaiseMemory,
    /// The sandbox's files can still be downloaded, but it should not be used further.
    ReplaceSandbox,
    /// The sandbox's files are whole, though its memory cannot be restored.
    Restart,
    /// No attempt to restore this checkpoint can succeed.
    ReplaceCheckpoint,
    FindSnapshot,
    CreateSnapshot,
    DeleteSnapshots,
    EnableNetwork,
    AllowHost,
    ClosePort,
    EndJobs,
    /// A cell is waiting for an earlier one.
    InterruptCell,
    /// Reading a job wakes its sandbox.
    ReadJob,
    KeepStdinOpen,
    CreateWorkingFolder,
    /// The program to run is not there.
    UseShell,
    CheckPath,
    UploadAsFile,
    UploadFromUrl,
    CopyExactText,
    EditWithCommand,
    ReadWithCommand,
    InspectBinaryFile,
    ConvertEncoding,
}

/// Something that a caller should know, beside a result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Encoded", into = "Encoded")]
pub struct Note {
    pub text: String,
    pub remedy: Option<Remedy>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Encoded {
    Plain(String),
    WithRemedy(String, Remedy),
}

impl Note {
    pub fn new(text: impl Into<String>, remedy: Remedy) -> Self {
        Self { text: text.into(), remedy: Some(remedy) }
    }

    /// Puts `prefix` before the text.
    pub fn context(self, prefix: impl std::fmt::Display) -> Self {
        Self { text: format!("{prefix}: {}", self.text), ..self }
    }
}

impl From<String> for Note {
    fn from(text: String) -> Self {
        Self { text, remedy: None }
    }
}

impl From<&str> for Note {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<Encoded> for Note {
    fn from(encoded: Encoded) -> Self {
        match encoded {
            Encoded::Plain(text) => text.into(),
            Encoded::WithRemedy(text, remedy) => Self::new(text, remedy),
        }
    }
}

impl From<Note> for Encoded {
    fn from(Note { text, remedy }: Note) -> Self {
        match remedy {
            Some(remedy) => Self::WithRemedy(text, remedy),
            None => Self::Plain(text),
        }
    }
}
