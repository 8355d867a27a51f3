//! Takes cryobox's credentials out of a request, so that the sandbox never sees them. Those of the
//! app in the sandbox stay.

use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Uri, header};

use super::{HttpState, Target};
use crate::api::http::guard::{bearer_secret, text};
use crate::service::{Credentials, PASS_PARAMETER, PASS_SECONDS, Scope};

const TRAFFIC_TOKEN: HeaderName = HeaderName::from_static("e2b-traffic-access-token");
const ACCESS_TOKEN: HeaderName = HeaderName::from_static("x-access-token");
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");
const FETCH_MODE: HeaderName = HeaderName::from_static("sec-fetch-mode");
const MAX_PASSES: usize = 8;

/// Also returns the pass that was in the URL.
pub async fn take(
    state: &HttpState,
    target: &Target<'_>,
    head: &mut Parts,
) -> (Credentials, Option<String>) {
    let (service, id, headers) = (&state.service, &target.id, &mut head.headers);
    let value = |name| text(headers, name).unwrap_or_default();
    let owner = service.authenticate(bearer_secret(headers)).await;
    let holder = service.authenticate_for(Scope::Traffic, id, value(TRAFFIC_TOKEN)).await;
    let accessor = service.authenticate_for(Scope::Access, id, value(ACCESS_TOKEN)).await;
    let ours = [
        (header::AUTHORIZATION, owner.is_some()),
        (API_KEY, service.authenticate(value(API_KEY)).await.is_some()),
        (ACCESS_TOKEN, accessor.is_some()),
        (TRAFFIC_TOKEN, true),
    ];
    for (name, _) in ours.into_iter().filter(|(_, is_ours)| *is_ours) {
        headers.remove(name);
    }

    let mut cookies = take_cookies(headers, cookie_name(target));
    if !is_from_own_page(state, target, headers) {
        cookies.clear();
    }
    let link = take_parameter(&mut head.uri);
    let passes = link.iter().cloned().chain(cookies).take(MAX_PASSES).collect();
    (Credentials { bearers: owner.into_iter().chain(holder).collect(), passes }, link)
}

/// It has no `Domain`, so no other preview gets it.
pub fn cookie(target: &Target, pass: &str) -> String {
    let (name, secure) = (cookie_name(target), if is_secure(target) { "; Secure" } else { "" });
    format!("{name}={pass}; Path=/; Max-Age={PASS_SECONDS}; HttpOnly; SameSite=Lax{secure}")
}

fn cookie_name(target: &Target) -> &'static str {
    if is_secure(target) { "__Host-cryobox_pass" } else { PASS_PARAMETER }
}

fn is_secure(target: &Target) -> bool {
    target.origin.as_ref().is_some_and(|origin| origin.starts_with("https:"))
}

/// To a browser all previews are one site, so `SameSite` alone would let one sandbox's page use the
/// cookie of another's. Following a link is allowed from anywhere.
fn is_from_own_page(state: &HttpState, target: &Target, headers: &HeaderMap) -> bool {
    let is_own = |url| state.names.sandbox_of(url).is_some_and(|id| id == target.id);
    match (text(headers, FETCH_SITE), text(headers, header::ORIGIN)) {
        (Some("same-origin" | "none"), _) | (None, None) => true,
        (_, Some(origin)) => is_own(origin),
        (Some(_), None) => {
            text(headers, FETCH_MODE) == Some("navigate")
                || text(headers, header::REFERER).is_some_and(is_own)
        }
    }
}

fn take_cookies(headers: &mut HeaderMap, name: &str) -> Vec<String> {
    let (prefix, mut taken, mut kept) = (format!("{name}="), Vec::new(), Vec::new());
    let lines = headers.get_all(header::COOKIE).into_iter().map(HeaderValue::as_bytes);
    for cookie in lines.flat_map(|line| line.split(|&byte| byte == b';')).map(<[u8]>::trim_ascii) {
        match cookie.strip_prefix(prefix.as_bytes()) {
            Some(value) => taken.push(String::from_utf8_lossy(value).into()),
            None => kept.push(cookie),
        }
    }
    let rest = HeaderValue::from_bytes(&kept.join(&b"; "[..])).ok().filter(|it| !it.is_empty());
    headers.remove(header::COOKIE);
    headers.extend(rest.map(|rest| (header::COOKIE, rest)));
    taken
}

/// Leaves only a path and a query, and the rest of the query byte for byte.
fn take_parameter(uri: &mut Uri) -> Option<String> {
    let prefix = format!("{PASS_PARAMETER}=");
    let pairs = uri.query().into_iter().flat_map(|query| query.split('&'));
    let (ours, kept): (Vec<_>, Vec<_>) = pairs.partition(|pair| pair.starts_with(&prefix));
    let pass = ours.first().map(|pair| pair[prefix.len()..].to_owned());
    let mark = if kept.is_empty() { "" } else { "?" };
    *uri = format!("{}{mark}{}", uri.path(), kept.join("&")).parse().unwrap_or_default();
    pass
}
