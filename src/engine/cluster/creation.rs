//! Places new sandboxes, and has their hosts create them, all or none.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;

use super::placement::Needs;
use super::requests::Request;
use super::{Member, retry};
use crate::engine::sandbox::batch;
use crate::engine::sandbox::launch::{Creation, Order};
use crate::engine::{Code, Engine, Error, MountSource, NewSandbox, Owner, Result};

/// What a sandbox of an image takes at first.
const NEW_SANDBOX_MB: u64 = 128;

impl Member {
    pub(in crate::engine) async fn create(
        self: &Arc<Self>,
        owner: &Owner,
        order: Order,
        cancel: &CancellationToken,
    ) -> Result<Vec<Creation>> {
        self.check_lease()?;
        order.count.map(|count| batch::check_count(count, &order.new)).transpose()?;
        let Some(name) = order.new.name.clone().filter(|_| order.new.reuse) else {
            return self.place(owner, order, cancel).await;
        };
        if let Some(existing) = self.reuse(owner, &name).await? {
            return Ok(vec![existing]);
        }
        match self.place(owner, order, cancel).await {
            // Another call has come first.
            Err(error) if error.code == Code::Conflict => {
                Ok(vec![self.reuse(owner, &name).await?.ok_or(error)?])
            }
            created => created,
        }
    }

    async fn reuse(self: &Arc<Self>, owner: &Owner, name: &str) -> Result<Option<Creation>> {
        let Some(row) = self.look_up(Some(owner), name).await?.filter(|it| !it.has_ended) else {
            return Ok(None);
        };
        let sandbox = self.describe_rows(owner, vec![row], true).await.pop();
        Ok(sandbox.map(|sandbox| Creation {
            sandbox,
            created: false,
            job: None,
            notes: Vec::new(),
        }))
    }

    async fn place(
        self: &Arc<Self>,
        owner: &Owner,
        mut order: Order,
        cancel: &CancellationToken,
    ) -> Result<Vec<Creation>> {
        let (engine, mut left) = (self.engine()?, order.count.unwrap_or(1));
        let (needs, required) = self.needs_of(&engine, owner, &mut order.new).await?;
        engine.capacity.check_count(owner, left)?;
        let (mut made, mut shunned, mut failure) = (Vec::new(), Vec::new(), None::<Error>);
        while left > 0 && failure.as_ref().is_none_or(|it| it.code == Code::Unavailable) {
            let shares = match &required {
                Some(host) => vec![(host.clone(), left)],
                None => self.spread(&needs, left, &shunned),
            };
            if shares.iter().all(|(host, _)| shunned.contains(host)) {
                break;
            }
            let create = async |(host, count): (String, usize)| {
                let order = Order { count: order.count.and(Some(count)), ..order.clone() };
                let created = match host == self.host_id {
                    true => engine.launch_here(owner, order, cancel).await,
                    false => {
                        self.ask_until(
                            &host,
                            Request::Create { owner: owner.clone(), order: order.into() },
                            cancel,
                        )
                        .await
                    }
                };
                (host, created)
            };
            for (host, created) in join_all(shares.into_iter().map(create)).await {
                match created {
                    Ok(created) => {
                        created.iter().for_each(|it: &Creation| {
                            self.routes
                                .set((owner.to_string(), it.sandbox.record.id.clone()), &host)
                        });
                        left -= created.len();
                        made.extend(created);
                    }
                    Err(error) => {
                        shunned.push(host);
                        failure = failure
                            .filter(|it| {
                                it.code != Code::Unavailable || error.code == Code::Unavailable
                            })
                            .or(Some(error));
                    }
                }
            }
        }
        if left == 0 {
            return Ok(made);
        }
        let error = failure.unwrap_or_else(|| retry("every host is draining"));
        Err(self.undo(owner, made, error).await)
    }

    /// Also returns the only host that will do, if there is one. A snapshot's name becomes its id.
    async fn needs_of(
        &self,
        engine: &Engine,
        owner: &Owner,
        new: &mut NewSandbox,
    ) -> Result<(Needs, Option<String>)> {
        let host_of = |source: &MountSource| match source {
            MountSource::Volume(name) => self.host_of_volume(owner, name),
            _ => Some(self.host_id.clone()),
        };
        let mut hosts: Vec<_> = new.mounts.iter().filter_map(|it| host_of(&it.source)).collect();
        let needs = match &mut new.from_snapshot {
            Some(name) => {
                let record = engine.snapshots.resolve(owner, name).await?;
                name.clone_from(&record.id);
                hosts.extend(self.host_needed_by(&record));
                Needs { source: record.id, memory_mb: record.checkpoint.memory_bytes >> 20 }
            }
            None => {
                let source =
                    engine.images.pick(owner, new.image.as_deref(), new.language)?.info.digest;
                Needs { source, memory_mb: NEW_SANDBOX_MB }
            }
        };
        hosts.sort();
        hosts.dedup();
        if hosts.len() > 1 {
            let names: Vec<_> = hosts.iter().map(|id| self.name_of(id)).collect();
            return Err(Code::Conflict.because(format!(
                "its mounts and volumes are on different hosts ({}); use only those of one",
                names.join(", ")
            )));
        }
        // A volume that is new is made on one host.
        let first = || self.candidates(&needs).into_iter().next();
        let required = hosts.pop().or_else(|| (!new.mounts.is_empty()).then(first)?);
        Ok((needs, required))
    }

    async fn undo(self: &Arc<Self>, owner: &Owner, made: Vec<Creation>, error: Error) -> Error {
        const CAUSE: &str = "the call that made it could not make them all";
        let kill = async |it: Creation| {
            let id = it.sandbox.record.id;
            self.kill(owner, &id, CAUSE).await.is_err().then_some(id)
        };
        let left: Vec<_> =
            join_all(made.into_iter().map(kill)).await.into_iter().flatten().collect();
        match left.join(", ") {
            ids if ids.is_empty() => error,
            ids => {
                let message = error.message.trim_start_matches("no sandbox was created: ").into();
                Error { message, ..error }
                    .halfway(format!("only these were created, and are yours to kill ({ids})"))
            }
        }
    }
}
