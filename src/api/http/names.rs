//! The names and URLs by which the listener is reached: the API's, and those of sandboxes' ports.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::OnceLock;

use axum::http::uri::Authority;
use serde::{Deserialize, Serialize};
use url::Url;

use super::Settings;
use crate::service::HttpAddress;

const LOCALHOST: &str = "localhost";

pub struct Names {
    pub settings: Settings,
    /// Unset while the listener is off, when only other hosts pass requests on.
    pub address: OnceLock<SocketAddr>,
}

/// A Host header that names this server.
#[derive(Serialize, Deserialize)]
pub struct Host {
    name: String,
    pub port: Option<u16>,
    /// The sandbox's id and port, if the name is `PORT-ID.DOMAIN`.
    pub target: Option<(String, u16)>,
    has_tls: bool,
}

impl Host {
    pub fn is_below_localhost(&self) -> bool {
        self.name.rsplit('.').next() == Some(LOCALHOST)
    }
}

impl Names {
    /// Guards against DNS rebinding, which works with any foreign name but not with an address.
    pub fn admit(&self, header: &str, has_tls: bool) -> Option<Host> {
        let authority: Authority = header.parse().ok().filter(|_| !header.contains('@'))?;
        let name = authority.host().to_lowercase();
        let target = self.target_in(&name);
        let is_remote = (has_tls || self.settings.allow_remote) && address_in(&name).is_some();
        (target.is_some() || is_remote || self.is_api(&name)).then(|| Host {
            name,
            port: authority.port_u16(),
            target,
            has_tls,
        })
    }

    /// A sandbox's pages have names of their own, so their Origin is never the API's.
    pub fn admits_origin(&self, origin: &str) -> bool {
        let allowed = &self.settings.allowed_origins;
        Url::parse(origin).is_ok_and(|origin| {
            origin.host_str().is_some_and(|name| self.is_api(name))
                || allowed.iter().any(|allowed| allowed.origin() == origin.origin())
        })
    }

    /// Where a caller who has named this host reaches the API.
    pub fn base(&self, host: &Host) -> String {
        if let Some(url) = &self.settings.public_url {
            return url.as_str().trim_end_matches('/').into();
        }
        let name = match (&host.target, &self.settings.domain) {
            (None, _) => host.name.clone(),
            (Some(_), Some(domain)) if self.is_below_domain(host) => format!("api.{domain}"),
            (Some(_), _) => LOCALHOST.into(),
        };
        self.origin(&Host { name, target: None, ..*host })
    }

    /// What a browser that has named this host takes for its origin.
    pub fn origin(&self, host: &Host) -> String {
        let is_proxied = self.settings.public_url.as_ref().is_some_and(|it| it.scheme() == "https");
        let is_secure = host.has_tls || is_proxied && self.is_below_domain(host);
        let (scheme, usual) = if is_secure { ("https", 443) } else { ("http", 80) };
        format!("{scheme}://{}", with_port(&host.name, host.port, usual))
    }

    /// The sandbox whose preview has this URL.
    pub fn sandbox_of(&self, url: &str) -> Option<String> {
        Some(self.target_in(Url::parse(url).ok()?.host_str()?)?.0)
    }

    /// Notes where the listener is, and gives that for callers who have not come over HTTP.
    pub fn announce(&self, address: SocketAddr, ca_bundle: Option<PathBuf>) -> HttpAddress {
        let address = self.address.get_or_init(|| address);
        let Settings { domain, public_url, .. } = &self.settings;
        let (ip, port) = (address.ip(), Some(address.port()));
        let is_local = ip.is_loopback() || ip.is_unspecified();
        let name = match (domain, ip) {
            (Some(domain), _) => format!("api.{domain}"),
            _ if ip.is_unspecified() => Ipv4Addr::LOCALHOST.to_string(),
            (_, IpAddr::V6(ip)) => format!("[{ip}]"),
            _ => ip.to_string(),
        };
        let has_tls = domain.is_some() || self.settings.has_tls() && !is_local;
        let scheme =
            domain.as_ref().map_or("http", |_| public_url.as_ref().map_or("https", Url::scheme));
        HttpAddress {
            base: self.base(&Host { name, port, target: None, has_tls }),
            scheme: scheme.into(),
            domain: self.sandbox_domain(port),
            ca_bundle,
        }
    }

    /// What follows `PORT-ID.`, for a caller who has reached us at `port`. Through a forward, that
    /// is not the listener's.
    pub fn sandbox_domain(&self, port: Option<u16>) -> String {
        match (&self.settings.domain, &self.settings.public_url) {
            (Some(domain), Some(url)) => with_port(domain, url.port(), 0),
            (Some(domain), None) => with_port(domain, port, 443),
            (None, Some(_)) => with_port(LOCALHOST, self.address.get().map(SocketAddr::port), 80),
            (None, None) => with_port(LOCALHOST, port, 80),
        }
    }

    fn is_below_domain(&self, host: &Host) -> bool {
        host.name.split_once('.').is_some_and(|it| Some(it.1) == self.settings.domain.as_deref())
    }

    fn target_in(&self, name: &str) -> Option<(String, u16)> {
        let (label, _) = name.split_once('.').filter(|(_, rest)| self.is_domain(rest))?;
        let (port, id) = label.split_once('-')?;
        let port = port.parse().ok().filter(|&port| port != 0)?;
        Some((id.into(), port))
    }

    fn is_domain(&self, name: &str) -> bool {
        name == LOCALHOST || self.settings.domain.as_deref() == Some(name)
    }

    fn is_api(&self, name: &str) -> bool {
        self.is_domain(name)
            || name.strip_prefix("api.").is_some_and(|rest| self.is_domain(rest))
            || address_in(name).is_some_and(|address| address.is_loopback())
            || self.settings.public_url.as_ref().and_then(Url::host_str) == Some(name)
    }
}

fn with_port(name: &str, port: Option<u16>, usual: u16) -> String {
    port.filter(|&port| port != usual).map_or(name.into(), |port| format!("{name}:{port}"))
}

fn address_in(name: &str) -> Option<IpAddr> {
    name.trim_matches(['[', ']']).parse().ok()
}
