//! Keeps a host's disk that fills up from damaging sandboxes' files.
//!
//! Before the last of it goes, every sandbox's disk is closed to new data, so that guests get an
//! ordinary "no space left" and all that they have written still fits. Against another program
//! that takes the rest at a stroke, the daemon holds a reserve, which also serves the records.

use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_blocking};

use super::{Code, Engine, Error, Result, blocking, host_cpus};

const CLOSE_BELOW_MB: u64 = 128;
const OPEN_ABOVE_MB: u64 = 192;
const RESERVE_MB: u64 = 128;
/// So low that the reserve does not open the disks again.
const FREE_RESERVE_BELOW_MB: u64 = OPEN_ABOVE_MB - RESERVE_MB;
const TAKE_RESERVE_ABOVE_MB: u64 = 512;
/// With less, what guests write is not left waiting in memory.
const HURRY_BELOW_MB: u64 = 1024;
/// More than guests write, which makes it safe to look less often while much is free.
const MB_PER_SECOND_AND_CPU: f64 = 2000.0;
const QUICKEST: Duration = Duration::from_millis(20);
const WHILE_CLOSED: Duration = Duration::from_millis(100);
const SLOWEST: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Watch {
    closed: bool,
    reserve: Option<File>,
    has_warned: bool,
    writing_back: Option<JoinHandle<()>>,
}

impl Engine {
    /// For the failure of a boot, a save or a record, none of which has changed anything. Many
    /// programs take part in those, and few of them say so when the disk is to blame.
    pub(super) fn blame_disk(&self, error: Error) -> Error {
        let cause = error.message.to_lowercase();
        let is_full = ["no space left", "disk is full"].iter().any(|words| cause.contains(words))
            || self.runtime.disk.free_mb().is_ok_and(|free| free < OPEN_ABOVE_MB);
        if error.code != Code::Internal || !is_full {
            return error;
        }
        tracing::warn!("with the disk full: {error}");
        Error::disk_full()
    }

    pub(super) async fn watch_disk(self: Arc<Self>) {
        let mut watch = Watch::default();
        loop {
            let engine = self.clone();
            let looked = blocking(move || Ok((engine.look_at_disk(&mut watch), watch))).await;
            let pause;
            (pause, watch) = looked.unwrap_or_else(|error| (Err(error), Watch::default()));
            tokio::time::sleep(pause.unwrap_or(SLOWEST)).await;
        }
    }

    /// Returns how long the next look can wait.
    fn look_at_disk(&self, watch: &mut Watch) -> Result<Duration> {
        let sandboxes = self.registry.lock().all();
        let meters: Vec<_> = sandboxes.iter().filter_map(|sandbox| sandbox.meter()).collect();
        let backings = || meters.iter().flat_map(|meter| &meter.backing);
        let free_mb = self.runtime.disk.owe(backings().map(|it| it.owed_bytes()).sum())?;
        let closed = free_mb < if watch.closed { OPEN_ABOVE_MB } else { CLOSE_BELOW_MB };
        for error in backings().filter_map(|backing| backing.set_closed(closed).err()) {
            if !std::mem::replace(&mut watch.has_warned, true) {
                tracing::warn!(
                    "cannot guard sandboxes' disks against the host's filling: {error:#}"
                );
            }
        }
        match (std::mem::replace(&mut watch.closed, closed), closed) {
            (false, true) => tracing::warn!("the disk is nearly full, so sandboxes cannot write"),
            (true, false) => tracing::info!("the disk has room again"),
            _ => {}
        }
        if free_mb < FREE_RESERVE_BELOW_MB {
            watch.reserve = None;
        } else if watch.reserve.is_none() && free_mb > TAKE_RESERVE_ABOVE_MB {
            watch.reserve = self.runtime.disk.set_aside(RESERVE_MB).ok();
        }
        if free_mb < HURRY_BELOW_MB && watch.writing_back.as_ref().is_none_or(|it| it.is_finished())
        {
            let meters: Vec<_> = meters.iter().map(Arc::downgrade).collect();
            watch.writing_back = Some(spawn_blocking(move || {
                for meter in meters.iter().filter_map(Weak::upgrade) {
                    meter.backing.iter().for_each(|backing| backing.write_back());
                }
            }));
        }
        sandboxes.iter().for_each(|sandbox| sandbox.check_disk());
        let seconds = free_mb as f64 / (MB_PER_SECOND_AND_CPU * host_cpus() as f64);
        Ok(if closed {
            WHILE_CLOSED
        } else {
            Duration::from_secs_f64(seconds).clamp(QUICKEST, SLOWEST)
        })
    }
}
