//! Files in and out, without passing through a model.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::StreamExt;
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::json;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};
use tokio_util::sync::CancellationToken;

use super::Site;
use super::guard::{self, Refusal};
use crate::engine::{Bearer, Code, Download, Error, Reader, Upload, UploadKind};
use crate::mcp::tools::tidings;

/// An upload holds one of the daemon's threads for as long as its sender takes.
const UPLOAD_WEIGHT: u32 = 32;
const BUFFER_BYTES: usize = 256 << 10;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

#[derive(Deserialize)]
pub struct Destination {
    path: String,
}

#[derive(Deserialize)]
pub struct Pass {
    by: String,
    expires: i64,
    signature: String,
}

pub async fn upload(
    State(site): State<Arc<Site>>,
    bearer: Bearer,
    Path(sandbox): Path<String>,
    destination: Result<Query<Destination>, QueryRejection>,
    body: Body,
) -> Result<impl IntoResponse, Refusal> {
    let path = destination.map(|it| it.0.path).ok().filter(|path| !path.is_empty());
    let path =
        path.ok_or_else(|| Code::InvalidArgument.because("say where the file goes, with ?path="))?;
    let weight = site.weigh(&bearer, UPLOAD_WEIGHT)?;
    let data = Box::new(SyncIoBridge::new(StreamReader::new(guard::patiently(body))));
    let upload =
        Upload { kind: UploadKind::File { name: "upload".into(), executable: false }, data };
    // In a task of its own, it gets to clear up after a sender who has hung up.
    let stored = tokio::spawn(async move {
        let (engine, owner, _weight) = (&site.engine, &bearer.owner(), weight);
        let deed = engine.begin(owner, "upload", Some(&sandbox));
        let store = async {
            engine
                .enter(owner, &sandbox)
                .await?
                .upload(path, upload, &CancellationToken::new())
                .await
        };
        let stored = store.await;
        engine.conclude(deed, &stored, None, &[]);
        let news = engine.tidings(owner, &sandbox, Reader::Doubtful);
        let explain = |mut error| {
            tidings::explain(&mut error, &news);
            error
        };
        stored.map_err(explain).map(|stored| (stored, news))
    });
    let ((stored, sha256), news) = stored.await.map_err(Error::internal)??;
    let mut result = json!({"path": stored.path, "size": stored.size, "sha256": sha256});
    tidings::tell(&mut result, None, &news);
    Ok(([(header::CONTENT_TYPE, "application/json")], format!("{result}\n")))
}

pub fn signed_url(base: &str, bearer: &Bearer, download: &Download) -> String {
    let mut parts = download.host_path.iter().rev().map(|part| part.to_string_lossy());
    let (name, folder) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let expires = download.expires_at.as_second();
    format!(
        "{}/downloads/{folder}/{}?by={}&expires={expires}&signature={}",
        base.trim_end_matches('/'),
        utf8_percent_encode(&name, RESERVED),
        bearer.name,
        bearer.sign(&signed_text(&folder, &name, expires))
    )
}

pub async fn download(
    State(site): State<Arc<Site>>,
    Path((folder, name)): Path<(String, String)>,
    pass: Result<Query<Pass>, QueryRejection>,
) -> Result<impl IntoResponse, Refusal> {
    let forged = || {
        Code::Forbidden
            .because("this URL is not signed, or its token is gone; ask for the file again")
    };
    let Query(Pass { by, expires, signature }) = pass.map_err(|_| forged())?;
    let has_signed =
        |bearer: &Bearer| bearer.has_signed(&signed_text(&folder, &name, expires), &signature);
    let signer = site.engine.tokens.named(&by).await.filter(has_signed).ok_or_else(forged)?;
    let (owner, weight) = (signer.owner(), site.weigh(&signer, 1)?);
    let mut deed = site.engine.begin(&owner, "download", None);
    deed.subject = Some(folder.clone());
    let opened = site.engine.downloads.open_file(&owner, &folder, &name);
    let opened = opened.filter(|_| Timestamp::now().as_second() < expires);
    let opened = opened
        .ok_or_else(|| Code::Ended.because("this download has expired; ask for the file again"));
    site.engine.conclude(deed, &opened, None, &[]);
    let (file, size) = opened?;
    // A guest wrote it, so no browser may take it for a page of this site.
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::CONTENT_DISPOSITION, disposition(&name)),
        (header::CONTENT_LENGTH, size.to_string()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CONTENT_SECURITY_POLICY, "sandbox".into()),
        (header::CACHE_CONTROL, "private, no-store".into()),
    ];
    let parts = ReaderStream::with_capacity(tokio::fs::File::from(file), BUFFER_BYTES);
    let weighed = parts.inspect(move |_| {
        let _until_the_end = &weight;
    });
    Ok((headers, Body::from_stream(weighed)))
}

fn signed_text(folder: &str, name: &str, expires: i64) -> String {
    json!([folder, name, expires]).to_string()
}

fn disposition(name: &str) -> String {
    let encoded = utf8_percent_encode(name, RESERVED);
    format!("attachment; filename=\"{encoded}\"; filename*=UTF-8''{encoded}")
}
