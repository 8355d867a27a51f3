//! The periodic work that no call asks for.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::{Engine, Error, blocking};
use crate::runtime::MemoryInfo;

const SHORT_INTERVAL: Duration = Duration::from_secs(1);
const LONG_INTERVAL: Duration = Duration::from_secs(600);

/// Every record must have been read by now, since whatever none of them refers to is removed.
pub fn start(engine: &Arc<Engine>, min_free_mb: u64) {
    tokio::spawn(keep_headroom(engine.clone(), min_free_mb));
    tokio::spawn(sync_records(engine.clone()));
    tokio::spawn(expire_snapshots(engine.clone()));
    tokio::spawn(resize_disk_pool(engine.clone()));
    tokio::spawn(sweep_storage(engine.clone()));
    tokio::spawn(engine.teardown.clone().retry_failures());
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

async fn sweep_storage(engine: Arc<Engine>) {
    loop {
        let storage = engine.storage.clone();
        if let Err(error) = blocking(move || storage.sweep()).await {
            tracing::warn!("cannot remove old files and tombstones: {error}");
        }
        sleep(LONG_INTERVAL).await;
    }
}
