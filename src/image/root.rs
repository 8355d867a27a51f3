//! Writes below a folder without ever leaving it. The kernel follows no link in any path here, so a
//! mistake in resolving one cannot lead to the host's files.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::sys::stat::{
    FchmodatFlags, Mode, SFlag, UtimensatFlags, fchmodat, fstatat, mkdirat, mknodat, utimensat,
};
use nix::sys::time::TimeSpec;
use nix::unistd::{Gid, Uid, UnlinkatFlags, fchownat, geteuid, linkat, symlinkat, unlinkat};
use rustix::fs::{XattrFlags, lsetxattr};

use crate::file_changes::{Attributes, HOST_XATTRS};

const NO_WHITEOUTS: &str = "the state folder's file system cannot record a removal in a layer; \
    in a container, put the state folder on a volume";

pub struct Root(OwnedFd);

impl Root {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(File::open(path)?.into()))
    }

    /// `path` is absolute, and its parent exists.
    pub fn entry(&self, path: &Path) -> io::Result<Entry> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            return Ok(Entry { parent: self.0.try_clone()?, name: ".".into() });
        };
        let how = OpenHow::new()
            .flags(OFlag::O_DIRECTORY | OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_SYMLINKS);
        loop {
            match openat2(&self.0, parent, how) {
                // A rename or mount anywhere on the host makes the kernel ask for another try.
                Err(Errno::EAGAIN) => {}
                parent => return Ok(Entry { parent: parent?, name: name.into() }),
            }
        }
    }
}

/// A name in a folder of the root. No method follows a link that has this name, and each that
/// creates takes the place of what was there.
pub struct Entry {
    parent: OwnedFd,
    name: OsString,
}

impl Entry {
    pub fn create_file(&self) -> io::Result<File> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        Ok(self.replace(|| openat(&self.parent, &*self.name, flags, Mode::S_IRUSR))?.into())
    }

    pub fn create_folder(&self) -> io::Result<()> {
        self.replace(|| mkdirat(&self.parent, &*self.name, Mode::S_IRWXU))
    }

    pub fn create_symlink(&self, target: &Path) -> io::Result<()> {
        self.replace(|| symlinkat(target, &self.parent, &*self.name))
    }

    /// `original` is a path on the host, of an entry of some layer.
    pub fn create_hard_link(&self, original: &Path) -> io::Result<()> {
        self.replace(|| linkat(AT_FDCWD, original, &self.parent, &*self.name, AtFlags::empty()))
    }

    pub fn create_whiteout(&self) -> io::Result<()> {
        match mknodat(&self.parent, &*self.name, SFlag::S_IFCHR, Mode::empty(), 0) {
            Err(Errno::EPERM) => Err(io::Error::new(io::ErrorKind::Unsupported, NO_WHITEOUTS)),
            made => Ok(made?),
        }
    }

    /// The owner goes first, because changing it clears the setuid bits and the capabilities.
    pub fn set(&self, Attributes { mode, owner, mtime, xattrs }: &Attributes) -> io::Result<()> {
        let (parent, name, kind, mut mode) = (&self.parent, &*self.name, self.kind()?, *mode);
        if geteuid().is_root() {
            let (uid, gid) = (Uid::from_raw(owner.0), Gid::from_raw(owner.1));
            fchownat(parent, name, Some(uid), Some(gid), AtFlags::AT_SYMLINK_NOFOLLOW)?;
        } else {
            // An ordinary user owns it all, which guests see as root, and must be able to remove
            // it.
            mode |= if kind == SFlag::S_IFDIR { 0o700 } else { 0o600 };
        }
        if kind != SFlag::S_IFLNK {
            fchmodat(parent, name, Mode::from_bits_truncate(mode), FchmodatFlags::FollowSymlink)?;
            for (name, value) in xattrs.iter().filter(|(name, _)| is_kept(name.as_bytes())) {
                match lsetxattr(self.path(), name, value, XattrFlags::empty()) {
                    // Only root can give a file capabilities.
                    Err(rustix::io::Errno::PERM | rustix::io::Errno::OPNOTSUPP) => {}
                    set => set?,
                }
            }
        }
        // Python's bytecode caches are valid only while their sources keep their times.
        let time = TimeSpec::new(mtime.0, mtime.1.clamp(0, 999_999_999));
        Ok(utimensat(parent, name, &time, &time, UtimensatFlags::NoFollowSymlink)?)
    }

    /// Removes the entry recursively, if it exists.
    pub fn remove(&self) -> io::Result<()> {
        match self.kind() {
            Err(Errno::ENOENT) => Ok(()),
            Ok(SFlag::S_IFDIR) if self.name != "." => fs::remove_dir_all(self.path()),
            _ => Ok(unlinkat(&self.parent, &*self.name, UnlinkatFlags::NoRemoveDir)?),
        }
    }

    fn path(&self) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.parent.as_raw_fd())).join(&self.name)
    }

    fn kind(&self) -> nix::Result<SFlag> {
        let status = fstatat(&self.parent, &*self.name, AtFlags::AT_SYMLINK_NOFOLLOW)?;
        Ok(SFlag::from_bits_truncate(status.st_mode) & SFlag::S_IFMT)
    }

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

fn is_kept(xattr: &[u8]) -> bool {
    HOST_XATTRS.iter().any(|prefix| xattr.starts_with(prefix.as_ref()))
        && !xattr.starts_with(b"user.overlay.")
}
