//! What E2B serves from inside each sandbox, by its program envd and its code interpreter. Here the
//! daemon serves it, through the guest agent.

mod connect;
mod filesystem;
mod interpreter;
mod processes;
mod results;
mod transfers;
mod watchers;

use std::sync::Arc;

use axum::Router;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::routing::get;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::client::{self, Client, unauthorized};
use super::error::{ApiError, Result};
use super::lifecycle::require_running;
use super::{Routes, Shared, body};
use crate::api::{Site, Wording, stream};
use crate::service::{self, Bearer, Call, Code, Error, Lease, NoticeReader, Record, Reply, Scope};
use crate::wire::Remedy;

/// Envd's, and the code interpreter's.
pub const PORTS: [u16; 2] = [49983, 49999];

/// A caller who has shown a token for one sandbox.
#[derive(Clone)]
struct Visitor {
    client: Client,
    sandbox: String,
    /// Unless it is the sandbox's own.
    user: Option<String>,
}

pub fn routes() -> Routes {
    let parts = [
        processes::routes(),
        filesystem::routes(),
        watchers::routes(),
        transfers::routes(),
        interpreter::routes(),
    ];
    parts.into_iter().fold(Router::new().route("/health", get(health)), Router::merge)
}

pub fn is_for(site: &Site, uri: &Uri) -> bool {
    site.target.is_some() || uri.path() == "/files"
}

/// Whose token or signature a request has, and for which sandbox.
pub async fn addressee(
    shared: &Shared,
    site: &Site,
    head: &Parts,
) -> service::Result<Option<(Bearer, String)>> {
    if let Some(found) = transfers::signer(shared, site, head).await? {
        return Ok(Some(found));
    }
    let sandbox = site.target.clone().unwrap_or_default().0;
    Ok(token_holder(shared, &sandbox, head).await.map(|bearer| (bearer, sandbox)))
}

async fn token_holder(shared: &Shared, sandbox: &str, head: &Parts) -> Option<Bearer> {
    let holder = async |scope, header| {
        let token = body::text(&head.headers, header).unwrap_or_default();
        shared.service.authenticate_for(scope, sandbox, token).await
    };
    match holder(Scope::Access, "x-access-token").await {
        // The SDKs send no other token with these. They run none of the caller's code.
        None if head.uri.path().starts_with("/contexts") => {
            holder(Scope::Traffic, "e2b-traffic-access-token").await
        }
        bearer => bearer,
    }
}

/// It wakes nothing.
async fn health(visitor: Visitor) -> Result<StatusCode> {
    let work = async move |call: Call| require_running(&find(&call, &visitor.sandbox).await?);
    visitor.client.call("e2b.health", work).await.map_err(refusal)?;
    Ok(StatusCode::NO_CONTENT)
}

impl Visitor {
    /// Lends `work` the sandbox, as the user that the request names.
    async fn call<T, F>(
        &self,
        action: &'static str,
        work: impl FnOnce(Call, Lease) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = service::Result<T>> + Send,
    {
        Ok(self.call_as(NoticeReader::Unconfirmed, action, work).await?.value)
    }

    /// The same for a call about files. As on E2B, its user only decides who owns what it makes.
    async fn call_on_files<T, F>(
        &self,
        action: &'static str,
        work: impl FnOnce(Call, Lease) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = service::Result<T>> + Send,
    {
        self.call(action, |call, lease| work(call, lease.privileged())).await
    }

    /// The same for a call that has a stderr. Also returns what to write there first, if the
    /// sandbox has lost work that nobody has been told of.
    async fn run<T, F>(
        &self,
        action: &'static str,
        work: impl FnOnce(Call, Lease) -> F + Send + 'static,
    ) -> Result<(T, String)>
    where
        T: Send + 'static,
        F: Future<Output = service::Result<T>> + Send,
    {
        let Reply { value, notices } = self.call_as(NoticeReader::Tool, action, work).await?;
        let has_lost = notices.rollback.is_some() || notices.damaged_at.is_some();
        let notes = Wording::Commands.notes(notices.notes).into_iter().filter(|_| has_lost);
        Ok((value, notes.map(|note| format!("cryobox: {note}\n")).collect()))
    }

    async fn call_as<T, F>(
        &self,
        reader: NoticeReader,
        action: &'static str,
        work: impl FnOnce(Call, Lease) -> F + Send + 'static,
    ) -> Result<Reply<T>>
    where
        T: Send + 'static,
        F: Future<Output = service::Result<T>> + Send,
    {
        let (sandbox, user) = (self.sandbox.clone(), self.user.clone());
        let enter = async move |call: Call| {
            let record = find(&call, &sandbox).await?;
            if !record.expiry.resumes_by_itself {
                require_running(&record)?;
            }
            let lease = call.enter(&sandbox).await?.with_user(user)?;
            work(call, lease).await
        };
        self.client.call_as(reader, action, enter).await.map_err(refusal)
    }
}

impl FromRequestParts<Arc<Shared>> for Visitor {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, shared: &Arc<Shared>) -> Result<Self> {
        let site = client::site_of(head)?;
        let sandbox = site.target.clone().unwrap_or_default().0;
        let bearer = token_holder(shared, &sandbox, head).await;
        let bearer = bearer.ok_or_else(|| {
            unauthorized("send the access token that you were given for this sandbox")
        })?;
        Ok(Self {
            client: Client::new(shared, site, bearer)?,
            sandbox,
            user: user_of(&head.headers),
        })
    }
}

fn user_of(headers: &HeaderMap) -> Option<String> {
    let login = body::text(headers, "authorization")?.strip_prefix("Basic ")?;
    let login = String::from_utf8(BASE64_STANDARD.decode(login).ok()?).ok()?;
    login.split(':').next().filter(|name| !name.is_empty()).map(String::from)
}

/// Here `NotFound` is kept for what is missing inside a sandbox.
async fn find(call: &Call, sandbox: &str) -> service::Result<Record> {
    call.record(sandbox).await.map_err(|error| match error.code {
        Code::NotFound => Error { code: Code::Ended, ..error },
        _ => error,
    })
}

/// The SDKs tell a sandbox that has gone by these words and this status.
fn refusal(error: Error) -> ApiError {
    let (code, remedy, ApiError(status, message)) = (error.code, error.remedy, error.into());
    match code {
        Code::Ended => ApiError(
            StatusCode::BAD_GATEWAY,
            format!(
                "The sandbox was not found: the sandbox was killed or reached its end of life, or is paused ({message})"
            ),
        ),
        _ if remedy == Some(Remedy::DeleteFiles) => {
            ApiError(StatusCode::INSUFFICIENT_STORAGE, message)
        }
        _ => ApiError(status, message),
    }
}
