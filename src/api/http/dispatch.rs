//! Checks each request's Host and Origin, and decides who answers it.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;

use super::guard::{HttpError, text};
use super::names::Host;
use super::{HttpState, preview, relay, routes};
use crate::api::{HttpApi, Site};
use crate::service::{Code, Result, Route};

pub const SANDBOX_ID: HeaderName = HeaderName::from_static("e2b-sandbox-id");
pub const SANDBOX_PORT: HeaderName = HeaderName::from_static("e2b-sandbox-port");

/// Marks a response that its client may be slow to read.
#[derive(Clone)]
pub struct Streamed;

pub struct Dispatcher {
    pub(super) state: Arc<HttpState>,
    pub(super) apis: Vec<Arc<dyn HttpApi>>,
    pub(super) routes: TowerToHyperService<Router>,
}

impl Dispatcher {
    pub(super) async fn answer(&self, request: Request, has_tls: bool) -> Response {
        let (head, mut body) = request.into_parts();
        let (site, service) = (self.site_of(&head, has_tls), &self.state.service);
        // A load balancer may use any name. These reveal nothing.
        match (head.uri.path(), site.as_ref().is_ok_and(|it| it.0.target.is_some())) {
            ("/healthz", false) => return "ok\n".into_response(),
            ("/readyz", false) => {
                let unready = |_| (StatusCode::SERVICE_UNAVAILABLE, "not ready\n");
                return service.check_ready().map(|()| "ok\n").map_err(unready).into_response();
            }
            _ => {}
        }
        let (site, host) = match site {
            Ok(found) => found,
            Err(error) => return HttpError::from(error).into_response(),
        };
        if !service.is_clustered() {
            return self.answer_here(site, &host, Request::from_parts(head, body)).await;
        }
        let (api, route) =
            (self.api_for(&site, &head), self.route(&site, &host, &head, &mut body).await);
        let request = Request::from_parts(head, body);
        let answer = match route {
            Ok(Route::There(stream)) => {
                relay::forward(stream, site, host, request).await.map(as_streamed)
            }
            Ok(_) => Ok(self.answer_here(site, &host, request).await),
            Err(error) => Err(error),
        };
        answer.unwrap_or_else(|error| match api {
            Some(api) => api.refuse(error),
            None => HttpError::from(error).into_response(),
        })
    }

    pub(super) async fn answer_here(&self, site: Site, host: &Host, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let api = self.api_for(&site, &head);
        let mut request = Request::from_parts(head, body);
        as_streamed(match (api, site.target.clone()) {
            (Some(api), _) => api.clone().answer(site, request).await,
            (None, Some(target)) => preview::answer(&self.state, host, target, request).await,
            (None, None) => {
                request.extensions_mut().insert(site);
                return self.routes.call(request).await.into_response();
            }
        })
    }

    async fn route(
        &self,
        site: &Site,
        host: &Host,
        head: &Parts,
        body: &mut Body,
    ) -> Result<Route> {
        self.state.service.check_lease()?;
        match (self.api_for(site, head), site.target.clone()) {
            (Some(api), _) => api.route(site, head, body).await,
            (None, Some(target)) => preview::route(&self.state, host, target, head).await,
            (None, None) => routes::route(&self.state.service, head).await,
        }
    }

    fn api_for(&self, site: &Site, head: &Parts) -> Option<&Arc<dyn HttpApi>> {
        self.apis.iter().find(|api| api.claims(site, head))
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

fn as_streamed(mut response: Response) -> Response {
    if response.status().as_u16() < 400 {
        response.extensions_mut().insert(Streamed);
    }
    response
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
