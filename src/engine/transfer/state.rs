//! Makes a checkpoint of this host's from a state in an archive.

use super::contents::{self, MAX_JSON_BYTES, State, StateEnvs};
use super::{Import, failed, unreadable};
use crate::artifacts::ArtifactRef;
use crate::engine::capacity::limits;
use crate::engine::sandbox::boot::{BootSpec, Purpose};
use crate::engine::snapshots::checkpoint::record_of;
use crate::engine::storage::{self, Artifacts};
use crate::engine::{Code, Error, MIN_FREE_MB, MIN_RESOURCES, NetworkRequest, Result};
use crate::image;
use crate::runtime::programs::ProgramKind;
use crate::runtime::{RuntimeBinaries, Unsealed};
use crate::store::{Checkpoint, Mount, MountSource, RunscRecord, SandboxConfig};
use crate::wire::{Envs, Language, MAX_MOUNTS, NetworkMode};

const MAX_MEMORY_FILES: usize = 16;
const SLACK_MB: u64 = 16;

/// A state that is safely on this host's disk.
pub(super) struct Stored {
    pub config: SandboxConfig,
    pub checkpoint: Checkpoint,
    pub artifacts: Artifacts,
}

impl Import<'_> {
    /// It may leave the state's last blobs unread.
    pub(super) fn store_state(&mut self, state: &State) -> Result<Stored> {
        let mut fresh = self.fresh_guest(&state.config)?;
        let roomy_mb = roomy_mb(&state.checkpoint, &fresh.config);
        let files_only = self.options.files_only || state.checkpoint.files_only;
        let StateEnvs { all: mut envs, operators } =
            self.read_envs(files_only || state.config.runsc.host_storage)?;
        if files_only {
            // This host's operator has their own.
            envs.retain(|name, _| !operators.contains(name));
            let most_mb = self.transfer.engine.limits.largest()?.disk_mb;
            // Such a disk keeps the size that it is made with.
            let is_fixed = fresh.config.runsc.sized_overlay;
            fresh.config.disk_mb = if is_fixed { roomy_mb.min(most_mb) } else { roomy_mb };
            let saved = self.read_files(&fresh, envs, false)?;
            if !is_fixed && saved.0.disk_bytes >> 20 < state.config.disk_mb {
                fresh.config.disk_mb = state.config.disk_mb;
            }
            return Ok(stored(fresh, saved));
        }
        let mut theirs = self.their_guest(&state.config, &fresh)?;
        let disk = match theirs.config.runsc.host_storage {
            true => {
                // Today's guest agent knows how to apply the files.
                let mut filler = theirs.clone();
                filler.config.disk_mb = roomy_mb;
                filler.artifacts.binaries.agent = fresh.artifacts.binaries.agent.clone();
                Some(self.read_files(&filler, envs, true).map_err(explain)?)
            }
            false => self.archive.next_blob(0).map(|_| None).map_err(unreadable)?,
        };
        let (checkpoint, files) = self.read_memory(state, &theirs, disk)?;
        (theirs.checkpoint, theirs.artifacts.checkpoint) =
            (Some(checkpoint.clone()), Some(files.clone()));
        self.try_waking(&theirs).map_err(explain)?;
        Ok(stored(theirs, (checkpoint, files)))
    }

    /// `base`, with as much of the sizes and the network policy of `theirs` as this host allows.
    pub(super) fn fit(
        &mut self,
        theirs: &SandboxConfig,
        base: &SandboxConfig,
    ) -> Result<SandboxConfig> {
        let engine = &self.transfer.engine;
        let (most, least) = (engine.limits.largest()?, MIN_RESOURCES);
        let ceiling = if base.linked { engine.network.settings.ceiling } else { NetworkMode::None };
        let network = theirs.network.min(ceiling);
        let allow_hosts = (network == NetworkMode::Allowlist).then(|| match theirs.network {
            NetworkMode::Allowlist => theirs.allow_hosts.clone(),
            _ => engine.network.settings.allow_hosts.iter().map(ToString::to_string).collect(),
        });
        let deny_hosts = Some(theirs.deny_hosts.clone());
        let policy = NetworkRequest { network: Some(network), allow_hosts, deny_hosts }
            .apply(Default::default(), ceiling)?;
        // An export must not name what of its new owner's it would like to have.
        let is_restore = self.options.is_restore;
        let mount = |mount: &Mount| match is_restore {
            true => mount.clone(),
            false => Mount {
                guest_ids: mount.guest_ids,
                ..Mount::new(mount.path.clone(), MountSource::Detached, mount.read_only)
            },
        };
        let config = SandboxConfig {
            cpus: theirs.cpus.min(most.cpus).max(least.cpus),
            memory_mb: theirs.memory_mb.min(most.memory_mb).max(least.memory_mb),
            disk_mb: theirs.disk_mb.max(base.disk_mb).min(most.disk_mb).max(least.disk_mb),
            network,
            allow_hosts: policy.entries(),
            deny_hosts: policy.denied_entries(),
            mounts: theirs.mounts.iter().take(MAX_MOUNTS).map(mount).collect(),
            secrets: if is_restore { theirs.secrets.clone() } else { Vec::new() },
            injected_headers: if is_restore { theirs.injected_headers.clone() } else { Vec::new() },
            public_traffic: is_restore && theirs.public_traffic,
            ..base.clone()
        };
        let changes = [
            ("cpus was lowered to what this host allows", config.cpus < theirs.cpus),
            ("memory_mb was lowered to what this host allows", config.memory_mb < theirs.memory_mb),
            ("disk_mb was lowered to what this host allows", config.disk_mb < theirs.disk_mb),
            ("disk_mb was raised, so that the files fit", config.disk_mb > theirs.disk_mb),
            ("the network was narrowed to what this host allows", network < theirs.network),
            ("its mounts and volumes stay behind", config.mounts != theirs.mounts),
            ("its secrets stay behind", config.secrets != theirs.secrets),
            (
                "its injected headers stay behind",
                config.injected_headers != theirs.injected_headers,
            ),
            ("its ports are no longer public", config.public_traffic != theirs.public_traffic),
        ];
        for (note, _) in changes.into_iter().filter(|(_, applies)| *applies) {
            let note = note.into();
            if !self.report.notes.contains(&note) {
                self.report.notes.push(note);
            }
        }
        Ok(config)
    }

    /// A new guest of their image, on the programs and the storage that new sandboxes get.
    fn fresh_guest(&mut self, theirs: &SandboxConfig) -> Result<BootSpec> {
        let (transfer, engine) = (self.transfer, &self.transfer.engine);
        let found =
            self.images.get(&theirs.image_digest).zip(self.layers.get(&theirs.image_digest));
        let (image, received) = found.ok_or_else(|| lacks("image"))?;
        let (image, own_bytes) = (image.clone(), image.layer.manifest.size - received.shared_bytes);
        let was_shared = self.options.is_restore && theirs.imported_image_bytes == 0;
        let host = transfer.wait(engine.host())?;
        let mut binaries = host.binaries.clone();
        binaries.options.linked = transfer
            .wait(NetworkRequest::default().initial_policy(&engine.network))
            .is_ok_and(|it| it.1);
        let base = SandboxConfig {
            image: image::check_name(&theirs.image)
                .map_or("imported".into(), |()| theirs.image.clone()),
            image_digest: image.layer.id().into(),
            imported_image_bytes: if was_shared { 0 } else { own_bytes },
            agent_digest: binaries.agent.name.clone(),
            runsc: storage::runsc_record(host),
            languages: image.languages.iter().map(Language::to_string).collect(),
            linked: binaries.options.linked,
            ..theirs.clone()
        };
        let artifacts = Artifacts {
            image: image.layer.content,
            binaries,
            checkpoint: None,
            initial_envs: None,
        };
        Ok(BootSpec { config: self.fit(theirs, &base)?, checkpoint: None, artifacts })
    }

    /// The same on their programs and storage, which their memory needs.
    fn their_guest(&mut self, theirs: &SandboxConfig, fresh: &BootSpec) -> Result<BootSpec> {
        let program = |kind, digest: &String| {
            self.programs.get(&(kind, digest.clone())).cloned().ok_or_else(|| lacks("programs"))
        };
        let runsc = program(ProgramKind::Runsc, &theirs.runsc.digest)?;
        let agent = program(ProgramKind::Agent, &theirs.agent_digest)?;
        let version = theirs.runsc.version.escape_debug().take(100).collect();
        let base = SandboxConfig {
            agent_digest: agent.name.clone(),
            runsc: RunscRecord { digest: runsc.name.clone(), version, ..theirs.runsc },
            linked: theirs.linked,
            ..fresh.config.clone()
        };
        let binaries = RuntimeBinaries { runsc, agent, options: storage::runsc_options(&base) };
        let artifacts = Artifacts { binaries, ..fresh.artifacts.clone() };
        Ok(BootSpec { config: self.fit(theirs, &base)?, checkpoint: None, artifacts })
    }

    /// With the overlay, memory has its own.
    fn read_envs(&mut self, are_needed: bool) -> Result<StateEnvs> {
        let text = self.archive.read_blob(MAX_JSON_BYTES[0]).map_err(unreadable)?;
        // Values may be secrets, so no error shows one.
        let envs = serde_json::from_slice(&text)
            .ok()
            .filter(|it: &StateEnvs| limits::check_envs(&it.all).is_ok());
        if envs.is_none() && are_needed {
            self.report.notes.push("the archive lacks its envs; pass them with each call".into());
        }
        Ok(envs.unwrap_or_default())
    }

    fn read_files(
        &mut self,
        guest: &BootSpec,
        envs: Envs,
        files_only: bool,
    ) -> Result<(Checkpoint, ArtifactRef)> {
        let max_bytes = contents::max_files_bytes(&guest.config);
        let changes = self.archive.next_blob(max_bytes).map_err(unreadable)?;
        self.transfer.import_files(guest, (envs, changes), files_only, &mut self.report.notes)
    }

    /// With host storage, the memory gets the name of its `disk`.
    fn read_memory(
        &mut self,
        State { checkpoint: theirs, memory, config, .. }: &State,
        guest: &BootSpec,
        disk: Option<(Checkpoint, ArtifactRef)>,
    ) -> Result<(Checkpoint, ArtifactRef)> {
        let runtime = &self.transfer.engine.runtime;
        if guest.config.memory_mb < config.memory_mb {
            limits::check_fits(guest.config.memory_mb, theirs.memory_bytes).map_err(explain)?;
        }
        if runtime.disk.free_mb()? < (theirs.size >> 20) + MIN_FREE_MB {
            return Err(Error::disk_full());
        }
        let (disk_bytes, files) = match disk {
            Some((disk, files)) => (disk.disk_bytes, files),
            None => (theirs.disk_bytes.min(guest.config.disk_mb << 20), runtime.new_checkpoint()),
        };
        let incoming =
            Unsealed::incoming(files, theirs.memory_bytes, disk_bytes).map_err(failed)?;
        let mut left = theirs.size;
        for name in memory.iter().take(MAX_MEMORY_FILES) {
            left -= self
                .archive
                .next_blob(left)
                .and_then(|content| incoming.add(name, content))
                .map_err(unreadable)?;
        }
        let refuse = |cause: String| explain(Code::Conflict.because(cause));
        let checked = incoming.check_spec(&guest.artifacts.binaries, guest.resources());
        checked.map_err(|error| refuse(error.to_string()))?;
        let sealed = match self.options.is_restore {
            true => runtime.checkpoints.keep_packed(incoming, &|| true)?,
            false => runtime.checkpoints.keep_unpacked(incoming)?,
        };
        if sealed.hash != theirs.hash {
            return Err(refuse("it was damaged before it was exported".into()));
        }
        Ok(record_of(sealed, theirs.at, theirs.jobs.clone()))
    }

    /// Only gVisor can tell whether this CPU will do. The copy that it tries can reach nothing.
    fn try_waking(&mut self, saved: &BootSpec) -> Result<()> {
        let (transfer, runsc) = (self.transfer, &saved.config.runsc);
        let kind = (runsc.digest.clone(), runsc.host_storage);
        if !self.proven.contains(&kind) {
            let copy = transfer.wait(transfer.engine.boot_for(
                &transfer.owner,
                Purpose::Daemon,
                saved,
                false,
            ))?;
            transfer.wait(transfer.engine.discard(copy));
            self.proven.push(kind);
        }
        Ok(())
    }
}

/// A disk that was full needs more than its size to be written again.
pub fn roomy_mb(checkpoint: &Checkpoint, config: &SandboxConfig) -> u64 {
    let used_mb = (checkpoint.disk_bytes >> 20).min(config.disk_mb);
    config.disk_mb.max(used_mb + used_mb / 8 + SLACK_MB)
}

fn stored(
    BootSpec { config, artifacts, .. }: BootSpec,
    (checkpoint, files): (Checkpoint, ArtifactRef),
) -> Stored {
    Stored { config, checkpoint, artifacts: Artifacts { checkpoint: Some(files), ..artifacts } }
}

/// Names the remedy, unless another try could work or the files are at fault.
fn explain(error: Error) -> Error {
    match error.code {
        Code::Internal | Code::Conflict => Code::Conflict.because(format!(
            "its memory cannot be restored here: {}; with --files-only, it boots on its files",
            error.message
        )),
        _ => error,
    }
}

fn lacks(what: &str) -> Error {
    Code::InvalidArgument.because(format!("its {what} could not be read from the archive"))
}
