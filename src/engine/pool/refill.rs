//! Fills the pool, one entry at a time, and gives way to callers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{MIN_HEADROOM_MB, Pool, Shape, starts_python};
use crate::engine::sandbox::boot::{BootSpec, Purpose};
use crate::engine::sandbox::live_instance::LiveInstance;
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

/// A shape goes without a template while two have been unusable within this time.
const BACKOFF: Duration = Duration::from_secs(3600);

enum RefillStep {
    SpareInstance(InstanceSpec),
    /// Each for the shape with this id.
    Template(u64, BootSpec),
    Ready(u64, BootSpec, Option<CheckpointFiles>),
}

/// Returns once the pool is closed and empty.
pub async fn run(engine: Arc<Engine>, min_free_mb: u64) {
    Refill { engine }.run(min_free_mb).await
}

struct Refill {
    engine: Arc<Engine>,
}

impl Refill {
    async fn run(&self, min_free_mb: u64) {
        let (pool, settings) = (&self.engine.pool, self.engine.pool.settings);
        if settings.size + settings.spares == 0 && !settings.templates {
            return;
        }
        while !pool.closed.is_cancelled() {
            pool.inventory().prune(settings);
            self.engine.pool.destroy_discarded().await;
            self.want_default().await;
            let has_headroom = MemoryInfo::of_host()
                .is_ok_and(|it| it.available_mb > min_free_mb + MIN_HEADROOM_MB)
                && self.engine.capacity.free_memory_mb().is_ok_and(|free| free > MIN_HEADROOM_MB)
                && self.engine.runtime.disk.free_mb().is_ok_and(|free| free > MIN_HEADROOM_MB);
            let step = pool.next_step(!self.engine.boots.is_idle()).filter(|_| has_headroom);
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
            RefillStep::Template(id, _) | RefillStep::Ready(id, ..) => Some(*id),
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
            if matches!(self.engine.pool.next_step(true), Some(RefillStep::Template(..))) {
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
        inventory.want_shape(&boot_spec, None).is_default = true;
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
            RefillStep::Template(id, boot_spec) => {
                // Copies of a waiting shell would draw the same random numbers.
                let mut live = self.make_ready(&boot_spec, None, false).await?;
                let written = live.instance.checkpoint(self.engine.runtime.new_checkpoint()).await;
                let saved = blocking(move || Ok(written?.seal()?)).await;
                let template = saved.as_ref().ok().cloned();
                self.engine.pool.add(id, live, template);
                saved?;
            }
            RefillStep::Ready(id, boot_spec, template) => {
                let made = self.make_ready(&boot_spec, template.as_ref(), true).await;
                template
                    .iter()
                    .filter(|_| made.is_err())
                    .for_each(|it| self.engine.pool.reject(it));
                self.engine.pool.add(id, made?, None);
            }
        }
        Ok(())
    }

    async fn make_ready(
        &self,
        boot_spec: &BootSpec,
        template: Option<&CheckpointFiles>,
        shell: bool,
    ) -> Result<Box<LiveInstance>> {
        let mut live = self.engine.boot(Purpose::Daemon, boot_spec, template, false).await?;
        let warmed = async {
            if template.is_none() {
                self.engine.provision(&live).await?;
            }
            let python = starts_python(&boot_spec.config);
            let login = boot_spec.config.identity.user.clone();
            live.execute(&AgentRequest::Warm { python, shell, login }).await?;
            let mut health = live.health.clone();
            let settled = timeout(WARMING_LIMIT, live.during(health.wait_for(|it| !it.busy)));
            let settled = self.engine.pool.closed.run_until_cancelled(settled).await;
            let settled = settled.ok_or_else(registry::stopping)?.map_err(Error::internal)?;
            settled.map(drop).ok_or_else(|| Error::internal(live.exit_cause()))?;
            live.pause().await?;
            live.instance.meter.prioritize(Priority::Normal);
            Ok(())
        };
        let warmed = warmed.await;
        let name = live.instance.name().to_owned();
        self.engine.teardown.destroy_on_error(&name, warmed.map(|()| live)).await
    }
}

impl Pool {
    /// Under load, templates come first. Otherwise spares would be taken as fast as they were made,
    /// and no template would ever be.
    fn next_step(&self, under_load: bool) -> Option<RefillStep> {
        let inventory = self.inventory();
        let spare = inventory.spares.iter().rev().find(|spare| spare.instance.is_none());
        let lacks = |shape: &Shape| {
            let boot_spec = || shape.boot_spec.clone();
            let is_backing_off = shape.rejections[0].is_some_and(|at| at.elapsed() < BACKOFF);
            let may_have = self.settings.templates && !is_backing_off;
            if shape.template.is_none() && may_have && starts_python(&shape.boot_spec.config) {
                return Some(RefillStep::Template(shape.id, boot_spec()));
            }
            (shape.ready.len() < self.settings.size)
                .then(|| RefillStep::Ready(shape.id, boot_spec(), shape.template.clone()))
        };
        let shapes = inventory.shapes.iter().filter(|shape| shape.is_default || shape.uses > 1);
        let emptiest = shapes
            .filter(|it| it.retry_at <= Instant::now() && lacks(it).is_some())
            .min_by_key(|it| (it.ready.len(), !it.is_default));
        match (emptiest.and_then(lacks), spare) {
            (step @ Some(RefillStep::Template(..)), _) if under_load => step,
            (step, None) => step,
            (_, Some(spare)) => Some(RefillStep::SpareInstance(spare.instance_spec.clone())),
        }
    }

    /// Keeps the template that `live` was made for, or else `live` itself.
    fn add(&self, id: u64, live: Box<LiveInstance>, template: Option<CheckpointFiles>) {
        let inventory = &mut *self.inventory();
        match inventory.shapes.iter_mut().find(|shape| shape.id == id) {
            Some(shape) if template.is_some() => shape.template = template,
            Some(shape) if shape.ready.len() < self.settings.size => {
                return shape.ready.push(live);
            }
            _ => {}
        }
        inventory.to_destroy.push(live.instance.name().into());
    }
}
