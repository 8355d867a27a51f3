//! Stateless Streamable HTTP: one request, and its answer.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};

use super::line::MAX_LINE_BYTES;
use super::server::{Backend, Server};
use crate::engine::Error;
use crate::outline;

/// The caller has checked the token, the Host and the Origin.
pub async fn answer(backend: impl Backend, plain: bool, head: Parts, body: Bytes) -> Response {
    if let Err(excess) = outline::check(&body) {
        let refusal = Error::from(excess).to_string();
        return (StatusCode::PAYLOAD_TOO_LARGE, refusal).into_response();
    }
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_LINE_BYTES)
        .disable_allowed_hosts();
    let backend = Arc::new(backend);
    let server = move || Ok(Server { backend: backend.clone(), plain });
    let service =
        StreamableHttpService::new(server, Arc::new(NeverSessionManager::default()), config);
    service.handle(axum::http::Request::from_parts(head, Body::from(body))).await.into_response()
}
