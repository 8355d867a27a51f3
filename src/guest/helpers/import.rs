//! Makes this new guest's files the same as the exporter's. What it prints on success is for the
//! user.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{Mode, UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use rustix::fs::{XattrFlags, lsetxattr};

use crate::file_changes::{self, Attributes, BUFFER_BYTES, Change, Kind};

const MAX_NAMED: usize = 5;

pub fn run(mut input: impl BufRead) -> Result<()> {
    let (mut folders, mut dropped) = (Vec::new(), Vec::new());
    while let Some(Change { path, kind, attributes }) = file_changes::receive(&mut input)? {
        let path = PathBuf::from(path);
        let written = write(&path, &kind, &mut input).and_then(|()| match kind {
            Kind::Removed | Kind::Folder => Ok(()),
            // A hard link too, since making one changes the file's owner in an older gVisor.
            _ => set(&path, &attributes, &mut dropped),
        });
        written.map_err(explain).with_context(|| format!("cannot write {path:?}"))?;
        folders.extend(matches!(kind, Kind::Folder).then_some((path, attributes)));
    }
    // Last, since writing into a folder changes its time.
    for (path, attributes) in &folders {
        set(path, attributes, &mut dropped).map_err(explain)?;
    }
    if !dropped.is_empty() {
        eprintln!(
            "the new storage cannot hold some extended attributes, which were left out ({} in \
             all): {}",
            dropped.len(),
            dropped[..dropped.len().min(MAX_NAMED)].join(", ")
        );
    }
    Ok(())
}

fn write(path: &Path, kind: &Kind, input: &mut impl BufRead) -> io::Result<()> {
    match (path.symlink_metadata().map(|meta| meta.is_dir()), kind) {
        (Ok(true), Kind::Folder) => return Ok(()),
        (Ok(true), _) => fs::remove_dir_all(path)?,
        (Ok(false), _) => fs::remove_file(path)?,
        (Err(_), _) => {}
    }
    match kind {
        Kind::Removed => Ok(()),
        Kind::Folder => fs::create_dir(path),
        Kind::File(size) | Kind::Sparse(size, _) => {
            let file = File::create_new(path)?;
            kind.ranges().into_iter().try_for_each(|range| write_range(&file, range, input))?;
            file.set_len(*size)
        }
        Kind::Symlink(target) => symlink(target, path),
        Kind::HardLink(first) => fs::hard_link(first, path),
        Kind::Fifo => Ok(nix::unistd::mkfifo(path, Mode::empty())?),
    }
}

/// Long runs of zeros become holes, or a sparse file might not fit.
fn write_range(
    file: &File,
    Range { start, end }: Range<u64>,
    input: &mut impl Read,
) -> io::Result<()> {
    let mut buffer = vec![0; end.saturating_sub(start).min(BUFFER_BYTES as u64) as usize];
    for offset in (start..end).step_by(BUFFER_BYTES) {
        let chunk = &mut buffer[..(end - offset).min(BUFFER_BYTES as u64) as usize];
        input.read_exact(chunk)?;
        if chunk.iter().any(|&byte| byte != 0) {
            file.write_all_at(chunk, offset)?;
        }
    }
    Ok(())
}

/// The owner goes first, because changing it clears the setuid bits.
fn set(path: &Path, attributes: &Attributes, dropped: &mut Vec<String>) -> io::Result<()> {
    let Attributes { mode, owner, mtime, xattrs } = attributes;
    lchown(path, Some(owner.0), Some(owner.1))?;
    if !path.is_symlink() {
        fs::set_permissions(path, Permissions::from_mode(*mode))?;
    }
    for (name, value) in xattrs {
        match lsetxattr(path, name, value, XattrFlags::empty()) {
            Ok(()) => {}
            // Each gVisor, on each storage, has only some kinds.
            Err(rustix::io::Errno::OPNOTSUPP | rustix::io::Errno::PERM) => {
                dropped.push(format!("{} of {}", name.display(), path.display()));
            }
            Err(error) => return Err(error.into()),
        }
    }
    let time = TimeSpec::new(mtime.0, mtime.1);
    Ok(utimensat(AT_FDCWD, path, &time, &time, UtimensatFlags::NoFollowSymlink)?)
}

fn explain(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            anyhow!("{error}; raise its disk_mb, and try again")
        }
        _ => error.into(),
    }
}
