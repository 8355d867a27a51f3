//! Requests that are waiting for a job.

use std::time::{Duration, Instant};

use super::job::Job;
use super::{Jobs, report};
use crate::guest::Result;
use crate::guest::clock;
use crate::guest::link::{Asker, Outbox};
use crate::wire::{Cursor, Drained, RequestId, View};

const HASTENED: &str = "this call returned early so that the sandbox could hibernate; the job goes \
    on when the sandbox wakes, which readJob makes it do";
const PORT_POLL: Duration = Duration::from_millis(10);

/// What a request is answered with.
#[derive(Clone, Copy)]
pub enum Want {
    Report {
        cursor: Option<Cursor>,
        view: View,
    },
    Output,
    Status,
    /// In its stdin.
    Room,
}

struct Waiter {
    asker: Asker,
    job: String,
    until: Instant,
    /// Set while it waits for a port, which no event announces.
    next_look: Option<Instant>,
    want: Want,
    hastened: bool,
}

#[derive(Default)]
pub struct Waiters(Vec<Waiter>);

impl Waiters {
    pub fn add(&mut self, asker: Asker, job: String, wait_ms: u64, want: Want) {
        let until = clock::now() + Duration::from_millis(wait_ms);
        self.0.push(Waiter { asker, job, until, next_look: None, want, hastened: false });
    }

    pub fn remove(&mut self, request: RequestId) {
        self.0.retain(|waiter| waiter.asker.id != request);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn hasten(&mut self) {
        for waiter in &mut self.0 {
            (waiter.until, waiter.hastened) = (clock::now(), true);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0
            .iter()
            .map(|waiter| waiter.next_look.map_or(waiter.until, |look| look.min(waiter.until)))
            .min()
    }

    pub fn answer_due(&mut self, jobs: &mut Jobs, outbox: &Outbox) {
        let is_due =
            |waiter: &mut Waiter| jobs.table.get(&waiter.job).is_none_or(|job| waiter.is_due(job));
        for waiter in self.0.extract_if(.., is_due).collect::<Vec<_>>() {
            if let Err(refusal) = waiter.answer(jobs, outbox) {
                outbox.refuse(waiter.asker, refusal);
            }
        }
    }
}

impl Waiter {
    fn is_due(&mut self, job: &mut Job) -> bool {
        let ready = match self.want {
            Want::Report { .. } => match job.port.as_mut().filter(|port| !port.is_ready()) {
                // A server that a shell put in the background may listen after the shell has gone.
                Some(port) => {
                    if self.next_look.is_none_or(|look| look <= clock::now()) {
                        port.look();
                        self.next_look = Some(clock::now() + PORT_POLL);
                    }
                    port.is_ready() || !job.is_live()
                }
                None => job.is_done(),
            },
            Want::Output => job.is_done() || job.output.waiting() > 0,
            Want::Status => !job.is_live(),
            Want::Room => job.stdin.backlog() == 0,
        };
        ready || self.until <= clock::now()
    }

    fn answer(&self, jobs: &mut Jobs, outbox: &Outbox) -> Result<()> {
        let job = jobs.table.require(&self.job)?;
        match self.want {
            Want::Report { cursor, view } => {
                let mut report = report::write(job, cursor, view)?;
                let early = self.hastened && !job.is_done();
                report.notes.extend(early.then(|| HASTENED.into()));
                report.notes.extend(jobs.obstacle(&self.job));
                outbox.answer(self.asker, Ok(report));
                jobs.delivered(&self.job);
            }
            Want::Output => {
                let view = View { wait_ms: 0, max_bytes: crate::wire::CHUNK_BYTES, raw: true };
                let report = job.is_done().then(|| report::write(job, None, view)).transpose()?;
                let [stdout, stderr] = job.output.take();
                if report.is_some() {
                    job.output.unpipe();
                }
                let (is_last, stdout_len) = (report.is_some(), stdout.len());
                outbox.answer_with(
                    self.asker,
                    Ok(Drained { stdout_len, report }),
                    &[stdout, stderr].concat(),
                );
                if is_last {
                    jobs.delivered(&self.job);
                }
            }
            Want::Room => outbox.answer(self.asker, Ok(job.stdin.backlog() == 0)),
            Want::Status => outbox.answer(self.asker, Ok(job.status())),
        }
        Ok(())
    }
}
