//! Finds and lists snapshots. In a cluster the catalog has them, and the table only this host's
//! copies and those that it has yet to upload.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;

use super::table::{self, Snapshot, visible_to};
use super::{SnapshotInfo, Snapshots};
use crate::engine::ids::IdKind;
use crate::engine::{Owner, Page, Result, page};
use crate::store::SnapshotRecord;

impl Snapshots {
    pub async fn list(&self, owner: &Owner, cursor: Option<&str>) -> Result<Page<SnapshotInfo>> {
        let ids = page::after(IdKind::Snapshot, cursor)?;
        if self.storage.cluster.is_some() {
            let rest = self.all(owner).await?.into_iter();
            return Ok(Page::of(rest.filter(|it| Some(&*it.record.id) > cursor), |it| {
                &it.record.id
            }));
        }
        let (table, is_visible) = (self.table.lock(), visible_to(owner));
        let visible =
            table.range::<str, _>(ids).map(|(_, it)| it).filter(|it| is_visible(&it.record));
        Ok(Page::of(visible.map(|it| self.info(it)), |it| &it.record.id))
    }

    /// In order of id.
    pub async fn all(&self, owner: &Owner) -> Result<Vec<SnapshotInfo>> {
        self.catch_up().await?;
        Ok(self.select(Some(owner), visible_to(owner)))
    }

    pub fn name_of(&self, owner: &Owner, id: &str) -> Option<String> {
        self.known(owner, id).ok()?.name
    }

    pub fn count_of(&self, owner: &Owner) -> usize {
        let own = self.table.owned_by(owner);
        let Some(cluster) = &self.storage.cluster else { return own.len() };
        let unshared = own.iter().filter(|it| !cluster.is_shared(&it.record));
        cluster.count_snapshots(&owner.to_string(), visible_to(owner)) + unshared.count()
    }

    /// Fetches nothing.
    pub(in crate::engine) async fn resolve(
        &self,
        owner: &Owner,
        id_or_name: &str,
    ) -> Result<SnapshotRecord> {
        self.catch_up().await?;
        self.known(owner, id_or_name)
    }

    /// For a copy or a rollback, after which it is no longer idle. In a cluster, an id is taken to
    /// have just been resolved, here or by the host that has passed the call on.
    pub(in crate::engine) async fn obtain(
        &self,
        owner: &Owner,
        id_or_name: &str,
    ) -> Result<Arc<Snapshot>> {
        let snapshot = match &self.storage.cluster {
            None => self.table.find(owner, id_or_name)?,
            Some(cluster) => {
                let record = match self.known(owner, id_or_name) {
                    Ok(record) if record.id == id_or_name => record,
                    _ => self.resolve(owner, id_or_name).await?,
                };
                Box::pin(cluster.fetch_snapshot(&record)).await?;
                let snapshot = self.table.find(owner, &record.id)?;
                cluster.note_snapshot_use(record, self.limits.max_idle_time);
                snapshot
            }
        };
        let now = Timestamp::now();
        if let Some(listed) = self.table.lock().get_mut(&snapshot.record.id) {
            let listed = Arc::make_mut(listed);
            (listed.record.last_used, listed.idle_since) = (now, Instant::now());
        }
        let (store, id) = (self.storage.store.clone(), snapshot.record.id.clone());
        self.tasks.spawn_blocking(move || store.note_snapshot_use(&id, now));
        Ok(snapshot)
    }

    /// Of one owner or of all, as last heard of, in order of id.
    pub(in crate::engine) fn select(
        &self,
        owner: Option<&Owner>,
        is_wanted: impl Fn(&SnapshotRecord) -> bool,
    ) -> Vec<SnapshotInfo> {
        let owner = owner.map(Owner::to_string);
        let is_owned = |it: &SnapshotRecord| owner.as_ref().is_none_or(|owner| it.owner == *owner);
        let own = self.table.select(|it| is_owned(&it.record) && is_wanted(&it.record)).into_iter();
        let Some(cluster) = &self.storage.cluster else {
            return own.map(|it| self.info(&it)).collect();
        };
        let shared = cluster.shared_snapshots(owner.as_deref(), is_wanted).into_iter();
        let unshared = own.filter(|it| !cluster.is_shared(&it.record)).map(|it| self.info(&it));
        let mut all: Vec<_> = shared.map(|it| self.shared_info(it)).chain(unshared).collect();
        all.sort_by(|a, b| a.record.id.cmp(&b.record.id));
        all
    }

    pub(super) fn info(&self, snapshot: &Snapshot) -> SnapshotInfo {
        SnapshotInfo {
            record: snapshot.record.clone(),
            expires_at: snapshot.expires_at(&self.limits),
        }
    }

    pub(super) fn shared_info(&self, record: SnapshotRecord) -> SnapshotInfo {
        SnapshotInfo { expires_at: self.shared_expiry(&record), record }
    }

    /// The hosts have no clock in common but the wall's, so here downtime counts as idleness.
    pub(super) fn shared_expiry(&self, record: &SnapshotRecord) -> Option<Timestamp> {
        let idle = self.limits.max_idle_time.map(std::time::Duration::from_secs_f64);
        record.expires_at.or(idle.map(|idle| record.last_used + idle))
    }

    pub(in crate::engine) async fn catch_up(&self) -> Result<()> {
        match &self.storage.cluster {
            Some(cluster) => Box::pin(cluster.catch_up()).await,
            None => Ok(()),
        }
    }

    fn known(&self, owner: &Owner, id_or_name: &str) -> Result<SnapshotRecord> {
        let own = || Ok(self.table.find(owner, id_or_name)?.record.clone());
        let Some(cluster) = &self.storage.cluster else { return own() };
        let (whose, is_visible) = (owner.to_string(), visible_to(owner));
        let named = || {
            cluster
                .shared_snapshots(Some(&whose), |it| it.name.as_deref() == Some(id_or_name))
                .pop()
        };
        match cluster.shared_snapshot(&whose, id_or_name).or_else(named) {
            Some(record) => {
                Some(record).filter(is_visible).ok_or_else(|| table::unknown(id_or_name))
            }
            None => own(),
        }
    }
}
