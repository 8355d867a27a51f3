//! Takes commands to a sandbox's task, and starts that task if there is none.
//!
//! A task and its queue are most of what a sandbox costs the daemon. So one that is hibernated and
//! waits for nothing has neither: it is *parked*.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::task::{self, Origin};
use super::{Sandbox, TaskCommand, registry};
use crate::engine::Engine;

pub struct Mailbox {
    engine: Weak<Engine>,
    sandbox: Weak<Sandbox>,
    /// None while it is parked.
    sender: Mutex<Option<UnboundedSender<TaskCommand>>>,
}

impl Mailbox {
    pub fn new(engine: &Arc<Engine>, sandbox: Weak<Sandbox>) -> Self {
        Self { engine: Arc::downgrade(engine), sandbox, sender: Mutex::default() }
    }

    /// Starts the first task. Nobody else may have been able to find the sandbox yet.
    pub fn start(&self, origin: Origin) {
        self.sender.lock().get_or_insert_with(|| self.spawn(origin));
    }

    pub fn sandbox(&self) -> Option<Arc<Sandbox>> {
        self.sandbox.upgrade()
    }

    pub fn send(&self, command: TaskCommand) {
        let _ =
            self.sender.lock().get_or_insert_with(|| self.spawn(Origin::Recorded)).send(command);
    }

    /// Returns whether the task must now end, which it may only with no command waiting.
    pub fn park(&self, queue: &UnboundedReceiver<TaskCommand>) -> bool {
        let mut sender = self.sender.lock();
        let sandbox =
            self.engine.upgrade().zip(self.sandbox.upgrade()).filter(|_| queue.is_empty());
        // Under the lock, so that the next task cannot have been listed yet.
        sandbox.inspect(|(engine, sandbox)| engine.sandboxes.set_active(sandbox, false)).is_some()
            && sender.take().is_some()
    }

    /// The daemon is stopping, so no further task may start.
    pub fn close(&self) {
        let mut sender = self.sender.lock();
        if sender.is_none() {
            self.sandbox.upgrade().inspect(|sandbox| sandbox.set_exit_error(registry::stopping()));
        }
        let _ = sender.get_or_insert_with(|| mpsc::unbounded_channel().0).send(TaskCommand::Close);
    }

    /// Returns once the present task is over.
    pub async fn closed(&self) {
        let sender = self.sender.lock().clone();
        if let Some(sender) = sender {
            sender.closed().await;
        }
    }

    fn spawn(&self, origin: Origin) -> UnboundedSender<TaskCommand> {
        let (sender, queue) = mpsc::unbounded_channel();
        if let Some((engine, sandbox)) = self.engine.upgrade().zip(self.sandbox.upgrade()) {
            engine.sandboxes.set_active(&sandbox, true);
            engine
                .tasks
                .spawn_on(task::run(engine.clone(), sandbox, origin, queue), &engine.executor);
        }
        sender
    }
}
