//! Moves sandboxes and snapshots between hosts, as archives.
//!
//! | File | Job |
//! |---|---|
//! | `contents` | What an archive's blobs are |
//! | `export` | Writing an export or a backup |
//! | `import` | Reading either, which is not trusted |
//! | `dependencies` | Taking its programs and images |
//! | `records` | Adding its sandboxes and snapshots |
//! | `state` | Making a checkpoint of this host's from an archive's |
//! | `volumes` | Writing and reading a backup's volumes |
//! | `files` | Getting a checkpoint's files out of a guest, and into one |
//! | `worker` | What a cluster's uploads and fetches share with these |

mod contents;
mod dependencies;
mod export;
mod files;
mod import;
mod records;
mod state;
mod volumes;
mod worker;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use tokio_util::sync::CancellationToken;

use super::{Code, Engine, Error, Owner, Result};
use crate::file_changes::BUFFER_BYTES;
use crate::image::{self, Layer};
use crate::wire::{AGENT_DIR, ImageConfig, Note, TMP_PLACEHOLDER};

pub use export::Export;
pub use import::{Import, ImportOptions};
pub use worker::{MemoryFiles, Worker, add_file};
pub(super) use {contents::StateEnvs, state::roomy_mb};

/// For each owner, at once.
pub(super) const MAX_TRANSFERS: usize = 2;

#[derive(Default, Serialize, Deserialize)]
pub struct TransferReport {
    pub items: Vec<Transferred>,
    pub notes: Vec<Note>,
    /// What is missing from the result.
    pub failures: Vec<Note>,
}

/// A sandbox or a snapshot.
#[derive(Serialize, Deserialize)]
pub struct Transferred {
    pub id: String,
    /// The host's port for each exposed one that has got another than it had.
    pub ports: BTreeMap<u16, u16>,
}

/// One export or import in progress.
pub struct Transfer {
    worker: Worker,
    stream: UnixStream,
}

impl std::ops::Deref for Transfer {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl Transfer {
    /// Runs `work` on `stream`, which is shut down if the caller cancels or the daemon stops.
    pub async fn run<T: Send + 'static>(
        engine: &Arc<Engine>,
        owner: &Owner,
        stream: UnixStream,
        cancel: &CancellationToken,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _permit = engine.transfers.of(owner).try_acquire_owned().map_err(|_| {
            Code::Unavailable.because(format!(
                "you have {MAX_TRANSFERS} exports or imports in progress; wait for one to end"
            ))
        })?;
        engine.sandboxes.lock().check_open()?;
        let (over, ours) =
            (engine.closing.child_token(), stream.try_clone().map_err(Error::internal)?);
        let transfer = Self { worker: Worker::new(engine, owner, over.clone()), stream };
        let mut task = engine.tasks.spawn_blocking(move || {
            let result = work(&transfer);
            transfer.wait(transfer.engine.storage.collect_garbage());
            result
        });
        if let Some(Some(done)) =
            cancel.run_until_cancelled(over.run_until_cancelled(&mut task)).await
        {
            return done.map_err(Error::internal)?;
        }
        over.cancel();
        let _ = ours.shutdown(Shutdown::Both);
        let cut_off = |_| Code::Interrupted.because("it was cancelled, or the daemon was stopped");
        task.await.map_err(Error::internal)?.map_err(cut_off)
    }

    /// Writes a layer as a tarball for an OCI image.
    pub fn pack(&self, layer: &Layer) -> Result<()> {
        let ours = [ImageConfig::FILE, AGENT_DIR, TMP_PLACEHOLDER];
        let mut output = io::BufWriter::with_capacity(BUFFER_BYTES, &self.stream);
        image::pack(&layer.root(), &ours, &mut output).and_then(|()| output.flush()).map_err(failed)
    }
}

/// For an error from reading an archive, or from storing what it has.
fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidData => {
            Code::InvalidArgument.because(format!("cannot read the archive: {error}"))
        }
        ErrorKind::FileTooLarge => Code::LimitExceeded.because(format!(
            "cannot read the archive: {error} for this host's limits or its free disk"
        )),
        _ => failed(error),
    }
}

fn failed(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Error::cancelled(),
        _ => anyhow::Error::from(error).into(),
    }
}
