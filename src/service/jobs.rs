//! Calls that run code, and follow it as a job. The job's status is the call's outcome.

use super::{Batch, Call, Error, Follower, Lease, LogKind, Result, Run, RunOptions};
use crate::wire::{Cursor, JobControl, JobKind, ReportOptions, Status};

impl Call {
    /// Reports on the job when it ends or `view.wait_ms` has passed. Cancelling ends it.
    pub async fn run(
        &self,
        lease: &Lease,
        work: JobKind,
        options: RunOptions,
        view: ReportOptions,
    ) -> Result<Run> {
        let run = lease.run(&self.engine().images, work, options, Some(view), &self.cancel).await?;
        self.set_status(run.report.status);
        Ok(run)
    }

    /// Starts a job that waits for its output to be read. Returns its reader too.
    pub async fn run_piped(
        &self,
        lease: &Lease,
        work: JobKind,
        options: RunOptions,
    ) -> Result<(Follower, Run)> {
        let kind = if work.is_programmatic() { LogKind::Job } else { LogKind::Call };
        let run = lease.run(&self.engine().images, work, options, None, &self.cancel).await?;
        Ok((lease.follow(run.job.clone(), kind), run))
    }

    /// For a job that is read within its call.
    pub async fn next_output(&self, follower: &mut Follower) -> Result<Batch> {
        let batch = self.cancel.run_until_cancelled(follower.next()).await;
        let batch = batch.ok_or_else(Error::cancelled)??;
        batch.report.iter().for_each(|report| self.set_status(report.status));
        Ok(batch)
    }

    /// Cancelling leaves the job running, and its output unread.
    pub async fn read_job(
        &self,
        lease: &Lease,
        job: String,
        cursor: Option<Cursor>,
        view: ReportOptions,
    ) -> Result<Run> {
        let run = lease.read_job(job, cursor, view, &self.cancel).await?;
        self.set_status(run.report.status);
        Ok(run)
    }

    pub async fn control_job(
        &self,
        lease: &Lease,
        job: String,
        control: JobControl,
    ) -> Result<Status> {
        lease.control_job(job, control).await.inspect(|&status| self.set_status(status))
    }
}
