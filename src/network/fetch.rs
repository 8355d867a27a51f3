//! Fetches a URL on a sandbox's behalf, under its policy.
//!
//! The policy is applied where names are resolved. That happens anew for each redirect, and only
//! the addresses that pass are dialled.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{error, fmt};

use tokio::runtime::Handle;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::tls::{Certificate, PemItem, TlsConfig, parse_pem};
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};
use ureq::{Agent, BodyReader};
use url::Url;

use super::Gateway;
use super::gateway::{Unresolved, blocked};
use super::rule::normal_name;
use crate::locked::Locked;

const MAX_REDIRECTS: u32 = 10;
const ANSWER_LIMIT: Duration = Duration::from_secs(30);
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Each has its cause in words, which never quote the URL: that may hold a secret.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    Other(String),
}

/// A response's body. A read's error holds a [`Failure`].
pub struct Fetched {
    body: BodyReader<'static>,
    guard: Guard,
    bytes: u64,
    max_bytes: u64,
}

#[derive(Clone)]
struct Guard {
    gateway: Arc<Gateway>,
    runtime: Handle,
    /// The last host that passed.
    target: Arc<Mutex<Option<Target>>>,
}

/// An address, and its name if it has one.
type Target = (SocketAddr, Vec<String>);

impl Gateway {
    /// Blocks until the response has begun.
    pub fn fetch(self: &Arc<Self>, url: &Url, max_bytes: u64) -> Result<Fetched, Failure> {
        let guard =
            Guard { gateway: self.clone(), runtime: Handle::current(), target: Arc::default() };
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(MAX_REDIRECTS)
            .timeout_connect(Some(ANSWER_LIMIT))
            .timeout_recv_response(Some(ANSWER_LIMIT))
            .timeout_recv_body(Some(TIME_LIMIT))
            .timeout_global(Some(TIME_LIMIT))
            .user_agent(concat!("cryobox/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls(&self.network.furniture.certificates));
        let agent = Agent::with_parts(config.build(), DefaultConnector::new(), guard.clone());
        let response = agent.get(url.as_str()).call().map_err(explain)?;
        if !response.status().is_success() {
            return Err(explain(ureq::Error::StatusCode(response.status().as_u16())));
        }
        check_size(response.body().content_length().unwrap_or(0), max_bytes)?;
        Ok(Fetched { body: response.into_body().into_reader(), guard, bytes: 0, max_bytes })
    }
}

impl Read for Fetched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.body.read(buffer).map_err(|error| explain(error.into()));
        let count = count.map_err(io::Error::other)?;
        self.bytes += count as u64;
        // The policy may have changed since.
        let target = self.guard.target.locked().clone();
        let allowed = target.iter().try_for_each(|(to, names)| self.guard.check(*to, names));
        allowed.and(check_size(self.bytes, self.max_bytes)).map_err(io::Error::other)?;
        Ok(count)
    }
}

impl Guard {
    fn addresses(&self, host: &str, port: u16) -> Result<Vec<SocketAddr>, Failure> {
        let unknown = || Failure::NotFound(format!("there is no host {host:.300}; check the URL"));
        let (addresses, names) = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => (vec![address], Vec::new()),
            Err(_) => {
                let name = normal_name(host).ok_or_else(unknown)?;
                let found = self.runtime.block_on(self.gateway.resolve(&name));
                let found = found.map_err(|failure| match failure {
                    Unresolved::Denied(reason) => Failure::Denied(reason),
                    Unresolved::NoSuchName => unknown(),
                    Unresolved::TryAgain => {
                        Failure::Other(format!("cannot look up {name}; try again"))
                    }
                });
                (found?, vec![name])
            }
        };
        let all = addresses.into_iter().map(|address| SocketAddr::new(address, port));
        let verdicts: Vec<_> = all.map(|to| self.check(to, &names).map(|()| to)).collect();
        let allowed: Vec<SocketAddr> = verdicts.iter().flatten().copied().collect();
        *self.target.locked() = allowed.first().map(|&to| (to, names));
        if allowed.is_empty() { verdicts.into_iter().collect() } else { Ok(allowed) }
    }

    fn check(&self, to: SocketAddr, names: &[String]) -> Result<(), Failure> {
        let host = names.first().map_or(to.to_string(), |name| format!("{name}:{}", to.port()));
        let verdict = self.gateway.judge(|judge| judge.connection(to, names));
        verdict.map_err(|denial| Failure::Denied(blocked(host, denial)))
    }
}

impl Resolver for Guard {
    fn resolve(
        &self,
        uri: &Uri,
        _: &Config,
        _: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let port =
            uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
        let found = self.addresses(uri.host().unwrap_or_default(), port);
        let mut addresses = self.empty();
        found.map_err(io::Error::other)?.into_iter().for_each(|address| addresses.push(address));
        Ok(addresses)
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Guard")
    }
}

impl Failure {
    pub fn within(error: &io::Error) -> Option<&Self> {
        (error.get_ref()? as &dyn error::Error).downcast_ref()
    }
}

/// Trusts what the host does, and the operator's own certificates.
fn tls(extra: &str) -> TlsConfig {
    let hosts = rustls_native_certs::load_native_certs().certs;
    let hosts = hosts.iter().map(|der| Certificate::from_der(der).to_owned());
    let extra = parse_pem(extra.as_bytes()).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    let config = TlsConfig::builder().unversioned_rustls_crypto_provider(cryptography());
    config.root_certs(hosts.chain(extra).into()).build()
}

#[allow(deprecated, reason = "the alternative adds minutes to a first build")]
pub fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn check_size(bytes: u64, max_bytes: u64) -> Result<(), Failure> {
    if bytes > max_bytes {
        let most = max_bytes >> 20;
        return Err(Failure::TooLarge(format!(
            "the file is larger than the {most} MiB that fit; use a smaller one"
        )));
    }
    Ok(())
}

fn explain(error: ureq::Error) -> Failure {
    let other = |cause: &dyn fmt::Display| {
        Failure::Other(format!("the fetch failed: {cause}; check the URL, or try again"))
    };
    match error {
        ureq::Error::Io(error) => Failure::within(&error).cloned().unwrap_or_else(|| other(&error)),
        ureq::Error::StatusCode(code @ (404 | 410)) => {
            Failure::NotFound(format!("the server answered {code}; check the URL"))
        }
        ureq::Error::StatusCode(code) => other(&format_args!("the server answered {code}")),
        ureq::Error::Timeout(_) => Failure::Other(format!(
            "a server has {} s to answer, and {} s to finish; for a slow one, run curl in the background",
            ANSWER_LIMIT.as_secs(),
            TIME_LIMIT.as_secs()
        )),
        ureq::Error::BadUri(_) => {
            other(&"a redirect leads to something that is not an http(s) URL")
        }
        error => other(&error),
    }
}
