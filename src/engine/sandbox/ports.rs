//! Exposed ports: listeners on the host's loopback that lead to a sandbox's own. And the
//! connections to a sandbox's ports, from those listeners and from previews.
//!
//! A listener belongs to the sandbox and not to an instance, and each connection is like a call:
//! it wakes the sandbox, and keeps it running.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::{Sandbox, SandboxRequest, network_policy};
use crate::engine::{Code, Engine, Error, Lease, Owner, Result};
use crate::network::{Audience, Network, Tunnel, uid_of_peer};
use crate::wire::{AgentRequest, Remedy, TUNNEL_TIMEOUT};

pub const MAX_PORTS: usize = 32;
/// To one exposed port, and to all of a sandbox's previews.
pub(super) const MAX_CONNECTIONS: usize = 128;
/// Below Linux's ephemeral range, where an outgoing connection could take a port during a restart.
pub const HOST_PORTS: Range<u16> = 20_000..32_000;
const RETRY: Duration = Duration::from_millis(500);

/// Dropping it closes the port, and cuts its connections.
pub type PortListener = AbortOnDropHandle<()>;

/// A connection to a server in a sandbox, which keeps that running.
pub struct PortConnection {
    tunnel: Tunnel,
    _counted: CountedTunnel,
    _lease: Lease,
    _slot: Option<OwnedSemaphorePermit>,
}

impl PortConnection {
    /// Returns when `work` is done, or the connection has been cut, as a hibernation does.
    pub async fn lend<F: Future>(self, work: impl FnOnce(TcpStream) -> F) {
        self.tunnel.lend(work).await;
    }
}

/// Counts as one of the sandbox's `tunnels` while it lives.
struct CountedTunnel(Arc<Sandbox>);

impl CountedTunnel {
    fn new(sandbox: &Arc<Sandbox>) -> Self {
        sandbox.tunnels.fetch_add(1, Ordering::SeqCst);
        Self(sandbox.clone())
    }
}

impl Drop for CountedTunnel {
    fn drop(&mut self) {
        self.0.tunnels.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Sandbox {
    /// Returns the port on the host, unless this closes it.
    pub async fn expose(&self, port: u16, open: bool) -> Result<Option<u16>> {
        let was_open = self.record().ports.contains_key(&port);
        let on_host = self.ask(|reply| SandboxRequest::Expose(port, open, reply)).await?;
        if open != was_open {
            self.timeline.note(if open { "expose" } else { "unexpose" }, &port.to_string());
        }
        Ok(on_host)
    }

    /// The port need not be exposed. The error is `NotFound` if nothing listens there.
    pub async fn connect_preview(self: &Arc<Self>, port: u16) -> Result<PortConnection> {
        if !self.record().config.linked {
            return Err(network_policy::unlinked());
        }
        self.connect(port, self.preview_slots.clone().acquire_owned().await.ok()).await
    }

    /// The client may not be the owner. So the sandbox's next result tells of a failure, unless it
    /// is only that nothing listens there.
    async fn connect(
        self: &Arc<Self>,
        port: u16,
        _slot: Option<OwnedSemaphorePermit>,
    ) -> Result<PortConnection> {
        let connected = async {
            let (lease, _counted) = (self.enter().await?, CountedTunnel::new(self));
            let (token, tunnel) = self.gateway().expect_tunnel();
            let opened = async {
                let request = AgentRequest::Tunnel { port, token };
                lease.channel.send(&request, &[], TUNNEL_TIMEOUT).await?.answer::<()>().await?;
                tunnel.await.map_err(Error::internal)
            };
            let tunnel = tokio::time::timeout(TUNNEL_TIMEOUT, opened).await;
            let tunnel =
                tunnel.map_err(|_| Code::Unavailable.because("the sandbox is too busy"))?;
            Ok(PortConnection { tunnel: tunnel?, _counted, _lease: lease, _slot })
        };
        connected.await.inspect_err(|error: &Error| {
            if error.code != Code::NotFound {
                let dropped = format!("a connection to port {port} was dropped");
                self.gateway().note(error.clone().into_note().context(dropped));
            }
        })
    }
}

/// Binds a port that no sandbox has, not even one that has yet to bind it again after a restart.
pub fn bind_free(engine: &Engine, owner: &Owner) -> Result<(u16, TcpListener)> {
    let sandboxes = engine.sandboxes.lock().owned_by(owner);
    let own = sandboxes.iter().map(|sandbox| sandbox.record().ports.len()).sum();
    let is_unreserved = |&port: &u16| !engine.network.is_reserved(port);
    check_share(own, HOST_PORTS.filter(is_unreserved).count())?;
    let start = rand::random_range(HOST_PORTS);
    let candidates = (start..HOST_PORTS.end).chain(HOST_PORTS.start..start);
    let bound = candidates.filter(is_unreserved).find_map(|port| Some((port, bind(port).ok()?)));
    bound.ok_or_else(|| {
        Code::Unavailable.because("the host has no port free").with(Remedy::ClosePort)
    })
}

/// For a sandbox from another host. A port keeps its number, which its links depend on, unless
/// another sandbox has that here.
pub fn keep_or_replace(
    engine: &Engine,
    owner: &Owner,
    ports: &BTreeMap<u16, u16>,
) -> BTreeMap<u16, u16> {
    let place = |host_port| match engine.network.is_reserved(host_port) {
        true => bind_free(engine, owner).ok().map(|it| it.0),
        false => Some(host_port),
    };
    ports.iter().filter_map(|(&port, &host_port)| Some((port, place(host_port)?))).collect()
}

/// An owner may have three quarters of the ports that the others have left. So one who is alone has
/// thousands, and it takes many greedy ones to leave none.
fn check_share(own: usize, unreserved: usize) -> Result<()> {
    if own > 0 && own >= 3 * unreserved {
        let message =
            format!("your sandboxes expose {own} ports, which is your share of the host's");
        return Err(Code::LimitExceeded.because(message).with(Remedy::ClosePort));
    }
    Ok(())
}

/// Serves `port` of the sandbox at `host_port`. Without a listener it binds that, as soon as it
/// can.
pub fn listen(
    network: &Arc<Network>,
    sandbox: &Arc<Sandbox>,
    port: u16,
    host_port: u16,
    listener: Option<TcpListener>,
) -> PortListener {
    let (reserved, audience, sandbox) =
        (network.reserve(host_port), network.settings.expose_to, sandbox.clone());
    let mut listener = listener.map_or_else(|| bind(host_port), Ok).inspect_err(|error| {
        tracing::warn!(sandbox = sandbox.id, "cannot listen on its port {host_port} yet: {error}");
    });
    AbortOnDropHandle::new(tokio::spawn(async move {
        let (_reserved, mut connections) = (reserved, JoinSet::new());
        loop {
            while connections.try_join_next().is_some() {}
            if connections.len() >= MAX_CONNECTIONS {
                connections.join_next().await;
            }
            match futures_util::future::OptionFuture::from(
                listener.as_ref().ok().map(TcpListener::accept),
            )
            .await
            {
                Some(Ok((client, _))) if admits(audience, &sandbox.owner, &client) => {
                    connections.spawn(forward(sandbox.clone(), port, client));
                }
                Some(Ok(_)) => {}
                Some(Err(_)) | None => {
                    tokio::time::sleep(RETRY).await;
                    listener = listener.or_else(|_| bind(host_port));
                }
            }
        }
    }))
}

fn bind(port: u16) -> io::Result<TcpListener> {
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    listener.set_nonblocking(true)?;
    listener.try_into()
}

fn admits(audience: Audience, owner: &Owner, client: &TcpStream) -> bool {
    audience == Audience::Everyone
        || uid_of_peer(client).is_some_and(|uid| uid == owner.host_uid() || uid == 0)
}

/// On a failure, the client just sees its connection close.
async fn forward(sandbox: Arc<Sandbox>, port: u16, client: TcpStream) {
    if let Ok(connection) = sandbox.connect(port, None).await {
        connection.tunnel.carry(client).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_greedy_owner_leaves_ports_for_the_next() {
        let mut unreserved = HOST_PORTS.len();
        let shares = [(); 4].map(|()| {
            let share = (0..).find(|&own| check_share(own, unreserved - own).is_err()).unwrap();
            unreserved -= share;
            share
        });
        assert_eq!(shares, [9000, 2250, 563, 141]);
    }
}
