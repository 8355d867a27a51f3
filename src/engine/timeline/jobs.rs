//! Records what calls and followers learn of a job. Several of them may report the same bytes, so
//! output is placed by its offset.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;

use super::contents::MAX_PICTURE_BYTES;
use super::entry::{Entry, JobEntry, OUTPUT_BYTES, clip};
use super::{State, Timeline};
use crate::engine::events::{EventType, StreamItem};
use crate::util::json_limits;
use crate::wire::{CellEvent, JobKind, MAX_LIVE_JOBS, Report, Status};

const MAX_CODE_BYTES: usize = 16 << 10;
const MAX_RESULT_BYTES: usize = 8 << 10;
/// While a sandbox has more live jobs than these, each keeps little of its output.
const FEW_JOBS: usize = 16;
const CROWDED_OUTPUT_BYTES: usize = 4 << 10;
const MAX_EVENT_BYTES: usize = 2 * MAX_PICTURE_BYTES;

/// The entry of a job that is live.
pub struct LiveEntry {
    id: u64,
    pub(super) job: JobEntry,
    /// The session of the guest agent that has the job.
    pub(super) session: u64,
    pub(super) is_observed: bool,
    /// The call that started it still waits for it.
    pub(super) has_caller: bool,
    is_changed: bool,
    written_at: Option<Instant>,
    pictures: usize,
}

/// What a list of sandboxes says that one is doing.
#[derive(Clone, Serialize, serde::Deserialize)]
pub struct LatestJob {
    pub summary: String,
    pub status: Status,
}

impl LatestJob {
    fn of(job: &JobEntry) -> Self {
        Self { summary: job.summary(), status: job.status }
    }
}

impl LiveEntry {
    pub(super) fn new(id: u64, job: JobEntry, session: u64) -> Self {
        let (is_observed, has_caller) = (false, false);
        Self {
            id,
            job,
            session,
            is_observed,
            has_caller,
            is_changed: true,
            written_at: None,
            pictures: 0,
        }
    }

    pub(super) fn entry(&self) -> Entry {
        run(self.id, self.job.clone())
    }

    pub(super) fn is_changed(&self) -> bool {
        self.is_changed
    }

    /// It is written whole, so one with much output is written less often. What a crash of the
    /// daemon loses of that is read from the guest again.
    pub(super) fn take_if_due(&mut self) -> Option<Entry> {
        const SMALL_BYTES: usize = 1024;
        const LARGE_INTERVAL: Duration = Duration::from_secs(60);
        let is_small = self.job.stdout.kept() + self.job.stderr.kept() <= SMALL_BYTES;
        let is_due = is_small || self.written_at.is_none_or(|at| at.elapsed() > LARGE_INTERVAL);
        (self.is_changed && is_due).then(|| {
            (self.is_changed, self.written_at) = (false, Some(Instant::now()));
            self.entry()
        })
    }

    /// Takes in all of a report but its output.
    pub(super) fn set_status(&mut self, report: &Report) {
        let job = &mut self.job;
        if job.status == Status::Running {
            (job.status, job.exit_code) = (report.status, report.exit_code);
            job.duration_ms = report.duration_ms;
            let clipped = |text: &Option<String>| Some(clip(text.as_ref()?, MAX_RESULT_BYTES));
            job.value = job.value.take().or(clipped(&report.value));
            job.error = job.error.take().or(clipped(&report.error));
        }
    }

    pub(super) fn add_output(&mut self, starts: [u64; 2], output: [&[u8]; 2], room: usize) {
        let JobEntry { stdout, stderr, is_interactive, .. } = &mut self.job;
        for ((stream, at), bytes) in [stdout, stderr].into_iter().zip(starts).zip(output) {
            match is_interactive {
                true => stream.read_to = at.saturating_add(bytes.len() as u64),
                false => stream.append_at(at, bytes, room),
            }
        }
    }
}

impl JobEntry {
    pub(in crate::engine) fn of(id: &str, work: &JobKind, is_piped: bool) -> Self {
        let (code, language, has_terminal) = match work {
            JobKind::Command(command) => (&command.line, None, command.terminal.is_some()),
            JobKind::Cell(cell) => (&cell.code, Some(cell.language.to_string()), false),
        };
        let (code, is_interactive) = (clip(code, MAX_CODE_BYTES), is_piped && has_terminal);
        Self { job_id: id.into(), language, code, is_interactive, is_live: true, ..Self::default() }
    }
}

impl Timeline {
    pub(in crate::engine) fn begin_job(self: &Arc<Self>, job: JobEntry, session: u64) {
        self.publish(EventType::Job, "start", &job.job_id, || job.summary());
        self.add_live(LiveEntry {
            has_caller: true,
            ..LiveEntry::new(self.all.new_id(), job, session)
        });
    }

    /// The newest that is live, or else the last to end.
    pub(in crate::engine) fn latest_job(&self) -> Option<LatestJob> {
        let state = self.state.lock();
        let live = state.live.values().max_by_key(|live| live.id);
        live.map(|live| LatestJob::of(&live.job)).or_else(|| state.last_ended.clone())
    }

    pub(super) fn add_live(self: &Arc<Self>, live: LiveEntry) {
        let oldest = self.change(|state| {
            self.tell_followers(|| StreamItem::Entry(live.entry().into()));
            state.live.insert(live.job.job_id.clone(), live);
            // An honest guest agent never has this many.
            let all = state.live.values().filter(|_| state.live.len() > 2 * MAX_LIVE_JOBS);
            all.map(|it| it.id).min()
        });
        if let Some(Some(oldest)) = oldest {
            self.lose_jobs("its end was never reported", |it| it.id == oldest);
        }
    }

    /// The answer to the request that started the job, with its output so far.
    pub(in crate::engine) fn add_first_report(self: &Arc<Self>, job: &str, report: &Report) {
        let is_over = report.status != Status::Running && report.left_behind == 0;
        self.update_job(job, |live, room| {
            live.set_status(report);
            let JobEntry { stdout, stderr, is_live, .. } = &mut live.job;
            // An observer that has read anything goes on to the end by itself.
            if !live.is_observed || is_over && stdout.read_to == 0 && stderr.read_to == 0 {
                stdout.append(report.stdout.as_bytes(), room);
                stderr.append(report.stderr.as_bytes(), room);
                let cursor = report.cursor.unwrap_or_default();
                (stdout.read_to, stderr.read_to, *is_live) =
                    (cursor.stdout, cursor.stderr, !is_over);
            }
        });
    }

    /// What a follower has read. The report comes with the last of it.
    pub(in crate::engine) fn add_batch(
        self: &Arc<Self>,
        job: &str,
        (starts, output): ([u64; 2], [&[u8]; 2]),
        report: Option<&Report>,
    ) {
        self.update_job(job, |live, room| {
            live.add_output(starts, output, room);
            if let Some(report) = report {
                live.set_status(report);
                live.job.is_live = false;
            }
        });
    }

    /// A notebook's cell gives its results as lines of JSON. `unfinished` has the start of one.
    pub(in crate::engine) fn add_cell_events(
        self: &Arc<Self>,
        job: &str,
        bytes: &[u8],
        unfinished: &mut Vec<u8>,
    ) {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            if unfinished.len() <= MAX_EVENT_BYTES {
                unfinished.extend_from_slice(part);
            }
            if part.ends_with(b"\n") {
                let line = Some(std::mem::take(unfinished));
                let line = line.filter(|it| json_limits::check(it).is_ok());
                let event = line.and_then(|line| serde_json::from_slice(&line).ok());
                event.into_iter().for_each(|event| self.add_cell_event(job, event));
            }
        }
    }

    fn add_cell_event(self: &Arc<Self>, job: &str, event: CellEvent) {
        match event {
            CellEvent::Count { .. } => {}
            CellEvent::Error { name, value, traceback } => self.update_job(job, |live, _| {
                let text =
                    if traceback.is_empty() { format!("{name}: {value}") } else { traceback };
                live.job.error = Some(clip(&text, MAX_RESULT_BYTES));
            }),
            CellEvent::Result { is_main_result, data } => {
                let text = |form: &str| data.get(form)?.as_str();
                let picture = text("image/png").or(text("image/jpeg"));
                let picture = picture.and_then(|it| BASE64_STANDARD.decode(it.trim()).ok());
                let mut number = 0;
                self.update_job(job, |live, _| {
                    if let Some(value) = text("text/plain").filter(|_| is_main_result) {
                        live.job.value = Some(clip(value, MAX_RESULT_BYTES));
                    }
                    number = live.pictures;
                    live.pictures += usize::from(picture.is_some());
                });
                picture.inspect(|bytes| self.add_picture(job, number, bytes));
            }
        }
    }

    /// The job has not started, or nothing more will be heard of it.
    pub(in crate::engine) fn end_job(self: &Arc<Self>, job: &str, status: Status, cause: &str) {
        let now = self.all.new_id();
        self.update_job(job, |live, _| {
            let duration_ms = now.saturating_sub(live.id) / 1000;
            let error = Some(clip(cause, MAX_RESULT_BYTES));
            live.set_status(&Report { status, error, duration_ms, ..Report::default() });
            live.job.is_live = false;
        });
    }

    pub(super) fn lose_jobs(self: &Arc<Self>, cause: &str, is_lost: impl Fn(&LiveEntry) -> bool) {
        let lost: Vec<_> = {
            let state = self.state.lock();
            state.live.iter().filter(|it| is_lost(it.1)).map(|it| it.0.clone()).collect()
        };
        lost.iter().for_each(|job| self.end_job(job, Status::Killed, cause));
    }

    /// `update` is given how much output the job may keep. It does nothing unless the job is live.
    pub(super) fn update_job(
        self: &Arc<Self>,
        job: &str,
        update: impl FnOnce(&mut LiveEntry, usize),
    ) {
        self.change(|State { live: all, unwritten, last_ended, .. }| {
            let room = if all.len() > FEW_JOBS { CROWDED_OUTPUT_BYTES } else { OUTPUT_BYTES };
            let Some(live) = all.get_mut(job) else { return };
            let was_running = live.job.status == Status::Running;
            update(live, room);
            live.is_changed = true;
            self.tell_followers(|| StreamItem::Entry(live.entry().into()));
            if was_running && live.job.status != Status::Running {
                self.publish(EventType::Job, "end", job, || live.job.status.name().into());
            }
            if !live.job.is_live
                && let Some(ended) = all.remove(job)
            {
                *last_ended = Some(LatestJob::of(&ended.job));
                unwritten.add_entry(run(ended.id, ended.job));
            }
        });
    }
}

fn run(id: u64, job: JobEntry) -> Entry {
    Entry { id, action: "run".into(), detail: String::new(), job: Some(job) }
}
