//! Previews: requests to `PORT-ID.DOMAIN`, which go to that port of that sandbox.

mod credentials;
mod proxy;

use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::HttpState;
use super::guard::{HttpError, text};
use super::names::Host;
use crate::service::{self, Code, Destination, PreviewRefusal, Route};

/// Where a request is going.
struct Target<'a> {
    id: String,
    port: u16,
    host: &'a Host,
    /// The preview's own origin. None if headers have named it, on the API's host.
    origin: Option<String>,
}

/// A sandbox whose host is lost is taken over only for a caller who may see it.
pub async fn route(
    state: &HttpState,
    host: &Host,
    (id, port): (String, u16),
    head: &Parts,
) -> service::Result<Route> {
    let service = &state.service;
    let record = match service.route(Destination::Unverified(id.clone())).await? {
        Route::Unclaimed(record) => record,
        route => return Ok(route),
    };
    let target = Target::new(state, host, (id, port));
    let (credentials, _) = credentials::take(state, &target, &mut head.clone()).await;
    match service.check_credentials(&record, port, credentials).await {
        Some(_) => service.route(Destination::Sandbox(record.owner.parse()?, record.id)).await,
        None => Ok(Route::Here),
    }
}

pub async fn answer(
    state: &HttpState,
    host: &Host,
    target: (String, u16),
    request: Request,
) -> Response {
    let target = Target::new(state, host, target);
    let mut response =
        try_answer(state, &target, request).await.unwrap_or_else(|it| target.refuse(it));
    if target.origin.is_none() {
        // No browser or cache may take this for a page of the API's.
        let headers = response.headers_mut();
        headers.append(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.remove(header::SET_COOKIE);
    }
    response
}

async fn try_answer(
    state: &HttpState,
    target: &Target<'_>,
    request: Request,
) -> Result<Response, PreviewRefusal> {
    let (mut head, body) = request.into_parts();
    if head.method == Method::CONNECT {
        return Err(PreviewRefusal::Failed(
            Code::InvalidArgument.because("a preview takes no CONNECT"),
        ));
    }
    let (credentials, link) = credentials::take(state, target, &mut head).await;
    let preview = state.service.admit_to_preview(&target.id, target.port, credentials).await?;
    if let Some((pass, origin)) = link.zip(target.origin.as_ref())
        && preview.pass.as_ref() == Some(&pass)
        && is_page_load(&head)
    {
        let headers = [
            (header::LOCATION, format!("{origin}{}", head.uri)),
            (header::SET_COOKIE, credentials::cookie(target, &pass)),
            (header::CACHE_CONTROL, "no-store".into()),
        ];
        return Ok((StatusCode::SEE_OTHER, headers).into_response());
    }
    let request_host = preview.request_host();
    let connection = state.service.open_preview(preview).await?;
    let forwarded =
        proxy::forward(connection, target, request_host, Request::from_parts(head, body));
    Ok(forwarded.await.unwrap_or_else(|error| {
        let message = format!("The server in the sandbox gave no HTTP response: {error}");
        target.error(StatusCode::BAD_GATEWAY, &message)
    }))
}

/// Any other client may keep no cookies, and so gets its answer at once.
fn is_page_load(head: &Parts) -> bool {
    let accepted = text(&head.headers, header::ACCEPT).unwrap_or_default();
    head.method == Method::GET && accepted.contains("text/html")
}

impl<'a> Target<'a> {
    fn new(state: &HttpState, host: &'a Host, (id, port): (String, u16)) -> Self {
        Self { id, port, host, origin: host.target.is_some().then(|| state.names.origin(host)) }
    }
    /// E2B's SDKs know the statuses, and the words for a missing sandbox and a closed port.
    fn refuse(&self, refusal: PreviewRefusal) -> Response {
        match refusal {
            PreviewRefusal::Denied => self.error(
                StatusCode::FORBIDDEN,
                "A preview needs its sandbox's token in the header e2b-traffic-access-token, its \
                 owner's in Authorization, or a link from exposePort that is still valid",
            ),
            PreviewRefusal::NoSandbox => {
                self.error(StatusCode::BAD_GATEWAY, "The sandbox was not found")
            }
            PreviewRefusal::PortClosed => {
                self.error(StatusCode::BAD_GATEWAY, "The sandbox is running but port is not open")
            }
            PreviewRefusal::Failed(error) => {
                let HttpError(status, error) = error.into();
                self.error(status, &error.to_string())
            }
        }
    }

    fn error(&self, status: StatusCode, message: &str) -> Response {
        let (id, port, code) = (&self.id, self.port, status.as_u16());
        let body = json!({"sandboxId": id, "message": message, "port": port, "code": code});
        let headers =
            [(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, "no-store")];
        (status, headers, format!("{body}\n")).into_response()
    }
}
