//! The routes about volumes themselves.

use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::get;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Routes;
use super::body::Json;
use super::client::Client;
use super::error::Result;
use crate::service::{Call, Code, Scope, VolumeName};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewVolume {
    name: String,
}

pub fn routes() -> Routes {
    Routes::new()
        .route("/volumes", get(list).post(create))
        .route("/volumes/{id}", get(one).delete(remove))
}

async fn create(
    client: Client,
    Json(NewVolume { name }): Json<NewVolume>,
) -> Result<(StatusCode, Json<Value>)> {
    let create = async move |call: Call| {
        if call.find_volume(&name).is_ok() {
            let taken = format!("you have a volume {name} already; use it, or choose another name");
            return Err(Code::Conflict.because(taken));
        }
        call.create_volume(&name, None).await?;
        call.find_volume(&name)
    };
    let volume = client.call("e2b.volume.create", create).await?;
    Ok((StatusCode::CREATED, with_token(&client, volume)))
}

async fn list(client: Client) -> Result<Json<Vec<Value>>> {
    let volumes = client.call("e2b.volume.list", async |call| Ok(call.volume_names())).await?;
    Ok(Json(volumes.into_iter().map(|it| json!({"volumeID": it.id, "name": it.name})).collect()))
}

async fn one(client: Client, Path(id): Path<String>) -> Result<Json<Value>> {
    let volume = client.call("e2b.volume.get", async move |call| call.find_volume(&id)).await?;
    Ok(with_token(&client, volume))
}

async fn remove(client: Client, Path(id): Path<String>) -> Result<StatusCode> {
    let remove = async move |call: Call| call.remove_volume(&call.find_volume(&id)?.name).await;
    client.call("e2b.volume.delete", remove).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn with_token(client: &Client, VolumeName { id, name }: VolumeName) -> Json<Value> {
    let token = client.bearer.sandbox_token(Scope::Volume, &id);
    Json(json!({"volumeID": id, "name": name, "token": token}))
}
