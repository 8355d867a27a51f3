//! One client's connection, from its first byte to its close.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::Body;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::TIMEOUT;
use super::dispatch::{Dispatcher, Streamed};
use super::tls::Tls;

/// How long a client may leave a stream unread, as a paused video or a background command is.
const STREAM_TIMEOUT: Duration = Duration::from_secs(1800);
/// After this long in silence, the kernel asks whether the client is still there.
const KEEPALIVE: Duration = Duration::from_secs(60);
const LINGER: Duration = Duration::from_secs(2);
const MAX_HEAD_BYTES: usize = 64 << 10;
const TLS_HANDSHAKE: u8 = 0x16;
const NEEDS_TLS: &[u8] = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\n\
    invalid_argument: other machines must use https:// on this port\n";

/// Returns when the connection is over, even if it has been upgraded.
pub async fn serve(
    stream: TcpStream,
    tls: Option<Arc<Tls>>,
    dispatcher: Arc<Dispatcher>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    let tls = match tls {
        Some(tls) => starts_tls(&stream).await?.then_some(tls),
        None => None,
    };
    // Plain HTTP from this machine crosses no network, and is what a reverse proxy sends.
    let is_local = stream.peer_addr()?.ip().to_canonical().is_loopback();
    let may_be_plain = is_local || dispatcher.state.names.settings.allow_remote;
    let mut socket = Socket { stream: Arc::new(stream.into()), _in_use: None };
    socket.set_timeout(TIMEOUT);
    let (in_use, released) = oneshot::channel();
    let lent = Socket { _in_use: Some(in_use), ..socket.share() };
    match tls {
        Some(tls) => {
            let stream = timeout(TIMEOUT, tls.acceptor().await.accept(lent)).await??;
            serve_requests(stream, true, &socket, &dispatcher).await;
        }
        None if may_be_plain => serve_requests(lent, false, &socket, &dispatcher).await,
        None => { lent }.write_all(NEEDS_TLS).await?,
    }
    let _ = released.await;
    // Closing with a body unread would reset the connection, and its sender never see the refusal.
    let _ = socket.shutdown().await;
    timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await?.map(drop)
}

async fn starts_tls(stream: &TcpStream) -> io::Result<bool> {
    let mut first = [0];
    timeout(TIMEOUT, stream.peek(&mut first)).await??;
    Ok(first == [TLS_HANDSHAKE])
}

async fn serve_requests(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    has_tls: bool,
    socket: &Socket,
    dispatcher: &Dispatcher,
) {
    let answer = |request: hyper::Request<_>| async move {
        let response = dispatcher.answer(request.map(Body::new), has_tls).await;
        let is_streamed = response.extensions().get::<Streamed>().is_some();
        socket.set_timeout(if is_streamed { STREAM_TIMEOUT } else { TIMEOUT });
        Ok::<_, Infallible>(response)
    };
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .max_header_size(MAX_HEAD_BYTES);
    let _ =
        builder.serve_connection(TokioIo::new(stream), service_fn(answer)).with_upgrades().await;
}

/// A handle on the client's socket. An upgrade takes hyper's for good, so we keep another.
struct Socket {
    stream: Arc<Mutex<TcpStream>>,
    _in_use: Option<oneshot::Sender<Infallible>>,
}

impl Socket {
    fn share(&self) -> Self {
        Self { stream: self.stream.clone(), _in_use: None }
    }

    /// How long the client may take to read more.
    fn set_timeout(&self, timeout: Duration) {
        let _ = SockRef::from(&*self.stream.lock()).set_tcp_user_timeout(Some(timeout));
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, to: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream.lock()).poll_read(cx, to)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.stream.lock()).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.stream.lock()).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream.lock()).poll_shutdown(cx)
    }
}
