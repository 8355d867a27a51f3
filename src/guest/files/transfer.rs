//! Presents a transfer's requests as an ordinary reader or writer.
//!
//! The daemon sends one request of a transfer at a time, so at most two chunks are in memory.

use std::io::{self, Cursor, Read, Write};
use std::sync::mpsc::Receiver;

use crate::guest::Result;
use crate::guest::channel::{Outbox, ReplyTo};
use crate::wire::{CHUNK_BYTES, Exported, Stored};

/// One request of a transfer.
pub struct TransferStep {
    pub reply_to: ReplyTo,
    pub body: Vec<u8>,
    pub more: bool,
}

fn next(steps: &Receiver<TransferStep>) -> io::Result<TransferStep> {
    steps.recv().map_err(|_| io::Error::other("the transfer was abandoned"))
}

pub struct UploadReader {
    outbox: Outbox,
    steps: Receiver<TransferStep>,
    chunk: Cursor<Vec<u8>>,
    /// Whoever sent the last chunk, once it has come.
    last: Option<ReplyTo>,
}

impl UploadReader {
    pub fn new(outbox: Outbox, first: TransferStep, steps: Receiver<TransferStep>) -> Self {
        let mut upload = Self { outbox, steps, chunk: Cursor::default(), last: None };
        upload.accept(first);
        upload
    }

    pub fn finish(self, stored: Result<Stored>) {
        if let Some(reply_to) = self.last.or_else(|| Some(next(&self.steps).ok()?.reply_to)) {
            self.outbox.answer(reply_to, stored.map(Some));
        }
    }

    /// Answers before the chunk is written, so that the next one travels in the meantime.
    fn accept(&mut self, TransferStep { reply_to, body, more }: TransferStep) {
        self.chunk = Cursor::new(body);
        if more {
            self.outbox.answer(reply_to, Ok(None::<Stored>));
        } else {
            self.last = Some(reply_to);
        }
    }
}

impl Read for UploadReader {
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

pub struct DownloadWriter {
    outbox: Outbox,
    steps: Receiver<TransferStep>,
    chunk: Vec<u8>,
    reply_to: Option<ReplyTo>,
}

impl DownloadWriter {
    pub fn new(outbox: Outbox, reply_to: ReplyTo, steps: Receiver<TransferStep>) -> Self {
        Self { outbox, steps, chunk: Vec::new(), reply_to: Some(reply_to) }
    }

    pub fn finish(mut self, exported: Result<Exported>) {
        let _ = self.send(exported.map(Some));
    }

    fn send(&mut self, answer: Result<Option<Exported>>) -> io::Result<()> {
        let reply_to = match self.reply_to.take() {
            Some(reply_to) => reply_to,
            None => next(&self.steps)?.reply_to,
        };
        self.outbox.answer_with(reply_to, answer, &self.chunk);
        self.chunk.clear();
        Ok(())
    }
}

impl Write for DownloadWriter {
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
