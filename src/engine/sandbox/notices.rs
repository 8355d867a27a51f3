//! What has happened to a sandbox between calls, such as a crash, which its next result must
//! report.

use jiff::Timestamp;

use super::{Sandbox, TaskCommand};
use crate::engine::Error;
use crate::store::{Reboot, Rollback};
use crate::wire::{Note, Remedy};

/// Who gets a result. A notice is delivered once to each kind of reader, since a person at a
/// terminal and a model may be working in the same sandbox.
#[derive(Clone, Copy, PartialEq)]
pub enum NoticeReader {
    Tool,
    Terminal,
    /// A reader who may never see the result, so the notice stays pending.
    Unconfirmed,
}

/// The notices that are kept only in memory, and not in the record.
#[derive(Default)]
pub struct PendingNotices {
    /// Why its autosaves do not happen, and whether a tool's result has said so.
    unsaved: Option<(Note, bool)>,
    is_unsent: bool,
    /// For the next tool's result.
    notes: Vec<Note>,
    /// The notes of the last result that a terminal got.
    shown: Vec<Note>,
}

#[derive(Default)]
pub struct Notices {
    pub rollback: Option<Rollback>,
    pub damaged_at: Option<Timestamp>,
    pub notes: Vec<Note>,
}

impl Notices {
    fn of(rollback: Option<Rollback>, damaged_at: Option<Timestamp>, others: Vec<Note>) -> Self {
        let loss = rollback.as_ref().map(|rollback| Note::from(describe(rollback)));
        let damage = damaged_at.map(|at| {
            let text = format!(
                "the host's disk was full or failed at {at:.0}, so what the sandbox wrote to files \
                 in the minute before may be damaged, and reading or saving it may crash the \
                 sandbox"
            );
            Note::new(text, Remedy::ReplaceSandbox)
        });
        let notes = loss.into_iter().chain(damage).chain(others).collect();
        Self { rollback, damaged_at, notes }
    }
}

fn describe(Rollback { to, at, to_start, cause, reboot }: &Rollback) -> String {
    let Some(Reboot { snapshot, after_downtime }) = reboot else {
        let span = at.map_or("since then".into(), |at| format!("from then until {at:.0}"));
        let place =
            if *to_start { "its start".into() } else { format!("its checkpoint of {to:.0}") };
        return format!(
            "the sandbox went back to {place}, because {cause}; any changes to its files, \
             variables and jobs {span} are lost"
        );
    };
    let unless = match after_downtime {
        true => ", but for the last 30 seconds of changes if the host lost power",
        false => "",
    };
    let saved =
        snapshot.as_ref().map(|id| format!(". Snapshot {id} has its last save, of {to:.0}"));
    format!(
        "the sandbox has restarted, because {cause}; its variables and jobs are lost, and its files \
         are kept{unless}{}",
        saved.unwrap_or_default()
    )
}

impl Sandbox {
    /// Adds notes to the next result.
    pub(in crate::engine) fn add_notes(&self, notes: Vec<Note>) {
        let pending = &mut self.pending_notices.lock().notes;
        pending.retain(|note| !notes.contains(note));
        pending.extend(notes);
    }

    /// An upload of its last save has failed. One result says so, until one has succeeded.
    pub(in crate::engine) fn note_unsent(&self, error: Option<&Error>) {
        let was_told =
            std::mem::replace(&mut self.pending_notices.lock().is_unsent, error.is_some());
        if let Some(error) = error.filter(|_| !was_told) {
            let cause = error.message.split("; ").next().unwrap_or_default();
            let note =
                format!("the sandbox's last save is only on its host for now, because {cause}");
            self.add_notes(vec![note.into()]);
        }
    }

    /// Why its latest autosave did not happen, if it did not.
    pub(in crate::engine) fn set_unsaved(&self, cause: Option<Note>) {
        let unsaved = &mut self.pending_notices.lock().unsaved;
        if let (None, Some(cause)) = (&unsaved, &cause) {
            tracing::warn!(sandbox = self.id, "cannot autosave: {}", cause.text);
        }
        let told = unsaved.as_ref().is_some_and(|(_, told)| *told);
        *unsaved = cause.map(|cause| (cause, told));
    }

    pub(in crate::engine) fn is_damaged(&self) -> bool {
        self.check_disk();
        self.meter().iter().filter_map(|it| it.disk.backing()).any(|it| it.is_damaged())
    }
    /// Notes in the record if the host has lost any of its writes.
    pub(in crate::engine) fn check_disk(&self) {
        let Some(meter) = self.meter() else { return };
        // The kernel reports the loss only once, so nobody may read the record between that and the
        // note.
        let mut record = self.record();
        if meter.disk.backing().is_some_and(|backing| backing.has_lost_writes()) {
            record.damaged_at = Some(Timestamp::now());
            tracing::warn!(sandbox = self.id, "the host's disk has lost some of its writes");
            self.command(TaskCommand::Record);
        }
    }

    /// Text to append to the cause of a gVisor failure, if the disk has lost writes.
    pub(in crate::engine) fn damage_suffix(&self) -> &'static str {
        match self.is_damaged() {
            true => ", after the host's disk, being full or faulty, lost some of its writes",
            false => "",
        }
    }

    /// Returns the pending notices, and marks them as delivered to this kind of reader.
    pub fn take_notices(&self, reader: NoticeReader) -> Notices {
        self.check_disk();
        let cannot_write = self.meter().is_some_and(|meter| meter.disk.is_closed());
        let (mut record, mut pending_notices) = (self.record(), self.pending_notices.lock());
        let unsaved = pending_notices.unsaved.iter().filter(|(_, told)| !told).map(|(cause, _)| {
            let unsaved = "the sandbox's latest changes are not saved, so a crash would lose them";
            cause.clone().context(unsaved)
        });
        let others = pending_notices.notes.iter().cloned().chain(unsaved).collect();
        let rollback = match reader {
            NoticeReader::Terminal => &record.rollback_for_terminal,
            NoticeReader::Tool | NoticeReader::Unconfirmed => &record.rollback,
        };
        let mut notices = Notices::of(rollback.clone(), record.damaged_at, others);
        if rollback.as_ref().is_some_and(|it| it.files_to().is_some()) {
            notices.notes.extend(crate::engine::mounts::not_rolled_back(&record.config.mounts));
        }
        match reader {
            NoticeReader::Tool => {
                pending_notices.notes.clear();
                pending_notices.unsaved.iter_mut().for_each(|(_, told)| *told = true);
                (record.rollback, record.damaged_at) = (None, None);
            }
            NoticeReader::Terminal => {
                let shown = std::mem::replace(&mut pending_notices.shown, notices.notes.clone());
                notices.notes.retain(|note| !shown.contains(note));
            }
            NoticeReader::Unconfirmed => {}
        }
        if reader != NoticeReader::Unconfirmed
            && (notices.rollback.is_some() || notices.damaged_at.is_some())
        {
            record.rollback_for_terminal = None;
            self.command(TaskCommand::Record);
        }
        notices.notes.extend(cannot_write.then(|| {
            let text = "the host's disk is nearly full, so the sandbox's writes fail with \"no space \
                        left\"";
            Note::new(text, Remedy::FreeHostDisk)
        }));
        notices
    }

    /// If an earlier rollback is still unreported, it is extended, so that the notice covers both.
    pub(in crate::engine) fn note_rollback(&self, rollback: Rollback) {
        self.pending_notices.lock().shown.clear();
        let record = &mut *self.record();
        for unreported in [&mut record.rollback, &mut record.rollback_for_terminal] {
            // A reboot loses more than a rollback, and one that names no snapshot follows another.
            let supersedes = |earlier: &mut Rollback| {
                let has_news =
                    |reboot: &Reboot| earlier.reboot.is_none() || reboot.snapshot.is_some();
                rollback.reboot.as_ref().is_some_and(has_news)
            };
            unreported.take_if(supersedes);
            unreported.get_or_insert_with(|| rollback.clone()).at = rollback.at;
        }
    }
}
