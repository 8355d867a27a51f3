//! Packs one layer into a tar stream, in OCI's format. One layer always gives one stream.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tar::{EntryType, Header};
use walkdir::WalkDir;

use super::{unpack, whiteout};
use crate::file_changes::{Attributes, HOST_XATTRS};
use crate::layers::is_whiteout;

/// `left_out` has paths as a guest knows them.
pub fn pack(root: &Path, left_out: &[&str], output: impl Write) -> io::Result<()> {
    let (mut tar, mut links) = (tar::Builder::new(output), HashMap::<u64, PathBuf>::new());
    let is_wanted = |it: &Path| !left_out.iter().any(|path| it == root.join(&path[1..]));
    let entries = WalkDir::new(root).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| is_wanted(entry.path())) {
        let entry = entry?;
        let (meta, mut header) = (entry.metadata()?, Header::new_gnu());
        let path = Path::new(".").join(entry.path().strip_prefix(root).map_err(io::Error::other)?);
        let Attributes { mode, owner, mtime, xattrs } =
            Attributes::read(entry.path(), &meta, HOST_XATTRS);
        header.set_uid(owner.0.into());
        header.set_gid(owner.1.into());
        header.set_mode(mode);
        header.set_mtime(mtime.0.max(0) as u64);
        header.set_size(0);
        let key = |name: &std::ffi::OsStr| format!("{}{}", unpack::XATTR_PREFIX, name.display());
        let xattrs: Vec<_> = xattrs.iter().map(|(name, value)| (key(name), value)).collect();
        tar.append_pax_extensions(xattrs.iter().map(|(key, value)| (&**key, &value[..])))?;

        let is_linked = meta.is_file() && meta.nlink() > 1;
        let first = is_linked.then(|| &*links.entry(meta.ino()).or_insert_with(|| path.clone()));
        if let Some(first) = first.filter(|first| **first != path) {
            header.set_entry_type(EntryType::Link);
            tar.append_link(&mut header, path, first)?;
        } else if meta.is_symlink() {
            header.set_entry_type(EntryType::Symlink);
            tar.append_link(&mut header, path, fs::read_link(entry.path())?)?;
        } else if meta.is_dir() {
            header.set_entry_type(EntryType::Directory);
            tar.append_data(&mut header, path, io::empty())?;
        } else if meta.is_file() {
            header.set_size(meta.len());
            tar.append_data(&mut header, path, File::open(entry.path())?)?;
        } else if is_whiteout(&meta) {
            let name = [whiteout::PREFIX.as_ref(), entry.file_name()].join("".as_ref());
            tar.append_data(&mut header, path.with_file_name(name), io::empty())?;
        }
    }
    tar.finish()
}
