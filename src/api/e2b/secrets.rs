//! The routes about secrets. A secret's id is its name after a prefix, and no route gives its value.

use std::collections::BTreeMap;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::get;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Routes;
use super::body::{Json, Query};
use super::client::Client;
use super::error::{Result, unsupported};
use super::listing::{Page, Paging};
use crate::service::{self, Call, Code, SecretInfo, SecretVersion};

const ID_PREFIX: &str = "sec_";

/// An error in reading it would quote a value of the wrong type, so that is checked later.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewVersion {
    /// Only for a new secret.
    name: Option<String>,
    value: Value,
    metadata: Option<BTreeMap<String, String>>,
    randomized_placeholder: Option<bool>,
}

pub fn routes() -> Routes {
    Routes::new()
        .route("/secrets", get(list).post(create))
        .route("/secrets/{id}", get(one).post(update).delete(remove))
}

async fn create(client: Client, Json(new): Json<NewVersion>) -> Result<(StatusCode, Json<Value>)> {
    let create = async move |call: Call| {
        let name = new.name.as_deref().unwrap_or_default().to_lowercase();
        if name.starts_with(ID_PREFIX) {
            let reserved = format!("only an id starts with {ID_PREFIX}; choose another name");
            return Err(Code::InvalidArgument.because(reserved));
        }
        if find(&call, &name).is_ok() {
            return Err(Code::Conflict.because("you have a secret of that name; update it instead"));
        }
        call.add_secret_version(new.of(name)?).await
    };
    Ok((StatusCode::CREATED, Json(describe(client.call("e2b.secret.create", create).await?))))
}

async fn update(
    client: Client,
    Path(id): Path<String>,
    Json(new): Json<NewVersion>,
) -> Result<Json<Value>> {
    let update =
        async move |call: Call| call.add_secret_version(new.of(find(&call, &id)?.name)?).await;
    Ok(Json(describe(client.call("e2b.secret.update", update).await?)))
}

async fn list(client: Client, Query(paging): Query<Paging>) -> Result<Page> {
    let secrets = client.call("e2b.secret.list", async |call| Ok(call.list_secrets())).await?;
    let entry = |it: SecretInfo| {
        (it.history.created_at.unwrap_or(it.updated_at), it.name.clone(), describe(it))
    };
    Ok(paging.newest_first(secrets.into_iter().map(entry)))
}

async fn one(client: Client, Path(id): Path<String>) -> Result<Json<Value>> {
    Ok(Json(describe(client.call("e2b.secret.get", async move |call| find(&call, &id)).await?)))
}

async fn remove(client: Client, Path(id): Path<String>) -> Result<StatusCode> {
    let remove = async move |call: Call| call.remove_secret(find(&call, &id)?.name).await;
    client.call("e2b.secret.delete", remove).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Case counts only between secrets that were set in another way.
pub fn find(call: &Call, id_or_name: &str) -> service::Result<SecretInfo> {
    let name = id_or_name.strip_prefix(ID_PREFIX).unwrap_or(id_or_name);
    let alike = call.list_secrets().into_iter().filter(|it| it.name.eq_ignore_ascii_case(name));
    alike.max_by_key(|it| it.name == name).ok_or_else(|| {
        Code::NotFound.because(format!("you have no secret '{name:.130}'; create it first"))
    })
}

impl NewVersion {
    fn of(self, name: String) -> service::Result<SecretVersion> {
        if self.randomized_placeholder == Some(true) {
            return Err(unsupported("a randomized placeholder"));
        }
        let Value::String(value) = self.value else {
            return Err(Code::InvalidArgument.because("a secret's value must be text"));
        };
        Ok(SecretVersion { name, value, metadata: self.metadata })
    }
}

fn describe(secret: SecretInfo) -> Value {
    let SecretInfo { name, updated_at, history, .. } = secret;
    json!({
        "secretID": format!("{ID_PREFIX}{name}"), "name": name, "metadata": history.metadata,
        "currentVersion": history.replacements + 1,
        "createdAt": history.created_at.unwrap_or(updated_at), "updatedAt": updated_at,
        "randomizedPlaceholder": false,
    })
}
