//! What every transfer is built on: a thread of its own, which blocks on the engine's async steps.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::archive::{Output, Writer};
use crate::chunks::Cut;
use crate::engine::sandbox::boot::BootSpec;
use crate::engine::{Engine, Owner};
use crate::runtime::{CheckpointFiles, CheckpointStore, Unpacked, checkpoint_parts};

pub struct Worker {
    pub(in crate::engine) engine: Arc<Engine>,
    /// In whose budget its guests count.
    pub(in crate::engine) owner: Owner,
    pub(in crate::engine) cancel: CancellationToken,
}

impl Worker {
    pub(in crate::engine) fn new(
        engine: &Arc<Engine>,
        owner: &Owner,
        cancel: CancellationToken,
    ) -> Self {
        Self { engine: engine.clone(), owner: owner.clone(), cancel }
    }

    pub(in crate::engine) fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.engine.executor.block_on(future)
    }
}

/// The files of a checkpoint's memory, which stay as they are while this lives.
pub struct MemoryFiles {
    pub names: Vec<String>,
    store: Arc<CheckpointStore>,
    saved: CheckpointFiles,
    is_packed: bool,
    verdict: io::Result<()>,
    _pin: Unpacked,
}

impl MemoryFiles {
    pub fn of(engine: &Engine, source: &BootSpec) -> io::Result<Self> {
        let store = engine.runtime.checkpoints.clone();
        let saved = source.saved().ok_or_else(|| io::Error::other("there is no checkpoint"))?;
        let (files, _pin) = (&saved.files, store.pin(&saved.files));
        let (is_packed, mut names, mut verdict) = (store.is_packed(files)?, Vec::new(), Ok(()));
        if is_packed && !saved.files_only {
            names = store.chunks.files_of(&files.name)?;
        } else if !saved.files_only {
            verdict = saved.verify().map_err(|damaged| io::Error::other(format!("{damaged:#}")));
            let parts = checkpoint_parts(&files.path).unwrap_or_default();
            names = parts.iter().filter_map(|it| Some(it.file_name()?.to_str()?.into())).collect();
        }
        Ok(Self { names, store, saved, is_packed, verdict, _pin })
    }

    /// Adds a blob for each. The inner error is the checkpoint's, and the outer the archive's.
    pub fn write(self, archive: &mut Writer<impl Output + Send>) -> io::Result<io::Result<()>> {
        let (files, mut verdict) = (&self.saved.files, self.verdict);
        for name in &self.names {
            verdict = verdict.and(
                match self.is_packed.then(|| self.store.chunks.file(&files.name, name)) {
                    Some(Ok(file)) => archive.stored_blob(&file)?,
                    Some(Err(error)) => archive.blob(Cut::Pages, 0, |_| Err(error))?,
                    None => add_file(archive, Cut::Pages, &files.path.join(name))?,
                },
            );
        }
        Ok(verdict)
    }
}

pub fn add_file(
    archive: &mut Writer<impl Output + Send>,
    cut: Cut,
    path: &Path,
) -> io::Result<io::Result<()>> {
    archive.blob(cut, u64::MAX, |output: &mut (dyn Write + Send)| {
        io::copy(&mut File::open(path)?, output).map(drop)
    })
}
