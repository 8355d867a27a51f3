//! The body of `cryobox mount`. It reads one request from stdin, and answers on stdout.

use std::fs::File;
use std::io::{self, stdin, stdout};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::OFlags;
use serde::Serialize;

use super::cleanup::{self, FileTime};
use super::held::Held;
use super::host_user::HostUser;
use super::placeholders::{Placeholders, StandIn};
use super::protection::{self, Search};
use super::{Attachment, HostFolder, Outcome, Pids, Request, Source};
use crate::runtime::disk::mount_subvolume;
use crate::runtime::is_root;
use crate::util::{folder, mount, namespace};
use crate::wire::MOUNTS_DIR;

const GOFER_TIMEOUT: Duration = Duration::from_secs(15);

pub fn run(as_service: bool) -> Result<()> {
    let mut line = String::new();
    stdin().read_line(&mut line)?;
    // systemd hides home folders from the service, and shows it the rest read-only.
    if as_service {
        setns(File::open("/proc/1/ns/mnt")?, CloneFlags::CLONE_NEWNS)?;
    }
    match serde_json::from_str(&line)? {
        Request::Inspect { folder, read_only, protect } => {
            answer(inspect(&folder, read_only, protect))
        }
        Request::Protect { pids, slots } => answer(protect_again(pids, &slots)),
        Request::CleanUp { folders, since } => answer(clean_up(&folders, since)),
        Request::Attach { pids, slots } => {
            let (mut placeholders, mut stand_ins) = (Vec::new(), Vec::new());
            answer(attach(pids, &slots, &mut placeholders, &mut stand_ins))?;
            // The daemon hangs up once the guest has been restored, or when it dies.
            io::copy(&mut stdin(), &mut io::sink())?;
            drop(placeholders);
            stand_ins.iter().try_for_each(StandIn::close)
        }
    }
}

fn answer(result: Result<impl Serialize>) -> Result<()> {
    let text = serde_json::to_string(&result.map_err(|error| format!("{error:#}")))?;
    Ok(io::Write::write_all(&mut stdout(), format!("{text}\n").as_bytes())?)
}

fn inspect(host: &HostFolder, read_only: bool, protect: bool) -> Result<Search> {
    let (user, opened) = HostUser::open(host, is_root())?;
    if is_root() {
        user.copy_mount(&opened, host.guest_ids)?;
    }
    match protect && !read_only {
        true => user.act(|| protection::find(&opened))?,
        false => Ok(Search::default()),
    }
}

fn clean_up(folders: &[HostFolder], since: FileTime) -> Result<()> {
    let has_root = is_root();
    // A guest may have closed a folder to its own user.
    namespace::become_root()?;
    let clean = |host: &HostFolder| match HostUser::open(host, has_root) {
        Ok((user, opened)) => {
            cleanup::run(&user, opened, since).context(format!("{:?}", host.path))
        }
        Err(_has_gone) => Ok(()),
    };
    folders.iter().map(clean).collect::<Vec<_>>().into_iter().collect()
}

fn attach(
    pids: Pids,
    slots: &[(Attachment, Vec<Held>)],
    placeholders: &mut Vec<Placeholders>,
    stand_ins: &mut Vec<StandIn>,
) -> Result<Vec<Outcome>> {
    let (gofer, has_root) = (Gofer::find(pids)?, is_root());
    namespace::become_root_around(&gofer.namespace)?;
    if !has_root {
        // Only a mount in a namespace that we are root over can be copied.
        unshare(CloneFlags::CLONE_NEWNS)?;
    }
    let (mut trees, mut failures) = (Vec::new(), Vec::new());
    for (attachment, held) in slots {
        let (tree, failure) = match open(attachment, held, has_root) {
            Ok((tree, made)) => {
                placeholders.push(made);
                (tree, None)
            }
            Err(error) => {
                let cause = format!("{error:#}");
                let stand_in = stand_ins.push_mut(StandIn::new(&cause, held)?);
                (stand_in.tree.try_clone()?, Some(cause))
            }
        };
        trees.push(tree);
        failures.push(failure);
    }
    gofer.enter()?;
    for (slot, tree) in trees.iter().enumerate() {
        mount::attach(tree, gofer.slot(slot)?)?;
    }
    let (mut outcomes, mut protected) = (Vec::new(), Vec::new());
    for (slot, ((attachment, held), failure)) in slots.iter().zip(failures).enumerate() {
        let (mut appeared, mut paths) = (Vec::new(), Vec::new());
        if failure.is_none() {
            let Attachment { protected, protected_later, .. } = attachment;
            if attachment.protects_new_names {
                appeared = protection::find_at_top(&gofer.slot(slot)?);
                appeared.retain(|it| !protected.contains(it) && !protected_later.contains(it));
            }
            // A restore fails if a file that is open for writing has become read-only.
            let is_free = |path: &&PathBuf| !held.iter().any(|it| it.path.starts_with(path));
            let later = protected_later.iter().chain(&appeared).filter(is_free);
            paths.extend(protected.iter().chain(later).cloned());
        }
        protected.push(paths);
        outcomes.push(Outcome { failure, appeared });
    }
    gofer.protect(&protected).map(|()| outcomes)
}

/// Returns a mount that is not attached yet.
fn open(attachment: &Attachment, held: &[Held], has_root: bool) -> Result<(OwnedFd, Placeholders)> {
    let (user, opened, tree) = match &attachment.source {
        Source::StandIn(cause) => anyhow::bail!("{cause}"),
        Source::Host(host) => {
            let (user, opened) = HostUser::open(host, has_root)?;
            let tree = user.copy_mount(&opened, host.guest_ids)?;
            (user, opened, tree)
        }
        Source::Folder(path) => {
            let opened = File::open(path)?;
            let tree = mount::copy(&opened)?;
            (HostUser::Daemon, opened, tree)
        }
        Source::Subvolume { device, name } => {
            let writable = mount_subvolume(device, name)?;
            (HostUser::Daemon, writable.into(), mount_subvolume(device, name)?)
        }
    };
    let read_only = if attachment.read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
    mount::set(&tree, libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID | read_only, None)?;
    Ok((tree, Placeholders::make(user, opened, held)?))
}

fn protect_again(pids: Pids, slots: &[Vec<PathBuf>]) -> Result<()> {
    let gofer = Gofer::find(pids)?;
    namespace::become_root_around(&gofer.namespace)?;
    gofer.enter()?;
    gofer.protect(slots)
}

struct Gofer {
    sentrys_namespace: File,
    namespace: File,
    slots: File,
}

impl Gofer {
    /// Waits until it has entered its root.
    fn find(Pids { sentry, gofer }: Pids) -> Result<Self> {
        let (began, process) = (Instant::now(), File::open(format!("/proc/{gofer}"))?);
        let sentrys_namespace = File::open(format!("/proc/{sentry}/ns/mnt"))?;
        let own = |name: &str| File::open(folder::path_of(&process).join(name));
        loop {
            let slots = own("root").and_then(|root| folder::open(root, MOUNTS_DIR, OFlags::PATH));
            if let Ok(slots) = slots {
                return Ok(Self { sentrys_namespace, namespace: own("ns/mnt")?, slots });
            }
            own("ns/mnt").context("gVisor's gofer has died")?;
            ensure!(began.elapsed() < GOFER_TIMEOUT, "gVisor's gofer has not entered its root");
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// From here on there is no `/proc`.
    fn enter(&self) -> Result<()> {
        setns(&self.namespace, CloneFlags::CLONE_NEWNS).context("entering the gofer's namespace")
    }

    /// Linux refuses to rename or remove a mount point only if it is one in the caller's own
    /// namespace, and gVisor's kernel does those itself. So its namespace gets a copy of each
    /// slot that has a new one. The copies lie on top of its root, where it never looks.
    fn protect(&self, slots: &[Vec<PathBuf>]) -> Result<()> {
        let mut copies = Vec::new();
        for (slot, paths) in slots.iter().enumerate() {
            let root = self.slot(slot)?;
            let folders = protection::apply(&root, paths)?;
            if folders.iter().any(|folder| *folder != "") {
                copies.push(mount::copy(protection::pin(&root, &folders)?)?);
            } else if !folders.is_empty() {
                copies.push(mount::copy(&root)?);
            }
        }
        setns(&self.sentrys_namespace, CloneFlags::CLONE_NEWNS)?;
        Ok(copies.iter().try_for_each(|copy| mount::attach(copy, File::open("/")?))?)
    }

    fn slot(&self, slot: usize) -> io::Result<File> {
        folder::open(&self.slots, Path::new(&slot.to_string()), OFlags::PATH)
    }
}
