//! Checks each request's token, Host and Origin, and limits what one token may have in progress.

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

use super::{HttpState, TIMEOUT};
use crate::api::Wording;
use crate::service::{Bearer, Code, Error};

impl HttpState {
    /// Reserves part of the token's allowance. A request costs 1 plus its size in MiB.
    pub fn reserve(
        &self,
        bearer: &Bearer,
        allowance: u32,
    ) -> Result<OwnedSemaphorePermit, HttpError> {
        self.allowances.of(&bearer.name).try_acquire_many_owned(allowance).map_err(|_| {
            let text = "this token has too many requests in progress; wait for some to end";
            HttpError(StatusCode::TOO_MANY_REQUESTS, Code::Unavailable.because(text))
        })
    }
}

pub struct HttpError(pub StatusCode, pub Error);

impl From<Error> for HttpError {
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
        Self(status, Wording::Tools.error(error))
    }
}

impl IntoResponse for HttpError {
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
    State(state): State<Arc<HttpState>>,
    request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    let (settings, headers) = (&state.settings, request.headers());
    let refusal = if !text(headers, header::HOST).is_some_and(|host| settings.admits_host(host)) {
        "the Host header names another server; the operator can set http.public_url"
    } else if !text(headers, header::ORIGIN).is_none_or(|origin| settings.admits_origin(origin)) {
        "this Origin is not allowed; the operator can add it to http.allowed_origins"
    } else {
        return Ok(next.run(request).await);
    };
    Err(Code::Forbidden.because(refusal).into())
}

impl FromRequestParts<Arc<HttpState>> for Bearer {
    type Rejection = HttpError;

    async fn from_request_parts(
        head: &mut Parts,
        state: &Arc<HttpState>,
    ) -> Result<Self, HttpError> {
        let given = text(&head.headers, header::AUTHORIZATION).and_then(|it| it.split_once(' '));
        let secret =
            given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).unwrap_or_default().1;
        state.service.authenticate(secret.trim()).await.ok_or_else(|| {
            let text =
                "send `Authorization: Bearer TOKEN`, with a token from `cryobox token create`";
            HttpError(StatusCode::UNAUTHORIZED, Code::Forbidden.because(text))
        })
    }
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
