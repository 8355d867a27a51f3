//! Takes in a sandbox that no live host has.
//!
//! It is fetched before it is claimed. So if that fails, or its host is back first, it stays there
//! with all that was never uploaded.

use std::sync::Arc;

use jiff::Timestamp;

use super::placement::Needs;
use super::records::{Standing, Upload};
use super::requests::Request;
use super::{Member, detached, moving, retry};
use crate::cluster::directory::Row;
use crate::engine::sandbox::boot::BootSpec;
use crate::engine::sandbox::{TaskCommand, initial_envs, ports};
use crate::engine::{Code, Engine, Error, Result, Sandbox, blocking};
use crate::store::{Durability, Holding, Initial, Record, Rollback, SandboxConfig};

impl Member {
    /// Has the best host that can take the sandbox do so. Returns that host.
    pub(super) async fn rehome(self: &Arc<Self>, row: &Row<Record>) -> Result<String> {
        let (record, mut refusal) = (&row.record, None);
        if row.has_live_host && row.host.as_ref() == Some(&self.host_id) {
            return self.take_over(record.id.clone()).await.map(|()| self.host_id.clone());
        }
        self.check_is_free(row)?;
        let memory_mb = record.checkpoint.as_ref().map_or(0, |it| it.memory_bytes >> 20);
        let needs = Needs { source: record.config.image_digest.clone(), memory_mb };
        for host in self.candidates(&needs) {
            match self.ask::<()>(&host, Request::TakeOver { id: record.id.clone() }).await {
                Ok(()) => {
                    self.note_placed(&host, &needs);
                    return Ok(host);
                }
                Err(error) => refusal = refusal.or(Some(error)),
            }
            let now = self.directory.get::<Record>(&record.id).await?;
            if let Some(host) = now.filter(|it| it.has_live_host).and_then(|it| it.host) {
                return Ok(host);
            }
        }
        let error = refusal.unwrap_or_else(|| retry("no host can take it"));
        let code = if error.code == Code::Interrupted { Code::Unavailable } else { error.code };
        Err(Error { code, ..error.context(format_args!("sandbox {} has no host", record.id)) })
    }

    /// Succeeds too if it is here already, or has ended.
    pub(super) async fn take_over(self: &Arc<Self>, id: String) -> Result<()> {
        let member = self.clone();
        detached(async move {
            let (engine, _alone) = (member.engine()?, member.moves.lock(&id).await);
            if let Some(own) = engine.sandboxes.of_any_owner(&id) {
                return (member.standing(&own) == Standing::Held)
                    .then_some(())
                    .ok_or_else(|| moving(&id));
            }
            let Some(row) = member.directory.get::<Record>(&id).await?.filter(|it| !it.has_ended)
            else {
                return Ok(());
            };
            let taken = member.take(&engine, row).await;
            engine.storage.collect_garbage().await;
            taken
        })
        .await
    }

    pub(super) fn check_is_free(&self, row: &Row<Record>) -> Result<()> {
        let (id, host) = (&row.record.id, self.name_of(row.host.as_deref().unwrap_or_default()));
        self.check_lease()?;
        if row.record.config.has_mounts() {
            return Err(retry(format_args!(
                "sandbox {id} has a mount or volume on the host {host}, and waits until that is back"
            )));
        }
        match row.has_live_host {
            true => Err(moving(id)),
            false if row.is_given_up || self.lease.may_judge_others() => Ok(()),
            false => Err(self.silent(&host, id)),
        }
    }

    async fn take(self: &Arc<Self>, engine: &Arc<Engine>, row: Row<Record>) -> Result<()> {
        let (id, owner) = (row.record.id.clone(), row.record.owner.clone());
        let (names, stamp) = ((&*id, &*owner), (row.epoch, row.version));
        if row.host.as_ref() == Some(&self.host_id) {
            // The last daemon has died between two steps of an ending, or of a takeover.
            let (store, id) = (engine.storage.store.clone(), id.clone());
            let ended = blocking(move || Ok(store.tombstone_of_any_owner(&id)?)).await?;
            if let Some(record) = ended {
                return Ok(self.directory.end(names, stamp, &record).await.map(drop)?);
            }
        } else {
            self.check_is_free(&row)?;
        }
        let upload: Upload = self.directory.upload_of(&id, stamp).await?.ok_or_else(|| {
            retry(format_args!(
                "sandbox {id} has not been uploaded, and waits until its host is back"
            ))
        })?;
        let sandbox = self.fetch_sandbox(engine, &row, upload).await?;
        let record = sandbox.record().clone();
        engine.sandboxes.lock().check_open()?;
        if !self.directory.claim(names, stamp, &record).await? {
            return Err(moving(&id));
        }
        sandbox.record_writer(&engine.storage).await.commit(Durability::Synced, |_| {}).await?;
        let is_open = {
            let mut registry = engine.sandboxes.lock();
            registry.restore(sandbox.clone());
            registry.check_open().is_ok()
        };
        if !is_open {
            sandbox.mailbox.close();
        }
        sandbox.timeline.note("move", &format!("to the host {}", self.name));
        tracing::info!(sandbox = id, is_whole = row.is_uploaded, "taken over");
        sandbox.command(TaskCommand::Check);
        Ok(())
    }

    /// It is in no registry yet.
    async fn fetch_sandbox(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        row: &Row<Record>,
        upload: Upload,
    ) -> Result<Arc<Sandbox>> {
        let Upload { config, checkpoint, envs, origin, timeline } = upload;
        let owner: crate::engine::Owner = row.record.owner.parse()?;
        let whose = owner.clone();
        let fetch =
            self.transfer(move |it| it.fetch(&whose, (&config, checkpoint.as_ref()), &origin));
        let BootSpec { config, checkpoint, mut artifacts } = fetch.await?;
        if let Some(envs) = envs.as_ref().filter(|it| !it.is_empty()) {
            let file =
                artifacts.initial_envs.insert(engine.storage.initial_envs.acquire(&row.record.id));
            initial_envs::write(file.clone(), envs).await?;
        }
        let mut last = row.record.clone();
        let to = checkpoint.as_ref().filter(|_| envs.is_none()).map_or(last.created_at, |it| it.at);
        // A notice of a smaller loss must not stand for this one.
        for unreported in [&mut last.rollback, &mut last.rollback_for_terminal] {
            unreported.take_if(|it| !row.is_uploaded && it.files_to().is_none_or(|time| time > to));
        }
        let has_jobs = checkpoint.as_ref().is_some_and(|it| !it.jobs.is_empty());
        let record = Record {
            config: with_settings_of(config, last.config.clone()),
            checkpoint,
            initial: envs.as_ref().map(|it| Initial { has_envs: !it.is_empty() }),
            instance: None,
            wake_on_start: has_jobs
                && last.suspension.is_none()
                && (last.wake_on_start || last.instance.is_some()),
            ports: ports::keep_or_replace(engine, &owner, &last.ports),
            holding: Some(Holding {
                host: self.name.clone(),
                epoch: row.epoch + 1,
                uploaded_state: row.uploaded_state.clone(),
                uploaded_at: Some(to),
            }),
            ..last
        };
        let sandbox = Sandbox::new(engine, owner, record, artifacts, false);
        if !row.is_uploaded {
            let host = self.name_of(row.host.as_deref().unwrap_or_default());
            let (cause, at) = (format!("its host {host} was lost"), Some(Timestamp::now()));
            sandbox.note_rollback(Rollback {
                to,
                at,
                to_start: envs.is_some(),
                cause,
                reboot: None,
            });
        }
        if let Some(name) = timeline {
            let target = sandbox.clone();
            let fetched = self.transfer(move |it| it.fetch_timeline(&target, &name)).await;
            fetched.unwrap_or_else(|it| {
                tracing::warn!(sandbox = sandbox.id, "its timeline is lost: {it}")
            });
        }
        Ok(sandbox)
    }
}

/// What a caller has changed since the upload still holds, above all what it may reach.
fn with_settings_of(saved: SandboxConfig, latest: SandboxConfig) -> SandboxConfig {
    SandboxConfig {
        cpus: latest.cpus,
        memory_mb: latest.memory_mb.max(saved.memory_mb),
        disk_mb: saved.disk_mb.max(if saved.runsc.sized_overlay { 0 } else { latest.disk_mb }),
        network: if saved.linked { latest.network } else { saved.network },
        allow_hosts: latest.allow_hosts,
        deny_hosts: latest.deny_hosts,
        secrets: latest.secrets,
        injected_headers: latest.injected_headers,
        public_traffic: latest.public_traffic,
        request_host: latest.request_host,
        ..saved
    }
}
