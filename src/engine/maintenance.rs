//! The periodic work that no call asks for.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::sandbox::{EXPIRY_LEAD, Sandbox, TaskCommand};
use super::{Engine, Error, State, blocking};
use crate::runtime::MemoryInfo;

const SHORT_INTERVAL: Duration = Duration::from_secs(1);
const PACKING_INTERVAL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(5);
const LONG_INTERVAL: Duration = Duration::from_secs(600);

/// Every record must have been read by now, since whatever none of them refers to is removed.
pub fn start(engine: &Arc<Engine>, min_free_mb: u64) {
    tokio::spawn(keep_headroom(engine.clone(), min_free_mb));
    tokio::spawn(sync_records(engine.clone()));
    tokio::spawn(expire_snapshots(engine.clone()));
    tokio::spawn(unpark_expiring(engine.clone()));
    tokio::spawn(resize_disk_pool(engine.clone()));
    tokio::spawn(sweep_storage(engine.clone()));
    tokio::spawn(engine.timelines.clone().maintain(engine.clone()));
    tokio::spawn(engine.teardown.clone().retry_failures());
    engine.tasks.spawn(pack_checkpoints(engine.clone()));
    engine.tasks.spawn(remove_chunks(engine.clone()));
}

async fn keep_headroom(engine: Arc<Engine>, min_free_mb: u64) {
    loop {
        sleep(SHORT_INTERVAL).await;
        MemoryInfo::find_limits();
        engine.pool.empty_if_disk_is_low(&engine.runtime.disk).await;
        // If no sandbox is idle, nothing more can be done.
        let _ = engine.capacity.free_host_memory(min_free_mb).await;
    }
}

/// What no call waits for, such as a new sandbox's record, soon survives a power cut too.
async fn sync_records(engine: Arc<Engine>) {
    loop {
        sleep(SHORT_INTERVAL).await;
        if !engine.storage.store.is_synced() {
            let store = engine.storage.store.clone();
            let _ = blocking(move || Ok(store.sync()?)).await;
        }
    }
}

async fn expire_snapshots(engine: Arc<Engine>) {
    loop {
        let removed = engine.snapshots.remove_expired().await;
        let removed =
            removed.inspect_err(|error| tracing::warn!("cannot expire snapshots: {error}"));
        sleep(if removed.is_ok() { SHORT_INTERVAL } else { LONG_INTERVAL }).await;
    }
}

/// A sandbox's own task ends it on time.
async fn unpark_expiring(engine: Arc<Engine>) {
    loop {
        sleep(EXPIRY_LEAD.unsigned_abs() / 3).await;
        let sandboxes = engine.sandboxes.lock().all();
        let is_parked = |it: &&Arc<Sandbox>| it.status().state == State::Hibernated;
        let due = sandboxes.iter().filter(is_parked).filter(|it| it.needs_task(&engine.limits));
        due.for_each(|sandbox| sandbox.command(TaskCommand::Check));
    }
}

async fn resize_disk_pool(engine: Arc<Engine>) {
    let mut has_failed = false;
    loop {
        let pool = engine.runtime.disk_pool.clone();
        let pause = blocking(move || pool.balance().map_err(Error::internal)).await;
        if let (false, Err(error)) = (std::mem::replace(&mut has_failed, pause.is_err()), &pause) {
            tracing::warn!("cannot resize the disk pool: {error}");
        }
        sleep(pause.unwrap_or(SHORT_INTERVAL)).await;
    }
}

/// It rests for as long as it has worked, and so takes at most half of a core.
async fn pack_checkpoints(engine: Arc<Engine>) {
    let (mut pause, mut has_failed) = (PACKING_INTERVAL, false);
    while engine.closing.run_until_cancelled(sleep(pause)).await.is_some() {
        let (store, began) = (engine.runtime.checkpoints.clone(), Instant::now());
        let worked = blocking(move || store.balance().map_err(Error::internal)).await;
        if matches!(worked, Ok(false)) {
            pause = PACKING_INTERVAL;
            continue;
        }
        pause = began.elapsed();
        if let (false, Err(error)) = (std::mem::replace(&mut has_failed, worked.is_err()), worked) {
            tracing::warn!("a checkpoint stays as it is for now: {error}");
        }
        // Its sandbox may have ended meanwhile.
        engine.storage.collect_garbage().await;
    }
}

async fn remove_chunks(engine: Arc<Engine>) {
    loop {
        let store = engine.runtime.checkpoints.clone();
        let removed = blocking(move || store.remove_released().map_err(Error::internal)).await;
        let removed = removed.inspect_err(|it| tracing::warn!("cannot remove unused chunks: {it}"));
        let released = engine.runtime.checkpoints.has_released.notified();
        let next = timeout(if removed.is_ok() { LONG_INTERVAL } else { RETRY }, released);
        if engine.closing.run_until_cancelled(next).await.is_none() {
            return;
        }
    }
}

async fn sweep_storage(engine: Arc<Engine>) {
    loop {
        let storage = engine.storage.clone();
        if let Err(error) = blocking(move || storage.sweep()).await {
            tracing::warn!("cannot remove old files and tombstones: {error}");
        }
        sleep(LONG_INTERVAL).await;
    }
}
