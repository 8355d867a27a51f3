//! Stores an upload. A file is replaced only once all of the new one has arrived.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown, lchown};
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::{RwLock, RwLockReadGuard};

use super::project;
use crate::guest::{Result, environment, refuse};
use crate::wire::project::{Baseline, Hashing, Version, is_in_git};
use crate::wire::{CHUNK_BYTES, RefusalKind, Stored, Target};

/// How the name of a file starts while it arrives.
pub const DRAFT_PREFIX: &str = ".upload-";
const MAX_LINKS: usize = 40;
/// Rewriting takes a second copy's time and room, which is too much for a large file.
const MAX_REWRITTEN_BYTES: u64 = 16 << 20;

static REWRITING: RwLock<()> = RwLock::new(());

/// While the result lives, no file is half way through being rewritten by us.
pub fn between_rewrites() -> RwLockReadGuard<'static, ()> {
    REWRITING.read()
}

pub fn store(target: Target, data: &mut impl Read) -> Result<Stored> {
    let (path, written) = match target {
        Target::File { path: given, name, executable } => {
            let mut path = environment::resolve(&given);
            if given.ends_with('/') || path.is_dir() {
                path.push(name);
            }
            if path.metadata().is_ok_and(|meta| !meta.is_file()) {
                let message =
                    format!("{path:?} exists and is not a regular file; choose another save_path");
                return Err(RefusalKind::Conflict.because(message));
            }
            let written =
                replace(&follow_links(&path), data, if executable { 0o755 } else { 0o644 });
            (path, written.map(|size| (size, 1)))
        }
        Target::Folder { path } => {
            let path = environment::resolve(&path);
            let written = merge(&path, data);
            (path, written)
        }
        Target::Baseline { path } => {
            let path = environment::resolve(&path);
            let written = project::update_baseline(&path, data);
            (path, written.map(|()| (0, 0)))
        }
    };
    let (size, file_count) =
        written.map_err(|error| refuse(format_args!("write {path:?}"), error))?;
    Ok(Stored { path: path.display().to_string(), size, file_count })
}

/// Writing to a link writes to its target, which need not exist yet.
pub fn follow_links(path: &Path) -> PathBuf {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path.to_path_buf()), follow)
        .take(MAX_LINKS)
        .last()
        .unwrap_or_default()
}

/// An existing file keeps its mode and owner; a new one gets `mode`.
pub fn replace(path: &Path, data: &mut impl Read, mode: u32) -> io::Result<u64> {
    let folder = path.parent().unwrap_or(path);
    create_folders(folder)?;
    let mut file = tempfile::Builder::new().prefix(DRAFT_PREFIX).tempfile_in(folder)?;
    let size = io::copy(&mut BufReader::with_capacity(CHUNK_BYTES / 4, data), file.as_file_mut())?;
    if let Some((target, old)) = open_to_rewrite(path, size) {
        return rewrite(target, &old, file.as_file_mut(), size).map(|()| size);
    }
    let old = path.metadata().ok();
    match &old {
        Some(old) => fchown(&file, Some(old.uid()), Some(old.gid()))?,
        None => inherit_owner(file.path())?,
    }
    file.as_file().set_permissions(Permissions::from_mode(old.map_or(mode, |old| old.mode())))?;
    file.persist(path)?;
    Ok(size)
}

pub fn create_folders(folder: &Path) -> io::Result<()> {
    let missing: Vec<_> = folder.ancestors().take_while(|it| !it.is_dir()).collect();
    if !missing.is_empty() {
        fs::create_dir_all(folder)?;
    }
    missing.into_iter().rev().try_for_each(inherit_owner)
}

/// What root uploads into another user's folder is that user's.
fn inherit_owner(path: &Path) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path).metadata()?;
    if folder.uid() == 0 || !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    lchown(path, Some(folder.uid()), Some(folder.gid()))
}

/// Hard links, open descriptors and watchers follow the inode, so a file keeps that if it can.
fn open_to_rewrite(path: &Path, size: u64) -> Option<(File, Metadata)> {
    let suits = |old: &Metadata| old.is_file() && (old.nlink() > 1 || size <= MAX_REWRITTEN_BYTES);
    let old = path.symlink_metadata().ok().filter(suits)?;
    let mut start = Vec::new();
    File::open(path).ok()?.take(100).read_to_end(&mut start).ok()?;
    let is_program = start.starts_with(b"\x7fELF");
    if is_program || old.nlink() == 1 && is_read_as_it_runs(path, &start) {
        return None;
    }
    Some((File::options().read(true).write(true).open(path).ok()?, old))
}

/// Like a program, a shell script or a jar that is in use would go wrong if it changed in place.
fn is_read_as_it_runs(path: &Path, start: &[u8]) -> bool {
    let first_line = start.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let names_a_shell = || first_line.split(u8::is_ascii_whitespace).any(|it| it.ends_with(b"sh"));
    start.starts_with(b"#!") && names_a_shell()
        || start.starts_with(b"PK\x03\x04")
        || path.extension().is_some_and(|it| it == "sh" || it == "bash")
}

fn rewrite(mut target: File, old: &Metadata, source: &mut File, size: u64) -> io::Result<()> {
    let _alone = REWRITING.write();
    // Uploading a project again must not make all of it look edited.
    if target.metadata()?.len() == size
        && size <= MAX_REWRITTEN_BYTES
        && contents(&target, size)? == contents(source, size)?
    {
        return Ok(());
    }
    // The space is allocated first, so that a full disk leaves the file as it was.
    if size > 0 {
        fallocate(&target, FallocateFlags::empty(), 0, size as i64)?;
    }
    source.rewind()?;
    io::copy(&mut BufReader::with_capacity(CHUNK_BYTES / 4, source), &mut target)?;
    target.set_len(size)?;
    // Writing clears the set-user-ID bit.
    target.set_permissions(old.permissions())
}

fn contents(file: &File, size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; size as usize];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes)
}

/// Returns the size and number of the files.
fn merge(folder: &Path, data: &mut impl Read) -> io::Result<(u64, u64)> {
    create_folders(folder)?;
    let (mut size, mut count, mut baseline) = (0, 0, Baseline::new());
    let mut archive = tar::Archive::new(&mut *data);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let kind = entry.header().entry_type();
        let (name, mode) = (entry.path()?.into_owned(), entry.header().mode()? & 0o777);
        let (path, mut version) = (folder.join(&name), entry.link_name()?.map(Version::of_link));
        if kind.is_file() {
            let mut content = Hashing::new(&mut entry);
            size += replace(&path, &mut content, mode)?;
            version = Some(content.version(mode));
            fs::set_permissions(&path, Permissions::from_mode(mode))?;
        } else if !(kind.is_dir() && path.is_dir()) {
            entry.unpack(&path)?;
            inherit_owner(&path)?;
        }
        count += u64::from(!kind.is_dir());
        baseline.extend(version.filter(|_| !is_in_git(&name)).map(|it| (name.into(), Some(it))));
    }
    io::copy(data, &mut io::sink())?;
    // Without it, a later `apply` only refuses more.
    let _ = project::record(folder, baseline);
    Ok((size, count))
}
