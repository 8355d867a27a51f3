//! Root file systems, stored by the digest of the tarball or the OCI manifest that each came from.
//!
//! ```text
//! names/NAME        a link to DIGEST
//! roots/DIGEST/     rootfs/ and image.json; never changed once it is there
//! staging/          imports in progress; emptied at start-up
//! ```
//!
//! A root is removed once it has neither a name nor a user.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod layout;
mod pack;
mod root;
mod unpack;
mod whiteout;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::artifacts::{ArtifactRef, ArtifactStore};
use crate::wire::{AGENT_DIR, ImageConfig, Language, TMP_PLACEHOLDER};
use root::Root;

pub use pack::pack;

const MAX_NAME: usize = 250;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("cannot use the image store: {0}")]
    Io(#[from] io::Error),
}

type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Serialize, Deserialize)]
struct Manifest {
    /// The bytes in the root's files.
    size: u64,
}

/// A root in the store. It stays there for as long as this value lives.
#[derive(Clone)]
pub struct Image {
    /// Named by the digest.
    pub content: ArtifactRef,
    pub size: u64,
    pub languages: Vec<Language>,
}

/// The root file system in an image's content.
pub fn root_of(content: &ArtifactRef) -> PathBuf {
    content.path.join("rootfs")
}

pub struct ImageStore {
    folder: PathBuf,
    roots: ArtifactStore,
    /// Held from reading a name until its root is acquired, and while a name changes.
    naming: Mutex<()>,
}

impl ImageStore {
    pub fn open(folder: PathBuf) -> Result<Self> {
        for part in ["names", "staging"] {
            fs::create_dir_all(folder.join(part))?;
        }
        for leftover in fs::read_dir(folder.join("staging"))? {
            fs::remove_dir_all(leftover?.path())?;
        }
        Ok(Self {
            roots: ArtifactStore::open(&folder.join("roots"))?,
            folder,
            naming: Mutex::default(),
        })
    }

    pub fn get(&self, name: &str) -> Result<Option<Image>> {
        let _naming = self.lock();
        let digest = check_name(name).ok().and_then(|()| self.digest_of(name));
        digest.map(|digest| load(self.acquire(&digest))).transpose()
    }

    pub fn list(&self) -> Result<Vec<(String, Image)>> {
        let _naming = self.lock();
        let names = self.names()?.into_iter();
        names.map(|(name, digest)| Ok((name, load(self.acquire(&digest))?))).collect()
    }

    /// Keeps a root, whatever becomes of its names.
    pub fn acquire(&self, digest: &str) -> ArtifactRef {
        self.roots.acquire(digest)
    }

    /// The root with this digest, if it has a name and so is everyone's.
    pub fn find_named(&self, digest: &str) -> Option<Image> {
        let _naming = self.lock();
        let is_named = self.names().ok()?.iter().any(|(_, named)| named == digest);
        load(is_named.then(|| self.acquire(digest))?).ok()
    }

    /// Unpacks a tarball of a root or of an OCI layout, and gives it `name`. Until it succeeds,
    /// nothing changes.
    pub fn import(&self, name: &str, tarball: impl Read, max_bytes: u64) -> Result<Image> {
        check_name(name)?;
        let image = self.install(tarball, max_bytes, true)?;
        self.set_name(name, &image).map(|()| image)
    }

    /// Unpacks what [`pack`] wrote. It has no name, and so stays only while it is in use.
    pub fn add(&self, tarball: impl Read, max_bytes: u64) -> Result<Image> {
        self.install(tarball, max_bytes, false)
    }

    fn install(&self, tarball: impl Read, max_bytes: u64, may_be_layout: bool) -> Result<Image> {
        let staging = tempfile::tempdir_in(self.folder.join("staging"))?;
        let new_root = |folder| {
            let content = staging.path().join(folder);
            fs::create_dir_all(content.join("rootfs"))?;
            io::Result::Ok((Root::open(&content.join("rootfs"))?, content))
        };
        let (mut root, mut content) = new_root("plain")?;
        let mut unpacked = unpack::unpack(tarball, &root, max_bytes)?;
        if may_be_layout && layout::is_in(&root) {
            let packed = root;
            (root, content) = new_root("layered")?;
            unpacked = layout::unpack(&packed, &root, max_bytes)?;
        }
        layout::check_is_no_archive(&root)?;
        prepare(&root).map_err(|error| {
            Error::Invalid(format!("the tarball is not usable as a root file system: {error}"))
        })?;
        fs::write(
            content.join("image.json"),
            serde_json::to_vec(&Manifest { size: unpacked.size }).map_err(io::Error::from)?,
        )?;
        nix::unistd::syncfs(File::open(&content)?).map_err(io::Error::from)?;

        let (_naming, installed) = (self.lock(), self.acquire(&unpacked.digest));
        if !installed.path.exists() {
            fs::rename(&content, &installed.path)?;
            File::open(self.roots.path())?.sync_all()?;
        }
        load(installed)
    }

    pub fn set_name(&self, name: &str, image: &Image) -> Result<()> {
        check_name(name)?;
        let staging = tempfile::tempdir_in(self.folder.join("staging"))?;
        let (_naming, link) = (self.lock(), staging.path().join("name"));
        let _replaced = self.acquire_named(name);
        std::os::unix::fs::symlink(&image.content.name, &link)?;
        fs::rename(link, self.link(name))?;
        Ok(File::open(self.folder.join("names"))?.sync_all()?)
    }

    /// Removes a name. Returns whether there was one.
    pub fn remove(&self, name: &str) -> Result<bool> {
        let _naming = self.lock();
        let named = check_name(name).ok().and_then(|()| self.acquire_named(name));
        if named.is_some() {
            fs::remove_file(self.link(name))?;
        }
        Ok(named.is_some())
    }

    /// Removes the roots that have just lost their last name or user.
    pub fn collect(&self) -> Result<()> {
        Ok(self.roots.collect(|digest| self.is_named(digest))?)
    }

    /// Removes all roots that have neither. Every root in use must have been acquired by now.
    pub fn sweep(&self) -> Result<()> {
        Ok(self.roots.sweep(|digest| self.is_named(digest))?)
    }

    /// True if the names cannot be read, so that an error removes nothing.
    fn is_named(&self, digest: &str) -> bool {
        self.names().map_or(true, |names| names.iter().any(|(_, named)| named == digest))
    }

    fn acquire_named(&self, name: &str) -> Option<ArtifactRef> {
        self.digest_of(name).map(|digest| self.acquire(&digest))
    }

    /// Each name with its digest, in order.
    fn names(&self) -> Result<Vec<(String, String)>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(self.folder.join("names"))? {
            let name = entry?.file_name().to_string_lossy().replace('+', "/");
            names.extend(self.digest_of(&name).map(|digest| (name, digest)));
        }
        names.sort();
        Ok(names)
    }

    fn digest_of(&self, name: &str) -> Option<String> {
        fs::read_link(self.link(name)).ok()?.into_os_string().into_string().ok()
    }

    fn link(&self, name: &str) -> PathBuf {
        let link = |name: &str| self.folder.join("names").join(name.replace('/', "+"));
        // As for docker, the tag `latest` is implied.
        let other = name.strip_suffix(":latest").map_or(format!("{name}:latest"), String::from);
        let exists = |path: &PathBuf| path.symlink_metadata().is_ok();
        [link(name), link(&other)].into_iter().find(exists).unwrap_or(link(name))
    }

    fn lock(&self) -> MutexGuard<'_, ()> {
        self.naming.lock()
    }
}

fn load(content: ArtifactRef) -> Result<Image> {
    let manifest: Manifest = serde_json::from_slice(&fs::read(content.path.join("image.json"))?)
        .map_err(io::Error::from)?;
    let root = Root::open(&root_of(&content))?;
    let path = root.read_json::<ImageConfig>(ImageConfig::FILE).unwrap_or_default().path();
    let has = |language: &Language| {
        path.split(':').any(|folder| root.has_file(&Path::new(folder).join(language.program())))
    };
    Ok(Image { languages: Language::all().filter(has).collect(), size: manifest.size, content })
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
        "{name:?} is not an image name; use up to {MAX_NAME} letters, digits and ._-:/@, starting \
         with a letter or digit"
    )))
}

/// Adds what every sandbox needs of its root, so that runsc never has to write to a shared one.
fn prepare(root: &Root) -> io::Result<()> {
    for mount_point in ["/dev", "/dev/shm", "/proc", "/sys", AGENT_DIR] {
        root.ensure_folder(Path::new(mount_point), 0o755)?;
    }
    root.ensure_folder(Path::new("/tmp"), 0o1777)?;
    root.entry(Path::new(TMP_PLACEHOLDER))?.create_file().map(drop)
}
