//! The entries by which a layer's tarball removes what the layers below it have.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use super::draft::{Content, Draft, explain};
use super::{Error, Result};
use crate::file_changes::Attributes;

pub const PREFIX: &str = ".wh.";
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
    pub fn apply(&mut self, path: &Path, draft: &mut Draft) -> Result<bool> {
        let hidden = path.file_name().and_then(|it| it.as_bytes().strip_prefix(PREFIX.as_bytes()));
        let folder = path.parent().unwrap_or(path);
        for brought in if hidden.is_some() { folder } else { path }.ancestors() {
            if !self.own.insert(self.hash(brought)) {
                break;
            }
        }
        let Some(name) = hidden else { return Ok(false) };
        draft.count(0)?;
        match name {
            _ if !draft.view.has_folder(folder) => {}
            OPAQUE => self.clear(folder, draft)?,
            b"" | b"." | b".." => {
                return Err(Error::Invalid(format!("{path:?} hides no name; rebuild the image")));
            }
            name => self.hide(&folder.join(OsStr::from_bytes(name)), draft)?,
        }
        Ok(true)
    }

    fn hide(&mut self, path: &Path, draft: &mut Draft) -> Result<()> {
        match self.own.contains(&self.hash(path)) {
            true => self.clear(path, draft),
            false => draft.put(path, Content::Removed, &Attributes::default()),
        }
    }

    fn clear(&mut self, folder: &Path, draft: &mut Draft) -> Result<()> {
        if !self.cleared.insert(self.hash(folder)) {
            return Ok(());
        }
        let node = draft.view.find_no_follow(folder).map_err(|error| explain(folder, error))?;
        let children = node.map(|node| node.children()).transpose()?.unwrap_or_default();
        children.iter().try_for_each(|child| self.hide(&folder.join(child.name()), draft))
    }

    fn hash(&self, path: &Path) -> u64 {
        let names = path.components().filter(|part| matches!(part, Component::Normal(_)));
        self.hasher.hash_one(names.collect::<Vec<_>>())
    }
}
