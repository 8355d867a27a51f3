//! Requests that are waiting for more of a log.

use std::time::{Duration, Instant};

use super::Log;
use crate::guest::channel::{Outbox, ReplyTo};
use crate::guest::files::Watchers;
use crate::guest::jobs::Jobs;
use crate::guest::{Result, clock};
use crate::wire::Position;

struct Follower {
    reply_to: ReplyTo,
    /// The id of a job or a watcher.
    log: String,
    reader: u64,
    until: Instant,
}

#[derive(Default)]
pub struct Followers(Vec<Follower>);

/// All that has a log.
pub type Sources<'a> = (&'a mut Jobs, &'a mut Watchers);

impl Followers {
    pub fn add(&mut self, reply_to: ReplyTo, (log, reader): (String, u64), wait_ms: u64) {
        let until = clock::now() + Duration::from_millis(wait_ms);
        self.0.push(Follower { reply_to, log, reader, until });
    }

    pub fn attach(sources: Sources, log: &str, reader: u64, at: Option<Position>) -> Result<()> {
        find(sources, log)?.attach(reader, at)
    }

    /// Its request, if it has one, is never answered.
    pub fn detach(&mut self, sources: Sources, log: &str, reader: u64, at: Option<Position>) {
        self.0.retain(|it| (&*it.log, it.reader) != (log, reader));
        if let Ok(log) = find(sources, log) {
            let _only_a_bookmark = log.attach(reader, at);
            log.detach(reader);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.iter().map(|follower| follower.until).min()
    }

    pub fn answer_due(&mut self, (jobs, watchers): Sources, outbox: &Outbox) {
        self.0.retain(|follower| match follower.answer((jobs, watchers), outbox) {
            Ok(is_answered) => !is_answered,
            Err(refusal) => {
                outbox.refuse(follower.reply_to, refusal);
                false
            }
        });
    }
}

impl Follower {
    /// Returns false if it is not due.
    fn answer(&self, (jobs, watchers): Sources, outbox: &Outbox) -> Result<bool> {
        let log = find((jobs, watchers), &self.log)?;
        if !log.has_news_for(self.reader) && clock::now() < self.until {
            return Ok(false);
        }
        let (mut drained, body, is_last) = log.read(self.reader);
        if is_last {
            log.detach(self.reader);
            drained.report = Some(jobs.last_report(&self.log)?);
        }
        outbox.answer_with(self.reply_to, Ok(drained), &body);
        Ok(true)
    }
}

fn find<'a>((jobs, watchers): Sources<'a>, id: &str) -> Result<&'a mut Log> {
    watchers.log(id).map_or_else(|| jobs.log(id), Ok)
}
