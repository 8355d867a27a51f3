//! Keeps folders of files, with each chunk stored once. Every method blocks.
//!
//! The order of the writes makes a crash or a full disk harmless. A pack is durable before the
//! index names its chunks, and the index has durably let go of a chunk before it leaves its pack.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use super::StoredFile;
use super::index::Index;
use super::pack::{self, PackReader};
use super::put::KnownGood;

/// How many chunks are looked up while others wait for the index.
const BATCH: usize = 1024;
/// Kept in a file for when the disk is full, since the index needs space to let go of chunks.
const RESERVE_BYTES: u64 = 8 << 20;

pub struct ChunkStore {
    pub(super) packs: PathBuf,
    reserve: PathBuf,
    /// Reading never waits for a transaction.
    pub(super) reader: Mutex<Index>,
    pub(super) writer: Mutex<Index>,
    /// The packs that the index may not know of yet.
    pub(super) being_written: Mutex<HashSet<i64>>,
    pub(super) known_good: Mutex<KnownGood>,
}

impl ChunkStore {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let [packs, index, reserve] = ["packs", "index.db", "reserve"].map(|it| folder.join(it));
        fs::create_dir_all(&packs)?;
        let is_new = !index.exists();
        // With an empty index, every pack would be swept away.
        if is_new && packs.read_dir()?.next().is_some() {
            let remedy = "put it back, or remove the folder to give up the packed checkpoints";
            return Err(io::Error::other(format!("its index.db is missing; {remedy}")));
        }
        let (writer, reader) = (Index::open(&index)?.into(), Index::open(&index)?.into());
        if is_new {
            crate::artifacts::sync(folder)?;
        }
        let (being_written, known_good) = Default::default();
        Ok(Self { packs, reserve, reader, writer, being_written, known_good })
    }

    pub fn has(&self, name: &str) -> io::Result<bool> {
        self.reader.lock().has_folder(name)
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        self.reader.lock().folders()
    }

    /// In order.
    pub fn files_of(&self, name: &str) -> io::Result<Vec<String>> {
        self.reader.lock().files(name)
    }

    pub fn file(&self, name: &str, file: &str) -> io::Result<StoredFile<'_>> {
        let (ids, mut chunks) = (self.reader.lock().manifest(name, file)?, Vec::new());
        for batch in ids.chunks(BATCH) {
            self.reader.lock().transaction(|index| {
                batch.iter().try_for_each(|&id| index.chunk(id).map(|chunk| chunks.push(chunk)))
            })?;
        }
        Ok(StoredFile { store: self, chunks })
    }

    /// Removes a folder, if it is there. Its space comes back at the next [`Self::trim`].
    pub fn remove(&self, name: &str) -> io::Result<()> {
        if !self.has(name)? {
            return Ok(());
        }
        let remove = |index: &Index| {
            let mut ids = BTreeSet::new();
            for file in index.files(name)? {
                match index.manifest(name, &file) {
                    // Its chunks stay, which harms nothing.
                    Err(error) if error.kind() == ErrorKind::InvalidData => {}
                    manifest => ids.extend(manifest?),
                }
            }
            ids.into_iter().try_for_each(|id| index.drop_reference(id))?;
            index.remove_manifests(name)
        };
        let mut writer = self.writer.lock();
        writer.transaction(remove).or_else(|error| match error.kind() {
            ErrorKind::StorageFull if fs::remove_file(&self.reserve).is_ok() => {
                writer.transaction(remove)
            }
            _ => Err(error),
        })
    }

    pub(super) fn take_reserve(&self) -> io::Result<()> {
        let file = File::options().append(true).create(true).open(&self.reserve)?;
        if file.metadata()?.len() < RESERVE_BYTES {
            fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES)?;
        }
        Ok(())
    }

    pub fn has_known_damage(&self, name: &str) -> io::Result<bool> {
        let index = self.reader.lock();
        index.damaged().map(|bad| !bad.is_empty() && !index.is_free_of(name, &bad))
    }

    /// Frees the space of the chunks that have gone.
    pub fn trim(&self) -> io::Result<()> {
        let packs = self.reader.lock().packs_with_dead()?;
        for batch in packs.chunks(64) {
            self.writer.lock().transaction(|index| {
                batch.iter().try_for_each(|&id| {
                    let path = pack::path(&self.packs, id);
                    pack::trim(&path, &index.live_in(id)?, &index.dead_in(id)?)?;
                    index.forget_dead_in(id)
                })
            })?;
        }
        Ok(())
    }

    /// Removes the packs that a crash has left unfinished.
    pub fn sweep(&self) -> io::Result<()> {
        for id in pack::list(&self.packs)? {
            let is_being_written = self.being_written.lock().contains(&id);
            if !is_being_written && !self.reader.lock().has_pack(id)? {
                pack::trim(&pack::path(&self.packs, id), &[], &[])?;
            }
        }
        Ok(())
    }

    /// Reads every chunk, while `go_on` says so. Returns their number, and the folders that cannot
    /// be read whole.
    pub fn verify(&self, go_on: impl Fn() -> bool) -> io::Result<(u64, Vec<String>)> {
        let (mut reader, mut count, mut last) = (PackReader::new(&self.packs)?, 0, 0);
        let were_bad = self.reader.lock().damaged()?;
        while go_on() {
            let chunks = self.reader.lock().chunks_after(last, BATCH as u32)?;
            let Some(end) = chunks.last() else { break };
            (count, last) = (count + chunks.len() as u64, end.id);
            for chunk in &chunks {
                let is_damaged = !reader.is_whole(&chunk.hash, chunk.extent)?;
                if is_damaged != were_bad.contains(&chunk.id) {
                    self.writer.lock().set_damaged(chunk, is_damaged)?;
                }
            }
        }
        let mut names = self.names()?;
        let bad = self.reader.lock().damaged()?;
        names.retain(|name| !self.reader.lock().is_free_of(name, &bad));
        Ok((count, names))
    }
}
