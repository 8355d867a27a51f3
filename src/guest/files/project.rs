//! Keeps the baseline of uploaded folders, and sends what has changed since.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::guest::{Result, caller, refuse};
use crate::wire::project::{Applied, AppliedVersions, Baseline, Change, Kind, Version, is_in_git};
use crate::wire::{Exported, OUTPUT_FOLDER, RefusalKind};

/// By absolute path. Its file has pairs of a value and a path, each ended by a NUL.
type Table<T> = BTreeMap<PathBuf, T>;

/// The files of the two tables: of a `Version`, and of `AppliedVersions`.
const UPLOADED: &str = "baseline";
const APPLIED: &str = "applied";

static WRITING: Mutex<()> = Mutex::new(());

pub fn update_baseline(folder: &Path, data: &mut impl Read) -> io::Result<()> {
    let Applied { destination, baseline } = serde_json::from_reader(BufReader::new(data))?;
    let (folder, _alone) = (folder.canonicalize()?, WRITING.lock());
    caller::as_root(|| {
        let mut applied: Table<AppliedVersions> = load(APPLIED)?;
        for (path, version) in baseline {
            applied.entry(folder.join(path)).or_default().insert(destination.clone(), version);
        }
        save(APPLIED, applied)
    })
}

/// For an upload, from which the changes to its files count anew.
pub fn record(folder: &Path, baseline: Baseline) -> io::Result<()> {
    let (folder, _alone) = (folder.canonicalize()?, WRITING.lock());
    caller::as_root(|| {
        let (mut versions, mut applied) = (load(UPLOADED)?, load::<AppliedVersions>(APPLIED)?);
        let had_applied = !applied.is_empty();
        for (path, version) in baseline {
            let path = folder.join(path);
            applied.remove(&path);
            versions.extend(version.map(|version| (path, version)));
        }
        save(UPLOADED, versions)?;
        if had_applied { save(APPLIED, applied) } else { Ok(()) }
    })
}

fn save(name: &str, table: Table<impl Serialize>) -> io::Result<()> {
    let mut text = Vec::new();
    for (path, value) in table {
        serde_json::to_writer(&mut text, &value)?;
        text.extend([b"\0", path.as_os_str().as_encoded_bytes(), b"\0"].concat());
    }
    fs::create_dir_all(OUTPUT_FOLDER)?;
    let mut draft = tempfile::NamedTempFile::new_in(OUTPUT_FOLDER)?;
    draft.write_all(&text)?;
    Ok(draft.persist(Path::new(OUTPUT_FOLDER).join(name)).map(drop)?)
}

fn load<T: DeserializeOwned>(name: &str) -> io::Result<Table<T>> {
    let text = match fs::read(Path::new(OUTPUT_FOLDER).join(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        text => text?,
    };
    let mut parts = text.split(|&byte| byte == 0);
    let next = || {
        let value = serde_json::from_slice(parts.next()?).ok()?;
        Some((OsString::from_vec(parts.next()?.into()).into(), value))
    };
    Ok(std::iter::from_fn(next).collect())
}

pub fn send_changes(given: &Path, out: &mut impl Write) -> Result<Exported> {
    let failed = |error| refuse(format_args!("read {given:?}"), error);
    let folder = given.canonicalize().map_err(failed)?;
    if !folder.is_dir() {
        return Err(RefusalKind::Invalid.because(format!("{given:?} is not a folder; name one")));
    }
    let mut versions: Table<Version> = caller::as_root(|| load(UPLOADED)).map_err(failed)?;
    let mut applied: Table<AppliedVersions> = caller::as_root(|| load(APPLIED)).map_err(failed)?;
    applied.retain(|path, _| path.starts_with(&folder));
    versions.retain(|path, _| path.starts_with(&folder));
    let unknown = format!(
        "{given:?} was not uploaded as a folder, so nothing tells on which side a file has changed"
    );
    let notes =
        (versions.is_empty() && applied.is_empty()).then(|| unknown.into()).into_iter().collect();
    // A file that was uploaded counts, whatever pattern it matches.
    let mut paths: BTreeSet<PathBuf> = versions.keys().chain(applied.keys()).cloned().collect();
    paths.extend(not_ignored(&folder).map_err(failed)?);
    for path in paths {
        let bases = (versions.remove(&path), applied.remove(&path).unwrap_or_default());
        send_change(&folder, &path, bases, out)
            .map_err(|error| refuse(format_args!("read {path:?}"), error))?;
    }
    out.write_all(b"null\n").map_err(failed)?;
    Ok(Exported { path: folder.display().to_string(), zipped: false, executable: false, notes })
}

fn not_ignored(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let in_repository = folder.ancestors().any(|ancestor| ancestor.join(".git").exists());
    let mut walk = ignore::WalkBuilder::new(folder);
    walk.hidden(false).ignore(false).require_git(in_repository).parents(in_repository);
    walk.same_file_system(true).filter_entry(|entry| !is_in_git(entry.file_name().as_ref()));
    let entries = walk.build().map(|entry| entry.map_err(io::Error::other));
    let entries = entries.filter(|it| !it.as_ref().is_ok_and(|it| it.path() == folder));
    entries.map(|entry| Ok(entry?.into_path())).collect()
}

fn send_change(
    folder: &Path,
    path: &Path,
    (base, applied): (Option<Version>, AppliedVersions),
    out: &mut impl Write,
) -> io::Result<()> {
    let is_gone =
        |error: &io::Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
    let meta = match path.symlink_metadata() {
        Err(error) if is_gone(&error) => None,
        meta => Some(meta?).filter(|meta| meta.is_file() || meta.is_symlink()),
    };
    // A link may have taken the place of a folder.
    let is_there =
        || path.parent().is_some_and(|it| it.canonicalize().is_ok_and(|real| real == it));
    let (version, content): (_, Box<dyn Read>) = match meta.as_ref().filter(|_| is_there()) {
        None => (None, Box::new(io::empty())),
        Some(meta) if meta.is_symlink() => {
            let target = fs::read_link(path)?;
            let version = Version::of_link(&target);
            (Some(version), Box::new(io::Cursor::new(target.into_os_string().into_vec())))
        }
        Some(meta) => {
            let version = Version::new(Kind::of_file(meta.mode()), File::open(path)?)?;
            (Some(version), Box::new(File::open(path)?))
        }
    };
    if version == base && applied.values().all(|it| *it == version) {
        return Ok(());
    }
    let new = version.zip(meta).map(|(version, meta)| (version.kind, meta.len()));
    let name = path.strip_prefix(folder).unwrap_or(path).into();
    writeln!(out, "{}", serde_json::to_string(&Change { path: name, base, applied, new })?)?;
    let size = new.map_or(0, |(_, size)| size);
    match io::copy(&mut content.take(size), out)? == size {
        true => Ok(()),
        false => Err(io::Error::other("it is being written to")),
    }
}
