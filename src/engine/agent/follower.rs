//! Reads a job's or a watcher's log as it grows.
//!
//! A follower is no call: it keeps the sandbox running only while there is something to read, and
//! never keeps it from hibernating.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::channel::Channel;
use crate::engine::sandbox::{Presence, Sandbox};
use crate::engine::{Lease, Result};
use crate::wire::{AgentRequest, Drained, FIRST_READER, Feature, Position, Report, Status};

/// A job keeps its sandbox running, so an answer that does not come shows a hung guest agent.
const JOB_WAIT: Duration = Duration::from_secs(60);
/// A watcher's sandbox may be paused for any time.
const WATCHER_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, Copy, PartialEq)]
pub enum LogKind {
    /// Of a job that ends with its call.
    Call,
    /// The follower of these two waits through a hibernation.
    Job,
    Watcher,
}

pub struct Follower {
    sandbox: Arc<Sandbox>,
    channel: Arc<Channel>,
    id: String,
    kind: LogKind,
    reader: u64,
    /// None until a late reader has been told where it starts.
    at: Option<Position>,
    has_ended: bool,
    /// The start of a line of the events, for the timeline.
    unfinished_event: Vec<u8>,
}

#[derive(Default)]
pub struct Batch {
    /// Stdout and stderr.
    pub output: [Vec<u8>; 2],
    /// Lines of JSON, of which the last may go on in the next batch.
    pub events: Vec<u8>,
    /// How many bytes before these were written while nobody read, and are gone.
    pub skipped: u64,
    /// Set in the last batch.
    pub report: Option<Report>,
}

impl Lease {
    /// From its start, for the caller who has made it.
    pub fn follow(&self, id: String, kind: LogKind) -> Follower {
        self.follower(id, kind, FIRST_READER, Some([0; 3]))
    }

    /// From where the furthest reader has come. Returns what there is already, too.
    pub async fn follow_late(&self, id: String, kind: LogKind) -> Result<(Follower, Batch)> {
        let mut follower = self.follower(id, kind, rand::random::<u64>().max(1), None);
        let batch = follower.read(Duration::ZERO).await?;
        Ok((follower, batch))
    }

    fn follower(&self, id: String, kind: LogKind, reader: u64, at: Option<Position>) -> Follower {
        let (sandbox, channel) = (self.sandbox.clone(), self.channel.clone());
        sandbox.watchers.fetch_add(usize::from(kind == LogKind::Watcher), Ordering::SeqCst);
        if kind != LogKind::Call {
            sandbox.readers.lock().attached.insert((id.clone(), reader));
        }
        Follower {
            sandbox,
            channel,
            id,
            kind,
            reader,
            at,
            has_ended: false,
            unfinished_event: Vec::new(),
        }
    }
}

impl Follower {
    /// Waits for more of the log. The batch may still be empty.
    pub async fn next(&mut self) -> Result<Batch> {
        let wait = if self.kind == LogKind::Watcher { WATCHER_WAIT } else { JOB_WAIT };
        match self.read(wait).await {
            Err(_) if self.kind != LogKind::Call && self.channel.is_hibernated() => {
                let lease = self.await_wake().await?;
                self.channel = lease.channel.clone();
                self.read(Duration::ZERO).await
            }
            batch => batch,
        }
    }

    /// What there is now. The caller has a lease.
    pub async fn next_now(&mut self) -> Result<Batch> {
        self.read(Duration::ZERO).await
    }

    /// Ends the job as its timeout would, or removes the watcher. It wakes nothing.
    pub fn cancel(self) {
        let request = match self.kind {
            LogKind::Watcher => AgentRequest::Unwatch { id: self.id.clone() },
            _ => AgentRequest::Cancel { job: self.id.clone(), request: 0 },
        };
        self.tell(request);
    }

    fn tell(&self, request: AgentRequest) {
        match self.channel.is_closed() {
            _ if self.has_ended => {}
            true if self.kind != LogKind::Call => self.sandbox.tell_later(request),
            _ => self.channel.tell_in_order(request),
        }
    }

    async fn read(&mut self, wait: Duration) -> Result<Batch> {
        let (job, wait_ms) = (self.id.clone(), wait.as_millis() as u64);
        let request = AgentRequest::Drain { job, wait_ms, reader: self.reader, from: self.at };
        let answer = self.channel.send(&request, &[], wait).await?.answer().await?;
        let (Drained { stdout_len, events_len, next, skipped, mut report }, mut stdout) = answer;
        let events = stdout.split_off(stdout.len().saturating_sub(events_len));
        let stderr = stdout.split_off(stdout_len.min(stdout.len()));
        (self.at, self.has_ended) = (Some(next), report.is_some());
        if self.kind != LogKind::Watcher {
            let (timeline, output) = (&self.sandbox.timeline, [&stdout[..], &stderr]);
            timeline.add_cell_events(&self.id, &events, &mut self.unfinished_event);
            let starts = [0, 1].map(|it| next[it].saturating_sub(output[it].len() as u64));
            timeline.add_batch(&self.id, (starts, output), report.as_ref());
        }
        if let Some(report) = &mut report {
            report.notes.extend(self.sandbox.gateway().take_notes());
            if !self.channel.supports(Feature::ExitSignal) {
                report.signal = report.signal_in_error();
            }
            if report.status == Status::OutOfMemory && self.kind == LogKind::Job {
                report.notes.push(self.sandbox.enter().await?.after_out_of_memory().await);
            }
        }
        Ok(Batch { output: [stdout, stderr], events, skipped, report })
    }

    async fn await_wake(&self) -> Result<Lease> {
        let is_new = |it: &Presence| ![Presence::Hibernated, self.channel.presence()].contains(it);
        let _ = self.sandbox.presence.subscribe().wait_for(is_new).await;
        self.sandbox.enter().await
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let is_watcher = self.kind == LogKind::Watcher;
        self.sandbox.watchers.fetch_sub(usize::from(is_watcher), Ordering::SeqCst);
        self.sandbox.readers.lock().attached.remove(&(self.id.clone(), self.reader));
        self.tell(AgentRequest::Detach { job: self.id.clone(), reader: self.reader, at: self.at });
        if !self.has_ended {
            self.sandbox.timeline.take_over(&self.id, &self.channel);
        }
    }
}
