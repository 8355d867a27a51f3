//! What each owner uses, against their budgets. In a cluster the other hosts' part is as of their
//! last heartbeats.

use std::collections::HashMap;
use std::time::Duration;

use super::Capacity;
use crate::engine::cluster::OwnerUsage;
use crate::engine::{Code, Owner, Result};
use crate::runtime::Usage;
use crate::store::{Checkpoint, SandboxConfig};
use crate::wire::Remedy;

impl Capacity {
    /// Whether the owner may have this many more sandboxes.
    pub(in crate::engine) fn check_count(&self, owner: &Owner, count: usize) -> Result<()> {
        let owned = self.sandboxes.count_of(owner) + self.usage_elsewhere(owner).sandboxes;
        let most = self.limits.max_sandboxes;
        if owned + count > most {
            let message = format!(
                "you have {owned} sandboxes, and with {count} more this host's limit of {most} would be passed"
            );
            return Err(Code::LimitExceeded.because(message).with(Remedy::KillSandboxes));
        }
        Ok(())
    }

    pub(in crate::engine) fn check_disk_budget(&self, owner: &Owner) -> Result<()> {
        self.download_allowance(owner).map(drop)
    }

    /// The bytes of the owner's disk budget that are left for downloads. Fails if existing
    /// downloads already use them up. The build cache gives way first.
    pub fn download_allowance(&self, owner: &Owner) -> Result<u64> {
        self.left_of_disk_budget(owner).or_else(|_| {
            self.storage.images.prune_cache(&owner.to_string(), Duration::ZERO)?;
            self.left_of_disk_budget(owner)
        })
    }

    /// For the other hosts, which count snapshots and images themselves. Only what has a budget is
    /// measured.
    pub(in crate::engine) fn usage_here(&self, owner: &Owner) -> OwnerUsage {
        let memory = self
            .limits
            .owner_memory_mb
            .map(|_| self.usage_of(owner).map(|it| it.memory_bytes).sum());
        let disk = self.limits.owner_disk_mb.map(|_| {
            let sandboxes = self.sandboxes.lock().owned_by(owner);
            let saved = sandboxes.iter().filter_map(|sandbox| {
                let record = sandbox.record();
                Some(
                    record
                        .checkpoint
                        .as_ref()
                        .filter(|_| record.initial.is_none())?
                        .stored_bytes(&record.config),
                )
            });
            saved.sum::<u64>() + self.live_disk_bytes(owner) + self.downloads.kept_by(owner)
        });
        let sandboxes = self.sandboxes.count_of(owner);
        OwnerUsage { sandboxes, memory_bytes: memory.unwrap_or(0), disk_bytes: disk.unwrap_or(0) }
    }

    pub(super) fn usage_elsewhere(&self, owner: &Owner) -> OwnerUsage {
        self.storage
            .cluster
            .as_ref()
            .map(|cluster| cluster.usage_elsewhere(owner))
            .unwrap_or_default()
    }

    /// The usage of each of the owner's sandboxes that is awake.
    pub(super) fn usage_of(&self, owner: &Owner) -> impl Iterator<Item = Usage> {
        let sandboxes = self.sandboxes.active().into_iter().filter(move |it| it.owner == *owner);
        sandboxes.filter_map(|sandbox| Some(sandbox.meter()?.usage()))
    }

    fn left_of_disk_budget(&self, owner: &Owner) -> Result<u64> {
        let Some(budget_mb) = self.limits.owner_disk_mb else { return Ok(u64::MAX) };
        let stored = self.stored_bytes(owner)?
            + self.live_disk_bytes(owner)
            + self.usage_elsewhere(owner).disk_bytes;
        let used = || stored + self.downloads.kept_by(owner);
        check_budget(
            "disk, with your snapshots, volumes, images and downloads",
            Some(budget_mb),
            used,
        )?;
        Ok(budget_mb.saturating_mul(1 << 20) - stored)
    }

    /// Of their checkpoints and images. One checkpoint may serve a snapshot, its parent and its
    /// copies. It counts as if it shared no chunk, or its size would tell of what others have.
    fn stored_bytes(&self, owner: &Owner) -> Result<u64> {
        let (whose, mut sizes) = (owner.to_string(), HashMap::<String, u64>::new());
        let images = self.storage.images.usage(&whose)?;
        let mut add = |config: &SandboxConfig, checkpoint: Option<&Checkpoint>| {
            sizes.extend(checkpoint.map(|it| (it.id.clone(), it.stored_bytes(config))));
            if !images.ids.contains(&config.image_digest) {
                let image = sizes.entry(config.image_digest.clone()).or_default();
                *image = config.imported_image_bytes.max(*image);
            }
        };
        let sandboxes = self.sandboxes.lock().owned_by(owner);
        for record in sandboxes.iter().map(|sandbox| sandbox.record()) {
            add(&record.config, record.checkpoint.as_ref());
        }
        let mut snapshots: HashMap<_, _> = self
            .snapshots
            .owned_by(owner)
            .iter()
            .map(|it| (it.record.id.clone(), it.record.clone()))
            .collect();
        let cluster = self.storage.cluster.as_ref();
        for record in cluster.iter().flat_map(|it| it.shared_snapshots(Some(&whose), |_| true)) {
            snapshots.entry(record.id.clone()).or_insert(record);
        }
        snapshots.values().for_each(|record| add(&record.config, Some(&record.checkpoint)));
        let own = cluster.iter().flat_map(|it| it.list_images(Some(&whose))).map(|it| it.info);
        sizes.extend(
            own.filter(|it| !images.ids.contains(&it.digest)).map(|it| (it.digest, it.size)),
        );
        Ok(sizes.into_values().sum::<u64>() + images.bytes)
    }

    /// Of their volumes, and of the sandboxes that are awake.
    fn live_disk_bytes(&self, owner: &Owner) -> u64 {
        let volumes = self.volumes.owned_by(owner);
        let volumes = volumes.iter().filter_map(|it| it.disk.used_bytes().ok());
        self.usage_of(owner).map(|usage| usage.disk_bytes).chain(volumes).sum()
    }
}

pub(super) fn check_budget(
    what: &str,
    budget_mb: Option<u64>,
    used: impl FnOnce() -> u64,
) -> Result<()> {
    match budget_mb.map(|budget| (used() >> 20, budget)) {
        Some((used, budget)) if used >= budget => {
            let message =
                format!("your sandboxes use {used} MiB of {what}, and your budget is {budget} MiB");
            Err(Code::LimitExceeded.because(message).with(Remedy::FreeBudget))
        }
        _ => Ok(()),
    }
}
