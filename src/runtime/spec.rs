//! The OCI spec of a sandbox. Nothing in it comes from a caller but the amounts of CPU and memory.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use caps::Capability;
use oci_spec::runtime::{
    self as oci, LinuxBuilder, LinuxCapabilitiesBuilder, LinuxNamespaceBuilder, LinuxNamespaceType,
    Mount, MountBuilder, PosixRlimitBuilder, PosixRlimitType, ProcessBuilder, RootBuilder, Spec,
    SpecBuilder,
};
use serde_json::{Value, json};

use super::{Resources, RuntimeBinaries, agent, seccomp};
use crate::wire::{AGENT_DIR, HOSTNAME, MOUNTS_DIR};

/// How many processes and threads a guest may have. gVisor has no priorities, so the guest agent's
/// share of a saturated sandbox falls with this number.
pub const GUEST_TASKS: u64 = 512;
const OPEN_FILES: u64 = 65536;
/// The annotation that names all the features of the CPU that a guest may see.
pub const CPU_FEATURES: &str = "dev.gvisor.internal.cpufeatures";

/// What package managers and `sudo` need.
const USER_CAPABILITIES: &[Capability] = &[
    Capability::CAP_AUDIT_WRITE,
    Capability::CAP_CHOWN,
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_FOWNER,
    Capability::CAP_FSETID,
    Capability::CAP_KILL,
    Capability::CAP_NET_BIND_SERVICE,
    Capability::CAP_SETFCAP,
    Capability::CAP_SETGID,
    Capability::CAP_SETPCAP,
    Capability::CAP_SETUID,
    Capability::CAP_SYS_CHROOT,
];

/// The guest agent alone also has these, to make the namespace that hides it, and to see the
/// sockets of a job that is not root's.
const GUEST_AGENT_CAPABILITIES: &[Capability] =
    &[Capability::CAP_SYS_ADMIN, Capability::CAP_SYS_PTRACE];

/// The host's folders that a spec names, beside the guest agent's.
#[derive(Default)]
pub struct Folders {
    pub root: PathBuf,
    pub slots: PathBuf,
}

pub fn new(folders: &Folders, binaries: &RuntimeBinaries, resources: Resources) -> Result<Value> {
    let mut spec = serde_json::to_value(build(folders, binaries, resources)?)?;
    // These come in any order, and specs are compared.
    let sets = spec["process"]["capabilities"].as_object_mut().into_iter().flatten();
    sets.filter_map(|(_, set)| set.as_array_mut())
        .for_each(|set| set.sort_by_key(Value::to_string));
    Ok(spec)
}

/// A restored instance keeps the spec that it was created with, since newer versions of runsc
/// refuse any change but to the host's own paths.
pub fn relocated(mut spec: Value, folders: &Folders, binaries: &RuntimeBinaries) -> Result<Value> {
    let source = |position: usize| format!("/mounts/{position}/source");
    let agent = position_of(&spec, AGENT_DIR).unwrap_or(usize::MAX);
    let slots = position_of(&spec, MOUNTS_DIR).map(|position| (source(position), &folders.slots));
    let others = [("/root/path".into(), &folders.root), (source(agent), &binaries.agent.path)];
    for (pointer, path) in others.into_iter().chain(slots) {
        *spec.pointer_mut(&pointer).with_context(|| format!("the spec has no {pointer}"))? =
            json!(path);
    }
    Ok(spec)
}

pub fn position_of(spec: &Value, destination: &str) -> Option<usize> {
    spec["mounts"].as_array()?.iter().position(|mount| mount["destination"] == destination)
}

/// A spec can name hooks to run and folders to mount. So one from another host may differ from ours
/// only in what acts inside the guest.
pub fn check_foreign(spec: Value, binaries: &RuntimeBinaries, resources: Resources) -> Result<()> {
    const GUESTS: [&str; 6] = [
        "/process/noNewPrivileges",
        "/process/args",
        "/process/env",
        "/process/capabilities",
        "/process/rlimits",
        "/linux/seccomp/syscalls",
    ];
    let folders = Folders::default();
    let (theirs, mut ours) =
        (relocated(spec, &folders, binaries)?, new(&folders, binaries, resources)?);
    if position_of(&theirs, MOUNTS_DIR).is_none() {
        ours["mounts"].as_array_mut().map(Vec::pop);
    }
    let [theirs, ours] = [theirs, ours].map(|mut spec| {
        let annotations = spec.get_mut("annotations").and_then(Value::as_object_mut);
        annotations.map(|it| it.remove(CPU_FEATURES));
        GUESTS.iter().for_each(|pointer| drop(spec.pointer_mut(pointer).map(Value::take)));
        let mounts = spec.get_mut("mounts").and_then(Value::as_array_mut).into_iter().flatten();
        for options in mounts.filter_map(|mount| mount.get_mut("options")?.as_array_mut()) {
            let size = |it: &Value| {
                it.as_str()?.strip_prefix("size=")?.strip_suffix('m')?.parse::<u64>().ok()
            };
            options.retain(|option| size(option).is_none());
        }
        spec
    });
    ensure!(theirs == ours, "its OCI spec is not one that cryobox writes");
    Ok(())
}

fn build(folders: &Folders, binaries: &RuntimeBinaries, resources: Resources) -> Result<Spec> {
    use LinuxNamespaceType::{Ipc, Mount, Network, Pid, Uts};
    let namespaces = [Pid, Network, Ipc, Uts, Mount]
        .map(|kind| LinuxNamespaceBuilder::default().typ(kind).build());
    let mut linux = LinuxBuilder::default()
        .namespaces(namespaces.into_iter().collect::<Result<Vec<_>, _>>()?)
        .cgroups_path("/")
        .seccomp(seccomp::profile()?)
        .build()?;
    // The limits are on a cgroup that runsc knows nothing of, and gVisor's /proc and /sys show
    // nothing of the host's.
    linux.set_resources(None).set_masked_paths(None).set_readonly_paths(None);
    Ok(SpecBuilder::default()
        .hostname(HOSTNAME)
        // Writable, but writes go to the overlay: runsc serves the image itself read-only.
        .root(RootBuilder::default().path(&folders.root).readonly(false).build()?)
        .process(process(binaries)?)
        .mounts(mounts(folders, binaries, resources)?)
        .linux(linux)
        .build()?)
}

fn process(binaries: &RuntimeBinaries) -> Result<oci::Process> {
    let names = USER_CAPABILITIES.iter().chain(GUEST_AGENT_CAPABILITIES);
    let granted: HashSet<oci::Capability> = names
        .map(|name| serde_json::from_value(name.to_string().into()))
        .collect::<Result<_, _>>()?;
    let capabilities = LinuxCapabilitiesBuilder::default()
        .bounding(granted.clone())
        .effective(granted.clone())
        .permitted(granted)
        .inheritable(HashSet::new())
        .ambient(HashSet::new())
        .build()?;
    let limit =
        |kind, value: u64| PosixRlimitBuilder::default().typ(kind).soft(value).hard(value).build();
    let limits = vec![
        limit(PosixRlimitType::RlimitNproc, GUEST_TASKS)?,
        limit(PosixRlimitType::RlimitNofile, OPEN_FILES)?,
    ];
    Ok(ProcessBuilder::default()
        .args(agent::command(&binaries.agent, "guest"))
        // With no HOME, runsc would look for one in an /etc/passwd that a guest may have written.
        .env(vec!["HOME=/".into()])
        .cwd("/")
        .capabilities(capabilities)
        .rlimits(limits)
        // For sudo. No program gains more than the bounding set that the guest agent leaves it.
        .no_new_privileges(false)
        .build()?)
}

fn mounts(
    folders: &Folders,
    binaries: &RuntimeBinaries,
    resources: Resources,
) -> Result<Vec<Mount>> {
    let mount = |at: &str, kind: &str, source: PathBuf, options: &[&str]| {
        let options: Vec<String> = options.iter().map(|&option| option.into()).collect();
        MountBuilder::default().destination(at).typ(kind).source(source).options(options).build()
    };
    // Without a size, one `fallocate` here takes the whole sandbox over its memory limit.
    let shm_size = format!("size={}m", resources.memory_mb / 2);
    Ok(vec![
        mount("/proc", "proc", "proc".into(), &[])?,
        mount("/sys", "sysfs", "sysfs".into(), &["ro", "nosuid", "noexec"])?,
        mount("/dev/shm", "tmpfs", "shm".into(), &["nosuid", "mode=1777", &shm_size])?,
        mount(AGENT_DIR, "bind", binaries.agent.path.clone(), &["bind", "ro"])?,
        // The folder itself is read-only on the host. Each mount below it may not be.
        mount(MOUNTS_DIR, "bind", folders.slots.clone(), &["bind", "rw"])?,
    ])
}
