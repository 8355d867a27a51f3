//! Prepares a freshly started guest: its working folder, `/etc` files, cgroups and capabilities.

use std::{fs, io};

use anyhow::Context;
use caps::{CapSet, Capability};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};

use super::cgroup::CgroupRoot;
use super::environment;
use crate::wire::{GATEWAY, HOSTNAME, PRELOAD, TMP_PLACEHOLDER};

pub fn prepare() -> anyhow::Result<CgroupRoot> {
    set_umask();
    // After a reboot, all files are the user's own.
    if fs::metadata(TMP_PLACEHOLDER).is_ok_and(|placeholder| placeholder.len() == 0) {
        environment::workdir();
        write_host_files();
    }
    let _ = fs::remove_file(TMP_PLACEHOLDER);
    let _ = fs::rename(format!("/etc/{}", PRELOAD[1]), format!("/etc/{}", PRELOAD[0]));
    let _ = move_nodedir_setting();
    let _ = super::helpers::df::install();
    // Lets a debugger attach to any process of its user's. CAP_SYS_PTRACE would let it catch a
    // child of ours before the exec, while that has our memory and descriptors.
    let _ = fs::write("/proc/sys/kernel/yama/ptrace_scope", "0");
    let cgroups = CgroupRoot::mount().context("mounting the guest's cgroups")?;
    drop_admin_for_children().context("dropping capabilities")?;
    // Blocked before there is a second thread, so that exits are only ever read as events.
    SigSet::from(Signal::SIGCHLD).thread_block()?;
    Ok(cgroups)
}

pub fn set_umask() {
    umask(Mode::from_bits_truncate(0o022));
}

/// Writes the files that programs expect of a host. Code can run without them, so an image that
/// has no room for one still boots.
fn write_host_files() {
    let _ = fs::create_dir_all("/etc");
    let hosts = format!("127.0.0.1\tlocalhost {HOSTNAME}\n::1\tlocalhost ip6-localhost\n");
    let (hostname, resolver) = (format!("{HOSTNAME}\n"), format!("nameserver {GATEWAY}\n"));
    for (path, text) in
        [("/etc/hosts", &*hosts), ("/etc/hostname", &hostname), ("/etc/resolv.conf", &resolver)]
    {
        let _ = fs::remove_file(path);
        let _ = fs::write(path, text);
    }
}

/// Images from an earlier `node` recipe have a setting in their npmrc that npm warns of at every
/// command. This puts it where the recipe now does.
fn move_nodedir_setting() -> io::Result<()> {
    const NPMRC: &str = "/opt/node/lib/node_modules/npm/npmrc";
    const GYP: &str = "/opt/node/lib/node_modules/npm/node_modules/node-gyp/bin/node-gyp.js";
    const SETTING: &str = "nodedir=/opt/node\n";
    let settings = fs::read_to_string(NPMRC)?;
    if settings.contains(SETTING) {
        let line = "\nprocess.env.npm_config_nodedir ??= '/opt/node'\nprocess.title";
        fs::write(GYP, fs::read_to_string(GYP)?.replacen("\nprocess.title", line, 1))?;
        fs::write(NPMRC, settings.replace(SETTING, ""))?;
    }
    Ok(())
}

/// The guest agent keeps CAP_SYS_ADMIN to make namespaces. Programs that it starts never get it.
fn drop_admin_for_children() -> Result<(), caps::errors::CapsError> {
    caps::clear(None, CapSet::Inheritable)?;
    caps::drop(None, CapSet::Bounding, Capability::CAP_SYS_PTRACE)?;
    caps::drop(None, CapSet::Bounding, Capability::CAP_SYS_ADMIN)
}
