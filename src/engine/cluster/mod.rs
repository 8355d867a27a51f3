//! This host as one of several. Without a `[cluster]` table, none of this runs.
//!
//! A host keeps its own records as a single one does. The database says which of them count.
//!
//! | File | Job |
//! |---|---|
//! | `joining`, `heartbeat` | Coming in, and holding the lease |
//! | `hosts`, `placement` | What the others say of themselves, and choosing among them |
//! | `routing`, `requests` | Finding a sandbox's host, and asking things of a host |
//! | `creation`, `listing`, `killing` | The calls that span hosts |
//! | `records`, `uploads` | Keeping the database and the bucket up to date with each sandbox |
//! | `archives` | Writing and reading states, layers and programs |
//! | `takeover`, `drain` | Taking sandboxes in, and giving them up |
//! | `replica`, `images`, `snapshots`, `volumes` | This host's copy of the catalog, and its kinds |
//! | `cache`, `upkeep` | Removing what is no longer needed, here and in the cluster |

mod archives;
mod cache;
mod creation;
mod drain;
mod events;
mod heartbeat;
mod hosts;
mod images;
mod joining;
mod killing;
mod listing;
mod placement;
mod records;
mod replica;
mod requests;
mod routing;
mod snapshots;
mod takeover;
mod upkeep;
mod uploads;
mod volumes;

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, OnceCell, mpsc};

use super::sandbox::registry::stopping;
use super::{Code, Engine, Error, Result};
use crate::cluster::{Cluster, Outage, Stream};
use crate::util::locks::Locks;

pub use drain::DrainReport;
pub use hosts::{HostInfo, HostState, OwnerUsage};
pub use records::Standing;
pub use routing::{Destination, Route};

pub struct Member {
    cluster: Cluster,
    engine: OnceLock<Weak<Engine>>,
    name: String,
    view: RwLock<hosts::View>,
    replica: replica::Replica,
    routes: routing::Routes,
    outbox: uploads::Outbox,
    /// By a sandbox's id. Held while it comes, goes or is killed.
    moves: Locks,
    /// By an archive's name. Held while it is sent or fetched.
    transfers: Locks,
    /// The sandboxes here that the database no longer gives to this host.
    lost: Mutex<HashMap<String, Standing>>,
    /// By digest, when each was last asked for.
    image_uses: Mutex<HashMap<String, tokio::time::Instant>>,
    samplers: Mutex<HashMap<super::Owner, super::Sampler>>,
    /// One at a time of the queries that anybody can cause, with no token.
    strangers: tokio::sync::Semaphore,
    /// The same for those that read every sandbox's row, which must not hold up the others.
    scans: tokio::sync::Semaphore,
    has_unshared: Notify,
    relayed: (mpsc::UnboundedSender<Stream>, tokio::sync::Mutex<mpsc::UnboundedReceiver<Stream>>),
    is_draining: AtomicBool,
    has_moved_out: OnceCell<()>,
    heartbeat: OnceLock<tokio::task::JoinHandle<()>>,
}

impl Deref for Member {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Member {
    pub(super) fn new(cluster: Cluster) -> Arc<Self> {
        let (sender, receiver) = mpsc::unbounded_channel();
        Arc::new(Self {
            name: cluster.settings.name(),
            cluster,
            engine: OnceLock::new(),
            view: RwLock::default(),
            replica: Default::default(),
            routes: Default::default(),
            outbox: Default::default(),
            moves: Locks::default(),
            transfers: Locks::default(),
            lost: Mutex::default(),
            image_uses: Mutex::default(),
            samplers: Mutex::default(),
            strangers: tokio::sync::Semaphore::new(1),
            scans: tokio::sync::Semaphore::new(1),
            has_unshared: Notify::new(),
            relayed: (sender, receiver.into()),
            is_draining: false.into(),
            has_moved_out: OnceCell::new(),
            heartbeat: OnceLock::new(),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Without it, the host does not know which sandboxes and tokens still count.
    pub fn check_lease(&self) -> Result<()> {
        self.lease.is_held().then_some(()).ok_or_else(|| self.without_lease())
    }

    pub(super) fn without_lease(&self) -> Error {
        retry(format_args!(
            "the host {} cannot reach the cluster's database, and has paused its sandboxes",
            self.name
        ))
    }

    /// This host has an image or a snapshot that the cluster lacks.
    pub(super) fn note_unshared(&self) {
        self.has_unshared.notify_one();
    }

    fn engine(&self) -> Result<Arc<Engine>> {
        self.engine.get().and_then(Weak::upgrade).ok_or_else(stopping)
    }
}

impl Engine {
    pub fn cluster(&self) -> Option<&Arc<Member>> {
        self.storage.cluster.as_ref()
    }
}

/// For a call that has changed nothing.
fn retry(cause: impl std::fmt::Display) -> Error {
    Code::Unavailable.because(format!("{cause}{}", super::error::SAFE_TO_RETRY))
}

/// For a write that nothing undoes if the database has taken it after all.
fn unconfirmed(outage: Outage) -> Error {
    match outage.may_have_run {
        true => Error::from(outage).halfway("the change may have been made, so check first"),
        false => outage.into(),
    }
}

pub(super) fn moving(id: &str) -> Error {
    Error { is_move: true, ..retry(format_args!("sandbox {id} is moving to another host")) }
}

impl From<Outage> for Error {
    fn from(outage: Outage) -> Self {
        retry(outage)
    }
}

/// For work that must not be dropped halfway when its caller goes.
async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.map_err(Error::internal)?
}

/// Logs the first of a run of failures.
#[derive(Default)]
struct Failures(bool);

impl Failures {
    fn note(&mut self, what: &str, result: &Result<()>) {
        if let (false, Err(error)) = (std::mem::replace(&mut self.0, result.is_err()), result) {
            tracing::warn!("cannot {what} for now: {}", error.message);
        }
    }
}
