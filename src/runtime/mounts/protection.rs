//! Keeps those files of a writable mount read-only that the host's programs run or obey unasked.
//!
//! Each gets a read-only mount of its own. A `.git` folder stays writable, so that a guest can
//! commit, and is a mount too, so that the guest cannot put another in its place.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, OFlags, StatxAttributes, StatxFlags, mkdirat, statx};

use crate::util::folder::{self, Found, Next};
use crate::util::mount;

const GIT: &str = ".git";
const IN_GIT: &[&str] =
    &["commondir", "config", "config.worktree", "hooks", "modules", "worktrees"];
#[rustfmt::skip]
const NAMES: &[&str] = &[
    // Version control.
    GIT, ".gitconfig", ".githooks", ".hg", ".husky", ".pre-commit-config.yaml",
    // Editors and coding agents.
    ".claude", ".codex", ".cursor", ".devcontainer", ".gemini", ".idea", ".mcp.json", ".vscode",
    // Shells and logins.
    ".bash_login", ".bash_logout", ".bash_profile", ".bashrc", ".envrc", ".profile", ".ssh",
    ".zprofile", ".zshenv", ".zshrc",
];
/// How far below the top a project is looked for.
const MAX_DEPTH: usize = 3;
const MAX_ENTRIES: usize = 20_000;
const MAX_PROTECTED: usize = 2000;

/// Whether this path on the host lies in what a writable mount would protect.
pub fn is_protected(path: &Path) -> bool {
    path.iter().any(is_protected_name)
}

fn is_protected_name(name: &OsStr) -> bool {
    NAMES.iter().any(|protected| name.eq_ignore_ascii_case(protected))
}

/// The paths to protect, each after any folder that it is in.
pub fn find(root: &File) -> Result<Vec<PathBuf>> {
    let (mut paths, mut seen) = (Vec::new(), 0);
    let visit = |Found { path, meta, .. }: &Found| {
        let name = path.file_name().unwrap_or_default();
        if is_protected_name(name) && path.to_str().is_some() {
            paths.push(path.clone());
            if name == GIT && meta.is_dir() {
                let _may_be_read_only = complete_git_folder(&folder::entry(root, path)?);
                let inside = IN_GIT.iter().map(|name| path.join(name));
                paths.extend(inside.filter(|path| folder::entry(root, path).is_ok()));
            }
        }
        seen += 1;
        let is_project = !name.as_encoded_bytes().starts_with(b".") && name != "node_modules";
        Ok(match path.iter().count() {
            2.. if seen > MAX_ENTRIES => Next::Stop,
            ..=MAX_DEPTH if is_project => Next::Enter,
            _ => Next::Skip,
        })
    };
    folder::walk(root, visit, |_, _| Ok(()))?;
    anyhow::ensure!(
        paths.len() <= MAX_PROTECTED,
        "it has too many projects to protect; mount one of them, or mount it read-only"
    );
    Ok(paths)
}

/// Only what exists can be made read-only. A `commondir` that a guest wrote would lead git to the
/// guest's own settings, and one that says `.` changes nothing.
fn complete_git_folder(git: &File) -> io::Result<()> {
    let create = |name: &str, text: &str| {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        folder::open(git, name, flags).and_then(|mut file| file.write_all(text.as_bytes()))
    };
    folder::entry(git, "HEAD")?;
    let _ = (mkdirat(git, "hooks", 0o777.into()), create("commondir", ".\n"));
    let config = Found::at(git, "config".into()).ok().filter(|it| it.meta.is_file());
    let config = config.map(|it| io::read_to_string(io::Read::take(it.open()?, 1 << 20)));
    if config.transpose()?.is_some_and(|text| text.to_lowercase().contains("worktreeconfig")) {
        create("config.worktree", "")?;
    }
    Ok(())
}

/// Protects each that exists and is not protected yet, and returns folders that have all of those
/// in them. The caller is in the mount's namespace.
pub fn apply<'a>(root: &File, paths: &'a [PathBuf]) -> Result<Vec<&'a Path>> {
    let mut folders = BTreeSet::new();
    for path in paths {
        let protect = |entry: io::Result<File>| match entry.map(|entry| cover(path, &entry)) {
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
    let is_outermost = |folder: &&Path| !folder.ancestors().skip(1).any(|it| folders.contains(it));
    Ok(folders.iter().copied().filter(is_outermost).collect())
}

/// Returns false if it is a mount already.
fn cover(path: &Path, entry: &File) -> io::Result<bool> {
    let attributes = statx(entry, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?.stx_attributes;
    if attributes.contains(StatxAttributes::MOUNT_ROOT) {
        return Ok(false);
    }
    let (tree, is_git) = (mount::copy(entry)?, path.ends_with(GIT) && entry.metadata()?.is_dir());
    mount::set(&tree, if is_git { 0 } else { libc::MOUNT_ATTR_RDONLY }, None)?;
    mount::attach(&tree, entry).map(|()| true)
}
