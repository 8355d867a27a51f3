//! Saved state. A checkpoint is one save of a sandbox, and a snapshot is a checkpoint that has a
//! name and a lifetime of its own.
//!
//! A snapshot shares its files with the sandbox that it was taken of and with its copies, so making
//! a copy or deleting the snapshot moves no data.

pub mod autosave;
pub mod checkpoint;
mod lookup;
pub mod table;
pub mod wake_probe;

use std::sync::Arc;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use tokio_util::task::TaskTracker;

use super::capacity::{Capacity, limits};
use super::events::{Event, EventType, Events};
use super::ids::IdKind;
use super::pool::Pool;
use super::sandbox::{Sandbox, SandboxRequest};
use super::storage::{Artifacts, Storage};
use super::{Code, Description, Limits, Owner, Result, blocking};
use crate::store::{Checkpoint, SandboxConfig, SnapshotRecord, Store};
use crate::wire::Remedy;
use table::{Snapshot, SnapshotTable, visible_to};

/// A sandbox's present state, safely on the disk.
pub struct SavedState {
    pub config: SandboxConfig,
    pub checkpoint: Checkpoint,
    pub artifacts: Artifacts,
}

/// A snapshot as a caller sees it.
pub struct SnapshotInfo {
    pub record: SnapshotRecord,
    pub expires_at: Option<Timestamp>,
}

impl SnapshotInfo {
    pub fn is_called(&self, id_or_name: &str) -> bool {
        self.record.id == id_or_name || self.record.name.as_deref() == Some(id_or_name)
    }
}

#[derive(Default)]
pub struct NewSnapshot {
    pub name: Option<String>,
    pub replace: bool,
    pub max_alive_time: Option<f64>,
}

pub struct Snapshots {
    pub(super) table: Arc<SnapshotTable>,
    /// Held from checking a name until the records and the table agree again.
    writing: tokio::sync::Mutex<()>,
    storage: Arc<Storage>,
    capacity: Arc<Capacity>,
    pool: Arc<Pool>,
    limits: Limits,
    tasks: TaskTracker,
    events: Arc<Events>,
}

impl Snapshots {
    pub(super) fn new(
        table: Arc<SnapshotTable>,
        storage: Arc<Storage>,
        capacity: Arc<Capacity>,
        pool: Arc<Pool>,
        tasks: TaskTracker,
        events: Arc<Events>,
    ) -> Self {
        let (writing, limits) = (Default::default(), capacity.limits);
        Self { table, writing, storage, capacity, pool, limits, tasks, events }
    }

    pub async fn create(&self, sandbox: &Sandbox, new: NewSnapshot) -> Result<SnapshotInfo> {
        new.name.as_deref().map(|name| limits::check_name(IdKind::Snapshot, name)).transpose()?;
        let owner = &sandbox.owner;
        self.limits.lifetime(new.max_alive_time)?;
        self.catch_up().await?;
        self.replaced_by(owner, &new)?;
        self.capacity.check_disk_budget(owner)?;
        if let Some(meter) = sandbox.meter() {
            // If too little is freed, the save reports it.
            let _ = self.capacity.free_memory(meter.bytes_to_save() >> 20).await;
        }
        let saved = sandbox.ask(|reply| SandboxRequest::Save(true, reply)).await?;
        let snapshot = self.new_snapshot(sandbox, *saved, &new)?;
        let info = self.info(&snapshot);
        self.add(snapshot, new.replace).await?;
        announce(sandbox, &info.record);
        Ok(info)
    }

    /// Adds one whose checkpoint is safely on the disk.
    pub(super) async fn add_stored(
        &self,
        record: SnapshotRecord,
        artifacts: Artifacts,
    ) -> Result<()> {
        self.add(Snapshot::new(record, artifacts), false).await
    }

    /// Returns the id of a snapshot of a checkpoint that the sandbox is about to let go.
    pub(super) async fn preserve(&self, sandbox: &Sandbox, saved: SavedState) -> Result<String> {
        if self.twin_of(sandbox, &saved).is_none() {
            self.capacity.check_disk_budget(&sandbox.owner)?;
            self.replaced_by(&sandbox.owner, &NewSnapshot::default())?;
        }
        self.preserve_at_any_cost(sandbox, saved).await
    }

    /// The same, whatever the owner's limits. In a cluster, it is uploaded later.
    pub(super) async fn preserve_at_any_cost(
        &self,
        sandbox: &Sandbox,
        saved: SavedState,
    ) -> Result<String> {
        if let Some(id) = self.twin_of(sandbox, &saved) {
            return Ok(id);
        }
        let snapshot = self.new_snapshot(sandbox, saved, &NewSnapshot::default())?;
        let record = snapshot.record.clone();
        self.store_copy(snapshot).await?;
        self.storage.cluster.iter().for_each(|cluster| cluster.note_unshared());
        announce(sandbox, &record);
        Ok(record.id)
    }

    fn twin_of(&self, sandbox: &Sandbox, saved: &SavedState) -> Option<String> {
        let mut owned = self.table.owned_by(&sandbox.owner).into_iter();
        Some(owned.find(|it| it.record.checkpoint == saved.checkpoint)?.record.id.clone())
    }

    fn new_snapshot(
        &self,
        sandbox: &Sandbox,
        saved: SavedState,
        new: &NewSnapshot,
    ) -> Result<Snapshot> {
        let (SavedState { config, checkpoint, artifacts }, created_at) = (saved, Timestamp::now());
        let record = SnapshotRecord {
            id: IdKind::Snapshot.new_id(),
            owner: sandbox.owner.to_string(),
            name: new.name.clone(),
            sandbox: sandbox.id.clone(),
            from_snapshot: sandbox.record().from_snapshot.clone(),
            created_at,
            expires_at: self.limits.lifetime(new.max_alive_time)?.map(|it| created_at + it),
            last_used: created_at,
            config,
            checkpoint,
        };
        Ok(Snapshot::new(record, artifacts))
    }

    async fn add(&self, snapshot: Snapshot, replace: bool) -> Result<()> {
        let owner = snapshot.record.owner.parse()?;
        let new = NewSnapshot { name: snapshot.record.name.clone(), replace, max_alive_time: None };
        // In a cluster, the catalog decides between two of one name.
        let is_alone = self.storage.cluster.is_none();
        let writing = OptionFuture::from(is_alone.then(|| self.writing.lock())).await;
        let mut replaced = self.replaced_by(&owner, &new)?;
        if let Some(cluster) = &self.storage.cluster {
            Box::pin(cluster.share_snapshot(&snapshot, replace)).await?;
        }
        let gone = replaced.clone();
        replaced.push(snapshot.record.id.clone());
        self.exchange(replaced, Some(snapshot)).await?;
        drop(writing);
        gone.iter().for_each(|id| self.publish_removal(&owner, id));
        self.collect_garbage().await;
        Ok(())
    }

    /// In place of any of its id. Only this host's table changes.
    pub(super) async fn store_copy(&self, snapshot: Snapshot) -> Result<()> {
        self.exchange(vec![snapshot.record.id.clone()], Some(snapshot)).await
    }

    /// Only this host's table changes.
    pub(super) async fn drop_copy(&self, id: &str) -> Result<()> {
        if self.table.lock().contains_key(id) {
            self.exchange(vec![id.into()], None).await?;
            self.collect_garbage().await;
        }
        Ok(())
    }

    /// The lifetime counts from now.
    pub async fn set_lifetime(
        &self,
        owner: &Owner,
        id_or_name: &str,
        max_alive_time: f64,
    ) -> Result<SnapshotInfo> {
        let lifetime = self.limits.lifetime(Some(max_alive_time))?;
        let renew = |record: &mut SnapshotRecord| {
            record.last_used = Timestamp::now();
            record.expires_at = lifetime.map(|lifetime| record.last_used + lifetime);
        };
        if let Some(cluster) = &self.storage.cluster
            && let Some(record) =
                cluster.change_snapshot(&self.resolve(owner, id_or_name).await?, renew).await?
        {
            return Ok(self.shared_info(record));
        }
        let _writing = self.writing.lock().await;
        let Snapshot { mut record, artifacts, .. } = (*self.table.find(owner, id_or_name)?).clone();
        renew(&mut record);
        let snapshot = Snapshot::new(record, artifacts);
        let info = self.info(&snapshot);
        self.store_copy(snapshot).await?;
        Ok(info)
    }

    /// Rolls the sandbox back.
    pub async fn restore(&self, sandbox: &Sandbox, id_or_name: &str) -> Result<Description> {
        let record = self.resolve(&sandbox.owner, id_or_name).await?;
        self.storage.cluster.iter().try_for_each(|it| it.check_snapshot_is_usable(&record))?;
        let snapshot = self.obtain(&sandbox.owner, &record.id).await?;
        let name = snapshot.record.name.clone().unwrap_or(snapshot.record.id.clone());
        sandbox.ask(|reply| SandboxRequest::Restore(snapshot, reply)).await?;
        sandbox.timeline.note("restore", &name);
        sandbox.describe(&self.limits).await
    }

    /// Returns its id.
    pub async fn delete(&self, owner: &Owner, id_or_name: &str) -> Result<String> {
        let id = self.resolve(owner, id_or_name).await?.id;
        let removed = self.remove(Some(owner), |it| it.id == id).await?.pop();
        Ok(removed.ok_or_else(|| table::unknown(id_or_name))?.id)
    }

    pub async fn delete_all_of(&self, owner: &Owner) -> Result<()> {
        self.catch_up().await?;
        self.remove(Some(owner), |_| true).await.map(drop)
    }

    /// Of a cluster's, this host removes only those that it has not uploaded.
    pub(super) async fn remove_expired(&self) -> Result<()> {
        let (now, cluster) = (Timestamp::now(), self.storage.cluster.as_ref());
        let is_expired = |it: &Snapshot| {
            it.expires_at(&self.limits).is_some_and(|end| end <= now)
                && cluster.is_none_or(|cluster| !cluster.is_shared(&it.record))
        };
        self.remove_here(is_expired).await.map(drop)
    }

    pub(super) async fn remove_expired_shared(&self) -> Result<()> {
        let now = Timestamp::now();
        let is_expired = |it: &SnapshotRecord| self.shared_expiry(it).is_some_and(|end| end <= now);
        self.remove(None, is_expired).await.map(drop)
    }

    /// Of one owner or of all. Returns the records of those removed.
    pub(super) async fn remove(
        &self,
        owner: Option<&Owner>,
        is_unwanted: impl Fn(&SnapshotRecord) -> bool,
    ) -> Result<Vec<SnapshotRecord>> {
        let Some(cluster) = &self.storage.cluster else {
            let owner = owner.map(Owner::to_string);
            let is_owned =
                |it: &SnapshotRecord| owner.as_ref().is_none_or(|owner| it.owner == *owner);
            return self.remove_here(|it| is_owned(&it.record) && is_unwanted(&it.record)).await;
        };
        let mut removed = Vec::new();
        for SnapshotInfo { record, .. } in self.select(owner, &is_unwanted) {
            if Box::pin(cluster.remove_snapshot(&record, &is_unwanted)).await? {
                self.publish_removal(&record.owner.parse()?, &record.id);
                removed.push(record);
            }
        }
        Ok(removed)
    }

    async fn remove_here(
        &self,
        is_unwanted: impl Fn(&Snapshot) -> bool,
    ) -> Result<Vec<SnapshotRecord>> {
        let writing = self.writing.lock().await;
        let found: Vec<_> =
            self.table.select(is_unwanted).iter().map(|it| it.record.clone()).collect();
        if !found.is_empty() {
            self.exchange(found.iter().map(|record| record.id.clone()).collect(), None).await?;
            drop(writing);
            for SnapshotRecord { owner, id, .. } in &found {
                self.publish_removal(&owner.parse()?, id);
            }
            self.collect_garbage().await;
        }
        Ok(found)
    }

    fn publish_removal(&self, owner: &Owner, id: &str) {
        self.events.publish(owner, || Event::new(EventType::Snapshot, "destroy", id));
    }

    /// Removes what only snapshots that have gone were keeping.
    async fn collect_garbage(&self) {
        self.pool.release_snapshots().await;
        self.storage.collect_garbage().await;
    }

    /// The ids of the snapshots that a new one would replace, if it may be made at all.
    fn replaced_by(&self, owner: &Owner, new: &NewSnapshot) -> Result<Vec<String>> {
        let (count, is_visible) = (self.count_of(owner), visible_to(owner));
        let is_namesake =
            |it: &SnapshotRecord| new.name.is_some() && it.name == new.name && is_visible(it);
        match self.select(Some(owner), is_namesake).first() {
            Some(taken) if new.replace => Ok(vec![taken.record.id.clone()]),
            Some(taken) => Err(Code::Conflict.because(format!(
                "snapshot {} already has that name; choose another, or set replace",
                taken.record.id
            ))),
            None if count >= self.limits.max_snapshots => {
                let message = format!("you have {count} snapshots, the most that this host allows");
                Err(Code::LimitExceeded.because(message).with(Remedy::DeleteSnapshots))
            }
            None => Ok(Vec::new()),
        }
    }

    /// Removes some snapshots and adds one, all or nothing.
    async fn exchange(&self, old: Vec<String>, new: Option<Snapshot>) -> Result<()> {
        let (storage, table) = (self.storage.clone(), self.table.clone());
        blocking(move || {
            let stored = storage.store.exchange_snapshots(&old, new.as_ref().map(|it| &it.record));
            if let Err(error) = stored {
                let old = table.select(|snapshot| old.contains(&snapshot.record.id));
                undo_exchange(&storage.store, &old, new.map(|new| new.record.id));
                return Err(storage.explain_if_disk_full(error.into()));
            }
            let mut table = table.lock();
            old.iter().for_each(|id| drop(table.remove(id)));
            table.extend(new.map(|new| (new.record.id.clone(), Arc::new(new))));
            Ok(())
        })
        .await
    }
}

fn announce(Sandbox { timeline, .. }: &Sandbox, SnapshotRecord { id, name, .. }: &SnapshotRecord) {
    timeline.add_note("snapshot", name.as_ref().unwrap_or(id));
    timeline.publish(EventType::Snapshot, "create", id, || name.clone().unwrap_or_default());
}

/// A write that could not be synced may be in the records all the same.
fn undo_exchange(store: &Store, old: &[Arc<Snapshot>], new: Option<String>) {
    let added = new.filter(|id| old.iter().all(|snapshot| snapshot.record.id != *id));
    let _ = store.exchange_snapshots(added.as_slice(), None);
    for Snapshot { record, .. } in old.iter().map(Arc::as_ref) {
        let _ = store.exchange_snapshots(std::slice::from_ref(&record.id), Some(record));
    }
}
