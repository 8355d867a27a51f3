//! Serves callers over HTTP. TLS is a reverse proxy's job.

mod files;
mod guard;
mod routes;
mod secrets;
mod settings;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::HttpEndpoint;
use crate::service::Service;
use crate::util::quota::{KeyedSemaphore, MAX_MESSAGES_MIB};

pub use settings::Settings;

const MAX_CONNECTIONS: usize = 4096;
/// The time allowed for a request's head, for each part of its body, and for the client to read
/// more of an answer.
const TIMEOUT: Duration = Duration::from_secs(30);
const OVERLOADED: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n\r\n\
    unavailable: the daemon has as many connections as it takes; try again in a moment\n";
const LINGER: Duration = Duration::from_secs(2);
const MAX_HEAD_BYTES: usize = 64 << 10;

/// What all requests share.
struct HttpState {
    service: Arc<Service>,
    settings: Settings,
    /// By the token's name.
    allowances: KeyedSemaphore<String>,
}

pub async fn bind(address: SocketAddr) -> Result<TcpListener> {
    let remedy = || format!("cannot serve HTTP at {address}; choose another port");
    let listener = TcpListener::bind(address).await.with_context(remedy)?;
    tracing::info!("serving http://{}/mcp", listener.local_addr()?);
    Ok(listener)
}

pub async fn serve(
    listener: TcpListener,
    service: Arc<Service>,
    settings: Settings,
    endpoints: &[HttpEndpoint],
) {
    let _reserved = listener.local_addr().map(|address| service.reserve_port(address.port()));
    let state = HttpState { service, settings, allowances: KeyedSemaphore::new(MAX_MESSAGES_MIB) };
    let router = routes::all(state.into(), endpoints);
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(slot) = slots.clone().try_acquire_owned() else {
            let _ = stream.into_std().and_then(|mut stream| stream.write(OVERLOADED));
            continue;
        };
        let router = router.clone();
        tokio::spawn(async move { drop((serve_connection(stream, router).await, slot)) });
    }
}

async fn serve_connection(mut stream: TcpStream, router: Router) -> io::Result<()> {
    stream.set_nodelay(true)?;
    setsockopt(&stream, sockopt::TcpUserTimeout, &(TIMEOUT.as_millis() as u32))?;
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .max_header_size(MAX_HEAD_BYTES);
    let service = TowerToHyperService::new(router);
    let _ = builder.serve_connection(TokioIo::new(&mut stream), service).await;
    // Closing with a body unread would reset the connection, and its sender never see the refusal.
    let _ = stream.shutdown().await;
    timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await?.map(drop)
}
