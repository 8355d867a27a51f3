//! Says which host of a cluster a request is for. One without valid credentials stays here, and is
//! refused here.

use std::collections::HashMap;

use axum::http::Method;
use axum::http::request::Parts;
use percent_encoding::percent_decode_str;

use super::{Shared, body, client, envd};
use crate::api::Site;
use crate::service::{Destination, Result};

pub async fn destination(
    shared: &Shared,
    site: &Site,
    head: &Parts,
) -> Result<Option<Destination>> {
    if envd::is_for(site, &head.uri) {
        let found = envd::addressee(shared, site, head).await?;
        return Ok(found.map(|(bearer, sandbox)| Destination::Sandbox(bearer.owner(), sandbox)));
    }
    let path = head.uri.path().split('/').skip(1).skip_while(|it| ["v2", "v3"].contains(it));
    let path: Vec<_> = path.map(|part| percent_decode_str(part).decode_utf8_lossy()).collect();
    let key = body::text(&head.headers, client::API_KEY).unwrap_or_default();
    let bearer = shared.service.authenticate(key.trim()).await;
    Ok(match (&Vec::from_iter(path.iter().map(|it| &**it))[..], bearer) {
        (["volumecontent", id, ..], _) => Some(Destination::Volume(id.to_string())),
        (["templates", _, "builds", build, ..], Some(_)) => {
            build.rsplit('-').next().map(|host| Destination::Host(host.into()))
        }
        // One host takes an owner's new builds. An upload has a signed URL, and no key.
        (["templates", ..], bearer) => {
            let query =
                url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
            let signer = || HashMap::<_, _>::from_iter(query).remove("signer").map(String::from);
            bearer.map(|it| it.name).or_else(signer).map(Destination::Key)
        }
        (_, None) => None,
        _ if head.method == Method::GET => None,
        // One host remembers what a key has made.
        (["sandboxes"], Some(_)) => {
            body::text(&head.headers, "idempotency-key").map(|it| Destination::Key(it.into()))
        }
        (["sandboxes", id, _, ..], Some(bearer)) => {
            Some(Destination::Sandbox(bearer.owner(), id.to_string()))
        }
        _ => None,
    })
}
