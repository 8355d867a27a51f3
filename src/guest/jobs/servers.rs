//! Tells a job that waits for clients from one that may be waiting for a timer.
//!
//! gVisor does not show what a process is blocked in. So a job counts as a server only if each of
//! its processes listens on a TCP port, descends from one that does, reads the output of one
//! (`server | tee log`), or is a wrapper that has children and so waits for them (`npm start`).

use std::collections::{HashMap, HashSet};

use nix::unistd::Pid;

use super::port;
use crate::guest::cgroup::Cgroup;

/// Any other parent may have work of its own to come back to.
const WRAPPERS: &[&str] = &[
    "bash", "cargo", "dash", "go", "make", "npm", "npx", "pnpm", "poetry", "runuser", "sh", "su",
    "sudo", "uv", "yarn",
];

/// The listening sockets, as `/proc/PID/fd` names them.
pub struct Listeners(HashSet<String>);

impl Listeners {
    pub fn now() -> Self {
        Self(port::listeners(None).iter().map(|inode| format!("socket:[{inode}]")).collect())
    }

    pub fn is_server(&self, cgroup: &Cgroup) -> bool {
        if self.0.is_empty() {
            return false;
        }
        let parent = |pid| Some((pid, Pid::from_raw(cgroup.stat(pid)?.ppid)));
        let parents: HashMap<Pid, Pid> = cgroup.members().into_iter().filter_map(parent).collect();
        let listens = |&pid: &Pid| cgroup.open_files(pid).any(|file| self.0.contains(&file));
        let mut serving: HashSet<Pid> = parents.keys().copied().filter(listens).collect();
        let pipe = |pid, fd| cgroup.open_file(pid, fd).filter(|file| file.starts_with("pipe:"));
        let inputs: HashMap<Pid, String> =
            parents.keys().filter_map(|&pid| Some((pid, pipe(pid, 0)?))).collect();

        let mut pending: Vec<Pid> = serving.iter().copied().collect();
        while let Some(server) = pending.pop() {
            let outputs = [1, 2].map(|fd| pipe(server, fd));
            for (&pid, &parent) in &parents {
                let reads = outputs.iter().flatten().any(|pipe| inputs.get(&pid) == Some(pipe));
                if (parent == server || reads) && serving.insert(pid) {
                    pending.push(pid);
                }
            }
        }
        let is_wrapper = |&&pid: &&Pid| {
            let name = cgroup.proc_file(pid, "comm").unwrap_or_default();
            name.split_whitespace().next().is_some_and(|name| WRAPPERS.contains(&name))
        };
        let waiting: HashSet<&Pid> = parents.values().filter(is_wrapper).collect();
        !serving.is_empty()
            && parents.keys().all(|pid| serving.contains(pid) || waiting.contains(pid))
    }
}
