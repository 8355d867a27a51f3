//! Describes, makes, moves and removes single files and folders.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};
use walkdir::WalkDir;

use crate::guest::{Result, environment, refuse};
use crate::wire::{Account, FileInfo, FileKind, FileOperation, MAX_ENTRIES, RefusalKind};

/// Where E2B keeps a file's metadata, so that programs which know that find it.
const LABEL_PREFIX: &str = "user.e2b.";
const MAX_XATTR_BYTES: usize = 64 << 10;

pub fn apply(path: &Path, operation: FileOperation) -> Result<Vec<FileInfo>> {
    let failed = |action| move |error| refuse(format_args!("{action} {path:?}"), error);
    let (names, mut result) = (Names::read(), path.to_path_buf());
    match operation {
        FileOperation::Stat => {}
        FileOperation::MakeFolder if path.is_dir() => return Ok(Vec::new()),
        FileOperation::MakeFolder => super::put::create_folders(path).map_err(failed("make"))?,
        FileOperation::Move { to } => {
            result = environment::resolve(&to);
            rename(path, &result).map_err(failed("move"))?
        }
        FileOperation::Remove => {
            return remove(path).map(|()| Vec::new()).map_err(failed("remove"));
        }
        FileOperation::List { depth } => return list(path, depth, &names),
        FileOperation::Label(labels) => set_labels(path, &labels).map_err(failed("label"))?,
    }
    Ok(vec![names.describe(&result).map_err(failed("find"))?])
}

/// The names of users and groups.
pub struct Names {
    passwd: String,
    group: String,
}

impl Names {
    pub fn read() -> Self {
        let [passwd, group] = ["/etc/passwd", "/etc/group"].map(environment::read_text);
        Self { passwd, group }
    }

    pub fn describe(&self, path: &Path) -> io::Result<FileInfo> {
        let own = path.symlink_metadata()?;
        let target = own.is_symlink().then(|| path.canonicalize().or_else(|_| path.read_link()));
        let followed: Option<Metadata> = own.is_symlink().then(|| path.metadata().ok()).flatten();
        Ok(FileInfo {
            path: path.display().to_string(),
            kind: FileKind::of(followed.as_ref().unwrap_or(&own)),
            // gVisor gives some folders no size.
            size: if own.is_dir() { own.len().max(own.blksize()) } else { own.len() },
            mode: own.mode(),
            owner: Account::name_of(own.uid(), &self.passwd),
            group: Account::name_of(own.gid(), &self.group),
            modified: (own.mtime(), own.mtime_nsec() as i32),
            link_target: target.transpose()?.map(|target| target.display().to_string()),
            labels: label_names(path).into_iter().filter_map(|name| label(path, name)).collect(),
        })
    }
}

fn list(path: &Path, depth: u32, names: &Names) -> Result<Vec<FileInfo>> {
    let failed = |error| refuse(format_args!("list {path:?}"), error);
    fs::read_dir(path).map_err(failed)?;
    let walk = WalkDir::new(path).min_depth(1).max_depth(depth as usize).sort_by_file_name();
    // What has just gone, or may not be read, is left out.
    let entries = walk.into_iter().flatten().filter_map(|it| names.describe(it.path()).ok());
    let entries: Vec<_> = entries.take(MAX_ENTRIES + 1).collect();
    if entries.len() > MAX_ENTRIES {
        let most = format!("{path:?} has over {MAX_ENTRIES} entries; list less deep, or use find");
        return Err(RefusalKind::Limit.because(most));
    }
    Ok(entries)
}

fn rename(from: &Path, to: &Path) -> io::Result<()> {
    from.symlink_metadata()?;
    super::put::create_folders(to.parent().unwrap_or(to))?;
    fs::rename(from, to)
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        meta if meta.as_ref().is_ok_and(Metadata::is_dir) => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    }
}

fn label_names(path: &Path) -> Vec<String> {
    let mut bytes = [0; 4096];
    let count = listxattr(path, &mut bytes[..]).unwrap_or(0);
    let names = bytes[..count].split(|&byte| byte == 0).map(String::from_utf8_lossy);
    names.filter(|name| name.starts_with(LABEL_PREFIX)).map(String::from).collect()
}

fn label(path: &Path, name: String) -> Option<(String, String)> {
    let mut value = vec![0; MAX_XATTR_BYTES];
    let count = getxattr(path, &name, &mut value[..]).ok()?;
    // Older versions of gVisor pad a value with zeros.
    let value = String::from_utf8_lossy(&value[..count]).trim_end_matches('\0').into();
    Some((name[LABEL_PREFIX.len()..].into(), value))
}

fn set_labels(path: &Path, labels: &BTreeMap<String, String>) -> io::Result<()> {
    label_names(path).iter().try_for_each(|name| removexattr(path, name))?;
    Ok(labels.iter().try_for_each(|(name, value)| {
        setxattr(path, format!("{LABEL_PREFIX}{name}"), value.as_bytes(), XattrFlags::empty())
    })?)
}
