//! One entry of a list of hosts.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

use super::address::destination;

const MAX_NAME_BYTES: usize = 253;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    target: Target,
    /// Without one, any.
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
enum Target {
    Name(String),
    /// The names that end in this, which starts with a dot.
    Below(String),
    Range(IpNet),
}

impl Rule {
    pub fn covers_name(&self, name: &str) -> bool {
        match &self.target {
            Target::Name(exact) => name == exact,
            Target::Below(suffix) => name.ends_with(suffix),
            Target::Range(_) => false,
        }
    }

    pub fn covers_address(&self, address: IpAddr) -> bool {
        matches!(self.target, Target::Range(range) if range.contains(&destination(address)))
    }

    pub fn covers_port(&self, port: u16) -> bool {
        self.port.is_none_or(|only| only == port)
    }

    /// `name` is the one that the address was looked up by, if any.
    pub fn covers(&self, to: SocketAddr, name: Option<&String>) -> bool {
        let is_named = name.is_some_and(|name| self.covers_name(name));
        self.covers_port(to.port()) && (is_named || self.covers_address(to.ip()))
    }

    pub fn has_port(&self) -> bool {
        self.port.is_some()
    }

    pub fn exact_name(&self) -> Option<&str> {
        if let Target::Name(name) = &self.target { Some(name) } else { None }
    }
}

/// A host name in the form in which rules compare it, if it is one.
pub fn normal_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        !label.is_empty() && label.bytes().all(is_plain)
    };
    (name.len() <= MAX_NAME_BYTES && name.split('.').all(is_label)).then_some(name)
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rule = Self::try_from(text.to_owned())?;
        if rule.port == Some(0) {
            return Err(format!("{rule} has the port 0; give a real one, or none"));
        }
        Ok(rule)
    }
}

/// Unlike `parse`, this takes the port 0, which a record or a configuration may hold.
impl TryFrom<String> for Rule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let shown = format!("{:?}", &text[..text.floor_char_boundary(100)]);
        let text = text.trim();
        if text.trim_matches(['*', '.']).is_empty() {
            return Err(format!(
                "{shown} names no host; for all hosts or none, set the network instead"
            ));
        }
        let rule = if text.contains("://") { from_url(text) } else { from_host_and_port(text) };
        rule.ok_or_else(|| {
            format!(
                "{shown} is not a host; write a name, *.name, an address or a CIDR range, with \
                 :port if you like, and no path"
            )
        })
    }
}

/// A gateway cannot see paths, so only the host and any port count.
fn from_url(text: &str) -> Option<Rule> {
    let url = Url::parse(text).ok()?;
    // Under a scheme of its own, a port that is written out is kept even if it is the default.
    let written = Url::parse(&format!("x{text}")).ok()?.port();
    Some(Rule { target: target(url.host_str()?)?, port: written })
}

fn from_host_and_port(text: &str) -> Option<Rule> {
    target(text).map(|target| Rule { target, port: None }).or_else(|| {
        let (host, port) = text.rsplit_once(':')?;
        Some(Rule { target: target(host)?, port: Some(port.parse().ok()?) })
    })
}

fn target(text: &str) -> Option<Target> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let address = || bare.parse().ok().map(destination).map(IpNet::from);
    if let Some(range) = bare.parse::<IpNet>().ok().or_else(address) {
        return Some(Target::Range(range.trunc()));
    }
    let below = text.strip_prefix("*.");
    let Host::Domain(name) = Host::parse(below.unwrap_or(text)).ok()? else { return None };
    let name = normal_name(&name)?;
    Some(if below.is_some() { Target::Below(format!(".{name}")) } else { Target::Name(name) })
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.target {
            Target::Name(name) => write!(f, "{name}"),
            Target::Below(suffix) => write!(f, "*{suffix}"),
            Target::Range(IpNet::V6(range)) if self.port.is_some() => write!(f, "[{range}]"),
            Target::Range(range) => write!(f, "{range}"),
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_is_read_as_people_write_it_and_reads_back_the_same() {
        for (written, meant) in [
            (" Example.COM. ", "example.com"),
            ("*.example.com:443", "*.example.com:443"),
            ("https://user@example.com/a/b?c", "example.com"),
            ("https://example.com:443", "example.com:443"),
            ("ssh://git@*.example.com:2222/", "*.example.com:2222"),
            ("bücher.example", "xn--bcher-kva.example"),
            ("203.0.113.7/24:80", "203.0.113.0/24:80"),
            ("::ffff:203.0.113.7", "203.0.113.7/32"),
            ("[2001:db8::1]:80", "[2001:db8::1/128]:80"),
            ("2001:db8::/32", "2001:db8::/32"),
        ] {
            let rule: Rule = written.parse().unwrap();
            assert_eq!((rule.to_string(), meant.parse()), (meant.into(), Ok(rule)));
        }
    }

    #[test]
    fn a_stored_rule_with_the_port_zero_is_still_read() {
        assert_eq!(Rule::try_from("a.com:0".to_owned()).unwrap().port, Some(0));
    }

    #[test]
    fn anything_else_is_refused() {
        for text in [
            "",
            "*",
            "a.*.com",
            "*example.com",
            "a.com/path",
            "a.com:0",
            "https://a.com:0",
            "a b",
            "a,b",
            "1.2.3/8",
        ] {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }
}
