//! What has befallen a sandbox between calls, which its next result must tell.

use jiff::Timestamp;

use super::error::SEE_PRUNE;
use super::sandbox::{Command, Sandbox};
use super::{Engine, Owner};
use crate::locked::Locked;
use crate::store::Setback;

/// Who gets a result. What has befallen a sandbox is told once to each kind of reader, since a
/// person at a terminal and a model may be working in the same one.
#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    Tool,
    Terminal,
    /// Someone who may not read it, so it is told again.
    Doubtful,
}

/// The part of it that is not worth a record.
#[derive(Default)]
pub struct Untold {
    /// Why its autosaves do not happen, and whether a tool's result has said so.
    unsaved: Option<(String, bool)>,
    /// For the next tool's result.
    notes: Vec<String>,
    /// The notes of the last result that a terminal got.
    shown: Vec<String>,
}

#[derive(Default)]
pub struct Tidings {
    pub setback: Option<Setback>,
    pub damaged_at: Option<Timestamp>,
    pub notes: Vec<String>,
}

impl Tidings {
    fn of(setback: Option<Setback>, damaged_at: Option<Timestamp>, others: Vec<String>) -> Self {
        let rollback = setback.as_ref().map(|Setback { to, at, to_start, cause }| {
            let span = at.map_or("since then".into(), |at| format!("from then until {at:.0}"));
            let place =
                if *to_start { "its start".into() } else { format!("its checkpoint of {to:.0}") };
            format!(
                "the sandbox went back to {place}, because {cause}; any changes to its files, \
                 variables and jobs {span} are lost"
            )
        });
        let damage = damaged_at.map(|at| {
            format!(
                "the host's disk was full or failed at {at:.0}, so what the sandbox wrote to files \
                 in the minute before may be damaged, and reading or saving it may crash the \
                 sandbox; download what you need, then use restoreSnapshot or a new sandbox"
            )
        });
        let notes = rollback.into_iter().chain(damage).chain(others).collect();
        Self { setback, damaged_at, notes }
    }
}

impl Engine {
    pub fn tidings(&self, owner: &Owner, id_or_name: &str, reader: Reader) -> Tidings {
        let found = self.registry.lock().find(owner, id_or_name);
        found.ok().flatten().map(|sandbox| sandbox.tidings(reader)).unwrap_or_default()
    }
}

impl Sandbox {
    /// Has the next result say this.
    pub(super) fn add_notes(&self, notes: Vec<String>) {
        let untold = &mut self.untold.locked().notes;
        untold.retain(|note| !notes.contains(note));
        untold.extend(notes);
    }

    /// Why its latest autosave did not happen, if it did not.
    pub(super) fn set_unsaved(&self, cause: Option<String>) {
        let unsaved = &mut self.untold.locked().unsaved;
        if let (None, Some(cause)) = (&unsaved, &cause) {
            tracing::warn!(sandbox = self.id, "cannot autosave: {cause}");
        }
        let told = unsaved.as_ref().is_some_and(|(_, told)| *told);
        *unsaved = cause.map(|cause| (cause, told));
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.check_disk();
        self.meter().iter().flat_map(|it| &it.backing).any(|it| it.is_damaged())
    }
    /// Notes in the record if the host has lost any of its writes.
    pub(super) fn check_disk(&self) {
        let Some(meter) = self.meter() else { return };
        // The kernel tells only once, so nobody may read the record between that and the note.
        let mut record = self.record();
        if meter.backing.iter().any(|backing| backing.has_lost_writes()) {
            record.damaged_at = Some(Timestamp::now());
            tracing::warn!(sandbox = self.id, "the host's disk has lost some of its writes");
            self.command(Command::Record);
        }
    }

    /// To follow the cause of a failure of gVisor's.
    pub(super) fn because_of_damage(&self) -> &'static str {
        match self.is_damaged() {
            true => ", after the host's disk, being full or faulty, lost some of its writes",
            false => "",
        }
    }

    fn tidings(&self, reader: Reader) -> Tidings {
        self.check_disk();
        let cannot_write = self.meter().iter().flat_map(|it| &it.backing).any(|it| it.is_closed());
        let (mut record, mut untold) = (self.record(), self.untold.locked());
        let unsaved = untold.unsaved.iter().filter(|(_, told)| !told).map(|(cause, _)| {
            format!(
                "the sandbox's latest changes are not saved, so a crash would lose them: {cause}"
            )
        });
        let others = untold.notes.iter().cloned().chain(unsaved).collect();
        let setback = match reader {
            Reader::Terminal => &record.setback_for_terminal,
            Reader::Tool | Reader::Doubtful => &record.setback,
        };
        let mut tidings = Tidings::of(setback.clone(), record.damaged_at, others);
        match reader {
            Reader::Tool => {
                untold.notes.clear();
                untold.unsaved.iter_mut().for_each(|(_, told)| *told = true);
                (record.setback, record.damaged_at) = (None, None);
            }
            Reader::Terminal => {
                let shown = std::mem::replace(&mut untold.shown, tidings.notes.clone());
                tidings.notes.retain(|note| !shown.contains(note));
            }
            Reader::Doubtful => {}
        }
        if reader != Reader::Doubtful && (tidings.setback.is_some() || tidings.damaged_at.is_some())
        {
            record.setback_for_terminal = None;
            self.command(Command::Record);
        }
        tidings.notes.extend(cannot_write.then(|| {
            format!(
                "the host's disk is nearly full, so the sandbox's writes fail with \"no space \
                 left\" until some of that is freed. {SEE_PRUNE}"
            )
        }));
        tidings
    }

    /// For a reader who has not heard of an earlier one, what may be lost starts with that.
    pub(super) fn note_setback(&self, setback: Setback) {
        self.untold.locked().shown.clear();
        let record = &mut *self.record();
        for untold in [&mut record.setback, &mut record.setback_for_terminal] {
            untold.get_or_insert_with(|| setback.clone()).at = setback.at;
        }
    }
}
