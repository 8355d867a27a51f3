//! Removes the layers that nothing needs.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs;
use std::sync::atomic::Ordering;

use super::{ImageStore, Manifest, Result};

/// The layers that have a name or something on top of them, as of a count of the store's changes.
#[derive(Default)]
pub struct Retained {
    changes: u64,
    ids: HashSet<String>,
}

impl ImageStore {
    /// Removes the layers that have just lost their last name or user, and then those that only
    /// they needed.
    pub fn collect(&self) -> Result<()> {
        loop {
            let parents = RefCell::new(Vec::new());
            let collected = self.roots.collect(|id| {
                let is_retained = self.is_retained(id);
                if !is_retained {
                    self.languages.lock().remove(id);
                    let manifest = Manifest::read(&self.roots.path().join(id));
                    parents.borrow_mut().extend(manifest.ok().and_then(|it| it.parent));
                }
                is_retained
            });
            if parents.borrow().is_empty() {
                return Ok(collected?);
            }
            self.changes.fetch_add(1, Ordering::SeqCst);
            parents.into_inner().iter().for_each(|id| drop(self.acquire(id)));
            collected?;
        }
    }

    /// The same for all layers. Every image in use must have been acquired by now.
    pub fn sweep(&self) -> Result<()> {
        self.roots.release_all()?;
        self.collect()
    }

    /// Whoever names a layer or builds on it has a reference until `changes` has risen. So the
    /// answer holds for a layer that has none. It is true after an error, which so removes nothing.
    fn is_retained(&self, id: &str) -> bool {
        let (mut retained, changes) = (self.retained.lock(), self.changes.load(Ordering::SeqCst));
        if retained.changes != changes {
            let Ok(ids) = self.find_retained() else { return true };
            *retained = Retained { changes, ids };
        }
        retained.ids.contains(id)
    }

    fn find_retained(&self) -> Result<HashSet<String>> {
        let mut ids = self.linked()?;
        for entry in fs::read_dir(self.roots.path())? {
            match Manifest::read(&entry?.path()) {
                // It is being removed.
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                manifest => ids.extend(manifest?.parent),
            }
        }
        Ok(ids)
    }
}
