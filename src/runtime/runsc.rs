//! The one module that runs the `runsc` program.

use std::ffi::OsString;
use std::fmt;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;

use super::process::Reaper;
use super::{SYSTEM_PATH, Settings};

const LIMIT: Duration = Duration::from_secs(60);
const REMEDY: &str = "\
    run scripts/quickstart.sh, or install gVisor from mid-2024 or later \
    (https://gvisor.dev/docs/user_guide/install/) and set CRYOBOX_RUNSC if it is not on the path";

/// Versions differ too much in how they name themselves, so they are told apart by their flags.
const NEEDED_FLAGS: &[&str] =
    &["overlay2", "oci-seccomp", "cpu-num-from-quota", "directfs", "net-disconnect-ok"];

/// A sandbox as runsc knows it.
pub struct Bundle {
    pub id: String,
    pub folder: PathBuf,
    /// The folder in which gVisor keeps the overlay's data.
    pub disk: PathBuf,
}

impl Bundle {
    fn log(&self) -> PathBuf {
        self.folder.join("runsc.log")
    }
}

pub struct Runsc {
    program: PathBuf,
    version: String,
    live: PathBuf,
    directfs: bool,
    reaper: Reaper,
}

impl Runsc {
    pub async fn find(settings: &Settings, reaper: Reaper) -> Result<Self> {
        let program = locate(settings.runsc.as_deref())
            .with_context(|| format!("runsc is not installed; {REMEDY}"))?;
        let mut runsc = Self {
            program,
            version: String::new(),
            live: settings.live.clone(),
            directfs: settings.directfs,
            reaper,
        };
        let version = runsc.output("--version").await?;
        runsc.version = version.lines().next().unwrap_or_default().into();
        let flags = runsc.output("flags").await?;
        let has =
            |flag: &&str| flags.split_whitespace().any(|word| word.strip_prefix('-') == Some(flag));
        if let Some(flag) = NEEDED_FLAGS.iter().find(|flag| !has(flag)) {
            bail!("{:?} is too old or is not runsc: it has no --{flag}; {REMEDY}", runsc.program);
        }
        Ok(runsc)
    }

    /// Returns the sandbox's main process.
    pub async fn create(&self, bundle: &Bundle, stdin: File, stdout: File) -> Result<Pid> {
        let pid_file = bundle.folder.join("pid");
        let mut command = self.command(bundle, "create");
        command
            .arg("--bundle")
            .arg(&bundle.folder)
            .arg("--pid-file")
            .arg(&pid_file)
            .stdin(stdin)
            .stdout(stdout);
        self.run(command, bundle, "create").await?;
        let pid =
            fs::read_to_string(&pid_file)?.trim().parse().context("reading runsc's pid file")?;
        Ok(Pid::from_raw(pid))
    }

    pub async fn start(&self, bundle: &Bundle) -> Result<()> {
        self.run(self.command(bundle, "start"), bundle, "start").await
    }

    pub async fn pause(&self, bundle: &Bundle) -> Result<()> {
        self.run(self.command(bundle, "pause"), bundle, "pause").await
    }

    pub async fn resume(&self, bundle: &Bundle) -> Result<()> {
        self.run(self.command(bundle, "resume"), bundle, "resume").await
    }

    /// The places where the sandbox's control socket may be.
    pub fn sockets(&self, id: &str) -> impl Iterator<Item = PathBuf> {
        sockets(&self.live, id)
    }

    /// No descriptor is a pipe: the sandbox would inherit it, and hold it open for good.
    fn bare_command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.env_clear().env("PATH", SYSTEM_PATH).current_dir("/").process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    fn command(&self, bundle: &Bundle, verb: &str) -> Command {
        let with_path =
            |flag: &str, path: PathBuf| OsString::from_iter([flag.into(), path.into_os_string()]);
        let mut command = self.bare_command();
        command
            .arg(with_path("--root=", self.live.join("runsc")))
            .arg(with_path("--log=", bundle.log()))
            .arg(with_path("--overlay2=root:dir=", bundle.disk.clone()))
            .arg(format!("--directfs={}", self.directfs))
            .args(["--log-format=json", "--platform=systrap", "--network=none"])
            .args(["--oci-seccomp", "--cpu-num-from-quota", "--net-disconnect-ok", verb]);
        command
    }

    async fn run(&self, mut command: Command, bundle: &Bundle, verb: &str) -> Result<()> {
        command.arg(&bundle.id);
        let status =
            self.reaper.run(command, LIMIT).await.with_context(|| format!("runsc {verb}"))?;
        ensure!(
            status.success(),
            "runsc {verb} failed: {}",
            last_error(&bundle.log()).unwrap_or(status.to_string())
        );
        Ok(())
    }

    async fn output(&self, argument: &str) -> Result<String> {
        let mut file = File::from(memfd_create("runsc", MFdFlags::MFD_CLOEXEC)?);
        let mut command = self.bare_command();
        command.arg(argument).stdout(file.try_clone()?).stderr(file.try_clone()?);
        if let Err(error) = self.reaper.run(command, LIMIT).await {
            bail!("cannot run {:?}: {error}; {REMEDY}", self.program);
        }
        Ok(tail(&mut file, 1 << 20)?)
    }
}

impl fmt::Display for Runsc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.program.display(), self.version)
    }
}

/// The files that runsc keeps for a sandbox outside its bundle.
pub fn files(live: &Path, id: &str) -> Vec<PathBuf> {
    let state = ["state", "lock"].map(|kind| live.join(format!("runsc/{id}_sandbox:{id}.{kind}")));
    state.into_iter().chain(sockets(live, id)).collect()
}

/// runsc uses the first of these whose path is short enough for a socket.
fn sockets(live: &Path, id: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let name = format!("runsc-{id}.sock");
    [live.join("runsc"), "/var/run".into(), "/tmp".into()]
        .into_iter()
        .map(move |folder| folder.join(&name))
}

/// MCP clients start their servers with a bare environment, so the usual places count too.
fn locate(named: Option<&Path>) -> Option<PathBuf> {
    let name = named.unwrap_or(Path::new("runsc"));
    if name.is_absolute() {
        return Some(name.into());
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(std::env::split_paths(SYSTEM_PATH));
    folders
        .map(|folder| folder.join(name))
        .find(|candidate| candidate.is_absolute() && candidate.is_file())
}

fn last_error(log: &Path) -> Option<String> {
    let text = tail(&mut File::open(log).ok()?, 16 << 10).ok()?;
    let mut entries =
        text.lines().rev().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    entries.find(|entry| entry["level"] == "error")?["msg"]
        .as_str()
        .map(|message| message.trim().into())
}

fn tail(file: &mut File, bytes: u64) -> std::io::Result<String> {
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(bytes)))?;
    let mut text = Vec::new();
    file.take(bytes).read_to_end(&mut text)?;
    Ok(String::from_utf8_lossy(&text).into())
}
