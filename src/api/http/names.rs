//! The names and URLs by which the listener is reached: the API's, and those of sandboxes' ports.

use std::net::{IpAddr, SocketAddr};

use axum::http::uri::Authority;
use url::Url;

use super::Settings;

const LOCALHOST: &str = "localhost";

pub struct Names {
    pub settings: Settings,
    pub address: SocketAddr,
}

/// A Host header that names this server.
pub struct Host {
    name: String,
    pub port: Option<u16>,
    /// The sandbox's id and port, if the name is `PORT-ID.DOMAIN`.
    pub target: Option<(String, u16)>,
}

impl Names {
    /// Guards against DNS rebinding, which works with any foreign name but not with an address.
    pub fn admit(&self, header: &str) -> Option<Host> {
        let authority: Authority = header.parse().ok().filter(|_| !header.contains('@'))?;
        let name = authority.host().to_lowercase();
        let target = self.target_in(&name);
        let is_remote = self.settings.allow_remote && address_in(&name).is_some();
        (target.is_some() || is_remote || self.is_api(&name)).then(|| Host {
            name,
            port: authority.port_u16(),
            target,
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
            (Some(_), Some(domain)) => format!("api.{domain}"),
            (Some(_), None) => LOCALHOST.into(),
        };
        format!("http://{name}{}", host.port.map(|port| format!(":{port}")).unwrap_or_default())
    }

    /// What follows `PORT-ID.`, for a caller who has reached us at `port`. Through a forward, that
    /// is not the listener's.
    pub fn sandbox_domain(&self, port: Option<u16>) -> String {
        let (name, port) = match (&self.settings.domain, &self.settings.public_url) {
            (Some(domain), Some(url)) => (&**domain, url.port()),
            (Some(domain), None) => (&**domain, port),
            (None, Some(_)) => (LOCALHOST, Some(self.address.port())),
            (None, None) => (LOCALHOST, port),
        };
        port.map_or(name.into(), |port| format!("{name}:{port}"))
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

fn address_in(name: &str) -> Option<IpAddr> {
    name.trim_matches(['[', ']']).parse().ok()
}
