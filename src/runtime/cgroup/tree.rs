//! Where one state folder's sandboxes have their cgroups.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cgroups_rs::fs::{self as cgroupfs, Controllers, hierarchies};
use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Cgroup, Resources, version};
use crate::runtime::{MemoryInfo, is_root};

const MOUNT: &str = "/sys/fs/cgroup";
const SAVED_FILE: &str = "cgroup.json";
/// On v2 a cgroup may hold processes or give controllers to its children, but not both. So the
/// processes of a delegated cgroup, or of a container's top cgroup, move into this leaf.
const LEAF: &str = "unit";

/// The parent of the sandboxes' cgroups, which caps them all together.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct CgroupTree {
    name: String,
    /// On v1, the daemon's own cgroup for each controller. The tree hangs under these, so that
    /// limits set on the daemon bind its sandboxes too.
    bases: HashMap<String, String>,
    /// On v2, the cgroup that has been delegated to the daemon. Root can do without.
    #[serde(default)]
    delegated: String,
}

impl CgroupTree {
    /// None for an ordinary user who has been delegated no cgroup that can limit memory.
    pub fn claim(state: &Path) -> Option<Self> {
        let hash = Sha256::digest(state.as_os_str().as_encoded_bytes());
        let delegated = if version() == 2 { claim_delegated() } else { None };
        let tree = (is_root() || delegated.is_some()).then(|| Self {
            name: format!("cryobox-{}", hex::encode(&hash[..6])),
            bases: cgroupfs::cgroup::get_cgroups_relative_paths().unwrap_or_default(),
            delegated: delegated.unwrap_or_default(),
        });
        MemoryInfo::count_limits_of(enclosing_cgroups(tree.as_ref()));
        tree
    }

    /// The tree that was saved in `folder`, by a daemon that may have run in another cgroup.
    pub fn load_saved(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(SAVED_FILE)).ok()?).ok()
    }

    pub fn save_in(&self, folder: &Path) -> Result<()> {
        Ok(fs::write(folder.join(SAVED_FILE), serde_json::to_vec(self)?)?)
    }

    /// Some versions of systemd keep the cpu controller from ordinary users.
    pub fn limits_cpu(&self) -> bool {
        is_root() || has_controller(&Path::new(MOUNT).join(&self.delegated), "cpu")
    }

    pub fn create(&self, run_dir: &Path) -> Result<()> {
        self.save_in(run_dir)?;
        let (memory, parent) = (MemoryInfo::of_host()?, self.load(""));
        if version() == 2 && is_root() && self.delegated.is_empty() {
            prepare_top().context("cannot make cgroups")?;
        }
        let made = parent
            .create()
            .and_then(|()| parent.limit_memory(memory.total_mb - memory.reserve_mb()));
        made.context(
            "cannot make cgroups; run on a host, or in a privileged container, where \
             /sys/fs/cgroup is writable and has the cpu, memory and pids controllers",
        )
    }

    pub fn remove_if_empty(&self) {
        self.load("").folders().for_each(|folder| drop(fs::remove_dir(folder)));
        // systemd leaves the cgroup of a user's daemon whose sandboxes outlived it.
        if !is_root() {
            let delegated = Path::new(MOUNT).join(&self.delegated);
            let _ = fs::remove_dir(delegated.join(LEAF));
            let _ = fs::remove_dir(delegated);
        }
    }

    pub fn add(&self, name: &str, resources: Resources) -> Result<Cgroup> {
        let cgroup = self.load(name);
        cgroup.create().context("making the sandbox's cgroup")?;
        cgroup.resize(resources.cpus, resources.memory_mb).context("limiting the sandbox")?;
        cgroup.limit_tasks().context("limiting the sandbox's tasks")?;
        Ok(cgroup)
    }

    /// The cgroup of an instance, or with no name the parent.
    pub fn load(&self, name: &str) -> Cgroup {
        let path = Path::new(&self.delegated).join(&self.name).join(name);
        // Finding v1's mounts means reading all of the host's.
        static V1: LazyLock<hierarchies::V1> = LazyLock::new(hierarchies::V1::new);
        let hierarchy = if version() == 1 { Box::new(V1.clone()) } else { hierarchies::auto() };
        let inner = cgroupfs::Cgroup::load_with_relative_paths(hierarchy, path, self.bases.clone());
        Cgroup { inner, limits_cpu: self.limits_cpu() }
    }
}

/// The folders of the memory cgroups whose limits bind the sandboxes: those above the tree, which
/// on v2 need not be above the daemon. With no tree, sandboxes stay in the daemon's own cgroup.
fn enclosing_cgroups(tree: Option<&CgroupTree>) -> Vec<PathBuf> {
    let own = cgroupfs::cgroup::get_cgroups_relative_paths().unwrap_or_default();
    let (mount, path) = if version() == 2 {
        (Some(MOUNT.into()), tree.map(|tree| &tree.delegated).or(own.get("")))
    } else {
        let mount = hierarchies::V1::new().get_mount_point(Controllers::Mem);
        (mount.map(|(folder, _)| folder), own.get("memory"))
    };
    let (Some(mount), Some(path)) = (mount, path) else { return Vec::new() };
    Path::new(path.trim_start_matches('/')).ancestors().map(|path| mount.join(path)).collect()
}

/// Only the host's root cgroup may both hold processes and give controllers to its children. A
/// container's top cgroup looks like that root, but must be emptied first.
fn prepare_top() -> Result<()> {
    let top = Path::new(MOUNT);
    // The host's root alone has no type.
    if top.join("cgroup.type").exists() {
        move_to_leaf(top).context(
            "cannot move the container's processes out of its top cgroup; it must be privileged, \
             with /sys/fs/cgroup writable",
        )?;
    }
    let mut missing = vec!["cpu", "memory", "pids"];
    missing.retain(|name| !has_controller(top, name));
    ensure!(
        missing.is_empty(),
        "{MOUNT} lacks these controllers: {}; enable them in the kernel or, for a container, in \
         the cgroup above it",
        missing.join(", ")
    );
    Ok(())
}

fn move_to_leaf(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder.join(LEAF))?;
    // A process may fork before it is moved, and one that is exiting stays listed for a moment.
    for _ in 0..100 {
        let members = fs::read_to_string(folder.join("cgroup.procs"))?;
        if members.is_empty() {
            return Ok(());
        }
        for member in members.lines() {
            match fs::write(folder.join(LEAF).join("cgroup.procs"), member) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                result => result?,
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    bail!("some of them stay there")
}

/// Takes the cgroup that the service names, or else an ordinary user's own. Either must have only
/// one process, which shows that it is not shared with anything else.
fn claim_delegated() -> Option<String> {
    let own = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = own.lines().find_map(|line| line.strip_prefix("0::/")).filter(|_| !is_root());
    let delegated = std::env::var("CRYOBOX_CGROUP").ok().or(own.map(String::from))?;
    let folder = Path::new(MOUNT).join(&delegated);
    access(&folder.join("cgroup.subtree_control"), AccessFlags::W_OK).ok()?;
    ["memory", "pids"].iter().all(|name| has_controller(&folder, name)).then_some(())?;
    let members = fs::read_to_string(folder.join("cgroup.procs")).ok()?;
    match members.lines().count() {
        0 => {}
        1 => move_to_leaf(&folder).ok()?,
        _ => return None,
    }
    Some(delegated)
}

fn has_controller(folder: &Path, name: &str) -> bool {
    let controllers = fs::read_to_string(folder.join("cgroup.controllers")).unwrap_or_default();
    controllers.split_whitespace().any(|controller| controller == name)
}
