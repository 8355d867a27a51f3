//! The link between a guest and its gateway.
//!
//! Every sandbox has the same addresses, so a copy needs no new ones. They are from the range that
//! RFC 7335 sets aside for links inside one host, and so stand in the way of no real network.

use std::net::Ipv4Addr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Envs;

/// The guest's router and name server.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
pub const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);

/// Where on the gateway the guest agent opens a tunnel, by sending its token in big-endian order.
pub const TUNNEL_PORT: u16 = 15002;

/// How much of the network a sandbox may reach, from the narrowest to the widest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NetworkMode {
    #[default]
    None,
    Allowlist,
    Public,
}

/// How long a connection to an exposed port may take to reach its server. A sandbox that is short
/// of CPU, or is being saved, can stand still for much of this.
pub const TUNNEL_TIMEOUT: Duration = Duration::from_secs(120);

pub const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// From here, `update-ca-certificates` keeps them in the bundle.
pub const OPERATORS_CERTIFICATES: &str = "/usr/local/share/ca-certificates/cryobox.crt";

/// The name of the file in Java's own folder that has the gateway's certificate.
pub const JAVA_TRUST_STORE: &str = "jssecacerts";

/// What leads programs with bundles of their own to the operator's certificates, if there are any.
pub fn certificate_variables(certificates: &str) -> Envs {
    let variables = [
        ("NODE_EXTRA_CA_CERTS", OPERATORS_CERTIFICATES),
        ("PIP_CERT", CA_BUNDLE),
        ("REQUESTS_CA_BUNDLE", CA_BUNDLE),
        ("SSL_CERT_FILE", CA_BUNDLE),
    ];
    let needed = variables.into_iter().filter(|_| !certificates.is_empty());
    needed.map(|(name, path)| (name.into(), path.into())).collect()
}

/// A header that the gateway sets on each HTTPS request to a host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InjectedHeader {
    pub host: String,
    pub name: String,
    pub value: String,
    /// The names of the secrets whose placeholders are in the value.
    pub secrets: Vec<String>,
}
