//! Packs a root into a tar stream that unpacks to the same root. One root always gives one stream.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tar::{EntryType, Header};
use walkdir::WalkDir;

pub fn pack(root: &Path, output: impl Write) -> io::Result<()> {
    let (mut tar, is_root) = (tar::Builder::new(output), nix::unistd::geteuid().is_root());
    let mut links = HashMap::<u64, PathBuf>::new();
    for entry in WalkDir::new(root).sort_by_file_name() {
        let entry = entry?;
        let (meta, mut header) = (entry.metadata()?, Header::new_gnu());
        let path = Path::new(".").join(entry.path().strip_prefix(root).map_err(io::Error::other)?);
        // An ordinary user owns it all, which guests see as root.
        header.set_uid(if is_root { meta.uid().into() } else { 0 });
        header.set_gid(if is_root { meta.gid().into() } else { 0 });
        header.set_mode(meta.mode() & 0o7777);
        header.set_mtime(meta.mtime().max(0) as u64);
        header.set_size(0);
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
        }
    }
    tar.finish()
}
