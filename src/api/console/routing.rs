//! Finds the host of a cluster that a request is for: its sandbox's, or the one that has issued its
//! code.

use axum::body::Body;
use axum::http::request::Parts;
use serde_json::Value;

use super::client::{read_body, session_key};
use crate::service::{Destination, Result, Route, Service};

pub async fn route(service: &Service, head: &Parts, body: &mut Body) -> Result<Route> {
    let Some(path) = head.uri.path().strip_prefix("/console/api/") else { return Ok(Route::Here) };
    if let Some((_, code)) = path.split_once('/') {
        return service.route_code(code).await;
    }
    let fields: Value = match path {
        "upload" => {
            url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).collect()
        }
        _ => {
            let bytes = read_body(std::mem::take(body)).await?;
            let fields = serde_json::from_slice(&bytes).unwrap_or_default();
            *body = bytes.into();
            fields
        }
    };
    if let ("sign-in", Some(code)) = (path, fields["code"].as_str()) {
        return service.route_code(code).await;
    }
    let sandbox = fields[if path == "live" { "id" } else { "sandbox" }].as_str();
    // A sandbox can be killed wherever it is, and without being fetched.
    let sandbox = sandbox.filter(|_| fields["action"] != "kill");
    match sandbox.zip(service.authenticate_session(session_key(&head.headers)).await) {
        Some((id, bearer)) => service.route(Destination::Sandbox(bearer.owner(), id.into())).await,
        None => Ok(Route::Here),
    }
}
