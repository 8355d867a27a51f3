//! Lists a folder, level by level, up to a number of entries.

use std::collections::{BinaryHeap, VecDeque};
use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use crate::guest::{Result, environment, refuse};
use crate::wire::{Entry, FileKind, Listing};

pub fn list(path: &str, depth: u32, limit: usize) -> Result<Listing> {
    let root = environment::resolve(path);
    let failed = |error| refuse(format_args!("list {root:?}"), error);
    let mut listing = Listing {
        path: root.display().to_string(),
        kind: None,
        entries: Vec::new(),
        truncated: false,
    };
    let meta = match root.metadata().or_else(|_| root.symlink_metadata()) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(listing);
        }
        result => result.map_err(failed)?,
    };
    listing.kind = Some(FileKind::of(&meta));
    if !meta.is_dir() {
        listing.entries.push(Entry::of(&root, &meta));
        return Ok(listing);
    }

    let mut folders = VecDeque::from([(root.clone(), 1)]);
    while let Some((folder, level)) = folders.pop_front().filter(|_| !listing.truncated) {
        let names;
        (names, listing.truncated) = match first_names(&folder, limit - listing.entries.len()) {
            Ok(found) => found,
            Err(error) if level == 1 => return Err(failed(error)),
            Err(_) => continue,
        };
        for path in names.into_iter().map(|name| folder.join(name)) {
            let Ok(meta) = path.symlink_metadata() else { continue };
            listing.entries.push(Entry::of(&path, &meta));
            if meta.is_dir() && level < depth {
                folders.push_back((path, level + 1));
            }
        }
    }
    listing.entries.sort_by(|a, b| Path::new(&a.path).cmp(Path::new(&b.path)));
    Ok(listing)
}

/// The first `count` names in order, and whether there are more.
fn first_names(folder: &Path, count: usize) -> io::Result<(Vec<OsString>, bool)> {
    let (mut names, mut more) = (BinaryHeap::new(), false);
    for entry in fs::read_dir(folder)? {
        names.push(entry?.file_name());
        if names.len() > count {
            more = names.pop().is_some();
        }
    }
    Ok((names.into_sorted_vec(), more))
}
