//! Fetches a URL on a sandbox's behalf, under its policy.
//!
//! Redirects are followed here and not by the HTTP client. Each host is resolved and checked in
//! turn, and the client is given only the addresses that pass.

use std::io::{self, Cursor, Read};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use std::{error, fmt};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{self, HeaderMap};
use reqwest::{Client, Response, redirect};
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout_at};
use url::Url;

use super::Gateway;
use super::gateway::{Unresolved, blocked};
use super::rule::normal_name;
use crate::wire::Note;

const MAX_REDIRECTS: u32 = 10;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const TOTAL_TIMEOUT: Duration = Duration::from_secs(600);

/// Why a fetch failed. The message never quotes the URL, which may hold a secret.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("{}", .0.text)]
    Denied(Note),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    Other(String),
}

/// A response's body. A read blocks, and its error holds a [`Failure`].
pub struct Fetched {
    response: Response,
    unread: Cursor<Vec<u8>>,
    gateway: Arc<Gateway>,
    host: AllowedHost,
    runtime: Handle,
    deadline: Instant,
    bytes: u64,
    max_bytes: u64,
}

/// The addresses of a host that the policy allows, of which there is at least one.
#[derive(Clone)]
struct AllowedHost {
    addresses: Vec<SocketAddr>,
    /// Empty if the URL has an address.
    names: Vec<String>,
}

impl Gateway {
    /// Blocks until the response has begun.
    pub fn fetch(self: &Arc<Self>, url: &Url, max_bytes: u64) -> Result<Fetched, Failure> {
        let (runtime, deadline) = (Handle::current(), Instant::now() + TOTAL_TIMEOUT);
        let (response, host) =
            runtime.block_on(self.follow_redirects(url.clone(), HeaderMap::new()))?;
        match response.status().as_u16() {
            200..300 => check_size(response.content_length().unwrap_or(0), max_bytes)?,
            code @ (404 | 410) => {
                return Err(Failure::NotFound(format!(
                    "the server answered {code}; check the URL"
                )));
            }
            code => return Err(failed(format_args!("the server answered {code}"))),
        }
        let (unread, gateway) = (Cursor::default(), self.clone());
        Ok(Fetched { response, unread, gateway, host, runtime, deadline, bytes: 0, max_bytes })
    }

    /// For a caller who reads the body itself, and whose policy does not change meanwhile.
    pub async fn get(&self, url: Url, headers: HeaderMap) -> Result<Response, Failure> {
        Ok(self.follow_redirects(url, headers).await?.0)
    }

    async fn follow_redirects(
        &self,
        mut url: Url,
        mut headers: HeaderMap,
    ) -> Result<(Response, AllowedHost), Failure> {
        let (tls, origin) = (self.network.tls_config(), url.origin());
        for _ in 0..=MAX_REDIRECTS {
            let host = self.allowed_host(&url).await?;
            let client = Client::builder()
                .no_proxy()
                .redirect(redirect::Policy::none())
                .connect_timeout(ANSWER_TIMEOUT)
                .read_timeout(TOTAL_TIMEOUT)
                .tls_backend_preconfigured(tls.clone())
                .user_agent(concat!("cryobox/", env!("CARGO_PKG_VERSION")));
            let client = match self.network.proxy_for(host.addresses[0], &host.names) {
                Some(proxy) => client.proxy(proxy.for_client().map_err(explain)?),
                None => client.dns_resolver(host.clone()),
            };
            if url.origin() != origin {
                headers.remove(header::AUTHORIZATION);
            }
            let request = client.build().map_err(explain)?.get(url.clone());
            let sent = request.headers(headers.clone()).send();
            let response = within(Instant::now() + ANSWER_TIMEOUT, sent).await?;
            let location = response.headers().get(header::LOCATION);
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                return Ok((response, host));
            };
            let next = url.join(&String::from_utf8_lossy(location.as_bytes())).ok();
            url = next.filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
                failed("a redirect leads to something that is not an http(s) URL")
            })?;
        }
        Err(failed("too many redirects"))
    }

    async fn allowed_host(&self, url: &Url) -> Result<AllowedHost, Failure> {
        let host = url.host_str().unwrap_or_default();
        let unknown = || Failure::NotFound(format!("there is no host {host:.300}; check the URL"));
        let (found, names) = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => (vec![address], Vec::new()),
            Err(_) => {
                let name = normal_name(host).ok_or_else(unknown)?;
                let found = self.resolve(&name).await.map_err(|failure| match failure {
                    Unresolved::Denied(reason) => Failure::Denied(reason),
                    Unresolved::NoSuchName => unknown(),
                    Unresolved::TryAgain => {
                        Failure::Other(format!("cannot look up {name}; try again"))
                    }
                });
                (found?, vec![name])
            }
        };
        let port = url.port_or_known_default().ok_or_else(unknown)?;
        let all = found.into_iter().map(|address| SocketAddr::new(address, port));
        let verdicts: Vec<_> = all.map(|to| self.check_fetch(to, &names).map(|()| to)).collect();
        let addresses: Vec<SocketAddr> = verdicts.iter().flatten().copied().collect();
        if addresses.is_empty() {
            return Err(verdicts.into_iter().find_map(Result::err).unwrap_or_else(unknown));
        }
        Ok(AllowedHost { addresses, names })
    }

    fn check_fetch(&self, to: SocketAddr, names: &[String]) -> Result<(), Failure> {
        let host = names.first().map_or(to.to_string(), |name| format!("{name}:{}", to.port()));
        let verdict = self.check(|check| check.connection(to, names));
        self.report_contact(&host, verdict.err());
        verdict.map_err(|denial| Failure::Denied(blocked(host, denial)))
    }
}

impl Resolve for AllowedHost {
    fn resolve(&self, _: Name) -> Resolving {
        let addresses: Addrs = Box::new(self.addresses.clone().into_iter());
        Box::pin(std::future::ready(Ok(addresses)))
    }
}

impl Fetched {
    /// None at the end of the body.
    fn next_chunk(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        let chunk = self.runtime.block_on(within(self.deadline, self.response.chunk()))?;
        self.bytes += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
        // The policy may have changed since the last one.
        let peer = self.response.remote_addr().filter(|peer| self.host.addresses.contains(peer));
        let peer = peer.unwrap_or(self.host.addresses[0]);
        self.gateway.check_fetch(peer, &self.host.names)?;
        check_size(self.bytes, self.max_bytes)?;
        Ok(chunk.map(Vec::from))
    }
}

impl Read for Fetched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.position() == self.unread.get_ref().len() as u64 {
            let Some(chunk) = self.next_chunk().map_err(io::Error::other)? else { break };
            self.unread = Cursor::new(chunk);
        }
        self.unread.read(buffer)
    }
}

impl Failure {
    pub fn within(error: &io::Error) -> Option<&Self> {
        (error.get_ref()? as &dyn error::Error).downcast_ref()
    }
}

async fn within<T>(
    deadline: Instant,
    step: impl Future<Output = reqwest::Result<T>>,
) -> Result<T, Failure> {
    timeout_at(deadline, step).await.map_err(|_| too_slow())?.map_err(explain)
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

fn explain(error: reqwest::Error) -> Failure {
    if error.is_timeout() {
        return too_slow();
    }
    failed(anyhow::Error::from(error.without_url()).root_cause())
}

fn failed(cause: impl fmt::Display) -> Failure {
    Failure::Other(format!("the fetch failed: {cause}; check the URL, or try again"))
}

fn too_slow() -> Failure {
    Failure::Other(format!(
        "a server has {} s to answer, and {} s to finish; for a slow one, run curl in the background",
        ANSWER_TIMEOUT.as_secs(),
        TOTAL_TIMEOUT.as_secs()
    ))
}
