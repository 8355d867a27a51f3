//! Root file systems, stored by the content of the tarball that each came from.
//!
//! ```text
//! names/NAME        a link to DIGEST
//! roots/DIGEST/     rootfs/ and image.json; never changed once it is there
//! staging/          imports and removals in progress; emptied at start-up
//! ```
//!
//! A root is removed once it has neither a name nor a user.

mod root;
mod unpack;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use serde::{Deserialize, Serialize};

use crate::wire::{AGENT_DIR, Language, PATH};
use root::Root;

const MAX_NAME: usize = 128;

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

/// A root in the store. It stays there for as long as anyone holds this.
pub struct Image {
    pub digest: String,
    pub root: PathBuf,
    pub size: u64,
    pub languages: Vec<Language>,
}

pub struct Images {
    folder: PathBuf,
    /// Also guards the names, and each step that adds or removes a root.
    loaded: Mutex<HashMap<String, Weak<Image>>>,
}

impl Images {
    pub fn open(folder: PathBuf) -> Result<Self> {
        for part in ["names", "roots", "staging"] {
            fs::create_dir_all(folder.join(part))?;
        }
        for debris in fs::read_dir(folder.join("staging"))? {
            fs::remove_dir_all(debris?.path())?;
        }
        // runsc refuses a root whose path passes through a link.
        Ok(Self { folder: folder.canonicalize()?, loaded: Mutex::default() })
    }

    pub fn get(&self, name: &str) -> Result<Option<Arc<Image>>> {
        let mut loaded = self.lock();
        let digest = check_name(name).ok().and_then(|()| self.digest_of(name));
        digest.map(|digest| self.load(&mut loaded, digest)).transpose()
    }

    pub fn list(&self) -> Result<Vec<(String, Arc<Image>)>> {
        let mut loaded = self.lock();
        let names = self.names()?.into_iter();
        names.map(|(name, digest)| Ok((name, self.load(&mut loaded, digest)?))).collect()
    }

    /// Unpacks a tar or tar.gz stream, and gives it `name`. Until it succeeds, nothing changes.
    pub fn import(&self, name: &str, tarball: impl Read, max_bytes: u64) -> Result<Arc<Image>> {
        check_name(name)?;
        let staging = tempfile::tempdir_in(self.folder.join("staging"))?;
        let content = staging.path().join("content");
        fs::create_dir_all(content.join("rootfs"))?;
        let root = Root::open(&content.join("rootfs"))?;
        let unpacked = unpack::unpack(tarball, &root, max_bytes)?;
        prepare(&root).map_err(|error| {
            Error::Invalid(format!("the tarball is not usable as a root file system: {error}"))
        })?;
        fs::write(
            content.join("image.json"),
            serde_json::to_vec(&Manifest { size: unpacked.size }).map_err(io::Error::from)?,
        )?;
        nix::unistd::syncfs(File::open(&content)?).map_err(io::Error::from)?;

        let mut loaded = self.lock();
        if !self.content(&unpacked.digest).exists() {
            fs::rename(&content, self.content(&unpacked.digest))?;
            File::open(self.folder.join("roots"))?.sync_all()?;
        }
        let link = staging.path().join("name");
        std::os::unix::fs::symlink(&unpacked.digest, &link)?;
        fs::rename(link, self.link(name))?;
        File::open(self.folder.join("names"))?.sync_all()?;
        self.load(&mut loaded, unpacked.digest)
    }

    /// Removes a name. Returns whether there was one.
    pub fn remove(&self, name: &str) -> Result<bool> {
        let _loaded = self.lock();
        let exists = check_name(name).is_ok() && self.digest_of(name).is_some();
        if exists {
            fs::remove_file(self.link(name))?;
        }
        Ok(exists)
    }

    /// Removes the roots that have neither a name nor a user.
    pub fn collect(&self) -> Result<()> {
        let mut bins = Vec::new();
        let mut loaded = self.lock();
        loaded.retain(|_, image| image.strong_count() > 0);
        let names = self.names()?;
        for entry in fs::read_dir(self.folder.join("roots"))? {
            let digest = entry?.file_name().to_string_lossy().into_owned();
            if !loaded.contains_key(&digest) && names.iter().all(|(_, named)| *named != digest) {
                let bin = tempfile::tempdir_in(self.folder.join("staging"))?;
                fs::rename(self.content(&digest), bin.path().join("content"))?;
                bins.push(bin);
            }
        }
        drop(loaded);
        Ok(bins.into_iter().try_for_each(tempfile::TempDir::close)?)
    }

    fn load(
        &self,
        loaded: &mut HashMap<String, Weak<Image>>,
        digest: String,
    ) -> Result<Arc<Image>> {
        if let Some(image) = loaded.get(&digest).and_then(Weak::upgrade) {
            return Ok(image);
        }
        let content = self.content(&digest);
        let manifest: Manifest = serde_json::from_slice(&fs::read(content.join("image.json"))?)
            .map_err(io::Error::from)?;
        let path = content.join("rootfs");
        let root = Root::open(&path)?;
        let has = |language: &Language| {
            PATH.split(':').any(|bin| root.has_file(&Path::new(bin).join(language.program())))
        };
        let languages = Language::all().filter(has).collect();
        let image =
            Arc::new(Image { digest: digest.clone(), root: path, size: manifest.size, languages });
        loaded.insert(digest, Arc::downgrade(&image));
        Ok(image)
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
        self.folder.join("names").join(name.replace('/', "+"))
    }

    fn content(&self, digest: &str) -> PathBuf {
        self.folder.join("roots").join(digest)
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Weak<Image>>> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn check_name(name: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-:/".contains(c);
    if name.len() <= MAX_NAME
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(allowed)
    {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name:?} is not an image name; use up to {MAX_NAME} letters, digits and ._-:/, starting \
         with a letter or digit"
    )))
}

/// Adds what every sandbox needs of its root, so that runsc never has to write to a shared one.
fn prepare(root: &Root) -> io::Result<()> {
    for mount_point in ["/dev", "/dev/shm", "/proc", "/sys", AGENT_DIR] {
        root.ensure_folder(Path::new(mount_point), 0o755)?;
    }
    // gVisor covers an empty /tmp with a RAM disk of no set size. The agent removes this file.
    root.ensure_folder(Path::new("/tmp"), 0o1777)?;
    root.entry(Path::new("/tmp/.cryobox"))?.create_file().map(drop)
}
