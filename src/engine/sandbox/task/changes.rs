//! What callers can do to a sandbox as a whole: copy it, change it, expose it, and roll it back.

use jiff::Timestamp;

use super::Task;
use crate::engine::capacity::limits;
use crate::engine::sandbox::boot::BootSpec;
use crate::engine::sandbox::lifecycle::Step;
use crate::engine::sandbox::network_policy;
use crate::engine::sandbox::ports::{self, MAX_PORTS};
use crate::engine::sandbox::update::check_disk_mb;
use crate::engine::snapshots::SavedState;
use crate::engine::snapshots::table::Snapshot;
use crate::engine::{Code, Error, Result, Update, blocking, mounts, secrets};
use crate::store::{Durability, SandboxConfig};
use crate::wire::NetworkMode;

impl Task {
    pub(super) fn saved(&mut self, is_use: bool) -> Result<Box<SavedState>> {
        if is_use {
            self.mark_used();
        }
        let BootSpec { config, checkpoint, artifacts } = self.boot_spec()?;
        let checkpoint = checkpoint.ok_or_else(|| Error::internal("there is no checkpoint"))?;
        Ok(Box::new(SavedState { config, checkpoint, artifacts }))
    }

    pub(super) async fn update(&mut self, update: &Update) -> Result<()> {
        let record = self.sandbox.record().clone();
        let mut metadata = record.metadata;
        metadata.extend(update.metadata.clone());
        limits::check_metadata(&metadata)?;
        let before = record.config;
        let policy = update.access.next_policy(&before, &self.engine.network)?;
        let cpus = update.cpus.unwrap_or(before.cpus);
        let memory_mb = update.memory_mb.unwrap_or(before.memory_mb);
        if memory_mb < before.memory_mb {
            let in_use = self.sandbox.meter().map(|meter| meter.memory_bytes());
            let saved = record.checkpoint.map(|checkpoint| checkpoint.memory_bytes);
            limits::check_fits(memory_mb, in_use.or(saved).unwrap_or_default())?;
        }
        let disk_mb = update.disk_mb.unwrap_or(before.disk_mb);
        check_disk_mb(disk_mb, &before, false)?;
        let now = Timestamp::now();
        let lifetime = update.max_alive_time.map(|it| self.engine.limits.lifetime(Some(it)));
        let deadline = lifetime.transpose()?.map(|it| it.map(|lifetime| now + lifetime));
        self.mark_active();
        let mut result = self.resize(cpus, memory_mb);
        if result.is_ok() && disk_mb != before.disk_mb {
            result = self.resize_disk(disk_mb).await;
        }
        if result.is_ok() {
            let committed = self.commit(Durability::Synced, |record| {
                (record.config.cpus, record.config.memory_mb) = (cpus, memory_mb);
                record.config.disk_mb = disk_mb;
                record.expiry = update.expiry.unwrap_or(record.expiry);
                if let Some(deadline) = deadline {
                    (record.deadline, record.suspension) = (deadline, None);
                }
                // With a new time for which it is kept, if it is suspended already.
                let renewed = record.suspension.filter(|_| update.expiry.is_some());
                update.suspend.or(renewed).into_iter().for_each(|it| record.suspend(it));
                (record.config.network, record.config.allow_hosts) =
                    (policy.mode, policy.entries());
                record.config.deny_hosts = policy.denied_entries();
                record.metadata = metadata.clone();
                if let Some(headers) = &update.injected_headers {
                    record.config.injected_headers = headers.clone();
                }
            });
            result = committed.await;
        }
        if result.is_err() {
            let _ = self.resize(before.cpus, before.memory_mb);
            let _ = self.resize_disk(before.disk_mb).await;
        }
        result?;
        self.sandbox.gateway().set_policy(policy).await;
        let config = self.sandbox.record().config.clone();
        secrets::tell_gateway(self.sandbox.gateway(), &self.sandbox.id, &config);
        Ok(())
    }

    /// Returns the host's port, unless this closes it.
    pub(super) async fn expose(&mut self, port: u16, open: bool) -> Result<Option<u16>> {
        self.mark_used();
        let record = self.sandbox.record().clone();
        if !open {
            self.commit(Durability::Synced, |record| record.ports.retain(|&it, _| it != port))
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
        if !record.config.linked {
            return Err(network_policy::unlinked());
        }
        if record.ports.len() >= MAX_PORTS {
            let most = format!("a sandbox may expose {MAX_PORTS} ports; close one first");
            return Err(Code::LimitExceeded.because(most));
        }
        let (host_port, listener) = ports::bind_free(&self.engine, &self.sandbox.owner)?;
        self.commit(Durability::Synced, |record| record.ports.extend([(port, host_port)])).await?;
        let listening =
            ports::listen(&self.engine.network, &self.sandbox, port, host_port, Some(listener));
        self.ports.insert(port, listening);
        Ok(Some(host_port))
    }

    /// The new instance boots beside the old one, so that a failure changes nothing.
    pub(super) async fn restore(&mut self, snapshot: &Snapshot) -> Result<()> {
        let (now, then) = (self.sandbox.record().config.clone(), &snapshot.record.config);
        let gained: Vec<_> =
            now.secrets.iter().filter(|it| !then.secrets.contains(it)).cloned().collect();
        let config = SandboxConfig {
            mounts: mounts::merged(then.mounts.clone(), now.mounts)?,
            secrets: [&then.secrets[..], &gained].concat(),
            injected_headers: now.injected_headers,
            cpus: now.cpus,
            memory_mb: now.memory_mb.max(then.memory_mb),
            disk_mb: then.disk_mb.max(if then.runsc.sized_overlay { 0 } else { now.disk_mb }),
            network: if then.linked { now.network } else { NetworkMode::None },
            allow_hosts: if then.linked { now.allow_hosts } else { Vec::new() },
            deny_hosts: now.deny_hosts,
            ..then.clone()
        };
        let checkpoint = Some(snapshot.record.checkpoint.clone());
        let boot_spec = BootSpec { config, checkpoint, artifacts: snapshot.artifacts.clone() };
        let live = self.restore_instance(&boot_spec, false).await?;
        let envs = secrets::variables(&gained, &boot_spec.config.injected_headers);
        let (name, configured) = (live.instance.name().to_owned(), live.configure(envs).await);
        let live = self.engine.teardown.destroy_on_error(&name, configured.map(|()| live)).await?;
        let installed = self.record_instance(live, |record| {
            (record.config, record.checkpoint) =
                (boot_spec.config.clone(), boot_spec.checkpoint.clone());
            (record.rollback, record.rollback_for_terminal) = (None, None);
            (record.damaged_at, record.initial) = (None, None);
        });
        let live = installed.await?;
        let old = self.detach_instance(Code::Interrupted.because(
            "the sandbox was rolled back to a snapshot while this call was in progress, so what \
             the call did is undone",
        ));
        self.live = Some(live);
        self.sandbox.gateway().set_policy(network_policy::policy(&boot_spec.config)).await;
        secrets::tell_gateway(self.sandbox.gateway(), &self.sandbox.id, &boot_spec.config);
        self.sandbox.add_notes(mounts::not_rolled_back(&boot_spec.config.mounts));
        self.lifecycle.done(Step::Wake);
        self.lifecycle.set_changed(false);
        self.mark_used();
        self.destroy(old).await;
        *self.sandbox.artifacts() = Some(boot_spec.artifacts);
        self.engine.storage.collect_garbage().await;
        Ok(())
    }

    async fn resize_disk(&self, disk_mb: u64) -> Result<()> {
        let meter = self.live.as_ref().map(|live| live.instance.meter.clone());
        blocking(move || Ok(meter.map_or(Ok(()), |meter| meter.disk.resize(disk_mb))?)).await
    }

    fn resize(&self, cpus: f64, memory_mb: u64) -> Result<()> {
        Ok(self.live.iter().try_for_each(|live| live.instance.meter.resize(cpus, memory_mb))?)
    }
}
