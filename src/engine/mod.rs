//! Sandboxes: their lifecycle, jobs and files. Requests are typed, and nothing here knows of any
//! API.
//!
//! | Folder | Job |
//! |---|---|
//! | `sandbox` | One sandbox: its handle, its task, and how it is created and changed |
//! | `agent` | Talking to a sandbox's guest agent: jobs and files |
//! | `snapshots` | Checkpoints, autosave and snapshots |
//! | `capacity` | Limits, and the host's memory and disk |
//! | `pool` | Instances that are started in advance |
//! | `images` | Choosing, managing and building images |
//! | `mounts` | Host folders and volumes |
//! | `timeline` | What has run in each sandbox |
//! | `transfer` | Exports, imports, backups and restores |
//! | `cluster` | This host as one of several |

mod agent;
mod capacity;
mod changes;
mod cluster;
mod error;
mod events;
mod host;
mod ids;
mod images;
mod maintenance;
mod mounts;
mod overview;
mod page;
mod pool;
mod prune;
mod sandbox;
mod secrets;
mod snapshots;
mod startup;
mod storage;
mod teardown;
mod timeline;
mod transfer;
mod verification;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::thread::available_parallelism;
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::network::Network;
use crate::runtime::Runtime;
use crate::util::quota::{FairSemaphore, KeyedSemaphore};
use capacity::Capacity;
use images::Images;
use pool::Pool;
use sandbox::registry::Registry;
use snapshots::{Snapshots, autosave, wake_probe};
use storage::Storage;
use teardown::Teardown;

pub use crate::cluster::{Incoming, Outgoing, Settings as ClusterSettings, Stream};
pub use crate::network::{
    PortReservation, SecretUse, Settings as NetworkSettings, helper as link_helper, placeholder,
};
pub use crate::runtime::mounts::helper as mount_helper;
pub use crate::runtime::{
    HostDisk, Settings as RuntimeSettings, StorageSetting, confine as confine_helper,
};
pub use crate::store::{EndReason, Expiry, Mount, MountSource, Record, Store, Suspension, Token};
pub use agent::fetch::Fetches;
pub use agent::files::{Upload, UploadKind};
pub use agent::follower::{Batch, Follower, LogKind};
pub use agent::input::Input;
pub use agent::jobs::{Run, RunOptions};
pub use agent::lease::Lease;
pub use capacity::admission::MIN_FREE_MB;
pub use capacity::download_usage::{DownloadCharge, DownloadUsage};
pub use capacity::limits::{Limits, MIN_RESOURCES, check_envs};
pub use cluster::{Destination, DrainReport, HostInfo, HostState, Member, Route};
pub use error::{Code, Error, Result};
pub use events::{Event, EventType, StreamItem, Subscription};
pub use host::{HostReport, HostUsage, Totals};
pub use ids::Owner;
pub use images::BuildLog;
pub use images::templates::{
    Action, BuildEvent, BuildPhase, Launch, Observer, Template, TemplateBase, TemplateFiles,
    TemplateRecipe, TemplateStep, check_template_word,
};
pub use images::{Build, BuildReport, ImageInfo, ImageName, ImageTask, Progress, Recipe, Versions};
pub use mounts::{
    Access, Grant, NewMount, Ownership, Share, Shares, VolumeEntry, VolumeFiles, VolumeInfo,
};
pub use overview::{Glance, Overview, Sampler, Search, Sort};
pub use page::Page;
pub use pool::Settings as PoolSettings;
pub use prune::{Prune, Pruned};
pub use sandbox::batch::MAX_COUNT;
pub use sandbox::create::NewSandbox;
pub use sandbox::launch::{Creation, Order};
pub use sandbox::lifetime::NO_LIFETIME;
pub use sandbox::network_policy::NetworkRequest;
pub use sandbox::notices::{NoticeReader, Notices};
pub use sandbox::ports::PortConnection;
pub use sandbox::registry::Filter;
pub use sandbox::update::Update;
pub use sandbox::{Description, Sandbox, State};
pub use secrets::{MAX_VALUE_BYTES as MAX_SECRET_BYTES, NewSecret, SecretInfo, SecretVersion};
pub use snapshots::{NewSnapshot, SnapshotInfo};
pub use timeline::{Entry, History, JobEntry, LatestJob};
pub use transfer::{Export, Import, ImportOptions, Transfer, TransferReport};
pub use verification::Verification;

pub struct Settings {
    pub runtime: RuntimeSettings,
    pub network: NetworkSettings,
    pub default_image: Option<String>,
    pub hibernate_after: Option<Duration>,
    pub autosave: bool,
    /// With less of the host's memory free, idle sandboxes hibernate.
    pub min_free_memory_mb: Option<u64>,
    pub limits: Limits,
    pub pool: PoolSettings,
    /// By a token's name.
    pub shares: BTreeMap<String, Shares>,
    pub cluster: Option<ClusterSettings>,
}

/// Holds the parts together. Its own methods are those that need most of them: opening and
/// closing, and creating, booting and updating a sandbox.
pub struct Engine {
    pub sandboxes: Arc<Registry>,
    pub snapshots: Snapshots,
    pub images: Images,
    pub fetches: Fetches,
    pub network: Arc<Network>,
    pub storage: Arc<Storage>,
    pub capacity: Arc<Capacity>,
    pub limits: Limits,
    pub volumes: Arc<mounts::Volumes>,
    pub events: Arc<events::Events>,
    timelines: Arc<timeline::Timelines>,
    shares: BTreeMap<String, Shares>,
    runtime: Arc<Runtime>,
    pool: Arc<Pool>,
    teardown: Arc<Teardown>,
    tasks: TaskTracker,
    executor: tokio::runtime::Handle,
    /// More boots at once than these would only make each of them slower.
    boots: FairSemaphore<Owner>,
    /// gVisor reads a large checkpoint with over a hundred threads, so few are restored at once.
    large_restores: FairSemaphore<Owner>,
    /// Limits automatic hibernations in the same way. One that a caller asks for never waits.
    saves: FairSemaphore<Owner>,
    /// None if autosave is off.
    autosaves: Option<autosave::Budget>,
    wake_probe: wake_probe::WakeProbe,
    hibernate_after: Option<Duration>,
    transfers: KeyedSemaphore<Owner>,
    closing: CancellationToken,
    closed: OnceCell<Result<()>>,
}

fn host_cpus() -> usize {
    // Finding out reads several files.
    static CPUS: LazyLock<usize> = LazyLock::new(|| available_parallelism().map_or(1, usize::from));
    *CPUS
}

/// Starts `work` at once, on a thread that may block.
pub fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = tokio::task::spawn_blocking(work);
    async { task.await.map_err(Error::internal)? }
}
