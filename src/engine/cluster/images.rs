//! Images in a cluster. The catalog has their names, and a host's own names only keep its copies.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Member;
use super::replica::{IMAGE, Item};
use super::requests::Request;
use crate::cluster::catalog::{Expected, Place};
use crate::engine::images::Found;
use crate::engine::{Engine, ImageInfo, Launch, Owner, Result, blocking};
use crate::image::{self, Image, Named};

#[derive(Serialize, Deserialize)]
pub(super) struct SharedImage {
    pub info: ImageInfo,
    /// Present for a template, so that listing those fetches nothing.
    launch: Option<Launch>,
}

/// As in the store, the tag `latest` is implied.
fn place(owner: Option<&str>, name: &str) -> Place {
    Place::new(IMAGE, owner.unwrap_or_default(), name.strip_suffix(":latest").unwrap_or(name))
}

pub(super) fn item(named: Named) -> (Place, Item) {
    let (place, launch) =
        (place(named.owner.as_deref(), &named.name), Launch::of(&named.image.config()));
    (place, Item::Image(SharedImage { info: named.into(), launch }))
}

fn found(item: &Item) -> Option<Found> {
    let Item::Image(SharedImage { info, launch }) = item else { return None };
    Some(Found::in_catalog(info.clone(), launch.clone()))
}

impl Member {
    /// The owner's own, or else the shared one.
    pub(in crate::engine) fn find_image(&self, owner: Option<&str>, name: &str) -> Option<Found> {
        let get = |owner| found(&self.replica.get(&place(owner, name))?.0);
        let mut image = owner.and_then(|_| get(owner)).or_else(|| get(None))?;
        image.info.name = name.into();
        Some(image)
    }

    /// The owner's own, or without one a shared image.
    pub(in crate::engine) fn has_image(&self, owner: Option<&str>, name: &str) -> bool {
        self.replica.get(&place(owner, name)).is_some()
    }

    /// Has every host that answers stop the owner's builds, and forget them.
    pub(in crate::engine) async fn forget_builds(self: &Arc<Self>, owner: &Owner) {
        let request = |_: &str| Request::ForgetBuilds { owner: owner.clone() };
        self.gather::<()>(self.other_live_hosts(), request).await;
    }

    /// The shared images, or else the owner's own.
    pub(in crate::engine) fn list_images(&self, owner: Option<&str>) -> Vec<Found> {
        self.replica.select(IMAGE, Some(owner.unwrap_or_default()), found)
    }

    /// Fetches the layers that this host lacks.
    pub(in crate::engine) async fn obtain_image(
        self: &Arc<Self>,
        owner: &str,
        ImageInfo { name, digest, shared, .. }: &ImageInfo,
    ) -> Result<Image> {
        let (engine, owner) = (self.engine()?, (!shared).then_some(owner.to_owned()));
        let own = engine.storage.images.get(owner.as_deref(), name)?;
        let image = match own.filter(|it| it.image.layer.id() == digest) {
            Some(named) => named.image,
            None => {
                let (name, digest) = (name.clone(), digest.clone());
                let fetch = self.transfer(move |transfer| {
                    let store = &transfer.engine.storage.images;
                    let image = store.load(transfer.fetch_layer(&digest)?.content)?;
                    let now = transfer.member.find_image(owner.as_deref(), &name);
                    if now.is_some_and(|it| it.info.digest == digest) {
                        store.set_name(owner.as_deref(), &name, &image)?;
                    }
                    Ok(image)
                });
                fetch.await.map_err(|error| error.context("cannot fetch the image"))?
            }
        };
        self.image_uses.lock().insert(digest.clone(), Instant::now());
        Ok(image)
    }

    /// Returns once the bucket has its layers, and every host its name.
    pub(in crate::engine) async fn share_image(self: &Arc<Self>, named: Named) -> Result<()> {
        let layer = named.image.layer.clone();
        self.image_uses.lock().insert(layer.id().into(), Instant::now());
        self.transfer(move |transfer| transfer.send_layer(&layer)).await?;
        let (place, item) = item(named);
        self.put(&place, &item, Expected::Anything).await.map(drop)
    }

    pub(in crate::engine) async fn remove_image(
        &self,
        owner: Option<&str>,
        name: &str,
    ) -> Result<()> {
        image::check_name(name)?;
        self.remove(&place(owner, name)).await.map(drop)
    }

    pub(super) fn note_named_images(&self, engine: &Engine) -> Result<()> {
        let digests =
            engine.storage.images.list_all()?.into_iter().map(|it| it.image.layer.id().into());
        self.image_uses.lock().extend(digests.map(|digest| (digest, Instant::now())));
        Ok(())
    }

    pub(super) async fn apply_image(
        &self,
        engine: &Engine,
        place: &Place,
        item: Option<&Item>,
    ) -> Result<()> {
        let owner = Some(&*place.owner).filter(|it| !it.is_empty());
        let own = engine
            .storage
            .images
            .get(owner, &place.name)?
            .filter(|it| it.owner.as_deref() == owner);
        let digest = item.and_then(found).map(|it| it.info.digest);
        match own.filter(|it| Some(it.image.layer.id()) != digest.as_deref()) {
            Some(outdated) => self.drop_image(engine, outdated).await,
            None => Ok(()),
        }
    }

    /// Only this host's copy goes.
    pub(super) async fn drop_image(
        &self,
        engine: &Engine,
        Named { name, owner, image }: Named,
    ) -> Result<()> {
        let storage = engine.storage.clone();
        blocking(move || Ok(storage.images.remove(owner.as_deref(), &name)?)).await?;
        self.image_uses.lock().remove(image.layer.id());
        engine.images.release(image).await;
        Ok(())
    }
}
