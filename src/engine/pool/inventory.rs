//! The pool's lists, and the limits on them. Nothing here waits.

use std::collections::HashMap;

use tokio::time::Instant;

use super::Settings;
use super::demand::LIFETIME;
use super::shape::{Content, Ready, Shape};
use crate::engine::Owner;
use crate::engine::sandbox::boot::{BootSpec, CreatedInstance};
use crate::runtime::InstanceSpec;

/// The most shapes, apart from the default one: for each owner, and in all. Those of images and
/// those of snapshots are counted apart.
const MAX_SHAPES_PER_OWNER: usize = 4;
const MAX_SHAPES: usize = 12;

#[derive(Default)]
pub struct Inventory {
    /// Each list has the most recently wanted last.
    pub shapes: Vec<Shape>,
    pub spares: Vec<SpareInstance>,
    /// Instances to be destroyed, by name.
    pub to_destroy: Vec<String>,
}

pub struct SpareInstance {
    pub instance_spec: InstanceSpec,
    wanted_at: Instant,
    pub instance: Option<CreatedInstance>,
}

impl Inventory {
    /// The most recently wanted of those that match.
    pub fn position(
        &self,
        boot_spec: &BootSpec,
        content: &Content,
        owner: Option<&Owner>,
    ) -> Option<usize> {
        self.shapes.iter().rposition(|shape| shape.matches(boot_spec, content, owner))
    }

    /// Finds or adds the shape, and marks it as wanted now.
    pub fn want_shape(
        &mut self,
        boot_spec: &BootSpec,
        content: &Content,
        owner: Option<&Owner>,
    ) -> &mut Shape {
        let known = self.position(boot_spec, content, owner).map(|at| self.shapes.remove(at));
        let shape = known.unwrap_or_else(|| Shape::new(boot_spec, content));
        let owner = shape.owner.or(owner.cloned());
        self.shapes.push_mut(Shape { wanted_at: Instant::now(), owner, ..shape })
    }

    /// Takes a ready sandbox of the shape, and counts the request whether or not there is one.
    pub fn take(
        &mut self,
        boot_spec: &BootSpec,
        content: &Content,
        owner: &Owner,
    ) -> Option<Ready> {
        let shape = self.want_shape(boot_spec, content, Some(owner));
        // The next ones get a shell for a caller like this one.
        shape.boot_spec.config.identity = boot_spec.config.identity.clone();
        let alive = shape.ready.iter().rposition(|it| !it.live.instance.has_exited());
        shape.demand.record(alive.is_some(), Instant::now());
        alive.map(|position| shape.ready.remove(position))
    }

    pub fn has_ready(&self, boot_spec: &BootSpec, content: &Content, owner: &Owner) -> bool {
        let position = self.position(boot_spec, content, Some(owner));
        position.is_some_and(|position| !self.shapes[position].ready.is_empty())
    }

    pub fn want_spare(&mut self, instance_spec: &InstanceSpec) -> &mut SpareInstance {
        let known =
            self.spares.extract_if(.., |spare| spare.instance_spec == *instance_spec).next();
        let created = known.and_then(|spare| spare.instance);
        self.spares.push_mut(SpareInstance {
            instance_spec: instance_spec.clone(),
            wanted_at: Instant::now(),
            instance: created,
        })
    }

    /// What the ready sandboxes take, apart from those that a shape has whatever the budget.
    pub fn budgeted_bytes(&self, settings: Settings) -> u64 {
        let extra = |shape: &Shape| shape.ready.len().saturating_sub(shape.least(settings)) as u64;
        self.shapes.iter().map(|shape| extra(shape) * shape.bytes_each).sum()
    }

    /// Discards the instances that have died, or for which the demand has passed.
    pub fn discard_useless(&mut self, settings: Settings) {
        for shape in &mut self.shapes {
            let (mut kept, most) = (0, shape.most(settings));
            let useless = shape.ready.extract_if(.., |ready| {
                let is_useless = kept >= most || ready.live.instance.has_exited();
                kept += usize::from(!is_useless);
                is_useless
            });
            self.to_destroy.extend(useless.map(|ready| ready.live.instance.name().into()));
        }
        let dead = |spare: &mut SpareInstance| {
            spare.instance.take_if(|created| created.container.has_exited())
        };
        self.to_destroy
            .extend(self.spares.iter_mut().filter_map(dead).map(|it| it.container.name().into()));
    }

    /// Discards the shapes and spares that are no longer wanted, or are over the limits.
    pub fn prune(&mut self, settings: Settings) {
        // From the most recently wanted, so that those stay.
        let (mut by_owner, mut by_kind, mut unwanted) = (HashMap::new(), [0; 2], Vec::new());
        for shape in self.shapes.iter().rev().filter(|shape| !shape.is_default) {
            let kind = usize::from(shape.snapshot().is_some());
            let own: &mut usize = by_owner.entry((&shape.owner, kind)).or_default();
            let has_room = *own < MAX_SHAPES_PER_OWNER && by_kind[kind] < MAX_SHAPES;
            match has_room && shape.wanted_at.elapsed() <= LIFETIME {
                true => (*own, by_kind[kind]) = (*own + 1, by_kind[kind] + 1),
                false => unwanted.push(shape.id),
            }
        }
        let mut spares = self.spares.len();
        self.discard_where(
            |shape| unwanted.contains(&shape.id),
            |spare| {
                let is_unwanted = spares > settings.spares || spare.wanted_at.elapsed() > LIFETIME;
                spares -= usize::from(is_unwanted);
                is_unwanted
            },
        );
    }

    pub fn discard_where(
        &mut self,
        shapes: impl FnMut(&mut Shape) -> bool,
        spares: impl FnMut(&mut SpareInstance) -> bool,
    ) {
        let ready = self.shapes.extract_if(.., shapes).flat_map(|shape| shape.ready);
        self.to_destroy.extend(ready.map(|ready| ready.live.instance.name().into()));
        let instances = self.spares.extract_if(.., spares).filter_map(|spare| spare.instance);
        self.to_destroy.extend(instances.map(|created| created.container.name().into()));
    }
}
