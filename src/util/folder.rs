//! Reads a folder that a guest may be changing, and never follows a link out of it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2, readlinkat};
use rustix::io::Errno;

/// Opens `path` as if `root` were `/`. A link anywhere in it is an error, except at its end with
/// `OFlags::PATH | OFlags::NOFOLLOW`. A new file gets the usual mode.
pub fn open(root: impl AsFd, path: impl AsRef<Path>, flags: OFlags) -> io::Result<File> {
    open_with(root, path.as_ref(), flags, ResolveFlags::NO_SYMLINKS)
}

/// Where `path` leads, with its links followed as if `root` were `/`.
pub fn follow(root: impl AsFd, path: impl AsRef<Path>) -> io::Result<File> {
    open_with(root, path.as_ref(), OFlags::PATH, ResolveFlags::NO_MAGICLINKS)
}

/// The entry itself, even if it is a link, without opening its content.
pub fn entry(root: impl AsFd, path: impl AsRef<Path>) -> io::Result<File> {
    open(root, path, OFlags::PATH | OFlags::NOFOLLOW)
}

/// A path that leads to the open file for as long as that is open, and only in this process.
pub fn path_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn open_with(root: impl AsFd, path: &Path, flags: OFlags, how: ResolveFlags) -> io::Result<File> {
    let (path, how) = (Path::new(".").join(path), how | ResolveFlags::IN_ROOT);
    let mode = if flags.contains(OFlags::CREATE) { 0o666.into() } else { Mode::empty() };
    loop {
        match openat2(&root, &path, flags | OFlags::CLOEXEC, mode, how) {
            // A rename or mount anywhere on the host makes the kernel ask for another try.
            Err(Errno::AGAIN) => {}
            opened => return Ok(opened?.into()),
        }
    }
}

/// One thing in a folder.
pub struct Found {
    /// From the root of the walk.
    pub path: PathBuf,
    pub meta: Metadata,
    entry: File,
}

impl Found {
    pub fn at(root: impl AsFd, path: PathBuf) -> io::Result<Self> {
        let entry = entry(root, &path)?;
        Ok(Self { meta: entry.metadata()?, path, entry })
    }

    /// For a regular file.
    pub fn open(&self) -> io::Result<File> {
        File::open(path_of(&self.entry))
    }

    pub fn link_target(&self) -> io::Result<PathBuf> {
        let target = readlinkat(&self.entry, "", Vec::new())?.into_bytes();
        Ok(<std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(target).into())
    }
}

/// What a walk does after an entry.
#[derive(PartialEq)]
pub enum Next {
    Enter,
    Skip,
    Stop,
}

/// Visits all that is below `root`, level by level and in order of name. A folder that cannot be
/// read is passed to `unreadable`. What vanishes meanwhile is left out.
pub fn walk(
    root: &File,
    mut visit: impl FnMut(&Found) -> io::Result<Next>,
    mut unreadable: impl FnMut(&Path, io::Error) -> io::Result<()>,
) -> io::Result<()> {
    let mut folders = std::collections::VecDeque::from([PathBuf::new()]);
    while let Some(folder) = folders.pop_front() {
        let names = open(root, &folder, OFlags::PATH).and_then(|opened| {
            fs::read_dir(path_of(&opened))?.map(|entry| Ok(entry?.file_name())).collect()
        });
        let mut names: Vec<_> = match names {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            names => names.or_else(|error| unreadable(&folder, error).map(|()| Vec::new()))?,
        };
        names.sort();
        for path in names.into_iter().map(|name| folder.join(name)) {
            match Found::at(root, path.clone()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => unreadable(&path, error)?,
                Ok(found) => match visit(&found)? {
                    Next::Enter if found.meta.is_dir() => folders.push_back(path),
                    Next::Stop => return Ok(()),
                    _ => {}
                },
            }
        }
    }
    Ok(())
}

/// Writes what a walk finds as a tar stream.
pub struct Packer<W: Write> {
    tar: tar::Builder<W>,
    /// The first path of each file that has several. None unless it is to be exact.
    links: Option<HashMap<(u64, u64), PathBuf>>,
}

impl<W: Write> Packer<W> {
    /// If it `is_exact`, it keeps hard links and holes.
    pub fn new(output: W, is_exact: bool) -> Self {
        let mut tar = tar::Builder::new(output);
        tar.sparse(is_exact);
        Self { tar, links: is_exact.then(HashMap::new) }
    }

    /// Returns false for a pipe, a socket or a device, which is left out.
    pub fn add(&mut self, found: &Found) -> io::Result<bool> {
        let Found { path, meta, .. } = found;
        self.append(found)
            .map_err(|error| io::Error::new(error.kind(), format!("{path:?}: {error}")))
            .map(|()| meta.is_file() || meta.is_dir() || meta.is_symlink())
    }

    pub fn finish(self) -> io::Result<W> {
        self.tar.into_inner()
    }

    fn append(&mut self, found: &Found) -> io::Result<()> {
        let (Found { path, meta, .. }, mut header) = (found, tar::Header::new_gnu());
        header.set_metadata(meta);
        header.set_size(0);
        if let Some(links) = self.links.as_mut().filter(|_| meta.is_file() && meta.nlink() > 1) {
            match links.entry((meta.dev(), meta.ino())) {
                Entry::Vacant(unseen) => drop(unseen.insert(path.clone())),
                Entry::Occupied(first) => {
                    header.set_entry_type(tar::EntryType::Link);
                    return self.tar.append_link(&mut header, path, first.get());
                }
            }
        }
        match meta.file_type() {
            kind if kind.is_dir() => self.tar.append_data(&mut header, path, io::empty()),
            kind if kind.is_symlink() => {
                self.tar.append_link(&mut header, path, found.link_target()?)
            }
            kind if !kind.is_file() => Ok(()),
            _ if self.links.is_some() && meta.blocks() * 512 + (1 << 20) < meta.len() => {
                self.tar.append_file(path, &mut found.open()?)
            }
            _ => {
                // The stream stays whole even if the file's size changes meanwhile.
                let content = io::Read::chain(found.open()?, io::repeat(0));
                header.set_size(meta.len());
                self.tar.append_data(&mut header, path, io::Read::take(content, meta.len()))
            }
        }
    }
}
