//! Keeps those files of a writable mount read-only that the host's programs run or obey unasked.
//!
//! Each gets a read-only mount of its own. That goes for all of `.git`: even its index can lead git
//! to a repository of the guest's making, and so to that one's settings.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, StatVfsMountFlags, StatxAttributes, StatxFlags, fstatvfs, statx};
use serde::{Deserialize, Serialize};

use crate::util::folder::{self, Found, Next};
use crate::util::mount;
use crate::util::protected::{NAMES, is_protected_name};

const GIT: &str = ".git";
/// How far below the top a project is looked for.
const MAX_DEPTH: usize = 3;
const MAX_ENTRIES: usize = 20_000;
const MAX_PROTECTED: usize = 2000;
const MAX_GITMODULES_BYTES: u64 = 1 << 20;

/// What a search of a folder has found.
#[derive(Default, Serialize, Deserialize)]
pub struct Search {
    pub protected: Vec<PathBuf>,
    /// If it had too many entries, the first that was not looked at.
    pub stopped_at: Option<PathBuf>,
}

pub fn find(root: &File) -> Result<Search> {
    let (mut paths, mut seen, mut stopped_at) = (BTreeSet::new(), 0, None);
    let visit = |Found { path, .. }: &Found| {
        let (name, depth) = (path.file_name().unwrap_or_default(), path.iter().count());
        seen += 1;
        if depth > 1 && seen > MAX_ENTRIES {
            stopped_at = Some(path.to_string_lossy().into_owned().into());
            return Ok(Next::Stop);
        }
        if is_protected_name(name) && path.to_str().is_some() {
            paths.insert(path.clone());
        }
        let is_project = !name.as_encoded_bytes().starts_with(b".") && name != "node_modules";
        Ok(if is_project && depth <= MAX_DEPTH { Next::Enter } else { Next::Skip })
    };
    folder::walk(root, visit, |_, _| Ok(()))?;
    add_submodules(root, &mut paths);
    anyhow::ensure!(
        paths.len() <= MAX_PROTECTED,
        "it has too many projects to protect; mount one of them, or mount it read-only"
    );
    Ok(Search { protected: paths.into_iter().collect(), stopped_at })
}

/// A search that is quick enough for every wake.
pub fn find_at_top(root: &File) -> Vec<PathBuf> {
    NAMES.iter().filter(|name| folder::entry(root, name).is_ok()).map(PathBuf::from).collect()
}

/// `git status` enters each submodule, however deep it lies. One that is not checked out is an
/// empty folder, in which a guest could make a repository.
fn add_submodules(root: &File, paths: &mut BTreeSet<PathBuf>) {
    let mut repositories: Vec<_> = paths.iter().filter(|it| it.ends_with(GIT)).cloned().collect();
    while let Some(git) = repositories.pop().filter(|_| paths.len() <= MAX_PROTECTED) {
        for submodule in submodules(root, git.with_file_name(".gitmodules")).unwrap_or_default() {
            let inner = submodule.join(GIT);
            if folder::entry(root, &inner).is_err() {
                paths.extend(folder::entry(root, &submodule).map(|_| submodule));
            } else if paths.insert(inner.clone()) {
                repositories.push(inner);
            }
        }
    }
}

fn submodules(root: &File, list: PathBuf) -> Option<Vec<PathBuf>> {
    let (found, mut bytes) = (Found::at(root, list).ok().filter(|it| it.meta.is_file())?, vec![]);
    found.open().ok()?.take(MAX_GITMODULES_BYTES).read_to_end(&mut bytes).ok()?;
    let path_in = |line: &str| {
        let (key, value) = line.split_once('=')?;
        let path = Path::new(value.trim().trim_matches('"'));
        let is_plain = path != "" && path.components().all(|it| matches!(it, Component::Normal(_)));
        (key.trim() == "path" && is_plain).then(|| found.path.with_file_name(path))
    };
    Some(String::from_utf8_lossy(&bytes).lines().filter_map(path_in).collect())
}

/// Protects each that exists and is not protected yet, and returns the folders that those are in.
/// The caller is in the mount's namespace.
pub fn apply<'a>(root: &File, paths: &'a [PathBuf]) -> Result<BTreeSet<&'a Path>> {
    let mut folders = BTreeSet::new();
    for path in paths {
        let protect = |entry: io::Result<File>| match entry.map(|entry| cover(&entry)) {
            Ok(Err(error)) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).with_context(|| format!("protecting {path:?}"))
            }
            covered => Ok(covered.flatten().unwrap_or(false)),
        };
        if protect(folder::entry(root, path))? {
            folders.extend(path.parent());
        }
        // If it is a link, what it leads to as well.
        if protect(folder::follow(root, path))? {
            folders.insert(Path::new(""));
        }
    }
    Ok(folders)
}

/// Keeps a guest from moving these folders away, and making others in their place. Linux refuses to
/// rename what is a mount point anywhere in the caller's namespace. So each becomes one in a copy of
/// `root`, which is returned. In `root` itself, no file could then be renamed from one to another.
pub fn pin(root: &File, folders: &BTreeSet<&Path>) -> io::Result<File> {
    let copy = File::from(mount::copy(root)?);
    mount::attach(&copy, File::open("/")?)?;
    let all: BTreeSet<_> = folders.iter().flat_map(|folder| folder.ancestors()).collect();
    for path in all.into_iter().filter(|path| *path != "") {
        match folder::entry(&copy, path).and_then(|it| mount::attach(mount::copy(&it)?, &it)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            pinned => pinned?,
        }
    }
    Ok(copy)
}

/// Returns false if it is a read-only mount already.
fn cover(entry: &File) -> io::Result<bool> {
    let attributes = statx(entry, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?.stx_attributes;
    let is_read_only = fstatvfs(entry)?.f_flag.contains(StatVfsMountFlags::RDONLY);
    if attributes.contains(StatxAttributes::MOUNT_ROOT) && is_read_only {
        return Ok(false);
    }
    let tree = mount::copy(entry)?;
    mount::set(&tree, libc::MOUNT_ATTR_RDONLY, None)?;
    mount::attach(&tree, entry).map(|()| true)
}
