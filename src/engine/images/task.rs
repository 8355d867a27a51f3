//! What all work that makes an image has in common: a thread, a turn, limits and a name.

use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::ImageInfo;
use super::logs::Recording;
use crate::engine::{Code, Engine, Error, MIN_FREE_MB, Owner, Result, blocking};
use crate::engine::{Event, EventType};
use crate::image::{self, Image, ImageStore, Named, Room};

/// What a new image is to be called.
#[derive(Clone)]
pub struct ImageName {
    pub name: String,
    /// It is for every owner.
    pub is_shared: bool,
}

/// It has a thread of its own, and blocks that on the engine's async steps.
pub struct ImageTask {
    pub(super) engine: Arc<Engine>,
    pub(super) owner: Owner,
    pub(super) cancel: CancellationToken,
    target: ImageName,
    began: Instant,
}

impl ImageTask {
    /// For work that is too short to need a turn.
    pub(super) fn new(
        engine: &Arc<Engine>,
        owner: &Owner,
        target: ImageName,
        cancel: CancellationToken,
    ) -> Self {
        Self { engine: engine.clone(), owner: owner.clone(), cancel, target, began: Instant::now() }
    }

    pub async fn run<T: Send + 'static>(
        engine: &Arc<Engine>,
        owner: &Owner,
        target: ImageName,
        cancel: &CancellationToken,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let over = engine.closing.child_token();
        let task = Self::new(engine, owner, target, over.clone());
        task.check_name(&task.target)?;
        let turn =
            cancel.run_until_cancelled(task.engine.images.tasks.of(&task.owner).acquire_owned());
        let (turn, _if_abandoned) = (turn.await.ok_or_else(Error::cancelled)?, over.drop_guard());
        let done = blocking(move || {
            let (result, _turn) = (work(&task), turn);
            task.wait(task.engine.storage.collect_garbage());
            result
        });
        cancel.run_until_cancelled(done).await.ok_or_else(Error::cancelled)?
    }

    pub fn import(&self, tarball: impl Read) -> Result<ImageInfo> {
        self.finish(self.store().import(tarball, &self.owner.to_string(), self.room()?)?)
    }

    /// Names the image. Sandboxes on an earlier one of this name keep that.
    pub(super) fn finish(&self, image: Image) -> Result<ImageInfo> {
        self.name(&self.target, image)
    }

    pub(super) fn name(&self, target: &ImageName, image: Image) -> Result<ImageInfo> {
        self.check_name(target)?;
        if self.cancel.is_cancelled() {
            return Err(Error::cancelled());
        }
        let (ImageName { name, is_shared }, own) = (target, self.owner.to_string());
        let owner = (!is_shared).then_some(own.clone());
        let before = [self.store().get(None, name)?, self.store().get(Some(&own), name)?];
        let named = Named { name: name.clone(), owner: owner.clone(), image: image.clone() };
        if let Some(cluster) = self.engine.cluster() {
            self.wait(cluster.share_image(named.clone()))?;
            if *is_shared && cluster.find_image(Some(&own), name).is_some_and(|it| !it.info.shared)
            {
                self.wait(cluster.remove_image(Some(&own), name))?;
            }
        }
        self.store().set_name(owner.as_deref(), name, &image)?;
        if *is_shared {
            // Or their own would go on hiding it.
            self.store().remove(Some(&own), name)?;
        }
        let is_replaced = |it: &Named| {
            it.image.layer.id() != image.layer.id() && (*is_shared || it.owner.is_some())
        };
        for replaced in before.into_iter().flatten().filter(is_replaced) {
            self.wait(self.engine.images.release(replaced.image));
        }
        if *is_shared && super::DEFAULTS.contains(&&**name) {
            self.wait(self.engine.images.pool.empty());
        }
        self.engine.events.publish(&self.owner, || Event::new(EventType::Image, "create", name));
        Ok(named.into())
    }

    pub(super) fn record_build(&self) -> Recording<'_> {
        self.engine.images.logs.begin(&self.owner, &self.target.name)
    }

    /// What is shared counts in nobody's budget.
    pub(super) fn room(&self) -> Result<Room> {
        let free = self.engine.runtime.disk.free_mb()?.saturating_sub(MIN_FREE_MB) << 20;
        if free == 0 {
            return Err(Error::disk_full());
        }
        let budget = match self.target.is_shared {
            true => u64::MAX,
            false => self.allowance()?,
        };
        let image_bytes = self.engine.limits.image_mb.saturating_mul(1 << 20);
        Ok(Room { image_bytes, new_bytes: budget.min(free) })
    }

    /// Once half of the budget is used, the build cache keeps only what this task has needed.
    fn allowance(&self) -> Result<u64> {
        let allowance = || self.engine.capacity.download_allowance(&self.owner);
        let half = self.engine.limits.owner_disk_mb.unwrap_or_default().saturating_mul(1 << 19);
        if allowance()? < half {
            // A file's time is that of the kernel's last tick.
            let age = self.began.elapsed() + Duration::from_millis(20);
            self.store().prune_cache(&self.owner.to_string(), age)?;
        }
        allowance()
    }

    pub(super) fn obtain(&self, found: super::Found) -> Result<Image> {
        self.until_cancelled(self.engine.images.obtain(&self.owner, found))
    }

    pub(super) fn store(&self) -> &ImageStore {
        &self.engine.storage.images
    }

    pub(super) fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.engine.executor.block_on(future)
    }

    pub(super) fn until_cancelled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.wait(self.cancel.run_until_cancelled(work)).ok_or_else(Error::cancelled)?
    }

    fn check_name(&self, ImageName { name, is_shared }: &ImageName) -> Result<()> {
        image::check_name(name)?;
        let present = self.engine.images.find(&self.owner, name)?;
        if !is_shared && present.is_some_and(|it| it.info.shared) {
            return Err(Code::Forbidden.because(format!(
                "{name:?} is a shared image, which only the operator replaces; choose another name"
            )));
        }
        Ok(())
    }
}
