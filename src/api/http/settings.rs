//! The `[http]` table of the configuration.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, ensure};
use axum::http::uri::Authority;
use serde::Deserialize;
use url::Url;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub listen: Option<String>,
    /// The daemon has no TLS, so tokens would cross the network in the clear.
    allow_remote: bool,
    /// Where callers reach the daemon, if that is through a proxy or by a name.
    pub public_url: Option<Url>,
    /// Web pages from elsewhere whose requests are let in.
    allowed_origins: Vec<Url>,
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

    /// Guards against DNS rebinding, which works with any foreign name but not with an address.
    pub fn admits_host(&self, host: &str) -> bool {
        let is_address = |name: &str| name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        let is_ours = |name: &str| self.is_own(name) || self.allow_remote && is_address(name);
        !host.contains('@')
            && host.parse::<Authority>().is_ok_and(|it| is_ours(&it.host().to_lowercase()))
    }

    pub fn admits_origin(&self, origin: &str) -> bool {
        Url::parse(origin).is_ok_and(|origin| {
            origin.host_str().is_some_and(|name| self.is_own(name))
                || self.allowed_origins.iter().any(|allowed| allowed.origin() == origin.origin())
        })
    }

    fn is_own(&self, name: &str) -> bool {
        name == "localhost"
            || name.trim_matches(['[', ']']).parse().is_ok_and(|it: IpAddr| it.is_loopback())
            || self.public_url.as_ref().and_then(Url::host_str) == Some(name)
    }
}
