//! Sandboxes: their lifecycle, jobs and files. Requests are typed, and nothing here knows of MCP.

mod access;
mod admission;
mod audit;
mod autosave;
mod awake;
mod boot;
mod channel;
mod checkpoints;
mod create;
mod doctor;
mod downloads;
mod error;
mod fetch;
mod files;
mod holds;
mod host_disk;
mod host_memory;
mod idle;
mod ids;
mod images;
mod initial_envs;
mod input;
mod lifecycle;
mod lifetime;
mod limits;
mod memory;
mod metrics;
mod page;
mod pictures;
mod pool;
mod ports;
mod prune;
mod record_writer;
mod registry;
mod rescue;
mod runs;
mod sandbox;
mod snapshots;
mod task;
mod tidings;
mod tokens;
mod update;
mod upkeep;
mod versions;
mod wake_probe;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Weak};
use std::thread::available_parallelism;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Mutex, OnceCell};
use tokio_util::task::TaskTracker;

use crate::image::Images;
use crate::network::{self, Network};
use crate::quota::{Quotas, Turns};
use crate::runtime::{self, Runtime};
use crate::shelf::Shelf;
use crate::store::{EndReason, Record, Store};
pub use access::Access;
pub use create::NewSandbox;
pub use doctor::Check;
pub use downloads::Download;
use downloads::Downloads;
pub use error::{Code, Error, Result};
pub use files::{Upload, UploadKind};
use ids::Kind;
pub use ids::Owner;
pub use images::ImageInfo;
pub use input::Input;
pub use lifetime::FOR_EVER;
pub use limits::{LEAST, Limits, check_envs};
pub use page::Page;
use pool::Pool;
pub use pool::Settings as PoolSettings;
pub use prune::{Prune, Pruned};
pub use registry::Filter;
use registry::Registry;
pub use runs::{Run, RunOptions};
use sandbox::{Command, Sandbox};
pub use sandbox::{Description, Lease, State};
use snapshots::Snapshots;
pub use snapshots::{NewSnapshot, SnapshotInfo};
pub use tidings::{Reader, Tidings};
pub use tokens::{Bearer, TokenInfo};
pub use update::Update;

pub struct Settings {
    pub runtime: runtime::Settings,
    pub network: network::Settings,
    pub downloads: PathBuf,
    pub audit_log: PathBuf,
    pub default_image: Option<String>,
    pub hibernate_after: Option<Duration>,
    pub autosave: bool,
    /// With less of the host's memory free, idle sandboxes hibernate.
    pub min_free_memory_mb: Option<u64>,
    pub limits: Limits,
    pub pool: PoolSettings,
}

pub struct Engine {
    /// For what the engine owns, and must call back.
    this: Weak<Self>,
    pool: Pool,
    store: Arc<Store>,
    initial_envs: Shelf,
    pub tokens: tokens::Tokens,
    audit: audit::Audit,
    metrics: metrics::Metrics,
    images: Images,
    runtime: Runtime,
    pub network: Arc<Network>,
    pub downloads: Downloads,
    registry: Registry,
    snapshots: Snapshots,
    tasks: TaskTracker,
    /// More boots at once than these would only make each of them slower.
    boots: Turns<Owner>,
    /// The same for hibernations that no caller has asked for. One that a caller has never waits.
    saves: Turns<Owner>,
    reserved_for_saves: checkpoints::Reserved,
    autosave: bool,
    autosaves: autosave::Budget,
    wake_verdicts: wake_probe::Verdicts,
    host_memory: host_memory::HostMemory,
    /// These bound the memory that pictures take, as files and decoded.
    picture_files: Quotas<Owner>,
    decodings: Turns<Owner>,
    fetches: Quotas<Owner>,
    evicting: Mutex<()>,
    /// The instances whose teardown has failed.
    leftovers: Mutex<Vec<String>>,
    closed: OnceCell<Result<()>>,
    default_image: Option<String>,
    hibernate_after: Option<Duration>,
    /// By the image's digest.
    known_versions: Mutex<HashMap<String, versions::Versions>>,
    limits: Limits,
}

impl Engine {
    /// Wakes a sandbox for one call.
    pub async fn enter(&self, owner: &Owner, id_or_name: &str) -> Result<Lease> {
        self.find(owner, id_or_name).await?.enter().await?.confirmed().await
    }

    /// Lists without waking anything. An ended sandbox is shown only if `id` asks for it.
    pub async fn list(
        &self,
        owner: &Owner,
        id: Option<&str>,
        mut filter: Filter,
        cursor: Option<&str>,
    ) -> Result<Page<Description>> {
        let ids = page::after(Kind::Sandbox, cursor)?;
        let Page { items, next_cursor } = {
            let (live, id_of) = (self.registry.lock(), Sandbox::id);
            match id {
                Some(id) if Kind::Sandbox.has_id(id) => Page::of(live.find(owner, id)?, id_of),
                Some(name) if filter.name.get_or_insert(name.into()) != name => Page::of([], id_of),
                _ => Page::of(live.select(owner, ids, &filter), id_of),
            }
        };
        let described = join_all(items.iter().map(|sandbox| sandbox.glance(&self.limits))).await;
        let mut sandboxes: Vec<Description> = described.into_iter().flatten().collect();
        if let Some(id) = id.filter(|id| sandboxes.is_empty() && Kind::Sandbox.has_id(id)) {
            let ended = self.tombstone(owner, id).await?;
            sandboxes.extend(ended.map(|record| Description {
                expires_at: record.ending.as_ref().map(|ending| ending.at),
                record,
                state: State::Ended,
                jobs: Vec::new(),
                usage: None,
            }));
        }
        sandboxes.retain(|sandbox| filter.matches(&sandbox.record));
        Ok(Page { items: sandboxes, next_cursor })
    }

    pub async fn kill(&self, owner: &Owner, id_or_name: &str) -> Result<Vec<String>> {
        kill_all(vec![self.find(owner, id_or_name).await?]).await
    }

    pub async fn kill_matching(&self, owner: &Owner, filter: &Filter) -> Result<Vec<String>> {
        let found = self.registry.lock().select(owner, page::ALL, filter).collect();
        kill_all(found).await
    }

    async fn find(&self, owner: &Owner, id_or_name: &str) -> Result<Arc<Sandbox>> {
        if let Some(found) = self.registry.lock().find(owner, id_or_name)? {
            return Ok(found);
        }
        Err(match self.tombstone(owner, id_or_name).await? {
            Some(record) => Error::ended(&record),
            None => Code::NotFound.because(format!(
                "you have no sandbox with the id or name {:?}; see listSandboxes, or make one \
                 with createSandbox",
                &id_or_name[..id_or_name.floor_char_boundary(200)]
            )),
        })
    }

    async fn tombstone(&self, owner: &Owner, id_or_name: &str) -> Result<Option<Record>> {
        let (store, owner, key) = (self.store.clone(), owner.to_string(), id_or_name.to_owned());
        blocking(move || Ok(store.tombstone(&owner, &key)?)).await
    }
}

async fn kill_all(sandboxes: Vec<Arc<Sandbox>>) -> Result<Vec<String>> {
    for sandbox in &sandboxes {
        sandbox.command(Command::End(EndReason::Killed, "killSandbox was called"));
    }
    join_all(sandboxes.iter().map(|sandbox| sandbox.gone())).await;
    // One that has outlived its task was too late: the daemon is stopping.
    match sandboxes.iter().find(|sandbox| sandbox.holds().is_some()) {
        Some(survivor) => Err(survivor.farewell()),
        None => Ok(sandboxes.iter().map(|sandbox| sandbox.id.clone()).collect()),
    }
}

fn host_cpus() -> usize {
    // Finding out reads several files.
    static CPUS: LazyLock<usize> = LazyLock::new(|| available_parallelism().map_or(1, usize::from));
    *CPUS
}

/// Starts `work` at once, on a thread that may block.
fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = tokio::task::spawn_blocking(work);
    async { task.await.map_err(Error::internal)? }
}
