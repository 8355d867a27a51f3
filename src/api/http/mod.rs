//! Serves callers over HTTP. TLS is a reverse proxy's job.

mod connection;
mod dispatch;
mod files;
mod guard;
mod names;
mod routes;
mod secrets;
mod settings;

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::site::{Allowances, TIMEOUT};
use super::{HttpApi, HttpEndpoint};
use crate::service::Service;
use dispatch::Dispatcher;
use names::Names;

pub use settings::Settings;

const MAX_CONNECTIONS: usize = 4096;
const OVERLOADED: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n\r\n\
    unavailable: the daemon has as many connections as it takes; try again in a moment\n";

/// What all requests share.
struct HttpState {
    service: Arc<Service>,
    names: Names,
    allowances: Allowances,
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
    apis: Vec<Arc<dyn HttpApi>>,
) {
    let Ok(address) = listener.local_addr() else { return };
    let _reserved = service.reserve_port(address.port());
    let names = Names { settings, address };
    let state = Arc::new(HttpState { service, names, allowances: Allowances::default() });
    let routes = TowerToHyperService::new(routes::all(state.clone(), endpoints));
    let dispatcher = Arc::new(Dispatcher { state, apis, routes });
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
        let dispatcher = dispatcher.clone();
        tokio::spawn(async move { drop((connection::serve(stream, dispatcher).await, slot)) });
    }
}
