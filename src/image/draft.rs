//! A new layer, which is written as if into the merged tree of the layers below it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use tempfile::TempDir;

use super::root::{Entry, Root};
use super::{Error, Layer, Result};
use crate::file_changes::Attributes;
use crate::layers::{Node, View};

const MAX_ENTRIES: u64 = 2_000_000;
/// What an entry counts as at least, so that empty ones cannot fill the disk.
const MIN_ENTRY_BYTES: u64 = 1024;
/// Removing a tree takes stack and a descriptor for each level.
const MAX_DEPTH: usize = 128;

#[derive(Debug, thiserror::Error)]
#[error("the image nests folders more than {MAX_DEPTH} deep; flatten it")]
struct TooDeep;

pub enum Content<'a> {
    Removed,
    Folder,
    /// Its size, and what writes it.
    File(u64, &'a mut dyn FnMut(File) -> Result<()>),
    Symlink(&'a Path),
    /// To this path in the merged tree.
    HardLink(&'a Path),
}

/// It is removed when it is dropped, unless the store has installed it.
pub struct Draft {
    pub(super) folder: TempDir,
    pub(super) parent: Option<Layer>,
    /// This layer, and those below it.
    pub view: View,
    /// The bytes in its own files.
    pub size: u64,
    pub entries: u64,
    pub(super) max_bytes: u64,
    root: Root,
    /// The parent of the last entry, as it was given and as it really is.
    last_folder: Option<(PathBuf, PathBuf)>,
}

impl Draft {
    pub(super) fn new(folder: TempDir, parent: Option<&Layer>, max_bytes: u64) -> Result<Self> {
        let top = folder.path().join(super::ROOTFS);
        fs::create_dir(&top)?;
        let mut view = parent.map(Layer::view).transpose()?.unwrap_or_default();
        let below = view.root()?.as_ref().map(Attributes::of_node);
        let root = Root::open(&top)?;
        root.entry(Path::new("/"))?.set(&below.unwrap_or(Attributes::new(0o755)))?;
        view.layers.insert(0, top);
        let parent = parent.cloned();
        Ok(Self { folder, parent, view, size: 0, entries: 0, max_bytes, root, last_folder: None })
    }

    /// Counts one entry against the limits.
    pub fn count(&mut self, bytes: u64) -> Result<()> {
        self.size = self.size.saturating_add(bytes.max(MIN_ENTRY_BYTES));
        self.entries += 1;
        if self.size > self.max_bytes {
            return Err(Error::NoRoom);
        }
        if self.entries > MAX_ENTRIES {
            let message = format!("a layer has more than {MAX_ENTRIES} files; make it smaller");
            return Err(Error::TooLarge(message));
        }
        Ok(())
    }

    /// Takes the place of what is at `path`, but a folder stays with what is in it. Missing
    /// parents are made.
    pub fn put(&mut self, path: &Path, content: Content, attributes: &Attributes) -> Result<()> {
        self.count(if let Content::File(size, _) = content { size } else { 0 })?;
        let failed = |error| explain(path, error);
        let entry = match content {
            Content::Removed => return self.remove(path).map_err(failed),
            Content::HardLink(original) => return self.link(path, original).map_err(failed),
            Content::Folder => self.put_folder(path).map_err(failed)?,
            Content::File(_, write) => {
                let entry = self.entry(path).map_err(failed)?;
                write(entry.create_file().map_err(failed)?)?;
                entry
            }
            Content::Symlink(target) => {
                let entry = self.entry(path).map_err(failed)?;
                entry.create_symlink(target).map_err(failed)?;
                entry
            }
        };
        entry.set(attributes).map_err(failed)
    }

    pub fn put_bytes(&mut self, path: &Path, bytes: &[u8], attributes: &Attributes) -> Result<()> {
        let mut write = |mut file: File| Ok(io::Write::write_all(&mut file, bytes)?);
        self.put(path, Content::File(bytes.len() as u64, &mut write), attributes)
    }

    /// Makes the folder that `path` leads to, and its parents, where they are missing. Returns its
    /// real path.
    pub fn ensure_folder(&mut self, path: &Path, new: &Attributes) -> Result<PathBuf> {
        self.copy_up(path, new).map_err(|error| explain(path, error))
    }

    /// Copies an entry of another tree, with all that is below it. A folder's own attributes are
    /// copied too, unless `path` is one already.
    pub fn copy(
        &mut self,
        from: &Node,
        path: &Path,
        adjust: impl Fn(&mut Attributes),
    ) -> Result<()> {
        let mut copied = HashMap::<(u64, u64), PathBuf>::new();
        for node in from.tree() {
            let node = node?;
            let below = node.path.strip_prefix(&from.path).unwrap_or(Path::new(""));
            let (mut path, mut attributes) = (path.join(below), Attributes::of_node(&node));
            adjust(&mut attributes);
            if node.meta.is_dir() {
                // A link to a folder stays, as `/lib` must.
                let existing = self.view.find(&path).ok().flatten().filter(|it| it.meta.is_dir());
                match existing {
                    Some(_) if node.path == from.path => continue,
                    Some(folder) => path = folder.path,
                    None => {}
                }
                self.put(&path, Content::Folder, &attributes)?;
            } else if node.meta.is_symlink() {
                self.put(&path, Content::Symlink(&fs::read_link(node.source())?), &attributes)?;
            } else if let Some(first) = copied.get(&(node.meta.dev(), node.meta.ino())) {
                self.put(&path, Content::HardLink(first), &attributes)?;
            } else {
                let mut write =
                    |mut file| Ok(io::copy(&mut File::open(node.source())?, &mut file).map(drop)?);
                self.put(&path, Content::File(node.meta.len(), &mut write), &attributes)?;
                if node.meta.nlink() > 1 {
                    copied.insert((node.meta.dev(), node.meta.ino()), path);
                }
            }
        }
        Ok(())
    }

    /// Like `copy`, but files are shared and not copied. A guest then sees that they have other
    /// links, which programs such as gzip refuse, so this is not for an image's own files.
    pub fn share(&mut self, from: &Node, path: &Path) -> Result<()> {
        for node in from.tree() {
            let node = node?;
            let path = path.join(node.path.strip_prefix(&from.path).unwrap_or(Path::new("")));
            if node.meta.is_dir() {
                self.put(&path, Content::Folder, &Attributes::of_node(&node))?;
            } else {
                self.count(node.meta.len())?;
                self.entry(&path)?.create_hard_link(node.source())?;
            }
        }
        Ok(())
    }

    /// The entry in this layer, below parents that are there too.
    fn entry(&mut self, path: &Path) -> io::Result<Entry> {
        let real = self.locate(path)?;
        self.root.entry(&real)
    }

    fn locate(&mut self, path: &Path) -> io::Result<PathBuf> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            return if path.ends_with("..") { Err(Errno::ENOENT.into()) } else { Ok("/".into()) };
        };
        let real = match self.last_folder.take().filter(|(given, _)| given == parent) {
            Some((_, real)) => real,
            None => self.copy_up(parent, &Attributes::new(0o755))?,
        };
        Ok(self.last_folder.insert((parent.into(), real)).1.join(name))
    }

    fn copy_up(&mut self, path: &Path, new: &Attributes) -> io::Result<PathBuf> {
        let real = self.view.resolve(path)?;
        check_depth(&real)?;
        let mut folder = self.view.root()?.ok_or(Errno::ENOENT)?;
        for name in real.iter().skip(1) {
            let path = folder.path.join(name);
            match folder.child(name)? {
                Some(node) if !node.meta.is_dir() => return Err(Errno::ENOTDIR.into()),
                Some(node) if self.is_own(&node) => {
                    folder = node;
                    continue;
                }
                Some(node) => self.create_folder(&path, true)?.set(&Attributes::of_node(&node))?,
                None => self.create_folder(&path, false)?.set(new)?,
            }
            self.count(0).map_err(io::Error::other)?;
            folder = folder.child(name)?.ok_or(Errno::ENOENT)?;
        }
        Ok(real)
    }

    fn put_folder(&mut self, path: &Path) -> io::Result<Entry> {
        let real = self.locate(path)?;
        check_depth(&real)?;
        match self.view.find_no_follow(&real)?.filter(|node| node.meta.is_dir()) {
            Some(node) if self.is_own(&node) => self.root.entry(&real),
            existing => self.create_folder(&real, existing.is_some()),
        }
    }

    /// Unless it `is_merged`, it hides what a lower folder of the same path has.
    fn create_folder(&mut self, real: &Path, is_merged: bool) -> io::Result<Entry> {
        let entry = self.root.entry(real)?;
        entry.create_folder()?;
        if !is_merged && self.parent.is_some() {
            for hidden in self.view.find(real)?.ok_or(Errno::ENOENT)?.children()? {
                self.count(0).map_err(io::Error::other)?;
                self.root.entry(&hidden.path)?.create_whiteout()?;
            }
        }
        Ok(entry)
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        if self.view.find_no_follow(path)?.is_none() {
            return Ok(());
        }
        let real = self.locate(path)?;
        let entry = self.root.entry(&real)?;
        entry.remove()?;
        self.view.find_no_follow(&real)?.map_or(Ok(()), |_| entry.create_whiteout())
    }

    fn link(&mut self, path: &Path, original: &Path) -> io::Result<()> {
        let node = self.view.find_no_follow(original)?.ok_or(Errno::ENOENT)?;
        if node.meta.is_dir() {
            return Err(Errno::EISDIR.into());
        }
        // The lower layer's file must not change, not even in its count of links.
        if !self.is_own(&node) {
            self.copy(&node, &node.path, |_| {}).map_err(io::Error::other)?;
        }
        let own = self.view.find_no_follow(&node.path)?.ok_or(Errno::ENOENT)?;
        self.entry(path)?.create_hard_link(own.source())
    }

    fn is_own(&self, node: &Node) -> bool {
        node.source().starts_with(&self.view.layers[0])
    }
}

fn check_depth(real: &Path) -> io::Result<()> {
    match real.components().count() > MAX_DEPTH + 1 {
        true => Err(io::Error::other(TooDeep)),
        false => Ok(()),
    }
}

/// Keeps a fault of the input apart from one of the disk.
pub(super) fn explain(path: &Path, error: io::Error) -> Error {
    let error = match error.downcast::<Error>() {
        Ok(error) => return error,
        Err(error) => error,
    };
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::Io(error),
        ErrorKind::Unsupported => Error::Invalid(error.to_string()),
        _ if error.get_ref().is_some_and(|it| it.is::<TooDeep>()) => {
            Error::TooLarge(error.to_string())
        }
        _ => {
            let path = format!("{:.300}", path.to_string_lossy());
            Error::Invalid(format!("cannot write {path:?}: {error}; check what stands in its way"))
        }
    }
}
