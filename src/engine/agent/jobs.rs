//! Running commands and cells, and following them as jobs.

use std::sync::atomic::Ordering;
use std::time::Duration;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::channel::PendingRequest;
use super::files;
use crate::engine::capacity::{limits, oom};
use crate::engine::images::Images;
use crate::engine::{Error, JobEntry, Lease, Result, ids};
use crate::wire::{
    AgentRequest, Command, Cursor, Envs, FileMemory, GRACE_MS, JobControl, JobKind, NewJob, Note,
    Refusal, RefusalKind, Remedy, Report, ReportOptions, Status,
};

const EXPIRY_WARNING_SECS: i64 = 60;
/// A job that takes longer than this is shown as it goes on. A quicker one costs the guest nothing.
const OBSERVE_AFTER: Duration = Duration::from_millis(300);

pub struct RunOptions {
    pub envs: Envs,
    pub timeout: Option<Duration>,
}

impl RunOptions {
    /// For the only cell of an ephemeral sandbox.
    pub fn last_cell(timeout: Option<Duration>) -> Self {
        Self { envs: Envs::from([(crate::wire::LAST_CELL.into(), "1".into())]), timeout }
    }
}

pub struct Run {
    pub job: String,
    pub report: Report,
}

impl Lease {
    /// Starts a job, and reports on it when it ends or `view.wait_ms` has passed. Cancelling ends
    /// it.
    ///
    /// Without `view`, it returns at once. The job then waits for a reader, whom the caller
    /// must make with [`Self::follow`].
    pub async fn run(
        &self,
        images: &Images,
        work: JobKind,
        options: RunOptions,
        view: Option<ReportOptions>,
        cancel: &CancellationToken,
    ) -> Result<Run> {
        let language = if let JobKind::Cell(cell) = &work { Some(cell.language) } else { None };
        check(&work, &options)?;
        let (id, timeline) = (ids::job(), &self.sandbox.timeline);
        timeline.begin_job(JobEntry::of(&id, &work, view.is_none()), self.channel.session());
        // However this ends, whatever is left of the job is observed from then on.
        let mut observer = PendingObserver(self, Some(&id));
        let mut started = std::pin::pin!(self.start_job(&id, work, options, view, cancel));
        let started = match tokio::time::timeout(OBSERVE_AFTER, &mut started).await {
            Ok(started) => started,
            Err(_) => {
                view.inspect(|_| timeline.observe(&id, &self.channel));
                started.await
            }
        };
        let refusal = match (started, language) {
            (Ok(Ok(run)), _) => {
                match view {
                    Some(_) => timeline.add_first_report(&id, &run.report),
                    // Its follower reports on it.
                    None => observer.1 = None,
                }
                return Ok(run);
            }
            (Ok(Err(refusal)), Some(language)) if refusal.kind == RefusalKind::NoLanguage => {
                let image = self.sandbox.record().config.image.clone();
                images.no_language(&self.sandbox.owner, &image, language)
            }
            (Ok(Err(refusal)), _) => refusal.into(),
            (Err(error), _) => error,
        };
        let status = if cancel.is_cancelled() { Status::Killed } else { Status::Failed };
        timeline.end_job(&id, status, &refusal.message);
        Err(refusal)
    }

    /// Shows a picture of the job's in the timeline. `number` tells it from the job's others.
    pub fn record_picture(&self, job: &str, number: usize, bytes: &[u8]) {
        self.sandbox.timeline.add_picture(job, number, bytes);
    }

    /// Runs a short command line for the daemon itself, and returns its report.
    pub async fn run_internal(&self, line: String) -> Result<Report> {
        let work = JobKind::Command(Command { line, ..Command::default() });
        let options = RunOptions { envs: Envs::new(), timeout: Some(Duration::from_secs(30)) };
        let view = ReportOptions { raw: false, ..ReportOptions::raw(40_000, 10_000) };
        let (id, never) = (ids::job(), CancellationToken::new());
        check(&work, &options)?;
        Ok(self.start_job(&id, work, options, Some(view), &never).await??.report)
    }

    async fn start_job(
        &self,
        id: &str,
        mut work: JobKind,
        options: RunOptions,
        view: Option<ReportOptions>,
        cancel: &CancellationToken,
    ) -> Result<Result<Run, Refusal>> {
        if cancel.is_cancelled() {
            return Err(Error::cancelled());
        }
        // Interpreters skip a byte order mark in a file, but not in text.
        if let JobKind::Cell(cell) = &mut work
            && let Some(code) = cell.code.strip_prefix('\u{feff}')
        {
            cell.code = code.into();
        }
        let id = id.to_owned();
        let timeout_ms = options.timeout.map(|timeout| timeout.as_millis() as u64);
        let job =
            NewJob { id: id.clone(), work, envs: options.envs, timeout_ms, piped: view.is_none() };
        let view = view.unwrap_or(ReportOptions::raw(0, 0));
        let mut call = self
            .agent()?
            .send(&self.as_caller(AgentRequest::Run { job, view }), &[], wait(view))
            .await?;

        let answer = cancel.run_until_cancelled(call.answer_or_refusal()).await;
        if cancel.is_cancelled() {
            // Even if the report has come: the caller will not read it, and so never learn the id.
            self.channel.ask::<()>(&AgentRequest::Cancel { job: id, request: call.id }).await?;
            return Err(Error::cancelled());
        }
        Ok(match answer.ok_or_else(Error::cancelled)??.0 {
            Ok(report) => Ok(self.finish_report(id, report).await),
            Err(refusal) => Err(refusal),
        })
    }
    /// Cancelling leaves the job running, and its output unread.
    pub async fn read_job(
        &self,
        job: String,
        cursor: Option<Cursor>,
        view: ReportOptions,
        cancel: &CancellationToken,
    ) -> Result<Run> {
        limits::check_path("job_id", &job)?;
        let request = AgentRequest::Read { job: job.clone(), cursor, view };
        let call = self.agent()?.send(&request, &[], wait(view)).await?;
        let (report, _) = self.answer_or_abandon(call, cancel).await?;
        self.sandbox.timeline.add_later_report(&job, &report, &self.channel);
        Ok(self.finish_report(job, report).await)
    }

    pub async fn control_job(&self, job: String, control: JobControl) -> Result<Status> {
        limits::check_path("job_id", &job)?;
        limits::check_text("stdin", control.stdin.as_deref().unwrap_or_default())?;
        let wait = Duration::from_millis(2 * GRACE_MS);
        Ok(self
            .agent()?
            .send(&AgentRequest::JobControl { job, control }, &[], wait)
            .await?
            .answer()
            .await?
            .0)
    }

    async fn answer_or_abandon<T: serde::de::DeserializeOwned>(
        &self,
        mut call: PendingRequest<'_>,
        cancel: &CancellationToken,
    ) -> Result<(T, Vec<u8>)> {
        match cancel.run_until_cancelled(call.answer()).await {
            Some(answer) => answer,
            None => self
                .channel
                .ask::<()>(&AgentRequest::Abandon { request: call.id })
                .await
                .and(Err(Error::cancelled())),
        }
    }

    async fn finish_report(&self, job: String, mut report: Report) -> Run {
        report.notes.extend(self.sandbox.gateway().take_notes());
        if report.status == Status::OutOfMemory {
            report.notes.push(self.after_out_of_memory().await);
        }
        let end = {
            let record = self.sandbox.record();
            record.deadline.filter(|_| record.expiry.suspends.is_none())
        };
        let left = end.map(|deadline| Timestamp::now().duration_until(deadline).as_secs());
        if let Some(left) = left.filter(|&left| left < EXPIRY_WARNING_SECS) {
            let text = format!("this sandbox reaches its max_alive_time in {} s", left.max(0));
            report.notes.push(Note::new(text, Remedy::ExtendLifetime));
        }
        Run { job, report }
    }

    /// Returns an explanation.
    pub(super) async fn after_out_of_memory(&self) -> Note {
        // If it were paused now, the sandbox would keep that memory, and the next run would be
        // blamed for it.
        if let Some(meter) = self.sandbox.meter() {
            oom::settle(&meter).await;
        }
        let growth = self.sandbox.status().growth.upgrade();
        if growth.is_some_and(|growth| growth.killed.load(Ordering::SeqCst)) {
            return "the host ran out of memory, and this run was killed because it was growing \
                    fastest; files are intact. Use less at a time, or end other sandboxes' jobs"
                .into();
        }
        let limit = self.sandbox.record().config.memory_mb;
        // Without the figures, the advice is only less exact.
        let files =
            self.channel.ask::<FileMemory>(&AgentRequest::FileMemory).await.unwrap_or_default();
        let advice = match files.bytes >> 20 {
            megabytes if megabytes >= limit / 4 => format!(
                "Files take about {megabytes} MiB of that, mostly in {:.300}: there are about {}, \
                 each takes memory even if it is empty, and those in /dev take their full size. \
                 Delete some, or pack them into an archive",
                files.folder, files.file_count
            ),
            _ => "Use less at a time".into(),
        };
        let text = format!(
            "the run took the sandbox over its {limit} MiB of memory, and was killed; files are \
             intact. {advice}"
        );
        Note::new(text, Remedy::RaiseMemory)
    }
}

/// Has the job with this id observed when it is dropped, if that is still live.
struct PendingObserver<'a>(&'a Lease, Option<&'a str>);

impl Drop for PendingObserver<'_> {
    fn drop(&mut self) {
        self.1.inspect(|job| self.0.sandbox.timeline.take_over(job, &self.0.channel));
    }
}

fn check(work: &JobKind, options: &RunOptions) -> Result<()> {
    limits::check_envs(&options.envs)?;
    match work {
        JobKind::Cell(cell) => limits::check_text("code", &cell.code),
        JobKind::Command(command) => {
            limits::check_text("cmd", &command.line)?;
            limits::check_text("cmd", &command.argv.concat())?;
            limits::check_no_nul("cmd", &command.line)?;
            limits::check_text("stdin", command.stdin.as_deref().unwrap_or_default())?;
            files::check_path("cwd", command.cwd.as_deref().unwrap_or_default())
        }
    }
}

fn wait(view: ReportOptions) -> Duration {
    Duration::from_millis(view.wait_ms)
}
