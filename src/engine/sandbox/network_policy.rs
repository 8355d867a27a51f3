//! Turns what a caller asks of a sandbox's network into a policy.

use crate::engine::{Code, Error, Result};
use crate::network::{Network, Policy, Rule};
use crate::store::SandboxConfig;
use crate::wire::NetworkMode;

const MAX_RULES: usize = 256;

/// What is not given stays as it is.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct NetworkRequest {
    pub network: Option<NetworkMode>,
    pub allow_hosts: Option<Vec<String>>,
    pub deny_hosts: Option<Vec<String>>,
}

/// A stored entry that cannot be read allows nothing.
pub fn policy(config: &SandboxConfig) -> Policy {
    let read =
        |entries: &[String]| entries.iter().filter_map(|it| it.clone().try_into().ok()).collect();
    Policy {
        mode: config.network,
        rules: read(&config.allow_hosts),
        denied: read(&config.deny_hosts),
    }
}

impl NetworkRequest {
    /// The policy that results, for a sandbox that has `present`.
    pub(in crate::engine) fn apply(
        &self,
        mut present: Policy,
        ceiling: NetworkMode,
    ) -> Result<Policy> {
        if let Some(hosts) = &self.deny_hosts {
            present.denied = rules("deny_hosts", hosts)?;
        }
        let hosts = self.allow_hosts.as_deref();
        let policy = match (self.network, hosts) {
            (None, None) => return Ok(present),
            (Some(NetworkMode::Allowlist), None) => {
                Policy { mode: NetworkMode::Allowlist, ..present }
            }
            (None | Some(NetworkMode::Allowlist), Some(hosts)) => Policy {
                mode: NetworkMode::Allowlist,
                rules: rules("allow_hosts", hosts)?,
                ..present
            },
            (Some(mode), None | Some([])) => Policy { mode, rules: Vec::new(), ..present },
            (Some(_), Some(_)) => {
                return Err(Code::InvalidArgument.because(
                    "allow_hosts goes with the network \"allowlist\"; leave one of the two out",
                ));
            }
        };
        if policy.mode > ceiling {
            let most = if ceiling == NetworkMode::None {
                "no network"
            } else {
                "only hosts on its own list"
            };
            return Err(Code::Forbidden
                .because(format!("this host's operator allows {most}; leave network out")));
        }
        Ok(policy)
    }
}

pub fn rules(argument: &str, hosts: &[String]) -> Result<Vec<Rule>> {
    if hosts.len() > MAX_RULES {
        return Err(Code::LimitExceeded.because(format!(
            "{argument} has {} entries, and the limit is {MAX_RULES}; use wildcards or ranges",
            hosts.len()
        )));
    }
    let rules = hosts.iter().map(|host| host.parse()).collect::<Result<_, String>>();
    rules.map_err(|reason| Code::InvalidArgument.because(format!("{argument}: {reason}")))
}

/// Why a sandbox that was created without a network link can have no network.
pub fn unlinked() -> Error {
    Code::Conflict.because(
        "this sandbox was made without a network, and cannot be given one; make a new sandbox, not \
         from its snapshots",
    )
}

impl NetworkRequest {
    /// The policy of a sandbox from an image, and whether it has a network link. It has one
    /// wherever possible, so that its policy can be widened later.
    pub(in crate::engine) async fn initial_policy(
        &self,
        network: &Network,
    ) -> Result<(Policy, bool)> {
        let settings = &network.settings;
        let policy = self.apply(settings.default_policy(), settings.ceiling)?;
        if settings.ceiling == NetworkMode::None {
            return Ok((policy, false));
        }
        match network.check_host().await {
            Ok(()) => Ok((policy, true)),
            Err(_)
                if self.apply(Policy::default(), settings.ceiling)?.mode == NetworkMode::None =>
            {
                Ok((Policy::default(), false))
            }
            Err(error) => Err(Code::Unavailable.because(format!("{error:#}"))),
        }
    }

    /// The policy that results for a sandbox that exists, or for its copy.
    pub(in crate::engine) fn next_policy(
        &self,
        config: &SandboxConfig,
        network: &Network,
    ) -> Result<Policy> {
        let next = self.apply(policy(config), network.settings.ceiling)?;
        if config.linked || next.mode == NetworkMode::None { Ok(next) } else { Err(unlinked()) }
    }
}
