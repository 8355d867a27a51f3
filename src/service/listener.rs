//! What the other APIs know of the HTTP listener: where it is, and how to have it turned on.

use std::path::PathBuf;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::{Call, Code, Owner, Result, Service};

/// Where callers reach the listener.
#[derive(Clone, Serialize, Deserialize)]
pub struct HttpAddress {
    /// The API's URL, with no trailing slash.
    pub base: String,
    /// A sandbox's port is at `SCHEME://PORT-ID.DOMAIN`. The domain may end with a port.
    pub scheme: String,
    pub domain: String,
    /// The host's certificate authorities and the daemon's own, if that is in use.
    pub ca_bundle: Option<PathBuf>,
}

/// What a user's program needs in order to act for them over HTTP.
#[derive(Serialize, Deserialize)]
pub struct HttpAccess {
    pub secret: String,
    pub address: HttpAddress,
    pub was_off: bool,
}

/// Is answered once the listener is on, or cannot be.
pub type TurnOn = oneshot::Sender<Result<()>>;

pub(super) struct Listener {
    address: Mutex<Option<HttpAddress>>,
    requests: mpsc::Sender<TurnOn>,
    pending: tokio::sync::Mutex<mpsc::Receiver<TurnOn>>,
}

impl Default for Listener {
    fn default() -> Self {
        let (requests, pending) = mpsc::channel(1);
        Self { address: Mutex::default(), requests, pending: pending.into() }
    }
}

impl Listener {
    pub fn address(&self) -> Option<HttpAddress> {
        self.address.lock().clone()
    }

    async fn turn_on(&self) -> Result<HttpAddress> {
        let stopping =
            || Code::Unavailable.because("the daemon is stopping; try again in a moment");
        let (request, answer) = oneshot::channel();
        self.requests.send(request).await.map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())??;
        self.address().ok_or_else(stopping)
    }
}

impl Service {
    /// The listener calls this once it is on.
    pub fn announce_http(&self, address: HttpAddress) {
        *self.listener.address.lock() = Some(address);
    }

    /// Waits until a user wants the listener to be on.
    pub async fn http_wanted(&self) -> Option<TurnOn> {
        self.listener.pending.lock().await.recv().await
    }
}

impl Call {
    /// Turns HTTP on if it is off, and gives the calling user their own token.
    pub async fn http_access(&self) -> Result<HttpAccess> {
        let (&Owner::Uid(uid), None) = (&self.owner, &self.bearer) else {
            return Err(
                Code::Forbidden.because("only a user of the daemon's host may ask for this")
            );
        };
        let was_off = self.service.listener.address().is_none();
        let address = self.service.listener.turn_on().await?;
        Ok(HttpAccess { secret: self.service.tokens.secret_of_user(uid).await?, address, was_off })
    }
}
