//! Writes each sandbox's record to the database, and finds out when this host has lost one.
//!
//! What a caller changes goes to the database before it counts here. What happens by itself, such
//! as a hibernation, follows through the outbox.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::archives::{Origin, needs_of};
use super::requests::Request;
use super::{Member, moving, unconfirmed};
use crate::cluster::Outage;
use crate::cluster::directory::{Entry, Held, Uploaded, Written};
use crate::engine::sandbox::TaskCommand;
use crate::engine::{Code, Error, Result, Sandbox};
use crate::store::{Checkpoint, Holding, Record, SandboxConfig};
use crate::wire::{Envs, Note};

/// The state of a sandbox that has no checkpoint of its own.
const START: &str = "start";

/// What another host would go on from. It is stored, so a new field needs a default.
#[derive(Serialize, Deserialize)]
pub(super) struct Upload {
    pub config: SandboxConfig,
    pub checkpoint: Option<Checkpoint>,
    /// Present if this is the sandbox's start.
    pub envs: Option<Envs>,
    pub origin: Origin,
    /// The name of that archive.
    pub timeline: Option<String>,
}

/// Whether a sandbox that is here may run.
#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    Held,
    /// The host's lease has run out, and nobody knows yet who has the sandbox.
    Unsure,
    /// Another host has it, or may take it.
    Taken,
    Ended,
}

impl Record {
    /// Names its last save, or its start.
    pub(in crate::engine) fn saved_state(&self) -> String {
        let own = self.checkpoint.as_ref().filter(|_| self.initial.is_none());
        own.map_or(START.into(), |checkpoint| checkpoint.archive_name(&self.owner))
    }

    pub(in crate::engine) fn is_last_save_uploaded(&self) -> bool {
        self.holding.as_ref().is_some_and(|it| it.uploaded_state == Some(self.saved_state()))
    }

    fn stored_state(&self) -> Option<String> {
        self.instance.is_none().then(|| self.saved_state())
    }

    fn due_at(&self, max_idle_time: Option<f64>) -> Option<Timestamp> {
        let has_jobs = self.checkpoint.as_ref().is_some_and(|it| !it.jobs.is_empty());
        let is_at_work = self.wake_on_start || has_jobs && self.instance.is_some();
        let idle_end = max_idle_time.map(|it| self.last_used + Duration::from_secs_f64(it));
        let due = is_at_work.then_some(self.last_used).or(self.deadline).or(idle_end);
        due.filter(|_| !self.config.has_mounts())
    }
}

impl Member {
    pub(in crate::engine) fn standing(&self, sandbox: &Sandbox) -> Standing {
        match self.lost.lock().get(&sandbox.id) {
            Some(&standing) => standing,
            None if sandbox.ephemeral || self.lease.is_held() => Standing::Held,
            None => Standing::Unsure,
        }
    }

    /// It has left this host's registry.
    pub(in crate::engine) fn forget(&self, sandbox: &Sandbox) {
        self.lost.lock().remove(&sandbox.id);
    }

    /// What a new sandbox's record starts with.
    pub(in crate::engine) fn first_holding(&self, record: &Record) -> Holding {
        let is_movable = !record.config.has_mounts() && record.initial.is_some();
        Holding {
            host: self.name.clone(),
            uploaded_state: is_movable.then(|| START.into()),
            uploaded_at: is_movable.then(Timestamp::now),
            ..Holding::default()
        }
    }

    /// Adds a sandbox that has just booted. With `holds_name`, this fails if another host has just
    /// added one in the same way.
    pub(in crate::engine) async fn register(
        &self,
        record: &Record,
        envs: Envs,
        holds_name: bool,
    ) -> Result<()> {
        let (config, checkpoint) = (record.config.clone(), record.checkpoint.clone());
        let upload =
            Upload { config, checkpoint, envs: Some(envs), origin: self.origin(), timeline: None };
        let upload = record.is_last_save_uploaded().then_some((START, &upload));
        let namesakes =
            self.write_record(record, self.directory.next_version(), upload, holds_name).await?;
        // Only a name that was unique can be in a host's routes.
        if namesakes == 1 {
            self.forget_name(record).await;
        }
        Ok(())
    }

    /// Has every host look the sandbox's name up anew.
    pub(in crate::engine) async fn forget_name(&self, record: &Record) {
        if let Some(name) = &record.name {
            let name = (record.owner.clone(), name.clone());
            self.routes.forget(&name);
            self.broadcast_change(Some(name)).await;
        }
    }

    /// None unless a sandbox of this id is alive. Then, whether it waits for a host that is away.
    pub(in crate::engine) async fn is_stranded(&self, id: &str) -> Result<Option<bool>> {
        let row = self.directory.get::<Record>(id).await?.filter(|row| !row.has_ended);
        Ok(row.map(|row| !row.has_live_host && row.uploaded_state.is_none()))
    }

    pub(in crate::engine) async fn has_name(&self, owner: &str, name: &str) -> Result<bool> {
        Ok(self.directory.named::<Record>(owner, name).await?.iter().any(|row| !row.has_ended))
    }

    /// The caller holds the sandbox's record writer, and is about to store this record. It waits
    /// no longer than the lease lasts, since the sandbox's task must then be free to pause it.
    pub(in crate::engine) async fn propose(&self, record: &Record) -> Result<()> {
        self.check_lease()?;
        tokio::select! {
            written = self.write_record(record, self.directory.next_version(), None, false) => written.map(drop),
            () = self.lease.lapse() => Err(failure_to_write(record, Outage::of_silence())),
        }
    }

    /// Writes the record as it is now.
    pub(super) async fn publish(
        &self,
        sandbox: &Sandbox,
        upload: Option<(&str, &Upload)>,
    ) -> Result<()> {
        let (record, version) = {
            let _no_change_meanwhile = sandbox.writing.lock().await;
            (sandbox.record().clone(), self.directory.next_version())
        };
        self.write_record(&record, version, upload, false).await.map(drop)
    }

    /// If the database refuses the record because the sandbox is no longer this host's, its task is
    /// told so.
    pub(super) async fn publish_or_give_up(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        let Err(error) = self.publish(sandbox, None).await else { return Ok(()) };
        let (row, record) =
            (self.directory.get::<Record>(&sandbox.id).await?, sandbox.record().clone());
        let Some((row, holding)) = row.zip(record.holding) else { return Err(error) };
        let standing = match row.host.as_ref() == Some(&self.host_id) && row.epoch == holding.epoch
        {
            _ if row.has_ended => Standing::Ended,
            true => return Err(error),
            false => Standing::Taken,
        };
        if record.ending.is_none() && sandbox.artifacts().is_some() {
            self.lost.lock().insert(sandbox.id.clone(), standing);
            sandbox.command(TaskCommand::Check);
        }
        Ok(())
    }

    /// For a sandbox that the database does not give to this host. Unless another has it, the
    /// database has never had it, or has lost it.
    pub(super) async fn restore_row(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        self.publish_or_give_up(sandbox).await?;
        if !self.lost.lock().contains_key(&sandbox.id) {
            self.adopt_row(sandbox, &Held { epoch: 0, state: None, uploaded_state: None });
        }
        Ok(())
    }

    /// Has the sandbox's next result say something. It may have no host just now.
    pub(in crate::engine) async fn tell_new_host(
        self: Arc<Self>,
        id: String,
        note: Note,
    ) -> Option<()> {
        let host = self.directory.get::<Record>(&id).await.ok()??.host?;
        self.ask(&host, Request::AddNote { id, note }).await.ok()
    }

    /// The database knows best what it has of a sandbox that is still this host's.
    pub(super) fn adopt_row(&self, sandbox: &Arc<Sandbox>, held: &Held) {
        let mut record = sandbox.record();
        record.holding.iter_mut().for_each(|it| it.uploaded_state.clone_from(&held.uploaded_state));
        let is_settled = held.state.is_some() && held.state == record.stored_state();
        if !is_settled || !record.is_last_save_uploaded() {
            self.note_change(sandbox);
        }
    }

    /// Returns how many other live sandboxes have its name, up to two.
    async fn write_record(
        &self,
        record: &Record,
        version: i64,
        upload: Option<(&str, &Upload)>,
        holds_name: bool,
    ) -> Result<i64> {
        let Some(Holding { epoch, .. }) = record.holding else { return Ok(0) };
        let own = record.checkpoint.as_ref().filter(|_| record.initial.is_none());
        let entry = Entry {
            id: &record.id,
            owner: &record.owner,
            name: record.name.as_deref(),
            holds_name,
            epoch,
            version,
            record,
            state: record.stored_state(),
            stored_bytes: own.map_or(0, |it| it.stored_bytes(&record.config)),
            due_at: record
                .due_at(self.engine()?.limits.max_idle_time)
                .map(|at| std::time::UNIX_EPOCH + at.as_duration().unsigned_abs()),
            has_ended: record.ending.is_some(),
        };
        let uploaded = upload.map(|(state, upload)| {
            let mut needs = needs_of(&record.owner, &upload.config, upload.checkpoint.as_ref());
            needs.extend(upload.timeline.clone());
            Uploaded { state, upload, needs }
        });
        let written = self.directory.write(entry, uploaded).await;
        match written.map_err(|outage| failure_to_write(record, outage))? {
            Written::Done { namesakes } => Ok(namesakes),
            Written::NameIsHeld => {
                Err(Code::Conflict.because("a sandbox of that name has just been made; try again"))
            }
            Written::Refused => Err(moving(&record.id)),
        }
    }
}

/// The outbox puts the record back as it was, unless the write has ended the sandbox.
fn failure_to_write(record: &Record, outage: Outage) -> Error {
    if record.ending.is_some() { unconfirmed(outage) } else { outage.into() }
}
