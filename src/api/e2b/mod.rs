//! E2B's API, so that programs which use its SDKs run unchanged.
//!
//! | File | Job |
//! |---|---|
//! | `client` | Checking a caller's key, and making calls for them |
//! | `routing` | Which host of a cluster a request is for |
//! | `body`, `error` | Reading requests, and wording refusals |
//! | `sandboxes`, `lifecycle`, `listing`, `network`, `snapshots` | The routes about sandboxes |
//! | `templates`, `volumes`, `volume_files`, `secrets` | The other control routes |
//! | `envd` | What E2B serves from inside a sandbox: processes, files and the code interpreter |

mod body;
mod client;
mod envd;
mod error;
mod injection;
mod lifecycle;
mod listing;
mod network;
mod routing;
mod sandboxes;
mod secrets;
mod snapshots;
mod templates;
mod volume_files;
mod volumes;

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use hyper::service::Service as _;
use hyper_util::service::TowerToHyperService;

use super::{HttpApi, Site};
use crate::service::{self, Owner, Route, Service};
use crate::util::quota::KeyedSemaphore;
use error::ApiError;

/// The SDKs decide by this version of E2B's guest program what they may ask for.
const ENVD_VERSION: &str = "0.6.4";

/// The first parts of the paths that only this API has. Their callers may have no key to show.
const OWN_PATHS: &[&str] =
    &["files", "snapshots", "templates", "v2", "v3", "volumecontent", "volumes"];

pub struct E2b {
    control: Router,
    envd: Router,
    shared: Arc<Shared>,
}

/// What all requests share.
struct Shared {
    service: Arc<Service>,
    creations: sandboxes::Creations,
    /// An owner's paused sandboxes restart one at a time.
    restarts: KeyedSemaphore<Owner>,
    builds: templates::Builds,
}

type Routes = Router<Arc<Shared>>;

impl E2b {
    pub fn new(service: Arc<Service>) -> Self {
        let (creations, builds) = Default::default();
        let restarts = KeyedSemaphore::new(1);
        let shared = Arc::new(Shared { service, creations, restarts, builds });
        let finish = |routes: Routes| {
            routes.fallback(unknown).method_not_allowed_fallback(unknown).with_state(shared.clone())
        };
        let control = [
            sandboxes::routes(),
            lifecycle::routes(),
            listing::routes(),
            network::routes(),
            snapshots::routes(),
            templates::routes(),
            volumes::routes(),
            volume_files::routes(),
            secrets::routes(),
        ];
        let control = control.into_iter().fold(Router::new(), Router::merge);
        Self { control: finish(control), envd: finish(envd::routes()), shared }
    }
}

impl HttpApi for E2b {
    fn claims(&self, site: &Site, head: &Parts) -> bool {
        let first = head.uri.path().split('/').nth(1).unwrap_or_default();
        match &site.target {
            Some((_, port)) => envd::PORTS.contains(port),
            None => head.headers.contains_key(client::API_KEY) || OWN_PATHS.contains(&first),
        }
    }

    fn answer(self: Arc<Self>, site: Site, mut request: Request) -> BoxFuture<'static, Response> {
        let is_for_envd = envd::is_for(&site, request.uri());
        let router = if is_for_envd { &self.envd } else { &self.control };
        request.extensions_mut().insert(site);
        let answer = TowerToHyperService::new(router.clone()).call(request);
        Box::pin(async move { answer.await.unwrap_or_else(|never| match never {}) })
    }

    fn route<'a>(
        &'a self,
        site: &'a Site,
        head: &'a Parts,
        _: &mut Body,
    ) -> BoxFuture<'a, service::Result<Route>> {
        Box::pin(async {
            match routing::destination(&self.shared, site, head).await? {
                Some(destination) => self.shared.service.route(destination).await,
                None => Ok(Route::Here),
            }
        })
    }

    fn refuse(&self, error: service::Error) -> Response {
        ApiError::from(error).into_response()
    }
}

/// Not 404, which the SDKs take to mean that a sandbox or a file is gone.
async fn unknown(method: Method, uri: Uri) -> ApiError {
    let route = format!("{method} {:.200}", uri.path());
    ApiError(StatusCode::NOT_IMPLEMENTED, error::unsupported(&route).message)
}
