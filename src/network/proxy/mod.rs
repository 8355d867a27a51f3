//! The operator's HTTP proxy, through which the gateway reaches what the policy allows.
//!
//! Proxies filter by name, so a host is given to it by the name that the guest looked up.

mod forward;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::HeaderValue;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};
use url::{Host, Url};

use super::Network;
use crate::util::text_file;

/// Most proxies tunnel only to port 443, and take requests for this one as they are.
pub const HTTP_PORT: u16 = 80;
const MAX_ANSWER_BYTES: usize = 16 << 10;
/// The reserved range 240.0.0.0/5.
const PLACEHOLDERS: u32 = 0xf000_0000;
const PLACEHOLDER_BITS: u32 = 27;

pub struct Proxy {
    url: Url,
    /// For `Proxy-Authorization`.
    login: Option<HeaderValue>,
}

impl Network {
    /// `names` are those that are known to resolve to the address.
    pub(super) fn proxy_for(&self, to: SocketAddr, names: &[String]) -> Option<&Proxy> {
        let is_direct = self.settings.no_proxy.iter().any(|rule| rule.covers(to, names.last()));
        self.proxy.as_ref().filter(|_| !is_direct)
    }

    /// Whether the proxy may know a name that the host does not.
    pub(super) fn proxy_resolves(&self, name: &str) -> bool {
        let is_direct = self.settings.no_proxy.iter().any(|rule| rule.covers_name(name));
        // A proxy would take `0x7f.1` or `localhost` for an address, which nothing has checked.
        let is_domain = matches!(Host::parse(name), Ok(Host::Domain(_)));
        let is_outside = is_domain && name.contains('.') && !name.ends_with(".localhost");
        self.proxy.is_some() && is_outside && !is_direct
    }
}

/// The address that stands for a name which only the proxy can resolve. It is the same in every
/// gateway, since a guest may keep it through a restore.
pub fn placeholder(name: &str) -> IpAddr {
    let [a, b, c, d, ..] = *blake3::hash(name.as_bytes()).as_bytes();
    Ipv4Addr::from_bits(PLACEHOLDERS | u32::from_be_bytes([a, b, c, d]) >> (32 - PLACEHOLDER_BITS))
        .into()
}

pub fn is_placeholder(address: IpAddr) -> bool {
    let is_in = |v4: Ipv4Addr| v4.to_bits() >> PLACEHOLDER_BITS == PLACEHOLDERS >> PLACEHOLDER_BITS;
    matches!(address, IpAddr::V4(v4) if is_in(v4))
}

impl Proxy {
    /// `login` is a file with `USER:PASSWORD`. The settings themselves are for anyone to read.
    pub fn new(url: &str, login: Option<&Path>) -> anyhow::Result<Self> {
        let url = Url::parse(url.trim()).ok().filter(|url| url.scheme() == "http");
        let url = url.context("network.proxy: write it as http://HOST:PORT")?;
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "network.proxy: put the login in a file, and name that in network.proxy_login"
        );
        let read = |path: &Path| {
            ensure!(path.metadata()?.mode() & 0o004 == 0, "anyone can read it; chmod it to 600");
            let text = text_file::read(path)?;
            ensure!(text.contains(':'), "write it as USER:PASSWORD");
            let encoded = BASE64_STANDARD.encode(text.trim_matches('\n'));
            let mut value = HeaderValue::try_from(format!("Basic {encoded}"))?;
            value.set_sensitive(true);
            Ok(value)
        };
        let login = login.map(|path| read(path).context(format!("network.proxy_login: {path:?}")));
        Ok(Self { url, login: login.transpose()? })
    }

    pub async fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        let host = self.url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        Ok(lookup_host((host, self.url.port().unwrap_or(HTTP_PORT))).await?.collect())
    }

    pub fn for_client(&self) -> reqwest::Result<reqwest::Proxy> {
        let proxy = reqwest::Proxy::all(self.url.clone())?;
        Ok(self.login.iter().cloned().fold(proxy, reqwest::Proxy::custom_http_auth))
    }

    /// `stream` leads to the proxy. `authority` is a checked name or address, and a port.
    pub async fn tunnel(&self, mut stream: TcpStream, authority: &str) -> io::Result<TcpStream> {
        let login = self.login.as_ref().and_then(|login| login.to_str().ok());
        let login = login.map_or(String::new(), |it| format!("Proxy-Authorization: {it}\r\n"));
        let request = format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{login}\r\n");
        stream.write_all(request.as_bytes()).await?;
        // One byte at a time, since the server's own may follow at once.
        let mut head = Vec::new();
        while !head.ends_with(b"\n\r\n") && head.len() < MAX_ANSWER_BYTES {
            head.push(stream.read_u8().await?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut answer = httparse::Response::new(&mut headers);
        let is_whole = answer.parse(&head).is_ok_and(|status| status.is_complete());
        match answer.code.filter(|_| is_whole) {
            Some(200..300) => Ok(stream),
            Some(code) => Err(refusal(code)),
            None => Err(io::Error::other("the operator's proxy does not speak HTTP")),
        }
    }
}

fn refusal(code: u16) -> io::Error {
    let advice = if code == 407 { ", so check network.proxy_login" } else { "" };
    io::Error::other(format!("the operator's proxy answered {code}{advice}"))
}
