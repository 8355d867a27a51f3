//! What a guest has changed of its image, as a stream that another guest can apply.
//!
//! Each message is a line of JSON, and a list of them ends with `null`, so that one which is cut
//! short is not taken for whole. Exports hold this stream, so a [`Change`] is a stored format.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{SeekFrom, lgetxattr, llistxattr, seek};
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::wire::{AGENT_DIR, DF_SCRIPT, DF_SCRIPT_HEADER};

/// These are no part of the disk.
const MOUNTS: [&str; 4] = ["/dev", "/proc", "/sys", AGENT_DIR];
pub const BUFFER_BYTES: usize = 256 << 10;
const MAX_XATTR_BYTES: usize = 64 << 10;

/// The same for a file in two places only if both have it from their image, unchanged.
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
    /// A file of this size with holes. The bytes of these ranges follow the line.
    Sparse(u64, Vec<Range<u64>>),
    Symlink(OsString),
    /// To a file that was sent earlier.
    HardLink(OsString),
    Fifo,
}

impl Kind {
    /// The parts of a file whose bytes follow the line.
    pub fn ranges(&self) -> Vec<Range<u64>> {
        match self {
            Self::File(size) => std::iter::once(0..*size).collect(),
            Self::Sparse(_, ranges) => ranges.clone(),
            _ => Vec::new(),
        }
    }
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

/// Whether the entry at `source`, which the guest knows as `path`, is the user's.
pub fn is_users(path: &Path, source: &Path) -> bool {
    let is_df_script = || {
        let mut start = [0; DF_SCRIPT_HEADER.len()];
        source.symlink_metadata().is_ok_and(|meta| meta.is_file())
            && File::open(source).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == DF_SCRIPT_HEADER.as_bytes()
    };
    !(MOUNTS.map(Path::new).contains(&path) || path == Path::new(DF_SCRIPT) && is_df_script())
}

/// Every entry of the disk at `root`, by its path in the guest, with each folder before what is in
/// it.
pub fn walk(root: &Path) -> impl Iterator<Item = walkdir::Result<(PathBuf, Stamp)>> {
    let in_guest = move |it: &Path| Path::new("/").join(it.strip_prefix(root).unwrap_or(it));
    let entries = WalkDir::new(root).into_iter();
    entries
        .filter_entry(move |entry| is_users(&in_guest(entry.path()), entry.path()))
        .map(move |entry| entry.and_then(|it| Ok((in_guest(it.path()), stamp(&it.metadata()?)))))
}

/// Sends the path and the stamp of every entry, for an exporter to leave out those that it shares.
pub fn send_listing(root: &Path, mut output: impl Write) -> Result<()> {
    for entry in walk(root) {
        let (path, stamp) = entry?;
        send(&mut output, Some((path.as_os_str(), stamp)))?;
    }
    send(&mut output, None::<()>)
}

pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> Result<Option<T>> {
    let mut line = String::new();
    ensure!(from.read_line(&mut line)? > 0, "the copy was cut short");
    Ok(serde_json::from_str(&line)?)
}

fn send<T: Serialize>(to: &mut impl Write, message: Option<T>) -> Result<()> {
    serde_json::to_writer(&mut *to, &message)?;
    writeln!(to)?;
    Ok(if message.is_none() { to.flush() } else { Ok(()) }?)
}

pub struct Sender<W> {
    output: W,
    /// Only extended attributes whose names start with this are sent.
    xattr_prefix: &'static str,
    /// The first path that was sent of each file with several, by its device and inode.
    links: HashMap<(u64, u64), OsString>,
}

impl<W: Write> Sender<W> {
    pub fn new(output: W, xattr_prefix: &'static str) -> Self {
        Self { output, xattr_prefix, links: HashMap::new() }
    }

    pub fn removal(&mut self, path: impl Into<OsString>) -> Result<()> {
        let (path, attributes) = (path.into(), Attributes::default());
        send(&mut self.output, Some(Change { path, kind: Kind::Removed, attributes }))
    }

    /// Sends the entry at `source` as `path`, and follows no link. Nothing may be changing it.
    pub fn entry(&mut self, path: &Path, source: &Path) -> Result<()> {
        self.send_entry(path, source).with_context(|| format!("cannot read {path:?}"))
    }

    pub fn finish(mut self) -> Result<()> {
        send(&mut self.output, None::<Change>)
    }

    fn send_entry(&mut self, path: &Path, source: &Path) -> Result<()> {
        let meta = source.symlink_metadata()?;
        let (kind, attributes) = (self.kind(path, source, &meta)?, self.attributes(source, &meta));
        let ranges = kind.ranges();
        send(&mut self.output, Some(Change { path: path.into(), kind, attributes }))?;
        if !ranges.is_empty() {
            let mut file = BufReader::with_capacity(BUFFER_BYTES, File::open(source)?);
            for Range { start, end } in ranges {
                file.seek(io::SeekFrom::Start(start))?;
                let sent = io::copy(&mut (&mut file).take(end - start), &mut self.output)?;
                ensure!(sent == end - start, "it has shrunk");
            }
        }
        Ok(())
    }

    fn kind(&mut self, path: &Path, source: &Path, meta: &Metadata) -> Result<Kind> {
        if meta.is_file() && meta.nlink() > 1 {
            match self.links.entry((meta.dev(), meta.ino())) {
                Entry::Occupied(first) => return Ok(Kind::HardLink(first.get().clone())),
                Entry::Vacant(unseen) => drop(unseen.insert(path.into())),
            }
        }
        Ok(match meta.file_type() {
            kind if kind.is_dir() => Kind::Folder,
            kind if kind.is_file() => {
                let ranges =
                    (meta.len() > BUFFER_BYTES as u64).then(|| data_ranges(source)).flatten();
                ranges.map_or(Kind::File(meta.len()), |ranges| Kind::Sparse(meta.len(), ranges))
            }
            kind if kind.is_symlink() => Kind::Symlink(fs::read_link(source)?.into()),
            kind if kind.is_fifo() => Kind::Fifo,
            // A socket means nothing without its process, and a device is overlayfs's whiteout.
            _ => Kind::Removed,
        })
    }

    fn attributes(&self, source: &Path, meta: &Metadata) -> Attributes {
        let mut names = [0; MAX_XATTR_BYTES];
        let length = llistxattr(source, &mut names).unwrap_or_default();
        let is_sent =
            |name: &&[u8]| !name.is_empty() && name.starts_with(self.xattr_prefix.as_ref());
        let names = names[..length].split(|&byte| byte == 0).filter(is_sent).map(OsStr::from_bytes);
        Attributes {
            mode: meta.mode() & 0o7777,
            owner: (meta.uid(), meta.gid()),
            mtime: (meta.mtime(), meta.mtime_nsec()),
            xattrs: names.filter_map(|name| Some((name.into(), xattr(source, name)?))).collect(),
        }
    }
}

/// None unless the file system says that the file has holes.
fn data_ranges(path: &Path) -> Option<Vec<Range<u64>>> {
    let (file, mut ranges) = (File::open(path).ok()?, Vec::<Range<u64>>::new());
    loop {
        match seek(&file, SeekFrom::Data(ranges.last().map_or(0, |range| range.end))) {
            Err(Errno::NXIO) => break,
            start => ranges.push(start.ok()?..seek(&file, SeekFrom::Hole(start.ok()?)).ok()?),
        }
        ranges.last().filter(|range| !range.is_empty())?;
    }
    let size = file.metadata().ok()?.len();
    (ranges.first() != Some(&(0..size))).then_some(ranges)
}

pub fn xattr(path: &Path, name: impl AsRef<OsStr>) -> Option<Vec<u8>> {
    let mut value = [0; MAX_XATTR_BYTES];
    let length = lgetxattr(path, name.as_ref(), &mut value).ok()?;
    Some(value[..length].to_vec())
}
