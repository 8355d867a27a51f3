//! The routes about a volume's files, which take that volume's token and no API key.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, Path, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::StreamExt;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use super::body::{self, Json, Query};
use super::client::{Client, site_of, unauthorized};
use super::error::ApiError;
use super::{Routes, Shared};
use crate::service::{self, Error, Ownership, Scope, VolumeEntry, VolumeFiles};

const CHUNK_BYTES: usize = 256 << 10;
/// An upload holds a thread for as long as its sender takes.
const UPLOAD_ALLOWANCE: u32 = 8;

type Result<T> = std::result::Result<T, Refusal>;

/// A request whose token opens the volume.
struct Admitted {
    client: Client,
    volume: String,
    options: Options,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    path: String,
    depth: Option<usize>,
    force: bool,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

/// These routes give an error's code as text.
struct Refusal(ApiError);

pub fn routes() -> Routes {
    Routes::new()
        .route("/volumecontent/{id}/dir", get(list).post(make_folder))
        .route("/volumecontent/{id}/file", get(read).put(write))
        .route("/volumecontent/{id}/path", get(describe).patch(change).delete(remove))
}

async fn describe(request: Admitted) -> Result<Json<Value>> {
    request.call("e2b.volume.stat", |files, it| files.entry(&it.path)).await.map(entry)
}

async fn list(request: Admitted) -> Result<Json<Vec<Value>>> {
    let list = |files: &VolumeFiles, it: Options| files.list(&it.path, it.depth.unwrap_or(1));
    Ok(Json(request.call("e2b.volume.ls", list).await?.into_iter().map(|it| entry(it).0).collect()))
}

async fn make_folder(request: Admitted) -> Result<(StatusCode, Json<Value>)> {
    let make =
        |files: &VolumeFiles, it: Options| files.make_folder(&it.path, it.ownership(), it.force);
    Ok((StatusCode::CREATED, entry(request.call("e2b.volume.mkdir", make).await?)))
}

async fn change(request: Admitted, Json(asked): Json<Options>) -> Result<Json<Value>> {
    let change = move |files: &VolumeFiles, it: Options| files.change(&it.path, asked.ownership());
    request.call("e2b.volume.chmod", change).await.map(entry)
}

async fn remove(request: Admitted) -> Result<StatusCode> {
    request.call("e2b.volume.rm", |files, it| files.remove(&it.path)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn read(request: Admitted) -> Result<Response> {
    let client = request.client.clone();
    let file = request.call("e2b.volume.read", |files, it| files.read(&it.path)).await?;
    let size = file.metadata().map_err(Error::internal)?.len();
    let chunks = ReaderStream::with_capacity(tokio::fs::File::from(file).take(size), CHUNK_BYTES);
    // The download counts against the client's allowance until it ends.
    let chunks = chunks.inspect(move |_| _ = &client);
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CONTENT_SECURITY_POLICY, "sandbox".into()),
        (header::CONTENT_LENGTH, size.to_string()),
    ];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

async fn write(request: Admitted, upload: Request) -> Result<(StatusCode, Json<Value>)> {
    let (_thread, data) = (request.client.reserve(UPLOAD_ALLOWANCE)?, body::reader(upload)?);
    let write = move |files: &VolumeFiles, it: Options| {
        files.write(&it.path, data, it.ownership(), it.force)
    };
    Ok((StatusCode::CREATED, entry(request.call("e2b.volume.write", write).await?)))
}

fn entry(VolumeEntry { path, meta, link_target }: VolumeEntry) -> Json<Value> {
    let kind = match meta.file_type() {
        kind if kind.is_file() => "file",
        kind if kind.is_dir() => "directory",
        kind if kind.is_symlink() => "symlink",
        _ => "unknown",
    };
    // A guest can set any time, and the SDKs read none before the year 1.
    let time =
        |seconds: i64, nanos: i64| Timestamp::new(seconds.max(0), nanos as i32).unwrap_or_default();
    let mut entry = json!({
        "name": path.file_name().unwrap_or("/".as_ref()).to_string_lossy(),
        "path": path.to_string_lossy(), "type": kind, "size": meta.len(),
        "mode": meta.mode() & 0o7777, "uid": meta.uid(), "gid": meta.gid(),
        "atime": time(meta.atime(), meta.atime_nsec()),
        "mtime": time(meta.mtime(), meta.mtime_nsec()),
        "ctime": time(meta.ctime(), meta.ctime_nsec()),
    });
    link_target.into_iter().for_each(|target| entry["target"] = target.to_string_lossy().into());
    Json(entry)
}

impl Admitted {
    async fn call<T: Send + 'static>(
        self,
        action: &'static str,
        work: impl FnOnce(&VolumeFiles, Options) -> service::Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { client, volume, options } = self;
        let work = move |files: &VolumeFiles| work(files, options);
        Ok(client
            .call(action, async move |call| call.with_volume_files(&volume, work).await)
            .await?)
    }
}

impl FromRequestParts<Arc<Shared>> for Admitted {
    type Rejection = Refusal;

    async fn from_request_parts(head: &mut Parts, shared: &Arc<Shared>) -> Result<Self> {
        let refusal =
            || unauthorized("that is not this volume's token; connect to the volume again");
        let Path::<String>(volume) =
            Path::from_request_parts(head, shared).await.map_err(|_| refusal())?;
        let token = body::text(&head.headers, "authorization").and_then(|it| it.split_once(' '));
        let token = token.ok_or_else(refusal)?.1.trim();
        let bearer = shared.service.authenticate_for(Scope::Volume, &volume, token).await;
        let client = Client::new(shared, site_of(head)?, bearer.ok_or_else(refusal)?)?;
        Ok(Self { client, volume, options: Query::from_request_parts(head, shared).await?.0 })
    }
}

impl Options {
    fn ownership(&self) -> Ownership {
        Ownership { uid: self.uid, gid: self.gid, mode: self.mode }
    }
}

impl<T: Into<ApiError>> From<T> for Refusal {
    fn from(error: T) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let ApiError(status, message) = self.0;
        (status, Json(json!({"code": status.as_str(), "message": message}))).into_response()
    }
}
