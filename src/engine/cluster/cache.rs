//! Bounds what this host keeps of all that the bucket also has: images, snapshots and hibernated
//! sandboxes. What has been unused for longest goes first.

use std::cmp::Reverse;
use std::sync::Arc;

use tokio::time::Instant;

use super::archives::layer_name;
use super::{Member, detached};
use crate::engine::{Engine, Result, Sandbox, State, blocking};
use crate::image::Named;

enum Copy {
    Image(Named),
    /// By its id.
    Snapshot(String),
    Sandbox(Arc<Sandbox>),
}

impl Member {
    /// The digests of its images and the ids of its snapshots, the last used first.
    pub(super) fn cached(&self, engine: &Engine) -> Vec<String> {
        let mut all: Vec<_> =
            self.image_uses.lock().iter().map(|(id, at)| (*at, id.clone())).collect();
        all.extend(
            engine
                .snapshots
                .table
                .select(|_| true)
                .iter()
                .map(|it| (it.idle_since, it.record.id.clone())),
        );
        all.sort_by_key(|it| Reverse(it.0));
        all.into_iter().map(|it| it.1).collect()
    }

    /// By default it gets half of the space that it could have. Each copy counts as if it shared
    /// nothing with the others.
    pub(super) async fn trim_cache(self: &Arc<Self>) -> Result<()> {
        let (engine, member) = (self.engine()?, self.clone());
        let lent = engine.clone();
        let mut copies = blocking(move || member.copies(&lent)).await?;
        copies.sort_by_key(|it| it.0);
        let mut bytes: u64 = copies.iter().map(|it| it.1).sum();
        let half = (bytes + (engine.runtime.disk.free_mb()? << 20)) / 2;
        let budget = self.settings.cache_mb.map_or(half, |it| it.saturating_mul(1 << 20));
        for (used_at, size, copy) in copies {
            if bytes <= budget || used_at.elapsed() < self.lease.length {
                break;
            }
            if self.evict(&engine, copy).await? {
                bytes -= size;
            }
        }
        Ok(())
    }

    /// Each with its last use and its size.
    fn copies(&self, engine: &Engine) -> Result<Vec<(Instant, u64, Copy)>> {
        let mut copies = Vec::new();
        for named in engine.storage.images.list_all()? {
            let used_at = *self
                .image_uses
                .lock()
                .entry(named.image.layer.id().into())
                .or_insert_with(Instant::now);
            copies.push((used_at, named.image.layer.manifest.size, Copy::Image(named)));
        }
        for snapshot in engine
            .snapshots
            .table
            .select(|it| !it.record.config.has_mounts() && self.is_shared(&it.record))
        {
            let size = snapshot.record.checkpoint.stored_bytes(&snapshot.record.config);
            copies.push((snapshot.idle_since, size, Copy::Snapshot(snapshot.record.id.clone())));
        }
        let sandboxes = engine.sandboxes.lock().all();
        for sandbox in sandboxes.into_iter().filter(|it| it.status().state == State::Hibernated) {
            let record = sandbox.record().clone();
            // A port on this host's loopback would close.
            if let Some(checkpoint) = record
                .checkpoint
                .as_ref()
                .filter(|_| record.is_last_save_uploaded() && record.ports.is_empty())
            {
                let used_at = *sandbox.idle_since.lock();
                copies.push((
                    used_at,
                    checkpoint.stored_bytes(&record.config),
                    Copy::Sandbox(sandbox),
                ));
            }
        }
        Ok(copies)
    }

    /// Returns whether it has gone.
    async fn evict(self: &Arc<Self>, engine: &Engine, copy: Copy) -> Result<bool> {
        match copy {
            Copy::Image(named) => {
                let is_shared = self.find_image(named.owner.as_deref(), &named.name).is_some()
                    && self.archives.keep(&layer_name(named.image.layer.id())).await?;
                if is_shared {
                    self.drop_image(engine, named).await?;
                }
                Ok(is_shared)
            }
            Copy::Snapshot(id) => engine.snapshots.drop_copy(&id).await.map(|()| true),
            Copy::Sandbox(sandbox) => {
                let member = self.clone();
                detached(async move {
                    let _alone = member.moves.lock(&sandbox.id).await;
                    Ok(sandbox.depart(false).await.unwrap_or(false))
                })
                .await
            }
        }
    }
}
