//! The entries by which a layer removes what the layers below it have.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use super::root::Root;

const PREFIX: &[u8] = b".wh.";
/// After the prefix: all that is in this folder.
const OPAQUE: &[u8] = b".wh..opq";

/// A whiteout never hides its own layer's files, wherever it comes in the tar. So this tracks the
/// layer's paths so far, by randomly keyed hashes.
#[derive(Default)]
pub struct Whiteouts {
    hasher: RandomState,
    own: HashSet<u64>,
    /// The folders that hold nothing of the layers below any more.
    cleared: HashSet<u64>,
}

impl Whiteouts {
    /// Takes each of the layer's paths. Returns whether it was a whiteout, which is then done.
    pub fn apply(&mut self, path: &Path, root: &Root) -> io::Result<bool> {
        let hidden = path.file_name().and_then(|name| name.as_bytes().strip_prefix(PREFIX));
        let folder = path.parent().unwrap_or(path);
        for brought in if hidden.is_some() { folder } else { path }.ancestors() {
            if !self.own.insert(self.hash(brought)) {
                break;
            }
        }
        match hidden {
            None => return Ok(false),
            Some(_) if !root.has_folder(folder) => {}
            Some(OPAQUE) => self.clear(folder, root)?,
            Some(b"" | b"." | b"..") => return Err(io::Error::other("it hides no name")),
            Some(name) => self.hide(&folder.join(OsStr::from_bytes(name)), root)?,
        }
        Ok(true)
    }

    fn hide(&mut self, path: &Path, root: &Root) -> io::Result<()> {
        if self.own.contains(&self.hash(path)) {
            self.clear(path, root)
        } else {
            root.entry(path)?.remove()
        }
    }

    fn clear(&mut self, folder: &Path, root: &Root) -> io::Result<()> {
        if !self.cleared.insert(self.hash(folder)) {
            return Ok(());
        }
        root.list(folder)?.iter().try_for_each(|name| self.hide(&folder.join(name), root))
    }

    fn hash(&self, path: &Path) -> u64 {
        let names = path.components().filter(|part| matches!(part, Component::Normal(_)));
        self.hasher.hash_one(names.collect::<Vec<_>>())
    }
}
