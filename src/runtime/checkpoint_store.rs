//! Where checkpoints are kept: packed in the chunk store, unpacked in folders, or both.
//!
//! runsc writes and reads only whole files. So a checkpoint starts as a folder, and those that were
//! used last stay that way, within a budget. Once it is packed, its folder is only a cache: that is
//! never synced, and is made again whenever it is missing or wrong. Every method blocks.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::checkpoint::{self, CheckpointFiles, Damaged, SPEC, Unsealed};
use super::verified::Stamps;
use super::{HostDisk, ignore_missing};
use crate::artifacts::{self, Artifact, ArtifactRef, ArtifactStore};
use crate::chunks::ChunkStore;

/// A checkpoint that has not been used for this long is packed, whatever the budget.
const MAX_UNPACKED_AGE: Duration = Duration::from_secs(3600);
/// By default, unpacked checkpoints get one part in this many of the space that they could have.
const DEFAULT_SHARE: u64 = 10;
/// What packing leaves free on the disk, and what unpacking does, for which a caller waits.
const LEFT_BY_PACKING_MB: u64 = 256;
const LEFT_BY_UNPACKING_MB: u64 = 32;
/// The longer ago a folder was hashed, the likelier that somebody has read it anew from the disk.
const MAX_VERIFIED_AGE: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(30);

pub struct CheckpointStore {
    pub(super) folders: ArtifactStore,
    pub chunks: ChunkStore,
    disk: HostDisk,
    budget_mb: Option<u64>,
    slots: Mutex<HashMap<String, Slot>>,
    /// The names that have lost their last reference, and may still be packed.
    released: Mutex<Vec<String>>,
    pub has_released: Notify,
    is_closing: AtomicBool,
}

/// A checkpoint that has been in use.
struct Slot {
    files: Weak<Artifact>,
    /// The size and hash of its folder. None for one that has none, or that must stay unpacked.
    folder: Option<(u64, String)>,
    used_at: SystemTime,
    failed_at: Option<SystemTime>,
    /// Its folder as that was when it last had the right hash, and when that was.
    verified: Option<(Stamps, Instant)>,

    /// Shared with each [`Unpacked`], and locked while the folder is made.
    pin: Arc<Mutex<()>>,
}

/// While this lives, the checkpoint's folder is whole and stays.
#[derive(Clone)]
pub struct Unpacked(Arc<Mutex<()>>);

impl CheckpointStore {
    pub(super) fn open(
        folders: ArtifactStore,
        chunks: &Path,
        disk: HostDisk,
        budget_mb: Option<u64>,
    ) -> Result<Self> {
        let chunks = ChunkStore::open(chunks).with_context(|| format!("cannot open {chunks:?}"))?;
        let (slots, released, has_released, is_closing) = Default::default();
        Ok(Self { folders, chunks, disk, budget_mb, slots, released, has_released, is_closing })
    }

    /// Has all packing give up, so that the daemon can stop soon.
    pub fn stop_packing(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
    }

    /// The names of the folders that an earlier daemon left.
    pub fn list_unpacked(&self) -> io::Result<HashSet<String>> {
        let entries = fs::read_dir(self.folders.path())?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    /// Takes in one of those.
    pub fn adopt(&self, files: &ArtifactRef, size: u64, hash: &str) {
        let at =
            files.path.metadata().and_then(|meta| meta.modified()).unwrap_or(SystemTime::now());
        self.update(files, |slot| (slot.folder, slot.used_at) = (Some((size, hash.into())), at));
    }

    /// Waits until it is safely on the disk, as it is.
    pub fn keep_unpacked(&self, checkpoint: Unsealed) -> Result<CheckpointFiles> {
        let sealed = checkpoint.seal()?;
        self.track(&sealed, true);
        let stamps = Stamps::of(&sealed.files.path);
        self.update(&sealed.files, |slot| slot.verified = stamps.zip(Some(Instant::now())));
        Ok(sealed)
    }

    /// The same for one that may never be restored. Its files are gone before the kernel writes
    /// them out, so only its new chunks reach the disk. It fails once it `is_wanted` no more.
    pub fn keep_packed(
        &self,
        checkpoint: Unsealed,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<CheckpointFiles> {
        let hashed = checkpoint.hash()?;
        let (name, folder) = (&hashed.files.name, &hashed.files.path);
        if self.pack(name, folder, is_wanted).is_err() || fs::remove_dir_all(folder).is_err() {
            ensure!(is_wanted(), "a later save has taken its place");
            artifacts::sync(folder)?;
            self.track(&hashed, true);
        }
        Ok(hashed)
    }

    pub fn has(&self, files: &ArtifactRef) -> bool {
        files.path.exists() || self.is_packed(files).unwrap_or(true)
    }

    pub fn is_packed(&self, files: &ArtifactRef) -> io::Result<bool> {
        self.chunks.has(&files.name)
    }

    /// Keeps the folder as it is, whether or not there is one.
    pub fn pin(&self, files: &ArtifactRef) -> Unpacked {
        self.update(files, |slot| Unpacked(slot.pin.clone()))
    }

    /// Makes sure that its folder is as it was written. The error may be [`Damaged`].
    pub fn unpack(&self, checkpoint: &CheckpointFiles) -> Result<Unpacked> {
        let (files, pin) = (&checkpoint.files, self.pin(&checkpoint.files));
        self.update(files, |slot| slot.used_at = SystemTime::now());
        if self.verify(checkpoint).is_ok() {
            return Ok(pin);
        }
        let one_at_a_time = pin.0.lock();
        if let Err(damaged) = self.verify(checkpoint) {
            if !damaged.is::<Damaged>() || !self.is_packed(files)? {
                return Err(damaged);
            }
            let made =
                self.make_folder(checkpoint).map_err(blame).and_then(|()| self.verify(checkpoint));
            self.track(checkpoint, made.is_ok());
            made.inspect_err(|_| drop(fs::remove_dir_all(&files.path)))?;
        }
        drop(one_at_a_time);
        Ok(pin)
    }

    /// The OCI spec that its instance had.
    pub(super) fn spec(&self, checkpoint: &CheckpointFiles) -> Result<serde_json::Value> {
        let (files, _pin) = (&checkpoint.files, self.pin(&checkpoint.files));
        let text = match self.is_packed(files)? {
            true => self.chunks.file(&files.name, SPEC).and_then(|it| it.read_all()),
            false => fs::read(files.path.join(SPEC)),
        };
        // Either copy will do.
        let text = text.or_else(|error| fs::read(files.path.join(SPEC)).or(Err(error)))?;
        Ok(serde_json::from_slice(&text)?)
    }

    /// Packs the checkpoint that has been unused for longest, if that is due. Returns whether it
    /// was.
    pub fn balance(&self) -> Result<bool> {
        let (free, slots) = (self.disk.free_mb()? << 20, self.slots.lock());
        let unpacked: u64 = slots.values().filter_map(|slot| Some(slot.folder.as_ref()?.0)).sum();
        let share = (free + unpacked) / DEFAULT_SHARE;
        let budget = self.budget_mb.map_or(share, |it| it.saturating_mul(1 << 20));
        let age = |time: SystemTime| time.elapsed().unwrap_or_default();
        let may_go = |slot: &&Slot| {
            let is_backing_off = slot.failed_at.is_some_and(|at| age(at) < RETRY);
            let is_unused = Arc::strong_count(&slot.pin) == 1 && slot.files.strong_count() > 0;
            slot.folder.is_some() && is_unused && !is_backing_off
        };
        let oldest = slots.values().filter(may_go).min_by_key(|slot| slot.used_at);
        let due = oldest.filter(|slot| unpacked > budget || age(slot.used_at) > MAX_UNPACKED_AGE);
        let due = due.and_then(|it| Some((it.files.upgrade()?, it.folder.clone()?.1, it.used_at)));
        drop(slots);
        let Some((files, hash, used_at)) = due else { return Ok(false) };
        let evicted = self.evict(&files, &hash, used_at);
        self.update(&files, |slot| slot.failed_at = evicted.is_err().then(SystemTime::now));
        evicted.map(|()| true)
    }

    /// Takes note of names that have lost their last reference.
    pub(super) fn release(&self, names: &[String]) {
        let mut slots = self.slots.lock();
        names.iter().for_each(|name| drop(slots.remove(name)));
        if !names.is_empty() {
            self.released.lock().extend_from_slice(names);
            self.has_released.notify_one();
        }
    }

    /// Removes the chunks that only those had. It is apart from a collection, so that no call waits
    /// for the index.
    pub fn remove_released(&self) -> Result<()> {
        let mut names = std::mem::take(&mut *self.released.lock());
        while let Some(name) = names.last() {
            if let Err(error) = self.chunks.remove(name) {
                self.released.lock().append(&mut names);
                self.chunks.trim()?;
                return Err(error.into());
            }
            names.pop();
        }
        Ok(self.chunks.trim()?)
    }

    /// Has the next collection remove every checkpoint that nothing refers to.
    pub(super) fn sweep(&self) -> Result<()> {
        self.folders.release_all()?;
        self.chunks.names()?.iter().for_each(|name| drop(self.folders.acquire(name)));
        Ok(self.chunks.sweep()?)
    }

    /// Each of many copies would otherwise hash the same pages again.
    fn verify(&self, checkpoint: &CheckpointFiles) -> Result<()> {
        // Its folder is not looked at, and may be that of a damaged checkpoint.
        if checkpoint.files_only {
            return Ok(());
        }
        let files = &checkpoint.files;
        let known = self.update(files, |slot| slot.verified.clone());
        let known = known.filter(|(_, at)| at.elapsed() < MAX_VERIFIED_AGE);
        if known.is_some_and(|(stamps, _)| Some(stamps) == Stamps::if_cached(&files.path)) {
            return Ok(());
        }
        let (stamps, verdict) = (Stamps::of(&files.path), checkpoint.verify());
        self.update(files, |slot| slot.verified = stamps.zip(verdict.is_ok().then(Instant::now)));
        verdict
    }

    fn pack(&self, name: &str, folder: &Path, is_wanted: &dyn Fn() -> bool) -> Result<()> {
        let room_mb = self.disk.free_mb()?.saturating_sub(LEFT_BY_PACKING_MB);
        let go_on = || is_wanted() && !self.is_closing.load(Ordering::Relaxed);
        Ok(self.chunks.put(name, folder, room_mb << 20, &go_on)?)
    }

    /// The folder stays if it has been used since `used_at`.
    fn evict(&self, files: &ArtifactRef, hash: &str, used_at: SystemTime) -> Result<()> {
        if !self.is_packed(files)? {
            // Packed, a damaged one would pass for whole until it was woken.
            checkpoint::verify(&files.path, hash).inspect_err(|error| {
                self.update(files, |slot| slot.folder.take_if(|_| error.is::<Damaged>()));
            })?;
            self.pack(&files.name, &files.path, &|| true)?;
        } else if self.chunks.has_known_damage(&files.name)? {
            // Storing the same data again mends its chunks.
            self.pack(&self.folders.acquire_new().name, &files.path, &|| true)?;
        }
        // While these are open, removing them is quick.
        let parts = checkpoint::parts(&files.path).unwrap_or_default();
        let _open: Vec<_> = parts.iter().map(File::open).collect();
        self.update(files, |slot| {
            if slot.used_at == used_at && Arc::strong_count(&slot.pin) == 1 {
                ignore_missing(fs::remove_dir_all(&files.path), &files.path)?;
                slot.folder = None;
            }
            Ok(())
        })
    }

    fn make_folder(&self, CheckpointFiles { files, size, .. }: &CheckpointFiles) -> io::Result<()> {
        let _if_there_is_one = fs::remove_dir_all(&files.path);
        if self.disk.free_mb().is_ok_and(|free| free < (size >> 20) + LEFT_BY_UNPACKING_MB) {
            return Err(ErrorKind::StorageFull.into());
        }
        fs::create_dir(&files.path)?;
        self.chunks.files_of(&files.name)?.iter().try_for_each(|name| {
            self.chunks.file(&files.name, name)?.unpack(&File::create_new(files.path.join(name))?)
        })
    }

    fn track(&self, CheckpointFiles { files, size, hash, .. }: &CheckpointFiles, has_folder: bool) {
        self.update(files, |slot| slot.folder = has_folder.then(|| (*size, hash.clone())));
    }

    fn update<T>(&self, files: &ArtifactRef, change: impl FnOnce(&mut Slot) -> T) -> T {
        let new = || Slot {
            files: Arc::downgrade(files),
            folder: None,
            used_at: SystemTime::now(),
            failed_at: None,
            verified: None,

            pin: Arc::default(),
        };
        change(self.slots.lock().entry(files.name.clone()).or_insert_with(new))
    }
}

fn blame(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::InvalidData => Damaged(error.to_string()).into(),
        _ => anyhow::Error::from(error).context("reading the checkpoint"),
    }
}
