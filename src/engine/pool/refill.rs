//! Fills the pool, one entry at a time, and gives way to callers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::shape::{Shape, starts_python};
use super::{Content, MIN_HEADROOM_MB, Pool, Ready};
use crate::engine::sandbox::boot::{BootSpec, Purpose};
use crate::engine::sandbox::registry;
use crate::engine::{Engine, Error, Result, State, blocking};
use crate::runtime::{CheckpointFiles, InstanceSpec, MemoryInfo, Priority};
use crate::wire::AgentRequest;

/// After an entry is taken, refilling waits for between these two times, so that the new sandbox's
/// first calls have the CPUs to themselves.
const MIN_DELAY: Duration = Duration::from_millis(30);
const MAX_DELAY: Duration = Duration::from_millis(600);
const TICK: Duration = Duration::from_secs(60);
const WARMING_LIMIT: Duration = Duration::from_secs(300);
/// A copy starts only a shell, but may be kept busy by jobs that its record does not list.
const COPY_WARMING_LIMIT: Duration = Duration::from_secs(5);

/// A shape goes without a template while two have been unusable within this time.
const BACKOFF: Duration = Duration::from_secs(3600);

/// Beyond the least that each shape has, ready sandboxes get one part in this many of the host's
/// memory.
const BUDGET_SHARE: u64 = 8;

enum RefillStep {
    SpareInstance(InstanceSpec),
    Template(Order),
    Ready(Order),
}

/// What to boot, and the id of the shape that it is for.
struct Order {
    shape: u64,
    boot_spec: BootSpec,
    content: Content,
    template: Option<CheckpointFiles>,
}

#[derive(Clone, Copy)]
struct Headroom {
    free_bytes: u64,
    budget_bytes: u64,
}

/// Returns once the pool is closed and empty.
pub async fn run(engine: Arc<Engine>, min_free_mb: u64) {
    Refill { engine, min_free_mb }.run().await
}

struct Refill {
    engine: Arc<Engine>,
    min_free_mb: u64,
}

impl Refill {
    async fn run(&self) {
        let (pool, settings) = (&self.engine.pool, self.engine.pool.settings);
        if settings.spares == 0 && !settings.has_shapes() {
            return;
        }
        while !pool.closed.is_cancelled() {
            pool.inventory().prune(settings);
            pool.inventory().discard_useless(settings);
            self.engine.pool.destroy_discarded().await;
            self.want_default().await;
            let under_load = !self.engine.boots.is_idle();
            let step = self.headroom().and_then(|it| pool.next_step(under_load, it));
            let was_idle = step.is_none();
            if let Some(step) = step {
                self.attempt(step).await;
            }
            self.engine.storage.collect_garbage().await;
            pool.closed.run_until_cancelled(self.pause_between_steps(was_idle)).await;
        }
        self.engine.pool.empty().await;
        self.engine.storage.collect_garbage().await;
    }

    /// A shape that fails is retried later. If a spare fails, nothing would work, so all refilling
    /// waits.
    async fn attempt(&self, step: RefillStep) {
        let id = match &step {
            RefillStep::Template(order) | RefillStep::Ready(order) => Some(order.shape),
            RefillStep::SpareInstance(_) => None,
        };
        let Err(error) = self.perform(step).await else { return };
        if self.engine.pool.closed.is_cancelled() {
            return;
        }
        tracing::warn!("cannot fill the pool, and will try again in a minute: {error}");
        let Some(id) = id else {
            self.engine.pool.closed.run_until_cancelled(sleep(TICK)).await;
            return;
        };
        for shape in self.engine.pool.inventory().shapes.iter_mut().filter(|shape| shape.id == id) {
            shape.retry_at = Instant::now() + TICK;
        }
    }

    async fn pause_between_steps(&self, was_idle: bool) {
        if was_idle {
            let _ = timeout(TICK, self.engine.pool.changed.notified()).await;
            let _ = timeout(MAX_DELAY, self.until_quiet()).await;
        }
        // A template would make each of those boots cheaper.
        while !self.engine.boots.is_idle() {
            sleep(MIN_DELAY).await;
            let step = self.headroom().and_then(|it| self.engine.pool.next_step(true, it));
            if matches!(step, Some(RefillStep::Template(_))) {
                break;
            }
        }
    }

    /// Returns when no sandbox is running.
    async fn until_quiet(&self) {
        loop {
            sleep(MIN_DELAY).await;
            let sandboxes = self.engine.sandboxes.active();
            if !sandboxes.iter().any(|sandbox| sandbox.status().state == State::Running) {
                return;
            }
        }
    }

    /// Keeps the default shape and its spare in demand. Errors are ignored, since callers get the
    /// same ones.
    async fn want_default(&self) {
        let Ok(boot_spec) = self.engine.default_boot_spec().await else { return };
        let mut inventory = self.engine.pool.inventory();
        inventory.shapes.iter_mut().for_each(|shape| shape.is_default = false);
        inventory.want_shape(&boot_spec, &Content::Libraries, None).is_default = true;
        let Ok(instance_spec) = boot_spec.instance_spec(&self.engine.runtime, None) else { return };
        let is_known = inventory.spares.iter().any(|spare| spare.instance_spec == instance_spec);
        if is_known || inventory.spares.len() < self.engine.pool.settings.spares {
            inventory.want_spare(&instance_spec);
        }
    }

    async fn perform(&self, step: RefillStep) -> Result<()> {
        match step {
            RefillStep::SpareInstance(instance_spec) => {
                let created = self.engine.create_instance(None, &instance_spec).await?;
                let name = created.container.name().to_owned();
                self.engine
                    .teardown
                    .destroy_on_error(&name, created.container.suspend().map_err(Error::from))
                    .await?;
                let inventory = &mut *self.engine.pool.inventory();
                match inventory.spares.iter_mut().find(|spare| spare.instance_spec == instance_spec)
                {
                    Some(spare) => spare.instance = Some(created),
                    None => inventory.to_destroy.push(name),
                }
            }
            RefillStep::Template(order) => {
                // Copies of a waiting shell would draw the same random numbers.
                let mut ready = self.make_ready(&order, false).await?;
                let files = self.engine.runtime.new_checkpoint();
                let written = ready.live.instance.checkpoint(files).await;
                let saved = blocking(move || Ok(written?.seal()?)).await;
                self.engine.pool.add(order.shape, ready, saved.as_ref().ok().cloned());
                saved?;
            }
            RefillStep::Ready(order) => {
                let made = self.make_ready(&order, true).await;
                let unusable = order.template.iter().filter(|_| made.is_err());
                unusable.for_each(|template| self.engine.pool.reject(template));
                self.engine.pool.add(order.shape, made?, None);
            }
        }
        Ok(())
    }

    async fn make_ready(&self, order: &Order, shell: bool) -> Result<Ready> {
        let Order { boot_spec, content, template, .. } = order;
        let from = template.clone().or(boot_spec.saved());
        let mut live = self.engine.boot(Purpose::Daemon, boot_spec, from.as_ref(), false).await?;
        let warmed = async {
            if from.is_none() {
                self.engine.provision(&live).await?;
            }
            let is_copy = boot_spec.checkpoint.is_some();
            let notes = if is_copy { live.reseed().await } else { Vec::new() };
            let (python, login) =
                (starts_python(boot_spec), boot_spec.config.identity.user.clone());
            // A login shell would run the profiles in the snapshot, which its user may have written.
            let shell = shell && !(is_copy && login.is_some());
            let without_libraries = *content == Content::Interpreter;
            live.execute(&AgentRequest::Warm { python, without_libraries, shell, login }).await?;
            let limit = if is_copy { COPY_WARMING_LIMIT } else { WARMING_LIMIT };
            let mut health = live.health.clone();
            let settled = timeout(limit, live.during(health.wait_for(|it| !it.busy)));
            let settled = self.engine.pool.closed.run_until_cancelled(settled).await;
            let settled = settled.ok_or_else(registry::stopping)?.map_err(Error::internal)?;
            settled.map(drop).ok_or_else(|| Error::internal(live.exit_cause()))?;
            live.pause().await?;
            live.instance.stop().await;
            live.instance.meter.prioritize(Priority::Normal);
            Ok(notes)
        };
        let warmed = warmed.await;
        let name = live.instance.name().to_owned();
        self.engine
            .teardown
            .destroy_on_error(&name, warmed.map(|notes| Ready { live, notes }))
            .await
    }

    /// None if the host has too little memory or disk for anything to be made ahead.
    fn headroom(&self) -> Option<Headroom> {
        let host = MemoryInfo::of_host().ok()?;
        let free_mb = (host.available_mb.checked_sub(self.min_free_mb)?)
            .min(self.engine.capacity.free_memory_mb().ok()?)
            .min(self.engine.runtime.disk.free_mb().ok()?);
        let free_bytes = free_mb.checked_sub(MIN_HEADROOM_MB)? << 20;
        Some(Headroom { free_bytes, budget_bytes: (host.total_mb << 20) / BUDGET_SHARE })
    }
}

impl Pool {
    /// Under load, templates come first. Otherwise spares would be taken as fast as they were made,
    /// and no template would ever be.
    fn next_step(&self, under_load: bool, headroom: Headroom) -> Option<RefillStep> {
        let (inventory, settings) = (self.inventory(), self.settings);
        let spare = inventory.spares.iter().rev().find(|spare| spare.instance.is_none());
        let budgeted = inventory.budgeted_bytes(settings);
        let room = headroom.budget_bytes.saturating_sub(budgeted).min(headroom.free_bytes);
        let lacks_template = |shape: &Shape| {
            let is_backing_off = shape.rejections[0].is_some_and(|at| at.elapsed() < BACKOFF);
            let may_have = settings.templates && !is_backing_off && starts_python(&shape.boot_spec);
            may_have && shape.template.is_none()
        };
        let lacks_ready = |shape: &Shape| match shape.bytes_each <= room {
            true => shape.ready.len() < shape.most(settings),
            false => shape.ready.len() < shape.least(settings),
        };
        let neediest = (inventory.shapes.iter())
            .filter(|it| it.is_in_demand() && it.retry_at <= Instant::now())
            .filter(|it| lacks_template(it) || lacks_ready(it))
            .min_by_key(|it| (under_load && !lacks_template(it), it.ready.len(), !it.is_default));
        let step = neediest.map(|shape| {
            let (boot_spec, content) = (shape.boot_spec.clone(), shape.content.clone());
            let order =
                Order { shape: shape.id, boot_spec, content, template: shape.template.clone() };
            if lacks_template(shape) {
                RefillStep::Template(order)
            } else {
                RefillStep::Ready(order)
            }
        });
        match (step, spare) {
            (step @ Some(RefillStep::Template(_)), _) if under_load => step,
            (step, None) => step,
            (_, Some(spare)) => Some(RefillStep::SpareInstance(spare.instance_spec.clone())),
        }
    }

    /// Keeps the template that `ready` was made for, or else `ready` itself.
    fn add(&self, id: u64, ready: Ready, template: Option<CheckpointFiles>) {
        let meter = &ready.live.instance.meter;
        let (bytes, inventory) = (meter.checkpoint_bytes(), &mut *self.inventory());
        if let Some(shape) = inventory.shapes.iter_mut().find(|shape| shape.id == id) {
            shape.bytes_each = bytes;
            if template.is_some() {
                shape.template = template;
            } else if shape.ready.len() < shape.most(self.settings) {
                return shape.ready.push(ready);
            }
        }
        inventory.to_destroy.push(ready.live.instance.name().into());
    }
}
