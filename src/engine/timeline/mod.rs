//! Each sandbox's timeline: what ran in it, what happened to it, and the hosts that it asked for.
//!
//! A call only adds to it in memory. That is written out every few seconds, after which memory
//! holds nothing but the live jobs. Reading a timeline never touches its sandbox.
//!
//! | File | Job |
//! |---|---|
//! | `entry`, `contents` | What a timeline holds, and its bounds |
//! | `folder` | Its files |
//! | `jobs` | Recording what calls learn of a job |
//! | `observer` | Asking the guest agent about a job that no call is reading |

mod contents;
mod entry;
mod folder;
mod jobs;
mod observer;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::events::{Event, EventType, Events, StreamItem};
use super::{Code, Engine, Error, HostDisk, MIN_FREE_MB, Owner, Result, blocking};
use crate::network::Denial;
use crate::store::Record;
use contents::{Contents, MAX_PICTURE_BYTES};
use entry::Contact;
use folder::Folder;
use jobs::LiveEntry;

pub use contents::History;
pub use entry::{Entry, JobEntry};
pub use jobs::LatestJob;

const WRITE_INTERVAL: Duration = Duration::from_secs(2);
const MAX_DETAIL_BYTES: usize = 1024;
const MAX_HOST_CHARS: usize = 300;

/// What all timelines share.
pub struct Timelines {
    folder: PathBuf,
    events: Arc<Events>,
    disk: HostDisk,
    unwritten: Mutex<Vec<Weak<Timeline>>>,
    last_id: AtomicU64,
}

pub struct Timeline {
    all: Arc<Timelines>,
    id: String,
    name: Option<String>,
    owner: Owner,
    /// An ephemeral sandbox has only events.
    is_kept: bool,
    state: Mutex<State>,
    /// Held while the folder is used, and taken before `state`.
    files: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// By the job's id.
    live: HashMap<String, LiveEntry>,
    /// The job that has ended last, since the daemon started.
    last_ended: Option<LatestJob>,
    unwritten: Contents,
    is_listed: bool,
    may_have_files: bool,
    /// The files may have live jobs that `live` lacks.
    has_stored_jobs: bool,
    /// The sandbox is about to be without an instance, and not because it has hibernated.
    has_crashed: bool,
    has_ended: bool,
}

impl Timelines {
    pub(super) fn new(folder: PathBuf, events: Arc<Events>, disk: HostDisk) -> Arc<Self> {
        Arc::new(Self { folder, events, disk, unwritten: Mutex::default(), last_id: 0.into() })
    }

    pub(super) fn of(self: &Arc<Self>, owner: &Owner, record: &Record, is_kept: bool) -> Timeline {
        let is_new = record.instance.is_none() && record.initial.is_some();
        let state = State { may_have_files: !is_new, has_stored_jobs: !is_new, ..State::default() };
        let (id, name, owner) = (record.id.clone(), record.name.clone(), owner.clone());
        let (state, files) = (state.into(), Mutex::default());
        Timeline { all: self.clone(), id, name, owner, is_kept, state, files }
    }

    /// Removes the timelines that have outlived their sandboxes, and then keeps writing.
    pub(super) async fn maintain(self: Arc<Self>, engine: Arc<Engine>) {
        let folder = self.folder.clone();
        let sweep = move || {
            for file in std::fs::read_dir(folder).into_iter().flatten().flatten() {
                if !engine.sandboxes.lock().has_id(&file.file_name().to_string_lossy()) {
                    let _ = Folder(file.path()).remove();
                }
            }
            Ok(())
        };
        let _ = blocking(sweep).await;
        loop {
            tokio::time::sleep(WRITE_INTERVAL).await;
            self.write().await;
        }
    }

    /// While the disk is nearly full, what is new stays in memory.
    pub(super) async fn write(self: &Arc<Self>) {
        if self.unwritten.lock().is_empty() {
            return;
        }
        let all = self.clone();
        let write = move || {
            if all.disk.free_mb()? >= MIN_FREE_MB {
                let listed = std::mem::take(&mut *all.unwritten.lock());
                listed.iter().filter_map(Weak::upgrade).for_each(|timeline| timeline.write());
            }
            Ok(())
        };
        let _ = blocking(write).await;
    }

    fn new_id(&self) -> u64 {
        let now = Timestamp::now().as_microsecond() as u64;
        self.last_id.fetch_max(now, Ordering::Relaxed);
        self.last_id.fetch_add(1, Ordering::Relaxed)
    }
}

impl Timeline {
    /// Records a change of the sandbox, and publishes it.
    pub(super) fn note(self: &Arc<Self>, action: &str, detail: &str) {
        self.add_note(action, detail);
        self.publish(EventType::Sandbox, action, &self.id, || detail.into());
    }

    /// For a change whose event is of another type.
    pub(super) fn add_note(self: &Arc<Self>, action: &str, detail: &str) {
        let detail = entry::clip(detail, MAX_DETAIL_BYTES);
        let entry = Entry { id: self.all.new_id(), action: action.into(), detail, job: None };
        self.change(|state| {
            state.has_crashed = action == "crash";
            self.tell_followers(|| StreamItem::Entry(entry.clone().into()));
            state.unwritten.add_entry(entry);
        });
    }

    /// The sandbox has lost its instance, or has a new one.
    pub(super) fn note_hibernated(self: &Arc<Self>, is_hibernated: bool) {
        match is_hibernated {
            false => self.note("wake", ""),
            true if self.state.lock().has_crashed => {}
            true => self.note("hibernate", ""),
        }
    }

    /// The guest has chosen `host`.
    pub(super) fn note_contact(self: &Arc<Self>, host: &str, denial: Option<Denial>) {
        let host: String = host.chars().take(MAX_HOST_CHARS).collect();
        let contact = Contact { host: host.clone(), denial, count: 1, last_at: Timestamp::now() };
        // So between two writes, each host gives one event, and only so many hosts do.
        let is_news = self.change(|state| {
            state.unwritten.has_room_for_hosts() & state.unwritten.add_contact(contact)
        });
        if is_news == Some(true) {
            let action = if denial.is_some() { "deny" } else { "connect" };
            let reason = || denial.map(|it| it.explain().text).unwrap_or_default();
            self.publish(EventType::Network, action, &host, reason);
        }
    }

    /// `number` tells it from the job's other pictures.
    pub(super) fn add_picture(self: &Arc<Self>, job: &str, number: usize, bytes: &[u8]) {
        let name = format!("{job}.{number}");
        if self.is_kept && bytes.len() <= MAX_PICTURE_BYTES && is_picture_name(&name) {
            self.change(|state| state.unwritten.add_picture(name.clone(), bytes.into()));
            self.tell_followers(|| StreamItem::Picture(name));
        }
    }

    pub async fn read(self: &Arc<Self>) -> Result<History> {
        let timeline = self.clone();
        blocking(move || {
            let (_files, folder) = (timeline.files.lock(), timeline.folder());
            let (mut contents, pictures) = (folder.read(), folder.pictures());
            let (unwritten, live): (_, Vec<_>) = {
                let state = timeline.state.lock();
                (state.unwritten.clone(), state.live.values().map(LiveEntry::entry).collect())
            };
            contents.merge(unwritten);
            live.into_iter().for_each(|entry| contents.add_entry(entry));
            Ok(contents.into_history(pictures.into_iter().map(|it| it.0).collect()))
        })
        .await
    }

    /// A guest has made it, so it may be anything.
    pub async fn picture(self: &Arc<Self>, name: String) -> Result<Vec<u8>> {
        let timeline = self.clone();
        blocking(move || {
            let _files = timeline.files.lock();
            let state = timeline.state.lock();
            let unwritten = state.unwritten.pictures.iter().find(|it| it.0 == name);
            let unwritten = unwritten.map(|it| it.1.to_vec());
            drop(state);
            let path = is_picture_name(&name).then(|| timeline.folder().picture(&name));
            unwritten.or_else(|| std::fs::read(path?).ok()).ok_or_else(|| {
                Code::NotFound.because("the timeline has dropped this picture for newer ones")
            })
        })
        .await
    }

    /// Writes all of it as a tarball, for another host. Blocks.
    pub(super) fn pack(self: &Arc<Self>, output: impl std::io::Write) -> std::io::Result<()> {
        self.write();
        let (_files, folder, mut tar) =
            (self.files.lock(), self.folder().0, tar::Builder::new(output));
        if folder.exists() {
            tar.append_dir_all(".", folder)?;
        }
        tar.finish()
    }

    /// Blocks.
    pub(super) fn unpack(&self, tarball: impl std::io::Read) -> std::io::Result<()> {
        let (_files, folder) = (self.files.lock(), self.folder());
        {
            let mut state = self.state.lock();
            (state.may_have_files, state.has_stored_jobs) = (true, true);
        }
        folder.remove()?;
        folder.create()?;
        tar::Archive::new(tarball).unpack(folder.0)
    }

    /// The sandbox has ended. Without a cause, it had never started, or has left this host.
    pub(super) async fn end(self: &Arc<Self>, cause: Option<String>) {
        self.lose_jobs("its sandbox ended", |_| true);
        let ended = State { has_ended: true, ..State::default() };
        let may_have_files = std::mem::replace(&mut *self.state.lock(), ended).may_have_files;
        if may_have_files {
            let timeline = self.clone();
            let remove = move || {
                let _files = timeline.files.lock();
                timeline.folder().remove().map_err(Error::internal)
            };
            if let Err(error) = blocking(remove).await {
                tracing::warn!(sandbox = self.id, "cannot remove its timeline: {error}");
            }
        }
        cause.inspect(|it| self.publish(EventType::Sandbox, "destroy", &self.id, || it.clone()));
    }

    pub(super) fn publish(
        &self,
        kind: EventType,
        action: &str,
        id: &str,
        detail: impl FnOnce() -> String,
    ) {
        self.all.events.publish(&self.owner, || Event {
            sandbox_id: Some(self.id.clone()),
            sandbox_name: self.name.clone(),
            detail: entry::clip(&detail(), MAX_DETAIL_BYTES),
            ..Event::new(kind, action, id)
        });
    }

    fn tell_followers(&self, item: impl FnOnce() -> StreamItem) {
        self.all.events.publish_to_followers((&self.owner, &self.id), item);
    }

    /// Has the change written later. None once the sandbox has ended.
    fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut state = Some(self.state.lock()).filter(|state| !state.has_ended)?;
        if self.is_kept && !std::mem::replace(&mut state.is_listed, true) {
            self.all.unwritten.lock().push(Arc::downgrade(self));
        }
        Some(change(&mut state))
    }

    /// Blocks.
    fn write(self: &Arc<Self>) {
        let _files = self.files.lock();
        let new = {
            let mut state = self.state.lock();
            if state.has_ended {
                return;
            }
            (state.is_listed, state.may_have_files) = (false, true);
            let mut new = std::mem::take(&mut state.unwritten);
            let changed = state.live.values_mut().filter_map(LiveEntry::take_if_due);
            changed.for_each(|entry| new.add_entry(entry));
            if state.live.values().any(LiveEntry::is_changed) {
                state.is_listed = true;
                self.all.unwritten.lock().push(Arc::downgrade(self));
            }
            new
        };
        if let Err(error) = self.folder().append(&new) {
            tracing::warn!(sandbox = self.id, "cannot write its timeline: {error}");
        }
    }

    fn folder(&self) -> Folder {
        Folder(self.all.folder.join(&self.id))
    }
}

fn is_picture_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-.".contains(c);
    name.starts_with("job-") && name.len() <= 40 && name.chars().all(is_plain)
}
