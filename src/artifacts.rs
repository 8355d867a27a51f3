//! A store of immutable, reference-counted folders, such as images and checkpoints.
//!
//! Acquiring and dropping a reference touch no file. Only [`ArtifactStore::collect`] and
//! [`ArtifactStore::sweep`] remove anything, so a daemon that exits leaves everything for the next
//! one to acquire again.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub type ArtifactRef = Arc<Artifact>;

/// One folder in an [`ArtifactStore`]. It need not exist on the disk yet.
pub struct Artifact {
    pub name: String,
    pub path: PathBuf,
    released: Arc<Mutex<HashSet<String>>>,
}

impl Drop for Artifact {
    fn drop(&mut self) {
        self.released.lock().insert(std::mem::take(&mut self.name));
    }
}

#[derive(Clone)]
pub struct ArtifactStore {
    folder: Arc<Path>,
    referenced: Arc<Mutex<HashMap<String, Weak<Artifact>>>>,
    released: Arc<Mutex<HashSet<String>>>,
}

impl ArtifactStore {
    pub fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        // runsc refuses a path that passes through a symlink.
        let folder = folder.canonicalize()?.into();
        Ok(Self { folder, referenced: Arc::default(), released: Arc::default() })
    }

    pub fn path(&self) -> &Path {
        &self.folder
    }

    pub fn acquire(&self, name: &str) -> ArtifactRef {
        self.acquire_in(&mut self.referenced.lock(), name)
    }

    /// Acquires a new, random name.
    pub fn acquire_new(&self) -> ArtifactRef {
        self.acquire(&new_name())
    }

    /// Acquires `name`. If it does not exist, `write` fills a folder, which appears whole or not at
    /// all.
    pub fn install(
        &self,
        name: &str,
        write: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<ArtifactRef> {
        let artifact = self.acquire(name);
        if !artifact.path.exists() {
            let draft = self.acquire_new();
            fs::create_dir(&draft.path)?;
            write(&draft.path)?;
            sync(&draft.path)?;
            fs::rename(&draft.path, &artifact.path)?;
            File::open(&self.folder)?.sync_all()?;
        }
        Ok(artifact)
    }

    /// Removes the artifacts released since the last collection, except those that `keep` accepts.
    /// That is asked about each that has no reference, even if it has no folder.
    pub fn collect(&self, keep: impl Fn(&str) -> bool) -> io::Result<()> {
        let names = std::mem::take(&mut *self.released.lock());
        let removals: Vec<_> = names.iter().map(|name| self.remove(name, &keep)).collect();
        removals.into_iter().collect()
    }

    /// Like `collect`, for every unreferenced folder. All that is wanted must be acquired by now.
    pub fn sweep(&self, keep: impl Fn(&str) -> bool) -> io::Result<()> {
        self.release_all()?;
        self.collect(keep)
    }

    /// Has the next collection look at every folder.
    pub fn release_all(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.folder)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            self.released.lock().insert(name);
        }
        Ok(())
    }

    fn remove(&self, name: &str, keep: impl Fn(&str) -> bool) -> io::Result<()> {
        let mut referenced = self.referenced.lock();
        if referenced.get(name).is_some_and(|artifact| artifact.strong_count() > 0) {
            return Ok(());
        }
        referenced.remove(name);
        let path = self.folder.join(name);
        if name.is_empty() || keep(name) || !path.exists() {
            return Ok(());
        }
        // Under another name, a half-removed folder is never taken for a whole one.
        let trash = self.acquire_in(&mut referenced, &new_name());
        match fs::rename(&path, &trash.path) {
            Ok(()) => drop(referenced),
            // Even a rename can need space, and removing is how space is got back.
            Err(error) if error.kind() == ErrorKind::StorageFull => {
                return fs::remove_dir_all(path);
            }
            Err(error) => return Err(error),
        }
        fs::remove_dir_all(&trash.path)
    }

    fn acquire_in(
        &self,
        referenced: &mut HashMap<String, Weak<Artifact>>,
        name: &str,
    ) -> ArtifactRef {
        referenced.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (path, released) = (self.folder.join(name), self.released.clone());
            let artifact = Arc::new(Artifact { name: name.into(), path, released });
            referenced.insert(name.into(), Arc::downgrade(&artifact));
            artifact
        })
    }
}

/// Syncs a folder, its contents and its entry in its parent.
pub fn sync(folder: &Path) -> io::Result<()> {
    for entry in walkdir::WalkDir::new(folder) {
        let entry = entry?;
        if entry.file_type().is_file() || entry.file_type().is_dir() {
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

    fn names(store: &ArtifactStore) -> Vec<String> {
        let entries = fs::read_dir(store.path()).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    #[test]
    fn an_artifact_is_removed_with_its_last_reference() {
        let folder = tempfile::tempdir().unwrap();
        let store = ArtifactStore::open(folder.path()).unwrap();
        let first = store.install("a", |draft| fs::write(draft.join("f"), "1")).unwrap();
        let second = store.install("a", |_| panic!("it is there already")).unwrap();
        drop(first);
        store.sweep(|_| false).unwrap();
        assert_eq!(names(&store), ["a"]);

        drop(second);
        let again = store.acquire("a");
        store.collect(|_| false).unwrap();
        assert_eq!(fs::read(again.path.join("f")).unwrap(), b"1");
        drop(again);
        store.collect(|_| false).unwrap();
        assert_eq!(names(&store), [""; 0]);
    }

    #[test]
    fn a_failed_install_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let store = ArtifactStore::open(folder.path()).unwrap();
        let write = |draft: &Path| fs::write(draft.join("f"), "1").and(Err(io::Error::other("no")));
        assert!(store.install("a", write).is_err());
        store.collect(|_| false).unwrap();
        assert_eq!(names(&store), [""; 0]);
    }
}
