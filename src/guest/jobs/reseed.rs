//! Gives a copy of a snapshot its own random numbers.
//!
//! Each interpreter is handed a seed with its next cell, so a copy costs nothing until it is used.
//! The seed is drawn now, and so a later snapshot of this copy replays exactly.

use rand::TryRng;
use rand::rngs::SysRng;

use super::Jobs;
use crate::guest::Result;
use crate::wire::{Note, RefusalKind};

const JOBS_NAMED: usize = 10;
/// JavaScript and R hold no larger whole number exactly.
const SEED_BITS: u32 = 53;

impl Jobs {
    /// Returns notes on what keeps the snapshot's random state.
    pub fn reseed(&mut self) -> Result<Vec<Note>> {
        self.spare_shell.discard();
        for session in self.sessions.values_mut() {
            // From the kernel, since any generator in our own memory was copied too.
            let bits = SysRng.try_next_u64().map_err(|error| {
                RefusalKind::Fault.because(format!("cannot draw a seed: {error}"))
            })?;
            session.reseed(bits >> (u64::BITS - SEED_BITS));
        }
        let mut notes = Vec::new();
        let live = self.list_live();
        if !live.is_empty() {
            let ids: Vec<&str> = live.iter().take(JOBS_NAMED).map(|job| &*job.id).collect();
            let others = if live.len() > JOBS_NAMED { " and others" } else { "" };
            notes.push(
                format!(
                    "running jobs ({}{others}) cannot be reseeded, and may draw the same random \
                 numbers in every copy; restart them if that matters",
                    ids.join(", ")
                )
                .into(),
            );
        }
        self.table.trim();
        if self.table.0.iter().any(|job| job.cgroup.is_some() && !job.helpers.is_empty()) {
            notes.push(
                "a process pool's workers cannot be reseeded, and may draw the same random \
                 numbers in every copy; make a new pool if that matters"
                    .into(),
            );
        }
        Ok(notes)
    }
}
