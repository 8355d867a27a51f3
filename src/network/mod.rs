//! Sandboxes' networks. Policy is enforced outside the guest, which needs no proxy setting.
//!
//! Each instance has a private link, whose far end leads only to sockets that the daemon holds. Its
//! [`Gateway`] answers DNS there. For each TCP connection it dials out from the host if the policy
//! allows, and only then lets the guest's `connect` succeed. The host's own firewall and routes are
//! never touched.

mod address;
mod dns;
mod fetch;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gateway;
mod handshake;
mod link;
mod netlink;
mod origin;
mod outbound;
mod peer;
mod policy;
mod proxy;
mod redirect;
mod relay;
mod rule;
mod secrets;
mod settings;
mod sniff;
mod syn;
mod veth;

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::sync::{OnceCell, Semaphore};

use crate::util::quota::KeyedSemaphore;

pub use fetch::{Failure, Fetched};
pub use gateway::{Gateway, Tunnel};
pub use link::{Link, helper};
pub use peer::uid_of_peer;
pub use policy::{Denial, Policy};
pub use rule::Rule;
pub use secrets::{
    History as SecretHistory, Injection, Secret, Secrets, Use as SecretUse, placeholder,
};
pub use settings::{Audience, Provisioning, Settings};

/// How long the list of the host's own addresses is trusted.
const OWN_ADDRESSES_TTL: Duration = Duration::from_millis(200);
const MAX_LOOKUPS: usize = 1024;
const MAX_OWNER_LOOKUPS: usize = 256;

/// What all gateways share.
pub struct Network {
    pub settings: Settings,
    pub provisioning: Provisioning,
    pub secrets: Secrets,
    /// Loaded when it is first needed.
    tls_config: OnceLock<ClientConfig>,
    proxy: Option<proxy::Proxy>,
    ceiling: Policy,
    own_addresses: Mutex<Option<(Instant, Arc<[IpAddr]>)>>,
    own_ports: Mutex<HashSet<u16>>,
    host_checked: OnceCell<()>,
    /// Limits DNS lookups, since each takes one of the daemon's threads and cannot be cancelled.
    lookups: Arc<Semaphore>,
    owner_lookups: KeyedSemaphore<String>,
}

/// While this lives, no gateway dials the port on any of the host's addresses.
pub struct PortReservation(Arc<Network>, u16);

impl Network {
    pub fn new(settings: Settings, secrets: Secrets) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            secrets,
            tls_config: OnceLock::new(),
            provisioning: settings.read_provisioning()?,
            proxy: settings.read_proxy()?,
            ceiling: Policy { denied: settings.deny_hosts.clone(), ..settings.default_policy() },
            settings,
            own_addresses: Mutex::default(),
            own_ports: Mutex::default(),
            host_checked: OnceCell::new(),
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            owner_lookups: KeyedSemaphore::new(MAX_OWNER_LOOKUPS),
        }))
    }

    /// Whether this host can make links. A failure is not remembered.
    pub async fn check_host(&self) -> anyhow::Result<()> {
        self.host_checked.get_or_try_init(link::probe).await.copied()
    }

    pub fn reserve(self: &Arc<Self>, port: u16) -> PortReservation {
        self.own_ports.lock().insert(port);
        PortReservation(self.clone(), port)
    }

    pub fn is_reserved(&self, port: u16) -> bool {
        self.own_ports.lock().contains(&port)
    }

    /// Trusts what the host does, and the operator's own certificates.
    fn tls_config(&self) -> ClientConfig {
        let load = || {
            let (mut roots, extra) =
                (RootCertStore::empty(), self.provisioning.certificates.as_bytes());
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(extra).flatten());
            let mut config = crate::util::tls::client_config(roots);
            // A session would tell a server that two owners' sandboxes are on one host.
            config.resumption = rustls::client::Resumption::disabled();
            config
        };
        self.tls_config.get_or_init(load).clone()
    }

    /// Runs a check against a sandbox's policy, the operator's ceiling, and the host's current
    /// addresses and reserved ports.
    fn check<T>(&self, policy: &Policy, question: impl FnOnce(policy::PolicyCheck) -> T) -> T {
        let (own_addresses, own_ports) = (self.own_addresses(), self.own_ports.lock());
        question(policy::PolicyCheck {
            policies: [&self.ceiling, policy],
            allow_private: &self.settings.allow_private,
            own_addresses: own_addresses.as_deref(),
            own_ports: &own_ports,
        })
    }

    /// None if they cannot be found out.
    fn own_addresses(&self) -> Option<Arc<[IpAddr]>> {
        let mut known = self.own_addresses.lock();
        known.take_if(|(since, _)| since.elapsed() > OWN_ADDRESSES_TTL);
        if known.is_none() {
            let addresses = nix::ifaddrs::getifaddrs().ok()?.filter_map(|interface| {
                let address = interface.address?;
                let v4 = address.as_sockaddr_in().map(|&it| SocketAddr::from(it));
                Some(v4.or(address.as_sockaddr_in6().map(|&it| it.into()))?.ip())
            });
            *known = Some((Instant::now(), addresses.collect()));
        }
        known.as_ref().map(|(_, addresses)| addresses.clone())
    }
}

impl Drop for PortReservation {
    fn drop(&mut self) {
        self.0.own_ports.lock().remove(&self.1);
    }
}
