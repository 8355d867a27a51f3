//! Volumes: folders that belong to an owner, outlive sandboxes, and can be in several at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::engine::capacity::limits::{MIN_RESOURCES, at_most};
use crate::engine::{Code, Engine, Error, Event, EventType, Member, Owner, Result, blocking};
use crate::runtime::{Runtime, VolumeDisk};
use crate::store::{MountSource, VolumeRecord};

const DEFAULT_SIZE_MB: u64 = 10240;
const MAX_VOLUMES: usize = 1000;
const MAX_NAME_BYTES: usize = 128;

pub struct Volume {
    record: Mutex<VolumeRecord>,
    pub disk: VolumeDisk,
}

#[derive(Default)]
pub struct Volumes {
    /// By owner and name.
    table: Mutex<BTreeMap<(String, String), Arc<Volume>>>,
    changing: tokio::sync::Mutex<()>,
}

#[derive(Serialize, Deserialize)]
pub struct VolumeInfo {
    pub name: String,
    pub size_mb: u64,
    pub used_mb: u64,
    /// Whether the host can hold it to its size.
    pub is_limited: bool,
    pub created_at: Timestamp,
    /// The ids of those that have it.
    pub sandboxes: Vec<String>,
    /// In a cluster, the name of the host that has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

impl Volume {
    pub fn record(&self) -> VolumeRecord {
        self.record.lock().clone()
    }
}

impl Volumes {
    pub(in crate::engine) fn load(records: Vec<VolumeRecord>, runtime: &Runtime) -> Self {
        let volumes = Self::default();
        for record in records {
            volumes.insert(runtime.acquire_volume(&record.id, record.in_pool), record);
        }
        volumes
    }

    pub fn get(&self, owner: &Owner, name: &str) -> Option<Arc<Volume>> {
        self.table.lock().get(&(owner.to_string(), name.into())).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Volume>> {
        self.table.lock().values().cloned().collect()
    }

    pub fn owned_by(&self, owner: &Owner) -> Vec<Arc<Volume>> {
        let (table, owner) = (self.table.lock(), owner.to_string());
        let from_first = table.range((owner.clone(), String::new())..);
        from_first.take_while(|((it, _), _)| *it == owner).map(|(_, it)| it.clone()).collect()
    }

    fn insert(&self, disk: VolumeDisk, record: VolumeRecord) -> Arc<Volume> {
        let key = (record.owner.clone(), record.name.clone());
        let volume = Arc::new(Volume { record: record.into(), disk });
        self.table.lock().insert(key, volume.clone());
        volume
    }
}

impl Engine {
    /// Makes it if there is none.
    pub(in crate::engine) async fn volume(&self, owner: &Owner, name: &str) -> Result<Arc<Volume>> {
        match self.volumes.get(owner, name) {
            Some(volume) => Ok(volume),
            None => self.create_volume(owner, name, None).await,
        }
    }

    /// One that exists is kept, and gets the size if that is given.
    pub async fn create_volume(
        &self,
        owner: &Owner,
        name: &str,
        size_mb: Option<u64>,
    ) -> Result<Arc<Volume>> {
        check_name(name)?;
        let most = self.limits.largest()?.disk_mb;
        let size =
            |asked: u64| at_most("a volume's size in MiB", asked.max(MIN_RESOURCES.disk_mb), most);
        let (size_mb, _alone) =
            (size_mb.map(size).transpose()?, self.volumes.changing.lock().await);
        if let Some(volume) = self.volumes.get(owner, name) {
            let (Some(size_mb), store) = (size_mb, self.storage.store.clone()) else {
                return Ok(volume);
            };
            return blocking(move || {
                volume.disk.set_limit(size_mb << 20)?;
                store.save_volume(&VolumeRecord { size_mb, ..volume.record() })?;
                volume.record.lock().size_mb = size_mb;
                Ok(volume)
            })
            .await;
        }
        if self.volumes.owned_by(owner).len() >= MAX_VOLUMES {
            let most =
                format!("you may have {MAX_VOLUMES} volumes; remove one with `cryobox volume rm`");
            return Err(Code::LimitExceeded.because(most));
        }
        self.capacity.check_disk_budget(owner)?;
        let size_mb = size_mb.unwrap_or(DEFAULT_SIZE_MB.min(most));
        let disk = self.runtime.new_volume(size_mb << 20).await?;
        let volume = self.record_volume(disk, (owner, name), size_mb, Timestamp::now()).await?;
        self.events.publish(owner, || Event::new(EventType::Volume, "create", name));
        Ok(volume)
    }

    /// For one from a backup, whose files are safely on the disk. It yields to one of its name.
    pub(in crate::engine) async fn add_stored_volume(
        &self,
        disk: VolumeDisk,
        VolumeRecord { owner, name, size_mb, created_at, .. }: VolumeRecord,
    ) -> Result<()> {
        let (owner, _alone) = (owner.parse()?, self.volumes.changing.lock().await);
        check_name(&name)?;
        if self.volumes.get(&owner, &name).is_none() {
            self.record_volume(disk, (&owner, &name), size_mb, created_at).await?;
        }
        Ok(())
    }

    pub async fn describe_volume(&self, volume: Arc<Volume>) -> Result<VolumeInfo> {
        let VolumeRecord { owner, name, size_mb, created_at, in_pool, .. } = volume.record();
        let sandboxes = self.users_of(&owner.parse()?, &name);
        let used_mb = blocking(move || Ok(volume.disk.used_bytes()?)).await?.div_ceil(1 << 20);
        Ok(VolumeInfo {
            name,
            size_mb,
            used_mb,
            is_limited: in_pool,
            created_at,
            sandboxes,
            host: None,
        })
    }

    pub async fn list_volumes_here(&self, owner: &Owner) -> Result<Vec<VolumeInfo>> {
        let mut described = Vec::new();
        for volume in self.volumes.owned_by(owner) {
            described.push(self.describe_volume(volume).await?);
        }
        Ok(described)
    }

    pub async fn remove_volume(&self, owner: &Owner, name: &str) -> Result<()> {
        let _alone = self.volumes.changing.lock().await;
        self.remove_volume_alone(owner, name).await
    }

    /// For one that has been removed from the cluster while this host was away.
    pub(in crate::engine) async fn remove_forgotten_volume(
        &self,
        owner: &Owner,
        name: &str,
        id: &str,
    ) -> Result<()> {
        let _alone = self.volumes.changing.lock().await;
        let is_shared =
            self.cluster().is_some_and(|it| it.volume_records(owner).iter().any(|it| it.id == id));
        match self.volumes.get(owner, name).is_some_and(|it| it.disk.id() == id) && !is_shared {
            true => self.remove_volume_alone(owner, name).await,
            false => Ok(()),
        }
    }

    async fn remove_volume_alone(&self, owner: &Owner, name: &str) -> Result<()> {
        let key = (owner.to_string(), name.to_owned());
        // A sandbox that comes after this waits for us, and then makes a new one.
        let volume = self.volumes.table.lock().remove(&key).ok_or_else(|| unknown(name))?;
        let (store, id) = (self.storage.store.clone(), volume.disk.id().to_owned());
        let removal = async {
            check_unused(
                name,
                &[self.users_of(owner, name), self.snapshots_with(owner, name)].concat(),
            )?;
            let is_shared =
                |it: &&Arc<Member>| it.volume_records(owner).iter().any(|it| it.id == id);
            if let Some(cluster) = self.cluster().filter(is_shared) {
                cluster.unshare_volume(owner, name).await?;
            }
            blocking(move || Ok(store.remove_volume(&id)?)).await
        };
        let removed = removal.await;
        match removed {
            Ok(()) => drop(volume),
            Err(_) => drop(self.volumes.table.lock().insert(key, volume)),
        }
        self.storage.collect_garbage().await;
        removed
    }

    async fn record_volume(
        &self,
        disk: VolumeDisk,
        (owner, name): (&Owner, &str),
        size_mb: u64,
        created_at: Timestamp,
    ) -> Result<Arc<Volume>> {
        let (id, in_pool, store) =
            (disk.id().into(), disk.is_in_pool(), self.storage.store.clone());
        let (whose, name) = (owner.to_string(), name.into());
        let record = VolumeRecord { id, owner: whose, name, size_mb, created_at, in_pool };
        if let Some(cluster) = self.cluster() {
            Box::pin(cluster.share_volume(owner, record.clone())).await?;
        }
        let record = blocking(move || Ok(store.save_volume(&record).map(|()| record)?)).await?;
        Ok(self.volumes.insert(disk, record))
    }

    fn snapshots_with(&self, owner: &Owner, name: &str) -> Vec<String> {
        let (snapshots, source) =
            (self.snapshots.table.owned_by(owner), MountSource::Volume(name.into()));
        let records = snapshots.iter().map(|snapshot| &snapshot.record);
        let users =
            records.filter(|it| it.config.mounts.iter().any(|mount| mount.source == source));
        users.map(|record| record.id.clone()).collect()
    }

    fn users_of(&self, owner: &Owner, name: &str) -> Vec<String> {
        let (sandboxes, source) =
            (self.sandboxes.lock().owned_by(owner), MountSource::Volume(name.into()));
        let users = sandboxes.iter().filter(|sandbox| {
            sandbox.record().config.mounts.iter().any(|mount| mount.source == source)
        });
        users.map(|sandbox| sandbox.id.clone()).collect()
    }
}

/// `users` are the ids of the sandboxes and snapshots that have the volume.
pub(in crate::engine) fn check_unused(name: &str, users: &[String]) -> Result<()> {
    users.is_empty().then_some(()).ok_or_else(|| {
        Code::Conflict.because(format!(
            "the volume {name} is in use by {:.200}; kill those sandboxes and delete those snapshots first",
            users.join(", ")
        ))
    })
}

fn check_name(name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    if !starts_well || name.len() > MAX_NAME_BYTES || !name.chars().all(is_plain) {
        return Err(Code::InvalidArgument.because(format!(
            "{:?} is not a volume's name, which has up to {MAX_NAME_BYTES} letters, digits and ._-; \
             a folder of the host goes in mounts",
            format!("{name:.100}")
        )));
    }
    Ok(())
}

fn unknown(name: &str) -> Error {
    let name = format!("{name:.100}");
    Code::NotFound.because(format!("you have no volume {name:?}; see `cryobox volume ls`"))
}
