//! Keeps the log of a daemon that was started on demand from growing for ever.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

const MAX_BYTES: u64 = 10 << 20;
const CHECK_INTERVAL: Duration = Duration::from_secs(60);

pub async fn rotate_periodically(log: PathBuf) {
    loop {
        if let Err(error) = rotate(&log) {
            tracing::warn!("cannot start a new log: {error}");
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}

/// Does nothing unless `log` is our stderr.
fn rotate(log: &Path) -> io::Result<()> {
    let ours = nix::sys::stat::fstat(io::stderr())?;
    let is_due = |it: fs::Metadata| {
        (it.dev(), it.ino()) == (ours.st_dev, ours.st_ino) && it.len() > MAX_BYTES
    };
    if fs::metadata(log).is_ok_and(is_due) {
        let fresh = log.with_extension("log.new");
        let file = File::options().append(true).create(true).mode(0o600).open(&fresh)?;
        fs::rename(log, log.with_extension("log.old"))?;
        fs::rename(fresh, log)?;
        nix::unistd::dup2_stderr(file)?;
    }
    Ok(())
}
