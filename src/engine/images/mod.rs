//! Managing images, and choosing one for a sandbox.
//!
//! | File | Job |
//! |---|---|
//! | `choice` | Finding an image by name, and choosing one for a sandbox |
//! | `task` | What all work that makes an image has in common |
//! | `commit` | Making a layer of what a sandbox has changed |
//! | `certificates` | Keeping the operator's certificates out of such a layer |
//! | `pull` | Pulling for a caller, under the network policy |
//! | `build` | Building a Dockerfile |
//! | `background` | Commits and builds that outlive the call that began them |
//! | `logs` | The logs of the latest builds |
//! | `templates` | Images that come with sizes, tags and a start command |
//! | `versions` | The versions of an image's languages |

mod background;
mod build;
mod certificates;
mod choice;
mod commit;
mod logs;
mod pull;
mod task;
pub mod templates;
mod versions;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::pool::Pool;
use super::storage::Storage;
use super::{Code, Error, Owner, Result, blocking, host_cpus};
use crate::image::{self, Image, Layer, Named};
use crate::util::quota::KeyedSemaphore;
use crate::wire::{ImageConfig, Language};

pub use background::{Progress, Recipe};
pub use build::{Build, BuildReport};
pub use choice::Found;
pub use logs::{BuildLog, BuildLogs};
pub use task::{ImageName, ImageTask};
pub use versions::Versions;

/// Without a `default_image`, the first of these that is installed.
const DEFAULTS: &[&str] = &["full", "python"];

#[derive(Clone, Serialize, Deserialize)]
pub struct ImageInfo {
    pub name: String,
    pub digest: String,
    pub size: u64,
    pub languages: Vec<Language>,
    /// Every owner can use it.
    pub shared: bool,
}

impl From<Named> for ImageInfo {
    fn from(Named { name, owner, image: Image { layer, languages, .. } }: Named) -> Self {
        let (digest, size) = (layer.id().into(), layer.manifest.size);
        Self { name, digest, size, languages, shared: owner.is_none() }
    }
}

pub struct Images {
    pub logs: BuildLogs,
    storage: Arc<Storage>,
    pool: Arc<Pool>,
    /// The `default_image` of the settings.
    configured: Option<String>,
    versions: versions::Cache,
    /// More of one owner's tasks than these wait for their turn.
    tasks: KeyedSemaphore<Owner>,
    background: background::Table,
    /// Held while an owner's templates, and so the snapshots that these need, change.
    tagging: KeyedSemaphore<Owner>,
}

impl Images {
    pub(super) fn new(
        storage: Arc<Storage>,
        pool: Arc<Pool>,
        configured: Option<String>,
        logs: BuildLogs,
    ) -> Self {
        let (tasks, (versions, background)) =
            (KeyedSemaphore::new(2 * host_cpus()), Default::default());
        Self {
            logs,
            storage,
            pool,
            configured,
            versions,
            tasks,
            background,
            tagging: KeyedSemaphore::new(1),
        }
    }

    /// Their own and the shared ones, in the order of their names.
    pub fn list(&self, owner: &Owner) -> Result<Vec<ImageInfo>> {
        Ok(self.visible_to(owner)?.into_iter().map(|it| it.info).collect())
    }

    pub fn default_name(&self, owner: &Owner) -> Result<String> {
        Ok(self.pick(owner, None, None)?.info.name)
    }

    /// How many of these layers, from the lowest up, the owner need not download.
    pub fn count_stored(&self, owner: &Owner, layer_ids: &[String]) -> Result<usize> {
        let top = self.storage.images.topmost_usable(layer_ids, &owner.to_string())?;
        let index = top.and_then(|top| layer_ids.iter().position(|id| id == top.id()));
        Ok(index.map_or(0, |index| index + 1))
    }

    /// The configuration, and the layers from the lowest up.
    pub async fn parts(&self, owner: &Owner, name: &str) -> Result<(ImageConfig, Vec<Layer>)> {
        let (image, store) =
            (self.choose(owner, Some(name), None).await?.image, &self.storage.images);
        Ok((image.config(), store.stack(store.files_of(&image)?)?))
    }

    /// Sandboxes on the image keep it, and its files go with the last of them.
    pub async fn remove(&self, owner: &Owner, name: &str, may_be_shared: bool) -> Result<()> {
        let info = self.pick(owner, Some(name), None)?.info;
        if info.shared && !may_be_shared {
            return Err(Code::Forbidden.because(
                "only root and the daemon's own user may remove a shared image; use sudo",
            ));
        }
        self.remove_name(owner, info).await?;
        self.storage.collect_garbage().await;
        Ok(())
    }

    async fn remove_name(
        &self,
        owner: &Owner,
        ImageInfo { name, digest, shared, .. }: ImageInfo,
    ) -> Result<()> {
        let owner = (!shared).then(|| owner.to_string());
        match &self.storage.cluster {
            Some(cluster) => cluster.remove_image(owner.as_deref(), &name).await?,
            None => drop(self.storage.images.remove(owner.as_deref(), &name)?),
        }
        self.pool.release_image(&digest).await;
        Ok(())
    }

    pub(super) fn is_making(&self, owner: &Owner, name: &str) -> bool {
        self.background.has(owner, name)
    }

    /// Forgets the owner's build cache.
    pub async fn prune(&self, owner: &Owner) -> Result<()> {
        let (storage, owner) = (self.storage.clone(), owner.to_string());
        blocking(move || Ok(storage.images.prune_cache(&owner, Duration::ZERO)?)).await?;
        self.storage.collect_garbage().await;
        Ok(())
    }

    pub async fn remove_all_of(&self, owner: &Owner) -> Result<()> {
        self.forget_builds(owner).await?;
        if let Some(cluster) = &self.storage.cluster {
            cluster.forget_builds(owner).await;
        }
        let own: Vec<_> = self.named_by(Some(owner))?.into_iter().map(|it| it.info).collect();
        for info in own {
            self.remove_name(owner, info).await?;
        }
        self.prune(owner).await
    }

    /// Stops those of this host, and removes their logs and their cache.
    pub(super) async fn forget_builds(&self, owner: &Owner) -> Result<()> {
        self.background.cancel_all_of(owner);
        self.logs.remove_all_of(owner);
        self.prune(owner).await
    }

    /// After an image has lost a name. The pool may be all that still has it.
    pub(super) async fn release(&self, image: Image) {
        self.pool.release_image(image.layer.id()).await;
        drop(image);
        self.storage.collect_garbage().await;
    }
}

impl From<image::registry::Failure> for Error {
    fn from(failure: image::registry::Failure) -> Self {
        use image::registry::Failure;
        match failure {
            Failure::Image(error) => error.into(),
            Failure::Denied(cause) => Code::Forbidden.because(cause),
            Failure::Refused(_) => Code::NotFound.because(failure.to_string()),
            _ => Code::Unavailable.because(failure.to_string()),
        }
    }
}
