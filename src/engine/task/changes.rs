//! What callers can do to a sandbox as a whole: copy it, change it, expose it, and roll it back.

use jiff::Timestamp;

use super::Task;
use crate::engine::boot::Plan;
use crate::engine::lifecycle::Step;
use crate::engine::ports::{self, MAX_PORTS};
use crate::engine::snapshots::{Saved, Snapshot};
use crate::engine::{Code, Error, Result, Update, access, limits};
use crate::network::Mode;
use crate::store::{Durability, Machine};

impl Task {
    pub(super) fn saved(&mut self) -> Result<Box<Saved>> {
        self.note_use();
        let Plan { machine, checkpoint, holds } = self.plan()?;
        let checkpoint = checkpoint.ok_or_else(|| Error::internal("there is no checkpoint"))?;
        Ok(Box::new(Saved { machine, checkpoint, holds }))
    }

    pub(super) async fn update(&mut self, update: &Update) -> Result<()> {
        let record = self.sandbox.record().clone();
        let mut metadata = record.metadata;
        metadata.extend(update.metadata.clone());
        limits::check_metadata(&metadata)?;
        let before = record.machine;
        let policy = self.engine.next_policy(&before, &update.access)?;
        let cpus = update.cpus.unwrap_or(before.cpus);
        let memory_mb = update.memory_mb.unwrap_or(before.memory_mb);
        if memory_mb < before.memory_mb {
            let in_use = self.sandbox.meter().map(|meter| meter.memory_bytes());
            let saved = record.checkpoint.map(|checkpoint| checkpoint.memory_bytes);
            limits::check_fits(memory_mb, in_use.or(saved).unwrap_or_default())?;
        }
        let now = Timestamp::now();
        let deadline = match update.max_alive_time {
            None => record.deadline,
            asked => self.engine.limits.lifetime(asked)?.map(|lifetime| now + lifetime),
        };
        self.note_work();
        let mut result = self.resize(cpus, memory_mb);
        if result.is_ok() {
            let committed = self.commit(Durability::Sure, |record| {
                (record.machine.cpus, record.machine.memory_mb) = (cpus, memory_mb);
                record.deadline = deadline;
                (record.machine.network, record.machine.allow_hosts) =
                    (policy.mode, policy.rules.clone());
                record.metadata = metadata.clone();
            });
            result = committed.await;
        }
        result.inspect_err(|_| drop(self.resize(before.cpus, before.memory_mb)))?;
        self.sandbox.gateway.set_policy(policy).await;
        Ok(())
    }

    /// Returns the host's port, unless this closes it.
    pub(super) async fn expose(&mut self, port: u16, open: bool) -> Result<Option<u16>> {
        self.note_use();
        let record = self.sandbox.record().clone();
        if !open {
            self.commit(Durability::Sure, |record| record.ports.retain(|&it, _| it != port))
                .await?;
            if let Some(listening) = self.ports.remove(&port) {
                listening.abort();
                let _ = listening.await;
            }
            return Ok(None);
        }
        if let Some(&host_port) = record.ports.get(&port) {
            return Ok(Some(host_port));
        }
        if !record.machine.linked {
            return Err(access::unlinked());
        }
        if record.ports.len() >= MAX_PORTS {
            let most = format!("a sandbox may expose {MAX_PORTS} ports; close one first");
            return Err(Code::LimitExceeded.because(most));
        }
        let (host_port, listener) = self.engine.bind_free_port(&self.sandbox.owner)?;
        self.commit(Durability::Sure, |record| record.ports.extend([(port, host_port)])).await?;
        let listening =
            ports::listen(&self.engine.network, &self.sandbox, port, host_port, Some(listener));
        self.ports.insert(port, listening);
        Ok(Some(host_port))
    }

    /// The new instance boots beside the old one, so that a failure changes nothing.
    pub(super) async fn restore(&mut self, snapshot: &Snapshot) -> Result<()> {
        let (now, then) = (self.sandbox.record().machine.clone(), &snapshot.record.machine);
        let machine = Machine {
            cpus: now.cpus,
            memory_mb: now.memory_mb.max(then.memory_mb),
            disk_mb: then.disk_mb.max(if then.runsc.sized_overlay { 0 } else { now.disk_mb }),
            network: if then.linked { now.network } else { Mode::None },
            allow_hosts: if then.linked { now.allow_hosts } else { Vec::new() },
            ..then.clone()
        };
        let checkpoint = Some(snapshot.record.checkpoint.clone());
        let plan = Plan { machine, checkpoint, holds: snapshot.holds.clone() };
        let awake = self.revive(&plan, false).await?;
        let installed = self.install(awake, |record| {
            (record.machine, record.checkpoint) = (plan.machine.clone(), plan.checkpoint.clone());
            (record.setback, record.setback_for_terminal) = (None, None);
            (record.damaged_at, record.initial) = (None, None);
        });
        let awake = installed.await?;
        let old = self.retire(Code::Interrupted.because(
            "restoreSnapshot rolled the sandbox back while this call was in progress, so what the \
             call did is undone",
        ));
        self.awake = Some(awake);
        self.sandbox.gateway.set_policy(access::policy(&plan.machine)).await;
        self.life.done(Step::Wake);
        self.life.set_changed(false);
        self.note_use();
        self.destroy(old).await;
        *self.sandbox.holds() = Some(plan.holds);
        self.engine.tidy().await;
        Ok(())
    }

    fn resize(&self, cpus: f64, memory_mb: u64) -> Result<()> {
        Ok(self.awake.iter().try_for_each(|awake| awake.instance.meter.resize(cpus, memory_mb))?)
    }
}
