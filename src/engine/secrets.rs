//! Checks the secrets that callers set, and gives a sandbox its placeholders.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::capacity::limits::check_metadata;
use super::sandbox::live_instance::LiveInstance;
use super::sandbox::network_policy::rules;
use super::{Code, Engine, Error, Owner, Result, Sandbox, blocking, check_envs};
use crate::network::{Gateway, Injection, Rule, Secret, SecretHistory, placeholder};
use crate::store::SandboxConfig;
use crate::wire::{AgentRequest, CA_BUNDLE, Envs, InjectedHeader, certificate_variables};

const MAX_SECRETS: usize = 1000;
const MAX_FOR_SANDBOX: usize = 32;
const MAX_INJECTED: usize = 100;
const MAX_INJECTED_BYTES: usize = 64 << 10;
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

pub struct SecretVersion {
    pub name: String,
    pub value: String,
    /// Without it, the secret keeps what it has.
    pub metadata: Option<BTreeMap<String, String>>,
}

#[derive(Serialize, Deserialize)]
pub struct SecretInfo {
    pub name: String,
    pub hosts: Vec<String>,
    pub allow_http: bool,
    pub updated_at: Timestamp,
    #[serde(skip)]
    pub history: SecretHistory,
}

impl From<&Secret> for SecretInfo {
    fn from(Secret { name, hosts, allow_http, updated_at, history, .. }: &Secret) -> Self {
        let (hosts, history) = (hosts.iter().map(Rule::to_string).collect(), history.clone());
        Self {
            name: name.clone(),
            hosts,
            allow_http: *allow_http,
            updated_at: *updated_at,
            history,
        }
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
        if let Some(old) = self.network.secrets.get(&owner, &name).filter(|_| hosts.is_empty()) {
            (hosts, allow_http) = (old.hosts.clone(), allow_http || old.allow_http);
        } else if hosts.is_empty() {
            return Err(Code::InvalidArgument.because("name at least one host that may get it"));
        }
        self.store_secret(owner, SecretVersion { name, value, metadata: None }, (hosts, allow_http))
            .await
    }

    /// A secret that exists keeps its hosts, and a new one has none. No error shows the value.
    pub async fn add_secret_version(
        &self,
        owner: &Owner,
        new: SecretVersion,
    ) -> Result<SecretInfo> {
        let (owner, value) = (owner.to_string(), check_value(&new.value)?.into());
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        if !(1..=MAX_NAME_BYTES).contains(&new.name.len()) || !new.name.chars().all(is_plain) {
            return Err(Code::InvalidArgument.because(format!(
                "a secret's name has up to {MAX_NAME_BYTES} letters, digits, _ and -; choose another"
            )));
        }
        new.metadata.iter().try_for_each(check_metadata)?;
        let old = self.network.secrets.get(&owner, &new.name);
        let reach = old.map(|it| (it.hosts.clone(), it.allow_http)).unwrap_or_default();
        self.store_secret(owner, SecretVersion { value, ..new }, reach).await
    }

    async fn store_secret(
        &self,
        owner: String,
        SecretVersion { name, value, metadata }: SecretVersion,
        (hosts, allow_http): (Vec<Rule>, bool),
    ) -> Result<SecretInfo> {
        let (network, updated_at) = (self.network.clone(), Timestamp::now());
        let mut history = match network.secrets.get(&owner, &name) {
            Some(old) => {
                SecretHistory { replacements: old.history.replacements + 1, ..old.history.clone() }
            }
            None if network.secrets.owned_by(&owner).len() >= MAX_SECRETS => {
                let most = format!("you may have {MAX_SECRETS} secrets; remove one first");
                return Err(Code::LimitExceeded.because(most));
            }
            None => SecretHistory { created_at: Some(updated_at), ..SecretHistory::default() },
        };
        history.metadata = metadata.unwrap_or(history.metadata);
        let secret = Secret { owner, name, hosts, allow_http, updated_at, value, history };
        let info = SecretInfo::from(&secret);
        match self.cluster() {
            Some(cluster) => cluster.save_secret(&secret).await.map(|()| info),
            None => blocking(move || Ok(network.secrets.set(secret).map(|()| info)?)).await,
        }
    }

    pub fn list_secrets(&self, owner: &Owner) -> Vec<SecretInfo> {
        let secrets = self.network.secrets.owned_by(&owner.to_string());
        secrets.iter().map(|secret| SecretInfo::from(&**secret)).collect()
    }

    pub async fn remove_secret(&self, owner: &Owner, name: String) -> Result<()> {
        let (network, owner) = (self.network.clone(), owner.to_string());
        let missing = unknown(&name);
        let was_there = match self.cluster() {
            Some(cluster) => cluster.remove_secret(&owner, &name).await?,
            None => blocking(move || Ok(network.secrets.remove(&owner, &name)?)).await?,
        };
        was_there.then_some(()).ok_or(missing)
    }

    /// Those that a sandbox has `already`, and those that are `asked` for.
    pub(super) fn with_secrets(
        &self,
        owner: &Owner,
        already: &[String],
        asked: &[String],
    ) -> Result<Vec<String>> {
        for name in asked {
            let secret = self.network.secrets.get(&owner.to_string(), name);
            if secret.ok_or_else(|| unknown(name))?.hosts.is_empty() {
                return Err(Code::InvalidArgument.because(format!(
                    "the secret {name} names no host that may get it; the user can set it again \
                     with `cryobox secret set`"
                )));
            }
        }
        let names = std::collections::BTreeSet::from_iter(already.iter().chain(asked).cloned());
        if names.len() > MAX_FOR_SANDBOX {
            let most = format!("a sandbox may have {MAX_FOR_SANDBOX} secrets; give it fewer");
            return Err(Code::LimitExceeded.because(most));
        }
        Ok(names.into_iter().collect())
    }

    /// What is added to the certificates of a guest.
    pub(super) fn secrets_certificate(&self, config: &SandboxConfig) -> Result<String> {
        let authority = config.is_intercepted().then(|| self.network.secrets.authority());
        Ok(authority.transpose()?.map(|it| it.certificate.clone()).unwrap_or_default())
    }

    /// Has a running guest trust the gateway, if it needs to.
    pub(super) async fn trust_gateway(
        &self,
        live: &LiveInstance,
        config: &SandboxConfig,
    ) -> Result<()> {
        if !config.is_intercepted() {
            return Ok(());
        }
        live.execute(&self.trust_request().await?).await
    }

    /// For a sandbox that is about to get its first injected header.
    pub(super) async fn begin_trusting(&self, sandbox: &Sandbox) -> Result<()> {
        let (request, lease) = (self.trust_request().await?, sandbox.enter().await?);
        lease.channel.ask::<()>(&request).await?;
        lease.configure(trust_variables()).await
    }

    async fn trust_request(&self) -> Result<AgentRequest> {
        let network = self.network.clone();
        let authority = blocking(move || Ok(network.secrets.authority()?)).await?;
        Ok(AgentRequest::Trust { certificate: authority.certificate.clone() })
    }
}

pub(super) fn check_injected(headers: &[InjectedHeader]) -> Result<()> {
    let bytes: usize = headers.iter().map(|it| it.name.len() + it.value.len()).sum();
    if headers.len() > MAX_INJECTED || bytes > MAX_INJECTED_BYTES {
        return Err(Code::LimitExceeded.because(format!(
            "a sandbox may have {MAX_INJECTED} injected headers, of {} KiB in all; give it fewer",
            MAX_INJECTED_BYTES >> 10
        )));
    }
    let checked = headers.iter().try_for_each(|header| Injection::new(header).map(drop));
    checked.map_err(|cause| Code::InvalidArgument.because(cause))
}

pub(super) fn tell_gateway(gateway: &Gateway, sandbox: &str, config: &SandboxConfig) {
    let injections = config.injected_headers.iter().flat_map(Injection::new).collect();
    gateway.set_secrets(sandbox, config.secrets.clone(), injections);
}

/// The variables of a guest that has these secrets and headers.
pub(super) fn variables(names: &[String], injected: &[InjectedHeader]) -> Envs {
    let mut envs: Envs = names.iter().map(|name| (name.clone(), placeholder(name))).collect();
    if !envs.is_empty() || !injected.is_empty() {
        envs.extend(trust_variables());
    }
    envs
}

fn trust_variables() -> Envs {
    let mut envs = certificate_variables("the gateway's");
    envs.insert("GIT_SSL_CAINFO".into(), CA_BUNDLE.into());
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
