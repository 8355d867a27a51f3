//! Threads for work that may block. The event loop cannot start any, so one is there to do that.

use std::sync::mpsc::{self, Sender};
use std::{io, thread};

use super::link::{Asker, Outbox};

type Work = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub struct Workers(Sender<(Asker, Work)>);

impl Workers {
    pub fn start(outbox: Outbox) -> io::Result<Self> {
        let (sender, queue) = mpsc::channel::<(Asker, Work)>();
        thread::Builder::new().spawn(move || {
            for (asker, work) in queue {
                if let Err(error) = thread::Builder::new().spawn(work) {
                    outbox.refuse(asker, super::refuse("start a thread for the call", error));
                }
            }
        })?;
        Ok(Self(sender))
    }

    /// If there is no thread to be had, `asker` is refused.
    pub fn spawn(&self, asker: Asker, work: impl FnOnce() + Send + 'static) {
        let _ = self.0.send((asker, Box::new(work)));
    }
}
