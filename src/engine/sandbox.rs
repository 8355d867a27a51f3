//! The handle by which calls reach a sandbox's task.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::sync::{mpsc, oneshot};

use super::channel::Channel;
use super::lifecycle::State;
use super::{Error, Owner, Result};
use crate::runtime::{Meter, Usage};
use crate::store::{EndReason, Record};
use crate::wire::{LiveJob, Request};

/// How long a sandbox without a deadline lasts after its last use.
pub const IDLE_LIFETIME: SignedDuration = SignedDuration::from_hours(24);
const JOBS_PATIENCE: Duration = Duration::from_secs(2);

pub enum Command {
    /// Wake the sandbox, and keep it running until the lease is dropped.
    Enter(oneshot::Sender<Lease>),
    /// Tell the state without changing it. A lease comes with it if the sandbox is running.
    Visit(oneshot::Sender<(State, Option<Lease>)>),
    Leave {
        used: bool,
    },
    End(EndReason, String),
}

pub struct Sandbox {
    pub id: String,
    pub owner: Owner,
    /// Made for one call: it is not listed, and leaves no record.
    pub throwaway: bool,
    record: Mutex<Record>,
    commands: mpsc::UnboundedSender<Command>,
    /// Set once it has booted, and usable until it ends.
    pub meter: OnceLock<Weak<Meter>>,
    /// What calls get once the task takes no more commands.
    farewell: OnceLock<Error>,
}

/// A sandbox as a caller sees it.
pub struct Description {
    pub record: Record,
    pub state: State,
    pub jobs: Vec<LiveJob>,
    pub usage: Option<Usage>,
}

impl Sandbox {
    pub fn new(
        owner: Owner,
        record: Record,
        throwaway: bool,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Command>) {
        let (commands, queue) = mpsc::unbounded_channel();
        let (id, record) = (record.id.clone(), Mutex::new(record));
        (
            Arc::new(Self {
                id,
                owner,
                throwaway,
                record,
                commands,
                meter: OnceLock::new(),
                farewell: OnceLock::new(),
            }),
            queue,
        )
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn usage(&self) -> Option<Usage> {
        Some(self.meter.get()?.upgrade()?.usage())
    }

    pub async fn enter(&self) -> Result<Lease> {
        self.request(Command::Enter).await
    }

    pub async fn describe(&self) -> Result<Description> {
        let (state, lease) = self.request(Command::Visit).await?;
        let mut jobs = Vec::new();
        if let Some(lease) = lease {
            // One sandbox that is slow to answer must not spoil a listing of many.
            let answer =
                tokio::time::timeout(JOBS_PATIENCE, lease.channel.ask(&Request::Jobs)).await;
            jobs = answer.ok().and_then(Result::ok).unwrap_or_default();
        }
        Ok(Description { record: self.record().clone(), state, jobs, usage: self.usage() })
    }

    /// Asks the sandbox to end, without waiting for that.
    pub fn start_ending(&self, reason: EndReason, cause: &str) {
        let _ = self.commands.send(Command::End(reason, cause.into()));
    }

    /// Returns when nothing of the sandbox is left on the host.
    pub async fn gone(&self) {
        self.commands.closed().await;
    }

    pub fn set_farewell(&self, error: Error) {
        let _ = self.farewell.set(error);
    }

    async fn request<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T> {
        let (sender, answer) = oneshot::channel();
        let _ = self.commands.send(command(sender));
        answer.await.map_err(|_| {
            self.farewell
                .get()
                .cloned()
                .unwrap_or_else(|| Error::internal("the sandbox's task died"))
        })
    }
}

/// When a live sandbox will end unless it is used, or when an ended one would have.
pub fn expires_at(record: &Record) -> Timestamp {
    record.deadline.unwrap_or(record.last_used + IDLE_LIFETIME)
}

/// Keeps a sandbox running, and gives access to its agent.
pub struct Lease {
    pub(super) sandbox: Arc<Sandbox>,
    pub(super) channel: Arc<Channel>,
    /// Whether this counts as a use, and so puts off an idle sandbox's end.
    pub(super) used: bool,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = self.sandbox.commands.send(Command::Leave { used: self.used });
    }
}
