//! A checkpoint's files: what runsc wrote, and the spec that the instance had. With host storage,
//! the sandbox's own files are in a subvolume of the same name.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use twox_hash::XxHash3_128;

use super::Usage;
use crate::artifacts::{self, ArtifactRef};

const SPEC: &str = "config.json";

#[derive(Clone)]
pub struct CheckpointFiles {
    pub files: ArtifactRef,
    pub hash: String,
    pub size: u64,
    /// How much of the sandbox's memory and disk was in use.
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    /// Only its subvolume counts, on which a new guest boots.
    pub files_only: bool,
}

/// A checkpoint that is complete, but has no hash yet and may not be on the disk. It no longer
/// needs its instance.
pub struct Unsealed {
    files: ArtifactRef,
    usage: Usage,
}

/// A checkpoint's files are not what was written. gVisor would not always notice.
#[derive(Debug, thiserror::Error)]
#[error("its checkpoint is damaged ({0})")]
pub struct Damaged(String);

impl Unsealed {
    /// Completes what runsc wrote.
    pub(super) fn new(files: ArtifactRef, spec: &Path, usage: Usage) -> io::Result<Self> {
        fs::copy(spec, files.path.join(SPEC))?;
        Ok(Self { files, usage })
    }

    /// Hashes it, and waits until it is safely on the disk.
    pub fn seal(self) -> Result<CheckpointFiles> {
        let Self { files, usage: Usage { memory_bytes, disk_bytes, .. } } = self;
        let parts = parts(&files.path)?;
        let size = parts.iter().map(|part| Ok(part.metadata()?.len())).sum::<io::Result<_>>()?;
        let hash = hash_files(&parts)?;
        artifacts::sync(&files.path)?;
        Ok(CheckpointFiles { files, hash, size, memory_bytes, disk_bytes, files_only: false })
    }
}

impl CheckpointFiles {
    pub(super) fn of_files(files: ArtifactRef, disk_bytes: u64) -> Self {
        Self { files, hash: String::new(), size: 0, memory_bytes: 0, disk_bytes, files_only: true }
    }

    /// btrfs has checksums of its own for a subvolume.
    pub fn verify(&self) -> Result<(), Damaged> {
        if self.files_only {
            return Ok(());
        }
        match parts(&self.files.path).and_then(hash_files) {
            Ok(hash) if hash == self.hash => Ok(()),
            Ok(_) => Err(Damaged(format!("the files in {:?} have changed", self.files.path))),
            Err(error) => Err(Damaged(format!("cannot read {:?}: {error}", self.files.path))),
        }
    }

    pub(super) fn spec(&self) -> Result<serde_json::Value> {
        Ok(serde_json::from_slice(&fs::read(self.files.path.join(SPEC))?)?)
    }
}

fn parts(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut parts: Vec<_> =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    parts.sort();
    Ok(parts)
}

/// XXH3, which keeps up with memory. It guards against accidents: only we can write these files.
pub fn hash_files(paths: impl IntoIterator<Item: AsRef<Path>>) -> io::Result<String> {
    let (mut hasher, mut buffer) = (XxHash3_128::new(), vec![0; 256 << 10]);
    for path in paths {
        let mut file = File::open(path)?;
        hasher.write(&file.metadata()?.len().to_le_bytes());
        while let count @ 1.. = file.read(&mut buffer)? {
            hasher.write(&buffer[..count]);
        }
    }
    Ok(format!("{:032x}", hasher.finish_128()))
}

pub fn hash_of(bytes: &[u8]) -> String {
    format!("{:032x}", XxHash3_128::oneshot(bytes))
}
