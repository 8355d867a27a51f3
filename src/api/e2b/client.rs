//! A caller whose credentials have been checked, and the calls that are made for them.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::error::{ApiError, Result};
use super::{Shared, body};
use crate::api::Site;
use crate::service::{self, Bearer, Call, Error, NoticeReader, Reply, Service};

pub const API_KEY: &str = "x-api-key";

/// As an extractor, it admits those who send a token as their API key.
#[derive(Clone)]
pub struct Client {
    pub bearer: Bearer,
    pub site: Site,
    service: Arc<Service>,
    /// The request counts against its token's allowance until the last copy is dropped.
    _allowance: Arc<OwnedSemaphorePermit>,
}

impl Client {
    pub fn new(shared: &Shared, site: Site, bearer: Bearer) -> Result<Self> {
        let _allowance = Arc::new(reserve(&site, &bearer, 1)?);
        Ok(Self { bearer, site, service: shared.service.clone(), _allowance })
    }

    /// For a request that holds a thread, or much memory.
    pub fn reserve(&self, allowance: u32) -> Result<OwnedSemaphorePermit> {
        reserve(&self.site, &self.bearer, allowance)
    }

    /// The SDKs have no place for notices, so these stay pending.
    pub async fn call<T, F>(
        &self,
        action: &'static str,
        work: impl FnOnce(Call) -> F + Send + 'static,
    ) -> service::Result<T>
    where
        T: Send + 'static,
        F: Future<Output = service::Result<T>> + Send,
    {
        Ok(self.call_as(NoticeReader::Unconfirmed, action, work).await?.value)
    }

    /// The call has a task of its own, in which it can clean up after a caller who has hung up.
    pub async fn call_as<T, F>(
        &self,
        reader: NoticeReader,
        action: &'static str,
        work: impl FnOnce(Call) -> F + Send + 'static,
    ) -> service::Result<Reply<T>>
    where
        T: Send + 'static,
        F: Future<Output = service::Result<T>> + Send,
    {
        let (client, cancel) = (self.clone(), CancellationToken::new());
        let if_abandoned = cancel.clone().drop_guard();
        let caller = self.bearer.caller(reader, cancel);
        let task = tokio::spawn(async move { client.service.call(caller, action, work).await });
        let reply = task.await.map_err(Error::internal)?;
        if_abandoned.disarm();
        reply
    }
}

impl FromRequestParts<Arc<Shared>> for Client {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, shared: &Arc<Shared>) -> Result<Self> {
        let key = body::text(&head.headers, API_KEY).unwrap_or_default();
        let bearer = shared.service.authenticate(key.trim()).await.ok_or_else(|| {
            unauthorized("this server has no such API key; `cryobox e2b env` prints one")
        })?;
        Self::new(shared, site_of(head)?, bearer)
    }
}

pub fn site_of(head: &Parts) -> Result<Site> {
    let site = head.extensions.get().cloned();
    Ok(site.ok_or_else(|| Error::internal("the request has no site"))?)
}

pub fn unauthorized(message: &str) -> ApiError {
    ApiError(StatusCode::UNAUTHORIZED, message.into())
}

fn reserve(site: &Site, bearer: &Bearer, allowance: u32) -> Result<OwnedSemaphorePermit> {
    let too_many = |error: Error| ApiError(StatusCode::TOO_MANY_REQUESTS, error.message);
    site.reserve(bearer, allowance).map_err(too_many)
}
