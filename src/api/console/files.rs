//! Uploads and downloads, which are streamed.
//!
//! A browser saves only what it has navigated to, and that carries no session key. So the page
//! first asks for a code, which names one download.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::Shared;
use super::client::{Client, Json, OwnOrigin, Refusal};
use crate::api::{UPLOAD_COST, attachment, stream, with_idle_timeout};
use crate::service::{Call, Code, Error, Upload, UploadKind};
use crate::wire::{FileKind, Remedy, Source};

#[derive(Deserialize)]
pub struct Place {
    sandbox: String,
    path: String,
}

pub struct Download {
    place: Place,
    name: String,
    session_key: String,
}

pub async fn upload(
    client: Client,
    Query(Place { sandbox, path }): Query<Place>,
    body: Body,
) -> Result<Json<Value>, Refusal> {
    let allowance = client.site.reserve(&client.bearer, UPLOAD_COST)?;
    let data = Box::new(SyncIoBridge::new(StreamReader::new(with_idle_timeout(body))));
    let kind = UploadKind::File { name: "upload".into(), executable: false };
    let store = async move |call: Call| {
        let _until_the_end = allowance;
        call.enter(&sandbox).await?.upload(path, Upload { kind, data }, &call.cancel).await
    };
    Ok(Json(json!(client.call("console.file.upload", store).await?.0)))
}

/// What can go wrong is mostly found here, where the page can show it.
pub async fn prepare_download(
    State(shared): State<Arc<Shared>>,
    client: Client,
    Json(place): Json<Place>,
) -> Result<Json<String>, Refusal> {
    let (sandbox, path) = (place.sandbox.clone(), place.path.clone());
    let look = async move |call: Call| call.enter(&sandbox).await?.list_files(path, 1, 0).await;
    let base = std::path::Path::new(&place.path).file_name().unwrap_or("files".as_ref()).display();
    let name = match client.call("console.file.list", look).await?.kind {
        Some(FileKind::File) => base.to_string(),
        Some(FileKind::Directory) => format!("{base}.zip"),
        _ => {
            let missing = Code::NotFound.because("there is no file or folder at that path");
            return Err(missing.with(Remedy::CheckPath).into());
        }
    };
    let download = Download { place, name, session_key: client.key };
    Ok(Json(shared.downloads.issue(&client.bearer.name, &shared.service.code_prefix(), download)))
}

pub async fn download(
    State(shared): State<Arc<Shared>>,
    OwnOrigin(site): OwnOrigin,
    Path(code): Path<String>,
) -> Result<Response, Refusal> {
    let used = || Code::Ended.because("this download has been used; ask for the file again");
    let Download { place, name, session_key } = shared.downloads.redeem(&code).ok_or_else(used)?;
    let client = Client::new(&shared, site, session_key).await?;
    let (sender, body) = stream::open(None);
    let send = async move |call: Call| {
        let append =
            |(), chunk: Vec<u8>| async { sender.send(chunk).await.map_err(|_| Error::cancelled()) };
        let pulled = async {
            let lease = call.enter(&place.sandbox).await?;
            lease.pull(Source::Path(place.path), (), append, &call.cancel).await.map(drop)
        };
        let pulled = pulled.await;
        if pulled.is_err() {
            sender.abort().await;
        }
        pulled
    };
    tokio::spawn(async move { client.call("console.file.download", send).await });
    Ok((attachment(&name), body).into_response())
}
