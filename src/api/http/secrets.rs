//! The routes by which a token manages its secrets.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, RawQuery, State};
use axum::http::header;
use axum::response::IntoResponse;
use serde::Serialize;

use super::guard::HttpError;
use super::{HttpState, TIMEOUT, files};
use crate::service::{Bearer, Call, Code, MAX_SECRET_BYTES, NewSecret, Result};

pub async fn set(
    State(state): State<Arc<HttpState>>,
    bearer: Bearer,
    Path(name): Path<String>,
    RawQuery(query): RawQuery,
    body: Body,
) -> Result<impl IntoResponse, HttpError> {
    let _allowance = state.reserve(&bearer, 1)?;
    let bytes =
        tokio::time::timeout(TIMEOUT, axum::body::to_bytes(body, 2 * MAX_SECRET_BYTES)).await;
    let value = bytes.ok().and_then(|bytes| String::from_utf8(bytes.ok()?.into()).ok());
    let value = value.ok_or_else(|| {
        Code::InvalidArgument
            .because(format!("send the value as text of up to {MAX_SECRET_BYTES} bytes"))
    })?;
    let mut new = NewSecret { name, value, hosts: Vec::new(), allow_http: false };
    for (key, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
        match (&*key, &*value) {
            ("host", host) => new.hosts.push(host.into()),
            ("allow_http", "" | "1" | "true") => new.allow_http = true,
            ("allow_http", "0" | "false") => {}
            _ => {
                Err(Code::InvalidArgument.because("the query takes only host= and allow_http=true"))?
            }
        }
    }
    answer(&state, &bearer, "secret set", async |call| call.set_secret(new).await).await
}

pub async fn list(
    State(state): State<Arc<HttpState>>,
    bearer: Bearer,
) -> Result<impl IntoResponse, HttpError> {
    answer(&state, &bearer, "secret ls", async |call| Ok(call.list_secrets())).await
}

pub async fn remove(
    State(state): State<Arc<HttpState>>,
    bearer: Bearer,
    Path(name): Path<String>,
) -> Result<impl IntoResponse, HttpError> {
    let remove = async |call: Call| call.remove_secret(name).await.map(|()| serde_json::Map::new());
    answer(&state, &bearer, "secret rm", remove).await
}

async fn answer<T: Serialize, F: Future<Output = Result<T>>, W: FnOnce(Call) -> F>(
    state: &HttpState,
    bearer: &Bearer,
    action: &str,
    work: W,
) -> Result<axum::response::Response, HttpError> {
    let value = state.service.call(files::caller(bearer), action, work).await?.value;
    let text = format!("{}\n", serde_json::json!(value));
    Ok(([(header::CONTENT_TYPE, "application/json")], text).into_response())
}
