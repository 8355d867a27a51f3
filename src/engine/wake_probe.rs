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

use super::awake::Awake;
use super::boot::Plan;
use super::{Code, Engine, Error, Result, blocking, ids};
use crate::runtime::Checkpoint;
use crate::wire::{Command, Control, NewJob, Report, Request, Status, View, Work};

/// A failure is believed for this long.
const DISTRUST: Duration = Duration::from_secs(600);
const WAIT: Duration = Duration::from_secs(20);

pub struct Verdicts {
    /// Has an empty file for each runsc that has passed on this machine.
    passed: PathBuf,
    /// By the runsc's digest. Locked during a probe.
    failed: Mutex<HashMap<String, (Instant, Error)>>,
}

impl Verdicts {
    pub fn new(passed: PathBuf) -> Self {
        Self { passed, failed: Mutex::default() }
    }

    /// A state folder can move to another machine, so the name says which this is.
    fn proof(&self, plan: &Plan) -> PathBuf {
        let host = nix::sys::utsname::uname().ok();
        let kernel = host.as_ref().map(|host| host.release().to_string_lossy()).unwrap_or_default();
        self.passed.join(format!(
            "{}-{}-{kernel}",
            plan.holds.kit.runsc.name,
            std::env::consts::ARCH
        ))
    }
}

impl Engine {
    /// Fails only if a probe has shown that a sandbox like this one would not wake whole.
    pub(super) async fn check_wakes(self: Arc<Self>, plan: Plan) -> Result<()> {
        if self.wake_verdicts.proof(&plan).exists() {
            return Ok(());
        }
        // In a task of its own, it clears up even if nobody waits for it any more.
        let probed = self.tasks.clone().spawn(async move {
            let probed = self.probe_wake(&plan, false).await;
            drop(plan);
            self.tidy().await;
            probed
        });
        match probed.await {
            Ok(Err(error)) if error.code == Code::Conflict => Err(error),
            _ => Ok(()),
        }
    }

    /// Like `check_wakes`, but never waits for a probe.
    pub(super) fn known_not_to_wake(&self, plan: &Plan) -> Option<Error> {
        let failed = self.wake_verdicts.failed.try_lock().ok()?;
        Some(failed.get(&plan.holds.kit.runsc.name)?.1.clone())
    }

    /// A `Conflict` is a failed wake. Any other error means that it could not be tried.
    pub(super) async fn probe_wake(&self, plan: &Plan, afresh: bool) -> Result<()> {
        let (proof, runsc) = (self.wake_verdicts.proof(plan), &plan.holds.kit.runsc.name);
        let mut failed = self.wake_verdicts.failed.lock().await;
        match failed.get(runsc) {
            _ if afresh => {}
            Some((at, error)) if at.elapsed() < DISTRUST => return Err(error.clone()),
            _ if proof.exists() => return Ok(()),
            _ => {}
        }
        let plan = Plan { checkpoint: None, ..plan.clone() };
        let (saved, job) = self.save_probe(&plan).await?;
        match self.wake_probe(&plan, &saved, job).await {
            Ok(()) => {
                failed.remove(runsc);
                let _ = fs::create_dir_all(&self.wake_verdicts.passed).and(fs::write(proof, ""));
                Ok(())
            }
            Err(error) if error.code != Code::Internal => Err(error),
            Err(error) => {
                let error = Code::Conflict.because(format!(
                    "this host cannot wake a sandbox ({}), so none hibernates; try a newer gVisor, \
                     or on arm64 start Linux with arm64.nopauth",
                    error.cause()
                ));
                let _ = fs::remove_file(proof);
                failed.insert(runsc.clone(), (Instant::now(), error.clone()));
                Err(error)
            }
        }
    }

    /// Gives the id of a shell that waits in the checkpoint, unless the image has none.
    async fn save_probe(&self, plan: &Plan) -> Result<(Checkpoint, Option<String>)> {
        let mut awake = self.boot(None, plan, None, false).await?;
        let saved = async {
            let job = start_shell(&awake).await.ok();
            awake.freeze().await;
            awake.pause().await?;
            let written = awake.instance.checkpoint(self.runtime.new_checkpoint()).await?;
            Ok((blocking(move || Ok(written.seal()?)).await?, job))
        };
        let saved = saved.await;
        self.discard(awake).await;
        saved
    }

    async fn wake_probe(&self, plan: &Plan, saved: &Checkpoint, job: Option<String>) -> Result<()> {
        let awake = self.boot(None, plan, Some(saved), false).await?;
        let answered = async {
            let Some(job) = job else { return Ok(()) };
            let control = Control { stdin: Some("6\n".into()), close_stdin: true, signal: None };
            awake.channel.ask::<Status>(&Request::Control { job: job.clone(), control }).await?;
            let report =
                report(&awake, Request::Read { job, cursor: None, view: view(WAIT) }).await?;
            if report.status == Status::Ok && report.stdout.ends_with("42\n") {
                return Ok(());
            }
            let how = report.error.unwrap_or_else(|| format!("{:?}", report.status));
            Err(Error::internal(format_args!("a process did not survive: {how:.200}")))
        };
        let answered = awake.during(answered).await;
        let answered = answered.unwrap_or_else(|| Err(Error::internal(awake.cause_of_death())));
        self.discard(awake).await;
        answered
    }

    async fn discard(&self, awake: Box<Awake>) {
        let name = awake.instance.name().to_owned();
        drop(awake);
        self.destroy(&name).await;
    }
}

/// Returns the job's id, once the shell is deep in its own code.
async fn start_shell(awake: &Awake) -> Result<String> {
    let (id, line) = (ids::job(), "echo; read n; echo $((n * 7))".into());
    let work = Work::Command(Command { line, keep_stdin: true, ..Command::default() });
    let job =
        NewJob { id: id.clone(), work, envs: Default::default(), timeout_ms: None, piped: false };
    let step = view(Duration::from_millis(20));
    let mut latest = report(awake, Request::Run { job, view: step }).await?;
    let began = Instant::now();
    while latest.status == Status::Running && began.elapsed() < WAIT {
        if !latest.stdout.is_empty() {
            return Ok(id);
        }
        latest = report(awake, Request::Read { job: id.clone(), cursor: None, view: step }).await?;
    }
    Err(Error::internal("the image's shell does not run"))
}

async fn report(awake: &Awake, request: Request) -> Result<Report> {
    Ok(awake.channel.send(&request, &[], WAIT).await?.answer().await?.0)
}

fn view(wait: Duration) -> View {
    View { wait_ms: wait.as_millis() as u64, max_bytes: 1000, raw: true }
}
