//! The routes that pause and resume a sandbox, and set when it ends.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{post, put};
use futures_util::future::OptionFuture;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::Value;

use super::body::Json;
use super::client::Client;
use super::error::Result;
use super::sandboxes::{DEFAULT_TIMEOUT, connection, suspension};
use super::{Routes, Shared};
use crate::service::{self, Call, Code, Expiry, NO_LIFETIME, Record, Suspension, Update};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Resumption {
    timeout: Option<u32>,
    memory: Option<bool>,
    cpu_count: Option<f64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    auto_pause: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Pause {
    memory: Option<bool>,
    /// A pause that cannot save the sandbox whole always fails.
    #[serde(rename = "requireHealthyGuest")]
    _is_strict: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Timeout {
    timeout: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Refresh {
    duration: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Retention {
    paused_retention_seconds: Option<u32>,
}

pub fn routes() -> Routes {
    let resume = async |shared, client, id, body| {
        connect(shared, client, id, body).await.map(|(_, it)| (StatusCode::CREATED, it))
    };
    Router::new()
        .route("/sandboxes/{id}/connect", post(connect))
        .route("/v2/sandboxes/{id}/connect", post(connect))
        .route("/sandboxes/{id}/resume", post(resume))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/refreshes", post(refresh))
        .route("/sandboxes/{id}/paused-retention", put(set_retention))
}

async fn connect(
    State(shared): State<Arc<Shared>>,
    client: Client,
    Path(id): Path<String>,
    Json(asked): Json<Resumption>,
) -> Result<(StatusCode, Json<Value>)> {
    let work = async move |call: Call| {
        let restarts = |record: &Record| {
            record
                .suspension
                .is_some_and(|it| it == Suspension::FilesOnly || asked.memory == Some(false))
        };
        // A second restart would end what the caller of the first has started.
        let turn = restarts(&call.record(&id).await?)
            .then(|| shared.restarts.of(&call.owner).acquire_owned());
        let _turn = OptionFuture::from(turn).await;
        let (record, timeout) = (call.record(&id).await?, asked.timeout.unwrap_or(DEFAULT_TIMEOUT));
        if record.suspension.is_none() {
            return Ok((StatusCode::OK, extend(&call, record, timeout).await?));
        }
        let (cpus, memory_mb, restart) = (asked.cpu_count, asked.memory_mb, restarts(&record));
        if restart || cpus.is_some() || memory_mb.is_some() {
            call.update(&id, Update { cpus, memory_mb, restart, ..Update::default() }).await?;
        }
        // It gets a deadline only once it is awake, so one that cannot wake stays paused.
        let _awake = call.enter(&id).await?;
        let suspends = asked.auto_pause.map(|pauses| pauses.then_some(Suspension::WithMemory));
        let expiry =
            Expiry { suspends: suspends.unwrap_or(record.expiry.suspends), ..record.expiry };
        // One that was not made through this API gets no end that would lose its work.
        let has_end = expiry.lifetime_seconds.is_some() || expiry.suspends.is_some();
        let update = Update {
            max_alive_time: Some(if has_end { timeout.into() } else { NO_LIFETIME }),
            expiry: Some(expiry),
            ..Update::default()
        };
        Ok((StatusCode::CREATED, call.update(&id, update).await?.0.record))
    };
    let (status, record) = client.call("e2b.sandbox.connect", work).await?;
    Ok((status, Json(connection(&client, &record))))
}

async fn pause(
    client: Client,
    Path(id): Path<String>,
    Json(asked): Json<Pause>,
) -> Result<StatusCode> {
    let work = async move |call: Call| {
        let before = call.record(&id).await?;
        if before.suspension.is_some() {
            return Err(Code::Conflict.because("the sandbox is paused already"));
        }
        let suspend = Some(suspension(asked.memory));
        let paused =
            call.update(&id, Update { suspend, hibernate: true, ..Update::default() }).await;
        if paused.is_err() {
            let left =
                before.deadline.map(|end| Timestamp::now().duration_until(end).as_secs_f64());
            let max_alive_time =
                Some(left.map_or(NO_LIFETIME, |left| left.max(DEFAULT_TIMEOUT.into())));
            let _ = call.update(&id, Update { max_alive_time, ..Update::default() }).await;
        }
        // The SDKs take a conflict to mean that all is well.
        paused.map(drop).map_err(|error| match error.code {
            Code::Conflict => service::Error { code: Code::Unavailable, ..error },
            _ => error,
        })
    };
    client.call("e2b.sandbox.pause", work).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_timeout(
    client: Client,
    Path(id): Path<String>,
    Json(Timeout { timeout }): Json<Timeout>,
) -> Result<StatusCode> {
    let work = async move |call: Call| {
        require_running(&call.record(&id).await?)?;
        let update = Update { max_alive_time: Some(timeout.into()), ..Update::default() };
        match call.update(&id, update).await {
            // A timeout of zero has taken effect already.
            Err(error) if error.code == Code::Ended && timeout == 0 => Ok(()),
            updated => updated.map(drop),
        }
    };
    client.call("e2b.sandbox.timeout", work).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn refresh(
    client: Client,
    Path(id): Path<String>,
    Json(asked): Json<Refresh>,
) -> Result<StatusCode> {
    let work = async move |call: Call| {
        let record = call.record(&id).await?;
        require_running(&record)?;
        extend(&call, record, asked.duration.unwrap_or(DEFAULT_TIMEOUT)).await
    };
    client.call("e2b.sandbox.timeout", work).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_retention(
    client: Client,
    Path(id): Path<String>,
    Json(asked): Json<Retention>,
) -> Result<StatusCode> {
    let work = async move |call: Call| {
        let retention_seconds = check_retention(asked.paused_retention_seconds)?;
        let expiry = Some(Expiry { retention_seconds, ..call.record(&id).await?.expiry });
        call.update(&id, Update { expiry, ..Update::default() }).await
    };
    client.call("e2b.sandbox.retention", work).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// It never shortens a sandbox's life, so one that has no end gets none.
async fn extend(call: &Call, record: Record, seconds: u32) -> service::Result<Record> {
    let wanted = Timestamp::now() + SignedDuration::from_secs(seconds.into());
    if record.deadline.is_none_or(|end| end >= wanted) {
        return Ok(record);
    }
    let update = Update { max_alive_time: Some(seconds.into()), ..Update::default() };
    Ok(call.update(&record.id, update).await?.0.record)
}

/// As on E2B. A short one is more likely a slip than a wish to lose the sandbox.
pub fn check_retention(seconds: Option<u32>) -> service::Result<Option<u32>> {
    if seconds.is_some_and(|seconds| seconds < 3600) {
        return Err(
            Code::InvalidArgument.because("a paused sandbox is kept for at least 3600 seconds")
        );
    }
    Ok(seconds)
}

pub fn require_running(record: &Record) -> service::Result<()> {
    let paused =
        || Code::Ended.because(format!("sandbox {} is paused; connect to it first", record.id));
    record.suspension.is_none().then_some(()).ok_or_else(paused)
}
