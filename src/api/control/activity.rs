//! The control requests that look on: `logs`, `events` and `top`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Event;
use super::session::Session;
use crate::service::{
    Call, Code, Description, Error, Glance, Result, Sampler, Search, Sort, State, StreamItem,
    Subscription, Watched,
};

const TOP_INTERVAL: Duration = Duration::from_secs(1);

/// What a sandbox uses.
#[derive(Serialize, Deserialize)]
pub struct Usage {
    pub sandbox_id: String,
    pub sandbox_name: Option<String>,
    pub state: State,
    /// Of one core, over the last second.
    pub cpu_percent: f64,
    pub cpu_seconds: f64,
    pub cpus: f64,
    pub memory_used_mb: u64,
    pub memory_mb: u64,
    pub disk_used_mb: u64,
    pub disk_mb: u64,
}

impl Session<'_> {
    pub async fn timeline(&self, call: &Call, sandbox: &str, follow: bool) -> Result<()> {
        let watched = call.watch(sandbox).await?;
        let stream = follow.then(|| watched.follow()).transpose()?;
        self.send_entries(&watched).await?;
        self.send(Event::CaughtUp, &[]).await?;
        let Some(stream) = stream else { return Ok(()) };
        // Its last event may have come before the stream began, or been lost in an overflow.
        let has_ended = async || call.record(watched.id()).await.is_err();
        if has_ended().await {
            return Ok(());
        }
        loop {
            // A sandbox that moves to another host leaves with no event.
            let Ok(item) = tokio::time::timeout(TOP_INTERVAL, self.next_item(&stream)).await else {
                match watched.check().await {
                    Err(error) if error.is_move => return Err(error),
                    Err(error) if error.code == Code::Ended => return Ok(()),
                    _ => continue,
                }
            };
            match item? {
                StreamItem::Overflow if has_ended().await => return Ok(()),
                StreamItem::Overflow => self.send_entries(&watched).await?,
                StreamItem::Event(it) if it.id == watched.id() && it.action == "destroy" => {
                    return Ok(());
                }
                item @ StreamItem::Entry(_) => self.send(Event::Item(item), &[]).await?,
                _ => {}
            }
        }
    }

    pub async fn events(&self, call: &Call) -> Result<()> {
        let stream = call.events().await?;
        self.send(Event::CaughtUp, &[]).await?;
        loop {
            self.send(Event::Item(self.next_item(&stream).await?), &[]).await?;
        }
    }

    /// Without names, it is about all that are awake.
    pub async fn top(&self, call: &Call, names: Vec<String>) -> Result<()> {
        let ids = futures_util::future::try_join_all(names.iter().map(|it| call.id_of(it))).await?;
        let (search, mut sampler) =
            (Search { sort: Sort::Cpu, ..Search::default() }, Sampler::default());
        for round in 0u64.. {
            let measured = if ids.is_empty() {
                let counts = call.overview(&search, 0, &mut sampler).await?.counts;
                let awake = counts.iter().filter(|it| it.0 != State::Hibernated).map(|it| it.1);
                call.overview(&search, awake.sum(), &mut sampler).await?.sandboxes
            } else {
                call.glance_at(&ids, &mut sampler).await?
            };
            // A share of the CPU takes two readings.
            if round > 0 {
                self.send(Event::Usage(measured.into_iter().map(usage).collect()), &[]).await?;
            }
            let pause = self.cancel.run_until_cancelled(tokio::time::sleep(TOP_INTERVAL));
            pause.await.ok_or_else(Error::cancelled)?;
        }
        Ok(())
    }

    async fn send_entries(&self, watched: &Watched) -> Result<()> {
        for entry in watched.history().await?.entries {
            self.send(Event::Item(StreamItem::Entry(entry.into())), &[]).await?;
        }
        Ok(())
    }

    async fn next_item(&self, stream: &Subscription) -> Result<StreamItem> {
        self.cancel.run_until_cancelled(stream.next()).await.ok_or_else(Error::cancelled)
    }
}

fn usage(Glance { description, cores, .. }: Glance) -> Usage {
    let Description { record, state, usage, .. } = description;
    let usage = usage.unwrap_or_default();
    Usage {
        sandbox_id: record.id,
        sandbox_name: record.name,
        state,
        cpu_percent: (cores * 1000.0).round() / 10.0,
        cpu_seconds: (usage.cpu_seconds * 100.0).round() / 100.0,
        cpus: record.config.cpus,
        memory_used_mb: usage.memory_bytes >> 20,
        memory_mb: record.config.memory_mb,
        disk_used_mb: usage.disk_bytes >> 20,
        disk_mb: record.config.disk_mb,
    }
}
