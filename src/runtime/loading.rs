//! A guest's memory that gVisor is still reading from its checkpoint while the guest runs.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nix::unistd::Pid;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::process;
use super::runsc::transfer_timeout;

/// A smaller checkpoint is read by the time that gVisor has rebuilt its own objects.
pub const LARGE_BYTES: u64 = 256 << 20;
const PAGES: &str = "pages.img";
const POLL: Duration = Duration::from_millis(20);

/// The default one has nothing left to read.
#[derive(Clone, Default)]
pub struct Loading(Option<(u64, CancellationToken)>);

impl Loading {
    /// gVisor closes the checkpoint's file of pages once it has read them all. A guest can have it
    /// open files of any name, so that one is known by its inode.
    pub(super) fn watch(sentry: Pid, checkpoint: &Path) -> Self {
        let Ok(pages) = checkpoint.join(PAGES).metadata() else { return Self::default() };
        let (bytes, inode) = (pages.len(), (pages.dev(), pages.ino()));
        let is_pages =
            move |link: &Path| link.metadata().is_ok_and(|it| (it.dev(), it.ino()) == inode);
        let mut named = process::open_files(sentry).filter(|(_, file)| file.ends_with(PAGES));
        let Some((link, _)) = named.find(|(link, _)| is_pages(link)) else {
            return Self::default();
        };
        let done = CancellationToken::new();
        let guard = done.clone().drop_guard();
        tokio::spawn(timeout(transfer_timeout(bytes), async move {
            let _guard = guard;
            while is_pages(&link) {
                sleep(POLL).await;
            }
        }));
        Self(Some((bytes, done)))
    }

    pub(super) fn is_done(&self) -> bool {
        self.0.as_ref().is_none_or(|(_, done)| done.is_cancelled())
    }

    /// All that the guest will have got from its checkpoint, until it has.
    pub(super) fn bytes(&self) -> u64 {
        self.0.as_ref().filter(|_| !self.is_done()).map_or(0, |(bytes, _)| *bytes)
    }

    /// Also returns if gVisor dies or hangs.
    pub async fn done(self) {
        if let Some((_, done)) = self.0 {
            done.cancelled().await
        }
    }
}
