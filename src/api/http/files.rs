//! The upload and download routes, which move files without passing them through a model.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::json;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};
use tokio_util::sync::CancellationToken;

use super::HttpState;
use super::guard::HttpError;
use crate::api::{UPLOAD_COST, Wording, attachment, download_url, notices, with_idle_timeout};
use crate::service::{Bearer, Call, Caller, Code, Error, NoticeReader, Reply, Upload, UploadKind};

const BUFFER_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
pub struct Destination {
    path: String,
}

#[derive(Deserialize)]
pub struct SignedQuery {
    by: String,
    expires: i64,
    signature: String,
}

pub async fn upload(
    State(state): State<Arc<HttpState>>,
    bearer: Bearer,
    Path(sandbox): Path<String>,
    destination: Result<Query<Destination>, QueryRejection>,
    body: Body,
) -> Result<impl IntoResponse, HttpError> {
    let path = destination.map(|it| it.0.path).ok().filter(|path| !path.is_empty());
    let path =
        path.ok_or_else(|| Code::InvalidArgument.because("say where the file goes, with ?path="))?;
    let allowance = state.reserve(&bearer, UPLOAD_COST)?;
    let data = Box::new(SyncIoBridge::new(StreamReader::new(with_idle_timeout(body))));
    let upload =
        Upload { kind: UploadKind::File { name: "upload".into(), executable: false }, data };
    // In a task of its own, the upload can clean up after a sender who has hung up.
    let stored = tokio::spawn(async move {
        let _until_the_end = allowance;
        let store = |call: Call| async move {
            call.enter(&sandbox).await?.upload(path, upload, &call.cancel).await
        };
        state.service.call(caller(&bearer), "upload", store).await
    });
    let Reply { value: (stored, sha256), notices } = stored.await.map_err(Error::internal)??;
    let mut result = json!({"path": stored.path, "size": stored.size, "sha256": sha256});
    notices::add(&mut result, notices, Wording::Tools);
    Ok(([(header::CONTENT_TYPE, "application/json")], format!("{result}\n")))
}

pub async fn download(
    State(state): State<Arc<HttpState>>,
    Path((folder, name)): Path<(String, String)>,
    query: Result<Query<SignedQuery>, QueryRejection>,
) -> Result<impl IntoResponse, HttpError> {
    let forged = || {
        Code::Forbidden
            .because("this URL is not signed, or its token is gone; ask for the file again")
    };
    let Query(SignedQuery { by, expires, signature }) = query.map_err(|_| forged())?;
    let text = download_url::signed_text(&folder, &name, expires);
    let signer = state.service.verify_signature(&by, &text, &signature).await.ok_or_else(forged)?;
    let allowance = state.reserve(&signer, 1)?;
    let open = |call: Call| std::future::ready(call.open_download(&folder, &name, expires));
    let (file, size) = state.service.call(caller(&signer), "download", open).await?.value;
    let parts = ReaderStream::with_capacity(tokio::fs::File::from(file), BUFFER_BYTES);
    let counted = parts.inspect(move |_| {
        let _until_the_end = &allowance;
    });
    Ok((
        attachment(&name),
        [(header::CONTENT_LENGTH, size.to_string())],
        Body::from_stream(counted),
    ))
}

/// These routes are used by programs such as curl, whose output a model may never see.
pub fn caller(bearer: &Bearer) -> Caller {
    bearer.caller(NoticeReader::Unconfirmed, CancellationToken::new())
}
