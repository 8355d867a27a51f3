//! Managing images, and choosing one for a sandbox.
//!
//! | File | Job |
//! |---|---|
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
pub use logs::{BuildLog, BuildLogs};
pub use task::{ImageName, ImageTask};
pub use versions::Versions;

/// Without a `default_image`, the first of these that is installed.
const DEFAULTS: &[&str] = &["full", "python"];
const NAMES_SUGGESTED: usize = 20;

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
        Ok(self.visible_to(owner)?.into_iter().map(ImageInfo::from).collect())
    }

    pub fn default_name(&self, owner: &Owner) -> Result<String> {
        Ok(self.choose(owner, None, None)?.name)
    }

    /// How many of these layers, from the lowest up, the owner need not download.
    pub fn count_stored(&self, owner: &Owner, layer_ids: &[String]) -> Result<usize> {
        let top = self.storage.images.topmost_usable(layer_ids, &owner.to_string())?;
        let index = top.and_then(|top| layer_ids.iter().position(|id| id == top.id()));
        Ok(index.map_or(0, |index| index + 1))
    }

    /// The configuration, and the layers from the lowest up.
    pub fn parts(&self, owner: &Owner, name: &str) -> Result<(ImageConfig, Vec<Layer>)> {
        let (image, store) = (self.choose(owner, Some(name), None)?.image, &self.storage.images);
        Ok((image.config(), store.stack(store.files_of(&image)?)?))
    }

    /// Sandboxes on the image keep it, and its files go with the last of them.
    pub async fn remove(&self, owner: &Owner, name: &str, may_be_shared: bool) -> Result<()> {
        let named = self.choose(owner, Some(name), None)?;
        if named.owner.is_none() && !may_be_shared {
            return Err(Code::Forbidden.because(
                "only root and the daemon's own user may remove a shared image; use sudo",
            ));
        }
        self.storage.images.remove(named.owner.as_deref(), name)?;
        self.release(named.image).await;
        Ok(())
    }

    /// Forgets the owner's build cache.
    pub async fn prune(&self, owner: &Owner) -> Result<()> {
        let (storage, owner) = (self.storage.clone(), owner.to_string());
        blocking(move || Ok(storage.images.prune_cache(&owner, Duration::ZERO)?)).await?;
        self.storage.collect_garbage().await;
        Ok(())
    }

    pub async fn remove_all_of(&self, owner: &Owner) -> Result<()> {
        self.background.cancel_all_of(owner);
        self.logs.remove_all_of(owner);
        for Named { name, owner, image } in self.storage.images.list(Some(&owner.to_string()))? {
            self.storage.images.remove(owner.as_deref(), &name)?;
            self.pool.release_image(image.layer.id()).await;
        }
        self.prune(owner).await
    }

    /// The image that was asked for, or else the default, unless that lacks `language`.
    pub(super) fn choose(
        &self,
        owner: &Owner,
        asked: Option<&str>,
        language: Option<Language>,
    ) -> Result<Named> {
        let has_language =
            |it: &Named| language.is_none_or(|one| it.image.languages.contains(&one));
        let (configured, own) = (asked.or(self.configured.as_deref()), owner.to_string());
        let names = configured.as_ref().map_or(DEFAULTS, std::slice::from_ref).iter();
        let default =
            names.filter_map(|name| self.storage.images.get(Some(&own), name).transpose());
        match (default.into_iter().next().transpose()?, configured) {
            (Some(found), _) if asked.is_some() || has_language(&found) => Ok(found),
            (None, Some(name)) => Err(self.no_image(owner, name)),
            (default, _) => {
                let installed = self.visible_to(owner)?;
                let rank = |it: &&Named| (it.owner.is_some(), it.image.layer.manifest.size);
                let best = installed.iter().filter(|it| has_language(it)).min_by_key(rank);
                best.cloned().or(default).or(installed.into_iter().next()).ok_or_else(|| {
                    Code::Unavailable.because(
                        "no image is installed; run `cryobox setup`, or `cryobox image import`",
                    )
                })
            }
        }
    }

    /// Says that `image` lacks `language`, and which one has it.
    pub(super) fn no_language(&self, owner: &Owner, image: &str, language: Language) -> Error {
        let installed = self.visible_to(owner).unwrap_or_default();
        let other =
            installed.iter().find(|it| it.name != image && it.image.languages.contains(&language));
        let remedy = match other {
            Some(Named { name, .. }) => format!("use the image {name:?}, which has"),
            None => format!(
                "no installed image has, so run `cryobox setup {}` and use that image",
                language.image()
            ),
        };
        Code::InvalidArgument.because(format!("the image {image:?} has no {language}; {remedy}"))
    }

    /// After an image has lost a name. The pool may be all that still has it.
    async fn release(&self, image: Image) {
        self.pool.release_image(image.layer.id()).await;
        drop(image);
        self.storage.collect_garbage().await;
    }

    fn visible_to(&self, owner: &Owner) -> Result<Vec<Named>> {
        let mut all = self.storage.images.list(Some(&owner.to_string()))?;
        all.extend(self.storage.images.list(None)?);
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all.dedup_by(|shared, own| shared.name == own.name);
        Ok(all)
    }

    fn no_image(&self, owner: &Owner, name: &str) -> Error {
        let visible = self.visible_to(owner).unwrap_or_default();
        let names: Vec<_> = visible.iter().take(NAMES_SUGGESTED).map(|it| &it.name).collect();
        Code::NotFound.because(format!(
            "there is no image {:?}; use one of {names:?}, or install it with \
             `cryobox setup NAME` or `cryobox image pull`",
            &name[..name.floor_char_boundary(200)]
        ))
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
