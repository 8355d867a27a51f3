//! Sandboxes: their lifecycle, jobs and files. Requests are typed, and nothing here knows of MCP.

mod admission;
mod channel;
mod create;
mod doctor;
mod downloads;
mod error;
mod files;
mod ids;
mod images;
mod lifecycle;
mod limits;
mod memory;
mod pictures;
mod registry;
mod runs;
mod sandbox;
mod task;
mod versions;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};
use tokio::sync::{Mutex, Semaphore};
use tokio_util::task::TaskTracker;

use crate::image::Images;
use crate::runtime::{self, Runtime};
use crate::store::{EndReason, Ending, Record, Store};
pub use create::NewSandbox;
pub use doctor::Check;
pub use downloads::Download;
use downloads::Downloads;
pub use error::{Code, Error, Result};
pub use files::{Upload, UploadKind};
pub use ids::Owner;
pub use images::ImageInfo;
pub use lifecycle::State;
pub use limits::Limits;
pub use registry::Filter;
use registry::Registry;
pub use runs::{Run, RunOptions};
use sandbox::Sandbox;
pub use sandbox::{Description, Lease, expires_at};

const PAGE_SIZE: usize = 50;
const TOMBSTONE_LIFETIME: SignedDuration = SignedDuration::from_hours(7 * 24);
const HOUSEKEEPING: Duration = Duration::from_secs(600);

pub struct Settings {
    pub runtime: runtime::Settings,
    pub downloads: PathBuf,
    pub default_image: Option<String>,
    pub limits: Limits,
}

pub struct Engine {
    store: Store,
    images: Images,
    runtime: Runtime,
    downloads: Downloads,
    registry: Registry,
    tasks: TaskTracker,
    /// More boots at once than this would only make each of them slower.
    boots: Semaphore,
    default_image: Option<String>,
    /// By the image's digest.
    known_versions: Mutex<HashMap<String, versions::Versions>>,
    limits: Limits,
}

pub struct Page {
    pub sandboxes: Vec<Description>,
    pub next_cursor: Option<String>,
}

impl Engine {
    /// Assumes that the last daemon crashed, and clears up after it. The records are read first:
    /// if they cannot be, nothing is touched.
    pub async fn open(settings: Settings) -> anyhow::Result<Arc<Self>> {
        let state = settings.runtime.state.clone();
        let store = Store::open(&state.join("records.db"))?;
        for mut record in store.live()? {
            let cause = "the daemon that ran it crashed, or the host restarted".into();
            record.ending =
                Some(Ending { at: Timestamp::now(), reason: EndReason::Crashed, cause });
            store.save(&record)?;
        }
        let engine = Arc::new(Self {
            store,
            runtime: Runtime::open(settings.runtime).await?,
            images: Images::open(state.join("images"))?,
            downloads: Downloads::open(settings.downloads, settings.limits.download_mb)?,
            registry: Registry::default(),
            tasks: TaskTracker::new(),
            boots: Semaphore::new(2 * host_cpus()),
            default_image: settings.default_image,
            known_versions: Mutex::default(),
            limits: settings.limits,
        });
        tokio::spawn(engine.clone().keep_house());
        Ok(engine)
    }

    /// Ends every sandbox, and returns when nothing of them is left.
    pub async fn close(&self) {
        for sandbox in self.registry.lock().close() {
            sandbox.start_ending(EndReason::Killed, "the daemon was stopped");
        }
        self.tasks.close();
        self.tasks.wait().await;
        self.runtime.close();
    }

    /// Wakes a sandbox for one call.
    pub async fn enter(&self, owner: &Owner, id_or_name: &str) -> Result<Lease> {
        self.find(owner, id_or_name)?.enter().await
    }

    /// Lists without waking anything. An ended sandbox is shown only if `id` asks for it.
    pub async fn list(
        &self,
        owner: &Owner,
        id: Option<&str>,
        mut filter: Filter,
        cursor: Option<&str>,
    ) -> Result<Page> {
        let mut found = match id {
            Some(id) if ids::is_sandbox(id) => {
                self.registry.lock().find(owner, id)?.into_iter().collect()
            }
            Some(name) if filter.name.get_or_insert(name.into()) != name => Vec::new(),
            _ => self.registry.lock().select(owner, &filter),
        };
        if let Some(cursor) = cursor.filter(|&cursor| cursor != "0") {
            if !ids::is_sandbox(cursor) {
                return Err(Code::InvalidArgument.because(
                    "the cursor is not one of ours; pass a next_cursor, or leave it out",
                ));
            }
            found.retain(|sandbox| *sandbox.id > *cursor);
        }
        let next_cursor = (found.len() > PAGE_SIZE).then(|| found[PAGE_SIZE - 1].id.clone());
        let described =
            join_all(found.iter().take(PAGE_SIZE).map(|sandbox| sandbox.describe())).await;
        let mut sandboxes: Vec<Description> = described.into_iter().flatten().collect();
        if let Some(id) = id.filter(|id| sandboxes.is_empty() && ids::is_sandbox(id)) {
            let ended = self.tombstone(owner, id)?;
            sandboxes.extend(ended.map(|record| Description {
                record,
                state: State::Ended,
                jobs: Vec::new(),
                usage: None,
            }));
        }
        sandboxes.retain(|sandbox| filter.matches(&sandbox.record));
        Ok(Page { sandboxes, next_cursor })
    }

    pub async fn kill(&self, owner: &Owner, id_or_name: &str) -> Result<Vec<String>> {
        Ok(kill_all(vec![self.find(owner, id_or_name)?]).await)
    }

    pub async fn kill_matching(&self, owner: &Owner, filter: &Filter) -> Vec<String> {
        let found = self.registry.lock().select(owner, filter);
        kill_all(found).await
    }

    fn find(&self, owner: &Owner, id_or_name: &str) -> Result<Arc<Sandbox>> {
        let found = self.registry.lock().find(owner, id_or_name)?;
        found.ok_or_else(|| match self.tombstone(owner, id_or_name) {
            Ok(Some(record)) => Error::ended(&record),
            Ok(None) => Code::NotFound.because(format!(
                "you have no sandbox with the id or name {:?}; see listSandboxes, or make one \
                 with createSandbox",
                &id_or_name[..id_or_name.floor_char_boundary(200)]
            )),
            Err(error) => error,
        })
    }

    fn tombstone(&self, owner: &Owner, id_or_name: &str) -> Result<Option<Record>> {
        Ok(self.store.tombstone(&owner.to_string(), id_or_name)?)
    }

    async fn keep_house(self: Arc<Self>) {
        loop {
            let engine = self.clone();
            let swept = blocking(move || {
                engine.downloads.remove_expired();
                Ok(engine.store.forget_ended_before(Timestamp::now() - TOMBSTONE_LIFETIME)?)
            });
            if let Err(error) = swept.await {
                tracing::warn!("cannot remove old tombstones: {error}");
            }
            self.collect_images().await;
            tokio::time::sleep(HOUSEKEEPING).await;
        }
    }
}

async fn kill_all(sandboxes: Vec<Arc<Sandbox>>) -> Vec<String> {
    for sandbox in &sandboxes {
        sandbox.start_ending(EndReason::Killed, "killSandbox was called");
    }
    join_all(sandboxes.iter().map(|sandbox| sandbox.gone())).await;
    sandboxes.iter().map(|sandbox| sandbox.id.clone()).collect()
}

fn host_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}
