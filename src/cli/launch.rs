//! Starts a daemon on demand.
//!
//! Several clients may do so at once. The state folder's lock picks the winner, and every client
//! then uses that one.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;

use super::EXIT_ALREADY_RUNNING;
use super::client::{connect, unavailable};
use crate::daemon::control::Link;
use crate::daemon::{self, Layout, Options};
use crate::engine::Result;

const LIMIT: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(3);
/// A daemon that holds the lock and has no socket is starting, or is stopping and must be replaced.
const RETRY: Duration = Duration::from_millis(200);
const MAX_LOG_BYTES: u64 = 10 << 20;

pub async fn launch(options: &Options, layout: &Layout) -> Result<Link> {
    let (deadline, mut next_try) = (Instant::now() + LIMIT, Instant::now());
    let mut attempt: Option<Attempt> = None;
    while Instant::now() < deadline {
        if let Some(link) = connect(layout).await? {
            return Ok(link);
        }
        match attempt.as_mut().map(Attempt::has_lost).transpose()? {
            Some(true) => (attempt, next_try) = (None, Instant::now() + RETRY),
            None if next_try <= Instant::now() => {
                attempt = Some(Attempt::start(options, layout).map_err(unavailable)?)
            }
            _ => tokio::time::sleep(POLL).await,
        }
    }
    Err(unavailable(format_args!(
        "the daemon did not start within {} s; see {:?}",
        LIMIT.as_secs(),
        layout.log()
    )))
}

struct Attempt {
    child: Option<Child>,
    /// Positioned where this attempt's output starts.
    log: File,
}

impl Attempt {
    fn start(options: &Options, layout: &Layout) -> anyhow::Result<Self> {
        daemon::check_root().context("no daemon is running")?;
        layout.create()?;
        if fs::metadata(layout.log()).is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
            fs::rename(layout.log(), layout.log().with_extension("log.old"))?;
        }
        let stderr = File::options().append(true).create(true).mode(0o600).open(layout.log())?;
        let mut log = File::open(layout.log())?;
        log.seek(SeekFrom::End(0))?;

        // If our file has been replaced by an upgrade, the new one is the one to start.
        let program = std::env::current_exe()?;
        let mut command = Command::new(
            program
                .to_str()
                .and_then(|path| path.strip_suffix(" (deleted)"))
                .map_or(&*program, AsRef::as_ref),
        );
        command
            .arg("serve")
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(stderr);
        let settings = [
            ("CRYOBOX_STATE_DIR", &options.state_dir),
            ("CRYOBOX_CONFIG", &options.config),
            ("CRYOBOX_RUNSC", &options.runsc),
        ];
        command
            .envs(settings.into_iter().filter_map(|(name, value)| Some((name, value.as_ref()?))));
        // SAFETY: `detach` makes only system calls, which is safe between fork and exec.
        unsafe { command.pre_exec(detach) };
        Ok(Self { child: Some(command.spawn().context("cannot start the daemon")?), log })
    }

    /// Whether another daemon had the lock. Any other exit is an error, in the daemon's own words.
    fn has_lost(&mut self) -> Result<bool> {
        let Some(status) = self.child.as_mut().and_then(|child| child.try_wait().ok()?) else {
            return Ok(false);
        };
        if status.code() == Some(EXIT_ALREADY_RUNNING.into()) {
            return Ok(true);
        }
        let mut said = String::new();
        let _ = (&self.log).take(16 << 10).read_to_string(&mut said);
        let cause = said
            .split_once("cryobox: ")
            .map_or(status.to_string(), |(_, cause)| cause.trim().into());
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

/// MCP clients signal their server's whole process group, and wait for its pipes to close.
fn detach() -> std::io::Result<()> {
    nix::unistd::setsid()?;
    // SAFETY: the call takes only numbers. Kernels before 5.11 refuse it, which does no harm.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    Ok(())
}
