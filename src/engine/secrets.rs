//! Checks the secrets that callers set, and gives a sandbox its placeholders.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::sandbox::live_instance::LiveInstance;
use super::sandbox::network_policy::rules;
use super::{Code, Engine, Error, Owner, Result, blocking, check_envs};
use crate::network::{Rule, Secret, placeholder};
use crate::wire::{AgentRequest, CA_BUNDLE, Envs, certificate_variables};

const MAX_SECRETS: usize = 1000;
const MAX_FOR_SANDBOX: usize = 32;
const MAX_NAME_BYTES: usize = 128;
/// A shorter value would turn up in replies by chance, and be masked there.
const MIN_VALUE_BYTES: usize = 8;
pub const MAX_VALUE_BYTES: usize = 16 << 10;

#[derive(Serialize, Deserialize)]
pub struct NewSecret {
    pub name: String,
    pub value: String,
    /// If there are none, a secret that exists keeps its own, and its `allow_http`.
    pub hosts: Vec<String>,
    pub allow_http: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SecretInfo {
    pub name: String,
    pub hosts: Vec<String>,
    pub allow_http: bool,
    pub updated_at: Timestamp,
}

impl From<&Secret> for SecretInfo {
    fn from(Secret { name, hosts, allow_http, updated_at, .. }: &Secret) -> Self {
        let hosts = hosts.iter().map(Rule::to_string).collect();
        Self { name: name.clone(), hosts, allow_http: *allow_http, updated_at: *updated_at }
    }
}

impl Engine {
    /// No error shows the value.
    pub async fn set_secret(&self, owner: &Owner, new: NewSecret) -> Result<SecretInfo> {
        let (NewSecret { name, value, hosts, mut allow_http }, owner) = (new, owner.to_string());
        let (value, mut hosts) = (check_value(&value)?.into(), rules("host", &hosts)?);
        if name.len() > MAX_NAME_BYTES
            || check_envs(&[(name.clone(), String::new())].into()).is_err()
        {
            return Err(Code::InvalidArgument.because(format!(
                "a secret's name is a variable's: up to {MAX_NAME_BYTES} letters, digits and _, not \
                 starting with a digit"
            )));
        }
        let network = self.network.clone();
        match network.secrets.get(&owner, &name) {
            Some(old) if hosts.is_empty() => {
                (hosts, allow_http) = (old.hosts.clone(), allow_http || old.allow_http)
            }
            None if hosts.is_empty() => {
                return Err(Code::InvalidArgument.because("name at least one host that may get it"));
            }
            None if network.secrets.owned_by(&owner).len() >= MAX_SECRETS => {
                let most = format!("you may have {MAX_SECRETS} secrets; remove one first");
                return Err(Code::LimitExceeded.because(most));
            }
            _ => {}
        }
        let secret = Secret { owner, name, hosts, allow_http, updated_at: Timestamp::now(), value };
        let info = SecretInfo::from(&secret);
        blocking(move || Ok(network.secrets.set(secret).map(|()| info)?)).await
    }

    pub fn list_secrets(&self, owner: &Owner) -> Vec<SecretInfo> {
        let secrets = self.network.secrets.owned_by(&owner.to_string());
        secrets.iter().map(|secret| SecretInfo::from(&**secret)).collect()
    }

    pub async fn remove_secret(&self, owner: &Owner, name: String) -> Result<()> {
        let (network, owner) = (self.network.clone(), owner.to_string());
        blocking(move || match network.secrets.remove(&owner, &name)? {
            true => Ok(()),
            false => Err(unknown(&name)),
        })
        .await
    }

    /// Those that a sandbox has `already`, and those that are `asked` for.
    pub(super) fn with_secrets(
        &self,
        owner: &Owner,
        already: &[String],
        asked: &[String],
    ) -> Result<Vec<String>> {
        let is_unknown =
            |name: &&String| self.network.secrets.get(&owner.to_string(), name).is_none();
        asked.iter().find(is_unknown).map_or(Ok(()), |name| Err(unknown(name)))?;
        let names = std::collections::BTreeSet::from_iter(already.iter().chain(asked).cloned());
        if names.len() > MAX_FOR_SANDBOX {
            let most = format!("a sandbox may have {MAX_FOR_SANDBOX} secrets; give it fewer");
            return Err(Code::LimitExceeded.because(most));
        }
        Ok(names.into_iter().collect())
    }

    /// What is added to the certificates of a guest that has these secrets.
    pub(super) fn secrets_certificate(&self, names: &[String]) -> Result<String> {
        let authority = (!names.is_empty()).then(|| self.network.secrets.authority());
        Ok(authority.transpose()?.map(|it| it.certificate.clone()).unwrap_or_default())
    }

    /// Has a running guest trust the gateway, if it has secrets.
    pub(super) async fn trust_gateway(&self, live: &LiveInstance, names: &[String]) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        let network = self.network.clone();
        let authority = blocking(move || Ok(network.secrets.authority()?)).await?;
        live.execute(&AgentRequest::Trust { certificate: authority.certificate.clone() }).await
    }
}

/// The variables of a guest that has these secrets.
pub(super) fn variables(names: &[String]) -> Envs {
    let mut envs: Envs = names.iter().map(|name| (name.clone(), placeholder(name))).collect();
    if !envs.is_empty() {
        envs.extend(certificate_variables("the gateway's"));
        envs.insert("GIT_SSL_CAINFO".into(), CA_BUNDLE.into());
    }
    envs
}

/// Drops what an editor or `echo` puts around it.
fn check_value(value: &str) -> Result<&str> {
    let value = value.trim_start_matches('\u{feff}').trim();
    let fault = match value.len() {
        ..MIN_VALUE_BYTES => {
            format!("has fewer than {MIN_VALUE_BYTES} bytes; send the whole value")
        }
        size if size > MAX_VALUE_BYTES => format!("has more than {MAX_VALUE_BYTES} bytes"),
        _ if value.contains(char::is_control) => {
            "has several lines or a control character, which no header can hold; send only the \
             token"
                .into()
        }
        _ => return Ok(value),
    };
    Err(Code::InvalidArgument.because(format!("the secret's value {fault}")))
}

fn unknown(name: &str) -> Error {
    Code::NotFound.because(format!(
        "you have no secret {:?}; the user can add it with `cryobox secret set`",
        format!("{name:.100}")
    ))
}
