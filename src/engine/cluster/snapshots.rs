//! Snapshots in a cluster. One is in the bucket before it is in the catalog, and a host's own table
//! has only copies, and those that it has yet to upload.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::archives::Origin;
use super::replica::{Item, SNAPSHOT};
use super::{Member, retry, unconfirmed};
use crate::cluster::catalog::{Expected, Place, Write};
use crate::engine::sandbox::boot::BootSpec;
use crate::engine::snapshots::table::Snapshot;
use crate::engine::{Code, Engine, Result};
use crate::store::SnapshotRecord;

/// The catalog hears of a snapshot's use no more often than this.
const USE_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SharedSnapshot {
    pub record: SnapshotRecord,
    pub origin: Origin,
}

fn place(record: &SnapshotRecord) -> Place {
    Place::new(SNAPSHOT, &record.owner, &record.id)
}

impl Member {
    /// Of one owner or of all, expired or not.
    pub(in crate::engine) fn shared_snapshots(
        &self,
        owner: Option<&str>,
        is_wanted: impl Fn(&SnapshotRecord) -> bool,
    ) -> Vec<SnapshotRecord> {
        self.replica.select(SNAPSHOT, owner, |item| match item {
            Item::Snapshot(it) if is_wanted(&it.record) => Some(it.record.clone()),
            _ => None,
        })
    }

    pub(in crate::engine) fn count_snapshots(
        &self,
        owner: &str,
        counts: impl Fn(&SnapshotRecord) -> bool,
    ) -> usize {
        let pick =
            |item: &Item| matches!(item, Item::Snapshot(it) if counts(&it.record)).then_some(());
        self.replica.select(SNAPSHOT, Some(owner), pick).len()
    }

    pub(in crate::engine) fn shared_snapshot(
        &self,
        owner: &str,
        id: &str,
    ) -> Option<SnapshotRecord> {
        Some(self.snapshot_at(&Place::new(SNAPSHOT, owner, id))?.0.record)
    }

    pub(in crate::engine) fn is_shared(&self, record: &SnapshotRecord) -> bool {
        self.replica.get(&place(record)).is_some()
    }

    /// The host that its copies must be on, if there is one.
    pub(super) fn host_needed_by(&self, record: &SnapshotRecord) -> Option<String> {
        match self.snapshot_at(&place(record)) {
            Some((shared, _)) => record.config.has_mounts().then_some(shared.origin.host),
            None => Some(self.host_id.clone()),
        }
    }

    /// Whether it waits for a host that is away.
    pub(in crate::engine) fn is_snapshot_stranded(&self, record: &SnapshotRecord) -> bool {
        self.host_needed_by(record).is_some_and(|host| !self.live_hosts().contains(&host))
    }

    pub(in crate::engine) fn check_snapshot_is_usable(
        &self,
        record: &SnapshotRecord,
    ) -> Result<()> {
        let Some(host) = self.host_needed_by(record).filter(|it| *it != self.host_id) else {
            return Ok(());
        };
        Err(Code::Conflict.because(format!(
            "the snapshot has a mount or volume of the host {}, and this sandbox is not there; make \
             a copy of it instead",
            self.name_of(&host)
        )))
    }

    /// Returns once the bucket has it, and the catalog names it.
    pub(in crate::engine) async fn share_snapshot(
        self: &Arc<Self>,
        snapshot: &Snapshot,
        replace: bool,
    ) -> Result<()> {
        let record = &snapshot.record;
        let is_expired =
            |it: &SnapshotRecord| it.expires_at.is_some_and(|end| end <= Timestamp::now());
        let expired = self
            .shared_snapshots(Some(&record.owner), |it| it.name == record.name && is_expired(it));
        self.upload_snapshot(snapshot).await?;
        match self.put_snapshot(record, replace || !expired.is_empty(), Expected::Absent).await? {
            true => Ok(()),
            false => Err(Code::Conflict
                .because("a snapshot already has that name; choose another, or set replace")),
        }
    }

    /// For those that this host has made by itself, or had before it joined.
    pub(super) async fn share_local_snapshots(self: &Arc<Self>) -> Result<()> {
        let engine = self.engine()?;
        let mut results = Vec::new();
        for snapshot in engine.snapshots.table.select(|it| !self.is_shared(&it.record)) {
            let shared = async {
                self.upload_snapshot(&snapshot).await?;
                let (record, _alone) =
                    (&snapshot.record, self.moves.lock(&snapshot.record.id).await);
                let unnamed = SnapshotRecord { name: None, ..record.clone() };
                let is_wanted = engine.snapshots.table.lock().contains_key(&record.id);
                if !is_wanted || self.put_snapshot(record, false, Expected::Unknown).await? {
                    return Ok(());
                }
                if self.put_snapshot(&unnamed, false, Expected::Unknown).await? {
                    let (snapshot, name) = (&record.id, &record.name);
                    tracing::warn!(snapshot, name, "it loses its name, which another snapshot has");
                } else if !self.is_shared(record) {
                    // It was deleted while it was being fetched.
                    engine.snapshots.drop_copy(&record.id).await?;
                }
                Ok(())
            };
            results.push(shared.await);
        }
        results.into_iter().collect()
    }

    /// Makes sure that this host's table has it.
    pub(in crate::engine) async fn fetch_snapshot(
        self: &Arc<Self>,
        record: &SnapshotRecord,
    ) -> Result<()> {
        let (engine, id) = (self.engine()?, &record.id);
        let is_here = || engine.snapshots.table.lock().contains_key(id);
        if is_here() {
            return Ok(());
        }
        let _alone = self.moves.lock(id).await;
        let Some((SharedSnapshot { record, origin }, _)) =
            self.snapshot_at(&place(record)).filter(|_| !is_here())
        else {
            return Ok(());
        };
        let fetch = self.transfer(move |transfer| {
            let owner = record.owner.parse()?;
            let BootSpec { config, checkpoint, artifacts } =
                transfer.fetch(&owner, (&record.config, Some(&record.checkpoint)), &origin)?;
            let checkpoint = checkpoint.unwrap_or(record.checkpoint.clone());
            Ok(Snapshot::new(SnapshotRecord { config, checkpoint, ..record }, artifacts))
        });
        let fetched = fetch.await.map_err(|error| error.context("cannot fetch the snapshot"))?;
        engine.snapshots.store_copy(fetched).await
    }

    /// Returns the changed record, or None if the catalog does not have it.
    pub(in crate::engine) async fn change_snapshot(
        &self,
        record: &SnapshotRecord,
        change: impl Fn(&mut SnapshotRecord),
    ) -> Result<Option<SnapshotRecord>> {
        for _ in 0..10 {
            let Some((mut shared, revision)) = self.snapshot_at(&place(record)) else {
                return Ok(None);
            };
            change(&mut shared.record);
            let changed = shared.record.clone();
            if self.write_snapshot(shared, false, Expected::Revision(revision)).await? {
                return Ok(Some(changed));
            }
        }
        Err(retry("the snapshot is being changed by other calls"))
    }

    pub(in crate::engine) fn note_snapshot_use(
        self: &Arc<Self>,
        record: SnapshotRecord,
        max_idle: Option<f64>,
    ) {
        let interval = max_idle
            .map_or(USE_INTERVAL, |it| USE_INTERVAL.min(Duration::from_secs_f64(it / 10.0)));
        let (member, now) = (self.clone(), Timestamp::now());
        if record.last_used + interval < now {
            tokio::spawn(
                async move { member.change_snapshot(&record, |it| it.last_used = now).await },
            );
        }
    }

    /// Unless `is_unwanted` no longer holds for it. Returns whether it has gone.
    pub(in crate::engine) async fn remove_snapshot(
        &self,
        record: &SnapshotRecord,
        is_unwanted: impl Fn(&SnapshotRecord) -> bool,
    ) -> Result<bool> {
        let (engine, _alone) = (self.engine()?, self.moves.lock(&record.id).await);
        while let Some((shared, revision)) = self.snapshot_at(&place(record)) {
            if !is_unwanted(&shared.record) {
                return Ok(false);
            }
            let removed = self.catalog.remove(&place(record), Some(revision)).await;
            if self.read_back(removed.map_err(unconfirmed)?).await? {
                break;
            }
            if self.snapshot_at(&place(record)).is_some_and(|it| it.1 == revision) {
                return Err(retry("the cluster's database has lost its latest changes"));
            }
        }
        engine.snapshots.drop_copy(&record.id).await.map(|()| true)
    }

    pub(super) async fn apply_snapshot(
        &self,
        engine: &Engine,
        id: &str,
        item: Option<&Item>,
    ) -> Result<()> {
        let Some(own) = engine.snapshots.table.lock().get(id).cloned() else { return Ok(()) };
        let Some(Item::Snapshot(shared)) = item else {
            return engine.snapshots.drop_copy(id).await;
        };
        let SnapshotRecord { name, expires_at, .. } = shared.record.clone();
        if (&name, expires_at) == (&own.record.name, own.record.expires_at) {
            return Ok(());
        }
        let record = SnapshotRecord { name, expires_at, ..own.record.clone() };
        engine.snapshots.store_copy(Snapshot::new(record, own.artifacts.clone())).await
    }

    fn snapshot_at(&self, place: &Place) -> Option<(SharedSnapshot, i64)> {
        let (item, revision) = self.replica.get(place)?;
        let Item::Snapshot(shared) = &*item else { return None };
        Some(((**shared).clone(), revision))
    }

    async fn upload_snapshot(
        self: &Arc<Self>,
        Snapshot { record, artifacts, .. }: &Snapshot,
    ) -> Result<()> {
        let (config, checkpoint) = (record.config.clone(), Some(record.checkpoint.clone()));
        let (owner, saved) =
            (record.owner.parse()?, BootSpec { config, checkpoint, artifacts: artifacts.clone() });
        self.transfer(move |transfer| transfer.send(&owner, &saved)).await
    }

    async fn put_snapshot(
        &self,
        record: &SnapshotRecord,
        takes_name: bool,
        expected: Expected,
    ) -> Result<bool> {
        self.write_snapshot(
            SharedSnapshot { record: record.clone(), origin: self.origin() },
            takes_name,
            expected,
        )
        .await
    }

    /// The others are not told, since each catches up before it uses a snapshot.
    async fn write_snapshot(
        &self,
        shared: SharedSnapshot,
        takes_alias: bool,
        expected: Expected,
    ) -> Result<bool> {
        let (place, name) = (&place(&shared.record), shared.record.name.clone());
        let item = &Item::Snapshot(shared.into());
        let write = Write {
            place,
            item,
            alias: name.as_deref(),
            takes_alias,
            needs: item.needs(),
            expected,
        };
        self.read_back(self.catalog.put(write).await.map_err(unconfirmed)?).await
    }
}
