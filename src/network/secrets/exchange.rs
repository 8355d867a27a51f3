//! One request on a connection that has been taken over, and its reply.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::body::Body;
use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::uri::Authority;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use memchr::memmem;
use parking_lot::Mutex;

use super::intercept::Target;
use super::mask::{self, Patterns};
use super::{Secret, Use, placeholder, websocket};
use crate::network::Gateway;
use crate::network::rule::normal_name;

/// A reply in ranges could have a value in parts, none of which would be recognised.
const RANGE_HEADERS: [&str; 3] = ["range", "if-range", "request-range"];

pub enum Sender {
    Http1(tokio::sync::Mutex<http1::SendRequest<Body>>),
    Http2(http2::SendRequest<Body>),
}

/// What the requests of one connection share.
pub struct Exchanges {
    gateway: Arc<Gateway>,
    to: SocketAddr,
    target: Target,
    sender: Sender,
    /// The guest's side and the server's, once they have agreed on a WebSocket.
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade, Patterns)>>,
    wants_upgrade: Mutex<bool>,
}

impl Exchanges {
    pub fn new(gateway: Arc<Gateway>, to: SocketAddr, target: Target, sender: Sender) -> Arc<Self> {
        let (upgrade, wants_upgrade) = Default::default();
        Arc::new(Self { gateway, to, target, sender, upgrade, wants_upgrade })
    }

    pub async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> io::Result<Response<Body>> {
        drop(self.gateway.outbound.begin());
        if [Method::CONNECT, Method::TRACE].contains(request.method()) {
            return self.refuse(StatusCode::METHOD_NOT_ALLOWED, "takes no CONNECT or TRACE");
        }
        if !self.names_only_its_host(&request) {
            return self
                .refuse(StatusCode::MISDIRECTED_REQUEST, "takes no request for another Host");
        }
        self.insert_values(request.headers_mut(), &self.gateway.given_secrets());
        // Read second, so that a value that is replaced meanwhile is among them.
        let secrets = self.gateway.masked_secrets();
        let guest = self.narrow(&mut request);
        let patterns = Patterns::of(secrets.iter().map(|secret| &*secret.value));
        let mut reply = self.send(request).await.map_err(io::Error::other)?;
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            let guest = guest.ok_or_else(|| io::Error::other("an upgrade was not asked for"))?;
            *self.upgrade.lock() = Some((guest, hyper::upgrade::on(&mut reply), patterns.clone()));
        }
        match mask::reply(reply, patterns) {
            Some(reply) => Ok(reply),
            None => self.refuse(
                StatusCode::BAD_GATEWAY,
                "has answered in an encoding that cannot be checked for it",
            ),
        }
    }

    pub fn is_upgrading(&self) -> bool {
        *self.wants_upgrade.lock()
    }

    /// Returns at once unless the connection has become a WebSocket.
    pub async fn carry_upgraded(&self) -> io::Result<()> {
        let Some((guest, server, patterns)) = self.upgrade.lock().take() else { return Ok(()) };
        let (guest, server) = tokio::try_join!(guest, server).map_err(io::Error::other)?;
        websocket::carry(guest, server, patterns).await
    }

    fn host(&self) -> String {
        self.target.name.clone().unwrap_or(self.to.ip().to_string())
    }

    fn refuse(&self, status: StatusCode, why: &str) -> io::Result<Response<Body>> {
        let text = format!("{} has a secret, and {why}", self.host());
        self.gateway.note(text.clone());
        let reply = Response::builder().status(status).body(format!("cryobox: {text}\n").into());
        reply.map_err(io::Error::other)
    }

    /// A server that has many names would otherwise pass the request on to another of them.
    fn names_only_its_host(&self, request: &Request<Incoming>) -> bool {
        let in_headers = request.headers().get_all(header::HOST).into_iter();
        let named = in_headers.map(|value| Authority::try_from(value.as_bytes()).ok());
        let named: Vec<_> = named.chain(request.uri().authority().cloned().map(Some)).collect();
        let is_ours = |it: &Authority| {
            !it.as_str().contains('@') && normal_name(it.host()) == Some(self.host())
        };
        !named.is_empty() && named.iter().all(|it| it.as_ref().is_some_and(is_ours))
    }

    fn insert_values(&self, headers: &mut HeaderMap, secrets: &[Arc<Secret>]) {
        let (name, is_tls) = (self.target.name.as_ref(), self.target.protocols.is_some());
        let mut used = Vec::new();
        for secret in secrets.iter().filter(|secret| secret.covers(self.to, name, is_tls)) {
            for (_, value) in headers.iter_mut().filter(|(name, _)| *name != header::HOST) {
                if let Some(filled) = fill(value.as_bytes(), secret) {
                    *value = filled;
                    used.push(secret.clone());
                }
            }
        }
        if is_tls {
            used.extend(self.gateway.inject(headers, (self.to, name)));
        }
        used.dedup_by(|a, b| a.name == b.name);
        for secret in &used {
            RANGE_HEADERS.iter().for_each(|name| drop(headers.remove(*name)));
            if let Some(audit) = self.gateway.network.secrets.auditor.get() {
                audit(Use { secret, sandbox: &self.gateway.sandbox(), host: &self.host() });
            }
        }
    }

    /// Leaves the server no way to answer that could not be masked. Returns the guest's side of a
    /// WebSocket, if it asks for one.
    fn narrow(&self, request: &mut Request<Incoming>) -> Option<OnUpgrade> {
        let headers = request.headers_mut();
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        for name in [header::SEC_WEBSOCKET_EXTENSIONS.as_str(), "grpc-accept-encoding"] {
            headers.remove(name);
        }
        // gRPC needs trailers. Anything else here asks for compression.
        let codings = headers.get_all(header::TE).iter().filter_map(|it| it.to_str().ok());
        let mut codings = codings.flat_map(|it| it.split(','));
        match codings.any(|it| it.trim().eq_ignore_ascii_case("trailers")) {
            true => headers.insert(header::TE, HeaderValue::from_static("trailers")),
            false => headers.remove(header::TE),
        };
        let upgrade = headers.remove(header::UPGRADE);
        let upgrade = upgrade.filter(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"));
        *self.wants_upgrade.lock() = upgrade.is_some();
        headers.insert(header::UPGRADE, upgrade?);
        Some(hyper::upgrade::on(request))
    }

    async fn send(&self, request: Request<Incoming>) -> hyper::Result<Response<Incoming>> {
        let gateway = self.gateway.clone();
        let request = request.map(|body| {
            Body::new(body.map_frame(move |frame| {
                drop(gateway.outbound.begin());
                frame
            }))
        });
        let reply = match &self.sender {
            Sender::Http2(sender) => sender.clone().send_request(request).await?,
            Sender::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await?
            }
        };
        *self.wants_upgrade.lock() = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
        Ok(reply)
    }
}

/// A header's value with the secret in place of its placeholder, if it has that.
fn fill(header: &[u8], secret: &Secret) -> Option<HeaderValue> {
    let wanted = placeholder(&secret.name);
    let replace = |text: &[u8]| {
        let (mut filled, mut end) = (Vec::new(), 0);
        for at in memmem::find_iter(text, &wanted).take(8) {
            filled.extend([&text[end..at], secret.value.as_bytes()].concat());
            end = at + wanted.len();
        }
        (end > 0).then(|| [&filled, &text[end..]].concat())
    };
    let in_basic = || {
        let (scheme, login) = header.split_at_checked("Basic ".len())?;
        let login = scheme.eq_ignore_ascii_case(b"Basic ").then(|| login.trim_ascii())?;
        let filled = BASE64_STANDARD.encode(replace(&BASE64_STANDARD.decode(login).ok()?)?);
        Some([scheme, filled.as_bytes()].concat())
    };
    let mut value = HeaderValue::from_bytes(&replace(header).or_else(in_basic)?).ok()?;
    // HTTP/2 then keeps it out of its compression table.
    value.set_sensitive(true);
    Some(value)
}
