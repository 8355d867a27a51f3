//! A template's tags. A build lasts while it has one.

use axum::extract::Path;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{checked_tags, find, not_found, tags_of};
use crate::api::e2b::body::Json;
use crate::api::e2b::client::Client;
use crate::api::e2b::error::Result;
use crate::service::{Call, Template};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tags {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

pub async fn assign(
    client: Client,
    Json(Tags { target, tags }): Json<Tags>,
) -> Result<(StatusCode, Json<Value>)> {
    let assign = async move |call: Call| {
        let tags = checked_tags(tags)?;
        let template = find(&call, &target).await?.ok_or_else(|| not_found(&target))?;
        let reply = json!({"tags": tags, "buildID": template.launch.build});
        call.tag_template(template, &tags).await.map(|()| reply)
    };
    Ok((StatusCode::CREATED, Json(client.call("e2b.template.tag", assign).await?)))
}

pub async fn remove(client: Client, Json(Tags { target, tags }): Json<Tags>) -> Result<StatusCode> {
    let remove = async move |call: Call| {
        let (tags, mut present) = (checked_tags(tags)?, tags_of(&call, &target).await?);
        present.retain(|it| tags.contains(&it.tag));
        call.remove_templates(present).await
    };
    client.call("e2b.template.untag", remove).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn list(client: Client, Path(name): Path<String>) -> Result<Json<Vec<Value>>> {
    let tags =
        client.call("e2b.template.get", async move |call| tags_of(&call, &name).await).await?;
    let describe = |Template { tag, launch, .. }: Template| json!({"tag": tag, "buildID": launch.build, "createdAt": launch.created_at});
    Ok(Json(tags.into_iter().map(describe).collect()))
}
