//! Threads for work that may block. The event loop cannot start threads, so a dedicated thread
//! starts them for it.

use std::sync::mpsc::{self, Sender};
use std::{io, thread};

use super::channel::{Outbox, ReplyTo};

/// After a fork, gVisor copies all of a thread's stack at its first write.
const STARTER_STACK_BYTES: usize = 64 << 10;

type Task = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub struct Workers(Sender<(ReplyTo, Task)>);

impl Workers {
    pub fn start(outbox: Outbox) -> io::Result<Self> {
        let (sender, queue) = mpsc::channel::<(ReplyTo, Task)>();
        thread::Builder::new().stack_size(STARTER_STACK_BYTES).spawn(move || {
            for (reply_to, work) in queue {
                if let Err(error) = thread::Builder::new().spawn(work) {
                    outbox.refuse(reply_to, super::refuse("start a thread for the call", error));
                }
            }
        })?;
        Ok(Self(sender))
    }

    /// If there is no thread to be had, `reply_to` is refused.
    pub fn spawn(&self, reply_to: ReplyTo, work: impl FnOnce() + Send + 'static) {
        let _ = self.0.send((reply_to, Box::new(work)));
    }
}
