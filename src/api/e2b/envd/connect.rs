//! The Connect protocol, with its JSON codec.
//!
//! A unary call is plain JSON. In a stream, each message has a byte of flags and four of length
//! before it, and the last says how the call ended.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::refusal;
use super::stream::{self, Gone};
use crate::api::e2b::Shared;
use crate::api::e2b::body::{self, Json};
use crate::api::e2b::error::{ApiError, unsupported};
use crate::service::{self, Code, Error};

const STREAM_TYPE: &str = "application/connect+json";
const END_OF_STREAM: u8 = 2;
const PREFIX_BYTES: usize = 5;
const KEEPALIVE: Duration = Duration::from_secs(30);

pub type Result<T, E = RpcError> = std::result::Result<T, E>;

pub struct RpcError {
    code: &'static str,
    error: ApiError,
}

/// The one message of a request, in a stream or not.
pub struct Message<T>(pub T);

pub struct Stream(stream::Sender);

impl RpcError {
    pub fn already_exists(message: String) -> Self {
        Self { code: "already_exists", error: ApiError(StatusCode::CONFLICT, message) }
    }

    pub fn deadline_exceeded() -> Self {
        let error = ApiError(StatusCode::GATEWAY_TIMEOUT, "the timeout was reached".into());
        Self { code: "deadline_exceeded", error }
    }

    fn to_json(&self) -> Value {
        json!({"code": self.code, "message": self.error.1})
    }
}

impl From<ApiError> for RpcError {
    fn from(error: ApiError) -> Self {
        let code = match error.0.as_u16() {
            400 => "invalid_argument",
            401 => "unauthenticated",
            403 => "permission_denied",
            404 => "not_found",
            409 => "failed_precondition",
            429 | 507 => "resource_exhausted",
            502 | 503 => "unavailable",
            _ => "internal",
        };
        Self { code, error }
    }
}

impl From<Error> for RpcError {
    fn from(error: Error) -> Self {
        refusal(error).into()
    }
}

impl From<Gone> for RpcError {
    fn from(_: Gone) -> Self {
        Error::cancelled().into()
    }
}

impl IntoResponse for RpcError {
    fn into_response(self) -> Response {
        (self.error.0, Json(self.to_json())).into_response()
    }
}

impl<T: DeserializeOwned> FromRequest<Arc<Shared>> for Message<T> {
    type Rejection = RpcError;

    async fn from_request(request: Request, _: &Arc<Shared>) -> Result<Self> {
        let is_stream = is_stream(request.headers())?;
        let mut bytes = body::read(request).await?;
        if is_stream {
            let missing = || body::broke_off("it has no whole message");
            bytes = take_message(&mut bytes)?.ok_or_else(missing)?;
        }
        Ok(Self(body::parse(&bytes)?))
    }
}

pub fn is_stream(headers: &HeaderMap) -> service::Result<bool> {
    match body::text(headers, "content-type").unwrap_or_default().split(';').next() {
        Some(STREAM_TYPE) => Ok(true),
        Some("application/json") => Ok(false),
        _ => Err(unsupported("any codec of the Connect protocol but JSON")),
    }
}

/// Removes the first message of a stream, once all of it is there.
pub fn take_message(bytes: &mut Vec<u8>) -> service::Result<Option<Vec<u8>>> {
    let Some([flags, length @ ..]) = bytes.first_chunk::<PREFIX_BYTES>().copied() else {
        return Ok(None);
    };
    if flags != 0 {
        return Err(unsupported("compressed messages"));
    }
    let end = PREFIX_BYTES + u32::from_be_bytes(length) as usize;
    body::check_size(end)?;
    Ok((bytes.len() >= end).then(|| bytes.drain(..end).skip(PREFIX_BYTES).collect()))
}

pub fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let millis = body::text(headers, "connect-timeout-ms")?.parse::<u32>().ok();
    millis.filter(|&it| it > 0).map(|it| Duration::from_millis(it.into()))
}

/// Answers with what `work` sends, until it ends, the client hangs up or its timeout is over.
pub fn respond<F: Future<Output = Result<()>> + Send>(
    headers: &HeaderMap,
    keepalive: &Value,
    work: impl FnOnce(Arc<Stream>) -> F + Send + 'static,
) -> Response {
    let asked = body::text(headers, "keepalive-ping-interval").and_then(|it| it.parse().ok());
    let silence =
        asked.map_or(KEEPALIVE, Duration::from_secs).clamp(Duration::from_secs(1), KEEPALIVE);
    let (sender, body) =
        stream::open(Some((silence, frame(0, keepalive.to_string().as_bytes()).into())));
    let (stream, limit) = (Arc::new(Stream(sender)), timeout(headers).unwrap_or(Duration::MAX));
    tokio::spawn(async move {
        let ended = stream.0.unless_gone(tokio::time::timeout(limit, work(stream.clone()))).await?;
        let last = match ended.unwrap_or_else(|_| Err(RpcError::deadline_exceeded())) {
            Ok(()) => json!({}),
            Err(error) => json!({"error": error.to_json()}),
        };
        stream.0.send(frame(END_OF_STREAM, last.to_string().as_bytes())).await
    });
    ([(header::CONTENT_TYPE, STREAM_TYPE)], body).into_response()
}

impl Stream {
    pub async fn send(&self, message: impl ToString) -> Result<()> {
        Ok(self.0.send(frame(0, message.to_string().as_bytes())).await?)
    }
}

pub fn invalid(message: &str) -> Error {
    Code::InvalidArgument.because(message)
}

fn frame(flags: u8, message: &[u8]) -> Vec<u8> {
    [&[flags][..], &(message.len() as u32).to_be_bytes(), message].concat()
}
