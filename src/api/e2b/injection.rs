//! `network.rules`: the headers that are added to a sandbox's requests.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::error::unsupported;
use super::secrets;
use crate::service::{self, Call, Code, placeholder};
use crate::wire::InjectedHeader;

const REFERENCE: &str = "${e2b.";
const TO_SECRET: &str = "secrets.";
const MAX_SECRETS_IN_VALUE: usize = 8;

/// By host.
#[derive(Default, Deserialize)]
pub struct Rules(BTreeMap<String, Vec<Rule>>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    transform: Option<Transform>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    #[serde(default)]
    headers: BTreeMap<String, String>,
}

impl Rules {
    pub fn headers(&self, call: &Call) -> service::Result<Vec<InjectedHeader>> {
        let mut headers = Vec::new();
        for (host, rules) in &self.0 {
            for (name, value) in
                rules.iter().flat_map(|it| &it.transform).flat_map(|it| &it.headers)
            {
                // Before the host is copied for each.
                if host.len() > 300 || headers.len() == 100 {
                    let most =
                        "rules may set 100 headers, for hosts of up to 300 bytes; give fewer";
                    return Err(service::Code::LimitExceeded.because(most));
                }
                let (value, secrets) = with_placeholders(call, value)?;
                headers.push(InjectedHeader {
                    host: host.clone(),
                    name: name.clone(),
                    value,
                    secrets,
                });
            }
        }
        Ok(headers)
    }
}

/// Puts our placeholders in place of E2B's, and names their secrets.
fn with_placeholders(call: &Call, value: &str) -> service::Result<(String, Vec<String>)> {
    let mut parts = value.split(REFERENCE);
    let (mut text, mut names) = (parts.next().unwrap_or_default().to_owned(), Vec::new());
    for part in parts {
        let reference = part.strip_prefix(TO_SECRET).and_then(|it| it.split_once('}'));
        let (name, rest) =
            reference.ok_or_else(|| unsupported("a placeholder for anything but a secret"))?;
        if names.len() == MAX_SECRETS_IN_VALUE {
            let most = format!("a header may hold {MAX_SECRETS_IN_VALUE} secrets; use fewer");
            return Err(Code::LimitExceeded.because(most));
        }
        // To the SDKs, 404 would mean that the sandbox or its template is missing.
        let found =
            secrets::find(call, name).map_err(|it| Code::InvalidArgument.because(it.message));
        text += &(placeholder(names.push_mut(found?.name)) + rest);
    }
    Ok((text, names))
}

pub fn describe(headers: &[InjectedHeader]) -> Value {
    let mut by_host = BTreeMap::<_, Map<_, _>>::new();
    for InjectedHeader { host, name, value, secrets } in headers {
        let restore = |text: String, secret: &String| {
            text.replace(&placeholder(secret), &format!("{REFERENCE}{TO_SECRET}{secret}}}"))
        };
        let value = secrets.iter().fold(value.clone(), restore);
        by_host.entry(host).or_default().insert(name.clone(), value.into());
    }
    let rules = |headers| json!([{"transform": {"headers": headers}}]);
    by_host.into_iter().map(|(host, headers)| (host, rules(headers))).collect()
}
