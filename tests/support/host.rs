//! What can be seen of sandboxes from the host.

use std::fs;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

/// The cgroup folders, in every hierarchy, whose name starts with `prefix`.
pub fn cgroups(prefix: &str) -> Vec<PathBuf> {
    let folders =
        WalkDir::new("/sys/fs/cgroup").into_iter().filter_entry(|entry| entry.file_type().is_dir());
    let named =
        folders.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    named.map(|entry| entry.into_path()).collect()
}

/// The first of these files that the sandbox's cgroup has, so that v1 and v2 can both be named.
pub fn cgroup_file(id: &str, names: &[&str]) -> String {
    let folders = cgroups(id);
    let mut paths =
        names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
    paths
        .find_map(|path| fs::read_to_string(path).ok())
        .unwrap_or_else(|| panic!("{id} has none of {names:?}"))
        .trim()
        .into()
}

pub fn members(id: &str) -> Vec<i32> {
    cgroup_file(id, &["cgroup.procs"]).lines().map(|pid| pid.parse().unwrap()).collect()
}

/// gVisor's own process.
pub fn sentry(id: &str) -> i32 {
    let is_sentry = |pid: &i32| command_line(*pid).split('\0').any(|word| word == "boot");
    members(id).into_iter().find(is_sentry).expect("the sandbox has a main process")
}

pub fn cpu_microseconds(id: &str) -> u64 {
    let text = cgroup_file(id, &["cpuacct.usage", "cpu.stat"]);
    match text.strip_prefix("usage_usec ") {
        Some(rest) => rest.lines().next().unwrap().parse().unwrap(),
        None => text.parse::<u64>().unwrap() / 1000,
    }
}

/// A field of `/proc/PID/status`, without its unit. Empty if the process has gone.
pub fn status(pid: i32, field: &str) -> String {
    let text = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    line.and_then(|line| line.split_whitespace().next()).unwrap_or_default().into()
}

pub fn is_stopped(pid: i32) -> bool {
    status(pid, "State") == "T"
}

pub fn command_line(pid: i32) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default()).into()
}

pub fn pids() -> impl Iterator<Item = i32> {
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Every process, cgroup, mount and file that has to do with the sandboxes of a state folder.
pub fn traces(state: &Path, cgroup_name: &str) -> Vec<String> {
    let live = state.join("live");
    let live_text = live.to_str().unwrap();
    let processes = pids().map(command_line).filter(|line| line.contains(live_text));
    let cgroups =
        cgroups(cgroup_name).into_iter().flat_map(|parent| WalkDir::new(parent).min_depth(1));
    let cgroups = cgroups.flatten().filter(|entry| entry.file_type().is_dir());
    let files = [live.clone(), state.join("private/sandboxes")].into_iter().flat_map(WalkDir::new);
    let files = files.flatten().filter(|entry| entry.path().to_string_lossy().contains("sbx-"));
    let paths = cgroups.chain(files).map(|entry| entry.path().display().to_string());
    processes
        .chain(paths)
        .chain(mounts(state).into_iter().filter(|mount| mount.contains("sbx-")))
        .collect()
}

pub fn mounts(under: &Path) -> Vec<String> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    mounts.lines().filter(|line| line.contains(under.to_str().unwrap())).map(String::from).collect()
}

pub fn loop_devices(under: &Path) -> Vec<String> {
    let devices = fs::read_dir("/sys/block").unwrap().flatten();
    let files = devices
        .filter_map(|device| fs::read_to_string(device.path().join("loop/backing_file")).ok());
    files.filter(|file| file.starts_with(under.to_str().unwrap())).collect()
}

/// Kills a sandbox's gVisor, as a bug in it would.
pub fn crash(id: &str) {
    let sentry = sentry(id);
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(sentry), nix::sys::signal::SIGKILL).unwrap();
    // Its first thread is a zombie before the others have ended.
    super::eventually("gVisor has died", || {
        matches!(&*status(sentry, "State"), "" | "Z")
            && matches!(&*status(sentry, "Threads"), "" | "1")
    });
}

pub fn descriptors(pid: i32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// Has the kernel forget what it has cached of an instance's files, so that they are read anew.
pub fn evict(instance: &str) {
    for folder in cgroups(instance) {
        let _one_of_them_is_there = fs::write(folder.join("memory.force_empty"), "1")
            .or(fs::write(folder.join("memory.reclaim"), "1T"));
    }
}
