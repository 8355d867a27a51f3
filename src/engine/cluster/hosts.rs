//! What each host says of itself, and this host's view of all of them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::try_join_all;
use procfs::{CpuInfo, Current};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Member;
use super::requests::Request;
use crate::engine::{Engine, Owner, Result, blocking, host_cpus};
use crate::runtime::MemoryInfo;

/// How many of its images and snapshots a host names, so that its row stays small.
const MAX_CACHED: usize = 64;

/// It stays the same while a daemon runs.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Profile {
    pub name: String,
    pub address: String,
    version: String,
    pub cpus: usize,
    pub memory_mb: u64,
    /// Equal for hosts whose CPUs can do the same.
    pub cpu_kind: String,
    /// As runsc names them. Empty if its runsc cannot pin them.
    pub cpu_features: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Load {
    pub is_draining: bool,
    pub awake: usize,
    pub free_memory_mb: u64,
    pub free_disk_mb: u64,
    /// The [`tag`] of each image and snapshot that it has lately used.
    pub cached: Vec<u32>,
    pub owners: BTreeMap<String, OwnerUsage>,
}

/// What counts in an owner's budgets.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct OwnerUsage {
    pub sandboxes: usize,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

#[derive(Clone)]
pub(super) struct Host {
    pub id: String,
    session: i64,
    pub profile: Arc<Profile>,
    pub load: Load,
    pub is_live: bool,
    has_left: bool,
}

#[derive(Default)]
pub(super) struct View {
    pub own: (Arc<Profile>, Load),
    /// By id, this one too.
    pub hosts: BTreeMap<String, Host>,
    /// When each last failed to answer.
    pub silent: HashMap<String, Instant>,
    /// By owner, of the sandboxes that no live host has.
    pub without_host: HashMap<String, OwnerUsage>,
}

#[derive(Serialize, Deserialize)]
pub struct HostInfo {
    pub name: String,
    pub id: String,
    pub address: String,
    pub state: HostState,
    /// It is the one that has answered.
    pub is_current: bool,
    pub version: String,
    pub sandboxes: usize,
    pub awake: usize,
    pub cpus: usize,
    pub memory_mb: u64,
    pub free_memory_mb: u64,
    pub free_disk_mb: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostState {
    Ready,
    Draining,
    Stopped,
    /// Its lease has run out.
    Lost,
}

pub(super) fn tag(id: &str) -> u32 {
    crc32fast::hash(id.as_bytes())
}

impl Profile {
    pub async fn of(member: &Member, engine: &Engine) -> Result<Self> {
        let cpu = CpuInfo::current().ok();
        let flags =
            cpu.as_ref().and_then(|it| it.get_field(0, "flags").or(it.get_field(0, "Features")));
        Ok(Self {
            name: member.name.clone(),
            address: member.settings.address.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            cpus: host_cpus(),
            memory_mb: MemoryInfo::of_host()?.total_mb,
            cpu_kind: format!(
                "{:.16}",
                blake3::hash(flags.unwrap_or_default().as_bytes()).to_hex()
            ),
            cpu_features: engine.runtime.cpu_features().await,
        })
    }
}

impl Member {
    /// For the next renewal of the lease, which must wait for no measurement.
    pub(super) async fn measure_load(self: &Arc<Self>) -> Result<()> {
        let (member, engine) = (self.clone(), self.engine()?);
        blocking(move || {
            let owners = engine.sandboxes.lock().owners();
            let usage = |owner: Owner| (owner.to_string(), engine.capacity.usage_here(&owner));
            let load = Load {
                is_draining: member.is_draining.load(Ordering::SeqCst),
                awake: engine.sandboxes.count_active(),
                free_memory_mb: engine.capacity.free_memory_mb()?,
                free_disk_mb: engine.runtime.disk.free_mb()?,
                cached: member.cached(&engine).iter().take(MAX_CACHED).map(|id| tag(id)).collect(),
                owners: owners.into_iter().map(usage).collect(),
            };
            member.view.write().own.1 = load;
            Ok(())
        })
        .await
    }

    pub(super) async fn read_hosts(&self) -> Result<()> {
        let known: HashMap<_, _> =
            self.view.read().hosts.values().map(|it| (it.session, it.profile.clone())).collect();
        let rows = self.hosts.list(&Vec::from_iter(known.keys().copied())).await?;
        let hosts = rows.into_iter().filter_map(|row| {
            let profile = row.profile.map(Arc::new).or_else(|| known.get(&row.session).cloned())?;
            let crate::cluster::hosts::HostRow { id, session, load, is_live, has_left, .. } = row;
            Some((id.clone(), Host { id, session, profile, load, is_live, has_left }))
        });
        self.view.write().hosts = hosts.collect();
        Ok(())
    }

    pub(super) fn name_of(&self, host: &str) -> String {
        self.view.read().hosts.get(host).map_or(host.into(), |it| it.profile.name.clone())
    }

    /// In order of id.
    pub(super) fn live_hosts(&self) -> Vec<String> {
        let view = self.view.read();
        let is_live = |it: &&Host| it.is_live || it.id == self.host_id;
        view.hosts.values().filter(is_live).map(|it| it.id.clone()).collect()
    }

    pub(super) fn other_live_hosts(&self) -> Vec<String> {
        self.live_hosts().into_iter().filter(|id| *id != self.host_id).collect()
    }

    /// As of the others' last heartbeats.
    pub fn usage_elsewhere(&self, owner: &Owner) -> OwnerUsage {
        let (view, owner) = (self.view.read(), owner.to_string());
        let others = view.hosts.values().filter(|it| it.is_live && it.id != self.host_id);
        let usages = others.filter_map(|it| it.load.owners.get(&owner));
        usages.chain(view.without_host.get(&owner)).fold(OwnerUsage::default(), |sum, it| {
            OwnerUsage {
                sandboxes: sum.sandboxes + it.sandboxes,
                memory_bytes: sum.memory_bytes + it.memory_bytes,
                disk_bytes: sum.disk_bytes + it.disk_bytes,
            }
        })
    }

    /// Tries the database, the bucket and every other host.
    pub async fn examine(&self) -> Result<String> {
        self.check_lease()?;
        self.read_hosts().await?;
        self.check_bucket().await?;
        let others = self.reach_all().await?;
        Ok(format!("{} reaches the database, the bucket and {others} other hosts", self.name))
    }

    /// Fails unless every other live host answers. Returns their number.
    pub(super) async fn reach_all(&self) -> Result<usize> {
        let (others, request) = (self.other_live_hosts(), Request::Changed(None));
        Ok(try_join_all(others.iter().map(|host| self.connect(host, Some(&request)))).await?.len())
    }

    /// In order of name.
    pub async fn list_hosts(&self) -> Result<Vec<HostInfo>> {
        let (counts, ()) = (self.directory.count_by_host().await?, self.read_hosts().await?);
        let describe = |Host { id, profile, load, is_live, has_left, .. }: &Host| HostInfo {
            name: profile.name.clone(),
            id: id.clone(),
            address: profile.address.clone(),
            state: match (is_live, has_left) {
                (true, _) if load.is_draining => HostState::Draining,
                (true, _) => HostState::Ready,
                (false, true) => HostState::Stopped,
                (false, false) => HostState::Lost,
            },
            is_current: *id == self.host_id,
            version: profile.version.clone(),
            sandboxes: counts.iter().find(|it| it.0.as_ref() == Some(id)).map_or(0, |it| it.1),
            awake: if *is_live { load.awake } else { 0 },
            cpus: profile.cpus,
            memory_mb: profile.memory_mb,
            free_memory_mb: load.free_memory_mb,
            free_disk_mb: load.free_disk_mb,
        };
        let mut hosts: Vec<_> = self.view.read().hosts.values().map(describe).collect();
        hosts.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(hosts)
    }
}
