//! Keeps the entry of a job up to date while no call is reading that job.
//!
//! An observer has no lease, and its request waits in the guest for as long as need be. So it
//! neither wakes the sandbox nor keeps it from hibernating.

use std::sync::Arc;
use std::time::Duration;

use super::entry::{Entry, JobEntry, clip};
use super::jobs::LiveEntry;
use super::{MAX_DETAIL_BYTES, Timeline};
use crate::engine::agent::channel::Channel;
use crate::engine::{Result, blocking};
use crate::wire::{
    AgentRequest, Feature, LiveJob, MAX_LIVE_JOBS, Observation, Observe, Report, Status,
};

/// The sandbox may be paused for any time before it reads the request.
const WAIT: Duration = Duration::from_secs(365 * 24 * 3600);
/// How long output gathers in the guest, while somebody follows the timeline and while nobody does.
const PAUSE_IF_FOLLOWED_MS: u64 = 150;
const PAUSE_MS: u64 = 1000;
/// The guest agent is not trusted to pause.
const LEAST_PAUSE: Duration = Duration::from_millis(20);

const LOST: &str = "it was lost in a crash, a restart or a rollback";

impl Timeline {
    /// For a job whose call or follower has gone.
    pub(in crate::engine) fn take_over(self: &Arc<Self>, job: &str, channel: &Arc<Channel>) {
        if self.state.lock().live.get_mut(job).map(|live| live.has_caller = false).is_some() {
            self.observe(job, channel);
        }
    }

    /// Does nothing if the job has an observer, or is not live.
    pub(in crate::engine) fn observe(self: &Arc<Self>, job: &str, channel: &Arc<Channel>) {
        let mut state = self.state.lock();
        if let Some(live) = state.live.get_mut(job).filter(|it| !it.is_observed)
            && self.is_kept
            && channel.supports(Feature::Observe)
            && !channel.is_closed()
        {
            (live.is_observed, live.session) = (true, channel.session());
            tokio::spawn(self.clone().keep_observing(job.into(), channel.clone()));
        }
    }

    /// An older guest agent cannot be observed, so its jobs' entries get what callers have read.
    pub(in crate::engine) fn add_later_report(
        self: &Arc<Self>,
        job: &str,
        report: &Report,
        channel: &Channel,
    ) {
        let read_to = self.position(job).map(|it| it.from);
        let is_news = report.cursor.is_some_and(|it| Some([it.stdout, it.stderr]) > read_to);
        match channel.supports(Feature::Observe) {
            true => self.update_job(job, |live, _| live.set_status(report)),
            false if is_news => self.add_first_report(job, report),
            false => {
                let Report { status, duration_ms, exit_code, left_behind, cursor, .. } = *report;
                let (value, error) = (report.value.clone(), report.error.clone());
                let report = Report { status, duration_ms, exit_code, ..Report::default() };
                self.add_first_report(job, &Report { value, error, left_behind, cursor, ..report });
            }
        }
    }

    /// The session's guest is gone. If it has hibernated, its jobs wait in the files for a wake.
    pub(in crate::engine) fn on_session_end(self: &Arc<Self>, session: u64, is_saved: bool) {
        if !is_saved {
            return self.lose_jobs(LOST, |live| live.session == session);
        }
        self.change(|state| {
            for (_, live) in state.live.extract_if(|_, live| live.session == session) {
                state.has_stored_jobs = true;
                state.unwritten.add_entry(live.entry());
            }
        });
    }

    /// Takes up the jobs that a guest has brought along: from its own past, or a snapshot's.
    pub(in crate::engine) fn on_session_start(
        self: &Arc<Self>,
        channel: &Arc<Channel>,
        saved: Vec<LiveJob>,
    ) {
        let has_stored_jobs = std::mem::take(&mut self.state.lock().has_stored_jobs);
        if !self.is_kept || !has_stored_jobs && saved.is_empty() {
            return;
        }
        let (timeline, channel) = (self.clone(), channel.clone());
        tokio::spawn(async move {
            if has_stored_jobs {
                let (reader, session) = (timeline.clone(), channel.session());
                let restored = blocking(move || Ok(reader.restore_live(session))).await;
                for job in restored.unwrap_or_default() {
                    timeline.observe(&job, &channel);
                }
                if channel.is_closed() {
                    timeline.on_session_end(channel.session(), channel.is_hibernated());
                }
            }
            for job in saved.into_iter().take(MAX_LIVE_JOBS) {
                timeline.adopt(job, &channel).await;
            }
        });
    }

    /// Brings the stored entries of live jobs back into memory, and returns their ids. Blocks.
    fn restore_live(&self, session: u64) -> Vec<String> {
        let _files = self.files.lock();
        let mut contents = self.folder().read();
        let mut state = self.state.lock();
        contents.merge(state.unwritten.clone());
        let mut restored = Vec::new();
        for Entry { id, job, .. } in contents.entries().filter(|it| it.is_live()) {
            let Some(job) = job.clone().filter(|_| !state.has_ended) else { continue };
            if !state.live.contains_key(&job.job_id) {
                restored.push(job.job_id.clone());
                state.live.insert(job.job_id.clone(), LiveEntry::new(*id, job, session));
            }
        }
        restored
    }

    /// Gives a job that has no live entry one, unless it has ended since the checkpoint.
    async fn adopt(self: &Arc<Self>, LiveJob { id, summary, .. }: LiveJob, channel: &Arc<Channel>) {
        if id.len() > 40 || self.position(&id).is_some() {
            return;
        }
        let probe = Observe { job: id.clone(), from: [0; 2], is_done: false, pause_ms: None };
        if ask(channel, probe).await.is_ok_and(|(observation, _)| !observation.is_last) {
            let (job_id, code) = (id.clone(), clip(&summary, MAX_DETAIL_BYTES));
            let job = JobEntry { job_id, code, is_live: true, ..JobEntry::default() };
            self.publish(super::EventType::Job, "start", &id, || job.summary());
            self.add_live(LiveEntry::new(self.all.new_id(), job, channel.session()));
            self.observe(&id, channel);
        }
    }

    async fn keep_observing(self: Arc<Self>, job: String, channel: Arc<Channel>) {
        while let Some(position) = self.position(&job) {
            let (Observation { stdout_len, starts, report, is_last }, body) =
                match ask(&channel, position).await {
                    Ok(answer) => answer,
                    // The end of the session decides what has become of the job.
                    Err(_) if channel.is_closed() => return,
                    Err(_) => return self.on_unknown_job(&job),
                };
            let output = body.split_at(stdout_len.min(body.len())).into();
            self.update_job(&job, |live, room| {
                live.add_output(starts, output, room);
                live.set_status(&report);
                live.job.is_live = !is_last;
            });
            tokio::time::sleep(LEAST_PAUSE).await;
        }
    }

    /// The guest agent forgets a job that has ended within its call, which then has the report.
    fn on_unknown_job(self: &Arc<Self>, job: &str) {
        let mut state = self.state.lock();
        match state.live.get_mut(job).filter(|live| live.has_caller) {
            Some(live) => live.is_observed = false,
            None => {
                drop(state);
                self.end_job(job, Status::Killed, LOST)
            }
        }
    }

    /// What to ask next. None unless the job is live.
    fn position(&self, job: &str) -> Option<Observe> {
        let is_followed = self.all.events.is_followed(&self.owner, &self.id);
        let pause_ms = Some(if is_followed { PAUSE_IF_FOLLOWED_MS } else { PAUSE_MS });
        let state = self.state.lock();
        let JobEntry { stdout, stderr, status, .. } = &state.live.get(job)?.job;
        let (from, is_done) = ([stdout.read_to, stderr.read_to], *status != Status::Running);
        Some(Observe { job: job.into(), from, is_done, pause_ms })
    }
}

async fn ask(channel: &Channel, observe: Observe) -> Result<(Observation, Vec<u8>)> {
    channel.send(&AgentRequest::Observe(observe), &[], WAIT).await?.answer().await
}
