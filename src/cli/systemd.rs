//! Has systemd run the daemon, where there is one to do so.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::unistd::geteuid;

use super::client::{connect, unavailable};
use crate::api::control::Connection;
use crate::api::control::Result;
use crate::daemon::{Layout, Options};

/// For a service that is stopping or starting. MCP clients give up after a minute.
const RESTART_TIMEOUT: Duration = Duration::from_secs(50);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(20);
const SYSTEMD_RUN: &str = "/usr/bin/systemd-run";
const PASSED_ON: &[&str] = &["CRYOBOX_LOG", "HOME", "PATH", "XDG_CONFIG_HOME", "XDG_STATE_HOME"];

/// Root starts the service. Others can only wait to see whether it comes back.
pub async fn await_service(layout: &Layout) -> Result<Connection> {
    if geteuid().is_root() {
        systemctl("start").await;
    }
    let (since, mut next_check) = (Instant::now(), Duration::ZERO);
    while since.elapsed() < RESTART_TIMEOUT {
        if let Some(connection) = connect(layout).await? {
            return Ok(connection);
        }
        if since.elapsed() > next_check + CHECK_INTERVAL {
            next_check = since.elapsed();
            if !["activating", "active", "deactivating"]
                .contains(&systemctl("is-active").await.trim())
            {
                break;
            }
        }
        tokio::time::sleep(POLL).await;
    }
    Err(unavailable(
        "the cryobox service is not running; start it with `sudo systemctl start cryobox`, and if \
         that fails see `sudo journalctl -u cryobox`",
    ))
}

/// Returns what it printed.
async fn systemctl(verb: &str) -> String {
    let mut command = Command::new("systemctl");
    command.args([verb, "cryobox"]).stdin(Stdio::null());
    let output = tokio::task::spawn_blocking(move || command.output().ok()).await.ok().flatten();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into()).unwrap_or_default()
}

/// A command that runs `program` as a unit of an ordinary user's own systemd, which gives it a
/// cgroup, and at logout the time to hibernate its sandboxes.
///
/// Each daemon has a new unit, since an old one cannot start while sandboxes are left in it.
pub fn as_user_unit(program: &Path, options: &Options, layout: &Layout) -> Option<Command> {
    // MCP clients pass on almost no environment.
    let runtime_dir = PathBuf::from(format!("/run/user/{}", geteuid()));
    let has_manager =
        runtime_dir.join("systemd/private").exists() && Path::new(SYSTEMD_RUN).exists();
    if geteuid().is_root() || !has_manager {
        return None;
    }
    let mut command = Command::new(SYSTEMD_RUN);
    command.env("XDG_RUNTIME_DIR", runtime_dir).args(["--user", "--quiet", "--collect"]);
    command.arg(format!("--unit=cryobox-{}", hex::encode(rand::random::<[u8; 4]>())));
    let log = format!("StandardError=append:{}", layout.log().to_str()?);
    let properties = [
        "Description=cryobox sandboxes",
        "Type=notify",
        "Delegate=yes",
        "KillMode=process",
        "TasksMax=infinity",
        "TimeoutStopSec=30min",
        &log,
    ];
    command.args(properties.map(|property| format!("--property={property}")));
    let present = PASSED_ON.iter().filter_map(|&name| Some((name, std::env::var_os(name)?)));
    for (name, value) in present.chain(options.variables().map(|(name, path)| (name, path.into())))
    {
        command.arg(format!("--setenv={name}={}", value.to_str()?));
    }
    command.arg("--").arg(program);
    Some(command)
}
