//! Passes a guest's plain HTTP on to the proxy.
//!
//! The proxy goes wherever a request's URL says, so the gateway writes that URL itself, and takes
//! one request on each connection.

use std::io;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode, client, server};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::{HTTP_PORT, Proxy, refusal};
use crate::network::gateway::{ConnectionGuard, Route};
use crate::network::rule::normal_name;

impl Proxy {
    /// Succeeds if the answer was passed on whole.
    pub async fn forward(
        &self,
        (guest, to_proxy): (&mut TcpStream, TcpStream),
        route: &Route,
        guard: &ConnectionGuard,
    ) -> hyper::Result<()> {
        let to_proxy = &Mutex::new(Some(to_proxy));
        let service = service_fn(|request| async move {
            drop(guard.gateway.outbound.begin());
            let answer = async {
                let stream = to_proxy.lock().take().ok_or(io::ErrorKind::NotConnected)?;
                self.send(self.rewrite(request, route, guard).await?, stream).await
            };
            answer.await.inspect_err(|error| route.note_failure(&guard.gateway, error))
        });
        let mut builder = server::conn::http1::Builder::new();
        builder.keep_alive(false).half_close(true).preserve_header_case(true);
        builder.auto_date_header(false).serve_connection(TokioIo::new(guest), service).await
    }

    async fn rewrite(
        &self,
        mut request: Request<Incoming>,
        route: &Route,
        guard: &ConnectionGuard,
    ) -> io::Result<Request<Incoming>> {
        // The answer to a TRACE would show the proxy's login.
        if ["CONNECT", "TRACE"].contains(&&*request.method().as_str().to_uppercase()) {
            return Err(io::Error::other("the operator's proxy is given no CONNECT or TRACE"));
        }
        let claimed = request.headers().get(header::HOST).map(HeaderValue::as_bytes);
        let claimed = String::from_utf8_lossy(claimed.unwrap_or_default()).into_owned();
        let host =
            host_for(claimed.trim_end_matches(&format!(":{HTTP_PORT}")), route, guard).await?;
        let path = request.uri().path_and_query().map(|it| it.as_str());
        let path = path.filter(|it| it.starts_with('/')).unwrap_or("/");
        *request.uri_mut() = format!("http://{host}{path}").parse().map_err(io::Error::other)?;

        let headers = request.headers_mut();
        headers.insert(header::HOST, host.parse().map_err(io::Error::other)?);
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        for name in [header::MAX_FORWARDS, header::PROXY_AUTHORIZATION, header::UPGRADE] {
            headers.remove(name);
        }
        headers.extend(self.login.clone().map(|login| (header::PROXY_AUTHORIZATION, login)));
        Ok(request)
    }

    async fn send(
        &self,
        request: Request<Incoming>,
        stream: TcpStream,
    ) -> io::Result<Response<Body>> {
        let mut builder = client::conn::http1::Builder::new();
        let opening = builder.preserve_header_case(true).handshake(TokioIo::new(stream));
        let (mut sender, connection) = opening.await.map_err(io::Error::other)?;
        // It ends when the answer has been read or dropped.
        tokio::spawn(connection);
        let answer = sender.send_request(request).await.map_err(io::Error::other)?;
        let (status, kind) = (answer.status(), answer.headers().get(header::CONTENT_TYPE));
        let is_html = kind.is_some_and(|it| it.as_bytes().starts_with(b"text/html"));
        match status {
            StatusCode::PROXY_AUTHENTICATION_REQUIRED => Err(refusal(status.as_u16())),
            // A proxy's own error page can quote the request, with the login.
            _ if status.as_u16() >= 400 && is_html && self.login.is_some() => {
                Response::builder().status(status).body(Body::empty()).map_err(io::Error::other)
            }
            _ => Ok(answer.map(Body::new)),
        }
    }
}

/// The host that a request names, if the policy allows it and it is where the guest has connected.
async fn host_for(claimed: &str, route: &Route, guard: &ConnectionGuard) -> io::Result<String> {
    if claimed.is_empty() {
        return Ok(route.host());
    }
    if !guard.check_claim(vec![claimed.into()]) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let name = normal_name(claimed).unwrap_or_default();
    let is_there = name == route.host()
        || !name.is_empty()
            && guard.gateway.resolve(&name).await.is_ok_and(|it| it.contains(&route.to.ip()));
    match is_there {
        true => Ok(name),
        false => {
            Err(io::Error::other("behind the operator's proxy, Host must lead to that address"))
        }
    }
}
