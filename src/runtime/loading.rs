//! A guest's memory that gVisor is still reading from its checkpoint while the guest runs.

use std::sync::Arc;
use std::time::Duration;

use nix::unistd::Pid;
use tokio_util::sync::CancellationToken;

use super::process;
use crate::util::pidfd::Pidfd;

/// A smaller checkpoint is read by the time that gVisor has rebuilt its own objects.
pub const LARGE_BYTES: u64 = 256 << 20;
const PAGES: &str = "/pages.img";
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct Loading {
    bytes: u64,
    done: CancellationToken,
}

impl Loading {
    /// gVisor closes the file of pages once it has read them all.
    pub(super) fn watch(pid: Pid, sentry: &Arc<Pidfd>) -> Self {
        let size = move || Some(process::files_named(pid, PAGES).next()?.metadata().ok()?.len());
        let (bytes, done, sentry) = (size(), CancellationToken::new(), sentry.clone());
        let guard = done.clone().drop_guard();
        if bytes.is_some() {
            tokio::spawn(async move {
                while !sentry.has_exited() && size().is_some() {
                    tokio::time::sleep(POLL).await;
                }
                drop(guard);
            });
        }
        Self { bytes: bytes.unwrap_or(0), done }
    }

    pub fn is_done(&self) -> bool {
        self.done.is_cancelled()
    }

    /// All that the guest will have got from its checkpoint, until it has.
    pub(super) fn bytes(&self) -> u64 {
        if self.is_done() { 0 } else { self.bytes }
    }

    /// Also returns if gVisor dies.
    pub async fn done(self) {
        self.done.cancelled().await
    }
}
