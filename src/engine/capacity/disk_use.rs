//! Gives a sandbox with host storage back the room of the files that it deletes.

use std::sync::Arc;
use std::time::Duration;

use crate::engine::blocking;
use crate::runtime::Meter;

const INTERVAL: Duration = Duration::from_millis(250);
const INTERVAL_IF_URGENT: Duration = Duration::from_millis(10);

/// A disk that holds less has no room worth giving back at once.
const SIGNIFICANT_BYTES: u64 = 16 << 20;

/// For a sandbox that runs.
pub async fn watch(meter: Arc<Meter>) {
    // The last call may have been over before its first refresh.
    if meter.disk.needs_refreshing() && meter.disk.used_bytes() > SIGNIFICANT_BYTES {
        refresh(meter.clone(), false).await;
    }
    while meter.disk.needs_refreshing() {
        tokio::time::sleep(if meter.disk.is_refresh_urgent() {
            INTERVAL_IF_URGENT
        } else {
            INTERVAL
        })
        .await;
        refresh(meter.clone(), false).await;
    }
}

/// After a failure, the limit stays as it was until the next try.
pub async fn refresh(meter: Arc<Meter>, is_urgent: bool) {
    if meter.disk.needs_refreshing()
        && let Err(error) = blocking(move || Ok(meter.disk.refresh(is_urgent)?)).await
    {
        tracing::debug!("{error}");
    }
}
