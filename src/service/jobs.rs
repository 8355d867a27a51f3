//! Calls that run code, and follow it as a job. The job's status is the call's outcome.

use super::{Call, Lease, Result, Run, RunOptions};
use crate::wire::{Cursor, JobControl, JobKind, Report, ReportOptions, Status};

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

    /// Starts a job whose output is all kept for [`Self::drain`], which must be called to the end.
    pub async fn run_piped(
        &self,
        lease: &Lease,
        work: JobKind,
        options: RunOptions,
    ) -> Result<String> {
        Ok(lease.run(&self.engine().images, work, options, None, &self.cancel).await?.job)
    }

    /// The next of a piped job's stdout and stderr, and its report once it has ended.
    pub async fn drain(&self, lease: &Lease, job: &str) -> Result<([Vec<u8>; 2], Option<Report>)> {
        let (output, report) = lease.drain(job, &self.cancel).await?;
        report.iter().for_each(|report| self.set_status(report.status));
        Ok((output, report))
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
