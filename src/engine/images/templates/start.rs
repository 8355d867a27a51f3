//! Runs a template's start command until its ready command succeeds, and keeps that moment as a
//! snapshot. The snapshot is named after the image's digest, so all tags of a build share it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{BuildEvent, BuildPhase, Launch};
use crate::engine::images::build::login_shell;
use crate::engine::sandbox::create::Ephemeral;
use crate::engine::{
    Code, Engine, Lease, NewSandbox, NewSnapshot, Owner, Result, Run, RunOptions, Sandbox,
};
use crate::image::Image;
use crate::wire::{Command, Envs, JobKind, Report, ReportOptions, Status};

const SNAPSHOT_PREFIX: &str = "template:";
const READY_LIMIT: Duration = Duration::from_secs(600);
const READY_PERIOD: Duration = Duration::from_millis(250);
const OUTPUT_BYTES: usize = 64 << 10;

/// A sandbox that has become ready, and ends when this is dropped.
pub struct Started {
    sandbox: Arc<Sandbox>,
    snapshot: String,
    _ephemeral: Ephemeral,
}

struct Starter<'a> {
    engine: &'a Engine,
    lease: &'a Lease,
    image: &'a Image,
    observer: &'a (dyn Fn(BuildEvent) + Sync),
    /// The sandbox ends with the work, so no job needs cancelling.
    never: CancellationToken,
}

pub fn snapshot_name(digest: &str) -> String {
    format!("{SNAPSHOT_PREFIX}{digest}")
}

impl Engine {
    /// None if the template has no commands.
    pub(super) async fn start_template(
        self: &Arc<Self>,
        owner: &Owner,
        (name, image): (&str, &Image),
        launch: &Launch,
        observer: &(dyn Fn(BuildEvent) + Sync),
    ) -> Result<Option<Started>> {
        if !launch.has_commands() {
            return Ok(None);
        }
        observer(BuildEvent::Begins(BuildPhase::Start));
        let (name, build_step) = (Some(name.into()), Some(image.clone()));
        let new = NewSandbox { image: name, build_step, ..launch.sandbox() };
        let (lease, _ephemeral) = self.enter_ephemeral(owner, new).await?;
        let never = CancellationToken::new();
        Starter { engine: self, lease: &lease, image, observer, never }.run(launch).await?;
        let (sandbox, snapshot) = (lease.into_sandbox(), snapshot_name(image.layer.id()));
        Ok(Some(Started { sandbox, snapshot, _ephemeral }))
    }

    /// Removes the snapshots whose images have lost their names.
    pub(super) async fn remove_unused_starts(&self, owner: &Owner) -> Result<()> {
        self.snapshots.catch_up().await?;
        let templates = self.images.templates(owner, None).await?.into_iter();
        let used: HashSet<_> = templates.map(|it| snapshot_name(&it.image.info.digest)).collect();
        let removed = self.snapshots.remove(Some(owner), |record| {
            let name = record.name.as_deref();
            let digest = name.and_then(|name| name.strip_prefix(SNAPSHOT_PREFIX));
            digest == Some(&record.config.image_digest)
                && name.is_some_and(|name| !used.contains(name))
        });
        removed.await.map(drop)
    }
}

impl Started {
    pub async fn save(self, engine: &Engine) -> Result<()> {
        let new = NewSnapshot { name: Some(self.snapshot), replace: true, max_alive_time: None };
        engine.snapshots.create(&self.sandbox, new).await.map(drop)
    }
}

impl Starter<'_> {
    async fn run(&self, launch: &Launch) -> Result<()> {
        let mut start = None;
        if let Some(line) = &launch.start_command {
            self.say(&format!("starting: {line:.300}\n"));
            start = self.check_start(self.begin(line, 0).await?)?;
        }
        let line = launch.ready_command.as_deref().unwrap_or("true");
        self.say(&format!("waiting for: {line:.300}\n"));
        let (deadline, period_ms) = (Instant::now() + READY_LIMIT, READY_PERIOD.as_millis() as u64);
        let mut ready = self.begin(line, period_ms).await?;
        loop {
            if let Some(running) = start {
                start = self.check_start(self.read(running.job, 0).await?)?;
            }
            if ready.report.status == Status::Ok {
                return Ok(());
            }
            if Instant::now() > deadline {
                self.show(&ready.report);
                return Err(Code::InvalidArgument.because(format!(
                    "the ready command has not succeeded in {} minutes; see its output",
                    READY_LIMIT.as_secs() / 60
                )));
            }
            ready = match ready.report.status {
                Status::Running => self.read(ready.job, period_ms).await?,
                _ => {
                    tokio::time::sleep(READY_PERIOD).await;
                    self.begin(line, period_ms).await?
                }
            };
        }
    }

    /// Logs the start command's output. Returns it while it runs.
    fn check_start(&self, run: Run) -> Result<Option<Run>> {
        self.show(&run.report);
        let how = match (run.report.status, run.report.exit_code) {
            (Status::Running, _) => return Ok(Some(run)),
            (Status::Ok, _) => return Ok(None),
            (Status::OutOfMemory, _) => "ran out of memory; give the template more".into(),
            (_, Some(code)) => format!("exited with code {code}; see its output"),
            _ => "was killed; see its output".into(),
        };
        Err(Code::InvalidArgument.because(format!("the start command {how}")))
    }

    async fn begin(&self, line: &str, wait_ms: u64) -> Result<Run> {
        let argv = login_shell(&self.image.layer.view()?, &self.image.config(), line);
        let work = JobKind::Command(Command { line: line.into(), argv, ..Command::default() });
        let options = RunOptions { envs: Envs::new(), timeout: None };
        let view = Some(ReportOptions::raw(wait_ms, OUTPUT_BYTES));
        self.lease.run(&self.engine.images, work, options, view, &self.never).await
    }

    async fn read(&self, job: String, wait_ms: u64) -> Result<Run> {
        self.lease.read_job(job, None, ReportOptions::raw(wait_ms, OUTPUT_BYTES), &self.never).await
    }

    fn show(&self, report: &Report) {
        self.say(&report.stdout);
        self.say(&report.stderr);
    }

    fn say(&self, text: &str) {
        (self.observer)(BuildEvent::Output(text.as_bytes()));
    }
}
