//! Stateless Streamable HTTP: one request, and its answer.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use tokio_util::sync::CancellationToken;

use super::server::{Backend, Server};
use super::tools::{Answer, Object, ToolClient, ToolEntry};
use crate::api::{HttpClient, HttpEndpoint, MAX_REQUEST_BYTES};
use crate::service::{Error, Result, Shares};
use crate::util::json_limits;

pub const ENDPOINT: HttpEndpoint =
    ("/mcp", |client, head, body| Box::pin(answer(client, head, body)));

async fn answer(client: HttpClient, head: Parts, body: Bytes) -> Response {
    if let Err(excess) = json_limits::check(&body) {
        let refusal = Error::from(excess).to_string();
        return (StatusCode::PAYLOAD_TOO_LARGE, refusal).into_response();
    }
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_REQUEST_BYTES)
        .disable_allowed_hosts();
    let (backend, plain) = (Arc::new(client), head.uri.query() == Some("plain"));
    let server = move || Ok(Server { backend: backend.clone(), plain });
    let service =
        StreamableHttpService::new(server, Arc::new(NeverSessionManager::default()), config);
    service.handle(axum::http::Request::from_parts(head, Body::from(body))).await.into_response()
}

impl Backend for HttpClient {
    fn shares(&self) -> Shares {
        self.service.shares_of(&self.bearer.owner())
    }
    async fn call(
        &self,
        tool: &'static ToolEntry,
        arguments: Object,
        cancel: CancellationToken,
    ) -> Result<Answer> {
        let Self { service, bearer, base_url, .. } = self;
        let (owner, files) = (&bearer.owner(), &self.shares());
        let client =
            ToolClient { service, owner, bearer: Some(bearer), files, base_url: Some(base_url) };
        tool.call(arguments, &client, cancel).await
    }
}
