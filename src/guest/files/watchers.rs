//! Watches folders, and logs what changes in them.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::{Path, PathBuf};

use nix::poll::PollFlags;
use nix::sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use walkdir::WalkDir;

use super::entries::Names;
use super::put::DRAFT_PREFIX;
use crate::guest::caller::Caller;
use crate::guest::log::Log;
use crate::guest::pipe::Interest;
use crate::guest::{Result, environment, refuse};
use crate::wire::{FileEvent, FileEventKind as Kind, NewWatcher, Reader, RefusalKind};

const MAX_WATCHERS: usize = 64;
const MAX_FOLDERS: usize = 50_000;
const KINDS: [(Mask, Kind); 6] = [
    (Mask::IN_CREATE, Kind::Create),
    (Mask::IN_MOVED_TO, Kind::Create),
    (Mask::IN_MODIFY, Kind::Write),
    (Mask::IN_DELETE, Kind::Remove),
    (Mask::IN_MOVED_FROM, Kind::Rename),
    (Mask::IN_ATTRIB, Kind::Chmod),
];

/// The one that was read last comes last.
#[derive(Default)]
pub struct Watchers(Vec<Watcher>);

struct Watcher {
    asked: NewWatcher,
    root: PathBuf,
    inotify: Inotify,
    /// By their paths from the root.
    folders: HashMap<WatchDescriptor, PathBuf>,
    /// Marks the rename by which an upload is taking its place.
    upload: Option<u32>,
    log: Log,
}

impl Watchers {
    /// One that nobody follows makes room for it, since its caller may be long gone.
    pub fn add(&mut self, asked: NewWatcher, caller: &Caller) -> Result<()> {
        let root = environment::resolve(&asked.path);
        let failed = |error: io::Error| refuse(format_args!("watch {root:?}"), error);
        caller.serve(|| root.read_dir().map_err(failed))?;
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC);
        let (inotify, log) = (inotify.map_err(|it| failed(it.into()))?, Log::new(&asked.id, true));
        let folders = HashMap::new();
        let mut watcher =
            Watcher { asked, root: root.clone(), inotify, folders, upload: None, log };
        watcher.watch(Path::new(""), false).map_err(failed)?;
        if self.0.len() >= MAX_WATCHERS {
            let most = format!("a sandbox may have {MAX_WATCHERS} watchers; stop one first");
            let unread = self.0.iter().position(|it| !it.log.has_readers());
            self.0.remove(unread.ok_or_else(|| RefusalKind::Limit.because(most))?);
        }
        self.0.push(watcher);
        Ok(())
    }

    pub fn remove(&mut self, id: &str) -> Result<()> {
        let removed = self.0.extract_if(.., |watcher| watcher.asked.id == id).next();
        let unknown = format!("the sandbox has no watcher {id:.100}");
        removed.map(drop).ok_or_else(|| RefusalKind::NotFound.because(unknown))
    }

    pub fn log(&mut self, id: &str) -> Option<&mut Log> {
        let index = self.0.iter().position(|watcher| watcher.asked.id == id)?;
        self.0[index..].rotate_left(1);
        self.0.last_mut().map(|watcher| &mut watcher.log)
    }

    pub fn keep_only(&mut self, readers: &[Reader]) {
        self.0.iter_mut().for_each(|watcher| watcher.log.keep_only(&watcher.asked.id, readers));
    }

    /// Whether a reader has events still to get.
    pub fn is_busy(&self) -> bool {
        self.0.iter().any(|watcher| watcher.log.lag() > 0)
    }

    pub fn interests(&self) -> impl Iterator<Item = Interest<'_>> {
        let open = self.0.iter().filter(|watcher| !watcher.log.is_full());
        open.map(|watcher| (watcher.inotify.as_fd(), PollFlags::POLLIN))
    }

    pub fn transfer(&mut self, ready: &[RawFd]) {
        for watcher in &mut self.0 {
            if ready.contains(&watcher.inotify.as_fd().as_raw_fd()) {
                let events = watcher.inotify.read_events().unwrap_or_default();
                events.into_iter().for_each(|event| watcher.accept(event));
            }
        }
    }
}

impl Watcher {
    /// What a new folder has in it already came before we could see it come.
    fn watch(&mut self, folder: &Path, is_new: bool) -> io::Result<()> {
        let depth = if self.asked.recursive { usize::MAX } else { 0 };
        let mask = KINDS.iter().fold(Mask::empty(), |all, (mask, _)| all | *mask);
        for entry in WalkDir::new(self.root.join(folder)).max_depth(depth).into_iter().flatten() {
            let name = entry.path().strip_prefix(&self.root).unwrap_or(folder).to_owned();
            if is_new && entry.depth() > 0 && !is_draft(&name) {
                self.record(Kind::Create, &name);
            }
            if entry.file_type().is_dir() || entry.depth() == 0 {
                if self.folders.len() >= MAX_FOLDERS {
                    return Err(io::Error::other(format!("it has over {MAX_FOLDERS} folders")));
                }
                let watch = self.inotify.add_watch(entry.path(), mask).ok();
                self.folders.extend(watch.map(|watch| (watch, name)));
            }
        }
        Ok(())
    }

    fn accept(&mut self, InotifyEvent { wd, mask, cookie, name }: InotifyEvent) {
        if mask.contains(Mask::IN_Q_OVERFLOW) {
            return self.record(Kind::Overflow, Path::new(""));
        }
        if mask.contains(Mask::IN_IGNORED) {
            self.folders.remove(&wd);
        }
        let Some(name) = self.folders.get(&wd).zip(name).map(|(folder, name)| folder.join(name))
        else {
            return;
        };
        // An upload shows as what it amounts to, and its draft not at all.
        if is_draft(&name) {
            self.upload = mask.contains(Mask::IN_MOVED_FROM).then_some(cookie).or(self.upload);
        } else if mask.contains(Mask::IN_MOVED_TO) && self.upload == Some(cookie) {
            [Kind::Create, Kind::Chmod, Kind::Write].iter().for_each(|&it| self.record(it, &name));
        } else if let Some(&(_, kind)) = KINDS.iter().find(|(it, _)| mask.contains(*it)) {
            self.record(kind, &name);
            let is_new_folder = kind == Kind::Create && mask.contains(Mask::IN_ISDIR);
            if is_new_folder && self.asked.recursive && self.watch(&name, true).is_err() {
                self.record(Kind::Overflow, &name);
            }
        }
    }

    fn record(&mut self, kind: Kind, name: &Path) {
        let has_info = self.asked.with_info && ![Kind::Remove, Kind::Rename].contains(&kind);
        let info = has_info.then(|| Names::read().describe(&self.root.join(name)).ok()).flatten();
        self.log.add_event(&FileEvent { kind, name: name.display().to_string(), info });
    }
}

fn is_draft(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(DRAFT_PREFIX.as_bytes()))
}
