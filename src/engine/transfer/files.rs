//! A state's envs and files, which an archive has in a form that needs no gVisor or storage in
//! particular. Only a guest ever applies that form, so the host need not trust it.

use std::io::{self, Read, pipe};

use super::contents::{self, MAX_JSON_BYTES, StateEnvs};
use super::{Worker, unreadable};
use crate::archive::{Output, Writer};
use crate::artifacts::ArtifactRef;
use crate::chunks::Cut;
use crate::engine::sandbox::boot::{BootSpec, Purpose};
use crate::engine::sandbox::live_instance::LiveInstance;
use crate::engine::snapshots::checkpoint::{Draft, record_of};
use crate::engine::{Code, Error, Result};
use crate::image;
use crate::store::Checkpoint;
use crate::wire::{Envs, Note};

impl Worker {
    /// Adds both blobs. Returns what could not be read.
    pub(in crate::engine) fn export_files(
        &self,
        archive: &mut Writer<impl Output + Send>,
        source: &BootSpec,
    ) -> io::Result<Vec<Error>> {
        let pool = &self.engine.runtime.disk_pool;
        let image = image::view_of(&source.artifacts.image).map_err(io::Error::other)?;
        let id = source.checkpoint.as_ref().map_or("", |checkpoint| &checkpoint.id);
        let (envs, files);
        let max_bytes = contents::max_files_bytes(&source.config);
        if source.config.runsc.host_storage {
            envs = self.add_envs(archive, pool.envs_of(id).map_err(Error::from))?;
            files = archive
                .blob(Cut::Bytes, max_bytes, |output| pool.send_changes(id, &image, output))?;
        } else {
            let copy = self.wait(self.engine.boot_for(&self.owner, Purpose::Daemon, source, false));
            let read = async |copy: &LiveInstance| {
                copy.read_envs(&self.engine.host().await?.binaries).await
            };
            let read = copy.as_ref().map_err(Error::clone).and_then(|copy| self.wait(read(copy)));
            let changes = copy.map(|copy| self.engine.changes_in_copy(copy));
            let added = self.add_envs(archive, read);
            let sent = archive.blob(Cut::Bytes, max_bytes, |output| {
                let read = changes.and_then(|changes| {
                    self.engine.read_changes(changes, &image, &self.cancel, |input| {
                        io::copy(input, output).map(drop).map_err(super::failed)
                    })
                });
                read.map_err(|error| anyhow::anyhow!(error.message))
            });
            (envs, files) = (added?, sent?);
        }
        let failures = [(envs, "its envs are missing"), (files, "its files are missing")];
        let failure = |(result, what): (anyhow::Result<()>, _)| {
            Some(Code::Unavailable.because(format!("{what}: {:#}", result.err()?)))
        };
        Ok(failures.into_iter().filter_map(failure).collect())
    }

    fn add_envs(
        &self,
        archive: &mut Writer<impl Output + Send>,
        envs: Result<Envs>,
    ) -> io::Result<anyhow::Result<()>> {
        archive.blob(Cut::Bytes, MAX_JSON_BYTES[0], |output| {
            let all = envs.map_err(|error| anyhow::anyhow!(error.message))?;
            let operators = self.engine.operators_envs().into_iter();
            let operators = operators.filter(|(name, value)| all.get(name) == Some(value));
            let operators = operators.map(|(name, _)| name).collect();
            Ok(serde_json::to_writer(output, &StateEnvs { all, operators })?)
        })
    }

    /// Boots a new guest and gives it the files and envs. Returns a checkpoint of it, of files
    /// alone if `files_only`, which needs host storage.
    pub(in crate::engine) fn import_files(
        &self,
        target: &BootSpec,
        (envs, changes): (Envs, impl Read + Send),
        files_only: bool,
        notes: &mut Vec<Note>,
    ) -> Result<(Checkpoint, ArtifactRef)> {
        let ((from_host, mut to_guest), mut changes) = (pipe().map_err(Error::internal)?, changes);
        let mut guest =
            self.wait(self.engine.boot_for(&self.owner, Purpose::Daemon, target, true))?;
        let disk = self.engine.runtime.acquire_checkpoint(guest.instance.name());
        let (saved, sent) = std::thread::scope(|scope| {
            let sending = scope.spawn(move || io::copy(&mut changes, &mut to_guest));
            let saved = self.until_cancelled(async {
                let note = guest.instance.apply_files(from_host).await.map_err(|error| {
                    Code::InvalidArgument.because(format!("its files cannot be written: {error:#}"))
                })?;
                notes.extend(note.map(Note::from));
                if !files_only {
                    self.engine.provision(&guest).await?;
                }
                guest.configure(envs).await
            });
            let saved = saved
                .and_then(|()| (!files_only).then(|| self.wait(self.save(&mut guest))).transpose());
            self.wait(self.engine.discard(guest));
            (saved, sending.join())
        });
        match sent {
            Ok(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => {
                return Err(unreadable(error));
            }
            _ => {}
        }
        if let Some(draft) = saved? {
            return draft.seal();
        }
        let files = self.wait(self.engine.runtime.unsaved_files(disk, None));
        let files = files.ok_or_else(|| Error::internal("its disk has gone"))?;
        Ok(record_of(files, jiff::Timestamp::now(), Vec::new()))
    }

    async fn save(&self, guest: &mut LiveInstance) -> Result<Draft> {
        let reservation = self.engine.capacity.reserve_to_save(&guest.instance.meter, false)?;
        guest.freeze().await;
        guest.pause().await?;
        Draft::write(&self.engine, guest, Vec::new(), reservation).await
    }

    fn until_cancelled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.wait(self.cancel.run_until_cancelled(work)).ok_or_else(Error::cancelled)?
    }
}
