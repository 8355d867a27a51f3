//! What is stored of sandboxes and snapshots. A field that is added needs a default.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::wire::{Identity, InjectedHeader, LiveJob, NetworkMode};

/// What is known of a sandbox, live or ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub owner: String,
    pub name: Option<String>,
    pub metadata: BTreeMap<String, String>,
    #[serde(flatten)]
    pub config: SandboxConfig,
    pub created_at: Timestamp,
    /// Without one, the sandbox lasts until it is killed.
    pub deadline: Option<Timestamp>,
    pub last_used: Timestamp,
    pub ending: Option<Ending>,
    /// The gVisor instance that has the sandbox's latest state. Without one, the checkpoint has.
    #[serde(default)]
    pub instance: Option<String>,
    #[serde(default)]
    pub checkpoint: Option<Checkpoint>,
    /// Set until the sandbox has a checkpoint of its own. Until then, a crash takes it back to its
    /// snapshot, or else its image.
    #[serde(default)]
    pub initial: Option<Initial>,
    /// Its jobs were running when the daemon stopped, so the next daemon wakes it.
    #[serde(default, rename = "at_work")]
    pub wake_on_start: bool,
    /// The last rollback, until a tool's result has reported it.
    #[serde(default, rename = "setback")]
    pub rollback: Option<Rollback>,
    /// The same, until a CLI command has reported it.
    #[serde(default, rename = "setback_for_terminal")]
    pub rollback_for_terminal: Option<Rollback>,
    /// When the host's disk lost some of its writes. Also set until a result has reported it.
    #[serde(default)]
    pub damaged_at: Option<Timestamp>,
    /// Maps each exposed port in the sandbox to its port on the host.
    #[serde(default)]
    pub ports: BTreeMap<u16, u16>,
    /// The CPU time of its earlier instances.
    #[serde(default)]
    pub cpu_seconds: f64,
    #[serde(default)]
    pub expiry: Expiry,
    /// Set while it is suspended.
    #[serde(default)]
    pub suspension: Option<Suspension>,
    /// What the caller called its image or its snapshot, if that has a name of its own.
    #[serde(default)]
    pub template: Option<String>,
    /// The id of the snapshot that it is a copy of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_snapshot: Option<String>,
    /// Present while a cluster's database has the sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holding: Option<Holding>,
}

/// A host's claim to one of a cluster's sandboxes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holding {
    /// The host's name.
    pub host: String,
    pub epoch: i64,
    /// Names what another host would go on from, and says when that was saved.
    pub uploaded_state: Option<String>,
    pub uploaded_at: Option<Timestamp>,
}

/// What a sandbox's deadline means. By default, it ends then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Expiry {
    pub suspends: Option<Suspension>,
    /// Callers who would otherwise be told that it is suspended wake it.
    pub resumes_by_itself: bool,
    /// How long it then runs until it is suspended again.
    pub lifetime_seconds: Option<u32>,
    /// How long it is kept while suspended, if not for good.
    pub retention_seconds: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Suspension {
    WithMemory,
    /// Whoever resumes it on purpose restarts it.
    FilesOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Initial {
    /// It was given variables, which are in a file of their own.
    pub has_envs: bool,
}

/// What a sandbox runs on, which a snapshot's copies inherit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SandboxConfig {
    pub image: String,
    pub image_digest: String,
    /// The size of the image, if it is not shared and so counts in the owner's budget.
    #[serde(default)]
    pub imported_image_bytes: u64,
    pub agent_digest: String,
    #[serde(default)]
    pub runsc: RunscRecord,
    pub languages: Vec<String>,
    pub cpus: f64,
    pub memory_mb: u64,
    pub disk_mb: u64,
    pub network: NetworkMode,
    #[serde(default)]
    pub allow_hosts: Vec<String>,
    #[serde(default)]
    pub deny_hosts: Vec<String>,
    /// Whether it has a network link. This is fixed at creation, and without one it has no network.
    #[serde(default)]
    pub linked: bool,
    /// What its calls have, unless they name a user.
    #[serde(default)]
    pub identity: Identity,
    /// The paths of the operator's files that it was given, which stay out of any image of it.
    #[serde(default)]
    pub provisioned: Vec<String>,
    /// Each one's place in the list is its slot.
    #[serde(default)]
    pub mounts: Vec<Mount>,
    /// The names of its owner's secrets that it may use.
    #[serde(default)]
    pub secrets: Vec<String>,
    #[serde(default)]
    pub injected_headers: Vec<InjectedHeader>,
    /// Anyone who has the URL of one of its ports may use it.
    #[serde(default)]
    pub public_traffic: bool,
    /// The Host header that its previews' servers see, with `${PORT}` for the port.
    #[serde(default)]
    pub request_host: Option<String>,
}

impl SandboxConfig {
    /// Whether it has a folder or a volume of its host's, and so can run on no other.
    pub fn has_mounts(&self) -> bool {
        self.mounts.iter().any(|mount| mount.source != MountSource::Detached)
    }
    /// Whether the gateway ends some of its TLS connections, and so needs its trust.
    pub fn is_intercepted(&self) -> bool {
        !self.secrets.is_empty() || !self.injected_headers.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    /// In the guest.
    pub path: String,
    pub source: MountSource,
    pub read_only: bool,
    /// The paths in a host folder that are read-only even so.
    pub protected: Vec<PathBuf>,
    /// Those that the guest could write to at first, and may still have open.
    #[serde(default)]
    pub protected_later: Vec<PathBuf>,
    /// Whether each wake looks for more to protect.
    #[serde(default)]
    pub protects_new_names: bool,
    /// The guest's user and group that stand for the host's.
    pub guest_ids: (u32, u32),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountSource {
    Host(PathBuf),
    Volume(String),
    /// The sandbox has been imported, and what it had stayed behind.
    Detached,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct VolumeRecord {
    /// The name of its subvolume or folder.
    pub id: String,
    pub owner: String,
    pub name: String,
    pub size_mb: u64,
    pub created_at: Timestamp,
    pub in_pool: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunscRecord {
    pub digest: String,
    pub version: String,
    pub directfs: bool,
    /// runsc caps the disk, whose size can therefore never change.
    #[serde(default)]
    pub sized_overlay: bool,
    /// Its files are in the disk pool, under the name of its instance or its checkpoint.
    #[serde(default)]
    pub host_storage: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub id: String,
    pub at: Timestamp,
    pub size: u64,
    pub hash: String,
    /// What the sandbox used when it was saved, and so needs when it is restored.
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub jobs: Vec<LiveJob>,
    /// It has no memory that can be restored, so a new guest boots on its files.
    #[serde(default)]
    pub files_only: bool,
}

impl Checkpoint {
    /// Files on host storage count in full, although other checkpoints may share them.
    pub fn stored_bytes(&self, config: &SandboxConfig) -> u64 {
        self.size + if config.runsc.host_storage { self.disk_bytes } else { 0 }
    }
}

/// The sandbox has gone back to a checkpoint, and has lost what it did after that. Or else it has
/// kept its files and lost its memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rollback {
    pub to: Timestamp,
    /// When the crash was found.
    #[serde(default)]
    pub at: Option<Timestamp>,
    /// It had no checkpoint of its own.
    #[serde(default)]
    pub to_start: bool,
    pub cause: String,
    /// Present if it has booted on its newest files.
    #[serde(default)]
    pub reboot: Option<Reboot>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reboot {
    /// The id of a snapshot of the checkpoint that it did not go back to.
    pub snapshot: Option<String>,
    /// The host may have lost power, and with it the latest writes.
    pub after_downtime: bool,
}

impl Rollback {
    /// The time that the sandbox's files have gone back to, if they have.
    pub fn files_to(&self) -> Option<Timestamp> {
        self.reboot.is_none().then_some(self.to)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotRecord {
    pub id: String,
    pub owner: String,
    pub name: Option<String>,
    /// The id of the sandbox that it was taken of.
    pub sandbox: String,
    /// The id of the snapshot that that sandbox was a copy of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_snapshot: Option<String>,
    pub created_at: Timestamp,
    /// Without one, it lasts until it is deleted.
    pub expires_at: Option<Timestamp>,
    /// When it was made, or last copied, restored or changed.
    pub last_used: Timestamp,
    #[serde(rename = "machine")]
    pub config: SandboxConfig,
    pub checkpoint: Checkpoint,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub at: Timestamp,
    pub reason: EndReason,
    /// What happened, in words.
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    Killed,
    Expired,
    Crashed,
}

impl EndReason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Killed => "killed",
            Self::Expired => "expired",
            Self::Crashed => "crashed",
        }
    }
}

/// What admits a caller over HTTP.
#[derive(Clone, Serialize, Deserialize)]
pub struct Token {
    pub name: String,
    /// The secret's SHA-256. The secret is random, so no slow hash is needed.
    pub hash: String,
    /// Signs the URLs of its downloads.
    pub key: String,
    pub created_at: Timestamp,
}
