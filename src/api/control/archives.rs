//! The control requests that move an archive.
//!
//! It goes over a socket of the daemon's own making, which the daemon can cut off at any time. A
//! descriptor from the client could block a thread for ever.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use super::Event;
use super::session::{Session, gone};
use crate::api::Wording;
use crate::service::{Error, Result, TransferReport};
use crate::wire::Note;

impl Session<'_> {
    /// Returns our end.
    pub async fn open_archive(&self) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair().map_err(Error::internal)?;
        let theirs = File::from(OwnedFd::from(theirs));
        self.connection.send(&Event::Archive, &[], Some(&theirs)).await.map_err(|_| gone())?;
        Ok(ours)
    }
    pub async fn transfer<F>(&self, work: impl FnOnce(UnixStream) -> F) -> Result<TransferReport>
    where
        F: Future<Output = Result<TransferReport>>,
    {
        let TransferReport { items, notes, failures } = work(self.open_archive().await?).await?;
        let worded = |notes| Wording::Commands.notes(notes).into_iter().map(Note::from).collect();
        Ok(TransferReport { items, notes: worded(notes), failures: worded(failures) })
    }
}
