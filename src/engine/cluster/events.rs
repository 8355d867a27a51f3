//! Brings an owner's events from every host into one subscription.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio_util::task::AbortOnDropHandle;

use super::Member;
use super::requests::Request;
use crate::cluster::Stream;
use crate::engine::events::Feeder;
use crate::engine::{Owner, StreamItem, Subscription};

type Readers = HashMap<String, AbortOnDropHandle<()>>;

impl Member {
    /// Returns once every host that answers is sending.
    pub async fn add_others_events(
        self: &Arc<Self>,
        owner: &Owner,
        subscription: &mut Subscription,
    ) {
        let (member, owner, feeder, mut readers) =
            (self.clone(), owner.clone(), subscription.feeder(), Readers::new());
        self.read_new_hosts(&owner, &feeder, &mut readers).await;
        subscription.keep(tokio::spawn(async move {
            loop {
                tokio::time::sleep(member.lease.heartbeat()).await;
                readers.retain(|_, reader| !reader.is_finished());
                member.read_new_hosts(&owner, &feeder, &mut readers).await;
            }
        }));
    }

    pub(super) async fn send_events(
        &self,
        owner: &Owner,
        Stream { mut incoming, mut outgoing }: Stream,
    ) -> std::io::Result<()> {
        let subscribed = self.engine().and_then(|engine| engine.events.subscribe(owner, None));
        let subscription = subscribed.map_err(std::io::Error::other)?;
        outgoing.send(&()).await?;
        loop {
            tokio::select! {
                item = subscription.next() => outgoing.send(&item).await?,
                () = incoming.closed() => return Ok(()),
            }
        }
    }

    async fn read_new_hosts(&self, owner: &Owner, feeder: &Feeder, readers: &mut Readers) {
        let read = async |host: String| {
            let mut stream =
                self.connect(&host, Some(&Request::Events { owner: owner.clone() })).await.ok()?;
            stream.incoming.receive::<()>().await.ok()?;
            let feeder = feeder.clone();
            let reader = tokio::spawn(async move {
                let mut stream = stream;
                while let Ok(item) = stream.incoming.receive::<StreamItem>().await {
                    feeder.push(item);
                }
                drop(stream);
            });
            Some((host, AbortOnDropHandle::new(reader)))
        };
        let mut hosts = self.other_live_hosts();
        hosts.retain(|host| !readers.contains_key(host));
        let new = join_all(hosts.into_iter().map(read)).await;
        readers.extend(new.into_iter().flatten());
    }
}
