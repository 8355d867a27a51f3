//! COPY and ADD.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use url::Url;

use super::stage::State;
use super::{Builder, invalid};
use crate::dockerfile::ignore::{clean, glob};
use crate::dockerfile::words::Scope;
use crate::dockerfile::{Copy, Source};
use crate::engine::{Error, Result};
use crate::file_changes::Attributes;
use crate::image::{self, Content, Draft, Layer, Tarball, registry};
use crate::layers::{Node, View};
use crate::network::Failure;

const MAX_MATCHES: usize = 100_000;

/// One thing to copy.
pub(super) struct Item {
    pub node: Node,
    /// What it is called, if it goes into a folder.
    pub name: PathBuf,
    pub may_be_tarball: bool,
}

impl Builder<'_> {
    pub(super) fn copy(
        &mut self,
        state: &State,
        copy: &Copy,
        scope: Scope,
        stage: usize,
    ) -> Result<Layer> {
        let expand = |word: &String| scope.expand(word).map_err(invalid);
        let owner = copy.chown.as_ref().map(|it| owner_of(state, &expand(it)?)).transpose()?;
        let mode = copy.chmod.as_ref().map(|it| parse_mode(&expand(it)?)).transpose()?;
        let destination = expand(&copy.destination)?;

        // Holds what is neither in the context nor in a stage.
        let (mut scratch, mut items, mut digests) = (None, Vec::new(), Vec::new());
        for source in &copy.sources {
            let (found, layer) = self.find(source, copy, scope, stage, &mut scratch)?;
            for item in found {
                digests.push((item.name.clone(), digest(&item.node, layer.as_ref())?));
                items.push(item);
            }
            check_count(items.len())?;
        }
        self.put_items(state, (&items, digests), &destination, (owner, mode))
    }

    /// The digests stand for the items in the cache's key.
    pub(super) fn put_items(
        &mut self,
        state: &State,
        (items, digests): (&[Item], Vec<(PathBuf, String)>),
        destination: &str,
        (owner, mode): (Option<(u32, u32)>, Option<u32>),
    ) -> Result<Layer> {
        let (target, view) = (state.absolute(destination), state.view()?);
        let is_into_folder = destination.ends_with('/')
            || destination.rsplit('/').next() == Some(".")
            || view.has_folder(&target);
        if items.len() > 1 && !is_into_folder && !items[0].node.meta.is_dir() {
            return Err(invalid("it has several sources, so end the destination with a /"));
        }
        let adjust = |attributes: &mut Attributes| {
            attributes.owner = owner.unwrap_or(attributes.owner);
            attributes.mode = mode.unwrap_or(attributes.mode);
        };
        let (parent, new) = (state.files.as_ref(), Attributes::new(0o755));
        let new = Attributes { owner: owner.unwrap_or_default(), ..new };
        let unpacks = items.iter().any(|item| item.may_be_tarball);
        let key = ("COPY", unpacks, &target, is_into_folder, owner, mode, digests);
        self.cached(parent, key, |builder| {
            let mut draft = builder.draft(parent)?;
            for item in items {
                item.write(&mut draft, (&target, is_into_folder), &new, &adjust)?;
            }
            Ok(draft)
        })
    }

    /// Returns the layer too, if they are from a stage or an image.
    fn find(
        &mut self,
        source: &Source,
        copy: &Copy,
        scope: Scope,
        stage: usize,
        scratch: &mut Option<Draft>,
    ) -> Result<(Vec<Item>, Option<Layer>)> {
        let path = match source {
            Source::Path(path) => scope.expand(path).map_err(invalid)?,
            Source::HereDoc { name, text, expands } => {
                let text = if *expands { scope.expand_text(text) } else { Ok(text.clone()) };
                let text = text.map_err(invalid)?;
                let mut write =
                    |mut file: File| Ok(io::Write::write_all(&mut file, text.as_bytes())?);
                let content = Content::File(text.len() as u64, &mut write);
                return Ok((vec![self.keep(scratch, name, content, 0o644)?], None));
            }
        };
        let is_git = path.starts_with("git@")
            || path.split('#').next().is_some_and(|it| it.ends_with(".git") && it.contains("://"));
        if copy.is_add && is_git {
            return Err(invalid("cryobox cannot ADD a git repository; use RUN git clone"));
        }
        if copy.is_add && ["http://", "https://"].iter().any(|scheme| path.starts_with(scheme)) {
            let checksum = copy.checksum.as_ref().map(|it| scope.expand(it)).transpose();
            return Ok((vec![self.fetch(scratch, &path, checksum.map_err(invalid)?)?], None));
        }
        if copy.checksum.is_some() {
            return Err(invalid("--checksum is only for a URL; remove it"));
        }
        let (view, layer) = self.source(copy.from.as_ref(), stage)?;
        let items = find_all(&view, &path)?.into_iter();
        let item = |(name, node)| Item { node, name, may_be_tarball: copy.is_add };
        Ok((items.map(item).collect(), layer))
    }

    fn fetch(
        &self,
        scratch: &mut Option<Draft>,
        url: &str,
        checksum: Option<String>,
    ) -> Result<Item> {
        let url =
            Url::parse(url).map_err(|error| invalid(format!("the URL is invalid: {error}")))?;
        let name = url.path_segments().and_then(|mut segments| segments.next_back());
        let name =
            percent_encoding::percent_decode_str(name.unwrap_or_default()).decode_utf8_lossy();
        let room = self.task.room()?;
        let most = room.image_bytes.min(room.new_bytes);
        let fetched = self.task.gateway(&self.access())?.fetch(&url, most);
        let mut fetched =
            fetched.map_err(|failure| Error { remedy: None, ..Error::from(&failure) })?;
        let mut write = |mut file: File| match io::copy(&mut fetched, &mut file) {
            Err(error) if Failure::within(&error).is_some() => {
                Err(image::Error::Invalid(error.to_string()))
            }
            copied => Ok(copied.map(drop)?),
        };
        let item = self.keep(scratch, &name, Content::File(0, &mut write), 0o600)?;
        let found = File::open(item.node.source()).and_then(registry::digest_of).map_err(failed)?;
        match checksum.is_none_or(|checksum| checksum == found) {
            true => Ok(item),
            false => Err(invalid(format!("the file's checksum is {found}; check the URL"))),
        }
    }

    fn keep(
        &self,
        scratch: &mut Option<Draft>,
        name: &str,
        content: Content,
        mode: u32,
    ) -> Result<Item> {
        let draft = match scratch {
            Some(draft) => draft,
            None => scratch.insert(self.draft(None)?),
        };
        let path = PathBuf::from(format!("/{}", draft.entries));
        draft.put(&path, content, &Attributes::new(mode))?;
        let node = draft
            .view
            .find(&path)
            .map_err(failed)?
            .ok_or_else(|| Error::internal("it has gone"))?;
        let name = Path::new(name).file_name().unwrap_or("download".as_ref()).into();
        Ok(Item { node, name, may_be_tarball: false })
    }
}

impl Item {
    /// Missing folders get the attributes `new`.
    fn write(
        &self,
        draft: &mut Draft,
        (target, is_into_folder): (&Path, bool),
        new: &Attributes,
        adjust: &dyn Fn(&mut Attributes),
    ) -> image::Result<()> {
        let (node, open) = (&self.node, || File::open(self.node.source()));
        if self.may_be_tarball && node.meta.is_file() && image::is_tarball(open()?) {
            let folder = draft.ensure_folder(target, new)?;
            return image::unpack(open()?, Tarball::Files(&folder, adjust), draft).map(drop);
        }
        let path = match is_into_folder && !node.meta.is_dir() {
            true => target.join(&self.name),
            // A destination that is a link is followed.
            false => draft.view.resolve(target)?,
        };
        path.parent().map(|parent| draft.ensure_folder(parent, new)).transpose()?;
        if !node.meta.is_dir()
            && draft.view.find_no_follow(&path)?.is_some_and(|it| it.meta.is_dir())
        {
            return Err(image::Error::Invalid(format!(
                "{path:?} is a folder; copy the file elsewhere"
            )));
        }
        draft.copy(node, &path, adjust)
    }
}

/// What a path or a pattern names, each with its last name. A link is followed.
pub fn find_all(view: &View, pattern: &str) -> Result<Vec<(PathBuf, Node)>> {
    let is_pattern = |text: &str| text.contains(['*', '?', '[']);
    let mut paths = vec![PathBuf::from("/")];
    for part in clean(pattern).iter().map(|part| part.to_string_lossy()) {
        if !is_pattern(&part) {
            paths.iter_mut().for_each(|path| path.push(&*part));
            continue;
        }
        let glob = glob(&part).map_err(invalid)?;
        for folder in std::mem::take(&mut paths) {
            let children = view.find(&folder).and_then(|it| it.map(|it| it.children()).transpose());
            let names =
                children.map_err(failed)?.into_iter().flatten().map(|it| it.name().to_owned());
            paths.extend(names.filter(|name| glob.is_match(name)).map(|name| folder.join(name)));
            check_count(paths.len())?;
        }
    }
    let mut found = Vec::new();
    for path in paths {
        let name = PathBuf::from(path.file_name().unwrap_or_default());
        found.extend(view.find(&path).map_err(failed)?.map(|node| (name, node)));
    }
    if found.is_empty() && !is_pattern(pattern) {
        let pattern = format!("{pattern:.300}");
        return Err(invalid(format!("there is no {pattern:?}; check the path, and .dockerignore")));
    }
    Ok(found)
}

fn check_count(matches: usize) -> Result<()> {
    match matches <= MAX_MATCHES {
        true => Ok(()),
        false => Err(invalid(format!("over {MAX_MATCHES} paths match; copy their folder instead"))),
    }
}

/// Changes whenever a copy of `node` would, but for its times. `layer` is what it lies in, if any.
pub fn digest(node: &Node, layer: Option<&Layer>) -> Result<String> {
    if let Some(layer) = layer {
        return Ok(format!("{} {:?}", layer.id(), node.path));
    }
    let mut hasher = blake3::Hasher::new();
    let mut add = |entry: Node| {
        let path = entry.path.strip_prefix(&node.path).unwrap_or(&entry.path);
        let size = if entry.meta.is_dir() { 0 } else { entry.meta.len() };
        hasher.update(format!("{path:?} {} {size}\n", entry.meta.mode()).as_bytes());
        if entry.meta.is_symlink() {
            hasher.update(fs::read_link(entry.source())?.as_os_str().as_bytes());
        } else if entry.meta.is_file() {
            hasher.update_reader(File::open(entry.source())?)?;
        }
        Ok(())
    };
    node.tree().try_for_each(|entry| add(entry?)).map_err(failed)?;
    Ok(hasher.finalize().to_string())
}

/// A number alone names the group too.
pub fn owner_of(state: &State, user: &str) -> Result<(u32, u32)> {
    let account = state.account(user)?;
    Ok((account.uid, if user.parse::<u32>().is_ok() { account.uid } else { account.gid }))
}

pub fn parse_mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o7777);
    mode.ok_or_else(|| invalid(format!("{text:.40} is no mode; write it in octal, such as 755")))
}

fn failed(error: io::Error) -> Error {
    invalid(format!("cannot read what is to be copied: {error}; check the path"))
}
