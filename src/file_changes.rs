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
use std::path::Path;

use crate::layers::{Node, View};
use crate::wire::{AGENT_DIR, DF_SCRIPT, DF_SCRIPT_HEADER};
use anyhow::{Context, Result, ensure};
use rustix::fs::{SeekFrom, lgetxattr, llistxattr, seek};
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// These are no part of the disk.
const MOUNTS: [&str; 4] = ["/dev", "/proc", "/sys", AGENT_DIR];
pub const BUFFER_BYTES: usize = 256 << 10;
const MAX_XATTR_BYTES: usize = 64 << 10;
const MAX_LINE_BYTES: u64 = 32 << 20;

/// How the names of the extended attributes start that the host keeps for a guest. Any other is the
/// host's own, or would mean something to it.
pub const HOST_XATTRS: &[&str] = &["user.", "security.capability"];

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

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub owner: (u32, u32),
    pub mtime: (i64, i64),
    pub xattrs: Vec<(OsString, Vec<u8>)>,
}

impl Attributes {
    /// Root's, and as of now.
    pub fn new(mode: u32) -> Self {
        Self { mode, mtime: (jiff::Timestamp::now().as_second(), 0), ..Self::default() }
    }

    pub fn of_node(node: &Node) -> Self {
        Self::read(node.source(), &node.meta, HOST_XATTRS)
    }

    /// With the extended attributes whose names have one of the `prefixes`.
    pub fn read(source: &Path, meta: &Metadata, prefixes: &[&str]) -> Self {
        let mut names = [0; MAX_XATTR_BYTES];
        let length = llistxattr(source, &mut names).unwrap_or_default();
        let is_wanted = |name: &&[u8]| {
            !name.is_empty() && prefixes.iter().any(|prefix| name.starts_with(prefix.as_ref()))
        };
        let names = names[..length].split(|&byte| byte == 0).filter(is_wanted);
        let with_value = |name: &OsStr| Some((name.into(), xattr(source, name)?));
        // A daemon that is not root owns all of an image, which guests see as root.
        let is_root = nix::unistd::geteuid().is_root();
        Self {
            mode: meta.mode() & 0o7777,
            owner: if is_root { (meta.uid(), meta.gid()) } else { (0, 0) },
            mtime: (meta.mtime(), meta.mtime_nsec()),
            xattrs: names.map(OsStr::from_bytes).filter_map(with_value).collect(),
        }
    }
}

pub fn stamp(meta: &Metadata) -> Stamp {
    let size = if meta.is_dir() { 0 } else { meta.size() as i64 };
    [meta.ctime(), meta.ctime_nsec(), meta.mtime(), meta.mtime_nsec(), size, meta.mode().into()]
}

pub fn is_folder([.., mode]: Stamp) -> bool {
    mode as u32 & libc::S_IFMT == libc::S_IFDIR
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

/// An exporter first asks for listings of its image's folders, to leave out what it shares with
/// them. This answers each with the names and stamps in `image`.
pub fn answer_listings(
    image: &View,
    requests: &mut impl BufRead,
    mut answers: impl Write,
) -> Result<()> {
    while let Some(path) = receive::<OsString>(requests)? {
        let children = image.find(path)?.map(|folder| folder.children()).transpose()?;
        for node in children.iter().flatten().filter(|node| is_users(&node.path, node.source())) {
            send(&mut answers, Some((node.name(), stamp(&node.meta))))?;
        }
        send(&mut answers, None::<()>)?;
    }
    Ok(())
}

pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> Result<Option<T>> {
    let mut line = String::new();
    ensure!(from.take(MAX_LINE_BYTES).read_line(&mut line)? > 0, "the copy was cut short");
    Ok(serde_json::from_str(&line)?)
}

pub fn send<T: Serialize>(to: &mut impl Write, message: Option<T>) -> Result<()> {
    serde_json::to_writer(&mut *to, &message)?;
    writeln!(to)?;
    Ok(if message.is_none() { to.flush() } else { Ok(()) }?)
}

pub struct Sender<W> {
    output: W,
    /// Only extended attributes whose names start with one of these are sent.
    xattr_prefixes: &'static [&'static str],
    /// The first path that was sent of each file with several, by its device and inode.
    links: HashMap<(u64, u64), OsString>,
}

impl<W: Write> Sender<W> {
    pub fn new(output: W, xattr_prefixes: &'static [&'static str]) -> Self {
        Self { output, xattr_prefixes, links: HashMap::new() }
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
        let kind = self.kind(path, source, &meta)?;
        let attributes = Attributes::read(source, &meta, self.xattr_prefixes);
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
