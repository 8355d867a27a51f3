//! Presents a transfer's requests as an ordinary reader or writer.
//!
//! The daemon sends one request of a transfer at a time, so at most two chunks are in memory.

use std::io::{self, Cursor, Read, Write};
use std::sync::mpsc::Receiver;

use crate::guest::Result;
use crate::guest::link::{Asker, Outbox};
use crate::wire::{CHUNK_BYTES, Exported, Stored};

/// One request of a transfer.
pub struct Step {
    pub asker: Asker,
    pub body: Vec<u8>,
    pub more: bool,
}

fn next(steps: &Receiver<Step>) -> io::Result<Step> {
    steps.recv().map_err(|_| io::Error::other("the transfer was abandoned"))
}

pub struct Upload {
    outbox: Outbox,
    steps: Receiver<Step>,
    chunk: Cursor<Vec<u8>>,
    /// Whoever sent the last chunk, once it has come.
    last: Option<Asker>,
}

impl Upload {
    pub fn new(outbox: Outbox, first: Step, steps: Receiver<Step>) -> Self {
        let mut upload = Self { outbox, steps, chunk: Cursor::default(), last: None };
        upload.accept(first);
        upload
    }

    pub fn finish(self, stored: Result<Stored>) {
        if let Some(asker) = self.last.or_else(|| Some(next(&self.steps).ok()?.asker)) {
            self.outbox.answer(asker, stored.map(Some));
        }
    }

    /// Answers before the chunk is written, so that the next one travels in the meantime.
    fn accept(&mut self, Step { asker, body, more }: Step) {
        self.chunk = Cursor::new(body);
        if more {
            self.outbox.answer(asker, Ok(None::<Stored>));
        } else {
            self.last = Some(asker);
        }
    }
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.chunk.read(buffer)?;
            if count > 0 || buffer.is_empty() || self.last.is_some() {
                return Ok(count);
            }
            self.accept(next(&self.steps)?);
        }
    }
}

pub struct Download {
    outbox: Outbox,
    steps: Receiver<Step>,
    chunk: Vec<u8>,
    asker: Option<Asker>,
}

impl Download {
    pub fn new(outbox: Outbox, asker: Asker, steps: Receiver<Step>) -> Self {
        Self { outbox, steps, chunk: Vec::new(), asker: Some(asker) }
    }

    pub fn finish(mut self, exported: Result<Exported>) {
        let _ = self.send(exported.map(Some));
    }

    fn send(&mut self, answer: Result<Option<Exported>>) -> io::Result<()> {
        let asker = match self.asker.take() {
            Some(asker) => asker,
            None => next(&self.steps)?.asker,
        };
        self.outbox.answer_with(asker, answer, &self.chunk);
        self.chunk.clear();
        Ok(())
    }
}

impl Write for Download {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.chunk.len() == CHUNK_BYTES {
            self.send(Ok(None))?;
        }
        let count = bytes.len().min(CHUNK_BYTES - self.chunk.len());
        self.chunk.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
