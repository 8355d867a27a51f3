//! The routes that make, describe and end a sandbox.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::body::{self, Json};
use super::client::Client;
use super::error::{Result, unsupported};
use super::network::{self, NetworkConfig};
use super::{ENVD_VERSION, Routes, Shared, templates};
use crate::service::{
    self, Call, Code, Expiry, MountSource, NewMount, NewSandbox, Owner, Record, Scope, Suspension,
};
use crate::wire::Envs;

/// As on E2B.
pub const DEFAULT_TIMEOUT: u32 = 300;
const MAX_REMEMBERED: usize = 1024;
/// The end of a sandbox that has none.
const NEVER: &str = "9999-01-01T00:00:00Z";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Creation {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    cpu_count: Option<f64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    /// Every sandbox is.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<NetworkConfig>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<Envs>,
    volume_mounts: Option<Vec<VolumeMount>>,
    /// The SDK starts that server itself, with a command that fails unless the template has it.
    #[serde(rename = "mcp")]
    _mcp: Option<Value>,
    iam: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VolumeMount {
    name: String,
    path: String,
}

/// The latest creations that had an idempotency key, with the id of what each has made.
#[derive(Default)]
pub struct Creations(Mutex<VecDeque<Remembered>>);

type Remembered = ((Owner, blake3::Hash), Arc<OnceCell<String>>);

pub fn routes() -> Routes {
    Router::new()
        .route("/sandboxes", post(create))
        .route("/v2/sandboxes", post(create))
        .route("/sandboxes/{id}", get(describe).delete(kill))
}

async fn create(
    State(shared): State<Arc<Shared>>,
    client: Client,
    headers: HeaderMap,
    Json(creation): Json<Creation>,
) -> Result<(StatusCode, Json<Value>)> {
    let key = body::text(&headers, "idempotency-key");
    let made = key.map(|key| shared.creations.slot(client.bearer.owner(), key)).unwrap_or_default();
    let work = async move |call: Call| {
        let create = async || {
            let created = call.create(creation.into_new(&call).await?, false).await?;
            Ok::<_, service::Error>(created.sandbox.record.id)
        };
        call.record(made.get_or_try_init(create).await?).await
    };
    let record = client.call("e2b.sandbox.create", work).await?;
    Ok((StatusCode::CREATED, Json(connection(&client, &record))))
}

async fn describe(client: Client, Path(id): Path<String>) -> Result<Json<Value>> {
    let record = client.call("e2b.sandbox.get", async move |call| call.record(&id).await).await?;
    let on_timeout = if record.expiry.suspends.is_some() { "pause" } else { "kill" };
    let more = json!({
        "allowInternetAccess": network::has_internet(&record),
        "network": network::describe(&record),
        "lifecycle": {"autoResume": record.expiry.resumes_by_itself, "onTimeout": on_timeout},
    });
    let parts = [connection(&client, &record), summary(&record), more];
    let fields = parts.iter().filter_map(Value::as_object).flatten();
    Ok(Json(fields.map(|(name, value)| (name.clone(), value.clone())).collect()))
}

async fn kill(client: Client, Path(id): Path<String>) -> Result<StatusCode> {
    let work = async move |call: Call| call.kill(&id, "it was killed through E2B's API").await;
    client.call("e2b.sandbox.kill", work).await?;
    Ok(StatusCode::NO_CONTENT)
}

impl Creation {
    async fn into_new(self, call: &Call) -> service::Result<NewSandbox> {
        if self.iam.is_some() {
            return Err(unsupported("iam"));
        }
        let template = templates::resolve(call, &self.template).await?;
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let expiry = Expiry {
            suspends: Some(suspension(self.auto_pause_memory))
                .filter(|_| self.auto_pause == Some(true)),
            resumes_by_itself: self.auto_resume.is_some_and(|it| it.enabled),
            lifetime_seconds: Some(timeout.max(DEFAULT_TIMEOUT)),
            retention_seconds: super::lifecycle::check_retention(self.paused_retention_seconds)?,
        };
        let mut mounts = Vec::new();
        for VolumeMount { name, path } in self.volume_mounts.unwrap_or_default() {
            if !call.volume_names().iter().any(|volume| volume.name == name) {
                let unknown = format!("you have no volume {name:.200}; create it first");
                return Err(Code::InvalidArgument.because(unknown));
            }
            mounts.push(NewMount { path, source: MountSource::Volume(name), access: None });
        }
        let mut new = NewSandbox {
            max_alive_time: Some(timeout.into()),
            expiry,
            metadata: self.metadata.unwrap_or_default(),
            cpus: self.cpu_count.or(template.cpus),
            memory_mb: self.memory_mb.or(template.memory_mb),
            mounts,
            ..template
        };
        new.envs.extend(self.env_vars.unwrap_or_default());
        self.network.unwrap_or_default().apply(call, self.allow_internet_access, &mut new).await?;
        Ok(new)
    }
}

impl Creations {
    fn slot(&self, owner: Owner, key: &str) -> Arc<OnceCell<String>> {
        let (mut all, key) = (self.0.lock(), (owner, blake3::hash(key.as_bytes())));
        if let Some((_, known)) = all.iter().find(|(it, _)| *it == key) {
            return known.clone();
        }
        all.truncate(MAX_REMEMBERED - 1);
        let slot = Arc::new(OnceCell::new());
        all.push_front((key, slot.clone()));
        slot
    }
}

pub fn suspension(keeps_memory: Option<bool>) -> Suspension {
    if keeps_memory == Some(false) { Suspension::FilesOnly } else { Suspension::WithMemory }
}

/// What an SDK needs to reach the sandbox.
pub fn connection(client: &Client, record: &Record) -> Value {
    let token = |scope| client.bearer.sandbox_token(scope, &record.id);
    json!({
        "sandboxID": record.id,
        "templateID": template_of(record),
        "clientID": "cryobox",
        "envdVersion": ENVD_VERSION,
        "envdAccessToken": token(Scope::Access),
        "trafficAccessToken": token(Scope::Traffic),
        "domain": client.site.domain,
        "cpuCount": cpu_count(record),
        "memoryMB": record.config.memory_mb,
    })
}

/// Its entry in a list. One that has only hibernated counts as running, since any call wakes it.
pub fn summary(record: &Record) -> Value {
    let is_paused = record.suspension.is_some();
    let volumes = record.config.mounts.iter().filter_map(|mount| match &mount.source {
        MountSource::Volume(name) => Some(json!({"name": name, "path": mount.path})),
        _ => None,
    });
    let end = if is_paused { Some(record.last_used) } else { record.deadline };
    json!({
        "sandboxID": record.id,
        "templateID": template_of(record),
        "alias": template_of(record),
        "clientID": "cryobox",
        "envdVersion": ENVD_VERSION,
        "startedAt": time(record.created_at),
        "endAt": end.map_or(NEVER.into(), time),
        "state": if is_paused { "paused" } else { "running" },
        "cpuCount": cpu_count(record),
        "memoryMB": record.config.memory_mb,
        "diskSizeMB": record.config.disk_mb,
        "metadata": record.metadata,
        "pausedRetentionSeconds": record.expiry.retention_seconds,
        "expiresAt": record.deadline.filter(|_| is_paused).map(time),
        "volumeMounts": volumes.collect::<Vec<_>>(),
    })
}

pub fn template_of(record: &Record) -> &str {
    record.template.as_ref().unwrap_or(&record.config.image)
}

pub fn cpu_count(record: &Record) -> u64 {
    record.config.cpus.ceil() as u64
}

/// To the millisecond, which every SDK can hold and send back.
pub fn time(at: Timestamp) -> String {
    format!("{at:.3}")
}
