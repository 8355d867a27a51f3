//! The `[network]` table of the configuration.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serde::Deserialize;

use super::proxy::Proxy;
use super::{Policy, Rule};
use crate::wire::NetworkMode;

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The most that any sandbox may have, and what it has unless it asks for less.
    pub ceiling: NetworkMode,
    /// For a ceiling of `Allowlist`.
    pub allow_hosts: Vec<Rule>,
    /// No sandbox may reach these.
    pub(super) deny_hosts: Vec<Rule>,
    proxy: Option<String>,
    /// A file that holds its user and password.
    proxy_login: Option<PathBuf>,
    /// Reached without the proxy.
    pub(super) no_proxy: Vec<Rule>,
    /// May be reached although they are not public.
    pub allow_private: Vec<IpNet>,
    pub expose_to: Audience,
    /// Beside loopback, the hosts that an HTTP request to an exposed port may name.
    pub expose_hosts: Vec<Rule>,
    /// PEM files, for every sandbox to trust.
    ca_certificates: Vec<PathBuf>,
    /// For every sandbox.
    pub envs: BTreeMap<String, String>,
    /// By its path in the guest, a file on the host to copy there.
    files: BTreeMap<String, PathBuf>,
}

/// Who on the host may connect to an exposed port.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Audience {
    /// And root.
    Owner,
    Everyone,
}

/// The contents of the files that the settings name.
#[derive(Clone)]
pub struct Provisioning {
    pub certificates: String,
    pub files: BTreeMap<String, String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            ceiling: NetworkMode::Public,
            allow_hosts: Vec::new(),
            deny_hosts: Vec::new(),
            proxy: None,
            proxy_login: None,
            no_proxy: Vec::new(),
            allow_private: Vec::new(),
            expose_to: Audience::Owner,
            expose_hosts: Vec::new(),
            ca_certificates: Vec::new(),
            envs: BTreeMap::new(),
            files: BTreeMap::new(),
        }
    }
}

impl Settings {
    /// Of a sandbox that asks for none.
    pub fn default_policy(&self) -> Policy {
        Policy { mode: self.ceiling, rules: self.allow_hosts.clone(), denied: Vec::new() }
    }

    pub(super) fn read_proxy(&self) -> Result<Option<Proxy>> {
        self.proxy.as_deref().map(|url| Proxy::new(url, self.proxy_login.as_deref())).transpose()
    }

    pub(super) fn read_provisioning(&self) -> Result<Provisioning> {
        let certificates = self.ca_certificates.iter().map(|path| {
            let text = read(path).context("network.ca_certificates")?;
            // Every sandbox can read what is sent.
            ensure!(
                text.contains("-----BEGIN CERTIFICATE-----") && !text.contains("PRIVATE KEY"),
                "network.ca_certificates: {path:?} must hold certificates in PEM form, and no key"
            );
            Ok(format!("{}\n", text.trim_start_matches('\u{feff}').trim_end()))
        });
        let files = self
            .files
            .iter()
            .map(|(to, from)| Ok((to.clone(), read(from).context("network.files")?)));
        Ok(Provisioning {
            certificates: certificates.collect::<Result<_>>()?,
            files: files.collect::<Result<_>>()?,
        })
    }
}

fn read(path: &Path) -> Result<String> {
    let read = || {
        ensure!(path.is_absolute(), "the path is not absolute");
        ensure!(fs::metadata(path)?.len() <= MAX_FILE_BYTES, "it is larger than 1 MiB");
        Ok(fs::read_to_string(path)?)
    };
    read().with_context(|| format!("cannot read {path:?} as text"))
}
