//! `cryobox diff` and `cryobox apply`: the changes to an uploaded folder, back on the host.
//!
//! A guest chose every path and byte of them, so nothing here follows a link.

mod apply;
mod diff;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};

use super::client::Client;
use super::{copy, warn};
use crate::api::control::ControlRequest;
use crate::file_changes;
use crate::util::folder::{self, Found};
use crate::wire::project::{Change, Kind, Version, is_in_git};

pub use apply::apply;
pub use diff::diff;

const MAX_CHANGES: usize = 1_000_000;

#[derive(clap::Args)]
pub struct Folders {
    /// The folder in the sandbox
    #[arg(value_name = "SANDBOX:DIR")]
    source: String,
    /// The folder that it was uploaded from
    #[arg(value_name = "HOSTDIR")]
    host: PathBuf,
}

/// What the sandbox has changed, beside what the host has now.
struct Comparison {
    sandbox: String,
    folder: String,
    host: File,
    destination: String,
    /// Holds the new contents.
    received: File,
    entries: Vec<Entry>,
}

struct Entry {
    path: PathBuf,
    base: Option<Version>,
    on_host: Option<Version>,
    /// With where its content is in the received file, and how long.
    new: Option<(Version, u64, u64)>,
}

impl Entry {
    fn new_version(&self) -> Option<Version> {
        self.new.as_ref().map(|(version, ..)| version.clone())
    }

    fn differs(&self) -> bool {
        self.on_host != self.new_version()
    }

    fn is_conflict(&self) -> bool {
        self.differs() && self.on_host != self.base
    }

    fn shown(&self) -> String {
        super::printable(&self.path.to_string_lossy())
    }
}

impl Comparison {
    async fn of(client: &Client, Folders { source, host }: Folders) -> Result<Self> {
        let (sandbox, folder) =
            copy::in_a_sandbox(&source).context("write the source as SANDBOX:DIR")?;
        ensure!(host.is_dir(), "{host:?} is not a folder; name the one that was uploaded");
        let received = tempfile::tempfile_in(super::temporary_folder())?;
        let request = ControlRequest::Changes { sandbox: sandbox.into(), path: folder.into() };
        let exported = copy::receive(client, &request, received.try_clone()?).await?;
        exported.notes.iter().for_each(|note| warn(&note.text));
        let (sandbox, folder) = (sandbox.into(), folder.into());
        let (opened, entries) = (File::open(&host)?, Vec::new());
        let destination = destination(&opened)?;
        let mut comparison = Self { sandbox, folder, host: opened, destination, received, entries };
        comparison.read().context("cannot compare the folders")?;
        let ignored = ignored(&host, &comparison.entries)?;
        comparison.entries.retain(|entry| !ignored.contains(&entry.path));
        Ok(comparison)
    }

    fn read(&mut self) -> Result<()> {
        let (mut input, mut paths) = (BufReader::new(&self.received), HashSet::new());
        input.rewind()?;
        while let Some(Change { path, base, mut applied, new }) = file_changes::receive(&mut input)?
        {
            let path = PathBuf::from(path);
            let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
            let is_valid = is_plain && path.file_name().is_some() && !is_in_git(&path);
            ensure!(
                is_valid && paths.insert(path.clone()),
                "the sandbox has sent the path {path:?}"
            );
            ensure!(
                paths.len() <= MAX_CHANGES,
                "over {MAX_CHANGES} files have changed; ignore some"
            );
            let mut content = |(kind, size): (Kind, u64)| {
                let start = input.stream_position()?;
                io::Result::Ok((Version::new(kind, input.by_ref().take(size))?, start, size))
            };
            let new = new.map(&mut content).transpose()?;
            let base = applied.remove(&self.destination).unwrap_or(base);
            // It has changed only for another destination.
            if new.as_ref().map(|(version, ..)| version) == base.as_ref() {
                continue;
            }
            let on_host = version_at(&self.host, &path).with_context(|| format!("{path:?}"))?;
            self.entries.push(Entry { path, base, on_host, new });
        }
        Ok(())
    }

    fn content(&self, entry: &Entry) -> io::Result<impl Read> {
        let (start, size) = entry.new.as_ref().map_or((0, 0), |(_, start, size)| (*start, *size));
        (&self.received).seek(io::SeekFrom::Start(start))?;
        Ok((&self.received).take(size))
    }
}

/// Names a host folder to the guest. One that is made anew at the same path is another.
fn destination(host: &File) -> io::Result<String> {
    let (path, made) = (folder::path_of(host).canonicalize()?, host.metadata()?.created().ok());
    let made = made.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    let identity = [&made.as_nanos().to_le_bytes(), path.as_os_str().as_bytes()].concat();
    Ok(blake3::hash(&identity).to_string())
}

/// None if no file or link is there.
fn version_at(host: &File, path: &Path) -> io::Result<Option<Version>> {
    find(host, path)?.map_or(Ok(None), |found| Version::of(&found))
}

fn find(host: &File, path: &Path) -> io::Result<Option<Found>> {
    match Found::at(host, path.into()) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) if error.raw_os_error() == Some(libc::ELOOP) => Ok(None),
        found => found.map(Some),
    }
}

/// The new files that the host's git ignores. The sandbox knows only the rules in its own copy.
fn ignored(host: &Path, entries: &[Entry]) -> Result<HashSet<PathBuf>> {
    let (mut paths, opened) = (tempfile::tempfile()?, File::open(host)?);
    // git gives up at a path that leads through a link, and those are not written anyway.
    let is_reachable = |entry: &&Entry| {
        let error = folder::entry(&opened, &entry.path).err();
        error.is_none_or(|error| error.raw_os_error() != Some(libc::ELOOP))
    };
    for entry in entries.iter().filter(|entry| entry.base.is_none()).filter(is_reachable) {
        paths.write_all(&[b"./", entry.path.as_os_str().as_bytes(), b"\0"].concat())?;
    }
    paths.rewind()?;
    let mut git = Command::new("git");
    git.args(["-c", "core.fsmonitor=false", "check-ignore", "--stdin", "-z"]).current_dir(host);
    let listed = git.stdin(paths).stderr(Stdio::null()).output().map(|it| it.stdout);
    let listed = listed.unwrap_or_default();
    let names = listed.split(|&byte| byte == 0).filter_map(|name| name.strip_prefix(b"./"));
    Ok(names.map(|name| OsStr::from_bytes(name).into()).collect())
}
