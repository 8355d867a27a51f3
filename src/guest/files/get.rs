//! Reads out a download: a file as it is, anything more as a zip.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use walkdir::{DirEntry, WalkDir};

use super::archive;
use crate::guest::{Result, environment, refuse};
use crate::wire::{CHUNK_BYTES, Exported, RefusalKind, Source};

/// What tools write for themselves, and nobody means by "the files that my code made".
const TOOL_FILES: &[&str] =
    &[".cache", ".config", ".ipython", ".local", ".npm", "__pycache__", "__script__.py"];

pub fn export(source: Source, booted: SystemTime, out: &mut impl Write) -> Result<Exported> {
    match source {
        Source::Path(path) => export_path(&environment::resolve(&path), out),
        Source::Changes(path) => super::project::send_changes(&environment::resolve(&path), out),
        Source::Created => {
            let home = environment::workdir();
            match &created_since(&home, booted)[..] {
                [] => Err(RefusalKind::NotFound
                    .because(format!("the code created no file under {home:?}"))),
                [only] if !only.is_symlink() => export_path(only, out),
                several => zip(&home, several.iter().cloned().map(Ok), out),
            }
        }
    }
}

fn export_path(path: &Path, out: &mut impl Write) -> Result<Exported> {
    let failed = |error| refuse(format_args!("read {path:?}"), error);
    let meta = path.metadata().map_err(failed)?;
    if meta.is_dir() {
        let entries = WalkDir::new(path).min_depth(1).same_file_system(true).sort_by_file_name();
        return zip(path, entries.into_iter().map(|entry| Ok(entry?.into_path())), out);
    }
    if !meta.is_file() {
        let message = format!(
            "{path:?} is a pipe, socket or device; only files and folders can be downloaded"
        );
        return Err(RefusalKind::Invalid.because(message));
    }
    copy(path, out).map_err(failed)?;
    Ok(Exported {
        path: path.display().to_string(),
        zipped: false,
        executable: meta.mode() & 0o100 != 0,
        notes: Vec::new(),
    })
}

fn zip(
    root: &Path,
    paths: impl Iterator<Item = io::Result<PathBuf>>,
    out: &mut impl Write,
) -> Result<Exported> {
    let notes = archive::write(root, paths, out)
        .map_err(|error| refuse(format_args!("zip {root:?}"), error))?;
    Ok(Exported { path: root.display().to_string(), zipped: true, executable: false, notes })
}

/// Copies a file as long as it is now, so that one which keeps growing still comes to an end.
pub fn copy(path: &Path, out: &mut impl Write) -> io::Result<u64> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    // Files in /proc claim to be empty.
    let length =
        Some(file.metadata()?.len()).filter(|&length| length > 0).unwrap_or(CHUNK_BYTES as u64);
    io::copy(
        &mut BufReader::with_capacity(CHUNK_BYTES.min(length as usize), file.take(length)),
        out,
    )
}

fn created_since(home: &Path, booted: SystemTime) -> Vec<PathBuf> {
    let is_new = |entry: &DirEntry| {
        // Unlike the modification time, this one cannot be copied from an older file.
        let changed = entry
            .metadata()
            .map(|meta| Duration::new(meta.ctime() as u64, meta.ctime_nsec() as u32));
        !entry.file_type().is_dir()
            && changed.is_ok_and(|changed| SystemTime::UNIX_EPOCH + changed >= booted)
    };
    let entries = WalkDir::new(home).same_file_system(true).sort_by_file_name().into_iter();
    let entries =
        entries.filter_entry(|entry| !TOOL_FILES.iter().any(|name| entry.file_name() == *name));
    entries.flatten().filter(is_new).map(DirEntry::into_path).collect()
}
