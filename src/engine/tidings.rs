//! What has befallen a sandbox between calls, which its next result must tell.

use jiff::Timestamp;

use super::sandbox::{Command, Sandbox};
use super::{Engine, Owner};
use crate::store::Setback;

#[derive(Default)]
pub struct Tidings {
    pub setback: Option<Setback>,
    pub damaged_at: Option<Timestamp>,
    cannot_write: bool,
}

impl Tidings {
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let setback = self.setback.as_ref().map(|Setback { to, cause }| {
            format!(
                "the sandbox went back to its checkpoint of {to:.0}, because {cause}; all changes \
                 to its files, variables and jobs since then are lost"
            )
        });
        let damage = self.damaged_at.map(|at| {
            format!(
                "the host's disk was full or failed at {at:.0}, so what the sandbox wrote to files \
                 in the minute before may be damaged, and reading or saving it may crash the \
                 sandbox; download what you need, then use restoreSnapshot or a new sandbox"
            )
        });
        let full = "the host's disk is nearly full, so the sandbox's writes fail with \"no space \
                    left\" until some of that is freed";
        setback.into_iter().chain(damage).chain(self.cannot_write.then(|| full.into()))
    }
}

impl Engine {
    /// With `told`, the caller's result will tell them, so a later one need not.
    pub fn tidings(&self, owner: &Owner, id_or_name: &str, told: bool) -> Tidings {
        let found = self.registry.lock().find(owner, id_or_name);
        found.ok().flatten().map(|sandbox| sandbox.tidings(told)).unwrap_or_default()
    }
}

impl Sandbox {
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
        self.check_disk();
        match self.meter().iter().flat_map(|it| &it.backing).any(|it| it.is_damaged()) {
            true => ", after the host's disk, being full or faulty, lost some of its writes",
            false => "",
        }
    }

    fn tidings(&self, told: bool) -> Tidings {
        self.check_disk();
        let meter = self.meter();
        let cannot_write = meter.iter().flat_map(|it| &it.backing).any(|it| it.is_closed());
        let mut record = self.record();
        let (setback, damaged_at) = (record.setback.clone(), record.damaged_at);
        if told && (setback.is_some() || damaged_at.is_some()) {
            (record.setback, record.damaged_at) = (None, None);
            self.command(Command::Record);
        }
        Tidings { setback, damaged_at, cannot_write }
    }
}
