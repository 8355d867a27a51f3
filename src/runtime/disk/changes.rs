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
use crate::file_changes::{self, HOST_XATTRS, Sender, xattr};
use crate::layers::{Node, View};
use crate::wire::Envs;

/// A folder of the guest's, and its parts on the host.
struct Folder {
    path: PathBuf,
    upper: Option<PathBuf>,
    lower: Option<Node>,
    /// The image has something else at this path, so all of `lower` must be sent too.
    is_moved: bool,
}

impl DiskPool {
    /// Blocks, as does the next.
    pub fn envs_of(&self, checkpoint: &str) -> Result<Envs> {
        subvolume::read_envs(&self.mount()?.btrfs.path(checkpoint))
    }

    pub fn send_changes(&self, checkpoint: &str, image: &View, output: impl Write) -> Result<()> {
        let mounted = self.mount()?;
        let upper = mounted.btrfs.path(checkpoint).join(UPPER);
        let mut sender = Sender::new(output, HOST_XATTRS);
        sender.entry(Path::new("/"), &upper)?;
        let (upper, lower) = (Some(upper), image.root()?);
        let mut pending = vec![Folder { path: "/".into(), upper, lower, is_moved: false }];
        while let Some(folder) = pending.pop() {
            let subfolders = folder.send(image, &mut sender);
            pending
                .extend(subfolders.with_context(|| format!("in {:.200}", folder.path.display()))?);
        }
        sender.finish()
    }
}

impl Folder {
    /// Sends its entries, and returns those that are folders.
    fn send(&self, image: &View, sender: &mut Sender<impl Write>) -> Result<Vec<Self>> {
        let (mut names, mut subfolders) = (BTreeSet::new(), Vec::new());
        for entry in self.upper.as_ref().map(fs::read_dir).transpose()?.into_iter().flatten() {
            names.insert(entry?.file_name());
        }
        if let Some(lower) = self.lower.as_ref().filter(|_| self.is_moved) {
            names.extend(lower.children()?.iter().map(|node| node.name().to_owned()));
        }
        for name in names {
            let upper = self.upper.as_ref().map(|upper| upper.join(&name));
            let upper = upper.filter(|it| !self.is_moved || it.symlink_metadata().is_ok());
            let (path, mut lower) = (self.path.join(&name), self.lower_child(&name));
            let in_image = || Some(lower.as_ref()?.source().to_owned());
            let Some(source) = upper.clone().or_else(in_image) else { continue };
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
            subfolders.push(Self { path, upper, lower, is_moved });
        }
        Ok(subfolders)
    }

    fn lower_child(&self, name: &OsStr) -> Option<Node> {
        self.lower.as_ref()?.child(name).ok()?
    }

    /// What shows through one of its subfolders, unless that is the image's of the same name.
    fn other_lower(&self, upper: &Path, image: &View) -> Option<Option<Node>> {
        if xattr(upper, "trusted.overlay.opaque").is_some_and(|value| value == b"y") {
            return Some(None);
        }
        let redirect = xattr(upper, "trusted.overlay.redirect")?;
        let target = Path::new(OsStr::from_bytes(&redirect));
        Some(match target.is_absolute() {
            true => image.find_no_follow(target).ok().flatten(),
            false => target.file_name().and_then(|name| self.lower_child(name)),
        })
    }
}
