//! gVisor instances on the host: bundles, cgroups, `runsc`, pausing and teardown.
//!
//! All that an instance has on the host is named after its id: a folder, a cgroup, and files in
//! the live folder. [`Runtime::destroy`] needs nothing else, so one routine serves a failed boot,
//! a kill, and the debris of a daemon that crashed.

mod agent;
mod cgroup;
mod control;
mod disk;
mod instance;
mod meter;
mod process;
mod runsc;
mod seccomp;
mod spec;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, fcntl};
use nix::mount::{MntFlags, umount2};
use nix::sys::stat::Mode;
use tokio::net::unix::pipe;
use tokio::sync::OnceCell;

use agent::AgentFiles;
pub use cgroup::Resources;
use cgroup::Tree;
use disk::Disk;
pub use instance::Instance;
pub use meter::{Meter, Usage};
pub use process::Process;
use process::Reaper;
use runsc::{Bundle, Runsc};

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const FIFO_BYTES: i32 = 1 << 20;

pub struct Settings {
    /// Holds what must survive a reboot.
    pub state: PathBuf,
    /// Holds what means nothing after one.
    pub live: PathBuf,
    /// The `runsc` to use, if not the one on the path.
    pub runsc: Option<PathBuf>,
    pub directfs: bool,
}

/// What to boot.
#[derive(Clone)]
pub struct Blueprint {
    pub id: String,
    pub root: PathBuf,
    pub resources: Resources,
}

/// The daemon's ends of the agent's stdin and stdout.
pub struct Pipes {
    pub to_agent: pipe::Sender,
    pub from_agent: pipe::Receiver,
}

/// What booting needs from this host.
pub struct Host {
    runsc: Arc<Runsc>,
    agent: AgentFiles,
}

impl Host {
    pub fn runsc(&self) -> String {
        self.runsc.to_string()
    }

    /// The content address of the agent that new instances get.
    pub fn agent(&self) -> &str {
        &self.agent.digest
    }
}

pub struct Runtime {
    settings: Settings,
    cgroups: Arc<Tree>,
    reaper: Reaper,
    host: OnceCell<Host>,
}

impl Runtime {
    /// Destroys whatever instances an earlier daemon left. The caller holds the state folder's
    /// lock.
    pub async fn open(settings: Settings) -> Result<Self> {
        for folder in [settings.state.join("sandboxes"), settings.live.join("runsc")] {
            fs::create_dir_all(&folder).with_context(|| format!("creating {folder:?}"))?;
        }
        let cgroups = Arc::new(Tree::recall(&settings.state, &settings.live));
        let mut runtime =
            Self { settings, cgroups, reaper: Reaper::start()?, host: OnceCell::new() };
        for entry in fs::read_dir(runtime.settings.state.join("sandboxes"))? {
            runtime.destroy(&entry?.file_name().to_string_lossy()).await?;
        }
        runtime.close();
        runtime.cgroups = Arc::new(Tree::new(&runtime.settings.state));
        Ok(runtime)
    }

    /// Checks the host, and names the remedy for what it lacks. A failure is not remembered, so
    /// mending the host needs no restart.
    pub async fn host(&self) -> Result<&Host> {
        let prepare = || async {
            let runsc = Arc::new(Runsc::find(&self.settings, self.reaper.clone()).await?);
            Disk::check_host()?;
            let (cgroups, live) = (self.cgroups.clone(), self.settings.live.clone());
            let agents = self.settings.state.join("agents");
            let agent =
                blocking(move || cgroups.create(&live).and_then(|()| AgentFiles::install(&agents)))
                    .await?;
            Ok(Host { runsc, agent })
        };
        self.host.get_or_try_init(prepare).await
    }

    pub fn free_disk_mb(&self) -> Result<u64> {
        let disk = nix::sys::statvfs::statvfs(&self.settings.state)?;
        Ok((disk.blocks_available() * disk.fragment_size()) >> 20)
    }

    pub fn cgroup_version(&self) -> u8 {
        self.cgroups.version()
    }

    /// Boots an instance. After an error, the caller must [`destroy`](Self::destroy) the id.
    pub async fn boot(&self, blueprint: &Blueprint) -> Result<(Instance, Pipes)> {
        let (host, id) = (self.host().await?, &blueprint.id);
        // The folder comes first and goes last: it is how a later daemon learns of the rest.
        let folder = self.folder(id);
        fs::create_dir(&folder).context("creating the sandbox's folder")?;
        let disk =
            Disk::create(folder.join("disk"), blueprint.resources.disk_mb, &self.reaper).await;
        let disk = disk.context("making the sandbox's disk")?;
        let bundle = Bundle { id: id.clone(), folder, disk: disk.path() };
        let spec = spec::build(blueprint, &host.agent, self.cgroups.spec_path(id))?;
        spec.save(bundle.folder.join("config.json")).context("writing the OCI spec")?;
        let (cgroups, plan) = (self.cgroups.clone(), blueprint.clone());
        let cgroup = blocking(move || cgroups.add(&plan.id, plan.resources)).await?;

        let (stdin, to_agent) = self.fifo(id, "in")?;
        let (stdout, from_agent) = self.fifo(id, "out")?;
        let pid = host.runsc.create(&bundle, stdin, stdout).await?;
        // runsc has sized the guest by the limit, so that can now move out of the way.
        cgroup.set_headroom(blueprint.resources.memory_mb, 1)?;
        let instance = Instance::new(pid, bundle, Meter { cgroup, disk }, host.runsc.clone())?;
        instance.start().await?;
        let to_agent = pipe::Sender::from_file(to_agent)?;
        Ok((instance, Pipes { to_agent, from_agent: pipe::Receiver::from_file(from_agent)? }))
    }

    /// Removes every trace of an instance. Safe to repeat, and on one that is half made.
    ///
    /// `runsc delete` is not used. It hangs on a stopped or zombie sandbox, gives up on a damaged
    /// state file, and signals the pid in that file, which after a reboot is someone else's.
    pub async fn destroy(&self, id: &str) -> Result<()> {
        let (cgroups, folder, live) =
            (self.cgroups.clone(), self.folder(id), self.settings.live.clone());
        let id = id.to_owned();
        blocking(move || {
            let killed = cgroups.remove(&id);
            let files = runsc::files(&live, &id)
                .into_iter()
                .chain(["in", "out"].map(|end| fifo_path(&live, &id, end)));
            let unlinked: Vec<_> =
                files.map(|file| absent(fs::remove_file(&file), &file)).collect();
            killed
                .and(unlinked.into_iter().collect())
                .and_then(|()| absent(fs::remove_dir_all(&folder), &folder))
        })
        .await
    }

    /// Removes what all instances shared. They must all have been destroyed.
    pub fn close(&self) {
        // Newer versions of runsc mount an empty network namespace here, more than once if they
        // race.
        let namespace = self.settings.live.join("runsc/null-netns");
        while umount2(&namespace, MntFlags::MNT_DETACH).is_ok() {}
        let _ = fs::remove_file(namespace);
        if let Err(error) = self.cgroups.close(&self.settings.live) {
            tracing::warn!("{error:#}");
        }
    }

    fn folder(&self, id: &str) -> PathBuf {
        self.settings.state.join("sandboxes").join(id)
    }

    /// Makes a FIFO, and opens it for the sandbox and for us. Each is open for both reading and
    /// writing, so that neither side ever sees an end of file or SIGPIPE when the other goes away.
    fn fifo(&self, id: &str, end: &str) -> Result<(File, File)> {
        let path = fifo_path(&self.settings.live, id, end);
        nix::unistd::mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR)
            .with_context(|| format!("creating {path:?}"))?;
        let open = || File::options().read(true).write(true).open(&path);
        let (theirs, ours) = (open()?, open()?);
        // A smaller buffer is only slower.
        let _ = fcntl(&ours, FcntlArg::F_SETPIPE_SZ(FIFO_BYTES));
        Ok((theirs, ours))
    }
}

/// The host's memory, in MiB.
pub struct Memory {
    pub total_mb: u64,
    pub available_mb: u64,
}

impl Memory {
    pub fn of_host() -> Result<Self> {
        let text = fs::read_to_string("/proc/meminfo").context("reading /proc/meminfo")?;
        let field = |name| {
            let kib = text
                .lines()
                .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
            kib.map(|kib: u64| kib >> 10).with_context(|| format!("/proc/meminfo has no {name}"))
        };
        Ok(Self { total_mb: field("MemTotal:")?, available_mb: field("MemAvailable:")? })
    }
}

fn fifo_path(live: &Path, id: &str, end: &str) -> PathBuf {
    live.join(format!("{id}.{end}"))
}

/// Succeeds if `path` is gone, whoever removed it.
fn absent(removal: std::io::Result<()>, path: &Path) -> Result<()> {
    match removal {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("removing {path:?}")),
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
