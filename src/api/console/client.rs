//! Signing in, and checking each request.
//!
//! The session key travels in a header, and never in a cookie. A browser would send a cookie to
//! every port of the host, so to a sandbox's exposed ports too, and add it to forged requests.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::Shared;
use crate::api::stream::{self, Sender};
use crate::api::{Site, Wording, with_idle_timeout};
use crate::service::{Bearer, Call, Code, Error, NoticeReader, Result, Service};
use crate::util::json_limits;

const MAX_BODY_BYTES: usize = 256 << 10;
/// The page takes a longer silence for a lost connection.
const KEEPALIVE: Duration = Duration::from_secs(4);

pub struct Refusal(StatusCode, Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(crate::api::status_of(error.code), error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(worded(self.1))).into_response()
    }
}

fn worded(error: Error) -> Value {
    json!({"error": Wording::Console.error(error)})
}

pub struct Json<T>(pub T);

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "application/json")], json!(self.0).to_string()).into_response()
    }
}

impl<T: DeserializeOwned> FromRequest<Arc<Shared>> for Json<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &Arc<Shared>) -> Result<Self, Refusal> {
        let bytes = read_body(request.into_body()).await?;
        Ok(Self(serde_json::from_slice(&bytes).map_err(unreadable)?))
    }
}

pub async fn read_body(body: Body) -> Result<Vec<u8>> {
    let (mut parts, mut bytes) = (with_idle_timeout(body), Vec::new());
    while let Some(part) = parts.next().await {
        bytes.extend(part.map_err(unreadable)?);
        if bytes.len() > MAX_BODY_BYTES {
            let most = format!("a request may hold {} KiB; send less", MAX_BODY_BYTES >> 10);
            return Err(Code::LimitExceeded.because(most));
        }
    }
    json_limits::check(&bytes)?;
    Ok(bytes)
}

fn unreadable(cause: impl ToString) -> Error {
    let cause = cause.to_string();
    Code::InvalidArgument
        .because(format!("the request is unreadable ({cause:.300}); reload the page"))
}

/// Empty if there is none.
pub fn session_key(headers: &HeaderMap) -> &str {
    text(headers, "authorization").and_then(|it| it.strip_prefix("Bearer ")).unwrap_or_default()
}

/// A request that no page of another origin has sent. The listener itself lets in any port of
/// loopback, where sandboxes' exposed ports are.
pub struct OwnOrigin(pub Site);

impl FromRequestParts<Arc<Shared>> for OwnOrigin {
    type Rejection = Refusal;

    async fn from_request_parts(head: &mut Parts, _: &Arc<Shared>) -> Result<Self, Refusal> {
        let site = head.extensions.get::<Site>().ok_or_else(|| Error::internal("no site"))?;
        let origin_of = |url: &str| url::Url::parse(url).ok().map(|url| url.origin());
        let is_own = |origin: &str| {
            let authority = origin.split_once("://").map(|it| it.1);
            authority == text(&head.headers, "host") || origin_of(origin) == origin_of(&site.base)
        };
        let fetch_site = text(&head.headers, "sec-fetch-site");
        let is_own = match fetch_site {
            Some(site) => ["same-origin", "none"].contains(&site),
            None => text(&head.headers, "origin").is_none_or(is_own),
        };
        let foreign = || Code::Forbidden.because("only the console's own page may send this");
        Ok(is_own.then(|| Self(site.clone())).ok_or_else(foreign)?)
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Somebody who has signed in.
#[derive(Clone)]
pub struct Client {
    pub bearer: Bearer,
    pub site: Site,
    pub key: String,
    service: Arc<Service>,
    /// The request counts against its token's allowance until the last copy is dropped.
    _allowance: Arc<OwnedSemaphorePermit>,
}

impl FromRequestParts<Arc<Shared>> for Client {
    type Rejection = Refusal;

    async fn from_request_parts(head: &mut Parts, shared: &Arc<Shared>) -> Result<Self, Refusal> {
        let OwnOrigin(site) = OwnOrigin::from_request_parts(head, shared).await?;
        Self::new(shared, site, session_key(&head.headers).into()).await
    }
}

impl Client {
    pub async fn new(shared: &Shared, site: Site, key: String) -> Result<Self, Refusal> {
        let bearer = shared.service.authenticate_session(&key).await;
        let bearer = bearer.ok_or_else(|| Refusal(StatusCode::UNAUTHORIZED, signed_out()))?;
        let _allowance = Arc::new(site.reserve(&bearer, 1)?);
        Ok(Self { bearer, site, key, service: shared.service.clone(), _allowance })
    }

    /// A stream must end with the session that opened it.
    pub async fn check_session(&self) -> Result<()> {
        self.service.authenticate_session(&self.key).await.map(drop).ok_or_else(signed_out)
    }

    /// It goes on if the page is closed. A sandbox's notices stay for its agent.
    pub async fn call<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        action: &'static str,
        work: impl FnOnce(Call) -> F + Send + 'static,
    ) -> Result<T> {
        let client = self.clone();
        let caller = self.bearer.caller(NoticeReader::Unconfirmed, CancellationToken::new());
        let task = tokio::spawn(async move { client.service.call(caller, action, work).await });
        Ok(task.await.map_err(Error::internal)??.value)
    }

    /// Answers with the lines of JSON that `work` sends, and then with its error if it has one. The
    /// call is cancelled when the page hangs up.
    pub fn stream<F: Future<Output = Result<()>> + Send>(
        self,
        action: &'static str,
        work: impl FnOnce(Call, Frames) -> F + Send + 'static,
    ) -> Response {
        let (sender, body) = stream::open(Some((KEEPALIVE, "\n".into())));
        let frames = Frames(Arc::new(sender));
        tokio::spawn(async move {
            let (cancel, lent) = (CancellationToken::new(), frames.clone());
            let caller = self.bearer.caller(NoticeReader::Unconfirmed, cancel.clone());
            let call = self.service.call(caller, action, |call| work(call, lent));
            let mut call = std::pin::pin!(call);
            match frames.0.unless_gone(&mut call).await {
                Ok(Ok(_)) => {}
                Ok(Err(error)) => drop(frames.send(worded(error)).await),
                Err(_) => {
                    cancel.cancel();
                    let _ = call.await;
                }
            }
        });
        stream_response(body)
    }
}

fn stream_response(body: Body) -> Response {
    // The second keeps nginx from holding the stream back.
    ([("content-type", "application/x-ndjson"), ("x-accel-buffering", "no")], body).into_response()
}

#[derive(Clone)]
pub struct Frames(Arc<Sender>);

impl Frames {
    pub async fn send(&self, frame: Value) -> Result<()> {
        self.0.send(format!("{frame}\n")).await.map_err(|_| Error::cancelled())
    }
}

fn signed_out() -> Error {
    Code::Forbidden.because("you are signed out; run `cryobox console`, or sign in with a token")
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Credential {
    Code(String),
    Token(String),
}

pub async fn sign_in(
    State(shared): State<Arc<Shared>>,
    OwnOrigin(site): OwnOrigin,
    Json(credential): Json<Credential>,
) -> Result<Json<Value>, Refusal> {
    let key = match credential {
        Credential::Code(code) => shared.service.redeem_link(&code).ok_or(
            "this link has been used, or is over ten minutes old; run `cryobox console` for another",
        ),
        Credential::Token(secret) => {
            let bearer = shared.service.authenticate(secret.trim()).await;
            let unknown = "there is no such token; `cryobox token create` makes one";
            bearer.map(|bearer| bearer.new_session()).ok_or(unknown)
        }
    };
    let key = key.map_err(|it| Refusal(StatusCode::UNAUTHORIZED, Code::Forbidden.because(it)))?;
    let client = Client::new(&shared, site, key).await?;
    client.call("console.sign_in", async |_| Ok(())).await?;
    Ok(Json(json!({"key": client.key})))
}
