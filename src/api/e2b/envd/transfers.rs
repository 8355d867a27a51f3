//! `/files`: downloads and uploads, with a token or a signed URL.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use futures_util::TryStreamExt;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::oneshot;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::connect::invalid;
use super::filesystem::name_of;
use super::{Visitor, stream};
use crate::api::e2b::body::{self, Json, Query};
use crate::api::e2b::client::{self, Client, unauthorized};
use crate::api::e2b::error::Result;
use crate::api::e2b::{Routes, Shared};
use crate::api::{self, Site};
use crate::service::{self, Bearer, Call, Error, Lease, Scope, Upload, UploadKind};
use crate::wire::{FileKind, FileOperation, Source};

/// An upload holds one of the daemon's threads, and a download a few chunks.
const TRANSFER_COST: u32 = 4;
const METADATA_HEADER: &str = "x-metadata-";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Place {
    path: Option<String>,
    username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

pub fn routes() -> Routes {
    Router::new().route("/files", get(download).post(upload))
}

async fn download(
    State(shared): State<Arc<Shared>>,
    Query(place): Query<Place>,
    mut head: Parts,
) -> Result<Response> {
    let visitor = place.admit(&shared, &mut head, "read").await?;
    let (path, allowance) =
        (place.path.unwrap_or_default(), visitor.client.reserve(TRANSFER_COST)?);
    let ((sender, body), (found, size)) = (stream::open(None), oneshot::channel());
    let sender = Arc::new(sender);
    let parts = sender.clone();
    let send = async move |call: Call, lease: Lease| {
        let info = lease.operate(path.clone(), FileOperation::Stat).await?;
        if info.iter().any(|it| it.kind == FileKind::Directory) {
            return Err(invalid(&format!("path '{path}' is a directory")));
        }
        let found = parking_lot::Mutex::new(Some(found));
        let forward = |(), chunk: Vec<u8>| {
            let is_whole = chunk.len() < crate::wire::CHUNK_BYTES;
            found.lock().take().map(|found| found.send(is_whole.then_some(chunk.len())));
            let parts = &parts;
            async move { parts.send(chunk).await.map_err(|_| Error::cancelled()) }
        };
        lease.pull(Source::Path(path), (), forward, &call.cancel).await.map(drop)
    };
    let transfer = tokio::spawn(async move {
        let (sent, _until_the_end) =
            (visitor.call_on_files("e2b.files.read", send).await, allowance);
        if sent.is_err() {
            tokio::spawn(async move { sender.abort().await });
        }
        sent
    });
    let Ok(size) = size.await else {
        transfer.await.map_err(Error::internal)??;
        return Err(Error::internal("the download sent nothing").into());
    };
    // A guest wrote it, so no browser may take it for a page of this site.
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, "sandbox"),
        (header::CACHE_CONTROL, "private, no-store"),
    ];
    let length = size.map(|size| [(header::CONTENT_LENGTH, size.to_string())]);
    Ok((headers, length, body).into_response())
}

async fn upload(
    State(shared): State<Arc<Shared>>,
    Query(place): Query<Place>,
    request: Request,
) -> Result<Json<Vec<Value>>> {
    let (mut head, body) = request.into_parts();
    let visitor = place.admit(&shared, &mut head, "write").await?;
    let (_allowance, labels) = (visitor.client.reserve(TRANSFER_COST)?, labels(&head.headers));
    let kind = body::text(&head.headers, "content-type").unwrap_or_default();
    let no_path = || invalid("say where the file goes, with ?path=");
    let Ok(boundary) = multer::parse_boundary(kind) else {
        let (path, data) =
            (place.path.ok_or_else(no_path)?, body::reader(Request::from_parts(head, body))?);
        return Ok(Json(vec![store(&visitor, path, data, labels).await?]));
    };
    let (mut form, mut stored) =
        (multer::Multipart::new(api::with_idle_timeout(body), boundary), Vec::new());
    while let Some(field) = form.next_field().await.map_err(body::broke_off)? {
        if field.name() != Some("file") {
            continue;
        }
        if place.path.is_some() && !stored.is_empty() {
            return Err(invalid("several files cannot go to one path; leave ?path= out").into());
        }
        let path =
            place.path.clone().or(field.file_name().map(String::from)).ok_or_else(no_path)?;
        let data = SyncIoBridge::new(StreamReader::new(field.map_err(std::io::Error::other)));
        stored.push(store(&visitor, path, Box::new(data), labels.clone()).await?);
    }
    Ok(Json(stored))
}

async fn store(
    visitor: &Visitor,
    path: String,
    data: Box<dyn Read + Send>,
    labels: BTreeMap<String, String>,
) -> Result<Value> {
    let work = async move |call: Call, lease: Lease| {
        // With no name to give it, a folder in its place is an error.
        let upload =
            Upload { kind: UploadKind::File { name: String::new(), executable: false }, data };
        let path = lease.upload(path, upload, &call.cancel).await?.0.path;
        lease.operate(path.clone(), FileOperation::Label(labels.clone())).await?;
        let mut stored = json!({"name": name_of(&path), "type": "file", "path": path});
        if !labels.is_empty() {
            stored["metadata"] = json!(labels);
        }
        Ok(stored)
    };
    visitor.call_on_files("e2b.files.write", work).await
}

fn labels(headers: &HeaderMap) -> BTreeMap<String, String> {
    let label = |(name, value): (&header::HeaderName, &header::HeaderValue)| {
        let name = name.as_str().strip_prefix(METADATA_HEADER)?;
        Some((name.into(), String::from_utf8_lossy(value.as_bytes()).into()))
    };
    headers.iter().filter_map(label).collect()
}

/// Who has signed a request's URL, and for which sandbox.
pub async fn signer(
    shared: &Shared,
    site: &Site,
    head: &Parts,
) -> service::Result<Option<(Bearer, String)>> {
    let Ok(place) = axum::extract::Query::<Place>::try_from_uri(&head.uri) else { return Ok(None) };
    place.signer(shared, site, if head.method == Method::POST { "write" } else { "read" }).await
}

impl Place {
    async fn admit(
        &self,
        shared: &Arc<Shared>,
        head: &mut Parts,
        operation: &str,
    ) -> Result<Visitor> {
        let user = self.username.clone().filter(|name| !name.is_empty());
        if self.signature.is_none() {
            let visitor = Visitor::from_request_parts(head, shared).await?;
            return Ok(Visitor { user: user.or(visitor.user.clone()), ..visitor });
        }
        let site = client::site_of(head)?;
        let signer = self.signer(shared, &site, operation).await?;
        let (bearer, sandbox) = signer.ok_or_else(|| unauthorized("invalid signature"))?;
        if self.signature_expiration.is_some_and(|end| end < Timestamp::now().as_second()) {
            return Err(unauthorized("signature is already expired"));
        }
        Ok(Visitor { client: Client::new(shared, site, bearer)?, sandbox, user })
    }

    async fn signer(
        &self,
        shared: &Shared,
        site: &Site,
        operation: &str,
    ) -> service::Result<Option<(Bearer, String)>> {
        let Some(signature) = &self.signature else { return Ok(None) };
        let (bearers, given) = (shared.service.bearers().await, blake3::hash(signature.as_bytes()));
        let ids = match &site.target {
            Some((id, _)) => vec![vec![id.clone()]; bearers.len()],
            // On one port, the URL does not say which sandbox it is for.
            None => {
                shared
                    .service
                    .sandbox_ids(&Vec::from_iter(bearers.iter().map(Bearer::owner)))
                    .await?
            }
        };
        Ok(bearers.into_iter().zip(ids).find_map(|(bearer, ids)| {
            // Two of these hashes are compared in constant time.
            let is_signed = |id: &String| {
                let token = bearer.sandbox_token(Scope::Access, id);
                blake3::hash(self.sign(operation, &token).as_bytes()) == given
            };
            let sandbox = ids.into_iter().find(is_signed)?;
            Some((bearer, sandbox))
        }))
    }

    fn sign(&self, operation: &str, token: &str) -> String {
        let [path, user] = [&self.path, &self.username].map(|it| it.as_deref().unwrap_or_default());
        let end = self.signature_expiration.map(|end| format!(":{end}")).unwrap_or_default();
        let digest = Sha256::digest(format!("{path}:{operation}:{user}:{token}{end}"));
        format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest))
    }
}
