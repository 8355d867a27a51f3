//! Streams between hosts. Two hosts share one connection each way, with TLS in which both show a
//! certificate of the cluster's authority. Each stream is one HTTP/2 request and its response.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::{FutureExt, TryFutureExt, TryStreamExt};
use http_body_util::{BodyDataStream, StreamBody};
use hyper::body::{Bytes, Frame, Incoming as Body};
use hyper::client::conn::http2::{self as client, SendRequest};
use hyper::server::conn::http2 as server;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::io::{ReaderStream, StreamReader};

use super::key::Key;
use super::{Incoming, Outgoing, Settings, Stream};

const BUFFER_BYTES: usize = 256 << 10;
const STREAM_WINDOW: u32 = 1 << 20;
/// So large that streams which nobody reads do not hold up the others.
const CONNECTION_WINDOW: u32 = 1 << 30;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Of connections that have yet to show a certificate.
const MAX_HANDSHAKES: usize = 256;

type Parts = StreamBody<futures_util::stream::BoxStream<'static, io::Result<Frame<Bytes>>>>;
type Connecting = futures_util::future::BoxFuture<'static, Result<SendRequest<Parts>, Arc<str>>>;

pub struct Peers {
    listener: TcpListener,
    acceptor: TlsAcceptor,
    connector: TlsConnector,
    /// By a host's id and address. All who need one wait for the same attempt.
    connections: Mutex<HashMap<(String, String), futures_util::future::Shared<Connecting>>>,
    /// A connection that is silent for twice this long is closed.
    ping: Duration,
}

impl Peers {
    pub(super) async fn bind(settings: &Settings, id: &str, key: &Key) -> anyhow::Result<Self> {
        let (address, port) = (&*settings.address, settings.port().unwrap_or_default());
        let listener = match TcpListener::bind(address).await {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                // The address is that of a forward, as with a container's published port.
                tracing::warn!(
                    "cluster.address is not this machine's own ({error}), so its port is open on \
                     every address; unless {address} is forwarded here, correct it"
                );
                let any =
                    [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
                TcpListener::bind::<&[std::net::SocketAddr]>(&any).await
            }
            bound => bound,
        };
        let listener = listener
            .with_context(|| format!("cannot listen at {address}; check cluster.address"))?;
        let (server, client) = key.tls(&server_name(id))?;
        let (acceptor, connector) = (Arc::new(server).into(), Arc::new(client).into());
        let (connections, ping) = (Mutex::default(), settings.lease() / 4);
        Ok(Self { listener, acceptor, connector, connections, ping })
    }

    /// An error means that nothing has reached the host.
    pub async fn open(&self, id: &str, address: &str) -> io::Result<Stream> {
        let connecting = {
            let mut connections = self.connections.lock();
            connections.retain(|_, it| {
                it.peek().is_none_or(|made| made.as_ref().is_ok_and(|it| !it.is_closed()))
            });
            let connect = || self.connect(id.into(), address.into()).shared();
            connections.entry((id.into(), address.into())).or_insert_with(connect).clone()
        };
        let mut sender = connecting.await.map_err(|cause| io::Error::other(&*cause))?;
        let (outgoing, body) = outgoing();
        let request = Request::post("https://peer/").body(body).map_err(io::Error::other)?;
        let response =
            sender.send_request(request).map_ok(|it| BodyDataStream::new(it.into_body()));
        let parts = response.try_flatten_stream().map_err(io::Error::other);
        Ok(Stream { incoming: Incoming(Box::pin(StreamReader::new(parts))), outgoing })
    }

    /// Calls `accept` with each stream that another host opens.
    pub async fn serve(&self, accept: impl Fn(Stream) + Clone + Send + Sync + 'static) {
        let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        loop {
            let Ok((socket, _)) = self.listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let Ok(turn) = handshakes.clone().try_acquire_owned() else { continue };
            let (acceptor, accept, ping) = (self.acceptor.clone(), accept.clone(), self.ping);
            tokio::spawn(async move {
                socket.set_nodelay(true).ok()?;
                let secured = timeout(CONNECT_TIMEOUT, acceptor.accept(socket)).await.ok()?.ok()?;
                drop(turn);
                let answer = service_fn(move |request: Request<Body>| {
                    let parts = BodyDataStream::new(request.into_body()).map_err(io::Error::other);
                    let (outgoing, body) = outgoing();
                    accept(Stream {
                        incoming: Incoming(Box::pin(StreamReader::new(parts))),
                        outgoing,
                    });
                    std::future::ready(Ok::<_, Infallible>(Response::new(body)))
                });
                let mut builder = server::Builder::new(TokioExecutor::new());
                builder.timer(TokioTimer::new()).keep_alive_interval(ping).keep_alive_timeout(ping);
                builder.initial_stream_window_size(STREAM_WINDOW).max_concurrent_streams(None);
                builder.initial_connection_window_size(CONNECTION_WINDOW);
                builder
                    .max_local_error_reset_streams(None)
                    .max_pending_accept_reset_streams(1 << 20);
                builder.serve_connection(TokioIo::new(secured), answer).await.ok()
            });
        }
    }

    /// In a task of its own, so that it comes to an end even if nobody waits for it any more.
    fn connect(&self, id: String, address: String) -> Connecting {
        let (connector, ping) = (self.connector.clone(), self.ping);
        let connect = async move {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            let secured = connector.connect(server_name(&id).try_into()?, socket).await?;
            let mut builder = client::Builder::new(TokioExecutor::new());
            builder.timer(TokioTimer::new()).keep_alive_interval(ping).keep_alive_timeout(ping);
            builder.keep_alive_while_idle(true).initial_stream_window_size(STREAM_WINDOW);
            builder.initial_connection_window_size(CONNECTION_WINDOW);
            builder.max_local_error_reset_streams(None);
            let (sender, connection) = builder.handshake(TokioIo::new(secured)).await?;
            tokio::spawn(connection);
            anyhow::Ok(sender)
        };
        let task = tokio::spawn(timeout(CONNECT_TIMEOUT, connect));
        Box::pin(async {
            let made = task.await.ok().and_then(Result::ok).ok_or("it does not answer")?;
            made.map_err(|error| format!("{error:#}").into())
        })
    }
}

fn outgoing() -> (Outgoing, Parts) {
    let (ours, theirs) = tokio::io::duplex(BUFFER_BYTES);
    let parts = ReaderStream::with_capacity(theirs, 32 << 10).map_ok(Frame::data);
    (Outgoing(ours), StreamBody::new(Box::pin(parts)))
}

/// It is in the host's certificate, so an address that has passed to another host is noticed.
fn server_name(id: &str) -> String {
    format!("host-{id}.cryobox.invalid")
}
