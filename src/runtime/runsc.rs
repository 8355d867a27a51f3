//! The one module that runs the `runsc` program.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;

use super::binaries::RUNSC_SIDECARS;
use super::confine::{self, Confinement};
use super::disk::Disk;
use super::paths::InstancePaths;
use super::process::{self, Reaper};
use super::{CheckpointFiles, RuntimeBinaries, SYSTEM_PATH};

const TIMEOUT: Duration = Duration::from_secs(60);
/// A checkpoint or restore that is slower than this has hung.
const SLOWEST_BYTES_PER_SECOND: u64 = 5 << 20;

const REMEDY: &str = "\
    run `cryobox setup`, or install gVisor from mid-2024 or later \
    (https://gvisor.dev/docs/user_guide/install/) and set CRYOBOX_RUNSC if it is not on the path";

/// Versions differ too much in how they name themselves, so they are told apart by their flags.
const NEEDED_FLAGS: &[&str] = &["overlay2", "oci-seccomp", "cpu-num-from-quota", "directfs"];
/// Older versions need the first to save a guest that has outside connections. Without the second,
/// newer ones restore those as if they still led somewhere. A runsc with neither is too old.
const CONNECTION_FLAGS: &[(&str, bool)] = &[("net-disconnect-ok", true), (MIGRATION_FLAG, false)];
const MIGRATION_FLAG: &str = "allow-live-tcp-migration";

/// Older versions lack this, and ignore a program's set-user-ID bit.
const SETUID_FLAG: &str = "allow-suid";

/// runsc has ended with an error, which is not for want of disk space.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct RunscFailure {
    cause: String,
    /// The checkpoint was made on a CPU with features that this one lacks.
    pub is_for_other_cpu: bool,
    /// A save has failed because this host file is open, and has been deleted or replaced.
    pub stale_file: Option<String>,
}

/// runsc, as applied to one instance.
pub struct Runsc {
    pub paths: InstancePaths,
    pub binaries: RuntimeBinaries,
    pub reaper: Reaper,
    /// The flags that depend on its version. Only a boot needs them.
    pub version_flags: Vec<String>,
}

/// Caches the version-dependent flags of each runsc, by its digest.
#[derive(Default)]
pub struct VersionFlags(Mutex<HashMap<String, Vec<String>>>);

impl VersionFlags {
    pub async fn of(&self, binaries: &RuntimeBinaries, reaper: &Reaper) -> Result<Vec<String>> {
        if let Some(known) = self.0.lock().get(&binaries.runsc.name) {
            return Ok(known.clone());
        }
        let version_flags =
            version_flags(&query(&binaries.runsc_program(), "flags", reaper).await?);
        ensure!(!version_flags.is_empty(), "the sandbox's runsc does not list its flags");
        self.insert(binaries, version_flags.clone());
        Ok(version_flags)
    }

    pub fn insert(&self, binaries: &RuntimeBinaries, version_flags: Vec<String>) {
        self.0.lock().insert(binaries.runsc.name.clone(), version_flags);
    }
}

impl Runsc {
    pub async fn create(
        &self,
        confinement: &Confinement,
        disk: &Disk,
        stdin: File,
        stdout: File,
    ) -> Result<()> {
        let mut command = self.with_flags(
            confinement.command(&self.binaries.runsc_program())?,
            Some(disk),
            "create",
        );
        command.arg("--bundle").arg(&self.paths.folder);
        command.arg("--pid-file").arg(self.paths.pid_file());
        command.arg(&self.paths.name).stdin(stdin).stdout(stdout);
        self.run(command, "create", TIMEOUT).await
    }

    pub async fn start(&self, disk: &Disk) -> Result<()> {
        let mut command = self.start_command(disk, "start")?;
        command.arg(&self.paths.name);
        self.run(command, "start", TIMEOUT).await
    }

    pub async fn restore(
        &self,
        disk: &Disk,
        checkpoint: &CheckpointFiles,
        background: bool,
    ) -> Result<()> {
        let mut command = self.start_command(disk, "restore")?;
        command.args(background.then_some("--background"));
        command.args(["--detach", "--image-path"]).arg(&checkpoint.files.path);
        command.arg("--bundle").arg(&self.paths.folder).arg(&self.paths.name);
        self.run(command, "restore", transfer_timeout(checkpoint.size)).await
    }

    /// Without `--leave-running`, a checkpoint that fails would end the sandbox.
    pub async fn checkpoint(&self, into: &Path, bytes: u64) -> Result<()> {
        let mut command = self.command("checkpoint");
        command.args(["--leave-running", "--compression=none", "--image-path"]).arg(into);
        command.arg(&self.paths.name);
        self.run(command, "checkpoint", transfer_timeout(bytes)).await
    }

    pub async fn pause(&self) -> Result<()> {
        self.run_plain("pause").await
    }

    pub async fn resume(&self) -> Result<()> {
        self.run_plain("resume").await
    }

    /// Returns when the program has ended.
    pub async fn exec(
        &self,
        program: Vec<String>,
        [stdin, stdout, stderr]: [Stdio; 3],
        limit: Duration,
    ) -> Result<()> {
        let mut command = self.command("exec");
        // With no HOME, runsc would look for one in the guest's own /etc/passwd.
        command.args(["--env=HOME=/", &self.paths.name]).args(program);
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        self.run(command, "exec", limit).await
    }

    fn command(&self, verb: &str) -> Command {
        self.with_flags(process::command(self.binaries.runsc_program()), None, verb)
    }

    fn start_command(&self, disk: &Disk, verb: &str) -> Result<Command> {
        let mut command = process::command(self.binaries.runsc_program());
        if self.binaries.options.linked {
            let (netns_pid, log) = (Some(self.paths.sentry()?.as_raw()), Some(self.paths.log()));
            command = Confinement { netns_pid, log, ..Confinement::default() }
                .command(&self.binaries.runsc_program())?;
        }
        Ok(self.with_flags(command, Some(disk), verb))
    }

    fn with_flags(&self, command: Command, disk: Option<&Disk>, verb: &str) -> Command {
        let with_path = |flag: &str, path: &Path| {
            OsString::from_iter([flag.into(), path.into()] as [OsString; 2])
        };
        let mut command = detached(command);
        command.current_dir(&self.paths.folder);
        if !self.binaries.options.directfs && self.binaries.runsc.path.join(RUNSC_SIDECARS).exists()
        {
            // runsc then starts its sidecar programs as the user nobody, who cannot reach them by
            // their real path.
            let sidecars = Path::new("/proc/self/cwd").join(RUNSC_SIDECARS);
            command
                .current_dir(&self.binaries.runsc.path)
                .env("GVISOR_SIDECAR_BINARIES_DIR", sidecars);
        }
        command
            .arg(with_path("--root=", &self.paths.runsc_root()))
            .arg(with_path("--log=", &self.paths.log()))
            .args(disk.map(|_| with_path("--panic-log=", &self.paths.panic_log())))
            .args(disk.map(|disk| format!("--overlay2={}", disk.overlay2())))
            .arg(format!("--directfs={}", self.binaries.options.directfs))
            .arg(if self.binaries.options.linked { "--network=sandbox" } else { "--network=none" })
            .args(["--log-format=json", "--platform=systrap"])
            .args(&self.version_flags)
            .args(["--oci-seccomp", "--cpu-num-from-quota", verb]);
        command
    }

    async fn run_plain(&self, verb: &str) -> Result<()> {
        let mut command = self.command(verb);
        command.arg(&self.paths.name);
        self.run(command, verb, TIMEOUT).await
    }

    async fn run(&self, command: Command, verb: &str, timeout: Duration) -> Result<()> {
        // Some failures write nothing to the log, whose last error is then an earlier command's.
        let earlier = self.paths.log().metadata().map_or(0, |log| log.len());
        let status =
            self.reaper.run(command, timeout).await.with_context(|| format!("runsc {verb}"))?;
        if status.success() {
            return Ok(());
        }
        let cause = super::panic::summary(&self.paths)
            .or_else(|| last_error(&self.paths.log(), earlier))
            .unwrap_or(status.to_string());
        ensure!(
            !cause.contains("sidecar"),
            "runsc needs its {RUNSC_SIDECARS} folder beside it ({cause}); install all of gVisor's release, and run `cryobox stop`"
        );
        // runsc gives its errors only as text, and this is the one place that reads them.
        let error = match cause.contains("no space left on device") {
            true => anyhow!(io::Error::new(ErrorKind::StorageFull, cause)),
            false => anyhow!(RunscFailure {
                is_for_other_cpu: cause.contains("incompatible FeatureSet"),
                stale_file: stale_file(&cause),
                cause
            }),
        };
        Err(error.context(format!("runsc {verb} failed")))
    }
}

fn stale_file(cause: &str) -> Option<String> {
    let signs = ["invalidated dentries", "dead dentry", "only deleted dentries"];
    let path = cause.split_once("gofer.dentry(\"")?.1.split_once("\").")?.0;
    signs.iter().any(|sign| cause.contains(sign)).then(|| format!("{path:.300}"))
}

/// Older versions reset a guest's outside connections as they save it, even if it runs on.
pub fn keeps_connections(version_flags: &[String]) -> bool {
    version_flags.iter().any(|flag| flag.contains(MIGRATION_FLAG))
}

pub fn has_setuid(version_flags: &[String]) -> bool {
    version_flags.iter().any(|flag| flag.contains(SETUID_FLAG))
}

pub fn transfer_timeout(bytes: u64) -> Duration {
    2 * TIMEOUT + Duration::from_secs(bytes / SLOWEST_BYTES_PER_SECOND)
}

pub struct RunscInfo {
    pub path: PathBuf,
    pub version: String,
    pub sizes_overlays: bool,
    pub version_flags: Vec<String>,
}

/// The host's runsc, if that is recent enough.
pub async fn find(named: Option<&Path>, reaper: &Reaper) -> Result<RunscInfo> {
    let program = locate(named).with_context(|| format!("runsc is not installed; {REMEDY}"))?;
    let (version, flags) =
        tokio::try_join!(query(&program, "--version", reaper), query(&program, "flags", reaper))?;
    let version_flags = version_flags(&flags);
    let missing = NEEDED_FLAGS.iter().find(|flag| !lists(&flags, flag));
    if let Some(flag) = missing.or(version_flags.is_empty().then_some(&CONNECTION_FLAGS[0].0)) {
        bail!("{program:?} is too old or is not runsc: it has no --{flag}; {REMEDY}");
    }
    let version = version.lines().next().unwrap_or_default().into();
    Ok(RunscInfo {
        path: program,
        version,
        sizes_overlays: flags.contains("size={size}"),
        version_flags,
    })
}

async fn query(program: &Path, argument: &str, reaper: &Reaper) -> Result<String> {
    let mut command = process::command(program);
    command.arg(argument);
    let printed = output(command, reaper).await;
    Ok(printed.map_err(|error| anyhow!("cannot run {program:?}: {error}; {REMEDY}"))?.1)
}

/// Older versions lack the command, and cannot pin features either.
pub async fn cpu_features(program: &Path, reaper: &Reaper) -> Vec<String> {
    let printed = query(program, "cpu-features", reaper).await.unwrap_or_default();
    let is_list = printed.contains(',') && !printed.trim().contains(char::is_whitespace);
    printed.trim().split(',').filter(|_| is_list).map(String::from).collect()
}

fn lists(flags: &str, flag: &str) -> bool {
    flags.split_whitespace().any(|word| word.strip_prefix('-') == Some(flag))
}

fn version_flags(flags: &str) -> Vec<String> {
    let wanted = CONNECTION_FLAGS.iter().chain(&[(SETUID_FLAG, true)]);
    let known = wanted.filter(|(flag, _)| lists(flags, flag));
    known.map(|(flag, value)| format!("--{flag}={value}")).collect()
}

/// Whether an ordinary user may make the namespaces in which runsc runs.
pub async fn check_namespaces(reaper: &Reaper) -> Result<()> {
    let mut command = Confinement::default().command(Path::new("/proc/self/exe"))?;
    command.arg("--version");
    let (status, printed) = output(command, reaper).await?;
    ensure!(
        status.success(),
        "without root, sandboxes need user namespaces, and this host refuses them ({}); {}; or use \
         the cryobox service",
        printed.trim().trim_start_matches("cryobox: "),
        confine::namespace_remedy()
    );
    Ok(())
}

/// No descriptor is a pipe: the sandbox would inherit it, and hold it open for good.
fn detached(mut command: Command) -> Command {
    command.env_clear().env("PATH", SYSTEM_PATH).current_dir("/").process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

async fn output(command: Command, reaper: &Reaper) -> std::io::Result<(ExitStatus, String)> {
    let mut file = File::from(memfd_create("runsc", MFdFlags::MFD_CLOEXEC)?);
    let mut command = detached(command);
    command.stdout(file.try_clone()?).stderr(file.try_clone()?);
    Ok((reaper.run(command, TIMEOUT).await?, tail(&mut file, 1 << 20)?))
}

/// MCP clients start their servers with a bare environment, so the usual folders are searched as
/// well as `PATH`.
fn locate(named: Option<&Path>) -> Option<PathBuf> {
    let name = named.unwrap_or(Path::new("runsc"));
    if name.is_absolute() {
        return Some(name.into());
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(std::env::split_paths(SYSTEM_PATH));
    let own = std::env::home_dir().map(|home| home.join(".local/bin"));
    folders
        .chain(own)
        .map(|folder| folder.join(name))
        .find(|candidate| candidate.is_absolute() && candidate.is_file())
}

fn last_error(log: &Path, from: u64) -> Option<String> {
    let mut log = File::open(log).ok()?;
    let added = log.metadata().ok()?.len().saturating_sub(from);
    let text = tail(&mut log, added.min(16 << 10)).ok()?;
    let mut entries =
        text.lines().rev().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    entries.find(|entry| entry["level"] == "error")?["msg"]
        .as_str()
        .map(|message| message.trim().into())
}

pub fn tail(file: &mut File, bytes: u64) -> std::io::Result<String> {
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(bytes)))?;
    let mut text = Vec::new();
    file.take(bytes).read_to_end(&mut text)?;
    Ok(String::from_utf8_lossy(&text).into())
}
