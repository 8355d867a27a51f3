//! Finds images by name, and chooses one for a sandbox. In a cluster the catalog has the names, and
//! an image is fetched only once it is needed.

use super::templates::Launch;
use super::{DEFAULTS, ImageInfo, Images};
use crate::engine::{Code, Error, Owner, Result};
use crate::image::{Image, Named};
use crate::wire::Language;

const NAMES_SUGGESTED: usize = 20;

/// An image that has a name, and that this host may not have yet.
#[derive(Clone)]
pub struct Found {
    pub info: ImageInfo,
    source: Source,
}

#[derive(Clone)]
enum Source {
    Store(Image),
    Catalog(Option<Box<Launch>>),
}

impl From<Named> for Found {
    fn from(named: Named) -> Self {
        Self { source: Source::Store(named.image.clone()), info: named.into() }
    }
}

impl Found {
    pub fn in_catalog(info: ImageInfo, launch: Option<Launch>) -> Self {
        Self { info, source: Source::Catalog(launch.map(Box::new)) }
    }

    /// Present if it is a template.
    pub fn launch(&self) -> Option<Launch> {
        match &self.source {
            Source::Store(image) => Launch::of(&image.config()),
            Source::Catalog(launch) => launch.as_deref().cloned(),
        }
    }
}

impl Images {
    /// The owner's own image of this name, or else the shared one.
    pub(in crate::engine) fn find(&self, owner: &Owner, name: &str) -> Result<Option<Found>> {
        let owner = owner.to_string();
        match &self.storage.cluster {
            Some(cluster) => Ok(cluster.find_image(Some(&owner), name)),
            None => Ok(self.storage.images.get(Some(&owner), name)?.map(Found::from)),
        }
    }

    /// The shared images, or else the owner's own.
    pub(in crate::engine) fn named_by(&self, owner: Option<&Owner>) -> Result<Vec<Found>> {
        named_by(&self.storage, owner)
    }

    pub(in crate::engine) async fn obtain(&self, owner: &Owner, found: Found) -> Result<Image> {
        match (found.source, &self.storage.cluster) {
            (Source::Store(image), _) => Ok(image),
            (_, Some(cluster)) => {
                Box::pin(cluster.obtain_image(&owner.to_string(), &found.info)).await
            }
            (_, None) => Err(self.no_image(owner, &found.info.name)),
        }
    }

    /// Like `pick`, and this host has it.
    pub(in crate::engine) async fn choose(
        &self,
        owner: &Owner,
        asked: Option<&str>,
        language: Option<Language>,
    ) -> Result<Named> {
        let found = self.pick(owner, asked, language)?;
        let (name, whose) =
            (found.info.name.clone(), (!found.info.shared).then(|| owner.to_string()));
        Ok(Named { name, owner: whose, image: self.obtain(owner, found).await? })
    }

    /// The image that was asked for, or else the default, unless that lacks `language`.
    pub(in crate::engine) fn pick(
        &self,
        owner: &Owner,
        asked: Option<&str>,
        language: Option<Language>,
    ) -> Result<Found> {
        let has_language = |it: &Found| language.is_none_or(|one| it.info.languages.contains(&one));
        let configured = asked.or(self.configured.as_deref());
        let names = configured.as_ref().map_or(DEFAULTS, std::slice::from_ref).iter();
        let default = names.filter_map(|name| self.find(owner, name).transpose());
        match (default.into_iter().next().transpose()?, configured) {
            (Some(found), _) if asked.is_some() || has_language(&found) => Ok(found),
            (None, Some(name)) => Err(self.no_image(owner, name)),
            (default, _) => {
                let installed = self.visible_to(owner)?;
                let rank = |it: &&Found| (!it.info.shared, it.info.size);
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
    pub(in crate::engine) fn no_language(
        &self,
        owner: &Owner,
        image: &str,
        language: Language,
    ) -> Error {
        let installed = self.list(owner).unwrap_or_default();
        let remedy = match installed
            .iter()
            .find(|it| it.name != image && it.languages.contains(&language))
        {
            Some(ImageInfo { name, .. }) => format!("use the image {name:?}, which has"),
            None => format!(
                "no installed image has, so run `cryobox setup {}` and use that image",
                language.image()
            ),
        };
        Code::InvalidArgument.because(format!("the image {image:?} has no {language}; {remedy}"))
    }

    /// Their own and the shared ones, in the order of their names.
    pub(super) fn visible_to(&self, owner: &Owner) -> Result<Vec<Found>> {
        let mut all = self.named_by(Some(owner))?;
        all.extend(self.named_by(None)?);
        all.sort_by(|a, b| a.info.name.cmp(&b.info.name));
        all.dedup_by(|shared, own| shared.info.name == own.info.name);
        Ok(all)
    }

    fn no_image(&self, owner: &Owner, name: &str) -> Error {
        let visible = self.list(owner).unwrap_or_default();
        let names: Vec<_> = visible.iter().take(NAMES_SUGGESTED).map(|it| &it.name).collect();
        Code::NotFound.because(format!(
            "there is no image {:?}; use one of {names:?}, or install it with \
             `cryobox setup NAME` or `cryobox image pull`",
            &name[..name.floor_char_boundary(200)]
        ))
    }
}

/// It may block for a moment.
pub(super) fn named_by(
    storage: &crate::engine::storage::Storage,
    owner: Option<&Owner>,
) -> Result<Vec<Found>> {
    let owner = owner.map(Owner::to_string);
    match &storage.cluster {
        Some(cluster) => Ok(cluster.list_images(owner.as_deref())),
        None => Ok(storage.images.list(owner.as_deref())?.into_iter().map(Found::from).collect()),
    }
}
