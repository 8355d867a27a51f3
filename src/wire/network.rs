//! The link between a guest and its gateway.
//!
//! Every sandbox has the same addresses, so a copy needs no new ones. They are from the range that
//! RFC 7335 sets aside for links inside one host, and so stand in the way of no real network.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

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
