//! The routes, and the APIs that are mounted among them.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, put};
use futures_util::StreamExt;
use percent_encoding::percent_decode_str;

use super::guard::{self, HttpError};
use super::{HttpState, files, secrets};
use crate::api::{self, HttpClient, HttpEndpoint, Site};
use crate::service::{self, Bearer, Code, Destination, Route, Service};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn all(state: Arc<HttpState>, endpoints: &[HttpEndpoint]) -> Router {
    let unknown =
        async || HttpError::from(Code::NotFound.because("there is no such route; MCP is at /mcp"));
    let mount = |router: Router<_>, &endpoint: &HttpEndpoint| {
        let route = any(move |state, bearer, request| forward(endpoint, state, bearer, request));
        router.route(&format!("{}/", endpoint.0), route.clone()).route(endpoint.0, route)
    };
    endpoints
        .iter()
        .fold(Router::new(), mount)
        .route("/metrics", get(metrics))
        .route("/sandboxes/{sandbox}/files", put(files::upload).post(files::upload))
        .route("/downloads/{folder}/{name}", get(files::download))
        .route("/secrets", get(secrets::list))
        .route("/secrets/{name}", put(secrets::set).delete(secrets::remove))
        .fallback(unknown)
        .with_state(state)
}

/// The host of a cluster that has the request's sandbox or download. MCP routes each call itself.
pub async fn route(service: &Service, head: &Parts) -> service::Result<Route> {
    let destination = match Vec::from_iter(head.uri.path().split('/'))[..] {
        ["", "sandboxes", sandbox, "files"] => {
            let bearer = service.authenticate(guard::bearer_secret(&head.headers)).await;
            let sandbox = percent_decode_str(sandbox).decode_utf8_lossy();
            bearer.map(|bearer| Destination::Sandbox(bearer.owner(), sandbox.into()))
        }
        ["", "downloads", ..] => {
            let mut query = head.uri.query().unwrap_or_default().split('&');
            query.find_map(|pair| Some(Destination::Host(pair.strip_prefix("host=")?.into())))
        }
        _ => None,
    };
    let Some(destination) = destination else { return Ok(Route::Here) };
    service.route(destination).await
}

async fn metrics(
    State(state): State<Arc<HttpState>>,
    _: Bearer,
) -> Result<impl IntoResponse, HttpError> {
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], state.service.metrics()?))
}

/// Reads the whole request, within the token's allowance, and hands it to the API.
async fn forward(
    (_, answer): HttpEndpoint,
    State(state): State<Arc<HttpState>>,
    bearer: Bearer,
    request: Request,
) -> Result<Response, HttpError> {
    let (head, body) = request.into_parts();
    let declared =
        guard::text(&head.headers, header::CONTENT_LENGTH).and_then(|it| it.parse().ok());
    api::check_length(declared.unwrap_or(0))?;
    let (mut allowance, mut parts, mut bytes) =
        (state.reserve(&bearer, 1)?, api::with_idle_timeout(body), Vec::new());
    while let Some(part) = parts.next().await {
        let cut_short = |error| {
            Code::InvalidArgument.because(format!("the request broke off ({error}); send it again"))
        };
        bytes.extend_from_slice(&part.map_err(cut_short)?);
        api::check_length(bytes.len())?;
        let more = 1 + (bytes.len() >> 20) - allowance.num_permits();
        allowance.merge(state.reserve(&bearer, more as u32)?);
    }
    let base_url = head.extensions.get::<Site>().map(|site| site.base.clone()).unwrap_or_default();
    let client =
        HttpClient { service: state.service.clone(), bearer, base_url, _allowance: allowance };
    Ok(answer(client, head, bytes.into()).await)
}
