//! Keeps on the disk what a sandbox or a snapshot is made of, until its last user has gone.

use std::sync::Arc;

use super::{Engine, Error, blocking};
use crate::runtime::{Kit, Manner};
use crate::shelf::Hold;
use crate::store::{Checkpoint, Machine};

/// Must last for as long as a durable record names these things.
#[derive(Clone)]
pub struct Holds {
    pub image: Hold,
    pub kit: Kit,
    pub checkpoint: Option<Hold>,
    pub initial_envs: Option<Hold>,
}

pub fn manner(Machine { runsc, linked, .. }: &Machine) -> Manner {
    Manner { directfs: runsc.directfs, sized_overlay: runsc.sized_overlay, linked: *linked }
}

impl Engine {
    pub(super) fn hold(&self, machine: &Machine, checkpoint: Option<&Checkpoint>) -> Holds {
        let runsc = &machine.runsc;
        Holds {
            image: self.images.hold(&machine.image_digest),
            kit: self.runtime.hold_kit(&runsc.digest, &machine.agent_digest, manner(machine)),
            checkpoint: checkpoint.map(|checkpoint| self.runtime.hold_checkpoint(&checkpoint.id)),
            initial_envs: None,
        }
    }

    /// Removes what has lost its last holder.
    pub(super) async fn tidy(self: &Arc<Self>) {
        let engine = self.clone();
        let collected = blocking(move || {
            let (files, images) = (engine.runtime.collect(), engine.images.collect());
            engine.initial_envs.collect(|_| false).map_err(Error::internal)?;
            files?;
            Ok(images?)
        });
        if let Err(error) = collected.await {
            tracing::warn!("cannot remove unused files: {error}");
        }
    }
}
