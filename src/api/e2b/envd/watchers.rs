//! Watching a folder, as a stream or by asking now and then.

use axum::Router;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::post;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{self, Message, Result};
use super::stream::Lines;
use super::{Visitor, filesystem};
use crate::api::e2b::Routes;
use crate::api::e2b::body::Json;
use crate::service::{self, Batch, Code, Follower, Lease, LogKind};
use crate::wire::{FileEvent, FileEventKind, NewWatcher};

/// The guest agent keeps less than this many batches for a watcher that nobody follows.
const MAX_BATCHES: usize = 4;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Watch {
    path: String,
    recursive: bool,
    include_entry: bool,
    /// Mounts and volumes can always be watched, for what this sandbox does to them.
    #[serde(rename = "allowNetworkMounts")]
    _on_mounts: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Watcher {
    watcher_id: String,
}

/// Removes its watcher when it is dropped.
struct Owned(Option<Follower>);

pub fn routes() -> Routes {
    Router::new()
        .route("/filesystem.Filesystem/WatchDir", post(watch))
        .route("/filesystem.Filesystem/CreateWatcher", post(create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(poll))
        .route("/filesystem.Filesystem/RemoveWatcher", post(remove))
}

async fn watch(visitor: Visitor, headers: HeaderMap, Message(asked): Message<Watch>) -> Response {
    connect::respond(&headers, &json!({"keepalive": {}}), async move |stream| {
        let (mut owned, mut lines) = (Owned(None), Lines::default());
        let follower = owned.0.insert(asked.start(&visitor).await?.1);
        stream.send(json!({"start": {}})).await?;
        loop {
            for event in events(&mut lines, &follower.next().await?)? {
                stream.send(json!({"filesystem": event})).await?;
            }
        }
    })
}

async fn create(visitor: Visitor, Message(asked): Message<Watch>) -> Result<Json<Value>> {
    Ok(Json(json!({"watcherId": asked.start(&visitor).await?.0})))
}

async fn poll(visitor: Visitor, Message(watcher): Message<Watcher>) -> Result<Json<Value>> {
    let work = async move |_, lease: Lease| {
        if !watcher.watcher_id.starts_with("watcher-") {
            return Err(Code::NotFound.because("the sandbox has no such watcher"));
        }
        let (mut follower, mut batch) =
            lease.follow_late(watcher.watcher_id, LogKind::Watcher).await?;
        let (mut lines, mut all) = (Lines::default(), Vec::new());
        for _ in 0..MAX_BATCHES {
            all.extend(events(&mut lines, &batch)?);
            if batch.events.last().is_none_or(|&byte| byte == b'\n') {
                break;
            }
            batch = follower.next_now().await?;
        }
        Ok(all)
    };
    Ok(Json(json!({"events": visitor.call("e2b.watcher.poll", work).await?})))
}

async fn remove(visitor: Visitor, Message(watcher): Message<Watcher>) -> Result<Json<Value>> {
    let work = async |_, lease: Lease| lease.unwatch(watcher.watcher_id).await;
    visitor.call("e2b.watcher.remove", work).await?;
    Ok(Json(json!({})))
}

impl Watch {
    async fn start(self, visitor: &Visitor) -> Result<(String, Follower)> {
        let id = format!("watcher-{}", hex::encode(rand::random::<[u8; 8]>()));
        let Self { path, recursive, include_entry: with_info, .. } = self;
        let new = NewWatcher { id: id.clone(), path, recursive, with_info };
        Ok((
            id,
            visitor
                .call_on_files("e2b.watcher.create", async |_, lease| lease.watch(new).await)
                .await?,
        ))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Follower::cancel);
    }
}

fn events(lines: &mut Lines, batch: &Batch) -> service::Result<Vec<Value>> {
    let lost = || {
        let text =
            "there were more changes than a watcher keeps, and some are lost; list the folder";
        Code::Conflict.because(text)
    };
    let describe = |FileEvent { kind, name, info }| {
        let kind = match kind {
            FileEventKind::Create => "EVENT_TYPE_CREATE",
            FileEventKind::Write => "EVENT_TYPE_WRITE",
            FileEventKind::Remove => "EVENT_TYPE_REMOVE",
            FileEventKind::Rename => "EVENT_TYPE_RENAME",
            FileEventKind::Chmod => "EVENT_TYPE_CHMOD",
            FileEventKind::Overflow => return Err(lost()),
        };
        Ok(json!({"name": name, "type": kind, "entry": info.as_ref().map(filesystem::entry)}))
    };
    if batch.skipped > 0 {
        return Err(lost());
    }
    lines.feed(&batch.events).into_iter().map(describe).collect()
}
