//! Destroys instances, and keeps trying if that fails.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Result;
use super::storage::Storage;
use crate::runtime::Runtime;

const RETRY: Duration = Duration::from_secs(10);

pub struct Teardown {
    runtime: Arc<Runtime>,
    storage: Arc<Storage>,
    /// The names of the instances that could not be destroyed.
    failed: Mutex<Vec<String>>,
}

impl Teardown {
    pub fn new(runtime: Arc<Runtime>, storage: Arc<Storage>) -> Self {
        Self { runtime, storage, failed: Mutex::default() }
    }

    pub async fn destroy(&self, instance: &str) {
        if let Err(error) = self.runtime.destroy(instance).await {
            tracing::error!(instance, "teardown failed, and will be tried again: {error:#}");
            self.failed.lock().push(instance.into());
        }
        // Its disk, if that was on the host.
        self.storage.collect_garbage().await;
    }

    /// For a step of a boot, whose failure must leave nothing behind.
    pub async fn destroy_on_error<T>(&self, instance: &str, result: Result<T>) -> Result<T> {
        let result = result.map_err(|error| self.storage.explain_if_disk_full(error));
        if result.is_err() {
            self.destroy(instance).await;
        }
        result
    }

    pub async fn retry_failures(self: Arc<Self>) {
        loop {
            tokio::time::sleep(RETRY).await;
            let failed = std::mem::take(&mut *self.failed.lock());
            for instance in failed {
                if self.runtime.destroy(&instance).await.is_err() {
                    self.failed.lock().push(instance);
                }
                self.storage.collect_garbage().await;
            }
        }
    }
}
