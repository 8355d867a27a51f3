//! A daemon's chunk store, as its index and its packs show it.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::{Daemon, eventually};

impl Daemon {
    /// Packed or not.
    pub fn checkpoints(&self) -> Vec<String> {
        let mut all = [self.stored("checkpoints"), self.packed()].concat();
        all.sort();
        all.dedup();
        all
    }

    pub fn packed(&self) -> Vec<String> {
        self.in_index("SELECT DISTINCT folder FROM manifests")
    }

    #[track_caller]
    pub fn await_packing(&self) {
        eventually("all is packed", || self.stored("checkpoints").is_empty());
    }

    pub fn packs(&self) -> Vec<PathBuf> {
        let folder = self.state.join("private/chunks/packs");
        self.stored("chunks/packs").iter().map(|name| folder.join(name)).collect()
    }

    /// What the packs take of the disk.
    pub fn packed_bytes(&self) -> u64 {
        self.packs().iter().flat_map(|pack| pack.metadata()).map(|it| it.blocks() * 512).sum()
    }

    pub(super) fn unused_packs(&self) -> Vec<String> {
        let used = self.in_index("SELECT DISTINCT format('%016x', pack) FROM chunks");
        self.stored("chunks/packs").into_iter().filter(|pack| !used.contains(pack)).collect()
    }

    fn in_index(&self, query: &str) -> Vec<String> {
        let path = self.state.join("private/chunks/index.db");
        if !path.exists() {
            return Vec::new();
        }
        let index = rusqlite::Connection::open(path).unwrap();
        let mut query = index.prepare(query).unwrap();
        query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    }
}
