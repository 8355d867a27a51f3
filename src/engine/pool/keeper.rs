//! Fills the pool, one thing at a time, and gives way to callers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{Pool, Shape, starts_python};
use crate::engine::awake::Awake;
use crate::engine::boot::Plan;
use crate::engine::{Engine, Error, Result, State, blocking, registry};
use crate::runtime::{Checkpoint, Memory, Mould, Priority};
use crate::wire::Request;

/// After a taking, the taker's first calls have the CPUs to themselves for between these two.
const BREATHER: Duration = Duration::from_millis(30);
const COURTESY: Duration = Duration::from_millis(600);
const TICK: Duration = Duration::from_secs(60);
const WARMING_LIMIT: Duration = Duration::from_secs(300);
/// Nothing is made ahead unless this much memory and disk is free, beyond what the host keeps.
const ROOM_MB: u64 = 1024;
/// A shape goes without a template while two have been unusable within this time.
const DISTRUST: Duration = Duration::from_secs(3600);

enum Chore {
    Spare(Mould),
    /// Each for the shape with this id.
    Template(u64, Plan),
    Ready(u64, Plan, Option<Checkpoint>),
}

impl Engine {
    /// Returns once the pool is closed and empty.
    pub(in crate::engine) async fn keep_pool(self: Arc<Self>, min_free_mb: u64) {
        let (pool, settings) = (&self.pool, self.pool.settings);
        if settings.size + settings.spares == 0 && !settings.templates {
            return;
        }
        while !pool.closed.is_cancelled() {
            pool.stocks().prune(settings);
            self.destroy_scrap().await;
            self.want_default().await;
            let has_room = Memory::of_host()
                .is_ok_and(|it| it.available_mb > min_free_mb + ROOM_MB)
                && self.free_memory_mb().is_ok_and(|free| free > ROOM_MB)
                && self.runtime.disk.free_mb().is_ok_and(|free| free > ROOM_MB);
            let chore = pool.next_chore(!self.boots.are_idle()).filter(|_| has_room);
            let was_idle = chore.is_none();
            if let Some(chore) = chore {
                self.attempt(chore).await;
            }
            self.tidy().await;
            pool.closed.run_until_cancelled(self.rest(was_idle)).await;
        }
        self.empty_pool().await;
        self.tidy().await;
    }

    pub(in crate::engine) async fn empty_pool(&self) {
        self.pool.clear();
        self.destroy_scrap().await;
    }

    /// A shape that fails is put off. A spare that fails means that nothing would work.
    async fn attempt(&self, chore: Chore) {
        let id = match &chore {
            Chore::Template(id, _) | Chore::Ready(id, ..) => Some(*id),
            Chore::Spare(_) => None,
        };
        let Err(error) = self.carry_out(chore).await else { return };
        if self.pool.closed.is_cancelled() {
            return;
        }
        tracing::warn!("cannot fill the pool, and will try again in a minute: {error}");
        let Some(id) = id else {
            self.pool.closed.run_until_cancelled(sleep(TICK)).await;
            return;
        };
        for shape in self.pool.stocks().shapes.iter_mut().filter(|shape| shape.id == id) {
            shape.retry_at = Instant::now() + TICK;
        }
    }

    /// Templates take room that a checkpoint may need.
    pub(in crate::engine) async fn spare_the_disk(&self) {
        if self.runtime.disk.free_mb().is_ok_and(|free| free < ROOM_MB / 2) {
            self.empty_pool().await;
        }
    }

    async fn rest(&self, was_idle: bool) {
        if was_idle {
            let _ = timeout(TICK, self.pool.changed.notified()).await;
            let _ = timeout(COURTESY, self.lull()).await;
        }
        // A template would make each of those boots cheaper.
        while !self.boots.are_idle() {
            sleep(BREATHER).await;
            if matches!(self.pool.next_chore(true), Some(Chore::Template(..))) {
                break;
            }
        }
    }

    /// Returns when no sandbox is running.
    async fn lull(&self) {
        loop {
            sleep(BREATHER).await;
            let sandboxes = self.registry.lock().all();
            if !sandboxes.iter().any(|sandbox| sandbox.status().state == State::Running) {
                return;
            }
        }
    }

    async fn destroy_scrap(&self) {
        let _one_at_a_time = self.pool.scrapping.lock().await;
        // Each stays listed until it is gone, since the caller may be dropped at any moment.
        let first = || self.pool.stocks().scrap.first().cloned();
        while let Some(name) = first() {
            self.destroy(&name).await;
            self.pool.stocks().scrap.remove(0);
        }
    }

    /// On a host that is not ready, callers are told why.
    async fn want_default(&self) {
        let Ok(plan) = self.default_plan().await else { return };
        let mut stocks = self.pool.stocks();
        stocks.shapes.iter_mut().for_each(|shape| shape.is_default = false);
        stocks.want_shape(&plan, None).is_default = true;
        let Ok(mould) = plan.mould(None) else { return };
        let is_known = stocks.spares.iter().any(|spare| spare.mould == mould);
        if is_known || stocks.spares.len() < self.pool.settings.spares {
            stocks.want_spare(&mould);
        }
    }

    async fn carry_out(&self, chore: Chore) -> Result<()> {
        match chore {
            Chore::Spare(mould) => {
                let blank = self.make_blank(None, &mould).await?;
                let name = blank.created.name().to_owned();
                self.destroy_on_error(&name, blank.created.set_aside().map_err(Error::from))
                    .await?;
                let stocks = &mut *self.pool.stocks();
                match stocks.spares.iter_mut().find(|spare| spare.mould == mould) {
                    Some(spare) => spare.blank = Some(blank),
                    None => stocks.scrap.push(name),
                }
            }
            Chore::Template(id, plan) => {
                // Copies of a waiting shell would draw the same random numbers.
                let mut awake = self.make_ready(&plan, None, false).await?;
                let written = awake.instance.checkpoint(self.runtime.new_checkpoint()).await;
                let saved = blocking(move || Ok(written?.seal()?)).await;
                let template = saved.as_ref().ok().cloned();
                self.pool.stock(id, awake, template);
                saved?;
            }
            Chore::Ready(id, plan, template) => {
                let made = self.make_ready(&plan, template.as_ref(), true).await;
                template.iter().filter(|_| made.is_err()).for_each(|it| self.pool.reject(it));
                self.pool.stock(id, made?, None);
            }
        }
        Ok(())
    }

    async fn make_ready(
        &self,
        plan: &Plan,
        template: Option<&Checkpoint>,
        shell: bool,
    ) -> Result<Box<Awake>> {
        let mut awake = self.boot(None, plan, template, false).await?;
        let warmed = async {
            if template.is_none() {
                self.furnish(&awake).await?;
            }
            let python = starts_python(&plan.machine);
            awake.order(&Request::Warm { python, shell }).await?;
            let mut health = awake.health.clone();
            let settled = timeout(WARMING_LIMIT, awake.during(health.wait_for(|it| !it.busy)));
            let settled = self.pool.closed.run_until_cancelled(settled).await;
            let settled = settled.ok_or_else(registry::stopping)?.map_err(Error::internal)?;
            settled.map(drop).ok_or_else(|| Error::internal(awake.cause_of_death()))?;
            awake.pause().await?;
            awake.instance.meter.prioritize(Priority::Normal);
            Ok(())
        };
        let warmed = warmed.await;
        let name = awake.instance.name().to_owned();
        self.destroy_on_error(&name, warmed.map(|()| awake)).await
    }
}

impl Pool {
    /// In a rush, a spare would be taken as often as it was made, and a template never get its turn.
    fn next_chore(&self, in_a_rush: bool) -> Option<Chore> {
        let stocks = self.stocks();
        let spare = stocks.spares.iter().rev().find(|spare| spare.blank.is_none());
        let lacks = |shape: &Shape| {
            let plan = || shape.plan.clone();
            let distrusts = shape.rejections[0].is_some_and(|at| at.elapsed() < DISTRUST);
            let may_have = self.settings.templates && !distrusts;
            if shape.template.is_none() && may_have && starts_python(&shape.plan.machine) {
                return Some(Chore::Template(shape.id, plan()));
            }
            (shape.ready.len() < self.settings.size)
                .then(|| Chore::Ready(shape.id, plan(), shape.template.clone()))
        };
        let shapes = stocks.shapes.iter().filter(|shape| shape.is_default || shape.uses > 1);
        let emptiest = shapes
            .filter(|it| it.retry_at <= Instant::now() && lacks(it).is_some())
            .min_by_key(|it| (it.ready.len(), !it.is_default));
        match (emptiest.and_then(lacks), spare) {
            (chore @ Some(Chore::Template(..)), _) if in_a_rush => chore,
            (chore, None) => chore,
            (_, Some(spare)) => Some(Chore::Spare(spare.mould.clone())),
        }
    }

    /// Keeps the template that `awake` was made for, or else `awake` itself.
    fn stock(&self, id: u64, awake: Box<Awake>, template: Option<Checkpoint>) {
        let stocks = &mut *self.stocks();
        match stocks.shapes.iter_mut().find(|shape| shape.id == id) {
            Some(shape) if template.is_some() => shape.template = template,
            Some(shape) if shape.ready.len() < self.settings.size => {
                return shape.ready.push(awake);
            }
            _ => {}
        }
        stocks.scrap.push(awake.instance.name().into());
    }
}
