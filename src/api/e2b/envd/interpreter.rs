//! The code interpreter: cells, and the contexts that they run in.
//!
//! A language's default context is the interpreter that MCP's tools use too, and has the language's
//! name for its id. The id of any other starts with that name. As on E2B, all of them run as root.

use std::time::Duration;

use axum::Router;
use axum::extract::Path;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::invalid;
use super::results::Output;
use super::{Visitor, stream};
use crate::api::e2b::Routes;
use crate::api::e2b::body::Json;
use crate::api::e2b::error::Result;
use crate::service::{self, Call, Code, Lease, RunOptions};
use crate::wire::{
    Cell, Context, ContextInfo, Envs, FileOperation, JobKind, Language, ReportOptions, Status,
};

const KEEPALIVE: Duration = Duration::from_secs(30);
const START_WAIT_MS: u64 = 90_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Execution {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<Envs>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

pub fn routes() -> Routes {
    Router::new()
        .route("/execute", post(execute))
        .route("/contexts", get(list).post(create))
        .route("/contexts/{id}", delete(remove))
        .route("/contexts/{id}/restart", post(restart))
}

/// Hanging up interrupts the cell.
async fn execute(visitor: Visitor, Json(asked): Json<Execution>) -> Result<Response> {
    let cell = match (&asked.context_id, &asked.language) {
        (Some(_), Some(_)) => {
            return Err(invalid("give a context_id or a language, not both").into());
        }
        (Some(id), None) => cell_in(id, asked.code)?,
        (None, name) => Cell::new(language_named(name.as_deref())?, asked.code),
    };
    let (language, work) = (cell.language, JobKind::Cell(Cell { as_notebook: true, ..cell }));
    let options = RunOptions { envs: asked.env_vars.unwrap_or_default(), timeout: None };
    let visitor = as_root(visitor);
    let start = async |call: Call, lease| call.run_piped(&lease, work, options).await;
    let ((mut follower, _), warning) = visitor.run("e2b.code.execute", start).await?;
    let (sender, body) = stream::open(Some((KEEPALIVE, "{\"type\":\"keepalive\"}\n".into())));
    tokio::spawn(async move {
        let relayed = Output::new(&visitor, &sender, language).relay(&mut follower, warning);
        let _whoever_ended_it = sender.unless_gone(relayed).await;
        follower.cancel();
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response())
}

async fn list(visitor: Visitor) -> Result<Json<Vec<Value>>> {
    let id = visitor.sandbox.clone();
    let work = async move |call: Call, lease: Lease| {
        let (names, cwd) = (call.record(&id).await?.config.languages, folder(&lease, ".").await?);
        let languages = names.iter().filter_map(|name| Language::named(name));
        let default =
            |language| ContextInfo { id: name_of(language).into(), language, cwd: cwd.clone() };
        let defaults: Vec<_> =
            languages.filter(|it| ["python", "js"].contains(&it.name())).map(default).collect();
        Ok(defaults.into_iter().chain(lease.contexts().await?).map(describe).collect())
    };
    Ok(Json(as_root(visitor).call("e2b.context.list", work).await?))
}

async fn create(visitor: Visitor, Json(asked): Json<NewContext>) -> Result<Json<Value>> {
    let language = language_named(asked.language.as_deref())?;
    let id = format!("{}-{}", name_of(language), hex::encode(rand::random::<[u8; 8]>()));
    let work = async move |call: Call, lease: Lease| {
        let (lease, context) =
            (lease.with_workdir(asked.cwd)?, Context { id: id.clone(), is_new: true });
        start(&call, &lease, Cell { context: Some(context), ..Cell::new(language, String::new()) })
            .await?;
        Ok(describe(ContextInfo { id, language, cwd: folder(&lease, ".").await? }))
    };
    Ok(Json(as_root(visitor).call("e2b.context.create", work).await?))
}

async fn restart(visitor: Visitor, Path(id): Path<String>) -> Result<Json<Value>> {
    let cell = Cell { reset: true, ..cell_in(&id, String::new())? };
    let work = async |call: Call, lease| start(&call, &lease, cell).await;
    as_root(visitor).call("e2b.context.restart", work).await?;
    Ok(Json(Value::Null))
}

/// A default context cannot go, and is restarted instead.
async fn remove(visitor: Visitor, Path(id): Path<String>) -> Result<Json<Value>> {
    if Language::named(&id).is_some() {
        return restart(visitor, Path(id)).await;
    }
    visitor.call("e2b.context.remove", async |_, lease| lease.close_context(id).await).await?;
    Ok(Json(Value::Null))
}

/// Runs an empty cell, which starts its interpreter.
async fn start(call: &Call, lease: &Lease, cell: Cell) -> service::Result<()> {
    if !cell.language.keeps_state() {
        let text =
            format!("{} keeps nothing between runs; give a language and no context", cell.language);
        return Err(invalid(&text));
    }
    let (options, view) =
        (RunOptions { envs: Envs::new(), timeout: None }, ReportOptions::raw(START_WAIT_MS, 2000));
    let report = call.run(lease, JobKind::Cell(cell), options, view).await?.report;
    if report.status != Status::Ok {
        let cause = format!("{} {}", report.error.unwrap_or_default(), report.stderr);
        return Err(Code::Conflict.because(format!("the interpreter did not start: {cause}")));
    }
    Ok(())
}

async fn folder(lease: &Lease, path: &str) -> service::Result<String> {
    let found = lease.operate(path.into(), FileOperation::Stat).await?;
    Ok(found.into_iter().next().map(|info| info.path).unwrap_or_default())
}

fn cell_in(id: &str, code: String) -> service::Result<Cell> {
    let (name, rest) = id.split_once('-').map_or((id, None), |(name, rest)| (name, Some(rest)));
    let language = Language::named(name).filter(|it| id.len() < 100 && it.keeps_state());
    let unknown = || Code::NotFound.because(format!("the sandbox has no context {id:.100}"));
    let context = rest.map(|_| Context { id: id.into(), is_new: false });
    Ok(Cell { context, ..Cell::new(language.ok_or_else(unknown)?, code) })
}

fn language_named(name: Option<&str>) -> service::Result<Language> {
    let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(Language::PYTHON) };
    Language::named(name).ok_or_else(|| {
        let all: Vec<_> = Language::all().map(name_of).collect();
        invalid(&format!("there is no language {name:.50}; use one of {}", all.join(", ")))
    })
}

/// E2B's name for it.
fn name_of(language: Language) -> &'static str {
    match language.name() {
        "js" => "javascript",
        "ts" => "typescript",
        name => name,
    }
}

fn describe(ContextInfo { id, language, cwd }: ContextInfo) -> Value {
    json!({"id": id, "language": name_of(language), "cwd": cwd})
}

fn as_root(visitor: Visitor) -> Visitor {
    Visitor { user: Some("root".into()), ..visitor }
}
