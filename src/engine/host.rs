//! What the engine can tell an operator about the host as a whole.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use procfs::{Current, LoadAverage};
use serde::Serialize;

use super::{Engine, Error, Owner, Result, State, host_cpus};
use crate::runtime::{self, Host, MemoryInfo, Storage};
use crate::wire::NetworkMode;

/// What new sandboxes run on.
pub struct HostReport {
    pub runsc_path: PathBuf,
    pub runsc_version: String,
    pub cgroup_version: u8,
    /// Why they do not get host storage, with the remedy.
    pub overlay_because: Option<String>,
    pub has_setuid: bool,
    /// Each with its remedy.
    pub unenforced_limits: Vec<String>,
    /// Why sandboxes cannot have the network that the settings allow.
    pub network_problem: Option<String>,
    /// The id of each sandbox and snapshot that keeps another gVisor, with that one's version.
    pub on_other_runsc: Vec<(String, String)>,
}

/// Totals over all owners.
pub struct Totals {
    pub sandboxes: [(State, usize); 3],
    pub memory_bytes: u64,
    pub disk_free_bytes: u64,
    pub snapshots: usize,
    pub pool_ready: usize,
}

/// How much of the host is left, and who has the rest.
#[derive(Serialize)]
pub struct HostUsage {
    cpus: usize,
    /// Over the last minute.
    load: f32,
    memory_mb: u64,
    memory_available_mb: u64,
    disk_free_mb: u64,
    pool_ready: usize,
    /// For each image and size that is in use. Without it, the number follows the demand.
    pool_size: Option<usize>,
    owners: BTreeMap<String, OwnerUsage>,
}

#[derive(Default, Serialize)]
struct OwnerUsage {
    awake: usize,
    hibernated: usize,
    snapshots: usize,
    memory_mb: u64,
}

impl HostUsage {
    /// Blocks.
    pub fn of(engine: &Engine) -> Result<Self> {
        let (mut owners, all) = (BTreeMap::<_, OwnerUsage>::new(), engine.sandboxes.lock().all());
        for sandbox in all {
            let usage = owners.entry(sandbox.owner.to_string()).or_default();
            let is_awake = sandbox.status().state != State::Hibernated;
            *if is_awake { &mut usage.awake } else { &mut usage.hibernated } += 1;
            usage.memory_mb += sandbox.meter().map_or(0, |meter| meter.memory_bytes() >> 20);
        }
        for snapshot in engine.snapshots.table.select(|_| true) {
            owners.entry(snapshot.record.owner.clone()).or_default().snapshots += 1;
        }
        let memory = MemoryInfo::of_host()?;
        Ok(Self {
            cpus: host_cpus(),
            load: LoadAverage::current().map_err(Error::internal)?.one,
            memory_mb: memory.total_mb,
            memory_available_mb: memory.available_mb,
            disk_free_mb: engine.runtime.disk.free_mb()?,
            pool_ready: engine.pool.ready(),
            pool_size: engine.pool.settings().size,
            owners,
        })
    }
}

impl HostReport {
    /// Fails with the remedy if the host cannot run sandboxes. Only root is shown other owners'
    /// sandboxes and snapshots.
    pub async fn of(engine: &Engine, owner: &Owner) -> anyhow::Result<Self> {
        let host = engine.runtime.host().await?;
        let network = match engine.network.settings.ceiling {
            NetworkMode::None => Ok(()),
            _ => engine.network.check_host().await,
        };
        Ok(Self {
            runsc_path: host.runsc_path.clone(),
            runsc_version: host.runsc_version.clone(),
            cgroup_version: runtime::cgroup_version(),
            overlay_because: match &host.storage {
                Storage::Host => None,
                Storage::Overlay(cause) => Some(cause.clone()),
            },
            has_setuid: host.has_setuid,
            unenforced_limits: engine.runtime.unenforced_limits(host.binaries.options),
            network_problem: network.err().map(|error| format!("{error:#}")),
            on_other_runsc: on_other_runsc(engine, owner, host),
        })
    }

    /// Saves a new sandbox and restores it. Fails unless its processes survive that.
    pub async fn try_hibernation(engine: &Arc<Engine>) -> Result<()> {
        let probed = engine.wake_probe.run(engine, &engine.default_boot_spec().await?, true).await;
        engine.storage.collect_garbage().await;
        probed
    }
}

fn on_other_runsc(engine: &Engine, owner: &Owner, host: &Host) -> Vec<(String, String)> {
    let sandboxes = engine.sandboxes.lock().all().into_iter().map(|sandbox| {
        let record = sandbox.record();
        (record.id.clone(), record.owner.clone(), record.config.runsc.clone())
    });
    let snapshots = engine.snapshots.table.select(|_| true).into_iter().map(|snapshot| {
        let record = &snapshot.record;
        (record.id.clone(), record.owner.clone(), record.config.runsc.clone())
    });
    let mut found: Vec<_> = sandboxes
        .chain(snapshots)
        .filter(|(_, whose, _)| *owner == Owner::Uid(0) || *whose == owner.to_string())
        .filter(|(_, _, runsc)| runsc.digest != host.binaries.runsc.name)
        .map(|(id, _, runsc)| (id, runsc.version))
        .collect();
    found.sort();
    found
}

impl Totals {
    pub fn of(engine: &Engine) -> Result<Self> {
        let all = engine.sandboxes.lock().all();
        let count = |state| (state, all.iter().filter(|it| it.status().state == state).count());
        Ok(Self {
            sandboxes: [State::Running, State::Paused, State::Hibernated].map(count),
            memory_bytes: all.iter().filter_map(|it| Some(it.meter()?.memory_bytes())).sum(),
            disk_free_bytes: engine.runtime.disk.free_mb()? << 20,
            snapshots: engine.snapshots.table.select(|_| true).len(),
            pool_ready: engine.pool.ready(),
        })
    }
}
