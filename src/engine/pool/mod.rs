//! Instances and checkpoints that are prepared in advance, so that a caller need not wait.
//!
//! | Entry | What it is | What it saves |
//! |---|---|---|
//! | A ready sandbox | Paused, with Python and a shell started | All of a boot |
//! | A template | A checkpoint of a ready sandbox | Importing the usual libraries |
//! | A spare | gVisor's processes, with no guest | `runsc create`, for any boot or waking |
//!
//! The first two are kept for each shape in demand. A shape is all that is fixed at boot, such as
//! the image and the limits. Sandboxes from one template share a hash seed and an address layout,
//! so a shape belongs to the first owner who uses it. Nothing here is recorded, so the next daemon
//! sweeps it all away. Nothing that has been handed out returns to the pool.

pub mod refill;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Owner;
use super::sandbox::boot::{BootSpec, CreatedInstance};
use super::sandbox::live_instance::LiveInstance;
use super::teardown::Teardown;
use crate::runtime::{CheckpointFiles, HostDisk, InstanceSpec};
use crate::store::SandboxConfig;
use crate::wire::NetworkMode;

/// The most shapes, apart from the default one: for each owner, and in all.
const MAX_SHAPES_PER_OWNER: usize = 3;
const MAX_SHAPES: usize = 12;
/// A shape other than the default is stocked from its second use, until it is this long unused.
const UNUSED_LIFETIME: Duration = Duration::from_secs(600);
/// With less, an interpreter that nobody asked for would take too much of the user's memory.
const MIN_MEMORY_FOR_PYTHON_MB: u64 = 1024;
/// Nothing is made ahead unless this much memory and disk is free, beyond what the host keeps.
const MIN_HEADROOM_MB: u64 = 1024;

#[derive(Clone, Copy)]
pub struct Settings {
    /// Ready sandboxes of each shape.
    pub size: usize,
    pub templates: bool,
    pub spares: usize,
}

pub struct Pool {
    settings: Settings,
    inventory: Mutex<Inventory>,
    changed: Notify,
    closed: CancellationToken,
    /// Held while discarded instances are destroyed, so that whoever needs their memory can wait.
    destroying: tokio::sync::Mutex<()>,
    teardown: Arc<Teardown>,
}

#[derive(Default)]
struct Inventory {
    /// Each list has the most recently wanted last.
    shapes: Vec<Shape>,
    spares: Vec<SpareInstance>,
    /// Instances to be destroyed, by name.
    to_destroy: Vec<String>,
}

struct Shape {
    id: u64,
    owner: Option<Owner>,
    boot_spec: BootSpec,
    is_default: bool,
    uses: u32,
    wanted_at: Instant,
    template: Option<CheckpointFiles>,
    /// The last two times that one of its templates could not be restored.
    rejections: [Option<Instant>; 2],
    /// After a failure, it is not stocked before this.
    retry_at: Instant,
    #[allow(clippy::vec_box, reason = "they come and go boxed")]
    ready: Vec<Box<LiveInstance>>,
}

struct SpareInstance {
    instance_spec: InstanceSpec,
    wanted_at: Instant,
    instance: Option<CreatedInstance>,
}

/// The best that the pool has for a new sandbox.
pub enum Start {
    Ready(Box<LiveInstance>),
    Template(CheckpointFiles),
    Cold,
}

impl Pool {
    pub fn new(settings: Settings, teardown: Arc<Teardown>) -> Self {
        let (inventory, changed, closed, destroying) = Default::default();
        Self { settings, inventory, changed, closed, destroying, teardown }
    }

    /// For a sandbox from an image.
    pub fn take(&self, boot_spec: &BootSpec, owner: &Owner) -> Start {
        if self.settings.size == 0 && !self.settings.templates {
            return Start::Cold;
        }
        self.changed.notify_one();
        let mut inventory = self.inventory();
        inventory.prune(self.settings);
        let shape = inventory.want_shape(boot_spec, Some(owner));
        shape.uses = shape.uses.saturating_add(1);
        // The next ones get a shell for a caller like this one.
        shape.boot_spec.config.identity = boot_spec.config.identity.clone();
        match shape.ready.pop() {
            Some(live) => Start::Ready(live),
            None => shape.template.clone().map_or(Start::Cold, Start::Template),
        }
    }

    pub fn take_spare(&self, instance_spec: &InstanceSpec) -> Option<CreatedInstance> {
        if self.settings.spares == 0 {
            return None;
        }
        self.changed.notify_one();
        let mut inventory = self.inventory();
        inventory.prune(self.settings);
        inventory.want_spare(instance_spec).instance.take()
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

    /// Templates take disk space that a checkpoint may need.
    pub async fn empty_if_disk_is_low(&self, disk: &HostDisk) {
        if disk.free_mb().is_ok_and(|free| free < MIN_HEADROOM_MB / 2) {
            self.empty().await;
        }
    }

    pub fn ready(&self) -> usize {
        self.inventory().shapes.iter().map(|shape| shape.ready.len()).sum()
    }

    pub fn close(&self) {
        self.closed.cancel();
    }

    async fn destroy_discarded(&self) {
        let _one_at_a_time = self.destroying.lock().await;
        // Each stays listed until it is gone, since the caller may be dropped at any moment.
        let first = || self.inventory().to_destroy.first().cloned();
        while let Some(name) = first() {
            self.teardown.destroy(&name).await;
            self.inventory().to_destroy.remove(0);
        }
    }

    fn inventory(&self) -> MutexGuard<'_, Inventory> {
        self.inventory.lock()
    }
}

impl Inventory {
    /// Finds or adds the shape, and marks it as wanted now. Without `owner`, any owner's shape
    /// matches, the most recently wanted first.
    fn want_shape(&mut self, boot_spec: &BootSpec, owner: Option<&Owner>) -> &mut Shape {
        let is_open = |shape: &Shape| {
            owner.is_none() || shape.owner.as_ref().is_none_or(|it| Some(it) == owner)
        };
        let position =
            self.shapes.iter().rposition(|shape| is_open(shape) && shape.matches(boot_spec));
        let (known, wanted_at) =
            (position.map(|position| self.shapes.remove(position)), Instant::now());
        let shape = known.unwrap_or_else(|| Shape {
            id: rand::random(),
            owner: None,
            boot_spec: boot_spec.clone(),
            is_default: false,
            uses: 0,
            wanted_at,
            template: None,
            rejections: [None; 2],
            retry_at: wanted_at,
            ready: Vec::new(),
        });
        self.shapes.push_mut(Shape { wanted_at, owner: shape.owner.or(owner.cloned()), ..shape })
    }

    fn want_spare(&mut self, instance_spec: &InstanceSpec) -> &mut SpareInstance {
        let known =
            self.spares.extract_if(.., |spare| spare.instance_spec == *instance_spec).next();
        let created = known.and_then(|spare| spare.instance);
        self.spares.push_mut(SpareInstance {
            instance_spec: instance_spec.clone(),
            wanted_at: Instant::now(),
            instance: created,
        })
    }

    /// Discards what has died, is no longer in demand, or is over the limits.
    fn prune(&mut self, settings: Settings) {
        for shape in &mut self.shapes {
            let dead = shape.ready.extract_if(.., |live| live.instance.has_exited());
            self.to_destroy.extend(dead.map(|live| live.instance.name().into()));
        }
        let dead = |spare: &mut SpareInstance| {
            spare.instance.take_if(|created| created.container.has_exited())
        };
        self.to_destroy
            .extend(self.spares.iter_mut().filter_map(dead).map(|it| it.container.name().into()));

        let mut by_owner = HashMap::<Option<Owner>, usize>::new();
        for shape in self.shapes.iter().filter(|shape| !shape.is_default) {
            *by_owner.entry(shape.owner.clone()).or_default() += 1;
        }
        let mut shapes: usize = by_owner.values().sum();
        let mut spares = self.spares.len();
        let should_discard = |count: &mut usize, most, wanted_at: Instant| {
            let should_discard = *count > most || wanted_at.elapsed() > UNUSED_LIFETIME;
            *count -= usize::from(should_discard);
            should_discard
        };
        self.discard_where(
            |shape| {
                let Some(own) = by_owner.get_mut(&shape.owner).filter(|_| !shape.is_default) else {
                    return false;
                };
                let most = if should_discard(own, MAX_SHAPES_PER_OWNER, shape.wanted_at) {
                    0
                } else {
                    MAX_SHAPES
                };
                should_discard(&mut shapes, most, shape.wanted_at)
            },
            |spare| should_discard(&mut spares, settings.spares, spare.wanted_at),
        );
    }

    fn discard_where(
        &mut self,
        shapes: impl FnMut(&mut Shape) -> bool,
        spares: impl FnMut(&mut SpareInstance) -> bool,
    ) {
        let ready = self.shapes.extract_if(.., shapes).flat_map(|shape| shape.ready);
        self.to_destroy.extend(ready.map(|live| live.instance.name().into()));
        let instances = self.spares.extract_if(.., spares).filter_map(|spare| spare.instance);
        self.to_destroy.extend(instances.map(|created| created.container.name().into()));
    }
}

impl Shape {
    /// Whether the two agree in all that is fixed at boot.
    fn matches(&self, boot_spec: &BootSpec) -> bool {
        let fixed = |config: &SandboxConfig| SandboxConfig {
            network: NetworkMode::None,
            allow_hosts: Vec::new(),
            deny_hosts: Vec::new(),
            image: String::new(),
            identity: Default::default(),
            mounts: Vec::new(),
            secrets: Vec::new(),
            injected_headers: Vec::new(),
            public_traffic: false,
            request_host: None,
            ..config.clone()
        };
        fixed(&self.boot_spec.config) == fixed(&boot_spec.config)
    }
}

fn starts_python(SandboxConfig { languages, cpus, memory_mb, .. }: &SandboxConfig) -> bool {
    let is_large = *memory_mb >= MIN_MEMORY_FOR_PYTHON_MB && *cpus >= 1.0;
    is_large && languages.iter().any(|language| language == "python")
}
