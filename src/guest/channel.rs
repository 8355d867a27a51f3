//! The guest agent's end of the channel to the daemon: its stdin and stdout.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;

use super::Result;
use crate::wire::frame::{self, Decoder, Frame, Header};
use crate::wire::{AgentRequest, Refusal, RefusalKind, RequestId, message};

/// Who is waiting for an answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReplyTo {
    pub session: u64,
    pub id: RequestId,
}

pub struct Incoming {
    pub reply_to: ReplyTo,
    pub request: Result<(AgentRequest, Vec<u8>)>,
}

pub fn open() -> io::Result<(Inbox, Outbox)> {
    crate::util::allocator::keep_buffers();
    // SAFETY: the guest agent uses its stdin and stdout for nothing else, and opens the channel
    // once.
    let (input, output) = unsafe { (File::from_raw_fd(0), File::from_raw_fd(1)) };
    let inbox = Inbox {
        input,
        buffer: Vec::new(),
        decoder: Decoder::default(),
        assembler: Assembler::default(),
    };
    let writer = Writer { output, session: 0, busy: false, sent_busy: false };
    Ok((inbox, Outbox(Arc::new(Mutex::new(writer)))))
}

pub struct Inbox {
    input: File,
    buffer: Vec<u8>,
    decoder: Decoder,
    assembler: Assembler,
}

/// Joins frames into requests.
#[derive(Default)]
struct Assembler {
    session: u64,
    partial: HashMap<RequestId, Vec<u8>>,
}

impl Inbox {
    /// Reads once, and returns the requests that this completes.
    pub fn read(&mut self) -> io::Result<Vec<Incoming>> {
        // Not before the first fork, after which gVisor would copy all of it.
        if self.buffer.is_empty() {
            self.buffer = vec![0; 4 * frame::MAX_FRAME];
        }
        let count = match self.input.read(&mut self.buffer) {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                0
            }
            // PID 1's FIFO never reaches end of file, but the pipe of `cryobox rescue` does.
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            result => result?,
        };
        self.decoder.feed(&self.buffer[..count]);
        let mut requests = Vec::new();
        while let Some(frame) = self.decoder.next_frame() {
            requests.extend(self.assembler.assemble(frame));
        }
        Ok(requests)
    }
}

impl Assembler {
    fn assemble(&mut self, Frame { header, payload }: Frame<&[u8]>) -> Option<Incoming> {
        if header.session != self.session {
            self.session = header.session;
            self.partial.clear();
        }
        message::append(self.partial.entry(header.id).or_default(), payload, header.more);
        if header.more {
            return None;
        }
        let request = message::decode(self.partial.remove(&header.id)?).map_err(|error| {
            RefusalKind::Fault
                .because(format!("this sandbox's guest agent cannot read the request: {error}"))
        });
        Some(Incoming { reply_to: ReplyTo { session: header.session, id: header.id }, request })
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.input.as_fd()
    }
}

/// Sends answers, from any thread.
#[derive(Clone)]
pub struct Outbox(Arc<Mutex<Writer>>);

struct Writer {
    output: File,
    session: u64,
    busy: bool,
    sent_busy: bool,
}

impl Outbox {
    pub fn answer<T: Serialize>(&self, reply_to: ReplyTo, answer: Result<T>) {
        self.answer_with(reply_to, answer, &[]);
    }

    pub fn refuse(&self, reply_to: ReplyTo, refusal: Refusal) {
        self.answer::<()>(reply_to, Err(refusal));
    }

    pub fn answer_with<T: Serialize>(&self, reply_to: ReplyTo, answer: Result<T>, body: &[u8]) {
        for (payload, more) in frame::split(&message::encode(&answer, body)) {
            let mut writer = self.writer();
            if writer.session == reply_to.session || writer.session == 0 {
                writer.send(reply_to, more, payload);
            }
        }
    }

    /// From now on, answers to other sessions are dropped.
    pub fn start_session(&self, session: u64) {
        self.writer().session = session;
    }

    /// Sets the `busy` flag that every later frame carries.
    pub fn set_busy(&self, busy: bool) {
        self.writer().busy = busy;
    }

    /// Sends the flag by itself, unless an answer has already carried it.
    pub fn announce_busy(&self) {
        let mut writer = self.writer();
        if writer.busy != writer.sent_busy {
            let nobody = ReplyTo { session: writer.session, id: 0 };
            writer.send(nobody, false, &[]);
        }
    }

    fn writer(&self) -> MutexGuard<'_, Writer> {
        self.0.lock()
    }
}

impl Writer {
    fn send(&mut self, ReplyTo { session, id }: ReplyTo, more: bool, payload: &[u8]) {
        self.sent_busy = self.busy;
        let bytes = frame::encode(Header { session, id, more, busy: self.busy }, payload);
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match self.output.write(rest) {
                Ok(count) => rest = &rest[count..],
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    let writable = PollFd::new(self.output.as_fd(), PollFlags::POLLOUT);
                    let _ = poll(&mut [writable], PollTimeout::NONE);
                }
                // There is nobody left to tell; the daemon's deadline ends the call.
                Err(_) => return,
            }
        }
    }
}
