//! The routes, and MCP among them.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header;
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, put};
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::guard::{self, Refusal};
use super::{Site, files};
use crate::engine::{self, Bearer, Code, Download};
use crate::mcp;
use crate::mcp::tools::{Answer, Caller, Entry, Object};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn all(site: Arc<Site>) -> Router {
    let unknown =
        async || Refusal::from(Code::NotFound.because("there is no such route; MCP is at /mcp"));
    Router::new()
        .route("/mcp", any(mcp))
        .route("/mcp/", any(mcp))
        .route("/metrics", get(metrics))
        .route("/sandboxes/{sandbox}/files", put(files::upload).post(files::upload))
        .route("/downloads/{folder}/{name}", get(files::download))
        .fallback(unknown)
        .layer(from_fn_with_state(site.clone(), guard::check_host_and_origin))
        // A load balancer asks by whatever name it has, and learns nothing else.
        .route("/healthz", get(async || "ok\n"))
        .with_state(site)
}

async fn metrics(State(site): State<Arc<Site>>, _: Bearer) -> Result<impl IntoResponse, Refusal> {
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], site.engine.metrics()?))
}

async fn mcp(
    State(site): State<Arc<Site>>,
    bearer: Bearer,
    request: Request,
) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    let declared =
        guard::text(&head.headers, header::CONTENT_LENGTH).and_then(|it| it.parse().ok());
    mcp::check_length(declared.unwrap_or(0))?;
    let (mut weight, mut parts, mut bytes) =
        (site.weigh(&bearer, 1)?, guard::patiently(body), Vec::new());
    while let Some(part) = parts.next().await {
        let cut_short = |error| {
            Code::InvalidArgument.because(format!("the request broke off ({error}); send it again"))
        };
        bytes.extend_from_slice(&part.map_err(cut_short)?);
        mcp::check_length(bytes.len())?;
        let more = 1 + (bytes.len() >> 20) - weight.num_permits();
        weight.merge(site.weigh(&bearer, more as u32)?);
    }
    let host = guard::text(&head.headers, header::HOST).unwrap_or_default();
    let base =
        site.settings.public_url.as_ref().map_or(format!("http://{host}"), |url| url.to_string());
    let plain = head.uri.query() == Some("plain");
    Ok(mcp::http::answer(Remote { site, bearer, base, _weight: weight }, plain, head, bytes.into())
        .await)
}

/// Carries out the call of one request.
struct Remote {
    site: Arc<Site>,
    bearer: Bearer,
    /// The URL by which the caller knows us.
    base: String,
    _weight: OwnedSemaphorePermit,
}

impl mcp::Backend for Remote {
    async fn call(
        &self,
        tool: &'static Entry,
        arguments: Object,
        cancel: CancellationToken,
    ) -> engine::Result<Answer> {
        let publish = |download: &Download| files::signed_url(&self.base, &self.bearer, download);
        let (engine, owner) = (&self.site.engine, &self.bearer.owner());
        let caller =
            Caller { engine, owner, cancel: &cancel, files: None, publish: Some(&publish) };
        tool.call(arguments, &caller).await
    }
}
