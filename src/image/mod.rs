//! Images, and the layers that they are stacks of.
//!
//! ```text
//! roots/ID/                 a layer: rootfs/ and image.json; never changed once it is there
//! names/NAME                a link to the ID of an image that is everyone's
//! owners/OWNER/names/NAME   the same for an owner's own
//! owners/OWNER/cache/KEY    a link to the layer that a step of a build has made
//! staging/                  layers in progress; emptied at start-up
//! ```
//!
//! An image is its topmost layer. That is a whole root from a tarball, or else holds only the
//! configuration and the mount points. A layer is removed once it has no name, no user and nothing
//! on top of it.

pub mod changes;
mod collect;
pub mod config;
mod draft;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod layout;
mod links;
mod names;
mod pack;
pub mod registry;
mod root;
mod unpack;
mod whiteout;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::artifacts::{self, ArtifactRef, ArtifactStore};
use crate::file_changes::Attributes;
use crate::layers::{MAX_LAYERS, MAX_TEXT_BYTES, View};
use crate::wire::{AGENT_DIR, ImageConfig, Language, TMP_PLACEHOLDER};

pub use draft::{Content, Draft};
pub use names::{Named, check_name};
pub use pack::pack;
pub use unpack::{Tarball, is_tarball, unpack};

const ROOTFS: &str = "rootfs";
const MANIFEST: &str = "image.json";
/// Beyond this many, one sync of the whole file system is quicker than one for each.
const MAX_FILES_SYNCED: u64 = 32;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    TooLarge(String),
    /// It does not fit in the [`Room`] that was given.
    #[error(
        "the image holds more than limits.image_mb allows, or than is left of the disk or of your \
         budget; make it smaller, or free some space"
    )]
    NoRoom,
    #[error("cannot use the image store: {0}")]
    Io(#[from] io::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy)]
pub struct Room {
    /// For a whole image.
    pub image_bytes: u64,
    /// For the layers that are added to the store.
    pub new_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    /// The bytes in the files of this layer and of those below it.
    pub size: u64,
    #[serde(default)]
    pub parent: Option<String>,
    /// It holds none of the image's own files.
    #[serde(default)]
    pub is_config: bool,
}

impl Manifest {
    fn read(folder: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(folder.join(MANIFEST))?)?)
    }
}

/// It stays in the store for as long as this value lives, as do those below it.
#[derive(Clone)]
pub struct Layer {
    pub content: ArtifactRef,
    pub manifest: Manifest,
}

impl Layer {
    pub fn load(content: ArtifactRef) -> Result<Self> {
        Ok(Self { manifest: Manifest::read(&content.path)?, content })
    }

    pub fn id(&self) -> &str {
        &self.content.name
    }

    /// This layer's own files.
    pub fn root(&self) -> PathBuf {
        self.content.path.join(ROOTFS)
    }

    pub fn view(&self) -> Result<View> {
        view_of(&self.content)
    }
}

/// A layer merged with those below it.
pub fn view_of(content: &ArtifactRef) -> Result<View> {
    let (mut layers, mut next) = (Vec::new(), Some(content.path.clone()));
    while let Some(folder) = next {
        next = Manifest::read(&folder)?.parent.map(|id| folder.with_file_name(id));
        layers.push(folder.join(ROOTFS));
    }
    Ok(View { layers })
}

/// The id of a layer whose content is known by `digest`, on top of `parent`.
pub fn layer_id(parent: Option<&str>, digest: &str) -> String {
    hex::encode(Sha256::digest(format!("{} {digest}", parent.unwrap_or_default())))
}

#[derive(Clone)]
pub struct Image {
    pub layer: Layer,
    pub languages: Vec<Language>,
}

impl Image {
    /// Read each time, since it can be large and an owner can have many.
    pub fn config(&self) -> ImageConfig {
        let top = View { layers: vec![self.layer.root()] };
        serde_json::from_str(&top.read_text(ImageConfig::FILE)).unwrap_or_default()
    }
}

pub struct ImageStore {
    folder: PathBuf,
    roots: ArtifactStore,
    /// Held from reading a name until its layer is acquired, and while a name changes.
    naming: Mutex<()>,
    /// Rises after each change to the names or the layers.
    changes: AtomicU64,
    /// By the image's id. Finding them takes many lookups in each layer.
    languages: Mutex<HashMap<String, Vec<Language>>>,
    retained: Mutex<collect::Retained>,
    /// By owner, each as of a count of `changes`.
    usages: Mutex<HashMap<String, (u64, Arc<names::Usage>)>>,
}

impl ImageStore {
    pub fn open(folder: PathBuf) -> Result<Self> {
        for part in ["names", "owners", "staging"] {
            fs::create_dir_all(folder.join(part))?;
        }
        for leftover in fs::read_dir(folder.join("staging"))? {
            fs::remove_dir_all(leftover?.path())?;
        }
        let (roots, changes) = (ArtifactStore::open(&folder.join("roots"))?, AtomicU64::new(1));
        let (naming, languages, retained, usages) = Default::default();
        Ok(Self { folder, roots, naming, changes, languages, retained, usages })
    }

    /// Keeps a layer, whatever becomes of its names.
    pub fn acquire(&self, id: &str) -> ArtifactRef {
        self.roots.acquire(id)
    }

    pub fn load(&self, content: ArtifactRef) -> Result<Image> {
        let mut image = Image { layer: Layer::load(content)?, languages: Vec::new() };
        if let Some(languages) = self.languages.lock().get(image.layer.id()).cloned() {
            return Ok(Image { languages, ..image });
        }
        let (view, path) = (image.layer.view()?, image.config().path());
        let has = |language: &Language| {
            let mut folders = path.split(':').take(100);
            folders.any(|folder| view.has_file(Path::new(folder).join(language.program())))
        };
        image.languages = Language::all().filter(has).collect();
        self.languages.lock().insert(image.layer.id().into(), image.languages.clone());
        Ok(image)
    }

    /// The layers of an image's own files, of which there may be none.
    pub fn files_of(&self, Image { layer, .. }: &Image) -> Result<Option<Layer>> {
        match layer.manifest.is_config {
            true => self.parent_of(layer),
            false => Ok(Some(layer.clone())),
        }
    }

    pub fn parent_of(&self, layer: &Layer) -> Result<Option<Layer>> {
        layer.manifest.parent.as_deref().map(|id| Layer::load(self.acquire(id))).transpose()
    }

    /// `top` and those below it, lowest first.
    pub fn stack(&self, mut top: Option<Layer>) -> Result<Vec<Layer>> {
        let mut layers = Vec::new();
        while let Some(layer) = top {
            top = self.parent_of(&layer)?;
            layers.insert(0, layer);
        }
        Ok(layers)
    }

    /// A folder on the store's file system, which goes when it is dropped.
    pub fn scratch(&self) -> Result<TempDir> {
        Ok(tempfile::tempdir_in(self.folder.join("staging"))?)
    }

    pub fn draft(&self, parent: Option<&Layer>, room: Room) -> Result<Draft> {
        let below = parent.map_or(0, |layer| layer.manifest.size);
        let max_bytes = room.image_bytes.saturating_sub(below).min(room.new_bytes);
        let draft = Draft::new(self.scratch()?, parent, max_bytes)?;
        if draft.view.layers.len() > MAX_LAYERS { Err(too_many_layers()) } else { Ok(draft) }
    }

    /// Unpacks a tarball of a root or of an OCI layout. It stays only while it is in use or named.
    pub fn import(&self, tarball: impl Read, owner: &str, room: Room) -> Result<Image> {
        let mut draft = self.draft(None, room)?;
        let digest = unpack(tarball, Tarball::Root, &mut draft)?;
        if layout::is_in(&draft.view) {
            return self.add_layout(&draft.view, owner, room);
        }
        layout::check_is_no_archive(&draft.view)?;
        self.install_image(draft, &digest, false)
    }

    /// The image that has these files and this configuration.
    pub fn configure(&self, files: Option<&Layer>, config: &ImageConfig) -> Result<Image> {
        let (draft, digest) = self.draft_config(files, config, u64::MAX)?;
        self.install_image(draft, &layer_id(files.map(Layer::id), &digest), true)
    }

    /// The same, to which up to `new_bytes` can be added. Returns the configuration's digest too.
    pub fn draft_config(
        &self,
        files: Option<&Layer>,
        config: &ImageConfig,
        new_bytes: u64,
    ) -> Result<(Draft, String)> {
        let text = serde_json::to_vec(config).map_err(io::Error::from)?;
        if text.len() as u64 > MAX_TEXT_BYTES {
            return Err(layout::too_long());
        }
        let mut draft = self.draft(files, Room { image_bytes: u64::MAX, new_bytes })?;
        draft.put_bytes(Path::new(ImageConfig::FILE), &text, &Attributes::new(0o444))?;
        Ok((draft, format!("config {}", hex::encode(Sha256::digest(text)))))
    }

    /// Adds what every sandbox needs of its root, so that runsc never has to write to a shared one.
    pub fn install_image(&self, mut draft: Draft, id: &str, is_config: bool) -> Result<Image> {
        let mut prepare = || {
            for mount_point in ["/dev", "/dev/shm", "/proc", "/sys", AGENT_DIR] {
                draft.ensure_folder(Path::new(mount_point), &Attributes::new(0o755))?;
            }
            draft.ensure_folder(Path::new("/tmp"), &Attributes::new(0o1777))?;
            draft.put_bytes(Path::new(TMP_PLACEHOLDER), b"", &Attributes::new(0o400))
        };
        prepare().map_err(|error| match error {
            Error::Invalid(cause) => Error::Invalid(format!("that is no usable root: {cause}")),
            other => other,
        })?;
        self.load(self.install_as(draft, id, is_config)?.content)
    }

    /// If there is a layer with this id already, that stays.
    pub fn install(&self, draft: Draft, id: &str) -> Result<Layer> {
        self.install_as(draft, id, false)
    }

    /// For a layer as another host has it, which needs nothing added.
    pub fn install_as(&self, draft: Draft, id: &str, is_config: bool) -> Result<Layer> {
        let (installed, folder) = (self.acquire(id), draft.folder.path());
        if !installed.path.exists() {
            let below = draft.parent.as_ref();
            let size = draft.size + below.map_or(0, |layer| layer.manifest.size);
            let manifest = Manifest { size, parent: below.map(|it| it.id().into()), is_config };
            fs::write(
                folder.join(MANIFEST),
                serde_json::to_vec(&manifest).map_err(io::Error::from)?,
            )?;
            match draft.entries {
                ..=MAX_FILES_SYNCED => artifacts::sync(folder)?,
                _ => nix::unistd::syncfs(File::open(folder)?).map_err(io::Error::from)?,
            }
            // Another call may have installed the same meanwhile.
            fs::rename(folder, &installed.path)
                .or_else(|error| if installed.path.exists() { Ok(()) } else { Err(error) })?;
            self.changes.fetch_add(1, Ordering::SeqCst);
            File::open(self.roots.path())?.sync_all()?;
        }
        Layer::load(installed)
    }
}

fn too_many_layers() -> Error {
    Error::TooLarge(format!("the image has over {} layers; squash it", MAX_LAYERS - 1))
}
