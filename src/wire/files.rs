//! Messages about files.

use std::fs::Metadata;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Note;

/// The most data that one message of a transfer carries.
pub const CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Other,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Listing {
    pub path: String,
    /// What the path leads to, if anything.
    pub kind: Option<FileKind>,
    pub entries: Vec<Entry>,
    pub truncated: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub path: String,
    pub kind: FileKind,
    pub size: u64,
}

impl FileKind {
    pub fn of(meta: &Metadata) -> Self {
        match meta.file_type() {
            kind if kind.is_file() => Self::File,
            kind if kind.is_dir() => Self::Directory,
            kind if kind.is_symlink() => Self::Symlink,
            _ => Self::Other,
        }
    }
}

impl Entry {
    pub fn of(path: &Path, meta: &Metadata) -> Self {
        Self {
            name: path.file_name().unwrap_or_default().to_string_lossy().into(),
            path: path.display().to_string(),
            kind: FileKind::of(meta),
            size: if meta.is_dir() { 0 } else { meta.len() },
        }
    }
}

/// Where an upload goes.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// One file, called `name` if `path` turns out to be a folder.
    File { path: String, name: String, executable: bool },
    /// A tar stream, merged into a folder.
    Folder { path: String },
    /// What the host now has of the files in a folder, as an [`Applied`](super::project::Applied).
    Baseline { path: String },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Stored {
    pub path: String,
    pub size: u64,
    pub file_count: u64,
}

/// What a download reads.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Path(String),
    /// What was written under the home folder since the sandbox started.
    Created,
    /// What has changed in a folder since it was uploaded. See [`project`](super::project).
    Changes(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Exported {
    pub path: String,
    pub zipped: bool,
    #[serde(default)]
    pub executable: bool,
    pub notes: Vec<Note>,
}

/// Some lines of a text file.
#[derive(Debug, Serialize, Deserialize)]
pub struct LineRange {
    pub path: String,
    /// The first line's number, counting from 1.
    pub offset: u64,
    pub limit: u64,
    /// A line that is longer than this by itself is cut.
    pub max_bytes: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Lines {
    pub content: String,
    pub next_offset: Option<u64>,
    pub notes: Vec<Note>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Edit {
    pub path: String,
    pub old: String,
    pub new: String,
    pub all: bool,
}

/// About how much memory the sandbox's own files take.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FileMemory {
    pub bytes: u64,
    pub file_count: u64,
    /// The innermost folder that has most of those bytes.
    pub folder: String,
}
