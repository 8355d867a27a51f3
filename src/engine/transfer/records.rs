//! Checks an archive's records, and adds this host's own for them.

use std::collections::BTreeMap;

use super::contents::State;
use super::state::Stored;
use super::{Import, Transferred};
use crate::engine::capacity::limits;
use crate::engine::ids::IdKind;
use crate::engine::sandbox::ports::{HOST_PORTS, MAX_PORTS};
use crate::engine::{Code, Owner, Result};
use crate::store::{Record, SnapshotRecord};

impl Import<'_> {
    pub(super) fn check_records(&self, state: &State) -> Result<()> {
        let engine = &self.transfer.engine;
        let sandboxes =
            state.sandboxes.iter().map(|it| (IdKind::Sandbox, &it.id, &it.owner, &it.name));
        let snapshots =
            state.snapshots.iter().map(|it| (IdKind::Snapshot, &it.id, &it.owner, &it.name));
        for (kind, id, owner, name) in sandboxes.chain(snapshots) {
            let owner: Option<Owner> = owner.parse().ok().filter(|_| kind.has_id(id));
            let owner = owner
                .ok_or_else(|| Code::InvalidArgument.because("its id or owner is not valid"))?;
            let Some(name) = name else { continue };
            limits::check_name(kind, name)?;
            let is_taken = match (kind, engine.cluster()) {
                (IdKind::Sandbox, Some(cluster)) => {
                    self.transfer.wait(cluster.has_name(&owner.to_string(), name))?
                }
                (IdKind::Sandbox, None) => {
                    engine.sandboxes.lock().find(&owner, name).map_or(true, |it| it.is_some())
                }
                (IdKind::Snapshot, _) => {
                    self.transfer.wait(engine.snapshots.resolve(&owner, name)).is_ok()
                }
            };
            if is_taken && !self.options.is_restore {
                let taken = format!("the name {name:?} is in use; choose another with --name");
                return Err(Code::Conflict.because(taken));
            }
        }
        state.sandboxes.iter().try_for_each(|record| limits::check_metadata(&record.metadata))
    }

    /// Leaves out what the host or its cluster has already.
    pub(super) fn skip_present(&mut self, state: &mut State) -> Result<()> {
        let (transfer, engine) = (self.transfer, &self.transfer.engine);
        state.sandboxes.retain(|it| !engine.sandboxes.lock().has_id(&it.id));
        state.snapshots.retain(|it| !engine.snapshots.table.lock().contains_key(&it.id));
        let Some(cluster) = engine.cluster() else { return Ok(()) };
        transfer.wait(cluster.catch_up())?;
        let mut stranded = Vec::new();
        for record in state.snapshots.extract_if(.., |it| cluster.is_shared(it)) {
            stranded.extend(cluster.is_snapshot_stranded(&record).then_some(record.id));
        }
        for record in std::mem::take(&mut state.sandboxes) {
            let id = Some(&record.id).filter(|id| IdKind::Sandbox.has_id(id));
            match id.map(|id| transfer.wait(cluster.is_stranded(id))).transpose()?.flatten() {
                Some(is_stranded) => stranded.extend(is_stranded.then_some(record.id)),
                None => state.sandboxes.push(record),
            }
        }
        self.report.failures.extend(stranded.into_iter().map(|id| {
            Code::Conflict.because(format!(
                "{id} is not restored, since it waits for a host that is away; if that host's disk \
                 is lost, remove it and its volumes, and restore again"
            )).into_note()
        }));
        Ok(())
    }

    pub(super) fn add_records(&mut self, state: State, stored: &Stored) -> Result<()> {
        state.sandboxes.into_iter().try_for_each(|record| self.add_sandbox(record, stored))?;
        state.snapshots.into_iter().try_for_each(|record| self.add_snapshot(record, stored))
    }

    fn add_sandbox(&mut self, theirs: Record, stored: &Stored) -> Result<()> {
        let (transfer, engine) = (self.transfer, &self.transfer.engine);
        let may_keep = |port| {
            self.options.is_restore
                && HOST_PORTS.contains(&port)
                && !engine.network.is_reserved(port)
        };
        let (ports, moved): (BTreeMap<_, _>, BTreeMap<_, _>) =
            theirs.ports.iter().take(MAX_PORTS).partition(|(_, host_port)| may_keep(**host_port));
        let record = Record {
            config: self.fit(&theirs.config, &stored.config)?,
            checkpoint: Some(stored.checkpoint.clone()),
            wake_on_start: theirs.wake_on_start && !stored.checkpoint.jobs.is_empty(),
            ports,
            ending: None,
            instance: None,
            initial: None,
            rollback: None,
            rollback_for_terminal: None,
            damaged_at: None,
            holding: None,
            from_snapshot: theirs.from_snapshot.filter(|id| IdKind::Snapshot.has_id(id)),
            ..theirs
        };
        let sandbox = transfer.wait(engine.add_stored(record, stored.artifacts.clone()))?;
        let mut ports = BTreeMap::new();
        for port in moved.into_keys() {
            match transfer.wait(sandbox.expose(port, true)) {
                Ok(host_port) => ports.extend(host_port.map(|it| (port, it))),
                Err(error) => {
                    self.report
                        .notes
                        .push(error.context(format!("port {port} is not exposed")).into_note());
                    break;
                }
            }
        }
        self.report.items.push(Transferred { id: sandbox.id.clone(), ports });
        Ok(())
    }

    fn add_snapshot(&mut self, theirs: SnapshotRecord, stored: &Stored) -> Result<()> {
        let (transfer, id) = (self.transfer, theirs.id.clone());
        let mut record = SnapshotRecord {
            config: self.fit(&theirs.config, &stored.config)?,
            checkpoint: stored.checkpoint.clone(),
            sandbox: Some(theirs.sandbox)
                .filter(|id| IdKind::Sandbox.has_id(id))
                .unwrap_or_default(),
            from_snapshot: theirs.from_snapshot.filter(|id| IdKind::Snapshot.has_id(id)),
            ..theirs
        };
        let (snapshots, owner) = (&transfer.engine.snapshots, record.owner.parse()?);
        if let Some(name) =
            record.name.take_if(|name| transfer.wait(snapshots.resolve(&owner, name)).is_ok())
        {
            self.report.notes.push(format!("{id} has no name, since {name:?} is in use").into());
        }
        transfer.wait(snapshots.add_stored(record, stored.artifacts.clone()))?;
        self.report.items.push(Transferred { id, ports: BTreeMap::new() });
        Ok(())
    }
}
