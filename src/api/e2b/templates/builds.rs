//! Asking for a build, starting it once its files are uploaded, and following it.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::recipe::Definition;
use super::record::{Build, BuildState, Line, Status};
use super::{DEFAULT_TAG, checked_tags, split};
use crate::api::e2b::Shared;
use crate::api::e2b::body::{Json, Query};
use crate::api::e2b::client::Client;
use crate::api::e2b::error::{ApiError, Result};
use crate::service::{
    self, Action, BuildEvent, BuildPhase, Call, Code, Error, Launch, MIN_RESOURCES, NoticeReader,
    check_template_word,
};

/// Routes have these where others have a template's name.
const RESERVED_NAMES: [&str; 2] = ["aliases", "tags"];
/// What a sandbox has anyway.
pub const DEFAULT_DISK_MB: u64 = 10240;
const LINES_PER_REPLY: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewBuild {
    name: Option<String>,
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    max_cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u64>,
    min_free_disk_mb: Option<u64>,
    /// An owner is one team.
    #[serde(rename = "teamID")]
    _team: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LogFilter {
    #[serde(default)]
    logs_offset: usize,
    /// A time in milliseconds.
    cursor: Option<i64>,
    direction: Option<String>,
    level: Option<String>,
    limit: Option<usize>,
}

pub async fn request(
    client: Client,
    State(shared): State<Arc<Shared>>,
    Json(new): Json<NewBuild>,
) -> Result<(StatusCode, Json<Value>)> {
    let add = async move |call: Call| {
        let build = new.into_build(new_uuid(shared.service.host_id()))?;
        let (name, id, tags) = (&build.template, &build.launch.build, &build.tags);
        let reply = json!({
            "templateID": name, "buildID": id, "names": [name], "aliases": [name], "tags": tags,
            "public": false,
        });
        shared.builds.add(call.owner, build).map(|()| reply)
    };
    Ok((StatusCode::ACCEPTED, Json(client.call("e2b.template.request", add).await?)))
}

impl NewBuild {
    fn into_build(self, id: String) -> service::Result<Build> {
        let (template, tag) = split(&self.name.or(self.alias).unwrap_or_default());
        check_template_word("name", &template)?;
        if RESERVED_NAMES.contains(&&*template) {
            return Err(Code::InvalidArgument.because("that name is reserved; choose another"));
        }
        let mut tags = checked_tags(self.tags.into_iter().flatten().chain(tag))?;
        tags.extend(tags.is_empty().then(|| DEFAULT_TAG.into()));
        // A sandbox holds only what it uses, so its size is the most that it may grow to.
        let cpus = self.cpu_count.max(self.max_cpu_count);
        let (memory_mb, least) = (self.memory_mb.max(self.max_memory_mb), MIN_RESOURCES.memory_mb);
        if cpus == Some(0) || memory_mb.is_some_and(|size| size < least) {
            let text = format!("a template needs a CPU and {least} MiB of memory; ask for more");
            return Err(Code::InvalidArgument.because(text));
        }
        let launch = Launch {
            build: id,
            created_at: Timestamp::now(),
            cpus: cpus.map(f64::from),
            memory_mb,
            disk_mb: self.min_free_disk_mb.filter(|&size| size > DEFAULT_DISK_MB),
            ..Launch::default()
        };
        Ok(Build { template, tags, launch, state: Default::default() })
    }
}

pub async fn start(
    client: Client,
    State(shared): State<Arc<Shared>>,
    Path((name, id)): Path<(String, String)>,
    Json(definition): Json<Definition>,
) -> Result<StatusCode> {
    let build = shared.builds.get(&client.bearer.owner(), &name, &id).ok_or_else(unknown)?;
    match &mut build.state.lock().status {
        status @ Status::Waiting => *status = Status::Building,
        _ => return Err(Code::Conflict.because("that build has been started already").into()),
    }
    // It outlives the request, and so must not use up the client's allowance.
    let caller = client.bearer.caller(NoticeReader::Unconfirmed, CancellationToken::new());
    let running = build.clone();
    let task = tokio::spawn(async move {
        shared
            .service
            .call(caller, "e2b.template.build", |call| run(call, running, definition))
            .await
    });
    tokio::spawn(async move {
        let failure = task.await.map_err(Error::internal).flatten().err();
        build.state.lock().finish(failure.map(|error| ApiError::from(error).1));
    });
    Ok(StatusCode::ACCEPTED)
}

async fn run(call: Call, build: Arc<Build>, definition: Definition) -> service::Result<()> {
    let files = std::mem::take(&mut build.state.lock().files);
    let recipe = definition.into_recipe(&call, build.launch.clone(), &files).await?;
    let commands = recipe.steps.iter().map(|step| match &step.action {
        Action::Run { command, user } => Some((format!("{command:.300}"), user.clone())),
        _ => None,
    });
    let (commands, observed): (Vec<_>, _) = (commands.collect(), build.clone());
    let observer = Arc::new(move |event: BuildEvent| observed.state.lock().observe(event));
    let built = call.build_template((&build.template, &build.tags), recipe, observer).await;
    built.map_err(|error| {
        let BuildPhase::Step(index) = build.state.lock().phase else { return error };
        // In E2B's words, which programs look for.
        match &commands[index] {
            Some((command, Some(user))) if error.code == Code::NotFound => error.context(format!(
                "failed to run command '{command}': command failed: unauthenticated: invalid \
                 username: '{user:.100}'"
            )),
            Some((command, _)) => error.context(format!("failed to run command '{command}'")),
            None => error.context(format!("step {}", index + 1)),
        }
    })
}

pub async fn status(
    client: Client,
    State(shared): State<Arc<Shared>>,
    Path((name, id)): Path<(String, String)>,
    Query(filter): Query<LogFilter>,
) -> Result<Json<Value>> {
    let build = find(&client, &shared, &name, &id).await?;
    let state = build.state.lock();
    let lines = filter.apply(&state.log);
    let mut reply = json!({
        "templateID": name, "buildID": id, "status": state.status.name(),
        "logs": lines.iter().map(|line| &line.text).collect::<Vec<_>>(),
        "logEntries": lines.into_iter().map(entry).collect::<Vec<_>>(),
    });
    if let Status::Failed(message) = &state.status {
        reply["reason"] = json!({"message": message, "step": step_name(state.phase)});
    }
    Ok(Json(reply))
}

pub async fn logs(
    client: Client,
    State(shared): State<Arc<Shared>>,
    Path((name, id)): Path<(String, String)>,
    Query(filter): Query<LogFilter>,
) -> Result<Json<Value>> {
    let build = find(&client, &shared, &name, &id).await?;
    let entries: Vec<_> = filter.apply(&build.state.lock().log).into_iter().map(entry).collect();
    Ok(Json(json!({"logs": entries})))
}

/// A build that has been forgotten is still known, without its log, while it has a tag.
async fn find(client: &Client, shared: &Shared, name: &str, id: &str) -> Result<Arc<Build>> {
    if let Some(build) = shared.builds.get(&client.bearer.owner(), name, id) {
        return Ok(build);
    }
    let reference = format!("{name}:{id}");
    let find = async move |call: Call| super::find(&call, &reference).await;
    let built = client.call("e2b.template.get", find).await?.ok_or_else(unknown)?;
    let mut state = BuildState::default();
    state.finish(None);
    let (template, launch, state) = (built.name, built.launch, state.into());
    Ok(Arc::new(Build { template, tags: vec![built.tag], launch, state }))
}

impl LogFilter {
    fn apply<'a>(&self, log: &'a [Line]) -> Vec<&'a Line> {
        let only_errors = matches!(self.level.as_deref(), Some("warn" | "error"));
        let is_backward = self.direction.as_deref() == Some("backward");
        let is_due = |line: &Line| match (self.cursor, is_backward) {
            (None, _) => true,
            (Some(cursor), true) => line.at.as_millisecond() <= cursor,
            (Some(cursor), false) => line.at.as_millisecond() >= cursor,
        };
        let mut lines: Vec<_> =
            log.iter().filter(|line| (line.is_error || !only_errors) && is_due(line)).collect();
        if is_backward {
            lines.reverse();
        }
        let limit = self.limit.unwrap_or(usize::MAX).min(LINES_PER_REPLY);
        lines.into_iter().skip(self.logs_offset).take(limit).collect()
    }
}

fn entry(line: &Line) -> Value {
    let level = if line.is_error { "error" } else { "info" };
    json!({"timestamp": line.at, "level": level, "message": line.text, "step": step_name(line.phase)})
}

/// By this, an SDK finds the line of the user's program that a failure belongs to.
fn step_name(phase: BuildPhase) -> String {
    match phase {
        BuildPhase::Base => "base".into(),
        BuildPhase::Step(index) => (index + 1).to_string(),
        BuildPhase::Start => "finalize".into(),
    }
}

fn unknown() -> Error {
    Code::NotFound.because("there is no such build, or the daemon has restarted since; build again")
}

/// The SDKs take no other form for a build's id.
/// In a cluster, its last part is the id of the host that has the build.
fn new_uuid(host: Option<&str>) -> String {
    let hex = hex::encode(rand::random::<[u8; 15]>());
    let node = host.unwrap_or(&hex[18..]);
    format!("{}-{}-4{}-8{}-{node}", &hex[..8], &hex[8..12], &hex[12..15], &hex[15..18])
}
