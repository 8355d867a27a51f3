//! Takes over a guest's connection to a secret's host. Any other connection is left as it is.

use std::io::{self, Cursor};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::service::service_fn;
use hyper::{client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::ServerName;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::task::AbortOnDropHandle;

use super::exchange::{Exchanges, Sender};
use crate::network::Gateway;
use crate::network::gateway::{ConnectionGuard, Route};
use crate::network::rule::normal_name;

const H2: &[u8] = b"h2";
const HTTP1: &[u8] = b"http/1.1";
const TLS_HANDSHAKE: u8 = 0x16;
const MAX_HELLO_BYTES: usize = 64 << 10;
const MAX_HEAD_BYTES: usize = 256 << 10;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// With HTTP/2's windows, these bound what one connection makes the daemon hold.
const MAX_STREAMS: u32 = 100;
const WINDOW_BYTES: u32 = 1 << 20;

/// The host that a connection is taken over for.
pub struct Target {
    /// None if the guest knows only an address.
    pub(super) name: Option<String>,
    /// The protocols that the guest has offered. None without TLS.
    pub(super) protocols: Option<Vec<Vec<u8>>>,
}

impl Gateway {
    /// Whether the guest may speak plain HTTP with a secret on this route.
    pub(in crate::network) fn has_plain_secret(&self, route: &Route) -> bool {
        self.masked_secrets()
            .iter()
            .any(|secret| secret.covers(route.to, route.names.last(), false))
    }
}

/// Reads as much as it takes to tell, and returns those bytes too.
pub async fn identify(
    gateway: &Gateway,
    route: &Route,
    (guest, server): (&mut TcpStream, &TcpStream),
) -> io::Result<(Vec<u8>, Option<Target>)> {
    let (secrets, mut read) = (gateway.masked_secrets(), Vec::new());
    let is_plain = gateway.has_plain_secret(route);
    let (injections, port) = (gateway.injections(), route.to.port());
    let may_inject = injections.iter().any(|it| it.may_use_port(port));
    if !is_plain && !may_inject && !secrets.iter().any(|secret| secret.may_use_port(port)) {
        return Ok((read, None));
    }
    let (mut acceptor, mut first) = (Acceptor::default(), [0]);
    while read.len() < MAX_HELLO_BYTES {
        let (before, mut chunk) = (read.len(), [0; 4096]);
        let count = tokio::select! {
            count = guest.read(&mut chunk) => count?,
            // In HTTP and TLS, the client speaks first.
            _ = server.peek(&mut first) => 0,
        };
        read.extend(&chunk[..count]);
        if count > 0 && read[0] != TLS_HANDSHAKE && is_plain {
            return Ok((read, Some(Target { name: route.names.last().cloned(), protocols: None })));
        }
        let accepted = acceptor.read_tls(&mut &read[before..]).map(|_| acceptor.accept());
        let accepted = match accepted {
            Ok(Ok(Some(accepted))) => accepted,
            Ok(Ok(None)) if count > 0 && read[0] == TLS_HANDSHAKE => continue,
            _ => break,
        };
        let hello = accepted.client_hello();
        let name = hello.server_name().and_then(normal_name);
        let offered = hello.alpn().map_or(vec![HTTP1], Iterator::collect);
        let known = [H2, HTTP1].into_iter().filter(|it| offered.contains(it));
        let protocols: Vec<_> = known.map(Vec::from).collect();
        let is_ours = secrets.iter().any(|secret| secret.covers(route.to, name.as_ref(), true))
            || injections.iter().any(|it| it.covers(route.to, name.as_ref()));
        let is_ours = is_ours && !protocols.is_empty();
        return Ok((read, is_ours.then_some(Target { name, protocols: Some(protocols) })));
    }
    Ok((read, None))
}

/// Succeeds if the connection has ended in good order. `read` is what the guest has sent so far.
pub async fn serve(
    guard: &ConnectionGuard,
    (route, target): (&Route, Target),
    (read, guest): (Vec<u8>, TcpStream),
    server: TcpStream,
) -> io::Result<()> {
    let host = target.name.clone().unwrap_or(route.to.ip().to_string());
    if !guard.check_claim(vec![host.clone()]) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let (from_guest, to_guest) = tokio::io::split(guest);
    let guest = tokio::io::join(Cursor::new(read).chain(from_guest), to_guest);
    let (gateway, protocols) = (guard.gateway.clone(), target.protocols.clone());
    let exchanges = |sender| Exchanges::new(gateway.clone(), route.to, target, sender);
    let Some(protocols) = protocols else { return http1(guest, server, exchanges).await };

    let mut config = gateway.network.tls_config();
    config.alpn_protocols = protocols;
    let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
    let connecting = TlsConnector::from(Arc::new(config)).connect(name, server);
    let server = timeout(HANDSHAKE_TIMEOUT, connecting).await?.inspect_err(|error| {
        gateway.note(format!(
            "{host} has a secret, and the host could not verify it ({error}); if it has a private \
             authority, the operator can list that in network.ca_certificates"
        ))
    })?;
    let protocol = server.get_ref().1.alpn_protocol().unwrap_or(HTTP1).to_vec();
    let authority = gateway.network.secrets.authority().map_err(io::Error::other)?;
    let mut config = authority.server_config(vec![host]).map_err(io::Error::other)?;
    config.alpn_protocols = vec![protocol.clone()];
    let guest = TlsAcceptor::from(Arc::new(config)).accept(guest).await?;
    match protocol == H2 {
        true => http2(guest, server, exchanges).await,
        false => http1(guest, server, exchanges).await,
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

async fn http1(
    guest: impl Stream,
    server: impl Stream,
    exchanges: impl FnOnce(Sender) -> Arc<Exchanges>,
) -> io::Result<()> {
    let mut builder = client::conn::http1::Builder::new();
    let opening = builder.preserve_header_case(true).handshake(TokioIo::new(server));
    let (sender, connection) = opening.await.map_err(io::Error::other)?;
    let exchanges = exchanges(Sender::Http1(sender.into()));
    let upstream = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
    let mut builder = server::conn::http1::Builder::new();
    builder.preserve_header_case(true).auto_date_header(false).max_buf_size(MAX_HEAD_BYTES);
    let service = service_fn(|request| exchanges.clone().answer(request));
    let mut downstream =
        pin!(builder.serve_connection(TokioIo::new(guest), service).with_upgrades());
    let (mut upstream, mut is_open) = (pin!(upstream), true);
    loop {
        tokio::select! {
            ended = &mut downstream => break ended.map_err(io::Error::other)?,
            // The server has closed, so the guest must not send another request here.
            _ = &mut upstream, if is_open => {
                is_open = false;
                if !exchanges.is_upgrading() {
                    downstream.as_mut().graceful_shutdown();
                }
            }
        }
    }
    exchanges.carry_upgraded().await
}

async fn http2(
    guest: impl Stream,
    server: impl Stream,
    exchanges: impl FnOnce(Sender) -> Arc<Exchanges>,
) -> io::Result<()> {
    let mut builder = client::conn::http2::Builder::new(TokioExecutor::new());
    builder
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(2 * WINDOW_BYTES);
    let (sender, connection) =
        builder.handshake(TokioIo::new(server)).await.map_err(io::Error::other)?;
    let exchanges = exchanges(Sender::Http2(sender));
    let mut builder = server::conn::http2::Builder::new(TokioExecutor::new());
    builder.auto_date_header(false).max_concurrent_streams(MAX_STREAMS).max_send_buf_size(64 << 10);
    let service = service_fn(|request| exchanges.clone().answer(request));
    let mut downstream = pin!(builder.serve_connection(TokioIo::new(guest), service));
    tokio::select! {
        ended = &mut downstream => return ended.map_err(io::Error::other),
        _ = connection => downstream.as_mut().graceful_shutdown(),
    }
    downstream.await.map_err(io::Error::other)
}
