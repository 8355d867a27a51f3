//! Packs a build's folder, without what `.dockerignore` names.

use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use walkdir::WalkDir;

use crate::dockerfile::ignore::Ignore;
use crate::util::text_file;

/// A Dockerfile's own list, `NAME.dockerignore`, comes before the folder's.
pub fn ignored(folder: &Path, dockerfile: &Path) -> Result<Ignore> {
    let lists = [dockerfile.with_added_extension("dockerignore"), folder.join(".dockerignore")];
    let Some(list) = lists.iter().find(|list| list.is_file()) else { return Ok(Ignore::default()) };
    let parsed =
        text_file::read(list).and_then(|text| Ignore::parse(&text).map_err(|it| anyhow!(it)));
    parsed.with_context(|| format!("cannot use {list:?}"))
}

/// The tarball has no name, and is empty without a folder.
pub fn pack(folder: Option<(&Path, &Ignore)>) -> Result<File> {
    let file = tempfile::tempfile_in(super::temporary_folder())?;
    let mut tar = tar::Builder::new(BufWriter::new(file));
    tar.follow_symlinks(false);
    tar.sparse(false);
    if let Some((folder, ignore)) = folder {
        ensure!(
            folder.is_dir(),
            "{folder:?} is no folder; name the one that COPY takes files from"
        );
        append(&mut tar, folder, ignore)?;
    }
    let mut file = tar.into_inner()?.into_inner()?;
    file.rewind()?;
    Ok(file)
}

fn append(tar: &mut tar::Builder<impl io::Write>, folder: &Path, ignore: &Ignore) -> Result<()> {
    let has = |path: &Path| ignore.has(path.strip_prefix(folder).unwrap_or(path));
    let cannot =
        |path: &Path| format!("cannot pack {path:?}; name it in .dockerignore if it is not needed");
    let entries = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| ignore.has_exceptions() || !has(entry.path())) {
        let entry = match entry {
            Err(error) if error.path().is_some_and(has) => continue,
            Err(error) => {
                let context = cannot(error.path().unwrap_or(folder));
                return Err(error).context(context);
            }
            Ok(entry) => entry,
        };
        let (path, kind) = (entry.path(), entry.file_type());
        if !has(path) && (kind.is_file() || kind.is_dir() || kind.is_symlink()) {
            tar.append_path_with_name(path, path.strip_prefix(folder)?)
                .with_context(|| cannot(path))?;
        }
    }
    Ok(())
}
