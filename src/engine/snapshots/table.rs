//! The snapshots that exist, in memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use crate::engine::storage::Artifacts;
use crate::engine::{Code, Error, Limits, Owner, Result};
use crate::store::SnapshotRecord;
use crate::wire::Remedy;

#[derive(Clone)]
pub struct Snapshot {
    pub record: SnapshotRecord,
    pub artifacts: Artifacts,
    pub idle_since: Instant,
}

impl Snapshot {
    pub fn new(record: SnapshotRecord, artifacts: Artifacts) -> Self {
        Self { record, artifacts, idle_since: Instant::now() }
    }

    /// When it will be deleted unless it is used, if ever.
    pub fn expires_at(&self, limits: &Limits) -> Option<Timestamp> {
        limits.expiry(self.record.expires_at, self.idle_since)
    }
}

/// By id.
#[derive(Default)]
pub struct SnapshotTable(Mutex<BTreeMap<String, Arc<Snapshot>>>);

impl SnapshotTable {
    pub fn insert(&self, snapshot: Snapshot) {
        self.lock().insert(snapshot.record.id.clone(), snapshot.into());
    }

    /// In order of id.
    pub fn select(&self, wanted: impl Fn(&Snapshot) -> bool) -> Vec<Arc<Snapshot>> {
        self.lock().values().filter(|snapshot| wanted(snapshot)).cloned().collect()
    }

    pub fn owned_by(&self, owner: &Owner) -> Vec<Arc<Snapshot>> {
        let is_visible = visible_to(owner);
        self.select(|it| is_visible(&it.record))
    }

    pub fn find(&self, owner: &Owner, id_or_name: &str) -> Result<Arc<Snapshot>> {
        let (table, is_visible) = (self.lock(), visible_to(owner));
        let named = table.values().filter(|it| it.record.name.as_deref() == Some(id_or_name));
        let found =
            table.get(id_or_name).into_iter().chain(named).find(|it| is_visible(&it.record));
        found.cloned().ok_or_else(|| unknown(id_or_name))
    }

    pub fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Snapshot>>> {
        self.0.lock()
    }
}

pub fn unknown(id_or_name: &str) -> Error {
    let shown = &id_or_name[..id_or_name.floor_char_boundary(200)];
    let message =
        format!("you have no snapshot with the id or name {shown:?}; it may have expired");
    Code::NotFound.because(message).with(Remedy::FindSnapshot)
}

pub fn visible_to(owner: &Owner) -> impl Fn(&SnapshotRecord) -> bool + use<> {
    let (owner, now) = (owner.to_string(), Timestamp::now());
    move |record| record.owner == owner && record.expires_at.is_none_or(|end| now < end)
}
