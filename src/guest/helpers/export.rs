//! Sends what this guest has changed of its image.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::fs::{lgetxattr, llistxattr};

use super::stream::{self, Attributes, BUFFER_BYTES, Change, Kind, Stamp};

const MAX_XATTR_BYTES: usize = 64 << 10;

/// The first path that was sent of each file with several, by its device and inode.
type Links = HashMap<(u64, u64), OsString>;

pub fn run() -> Result<()> {
    // Every process of this guest but its first and this one, so that the files stand still.
    let _ = kill(Pid::from_raw(-1), Signal::SIGSTOP);
    let (mut input, mut theirs) =
        (BufReader::with_capacity(BUFFER_BYTES, io::stdin()), HashMap::new());
    while let Some((path, stamp)) = stream::receive::<(OsString, Stamp)>(&mut input)? {
        theirs.insert(path, stamp);
    }
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (mut output, mut links) = (BufWriter::with_capacity(BUFFER_BYTES, output), Links::new());
    let mut changed = Vec::new();
    for entry in stream::walk() {
        let entry = entry?;
        let meta = entry.metadata()?;
        let is_same = theirs.remove(entry.path().as_os_str()) == Some(stream::stamp(&meta));
        changed.extend((!is_same).then(|| entry.into_path()));
    }
    // Removals come first, while every path still leads where it did in the image.
    for path in theirs.into_keys() {
        let removal = Change { path, kind: Kind::Removed, attributes: Attributes::default() };
        stream::send(&mut output, Some(removal))?;
    }
    for path in changed {
        send(&mut output, &path, &mut links).with_context(|| format!("cannot read {path:?}"))?;
    }
    stream::send(&mut output, None::<Change>)
}

fn send(output: &mut impl Write, path: &Path, links: &mut Links) -> Result<()> {
    let meta = path.symlink_metadata()?;
    let (kind, attributes) = (kind(path, &meta, links)?, attributes(path, &meta));
    let size = if let Kind::File(size) = kind { Some(size) } else { None };
    stream::send(output, Some(Change { path: path.into(), kind, attributes }))?;
    if let Some(size) = size {
        let mut content = BufReader::with_capacity(BUFFER_BYTES, File::open(path)?).take(size);
        ensure!(io::copy(&mut content, output)? == size, "it has shrunk");
    }
    Ok(())
}

fn kind(path: &Path, meta: &Metadata, links: &mut Links) -> Result<Kind> {
    if meta.is_file() && meta.nlink() > 1 {
        match links.entry((meta.dev(), meta.ino())) {
            Entry::Occupied(first) => return Ok(Kind::HardLink(first.get().clone())),
            Entry::Vacant(unseen) => drop(unseen.insert(path.into())),
        }
    }
    Ok(match meta.file_type() {
        kind if kind.is_dir() => Kind::Folder,
        kind if kind.is_file() => Kind::File(meta.len()),
        kind if kind.is_symlink() => Kind::Symlink(fs::read_link(path)?.into()),
        kind if kind.is_fifo() => Kind::Fifo,
        // A socket means nothing without its process.
        _ => Kind::Removed,
    })
}

fn attributes(path: &Path, meta: &Metadata) -> Attributes {
    let read = |fill: &dyn Fn(&mut [u8]) -> rustix::io::Result<usize>| {
        let mut bytes = [0; MAX_XATTR_BYTES];
        let length = fill(&mut bytes).ok()?;
        Some(bytes[..length].to_vec())
    };
    let names = read(&|bytes| llistxattr(path, bytes)).unwrap_or_default();
    let names =
        names.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(OsStr::from_bytes);
    let xattrs =
        names.filter_map(|name| Some((name.into(), read(&|bytes| lgetxattr(path, name, bytes))?)));
    Attributes {
        mode: meta.mode() & 0o7777,
        owner: (meta.uid(), meta.gid()),
        mtime: (meta.mtime(), meta.mtime_nsec()),
        xattrs: xattrs.collect(),
    }
}
