//! A RUN's mounts. Each is put into the step's root, and what the step writes there is kept out of
//! its layer.

use std::path::{Path, PathBuf};

use super::copy::{digest, find_all, parse_mode};
use super::stage::State;
use super::{Builder, cache_key, invalid};
use crate::dockerfile::words::Scope;
use crate::dockerfile::{Mount, MountKind};
use crate::engine::{Error, Result};
use crate::file_changes::Attributes;
use crate::image::{Content, Draft};
use crate::layers::Node;

pub struct Mounted {
    /// With no link in it.
    pub target: PathBuf,
    /// What of it decides the step's result.
    pub digest: String,
    content: MountContent,
}

enum MountContent {
    Files(Node),
    /// With its key in the build cache, unless it starts empty each time.
    Folder(Attributes, Option<String>),
}

impl Mounted {
    pub fn is_cache(&self) -> bool {
        matches!(self.content, MountContent::Folder(_, Some(_)))
    }
}

impl Builder<'_> {
    pub(super) fn resolve_mount(
        &mut self,
        state: &State,
        mount: &Mount,
        scope: Scope,
        stage: usize,
    ) -> Result<Mounted> {
        let expand = |word: &Option<String>, default: &str| {
            scope.expand(word.as_deref().unwrap_or(default)).map_err(invalid)
        };
        let given = state.absolute(&scope.expand(&mount.target).map_err(invalid)?);
        let target = state.view()?.resolve(&given).ok().filter(|it| it.parent().is_some());
        let target =
            target.ok_or_else(|| invalid("nothing can be mounted there; change target"))?;
        if mount.kind == MountKind::Bind {
            let (view, layer) = self.source(mount.from.as_ref(), stage)?;
            let found = find_all(&view, &expand(&mount.source, "/")?)?.pop();
            let (_, node) =
                found.ok_or_else(|| invalid("the mount's source is missing; correct it"))?;
            let digest = digest(&node, layer.as_ref())?;
            return Ok(Mounted { target, digest, content: MountContent::Files(node) });
        }
        let id =
            |id| expand(id, "0")?.parse().map_err(|_| invalid("a mount's uid and gid are numbers"));
        let (owner, is_cache) =
            ((id(&mount.uid)?, id(&mount.gid)?), mount.kind == MountKind::Cache);
        let mode = parse_mode(&expand(&mount.mode, if is_cache { "755" } else { "1777" })?)?;
        let name =
            mount.id.as_ref().map_or(Ok(given.display().to_string()), |_| expand(&mount.id, ""))?;
        let key = is_cache.then(|| cache_key(("mount", name, owner, mode))).transpose()?;
        let content = MountContent::Folder(Attributes { owner, ..Attributes::new(mode) }, key);
        Ok(Mounted { target, digest: String::new(), content })
    }

    pub(super) fn mount(
        &self,
        Mounted { target, content, .. }: &Mounted,
        root: &mut Draft,
    ) -> Result<()> {
        root.put(target, Content::Removed, &Attributes::default())?;
        match content {
            MountContent::Files(node) => root.copy(node, target, |_| {})?,
            MountContent::Folder(attributes, key) => {
                let owner = self.task.owner.to_string();
                let key = key.as_ref().filter(|_| !self.build.no_cache);
                let cache =
                    key.map(|key| self.task.store().cached(&owner, key)).transpose()?.flatten();
                let top = cache.as_ref().map(|layer| layer.view()).transpose()?;
                match top.and_then(|view| view.root().ok().flatten()) {
                    Some(top) => root.share(&top, target)?,
                    None => root.put(target, Content::Folder, attributes)?,
                }
            }
        }
        Ok(())
    }

    /// `after` has the step's root, with what it has written in its mounts.
    pub(super) fn keep_cache(
        &self,
        Mounted { target, content, .. }: &Mounted,
        after: &Draft,
    ) -> Result<()> {
        let MountContent::Folder(_, Some(key)) = content else { return Ok(()) };
        let node = after.view.find_no_follow(target).map_err(Error::internal)?;
        let is_changed =
            |it: &Node| it.meta.is_dir() && it.source().starts_with(&after.view.layers[0]);
        // The step may have put a link in its way.
        let Some(node) = node.filter(|it| it.path == *target && is_changed(it)) else {
            return Ok(());
        };
        let mut draft = self.draft(None)?;
        draft.share(&node, Path::new("/"))?;
        let (layer, owner) = (self.task.install(draft)?, self.task.owner.to_string());
        Ok(self.task.store().set_cached(&owner, key, &layer)?)
    }
}
