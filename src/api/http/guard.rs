//! Checks each request's token, and limits what one token may have in progress.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use tokio::sync::OwnedSemaphorePermit;

use super::HttpState;
use crate::api::{Wording, status_of};
use crate::service::{Bearer, Code, Error};

impl HttpState {
    /// Reserves part of the token's allowance. A request costs 1 plus its size in MiB.
    pub fn reserve(
        &self,
        bearer: &Bearer,
        allowance: u32,
    ) -> Result<OwnedSemaphorePermit, HttpError> {
        let reserved = self.allowances.reserve(bearer, allowance);
        reserved.map_err(|error| HttpError(StatusCode::TOO_MANY_REQUESTS, error))
    }
}

pub struct HttpError(pub StatusCode, pub Error);

impl From<Error> for HttpError {
    fn from(error: Error) -> Self {
        Self(status_of(error.code), Wording::Tools.error(error))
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

/// Empty if there is none.
pub fn bearer_secret(headers: &HeaderMap) -> &str {
    let given = text(headers, header::AUTHORIZATION).and_then(|it| it.split_once(' '));
    given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).unwrap_or_default().1.trim()
}

impl FromRequestParts<Arc<HttpState>> for Bearer {
    type Rejection = HttpError;

    async fn from_request_parts(
        head: &mut Parts,
        state: &Arc<HttpState>,
    ) -> Result<Self, HttpError> {
        state.service.authenticate(bearer_secret(&head.headers)).await.ok_or_else(|| {
            let text =
                "send `Authorization: Bearer TOKEN`, with a token from `cryobox token create`";
            HttpError(StatusCode::UNAUTHORIZED, Code::Forbidden.because(text))
        })
    }
}
