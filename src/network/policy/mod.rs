//! Decides what a sandbox may reach. It does nothing itself, and looks nothing up.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::address::{destination, is_public};
use super::proxy::{is_placeholder, placeholder};
use super::rule::{Rule, normal_name};
use crate::wire::{NetworkMode, Note, Remedy};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub mode: NetworkMode,
    /// For `Allowlist`.
    pub rules: Vec<Rule>,
    /// These win over the mode and the rules.
    pub denied: Vec<Rule>,
}

impl Policy {
    /// The rules, as text.
    pub fn entries(&self) -> Vec<String> {
        self.rules.iter().map(Rule::to_string).collect()
    }

    pub fn denied_entries(&self) -> Vec<String> {
        self.denied.iter().map(Rule::to_string).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Denial {
    NoNetwork,
    NotListed,
    Denied,
    AboveCeiling,
    NotPublic,
    OwnListener,
}

impl Denial {
    pub fn explain(self) -> Note {
        match self {
            Self::NoNetwork => {
                Note::new("the sandbox's network is \"none\"", Remedy::EnableNetwork)
            }
            Self::NotListed => Note::new("it is not in allow_hosts", Remedy::AllowHost),
            Self::Denied => "it is in deny_hosts".into(),
            Self::AboveCeiling => "this host's operator does not allow it".into(),
            Self::NotPublic => Note::from(
                "it is not a public address, or is this host's own; the operator can list it in \
                 network.allow_private",
            ),
            Self::OwnListener => "cryobox itself listens there".into(),
        }
    }
}

type Verdict = Result<(), Denial>;

/// All that a decision rests on.
pub struct PolicyCheck<'a> {
    /// The operator's ceiling, then the sandbox's own. Both must agree.
    pub policies: [&'a Policy; 2],
    pub allow_private: &'a [IpNet],
    /// If they are unknown, any address may be one of them.
    pub own_addresses: Option<&'a [IpAddr]>,
    pub own_ports: &'a HashSet<u16>,
}

impl PolicyCheck<'_> {
    /// Whether a name may be looked up at all.
    pub fn lookup(&self, name: &str) -> Verdict {
        self.listed(|rule| rule.covers_name(name), |it| it.covers_name(name) && !it.has_port())
    }

    /// Whether the address is of a kind that any policy could allow.
    pub fn address(&self, address: IpAddr) -> Verdict {
        let is_let_in =
            self.allow_private.iter().any(|range| range.contains(&destination(address)));
        let fine = is_let_in || is_public(address) && !self.is_own(address);
        fine.then_some(()).ok_or(Denial::NotPublic)
    }

    /// `names` are those that are known to resolve to the address, with the latest last. Only that
    /// one is held against it, since a denied host may share its address with many others.
    pub fn connection(&self, to: SocketAddr, names: &[String]) -> Verdict {
        let allows = |rule: &Rule| {
            rule.covers(to, None) || names.iter().any(|name| rule.covers(to, Some(name)))
        };
        self.listed(allows, |rule| rule.covers(to, names.last()))?;
        if names.iter().any(|name| is_placeholder(to.ip()) && placeholder(name) == to.ip()) {
            return Ok(());
        }
        if self.own_ports.contains(&to.port()) && self.is_own(to.ip()) {
            return Err(Denial::OwnListener);
        }
        self.address(to.ip())
    }

    /// Whether a connection that has been allowed may ask for `host` in TLS or HTTP.
    pub fn check_claim(&self, host: &str, to: SocketAddr) -> Verdict {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>().ok();
        let name = normal_name(host).filter(|_| address.is_none());
        let allows = |rule: &Rule| {
            let named = name.as_ref().is_some_and(|name| rule.covers_name(name));
            let addressed = address.is_some_and(|it| it == to.ip() || rule.covers_address(it));
            rule.covers_port(to.port()) && (named || addressed)
        };
        self.listed(allows, |rule| rule.covers(to, name.as_ref()))
    }

    fn listed(&self, allows: impl Fn(&Rule) -> bool, denies: impl Fn(&Rule) -> bool) -> Verdict {
        let check = |policy: &Policy| match policy.mode {
            NetworkMode::None => Err(Denial::NoNetwork),
            _ if policy.denied.iter().any(&denies) => Err(Denial::Denied),
            NetworkMode::Allowlist if !policy.rules.iter().any(&allows) => Err(Denial::NotListed),
            NetworkMode::Allowlist | NetworkMode::Public => Ok(()),
        };
        let [ceiling, own] = self.policies;
        check(ceiling).map_err(|_| Denial::AboveCeiling).and_then(|()| check(own))
    }

    fn is_own(&self, address: IpAddr) -> bool {
        let address = destination(address);
        let listed = self.own_addresses.is_none_or(|own| own.contains(&address));
        listed || address.is_loopback() || address.is_unspecified()
    }
}

#[cfg(test)]
mod tests;
