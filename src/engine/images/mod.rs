//! Managing images, and choosing one for a sandbox.

mod versions;

use std::io::Read;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::pool::Pool;
use super::storage::Storage;
use super::{Code, Error, Limits, Result, blocking};
use crate::image::Image;
use crate::wire::Language;

pub use versions::Versions;

/// Without a `default_image`, the first of these that is installed.
const DEFAULTS: &[&str] = &["full", "python"];

#[derive(Serialize, Deserialize)]
pub struct ImageInfo {
    pub name: String,
    pub digest: String,
    pub size: u64,
    pub languages: Vec<Language>,
}

impl ImageInfo {
    fn new(name: String, image: &Image) -> Self {
        Self {
            name,
            digest: image.content.name.clone(),
            size: image.size,
            languages: image.languages.clone(),
        }
    }
}

pub struct Images {
    storage: Arc<Storage>,
    pool: Arc<Pool>,
    /// The `default_image` of the settings.
    configured: Option<String>,
    max_bytes: u64,
    versions: versions::Cache,
}

impl Images {
    pub(super) fn new(
        storage: Arc<Storage>,
        pool: Arc<Pool>,
        configured: Option<String>,
        limits: Limits,
    ) -> Self {
        let max_bytes = limits.image_mb.saturating_mul(1 << 20);
        Self { storage, pool, configured, max_bytes, versions: Default::default() }
    }

    pub fn list(&self) -> Result<Vec<ImageInfo>> {
        Ok(self
            .storage
            .images
            .list()?
            .into_iter()
            .map(|(name, image)| ImageInfo::new(name, &image))
            .collect())
    }

    pub fn default_name(&self) -> Result<String> {
        Ok(self.choose(None, None)?.0)
    }

    /// Sandboxes on an earlier image of this name keep it.
    pub async fn import(
        &self,
        name: String,
        tarball: impl Read + Send + 'static,
    ) -> Result<ImageInfo> {
        let (storage, max_bytes) = (self.storage.clone(), self.max_bytes);
        let imported = blocking(move || {
            let image = storage.images.import(&name, tarball, max_bytes)?;
            Ok(ImageInfo::new(name, &image))
        });
        let info = imported.await?;
        self.pool.empty().await;
        self.storage.collect_garbage().await;
        Ok(info)
    }

    /// Sandboxes on the image keep it, and its files go with the last of them.
    pub async fn remove(&self, name: &str) -> Result<()> {
        if !self.storage.images.remove(name)? {
            return Err(self.no_image(name));
        }
        self.pool.empty().await;
        self.storage.collect_garbage().await;
        Ok(())
    }

    /// The image that was asked for, or else the default, unless that lacks `language`.
    pub(super) fn choose(
        &self,
        asked: Option<&str>,
        language: Option<Language>,
    ) -> Result<(String, Image)> {
        let has_language =
            |image: &Image| language.is_none_or(|language| image.languages.contains(&language));
        let configured = asked.or(self.configured.as_deref());
        let mut default = None;
        for name in configured.as_ref().map_or(DEFAULTS, std::slice::from_ref) {
            default = self.storage.images.get(name)?.map(|image| (name.to_string(), image));
            if default.is_some() {
                break;
            }
        }
        match (default, configured) {
            (Some(found), _) if asked.is_some() || has_language(&found.1) => Ok(found),
            (None, Some(name)) => Err(self.no_image(name)),
            (default, _) => {
                let installed = self.storage.images.list()?;
                let best = installed
                    .iter()
                    .filter(|(_, image)| has_language(image))
                    .min_by_key(|(_, image)| image.size);
                best.cloned().or(default).or(installed.into_iter().next()).ok_or_else(|| {
                    Code::Unavailable.because(
                        "no image is installed; run `cryobox setup`, or `cryobox image import`",
                    )
                })
            }
        }
    }

    /// Says that `image` lacks `language`, and which one has it.
    pub(in crate::engine) fn no_language(&self, image: &str, language: Language) -> Error {
        let installed = self.storage.images.list().unwrap_or_default();
        let other = installed
            .iter()
            .find(|(name, other)| name != image && other.languages.contains(&language));
        let remedy = match other {
            Some((name, _)) => format!("use the image {name:?}, which has"),
            None => format!(
                "no installed image has, so run `cryobox setup {}` and use that image",
                language.image()
            ),
        };
        Code::InvalidArgument.because(format!("the image {image:?} has no {language}; {remedy}"))
    }

    fn no_image(&self, name: &str) -> Error {
        let names: Vec<String> = self
            .storage
            .images
            .list()
            .unwrap_or_default()
            .into_iter()
            .map(|(name, _)| name)
            .collect();
        Code::NotFound.because(format!(
            "there is no image {:?}; use one of {names:?}, or install it with \
             `cryobox setup NAME` or `cryobox image pull`",
            &name[..name.floor_char_boundary(200)]
        ))
    }
}
