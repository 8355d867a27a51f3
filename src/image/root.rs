//! Changes a root file system without ever leaving it.
//!
//! The kernel resolves each path as if the root were `/`, so no link, however it is written or
//! chained, leads to the host's files.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, OpenHow, ResolveFlag, openat, openat2, readlinkat};
use nix::sys::stat::{
    FchmodatFlags, Mode, SFlag, UtimensatFlags, fchmodat, fstat, fstatat, mkdirat, utimensat,
};
use nix::sys::time::TimeSpec;
use nix::unistd::{Gid, Uid, UnlinkatFlags, fchownat, geteuid, linkat, symlinkat, unlinkat};
use serde::de::DeserializeOwned;

pub const MAX_JSON_BYTES: u64 = 4 << 20;

/// Removing a tree takes stack and a descriptor for each level.
pub const MAX_DEPTH: usize = 128;

pub struct Root(OwnedFd);

#[derive(Debug, thiserror::Error)]
#[error("the tarball nests folders more than {MAX_DEPTH} deep; flatten it")]
pub struct TooDeep;

/// What a tarball says of an entry, besides its content.
#[derive(Clone, Copy)]
pub struct Attributes {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub mtime: i64,
}

impl Root {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(File::open(path)?.into()))
    }

    pub fn has_file(&self, path: &Path) -> bool {
        self.resolve(path, OFlag::empty())
            .and_then(fstat)
            .is_ok_and(|stat| kind(stat.st_mode) == SFlag::S_IFREG)
    }

    pub fn open_file(&self, path: &str) -> io::Result<File> {
        File::open(by_descriptor(&self.resolve(Path::new(path), OFlag::empty())?))
    }

    pub fn read_json<T: DeserializeOwned>(&self, path: &str) -> io::Result<T> {
        let file = BufReader::new(self.open_file(path)?.take(MAX_JSON_BYTES));
        Ok(serde_json::from_reader(file)?)
    }

    /// The names in a folder, if it is one and not a link to one.
    pub fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let Ok(folder) = self.resolve(path, OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW) else {
            return Ok(Vec::new());
        };
        fs::read_dir(by_descriptor(&folder))?.map(|entry| Ok(entry?.file_name())).collect()
    }

    /// Opens a folder, making it and its parents if need be.
    pub fn ensure_folder(&self, path: &Path, mode: u32) -> io::Result<OwnedFd> {
        self.ensure_within(path, mode, 2 * MAX_DEPTH)
    }

    /// Links that lead nowhere yet can call for far more `steps` than the path has parts.
    fn ensure_within(&self, path: &Path, mode: u32, steps: usize) -> io::Result<OwnedFd> {
        match self.resolve(path, OFlag::O_DIRECTORY) {
            Err(Errno::ENOENT) => {}
            result => return Ok(result?),
        }
        let steps = steps.checked_sub(1).ok_or_else(|| io::Error::other(TooDeep))?;
        let (above, name) = path.parent().zip(path.file_name()).ok_or(Errno::ENOENT)?;
        let parent = self.ensure_within(above, 0o755, steps)?;
        if let Ok(target) = readlinkat(&parent, name) {
            return self.ensure_within(&above.join(target), mode, steps);
        }
        self.check_depth(&parent)?;
        mkdirat(&parent, name, Mode::S_IRWXU)?;
        fchmodat(&parent, name, Mode::from_bits_truncate(mode), FchmodatFlags::FollowSymlink)?;
        Ok(self.resolve(path, OFlag::O_DIRECTORY)?)
    }

    pub fn create_folder(&self, path: &Path) -> io::Result<Entry> {
        let entry = self.entry(path)?;
        if entry.kind() != Ok(SFlag::S_IFDIR) {
            self.check_depth(&entry.parent)?;
            entry.replace(|| mkdirat(&entry.parent, &*entry.name, Mode::S_IRWXU))?;
        }
        Ok(entry)
    }

    /// By where the folder really is, since a link makes a short path of a long one.
    fn check_depth(&self, parent: &OwnedFd) -> io::Result<()> {
        let depth = |fd| fs::read_link(by_descriptor(fd)).map(|path| path.components().count());
        if depth(parent)? >= depth(&self.0)? + MAX_DEPTH {
            return Err(io::Error::other(TooDeep));
        }
        Ok(())
    }

    pub fn has_folder(&self, path: &Path) -> bool {
        self.resolve(path, OFlag::O_DIRECTORY).is_ok()
    }

    /// The entry that `path` names, whose parents are made if need be.
    pub fn entry(&self, path: &Path) -> io::Result<Entry> {
        match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) => {
                Ok(Entry { parent: self.ensure_folder(parent, 0o755)?, name: name.into() })
            }
            _ if path.ends_with("..") => Err(Errno::ENOENT.into()),
            _ => Ok(Entry { parent: self.0.try_clone()?, name: ".".into() }),
        }
    }

    fn resolve(&self, path: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
        let how = OpenHow::new()
            .flags(flags | OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
        loop {
            match openat2(&self.0, &Path::new("/").join(path), how) {
                // A rename or mount anywhere on the host makes the kernel ask for another try.
                Err(Errno::EAGAIN) => {}
                result => return result,
            }
        }
    }
}

/// A name in a folder of the root. No method follows a link that has this name.
pub struct Entry {
    parent: OwnedFd,
    name: OsString,
}

impl Entry {
    pub fn create_file(&self) -> io::Result<File> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        Ok(self.replace(|| openat(&self.parent, &*self.name, flags, Mode::S_IRUSR))?.into())
    }

    pub fn create_symlink(&self, target: &Path) -> io::Result<()> {
        self.replace(|| symlinkat(target, &self.parent, &*self.name))
    }

    pub fn create_hard_link(&self, original: &Entry) -> io::Result<()> {
        self.replace(|| {
            linkat(&original.parent, &*original.name, &self.parent, &*self.name, AtFlags::empty())
        })
    }

    /// The owner goes first, because changing it clears the setuid bits.
    pub fn set(&self, Attributes { uid, gid, mut mode, mtime }: Attributes) -> io::Result<()> {
        let (parent, name, time) = (&self.parent, &*self.name, TimeSpec::new(mtime, 0));
        if geteuid().is_root() {
            let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
            fchownat(parent, name, Some(uid), Some(gid), AtFlags::AT_SYMLINK_NOFOLLOW)?;
        } else {
            // An ordinary user owns it all, which guests see as root, and must be able to remove
            // it.
            mode |= if self.kind()? == SFlag::S_IFDIR { 0o700 } else { 0o600 };
        }
        if self.kind()? != SFlag::S_IFLNK {
            fchmodat(parent, name, Mode::from_bits_truncate(mode), FchmodatFlags::FollowSymlink)?;
        }
        // Python's bytecode caches are valid only while their sources keep their times.
        Ok(utimensat(parent, name, &time, &time, UtimensatFlags::NoFollowSymlink)?)
    }

    /// Removes the entry recursively, if it exists.
    pub fn remove(&self) -> io::Result<()> {
        match self.kind() {
            Err(Errno::ENOENT) => Ok(()),
            Ok(SFlag::S_IFDIR) if self.name != "." => {
                fs::remove_dir_all(by_descriptor(&self.parent).join(&self.name))
            }
            _ => Ok(unlinkat(&self.parent, &*self.name, UnlinkatFlags::NoRemoveDir)?),
        }
    }

    fn kind(&self) -> nix::Result<SFlag> {
        Ok(kind(fstatat(&self.parent, &*self.name, AtFlags::AT_SYMLINK_NOFOLLOW)?.st_mode))
    }

    /// A later entry of a tarball takes the place of an earlier one of the same name.
    fn replace<T>(&self, create: impl Fn() -> nix::Result<T>) -> io::Result<T> {
        match create() {
            Err(Errno::EEXIST) => {
                self.remove()?;
                Ok(create()?)
            }
            result => Ok(result?),
        }
    }
}

fn by_descriptor(fd: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

fn kind(mode: u32) -> SFlag {
    SFlag::from_bits_truncate(mode) & SFlag::S_IFMT
}
