//! Opens `file://` URLs under the `--share` folders, with the rights of the user who runs us.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use url::Url;
use walkdir::WalkDir;

use crate::api::control::{Code, Error, Result};
use crate::api::mcp::tools::LocalSource;

#[derive(Clone)]
pub struct Shares(Arc<[PathBuf]>);

impl Shares {
    pub fn new(folders: Vec<PathBuf>) -> Self {
        for missing in folders.iter().filter(|folder| !folder.is_dir()) {
            tracing::warn!("the shared folder {missing:?} does not exist");
        }
        Self(folders.into())
    }

    pub fn open(&self, url: &str, include_ignored: bool) -> Result<(LocalSource, File)> {
        let path =
            Url::parse(url).ok().and_then(|url| url.to_file_path().ok()).ok_or_else(|| {
                Code::InvalidArgument.because(
                    "file is not the URL of a local file; write it as file:///absolute/path",
                )
            })?;
        open_as(&self.admit(&path)?, &path, include_ignored)
    }

    /// Resolves links first, and says nothing of whether a path outside the shares exists.
    fn admit(&self, path: &Path) -> Result<PathBuf> {
        let nearest =
            path.ancestors().find_map(|ancestor| ancestor.canonicalize().ok()).unwrap_or_default();
        if !self
            .0
            .iter()
            .filter_map(|folder| folder.canonicalize().ok())
            .any(|folder| nearest.starts_with(folder))
        {
            return Err(Code::Forbidden.because(format!(
                "{path:?} is not under a shared folder (those are {:?}); start cryobox with \
                 --share DIR, or send the data as base64",
                self.0
            )));
        }
        path.canonicalize().map_err(|error| unreadable(path, &error))
    }
}

/// For a path that the user has typed.
pub fn open(path: &Path, include_ignored: bool) -> Result<(LocalSource, File)> {
    open_as(&path.canonicalize().map_err(|error| unreadable(path, &error))?, path, include_ignored)
}

fn open_as(real: &Path, path: &Path, include_ignored: bool) -> Result<(LocalSource, File)> {
    let failed = |error| unreadable(path, &error);
    if real.is_dir() {
        return pack(real, include_ignored).map_err(failed);
    }
    let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
    let file = File::options().read(true).custom_flags(flags).open(real).map_err(failed)?;
    let meta = file.metadata().map_err(failed)?;
    if !meta.is_file() {
        return Err(Code::InvalidArgument
            .because(format!("{path:?} is a pipe or a device; give a file or a folder")));
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy().into();
    Ok((LocalSource::File { name, executable: meta.permissions().mode() & 0o100 != 0 }, file))
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    let code = match error.kind() {
        io::ErrorKind::NotFound => Code::NotFound,
        io::ErrorKind::PermissionDenied => Code::Forbidden,
        _ => Code::InvalidArgument,
    };
    code.because(format!(
        "cannot read {path:?} on the host: {error}; check the path and its permissions"
    ))
}

/// Writes a folder to a temporary tar file. Links are stored as links, and never followed.
fn pack(folder: &Path, include_ignored: bool) -> io::Result<(LocalSource, File)> {
    let wanted = (!include_ignored).then(|| not_ignored(folder));
    let mut tar = tar::Builder::new(BufWriter::new(tempfile::tempfile()?));
    tar.follow_symlinks(false);
    tar.sparse(false);
    let (mut ignored, mut special) = (0, 0);
    for entry in WalkDir::new(folder).min_depth(1) {
        let path = entry
            .as_ref()
            .map_or_else(|error| error.path().unwrap_or(folder), |entry| entry.path());
        let name = path.strip_prefix(folder).unwrap_or(path).to_owned();
        // A `.git` goes whole, along with the folder that holds it.
        let git = name.ancestors().filter(|path| path.ends_with(".git")).last();
        let decided_by = git.and_then(Path::parent).unwrap_or(&name);
        if wanted.as_ref().is_some_and(|wanted| !wanted.contains(decided_by)) {
            ignored += u64::from(entry.is_ok_and(|entry| !entry.file_type().is_dir()));
            continue;
        }
        let entry = entry?;
        let kind = entry.file_type();
        if kind.is_file() || kind.is_dir() || kind.is_symlink() {
            tar.append_path_with_name(entry.path(), &name)
                .map_err(|error| io::Error::new(error.kind(), format!("{name:?}: {error}")))?;
        } else {
            special += 1;
        }
    }
    let mut file = tar.into_inner()?.into_inner()?;
    file.rewind()?;
    Ok((LocalSource::Folder { ignored, special }, file))
}

/// The relative paths that git would not ignore, apart from the contents of `.git`.
fn not_ignored(folder: &Path) -> HashSet<PathBuf> {
    let in_repository = folder.ancestors().any(|ancestor| ancestor.join(".git").exists());
    let mut walk = ignore::WalkBuilder::new(folder);
    walk.hidden(false).ignore(false).require_git(in_repository).parents(in_repository);
    walk.filter_entry(|entry| entry.file_name() != ".git");
    let walked = walk
        .build()
        .flatten()
        .filter_map(|entry| Some(entry.path().strip_prefix(folder).ok()?.to_owned()));
    let mut paths: HashSet<PathBuf> = walked.collect();
    // A file that is tracked is not ignored, whatever pattern it matches.
    let mut git = Command::new("git");
    git.args(["-c", "core.fsmonitor=false", "ls-files", "-z"])
        .current_dir(folder)
        .stdin(Stdio::null());
    let tracked = git.output().map(|output| output.stdout).unwrap_or_default();
    for file in tracked.split(|&byte| byte == 0) {
        paths.extend(Path::new(OsStr::from_bytes(file)).ancestors().map(Path::to_owned));
    }
    paths
}
