//! A log of output, and the readers who follow it. See [`wire`](crate::wire::Drained).

mod followers;
mod spool;

use std::collections::BTreeMap;

use serde::Serialize;

use super::Result;
use crate::wire::{CHUNK_BYTES, Drained, FIRST_READER, Position, Reader, RefusalKind};

pub use followers::Followers;
pub use spool::Spool;

const MAX_READERS: usize = 64;
const EVENTS: usize = 2;

pub struct Log {
    /// Stdout, stderr and the events.
    pub spools: [Spool; 3],
    /// How far each reader has come.
    readers: BTreeMap<u64, Position>,
    /// The furthest that any has come, which is where a new one starts.
    read_to: Position,
    /// Where it ends for its readers. What a job has left running may write more.
    end: Option<Position>,
}

impl Log {
    /// One that has a reader from its start is kept in memory alone.
    pub fn new(name: &str, has_reader: bool) -> Self {
        let spool = |stream| Spool::new(format!("{name}.{stream}"), !has_reader);
        let spools = ["stdout", "stderr", "events"].map(spool);
        let readers = has_reader.then_some((FIRST_READER, [0; 3])).into_iter().collect();
        let mut log = Self { spools, readers, read_to: [0; 3], end: None };
        log.keep_unread();
        log
    }

    pub fn add_event(&mut self, event: &impl Serialize) {
        let mut line = serde_json::to_vec(event).unwrap_or_default();
        line.push(b'\n');
        self.spools[EVENTS].append(&line);
    }

    pub fn close(&mut self) {
        self.end = Some(self.end());
    }

    pub fn has_readers(&self) -> bool {
        !self.readers.is_empty()
    }

    /// The most that any reader has yet to confirm.
    pub fn lag(&self) -> u64 {
        let behind = |at: &Position| {
            self.spools.iter().zip(at).map(|(spool, at)| spool.len() - at).sum::<u64>()
        };
        self.readers.values().map(behind).max().unwrap_or(0)
    }

    /// Whether the writer should be left to block.
    pub fn is_full(&self) -> bool {
        self.lag() >= 2 * CHUNK_BYTES as u64
    }

    /// Adds the reader, or records that it has come this far.
    pub fn attach(&mut self, reader: u64, at: Option<Position>) -> Result<()> {
        let at = at.unwrap_or(self.read_to);
        if self.spools.iter().zip(at).any(|(spool, at)| at > spool.len()) {
            return Err(RefusalKind::Conflict.because("the sandbox has gone back in time"));
        }
        if self.readers.len() >= MAX_READERS && !self.readers.contains_key(&reader) {
            let most = format!("it has {MAX_READERS} readers already; close one of them");
            return Err(RefusalKind::Limit.because(most));
        }
        self.readers.insert(reader, at);
        self.read_to = std::array::from_fn(|stream| self.read_to[stream].max(at[stream]));
        self.keep_unread();
        Ok(())
    }

    pub fn detach(&mut self, reader: u64) {
        self.readers.remove(&reader);
        self.keep_unread();
    }

    /// Detaches all of this log's readers that are not listed.
    pub fn keep_only(&mut self, id: &str, listed: &[Reader]) {
        self.readers.retain(|&reader, _| listed.iter().any(|it| (&*it.0, it.1) == (id, reader)));
        self.keep_unread();
    }

    /// Whether there is more to give the reader, if only that the log has ended.
    fn has_news_for(&self, reader: u64) -> bool {
        self.end.is_some() || self.readers.get(&reader) != Some(&self.end())
    }

    /// The reader's next batch, and whether that is its last.
    fn read(&self, reader: u64) -> (Drained, Vec<u8>, bool) {
        let (mut next, end) =
            (self.readers.get(&reader).copied().unwrap_or(self.read_to), self.end());
        let (mut body, mut lengths, mut skipped) = (Vec::new(), [0; 3], 0);
        for (stream, spool) in self.spools.iter().enumerate() {
            let from = spool.first_kept(next[stream]).min(end[stream]).max(next[stream]);
            let bytes = spool.read(from, end[stream].clamp(from, from + CHUNK_BYTES as u64));
            (skipped, lengths[stream]) = (skipped + from - next[stream], bytes.len());
            next[stream] = from + bytes.len() as u64;
            body.extend_from_slice(&bytes);
        }
        let is_last = self.end.is_some() && next.iter().zip(end).all(|(&next, end)| next >= end);
        let [stdout_len, _, events_len] = lengths;
        (Drained { stdout_len, events_len, next, skipped, report: None }, body, is_last)
    }

    fn end(&self) -> Position {
        self.end.unwrap_or(self.spools.each_ref().map(Spool::len))
    }

    fn keep_unread(&mut self) {
        for (stream, spool) in self.spools.iter_mut().enumerate() {
            spool.keep_from = self.readers.values().map(|at| at[stream]).min();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_all(log: &mut Log, reader: u64, mut at: Option<Position>) -> (Vec<u8>, u64) {
        let (mut all, mut skipped) = (Vec::new(), 0);
        loop {
            log.attach(reader, at).unwrap();
            let (drained, body, is_last) = log.read(reader);
            all.extend(body);
            (at, skipped) = (Some(drained.next), skipped + drained.skipped);
            if is_last {
                return (all, skipped);
            }
        }
    }

    #[test]
    fn each_reader_gets_all_that_was_written_while_it_was_attached() {
        let bytes: Vec<u8> = (0..5 << 20).map(|n| (n % 251) as u8).collect();
        let mut log = Log::new("job", true);
        log.attach(7, None).unwrap();
        bytes.chunks(70_000).for_each(|part| log.spools[0].append(part));
        log.close();
        assert!(log.is_full());
        assert!(read_all(&mut log, FIRST_READER, Some([0; 3])) == (bytes.clone(), 0));
        assert!(read_all(&mut log, 7, Some([0; 3])) == (bytes, 0));
    }

    #[test]
    fn a_late_reader_is_told_how_much_is_gone() {
        let mut log = Log::new("job", true);
        log.spools[0].append(b"read");
        log.attach(FIRST_READER, Some([4, 0, 0])).unwrap();
        log.detach(FIRST_READER);
        (0..80).for_each(|_| log.spools[0].append(&[b'x'; 64 << 10]));
        log.close();
        assert!(!log.is_full());
        let (rest, skipped) = read_all(&mut log, 7, None);
        assert!(skipped > 0 && rest.iter().all(|&byte| byte == b'x'));
        assert_eq!(rest.len() as u64 + skipped, 5 << 20);
    }
}
