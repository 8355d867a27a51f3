//! How much of each owner's disk budget their downloads take.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::engine::{Code, Owner, Result};

#[derive(Clone, Default)]
pub struct DownloadUsage(Arc<Mutex<HashMap<Owner, Total>>>);

/// In bytes.
#[derive(Default)]
struct Total {
    kept: u64,
    pending: u64,
}

/// The bytes of a download that is not kept yet, which count until this is dropped.
pub struct DownloadCharge {
    usage: DownloadUsage,
    owner: Owner,
    bytes: u64,
}

impl DownloadUsage {
    pub fn kept_by(&self, owner: &Owner) -> u64 {
        self.0.lock().get(owner).map_or(0, |total| total.kept)
    }

    /// Replaces the figures for what is kept, given each download's owner and size.
    pub fn recount(&self, downloads: Vec<(Owner, u64)>) {
        let mut totals = self.0.lock();
        totals.values_mut().for_each(|total| total.kept = 0);
        for (owner, size) in downloads {
            totals.entry(owner).or_default().kept += size;
        }
    }

    pub fn charge(&self, owner: &Owner) -> DownloadCharge {
        DownloadCharge { usage: self.clone(), owner: owner.clone(), bytes: 0 }
    }
}

impl DownloadCharge {
    pub fn owner(&self) -> &Owner {
        &self.owner
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Fails if the owner's other downloads use up `allowance`. It then releases this charge at
    /// once, so that they can go on.
    pub fn add(&mut self, bytes: u64, allowance: u64) -> Result<()> {
        let mut totals = self.usage.0.lock();
        let total = totals.entry(self.owner.clone()).or_default();
        if total.kept + total.pending - self.bytes >= allowance {
            total.pending -= std::mem::take(&mut self.bytes);
            return Err(Code::LimitExceeded.because(
                "your other downloads take the rest of your budget of disk; download less at once",
            ));
        }
        (self.bytes, total.pending) = (self.bytes + bytes, total.pending + bytes);
        Ok(())
    }

    pub fn keep(&mut self) {
        self.release(true);
    }

    fn release(&mut self, keep: bool) {
        let (bytes, mut totals) = (std::mem::take(&mut self.bytes), self.usage.0.lock());
        let total = totals.entry(self.owner.clone()).or_default();
        total.pending -= bytes;
        total.kept += if keep { bytes } else { 0 };
    }
}

impl Drop for DownloadCharge {
    fn drop(&mut self) {
        self.release(false);
    }
}
