//! The console: a page that shows an owner what their sandboxes do, and lets them step in.
//!
//! | File | Job |
//! |---|---|
//! | `page/` | The page's own files, which are built into the program |
//! | `client` | Signing in, and checking each request |
//! | `routing` | Which host of a cluster a request is for |
//! | `live`, `views` | The one stream that keeps a screen up to date, and what each screen shows |
//! | `actions` | What the buttons do |
//! | `files` | Uploads and downloads |
//! | `terminal`, `screen` | A shell, and the emulator that draws it |
//!
//! Only the page uses these routes, so they may change in any release.

mod actions;
mod client;
mod files;
mod live;
mod routing;
mod screen;
mod terminal;
mod views;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use futures_util::future::BoxFuture;
use hyper::service::Service as _;
use hyper_util::service::TowerToHyperService;
use include_dir::{Dir, include_dir};

use super::{HttpApi, Site};
use crate::service::{self, Code, Route, Service};
use crate::util::tickets::Tickets;
use client::Refusal;

static PAGE: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/api/console/page");

const DOWNLOAD_WAIT: Duration = Duration::from_secs(60);

/// With Trusted Types, no string can become markup or a script even by a slip of the page's.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", POLICY),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub struct Console {
    routes: Router,
    service: Arc<Service>,
}

/// What all requests share.
struct Shared {
    service: Arc<Service>,
    downloads: Tickets<files::Download>,
    terminals: terminal::Terminals,
}

impl Console {
    pub fn new(service: Arc<Service>) -> Self {
        let (downloads, terminals) = (Tickets::new(DOWNLOAD_WAIT), Default::default());
        let routes = Router::new()
            .route("/", get(Redirect::temporary("console/")))
            .route("/console", get(Redirect::temporary("console/")))
            .route("/console/", get(|| file(Path("index.html".into()))))
            .route("/console/{*name}", get(file))
            .route("/console/api/sign-in", post(client::sign_in))
            .route("/console/api/live", post(live::stream))
            .route("/console/api/action", post(actions::act))
            .route("/console/api/upload", post(files::upload))
            .route("/console/api/download", post(files::prepare_download))
            .route("/console/api/download/{code}", get(files::download))
            .route("/console/api/terminal", post(terminal::open))
            .route("/console/api/terminal/{id}", post(terminal::control));
        let shared = Shared { service: service.clone(), downloads, terminals };
        Self { routes: routes.with_state(Arc::new(shared)), service }
    }
}

impl HttpApi for Console {
    fn claims(&self, site: &Site, head: &Parts) -> bool {
        let accepted = head.headers.get(header::ACCEPT).and_then(|it| it.to_str().ok());
        let is_ours = match head.uri.path() {
            "/" => accepted.is_some_and(|it| it.starts_with("text/html")),
            path => path.split('/').nth(1) == Some("console"),
        };
        is_ours && site.target.is_none()
    }

    fn answer(self: Arc<Self>, site: Site, mut request: Request) -> BoxFuture<'static, Response> {
        request.extensions_mut().insert(site);
        let answer = TowerToHyperService::new(self.routes.clone()).call(request);
        Box::pin(async move { secured(answer.await.unwrap_or_else(|never| match never {})) })
    }

    fn route<'a>(
        &'a self,
        _: &Site,
        head: &'a Parts,
        body: &'a mut Body,
    ) -> BoxFuture<'a, service::Result<Route>> {
        Box::pin(routing::route(&self.service, head, body))
    }

    fn refuse(&self, error: service::Error) -> Response {
        secured(Refusal::from(error).into_response())
    }
}

fn secured(mut response: Response) -> Response {
    for (name, value) in HEADERS {
        response
            .headers_mut()
            .append(HeaderName::from_static(name), HeaderValue::from_static(value));
    }
    response
}

async fn file(Path(name): Path<String>) -> Result<Response, Refusal> {
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let missing = || Code::NotFound.because("the console has no such file; open /console/");
    let file = PAGE.get_file(&name).ok_or_else(missing)?;
    Ok(([(header::CONTENT_TYPE, kind)], file.contents()).into_response())
}
