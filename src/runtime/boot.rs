//! The two ways to get an instance: booting one, and adopting an earlier daemon's.
//!
//! A boot is `runsc create`, then `start` or `restore`. Creating is the slower step, and is the
//! same whatever the guest will hold, so it can be done in advance.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde_json::Value;

use super::confine::Confinement;
use super::disk::{self, Disk, LiveDisk};
use super::loading::{LARGE_BYTES, Loading};
use super::meter::{extra_to_restore_mb, hard_limit_mb};
use super::paths::InstancePaths;
use super::pause_state::PauseStateFile;
use super::runsc::Runsc;
use super::{
    CheckpointFiles, Instance, Pipes, Priority, Resources, Runtime, RuntimeBinaries, agent,
    blocking, spec,
};
use crate::artifacts::ArtifactRef;
use crate::util::pidfd::Pidfd;

/// All that is fixed when an instance is created.
#[derive(Clone)]
pub struct InstanceSpec {
    spec: Value,
    pub(super) binaries: RuntimeBinaries,
    pub(super) resources: Resources,
    pub(super) disk_slack_bytes: u64,
    /// Topmost first. With host storage, the spec does not name these, and they can change until
    /// the guest starts.
    pub(super) image_layers: Vec<PathBuf>,
    /// Keeps the image from being removed.
    image: Option<ArtifactRef>,
}

impl InstanceSpec {
    /// For a guest that starts afresh, or else from `checkpoint`.
    pub fn new(
        runtime: &Runtime,
        (image, image_layers): (&ArtifactRef, Vec<PathBuf>),
        binaries: &RuntimeBinaries,
        resources: Resources,
        checkpoint: Option<&CheckpointFiles>,
    ) -> Result<Self> {
        let (root, incoming) = match binaries.options.host_storage {
            true => (runtime.disk_pool.empty_root(), 0),
            false => (image_layers[0].clone(), checkpoint.map_or(0, |it| it.disk_bytes)),
        };
        let folders = spec::Folders { root, slots: runtime.slots_folder() };
        Ok(Self {
            spec: match checkpoint.filter(|it| !it.files_only) {
                Some(it) => spec::relocated(runtime.checkpoints.spec(it)?, &folders, binaries)?,
                None => runtime.with_cpu_features(spec::new(&folders, binaries, resources)?),
            },
            binaries: binaries.clone(),
            resources,
            disk_slack_bytes: disk::slack_bytes(resources, incoming),
            image_layers,
            image: Some(image.clone()),
        })
    }

    /// Whether it keeps this image from being removed.
    pub fn has_image(&self, id: &str) -> bool {
        self.image.as_ref().is_some_and(|image| image.name == id)
    }

    /// For host storage with no image, and one of the guest agent's commands in its place.
    pub(super) fn of_probe(
        runtime: &Runtime,
        binaries: &RuntimeBinaries,
        resources: Resources,
        verb: &str,
    ) -> Result<Self> {
        let image_layers = vec![runtime.disk_pool.empty_root()];
        let folders =
            spec::Folders { root: image_layers[0].clone(), slots: runtime.slots_folder() };
        let mut spec = spec::new(&folders, binaries, resources)?;
        spec["process"]["args"] = agent::command(&binaries.agent, verb).into();
        let binaries = binaries.clone();
        Ok(Self { spec, binaries, resources, disk_slack_bytes: 0, image_layers, image: None })
    }

    /// A checkpoint of an earlier cryobox may have none.
    pub fn has_slots(&self) -> bool {
        spec::position_of(&self.spec, crate::wire::MOUNTS_DIR).is_some()
    }

    pub fn is_linked(&self) -> bool {
        self.binaries.options.linked
    }
}

impl PartialEq for InstanceSpec {
    fn eq(&self, other: &Self) -> bool {
        (self.resources, self.disk_slack_bytes) == (other.resources, other.disk_slack_bytes)
            && (&self.binaries.runsc.name, self.binaries.options)
                == (&other.binaries.runsc.name, other.binaries.options)
            && self.spec == other.spec
    }
}

/// An instance in OCI's `created` state: its guest has not started.
pub struct CreatedContainer {
    pub pid: Pid,
    sentry: Pidfd,
    runsc: Runsc,
    disk: Disk,
}

impl CreatedContainer {
    pub fn name(&self) -> &str {
        &self.runsc.paths.name
    }

    pub fn has_exited(&self) -> bool {
        self.sentry.has_exited()
    }

    /// Keeps it from using CPU until it starts.
    pub fn suspend(&self) -> Result<()> {
        self.runsc.paths.cgroup().inspect(|cgroup| cgroup.prioritize(Priority::Normal));
        Ok(self.sentry.signal(Signal::SIGSTOP)?)
    }

    /// Gives it its files. `instance_spec` must equal the one that it was created with.
    pub async fn prepare(
        &mut self,
        instance_spec: &InstanceSpec,
        checkpoint: Option<&CheckpointFiles>,
    ) -> Result<()> {
        self.sentry.signal(Signal::SIGCONT).context("gVisor has died")?;
        self.disk.before_start(&self.runsc.paths, instance_spec, checkpoint).await
    }

    /// Follows `prepare`, and leaves the instance running. A checkpoint must be unpacked. With
    /// `may_load_later`, this may return before all of the guest's memory has been read.
    pub async fn start(
        self,
        instance_spec: &InstanceSpec,
        checkpoint: Option<&CheckpointFiles>,
        may_load_later: bool,
    ) -> Result<(Instance, Pipes)> {
        let Self { pid, runsc, disk, .. } = self;
        let memory_mb = instance_spec.resources.memory_mb;
        let checkpoint = checkpoint.filter(|it| !it.files_only);
        let extra_mb = checkpoint.map_or(0, |it| extra_to_restore_mb(it.memory_bytes));
        if let Some(cgroup) = (extra_mb > 0).then(|| runsc.paths.cgroup()).flatten() {
            cgroup.limit_memory(hard_limit_mb(memory_mb) + extra_mb)?;
        }
        // An overlay's files must be whole before their slack is removed. Any runsc that can have
        // host storage can also restore in the background.
        let is_possible = may_load_later && matches!(disk, Disk::Host(..));
        let background = checkpoint.filter(|it| is_possible && it.size >= LARGE_BYTES);
        match checkpoint {
            Some(checkpoint) => runsc.restore(&disk, checkpoint, background.is_some()).await?,
            None => runsc.start(&disk).await?,
        }
        let loading = background.map(|it| Loading::watch(pid, &it.files.path)).unwrap_or_default();
        let disk = disk.after_start(&runsc.paths, pid).await?;
        let (state_file, pipes) =
            (PauseStateFile::create(&runsc.paths.pause_state())?, runsc.paths.pipes()?);
        let instance = Instance::find(runsc, state_file, disk, memory_mb, loading)?;
        checkpoint.inspect(|checkpoint| instance.meter.after_restore(checkpoint.memory_bytes));
        Ok((instance, pipes))
    }
}

impl Runtime {
    /// After an error, here or later, the caller must [`destroy`](Self::destroy) the name.
    pub async fn create(
        &self,
        name: &str,
        instance_spec: &InstanceSpec,
        priority: Priority,
    ) -> Result<CreatedContainer> {
        self.prepare().await?;
        let paths = self.paths(name);
        fs::create_dir(&paths.folder).context("creating the sandbox's folder")?;
        fs::write(paths.spec(), instance_spec.spec.to_string()).context("writing the OCI spec")?;
        let confinement = self.prepare_confinement(paths.clone(), instance_spec, priority);
        let (disk, confinement) =
            tokio::join!(Disk::create(self, &paths, instance_spec), confinement);
        let disk = disk.context("making the sandbox's disk")?;

        let (stdin, stdout) = paths.make_fifos()?;
        let version_flags = self.version_flags.of(&instance_spec.binaries, &self.reaper).await?;
        let runsc = Runsc {
            paths,
            binaries: instance_spec.binaries.clone(),
            reaper: self.reaper.clone(),
            version_flags,
        };
        runsc.create(&confinement?, &disk, stdin, stdout).await?;
        let pid = runsc.paths.sentry()?;
        let sentry = Pidfd::open(pid).context("gVisor has died")?;
        Ok(CreatedContainer { pid, sentry, runsc, disk })
    }

    /// Takes over an instance that an earlier daemon booted, as that daemon left it.
    pub async fn adopt(
        &self,
        name: &str,
        binaries: &RuntimeBinaries,
        Resources { memory_mb, disk_mb, .. }: Resources,
    ) -> Result<(Instance, Pipes)> {
        let paths = self.paths(name);
        let (state_file, pipes) = (PauseStateFile::open(&paths.pause_state())?, paths.pipes()?);
        let disk = match binaries.options.host_storage {
            true => LiveDisk::on_host(self.disk_pool.clone(), &paths, disk_mb).await?,
            false => LiveDisk::in_overlay(paths.sentry()?, &paths)?,
        };
        let runsc = Runsc {
            paths,
            binaries: binaries.clone(),
            reaper: self.reaper.clone(),
            version_flags: Vec::new(),
        };
        let instance = Instance::find(runsc, state_file, disk, memory_mb, Loading::default())?;
        instance.wait_for_checkpoint().await?;
        Ok((instance, pipes))
    }

    fn with_cpu_features(&self, mut spec: Value) -> Value {
        if let Some(features) = self.cpu_features.get() {
            spec["annotations"][spec::CPU_FEATURES] = features.as_str().into();
        }
        spec
    }

    pub fn has_processes(&self, name: &str) -> bool {
        !self.paths(name).members().is_empty()
    }

    fn prepare_confinement(
        &self,
        paths: InstancePaths,
        instance_spec: &InstanceSpec,
        priority: Priority,
    ) -> impl Future<Output = Result<Confinement>> {
        let (tree, resources) = (self.cgroups.clone(), instance_spec.resources);
        let slots = Some(self.slots_folder());
        let read_only_null = !instance_spec.binaries.options.directfs;
        let layers = match instance_spec.binaries.options.host_storage {
            true => Vec::new(),
            false => instance_spec.image_layers.clone(),
        };
        blocking(move || {
            let mut cgroup_procs = Vec::new();
            if let Some(tree) = tree {
                tree.save_in(&paths.folder)?;
                let memory_mb = hard_limit_mb(resources.memory_mb);
                let cgroup = tree.add(&paths.name, Resources { memory_mb, ..resources })?;
                cgroup.prioritize(priority);
                cgroup_procs = cgroup.cgroup_procs();
            }
            let (fake_cgroup, log) =
                (Some((resources.cpus, resources.memory_mb)), Some(paths.log()));
            Ok(Confinement {
                cgroup_procs,
                fake_cgroup,
                log,
                read_only_null,
                layers,
                slots,
                netns_pid: None,
            })
        })
    }
}
