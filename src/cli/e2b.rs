//! `cryobox e2b`: points E2B's SDKs at this daemon.

use anyhow::Result;

use super::client::Client;
use super::{print, warn};
use crate::api::control::{ControlRequest, HttpAccess};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Turn HTTP on if it is off, and print the variables for E2B's SDKs. Use it as
    /// eval "$(cryobox e2b env)"
    Env,
}

pub async fn run(client: &Client, Command::Env: Command) -> Result<()> {
    let access: HttpAccess = client.ask(&ControlRequest::HttpAccess, None).await?;
    if access.was_off {
        warn(&format!("HTTP is on from now on, at {}", access.address.base));
    }
    let line = |(name, value): (_, String)| format!("export {name}={}\n", quoted(&value));
    print(&variables(access).into_iter().map(line).collect::<String>())
}

fn variables(HttpAccess { secret, address, .. }: HttpAccess) -> Vec<(&'static str, String)> {
    let mut variables = vec![("E2B_API_KEY", secret)];
    // Under a domain, the SDKs speak only HTTPS.
    let by_domain = address.scheme == "https";
    if address.base != format!("https://api.{}", address.domain) {
        variables
            .extend(["E2B_API_URL", "E2B_VOLUME_API_URL"].map(|it| (it, address.base.clone())));
    }
    variables.push(match by_domain {
        true => ("E2B_DOMAIN", address.domain),
        false => ("E2B_SANDBOX_URL", address.base),
    });
    if let Some(bundle) = address.ca_bundle {
        let path = bundle.display().to_string();
        variables.extend(["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"].map(|it| (it, path.clone())));
    }
    variables
}

fn quoted(value: &str) -> String {
    match value.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:".contains(c)) {
        true => value.into(),
        false => format!("'{}'", value.replace('\'', r"'\''")),
    }
}
