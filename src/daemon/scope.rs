//! Whose daemon a command means when it names no state folder: the system's, or the user's own.

use std::ffi::CString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, User, access, geteuid, getgrouplist};

use super::config::Config;

pub const SYSTEM_CONFIG: &str = "/etc/cryobox/config.toml";
const UNIT: &str = "/etc/systemd/system/cryobox.service";

/// True for root, and for users whom the system's daemon admits. A user who has just joined its
/// group counts, so that they are told to log in again rather than given an empty daemon.
pub fn is_system_scope(socket: &Path) -> bool {
    let is_member = || {
        let group = Config::load(Path::new(SYSTEM_CONFIG), true).ok()?.socket_group()?;
        let user = User::from_uid(geteuid()).ok()??;
        Some(getgrouplist(&CString::new(user.name).ok()?, user.gid).ok()?.contains(&group))
    };
    geteuid().is_root() || access(socket, AccessFlags::W_OK).is_ok() || is_member() == Some(true)
}

/// Whether systemd has the job of running the system's daemon.
pub fn has_service() -> bool {
    Path::new("/run/systemd/system").exists() && Path::new(UNIT).exists()
}

/// Our folder in one of the user's XDG folders.
pub fn xdg(variable: &str, in_home: &str) -> Result<PathBuf> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let home = || absolute("HOME").or_else(|| Some(User::from_uid(geteuid()).ok()??.dir));
    let base = absolute(variable).or_else(|| Some(home()?.join(in_home)));
    Ok(base.context("you have no home folder; set HOME, or pass --state-dir")?.join("cryobox"))
}
