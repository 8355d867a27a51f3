//! What has changed in a folder that was uploaded, on its way back to the host.
//!
//! The guest agent keeps the version of each file as the host had it: the baseline. A download of
//! changes is a list of [`Change`]s as lines of JSON, each followed by its new content, and then
//! `null`. The host changes a file only if it still has the baseline's version, which a guest
//! cannot name without knowing the file.
//!
//! Each host folder that changes were applied to has a baseline of its own for those files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::util::folder::Found;

/// By path from the folder. None stands for a file that is gone.
pub type Baseline = Vec<(OsString, Option<Version>)>;

/// What an `apply` has left in one host folder.
#[derive(Serialize, Deserialize)]
pub struct Applied {
    /// Stands for the folder, and tells a guest nothing of it.
    pub destination: String,
    pub baseline: Baseline,
}

/// One file's version in each destination that has had it applied.
pub type AppliedVersions = BTreeMap<String, Option<Version>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub kind: Kind,
    /// Of a file's content, or a link's target.
    pub hash: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    File,
    Executable,
    Link,
}

#[derive(Serialize, Deserialize)]
pub struct Change {
    pub path: OsString,
    /// As it was uploaded.
    pub base: Option<Version>,
    #[serde(default)]
    pub applied: AppliedVersions,
    /// With the size of its content.
    pub new: Option<(Kind, u64)>,
}

/// git's own files are never brought back, since git obeys them.
pub fn is_in_git(path: &Path) -> bool {
    path.iter().any(|name| name.eq_ignore_ascii_case(".git"))
}

impl Kind {
    pub fn of_file(mode: u32) -> Self {
        if mode & 0o100 == 0 { Self::File } else { Self::Executable }
    }
}

impl Version {
    pub fn new(kind: Kind, content: impl Read) -> io::Result<Self> {
        let hash = blake3::Hasher::new().update_reader(content)?.finalize();
        Ok(Self { kind, hash: hash.to_string() })
    }

    pub fn of_link(target: impl AsRef<Path>) -> Self {
        let hash = blake3::hash(target.as_ref().as_os_str().as_encoded_bytes());
        Self { kind: Kind::Link, hash: hash.to_string() }
    }

    /// None for anything but a file or a link.
    pub fn of(found: &Found) -> io::Result<Option<Self>> {
        let mode = std::os::unix::fs::MetadataExt::mode(&found.meta);
        Ok(match found.meta.file_type() {
            kind if kind.is_file() => Some(Self::new(Kind::of_file(mode), found.open()?)?),
            kind if kind.is_symlink() => Some(Self::of_link(found.link_target()?)),
            _ => None,
        })
    }
}

/// Hashes a file as it is read.
pub struct Hashing<R>(R, blake3::Hasher);

impl<R: Read> Hashing<R> {
    pub fn new(content: R) -> Self {
        Self(content, blake3::Hasher::new())
    }

    pub fn version(&self, mode: u32) -> Version {
        Version { kind: Kind::of_file(mode), hash: self.1.finalize().to_string() }
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.update(&buffer[..count]);
        Ok(count)
    }
}
