//! Finds out whether processes survive a checkpoint and a restore on this host, by trying.
//!
//! On some they do not, such as arm64 with pointer authentication. Hibernating would there destroy
//! the work that it is meant to keep.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::engine::sandbox::boot::{BootSpec, Purpose};
use crate::engine::sandbox::live_instance::LiveInstance;
use crate::engine::{Code, Engine, Error, Result, blocking, ids};
use crate::runtime::CheckpointFiles;
use crate::wire::{AgentRequest, Command, JobControl, JobKind, NewJob, ReportOptions, Status};

/// A failure is cached for this long.
const BACKOFF: Duration = Duration::from_secs(600);
const WAIT: Duration = Duration::from_secs(20);

pub struct WakeProbe {
    /// Has an empty file for each runsc that has passed on this machine.
    passed: PathBuf,
    /// By the runsc's digest. Locked during a probe.
    failed: Mutex<HashMap<String, (Instant, Error)>>,
}

impl WakeProbe {
    pub fn new(passed: PathBuf) -> Self {
        Self { passed, failed: Mutex::default() }
    }

    /// The file that marks a pass. A state folder can move to another machine, so its name includes
    /// the architecture and the kernel.
    fn proof(&self, boot_spec: &BootSpec) -> PathBuf {
        let host = nix::sys::utsname::uname().ok();
        let kernel = host.as_ref().map(|host| host.release().to_string_lossy()).unwrap_or_default();
        self.passed.join(format!(
            "{}-{}-{kernel}",
            boot_spec.artifacts.binaries.runsc.name,
            std::env::consts::ARCH
        ))
    }

    /// Fails only if a probe has shown that a sandbox like this one would not wake whole.
    pub async fn check(&self, engine: &Arc<Engine>, boot_spec: BootSpec) -> Result<()> {
        if self.proof(&boot_spec).exists() {
            return Ok(());
        }
        // In a task of its own, the probe cleans up even if nobody waits for it any more.
        let (tasks, engine) = (&engine.tasks, engine.clone());
        let probed = tasks.spawn(async move {
            let probed = engine.wake_probe.run(&engine, &boot_spec, false).await;
            drop(boot_spec);
            engine.storage.collect_garbage().await;
            probed
        });
        match probed.await {
            Ok(Err(error)) if error.code == Code::Conflict => Err(error),
            _ => Ok(()),
        }
    }

    /// Like `check`, but never waits for a probe.
    pub fn known_failure(&self, boot_spec: &BootSpec) -> Option<Error> {
        let failed = self.failed.try_lock().ok()?;
        Some(failed.get(&boot_spec.artifacts.binaries.runsc.name)?.1.clone())
    }

    /// A `Conflict` is a failed wake. Any other error means that it could not be tried.
    pub async fn run(&self, engine: &Engine, boot_spec: &BootSpec, afresh: bool) -> Result<()> {
        let (proof, runsc) = (self.proof(boot_spec), &boot_spec.artifacts.binaries.runsc.name);
        let mut failed = self.failed.lock().await;
        match failed.get(runsc) {
            _ if afresh => {}
            Some((at, error)) if at.elapsed() < BACKOFF => return Err(error.clone()),
            _ if proof.exists() => return Ok(()),
            _ => {}
        }
        let boot_spec = BootSpec { checkpoint: None, ..boot_spec.clone() };
        let (saved, job) = save(engine, &boot_spec).await?;
        match wake(engine, &boot_spec, &saved, job).await {
            Ok(()) => {
                failed.remove(runsc);
                let _ = fs::create_dir_all(&self.passed).and(fs::write(proof, ""));
                Ok(())
            }
            Err(error) if error.code != Code::Internal => Err(error),
            Err(error) => {
                let error = Code::Conflict.because(format!(
                    "this host cannot wake a sandbox ({}), so none hibernates; try a newer gVisor, \
                     or on arm64 start Linux with arm64.nopauth",
                    error.message
                ));
                let _ = fs::remove_file(proof);
                failed.insert(runsc.clone(), (Instant::now(), error.clone()));
                Err(error)
            }
        }
    }
}

/// Returns a checkpoint and the id of a shell job that waits in it, unless the image has no shell.
async fn save(engine: &Engine, boot_spec: &BootSpec) -> Result<(CheckpointFiles, Option<String>)> {
    let mut live = engine.boot(Purpose::Daemon, boot_spec, None, false).await?;
    let saved = async {
        let job = start_shell(&live).await.ok();
        live.freeze().await;
        live.pause().await?;
        let written = live.instance.checkpoint(engine.runtime.new_checkpoint()).await?;
        Ok((blocking(move || Ok(written.seal()?)).await?, job))
    };
    let saved = saved.await;
    engine.discard(live).await;
    saved
}

async fn wake(
    engine: &Engine,
    boot_spec: &BootSpec,
    saved: &CheckpointFiles,
    job: Option<String>,
) -> Result<()> {
    let live = engine.boot(Purpose::Daemon, boot_spec, Some(saved), false).await?;
    let answered = async {
        let Some(job) = job else { return Ok(()) };
        let control = JobControl { stdin: Some("6\n".into()), close_stdin: true, signal: None };
        live.channel.ask::<Status>(&AgentRequest::JobControl { job: job.clone(), control }).await?;
        let report =
            live.report(AgentRequest::Read { job, cursor: None, view: view(WAIT) }, WAIT).await?;
        if report.status == Status::Ok && report.stdout.ends_with("42\n") {
            return Ok(());
        }
        let how = report.error.unwrap_or_else(|| format!("{:?}", report.status));
        Err(Error::internal(format_args!("a process did not survive: {how:.200}")))
    };
    let answered = live.during(answered).await;
    let answered = answered.unwrap_or_else(|| Err(Error::internal(live.exit_cause())));
    engine.discard(live).await;
    answered
}

/// Returns the job's id, once the shell has started and printed its first line.
async fn start_shell(live: &LiveInstance) -> Result<String> {
    let (id, line) = (ids::job(), "echo; read n; echo $((n * 7))".into());
    let work = JobKind::Command(Command { line, keep_stdin: true, ..Command::default() });
    let job =
        NewJob { id: id.clone(), work, envs: Default::default(), timeout_ms: None, piped: false };
    let step = view(Duration::from_millis(20));
    let mut latest = live.report(AgentRequest::Run { job, view: step }, WAIT).await?;
    let began = Instant::now();
    while latest.status == Status::Running && began.elapsed() < WAIT {
        if !latest.stdout.is_empty() {
            return Ok(id);
        }
        latest = live
            .report(AgentRequest::Read { job: id.clone(), cursor: None, view: step }, WAIT)
            .await?;
    }
    Err(Error::internal("the image's shell does not run"))
}

fn view(wait: Duration) -> ReportOptions {
    ReportOptions::raw(wait.as_millis() as u64, 1000)
}
