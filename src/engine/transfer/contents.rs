//! What an archive's blobs are, in order. This is a stored format, so a new field needs a default.
//!
//! 1. [`Contents`], as JSON.
//! 2. Each file of each program.
//! 3. Each image, as a tar.
//! 4. Each volume, as a tar.
//! 5. For each saved state: its [`State`] and its [`StateEnvs`], as JSON; its files, as the stream
//!    of `file_changes`; and each file of its memory.
//!
//! A blob that could not be read ends early.

use serde::{Deserialize, Serialize};

use crate::runtime::programs::ProgramKind;
use crate::store::{Checkpoint, Record, SandboxConfig, SnapshotRecord, Token, VolumeRecord};
use crate::wire::Envs;

/// In an export, and in a backup.
pub const MAX_JSON_BYTES: [u64; 2] = [4 << 20, 256 << 20];

/// What a state's files may take beyond its disk. On the overlay, sparse ones come in full.
const MAX_EXTRA_FILES_MB: u64 = 64 << 10;

pub fn max_files_bytes(config: &SandboxConfig) -> u64 {
    config.disk_mb.saturating_add(MAX_EXTRA_FILES_MB).saturating_mul(1 << 20)
}

#[derive(Default, Serialize, Deserialize)]
pub struct StateEnvs {
    pub all: Envs,
    /// The names of those that the host's operator had set, and not the user.
    pub operators: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Contents {
    pub arch: String,
    pub is_backup: bool,
    pub programs: Vec<Program>,
    pub images: Vec<ImageEntry>,
    pub tokens: Vec<Token>,
    pub states: usize,
    #[serde(default)]
    pub volumes: Vec<VolumeRecord>,
}

#[derive(Serialize, Deserialize)]
pub struct Program {
    pub kind: ProgramKind,
    /// What the records call it.
    pub digest: String,
    pub hash: String,
    pub files: Vec<String>,
}

/// One layer. It comes after the one below it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageEntry {
    pub digest: String,
    pub parent: Option<String>,
    /// It is only below others, and no image by itself.
    pub is_lower: bool,
    pub is_config: bool,
    /// The shared ones.
    pub names: Vec<String>,
    /// Each after its owner.
    pub own_names: Vec<(String, String)>,
}

/// A checkpoint, and all that have it.
#[derive(Serialize, Deserialize)]
pub struct State {
    pub config: SandboxConfig,
    pub checkpoint: Checkpoint,
    /// The names of runsc's files.
    pub memory: Vec<String>,
    pub sandboxes: Vec<Record>,
    pub snapshots: Vec<SnapshotRecord>,
}

impl State {
    /// How many blobs follow its own.
    pub fn blobs(&self) -> u64 {
        2 + self.memory.len() as u64
    }

    pub fn ids(&self) -> Vec<&str> {
        let sandboxes = self.sandboxes.iter().map(|record| &*record.id);
        sandboxes.chain(self.snapshots.iter().map(|record| &*record.id)).collect()
    }
}
