//! Saved state. A checkpoint is one save of a sandbox, and a snapshot is a checkpoint that has a
//! name and a lifetime of its own.
//!
//! A snapshot shares its files with the sandbox that it was taken of and with its copies, so making
//! a copy or deleting the snapshot moves no data.

pub mod autosave;
pub mod checkpoint;
pub mod table;
pub mod wake_probe;

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::capacity::{Capacity, limits};
use super::events::{Event, EventType, Events};
use super::ids::IdKind;
use super::pool::Pool;
use super::sandbox::{Sandbox, SandboxRequest};
use super::storage::{Artifacts, Storage};
use super::{Code, Description, Limits, Owner, Page, Result, blocking, page};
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
        self.replaced_by(owner, &new)?;
        self.capacity.check_disk_budget(owner)?;
        if let Some(meter) = sandbox.meter() {
            // If too little is freed, the save reports it.
            let _ = self.capacity.free_memory(meter.bytes_to_save() >> 20).await;
        }
        let saved = sandbox.ask(|reply| SandboxRequest::Save(true, reply)).await?;
        self.add(sandbox, *saved, new).await
    }

    /// Adds one whose checkpoint is safely on the disk.
    pub(super) async fn add_stored(
        &self,
        record: SnapshotRecord,
        artifacts: Artifacts,
    ) -> Result<()> {
        let _writing = self.writing.lock().await;
        let new = NewSnapshot { name: record.name.clone(), replace: false, max_alive_time: None };
        self.replaced_by(&record.owner.parse()?, &new)?;
        self.exchange(Vec::new(), Some(Snapshot::new(record, artifacts))).await
    }

    /// Returns the id of a snapshot of a checkpoint that the sandbox is about to let go.
    pub(super) async fn preserve(&self, sandbox: &Sandbox, saved: SavedState) -> Result<String> {
        let owned = self.table.owned_by(&sandbox.owner);
        if let Some(taken) = owned.iter().find(|it| it.record.checkpoint == saved.checkpoint) {
            return Ok(taken.record.id.clone());
        }
        self.capacity.check_disk_budget(&sandbox.owner)?;
        let new = NewSnapshot { name: None, replace: false, max_alive_time: None };
        Ok(self.add(sandbox, saved, new).await?.record.id)
    }

    async fn add(
        &self,
        sandbox: &Sandbox,
        saved: SavedState,
        new: NewSnapshot,
    ) -> Result<SnapshotInfo> {
        let SavedState { config, checkpoint, artifacts } = saved;
        let (owner, lifetime) = (&sandbox.owner, self.limits.lifetime(new.max_alive_time)?);

        let writing = self.writing.lock().await;
        let replaced = self.replaced_by(owner, &new)?;
        let created_at = Timestamp::now();
        let record = SnapshotRecord {
            id: IdKind::Snapshot.new_id(),
            owner: owner.to_string(),
            name: new.name,
            sandbox: sandbox.id.clone(),
            from_snapshot: sandbox.record().from_snapshot.clone(),
            created_at,
            expires_at: lifetime.map(|lifetime| created_at + lifetime),
            last_used: created_at,
            config,
            checkpoint,
        };
        let snapshot = Snapshot::new(record, artifacts);
        let info = self.info(&snapshot);
        self.exchange(replaced, Some(snapshot)).await?;
        let (timeline, SnapshotRecord { id, name, .. }) = (&sandbox.timeline, &info.record);
        timeline.add_note("snapshot", name.as_ref().unwrap_or(id));
        timeline.publish(EventType::Snapshot, "create", id, || name.clone().unwrap_or_default());
        drop(writing);
        self.collect_garbage().await;
        Ok(info)
    }

    /// The lifetime counts from now.
    pub async fn set_lifetime(
        &self,
        owner: &Owner,
        id_or_name: &str,
        max_alive_time: f64,
    ) -> Result<SnapshotInfo> {
        let lifetime = self.limits.lifetime(Some(max_alive_time))?;
        let _writing = self.writing.lock().await;
        let Snapshot { mut record, artifacts, .. } = (*self.table.find(owner, id_or_name)?).clone();
        record.last_used = Timestamp::now();
        record.expires_at = lifetime.map(|lifetime| record.last_used + lifetime);
        let (id, snapshot) = (record.id.clone(), Snapshot::new(record, artifacts));
        let info = self.info(&snapshot);
        self.exchange(vec![id], Some(snapshot)).await?;
        Ok(info)
    }

    /// Rolls the sandbox back.
    pub async fn restore(&self, sandbox: &Sandbox, id_or_name: &str) -> Result<Description> {
        let snapshot = self.find_and_touch(&sandbox.owner, id_or_name)?;
        let name = snapshot.record.name.clone().unwrap_or(snapshot.record.id.clone());
        sandbox.ask(|reply| SandboxRequest::Restore(snapshot, reply)).await?;
        sandbox.timeline.note("restore", &name);
        sandbox.describe(&self.limits).await
    }

    pub fn list(&self, owner: &Owner, cursor: Option<&str>) -> Result<Page<SnapshotInfo>> {
        let (table, is_visible) = (self.table.lock(), visible_to(owner));
        let rest = table.range::<str, _>(page::after(IdKind::Snapshot, cursor)?).map(|(_, it)| it);
        let visible = rest.filter(|it| is_visible(it));
        Ok(Page::of(visible.map(|it| self.info(it)), |it| &it.record.id))
    }

    pub fn all(&self, owner: &Owner) -> Vec<SnapshotInfo> {
        self.table.select(visible_to(owner)).iter().map(|it| self.info(it)).collect()
    }

    pub fn name_of(&self, owner: &Owner, id: &str) -> Option<String> {
        self.table.lock().get(id).filter(|it| visible_to(owner)(it))?.record.name.clone()
    }

    pub fn count_of(&self, owner: &Owner) -> usize {
        self.table.owned_by(owner).len()
    }

    /// Returns its id.
    pub async fn delete(&self, owner: &Owner, id_or_name: &str) -> Result<String> {
        let writing = self.writing.lock().await;
        let id = self.table.find(owner, id_or_name)?.record.id.clone();
        self.exchange(vec![id.clone()], None).await?;
        drop(writing);
        self.collect_garbage().await;
        Ok(id)
    }

    pub async fn delete_all_of(&self, owner: &Owner) -> Result<()> {
        let owner = owner.to_string();
        self.remove(|snapshot| snapshot.record.owner == owner).await.map(drop)
    }

    pub(super) async fn remove_expired(&self) -> Result<()> {
        let now = Timestamp::now();
        self.remove(|it| it.expires_at(&self.limits).is_some_and(|end| end <= now)).await.map(drop)
    }

    /// Returns the records of those removed.
    pub(super) async fn remove(
        &self,
        unwanted: impl Fn(&Snapshot) -> bool,
    ) -> Result<Vec<SnapshotRecord>> {
        let writing = self.writing.lock().await;
        let found: Vec<_> =
            self.table.select(unwanted).iter().map(|it| it.record.clone()).collect();
        if !found.is_empty() {
            self.exchange(found.iter().map(|record| record.id.clone()).collect(), None).await?;
            drop(writing);
            self.collect_garbage().await;
        }
        Ok(found)
    }

    /// Finds one for a copy or a rollback, after which it is no longer idle.
    pub(super) fn find_and_touch(&self, owner: &Owner, id_or_name: &str) -> Result<Arc<Snapshot>> {
        let (snapshot, now) = (self.table.find(owner, id_or_name)?, Timestamp::now());
        if let Some(listed) = self.table.lock().get_mut(&snapshot.record.id) {
            let listed = Arc::make_mut(listed);
            (listed.record.last_used, listed.idle_since) = (now, Instant::now());
        }
        let (store, id) = (self.storage.store.clone(), snapshot.record.id.clone());
        self.tasks.spawn_blocking(move || store.note_snapshot_use(&id, now));
        Ok(snapshot)
    }

    /// Removes what only snapshots that have gone were keeping.
    async fn collect_garbage(&self) {
        self.pool.release_snapshots().await;
        self.storage.collect_garbage().await;
    }

    fn info(&self, snapshot: &Snapshot) -> SnapshotInfo {
        let expires_at = snapshot.expires_at(&self.limits);
        SnapshotInfo { record: snapshot.record.clone(), expires_at }
    }

    /// The ids of the snapshots that a new one would replace, if it may be made at all.
    fn replaced_by(&self, owner: &Owner, new: &NewSnapshot) -> Result<Vec<String>> {
        let owned = self.table.owned_by(owner);
        match owned.iter().find(|it| new.name.is_some() && it.record.name == new.name) {
            Some(taken) if new.replace => Ok(vec![taken.record.id.clone()]),
            Some(taken) => Err(Code::Conflict.because(format!(
                "snapshot {} already has that name; choose another, or set replace",
                taken.record.id
            ))),
            None if owned.len() >= self.limits.max_snapshots => {
                let count = owned.len();
                let message = format!("you have {count} snapshots, the most that this host allows");
                Err(Code::LimitExceeded.because(message).with(Remedy::DeleteSnapshots))
            }
            None => Ok(Vec::new()),
        }
    }

    /// Removes some snapshots and adds one, all or nothing.
    async fn exchange(&self, old: Vec<String>, new: Option<Snapshot>) -> Result<()> {
        let (storage, table, events) =
            (self.storage.clone(), self.table.clone(), self.events.clone());
        blocking(move || {
            let stored = storage.store.exchange_snapshots(&old, new.as_ref().map(|it| &it.record));
            if let Err(error) = stored {
                let old = table.select(|snapshot| old.contains(&snapshot.record.id));
                undo_exchange(&storage.store, &old, new.map(|new| new.record.id));
                return Err(storage.explain_if_disk_full(error.into()));
            }
            let mut table = table.lock();
            for gone in old.iter().filter_map(|id| table.remove(id)) {
                let SnapshotRecord { id, owner, .. } = &gone.record;
                if let (Ok(owner), false) =
                    (owner.parse(), new.iter().any(|it| it.record.id == *id))
                {
                    events.publish(&owner, || Event::new(EventType::Snapshot, "destroy", id));
                }
            }
            table.extend(new.map(|new| (new.record.id.clone(), Arc::new(new))));
            Ok(())
        })
        .await
    }
}

/// A write that could not be synced may be in the records all the same.
fn undo_exchange(store: &Store, old: &[Arc<Snapshot>], new: Option<String>) {
    let added = new.filter(|id| old.iter().all(|snapshot| snapshot.record.id != *id));
    let _ = store.exchange_snapshots(added.as_slice(), None);
    for Snapshot { record, .. } in old.iter().map(Arc::as_ref) {
        let _ = store.exchange_snapshots(std::slice::from_ref(&record.id), Some(record));
    }
}
