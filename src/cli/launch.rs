//! Starts a daemon on demand.
//!
//! Several clients may do so at once. The state folder's lock picks the winner, and every client
//! then uses that one.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;

use super::client::{connect, unavailable};
use super::{EXIT_ALREADY_RUNNING, systemd};
use crate::api::control::Connection;
use crate::api::control::Result;
use crate::daemon::{AlreadyRunning, Layout, Options};

const TIMEOUT: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(3);
/// A daemon that holds the lock and has no socket is starting, or is stopping and must be replaced.
const RETRY: Duration = Duration::from_millis(200);

pub async fn launch(options: &Options, layout: &Layout) -> Result<Connection> {
    if layout.is_service() {
        return systemd::await_service(layout).await;
    }
    let (deadline, mut next_try) = (Instant::now() + TIMEOUT, Instant::now());
    let (mut attempt, mut by_systemd): (Option<Attempt>, _) = (None, true);
    while Instant::now() < deadline {
        if let Some(connection) = connect(layout).await? {
            return Ok(connection);
        }
        match attempt.as_mut().map(Attempt::outcome).transpose()? {
            Some(Outcome::Lost) => (attempt, next_try) = (None, Instant::now() + RETRY),
            Some(Outcome::NoSystemd) => (attempt, by_systemd) = (None, false),
            None if next_try <= Instant::now() => {
                attempt = Some(Attempt::start(options, layout, by_systemd).map_err(unavailable)?)
            }
            _ => tokio::time::sleep(POLL).await,
        }
    }
    Err(unavailable(format_args!(
        "the daemon did not start within {} s; see {:?}",
        TIMEOUT.as_secs(),
        layout.log()
    )))
}

enum Outcome {
    Pending,
    /// Another daemon had the lock, or ours has come and gone.
    Lost,
    /// The user's systemd would not run it.
    NoSystemd,
}

struct Attempt {
    /// The daemon, or the `systemd-run` that waits for it to be ready.
    child: Option<Child>,
    by_systemd: bool,
    /// Positioned where this attempt's output starts.
    log: File,
}

impl Attempt {
    fn start(options: &Options, layout: &Layout, by_systemd: bool) -> anyhow::Result<Self> {
        layout.create().context("no daemon is running")?;
        let stderr = File::options().append(true).create(true).mode(0o600).open(layout.log())?;
        let mut log = File::open(layout.log())?;
        log.seek(SeekFrom::End(0))?;

        let program = program()?;
        let unit = by_systemd.then(|| systemd::as_user_unit(&program, options, layout)).flatten();
        let by_systemd = unit.is_some();
        let mut command = unit.unwrap_or_else(|| Command::new(program));
        command.arg("serve").current_dir("/").envs(options.variables()).env_remove("NOTIFY_SOCKET");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr);
        // SAFETY: `detach` makes only system calls, which is safe between fork and exec.
        unsafe { command.pre_exec(detach) };
        let child = Some(command.spawn().context("cannot start the daemon")?);
        Ok(Self { child, by_systemd, log })
    }

    /// A daemon that fails for any other reason than the lock gives an error, in its own words.
    fn outcome(&mut self) -> Result<Outcome> {
        let Some(status) = self.child.as_mut().and_then(|child| child.try_wait().ok()?) else {
            return Ok(Outcome::Pending);
        };
        if status.success() || status.code() == Some(EXIT_ALREADY_RUNNING.into()) {
            return Ok(Outcome::Lost);
        }
        let mut output = String::new();
        let _ = (&self.log).take(16 << 10).read_to_string(&mut output);
        let cause = match output.split_once("cryobox: ") {
            Some((_, cause)) if cause.starts_with(&AlreadyRunning.to_string()) => {
                return Ok(Outcome::Lost);
            }
            Some((_, cause)) => cause.split("\nJob for ").next().unwrap_or(cause).trim().into(),
            None if self.by_systemd => return Ok(Outcome::NoSystemd),
            None => status.to_string(),
        };
        Err(unavailable(format_args!("the daemon could not start: {cause}")))
    }
}

impl Drop for Attempt {
    /// A daemon that stops before we do must not stay a zombie.
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            std::thread::spawn(move || child.wait());
        }
    }
}

/// If our file has been replaced by an upgrade, the new one is the one to start.
fn program() -> std::io::Result<PathBuf> {
    let program = std::env::current_exe()?;
    let replaced = program.to_str().and_then(|path| path.strip_suffix(" (deleted)"));
    Ok(replaced.map(PathBuf::from).unwrap_or(program))
}

/// MCP clients signal their server's whole process group, and wait for its pipes to close.
fn detach() -> std::io::Result<()> {
    nix::unistd::setsid()?;
    // SAFETY: the call takes only numbers. Kernels before 5.11 refuse it, which does no harm.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    Ok(())
}
