//! Checks each request's Host and Origin, and decides who answers it.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderName, header};
use axum::response::{IntoResponse, Response};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;

use super::guard::{HttpError, text};
use super::names::Host;
use super::{HttpState, preview};
use crate::api::{HttpApi, Site};
use crate::service::{Code, Result};

pub const SANDBOX_ID: HeaderName = HeaderName::from_static("e2b-sandbox-id");
pub const SANDBOX_PORT: HeaderName = HeaderName::from_static("e2b-sandbox-port");

/// Marks a response that its client may be slow to read.
#[derive(Clone)]
pub struct Streamed;

pub struct Dispatcher {
    pub state: Arc<HttpState>,
    pub apis: Vec<Arc<dyn HttpApi>>,
    pub routes: TowerToHyperService<Router>,
}

impl Dispatcher {
    pub async fn answer(&self, request: Request, has_tls: bool) -> Response {
        let (head, body) = request.into_parts();
        let site = self.site_of(&head, has_tls);
        // A load balancer may use any name. This reveals nothing.
        if head.uri.path() == "/healthz" && !site.as_ref().is_ok_and(|it| it.0.target.is_some()) {
            return "ok\n".into_response();
        }
        let (site, host) = match site {
            Ok(found) => found,
            Err(error) => return HttpError::from(error).into_response(),
        };
        let api = self.apis.iter().find(|api| api.claims(&site, &head));
        let mut request = Request::from_parts(head, body);
        let mut response = match (api, site.target.clone()) {
            (Some(api), _) => api.clone().answer(site, request).await,
            (None, Some(target)) => preview::answer(&self.state, &host, target, request).await,
            (None, None) => {
                request.extensions_mut().insert(site);
                return self.routes.call(request).await.into_response();
            }
        };
        if response.status().as_u16() < 400 {
            response.extensions_mut().insert(Streamed);
        }
        response
    }

    fn site_of(&self, head: &Parts, has_tls: bool) -> Result<(Site, Host)> {
        let (names, given) = (&self.state.names, text(&head.headers, header::HOST));
        let host = given.and_then(|host| names.admit(host, has_tls)).ok_or_else(|| {
            Code::Forbidden.because(
                "the Host header names another server; the operator can set http.public_url or \
                 http.domain",
            )
        })?;
        let target = target_of(&host, head)?;
        let origin = text(&head.headers, header::ORIGIN).filter(|_| target.is_none());
        if origin.is_some_and(|origin| !names.admits_origin(origin)) {
            return Err(Code::Forbidden.because(
                "this Origin is not allowed; the operator can add it to http.allowed_origins",
            ));
        }
        let (base, domain) = (names.base(&host), names.sandbox_domain(host.port));
        Ok((Site { base, domain, target, allowances: self.state.allowances.clone() }, host))
    }
}

fn target_of(host: &Host, head: &Parts) -> Result<Option<(String, u16)>> {
    let id = text(&head.headers, SANDBOX_ID).filter(|_| host.target.is_none());
    let Some(id) = id else { return Ok(host.target.clone()) };
    let port = text(&head.headers, SANDBOX_PORT).and_then(|port| port.parse().ok());
    let port = port.filter(|&port| port != 0).ok_or_else(|| {
        Code::InvalidArgument.because("with E2b-Sandbox-Id, send a port in E2b-Sandbox-Port")
    })?;
    Ok(Some((id.into(), port)))
}
