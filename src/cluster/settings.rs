//! The `[cluster]` table of the configuration.

use std::time::Duration;

use hyper::http::uri::Authority;
use serde::Deserialize;

use super::database::parse_url;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// A PostgreSQL URL, which may hold a password.
    pub(super) database: String,
    pub(super) bucket: String,
    /// Where the other hosts reach this one.
    pub address: String,
    /// By default, the machine's host name.
    name: Option<String>,
    #[serde(default = "default_lease")]
    lease_seconds: f64,
    /// The budget for what the bucket also has.
    pub cache_mb: Option<u64>,
}

fn default_lease() -> f64 {
    30.0
}

impl Settings {
    /// The first key whose value cannot be used, and the rule that it breaks.
    pub fn first_invalid(&self) -> Option<(&'static str, &'static str)> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let is_name = |name: &str| (1..=64).contains(&name.len()) && name.chars().all(is_plain);
        let is_url = |text: &str| parse_url(text).is_some();
        let rules = [
            (
                is_url(&self.database) || !is_url(self.database.split('?').next().unwrap_or("")),
                "cluster.database",
                "has a parameter that cryobox does not know; the usual ones are sslrootcert, and \
                 sslmode with disable, prefer, require or verify-full",
            ),
            (
                is_url(&self.database),
                "cluster.database",
                "must be a URL such as postgres://USER@db.example.com/cryobox, with any @, /, ? or \
                 # in a password percent-encoded",
            ),
            (
                crate::util::s3::parse_url(&self.bucket).is_some(),
                "cluster.bucket",
                "must be a URL such as s3://BUCKET/PREFIX",
            ),
            (
                self.port().is_some(),
                "cluster.address",
                "must be where the other hosts reach this one, such as 10.0.0.5:8751",
            ),
            (
                self.name.as_deref().is_none_or(is_name),
                "cluster.name",
                "must have up to 64 letters, digits and ._-",
            ),
            (
                (3.0..=3600.0).contains(&self.lease_seconds),
                "cluster.lease_seconds",
                "must be from 3 to 3600",
            ),
        ];
        rules.into_iter().find(|(holds, ..)| !holds).map(|(_, key, rule)| (key, rule))
    }

    pub fn has_password(&self) -> bool {
        parse_url(&self.database).is_some_and(|it| it.has_password())
    }

    pub fn name(&self) -> String {
        let own = || dns_lookup::get_hostname().ok();
        self.name.clone().or_else(own).unwrap_or(self.address.clone())
    }

    pub fn port(&self) -> Option<u16> {
        let address: Authority = self.address.parse().ok()?;
        let is_host = !["", "0.0.0.0", "[::]"].contains(&address.host());
        address.port_u16().filter(|&port| port != 0 && is_host && !self.address.contains('@'))
    }

    pub fn lease(&self) -> Duration {
        Duration::from_secs_f64(self.lease_seconds)
    }
}
