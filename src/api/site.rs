//! What the HTTP listener shares with the APIs on it that check their own requests.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderName, StatusCode, header};
use axum::response::Response;
use futures_util::future::BoxFuture;
use futures_util::{Stream, StreamExt};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::sync::OwnedSemaphorePermit;

use crate::service::{Bearer, Code, Error, Result, Route};
use crate::util::quota::{KeyedSemaphore, MAX_MESSAGES_MIB};

/// The time allowed for a request's head, for each part of its body, and for the client to read
/// more of an answer.
pub(super) const TIMEOUT: Duration = Duration::from_secs(30);

/// An upload holds one of the daemon's threads for as long as its sender takes.
pub(super) const UPLOAD_COST: u32 = 32;
pub(super) const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// An API that checks its own requests' credentials, and reads their bodies itself.
pub trait HttpApi: Send + Sync {
    fn claims(&self, site: &Site, head: &Parts) -> bool;
    fn answer(self: Arc<Self>, site: Site, request: Request) -> BoxFuture<'static, Response>;

    /// Finds the host of a cluster that is to answer. If it reads the body, it puts it back.
    fn route<'a>(
        &'a self,
        site: &'a Site,
        head: &'a Parts,
        body: &'a mut Body,
    ) -> BoxFuture<'a, Result<Route>>;

    /// For a request that no host has answered.
    fn refuse(&self, error: Error) -> Response;
}

/// Where a request has arrived.
#[derive(Clone)]
pub struct Site {
    /// Where this caller reaches the API: `scheme://host[:port]`, with no trailing slash.
    pub base: String,
    /// What follows `PORT-ID.` in a sandbox's host name, with `:port` unless that is the scheme's
    /// own: `example.com`, or `localhost:8750`.
    pub domain: String,
    /// The sandbox's id and port that the request is for: from the host name `PORT-ID.DOMAIN`, or
    /// else from the headers `E2b-Sandbox-Id` and `E2b-Sandbox-Port`.
    pub target: Option<(String, u16)>,
    pub(super) allowances: Allowances,
}

impl Site {
    /// Reserves part of the token's allowance. A request costs 1 plus its size in MiB.
    pub fn reserve(&self, bearer: &Bearer, allowance: u32) -> Result<OwnedSemaphorePermit> {
        self.allowances.reserve(bearer, allowance)
    }
}

/// What each token may have in progress, by its name.
#[derive(Clone)]
pub(super) struct Allowances(Arc<KeyedSemaphore<String>>);

impl Default for Allowances {
    fn default() -> Self {
        Self(KeyedSemaphore::new(MAX_MESSAGES_MIB).into())
    }
}

impl Allowances {
    pub fn reserve(&self, bearer: &Bearer, allowance: u32) -> Result<OwnedSemaphorePermit> {
        self.0.of(&bearer.name).try_acquire_many_owned(allowance).map_err(|_| {
            Code::Unavailable
                .because("this token has too many requests in progress; wait for some to end")
        })
    }
}

pub(super) fn status_of(code: Code) -> StatusCode {
    match code {
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Ended => StatusCode::GONE,
        Code::Conflict => StatusCode::CONFLICT,
        Code::Forbidden => StatusCode::FORBIDDEN,
        Code::LimitExceeded => StatusCode::PAYLOAD_TOO_LARGE,
        Code::Unavailable | Code::Interrupted => StatusCode::SERVICE_UNAVAILABLE,
        Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

/// The headers for a file that a guest wrote, which no browser may take for a page of this site.
pub(super) fn attachment(name: &str) -> [(HeaderName, String); 5] {
    let encoded = utf8_percent_encode(name, RESERVED);
    let disposition = format!("attachment; filename=\"{encoded}\"; filename*=UTF-8''{encoded}");
    [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::CONTENT_DISPOSITION, disposition),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CONTENT_SECURITY_POLICY, "sandbox".into()),
        (header::CACHE_CONTROL, "private, no-store".into()),
    ]
}

/// The parts of a body, which fails if its sender falls silent.
pub fn with_idle_timeout(body: Body) -> impl Stream<Item = io::Result<Bytes>> + Send + Unpin {
    let next = |mut parts: BodyDataStream| async move {
        let part = match tokio::time::timeout(TIMEOUT, parts.next()).await {
            Ok(part) => part?.map_err(io::Error::other),
            Err(_) => Err(io::ErrorKind::TimedOut.into()),
        };
        Some((part, parts))
    };
    Box::pin(futures_util::stream::unfold(body.into_data_stream(), next))
}
