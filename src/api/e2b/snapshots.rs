//! The routes that take and list snapshots, and fork a sandbox. A snapshot is deleted as a template.

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::{get, post};
use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Routes;
use super::body::{Json, Query};
use super::client::Client;
use super::error::{ApiError, Result, unsupported};
use super::listing::{self, Order, Page};
use super::sandboxes::{DEFAULT_TIMEOUT, connection};
use crate::service::{Call, Code, Expiry, NewSandbox, NewSnapshot, SnapshotInfo};

const MAX_FORKS: u32 = 100;
/// A fork's snapshot is deleted at once. This is in case the daemon dies first.
const FORK_SNAPSHOT_SECONDS: f64 = 600.0;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Taking {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Search {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    next_token: Option<String>,
    limit: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fork {
    timeout: Option<u32>,
    count: Option<u32>,
}

pub fn routes() -> Routes {
    Router::new()
        .route("/sandboxes/{id}/snapshots", post(take))
        .route("/sandboxes/{id}/fork", post(fork))
        .route("/snapshots", get(list))
}

async fn take(
    client: Client,
    Path(id): Path<String>,
    Json(Taking { name, memory }): Json<Taking>,
) -> Result<(StatusCode, Json<Value>)> {
    if memory == Some(false) {
        return Err(unsupported("snapshots without memory").into());
    }
    let new = NewSnapshot { replace: name.is_some(), name, max_alive_time: None };
    let work = async move |call: Call| {
        if let Some(name) = &new.name
            && !call.templates(Some(&name.to_lowercase())).await?.is_empty()
        {
            return Err(Code::Conflict.because("a template has that name; choose another"));
        }
        call.create_snapshot(&id, new).await
    };
    Ok((StatusCode::CREATED, Json(describe(&client.call("e2b.snapshot.create", work).await?))))
}

async fn list(client: Client, Query(search): Query<Search>) -> Result<Page> {
    let all = client.call("e2b.snapshot.list", async |call| call.all_snapshots().await).await?;
    let found = all.iter().filter(|it| {
        search.sandbox.as_ref().is_none_or(|id| *id == it.record.sandbox)
            && search.name.as_ref().is_none_or(|name| it.is_called(name))
    });
    let entries = found.map(|it| (it.record.created_at, it.record.id.clone(), describe(it)));
    Ok(listing::page(entries, Order::Desc, search.next_token.clone(), search.limit))
}

async fn fork(
    client: Client,
    Path(id): Path<String>,
    Json(asked): Json<Fork>,
) -> Result<(StatusCode, Json<Vec<Value>>)> {
    let (count, timeout) = (asked.count.unwrap_or(1), asked.timeout.unwrap_or(DEFAULT_TIMEOUT));
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(Code::InvalidArgument
            .because(format!("give a count from 1 to {MAX_FORKS}"))
            .into());
    }
    let work = async move |call: Call| {
        let source = call.record(&id).await?;
        let max_alive_time = Some(FORK_SNAPSHOT_SECONDS.min(call.max_alive_time()));
        let new = NewSnapshot { name: None, replace: false, max_alive_time };
        let snapshot = call.create_snapshot(&id, new).await?.record.id;
        let copy = |_| {
            let new = NewSandbox {
                from_snapshot: Some(snapshot.clone()),
                max_alive_time: Some(timeout.into()),
                expiry: Expiry {
                    lifetime_seconds: Some(timeout.max(DEFAULT_TIMEOUT)),
                    ..source.expiry
                },
                metadata: source.metadata.clone(),
                template: source.template.clone(),
                ..NewSandbox::default()
            };
            call.create(new, false)
        };
        let copies = join_all((0..count).map(copy)).await;
        let _it_expires_anyway = call.delete_snapshot(&snapshot).await;
        Ok(copies)
    };
    let copies = client.call("e2b.sandbox.fork", work).await?.into_iter().map(|copy| match copy {
        Ok(copy) => json!({"sandbox": connection(&client, &copy.sandbox.record)}),
        Err(error) => json!({"error": ApiError::from(error).to_json()}),
    });
    Ok((StatusCode::CREATED, Json(copies.collect())))
}

fn describe(SnapshotInfo { record, .. }: &SnapshotInfo) -> Value {
    // A name stays good when a newer snapshot takes it over.
    json!({"snapshotID": record.name.as_ref().unwrap_or(&record.id), "names": Vec::from_iter(&record.name)})
}
