//! The operator's ceilings, and the fixed limits on what a caller may send.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::engine::ids::IdKind;
use crate::engine::{Code, Error, Result, host_cpus};
use crate::runtime::{MemoryInfo, Resources};
use crate::wire::{Envs, Identity, Remedy};

/// The smallest sandbox.
pub const MIN_RESOURCES: Resources = Resources { cpus: 0.1, memory_mb: 128, disk_mb: 16 };
const MAX_NAME_BYTES: usize = 128;
const MAX_PATH_BYTES: usize = 4096;
const MAX_TEXT_BYTES: usize = 8 << 20;
const MAX_METADATA_BYTES: usize = 16 << 10;
const MAX_ENV_BYTES: usize = 100 << 10;
const MAX_ENVS_BYTES: usize = 512 << 10;

/// The `[limits]` table of the configuration.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// For each owner.
    pub max_sandboxes: usize,
    pub max_snapshots: usize,
    /// In seconds.
    pub max_alive_time: f64,
    /// A sandbox or a snapshot that has no lifetime of its own ends when unused for this long.
    pub max_idle_time: Option<f64>,
    /// For one sandbox. The host's own size is always a ceiling too.
    pub cpus: Option<f64>,
    pub memory_mb: Option<u64>,
    pub disk_mb: u64,
    /// An owner whose sandboxes use this much cannot start another.
    pub owner_memory_mb: Option<u64>,
    /// The same for their disks, together with the owner's checkpoints and downloads.
    pub owner_disk_mb: Option<u64>,
    /// The unpacked size of one image.
    pub image_mb: u64,
    /// The size of one download.
    pub download_mb: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_sandboxes: 10_000,
            max_snapshots: 10_000,
            max_alive_time: 3650.0 * 86_400.0,
            max_idle_time: None,
            cpus: None,
            memory_mb: None,
            disk_mb: 1 << 20,
            owner_memory_mb: None,
            owner_disk_mb: None,
            image_mb: 32 << 10,
            download_mb: 10 << 10,
        }
    }
}

impl Limits {
    /// The most that one sandbox may have.
    pub(in crate::engine) fn largest(&self) -> Result<Resources> {
        let ceilings = self.memory_mb.into_iter().chain(self.owner_memory_mb);
        Ok(Resources {
            cpus: self.cpus.unwrap_or(f64::MAX).min(host_cpus() as f64),
            memory_mb: ceilings.fold(MemoryInfo::of_host()?.total_mb, u64::min),
            disk_mb: self.disk_mb.min(self.owner_disk_mb.unwrap_or(u64::MAX)),
        })
    }
}

/// A limit below what is in use would have something killed at once.
pub fn check_fits(memory_mb: u64, used_bytes: u64) -> Result<()> {
    let used_mb = used_bytes.div_ceil(1 << 20);
    if memory_mb < used_mb {
        return Err(Code::Conflict.because(format!(
            "memory_mb is {memory_mb}, and the sandbox's state takes {used_mb} MiB; ask for more, \
             or free some memory first"
        )));
    }
    Ok(())
}

pub fn at_most<T: PartialOrd + std::fmt::Display>(what: &str, asked: T, ceiling: T) -> Result<T> {
    if asked <= ceiling {
        return Ok(asked);
    }
    Err(Code::LimitExceeded.because(format!(
        "{what} is {asked}, and this host allows at most {ceiling}; ask for less"
    )))
}

/// Code, a command line or stdin.
pub fn check_text(what: &str, text: &str) -> Result<()> {
    match text.len() {
        ..=MAX_TEXT_BYTES => Ok(()),
        size => Err(too_large(what, size, MAX_TEXT_BYTES).with(Remedy::UploadAsFile)),
    }
}

pub fn check_path(what: &str, path: &str) -> Result<()> {
    check_size(what, path.len(), MAX_PATH_BYTES, "use a shorter path")?;
    check_no_nul(what, path)
}

/// `present`, with what a caller has `asked` for. Root needs no name, so any guest agent serves it.
pub fn with_identity(present: Identity, asked: Identity) -> Result<Identity> {
    let [user, workdir] = [asked.user, asked.workdir].map(|it| it.filter(|it| !it.is_empty()));
    user.iter()
        .try_for_each(|user| check_size("user", user.len(), MAX_NAME_BYTES, "correct it"))?;
    workdir.iter().try_for_each(|path| check_path("workdir", path))?;
    let user = user.or(present.user).filter(|user| !["root", "0"].contains(&&**user));
    Ok(Identity { user, workdir: workdir.or(present.workdir) })
}

pub fn check_no_nul(what: &str, text: &str) -> Result<()> {
    if text.contains('\0') {
        return Err(Code::InvalidArgument.because(format!(
            "{what} holds a NUL character, which Linux cannot pass on; remove it"
        )));
    }
    Ok(())
}

pub fn check_name(kind: IdKind, name: &str) -> Result<()> {
    let what = match kind {
        IdKind::Sandbox => "sandbox_name",
        IdKind::Snapshot => "name",
    };
    check_size(what, name.len(), MAX_NAME_BYTES, "use a shorter name")?;
    if name.contains(char::is_control) || kind.has_id(name) {
        return Err(Code::InvalidArgument.because(format!(
            "{what} {name:?} holds a control character or looks like an id; choose another"
        )));
    }
    Ok(())
}

pub fn check_metadata(metadata: &BTreeMap<String, String>) -> Result<()> {
    check_size("metadata", map_size(metadata), MAX_METADATA_BYTES, "keep large data in a file")
}

/// Values may be secrets, so no error shows one.
pub fn check_envs(envs: &Envs) -> Result<()> {
    let remedy = "pass large values in a file";
    check_size("envs", map_size(envs), MAX_ENVS_BYTES, remedy)?;
    for (name, value) in envs {
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
        if name.is_empty()
            || name.starts_with(|c: char| c.is_ascii_digit())
            || !name.chars().all(is_word)
        {
            let shown: String =
                name.split('=').next().unwrap_or_default().chars().take(64).collect();
            return Err(Code::InvalidArgument.because(format!(
                "envs has a key that starts {shown:?} and is not a variable name; use letters, \
                 digits and _, not starting with a digit"
            )));
        }
        let what = format!("envs.{name:.64}");
        check_size(&what, name.len() + value.len(), MAX_ENV_BYTES, remedy)?;
        check_no_nul(&what, value)?;
    }
    Ok(())
}

fn map_size(map: &BTreeMap<String, String>) -> usize {
    map.iter().map(|(key, value)| key.len() + value.len() + 2).sum()
}

fn check_size(what: &str, size: usize, limit: usize, advice: &str) -> Result<()> {
    if size > limit {
        let Error { code, message, .. } = too_large(what, size, limit);
        return Err(code.because(format!("{message}; {advice}")));
    }
    Ok(())
}

fn too_large(what: &str, size: usize, limit: usize) -> Error {
    Code::LimitExceeded.because(format!("{what} has {size} bytes, and the limit is {limit}"))
}
