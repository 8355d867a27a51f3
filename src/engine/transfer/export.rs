//! Writes a sandbox, a snapshot or everything to an archive. What is in use goes on meanwhile.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use super::contents::{Contents, ImageEntry, MAX_JSON_BYTES, Program, State};
use super::{MemoryFiles, Transfer, TransferReport, Transferred, add_file, failed};
use crate::archive::Writer;
use crate::artifacts::ArtifactRef;
use crate::chunks::Cut;
use crate::engine::mounts::Volume;
use crate::engine::sandbox::boot::BootSpec;
use crate::engine::sandbox::{self, Sandbox, SandboxRequest};
use crate::engine::snapshots::SavedState;
use crate::engine::snapshots::table::Snapshot;
use crate::engine::storage::Artifacts;
use crate::engine::{Code, Engine, Error, Owner, Result};
use crate::image::{self, ImageStore, Layer, Named};
use crate::runtime::programs::{self, ProgramKind};
use crate::store::Token;

pub(super) type Archive<'a> = Writer<io::BufWriter<&'a UnixStream>>;

/// What is to be written. Its checkpoints stay for as long as this lives.
#[derive(Default)]
pub struct Export {
    /// By the checkpoint's id.
    states: BTreeMap<String, (State, Artifacts)>,
    /// By digest.
    images: BTreeMap<String, (ArtifactRef, ImageEntry)>,
    /// Present in a backup.
    tokens: Option<Vec<Token>>,
    volumes: Vec<Arc<Volume>>,
    report: TransferReport,
}

impl Export {
    /// A sandbox is saved first.
    pub async fn of_one(engine: &Engine, owner: &Owner, id_or_name: &str) -> Result<Self> {
        let mut export = Self::default();
        match (
            engine.sandboxes.find(owner, id_or_name).await,
            engine.snapshots.resolve(owner, id_or_name).await,
        ) {
            (Ok(sandbox), Ok(snapshot)) => {
                let (sandbox, snapshot) = (&sandbox.id, &snapshot.id);
                return Err(Code::Conflict.because(format!(
                    "a sandbox and a snapshot have that name; use {sandbox} or {snapshot}"
                )));
            }
            (Ok(sandbox), _) => {
                let saved = sandbox.ask(|reply| SandboxRequest::Save(true, reply)).await?;
                export.add_sandbox(&sandbox, *saved);
            }
            (Err(error), _) if error.code == Code::Conflict => return Err(error),
            (_, Ok(snapshot)) => {
                export.add_snapshot(&*engine.snapshots.obtain(owner, &snapshot.id).await?)
            }
            (Err(error), _) if error.code == Code::NotFound => {
                let message = error.message.replacen("sandbox", "sandbox or snapshot", 1);
                return Err(Error { message, ..error });
            }
            (Err(error), _) => return Err(error),
        }
        Ok(export)
    }

    /// Sandboxes are saved one after another. That does not count as using them.
    pub async fn of_all(engine: &Arc<Engine>, tokens: Vec<Token>) -> Result<Self> {
        let mut export =
            Self { tokens: Some(tokens), volumes: engine.volumes.all(), ..Self::default() };
        if engine.network.secrets.count() > 0 {
            let note = "it holds no secret's value; set those again after a restore";
            export.report.notes.push(note.into());
        }
        if engine.cluster().is_some() {
            let note = "it holds only what this host has; for the cluster, back up its database and bucket";
            export.report.notes.push(note.into());
        }
        let sandboxes = engine.sandboxes.lock().all();
        for sandbox in sandboxes.iter().filter(|sandbox| !sandbox.ephemeral) {
            match sandbox.ask(|reply| SandboxRequest::Save(false, reply)).await {
                Ok(saved) => export.add_sandbox(sandbox, *saved),
                Err(error) if error.code == Code::Ended => {}
                Err(error) => export.add_last_save(sandbox, error),
            }
        }
        engine.snapshots.table.select(|_| true).iter().for_each(|it| export.add_snapshot(it));
        for Named { name, owner, image } in engine.storage.images.list_all()? {
            let entry = export.add_image(&image.layer.content);
            match owner {
                Some(owner) => entry.own_names.push((owner, name)),
                None => entry.names.push(name),
            }
        }
        Ok(export)
    }

    pub fn ids(&self) -> Vec<String> {
        self.states.values().flat_map(|(state, _)| state.ids()).map(String::from).collect()
    }

    /// Blocks. One state that cannot be read spoils no other.
    pub fn write(mut self, transfer: &Transfer) -> Result<TransferReport> {
        let (programs, mut archive) =
            (self.programs(), Writer::new(&transfer.stream).map_err(failed)?);
        let (layers, entries) = self.layers(&transfer.engine.storage.images)?.into_iter().unzip();
        let (layers, contents): (Vec<Layer>, _) =
            (layers, self.contents(&programs, entries).map_err(failed)?);
        let max_json_bytes = MAX_JSON_BYTES[usize::from(contents.is_backup)];
        archive.json(&contents, max_json_bytes).map_err(failed)?;
        for (Program { files, .. }, (_, folder)) in contents.programs.iter().zip(&programs) {
            for name in files {
                add_file(&mut archive, Cut::Bytes, &folder.path.join(name))
                    .flatten()
                    .map_err(failed)?;
            }
        }
        for layer in &layers {
            let pack = |output: &mut (dyn Write + Send)| image::pack(&layer.root(), &[], output);
            if let Err(error) = archive.blob(Cut::Bytes, u64::MAX, pack).map_err(failed)? {
                let failure = format!("the image {:.12} is missing: {error:.300}", layer.id());
                self.report.failures.push(failure.into());
            }
        }
        for volume in &self.volumes {
            if let Err(error) = transfer.export_volume(&mut archive, volume).map_err(failed)? {
                let failure =
                    format!("the volume {} is not whole: {error:.300}", volume.record().name);
                self.report.failures.push(failure.into());
            }
        }
        for (mut state, artifacts) in std::mem::take(&mut self.states).into_values() {
            for failure in
                write_state(transfer, &mut archive, &mut state, artifacts).map_err(failed)?
            {
                self.report.failures.push(failure.context(state.ids().join(", ")).into_note());
            }
            let written =
                state.ids().into_iter().map(|id| Transferred { id: id.into(), ports: [].into() });
            self.report.items.extend(written);
        }
        archive.finish().map_err(failed)?;
        let runscs = contents
            .programs
            .iter()
            .filter(|it| it.kind == ProgramKind::Runsc && !it.files.is_empty());
        self.report
            .notes
            .extend(runscs.map(|it| format!("it holds a runsc with the hash {}", it.hash).into()));
        Ok(self.report)
    }

    fn add_sandbox(&mut self, sandbox: &Sandbox, saved: SavedState) {
        let mut record = sandbox.record().clone();
        let is_awake = sandbox.status().state != sandbox::State::Hibernated;
        record.wake_on_start |= is_awake && !saved.checkpoint.jobs.is_empty();
        (record.config, record.checkpoint, record.holding) = (saved.config.clone(), None, None);
        self.add_state(saved).sandboxes.push(record);
    }

    fn add_last_save(&mut self, sandbox: &Sandbox, error: Error) {
        let is_own = sandbox.record().initial.is_none();
        let last = sandbox.boot_spec().ok().filter(|_| is_own).and_then(|boot_spec| {
            let BootSpec { config, checkpoint, artifacts } = boot_spec;
            let files = artifacts.checkpoint.as_ref()?;
            Some(SavedState {
                checkpoint: checkpoint.filter(|it| it.id == files.name)?,
                config,
                artifacts,
            })
        });
        let outcome = match &last {
            Some(saved) => {
                format!("{} is there only as it was at {:.0}", sandbox.id, saved.checkpoint.at)
            }
            None => format!("{} is left out", sandbox.id),
        };
        self.report.failures.push(error.context(outcome).into_note());
        last.into_iter().for_each(|saved| self.add_sandbox(sandbox, saved));
    }

    fn add_snapshot(&mut self, Snapshot { record, artifacts, .. }: &Snapshot) {
        let (config, checkpoint) = (record.config.clone(), record.checkpoint.clone());
        let saved = SavedState { config, checkpoint, artifacts: artifacts.clone() };
        self.add_state(saved).snapshots.push(record.clone());
    }

    fn add_state(
        &mut self,
        SavedState { config, checkpoint, artifacts }: SavedState,
    ) -> &mut State {
        self.add_image(&artifacts.image);
        // A sandbox that has been restarted has only the files of what a snapshot may have whole.
        let key = format!("{} {}", checkpoint.id, checkpoint.files_only);
        let (memory, sandboxes, snapshots) = Default::default();
        let state = State { config, checkpoint, memory, sandboxes, snapshots };
        &mut self.states.entry(key).or_insert((state, artifacts)).0
    }

    fn add_image(&mut self, content: &ArtifactRef) -> &mut ImageEntry {
        let new = || (content.clone(), ImageEntry::default());
        &mut self.images.entry(content.name.clone()).or_insert_with(new).1
    }

    /// Those of all images, each once, and after the one below it.
    fn layers(&self, store: &ImageStore) -> Result<Vec<(Layer, ImageEntry)>> {
        let (mut layers, mut seen) = (Vec::new(), HashSet::new());
        for (content, _) in self.images.values() {
            let stack = store.stack(Some(Layer::load(content.clone())?))?.into_iter();
            for layer in stack.filter(|layer| seen.insert(layer.id().to_owned())) {
                let image = self.images.get(layer.id()).map(|(_, entry)| entry.clone());
                let entry = ImageEntry {
                    digest: layer.id().into(),
                    parent: layer.manifest.parent.clone(),
                    is_lower: image.is_none(),
                    is_config: layer.manifest.is_config,
                    ..image.unwrap_or_default()
                };
                layers.push((layer, entry));
            }
        }
        Ok(layers)
    }

    /// Those that some memory needs.
    fn programs(&self) -> Vec<(ProgramKind, ArtifactRef)> {
        let mut programs = BTreeMap::new();
        for (_, Artifacts { binaries, .. }) in
            self.states.values().filter(|it| !it.0.checkpoint.files_only)
        {
            for (kind, it) in
                [(ProgramKind::Runsc, &binaries.runsc), (ProgramKind::Agent, &binaries.agent)]
            {
                programs.insert(&it.name, (kind, it.clone()));
            }
        }
        programs.into_values().collect()
    }

    fn contents(
        &mut self,
        programs: &[(ProgramKind, ArtifactRef)],
        images: Vec<ImageEntry>,
    ) -> io::Result<Contents> {
        let program = |(kind, folder): &(ProgramKind, ArtifactRef)| {
            let (hash, files) =
                (programs::hash_of(&folder.path)?, programs::files_of(&folder.path)?);
            Ok(Program { kind: *kind, digest: folder.name.clone(), hash, files })
        };
        Ok(Contents {
            arch: std::env::consts::ARCH.into(),
            is_backup: self.tokens.is_some(),
            programs: programs.iter().map(program).collect::<io::Result<_>>()?,
            images,
            tokens: self.tokens.take().unwrap_or_default(),
            states: self.states.len(),
            volumes: self.volumes.iter().map(|volume| volume.record()).collect(),
        })
    }
}

/// Returns what could not be read of it.
fn write_state(
    transfer: &Transfer,
    archive: &mut Archive,
    state: &mut State,
    artifacts: Artifacts,
) -> io::Result<Vec<Error>> {
    let boot_spec = BootSpec {
        config: state.config.clone(),
        checkpoint: Some(state.checkpoint.clone()),
        artifacts,
    };
    let memory = MemoryFiles::of(&transfer.engine, &boot_spec)?;
    state.memory.clone_from(&memory.names);
    archive.json(state, MAX_JSON_BYTES[1])?;
    let mut failures = transfer.export_files(archive, &boot_spec)?;
    let lost = memory.write(archive)?.err();
    failures.extend(lost.map(|error| Error::internal(error).context("its memory is missing")));
    Ok(failures)
}
