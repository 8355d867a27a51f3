//! Running commands and cells, and following them as jobs.

use std::sync::atomic::Ordering;
use std::time::Duration;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::channel::Call;
use super::{Engine, Error, Lease, Result, files, ids, limits, memory};
use crate::wire::{
    Command, Control, Cursor, Drained, Envs, FileMemory, GRACE_MS, NewJob, RefusalKind, Report,
    Request, Status, View, Work,
};

const EXPIRY_WARNING_SECS: i64 = 60;
const DRAIN_WAIT: Duration = Duration::from_secs(60);

pub struct RunOptions {
    pub envs: Envs,
    pub timeout: Option<Duration>,
}

impl RunOptions {
    /// For the only cell of a throwaway sandbox.
    pub fn last_cell(timeout: Option<Duration>) -> Self {
        Self { envs: Envs::from([(crate::wire::LAST_CELL.into(), "1".into())]), timeout }
    }
}

pub struct Run {
    pub job: String,
    pub report: Report,
}

impl Engine {
    /// Starts a job, and reports on it when it ends or the view's wait is over. Cancelling ends it.
    pub async fn run(
        &self,
        lease: &Lease,
        work: Work,
        options: RunOptions,
        view: View,
        cancel: &CancellationToken,
    ) -> Result<Run> {
        self.start_job(lease, work, options, Some(view), cancel).await
    }

    /// Starts a job whose output is all kept for [`Lease::drain`], which must be called to the end.
    pub async fn run_piped(
        &self,
        lease: &Lease,
        work: Work,
        options: RunOptions,
        cancel: &CancellationToken,
    ) -> Result<String> {
        Ok(self.start_job(lease, work, options, None, cancel).await?.job)
    }

    /// Runs a short command line of our own, and gives its report.
    pub(super) async fn run_own(&self, lease: &Lease, line: String) -> Result<Report> {
        let work = Work::Command(Command { line, ..Command::default() });
        let options = RunOptions { envs: Envs::new(), timeout: Some(Duration::from_secs(30)) };
        let view = View { wait_ms: 40_000, max_bytes: 10_000, raw: false };
        Ok(self.run(lease, work, options, view, &CancellationToken::new()).await?.report)
    }

    async fn start_job(
        &self,
        lease: &Lease,
        mut work: Work,
        options: RunOptions,
        view: Option<View>,
        cancel: &CancellationToken,
    ) -> Result<Run> {
        check(&work, &options)?;
        if cancel.is_cancelled() {
            return Err(Error::cancelled());
        }
        let language = match &mut work {
            Work::Cell(cell) => {
                // Interpreters skip a byte order mark in a file, but not in text.
                if let Some(code) = cell.code.strip_prefix('\u{feff}') {
                    cell.code = code.into();
                }
                Some(cell.language)
            }
            Work::Command(_) => None,
        };
        let id = ids::job();
        let timeout_ms = options.timeout.map(|timeout| timeout.as_millis() as u64);
        let job =
            NewJob { id: id.clone(), work, envs: options.envs, timeout_ms, piped: view.is_none() };
        let view = view.unwrap_or(View { wait_ms: 0, max_bytes: 0, raw: true });
        let mut call = lease.agent()?.send(&Request::Run { job, view }, &[], wait(view)).await?;

        let answer = cancel.run_until_cancelled(call.answer_or_refusal()).await;
        if cancel.is_cancelled() {
            // Even if the report has come: the caller will not read it, and so never learn the id.
            lease.channel.ask::<()>(&Request::Cancel { job: id, request: call.id }).await?;
            return Err(Error::cancelled());
        }
        match (answer.ok_or_else(Error::cancelled)??.0, language) {
            (Err(refusal), Some(language)) if refusal.kind == RefusalKind::NoLanguage => {
                Err(self.no_language(&lease.sandbox.record().machine.image, language))
            }
            (report, _) => Ok(lease.conclude(id, report?).await),
        }
    }
}

impl Lease {
    /// Cancelling leaves the job running, and its output unread.
    pub async fn read_job(
        &self,
        job: String,
        cursor: Option<Cursor>,
        view: View,
        cancel: &CancellationToken,
    ) -> Result<Run> {
        limits::check_path("job_id", &job)?;
        let request = Request::Read { job: job.clone(), cursor, view };
        let call = self.agent()?.send(&request, &[], wait(view)).await?;
        let (report, _) = self.answer_or_abandon(call, cancel).await?;
        Ok(self.conclude(job, report).await)
    }

    pub async fn control_job(&self, job: String, control: Control) -> Result<Status> {
        limits::check_path("job_id", &job)?;
        limits::check_text("stdin", control.stdin.as_deref().unwrap_or_default())?;
        let wait = Duration::from_millis(2 * GRACE_MS);
        Ok(self
            .agent()?
            .send(&Request::Control { job, control }, &[], wait)
            .await?
            .answer()
            .await?
            .0)
    }

    /// The next of a piped job's stdout and stderr, and its report once it has ended.
    pub async fn drain(
        &self,
        job: &str,
        cancel: &CancellationToken,
    ) -> Result<([Vec<u8>; 2], Option<Report>)> {
        let request = Request::Drain { job: job.into(), wait_ms: DRAIN_WAIT.as_millis() as u64 };
        let call = self.channel.send(&request, &[], DRAIN_WAIT).await?;
        let (drained, mut stdout): (Drained, _) = self.answer_or_abandon(call, cancel).await?;
        let stderr = stdout.split_off(drained.stdout_len.min(stdout.len()));
        let mut report = drained.report;
        report.iter_mut().for_each(|report| report.notes.extend(self.sandbox.gateway.take_notes()));
        Ok(([stdout, stderr], report))
    }

    async fn answer_or_abandon<T: serde::de::DeserializeOwned>(
        &self,
        mut call: Call<'_>,
        cancel: &CancellationToken,
    ) -> Result<(T, Vec<u8>)> {
        match cancel.run_until_cancelled(call.answer()).await {
            Some(answer) => answer,
            None => self
                .channel
                .ask::<()>(&Request::Abandon { request: call.id })
                .await
                .and(Err(Error::cancelled())),
        }
    }

    async fn conclude(&self, job: String, mut report: Report) -> Run {
        report.notes.extend(self.sandbox.gateway.take_notes());
        if report.status == Status::OutOfMemory {
            // Paused now, the sandbox would hold on to that memory, and the next run be blamed for
            // it.
            if let Some(meter) = self.sandbox.meter() {
                memory::settle(&meter).await;
            }
            report.notes.push(self.explain_out_of_memory().await);
        }
        let left = self
            .sandbox
            .record()
            .deadline
            .map(|deadline| Timestamp::now().duration_until(deadline).as_secs());
        if let Some(left) = left.filter(|&left| left < EXPIRY_WARNING_SECS) {
            report.notes.push(format!(
                "this sandbox reaches its max_alive_time in {} s; extend that with updateSandbox, \
                 or download what you need",
                left.max(0)
            ));
        }
        Run { job, report }
    }

    async fn explain_out_of_memory(&self) -> String {
        let growth = self.sandbox.status().growth.upgrade();
        if growth.is_some_and(|growth| growth.killed.load(Ordering::SeqCst)) {
            return "the host ran out of memory, and this run was killed because it was growing \
                    fastest; files are intact. Use less at a time, or end other sandboxes' jobs"
                .into();
        }
        let limit = self.sandbox.record().machine.memory_mb;
        // An older agent refuses the request.
        let files = self.channel.ask::<FileMemory>(&Request::FileMemory).await.unwrap_or_default();
        let advice = match files.bytes >> 20 {
            megabytes if megabytes >= limit / 4 => format!(
                "Files take about {megabytes} MiB of that, mostly in {:.300}: there are about {}, \
                 each takes memory even if it is empty, and those in /dev take their full size. \
                 Delete some, or pack them into an archive",
                files.folder, files.file_count
            ),
            _ => "Use less at a time".into(),
        };
        format!(
            "the run took the sandbox over its {limit} MiB of memory, and was killed; files are \
             intact. {advice}, or raise memory_mb with updateSandbox"
        )
    }
}

fn check(work: &Work, options: &RunOptions) -> Result<()> {
    limits::check_envs(&options.envs)?;
    match work {
        Work::Cell(cell) => limits::check_text("code", &cell.code),
        Work::Command(command) => {
            limits::check_text("cmd", &command.line)?;
            limits::check_text("cmd", &command.argv.concat())?;
            limits::check_no_nul("cmd", &command.line)?;
            limits::check_text("stdin", command.stdin.as_deref().unwrap_or_default())?;
            files::check_path("cwd", command.cwd.as_deref().unwrap_or_default())
        }
    }
}

fn wait(view: View) -> Duration {
    Duration::from_millis(view.wait_ms)
}
