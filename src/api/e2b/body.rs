//! Reads a request's JSON and its query, and writes JSON.

use std::io::Read;
use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use flate2::read::MultiGzDecoder;
use futures_util::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::Shared;
use super::error::{ApiError, Result, unsupported};
use crate::api;
use crate::service::{self, Code};
use crate::util::json_limits;

/// Files have routes of their own, which take any size.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// An empty body counts as `{}`.
pub struct Json<T>(pub T);

pub struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<Shared>> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &Arc<Shared>) -> Result<Self> {
        Ok(Self(parse(&read(request).await?)?))
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        let text = serde_json::to_vec(&self.0).unwrap_or_default();
        ([(header::CONTENT_TYPE, "application/json")], text).into_response()
    }
}

impl<T: DeserializeOwned> FromRequestParts<Arc<Shared>> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, _: &Arc<Shared>) -> Result<Self> {
        let query = axum::extract::Query::try_from_uri(&head.uri);
        let invalid = |cause: String| Code::InvalidArgument.because(format!("{cause:.500}"));
        Ok(Self(query.map_err(|error| invalid(error.body_text()))?.0))
    }
}

pub async fn read(request: Request) -> service::Result<Vec<u8>> {
    if let Some(encoding) = encoding(request.headers()) {
        return Err(unsupported(&format!("messages in the encoding {encoding:.50}")));
    }
    let (mut parts, mut bytes) = (api::with_idle_timeout(request.into_body()), Vec::new());
    while let Some(part) = parts.next().await {
        bytes.extend_from_slice(&part.map_err(broke_off)?);
        check_size(bytes.len())?;
    }
    Ok(bytes)
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> service::Result<T> {
    json_limits::check(bytes)?;
    let text = if bytes.trim_ascii().is_empty() { b"{}" } else { bytes };
    serde_json::from_slice(text).map_err(|error| {
        Code::InvalidArgument
            .because(format!("cryobox does not support this request: {:.500}", error.to_string()))
    })
}

pub fn check_size(bytes: usize) -> service::Result<()> {
    if bytes > MAX_MESSAGE_BYTES {
        let most = MAX_MESSAGE_BYTES >> 20;
        let text = format!("a message may hold {most} MiB; write the data to a file instead");
        return Err(Code::LimitExceeded.because(text));
    }
    Ok(())
}

pub fn broke_off(cause: impl std::fmt::Display) -> service::Error {
    Code::InvalidArgument.because(format!("the request broke off ({cause}); send it again"))
}

/// A file in a request's body, decompressed, for a thread that may block.
pub fn reader(request: Request) -> service::Result<Box<dyn Read + Send>> {
    let encoding = encoding(request.headers()).map(str::to_lowercase);
    let data = SyncIoBridge::new(StreamReader::new(api::with_idle_timeout(request.into_body())));
    match encoding.as_deref() {
        None => Ok(Box::new(data)),
        Some("gzip") => Ok(Box::new(Gunzip { unread: Some(data), decoder: None })),
        Some(other) => Err(unsupported(&format!("files in the encoding {other:.50}"))),
    }
}

/// A decoder reads as soon as it is made, so it is made by the thread that may block.
struct Gunzip<R> {
    unread: Option<R>,
    decoder: Option<MultiGzDecoder<R>>,
}

impl<R: Read> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.decoder = self.decoder.take().or(self.unread.take().map(MultiGzDecoder::new));
        self.decoder.as_mut().map_or(Ok(0), |decoder| decoder.read(buffer))
    }
}

pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn encoding(headers: &HeaderMap) -> Option<&str> {
    text(headers, "content-encoding").filter(|&name| name != "identity")
}
