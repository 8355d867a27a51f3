//! Keeps a host's disk that fills up from damaging the files in sandboxes' overlays. The disk pool
//! needs no such guard.
//!
//! Before the disk is full, every sandbox's disk is closed to new data, so that guests get an
//! ordinary "no space left" and all that they have written still fits. In case another program
//! takes the rest all at once, the daemon keeps a preallocated reserve, which also serves the
//! records.

use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_blocking};

use crate::engine::sandbox::registry::Registry;
use crate::engine::{Result, blocking, host_cpus};
use crate::runtime::HostDisk;

const CLOSE_BELOW_MB: u64 = 128;
pub const OPEN_ABOVE_MB: u64 = 192;
const RESERVE_MB: u64 = 128;
/// Low enough that freeing the reserve does not open the disks again.
const FREE_RESERVE_BELOW_MB: u64 = OPEN_ABOVE_MB - RESERVE_MB;
const TAKE_RESERVE_ABOVE_MB: u64 = 512;
/// With less free, guests' dirty pages are written back at once.
const WRITE_BACK_BELOW_MB: u64 = 1024;
/// Faster than guests can write, which makes it safe to poll less often while much is free.
const MB_PER_SECOND_AND_CPU: f64 = 2000.0;
const MIN_INTERVAL: Duration = Duration::from_millis(20);
const WHILE_CLOSED: Duration = Duration::from_millis(100);
const MAX_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
struct DiskGuard {
    closed: bool,
    reserve: Option<File>,
    has_warned: bool,
    writing_back: Option<JoinHandle<()>>,
}

/// Runs for as long as the daemon does.
pub async fn watch(disk: HostDisk, sandboxes: Arc<Registry>) {
    let mut guard = DiskGuard::default();
    loop {
        let (disk, sandboxes) = (disk.clone(), sandboxes.clone());
        let checked = blocking(move || Ok((guard.check(&disk, &sandboxes), guard))).await;
        let pause;
        (pause, guard) = checked.unwrap_or_else(|error| (Err(error), DiskGuard::default()));
        tokio::time::sleep(pause.unwrap_or(MAX_INTERVAL)).await;
    }
}

impl DiskGuard {
    /// Returns how long the next check can wait.
    fn check(&mut self, disk: &HostDisk, sandboxes: &Registry) -> Result<Duration> {
        let sandboxes = sandboxes.active();
        let meters: Vec<_> = sandboxes.iter().filter_map(|sandbox| sandbox.meter()).collect();
        let backings = || meters.iter().filter_map(|meter| meter.disk.backing());
        let free_mb = disk.set_unwritten(backings().map(|it| it.unwritten_bytes()).sum())?;
        let closed = free_mb < if self.closed { OPEN_ABOVE_MB } else { CLOSE_BELOW_MB };
        for error in backings().filter_map(|backing| backing.set_closed(closed).err()) {
            if !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!(
                    "cannot guard sandboxes' disks against the host's filling: {error:#}"
                );
            }
        }
        match (std::mem::replace(&mut self.closed, closed), closed) {
            (false, true) => tracing::warn!("the disk is nearly full, so sandboxes cannot write"),
            (true, false) => tracing::info!("the disk has room again"),
            _ => {}
        }
        if free_mb < FREE_RESERVE_BELOW_MB {
            // Closing would not free it while a child that is being started has a copy of it.
            let _ = self.reserve.take().map(|reserve| reserve.set_len(0));
        } else if self.reserve.is_none() && free_mb > TAKE_RESERVE_ABOVE_MB {
            self.reserve = disk.preallocate(RESERVE_MB).ok();
        }
        if free_mb < WRITE_BACK_BELOW_MB
            && self.writing_back.as_ref().is_none_or(|it| it.is_finished())
        {
            let meters: Vec<_> = meters.iter().map(Arc::downgrade).collect();
            self.writing_back = Some(spawn_blocking(move || {
                for meter in meters.iter().filter_map(Weak::upgrade) {
                    meter.disk.backing().inspect(|backing| backing.write_back());
                }
            }));
        }
        sandboxes.iter().for_each(|sandbox| sandbox.check_disk());
        let seconds = free_mb as f64 / (MB_PER_SECOND_AND_CPU * host_cpus() as f64);
        Ok(if closed {
            WHILE_CLOSED
        } else {
            Duration::from_secs_f64(seconds).clamp(MIN_INTERVAL, MAX_INTERVAL)
        })
    }
}
