//! Reads what a guest has changed of its image, as a stream of [`file_changes`].

use std::io::{BufRead, BufReader, BufWriter, PipeReader, pipe};

use tokio_util::sync::CancellationToken;

use super::sandbox::live_instance::LiveInstance;
use super::{Engine, Error, Result};
use crate::file_changes::{self, BUFFER_BYTES};
use crate::layers::View;
use crate::runtime::FileExporter;

pub enum Changes<'a> {
    /// On host storage, under this name.
    OnDisk(&'a str),
    /// In the overlay of a guest, which is of no use afterwards, and ends when the second is
    /// dropped.
    InGuest(FileExporter, Box<dyn Send + 'a>),
}

/// Blocks when it is dropped.
struct ThrowAway<'a>(&'a Engine, Option<Box<LiveInstance>>);

impl Drop for ThrowAway<'_> {
    fn drop(&mut self) {
        let Self(engine, copy) = self;
        copy.take().into_iter().for_each(|copy| engine.executor.block_on(engine.discard(copy)));
    }
}

impl Engine {
    /// The files of a checkpoint with the overlay are in gVisor's memory, so a `copy` must read
    /// them. This destroys it.
    pub(super) fn changes_in_copy(&self, copy: Box<LiveInstance>) -> Changes<'_> {
        Changes::InGuest(copy.instance.file_exporter(), Box::new(ThrowAway(self, Some(copy))))
    }

    /// Blocks.
    pub(super) fn read_changes<T: Send>(
        &self,
        changes: Changes,
        image: &View,
        cancel: &CancellationToken,
        read: impl FnOnce(&mut dyn BufRead) -> Result<T> + Send,
    ) -> Result<T> {
        let buffered = |reader: PipeReader| BufReader::with_capacity(BUFFER_BYTES, reader);
        let pipes = pipe().and_then(|first| Ok((first, pipe()?))).map_err(Error::internal);
        let (sent, read) = std::thread::scope(|scope| match changes {
            Changes::OnDisk(name) => {
                let ((reader, writer), _) = pipes?;
                let reading = scope.spawn(move || read(&mut buffered(reader)));
                let writer = BufWriter::with_capacity(BUFFER_BYTES, writer);
                let sent = self.runtime.disk_pool.send_changes(name, image, writer);
                Ok((sent.map_err(Error::from), reading.join()))
            }
            Changes::InGuest(exporter, guest) => {
                let mut reading = None;
                let sent = self.executor.block_on(cancel.run_until_cancelled(async {
                    let ((from_host, answers), (from_guest, to_host)) = pipes?;
                    reading = Some(scope.spawn(move || {
                        let mut input = buffered(from_guest);
                        file_changes::answer_listings(image, &mut input, BufWriter::new(answers))?;
                        read(&mut input)
                    }));
                    Ok(exporter.run(&self.host().await?.binaries, (from_host, to_host)).await?)
                }));
                // Only now are the guest's ends of the pipes surely closed.
                drop(guest);
                let sent = sent.unwrap_or_else(|| Err(Error::cancelled()));
                match reading {
                    Some(reading) => Ok((sent, reading.join())),
                    None => Err(sent.err().unwrap_or_else(Error::cancelled)),
                }
            }
        })?;
        // When one end fails, so does the other.
        match (sent, read.map_err(|_| Error::internal("reading the files panicked"))?) {
            (Err(sent), Err(read)) if sent.message.contains("Broken pipe") => Err(read),
            (sent, read) => sent.and(read),
        }
    }
}
