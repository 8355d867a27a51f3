//! A checkpoint's files: what runsc wrote, and the spec that the instance had. With host storage,
//! the sandbox's own files are in a subvolume of the same name.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use twox_hash::XxHash3_128;

use super::programs::is_plain_name;
use super::{Resources, RuntimeBinaries, Usage, spec};
use crate::artifacts::{self, ArtifactRef};

const MAX_SPEC_BYTES: u64 = 1 << 20;

pub const SPEC: &str = "config.json";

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
pub struct Damaged(pub(super) String);

impl Unsealed {
    /// Completes what runsc wrote.
    pub(super) fn new(files: ArtifactRef, spec: &Path, usage: Usage) -> io::Result<Self> {
        fs::copy(spec, files.path.join(SPEC))?;
        Ok(Self { files, usage })
    }

    /// An empty one, to be filled from an archive.
    pub fn incoming(files: ArtifactRef, memory_bytes: u64, disk_bytes: u64) -> io::Result<Self> {
        fs::create_dir(&files.path)?;
        Ok(Self { files, usage: Usage { memory_bytes, disk_bytes, cpu_seconds: 0.0 } })
    }

    /// `name` is from an archive, and so may be anything. Returns the file's size.
    pub fn add(&self, name: &str, mut content: impl Read) -> io::Result<u64> {
        if !is_plain_name(name) {
            return Err(crate::chunks::damaged("a checkpoint's file has a bad name"));
        }
        io::copy(&mut content, &mut File::create_new(self.files.path.join(name))?)
    }

    /// Fails if its spec would have runsc do anything on the host that ours does not.
    pub fn check_spec(&self, binaries: &RuntimeBinaries, resources: Resources) -> Result<()> {
        let file = File::open(self.files.path.join(SPEC))?.take(MAX_SPEC_BYTES);
        spec::check_foreign(serde_json::from_reader(io::BufReader::new(file))?, binaries, resources)
    }

    /// Hashes it, and waits until it is safely on the disk.
    pub fn seal(self) -> Result<CheckpointFiles> {
        let hashed = self.hash()?;
        artifacts::sync(&hashed.files.path)?;
        Ok(hashed)
    }

    pub(super) fn hash(self) -> Result<CheckpointFiles> {
        let Self { files, usage: Usage { memory_bytes, disk_bytes, .. } } = self;
        let (size, hash) = (size_of(&files.path)?, hash_files(parts(&files.path)?)?);
        Ok(CheckpointFiles { files, hash, size, memory_bytes, disk_bytes, files_only: false })
    }
}

impl CheckpointFiles {
    pub(super) fn of_files(files: ArtifactRef, disk_bytes: u64) -> Self {
        Self { files, hash: String::new(), size: 0, memory_bytes: 0, disk_bytes, files_only: true }
    }

    /// Checks its folder. btrfs has checksums of its own for a subvolume.
    pub fn verify(&self) -> Result<()> {
        if self.files_only { Ok(()) } else { verify(&self.files.path, &self.hash) }
    }
}

/// The error is [`Damaged`] unless another try could do better.
pub(super) fn verify(folder: &Path, expected: &str) -> Result<()> {
    match parts(folder).and_then(hash_files) {
        Ok(hash) if hash == expected => Ok(()),
        Ok(_) => Err(Damaged(format!("the files in {folder:?} have changed")).into()),
        Err(error) if crate::chunks::is_lost(&error) => {
            Err(Damaged(format!("cannot read {folder:?}: {error}")).into())
        }
        Err(error) => Err(anyhow::Error::from(error).context("reading the checkpoint")),
    }
}

fn size_of(folder: &Path) -> io::Result<u64> {
    parts(folder)?.iter().map(|part| Ok(part.metadata()?.len())).sum()
}

/// In order of name.
pub fn parts(folder: &Path) -> io::Result<Vec<PathBuf>> {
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
