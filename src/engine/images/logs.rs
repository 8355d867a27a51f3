//! The logs of each owner's latest builds. One in progress is in memory, and then it gets a file.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::engine::events::{Event, EventType, Events};
use crate::engine::{HostDisk, MIN_FREE_MB, Owner};

const MAX_BUILDS: usize = 20;
/// From the log's end.
const LOG_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BuildStatus {
    Running,
    Ok,
    Failed,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct BuildLog {
    /// When it began, in microseconds since 1970.
    pub id: i64,
    pub image: String,
    pub status: BuildStatus,
    pub duration_ms: u64,
    pub error: Option<String>,
    pub log: String,
}

pub struct BuildLogs {
    folder: PathBuf,
    events: Arc<Events>,
    disk: HostDisk,
    running: Mutex<Vec<Arc<Running>>>,
}

struct Running {
    owner: Owner,
    image: String,
    began: Timestamp,
    log: Mutex<VecDeque<u8>>,
}

impl Running {
    fn describe(&self, status: BuildStatus, error: Option<String>) -> BuildLog {
        let log = String::from_utf8_lossy(self.log.lock().make_contiguous()).into();
        let duration_ms = self.began.duration_until(Timestamp::now()).as_millis().max(0) as u64;
        let (id, image) = (self.began.as_microsecond(), self.image.clone());
        BuildLog { id, image, status, duration_ms, error, log }
    }
}

/// A build in progress. It leaves the list when this is dropped.
pub struct Recording<'a>(&'a BuildLogs, Arc<Running>);

impl BuildLogs {
    pub(in crate::engine) fn new(folder: PathBuf, events: Arc<Events>, disk: HostDisk) -> Self {
        Self { folder, events, disk, running: Mutex::default() }
    }

    pub(super) fn begin(&self, owner: &Owner, image: &str) -> Recording<'_> {
        let (began, log) = (Timestamp::now(), Mutex::default());
        let running = Arc::new(Running { owner: owner.clone(), image: image.into(), began, log });
        self.running.lock().push(running.clone());
        self.events.publish(owner, || Event::new(EventType::Image, "build", image));
        Recording(self, running)
    }

    /// The newest first. Blocks.
    pub fn list(&self, owner: &Owner) -> Vec<BuildLog> {
        let running = self.running.lock().clone().into_iter().filter(|it| it.owner == *owner);
        let read = |path: PathBuf| serde_json::from_slice(&fs::read(path).ok()?).ok();
        let mut all: Vec<BuildLog> = self.files(owner).into_iter().filter_map(read).collect();
        all.extend(running.map(|it| it.describe(BuildStatus::Running, None)));
        all.sort_by_key(|it| -it.id);
        all.dedup_by_key(|it| it.id);
        all
    }

    pub(super) fn remove_all_of(&self, owner: &Owner) {
        self.running.lock().retain(|it| it.owner != *owner);
        let _ = fs::remove_dir_all(self.folder_of(owner));
    }

    fn store(&self, owner: &Owner, build: &BuildLog) -> anyhow::Result<()> {
        anyhow::ensure!(self.disk.free_mb()? >= MIN_FREE_MB, "the disk is full");
        let folder = self.folder_of(owner);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        fs::write(folder.join(format!("{}.json", build.id)), serde_json::to_vec(build)?)?;
        Ok(self.files(owner).iter().rev().skip(MAX_BUILDS).try_for_each(fs::remove_file)?)
    }

    /// The oldest first.
    fn files(&self, owner: &Owner) -> Vec<PathBuf> {
        let files = fs::read_dir(self.folder_of(owner)).into_iter().flatten().flatten();
        let mut paths: Vec<_> = files.map(|file| file.path()).collect();
        paths.sort();
        paths
    }

    fn folder_of(&self, owner: &Owner) -> PathBuf {
        self.folder.join(owner.to_string())
    }
}

impl Recording<'_> {
    pub fn write(&self, bytes: &[u8]) {
        let mut log = self.1.log.lock();
        log.extend(&bytes[bytes.len().saturating_sub(LOG_BYTES)..]);
        let excess = log.len().saturating_sub(LOG_BYTES);
        log.drain(..excess);
    }

    /// Blocks.
    pub fn end(&self, error: Option<&str>) {
        let Self(logs, running) = self;
        let status = if error.is_some() { BuildStatus::Failed } else { BuildStatus::Ok };
        let build = running.describe(status, error.map(|it| format!("{it:.2000}")));
        // Otherwise its owner has been removed meanwhile.
        let is_listed = logs.running.lock().iter().any(|it| Arc::ptr_eq(it, running));
        if is_listed && let Err(error) = logs.store(&running.owner, &build) {
            tracing::warn!("cannot keep the log of a build: {error:#}");
        }
        if let Some(detail) = build.error {
            let event = || Event { detail, ..Event::new(EventType::Image, "fail", &build.image) };
            logs.events.publish(&running.owner, event);
        }
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        self.0.running.lock().retain(|it| !Arc::ptr_eq(it, &self.1));
    }
}
