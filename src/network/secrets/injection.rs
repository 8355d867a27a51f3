//! Headers that the gateway sets on each of a guest's HTTPS requests to a host, so that the guest
//! need not even have a placeholder.

use std::net::SocketAddr;
use std::sync::Arc;

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};

use super::{HTTPS_PORT, Secret, placeholder};
use crate::network::{Gateway, Rule};
use crate::wire::InjectedHeader;

/// These say where a request goes and where it ends, or how its reply can be masked.
const RESERVED: [HeaderName; 7] = [
    header::ACCEPT_ENCODING,
    header::CONNECTION,
    header::CONTENT_LENGTH,
    header::HOST,
    header::TE,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
];
const MAX_VALUE_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct Injection {
    host: Rule,
    name: HeaderName,
    header: InjectedHeader,
}

impl Injection {
    /// No error shows the value.
    pub fn new(header: &InjectedHeader) -> Result<Self, String> {
        let name = HeaderName::try_from(&header.name).ok().filter(|it| !RESERVED.contains(it));
        let name =
            name.ok_or(format!("the header '{:.100}' cannot be set; leave it out", header.name))?;
        if HeaderValue::try_from(&header.value).is_err() {
            return Err(format!("the value of {name:.100} has a control character; remove it"));
        }
        Ok(Self { host: header.host.parse()?, name, header: header.clone() })
    }

    pub(super) fn may_use_port(&self, port: u16) -> bool {
        self.host.covers_port(port) && (self.host.has_port() || port == HTTPS_PORT)
    }

    pub(super) fn covers(&self, to: SocketAddr, name: Option<&String>) -> bool {
        self.host.covers(to, name) && self.may_use_port(to.port())
    }

    pub(in crate::network) fn secret_names(&self) -> &[String] {
        &self.header.secrets
    }

    /// The header's value, with the secrets that are in it. A secret that names its own hosts goes
    /// to no others.
    fn fill(
        &self,
        secrets: &[Arc<Secret>],
        (to, host): (SocketAddr, Option<&String>),
    ) -> Option<(HeaderValue, Vec<Arc<Secret>>)> {
        let (mut text, mut used) = (self.header.value.clone(), Vec::new());
        for name in &self.header.secrets {
            let may_go = |it: &&Arc<Secret>| it.hosts.is_empty() || it.covers(to, host, true);
            let secret = secrets.iter().find(|it| it.name == *name).filter(may_go)?;
            text = text.replacen(&placeholder(name), &secret.value, 8);
            used.push((text.len() <= MAX_VALUE_BYTES).then(|| secret.clone())?);
        }
        let mut value = HeaderValue::try_from(text).ok()?;
        value.set_sensitive(true);
        Some((value, used))
    }
}

impl Gateway {
    /// Returns the secrets that it has used. A header whose secret cannot be had is left out.
    pub(super) fn inject(
        &self,
        headers: &mut HeaderMap,
        (to, host): (SocketAddr, Option<&String>),
    ) -> Vec<Arc<Secret>> {
        let (secrets, mut all_used) = (self.secrets(), Vec::new());
        for injection in self.injections().iter().filter(|it| it.covers(to, host)) {
            let Some((value, used)) = injection.fill(&secrets, (to, host)) else {
                let InjectedHeader { name, host, .. } = &injection.header;
                self.note(format!(
                    "{name} was not sent to {host}, since its secret has been removed or is not \
                     for that host"
                ));
                continue;
            };
            headers.insert(injection.name.clone(), value);
            all_used.extend(used);
        }
        all_used
    }
}
