//! The steps of any save: writing the checkpoint, and sealing it.

use std::sync::Arc;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use crate::artifacts::ArtifactRef;
use crate::engine::capacity::admission::SaveReservation;
use crate::engine::sandbox::live_instance::LiveInstance;
use crate::engine::{Code, Engine, Error, Result};
use crate::runtime::{CheckpointFiles, CheckpointStore, RunscFailure, Unsealed};
use crate::store::Checkpoint;
use crate::wire::LiveJob;

/// A checkpoint that gVisor has written.
pub struct Draft {
    store: Arc<CheckpointStore>,
    files: Unsealed,
    at: Timestamp,
    jobs: Vec<LiveJob>,
}

impl Draft {
    /// The instance is paused, and can run again once this returns.
    pub async fn write(
        engine: &Engine,
        live: &mut LiveInstance,
        jobs: Vec<LiveJob>,
        _reservation: SaveReservation,
    ) -> Result<Self> {
        let at = Timestamp::now();
        let written = live.instance.checkpoint(engine.runtime.new_checkpoint()).await;
        let files = written.map_err(|error| {
            match error.downcast_ref::<RunscFailure>().and_then(|it| it.stale_file.as_ref()) {
                Some(path) => stale(path),
                None => engine.storage.explain_if_disk_full(error.into()),
            }
        })?;
        if live.instance.has_exited() {
            return Err(Error::internal(live.exit_cause()));
        }
        Ok(Self { store: engine.runtime.checkpoints.clone(), files, at, jobs })
    }

    /// Blocks until it is safely on the disk.
    pub fn seal(self) -> Result<(Checkpoint, ArtifactRef)> {
        Ok(record_of(self.store.keep_unpacked(self.files)?, self.at, self.jobs))
    }

    /// The same for one that is unlikely to be restored, with far less written to the disk.
    pub fn seal_packed(self, superseded: &CancellationToken) -> Result<(Checkpoint, ArtifactRef)> {
        let files = self.store.keep_packed(self.files, &|| !superseded.is_cancelled())?;
        Ok(record_of(files, self.at, self.jobs))
    }
}

/// gVisor gives the path from the top of its own mount, which for a host folder starts with the slot.
fn stale(path: &str) -> Error {
    let name = path.trim_start_matches(['/']).trim_start_matches(|c: char| c.is_ascii_digit());
    Code::Conflict.because(format!(
        "a process is using {:?}, and gVisor cannot save that since it has been deleted or \
         replaced; close it, or end the process",
        name.trim_start_matches('/')
    ))
}

pub fn record_of(
    files: CheckpointFiles,
    at: Timestamp,
    jobs: Vec<LiveJob>,
) -> (Checkpoint, ArtifactRef) {
    let CheckpointFiles { files, hash, size, memory_bytes, disk_bytes, files_only } = files;
    let id = files.name.clone();
    (Checkpoint { id, at, size, hash, memory_bytes, disk_bytes, jobs, files_only }, files)
}
