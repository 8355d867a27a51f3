//! The daemon's APIs. Each folder is one API, built on `service` and on the files here.
//!
//! No API uses another, except that the control socket carries MCP's tools for `cryobox mcp` and
//! `cryobox call`. The daemon mounts an API on the HTTP listener as an [`HttpEndpoint`], or
//! as an [`HttpApi`] if it has credentials of its own.

pub mod console;
pub mod control;
mod download_url;
pub mod e2b;
pub mod http;
pub mod mcp;
mod notices;
mod site;
mod stream;
mod wording;

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::request::Parts;
use axum::response::Response;
use futures_util::future::BoxFuture;
use tokio::sync::OwnedSemaphorePermit;

use crate::service::{Bearer, Code, Result, Service};
use wording::Wording;

pub use site::{HttpApi, Site, with_idle_timeout};
use site::{UPLOAD_COST, attachment, status_of};

/// The size limit of one request, in any API.
const MAX_REQUEST_BYTES: usize = 96 << 20;

/// A path, and the API that answers requests for it.
pub type HttpEndpoint =
    (&'static str, fn(HttpClient, Parts, Bytes) -> BoxFuture<'static, Response>);

/// The sender of an HTTP request, whose token, Host and Origin have been checked.
pub struct HttpClient {
    service: Arc<Service>,
    bearer: Bearer,
    /// Where they reach the API.
    base_url: String,
    /// The request counts against its token's allowance until this is dropped.
    _allowance: OwnedSemaphorePermit,
}

fn check_length(bytes: usize) -> Result<()> {
    if bytes > MAX_REQUEST_BYTES {
        return Err(Code::LimitExceeded.because(format!(
            "a message may hold at most {} MiB; send less at once, or send large files by \
             `cryobox cp`, by file:// with `cryobox mcp --share`, or to the upload route of HTTP",
            MAX_REQUEST_BYTES >> 20
        )));
    }
    Ok(())
}
