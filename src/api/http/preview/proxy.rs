//! Carries one request to a server in a sandbox, on a connection of its own, and the answer back.

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue, header};
use axum::response::Response;

use super::Target;
use crate::api::http::dispatch::{SANDBOX_ID, SANDBOX_PORT};
use crate::api::http::exchange::Exchange;
use crate::api::http::guard::text;
use crate::service::PortConnection;

const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

pub async fn forward(
    connection: PortConnection,
    target: &Target<'_>,
    request_host: Option<String>,
    request: Request,
) -> anyhow::Result<Response> {
    let (mut exchange, response) = Exchange::new(request);
    address(exchange.request.headers_mut(), target, request_host);
    tokio::spawn(connection.lend(|stream| exchange.run(stream)));
    let mut response = response.await?;
    relocate(response.headers_mut(), target);
    Ok(response)
}

/// Development servers refuse a Host that is not on loopback, and an Origin that is not their Host.
/// Another site's Origin stays, so that they can still refuse that.
fn address(headers: &mut HeaderMap, target: &Target, request_host: Option<String>) {
    for name in [SANDBOX_ID, SANDBOX_PORT, FORWARDED_HOST, FORWARDED_PROTO] {
        headers.remove(name);
    }
    let is_own_page =
        target.origin.is_some() && text(headers, header::ORIGIN) == target.origin.as_deref();
    let mut set = |name, value: &str| {
        HeaderValue::from_str(value).map(|value| headers.insert(name, value)).ok();
    };
    if let Some((scheme, host)) = target.origin.as_ref().and_then(|it| it.split_once("://")) {
        set(FORWARDED_PROTO, scheme);
        set(FORWARDED_HOST, host);
    }
    let is_local = target.origin.is_some() && target.host.is_below_localhost();
    if let Some(host) = request_host.or((!is_local).then(|| format!("localhost:{}", target.port))) {
        set(header::HOST, &host);
        if is_own_page {
            set(header::ORIGIN, &format!("http://{host}"));
        }
    }
}

/// A server that has been told that it is on localhost redirects there.
fn relocate(headers: &mut HeaderMap, Target { origin, port, .. }: &Target) -> Option<HeaderValue> {
    let (_, place) = text(headers, header::LOCATION)?
        .split_once("://")
        .filter(|it| matches!(it.0, "http" | "https"))?;
    let rest = place.strip_prefix(&format!("localhost:{port}"))?;
    let rest = Some(rest).filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']))?;
    let location = HeaderValue::from_str(&format!("{}{rest}", origin.as_ref()?)).ok()?;
    headers.insert(header::LOCATION, location)
}
