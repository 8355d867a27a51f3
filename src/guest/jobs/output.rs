//! A job's output, and the pipes that fill it.

use std::io::{self, PipeWriter};
use std::os::fd::{AsRawFd, RawFd};

use crate::guest::log::{Log, Spool};
use crate::guest::pipe::{Interest, OutputPipe};
use crate::wire::Cursor;

pub struct Output {
    pub log: Log,
    /// The value, then the error, once a report has had to shorten them.
    pub results: [Spool; 2],
}

impl Output {
    pub fn new(job: &str, piped: bool) -> Self {
        let results = ["value", "error"].map(|name| Spool::new(format!("{job}.{name}"), true));
        Self { log: Log::new(job, piped), results }
    }

    pub fn end(&self) -> Cursor {
        Cursor { stdout: self.log.spools[0].len(), stderr: self.log.spools[1].len() }
    }

    pub fn memory(&self) -> u64 {
        self.log.spools.iter().chain(&self.results).map(Spool::memory).sum()
    }

    pub fn disk(&self) -> u64 {
        self.log.spools.iter().chain(&self.results).map(Spool::disk).sum()
    }
}

/// Somewhere for output to go. Stream 0 is stdout and 1 is stderr.
pub trait Sink {
    fn append(&mut self, stream: usize, bytes: &[u8]);
}

impl Sink for Output {
    fn append(&mut self, stream: usize, bytes: &[u8]) {
        self.log.spools[stream].append(bytes);
    }
}

/// Keeps the latest of what an interpreter prints between cells, for the next cell to show.
#[derive(Default)]
pub struct IdleOutput {
    kept: [Vec<u8>; 2],
    omitted: [usize; 2],
}

impl IdleOutput {
    const MAX_BYTES: usize = 64 << 10;

    pub fn move_to(&mut self, sink: &mut dyn Sink) {
        let Self { kept, omitted } = std::mem::take(self);
        for (stream, bytes) in kept.iter().enumerate() {
            if omitted[stream] > 0 {
                let marker =
                    format!("[... {} bytes from between cells omitted ...]\n", omitted[stream]);
                sink.append(stream, marker.as_bytes());
            }
            sink.append(stream, bytes);
        }
    }
}

impl Sink for IdleOutput {
    fn append(&mut self, stream: usize, bytes: &[u8]) {
        let kept = &mut self.kept[stream];
        kept.extend_from_slice(bytes);
        self.omitted[stream] += kept.drain(..kept.len().saturating_sub(Self::MAX_BYTES)).len();
    }
}

/// The read ends of a process's stdout and stderr.
#[derive(Default)]
pub struct OutputPipes([OutputPipe; 2]);

impl OutputPipes {
    pub fn open() -> io::Result<(Self, [PipeWriter; 2])> {
        let ((stdout, stdout_end), (stderr, stderr_end)) =
            (OutputPipe::open()?, OutputPipe::open()?);
        Ok((Self([stdout, stderr]), [stdout_end, stderr_end]))
    }

    /// For one descriptor that has both streams.
    pub fn of(pipe: OutputPipe) -> Self {
        Self([pipe, OutputPipe::default()])
    }

    pub fn is_open(&self) -> bool {
        self.0.iter().any(OutputPipe::is_open)
    }

    pub fn interests(&self) -> impl Iterator<Item = Interest<'_>> {
        self.0.iter().filter_map(OutputPipe::interest)
    }

    pub fn drain(&mut self, sink: &mut dyn Sink) {
        for (stream, pipe) in self.0.iter_mut().enumerate() {
            pipe.drain(|bytes| sink.append(stream, bytes));
        }
    }

    pub fn drain_ready(&mut self, ready: &[RawFd], sink: &mut dyn Sink) {
        for (stream, pipe) in self.0.iter_mut().enumerate() {
            if pipe.interest().is_some_and(|(fd, _)| ready.contains(&fd.as_raw_fd())) {
                pipe.drain(|bytes| sink.append(stream, bytes));
            }
        }
    }
}
