//! What the hosts of a cluster have in common: a PostgreSQL database, a bucket, and connections to
//! one another. It knows nothing of what the records and archives hold.
//!
//! | File | Job |
//! |---|---|
//! | `settings`, `identity` | Which cluster this is, and which host |
//! | `key` | Encrypting what the database holds, and proving membership |
//! | `database`, `schema` | Connections, and the tables |
//! | `hosts`, `lease` | Which hosts are alive, and until when this one may run sandboxes |
//! | `directory` | Which host has each sandbox |
//! | `catalog` | Tokens, secrets, images, snapshots and volumes |
//! | `archives` | Checkpoints, layers and programs in the bucket |
//! | `peers`, `stream` | Streams between hosts |

pub mod archives;
pub mod catalog;
mod database;
pub mod directory;
pub mod hosts;
mod identity;
mod key;
mod lease;
mod peers;
mod schema;
mod settings;
mod stream;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;

use archives::Archives;
use catalog::Catalog;
use database::Database;
use directory::Directory;
use hosts::Hosts;
use identity::Identity;
use key::Key;

pub use identity::check_never_joined;
pub use lease::HostLease;
pub use peers::Peers;
pub use settings::Settings;
pub use stream::{Incoming, Outgoing, Stream};

const CONNECT_RETRY: Duration = Duration::from_secs(2);

/// The database or the bucket has not done what was asked, or has not said so.
#[derive(Debug, thiserror::Error)]
#[error("the cluster's {service} is not available ({cause})")]
pub struct Outage {
    service: &'static str,
    cause: String,
    /// A unique index has refused a row.
    is_duplicate: bool,
    /// An upload has counted on a pack or an archive that has been removed since. The next will not.
    pub is_stale: bool,
    /// The statement was sent, and its answer has not come.
    pub may_have_run: bool,
}

impl Outage {
    fn of_database(cause: impl Into<String>) -> Self {
        let (service, cause) = ("database", cause.into());
        Self { service, cause, is_duplicate: false, is_stale: false, may_have_run: false }
    }

    /// For a statement that has been given up on.
    pub fn of_silence() -> Self {
        Self { may_have_run: true, ..Self::of_database("it does not answer") }
    }

    fn of_bucket(cause: impl Into<String>) -> Self {
        Self { service: "bucket", ..Self::of_database(cause) }
    }
}

pub type Result<T, E = Outage> = std::result::Result<T, E>;

pub struct Cluster {
    pub settings: Settings,
    /// It lasts as long as the state folder.
    pub host_id: String,
    pub lease: HostLease,
    pub hosts: Hosts,
    pub directory: Directory,
    pub catalog: Catalog,
    pub archives: Archives,
    pub peers: Peers,
    identity: Mutex<Identity>,
    key: Arc<Key>,
}

impl Cluster {
    /// A host that has joined before waits for the database. Any other fails at once, since its
    /// settings are the likelier cause.
    pub async fn open(settings: Settings, state: &Path) -> anyhow::Result<Self> {
        let (database, saved) = (Database::new(&settings)?, Identity::load(state)?);
        let bucket = archives::Bucket::open(&settings.bucket)
            .with_context(|| format!("cannot use the bucket {}", settings.bucket))?;
        let mut has_warned = false;
        while let Err(error) = database.query("SELECT 1", &[]).await {
            anyhow::ensure!(saved.is_some(), "{error}; check cluster.database");
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("waiting, since {error}");
            }
            tokio::time::sleep(CONNECT_RETRY).await;
        }
        schema::migrate(&database).await?;
        let identity = Identity::establish(state, saved, &database, &bucket).await?;
        let (key, host_id) = (Arc::new(Key::parse(&identity.key)?), identity.host.clone());
        Ok(Self {
            lease: HostLease::new(settings.lease()),
            hosts: Hosts::new(&database, &host_id, key.clone(), settings.lease()),
            directory: Directory::new(&database, &host_id, key.clone()).await?,
            catalog: Catalog::new(&database, key.clone()),
            archives: Archives::new(&database, bucket),
            peers: Peers::bind(&settings, &host_id, &key).await?,
            settings,
            host_id,
            identity: identity.into(),
            key,
        })
    }

    /// Until then, what the host has stored is its own, and may clash with the cluster's.
    pub fn has_joined(&self) -> bool {
        self.identity.lock().has_joined
    }

    /// Blocks.
    pub fn note_joined(&self) -> anyhow::Result<()> {
        let mut identity = self.identity.lock();
        identity.has_joined = true;
        identity.save()
    }

    pub async fn check_bucket(&self) -> Result<()> {
        let (bucket, name) = (self.archives.bucket(), format!("checks/{}", self.host_id));
        bucket.put(&name, Vec::new()).await?;
        bucket.get(&name).await?;
        bucket.remove(&name).await
    }

    /// A key that every host of the cluster has, for one purpose.
    pub fn derive_key(&self, purpose: &str) -> [u8; 32] {
        self.key.derive(purpose)
    }
}
