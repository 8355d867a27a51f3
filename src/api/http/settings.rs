//! The `[http]` table of the configuration.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use url::Url;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub listen: Option<String>,
    /// Serves other machines without TLS, so that tokens cross the network in the clear.
    pub(super) allow_remote: bool,
    /// Where callers reach the daemon, if that is through a proxy or by a name.
    pub(super) public_url: Option<Url>,
    /// Web pages from elsewhere whose requests are let in.
    pub(super) allowed_origins: Vec<Url>,
    /// The API is at `api.DOMAIN`, and a sandbox's port at `PORT-ID.DOMAIN`.
    pub(super) domain: Option<String>,
    /// Without these, a domain gets a certificate from the daemon's own authority.
    pub(super) tls_certificate: Option<PathBuf>,
    pub(super) tls_key: Option<PathBuf>,
}

impl Settings {
    /// The first key whose value cannot be used, and the rule that it breaks.
    pub fn first_invalid(&self) -> Option<(&'static str, &'static str)> {
        let (certificate, key) = (self.tls_certificate.as_ref(), self.tls_key.as_ref());
        let absolute = "must be an absolute path";
        let rules = [
            (
                self.domain.as_deref().is_none_or(is_domain),
                "http.domain",
                "must be a lower-case name with a dot and no port, such as sandboxes.example.com",
            ),
            (certificate.is_none() || key.is_some(), "http.tls_certificate", "needs tls_key too"),
            (key.is_none() || certificate.is_some(), "http.tls_key", "needs tls_certificate too"),
            (certificate.is_none_or(|it| it.is_absolute()), "http.tls_certificate", absolute),
            (key.is_none_or(|it| it.is_absolute()), "http.tls_key", absolute),
        ];
        rules.into_iter().find(|(holds, ..)| !holds).map(|(_, key, rule)| (key, rule))
    }

    pub(super) fn has_tls(&self) -> bool {
        self.domain.is_some() || self.tls_certificate.is_some()
    }

    pub fn address(&self) -> Result<Option<SocketAddr>> {
        let Some(text) = &self.listen else { return Ok(None) };
        let on_loopback =
            text.trim_start_matches(':').parse::<u16>().map(|port| format!("127.0.0.1:{port}"));
        let found = on_loopback.as_ref().unwrap_or(text).to_socket_addrs().ok();
        let address = found.and_then(|found| found.min_by_key(SocketAddr::is_ipv6)).with_context(|| {
            format!("cannot serve HTTP at {text:?}; write an address and a port, such as 127.0.0.1:8750")
        })?;
        ensure!(
            address.ip().is_loopback() || self.allow_remote || self.has_tls(),
            "{address} is not on loopback, and TLS is off; in the [http] table of the configuration, \
             set domain or tls_certificate, or set allow_remote = true to serve in the clear"
        );
        Ok(Some(address))
    }
}

/// Clients refuse a wildcard certificate for a name of one label.
fn is_domain(name: &str) -> bool {
    let is_label = |label: &str| {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        (1..64).contains(&label.len()) && label.chars().all(is_plain)
    };
    let is_name = matches!(url::Host::parse(name), Ok(url::Host::Domain(_)));
    is_name && name.len() <= 200 && name.contains('.') && name.split('.').all(is_label)
}
