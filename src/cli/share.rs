//! Opens the host's files for an upload, with the rights of the user who runs us.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::api::control::{Code, Result, Shares};
use crate::api::mcp::tools::{LocalSource, local_path};
use crate::util::folder::{self, Found, Next, Packer};

pub fn open_shared(
    shares: &Shares,
    url: &str,
    include_ignored: bool,
) -> Result<(LocalSource, File)> {
    let path = local_path(url)?;
    open_as(&shares.grant(&path)?.path, &path, include_ignored)
}

/// For a path that the user has typed.
pub fn open(path: &Path, include_ignored: bool) -> Result<(LocalSource, File)> {
    let real = path.canonicalize().map_err(|error| Shares::unreadable(path, &error))?;
    open_as(&real, path, include_ignored)
}

/// A sandbox that has the folder mounted can put a link anywhere in it at any moment.
fn open_as(real: &Path, path: &Path, include_ignored: bool) -> Result<(LocalSource, File)> {
    let failed = |error| Shares::unreadable(path, &error);
    let found = File::open("/").and_then(|root| Found::at(root, real.into())).map_err(failed)?;
    if found.meta.is_dir() {
        return found.open().and_then(|it| pack(&it, real, include_ignored)).map_err(failed);
    }
    if !found.meta.is_file() {
        return Err(Code::InvalidArgument
            .because(format!("{path:?} is a pipe or a device; give a file or a folder")));
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy().into();
    let executable = found.meta.permissions().mode() & 0o100 != 0;
    Ok((LocalSource::File { name, executable }, found.open().map_err(failed)?))
}

/// Writes a folder to a temporary tar file. Links are stored as links, and never followed.
fn pack(opened: &File, folder: &Path, include_ignored: bool) -> io::Result<(LocalSource, File)> {
    let wanted = (!include_ignored).then(|| not_ignored(folder));
    let is_wanted = |name: &Path| {
        // A `.git` goes whole, along with the folder that holds it.
        let git = name.ancestors().filter(|path| path.ends_with(".git")).last();
        wanted.as_ref().is_none_or(|it| it.contains(git.and_then(Path::parent).unwrap_or(name)))
    };
    let mut packer = Packer::new(BufWriter::new(tempfile::tempfile()?), false);
    let (mut ignored, mut special) = (0, 0);
    let visit = |found: &Found| {
        match is_wanted(&found.path) {
            true => special += u64::from(!packer.add(found)?),
            false => ignored += u64::from(!found.meta.is_dir()),
        }
        Ok(Next::Enter)
    };
    folder::walk(opened, visit, |name, error| match is_wanted(name) {
        true => Err(io::Error::new(error.kind(), format!("{name:?}: {error}"))),
        false => Ok(()),
    })?;
    let mut file = packer.finish()?.into_inner()?;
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
