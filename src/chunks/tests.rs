use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::ChunkStore;
use crate::util::testing::seeded;

struct Fixture {
    folder: tempfile::TempDir,
    store: ChunkStore,
}

impl Fixture {
    fn new() -> Self {
        // Without a disk, syncing costs nothing.
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        Self { store: ChunkStore::open(&folder.path().join("store")).unwrap(), folder }
    }

    fn put(&self, name: &str, data: &[u8], max_bytes: u64) -> std::io::Result<()> {
        let source = tempfile::tempdir_in(&self.folder).unwrap();
        fs::write(source.path().join("f"), data).and(fs::write(source.path().join("empty"), ""))?;
        self.store.put(name, source.path(), max_bytes, &|| true)
    }

    fn get(&self, name: &str) -> std::io::Result<Vec<u8>> {
        let path = self.folder.path().join("unpacked");
        self.store.file(name, "f")?.unpack(&File::create(&path)?)?;
        fs::read(path)
    }

    fn packs(&self) -> Vec<PathBuf> {
        fs::read_dir(&self.store.packs).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    fn used(&self) -> u64 {
        self.packs().iter().map(|pack| pack.metadata().unwrap().blocks() * 512).sum()
    }
}

/// 64 KiB for each seed, which are zeros for the seed 0.
fn data(seeds: &[u8]) -> Vec<u8> {
    let mut data = vec![0; seeds.len() << 16];
    for (part, &seed) in data.chunks_mut(1 << 16).zip(seeds).filter(|(_, seed)| **seed > 0) {
        StdRng::seed_from_u64(seed.into()).fill_bytes(part);
    }
    data
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, ..seeded() })]

    #[test]
    fn whatever_comes_and_goes_the_rest_is_whole_and_nothing_stays(
        steps in prop::collection::vec((0..4u8, prop::collection::vec(0..4u8, 0..4), any::<bool>()), 1..12)
    ) {
        let (it, mut stored) = (Fixture::new(), BTreeMap::new());
        for (name, seeds, is_full) in steps {
            let name = name.to_string();
            if stored.remove(&name).is_some() {
                it.store.remove(&name).unwrap();
            } else if it.put(&name, &data(&seeds), if is_full { 70_000 } else { u64::MAX }).is_ok() {
                stored.insert(name, data(&seeds));
            }
            it.store.trim().and(it.store.sweep()).unwrap();
            prop_assert!(it.store.names().unwrap().iter().eq(stored.keys()));
            prop_assert!(stored.iter().all(|(name, data)| it.get(name).unwrap() == *data));
        }
        stored.keys().for_each(|name| it.store.remove(name).unwrap());
        it.store.trim().unwrap();
        prop_assert!(it.packs().is_empty());
    }
}

#[test]
fn what_only_one_folder_had_leaves_a_pack_that_others_still_use() {
    let (it, shared) = (Fixture::new(), [1, 2, 3, 4, 5, 6, 7, 8]);
    let secret = data(&[11, 12, 13, 14, 15, 16, 17, 18]);
    it.put("first", &[&secret[..], &data(&shared)].concat(), u64::MAX).unwrap();
    it.put("second", &data(&shared), u64::MAX).unwrap();
    assert!(it.used() < 1200 << 10);
    it.store.remove("first").and(it.store.trim()).unwrap();
    assert!(it.used() < 560 << 10);
    let left: Vec<u8> = it.packs().iter().flat_map(|pack| fs::read(pack).unwrap()).collect();
    assert!(secret.chunks(4096).all(|page| memchr::memmem::find(&left, &page[..64]).is_none()));
    assert!(it.get("second").unwrap() == data(&shared));
}

#[test]
fn a_damaged_chunk_is_found_is_shared_no_further_and_is_mended_by_a_good_copy() {
    let it = Fixture::new();
    it.put("harmed", &data(&[1, 2]), u64::MAX).unwrap();
    let pack = File::options().write(true).open(&it.packs()[0]).unwrap();
    it.put("whole", &data(&[3]), u64::MAX).unwrap();
    pack.write_all_at(b"rot", 70_000).unwrap();
    assert_eq!(it.store.verify(|| true).unwrap().1, ["harmed"]);
    assert_eq!(it.get("harmed").unwrap_err().kind(), ErrorKind::InvalidData);

    it.put("copy", &data(&[1, 2]), u64::MAX).and(it.store.trim()).unwrap();
    assert!(it.get("harmed").unwrap() == data(&[1, 2]));
    assert_eq!(it.store.verify(|| true).unwrap().1, [""; 0]);
}

#[test]
fn damage_that_nobody_has_seen_does_not_spread_and_a_lost_index_removes_nothing() {
    let mut it = Fixture::new();
    let folder = it.folder.path().join("store");
    it.put("old", &data(&[1, 2]), u64::MAX).unwrap();
    File::options().write(true).open(&it.packs()[0]).unwrap().write_all_at(b"rot", 70_000).unwrap();
    it.store = ChunkStore::open(&folder).unwrap();
    it.put("new", &data(&[1, 2]), u64::MAX).unwrap();
    assert!(it.get("new").unwrap() == data(&[1, 2]));

    fs::remove_file(folder.join("index.db")).unwrap();
    assert!(
        ChunkStore::open(&folder).is_err_and(|error| error.to_string().contains("put it back"))
    );
}

#[test]
fn folders_that_come_and_go_at_once_never_lose_a_shared_chunk() {
    let it = Fixture::new();
    std::thread::scope(|scope| {
        for name in ["a", "b", "c"] {
            let it = &it;
            scope.spawn(move || {
                for _ in 0..30 {
                    it.put(name, &data(&[1, 2]), u64::MAX).unwrap();
                    assert!(it.store.file(name, "f").unwrap().read_all().unwrap() == data(&[1, 2]));
                    it.store.remove(name).and(it.store.trim()).and(it.store.sweep()).unwrap();
                }
            });
        }
    });
    assert!(it.packs().is_empty());
}
