//! The steps of any save: finding room, writing the checkpoint, sealing it, and recording it.

use std::sync::{Arc, Mutex};

use jiff::Timestamp;

use super::admission::{LAST_DISK_MB, MIN_FREE_MB, check_free};
use super::awake::Awake;
use super::record_writer::RecordWriter;
use super::sandbox::Sandbox;
use super::{Code, Engine, Error, Result};
use crate::locked::Locked;
use crate::runtime::{Meter, Unsealed};
use crate::shelf::Hold;
use crate::store::{Checkpoint, Durability};
use crate::wire::LiveJob;

/// What the saves that are being written may yet take of the host's disk and memory, in MiB.
pub type Reserved = Arc<Mutex<(u64, u64)>>;

/// One save's part of that.
pub struct Reservation {
    total: Reserved,
    disk_mb: u64,
    memory_mb: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut total = self.total.locked();
        *total = (total.0 - self.disk_mb, total.1 - self.memory_mb);
    }
}

/// A checkpoint that gVisor has written.
pub struct Draft {
    files: Unsealed,
    at: Timestamp,
    jobs: Vec<LiveJob>,
}

impl Draft {
    /// Blocks until it is safely on the disk.
    pub fn seal(self) -> Result<(Checkpoint, Hold)> {
        let sealed = self.files.seal()?;
        let checkpoint = Checkpoint {
            id: sealed.files.name.clone(),
            at: self.at,
            size: sealed.size,
            hash: sealed.hash,
            memory_bytes: sealed.memory_bytes,
            disk_bytes: sealed.disk_bytes,
            jobs: self.jobs,
        };
        Ok((checkpoint, sealed.files))
    }
}

impl Engine {
    /// Fails if the save cannot be done now, before anything is paused or cut for it.
    pub(super) fn reserve_for_save(
        &self,
        sandbox: &Sandbox,
        meter: &Meter,
        last_chance: bool,
    ) -> Result<Reservation> {
        if sandbox.rescues.any() {
            return Err(Code::Unavailable.because("its files are being rescued; try again later"));
        }
        let (disk_mb, memory_mb) = (meter.usage().state_bytes() >> 20, meter.bytes_to_save() >> 20);
        let (free_disk, free_memory) = (self.runtime.disk.free_mb()?, self.free_memory_mb()?);
        let kept_mb = if last_chance { LAST_DISK_MB } else { MIN_FREE_MB };
        let mut total = self.reserved_for_saves.locked();
        check_free("disk", free_disk.saturating_sub(total.0), disk_mb + kept_mb)?;
        check_free("memory", free_memory.saturating_sub(total.1), memory_mb)?;
        *total = (total.0 + disk_mb, total.1 + memory_mb);
        Ok(Reservation { total: self.reserved_for_saves.clone(), disk_mb, memory_mb })
    }

    /// The instance is paused, and can run again once this returns.
    pub(super) async fn write_checkpoint(
        &self,
        awake: &mut Awake,
        jobs: Vec<LiveJob>,
        _reservation: Reservation,
    ) -> Result<Draft> {
        let at = Timestamp::now();
        let written = awake.instance.checkpoint(self.runtime.new_checkpoint()).await;
        let files = written.map_err(|error| self.blame_disk(error.into()))?;
        if awake.instance.has_exited() {
            return Err(Error::internal(awake.cause_of_death()));
        }
        Ok(Draft { files, at, jobs })
    }

    /// Makes it the sandbox's own, and only then lets go of the one before.
    pub(super) async fn record_checkpoint(
        &self,
        writer: &RecordWriter<'_>,
        (checkpoint, files): (Checkpoint, Hold),
    ) -> Result<()> {
        let committed = self.commit(writer, Durability::Sure, |record| {
            (record.checkpoint, record.initial) = (Some(checkpoint.clone()), None);
        });
        committed.await?;
        if let Some(holds) = &mut *writer.sandbox.holds() {
            (holds.checkpoint, holds.initial_envs) = (Some(files), None);
        }
        Ok(())
    }
}
