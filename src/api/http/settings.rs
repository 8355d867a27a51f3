//! The `[http]` table of the configuration.

use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use url::Url;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub listen: Option<String>,
    /// The daemon has no TLS, so tokens would cross the network in the clear.
    pub(super) allow_remote: bool,
    /// Where callers reach the daemon, if that is through a proxy or by a name.
    pub(super) public_url: Option<Url>,
    /// Web pages from elsewhere whose requests are let in.
    pub(super) allowed_origins: Vec<Url>,
    /// The API is at `api.DOMAIN`, and a sandbox's port at `PORT-ID.DOMAIN`.
    pub(super) domain: Option<String>,
}

impl Settings {
    pub fn address(&self) -> Result<Option<SocketAddr>> {
        let Some(text) = &self.listen else { return Ok(None) };
        let on_loopback =
            text.trim_start_matches(':').parse::<u16>().map(|port| format!("127.0.0.1:{port}"));
        let found = on_loopback.as_ref().unwrap_or(text).to_socket_addrs().ok();
        let address = found.and_then(|found| found.min_by_key(SocketAddr::is_ipv6)).with_context(|| {
            format!("cannot serve HTTP at {text:?}; write an address and a port, such as 127.0.0.1:8750")
        })?;
        ensure!(
            address.ip().is_loopback() || self.allow_remote,
            "{address} is not on loopback, and cryobox has no TLS; put a reverse proxy in front of \
             a loopback address, or set allow_remote = true in the [http] table of the configuration"
        );
        Ok(Some(address))
    }
}
