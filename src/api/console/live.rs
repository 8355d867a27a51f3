//! The one stream that keeps a screen up to date. It sends the screen's data whenever that differs,
//! and looks again after an event, or else every so often for the figures that have none.
//!
//! So a page that stays open is one call, and one line of the audit log.

use std::time::Duration;

use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::client::{Client, Frames, Json};
use super::views;
use crate::service::{
    Call, Event, EventType, Result, Sampler, Search, StreamItem, Subscription, Watched,
};

/// However many events come, a screen is not worked out more often than this.
const LEAST_INTERVAL: Duration = Duration::from_millis(200);
const MOST_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(tag = "screen", rename_all = "snake_case")]
pub enum Screen {
    Sandboxes { search: Search },
    Sandbox { id: String },
    Snapshots,
    Images,
    Volumes,
    Secrets,
    Host,
}

impl Screen {
    fn interval(&self) -> Duration {
        Duration::from_secs(match self {
            Self::Sandboxes { .. } | Self::Sandbox { .. } => 1,
            Self::Images | Self::Host => 2,
            Self::Snapshots | Self::Volumes | Self::Secrets => 5,
        })
    }

    fn shows(&self, event: &Event) -> bool {
        use EventType::*;
        match (self, event.kind) {
            (Self::Sandbox { id }, _) => event.sandbox_id.as_ref() == Some(id),
            (Self::Sandboxes { .. }, Sandbox | Job) | (Self::Snapshots, Sandbox | Snapshot) => true,
            (Self::Images, Image) | (Self::Volumes, Volume) | (Self::Secrets, Secret) => true,
            _ => false,
        }
    }
}

struct Live {
    client: Client,
    call: Call,
    frames: Frames,
    screen: Screen,
    watched: Option<Watched>,
    sampler: Sampler,
    /// The watched sandbox has reached or been denied a host since its hosts were sent.
    has_new_hosts: bool,
}

pub async fn stream(client: Client, Json(mut screen): Json<Screen>) -> Response {
    client.clone().stream("console.watch", async move |call, frames| {
        let (owner, version) = (call.owner.to_string(), env!("CARGO_PKG_VERSION"));
        let hello = json!({"owner": owner, "is_admin": call.is_admin(), "version": version});
        frames.send(json!({"hello": hello})).await?;
        let mut watched = None;
        if let Screen::Sandbox { id } = &mut screen {
            *id = watched.insert(call.watch(id).await?).id().into();
        }
        let events = match &watched {
            Some(watched) => watched.follow()?,
            None => call.events().await?,
        };
        let (cancel, sampler) = (call.cancel.clone(), Sampler::default());
        let live = Live { client, call, frames, screen, watched, sampler, has_new_hosts: false };
        cancel.run_until_cancelled(live.run(events)).await.unwrap_or(Ok(()))
    })
}

impl Live {
    async fn run(mut self, events: Subscription) -> Result<()> {
        self.send_history().await?;
        let mut sent = Value::Null;
        // The page then connects again, and is told that it is signed out.
        while self.client.check_session().await.is_ok() {
            let began = Instant::now();
            let view = self.view().await?;
            if view != sent {
                self.frames.send(json!({"view": view})).await?;
                sent = view;
            }
            if let (Some(watched), true) = (&self.watched, std::mem::take(&mut self.has_new_hosts))
            {
                self.frames.send(json!({"hosts": watched.history().await?.hosts})).await?;
            }
            // A screen that is slow to work out gets at most a tenth of a core.
            let earliest = began + (began.elapsed() * 10).clamp(LEAST_INTERVAL, MOST_INTERVAL);
            let mut due = earliest.max(began + self.screen.interval());
            loop {
                let item = tokio::select! {
                    biased;
                    () = sleep_until(due) => break,
                    item = events.next() => item,
                };
                if self.accept(item).await? {
                    due = earliest;
                }
            }
        }
        Ok(())
    }

    /// Returns whether the screen may have changed.
    async fn accept(&mut self, item: StreamItem) -> Result<bool> {
        match item {
            StreamItem::Event(event) => {
                let is_shown = self.screen.shows(&event);
                self.has_new_hosts |= is_shown && event.kind == EventType::Network;
                Ok(is_shown)
            }
            StreamItem::Overflow => self.send_history().await.map(|()| true),
            change => self.frames.send(json!(change)).await.map(|()| false),
        }
    }

    async fn send_history(&self) -> Result<()> {
        let Some(watched) = &self.watched else { return Ok(()) };
        self.frames.send(json!({"history": watched.history().await?})).await
    }

    async fn view(&mut self) -> Result<Value> {
        let Self { call, sampler, .. } = self;
        match (&self.screen, &self.watched) {
            (_, Some(watched)) => Ok(views::sandbox(call, watched.glance(sampler).await?)),
            (Screen::Sandboxes { search }, _) => views::sandboxes(call, search, sampler).await,
            (Screen::Sandbox { .. }, None) => Ok(Value::Null),
            (Screen::Snapshots, _) => views::snapshots(call).await,
            (Screen::Images, _) => views::images(call).await,
            (Screen::Volumes, _) => Ok(json!(call.list_volumes().await?)),
            (Screen::Secrets, _) => Ok(json!(call.list_secrets())),
            (Screen::Host, _) => views::host(call).await,
        }
    }
}
