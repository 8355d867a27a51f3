//! Instances and checkpoints that are prepared in advance, so that a caller need not wait.
//!
//! | Entry | What it is | What it saves |
//! |---|---|---|
//! | A ready sandbox | Paused, with Python and a shell started, or a snapshot restored | All of a boot |
//! | A template | A checkpoint of a ready sandbox | Starting Python and importing libraries |
//! | A spare | gVisor's processes, with no guest | `runsc create`, for any boot or waking |
//!
//! The first two are kept for each shape in demand. A shape is all that is fixed at boot, such as
//! the image or snapshot and the limits. Sandboxes from one template share a hash seed and an
//! address layout, so a shape belongs to the first owner who uses it. Nothing here is recorded, so
//! the next daemon sweeps it all away. Nothing that has been handed out returns to the pool.

mod demand;
pub mod imports;
mod inventory;
pub mod refill;
mod shape;

use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::sandbox::boot::{BootSpec, CreatedInstance};
use super::snapshots::table::SnapshotTable;
use super::teardown::Teardown;
use super::{Owner, host_cpus};
use crate::runtime::{CheckpointFiles, HostDisk, InstanceSpec};
use inventory::Inventory;

pub use shape::{Content, Ready};

/// Nothing is made ahead unless this much memory and disk is free, beyond what the host keeps.
const MIN_HEADROOM_MB: u64 = 1024;

#[derive(Clone, Copy)]
pub struct Settings {
    /// Ready sandboxes of each shape. Without it, the number follows the demand.
    pub size: Option<usize>,
    pub templates: bool,
    pub spares: usize,
}

impl Settings {
    fn has_shapes(self) -> bool {
        self.size != Some(0) || self.templates
    }
}

pub struct Pool {
    settings: Settings,
    inventory: Mutex<Inventory>,
    changed: Notify,
    closed: CancellationToken,
    /// Held while discarded instances are destroyed, so that whoever needs their memory can wait.
    destroying: tokio::sync::Mutex<()>,
    teardown: Arc<Teardown>,
    snapshots: Arc<SnapshotTable>,
}

impl Pool {
    pub fn new(settings: Settings, teardown: Arc<Teardown>, snapshots: Arc<SnapshotTable>) -> Self {
        let (inventory, changed, closed, destroying) = Default::default();
        Self { settings, inventory, changed, closed, destroying, teardown, snapshots }
    }

    /// For a new sandbox, which counts as demand whether or not one is ready.
    pub fn take(&self, boot_spec: &BootSpec, content: &Content, owner: &Owner) -> Option<Ready> {
        if !self.settings.has_shapes() {
            return None;
        }
        self.changed.notify_one();
        let mut inventory = self.inventory();
        let content = match content {
            Content::Snapshot(id) if !self.may_copy_ahead(boot_spec, id) => return None,
            // One with the libraries does just as well.
            Content::Interpreter
                if !shape::starts_python(boot_spec)
                    || !inventory.has_ready(boot_spec, content, owner)
                        && inventory.has_ready(boot_spec, &Content::Libraries, owner) =>
            {
                &Content::Libraries
            }
            _ => content,
        };
        let ready = inventory.take(boot_spec, content, owner);
        inventory.prune(self.settings);
        ready
    }

    /// The best template for a sandbox from an image.
    pub fn template(
        &self,
        boot_spec: &BootSpec,
        content: &Content,
        owner: &Owner,
    ) -> Option<CheckpointFiles> {
        let mut inventory = self.inventory();
        [content, &Content::Libraries].into_iter().find_map(|content| {
            let position = inventory.position(boot_spec, content, Some(owner))?;
            let template = inventory.shapes[position].template.clone()?;
            inventory.shapes[position].owner = Some(owner.clone());
            Some(template)
        })
    }

    pub fn take_spare(&self, instance_spec: &InstanceSpec) -> Option<CreatedInstance> {
        if self.settings.spares == 0 {
            return None;
        }
        self.changed.notify_one();
        let mut inventory = self.inventory();
        inventory.prune(self.settings);
        let spare = inventory.want_spare(instance_spec);
        spare.instance.take_if(|created| !created.container.has_exited())
    }

    /// Drops a template that could not be restored.
    pub fn reject(&self, template: &CheckpointFiles) {
        for shape in &mut self.inventory().shapes {
            if shape.template.take_if(|it| it.files.name == template.files.name).is_some() {
                shape.rejections = [shape.rejections[1], Some(Instant::now())];
            }
        }
    }

    /// Discards everything. The default shape is refilled once the host has enough headroom.
    pub async fn empty(&self) {
        self.inventory().discard_where(|_| true, |_| true);
        self.changed.notify_one();
        self.destroy_discarded().await;
    }

    /// Discards what keeps this image.
    pub async fn release_image(&self, id: &str) {
        self.inventory().discard_where(
            |shape| shape.boot_spec.config.image_digest == id,
            |spare| spare.instance_spec.has_image(id),
        );
        self.changed.notify_one();
        self.destroy_discarded().await;
    }

    /// Discards the copies of snapshots that have been removed.
    pub async fn release_snapshots(&self) {
        let has_discarded = {
            let mut inventory = self.inventory();
            let (before, is_gone) = (inventory.to_destroy.len(), |id| !self.has_snapshot(id));
            let gone = inventory.shapes.iter().filter(|it| it.snapshot().is_some_and(is_gone));
            let gone: Vec<_> = gone.map(|shape| shape.id).collect();
            inventory.discard_where(|shape| gone.contains(&shape.id), |_| false);
            inventory.to_destroy.len() > before
        };
        if has_discarded {
            self.destroy_discarded().await;
        }
    }

    /// Templates take disk space that a checkpoint may need.
    pub async fn empty_if_disk_is_low(&self, disk: &HostDisk) {
        if disk.free_mb().is_ok_and(|free| free < MIN_HEADROOM_MB / 2) {
            self.empty().await;
        }
    }

    pub fn settings(&self) -> Settings {
        self.settings
    }

    pub fn ready(&self) -> usize {
        self.inventory().shapes.iter().map(|shape| shape.ready.len()).sum()
    }

    /// About what emptying it would free.
    pub fn memory_bytes(&self) -> u64 {
        self.inventory().shapes.iter().map(|it| it.ready.len() as u64 * it.bytes_each).sum()
    }

    pub fn close(&self) {
        self.closed.cancel();
    }

    /// A job would run before its copy had a network, and a restore needs the copy's own mounts.
    fn may_copy_ahead(&self, BootSpec { config, checkpoint, .. }: &BootSpec, id: &str) -> bool {
        let is_at_rest = checkpoint.as_ref().is_some_and(|it| it.jobs.is_empty() && !it.files_only);
        is_at_rest && config.mounts.is_empty() && self.has_snapshot(id)
    }

    fn has_snapshot(&self, id: &str) -> bool {
        self.snapshots.lock().contains_key(id)
    }

    async fn destroy_discarded(&self) {
        let _one_at_a_time = self.destroying.lock().await;
        // Each stays listed until it is gone, since the caller may be dropped at any moment.
        loop {
            let batch: Vec<_> =
                self.inventory().to_destroy.iter().take(4 * host_cpus()).cloned().collect();
            if batch.is_empty() {
                return;
            }
            join_all(batch.iter().map(|name| self.teardown.destroy(name))).await;
            self.inventory().to_destroy.drain(..batch.len());
        }
    }

    fn inventory(&self) -> MutexGuard<'_, Inventory> {
        self.inventory.lock()
    }
}
