//! Brings the host into its cluster, with all that it had as a single host.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};

use super::hosts::Profile;
use super::replica::{self, Item};
use super::{Failures, Member};
use crate::cluster::catalog::{Expected, Place};
use crate::engine::{Engine, Error, Result, blocking};
use crate::store::Holding;

impl Member {
    /// Every record has been read, and no sandbox has a task yet.
    pub(in crate::engine) async fn join(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
    ) -> anyhow::Result<()> {
        let _ = self.engine.set(Arc::downgrade(engine));
        if !self.has_joined() {
            self.bring_catalog(engine).await?;
        }
        for sandbox in engine.sandboxes.lock().all() {
            let (mut record, host) = (sandbox.record(), self.name.clone());
            record.holding = Some(Holding { host, ..record.holding.take().unwrap_or_default() });
        }
        let profile = Profile::of(self, engine).await?;
        self.view.write().own.0 = profile.into();
        self.measure_load().await?;
        self.note_named_images(engine)?;

        let mut failures = Failures::default();
        let pulse = loop {
            let renewed = self.renew().await;
            failures.note("join the cluster", &renewed.clone().map(drop));
            match renewed {
                Ok(pulse) if self.lease.is_held() => break pulse,
                Ok(_) => {}
                Err(_) => tokio::time::sleep(self.lease.heartbeat()).await,
            }
        };
        let _ = self.heartbeat.set(self.start_heartbeat(pulse));
        self.pin_cpu_features(engine);
        let secrets = &engine.network.secrets;
        self.share_file("the gateway's authority", &secrets.authority_path(), || {
            secrets.open_authority().map(drop)
        })
        .await?;

        tokio::spawn(self.clone().serve_peers());
        self.start_outbox(engine);
        self.start_upkeep(engine);
        self.broadcast_change(None).await;
        Ok(())
    }

    /// Makes a file the same on every host: as the first host to come has it, after `create`.
    pub async fn share_file(
        &self,
        name: &str,
        path: &Path,
        create: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let place = Place::new(replica::FILE, "", name);
        if self.replica.get(&place).is_none() {
            let text = create().and_then(|()| Ok(std::fs::read_to_string(path)?))?;
            self.put(&place, &Item::File(text), Expected::Absent).await?;
        }
        let item = self.replica.get(&place).context("the catalog has lost a file")?.0;
        if let Item::File(text) = &*item
            && std::fs::read_to_string(path).ok().as_ref() != Some(text)
        {
            let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
            draft.write_all(text.as_bytes())?;
            draft.persist(path)?;
        }
        Ok(())
    }

    /// New sandboxes see only the features that every host has, and so can wake on any.
    fn pin_cpu_features(&self, engine: &Engine) {
        let view = self.view.read();
        let (own, mut common) = (&view.own.0.cpu_features, view.own.0.cpu_features.clone());
        for host in view.hosts.values().filter(|it| !it.profile.cpu_features.is_empty()) {
            common.retain(|feature| host.profile.cpu_features.contains(feature));
        }
        if common.len() < own.len() {
            let hidden: Vec<_> = own.iter().filter(|it| !common.contains(it)).collect();
            tracing::info!(
                "new sandboxes go without CPU features that another host lacks: {hidden:?}"
            );
            engine.runtime.pin_cpu_features(&common);
        }
    }

    /// Nothing is changed if any of it would hide, or be hidden by, what the cluster has.
    async fn bring_catalog(self: &Arc<Self>, engine: &Arc<Engine>) -> anyhow::Result<()> {
        let (store, mut own) = (engine.storage.store.clone(), self.local_items(engine)?);
        let tokens = store.tokens()?;
        own.extend(
            tokens.iter().map(|it| (replica::token_place(&it.name), Item::Token(it.clone()))),
        );
        self.check_clashes(&own).await?;
        for (place, item) in &own {
            let expected =
                if matches!(item, Item::Token(_)) { Expected::Unknown } else { Expected::Absent };
            self.write(place, item, expected).await?;
        }
        // Another host may have been joining too.
        self.check_clashes(&own).await?;
        let member = self.clone();
        let noted = blocking(move || {
            member.note_joined()?;
            tokens.iter().try_for_each(|it| store.remove_token(&it.name)).map_err(Error::from)
        });
        Ok(noted.await?)
    }

    async fn check_clashes(&self, own: &[(Place, Item)]) -> anyhow::Result<()> {
        let theirs = self.read_catalog().await?;
        let clashes: Vec<_> = own
            .iter()
            .filter(|(place, item)| {
                theirs.get(place).is_some_and(|it| item.clashes_with(it.as_ref()))
            })
            .map(|(Place { kind, owner, name }, _)| match &**owner {
                "" => format!("the {kind} {name}"),
                _ => format!("the {kind} {name} of {owner}"),
            })
            .collect();
        ensure!(
            clashes.is_empty(),
            "this host cannot join, because the cluster has or has removed others of the same names \
             as {}; start it without its [cluster] table, and remove or rename those",
            clashes.join(", ")
        );
        Ok(())
    }

    /// All but tokens, which move to the cluster for good, and snapshots, which are uploaded first.
    pub(super) fn local_items(&self, engine: &Engine) -> Result<Vec<(Place, Item)>> {
        let secrets = engine.network.secrets.all().into_iter().map(|it| replica::secret_item(&it));
        let volumes = engine.volumes.all().into_iter().map(|it| self.volume_item(it.record()));
        let images = engine.storage.images.list_all()?.into_iter().map(super::images::item);
        Ok(secrets.chain(volumes).chain(images).collect())
    }
}
