//! Where an archive goes to or comes from: a file, a standard stream, or a bucket.

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

use super::bucket::{Bucket, Download, Upload};
use super::key::Key;

pub enum Location {
    File(PathBuf),
    Standard,
    /// With whether it is for backups.
    Bucket(String, bool),
}

/// An archive that is being written. Nothing is replaced until it is committed.
pub enum Sink {
    File {
        draft: NamedTempFile,
        path: PathBuf,
        key: Key,
    },
    /// Stdout, a pipe or a device.
    Stream {
        file: File,
        name: String,
        key: Key,
        bytes: u64,
    },
    Bucket(Box<Upload>),
}

impl Location {
    pub fn parse(path: PathBuf, is_backup: bool) -> Result<Self> {
        Ok(match path.to_str() {
            Some("-") => Self::Standard,
            Some(url) if url.starts_with("s3://") => Self::Bucket(url.into(), is_backup),
            Some(url) if url.contains("://") => bail!("{url:?} is no file, and no s3:// URL"),
            _ => Self::File(path),
        })
    }

    pub async fn create(&self, key: Key) -> Result<Sink> {
        let name = self.to_string();
        Ok(match self {
            Self::Bucket(url, is_backup) => {
                Sink::Bucket(Upload::begin(Bucket::open(url, *is_backup, key).await?).await?.into())
            }
            Self::Standard => {
                ensure!(
                    !io::stdout().is_terminal(),
                    "it is a terminal; pipe it on, or name a file"
                );
                let file = io::stdout().as_fd().try_clone_to_owned()?.into();
                Sink::Stream { file, name, key, bytes: 0 }
            }
            Self::File(path) if path.metadata().is_ok_and(|meta| !meta.is_file()) => {
                Sink::Stream { file: File::options().write(true).open(path)?, name, key, bytes: 0 }
            }
            Self::File(path) => {
                let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
                let folder = path.parent().unwrap_or(Path::new("/"));
                let draft = tempfile::Builder::new().prefix(".cryobox-").tempfile_in(folder)?;
                Sink::File { draft, path, key }
            }
        })
    }

    /// Returns the archive, and its size if that is known.
    pub async fn open(&self, key: Key) -> Result<(Box<dyn Read + Send>, Option<u64>)> {
        let file = match self {
            Self::Bucket(url, is_backup) => {
                let download = Download::begin(Bucket::open(url, *is_backup, key).await?).await?;
                return Ok((Box::new(download), None));
            }
            Self::Standard => {
                ensure!(
                    !io::stdin().is_terminal(),
                    "it is a terminal; pipe an archive in, or name a file"
                );
                io::stdin().as_fd().try_clone_to_owned()?.into()
            }
            Self::File(path) => File::open(path)?,
        };
        let size = file.metadata()?.len();
        Ok((spawn_blocking(move || key.decrypt(file)).await??, Some(size)))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "{}", path.display()),
            Self::Standard => write!(f, "the standard stream"),
            Self::Bucket(url, _) => write!(f, "{url}"),
        }
    }
}

impl Sink {
    /// Blocks.
    pub fn write(mut self, mut archive: impl Read) -> Result<Self> {
        match &mut self {
            Self::File { draft, key, .. } => {
                key.encrypt(draft.as_file(), |output| io::copy(&mut archive, output).map(drop))?;
                draft.as_file().sync_all()?;
            }
            Self::Stream { file, key, bytes, .. } => key.encrypt(file, |output| {
                io::copy(&mut archive, output).map(|count| *bytes = count)
            })?,
            Self::Bucket(upload) => upload.write(archive)?,
        }
        Ok(self)
    }

    /// Returns where it is, and the bytes that were written.
    pub async fn commit(self, is_complete: bool) -> Result<(String, u64)> {
        match self {
            Self::File { draft, mut path, .. } => {
                // The earlier one may have what this lacks.
                if !is_complete && path.exists() {
                    path.add_extension("incomplete");
                }
                let bytes = draft.persist(&path)?.metadata()?.len();
                path.parent()
                    .map(File::open)
                    .transpose()?
                    .map(|folder| folder.sync_all())
                    .transpose()?;
                Ok((path.display().to_string(), bytes))
            }
            Self::Stream { name, bytes, .. } => Ok((name, bytes)),
            Self::Bucket(upload) => upload.commit().await,
        }
    }
}
