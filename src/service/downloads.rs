//! Files handed from sandboxes to their owners on the host.
//!
//! Each lies alone in a folder named `EXPIRY-RANDOM`, which others can enter but neither list nor
//! change. The file itself belongs to the owner, and nobody else can read it. A token's belongs to
//! the daemon's user, and has a symlink beside it that names the token.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use walkdir::WalkDir;

use crate::engine::{
    Code, DownloadCharge, DownloadUsage, Engine, Error, HostDisk, MIN_FREE_MB, Owner, Result,
};
use crate::wire::{Exported, Note};

const LIFETIME: SignedDuration = SignedDuration::from_hours(24);
const ENTER_ONLY: u32 = 0o711;
const PARTIAL: &str = ".partial";
const TOKEN: &str = ".token";

const EXPIRY_CHECK: Duration = Duration::from_secs(600);

pub struct Downloads {
    folder: PathBuf,
    max_mb: u64,
    disk: HostDisk,
    usage: DownloadUsage,
}

/// A finished download. It is removed when dropped, unless [`keep`](Self::keep) is called.
pub struct Download {
    pub sandbox_path: String,
    pub host_path: PathBuf,
    pub size: u64,
    pub sha256: String,
    pub expires_at: Timestamp,
    pub notes: Vec<Note>,
    folder: TempDir,
    charge: DownloadCharge,
}

impl Download {
    pub fn keep(&mut self) {
        self.folder.disable_cleanup(true);
        self.charge.keep();
    }
}

impl Downloads {
    pub fn open(folder: PathBuf, engine: &Engine) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(ENTER_ONLY))?;
        for entry in fs::read_dir(&folder)? {
            let path = entry?.path();
            if path.join(PARTIAL).exists() {
                fs::remove_dir_all(path)?;
            }
        }
        let (disk, usage) = (engine.storage.disk().clone(), engine.capacity.downloads.clone());
        let downloads = Self { folder, max_mb: engine.limits.download_mb, disk, usage };
        downloads.count();
        Ok(downloads)
    }

    /// The download fails once the owner's other downloads take `allowance` bytes, so that however
    /// many run at once, only one can go beyond that.
    pub fn start(&self, owner: &Owner, allowance: u64) -> Result<PartialDownload> {
        let expires_at = Timestamp::now() + LIFETIME;
        let prefix = format!("{}-", expires_at.as_second());
        let folder = tempfile::Builder::new()
            .prefix(&prefix)
            .rand_bytes(16)
            .tempdir_in(&self.folder)
            .map_err(failed)?;
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(folder.path().join(PARTIAL));
        Ok(PartialDownload {
            file: file.map_err(failed)?,
            folder,
            hasher: Sha256::new(),
            charge: self.usage.charge(owner),
            allowance,
            max_mb: self.max_mb,
            disk: self.disk.clone(),
            expires_at,
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn has_room(&self) -> bool {
        self.disk.free_mb_at(&self.folder).is_ok_and(|free| free >= MIN_FREE_MB)
    }

    pub fn remove_all_of(&self, owner: &Owner) {
        for (folder, ..) in self.all().filter(|(_, whose, _)| whose == owner) {
            let _ = fs::remove_dir_all(folder);
        }
        self.count();
    }

    /// One of the owner's downloads, by the last two parts of its path.
    pub fn open_file(&self, owner: &Owner, folder: &str, name: &str) -> Option<(File, u64)> {
        let is_plain = |part: &&str| !part.contains('/') && !part.starts_with('.');
        let path = self.folder.join(folder).join(name);
        let (whose, size) =
            [folder, name].iter().all(is_plain).then(|| owner_and_size(&path))??;
        Some((File::open(path).ok().filter(|_| whose == *owner)?, size))
    }

    /// Runs for as long as the daemon does.
    pub async fn expire(self: Arc<Self>) {
        loop {
            let downloads = self.clone();
            let _ = tokio::task::spawn_blocking(move || downloads.remove_expired()).await;
            tokio::time::sleep(EXPIRY_CHECK).await;
        }
    }

    fn remove_expired(&self) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let expiry = entry
                .file_name()
                .to_str()
                .and_then(|name| name.split_once('-')?.0.parse::<i64>().ok());
            if expiry.is_some_and(|expiry| expiry < Timestamp::now().as_second()) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        self.count();
    }

    fn count(&self) {
        self.usage.recount(self.all().map(|(_, owner, size)| (owner, size)).collect());
    }

    /// Each finished one's folder, owner and size.
    fn all(&self) -> impl Iterator<Item = (PathBuf, Owner, u64)> {
        let entries = WalkDir::new(&self.folder).min_depth(2).into_iter().flatten();
        entries.filter(|entry| entry.file_name() != PARTIAL).filter_map(|entry| {
            let (owner, size) = owner_and_size(entry.path())?;
            Some((entry.path().parent()?.to_owned(), owner, size))
        })
    }
}

pub struct PartialDownload {
    folder: TempDir,
    file: File,
    hasher: Sha256,
    charge: DownloadCharge,
    allowance: u64,
    max_mb: u64,
    disk: HostDisk,
    expires_at: Timestamp,
}

impl PartialDownload {
    pub fn append(mut self, bytes: &[u8]) -> Result<Self> {
        self.charge.add(bytes.len() as u64, self.allowance)?;
        if self.charge.bytes().div_ceil(1 << 20) > self.max_mb {
            return Err(Code::LimitExceeded.because(format!(
                "a download may be at most {} MiB on this host; compress or split the data",
                self.max_mb
            )));
        }
        if self.disk.free_mb_at(self.folder.path())? < MIN_FREE_MB {
            return Err(Error::disk_full());
        }
        self.hasher.update(bytes);
        self.file.write_all(bytes).map_err(failed)?;
        Ok(self)
    }

    pub fn finish(self, exported: Exported) -> Result<Download> {
        let name = safe_name(&exported.path, exported.zipped);
        let download = self.finish_as(&name)?;
        Ok(Download { sandbox_path: exported.path, notes: exported.notes, ..download })
    }

    /// For one that comes from another host.
    pub fn finish_as(self, name: &str) -> Result<Download> {
        let owner = self.charge.owner();
        if let Owner::Token(name) = owner {
            symlink(name, self.folder.path().join(TOKEN)).map_err(failed)?;
        }
        let host_path = self.folder.path().join(safe_name(name, false));
        fchown(&self.file, Some(owner.host_uid()), None)
            .and_then(|()| fs::rename(self.folder.path().join(PARTIAL), &host_path))
            .and_then(|()| fs::set_permissions(&self.folder, Permissions::from_mode(ENTER_ONLY)))
            .map_err(failed)?;
        Ok(Download {
            sandbox_path: String::new(),
            host_path,
            size: self.charge.bytes(),
            sha256: hex::encode(self.hasher.finalize()),
            expires_at: self.expires_at,
            notes: Vec::new(),
            folder: self.folder,
            charge: self.charge,
        })
    }
}

fn owner_and_size(path: &Path) -> Option<(Owner, u64)> {
    let meta = path.symlink_metadata().ok().filter(|meta| meta.is_file())?;
    let token = fs::read_link(path.with_file_name(TOKEN));
    let whose =
        token.map_or(Owner::Uid(meta.uid()), |name| Owner::Token(name.display().to_string()));
    Some((whose, meta.len()))
}

/// Like the name in the guest, but with nothing that a shell or a path would read as special.
fn safe_name(path: &str, is_zipped: bool) -> String {
    let name = Path::new(path).file_name().unwrap_or_default().to_string_lossy();
    let name = name.replace(|c: char| !c.is_alphanumeric() && !"._-".contains(c), "_");
    let name = name[name.ceil_char_boundary(name.len().saturating_sub(200))..]
        .trim_start_matches(['.', '-']);
    format!(
        "{}{}",
        if name.is_empty() { "download" } else { name },
        if is_zipped { ".zip" } else { "" }
    )
}

fn failed(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::StorageFull => Error::disk_full(),
        _ => Error::internal(format_args!("cannot write the download: {error}")),
    }
}
