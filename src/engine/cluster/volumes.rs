//! Volumes in a cluster. Each stays on the host that has made it, and the catalog says which.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::Member;
use super::placement::Needs;
use super::replica::{Item, VOLUME};
use super::requests::Request;
use crate::cluster::catalog::{Expected, Place};
use crate::engine::mounts::volumes::check_unused;
use crate::engine::{Code, Engine, Filter, Owner, Result, VolumeInfo};
use crate::store::{MountSource, SandboxConfig, VolumeRecord};

const REMOVAL_ATTEMPTS: u32 = 60;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SharedVolume {
    pub record: VolumeRecord,
    pub host: String,
}

impl Member {
    pub(super) fn volume_item(&self, record: VolumeRecord) -> (Place, Item) {
        let place = Place::new(VOLUME, &record.owner, &record.name);
        (place, Item::Volume(SharedVolume { record, host: self.host_id.clone() }))
    }

    pub(super) fn shared_volumes(&self, owner: Option<&Owner>) -> Vec<SharedVolume> {
        self.replica.select(VOLUME, owner.map(Owner::to_string).as_deref(), |item| match item {
            Item::Volume(volume) => Some(volume.clone()),
            _ => None,
        })
    }

    pub fn volume_records(&self, owner: &Owner) -> Vec<VolumeRecord> {
        self.shared_volumes(Some(owner)).into_iter().map(|it| it.record).collect()
    }

    pub(super) fn host_of_volume(&self, owner: &Owner, name: &str) -> Option<String> {
        match &*self.replica.get(&Place::new(VOLUME, &owner.to_string(), name))?.0 {
            Item::Volume(volume) => Some(volume.host.clone()),
            _ => None,
        }
    }

    /// For one that is about to be recorded here.
    pub(in crate::engine) async fn share_volume(
        &self,
        owner: &Owner,
        record: VolumeRecord,
    ) -> Result<()> {
        let is_ours = self.host_of_volume(owner, &record.name).is_some_and(|it| it == self.host_id);
        let (place, item) = self.volume_item(record);
        if self
            .put(&place, &item, if is_ours { Expected::Anything } else { Expected::Absent })
            .await?
        {
            return Ok(());
        }
        let host = self.host_of_volume(owner, &place.name).unwrap_or_default();
        let remedy = match self.live_hosts().contains(&host) {
            true => "try again",
            false => "wait until that is back, or if its disk is lost, remove the volume first",
        };
        let (name, host) = (place.name, self.name_of(&host));
        Err(Code::Unavailable.because(format!("the volume {name} is on the host {host}; {remedy}")))
    }

    pub(in crate::engine) async fn unshare_volume(&self, owner: &Owner, name: &str) -> Result<()> {
        self.remove(&Place::new(VOLUME, &owner.to_string(), name)).await.map(drop)
    }

    /// One that exists is kept, and gets the size if that is given.
    pub async fn create_volume(
        self: &Arc<Self>,
        owner: &Owner,
        name: &str,
        size_mb: Option<u64>,
    ) -> Result<VolumeInfo> {
        let best = || self.candidates(&Needs::default()).into_iter().next();
        let host = self.host_of_volume(owner, name).or_else(|| self.is_draining().then(best)?);
        let host = host.unwrap_or(self.host_id.clone());
        self.ask(&host, Request::CreateVolume { owner: owner.clone(), name: name.into(), size_mb })
            .await
    }

    /// Those of a host that does not answer show no use.
    pub async fn list_volumes(self: &Arc<Self>, owner: &Owner) -> Vec<VolumeInfo> {
        let shared = self.shared_volumes(Some(owner));
        let mut hosts = self.live_hosts();
        hosts.retain(|host| shared.iter().any(|it| it.host == *host));
        let answers = self.gather(hosts, |_| Request::Volumes { owner: owner.clone() }).await;
        let mut measured: Vec<VolumeInfo> =
            answers.into_iter().flat_map(|it| it.1.unwrap_or(Vec::new())).collect();
        let describe = |SharedVolume { record, host }| {
            let VolumeRecord { name, size_mb, created_at, in_pool: is_limited, .. } = record;
            let found =
                measured.iter().position(|it| it.name == name).map(|at| measured.swap_remove(at));
            let unmeasured = VolumeInfo {
                name,
                size_mb,
                used_mb: 0,
                is_limited,
                created_at,
                sandboxes: Vec::new(),
                host: None,
            };
            VolumeInfo { host: Some(self.name_of(&host)), ..found.unwrap_or(unmeasured) }
        };
        shared.into_iter().map(describe).collect()
    }

    /// One whose host is away is only forgotten, and goes if that comes back.
    pub async fn remove_volume(self: &Arc<Self>, owner: &Owner, name: &str) -> Result<()> {
        let host = self.host_of_volume(owner, name).unwrap_or(self.host_id.clone());
        match self.live_hosts().contains(&host) {
            true => {
                self.ask(&host, Request::RemoveVolume { owner: owner.clone(), name: name.into() })
                    .await
            }
            false => {
                check_unused(name, &self.users_of_volume(owner, name).await?)?;
                self.unshare_volume(owner, name).await
            }
        }
    }

    /// The ids of the sandboxes and snapshots that have it.
    async fn users_of_volume(&self, owner: &Owner, name: &str) -> Result<Vec<String>> {
        self.catch_up().await?;
        let source = MountSource::Volume(name.into());
        let has_it = |config: &SandboxConfig| config.mounts.iter().any(|it| it.source == source);
        let sandboxes = self.records(owner, &Filter::default()).await?.into_iter();
        let snapshots = self.shared_snapshots(Some(&owner.to_string()), |it| has_it(&it.config));
        let sandboxes = sandboxes.filter(|it| has_it(&it.config)).map(|it| it.id);
        Ok(sandboxes.chain(snapshots.into_iter().map(|it| it.id)).collect())
    }

    /// In a task of its own, since a call may be waiting for the catalog with the volumes locked.
    pub(super) async fn apply_removed_volume(
        &self,
        engine: &Arc<Engine>,
        place: &Place,
    ) -> Result<()> {
        let (engine, owner, name) = (engine.clone(), place.owner.parse()?, place.name.clone());
        if let Some(id) = engine.volumes.get(&owner, &name).map(|it| it.record().id) {
            tokio::spawn(remove_forgotten(engine, owner, name, id));
        }
        Ok(())
    }
}

/// Boxed, since a removal reads the catalog in turn.
fn remove_forgotten(
    engine: Arc<Engine>,
    owner: Owner,
    name: String,
    id: String,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        // Its sandboxes were killed meanwhile too, and may have yet to end here.
        for attempt in 1..=REMOVAL_ATTEMPTS {
            match engine.remove_forgotten_volume(&owner, &name, &id).await {
                Ok(()) => return,
                Err(_) if attempt < REMOVAL_ATTEMPTS => sleep(Duration::from_secs(1)).await,
                Err(error) => {
                    tracing::warn!(%owner, "the removed volume {name} stays on this host: {error}")
                }
            }
        }
    })
}
