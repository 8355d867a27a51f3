//! Turns what a caller asks of a sandbox's network into a policy.

use super::{Code, Engine, Error, Result};
use crate::network::{Mode, Policy, Rule};
use crate::store::Machine;

const MAX_RULES: usize = 256;

/// What is not given stays as it is.
#[derive(Clone, Default)]
pub struct Access {
    pub network: Option<Mode>,
    pub allow_hosts: Option<Vec<String>>,
}

pub fn policy(machine: &Machine) -> Policy {
    Policy { mode: machine.network, rules: machine.allow_hosts.clone() }
}

impl Access {
    /// The policy that results, for a sandbox that has `present`.
    pub(super) fn apply(&self, present: Policy, ceiling: Mode) -> Result<Policy> {
        let hosts = self.allow_hosts.as_deref();
        let policy = match (self.network, hosts) {
            (None, None) => return Ok(present),
            (Some(Mode::Allowlist), None) => Policy { mode: Mode::Allowlist, ..present },
            (None | Some(Mode::Allowlist), Some(hosts)) => {
                Policy { mode: Mode::Allowlist, rules: rules(hosts)? }
            }
            (Some(mode), None | Some([])) => Policy { mode, rules: Vec::new() },
            (Some(_), Some(_)) => {
                return Err(Code::InvalidArgument.because(
                    "allow_hosts goes with the network \"allowlist\"; leave one of the two out",
                ));
            }
        };
        if policy.mode > ceiling {
            let most =
                if ceiling == Mode::None { "no network" } else { "only hosts on its own list" };
            return Err(Code::Forbidden
                .because(format!("this host's operator allows {most}; leave network out")));
        }
        Ok(policy)
    }
}

fn rules(hosts: &[String]) -> Result<Vec<Rule>> {
    if hosts.len() > MAX_RULES {
        return Err(Code::LimitExceeded.because(format!(
            "allow_hosts has {} entries, and the limit is {MAX_RULES}; use wildcards or ranges",
            hosts.len()
        )));
    }
    let rules = hosts.iter().map(|host| host.parse()).collect::<Result<_, String>>();
    rules.map_err(|reason| Code::InvalidArgument.because(format!("allow_hosts: {reason}")))
}

/// Why a sandbox that was born without a link can have no network.
pub fn unlinked() -> Error {
    Code::Conflict.because(
        "this sandbox was made without a network, and cannot be given one; make a new sandbox, not \
         from its snapshots",
    )
}

impl Engine {
    /// The policy of a sandbox from an image, and whether it has a link. It has one wherever
    /// possible, so that its policy can be widened later.
    pub(super) async fn first_policy(&self, asked: &Access) -> Result<(Policy, bool)> {
        let settings = &self.network.settings;
        let widest = Policy { mode: settings.ceiling, rules: settings.allow_hosts.clone() };
        let policy = asked.apply(widest, settings.ceiling)?;
        if settings.ceiling == Mode::None {
            return Ok((policy, false));
        }
        match self.network.check_host().await {
            Ok(()) => Ok((policy, true)),
            Err(_) if asked.apply(Policy::default(), settings.ceiling)?.mode == Mode::None => {
                Ok((Policy::default(), false))
            }
            Err(error) => Err(Code::Unavailable.because(format!("{error:#}"))),
        }
    }

    /// The policy that results for a sandbox that exists, or for its copy.
    pub(super) fn next_policy(&self, machine: &Machine, asked: &Access) -> Result<Policy> {
        let next = asked.apply(policy(machine), self.network.settings.ceiling)?;
        if machine.linked || next.mode == Mode::None { Ok(next) } else { Err(unlinked()) }
    }
}
