//! The host's folders that a caller has been given: by `--share`, or by the operator's settings.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use super::{Access, Grant};
use crate::engine::{Code, Error, Result};
use crate::util::folder::{self, Found, Next};
use crate::wire::{Entry, FileKind, Listing};

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Share {
    pub folder: PathBuf,
    pub access: Access,
}

impl TryFrom<String> for Share {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let (folder, access) = match text.strip_suffix(":rw") {
            Some(folder) => (folder, Access::ReadWrite),
            None => (text.strip_suffix(":ro").unwrap_or(&text), Access::ReadOnly),
        };
        let share = Self { folder: folder.into(), access };
        Some(share).filter(|it| it.folder.is_absolute()).ok_or("write an absolute path")
    }
}

/// Every method but `describe` may block.
#[derive(Clone, Default)]
pub struct Shares {
    shares: Arc<[Share]>,
    is_for_service: bool,
}

impl Shares {
    /// The service sees the host's folders only by way of another process.
    pub fn new(shares: Vec<Share>, is_for_service: bool) -> Self {
        let mut resolved = Self { shares: Arc::default(), is_for_service };
        // A folder's links are followed once, before any guest could have made one.
        let resolve = |Share { folder, access }: Share| {
            let real = resolved.resolve(&std::path::absolute(&folder).unwrap_or(folder.clone()));
            let missing = |_| tracing::warn!("the shared folder {folder:?} does not exist");
            Share { folder: real.map_err(missing).unwrap_or(folder), access }
        };
        let shares = shares.into_iter().map(resolve).collect();
        resolved.shares = shares;
        resolved
    }

    /// For a model. None if there are none.
    pub fn describe(&self) -> Option<String> {
        let describe = |Share { folder, access }: &Share| {
            let mode = if *access == Access::ReadOnly { "read-only" } else { "writable" };
            format!("{folder:?} ({mode})")
        };
        let all: Vec<_> = self.shares.iter().map(describe).collect();
        (!all.is_empty()).then(|| all.join(", "))
    }

    /// Resolves links first, and says nothing of whether a path outside the shares exists.
    pub fn grant(&self, path: &Path) -> Result<Grant> {
        let nearest = path.ancestors().filter(|_| path.is_absolute());
        let nearest = nearest.into_iter().find_map(|it| self.resolve(it).ok()).unwrap_or_default();
        self.access_to(&nearest).ok_or_else(|| self.not_shared(path))?;
        let real = self.resolve(path).map_err(|error| Self::unreadable(path, &error))?;
        let access = self.access_to(&real).ok_or_else(|| self.not_shared(path))?;
        Ok(Grant { path: real, access })
    }

    pub fn list(&self, path: &Path, depth: u32, limit: usize) -> Result<Listing> {
        let url =
            |path: &Path| url::Url::from_file_path(path).map(String::from).unwrap_or_default();
        let mut listing =
            Listing { path: url(path), kind: None, entries: Vec::new(), truncated: false };
        let real = match self.grant(path) {
            Err(error) if error.code == Code::NotFound => return Ok(listing),
            grant => grant?.path,
        };
        let mut list = || {
            let top = Found::at(self.root()?, real.clone())?;
            listing.kind = Some(FileKind::of(&top.meta));
            if !top.meta.is_dir() {
                listing.entries.push(Entry { path: url(path), ..Entry::of(path, &top.meta) });
                return Ok(());
            }
            let visit = |found: &Found| {
                listing.truncated = listing.entries.len() == limit;
                if listing.truncated {
                    return Ok(Next::Stop);
                }
                let path = path.join(&found.path);
                listing.entries.push(Entry { path: url(&path), ..Entry::of(&path, &found.meta) });
                Ok(if found.path.iter().count() < depth as usize {
                    Next::Enter
                } else {
                    Next::Skip
                })
            };
            let unreadable = |at: &Path, error| if at == "" { Err(error) } else { Ok(()) };
            folder::walk(&folder::entry(self.root()?, &real)?, visit, unreadable)
        };
        list().map_err(|error| Self::unreadable(path, &error))?;
        listing.entries.sort_by(|a, b| Path::new(&a.path).cmp(Path::new(&b.path)));
        Ok(listing)
    }

    pub(super) fn covers(&self, path: &Path, wanted: Access) -> bool {
        self.access_to(path).is_some_and(|access| access >= wanted)
    }

    /// The innermost share decides.
    fn access_to(&self, real: &Path) -> Option<Access> {
        let around = self.shares.iter().filter(|share| real.starts_with(&share.folder));
        let innermost = around.max_by_key(|share| share.folder.as_os_str().len())?;
        // Through a writable mount, a guest could change a folder inside that is shared read-only.
        let mut inside =
            self.shares.iter().filter(|it| it.folder != real && it.folder.starts_with(real));
        let has_read_only = inside.any(|share| share.access == Access::ReadOnly);
        Some(if has_read_only { Access::ReadOnly } else { innermost.access })
    }

    fn root(&self) -> io::Result<File> {
        File::open(if self.is_for_service { "/proc/1/root" } else { "/" })
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        fs::read_link(folder::path_of(&folder::follow(self.root()?, path)?))
    }

    fn not_shared(&self, path: &Path) -> Error {
        let shared = self.describe().unwrap_or("there are none".into());
        Code::Forbidden.because(format!(
            "{path:?} is not an absolute path under a shared folder ({shared}); the user can start \
             cryobox with --share DIR, or list it for a token under [shares] in the settings"
        ))
    }

    /// For an error of the host's file system.
    pub fn unreadable(path: &Path, error: &io::Error) -> Error {
        let code = match error.kind() {
            io::ErrorKind::NotFound => Code::NotFound,
            io::ErrorKind::PermissionDenied => Code::Forbidden,
            _ => Code::InvalidArgument,
        };
        code.because(format!(
            "cannot read {path:?} on the host: {error}; check the path and its permissions"
        ))
    }
}
