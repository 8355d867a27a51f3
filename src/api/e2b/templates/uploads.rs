//! The files that a template's steps copy. An SDK asks by their hash whether they are here, and
//! otherwise sends a tarball to a signed URL.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::record::{Status, WAITING_LIMIT};
use crate::api::e2b::Shared;
use crate::api::e2b::body::{self, Json, Query};
use crate::api::e2b::client::{Client, site_of, unauthorized};
use crate::api::e2b::error::Result;
use crate::service::{self, Call, Code, Owner, TemplateFiles, check_template_word};

/// A build keeps no more from the cache's pruning than it can have steps.
const MAX_HELD: usize = 400;
/// An upload holds a thread for as long as its sender takes.
const UPLOAD_ALLOWANCE: u32 = 8;

#[derive(Deserialize)]
pub struct Signed {
    signer: String,
    expires: i64,
    signature: String,
}

pub async fn link(
    client: Client,
    State(shared): State<Arc<Shared>>,
    Path((name, hash)): Path<(String, String)>,
) -> Result<(StatusCode, Json<Value>)> {
    check(&name, &hash)?;
    let (path, expires) = (path(&name, &hash), (Timestamp::now() + WAITING_LIMIT).as_second());
    let (base, signer) = (&client.site.base, &client.bearer.name);
    let signature = client.bearer.sign(&signed_text(&path, expires));
    let url = format!("{base}{path}?signer={signer}&expires={expires}&signature={signature}");
    let look = async move |call: Call| {
        let files = call.template_files(&hash)?;
        Ok(files.inspect(|files| hold(&shared, &call.owner, (&name, &hash), files)).is_some())
    };
    let present = client.call("e2b.template.files", look).await?;
    Ok((StatusCode::CREATED, Json(json!({"present": present, "url": url}))))
}

pub async fn receive(
    State(shared): State<Arc<Shared>>,
    Path((name, hash)): Path<(String, String)>,
    signed: Result<Query<Signed>>,
    request: Request,
) -> Result<StatusCode> {
    let refusal = || unauthorized("this upload URL is not valid, or has expired; ask for another");
    let Query(Signed { signer, expires, signature }) = signed.map_err(|_| refusal())?;
    let text = signed_text(&path(&name, &hash), expires);
    let bearer = shared.service.verify_signature(&signer, &text, &signature).await;
    let bearer = bearer.filter(|_| Timestamp::now().as_second() < expires).ok_or_else(refusal)?;
    let (head, data) = request.into_parts();
    let client = Client::new(&shared, site_of(&head)?, bearer)?;
    let _thread = client.reserve(UPLOAD_ALLOWANCE)?;
    let tarball = body::reader(Request::from_parts(head, data))?;
    let store = async move |call: Call| {
        let files = call.store_template_files(hash.clone(), tarball).await?;
        // What has left the cache to make room no longer counts in the budget, so it must go.
        for build in shared.builds.all_of(&call.owner) {
            let mut state = build.state.lock();
            state.files.retain(|hash, _| matches!(call.template_files(hash), Ok(Some(_))));
        }
        hold(&shared, &call.owner, (&name, &hash), &files);
        Ok(())
    };
    client.call("e2b.template.upload", store).await?;
    Ok(StatusCode::OK)
}

/// The request does not say which of the template's builds it is for.
fn hold(shared: &Shared, owner: &Owner, (name, hash): (&str, &str), files: &TemplateFiles) {
    for build in shared.builds.of(owner, name) {
        let mut state = build.state.lock();
        if state.status == Status::Waiting && state.files.len() < MAX_HELD {
            state.files.insert(hash.into(), files.clone());
        }
    }
}

fn check(name: &str, hash: &str) -> service::Result<()> {
    if hash.len() > 128 || !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(Code::InvalidArgument.because("a hash has up to 128 letters and digits"));
    }
    check_template_word("name", name)
}

fn path(name: &str, hash: &str) -> String {
    format!("/templates/{name}/files/{hash}")
}

fn signed_text(path: &str, expires: i64) -> String {
    format!("upload until {expires} to {path}")
}
