//! A volume's files, reached without a sandbox. Guests may be changing them, so each path is opened
//! as if the volume were the root, and only folders and regular files are ever read.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Volume;
use crate::dockerfile::ignore::clean;
use crate::engine::capacity::limits;
use crate::engine::{Code, Engine, Error, MIN_FREE_MB, Owner, Result};
use crate::util::folder::{self, Found, Next};

const MAX_LISTED: usize = 10_000;
/// Removing a tree takes a descriptor for each level.
const MAX_DEPTH: usize = 128;
/// That of the account `user`, so that it can change what is uploaded.
const DEFAULT_ID: u32 = 1000;
const CHUNK_BYTES: u64 = 4 << 20;

/// Its methods block.
pub struct VolumeFiles {
    engine: Arc<Engine>,
    owner: Owner,
    volume: Arc<Volume>,
    root: File,
}

pub struct VolumeEntry {
    /// From the volume's root, which is `/`.
    pub path: PathBuf,
    pub meta: Metadata,
    pub link_target: Option<PathBuf>,
}

/// What is left out stays as it is, or is the default for something new.
#[derive(Clone, Copy, Default)]
pub struct Ownership {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

impl VolumeFiles {
    pub fn open(engine: Arc<Engine>, owner: Owner, volume: Arc<Volume>) -> Result<Self> {
        Ok(Self { root: volume.disk.open()?, engine, owner, volume })
    }

    /// A link is described, and not followed.
    pub fn entry(&self, path: &str) -> Result<VolumeEntry> {
        self.at(path, |path| self.describe(path))
    }

    pub fn list(&self, path: &str, depth: usize) -> Result<Vec<VolumeEntry>> {
        let mut entries = Vec::new();
        self.at(path, |path| {
            let add = |found: &Found| {
                entries.push(VolumeEntry::of(path.join(&found.path), found)?);
                Ok(match found.path.iter().count() < depth {
                    _ if entries.len() > MAX_LISTED => Next::Stop,
                    true => Next::Enter,
                    false => Next::Skip,
                })
            };
            folder::walk(&self.folder(path)?, add, |_, error| Err(error))
        })?;
        if entries.len() > MAX_LISTED {
            let most =
                format!("a listing may have {MAX_LISTED} entries; list less, or use a sandbox");
            return Err(Code::LimitExceeded.because(most));
        }
        Ok(entries)
    }

    pub fn read(&self, path: &str) -> Result<File> {
        self.at(path, |path| match folder::follow(&self.root, path)? {
            file if file.metadata()?.is_file() => File::open(folder::path_of(&file)),
            _ => Err(io::Error::new(ErrorKind::InvalidInput, "it is no regular file")),
        })
    }

    /// The file appears whole, or not at all. With `force`, it replaces one that exists, and its
    /// missing parents are made.
    pub fn write(
        &self,
        path: &str,
        data: impl Read,
        ownership: Ownership,
        force: bool,
    ) -> Result<VolumeEntry> {
        let (disk, room) = (&self.volume.disk, self.room(path)?);
        let claim = format!("upload-{}", hex::encode(rand::random::<[u8; 8]>()));
        disk.provide_room(&claim, room);
        let written = self.at(path, |path| {
            if force {
                self.make_parents(path, ownership)?;
            }
            let (parent, name) = self.parent(path)?;
            let mut draft = tempfile::Builder::new()
                .prefix(".upload-")
                .tempfile_in(folder::path_of(&parent))?;
            self.copy(data, draft.as_file_mut(), room)?;
            ownership.or_default(0o644).apply(draft.as_file())?;
            draft.as_file().sync_all()?;
            let target = folder::path_of(&parent).join(name);
            if force { draft.persist(target) } else { draft.persist_noclobber(target) }?;
            File::open(folder::path_of(&parent))?.sync_all()?;
            self.describe(path)
        });
        self.engine.runtime.disk_pool.release(&claim);
        written
    }

    /// With `force`, it may exist, and its missing parents are made.
    pub fn make_folder(
        &self,
        path: &str,
        ownership: Ownership,
        force: bool,
    ) -> Result<VolumeEntry> {
        self.room(path)?;
        self.at(path, |path| {
            if force {
                self.make_parents(path, ownership)?;
            }
            if !force || self.folder(path).is_err() {
                self.make_one(path, ownership)?;
            }
            self.describe(path)
        })
    }

    pub fn change(&self, path: &str, ownership: Ownership) -> Result<VolumeEntry> {
        self.at(path, |path| {
            ownership.apply(&folder::follow(&self.root, path)?)?;
            self.describe(path)
        })
    }

    /// With all that is in it.
    pub fn remove(&self, path: &str) -> Result<()> {
        self.at(path, |path| self.parent(path).and_then(|(parent, name)| remove(&parent, name, 0)))
    }

    /// How many more bytes the volume takes. Where there is no room, even a folder is refused.
    fn room(&self, path: &str) -> Result<u64> {
        self.engine.capacity.check_disk_budget(&self.owner)?;
        if self.engine.runtime.disk.free_mb()? < MIN_FREE_MB {
            return Err(Error::disk_full());
        }
        let (size, used) = (self.volume.record().size_mb << 20, self.volume.disk.used_bytes()?);
        let room = size.checked_sub(used).filter(|&room| room > 0);
        self.at(path, |_| room.ok_or(ErrorKind::QuotaExceeded.into()))
    }

    /// Gives `work` the absolute path, and words its failure.
    fn at<T>(&self, path: &str, work: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
        limits::check_path("the path", path)?;
        let path = Path::new("/").join(clean(path));
        work(&path).map_err(|error| {
            let (code, cause) = match error.kind() {
                ErrorKind::StorageFull => return Error::disk_full(),
                ErrorKind::NotFound => (Code::NotFound, "it or its folder does not exist".into()),
                ErrorKind::AlreadyExists => (Code::Conflict, "it exists; set force".into()),
                ErrorKind::IsADirectory => (Code::Conflict, "it is a folder".into()),
                ErrorKind::QuotaExceeded => (
                    Code::LimitExceeded,
                    "the volume is full; remove files, or enlarge it with `cryobox volume create`"
                        .into(),
                ),
                _ => (Code::InvalidArgument, error.to_string()),
            };
            code.because(format!(
                "cannot use {:?} in the volume: {cause}",
                format!("{:.300}", path.display())
            ))
        })
    }

    fn describe(&self, path: &Path) -> io::Result<VolumeEntry> {
        let parent = self.folder(path.parent().unwrap_or(path))?;
        VolumeEntry::of(
            path.into(),
            &Found::at(parent, path.file_name().unwrap_or_default().into())?,
        )
    }

    fn folder(&self, path: &Path) -> io::Result<File> {
        let found = folder::follow(&self.root, path)?;
        if found.metadata()?.is_dir() { Ok(found) } else { Err(ErrorKind::NotADirectory.into()) }
    }

    fn parent<'a>(&self, path: &'a Path) -> io::Result<(File, &'a OsStr)> {
        let root = || io::Error::other("it is the volume itself; name something in it");
        let (parent, name) = path.parent().zip(path.file_name()).ok_or_else(root)?;
        Ok((self.folder(parent)?, name))
    }

    fn make_parents(&self, path: &Path, ownership: Ownership) -> io::Result<()> {
        let missing = path.ancestors().skip(1).take_while(|it| self.folder(it).is_err());
        for parent in missing.collect::<Vec<_>>().into_iter().rev() {
            // Another request may have made it meanwhile.
            let made = self.make_one(parent, Ownership { mode: None, ..ownership });
            made.or_else(|_| self.folder(parent).map(drop))?;
        }
        Ok(())
    }

    fn make_one(&self, path: &Path, ownership: Ownership) -> io::Result<()> {
        let (parent, name) = self.parent(path)?;
        fs::create_dir(folder::path_of(&parent).join(name))?;
        ownership.or_default(0o755).apply(&folder::open(parent, name, rustix::fs::OFlags::PATH)?)
    }

    /// Outside the disk pool, nothing else holds a volume to its size.
    fn copy(&self, mut data: impl Read, file: &mut impl Write, mut room: u64) -> io::Result<()> {
        loop {
            if self.engine.runtime.disk.free_mb().is_ok_and(|free| free < MIN_FREE_MB) {
                return Err(ErrorKind::StorageFull.into());
            }
            match io::copy(&mut data.by_ref().take(CHUNK_BYTES), file)? {
                0 => return Ok(()),
                count => room = room.checked_sub(count).ok_or(ErrorKind::QuotaExceeded)?,
            }
        }
    }
}

impl VolumeEntry {
    fn of(path: PathBuf, found: &Found) -> io::Result<Self> {
        let link_target = found.meta.is_symlink().then(|| found.link_target()).transpose()?;
        Ok(Self { path, meta: found.meta.clone(), link_target })
    }
}

impl Ownership {
    /// A daemon that is not root can give nothing away.
    fn or_default(self, mode: u32) -> Self {
        let id = nix::unistd::geteuid().is_root().then_some(DEFAULT_ID);
        Self { uid: self.uid.or(id), gid: self.gid.or(id), mode: self.mode.or(Some(mode)) }
    }

    fn apply(self, file: &File) -> io::Result<()> {
        let path = folder::path_of(file);
        if self.mode.is_some_and(|mode| mode & !0o3777 != 0) {
            return Err(io::Error::other("give a mode of up to 0o3777"));
        }
        if self.uid.is_some() || self.gid.is_some() {
            chown(&path, self.uid, self.gid)?;
        }
        self.mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))
    }
}

fn remove(parent: &File, name: &OsStr, depth: usize) -> io::Result<()> {
    let (entry, path) = (folder::entry(parent, name)?, folder::path_of(parent).join(name));
    if !entry.metadata()?.is_dir() {
        return fs::remove_file(path);
    }
    if depth == MAX_DEPTH {
        return Err(io::Error::other("its folders nest too deeply; remove it from a sandbox"));
    }
    for child in fs::read_dir(folder::path_of(&entry))? {
        remove(&entry, &child?.file_name(), depth + 1)?;
    }
    fs::remove_dir(path)
}
