//! Snapshots: checkpoints that have a name and a life of their own.
//!
//! A snapshot shares its files with the sandbox that it was taken of and with its copies, so making
//! a copy or deleting the snapshot moves no data.

use jiff::Timestamp;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use tokio::time::Instant;

use super::error::SEE_PRUNE;
use super::holds::Holds;
use super::ids::Kind;
use super::sandbox::Errand;
use super::{Code, Description, Engine, Owner, Page, Result, blocking};
use super::{limits, page};
use crate::locked::Locked;
use crate::store::{self, Checkpoint, Machine};

/// A sandbox's present state, safely on the disk.
pub struct Saved {
    pub machine: Machine,
    pub checkpoint: Checkpoint,
    pub holds: Holds,
}

#[derive(Clone)]
pub struct Snapshot {
    pub record: store::Snapshot,
    pub(super) holds: Holds,
    idle_since: Instant,
}

impl Snapshot {
    pub(super) fn new(record: store::Snapshot, holds: Holds) -> Self {
        Self { record, holds, idle_since: Instant::now() }
    }
}

/// A snapshot as a caller sees it.
pub struct SnapshotInfo {
    pub record: store::Snapshot,
    pub expires_at: Option<Timestamp>,
}

pub struct NewSnapshot {
    pub name: Option<String>,
    pub replace: bool,
    pub max_alive_time: Option<f64>,
}

#[derive(Default)]
pub struct Snapshots {
    by_id: Mutex<BTreeMap<String, Arc<Snapshot>>>,
    /// Held from checking a name until the records and the table agree again.
    writing: tokio::sync::Mutex<()>,
}

impl Snapshots {
    pub fn insert(&self, snapshot: Arc<Snapshot>) {
        self.table().insert(snapshot.record.id.clone(), snapshot);
    }

    /// In order of id.
    pub fn select(&self, wanted: impl Fn(&store::Snapshot) -> bool) -> Vec<Arc<Snapshot>> {
        self.table().values().filter(|snapshot| wanted(&snapshot.record)).cloned().collect()
    }

    pub fn owned_by(&self, owner: &Owner) -> Vec<Arc<Snapshot>> {
        self.select(visible_to(owner))
    }

    pub fn find(&self, owner: &Owner, id_or_name: &str) -> Result<Arc<Snapshot>> {
        let (table, is_visible) = (self.table(), visible_to(owner));
        let named = table.values().filter(|it| it.record.name.as_deref() == Some(id_or_name));
        table
            .get(id_or_name)
            .into_iter()
            .chain(named)
            .find(|it| is_visible(&it.record))
            .cloned()
            .ok_or_else(|| {
                Code::NotFound.because(format!(
                    "you have no snapshot with the id or name {:?}; it may have expired; see \
                 listSnapshots",
                    &id_or_name[..id_or_name.floor_char_boundary(200)]
                ))
            })
    }

    fn table(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Snapshot>>> {
        self.by_id.locked()
    }
}

fn visible_to(owner: &Owner) -> impl Fn(&store::Snapshot) -> bool {
    let (owner, now) = (owner.to_string(), Timestamp::now());
    move |snapshot| snapshot.owner == owner && snapshot.expires_at.is_none_or(|end| now < end)
}

impl Engine {
    pub async fn create_snapshot(
        self: &Arc<Self>,
        owner: &Owner,
        sandbox: &str,
        new: NewSnapshot,
    ) -> Result<SnapshotInfo> {
        new.name.as_deref().map(|name| limits::check_name(Kind::Snapshot, name)).transpose()?;
        let lifetime = self.limits.lifetime(new.max_alive_time)?;
        let sandbox = self.find(owner, sandbox).await?;
        self.displaced_by(owner, &new)?;
        self.check_disk_budget(owner)?;
        if let Some(meter) = sandbox.meter() {
            // If there is not enough even so, the save says that.
            let _ = self.free_memory(meter.bytes_to_save() >> 20).await;
        }
        let Saved { machine, checkpoint, holds } = *sandbox.ask(Errand::Save).await?;

        let writing = self.snapshots.writing.lock().await;
        let displaced = self.displaced_by(owner, &new)?;
        let created_at = Timestamp::now();
        let record = store::Snapshot {
            id: Kind::Snapshot.new_id(),
            owner: owner.to_string(),
            name: new.name,
            sandbox: sandbox.id.clone(),
            created_at,
            expires_at: lifetime.map(|lifetime| created_at + lifetime),
            last_used: created_at,
            machine,
            checkpoint,
        };
        let snapshot = Snapshot::new(record, holds);
        let info = self.snapshot_info(&snapshot);
        self.exchange(displaced, Some(snapshot)).await?;
        drop(writing);
        self.tidy().await;
        Ok(info)
    }

    /// Sets its lifetime, from now.
    pub async fn update_snapshot(
        self: &Arc<Self>,
        owner: &Owner,
        id_or_name: &str,
        max_alive_time: f64,
    ) -> Result<SnapshotInfo> {
        let lifetime = self.limits.lifetime(Some(max_alive_time))?;
        let _writing = self.snapshots.writing.lock().await;
        let Snapshot { mut record, holds, .. } = (*self.snapshots.find(owner, id_or_name)?).clone();
        record.last_used = Timestamp::now();
        record.expires_at = lifetime.map(|lifetime| record.last_used + lifetime);
        let (id, snapshot) = (record.id.clone(), Snapshot::new(record, holds));
        let info = self.snapshot_info(&snapshot);
        self.exchange(vec![id], Some(snapshot)).await?;
        Ok(info)
    }

    /// Finds one for a copy or a rollback, after which it is no longer idle.
    pub(super) fn use_snapshot(&self, owner: &Owner, id_or_name: &str) -> Result<Arc<Snapshot>> {
        let (snapshot, now) = (self.snapshots.find(owner, id_or_name)?, Timestamp::now());
        if let Some(listed) = self.snapshots.table().get_mut(&snapshot.record.id) {
            let listed = Arc::make_mut(listed);
            (listed.record.last_used, listed.idle_since) = (now, Instant::now());
        }
        let (store, id) = (self.store.clone(), snapshot.record.id.clone());
        self.tasks.spawn_blocking(move || store.note_snapshot_use(&id, now));
        Ok(snapshot)
    }

    pub(super) fn snapshot_expiry(&self, snapshot: &Snapshot) -> Option<Timestamp> {
        self.limits.expiry(snapshot.record.expires_at, snapshot.idle_since)
    }

    fn snapshot_info(&self, snapshot: &Snapshot) -> SnapshotInfo {
        SnapshotInfo { record: snapshot.record.clone(), expires_at: self.snapshot_expiry(snapshot) }
    }

    pub async fn restore_snapshot(
        &self,
        owner: &Owner,
        sandbox: &str,
        snapshot: &str,
    ) -> Result<Description> {
        let (sandbox, snapshot) =
            (self.find(owner, sandbox).await?, self.use_snapshot(owner, snapshot)?);
        sandbox.ask(|reply| Errand::Restore(snapshot, reply)).await?;
        sandbox.describe(&self.limits).await
    }

    pub fn list_snapshots(
        &self,
        owner: &Owner,
        cursor: Option<&str>,
    ) -> Result<Page<SnapshotInfo>> {
        let (table, is_visible) = (self.snapshots.table(), visible_to(owner));
        let rest = table.range::<str, _>(page::after(Kind::Snapshot, cursor)?).map(|(_, it)| it);
        let visible = rest.filter(|it| is_visible(&it.record));
        Ok(Page::of(visible.map(|it| self.snapshot_info(it)), |it| &it.record.id))
    }

    /// Returns its id.
    pub async fn delete_snapshot(
        self: &Arc<Self>,
        owner: &Owner,
        id_or_name: &str,
    ) -> Result<String> {
        let writing = self.snapshots.writing.lock().await;
        let id = self.snapshots.find(owner, id_or_name)?.record.id.clone();
        self.exchange(vec![id.clone()], None).await?;
        drop(writing);
        self.tidy().await;
        Ok(id)
    }

    /// Their files go at the next tidying after the result is dropped.
    pub(super) async fn remove_snapshots(
        self: &Arc<Self>,
        unwanted: impl Fn(&Snapshot) -> bool,
    ) -> Result<Vec<Arc<Snapshot>>> {
        let _writing = self.snapshots.writing.lock().await;
        let found: Vec<_> =
            self.snapshots.table().values().filter(|it| unwanted(it)).cloned().collect();
        if !found.is_empty() {
            self.exchange(found.iter().map(|it| it.record.id.clone()).collect(), None).await?;
        }
        Ok(found)
    }

    /// The ids of the snapshots that a new one would replace, if it may be made at all.
    fn displaced_by(&self, owner: &Owner, new: &NewSnapshot) -> Result<Vec<String>> {
        let owned = self.snapshots.owned_by(owner);
        match owned.iter().find(|it| new.name.is_some() && it.record.name == new.name) {
            Some(taken) if new.replace => Ok(vec![taken.record.id.clone()]),
            Some(taken) => Err(Code::Conflict.because(format!(
                "snapshot {} already has that name; choose another, or set replace",
                taken.record.id
            ))),
            None if owned.len() >= self.limits.max_snapshots => {
                Err(Code::LimitExceeded.because(format!(
                    "you have {} snapshots, the most that this host allows; remove some with \
                 deleteSnapshot. {SEE_PRUNE}",
                    owned.len()
                )))
            }
            None => Ok(Vec::new()),
        }
    }

    /// A write that could not be synced may be in the records all the same.
    fn undo_exchange(&self, old: &[String], new: Option<String>) {
        let old = self.snapshots.select(|snapshot| old.contains(&snapshot.id));
        let added = new.filter(|id| old.iter().all(|snapshot| snapshot.record.id != *id));
        let _ = self.store.exchange_snapshots(added.as_slice(), None);
        for Snapshot { record, .. } in old.iter().map(Arc::as_ref) {
            let _ = self.store.exchange_snapshots(std::slice::from_ref(&record.id), Some(record));
        }
    }

    /// Removes some snapshots and adds one, all or nothing.
    async fn exchange(self: &Arc<Self>, old: Vec<String>, new: Option<Snapshot>) -> Result<()> {
        let engine = self.clone();
        blocking(move || {
            let stored = engine.store.exchange_snapshots(&old, new.as_ref().map(|new| &new.record));
            if let Err(error) = stored {
                engine.undo_exchange(&old, new.map(|new| new.record.id));
                return Err(engine.blame_disk(error.into()));
            }
            let mut table = engine.snapshots.table();
            old.iter().for_each(|id| drop(table.remove(id)));
            table.extend(new.map(|new| (new.record.id.clone(), Arc::new(new))));
            Ok(())
        })
        .await
    }
}
