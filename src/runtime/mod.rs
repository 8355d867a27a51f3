//! gVisor instances on the host: bundles, cgroups, `runsc`, pausing, checkpoints and teardown.
//!
//! An instance is one life of a sandbox, from a boot or a restore until its processes end. All that
//! it has on the host is named after it: a folder, a cgroup, and files in the run folder. Nothing
//! else is needed to adopt or destroy one, so one teardown serves a failed boot, a kill, and
//! whatever a crashed daemon left behind.

mod agent;

mod binaries;
mod boot;
mod cgroup;
mod checkpoint;
mod checkpoint_store;
mod confine;
mod control;
mod disk;
mod file_copy;
mod host_disk;
mod instance;
mod loading;
mod memory;
mod meter;
pub mod mounts;
mod overhead;
mod panic;
mod paths;
mod pause_state;
mod proc_tracking;
mod process;
pub mod programs;
mod runsc;
mod seccomp;
mod spec;
mod verified;

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::RwLock;
use tokio::sync::OnceCell;

use crate::artifacts::{ArtifactRef, ArtifactStore};
use cgroup::{Cgroup, CgroupTree};
use disk::DiskPool;
use paths::InstancePaths;
use process::Reaper;
use runsc::VersionFlags;

pub use binaries::{Host, RunscOptions, RuntimeBinaries};
pub use boot::{CreatedContainer, InstanceSpec};
pub use cgroup::{Priority, Resources, version as cgroup_version};
pub use checkpoint::{CheckpointFiles, Damaged, Unsealed, parts as checkpoint_parts};
pub use checkpoint_store::{CheckpointStore, Unpacked};
pub use confine::confine;
pub use disk::{Storage, StorageSetting, VolumeDisk};
pub use file_copy::FileExporter;
pub use host_disk::{HostDisk, is_disk_full};
pub use instance::{Instance, Rescuer};
pub use loading::LARGE_BYTES;
pub use memory::MemoryInfo;
pub use meter::{Meter, Usage};
pub use paths::Pipes;
pub use runsc::RunscFailure;

const CHECKPOINTS: &str = "checkpoints";
const SLOTS: &str = "slots";
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Settings {
    /// Holds what must survive a reboot.
    pub state: PathBuf,
    /// The run folder, for FIFOs and other files that are useless after a reboot.
    pub run_dir: PathBuf,
    /// The `runsc` to use, if not the one on the path.
    pub runsc: Option<PathBuf>,
    pub directfs: bool,
    /// systemd runs the daemon, in a mount namespace that is not the host's.
    pub is_service: bool,
    pub storage: StorageSetting,
    /// The budget for checkpoints that are kept unpacked.
    pub unpacked_mb: Option<u64>,
}

pub struct Runtime {
    settings: Settings,
    /// An ordinary user may have none.
    cgroups: Option<Arc<CgroupTree>>,
    /// Caps all instances together.
    parent_cgroup: Option<Cgroup>,
    pub disk: HostDisk,
    pub disk_pool: Arc<DiskPool>,
    reaper: Reaper,
    version_flags: VersionFlags,
    agents: ArtifactStore,
    runscs: ArtifactStore,
    /// Those that are not in the disk pool.
    volumes: ArtifactStore,
    pub checkpoints: Arc<CheckpointStore>,
    /// Shared by collections, so that the disk pool is not closed in the middle of one.
    collecting: RwLock<()>,
    prepared: OnceCell<()>,
    host: OnceCell<Host>,
    /// If set, new guests see no other features of the CPU. They have commas between them.
    cpu_features: std::sync::OnceLock<String>,
}

impl Runtime {
    /// Destroys the instances that an earlier daemon left, but for those that are `wanted`. The
    /// caller holds the state folder's lock.
    pub async fn open(settings: Settings, wanted: &HashSet<&str>) -> Result<Self> {
        let in_state = ["sandboxes", SLOTS].map(|name| settings.state.join(name));
        for folder in in_state.into_iter().chain([settings.run_dir.join("runsc")]) {
            fs::create_dir_all(&folder).with_context(|| format!("creating {folder:?}"))?;
        }
        let store = |name| ArtifactStore::open(&settings.state.join(name));
        let (earlier, checkpoints) =
            (CgroupTree::load_saved(&settings.run_dir), store(CHECKPOINTS)?);
        let cgroups = CgroupTree::claim(&settings.state).map(Arc::new);
        let disk = HostDisk::new(checkpoints.path(), settings.state.join("sandboxes"));
        let runtime = Self {
            parent_cgroup: cgroups.as_ref().map(|tree| tree.load("")),
            cgroups,
            reaper: Reaper::start()?,
            agents: store("agents")?,
            runscs: store("runscs")?,
            volumes: store("volumes")?,
            disk_pool: DiskPool::new(&settings.state, disk.clone(), checkpoints.clone())?,
            checkpoints: Arc::new(CheckpointStore::open(
                checkpoints,
                &settings.state.join("chunks"),
                disk.clone(),
                settings.unpacked_mb,
            )?),
            disk,
            version_flags: VersionFlags::default(),
            collecting: RwLock::default(),
            prepared: OnceCell::new(),
            host: OnceCell::new(),
            cpu_features: Default::default(),
            settings,
        };
        wanted.iter().for_each(|name| runtime.disk_pool.claim(name));
        for entry in fs::read_dir(runtime.settings.state.join("sandboxes"))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            // A leftover that cannot be removed must not stop the daemon from starting.
            if !wanted.contains(&*name)
                && let Err(error) = runtime.destroy(&name).await
            {
                tracing::warn!(instance = name, "cannot remove it: {error:#}");
            }
        }
        earlier.iter().for_each(CgroupTree::remove_if_empty);
        Ok(runtime)
    }

    /// What new sandboxes get, or the remedy for what the host lacks. A failure is not remembered,
    /// so fixing the host needs no restart.
    pub async fn host(self: &Arc<Self>) -> Result<&Host> {
        let detect = || async {
            let host = Host::detect(self).await?;
            let stores = [self.agents.clone(), self.runscs.clone()];
            blocking(move || Ok(stores.iter().try_for_each(|store| store.sweep(|_| false))?))
                .await?;
            Ok(host)
        };
        self.host.get_or_try_init(detect).await
    }

    /// The features of this host's CPU. Empty unless its runsc can hide some from a guest.
    pub async fn cpu_features(self: &Arc<Self>) -> Vec<String> {
        let Ok(host) = self.host().await else { return Vec::new() };
        runsc::cpu_features(&host.binaries.runsc_program(), &self.reaper).await
    }

    /// Must come before the first boot.
    pub fn pin_cpu_features(&self, features: &[String]) {
        let _ = self.cpu_features.set(features.join(","));
    }

    /// The programs with these digests, which stay on the disk while the result lives.
    pub fn acquire_binaries(
        &self,
        runsc: &str,
        agent: &str,
        options: RunscOptions,
    ) -> RuntimeBinaries {
        RuntimeBinaries {
            runsc: self.runscs.acquire(runsc),
            agent: self.agents.acquire(agent),
            options,
        }
    }

    pub fn acquire_checkpoint(&self, id: &str) -> ArtifactRef {
        self.checkpoints.folders.acquire(id)
    }

    /// A folder for a checkpoint that is yet to be written.
    pub fn new_checkpoint(&self) -> ArtifactRef {
        self.checkpoints.folders.acquire_new()
    }

    /// A folder for large files that have no name.
    pub fn scratch(&self) -> &Path {
        self.checkpoints.folders.path()
    }

    /// Removes the checkpoints that nothing refers to. Every record must have been read by now.
    pub fn sweep(&self) -> Result<()> {
        self.volumes.release_all()?;
        self.checkpoints.sweep().and(self.disk_pool.sweep()).and(self.collect())
    }

    /// Removes the checkpoints and programs that have lost their last reference.
    pub fn collect(&self) -> Result<()> {
        let (_collecting, names) = (self.collecting.read(), RefCell::new(Vec::new()));
        let checkpoints = self.checkpoints.folders.collect(|name| {
            names.borrow_mut().push(name.into());
            false
        });
        let [agents, runscs, volumes] =
            [&self.agents, &self.runscs, &self.volumes].map(|store| store.collect(|_| false));
        self.checkpoints.release(&names.borrow());
        self.disk_pool.delete(&names.into_inner())?;
        Ok(checkpoints.and(agents).and(runscs).and(volumes)?)
    }

    /// The disk of a destroyed instance with host storage, as a checkpoint of files alone. None if
    /// it has no files but those of `saved`. The caller has acquired `disk` by the instance's name.
    pub async fn unsaved_files(
        &self,
        disk: ArtifactRef,
        saved: Option<String>,
    ) -> Option<CheckpointFiles> {
        let (pool, name) = (self.disk_pool.clone(), disk.name.clone());
        let bytes = blocking(move || pool.unsaved_bytes(&name, saved.as_deref())).await;
        // If in doubt, it is kept.
        let bytes = bytes.inspect_err(|error| tracing::error!(instance = disk.name, "{error:#}"));
        Some(CheckpointFiles::of_files(disk, bytes.unwrap_or(Some(0))?))
    }

    /// The limits that cannot be enforced on a sandbox with these options, each with its remedy.
    pub fn unenforced_limits(&self, options: RunscOptions) -> Vec<String> {
        let limits = [
            (
                self.cgroups.is_none(),
                "cpus is not enforced, and memory_mb only by killing the offender, with no hard \
                 limit behind that, because the daemon has no cgroup; use the cryobox service, or \
                 a login under systemd with cgroup v2",
            ),
            (
                self.cgroups.as_ref().is_some_and(|tree| !tree.limits_cpu()),
                "cpus is not enforced, because systemd does not delegate the cpu controller to \
                 users here; use the cryobox service, or set Delegate=cpu memory pids for \
                 user@.service",
            ),
            (
                !is_root() && !options.sized_overlay,
                "disk_mb is not enforced, because this runsc cannot do so without root; use the \
                 cryobox service, or a current release of gVisor",
            ),
        ];
        limits.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.into()).collect()
    }

    /// What all sandboxes together may still take before the kernel kills one, in MiB.
    pub fn free_under_cap_mb(&self) -> Option<u64> {
        Some(self.parent_cgroup.as_ref()?.free_bytes()? >> 20)
    }

    /// What gVisor reported, if this instance has died of a panic.
    pub fn panic_of(&self, name: &str) -> Option<String> {
        panic::summary(&self.paths(name))
    }

    /// Whether an instance on these binaries keeps its outside connections through a checkpoint.
    pub async fn checkpoint_keeps_connections(&self, binaries: &RuntimeBinaries) -> bool {
        self.version_flags
            .of(binaries, &self.reaper)
            .await
            .is_ok_and(|it| runsc::keeps_connections(&it))
    }

    /// Removes every trace of an instance, but for a disk on the host, which is left to the next
    /// collection. Safe to repeat, and on one that is half made.
    ///
    /// `runsc delete` is not used. It hangs on a stopped or zombie sandbox, gives up on a damaged
    /// state file, and signals the pid in that file, which after a reboot is someone else's.
    pub async fn destroy(&self, name: &str) -> Result<()> {
        let (paths, own_tree) = (self.paths(name), self.cgroups.clone());
        let paths = blocking(move || {
            // An instance of records format 1 has no `cgroup.json` of its own.
            let shared = || CgroupTree::load_saved(&paths.run_dir).filter(|_| is_root());
            let tree = CgroupTree::load_saved(&paths.folder).or_else(shared);
            let killed = match &tree {
                Some(tree) => tree.load(&paths.name).remove(),
                None => proc_tracking::kill(&paths),
            };
            tree.filter(|tree| Some(tree) != own_tree.as_deref())
                .iter()
                .for_each(CgroupTree::remove_if_empty);
            killed.and(paths.remove_run_files()).map(|()| paths)
        })
        .await?;
        self.clean_up_mounts(&paths).await;
        blocking(move || paths.remove_folder()).await?;
        self.disk_pool.release(name);
        Ok(())
    }

    /// Removes what all instances shared, unless some are left. Blocks.
    pub fn close(&self) {
        let _no_collection = self.collecting.write();
        if let Err(error) = self.checkpoints.remove_released() {
            tracing::warn!("cannot remove unused chunks: {error:#}");
        }
        self.disk_pool
            .close()
            .unwrap_or_else(|error| tracing::warn!("cannot close the disk pool: {error:#}"));
        self.cgroups.iter().for_each(|tree| tree.remove_if_empty());
    }

    /// Does what every boot needs, whichever runsc it is on.
    async fn prepare(&self) -> Result<()> {
        let (cgroups, run_dir) = (self.cgroups.clone(), self.settings.run_dir.clone());
        let prepare = || async {
            if is_root() {
                disk::check_host()?
            } else {
                runsc::check_namespaces(&self.reaper).await?
            }
            blocking(move || cgroups.map_or(Ok(()), |tree| tree.create(&run_dir))).await
        };
        self.prepared.get_or_try_init(prepare).await.copied()
    }

    fn paths(&self, name: &str) -> InstancePaths {
        let folder = self.settings.state.join("sandboxes").join(name);
        InstancePaths { name: name.into(), folder, run_dir: self.settings.run_dir.clone() }
    }
}

fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// Succeeds if `path` is gone, whoever removed it.
fn ignore_missing(removal: std::io::Result<()>, path: &Path) -> Result<()> {
    match removal {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("removing {path:?}")),
    }
}

/// Starts `work` at once, on a thread that may block.
fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = tokio::task::spawn_blocking(work);
    async { task.await? }
}
