//! Requests that look at a job for the daemon's timeline. Unlike a report or a reader, they take
//! nothing from the job's caller, and never make the job wait.

use std::time::{Duration, Instant};

use super::Jobs;
use super::job::Job;
use super::text::ElidedText;
use crate::guest::channel::{Outbox, ReplyTo};
use crate::guest::clock;
use crate::wire::{OBSERVED_BYTES, Observation, Observe, Report};

/// How long the sandbox keeps running for an observer that has more to ask for.
const RETURN_WAIT: Duration = Duration::from_secs(2);
const RESULT_BYTES: usize = 8 << 10;

struct Observer {
    reply_to: ReplyTo,
    asked: Observe,
    /// New output alone is no reason to answer before this.
    quiet_until: Option<Instant>,
}

#[derive(Default)]
pub struct Observers(Vec<Observer>);

impl Observers {
    pub fn add(&mut self, reply_to: ReplyTo, asked: Observe) {
        let quiet_until = asked.pause_ms.map(|ms| clock::now() + Duration::from_millis(ms));
        self.0.push(Observer { reply_to, asked, quiet_until });
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.iter().filter_map(|observer| observer.quiet_until).min()
    }

    /// It comes before the busy flag is updated, so that the sandbox is not paused in mid-answer.
    pub fn answer_due(&mut self, jobs: &mut Jobs, outbox: &Outbox) {
        self.0.retain_mut(|observer| {
            let job = match jobs.table.require(&observer.asked.job) {
                Ok(job) => job,
                Err(refusal) => {
                    outbox.refuse(observer.reply_to, refusal);
                    return false;
                }
            };
            job.observer_due = None;
            if !observer.is_due(job) {
                return true;
            }
            let (observation, body) = observe(job, observer.asked.from);
            job.observer_due = (!observation.is_last).then(|| clock::now() + RETURN_WAIT);
            outbox.answer_with(observer.reply_to, Ok(observation), &body);
            if job.delivered {
                jobs.delivered(&observer.asked.job);
            }
            false
        });
    }
}

impl Observer {
    fn is_due(&mut self, job: &Job) -> bool {
        self.quiet_until.take_if(|until| *until <= clock::now());
        let end = job.output.end();
        let has_output = self.quiet_until.is_none() && [end.stdout, end.stderr] != self.asked.from;
        let has_changed = !job.is_live() || job.is_done() != self.asked.is_done;
        self.asked.pause_ms.is_none() || has_output || has_changed
    }
}

/// The start of each stream, and after that the newest of what has been written since `from`.
fn observe(job: &Job, from: [u64; 2]) -> (Observation, Vec<u8>) {
    let (mut starts, mut is_last) = ([0; 2], !job.is_live());
    let [stdout, stderr] = [0, 1].map(|stream| {
        let spool = &job.output.log.spools[stream];
        let start = match from[stream].min(spool.len()) {
            0 => 0,
            from => from.max(spool.len().saturating_sub(OBSERVED_BYTES)),
        };
        let end = spool.len().min(start + OBSERVED_BYTES);
        let bytes = spool.read(start, end);
        // What the guest's own code has removed from the file is passed over.
        starts[stream] = if bytes.is_empty() { end } else { start };
        is_last &= end == spool.len();
        bytes
    });
    let outcome = job.outcome();
    let clip = |text: &String| ElidedText::whole(text).clip(RESULT_BYTES).0;
    let report = Report {
        status: job.status(),
        duration_ms: job.duration().as_millis() as u64,
        exit_code: outcome.and_then(|it| it.exit_code),
        value: outcome.and_then(|it| it.value.as_ref()).map(clip),
        error: outcome.and_then(|it| it.error.as_ref()).map(clip),
        left_behind: job.left_behind(),
        ..Report::default()
    };
    (Observation { starts, stdout_len: stdout.len(), report, is_last }, [stdout, stderr].concat())
}
