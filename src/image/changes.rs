//! Writes what a guest has changed of its image into a draft. The guest is not trusted.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use super::draft::{Content, Draft};
use super::{Error, Result};
use crate::file_changes::{self, Change, Kind};

/// Reads changes until their end, and gives each to `apply`, which must read its bytes.
pub fn for_each<R: BufRead>(
    mut input: R,
    mut apply: impl FnMut(Change, &mut R) -> Result<()>,
) -> Result<()> {
    while let Some(change) = file_changes::receive(&mut input).map_err(unreadable)? {
        apply(change, &mut input)?;
    }
    Ok(())
}

pub fn apply(change: &Change, input: &mut impl Read, draft: &mut Draft) -> Result<()> {
    let Change { path, kind, attributes } = change;
    let mut write = |mut file: File| {
        let (Kind::File(size) | Kind::Sparse(size, _)) = *kind else { return Ok(()) };
        let mut end = 0;
        for range in kind.ranges() {
            // Only `size` has been counted.
            if range.start < end || !(range.start..=size).contains(&range.end) {
                return Err(unreadable("a file's parts are out of order"));
            }
            file.seek(SeekFrom::Start(range.start))?;
            end = range.end;
            copy(range, input, &mut file)?;
        }
        Ok(file.set_len(size)?)
    };
    let content = match kind {
        // A FIFO in an image would be the host's.
        Kind::Removed | Kind::Fifo => Content::Removed,
        Kind::Folder => Content::Folder,
        Kind::File(size) | Kind::Sparse(size, _) => Content::File(*size, &mut write),
        Kind::Symlink(target) => Content::Symlink(Path::new(target)),
        Kind::HardLink(first) => Content::HardLink(Path::new(first)),
    };
    draft.put(Path::new(path), content, attributes)
}

fn copy(range: Range<u64>, input: &mut impl Read, output: &mut impl io::Write) -> Result<()> {
    let size = range.end.saturating_sub(range.start);
    match io::copy(&mut input.take(size), output)? == size {
        true => Ok(()),
        false => Err(unreadable("the copy was cut short")),
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    let cause: String = cause.to_string().escape_debug().take(200).collect();
    Error::Invalid(format!("cannot read the sandbox's files ({cause}); try again"))
}
