//! A folder of things that never change, each kept for as long as something holds it.
//!
//! Holding and letting go touch no file. Only [`Shelf::collect`] and [`Shelf::sweep`] remove
//! anything, so a daemon that exits leaves everything for the next one to hold again.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use crate::locked::Locked;

pub type Hold = Arc<Item>;

/// A folder on a shelf. It need not exist.
pub struct Item {
    pub name: String,
    pub path: PathBuf,
    released: Arc<Mutex<HashSet<String>>>,
}

impl Drop for Item {
    fn drop(&mut self) {
        self.released.locked().insert(std::mem::take(&mut self.name));
    }
}

#[derive(Clone)]
pub struct Shelf {
    folder: Arc<Path>,
    held: Arc<Mutex<HashMap<String, Weak<Item>>>>,
    released: Arc<Mutex<HashSet<String>>>,
}

impl Shelf {
    pub fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        // runsc refuses a path that passes through a link.
        let folder = folder.canonicalize()?.into();
        Ok(Self { folder, held: Arc::default(), released: Arc::default() })
    }

    pub fn path(&self) -> &Path {
        &self.folder
    }

    pub fn hold(&self, name: &str) -> Hold {
        self.hold_in(&mut self.held.locked(), name)
    }

    /// Holds a name that nothing has.
    pub fn hold_new(&self) -> Hold {
        self.hold(&new_name())
    }

    /// Holds `name`. If it is not there, `write` fills a folder, which appears whole or not at all.
    pub fn install(
        &self,
        name: &str,
        write: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<Hold> {
        let item = self.hold(name);
        if !item.path.exists() {
            let draft = self.hold_new();
            fs::create_dir(&draft.path)?;
            write(&draft.path)?;
            sync(&draft.path)?;
            fs::rename(&draft.path, &item.path)?;
            File::open(&self.folder)?.sync_all()?;
        }
        Ok(item)
    }

    /// Removes what has been let go since the last time, but for what `keep` says.
    pub fn collect(&self, keep: impl Fn(&str) -> bool) -> io::Result<()> {
        let names = std::mem::take(&mut *self.released.locked());
        let removals: Vec<_> = names.iter().map(|name| self.remove(name, &keep)).collect();
        removals.into_iter().collect()
    }

    /// Like `collect`, for all that nothing holds. Whatever is wanted must be held by now.
    pub fn sweep(&self, keep: impl Fn(&str) -> bool) -> io::Result<()> {
        for entry in fs::read_dir(&self.folder)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            self.released.locked().insert(name);
        }
        self.collect(keep)
    }

    fn remove(&self, name: &str, keep: impl Fn(&str) -> bool) -> io::Result<()> {
        let mut held = self.held.locked();
        if held.get(name).is_some_and(|item| item.strong_count() > 0) {
            return Ok(());
        }
        held.remove(name);
        let path = self.folder.join(name);
        if name.is_empty() || !path.exists() || keep(name) {
            return Ok(());
        }
        // Under another name, a half-removed folder is never taken for a whole one.
        let bin = self.hold_in(&mut held, &new_name());
        match fs::rename(&path, &bin.path) {
            Ok(()) => drop(held),
            // Even a rename can need space, and removing is how space is got back.
            Err(error) if error.kind() == ErrorKind::StorageFull => {
                return fs::remove_dir_all(path);
            }
            Err(error) => return Err(error),
        }
        fs::remove_dir_all(&bin.path)
    }

    fn hold_in(&self, held: &mut HashMap<String, Weak<Item>>, name: &str) -> Hold {
        held.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (path, released) = (self.folder.join(name), self.released.clone());
            let item = Arc::new(Item { name: name.into(), path, released });
            held.insert(name.into(), Arc::downgrade(&item));
            item
        })
    }
}

/// Puts a folder, all that is in it and its name safely on the disk.
pub fn sync(folder: &Path) -> io::Result<()> {
    for entry in walkdir::WalkDir::new(folder) {
        let entry = entry?;
        if !entry.path_is_symlink() {
            File::open(entry.path())?.sync_all()?;
        }
    }
    File::open(folder.join(".."))?.sync_all()
}

fn new_name() -> String {
    hex::encode(rand::random::<[u8; 10]>())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(shelf: &Shelf) -> Vec<String> {
        let entries = fs::read_dir(shelf.path()).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    #[test]
    fn an_item_goes_with_its_last_holder() {
        let folder = tempfile::tempdir().unwrap();
        let shelf = Shelf::open(folder.path()).unwrap();
        let first = shelf.install("a", |draft| fs::write(draft.join("f"), "1")).unwrap();
        let second = shelf.install("a", |_| panic!("it is there already")).unwrap();
        drop(first);
        shelf.sweep(|_| false).unwrap();
        assert_eq!(names(&shelf), ["a"]);

        drop(second);
        let again = shelf.hold("a");
        shelf.collect(|_| false).unwrap();
        assert_eq!(fs::read(again.path.join("f")).unwrap(), b"1");
        drop(again);
        shelf.collect(|_| false).unwrap();
        assert_eq!(names(&shelf), [""; 0]);
    }

    #[test]
    fn a_failed_install_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let shelf = Shelf::open(folder.path()).unwrap();
        let write = |draft: &Path| fs::write(draft.join("f"), "1").and(Err(io::Error::other("no")));
        assert!(shelf.install("a", write).is_err());
        shelf.collect(|_| false).unwrap();
        assert_eq!(names(&shelf), [""; 0]);
    }
}
