//! Describes templates and their builds. Nothing counts their sandboxes, so those figures are zero.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, State};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::builds::DEFAULT_DISK_MB;
use super::record::Status;
use super::{BUILT_IN, DEFAULT_TAG, find, is_built_in, not_found, split};
use crate::api::e2b::body::{Json, Query};
use crate::api::e2b::client::Client;
use crate::api::e2b::error::Result;
use crate::api::e2b::listing::{Page, Paging};
use crate::api::e2b::{ENVD_VERSION, Shared};
use crate::service::{self, Call, Launch, Template};

const BUILT_IN_BUILD: &str = "00000000-0000-4000-8000-000000000000";
const DEFAULT_CPUS: f64 = 2.0;
const DEFAULT_MEMORY_MB: u64 = 2048;

/// A build that has a tag, or that this daemon remembers.
struct Listed {
    launch: Launch,
    status: Status,
    tags: Vec<String>,
}

/// Each is a list with commas.
#[derive(Deserialize)]
pub struct BuildFilter {
    statuses: Option<String>,
    tags: Option<String>,
}

pub async fn all(client: Client) -> Result<Json<Vec<Value>>> {
    Ok(Json(own(&client).await?.into_iter().map(|(.., template)| template).collect()))
}

pub async fn page(client: Client, Query(paging): Query<Paging>) -> Result<Page> {
    Ok(paging.newest_first(own(&client).await?.into_iter()))
}

pub async fn built_in(_: Client) -> Json<Value> {
    Json(json!(BUILT_IN.map(|name| describe(name, &[Listed::built_in()]))))
}

/// Only what has been built exists, so a program that checks first builds again after a failure.
pub async fn alias(client: Client, Path(reference): Path<String>) -> Result<Json<Value>> {
    let look = async move |call: Call| {
        let (name, tag) = split(&reference);
        let is_own = match tag {
            Some(_) => find(&call, &reference).await?.is_some(),
            None => !call.templates(Some(&name)).await?.is_empty(),
        };
        match is_own || is_built_in(&reference) {
            true => Ok(json!({"templateID": name, "public": !is_own})),
            false => Err(not_found(&reference)),
        }
    };
    Ok(Json(client.call("e2b.template.get", look).await?))
}

pub async fn one(
    client: Client,
    State(shared): State<Arc<Shared>>,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    let builds = builds_of(&client, shared, &name).await?;
    let mut template = describe(&name.to_lowercase(), &builds);
    if let Some(default) = builds.iter().find(|it| it.is_default()) {
        template["defaultBuild"] = default.describe();
    }
    Ok(Json(template))
}

pub async fn with_builds(
    client: Client,
    State(shared): State<Arc<Shared>>,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    let builds = builds_of(&client, shared, &name).await?;
    let mut template = describe(&name.to_lowercase(), &builds);
    template["builds"] = builds.iter().map(Listed::describe).collect();
    Ok(Json(template))
}

pub async fn builds(
    client: Client,
    State(shared): State<Arc<Shared>>,
    Path(name): Path<String>,
    Query(paging): Query<Paging>,
    Query(BuildFilter { statuses, tags }): Query<BuildFilter>,
) -> Result<Page> {
    let has = |list: &str, word: &str| list.split(',').any(|it| it.eq_ignore_ascii_case(word));
    let mut builds = builds_of(&client, shared, &name).await?;
    builds.retain(|it| statuses.as_ref().is_none_or(|list| has(list, it.status.name())));
    builds.retain(|it| tags.as_ref().is_none_or(|list| it.tags.iter().any(|tag| has(list, tag))));
    let entry = |it: &Listed| (it.launch.created_at, it.launch.build.clone(), it.describe());
    Ok(paging.newest_first(builds.iter().map(entry)))
}

/// Each after its time and its name.
async fn own(client: &Client) -> service::Result<Vec<(Timestamp, String, Value)>> {
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for tag in client.call("e2b.template.list", async |call| call.templates(None).await).await? {
        by_name.entry(tag.name.clone()).or_default().push(tag);
    }
    let entry = |(name, tags): (String, _)| {
        let builds = grouped(tags);
        (builds[0].launch.created_at, name.clone(), describe(&name, &builds))
    };
    Ok(by_name.into_iter().map(entry).collect())
}

/// From the newest on. There is at least one.
async fn builds_of(
    client: &Client,
    shared: Arc<Shared>,
    name: &str,
) -> service::Result<Vec<Listed>> {
    let name = name.to_lowercase();
    let list = async move |call: Call| {
        let mut builds = grouped(call.templates(Some(&name)).await?);
        for build in shared.builds.of(&call.owner, &name) {
            let (launch, status) = (build.launch.clone(), build.state.lock().status.clone());
            // One that is ready has lost its tags, and so is gone, unless it is listed already.
            if status != Status::Ready && builds.iter().all(|it| it.launch.build != launch.build) {
                builds.push(Listed { launch, status, tags: Vec::new() });
            }
        }
        builds.extend((builds.is_empty() && is_built_in(&name)).then(Listed::built_in));
        builds.sort_by_key(|it| std::cmp::Reverse(it.launch.created_at));
        if builds.is_empty() { Err(not_found(&name)) } else { Ok(builds) }
    };
    client.call("e2b.template.get", list).await
}

/// From the newest on.
fn grouped(tags: Vec<Template>) -> Vec<Listed> {
    let mut builds = BTreeMap::new();
    for Template { tag, launch, .. } in tags {
        let build = builds.entry((launch.created_at, launch.build.clone()));
        build.or_insert(Listed { launch, status: Status::Ready, tags: Vec::new() }).tags.push(tag);
    }
    builds.into_values().rev().collect()
}

/// `builds` are from the newest on, and there is at least one.
fn describe(name: &str, builds: &[Listed]) -> Value {
    let (newest, oldest) = (&builds[0], &builds[builds.len() - 1]);
    let shown = builds.iter().find(|it| it.is_default()).unwrap_or(newest);
    let (mut template, is_built_in) = (shown.describe(), shown.launch.build == BUILT_IN_BUILD);
    let more = json!({
        "templateID": name, "names": [name], "aliases": [name],
        "public": is_built_in, "isDefault": is_built_in,
        "createdAt": oldest.launch.created_at, "updatedAt": newest.launch.created_at,
        "createdBy": null, "lastSpawnedAt": null, "spawnCount": 0,
        "buildCount": builds.len(), "buildStatus": shown.status.name(),
    });
    more.as_object().into_iter().flatten().for_each(|(key, value)| template[key] = value.clone());
    template
}

impl Listed {
    fn built_in() -> Self {
        let launch = Launch { build: BUILT_IN_BUILD.into(), ..Launch::default() };
        Self { launch, status: Status::Ready, tags: vec![DEFAULT_TAG.into()] }
    }

    fn is_default(&self) -> bool {
        self.tags.iter().any(|tag| tag == DEFAULT_TAG)
    }

    fn describe(&self) -> Value {
        let Launch { build, created_at, cpus, memory_mb, disk_mb, .. } = &self.launch;
        json!({
            "buildID": build, "status": self.status.name(), "tags": self.tags,
            "createdAt": created_at, "updatedAt": created_at, "envdVersion": ENVD_VERSION,
            "cpuCount": cpus.unwrap_or(DEFAULT_CPUS).ceil() as u64,
            "memoryMB": memory_mb.unwrap_or(DEFAULT_MEMORY_MB),
            "diskSizeMB": disk_mb.unwrap_or(DEFAULT_DISK_MB),
        })
    }
}
