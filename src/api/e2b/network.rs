//! E2B's network rules, in terms of ours.

use std::collections::BTreeMap;

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::put;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Routes;
use super::body::Json;
use super::client::Client;
use super::error::{Result, unsupported};
use super::injection::{self, Rules};
use crate::service::{self, Call, NetworkRequest, NewSandbox, Record, Update};
use crate::wire::NetworkMode;

const ALL_TRAFFIC: &str = "0.0.0.0/0";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkConfig {
    allow_public_traffic: Option<bool>,
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    mask_request_host: Option<String>,
    /// A preview always reaches a server that listens on loopback alone.
    #[serde(rename = "exposeLocalhostPorts")]
    _loopback_ports: Option<Value>,
    rules: Option<Rules>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

pub fn routes() -> Routes {
    Router::new().route("/sandboxes/{id}/network", put(replace))
}

async fn replace(
    client: Client,
    Path(id): Path<String>,
    Json(config): Json<NetworkConfig>,
) -> Result<StatusCode> {
    let work = async move |call: Call| {
        if config.allow_public_traffic.is_some() || config.mask_request_host.is_some() {
            return Err(unsupported("changing allowPublicTraffic or maskRequestHost"));
        }
        let access = config.access(&call, config.allow_internet_access)?;
        let injected_headers = Some(config.rules.unwrap_or_default().headers(&call)?);
        call.update(&id, Update { access, injected_headers, ..Update::default() }).await
    };
    client.call("e2b.sandbox.network", work).await?;
    Ok(StatusCode::NO_CONTENT)
}

impl NetworkConfig {
    pub async fn apply(
        self,
        call: &Call,
        has_internet: Option<bool>,
        new: &mut NewSandbox,
    ) -> service::Result<()> {
        new.access = self.access(call, has_internet)?;
        new.injected_headers = self.rules.map(|rules| rules.headers(call)).transpose()?;
        new.public_traffic = Some(self.allow_public_traffic.unwrap_or(true));
        new.request_host = self.mask_request_host;
        Ok(())
    }

    /// Where E2B would allow everything, the sandbox has what the operator allows.
    fn access(&self, call: &Call, has_internet: Option<bool>) -> service::Result<NetworkRequest> {
        let is_set = |value: &Value| ![json!(null), json!([]), json!({})].contains(value);
        if let Some((name, _)) = self.others.iter().find(|(_, value)| is_set(value)) {
            return Err(unsupported(&format!("network.{name:.100}")));
        }
        let [allowed, denied] =
            [&self.allow_out, &self.deny_out].map(|it| it.clone().unwrap_or_default());
        let has_all = |hosts: &[String]| hosts.iter().any(|host| host == ALL_TRAFFIC);
        let default = call.default_network();
        if has_all(&allowed) {
            return Ok(default);
        }
        if has_internet == Some(false) || has_all(&denied) {
            let network =
                if allowed.is_empty() { NetworkMode::None } else { NetworkMode::Allowlist };
            return Ok(NetworkRequest {
                network: Some(network),
                allow_hosts: Some(allowed),
                ..default
            });
        }
        // On E2B an entry that allows wins, and here one that denies.
        let denied = denied.into_iter().filter(|host| !allowed.contains(host)).collect();
        Ok(NetworkRequest { deny_hosts: Some(denied), ..default })
    }
}

pub fn has_internet(record: &Record) -> bool {
    record.config.network != NetworkMode::None
}

pub fn describe(Record { config, .. }: &Record) -> Value {
    let others = (config.network != NetworkMode::Public).then(|| ALL_TRAFFIC.into());
    let denied: Vec<String> = config.deny_hosts.iter().cloned().chain(others).collect();
    json!({
        "allowPublicTraffic": config.public_traffic,
        "maskRequestHost": config.request_host,
        "allowOut": config.allow_hosts,
        "denyOut": denied,
        "rules": injection::describe(&config.injected_headers),
    })
}
