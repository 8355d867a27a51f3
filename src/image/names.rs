//! The names of images, the build cache, and who may use what.

use std::collections::HashSet;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use super::links::Links;
use super::{Error, Image, ImageStore, Layer, Manifest, Result};
use crate::artifacts::ArtifactRef;

const MAX_NAME: usize = 250;
const MAX_OWN_NAMES: usize = 10_000;

/// An image under one of its names.
#[derive(Clone)]
pub struct Named {
    pub name: String,
    /// None if it is everyone's.
    pub owner: Option<String>,
    pub image: Image,
}

/// What an owner's own names and build cache keep, beyond what everyone shares.
pub struct Usage {
    pub bytes: u64,
    pub ids: HashSet<String>,
}

impl ImageStore {
    /// The owner's own image of this name, or else the shared one.
    pub fn get(&self, owner: Option<&str>, name: &str) -> Result<Option<Named>> {
        let found = {
            let _naming = self.naming.lock();
            let find = |owner| Some((owner, self.acquire(&self.names(owner).get(name)?)));
            check_name(name)
                .ok()
                .and_then(|()| owner.and_then(|_| find(owner)).or_else(|| find(None)))
        };
        found.map(|(owner, content)| self.named(name.into(), owner, content)).transpose()
    }

    /// The shared images, or else the owner's own.
    pub fn list(&self, owner: Option<&str>) -> Result<Vec<Named>> {
        let naming = self.naming.lock();
        let links = self.names(owner).all()?.into_iter();
        let found: Vec<_> = links.map(|(name, id)| (name, self.acquire(&id))).collect();
        drop(naming);
        found.into_iter().map(|(name, content)| self.named(name, owner, content)).collect()
    }

    /// The shared images, and every owner's own.
    pub fn list_all(&self) -> Result<Vec<Named>> {
        let mut all = self.list(None)?;
        for owner in self.owners()? {
            all.extend(self.list(Some(&owner))?);
        }
        Ok(all)
    }

    pub fn owners(&self) -> Result<Vec<String>> {
        let entries = fs::read_dir(self.folder.join("owners"))?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    pub fn set_name(&self, owner: Option<&str>, name: &str, image: &Image) -> Result<()> {
        check_name(name)?;
        let names = self.names(owner);
        if owner.is_some() && names.get(name).is_none() && names.all()?.len() >= MAX_OWN_NAMES {
            let message = format!("you have {MAX_OWN_NAMES} images; remove some first");
            return Err(Error::TooLarge(message));
        }
        self.link(&names, name, image.layer.id())
    }

    /// Returns whether there was such a name.
    pub fn remove(&self, owner: Option<&str>, name: &str) -> Result<bool> {
        Ok(check_name(name).is_ok() && self.unlink(&self.names(owner), name)?)
    }

    pub fn cached(&self, owner: &str, key: &str) -> Result<Option<Layer>> {
        let (naming, cache) = (self.naming.lock(), self.cache(owner));
        let Some(content) = cache.get(key).map(|id| self.acquire(&id)) else { return Ok(None) };
        cache.touch(key)?;
        drop(naming);
        Layer::load(content).map(Some)
    }

    pub fn set_cached(&self, owner: &str, key: &str, layer: &Layer) -> Result<()> {
        self.link(&self.cache(owner), key, layer.id())
    }

    /// Forgets what no build has used for this long.
    pub fn prune_cache(&self, owner: &str, unused_for: Duration) -> Result<()> {
        let (cache, before) = (self.cache(owner), SystemTime::now() - unused_for);
        for (key, _) in cache.all()? {
            if cache.touched_at(&key).is_ok_and(|at| at <= before) {
                self.unlink(&cache, &key)?;
            }
        }
        Ok(())
    }

    /// It is worked out again only after a change to the store.
    pub fn usage(&self, owner: &str) -> Result<Arc<Usage>> {
        let changes = self.changes.load(Ordering::SeqCst);
        if let Some((_, usage)) = self.usages.lock().get(owner).filter(|it| it.0 == changes) {
            return Ok(usage.clone());
        }
        let usage = Arc::new(self.measure(owner)?);
        self.usages.lock().insert(owner.into(), (changes, usage.clone()));
        Ok(usage)
    }

    fn measure(&self, owner: &str) -> Result<Usage> {
        let shared = self.kept_by([self.names(None)])?;
        let mut ids = self.kept_by([self.names(Some(owner)), self.cache(owner)])?;
        ids.retain(|id| !shared.contains(id));
        let size = |id: &str| Manifest::read(&self.roots.path().join(id)).ok();
        let own_size = |id: &String| {
            let Manifest { size: total, parent, .. } = size(id)?;
            Some(total - parent.and_then(|id| size(&id)).map_or(0, |below| below.size))
        };
        Ok(Usage { bytes: ids.iter().filter_map(own_size).sum(), ids })
    }

    /// The layer with this id, if a shared image has it.
    pub fn find_shared(&self, id: &str) -> Result<Option<Layer>> {
        self.topmost_in(&[id.into()], self.kept_by([self.names(None)])?)
    }

    /// The last of `ids` that a shared image or one of the owner's has. To get at any other layer,
    /// they must show that they have its content.
    pub fn topmost_usable(&self, ids: &[String], owner: &str) -> Result<Option<Layer>> {
        let links = [self.names(None), self.names(Some(owner)), self.cache(owner)];
        self.topmost_in(ids, self.kept_by(links)?)
    }

    /// All that any name or cache has.
    pub(super) fn linked(&self) -> Result<HashSet<String>> {
        let owners = self.owners()?.into_iter();
        let own = owners.flat_map(|owner| [self.names(Some(&owner)), self.cache(&owner)]);
        let all: Vec<_> = own.chain([self.names(None)]).map(|links| links.all()).collect();
        Ok(all
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?
            .into_iter()
            .flatten()
            .map(|it| it.1)
            .collect())
    }

    fn topmost_in(&self, ids: &[String], kept: HashSet<String>) -> Result<Option<Layer>> {
        let found = ids.iter().rev().find(|id| kept.contains(*id)).map(|id| self.acquire(id));
        found.filter(|content| content.path.exists()).map(Layer::load).transpose()
    }

    /// What these links lead to, with the layers below that.
    fn kept_by(&self, links: impl IntoIterator<Item = Links>) -> Result<HashSet<String>> {
        let (_naming, mut kept) = (self.naming.lock(), HashSet::new());
        for links in links {
            for (_, id) in links.all()? {
                let mut next = Some(id);
                while let Some(id) = next.filter(|id| kept.insert(id.clone())) {
                    next = Manifest::read(&self.roots.path().join(id))?.parent;
                }
            }
        }
        Ok(kept)
    }

    fn named(&self, name: String, owner: Option<&str>, content: ArtifactRef) -> Result<Named> {
        Ok(Named { name, owner: owner.map(String::from), image: self.load(content)? })
    }

    fn link(&self, links: &Links, name: &str, id: &str) -> Result<()> {
        let (staging, _naming) = (self.scratch()?, self.naming.lock());
        let replaced = links.get(name).map(|id| self.acquire(&id));
        if replaced.as_ref().is_some_and(|it| it.name == id) {
            return Ok(());
        }
        let set = links.set(name, id, staging.path().join("link"));
        self.changes.fetch_add(1, Ordering::SeqCst);
        Ok(set?)
    }

    fn unlink(&self, links: &Links, name: &str) -> Result<bool> {
        let _naming = self.naming.lock();
        let Some(_released) = links.get(name).map(|id| self.acquire(&id)) else { return Ok(false) };
        links.remove(name)?;
        self.changes.fetch_add(1, Ordering::SeqCst);
        Ok(true)
    }

    fn names(&self, owner: Option<&str>) -> Links {
        let folder = owner.map_or(self.folder.clone(), |it| self.folder.join("owners").join(it));
        Links(folder.join("names"))
    }

    fn cache(&self, owner: &str) -> Links {
        Links(self.folder.join("owners").join(owner).join("cache"))
    }
}

pub fn check_name(name: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-:/@".contains(c);
    if name.len() <= MAX_NAME
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(allowed)
    {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{:?} is not an image name; use up to {MAX_NAME} letters, digits and ._-:/@, starting with \
         a letter or digit",
        format!("{name:.300}")
    )))
}
