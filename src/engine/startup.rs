//! Opening the engine, which takes over from the last daemon, and closing it.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use tokio::sync::OnceCell;
use tokio_util::task::TaskTracker;

use super::capacity::{Capacity, host_disk};
use super::events::Events;
use super::images::{BuildLogs, Images};
use super::pool::{Pool, refill};
use super::sandbox::registry::Registry;
use super::timeline::Timelines;

use super::mounts::Volumes;
use super::sandbox::{Sandbox, TaskCommand};
use super::snapshots::Snapshots;
use super::snapshots::table::{Snapshot, SnapshotTable};
use super::snapshots::wake_probe::WakeProbe;
use super::storage::Storage;
use super::teardown::Teardown;
use super::transfer::MAX_TRANSFERS;
use super::{Code, Engine, Fetches, Member, Owner, Result, Settings, host_cpus, maintenance};
use crate::cluster::{self, Cluster};
use crate::network::{Network, Secrets};
use crate::runtime::{MemoryInfo, Runtime};
use crate::store::{Record, Store};
use crate::util::quota::{FairSemaphore, KeyedSemaphore};

/// Idle sandboxes start to hibernate this long before all together would reach their cap.
const MEMORY_MARGIN_MB: u64 = 256;

impl Engine {
    /// Assumes that the last daemon crashed: adopts what the records name, and removes the rest.
    /// The records are read first: if they cannot be, nothing is touched.
    pub async fn open(settings: Settings) -> anyhow::Result<Arc<Self>> {
        let Settings { limits, hibernate_after, .. } = settings;
        let state = settings.runtime.state.clone();
        let cluster = match settings.cluster {
            Some(settings) => Some(Member::new(Box::pin(Cluster::open(settings, &state)).await?)),
            None => cluster::check_never_joined(&state).map(|()| None)?,
        };
        let network = Network::new(settings.network, Secrets::open(state.join("secrets"))?)?;
        let store = Arc::new(Store::open(&state.join("records.db"))?);
        let (records, snapshots, volumes) = (store.live()?, store.snapshots()?, store.volumes()?);
        let owners = records.iter().map(|it| it.owner.parse()).collect::<Result<Vec<_>, _>>()?;
        let instances = records.iter().filter_map(|record| record.instance.as_deref()).collect();

        let runtime = Arc::new(Runtime::open(settings.runtime, &instances).await?);
        let volumes = Arc::new(Volumes::load(volumes, &runtime));
        let storage = Arc::new(Storage::open(&state, store.clone(), runtime.clone(), cluster)?);
        let teardown = Arc::new(Teardown::new(runtime.clone(), storage.clone()));
        let sandboxes = Arc::new(Registry::new(store, limits));
        let table = Arc::new(SnapshotTable::default());
        let pool = Arc::new(Pool::new(settings.pool, teardown.clone(), table.clone()));
        let unpacked = runtime.checkpoints.list_unpacked()?;
        for record in snapshots {
            let artifacts = storage.acquire(&record.config, Some(&record.checkpoint), &unpacked);
            table.insert(Snapshot::new(record, artifacts));
        }
        let capacity = Capacity::new(
            limits,
            runtime.clone(),
            storage.clone(),
            sandboxes.clone(),
            (table.clone(), volumes.clone()),
            pool.clone(),
        );
        let (capacity, tasks) = (Arc::new(capacity), TaskTracker::new());
        let (events, disk) = (Arc::<Events>::default(), &runtime.disk);
        let logs = BuildLogs::new(state.join("build-logs"), events.clone(), disk.clone());
        let engine = Arc::new(Self {
            snapshots: Snapshots::new(
                table,
                storage.clone(),
                capacity.clone(),
                pool.clone(),
                tasks.clone(),
                events.clone(),
            ),
            images: Images::new(storage.clone(), pool.clone(), settings.default_image, logs),
            timelines: Timelines::new(state.join("timelines"), events.clone(), disk.clone()),
            events,
            fetches: Fetches::new(limits.download_mb),
            sandboxes,
            network,
            storage,
            capacity,
            limits,
            volumes,
            shares: settings.shares,
            runtime,
            pool,
            teardown,
            tasks,
            executor: tokio::runtime::Handle::current(),
            boots: FairSemaphore::new(2 * host_cpus()),
            large_restores: FairSemaphore::new((host_cpus() / 4).max(2)),
            saves: FairSemaphore::new(host_cpus()),
            autosaves: settings.autosave.then(Default::default),
            wake_probe: WakeProbe::new(state.join("wakes")),
            hibernate_after,
            transfers: KeyedSemaphore::new(MAX_TRANSFERS),
            closing: Default::default(),
            closed: OnceCell::new(),
        });
        let unparked = engine.recover(records.into_iter().zip(owners), &unpacked);
        // Only now is every artifact referenced, so only now may a task end and remove what it had.
        if let Some(cluster) = engine.cluster() {
            Box::pin(cluster.join(&engine)).await?;
        }
        unparked.iter().for_each(|sandbox| sandbox.command(TaskCommand::Check));

        let default_free = MemoryInfo::of_host()?.reserve_mb() + MEMORY_MARGIN_MB;
        let min_free_mb = settings.min_free_memory_mb.unwrap_or(default_free);
        engine.tasks.spawn(refill::run(engine.clone(), min_free_mb));
        tokio::spawn(host_disk::watch(engine.runtime.disk.clone(), engine.sandboxes.clone()));
        maintenance::start(&engine, min_free_mb);
        Ok(engine)
    }

    /// Hibernates every sandbox. One that cannot be saved is left paused, and named in the error.
    pub async fn close(&self) -> Result<()> {
        let close = || async {
            OptionFuture::from(self.cluster().map(Member::move_out)).await;
            let sandboxes = self.sandboxes.lock().close();
            sandboxes.iter().for_each(|sandbox| sandbox.mailbox.close());
            self.pool.close();
            self.runtime.checkpoints.stop_packing();
            self.closing.cancel();
            self.tasks.close();
            self.tasks.wait().await;
            OptionFuture::from(self.cluster().map(|cluster| cluster.leave())).await;
            self.timelines.write().await;
            self.storage.collect_garbage().await;
            tokio::task::block_in_place(|| self.runtime.close());
            self.storage.store.flush().unwrap_or_else(|error| tracing::warn!("{error:#}"));

            let mut left = self.sandboxes.lock().all();
            left.retain(|sandbox| sandbox.record().instance.is_some());
            let ids: Vec<&str> = left.iter().take(20).map(|sandbox| &*sandbox.id).collect();
            if ids.is_empty() {
                return Ok(());
            }
            Err(Code::Unavailable.because(format!(
                "{} sandboxes could not hibernate, and stay paused for the next daemon, which a \
                 reboot would undo ({}); the daemon's log has the cause; mend that, then run \
                 `cryobox doctor` and `cryobox stop`",
                left.len(),
                ids.join(", ")
            )))
        };
        self.closed.get_or_init(close).await.clone()
    }

    /// Takes in each recorded sandbox. Returns those that need a task.
    fn recover(
        self: &Arc<Self>,
        records: impl Iterator<Item = (Record, Owner)>,
        unpacked: &HashSet<String>,
    ) -> Vec<Arc<Sandbox>> {
        let mut unparked = Vec::new();
        for (record, owner) in records {
            let mut artifacts =
                self.storage.acquire(&record.config, record.checkpoint.as_ref(), unpacked);
            let has_envs = record.initial.is_some_and(|initial| initial.has_envs);
            artifacts.initial_envs =
                has_envs.then(|| self.storage.initial_envs.acquire(&record.id));
            let sandbox = Sandbox::new(self, owner, record, artifacts, false);
            unparked.extend(sandbox.needs_task(&self.limits).then(|| sandbox.clone()));
            self.sandboxes.lock().restore(sandbox);
        }
        unparked
    }
}
