//! A helper process that sets up runsc's cgroup and namespaces, and then execs runsc.
//!
//! Left to itself, runsc joins every cgroup controller, which is slow, and on v2 writes to each
//! cgroup up to the root, which is systemd's business and impossible for an ordinary user. Told to
//! ignore cgroups, it shows the guest all of the host's CPUs and memory. So this process joins the
//! real cgroup, and shows runsc a folder of plain files that says only how large the guest is.
//!
//! For an ordinary user it also makes the user namespace in which runsc is root.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::process;
use crate::util::namespace;

/// All that runsc looks for on cgroup v1.
const CONTROLLERS: &str = "blkio cpu cpuacct cpuset devices freezer hugetlb memory net_cls \
    net_prio perf_event pids rdma systemd";

#[derive(Default, Serialize, Deserialize)]
pub struct Confinement {
    /// The files by which to join the instance's cgroup.
    pub cgroup_procs: Vec<PathBuf>,
    /// The CPUs and MiB of memory to show runsc, in place of the host's cgroups.
    pub fake_cgroup: Option<(f64, u64)>,
    /// gVisor's process, if runsc is to hand it the interfaces of its network namespace.
    pub netns_pid: Option<i32>,
    /// Stops runsc from chowning its stderr, the host's `/dev/null`, to the user nobody.
    pub read_only_null: bool,
    /// An image's layers, which are mounted as one over the first and topmost.
    pub layers: Vec<PathBuf>,
    /// The folder on which to put the slots for mounts.
    pub slots: Option<PathBuf>,
    /// runsc's log. Without one, errors go to stderr.
    pub log: Option<PathBuf>,
}

impl Confinement {
    /// A command that runs `program` under this confinement.
    pub fn command(&self, program: &Path) -> Result<Command> {
        let mut command = Command::new("/proc/self/exe");
        let message = serde_json::to_string(&(self, std::process::id()))?;
        command.arg0("cryobox").args(["confine", "--", &message]).arg(program);
        Ok(command)
    }

    fn enter(&self, daemon: Pid) -> Result<()> {
        process::die_with(daemon)?;
        for procs_file in &self.cgroup_procs {
            fs::write(procs_file, "0")
                .with_context(|| format!("joining the cgroup by {procs_file:?}"))?;
        }
        match self.netns_pid {
            Some(sentry) => namespace::become_root_over(Pid::from_raw(sentry))?,
            None => namespace::become_root()?,
        }
        unshare(CloneFlags::CLONE_NEWNS).context("making a mount namespace")?;
        let none = None::<&str>;
        mount(none, "/", none, MsFlags::MS_SLAVE | MsFlags::MS_REC, none)
            .context("setting up a mount namespace")?;
        if self.netns_pid.is_some() {
            // Older versions of runsc recognise the host's network namespace by the files here. On
            // recent kernels, every namespace has those files.
            mount(Some("empty"), "/proc/sys/net", Some("tmpfs"), MsFlags::empty(), none)
                .context("covering /proc/sys/net")?;
        }
        if self.read_only_null {
            reopen_null_read_only().context("shielding /dev/null")?;
        }
        if let [top, _, ..] = &self.layers[..] {
            let folder = std::env::current_dir()?;
            crate::layers::mount_overlay(&self.layers, None, top)
                .context("mounting the image's layers, which needs overlayfs and Linux 5.11")?;
            std::env::set_current_dir(folder)?;
        }
        self.slots
            .iter()
            .try_for_each(|it| super::mounts::make_slots(it))
            .context("making slots")?;
        let cover = |(cpus, memory_mb)| cover_cgroups(cpus, memory_mb);
        self.fake_cgroup.into_iter().try_for_each(cover).context("covering /sys/fs/cgroup")
    }
}

/// A device on a read-only mount can be written to, but its owner cannot be changed.
fn reopen_null_read_only() -> Result<()> {
    let (null, none) = ("/dev/null", None::<&str>);
    mount(Some(null), null, none, MsFlags::MS_BIND, none)?;
    mount(none, null, none, MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, none)?;
    Ok(nix::unistd::dup2_stderr(fs::File::options().write(true).open(null)?)?)
}

/// The body of the command that [`Confinement::command`] makes. Returns only if it fails.
pub fn confine(confinement: &str, program: OsString, arguments: Vec<OsString>) -> anyhow::Error {
    let (confinement, daemon): (Confinement, i32) = match serde_json::from_str(confinement) {
        Ok(message) => message,
        Err(error) => return error.into(),
    };
    let error = confinement.enter(Pid::from_raw(daemon)).err().unwrap_or_else(|| {
        anyhow::Error::from(Command::new(&program).args(arguments).exec())
            .context(format!("running {program:?}"))
    });
    let entry = serde_json::json!({"level": "error", "msg": format!("{error:#}")});
    let log = confinement
        .log
        .and_then(|log| fs::File::options().append(true).create(true).open(log).ok());
    let _ = log.map(|mut log| writeln!(log, "{entry}"));
    error
}

/// Mounts what looks like the root of cgroup v1, with these limits.
fn cover_cgroups(cpus: f64, memory_mb: u64) -> Result<()> {
    let host_cpus = nix::sched::sched_getaffinity(Pid::from_raw(0))?;
    let host_cpus =
        (0..nix::sched::CpuSet::count()).filter(|&cpu| host_cpus.is_set(cpu) == Ok(true));
    let folder = Path::new("/sys/fs/cgroup");
    mount(Some("limits"), folder, Some("tmpfs"), MsFlags::empty(), Some("mode=0755"))?;
    for (name, text) in [
        ("cgroup.procs", String::new()),
        ("cpu.cfs_period_us", "1000".into()),
        ("cpu.cfs_quota_us", format!("{:.0}", cpus * 1000.0)),
        ("cpuset.cpus", format!("0-{}", host_cpus.count().max(1) - 1)),
        ("memory.limit_in_bytes", (memory_mb << 20).to_string()),
    ] {
        fs::write(folder.join(name), text)?;
    }
    Ok(CONTROLLERS.split_whitespace().try_for_each(|name| symlink(".", folder.join(name)))?)
}

/// What to do about a host that refuses an ordinary user the namespaces.
pub fn namespace_remedy() -> &'static str {
    let is = |setting: &str, value: &str| {
        fs::read_to_string(Path::new("/proc/sys").join(setting)).is_ok_and(|it| it.trim() == value)
    };
    if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "AppArmor restricts them, so run `cryobox setup`, which installs a profile with sudo, and \
         then `cryobox stop`"
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "run `sudo sysctl kernel.unprivileged_userns_clone=1`"
    } else {
        "see that the sysctl user.max_user_namespaces is in the thousands, and that no container \
         or seccomp filter forbids them"
    }
}
