//! The programs that a sandbox runs on: runsc and the guest agent.
//!
//! A checkpoint restores only under the very files that it was made with. So each is copied into a
//! folder named by its content, and old checkpoints still restore after the original is upgraded.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::runsc::{self, RunscInfo};
use super::{Runtime, Storage, agent, blocking, checkpoint, is_root};
use crate::artifacts::{ArtifactRef, ArtifactStore};

pub const RUNSC: &str = "runsc";
/// Newer versions of runsc keep parts of themselves in this folder, beside the program.
pub const RUNSC_SIDECARS: &str = "gvisor-bin";

#[derive(Clone)]
pub struct RuntimeBinaries {
    pub runsc: ArtifactRef,
    pub agent: ArtifactRef,
    pub options: RunscOptions,
}

/// How runsc is run, which stays the same for all of a sandbox's life.
#[derive(Clone, Copy, PartialEq)]
pub struct RunscOptions {
    pub directfs: bool,
    /// runsc itself caps the disk, at the size that the sandbox was created with.
    pub sized_overlay: bool,
    /// The sandbox's files are in the disk pool, and not in gVisor's overlay.
    pub host_storage: bool,
    /// The sandbox has a network link: the guest gets the interfaces that are put in its network
    /// namespace before it starts.
    pub linked: bool,
}

impl RuntimeBinaries {
    pub(super) fn runsc_program(&self) -> PathBuf {
        let copy = self.runsc.path.join(RUNSC);
        fs::read_link(&copy).unwrap_or(copy)
    }
}

/// What this host gives new sandboxes.
pub struct Host {
    pub binaries: RuntimeBinaries,
    /// Where the runsc in `binaries` was copied from.
    pub runsc_path: PathBuf,
    pub runsc_version: String,
    pub storage: Storage,
    /// Whether set-user-ID programs, such as sudo, work in its guests.
    pub has_setuid: bool,
}

impl Host {
    pub(super) async fn detect(runtime: &Arc<Runtime>) -> Result<Self> {
        let RunscInfo { path: runsc_path, version: runsc_version, sizes_overlays, version_flags } =
            runsc::find(runtime.settings.runsc.as_deref(), &runtime.reaper).await?;
        let (runscs, agents) = (runtime.runscs.clone(), runtime.agents.clone());
        let original = runsc_path.clone();
        let runsc = blocking(move || {
            install_runsc(&runscs, &original)
                .with_context(|| format!("copying {original:?} into {:?}", runscs.path()))
        });
        let agent = blocking(move || agent::install(&agents));
        let (directfs, sized_overlay) = (runtime.settings.directfs, sizes_overlays && !is_root());
        let options = RunscOptions { directfs, sized_overlay, host_storage: false, linked: false };
        let mut binaries = RuntimeBinaries { runsc: runsc.await?, agent: agent.await?, options };
        let has_setuid = runsc::has_setuid(&version_flags);
        runtime.version_flags.insert(&binaries, version_flags);
        runtime.prepare().await?;
        let storage = Storage::choose(runtime, &binaries).await?;
        binaries.options.host_storage = storage == Storage::Host;
        Ok(Self { binaries, runsc_path, runsc_version, storage, has_setuid })
    }
}

pub fn install_runsc(store: &ArtifactStore, original: &Path) -> io::Result<ArtifactRef> {
    let mut start = [0; 2];
    File::open(original)?.read_exact(&mut start)?;
    // A wrapper script is linked to. A copy would not preserve the runsc that it calls, and might
    // not find it.
    if start == *b"#!" {
        let name = checkpoint::hash_of(original.as_os_str().as_encoded_bytes());
        return store.install(&name, |to| std::os::unix::fs::symlink(original, to.join(RUNSC)));
    }
    let program = original.canonicalize()?;
    let sidecars =
        fs::read_dir(program.with_file_name(RUNSC_SIDECARS)).into_iter().flatten().flatten();
    let mut files: Vec<(PathBuf, PathBuf)> = sidecars
        .map(|entry| (Path::new(RUNSC_SIDECARS).join(entry.file_name()), entry.path()))
        .filter(|(_, path)| path.is_file())
        .chain([(RUNSC.into(), program)])
        .collect();
    files.sort();
    let name = checkpoint::hash_files(files.iter().map(|(_, path)| path))?;
    store.install(&name, |to| {
        fs::create_dir(to.join(RUNSC_SIDECARS))?;
        files.iter().try_for_each(|(name, path)| fs::copy(path, to.join(name)).map(drop))
    })
}
