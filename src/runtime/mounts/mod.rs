//! Puts host folders and volumes where a guest can reach them.
//!
//! Every instance has one mount of empty, numbered folders: the slots. A helper process enters the
//! gofer's mount namespace, and mounts a folder on a slot. The guest agent then binds the slot to
//! the path that the user asked for. So the OCI spec never differs, and a sandbox from the pool or
//! a copy of a snapshot can be given mounts.
//!
//! | File | Job |
//! |---|---|
//! | `helper` | The helper process |
//! | `host_user` | Acting with a host user's rights, and giving the guest no more |
//! | `protection` | Keeping what would run code on the host read-only |
//! | `held` | Finding the files that a checkpoint will open again |
//! | `placeholders` | Standing in for those that have gone |
//! | `cleanup` | Mending set-ID bits and owners when an instance has ended |

mod cleanup;
mod held;
mod helper;
mod host_user;
mod placeholders;
mod protection;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::mount::{MsFlags, mount};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::paths::InstancePaths;
use super::{CheckpointFiles, CreatedContainer, Instance, Runtime, blocking};
use crate::wire::MAX_MOUNTS;
use cleanup::FileTime;
use held::Held;

pub use helper::run as helper;
pub use protection::Search;

/// A folder on a network file system that has gone can hang whoever touches it.
const HELPER_TIMEOUT: Duration = Duration::from_secs(20);
/// The cleanup of a large folder goes on after this, with nobody waiting for it.
const CLEANUP_WAIT: Duration = Duration::from_secs(2);

/// What goes on one slot.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attachment {
    pub source: Source,
    pub read_only: bool,
    /// The paths in it that are read-only even so.
    pub protected: Vec<PathBuf>,
    /// The same, unless a checkpoint has them open. Those are left to `keep_protected`.
    pub protected_later: Vec<PathBuf>,
    /// Whether protected names that have appeared at its top are added to the latter.
    pub protects_new_names: bool,
}

/// What has become of one slot.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    /// Why it has a stand-in.
    pub failure: Option<String>,
    /// The protected names that are new at its top.
    pub appeared: Vec<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Source {
    Host(HostFolder),
    /// A volume that is a folder of the daemon's.
    Folder(PathBuf),
    /// A volume in the disk pool.
    Subvolume {
        device: String,
        name: String,
    },
    /// An empty folder that takes no data, with the reason for that.
    StandIn(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct HostFolder {
    /// With no link in it.
    pub path: PathBuf,
    /// Whose rights the guest gets there. For root, those of the folder's owner.
    pub uid: u32,
    /// The guest's user and group that stand for the host's.
    pub guest_ids: (u32, u32),
}

#[derive(Serialize, Deserialize)]
enum Request {
    /// Answered by a `Search`.
    Inspect {
        folder: HostFolder,
        read_only: bool,
        protect: bool,
    },
    /// Answered by each slot's `Outcome`.
    Attach {
        pids: Pids,
        slots: Vec<(Attachment, Vec<Held>)>,
    },
    Protect {
        pids: Pids,
        slots: Vec<Vec<PathBuf>>,
    },
    CleanUp {
        folders: Vec<HostFolder>,
        since: FileTime,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Pids {
    sentry: i32,
    gofer: i32,
}

impl Pids {
    fn of(paths: &InstancePaths) -> Result<Self> {
        let gofer = paths.gofer().context("gVisor has no gofer")?;
        Ok(Self { sentry: paths.sentry()?.as_raw(), gofer: gofer.as_raw() })
    }
}

/// The helper of an attachment. Until it is finished, files that have gone have placeholders.
pub struct Attached {
    outcomes: Vec<Outcome>,
    helper: UnixStream,
}

impl Attached {
    /// Call this once the guest has been restored.
    pub async fn finish(self) -> Vec<Outcome> {
        let Self { outcomes, mut helper } = self;
        let wait = move || {
            helper.shutdown(Shutdown::Write)?;
            Ok(helper.read_to_end(&mut Vec::new())?)
        };
        let _only_tidying = blocking(wait).await;
        outcomes
    }
}

impl Runtime {
    /// Checks that the folder can be mounted, and returns the paths to `protect` in it.
    pub async fn inspect_folder(
        &self,
        folder: HostFolder,
        read_only: bool,
        protect: bool,
    ) -> Result<Search> {
        let own = [&self.settings.state, &self.settings.run_dir];
        let overlaps = |own: &PathBuf| {
            own.starts_with(&folder.path) || folder.path.starts_with(own.parent().unwrap_or(own))
        };
        anyhow::ensure!(
            !own.into_iter().any(overlaps),
            "it has cryobox's own files in it; choose a folder below or beside it"
        );
        Ok(self.ask_helper(Request::Inspect { folder, read_only, protect }).await?.0)
    }

    /// For a guest that is about to be restored from `checkpoint`, which is unpacked.
    pub async fn attach_for_restore(
        &self,
        container: &CreatedContainer,
        attachments: Vec<Attachment>,
        checkpoint: &CheckpointFiles,
    ) -> Result<Attached> {
        let state = checkpoint.files.path.join(held::STATE_FILE);
        let held = blocking(move || held::read(&state)).await.unwrap_or_else(|error| {
            tracing::warn!("cannot tell which mounted files a checkpoint has open: {error:#}");
            Vec::new()
        });
        self.attach_to(&self.paths(container.name()), attachments, held).await
    }

    /// For a guest that has no mounts yet.
    pub async fn attach(
        &self,
        instance: &Instance,
        attachments: Vec<Attachment>,
    ) -> Result<Attached> {
        self.attach_to(&instance.runsc.paths, attachments, Vec::new()).await
    }

    /// Protects these paths of each slot again whenever the host has replaced one, which takes the
    /// mount off it. Runs for as long as the instance does.
    pub async fn keep_protected(&self, instance: &str, slots: Vec<Vec<PathBuf>>) -> Result<()> {
        let pids = Pids::of(&self.paths(instance))?;
        let table = File::open(format!("/proc/{}/mountinfo", pids.gofer))?;
        // SAFETY: the `File` alone owns the descriptor, and keeps it open.
        let table = unsafe { AsyncFd::register_with_interest(table, Interest::PRIORITY) }?;
        loop {
            self.ask_helper::<()>(Request::Protect { pids, slots: slots.clone() }).await?;
            table.ready(Interest::PRIORITY).await?.clear_ready();
        }
    }

    /// For an instance whose processes have ended. A failure must not keep it from being removed.
    pub(super) async fn clean_up_mounts(&self, paths: &InstancePaths) {
        let Ok(list) = File::open(paths.writable_mounts()) else { return };
        let clean_up = async {
            let meta = list.metadata()?;
            let (folders, since) =
                (serde_json::from_reader(BufReader::new(list))?, (meta.mtime(), meta.mtime_nsec()));
            self.ask_helper::<()>(Request::CleanUp { folders, since }).await
        };
        if let Ok(Err(error)) = tokio::time::timeout(CLEANUP_WAIT, clean_up).await {
            tracing::warn!(instance = paths.name, "cannot clean up a mount: {error:#}");
        }
    }

    /// The folder on which each instance gets its slots.
    pub(super) fn slots_folder(&self) -> PathBuf {
        self.settings.state.join(super::SLOTS)
    }

    async fn attach_to(
        &self,
        paths: &InstancePaths,
        attachments: Vec<Attachment>,
        held: Vec<Held>,
    ) -> Result<Attached> {
        let pids = Pids::of(paths)?;
        list_writable(paths, &attachments).context("recording the sandbox's mounts")?;
        let in_slot = |slot: usize| held.iter().filter_map(move |it| it.below(&slot.to_string()));
        let slots = attachments.into_iter().enumerate();
        let slots = slots.map(|(slot, attachment)| (attachment, in_slot(slot).collect())).collect();
        let asked = self.ask_helper(Request::Attach { pids, slots }).await;
        let (outcomes, helper) = asked.context("attaching the sandbox's mounts")?;
        Ok(Attached { outcomes, helper })
    }

    async fn ask_helper<T: DeserializeOwned + Send + 'static>(
        &self,
        request: Request,
    ) -> Result<(T, UnixStream)> {
        let is_service = self.settings.is_service;
        blocking(move || {
            let (mut ours, theirs) = UnixStream::pair()?;
            let mut command = Command::new("/proc/self/exe");
            command.arg0("cryobox").arg("mount").args(is_service.then_some("--as-service"));
            command.env_clear().stdin(OwnedFd::from(theirs.try_clone()?));
            // The daemon's reaper waits for it.
            drop(command.stdout(OwnedFd::from(theirs)).stderr(Stdio::null()).spawn()?);
            drop(command);
            ours.set_read_timeout(Some(HELPER_TIMEOUT))?;
            writeln!(ours, "{}", serde_json::to_string(&request)?)?;
            let mut line = String::new();
            BufReader::new(&ours)
                .read_line(&mut line)
                .context("the file system does not answer")?;
            let answer: Result<T, String> =
                serde_json::from_str(&line).context("its helper died")?;
            Ok((answer.map_err(|cause| anyhow!(cause))?, ours))
        })
        .await
    }
}

/// For whichever daemon destroys the instance. The file's time tells when the guest got them.
fn list_writable(paths: &InstancePaths, attachments: &[Attachment]) -> Result<()> {
    let writable = attachments.iter().filter_map(|it| match &it.source {
        Source::Host(folder) if !it.read_only => Some(folder),
        _ => None,
    });
    let writable: Vec<_> = writable.collect();
    if !writable.is_empty() {
        fs::write(paths.writable_mounts(), serde_json::to_vec(&writable)?)?;
    }
    Ok(())
}

/// Covers `folder` with the slots. The caller has a mount namespace of its own.
pub(super) fn make_slots(folder: &Path) -> Result<()> {
    let none = None::<&str>;
    mount(Some("slots"), folder, Some("tmpfs"), MsFlags::empty(), Some("mode=755"))?;
    (0..MAX_MOUNTS).try_for_each(|slot| fs::create_dir(folder.join(slot.to_string())))?;
    Ok(mount(none, folder, none, MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, none)?)
}
