//! The engine's own life: taking over from the last daemon, housekeeping, and stopping.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::sync::{Mutex, OnceCell};
use tokio_util::task::TaskTracker;

use super::audit::Audit;
use super::downloads::Downloads;
use super::metrics::Metrics;
use super::pool::Pool;
use super::sandbox::{Command, Sandbox};
use super::snapshots::Snapshot;
use super::task::{self, Origin};
use super::tokens::Tokens;
use super::wake_probe::Verdicts;
use super::{Code, Engine, Error, Result, Settings, blocking, fetch, host_cpus};
use crate::image::Images;
use crate::network::Network;
use crate::quota::{Quotas, Turns};
use crate::runtime::{Memory, Runtime};
use crate::shelf::Shelf;
use crate::store::Store;

const TOMBSTONE_LIFETIME: SignedDuration = SignedDuration::from_hours(7 * 24);
const HOUSEKEEPING: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(10);
const WATCH: Duration = Duration::from_secs(1);
/// Idle sandboxes start to hibernate this long before all together would reach their cap.
const MEMORY_MARGIN_MB: u64 = 256;

impl Engine {
    /// Assumes that the last daemon crashed: adopts what the records name, and removes the rest.
    /// The records are read first: if they cannot be, nothing is touched.
    pub async fn open(settings: Settings) -> anyhow::Result<Arc<Self>> {
        let state = settings.runtime.state.clone();
        let network = Network::new(settings.network)?;
        let store = Store::open(&state.join("records.db"))?;
        let (records, snapshots) = (store.live()?, store.snapshots()?);
        let owners = records.iter().map(|it| it.owner.parse()).collect::<Result<Vec<_>, _>>()?;
        let instances = records.iter().filter_map(|record| record.instance.as_deref()).collect();
        let (tokens, runtime) = (store.tokens()?, Runtime::open(settings.runtime, &instances));
        let runtime = runtime.await?;
        let download_mb = settings.limits.download_mb;
        let downloads = Downloads::open(settings.downloads, download_mb, runtime.disk.clone())?;
        let images = Images::open(state.join("images"))?;
        let initial_envs = Shelf::open(&state.join("envs"))?;
        let engine = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            tokens: Tokens::new(tokens),
            audit: Audit::new(settings.audit_log),
            metrics: Metrics::new(),
            store: store.into(),
            initial_envs,
            pool: Pool::new(settings.pool),
            network,
            downloads,
            runtime,
            images,
            registry: Default::default(),
            snapshots: Default::default(),
            tasks: TaskTracker::new(),
            boots: Turns::new(2 * host_cpus()),
            saves: Turns::new(host_cpus()),
            reserved_for_saves: Default::default(),
            autosave: settings.autosave,
            autosaves: Default::default(),
            wake_verdicts: Verdicts::new(state.join("wakes")),
            host_memory: Default::default(),
            picture_files: Quotas::new(8),
            decodings: Turns::new(2),
            fetches: Quotas::new(fetch::MAX_FETCHES),
            evicting: Mutex::default(),
            leftovers: Mutex::default(),
            closed: OnceCell::new(),
            default_image: settings.default_image,
            hibernate_after: settings.hibernate_after,
            known_versions: Mutex::default(),
            limits: settings.limits,
        });
        for record in snapshots {
            let holds = engine.hold(&record.machine, Some(&record.checkpoint));
            engine.snapshots.insert(Arc::new(Snapshot::new(record, holds)));
        }
        let mut tasks = Vec::new();
        for (record, owner) in records.into_iter().zip(owners) {
            let mut holds = engine.hold(&record.machine, record.checkpoint.as_ref());
            let has_envs = record.initial.is_some_and(|initial| initial.has_envs);
            holds.initial_envs = has_envs.then(|| engine.initial_envs.hold(&record.id));
            let (sandbox, commands) = Sandbox::new(&engine.network, owner, record, holds, false);
            engine.registry.lock().restore(sandbox.clone());
            tasks.push((sandbox, commands));
        }
        // Only now is everything held, so only now may a task end and remove what it had.
        for (sandbox, commands) in tasks {
            engine.tasks.spawn(task::run(engine.clone(), sandbox, Origin::Recorded, commands));
        }
        let default_free = Memory::of_host()?.reserve_mb() + MEMORY_MARGIN_MB;
        let min_free_mb = settings.min_free_memory_mb.unwrap_or(default_free);
        tokio::spawn(engine.clone().watch_room(min_free_mb));
        engine.tasks.spawn(engine.clone().keep_pool(min_free_mb));
        tokio::spawn(engine.clone().watch_disk());
        tokio::spawn(engine.clone().expire_snapshots());
        tokio::spawn(engine.clone().sync_records());
        tokio::spawn(engine.clone().keep_house());
        tokio::spawn(engine.clone().retry_teardowns());
        Ok(engine)
    }

    /// Hibernates every sandbox. One that cannot be saved is left paused, and named in the error.
    pub async fn close(&self) -> Result<()> {
        let close = || async {
            let sandboxes = self.registry.lock().close();
            sandboxes.iter().for_each(|sandbox| sandbox.command(Command::Close));
            self.pool.close();
            self.tasks.close();
            self.tasks.wait().await;
            if let Some(engine) = self.this.upgrade() {
                engine.tidy().await;
            }
            self.runtime.close();
            self.store.flush().unwrap_or_else(|error| tracing::warn!("{error:#}"));
            let mut left = self.registry.lock().all();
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

    pub(super) async fn destroy(&self, instance: &str) {
        if let Err(error) = self.runtime.destroy(instance).await {
            tracing::error!(instance, "teardown failed, and will be tried again: {error:#}");
            self.leftovers.lock().await.push(instance.into());
        }
    }

    async fn retry_teardowns(self: Arc<Self>) {
        loop {
            tokio::time::sleep(RETRY).await;
            let mut leftovers = std::mem::take(&mut *self.leftovers.lock().await);
            while let Some(instance) = leftovers.pop() {
                if self.runtime.destroy(&instance).await.is_err() {
                    self.leftovers.lock().await.push(instance);
                }
            }
        }
    }

    async fn watch_room(self: Arc<Self>, min_free_mb: u64) {
        loop {
            tokio::time::sleep(WATCH).await;
            self.spare_the_disk().await;
            // If no sandbox is idle, nothing more can be done.
            let _ = self.free_host_memory(min_free_mb).await;
        }
    }

    /// What no call waits for, such as a new sandbox's record, soon survives a power cut too.
    async fn sync_records(self: Arc<Self>) {
        loop {
            tokio::time::sleep(WATCH).await;
            if !self.store.is_synced() {
                let store = self.store.clone();
                let _ = blocking(move || Ok(store.sync()?)).await;
            }
        }
    }

    async fn expire_snapshots(self: Arc<Self>) {
        loop {
            let is_over =
                |it: &Snapshot| self.snapshot_expiry(it).is_some_and(|end| end <= Timestamp::now());
            let removed = self.remove_snapshots(is_over).await.map(|removed| removed.len());
            if matches!(removed, Ok(1..)) {
                self.tidy().await;
            }
            let removed =
                removed.inspect_err(|error| tracing::warn!("cannot expire snapshots: {error}"));
            tokio::time::sleep(if removed.is_ok() { WATCH } else { HOUSEKEEPING }).await;
        }
    }

    async fn keep_house(self: Arc<Self>) {
        loop {
            let engine = self.clone();
            let swept = blocking(move || {
                engine.downloads.remove_expired();
                let (kits, images) = (engine.runtime.sweep(), engine.images.sweep());
                engine.initial_envs.sweep(|_| false).map_err(Error::internal)?;
                engine.store.forget_ended_before(Timestamp::now() - TOMBSTONE_LIFETIME)?;
                kits?;
                Ok(images?)
            });
            if let Err(error) = swept.await {
                tracing::warn!("cannot remove old files and tombstones: {error}");
            }
            tokio::time::sleep(HOUSEKEEPING).await;
        }
    }
}
