//! What `export-files` and `import-files` say to each other. Both are always the same program.
//!
//! Each message is a line of JSON. The importer lists its files, and the exporter then sends
//! changes. Either list ends with `null`, so that one which is cut short is not taken for whole.

use std::ffi::OsString;
use std::fs::Metadata;
use std::io::{BufRead, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use crate::wire::AGENT_DIR;

/// These are no part of the disk.
const MOUNTS: [&str; 4] = ["/dev", "/proc", "/sys", AGENT_DIR];
pub const BUFFER_BYTES: usize = 256 << 10;

/// The same for a file in two guests only if both have it from their image, unchanged.
pub type Stamp = [i64; 6];

#[derive(Serialize, Deserialize)]
pub struct Change {
    pub path: OsString,
    pub kind: Kind,
    pub attributes: Attributes,
}

#[derive(Serialize, Deserialize)]
pub enum Kind {
    Removed,
    Folder,
    /// This many bytes follow the line.
    File(u64),
    Symlink(OsString),
    /// To a file that was sent earlier.
    HardLink(OsString),
    Fifo,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub owner: (u32, u32),
    pub mtime: (i64, i64),
    pub xattrs: Vec<(OsString, Vec<u8>)>,
}

pub fn stamp(meta: &Metadata) -> Stamp {
    let size = if meta.is_dir() { 0 } else { meta.size() as i64 };
    [meta.ctime(), meta.ctime_nsec(), meta.mtime(), meta.mtime_nsec(), size, meta.mode().into()]
}

/// Every entry of the disk, with each folder before what is in it.
pub fn walk() -> impl Iterator<Item = walkdir::Result<DirEntry>> {
    let is_users =
        |path: &Path| !MOUNTS.map(Path::new).contains(&path) && !super::df::is_script(path);
    WalkDir::new("/").into_iter().filter_entry(move |entry| is_users(entry.path()))
}

pub fn send<T: Serialize>(to: &mut impl Write, message: Option<T>) -> Result<()> {
    serde_json::to_writer(&mut *to, &message)?;
    writeln!(to)?;
    Ok(if message.is_none() { to.flush() } else { Ok(()) }?)
}

pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> Result<Option<T>> {
    let mut line = String::new();
    ensure!(from.read_line(&mut line)? > 0, "the copy was cut short");
    Ok(serde_json::from_str(&line)?)
}
