//! Messages about single files and folders, for programs that manage them by calls.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::FileKind;

/// The most entries that one listing has.
pub const MAX_ENTRIES: usize = 50_000;

/// Answered by `()`. The body has a [`FileInfo`] on each line: the entries of a listing, or else
/// the file as it then is.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileOperation {
    Stat,
    /// With the folders above it. The answer is empty if it exists.
    MakeFolder,
    Move {
        to: String,
    },
    /// With all that is in it. It need not exist.
    Remove,
    List {
        depth: u32,
    },
    /// Replaces all of the file's labels.
    Label(BTreeMap<String, String>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileInfo {
    pub path: String,
    /// Of what a link leads to, if that exists.
    pub kind: FileKind,
    pub size: u64,
    /// With the bits of the file's type.
    pub mode: u32,
    pub owner: String,
    pub group: String,
    /// Seconds and nanoseconds since 1970.
    pub modified: (i64, i32),
    pub link_target: Option<String>,
    /// Kept in extended attributes.
    pub labels: BTreeMap<String, String>,
}

/// Its log has a [`FileEvent`] for each change.
#[derive(Debug, Serialize, Deserialize)]
pub struct NewWatcher {
    pub id: String,
    pub path: String,
    pub recursive: bool,
    pub with_info: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileEvent {
    pub kind: FileEventKind,
    /// From the watched folder.
    pub name: String,
    pub info: Option<FileInfo>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileEventKind {
    Create,
    Write,
    Remove,
    Rename,
    Chmod,
    /// There were more changes than the kernel keeps.
    Overflow,
}
