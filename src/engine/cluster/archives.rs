//! What a sandbox or a snapshot is made of, as archives in the bucket. These are stored formats.
//!
//! | Archive | Blobs |
//! |---|---|
//! | `layer-ID` | Its manifest; its tarball |
//! | `runsc-DIGEST`, `agent-DIGEST` | Its hash and its files' names; each file |
//! | `state-HASH` | The names of its memory's files; with host storage its envs and files; each of those files |
//! | `timeline-RANDOM` | A tarball of the folder |
//!
//! Only the cluster's hosts write them, so unlike an import, a fetch keeps ids and limits.

use std::io::{self, Write};
use std::ops::Deref;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Member, retry};
use crate::archive::{Reader, Writer};
use crate::artifacts::ArtifactRef;
use crate::chunks::Cut;
use crate::cluster::Outage;
use crate::cluster::archives::{Download, Upload};
use crate::engine::sandbox::boot::{BootSpec, Purpose};
use crate::engine::snapshots::checkpoint::record_of;
use crate::engine::storage::{self, Artifacts};
use crate::engine::transfer::{MemoryFiles, StateEnvs, Worker, add_file, roomy_mb};
use crate::engine::{Code, Error, Owner, Result, Sandbox};
use crate::image::{self, Layer, Manifest, Room, Tarball};
use crate::runtime::programs::{self, ProgramKind};
use crate::runtime::{RuntimeBinaries, Unsealed};
use crate::store::{Checkpoint, RunscRecord, SandboxConfig};

const MAX_JSON_BYTES: u64 = 4 << 20;

/// Where a state was uploaded from.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Origin {
    pub host: String,
    cpu_kind: String,
}

/// Every method blocks.
pub(super) struct Transfer {
    pub member: Arc<Member>,
    worker: Worker,
}

impl Deref for Transfer {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}

type Archive<'a, 'b> = Writer<&'a mut Upload<'b>>;

pub(super) fn layer_name(id: &str) -> String {
    format!("layer-{id}")
}

fn program_name(kind: ProgramKind, digest: &str) -> String {
    format!("{}-{digest}", if kind == ProgramKind::Runsc { "runsc" } else { "agent" })
}

pub(super) fn program_names(RuntimeBinaries { runsc, agent, .. }: &RuntimeBinaries) -> Vec<String> {
    vec![
        program_name(ProgramKind::Runsc, &runsc.name),
        program_name(ProgramKind::Agent, &agent.name),
    ]
}

/// The archives that must stay for a sandbox or a snapshot to be fetched.
pub(super) fn needs_of(
    owner: &str,
    config: &SandboxConfig,
    checkpoint: Option<&Checkpoint>,
) -> Vec<String> {
    let base = [
        layer_name(&config.image_digest),
        program_name(ProgramKind::Runsc, &config.runsc.digest),
        program_name(ProgramKind::Agent, &config.agent_digest),
    ];
    base.into_iter().chain(checkpoint.map(|it| it.archive_name(owner))).collect()
}

impl Checkpoint {
    /// It is the same on every host, which its id is not.
    pub(super) fn archive_name(&self, owner: &str) -> String {
        let Self { at, hash, files_only, .. } = self;
        let content = if *files_only { "files" } else { hash };
        format!("state-{:.32}", blake3::hash(format!("{owner} {at} {content}").as_bytes()).to_hex())
    }
}

impl Member {
    pub(super) fn origin(&self) -> Origin {
        Origin { host: self.host_id.clone(), cpu_kind: self.view.read().own.0.cpu_kind.clone() }
    }

    /// Runs `work` on a thread of its own.
    pub(super) async fn transfer<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Transfer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let engine = self.engine()?;
        engine.sandboxes.lock().check_open()?;
        // An owner who can have no budget.
        let worker =
            Worker::new(&engine, &Owner::Token(String::new()), engine.closing.child_token());
        let transfer = Transfer { member: self.clone(), worker };
        let task = engine.tasks.spawn_blocking(move || {
            let result = work(&transfer);
            if result.is_err() {
                transfer.wait(transfer.engine.storage.collect_garbage());
            }
            result
        });
        task.await.map_err(Error::internal)?
    }
}

impl Transfer {
    /// Sends whatever of it the bucket lacks.
    pub fn send(&self, owner: &Owner, saved: &BootSpec) -> Result<()> {
        let Some(checkpoint) = &saved.checkpoint else { return self.send_base(&saved.artifacts) };
        let (owner, needs) = (owner.to_string(), needs_of("", &saved.config, None));
        let name = checkpoint.archive_name(&owner);
        // An import has the state of its original, but perhaps an image of its own.
        if self.wait(self.member.archives.keep(&name))? {
            return self.send_base(&saved.artifacts);
        }
        self.send_archive((&owner, &name), &needs, |archive| {
            self.send_base(&saved.artifacts)?;
            let memory = MemoryFiles::of(&self.engine, saved).map_err(failed)?;
            archive.json(&memory.names, MAX_JSON_BYTES).map_err(failed)?;
            if saved.config.runsc.host_storage {
                let failures = self.export_files(archive, saved).map_err(failed)?;
                failures.into_iter().try_for_each(Err)?;
            }
            memory.write(archive).flatten().map_err(failed)
        })
    }

    pub fn send_layer(&self, layer: &Layer) -> Result<()> {
        let needs = Vec::from_iter(layer.manifest.parent.as_deref().map(layer_name));
        self.send_archive(("", &layer_name(layer.id())), &needs, |archive| {
            let parent = self.engine.storage.images.parent_of(layer)?;
            parent.map(|parent| self.send_layer(&parent)).transpose()?;
            archive.json(&layer.manifest, MAX_JSON_BYTES).map_err(failed)?;
            let pack = |output: &mut (dyn Write + Send)| image::pack(&layer.root(), &[], output);
            archive.blob(Cut::Bytes, u64::MAX, pack).flatten().map_err(failed)
        })
    }

    pub fn send_programs(
        &self,
        RuntimeBinaries { runsc, agent, .. }: &RuntimeBinaries,
    ) -> Result<()> {
        for (kind, program) in [(ProgramKind::Runsc, runsc), (ProgramKind::Agent, agent)] {
            self.send_archive(("", &program_name(kind, &program.name)), &[], |archive| {
                let mut write = || {
                    let files = programs::files_of(&program.path)?;
                    archive.json(&(programs::hash_of(&program.path)?, &files), MAX_JSON_BYTES)?;
                    files.iter().try_for_each(|name| {
                        add_file(archive, Cut::Bytes, &program.path.join(name))?
                    })
                };
                write().map_err(failed)
            })?;
        }
        Ok(())
    }

    /// Returns the archive's name.
    pub fn send_timeline(&self, sandbox: &Sandbox) -> Result<String> {
        let name = format!("timeline-{:032x}", rand::random::<u128>());
        self.send_archive((&sandbox.owner.to_string(), &name), &[], |archive| {
            archive
                .blob(Cut::Bytes, u64::MAX, |output| sandbox.timeline.pack(output))
                .flatten()
                .map_err(failed)
        })?;
        Ok(name)
    }

    pub fn fetch_timeline(&self, sandbox: &Sandbox, name: &str) -> Result<()> {
        let mut archive = self.open((&sandbox.owner.to_string(), name))?;
        archive
            .next_blob(u64::MAX)
            .and_then(|tarball| sandbox.timeline.unpack(tarball))
            .map_err(failed)
    }

    /// Fetches whatever of it this host lacks. Fails if its memory cannot be restored here.
    pub fn fetch(
        &self,
        owner: &Owner,
        (config, checkpoint): (&SandboxConfig, Option<&Checkpoint>),
        origin: &Origin,
    ) -> Result<BootSpec> {
        self.wait(self.engine.host())?;
        let runsc = self.fetch_program(ProgramKind::Runsc, &config.runsc.digest)?;
        let agent = self.fetch_program(ProgramKind::Agent, &config.agent_digest)?;
        let config = SandboxConfig {
            agent_digest: agent.name.clone(),
            runsc: RunscRecord { digest: runsc.name.clone(), ..config.runsc.clone() },
            ..config.clone()
        };
        let binaries = RuntimeBinaries { runsc, agent, options: storage::runsc_options(&config) };
        let image = self.fetch_layer(&config.image_digest)?.content;
        let artifacts = Artifacts { image, binaries, checkpoint: None, initial_envs: None };
        let mut fetched = BootSpec { config, checkpoint: None, artifacts };
        let Some(checkpoint) = checkpoint else { return Ok(fetched) };

        let (owner, files) = (owner.to_string(), &mut fetched);
        let name = checkpoint.archive_name(&owner);
        let twins = self.engine.snapshots.table.select(|it| {
            let theirs = &it.record.checkpoint;
            theirs.at == checkpoint.at && theirs.archive_name(&it.record.owner) == name
        });
        let (id, content) = match twins.first().and_then(|it| it.artifacts.checkpoint.clone()) {
            Some(content) => (content.name.clone(), content),
            None => self
                .fetch_state(self.open((&owner, &name))?, checkpoint, files)
                .map(|it| (it.name.clone(), it))?,
        };
        (fetched.checkpoint, fetched.artifacts.checkpoint) =
            (Some(Checkpoint { id, ..checkpoint.clone() }), Some(content));
        if !checkpoint.files_only && origin.cpu_kind != self.member.origin().cpu_kind {
            // Only gVisor can tell whether this CPU will do. The copy that it tries reaches nothing.
            let copy =
                self.wait(self.engine.boot_for(&self.owner, Purpose::Daemon, &fetched, false));
            let unfit = |error: Error| {
                retry(format_args!(
                    "the host {} cannot restore it: {}",
                    self.member.name, error.message
                ))
            };
            self.wait(self.engine.discard(copy.map_err(unfit)?));
        }
        Ok(fetched)
    }

    pub fn fetch_layer(&self, id: &str) -> Result<Layer> {
        let (store, name) = (&self.engine.storage.images, layer_name(id));
        let content = store.acquire(id);
        let _alone = (!content.path.exists()).then(|| self.wait(self.member.transfers.lock(&name)));
        if content.path.exists() {
            return Ok(Layer::load(content)?);
        }
        let mut archive = self.open(("", &name))?;
        let Manifest { parent, is_config, .. } = read_json(&mut archive)?;
        let parent = parent.map(|id| self.fetch_layer(&id)).transpose()?;
        let room_mb =
            self.engine.runtime.disk.free_mb()?.saturating_sub(crate::engine::MIN_FREE_MB);
        let mut draft = store
            .draft(parent.as_ref(), Room { image_bytes: u64::MAX, new_bytes: room_mb << 20 })?;
        let kind = if parent.is_some() { Tarball::Layer } else { Tarball::Root };
        match image::unpack(archive.next_blob(u64::MAX).map_err(failed)?, kind, &mut draft) {
            Err(image::Error::NoRoom) => return Err(Error::disk_full()),
            unpacked => unpacked?,
        };
        archive.finish().map_err(failed)?;
        Ok(store.install_as(draft, id, is_config)?)
    }

    fn send_base(&self, Artifacts { image, binaries, .. }: &Artifacts) -> Result<()> {
        self.send_layer(&Layer::load(image.clone())?)?;
        self.send_programs(binaries)
    }

    fn send_archive(
        &self,
        (owner, name): (&str, &str),
        needs: &[String],
        write: impl Fn(&mut Archive) -> Result<()>,
    ) -> Result<()> {
        let (archives, _alone) =
            (&self.member.archives, self.wait(self.member.transfers.lock(name)));
        if self.wait(archives.keep(name))? {
            return Ok(());
        }
        loop {
            let mut upload =
                archives.upload(owner, needs, self.engine.executor.clone()).map_err(failed)?;
            let mut archive = Writer::to(&mut upload).map_err(failed)?;
            write(&mut archive).and_then(|()| archive.finish().map_err(failed))?;
            match upload.commit(name) {
                Err(outage) if outage.is_stale && !self.cancel.is_cancelled() => {}
                committed => return Ok(committed?),
            }
        }
    }

    fn open(&self, (owner, name): (&str, &str)) -> Result<Reader<Download>> {
        let scratch = self.engine.runtime.scratch();
        let download = self.member.archives.download((owner, name), scratch, &self.engine.executor);
        let download = download
            .map_err(failed)?
            .ok_or_else(|| retry(format_args!("the bucket does not have {name:.20} yet")))?;
        Reader::new(download, scratch, u64::MAX).map_err(failed)
    }

    fn fetch_program(&self, kind: ProgramKind, digest: &str) -> Result<ArtifactRef> {
        let (runtime, name) = (&self.engine.runtime, program_name(kind, digest));
        let is_missing = runtime.find_program(kind, digest).is_none();
        let _alone = is_missing.then(|| self.wait(self.member.transfers.lock(&name)));
        if let Some(program) = runtime.find_program(kind, digest) {
            return Ok(program);
        }
        let mut archive = self.open(("", &name))?;
        let (hash, files): (String, Vec<String>) = read_json(&mut archive)?;
        let mut install = || {
            let incoming = runtime.receive_program()?;
            files
                .iter()
                .try_for_each(|file| incoming.add(file, archive.next_blob(u64::MAX)?).map(drop))?;
            runtime.install_program(kind, incoming, &hash)
        };
        install().map_err(failed)
    }

    fn fetch_state(
        &self,
        mut archive: Reader<Download>,
        theirs: &Checkpoint,
        guest: &BootSpec,
    ) -> Result<ArtifactRef> {
        let (runtime, memory) = (&self.engine.runtime, read_json::<Vec<String>>(&mut archive)?);
        let mut files = runtime.new_checkpoint();
        if guest.config.runsc.host_storage {
            let StateEnvs { all: envs, .. } = read_json(&mut archive)?;
            // Today's guest agent knows how to apply the files.
            let mut filler = guest.clone();
            filler.config.disk_mb = roomy_mb(theirs, &guest.config);
            filler.artifacts.binaries.agent = self.wait(self.engine.host())?.binaries.agent.clone();
            let changes = archive.next_blob(u64::MAX).map_err(failed)?;
            files = self.import_files(&filler, (envs, changes), true, &mut Vec::new())?.1;
        }
        if theirs.files_only {
            return archive.finish().map(|()| files).map_err(failed);
        }
        let mut read = |files| {
            let incoming = Unsealed::incoming(files, theirs.memory_bytes, theirs.disk_bytes)?;
            memory
                .iter()
                .try_for_each(|name| incoming.add(name, archive.next_blob(u64::MAX)?).map(drop))?;
            archive.finish().map(|()| incoming)
        };
        let sealed = runtime.checkpoints.keep_unpacked(read(files).map_err(failed)?)?;
        if sealed.hash != theirs.hash {
            return Err(Code::Internal.because("its memory in the bucket is damaged"));
        }
        Ok(record_of(sealed, theirs.at, Vec::new()).1)
    }
}

fn read_json<T: DeserializeOwned>(archive: &mut Reader<Download>) -> Result<T> {
    // The error could quote a variable's value.
    let parsed = serde_json::from_slice(&archive.read_blob(MAX_JSON_BYTES).map_err(failed)?);
    parsed.map_err(|_| Error::internal("an archive in the bucket is from a newer cryobox"))
}

fn failed(error: io::Error) -> Error {
    match error.downcast::<Outage>() {
        Ok(outage) => outage.into(),
        Err(error) => anyhow::Error::from(error).into(),
    }
}
