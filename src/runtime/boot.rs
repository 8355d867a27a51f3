//! The two ways to come by an instance: booting one, and adopting an earlier daemon's.
//!
//! A boot has two halves. Creating is the slower, and is the same whatever the guest will hold, so
//! it can be done ahead of need.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde_json::Value;

use super::confine::{self, Stage};
use super::disk::{self, Disk};
use super::meter::{extra_to_restore_mb, hard_limit_mb};
use super::places::Places;
use super::runsc::Runsc;
use super::stance::Note;
use super::{
    Checkpoint, Instance, Kit, Pipes, Priority, Process, Resources, Runtime, blocking, spec,
};
use crate::shelf::Hold;

/// All that is fixed when an instance is created.
#[derive(Clone)]
pub struct Mould {
    spec: Value,
    pub(super) kit: Kit,
    pub(super) resources: Resources,
    pub(super) spare_disk_bytes: u64,
    /// The spec names the root in this.
    _image: Hold,
}

impl Mould {
    /// For a guest that starts afresh, or else from `checkpoint`.
    pub fn new(
        (image, root): (&Hold, &Path),
        kit: &Kit,
        resources: Resources,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Self> {
        let incoming = checkpoint.map_or(0, |checkpoint| checkpoint.disk_bytes);
        Ok(Self {
            spec: match checkpoint {
                Some(checkpoint) => spec::moved(checkpoint.spec()?, root, kit)?,
                None => spec::new(root, kit, resources)?,
            },
            kit: kit.clone(),
            resources,
            spare_disk_bytes: disk::spare_bytes(resources, incoming),
            _image: image.clone(),
        })
    }

    pub fn is_linked(&self) -> bool {
        self.kit.manner.linked
    }
}

impl PartialEq for Mould {
    fn eq(&self, other: &Self) -> bool {
        (self.resources, self.spare_disk_bytes) == (other.resources, other.spare_disk_bytes)
            && (&self.kit.runsc.name, self.kit.manner) == (&other.kit.runsc.name, other.kit.manner)
            && self.spec == other.spec
    }
}

/// An instance whose guest has yet to start.
pub struct Created {
    pub pid: Pid,
    sentry: Process,
    runsc: Runsc,
    disk: Disk,
    memory_mb: u64,
}

impl Created {
    pub fn name(&self) -> &str {
        &self.runsc.places.name
    }

    pub fn has_exited(&self) -> bool {
        self.sentry.has_exited()
    }

    /// Keeps it from using CPU until it starts.
    pub fn set_aside(&self) -> Result<()> {
        self.runsc.places.cgroup().inspect(|cgroup| cgroup.prioritize(Priority::Normal));
        Ok(self.sentry.signal(Signal::SIGSTOP)?)
    }

    /// Leaves the instance running. A checkpoint must have been verified.
    pub async fn start(self, checkpoint: Option<&Checkpoint>) -> Result<(Instance, Pipes)> {
        let Self { sentry, runsc, disk, memory_mb, .. } = self;
        sentry.signal(Signal::SIGCONT).context("gVisor has died")?;
        let extra_mb = checkpoint.map_or(0, |it| extra_to_restore_mb(it.memory_bytes));
        if let Some(cgroup) = (extra_mb > 0).then(|| runsc.places.cgroup()).flatten() {
            cgroup.limit_memory(hard_limit_mb(memory_mb) + extra_mb)?;
        }
        match checkpoint {
            Some(checkpoint) => runsc.restore(&disk, checkpoint).await?,
            None => runsc.start(&disk).await?,
        }
        disk.trim().await?;
        let (note, pipes) = (Note::create(&runsc.places.stance())?, runsc.places.pipes()?);
        let instance = Instance::find(runsc, note, memory_mb)?;
        checkpoint.inspect(|checkpoint| instance.meter.after_restore(checkpoint.memory_bytes));
        Ok((instance, pipes))
    }
}

impl Runtime {
    /// After an error, here or later, the caller must [`destroy`](Self::destroy) the name.
    pub async fn create(&self, name: &str, mould: &Mould, priority: Priority) -> Result<Created> {
        self.prepare().await?;
        let places = self.places(name);
        fs::create_dir(&places.folder).context("creating the sandbox's folder")?;
        fs::write(places.spec(), mould.spec.to_string()).context("writing the OCI spec")?;
        let stage = self.set_stage(places.clone(), mould, priority);
        let (disk, stage) = tokio::join!(Disk::create(&places, mould, &self.reaper), stage);
        let disk = disk.context("making the sandbox's disk")?;

        let (stdin, stdout) = places.make_fifos()?;
        let dialect = self.dialects.of(&mould.kit, &self.reaper).await?;
        let runsc = Runsc { places, kit: mould.kit.clone(), reaper: self.reaper.clone(), dialect };
        runsc.create(&stage?, &disk, stdin, stdout).await?;
        let pid = runsc.places.sentry()?;
        let sentry = Process::open(pid).context("gVisor has died")?;
        Ok(Created { pid, sentry, runsc, disk, memory_mb: mould.resources.memory_mb })
    }

    /// Takes over an instance that an earlier daemon booted, as that daemon left it.
    pub async fn adopt(&self, name: &str, kit: &Kit, memory_mb: u64) -> Result<(Instance, Pipes)> {
        let places = self.places(name);
        let (note, pipes) = (Note::open(&places.stance())?, places.pipes()?);
        let runsc =
            Runsc { places, kit: kit.clone(), reaper: self.reaper.clone(), dialect: Vec::new() };
        let instance = Instance::find(runsc, note, memory_mb)?;
        instance.finish_writing().await?;
        Ok((instance, pipes))
    }

    pub fn has_processes(&self, name: &str) -> bool {
        !self.places(name).members().is_empty()
    }

    fn set_stage(
        &self,
        places: Places,
        mould: &Mould,
        priority: Priority,
    ) -> impl Future<Output = Result<Stage>> {
        let (tree, resources) = (self.cgroups.clone(), mould.resources);
        let shields_null = !mould.kit.manner.directfs;
        blocking(move || {
            let stand_in = places.folder.join("cgroup");
            confine::write_stand_in(&stand_in, resources)?;
            let mut doors = Vec::new();
            if let Some(tree) = tree {
                tree.note_in(&places.folder)?;
                let memory_mb = hard_limit_mb(resources.memory_mb);
                let cgroup = tree.add(&places.name, Resources { memory_mb, ..resources })?;
                cgroup.prioritize(priority);
                doors = cgroup.doors();
            }
            let (stand_in, log) = (Some(stand_in), Some(places.log()));
            Ok(Stage { doors, stand_in, log, shields_null, linked: None })
        })
    }
}
