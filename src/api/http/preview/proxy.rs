//! Carries one request to a server in a sandbox, on a connection of its own, and the answer back.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Version, header};
use axum::response::Response;
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use super::Target;
use crate::api::http::dispatch::{SANDBOX_ID, SANDBOX_PORT};
use crate::api::http::guard::text;
use crate::service::PortConnection;

const MAX_HEAD_BYTES: usize = 64 << 10;
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
/// These are about one connection, and so are not passed on.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

type Answer = hyper::Result<Response>;

pub async fn forward(
    connection: PortConnection,
    target: &Target<'_>,
    request_host: Option<String>,
    mut request: Request,
) -> anyhow::Result<Response> {
    let client = request.extensions_mut().remove::<OnUpgrade>();
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    strip_hop_by_hop(headers, client.is_some());
    headers.entry(header::CONNECTION).or_insert(HeaderValue::from_static("close"));
    address(headers, target, request_host);

    // The connection lasts until the body, or what follows an upgrade, has been carried.
    let (sender, answer) = oneshot::channel();
    tokio::spawn(connection.lend(|stream| exchange(stream, request, client, sender)));
    let mut response = answer.await.map_err(|_| anyhow::anyhow!("the connection was cut"))??;

    *response.version_mut() = Version::HTTP_11;
    let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    strip_hop_by_hop(response.headers_mut(), is_upgrade);
    relocate(response.headers_mut(), target);
    Ok(response)
}

async fn exchange(
    stream: TcpStream,
    request: Request,
    client: Option<OnUpgrade>,
    mut answer: oneshot::Sender<Answer>,
) -> Option<()> {
    let mut builder = http1::Builder::new();
    builder.title_case_headers(true).max_buf_size(MAX_HEAD_BYTES);
    let (mut sender, connection) = builder.handshake(TokioIo::new(stream)).await.ok()?;
    let exchange = async move {
        let mut response = tokio::select! {
            response = sender.send_request(request) => response,
            () = answer.closed() => return None,
        };
        let server =
            response.as_mut().ok().and_then(|it| it.extensions_mut().remove::<OnUpgrade>());
        answer.send(response.map(|response| response.map(Body::new))).ok()?;
        let (client, server) = client.zip(server)?;
        let (client, server) = tokio::try_join!(client, server).ok()?;
        let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
        tokio::io::copy_bidirectional(&mut client, &mut server).await.ok()
    };
    tokio::join!(connection.with_upgrades(), exchange).0.ok()
}

fn strip_hop_by_hop(headers: &mut HeaderMap, is_upgrade: bool) {
    let protocol = headers.get(header::UPGRADE).filter(|_| is_upgrade).cloned();
    let listed = text(headers, header::CONNECTION).unwrap_or_default().to_owned();
    // With both, the length is not that of the body.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in listed.split(',').map(str::trim).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if let Some(protocol) = protocol {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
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
