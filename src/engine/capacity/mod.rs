//! How much of the host sandboxes may have, and what happens when it runs short.
//!
//! | File | Keeps |
//! |---|---|
//! | `limits` | A request within the operator's ceilings |
//! | `admission` | A boot or a save from starting without enough memory or disk |
//! | `budgets` | Each owner within their share, on all hosts together |
//! | `oom` | One sandbox within its memory limit |
//! | `disk_use` | The count of one sandbox's files on host storage up to date |
//! | `host_memory` | All sandboxes together within the host's memory |
//! | `host_disk` | A full disk from damaging sandboxes' files |

pub mod admission;
mod budgets;
pub mod disk_use;
pub mod download_usage;
pub mod host_disk;
pub mod host_memory;
pub mod limits;
pub mod oom;

use std::sync::Arc;

use super::Limits;
use super::mounts::Volumes;
use super::pool::Pool;
use super::sandbox::registry::Registry;
use super::snapshots::table::SnapshotTable;
use super::storage::Storage;
use crate::runtime::Runtime;
use admission::ReservedForSaves;
use download_usage::DownloadUsage;
use host_memory::HostMemoryGuard;

pub struct Capacity {
    pub downloads: DownloadUsage,
    pub(super) limits: Limits,
    runtime: Arc<Runtime>,
    storage: Arc<Storage>,
    sandboxes: Arc<Registry>,
    snapshots: Arc<SnapshotTable>,
    volumes: Arc<Volumes>,
    pool: Arc<Pool>,
    reserved_for_saves: ReservedForSaves,
    host_memory: HostMemoryGuard,
    evicting: tokio::sync::Mutex<()>,
}

impl Capacity {
    pub(super) fn new(
        limits: Limits,
        runtime: Arc<Runtime>,
        storage: Arc<Storage>,
        sandboxes: Arc<Registry>,
        (snapshots, volumes): (Arc<SnapshotTable>, Arc<Volumes>),
        pool: Arc<Pool>,
    ) -> Self {
        Self {
            downloads: DownloadUsage::default(),
            limits,
            runtime,
            storage,
            sandboxes,
            snapshots,
            volumes,
            pool,
            reserved_for_saves: ReservedForSaves::default(),
            host_memory: HostMemoryGuard::default(),
            evicting: Default::default(),
        }
    }
}
