//! Reads what a guest has changed of its image from a subvolume, without booting it.
//!
//! In overlayfs's format, a whiteout stands for a removal, an opaque folder hides the image's of
//! the same path, and a redirect says which of the image's folders has been renamed to this one.
//! A guest has made all this, so only what `lstat` calls a folder is entered.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::DiskPool;
use super::subvolume::{self, UPPER};
use crate::file_changes::{self, Sender, xattr};
use crate::wire::Envs;

/// A folder of the guest's, and its parts on the host.
struct Folder {
    path: PathBuf,
    upper: Option<PathBuf>,
    lower: Option<PathBuf>,
    /// The image has something else at this path, so all of `lower` must be sent too.
    is_moved: bool,
}

impl DiskPool {
    /// Blocks, as does the next.
    pub fn envs_of(&self, checkpoint: &str) -> Result<Envs> {
        subvolume::read_envs(&self.mount()?.btrfs.path(checkpoint))
    }

    pub fn send_changes(&self, checkpoint: &str, image: &Path, output: impl Write) -> Result<()> {
        let (mounted, image) = (self.mount()?, image.canonicalize()?);
        let (upper, mut sender) =
            (mounted.btrfs.path(checkpoint).join(UPPER), Sender::new(output, "user."));
        sender.entry(Path::new("/"), &upper)?;
        let (upper, lower) = (Some(upper), Some(image.clone()));
        let mut pending = vec![Folder { path: "/".into(), upper, lower, is_moved: false }];
        while let Some(folder) = pending.pop() {
            let subfolders = folder.send(&image, &mut sender);
            pending
                .extend(subfolders.with_context(|| format!("in {:.200}", folder.path.display()))?);
        }
        sender.finish()
    }
}

impl Folder {
    /// Sends its entries, and returns those that are folders.
    fn send(&self, image: &Path, sender: &mut Sender<impl Write>) -> Result<Vec<Self>> {
        let (mut names, mut subfolders) = (BTreeSet::new(), Vec::new());
        for part in self.upper.iter().chain(self.lower.iter().filter(|_| self.is_moved)) {
            for entry in fs::read_dir(part)? {
                names.insert(entry?.file_name());
            }
        }
        for name in names {
            let child = |part: &Option<PathBuf>| part.as_ref().map(|part| part.join(&name));
            let upper =
                child(&self.upper).filter(|it| !self.is_moved || it.symlink_metadata().is_ok());
            let (path, mut lower) = (self.path.join(&name), child(&self.lower));
            let Some(source) = upper.clone().or(lower.clone()) else { continue };
            if !file_changes::is_users(&path, &source) {
                continue;
            }
            if !source.symlink_metadata()?.is_dir() {
                sender.entry(&path, &source)?;
                continue;
            }
            let replacement = upper.as_ref().and_then(|upper| self.other_lower(upper, image));
            let is_moved = self.is_moved || replacement.is_some();
            if let Some(other) = replacement {
                sender.removal(&path)?;
                lower = other;
            }
            sender.entry(&path, &source)?;
            let is_in_image = |it: &PathBuf| {
                it.is_dir()
                    && it.canonicalize().is_ok_and(|real| real == *it)
                    && it.starts_with(image)
            };
            subfolders.push(Self { path, upper, lower: lower.filter(is_in_image), is_moved });
        }
        Ok(subfolders)
    }

    /// What shows through one of its subfolders, unless that is the image's of the same name.
    fn other_lower(&self, upper: &Path, image: &Path) -> Option<Option<PathBuf>> {
        if xattr(upper, "trusted.overlay.opaque").is_some_and(|value| value == b"y") {
            return Some(None);
        }
        let redirect = xattr(upper, "trusted.overlay.redirect")?;
        Some(match redirect.strip_prefix(b"/") {
            Some(absolute) => Some(image.join(OsStr::from_bytes(absolute))),
            None => self.lower.as_ref().map(|lower| lower.join(OsStr::from_bytes(&redirect))),
        })
    }
}
