//! A client of one repository of an OCI registry.
//!
//! The daemon pulls for callers too, so every request goes through an [`Http`] that can apply the
//! network policy, and no answer is read without a bound.

mod pull;
mod push;

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::BoxFuture;
use oci_spec::distribution::Reference;
use parking_lot::Mutex;
use reqwest::header::{AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Method, Request, Response, StatusCode};
use serde::Deserialize;
use url::Url;

use crate::layers::MAX_TEXT_BYTES;

pub use pull::digest_of;

const RETRY_DELAYS_MS: [u64; 4] = [200, 1000, 3000, 8000];

/// Sends a request, and follows redirects.
pub trait Http: Send + Sync {
    fn send(&self, request: Request) -> BoxFuture<'_, Result<Response>>;
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// Another try may succeed.
    #[error("{0}; check the registry's name and the network, and try again")]
    Passing(String),
    #[error("{0}; log in with `docker login` or --username for a higher limit, or try again later")]
    RateLimited(String),
    #[error(
        "{0}; check the name and the tag, and if the image is private log in or pass --username"
    )]
    Refused(String),
    /// By the network policy.
    #[error("{0}")]
    Denied(String),
    #[error(transparent)]
    Image(#[from] super::Error),
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl Failure {
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Passing(_) | Self::RateLimited(_))
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        Self::Passing(format!("{:#}", anyhow::Error::from(error.without_url())))
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Image(error.into())
    }
}

pub struct Repository {
    http: Box<dyn Http>,
    image: Reference,
    /// Ends in `/v2/NAME/`.
    base: Url,
    /// A user and a password.
    login: Option<(String, String)>,
    authorization: Mutex<Option<HeaderValue>>,
    actions: &'static str,
}

pub fn parse(reference: &str) -> super::Result<Reference> {
    reference.parse().map_err(|error| {
        super::Error::Invalid(format!(
            "{:?} names no image ({error}); write [REGISTRY/]NAME[:TAG], in lower case",
            format!("{reference:.300}")
        ))
    })
}

impl Repository {
    /// A registry on loopback is always reached without TLS.
    pub fn new(
        http: impl Http + 'static,
        image: Reference,
        login: Option<(String, String)>,
        plain_http: bool,
    ) -> Result<Self> {
        let host = image.resolve_registry();
        let is_local = ["localhost", "127.0.0.1"].contains(&host.split(':').next().unwrap_or(host));
        let scheme = if is_local || plain_http { "http" } else { "https" };
        let base = Url::parse(&format!("{scheme}://{host}/v2/{}/", image.repository()));
        let base = base.map_err(|error| Failure::Refused(error.to_string()))?;
        let (http, authorization) = (Box::new(http), Mutex::default());
        Ok(Self { http, image, base, login, authorization, actions: "pull" })
    }

    fn request(&self, method: Method, path: &str) -> Result<Request> {
        Ok(Request::new(method, self.base.join(path).map_err(|_| unreadable())?))
    }

    /// Logs in whenever the registry asks, which it does again when a token has expired.
    async fn send(&self, request: impl Fn() -> Result<Request>) -> Result<Response> {
        let authorized = || {
            let mut request = request()?;
            // An upload may go to another host.
            let is_ours = request.url().origin() == self.base.origin();
            let authorization = self.authorization.lock().clone().filter(|_| is_ours);
            request.headers_mut().extend(authorization.map(|value| (AUTHORIZATION, value)));
            Ok::<_, Failure>(request)
        };
        let response = self.http.send(authorized()?).await?;
        // Nor is any other host told the login.
        let is_challenge = response.status() == StatusCode::UNAUTHORIZED
            && response.url().origin() == self.base.origin();
        let Some(challenge) = response.headers().get(WWW_AUTHENTICATE).filter(|_| is_challenge)
        else {
            return Ok(response);
        };
        let authorization = self.authorize(challenge.to_str().unwrap_or_default()).await?;
        *self.authorization.lock() = authorization;
        self.http.send(authorized()?).await
    }

    async fn authorize(&self, challenge: &str) -> Result<Option<HeaderValue>> {
        #[derive(Deserialize)]
        struct Granted {
            token: Option<String>,
            access_token: Option<String>,
        }
        let basic = self.login.as_ref().map(|(user, password)| {
            secret(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
        });
        let challenges = http_auth::parse_challenges(challenge).unwrap_or_default();
        let Some(bearer) = challenges.iter().find(|it| it.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return basic.transpose();
        };
        let parameter = |wanted: &str| {
            let found = bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        let mut url =
            parameter("realm").and_then(|it| Url::parse(&it).ok()).ok_or_else(unreadable)?;
        if url.scheme() != "https" && url.scheme() != self.base.scheme() {
            return Err(Failure::Refused("the registry asks for a login without TLS".into()));
        }
        let scope = format!("repository:{}:{}", self.image.repository(), self.actions);
        url.query_pairs_mut().append_pair("scope", &scope);
        url.query_pairs_mut().extend_pairs(parameter("service").map(|it| ("service", it)));
        let mut request = Request::new(Method::GET, url);
        request.headers_mut().extend(basic.transpose()?.map(|value| (AUTHORIZATION, value)));
        let body = read(succeeded(self.http.send(request).await?).await?).await?;
        let Granted { token, access_token } =
            serde_json::from_slice(&body).map_err(|_| unreadable())?;
        token.or(access_token).map(|token| secret(format!("Bearer {token}"))).transpose()
    }
}

fn secret(text: String) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(text).map_err(|_| unreadable())?;
    value.set_sensitive(true);
    Ok(value)
}

async fn succeeded(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body: serde_json::Value =
        serde_json::from_slice(&read(response).await.unwrap_or_default()).unwrap_or_default();
    let said =
        body["errors"][0]["message"].as_str().map(|it| format!(" ({:?})", format!("{it:.300}")));
    let cause = format!("the registry answered {}{}", status.as_u16(), said.unwrap_or_default());
    Err(match status {
        StatusCode::TOO_MANY_REQUESTS => Failure::RateLimited(cause),
        // A mirror may not have all of a blob yet.
        StatusCode::RANGE_NOT_SATISFIABLE => Failure::Passing(cause),
        _ if status.is_server_error() => Failure::Passing(cause),
        _ => Failure::Refused(cause),
    })
}

async fn read(mut response: Response) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        if body.len() as u64 > MAX_TEXT_BYTES {
            return Err(super::layout::too_long().into());
        }
    }
    Ok(body)
}

async fn with_retries<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    for pause in RETRY_DELAYS_MS {
        match attempt().await {
            Err(failure) if failure.may_pass() => {
                tokio::time::sleep(Duration::from_millis(pause)).await
            }
            result => return result,
        }
    }
    attempt().await
}

fn unreadable() -> Failure {
    Failure::Refused("the registry's answer makes no sense".into())
}
