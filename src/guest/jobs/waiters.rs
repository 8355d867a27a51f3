//! Requests that are waiting for a job.

use std::time::{Duration, Instant};

use super::job::Job;
use super::{Jobs, report};
use crate::guest::channel::{Outbox, ReplyTo};
use crate::guest::{Result, clock};
use crate::wire::{Cursor, Note, Remedy, ReportOptions, RequestId};

const RETURNED_EARLY: &str = "this call returned early so that the sandbox could hibernate; the job goes \
    on when the sandbox wakes";
const PORT_POLL: Duration = Duration::from_millis(10);
/// A terminal echoes a line before its program answers. So a wait for output ends once that has
/// paused for the first of these, or has gone on for the second.
const OUTPUT_PAUSE: Duration = Duration::from_millis(100);
const OUTPUT_RUN: Duration = Duration::from_secs(1);

/// What a request is answered with.
#[derive(Clone, Copy)]
pub enum WaitFor {
    Report {
        cursor: Option<Cursor>,
        view: ReportOptions,
    },
    Status,
    /// Space in the job's stdin.
    StdinSpace,
}

struct Waiter {
    reply_to: ReplyTo,
    job: String,
    until: Instant,
    /// Set while it waits for a port, which no event announces.
    next_check: Option<Instant>,
    wait_for: WaitFor,
    returns_early: bool,
    /// While it waits for output to pause: where that ends, and since when.
    output_seen: Option<(Cursor, Instant)>,
}

#[derive(Default)]
pub struct Waiters(Vec<Waiter>);

impl Waiters {
    pub fn add(&mut self, reply_to: ReplyTo, job: String, wait_ms: u64, wait_for: WaitFor) {
        let until = clock::now() + Duration::from_millis(wait_ms);
        self.0.push(Waiter {
            reply_to,
            job,
            until,
            next_check: None,
            wait_for,
            returns_early: false,
            output_seen: None,
        });
    }

    pub fn remove(&mut self, request: RequestId) {
        self.0.retain(|waiter| waiter.reply_to.id != request);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn return_early(&mut self) {
        for waiter in &mut self.0 {
            (waiter.until, waiter.returns_early) = (clock::now(), true);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0
            .iter()
            .flat_map(|waiter| {
                let paused = waiter.output_seen.map(|(_, since)| since + OUTPUT_PAUSE);
                [Some(waiter.until), waiter.next_check, paused]
            })
            .flatten()
            .min()
    }

    pub fn answer_due(&mut self, jobs: &mut Jobs, outbox: &Outbox) {
        let is_due =
            |waiter: &mut Waiter| jobs.table.get(&waiter.job).is_none_or(|job| waiter.is_due(job));
        for waiter in self.0.extract_if(.., is_due).collect::<Vec<_>>() {
            if let Err(refusal) = waiter.answer(jobs, outbox) {
                outbox.refuse(waiter.reply_to, refusal);
            }
        }
    }
}

impl Waiter {
    fn is_due(&mut self, job: &mut Job) -> bool {
        let ready = match self.wait_for {
            WaitFor::Report { .. } => match job.port.as_mut().filter(|port| !port.is_ready()) {
                // A server that a shell put in the background may listen after the shell has gone.
                Some(port) => {
                    if self.next_check.is_none_or(|check| check <= clock::now()) {
                        port.check();
                        self.next_check = Some(clock::now() + PORT_POLL);
                    }
                    port.is_ready() || !job.is_live()
                }
                None => job.is_done(),
            },
            WaitFor::Status => !job.is_live(),
            WaitFor::StdinSpace => job.stdin.backlog() == 0,
        };
        ready || self.has_output_paused(job) || self.until <= clock::now()
    }

    fn has_output_paused(&mut self, job: &Job) -> bool {
        let WaitFor::Report { cursor, view } = self.wait_for else { return false };
        if !view.until_output || self.output_seen.is_none() && !report::has_output(job, cursor) {
            return false;
        }
        let (end, now) = (job.output.end(), clock::now());
        self.until = self.until.min(now + OUTPUT_RUN);
        self.output_seen.take_if(|(seen, _)| *seen != end);
        self.output_seen.get_or_insert((end, now)).1 + OUTPUT_PAUSE <= now
    }

    fn answer(&self, jobs: &mut Jobs, outbox: &Outbox) -> Result<()> {
        let job = jobs.table.require(&self.job)?;
        match self.wait_for {
            WaitFor::Report { cursor, view } => {
                let mut report = report::write(job, cursor, view)?;
                let early = self.returns_early && !job.is_done();
                report.notes.extend(early.then(|| Note::new(RETURNED_EARLY, Remedy::ReadJob)));
                report.notes.extend(jobs.queue_note(&self.job));
                outbox.answer(self.reply_to, Ok(report));
                jobs.delivered(&self.job);
            }
            WaitFor::StdinSpace => outbox.answer(self.reply_to, Ok(job.stdin.backlog() == 0)),
            WaitFor::Status => outbox.answer(self.reply_to, Ok(job.status())),
        }
        Ok(())
    }
}
