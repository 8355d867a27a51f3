//! Decides whether there is room for more, by what is measured rather than what was promised:
//! limits are ceilings, and most sandboxes use a small part of theirs.

use super::{Code, Engine, Owner, Result};
use crate::runtime::{Memory, Usage};

/// With less than this free, a boot would endanger the sandboxes that there are.
const MIN_FREE_MB: u64 = 256;

impl Engine {
    /// Whether the host, and the owner's budget, can take one more sandbox now.
    pub(super) fn check_room(&self, owner: &Owner) -> Result<()> {
        self.registry.lock().check_open()?;
        for (what, free) in
            [("memory", Memory::of_host()?.available_mb), ("disk", self.runtime.free_disk_mb()?)]
        {
            if free < MIN_FREE_MB {
                return Err(Code::Unavailable.because(format!(
                    "the host has only {free} MiB of {what} free; end a sandbox, or try again later"
                )));
            }
        }
        check_budget("memory", self.limits.owner_memory_mb, || {
            self.used_by(owner, |usage| usage.memory_bytes)
        })?;
        self.check_disk_budget(owner)
    }

    pub(super) fn check_disk_budget(&self, owner: &Owner) -> Result<()> {
        let used =
            || self.used_by(owner, |usage| usage.disk_bytes) + self.downloads.bytes_of(owner);
        check_budget("disk, with your downloads", self.limits.owner_disk_mb, used)
    }

    fn used_by(&self, owner: &Owner, part: impl Fn(Usage) -> u64) -> u64 {
        let sandboxes = self.registry.lock().owned_by(owner);
        sandboxes.iter().filter_map(|sandbox| sandbox.usage()).map(part).sum()
    }
}

fn check_budget(what: &str, budget_mb: Option<u64>, used: impl FnOnce() -> u64) -> Result<()> {
    match budget_mb.map(|budget| (used() >> 20, budget)) {
        Some((used, budget)) if used >= budget => Err(Code::LimitExceeded.because(format!(
            "your sandboxes use {used} MiB of {what}, and your budget is {budget} MiB; end one \
             with killSandbox, or free some in it"
        ))),
        _ => Ok(()),
    }
}
