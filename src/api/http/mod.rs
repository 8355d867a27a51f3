//! The HTTP listener, which serves the APIs and sandboxes' previews, with TLS or without.

mod connection;
mod dispatch;
mod exchange;
mod files;
mod guard;
mod names;
mod preview;
mod relay;
mod routes;
mod secrets;
mod settings;
mod tls;

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::site::{Allowances, TIMEOUT};
use super::{HttpApi, HttpEndpoint};
use crate::service::{Code, Service};
use names::Names;
use tls::Tls;

pub use dispatch::Dispatcher;
pub use relay::serve_relayed;
pub use settings::Settings;

const MAX_CONNECTIONS: usize = 4096;
const OVERLOADED: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n\r\n\
    unavailable: the daemon has as many connections as it takes; try again in a moment\n";
/// A listener that a user turns on takes the first of these that is free.
const DEFAULT_PORTS: Range<u16> = 8750..8850;
/// Has that port, for the next daemon.
const PORT_FILE: &str = "http-port";

/// What all requests share.
struct HttpState {
    service: Arc<Service>,
    names: Names,
    allowances: Allowances,
}

/// Where the listener keeps its files.
pub struct Folders {
    pub public: PathBuf,
    pub private: PathBuf,
}

/// It is off until the settings or a user turn it on.
pub struct Listener {
    settings: Settings,
    folders: Folders,
    bound: Option<Bound>,
}

struct Bound {
    socket: TcpListener,
    address: SocketAddr,
    tls: Option<Arc<Tls>>,
}

impl Listener {
    pub async fn open(settings: Settings, folders: Folders) -> Result<Self> {
        let mut this = Self { settings, folders, bound: None };
        if let Some(address) = this.settings.address()? {
            let remedy = || format!("cannot serve HTTP at {address}; choose another port");
            this.bound = Some(this.secure(TcpListener::bind(address).await.with_context(remedy)?)?);
        } else if let Some(port) = this.remembered_port() {
            // Nobody chose this port, so its loss must not keep the daemon from starting.
            match TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await {
                Ok(socket) => this.bound = Some(this.secure(socket)?),
                Err(error) => tracing::warn!(
                    "HTTP is off, since port {port} cannot be had ({error}); `cryobox e2b env` \
                     finds another"
                ),
            }
        }
        Ok(this)
    }

    /// The dispatcher works even while the listener is off, for what other hosts pass on.
    pub async fn mount(
        &mut self,
        service: Arc<Service>,
        endpoints: &[HttpEndpoint],
        apis: Vec<Arc<dyn HttpApi>>,
    ) -> Result<Arc<Dispatcher>> {
        if service.is_clustered() {
            tls::share_authority(&service, &self.settings, &self.folders).await?;
            self.bound = self.bound.take().map(|it| self.secure(it.socket)).transpose()?;
        }
        let names = Names { settings: self.settings.clone(), address: Default::default() };
        let state = Arc::new(HttpState { service, names, allowances: Allowances::default() });
        let routes = TowerToHyperService::new(routes::all(state.clone(), endpoints));
        Ok(Arc::new(Dispatcher { state, apis, routes }))
    }

    pub async fn serve(mut self, dispatcher: Arc<Dispatcher>) {
        let (service, mut asked) = (dispatcher.state.service.clone(), None);
        let Bound { socket, address, tls } = loop {
            if let Some(bound) = self.bound.take() {
                break bound;
            }
            let Some(request) = service.http_wanted().await else { return };
            match self.turn_on().await {
                Ok(bound) => (self.bound, asked) = (Some(bound), Some(request)),
                Err(error) => {
                    drop(request.send(Err(Code::Unavailable.because(format!("{error:#}")))))
                }
            }
        };
        let _reserved = service.reserve_port(address.port());
        let ca_bundle = tls.as_ref().and_then(|tls| tls.ca_bundle.clone());
        let announced = dispatcher.state.names.announce(address, ca_bundle);
        tracing::info!("serving {}/mcp", announced.base);
        service.announce_http(announced);

        let confirm = async {
            asked.map(|request| request.send(Ok(())));
            while let Some(request) = service.http_wanted().await {
                let _ = request.send(Ok(()));
            }
        };
        tokio::join!(accept(socket, tls, dispatcher), confirm);
    }

    async fn turn_on(&self) -> Result<Bound> {
        for port in self.remembered_port().into_iter().chain(DEFAULT_PORTS) {
            let Ok(socket) = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await else { continue };
            let (bound, file) = (self.secure(socket)?, self.folders.public.join(PORT_FILE));
            let written = tokio::fs::write(&file, format!("{port}\n")).await;
            return written.map(|()| bound).with_context(|| format!("cannot write {file:?}"));
        }
        anyhow::bail!("no port in {DEFAULT_PORTS:?} is free; set http.listen in the configuration")
    }

    fn remembered_port(&self) -> Option<u16> {
        std::fs::read_to_string(self.folders.public.join(PORT_FILE)).ok()?.trim().parse().ok()
    }

    fn secure(&self, socket: TcpListener) -> Result<Bound> {
        let tls = tokio::task::block_in_place(|| Tls::open(&self.settings, &self.folders))?;
        Ok(Bound { address: socket.local_addr()?, socket, tls })
    }
}

async fn accept(socket: TcpListener, tls: Option<Arc<Tls>>, dispatcher: Arc<Dispatcher>) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let Ok((stream, _)) = socket.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(slot) = slots.clone().try_acquire_owned() else {
            let _ = stream.into_std().and_then(|mut stream| stream.write(OVERLOADED));
            continue;
        };
        let served = connection::serve(stream, tls.clone(), dispatcher.clone());
        tokio::spawn(async move { drop((served.await, slot)) });
    }
}
