//! A lock for each key, which takes no memory while nobody holds it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OwnedMutexGuard};

#[derive(Default)]
pub struct Locks(parking_lot::Mutex<HashMap<String, Weak<Mutex<()>>>>);

impl Locks {
    pub async fn lock(&self, key: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut all = self.0.lock();
            all.retain(|_, lock| lock.strong_count() > 0);
            let lock = all.get(key).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(key.into(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    /// Waits for whoever holds it now.
    pub async fn wait(&self, key: &str) {
        let held = self.0.lock().get(key).and_then(Weak::upgrade);
        if let Some(lock) = held {
            drop(lock.lock().await);
        }
    }
}
