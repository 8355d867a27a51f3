//! An image's layers as one tree: mounted for a guest, or read by the daemon without a mount.
//!
//! A layer is a folder in overlayfs's format, in which a character device stands for a removal.
//! No folder is marked opaque, since only root could mark it: it has a whiteout for each name that
//! it hides.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MsFlags, mount};

/// overlayfs stacks no more.
pub const MAX_LAYERS: usize = 500;
pub const MAX_TEXT_BYTES: u64 = 4 << 20;
const MAX_LINKS: usize = 40;

/// Mounts `lower`, topmost first, on `target`. `writable` has the upper and the work folder, and
/// more options. The caller needs a mount namespace of its own, and is left in another folder.
pub fn mount_overlay(
    lower: &[PathBuf],
    writable: Option<(&Path, &Path, &str)>,
    target: &Path,
) -> io::Result<()> {
    // All options must fit in one page, so each folder is named by a descriptor.
    let mut folders = Vec::new();
    let mut name =
        |path: &Path| io::Result::Ok(folders.push_mut(File::open(path)?).as_raw_fd().to_string());
    let names = lower.iter().map(|layer| name(layer)).collect::<io::Result<Vec<_>>>()?;
    let mut options = format!("lowerdir={}", names.join(":"));
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOATIME;
    match writable {
        Some((upper, work, more)) => {
            options += &format!(",upperdir={},workdir={},{more}", name(upper)?, name(work)?)
        }
        None => flags |= MsFlags::MS_RDONLY,
    }
    std::env::set_current_dir("/proc/self/fd")?;
    Ok(mount(Some("image"), target, Some("overlay"), flags, Some(&*options))?)
}

/// Reads layers that nobody is changing. It follows links as a guest would, so never out of them.
#[derive(Clone, Default)]
pub struct View {
    /// Topmost first.
    pub layers: Vec<PathBuf>,
}

/// An entry of a [`View`].
#[derive(Clone)]
pub struct Node {
    /// As a guest knows it, with no link in it.
    pub path: PathBuf,
    pub meta: Metadata,
    /// Where it is on the host. A folder may be in several layers.
    parts: Vec<PathBuf>,
}

impl View {
    /// None if there are no layers.
    pub fn root(&self) -> io::Result<Option<Node>> {
        let node = |meta| Node { path: "/".into(), meta, parts: self.layers.clone() };
        self.layers.first().map(|top| top.metadata().map(node)).transpose()
    }

    /// Follows a link at the end too.
    pub fn find(&self, path: impl AsRef<Path>) -> io::Result<Option<Node>> {
        Ok(self.walk(path.as_ref())?.1)
    }

    pub fn find_no_follow(&self, path: &Path) -> io::Result<Option<Node>> {
        match path.parent().zip(path.file_name()) {
            Some((parent, name)) => self.find(parent)?.map_or(Ok(None), |it| it.child(name)),
            None => self.find(path),
        }
    }

    /// The absolute path with no link in it. Its end need not exist.
    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(self.walk(path)?.0)
    }

    pub fn has_file(&self, path: impl AsRef<Path>) -> bool {
        self.find(path).ok().flatten().is_some_and(|node| node.meta.is_file())
    }

    pub fn has_folder(&self, path: impl AsRef<Path>) -> bool {
        self.find(path).ok().flatten().is_some_and(|node| node.meta.is_dir())
    }

    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<File> {
        let node = self.find(path)?.filter(|node| node.meta.is_file());
        File::open(node.ok_or(ErrorKind::NotFound)?.source())
    }

    /// The start of a text file, or nothing if it cannot be read.
    pub fn read_text(&self, path: &str) -> String {
        let mut bytes = Vec::new();
        let _ = self.open(path).and_then(|file| file.take(MAX_TEXT_BYTES).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into()
    }

    fn walk(&self, path: &Path) -> io::Result<(PathBuf, Option<Node>)> {
        let (mut real, mut trail) = (PathBuf::from("/"), vec![self.root()?]);
        let (mut pending, mut links) = (Vec::new(), 0);
        push_names(&mut pending, path);
        while let Some(name) = pending.pop() {
            if name == ".." {
                trail.truncate(trail.len() - usize::from(real.pop()));
                continue;
            }
            let child = trail.last().into_iter().flatten().map(|it| it.child(&name)).next();
            match child.transpose()?.flatten() {
                Some(link) if link.meta.is_symlink() => {
                    links += 1;
                    if links > MAX_LINKS {
                        return Err(Errno::ELOOP.into());
                    }
                    let target = fs::read_link(link.source())?;
                    if target.is_absolute() {
                        real = "/".into();
                        trail.truncate(1);
                    }
                    push_names(&mut pending, &target);
                }
                child => {
                    real.push(name);
                    trail.push(child);
                }
            }
        }
        Ok((real, trail.pop().flatten()))
    }
}

/// So that the first is popped first.
fn push_names(pending: &mut Vec<OsString>, path: &Path) {
    let is_step = |part: &Component| matches!(part, Component::Normal(_) | Component::ParentDir);
    pending.extend(path.components().rev().filter(is_step).map(|part| part.as_os_str().into()));
}

impl Node {
    /// Its place on the host, in the topmost layer that has it.
    pub fn source(&self) -> &Path {
        &self.parts[0]
    }

    pub fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    /// `name` is one part of a path.
    pub fn child(&self, name: &OsStr) -> io::Result<Option<Self>> {
        let mut found: Option<Self> = None;
        for part in self.parts.iter().filter(|_| self.meta.is_dir()).map(|it| it.join(name)) {
            let meta = match part.symlink_metadata() {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                meta => meta?,
            };
            let is_folder = meta.is_dir();
            match &mut found {
                _ if is_whiteout(&meta) => break,
                Some(folder) => folder.parts.extend(is_folder.then_some(part)),
                None => found = Some(Self { path: self.path.join(name), meta, parts: vec![part] }),
            }
            if !is_folder {
                break;
            }
        }
        Ok(found)
    }

    /// In the order of their names.
    pub fn children(&self) -> io::Result<Vec<Self>> {
        let mut names = BTreeSet::new();
        for part in self.parts.iter().filter(|_| self.meta.is_dir()) {
            for entry in fs::read_dir(part)? {
                names.insert(entry?.file_name());
            }
        }
        names.iter().filter_map(|name| self.child(name).transpose()).collect()
    }

    /// Itself and all that is below it, with each folder before what is in it.
    pub fn tree(&self) -> impl Iterator<Item = io::Result<Self>> + use<> {
        let mut pending = vec![self.clone()];
        std::iter::from_fn(move || {
            let node = pending.pop()?;
            Some(node.children().map(|children| {
                pending.extend(children.into_iter().rev());
                node
            }))
        })
    }
}

pub fn is_whiteout(meta: &Metadata) -> bool {
    meta.file_type().is_char_device() && meta.rdev() == 0
}
