//! Writes the changes to the host's folder. If any of them is refused, none is written.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Seek};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, OFlags, unlinkat};

use super::{Comparison, Entry, Folders};
use crate::api::control::ControlRequest;
use crate::cli::client::Client;
use crate::cli::print;
use crate::util::folder::{self, Next};
use crate::util::protected::is_protected;
use crate::wire::project::{Applied, Baseline, Kind};

const MAX_NAMED: usize = 20;
const MAX_LINK_BYTES: u64 = 4096;

pub async fn apply(client: &Client, folders: Folders, force: bool) -> Result<()> {
    let comparison = Comparison::of(client, folders).await?;
    let mut changed: Vec<_> = comparison.entries.iter().filter(|entry| entry.differs()).collect();
    let conflicts = changed.iter().filter(|entry| entry.is_conflict() && !force);
    refuse(
        conflicts,
        "have changed on the host too",
        "merge them by hand, or overwrite them with --force",
    )?;
    refuse(
        changed.iter().filter(|entry| is_protected(&entry.path) && !force),
        "are of a kind that the host's programs run or obey unasked",
        "read them with `cryobox diff`, and write them with --force",
    )?;
    let deleted = changed.iter().filter(|it| it.new.is_none()).map(|it| &*it.path).collect();
    let written = changed.iter().filter(|it| it.new.is_some()).map(|it| &*it.path).collect();
    let blocked = changed.iter().filter(|it| is_blocked(&comparison.host, it, &deleted, &written));
    refuse(
        blocked,
        "cannot be written, for a link, a file or a folder in their way",
        "move that away",
    )?;

    // A deletion may make room for something of another kind.
    changed.sort_by_key(|entry| entry.new.is_some());
    for entry in changed {
        write(&comparison, entry).with_context(|| {
            format!("cannot write {}; mend that, and apply again for the rest", entry.shown())
        })?;
        let letter =
            entry.new.as_ref().map_or('D', |_| entry.on_host.as_ref().map_or('A', |_| 'M'));
        print(&format!("{letter} {}\n", entry.shown()))?;
    }
    record(client, comparison).await
}

fn refuse<'a>(entries: impl Iterator<Item = &'a &'a Entry>, why: &str, remedy: &str) -> Result<()> {
    let names: Vec<_> = entries.map(|entry| entry.shown()).collect();
    if !names.is_empty() {
        let named = names[..names.len().min(MAX_NAMED)].join(", ");
        bail!("nothing was applied, since {} files {why} ({named}); {remedy}", names.len());
    }
    Ok(())
}

fn is_blocked(
    host: &File,
    entry: &Entry,
    deleted: &HashSet<&Path>,
    written: &HashSet<&Path>,
) -> bool {
    let meta = |path: &Path| super::find(host, path).ok().flatten().map(|found| found.meta);
    let is_in_the_way = |path: &Path| {
        written.contains(path)
            || meta(path).is_some_and(|it| !it.is_dir()) && !deleted.contains(path)
    };
    let mut has_others = false;
    if let Ok(inner) = folder::open(host, &entry.path, OFlags::DIRECTORY) {
        let visit = |found: &folder::Found| {
            has_others |= !found.meta.is_dir() && !deleted.contains(&*entry.path.join(&found.path));
            Ok(Next::Enter)
        };
        has_others |= folder::walk(&inner, visit, |_, error| Err(error)).is_err();
    }
    entry.new.is_some() && (has_others || entry.path.ancestors().skip(1).any(is_in_the_way))
}

fn write(comparison: &Comparison, entry: &Entry) -> Result<()> {
    let (host, path) = (&comparison.host, &entry.path);
    ensure!(super::version_at(host, path)? == entry.on_host, "it has just changed on the host");
    let Some((version, ..)) = &entry.new else { return Ok(remove(host, path)?) };
    let parent = create_folders(host, path.parent().unwrap_or(path))?;
    let place = folder::path_of(&parent);
    let target = place.join(path.file_name().unwrap_or_default());
    let (mut drafts, mut content) = (tempfile::Builder::new(), comparison.content(entry)?);
    drafts.prefix(".cryobox-");
    if target.symlink_metadata().is_ok_and(|meta| meta.is_dir()) {
        remove_empty_folders(host, path)?;
    }
    if version.kind == Kind::Link {
        let mut bytes = Vec::new();
        content.take(MAX_LINK_BYTES).read_to_end(&mut bytes)?;
        let destination = OsString::from_vec(bytes);
        return Ok(drafts.make_in(place, |draft| symlink(&destination, draft))?.persist(target)?);
    }
    let mut draft = drafts.permissions(Permissions::from_mode(0o666)).tempfile_in(place)?;
    io::copy(&mut content, &mut draft)?;
    // A file keeps its mode, and may be run by whoever may read it.
    let old = target.symlink_metadata().ok().filter(|meta| meta.is_file());
    let mode = old.map_or_else(|| draft.as_file().metadata(), Ok)?.mode() & 0o666;
    let mode = mode | if version.kind == Kind::Executable { (mode & 0o444) >> 2 } else { 0 };
    draft.as_file().set_permissions(Permissions::from_mode(mode))?;
    Ok(draft.persist(target).map(drop)?)
}

fn create_folders(host: &File, path: &Path) -> io::Result<File> {
    path.iter().try_fold(host.try_clone()?, |parent, name| {
        match fs::create_dir(folder::path_of(&parent).join(name)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => folder::open(&parent, name, OFlags::PATH | OFlags::DIRECTORY),
        }
    })
}

/// As git does, it also removes the folders that this leaves empty.
fn remove(host: &File, path: &Path) -> io::Result<()> {
    unlink(host, path, AtFlags::empty())?;
    let _not_empty =
        path.ancestors().skip(1).try_for_each(|it| unlink(host, it, AtFlags::REMOVEDIR));
    Ok(())
}

/// Fails if there is anything but folders in it.
fn remove_empty_folders(host: &File, path: &Path) -> io::Result<()> {
    let mut folders = vec![path.to_owned()];
    let visit = |found: &folder::Found| {
        folders.push(path.join(&found.path));
        Ok(Next::Enter)
    };
    folder::walk(&folder::entry(host, path)?, visit, |_, error| Err(error))?;
    folders.iter().rev().try_for_each(|it| unlink(host, it, AtFlags::REMOVEDIR))
}

fn unlink(host: &File, path: &Path, flags: AtFlags) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    Ok(unlinkat(folder::open(host, parent, OFlags::PATH)?, name, flags)?)
}

/// Tells the sandbox what the host now has, so that the next changes count from here.
async fn record(
    client: &Client,
    Comparison { sandbox, folder, destination, entries, .. }: Comparison,
) -> Result<()> {
    let baseline: Baseline =
        entries.iter().map(|it| (it.path.clone().into(), it.new_version())).collect();
    let mut file = tempfile::tempfile()?;
    serde_json::to_writer(io::BufWriter::new(&file), &Applied { destination, baseline })?;
    file.rewind()?;
    let request = ControlRequest::Applied { sandbox, path: folder };
    let recorded = client.ask::<serde_json::Value>(&request, Some(&file)).await;
    recorded.map(drop).context("all was applied, but the sandbox has not been told; apply again")
}
