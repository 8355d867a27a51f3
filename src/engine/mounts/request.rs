//! Reads and checks the mounts that a caller asks for.

use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::engine::capacity::limits;
use crate::engine::storage::Artifacts;
use crate::engine::{Code, Engine, Error, Owner, Result, blocking};
use crate::image;
use crate::runtime::mounts::{HostFolder, Search};
use crate::store::{Mount, MountSource, SandboxConfig};
use crate::util::protected::is_protected;
use crate::wire::{AGENT_DIR, Account, MAX_MOUNTS, Note};

const RESERVED: [&str; 4] = ["/dev", "/proc", "/sys", AGENT_DIR];

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    ReadOnly,
    /// But for what would run code on the host.
    ReadWrite,
    Unprotected,
}

/// The most that a caller may do with a host folder.
#[derive(Serialize, Deserialize)]
pub struct Grant {
    /// With no link in it.
    pub path: PathBuf,
    pub access: Access,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NewMount {
    pub path: String,
    pub source: MountSource,
    /// By default, as much as is allowed, up to `ReadWrite`.
    pub access: Option<Access>,
}

impl NewMount {
    /// From `HOST:GUEST`, with an optional `:MODE`. It needs a [`Grant`] before it is used.
    pub fn of_folder(text: &str) -> Result<Self> {
        let (rest, access) = split_access(text);
        let (host, guest) =
            rest.rsplit_once(":/").filter(|(host, _)| !host.is_empty()).ok_or_else(|| {
                Code::InvalidArgument.because(format!(
                    "{:?} is not a mount; write HOST_FOLDER:/PATH, and :ro after it if you like",
                    format!("{text:.200}")
                ))
            })?;
        let url = url::Url::parse(host).ok().and_then(|url| url.to_file_path().ok());
        let source = MountSource::Host(url.unwrap_or(host.into()));
        Ok(Self { path: format!("/{guest}"), source, access })
    }

    /// `volume` is a name, with an optional `:ro`.
    pub fn of_volume(path: String, volume: &str) -> Self {
        let (name, access) = split_access(volume);
        Self { path, source: MountSource::Volume(name.into()), access }
    }

    /// Returns a note if that allows less than the default.
    pub fn limit_to(&mut self, Grant { path, mut access }: Grant) -> Result<Option<Note>> {
        let mut why = "it is shared read-only; the user can allow writing with --share-rw";
        if is_protected(&path) && access == Access::ReadWrite {
            (access, why) = (Access::ReadOnly, "the host's programs obey what is in it");
        }
        if is_protected(&path) && self.access != Some(Access::Unprotected) {
            access = Access::ReadOnly;
        }
        if self.access.is_some_and(|asked| asked > access) {
            let why = if access == Access::ReadWrite { "only `cryobox create` can" } else { why };
            return Err(Code::Forbidden.because(format!("{path:?} cannot be mounted so: {why}")));
        }
        let is_narrowed = self.access.is_none() && access == Access::ReadOnly;
        self.access.get_or_insert(if access == Access::ReadOnly {
            access
        } else {
            Access::ReadWrite
        });
        self.source = MountSource::Host(path);
        Ok(is_narrowed.then(|| format!("{} is read-only: {why}", self.path).into()))
    }
}

fn split_access(text: &str) -> (&str, Option<Access>) {
    match text.trim().rsplit_once(':') {
        Some((rest, "ro")) => (rest, Some(Access::ReadOnly)),
        Some((rest, "rw")) => (rest, Some(Access::ReadWrite)),
        Some((rest, "unprotected")) => (rest, Some(Access::Unprotected)),
        _ => (text.trim(), None),
    }
}

impl Engine {
    /// The config's mounts, and the `asked` ones after them. Makes the volumes that are new.
    pub(in crate::engine) async fn with_mounts(
        &self,
        owner: &Owner,
        (config, artifacts): (&SandboxConfig, &Artifacts),
        asked: &[NewMount],
        notes: &mut Vec<Note>,
    ) -> Result<Vec<Mount>> {
        check_count(asked.len())?;
        let mut mounts = Vec::new();
        for NewMount { path, source, access } in asked {
            let (path, read_only) = (normal_path(path)?, *access == Some(Access::ReadOnly));
            mounts.push(Mount::new(path, source.clone(), read_only));
        }
        merged(config.mounts.clone(), mounts.clone())?;
        for (mount, asked) in mounts.iter_mut().zip(asked) {
            let MountSource::Host(path) = &mount.source else { continue };
            mount.guest_ids = guest_ids(config, artifacts).await?;
            let folder = HostFolder {
                path: path.clone(),
                uid: owner.host_uid(),
                guest_ids: mount.guest_ids,
            };
            let protect = asked.access != Some(Access::Unprotected);
            let inspected = self.runtime.inspect_folder(folder, mount.read_only, protect).await;
            let Search { protected, stopped_at } = inspected.map_err(|error| {
                Code::InvalidArgument.because(format!("{path:?} cannot be mounted: {error:#}"))
            })?;
            (mount.protected, mount.protects_new_names) = (protected, protect && !mount.read_only);
            notes.extend(stopped_at.map(|at| partly_searched(&mount.path, &at)));
        }
        for mount in &mounts {
            if let MountSource::Volume(name) = &mount.source {
                self.volume(owner, name).await?;
            }
        }
        // One that lies inside another must be bound after it.
        mounts.sort_by(|a, b| Path::new(&a.path).cmp(Path::new(&b.path)));
        merged(config.mounts.clone(), mounts)
    }
}

fn partly_searched(mount: &str, stopped_at: &Path) -> Note {
    let note = format!(
        "{mount} has too many files to search for what the host's programs obey, such as .git. From \
         {stopped_at:?} on, and in deeper folders, those stay writable; mount a smaller folder"
    );
    note.into()
}

/// Each keeps its place in the list, which is its slot.
pub fn merged(mut mounts: Vec<Mount>, more: Vec<Mount>) -> Result<Vec<Mount>> {
    let had = mounts.len();
    for mount in more {
        let is_in_place = |it: &&mut Mount| it.path == mount.path;
        match mounts.iter_mut().find(is_in_place) {
            Some(old) if old.source == MountSource::Detached => *old = mount,
            Some(old) if (&old.source, old.read_only) == (&mount.source, mount.read_only) => {}
            Some(_) => {
                let taken =
                    format!("there would be two mounts at {}; choose another path", mount.path);
                return Err(Code::Conflict.because(taken));
            }
            None => mounts.push(mount),
        }
    }
    check_count(mounts.len())?;
    protect_inner_mounts(&mut mounts, had);
    Ok(mounts)
}

/// A guest can also reach a read-only mount's files through a writable mount of a folder around
/// it. It has `had` the first mounts before.
fn protect_inner_mounts(mounts: &mut [Mount], had: usize) {
    let folder = |mount: &Mount| match &mount.source {
        MountSource::Host(folder) => Some(folder.clone()),
        _ => None,
    };
    let read_only: Vec<_> = mounts.iter().filter(|it| it.read_only).filter_map(folder).collect();
    for (slot, mount) in mounts.iter_mut().enumerate().filter(|(_, it)| !it.read_only) {
        let Some(outer) = folder(mount) else { continue };
        for inner in read_only.iter().filter_map(|it| it.strip_prefix(&outer).ok()) {
            if inner != "" && !mount.all_protected().iter().any(|it| it == inner) {
                let list =
                    if slot < had { &mut mount.protected_later } else { &mut mount.protected };
                list.push(inner.into());
            }
        }
    }
}

fn check_count(count: usize) -> Result<()> {
    limits::at_most("the number of mounts and volumes", count, MAX_MOUNTS).map(drop)
}

fn normal_path(given: &str) -> Result<String> {
    limits::check_path("a mount's path", given)?;
    let path: PathBuf = Path::new(given).components().collect();
    let is_plain = path.is_absolute() && !path.components().any(|it| it == Component::ParentDir);
    if !is_plain || path.parent().is_none() || RESERVED.iter().any(|it| path.starts_with(it)) {
        return Err(Code::InvalidArgument.because(format!(
            "nothing can be mounted at {given:?}; give an absolute path, such as /data, outside /dev, \
             /proc and /sys"
        )));
    }
    Ok(path.display().to_string())
}

/// A user whom the image does not have gets root's.
async fn guest_ids(config: &SandboxConfig, artifacts: &Artifacts) -> Result<(u32, u32)> {
    let Some(user) = config.identity.user.clone() else { return Ok((0, 0)) };
    let image = artifacts.image.clone();
    blocking(move || {
        let view = image::view_of(&image).map_err(Error::from)?;
        let account = Account::find(&user, |path| view.read_text(path));
        Ok(account.map_or((0, 0), |it| (it.uid, it.gid)))
    })
    .await
}
