//! Decides who is let in, and how much of the daemon each may take up.

use std::io;
use std::sync::Arc;

use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use tokio::sync::OwnedSemaphorePermit;

use super::{PATIENCE, Site};
use crate::engine::{Bearer, Code, Error};

impl Site {
    /// Takes from what a token's requests in progress may weigh. One weighs 1 and its size in MiB.
    pub fn weigh(&self, bearer: &Bearer, weight: u32) -> Result<OwnedSemaphorePermit, Refusal> {
        self.allowances.of(&bearer.name).try_acquire_many_owned(weight).map_err(|_| {
            let text = "this token has too many requests in progress; wait for some to end";
            Refusal(StatusCode::TOO_MANY_REQUESTS, Code::Unavailable.because(text))
        })
    }
}

pub struct Refusal(pub StatusCode, pub Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.code {
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Ended => StatusCode::GONE,
            Code::Conflict => StatusCode::CONFLICT,
            Code::Forbidden => StatusCode::FORBIDDEN,
            Code::LimitExceeded => StatusCode::PAYLOAD_TOO_LARGE,
            Code::Unavailable | Code::Interrupted => StatusCode::SERVICE_UNAVAILABLE,
            Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let challenge =
            (self.0 == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.0, challenge, format!("{}\n", self.1)).into_response()
    }
}

pub fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

pub async fn check_host_and_origin(
    State(site): State<Arc<Site>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let (settings, headers) = (&site.settings, request.headers());
    let refusal = if !text(headers, header::HOST).is_some_and(|host| settings.admits_host(host)) {
        "the Host header names another server; the operator can set http.public_url"
    } else if !text(headers, header::ORIGIN).is_none_or(|origin| settings.admits_origin(origin)) {
        "this Origin is not allowed; the operator can add it to http.allowed_origins"
    } else {
        return Ok(next.run(request).await);
    };
    Err(Code::Forbidden.because(refusal).into())
}

impl FromRequestParts<Arc<Site>> for Bearer {
    type Rejection = Refusal;

    async fn from_request_parts(head: &mut Parts, site: &Arc<Site>) -> Result<Self, Refusal> {
        let given = text(&head.headers, header::AUTHORIZATION).and_then(|it| it.split_once(' '));
        let secret =
            given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).unwrap_or_default().1;
        site.engine.tokens.with_secret(secret.trim()).await.ok_or_else(|| {
            let text =
                "send `Authorization: Bearer TOKEN`, with a token from `cryobox token create`";
            Refusal(StatusCode::UNAUTHORIZED, Code::Forbidden.because(text))
        })
    }
}

/// The parts of a body, which fails if its sender falls silent.
pub fn patiently(body: Body) -> impl Stream<Item = io::Result<Bytes>> + Send + Unpin {
    let next = |mut parts: BodyDataStream| async move {
        let part = match tokio::time::timeout(PATIENCE, parts.next()).await {
            Ok(part) => part?.map_err(io::Error::other),
            Err(_) => Err(io::ErrorKind::TimedOut.into()),
        };
        Some((part, parts))
    };
    Box::pin(futures_util::stream::unfold(body.into_data_stream(), next))
}
