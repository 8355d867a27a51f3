//! The handle by which calls reach a sandbox's task.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};

use super::channel::Channel;
use super::holds::Holds;
use super::host_memory::Growth;
use super::lifecycle::Need;
use super::rescue::Rescues;
use super::snapshots::{Saved, Snapshot};
use super::tidings::Untold;
use super::{Error, Limits, Owner, Result, Update, access};
use crate::locked::Locked;
use crate::network::{Gateway, Network};
use crate::runtime::{Meter, Rescuer, Usage};
use crate::store::{EndReason, Record};
use crate::wire::{LiveJob, Request};

/// One sandbox that is slow to answer must not spoil a listing of many.
const GLANCE: Duration = Duration::from_secs(2);
const SHELL_START: Duration = Duration::from_millis(1200);

pub type Reply<T> = oneshot::Sender<Result<T>>;

/// What is wanted of a sandbox, and must wait its turn.
pub enum Errand {
    /// Wake the sandbox, and keep it running until the lease is dropped.
    Enter(Reply<Lease>),
    /// The need says how firmly.
    Hibernate(Need, Reply<()>),
    Save(Reply<Box<Saved>>),
    Update(Box<Update>, Reply<()>),
    Restore(Arc<Snapshot>, Reply<()>),
    /// Open or close this port. Gives the host's.
    Expose(u16, bool, Reply<Option<u16>>),
}

impl Errand {
    pub fn need(&self) -> Need {
        match self {
            Self::Enter(_) => Need::Call,
            Self::Hibernate(need, _) => *need,
            Self::Save(_) => Need::Snapshot,
            Self::Update(..) | Self::Restore(..) | Self::Expose(..) => Need::Turn,
        }
    }

    pub fn refuse(self, error: Error) {
        match self {
            Self::Enter(reply) => drop(reply.send(Err(error))),
            Self::Expose(.., reply) => drop(reply.send(Err(error))),
            Self::Save(reply) => drop(reply.send(Err(error))),
            Self::Hibernate(_, reply) | Self::Update(_, reply) | Self::Restore(_, reply) => {
                drop(reply.send(Err(error)))
            }
        }
    }
}

pub enum Command {
    Queue(Errand),
    /// Answer once nothing is left to do, and change nothing. A running sandbox gives a lease.
    Visit(Reply<Option<Lease>>),
    Leave {
        used: bool,
    },
    /// The record has changed in a way that need not reach the disk at once.
    Record,
    End(EndReason, &'static str),
    /// End unless it has been used since then. Only one that stays answers.
    Prune(Timestamp, Reply<()>),
    /// The daemon is stopping.
    Close,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Running,
    Paused,
    Hibernated,
    Ended,
}

/// What others may know of a sandbox without waiting for its task.
#[derive(Default)]
pub struct Status {
    pub state: State,
    /// Awake, with nothing asked of it and no job.
    pub idle: bool,
    /// On its way to the disk.
    pub leaving: bool,
    /// A call is inside, or waiting.
    pub in_use: bool,
    pub meter: Weak<Meter>,
    pub growth: Weak<Growth>,
}

pub struct Sandbox {
    pub id: String,
    pub owner: Owner,
    /// Made for one call: it is not listed, never hibernates, and leaves no record.
    pub throwaway: bool,
    pub rescues: Rescues,
    pub gateway: Arc<Gateway>,
    /// Some call other than the one that made it has found it by its id or name.
    pub was_named: AtomicBool,
    /// How many of its leases are for people's streams, which cannot be hurried, and how many for
    /// connections to its ports, which can be cut.
    pub streams: AtomicUsize,
    pub tunnels: AtomicUsize,
    pub(super) untold: Mutex<Untold>,
    pub(super) idle_since: Mutex<Instant>,
    pub(super) writing: tokio::sync::Mutex<()>,
    record: Mutex<Record>,
    /// Here rather than with the task, so that neither a panic nor a shutdown lets go of them.
    holds: Mutex<Option<Holds>>,
    status: Mutex<Status>,
    commands: mpsc::UnboundedSender<Command>,
    /// What calls get once the task takes no more commands.
    farewell: OnceLock<Error>,
}

/// A sandbox as a caller sees it.
pub struct Description {
    pub record: Record,
    pub state: State,
    pub jobs: Vec<LiveJob>,
    pub usage: Option<Usage>,
    pub expires_at: Option<Timestamp>,
}

impl Sandbox {
    pub fn new(
        network: &Arc<Network>,
        owner: Owner,
        record: Record,
        holds: Holds,
        throwaway: bool,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Command>) {
        let (commands, queue) = mpsc::unbounded_channel();
        let gateway =
            Gateway::new(network.clone(), owner.to_string(), access::policy(&record.machine));
        let sandbox = Self {
            id: record.id.clone(),
            owner,
            throwaway,
            rescues: Rescues::default(),
            gateway,
            was_named: false.into(),
            streams: 0.into(),
            tunnels: 0.into(),
            untold: Mutex::default(),
            idle_since: Instant::now().into(),
            writing: Default::default(),
            record: Mutex::new(record),
            holds: Mutex::new(Some(holds)),
            status: Mutex::new(Status::default()),
            commands,
            farewell: OnceLock::new(),
        };
        (Arc::new(sandbox), queue)
    }

    pub fn id(self: &Arc<Self>) -> &String {
        &self.id
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.locked()
    }

    pub fn checkpoint_id(&self) -> Option<String> {
        Some(self.record().checkpoint.as_ref()?.id.clone())
    }

    /// When it will end unless it is used, if ever.
    pub fn expires_at(&self, limits: &Limits) -> Option<Timestamp> {
        let deadline = self.record().deadline;
        limits.expiry(deadline, *self.idle_since.locked())
    }

    /// None once it has ended.
    pub fn holds(&self) -> MutexGuard<'_, Option<Holds>> {
        self.holds.locked()
    }

    pub fn status(&self) -> MutexGuard<'_, Status> {
        self.status.locked()
    }

    /// None while it has no instance.
    pub fn meter(&self) -> Option<Arc<Meter>> {
        self.status().meter.upgrade()
    }

    pub async fn enter(&self) -> Result<Lease> {
        self.ask(Errand::Enter).await
    }

    pub async fn hibernate(&self, need: Need) -> Result<()> {
        self.ask(|reply| Errand::Hibernate(need, reply)).await
    }

    pub async fn ask<T>(&self, errand: impl FnOnce(Reply<T>) -> Errand) -> Result<T> {
        self.request(|reply| Command::Queue(errand(reply))).await
    }

    /// Waits for any boot, save or pause that is under way.
    pub async fn describe(&self, limits: &Limits) -> Result<Description> {
        let Some(lease) = self.request(Command::Visit).await? else {
            return Ok(self.description(Vec::new(), limits));
        };
        let answer = timeout(GLANCE, lease.channel.ask(&Request::Jobs)).await;
        let jobs: Vec<LiveJob> = answer.ok().and_then(Result::ok).unwrap_or_default();
        if jobs.is_empty() {
            // It may be starting the shell for its next command, and is then about to pause.
            let _ = timeout(SHELL_START, lease.channel.health().wait_for(|it| !it.busy)).await;
            drop(lease);
            self.request(Command::Visit).await?;
        }
        Ok(self.description(jobs, limits))
    }

    /// Like `describe`, but waits only for a moment.
    pub async fn glance(&self, limits: &Limits) -> Result<Description> {
        let described = timeout(GLANCE, self.describe(limits)).await;
        described.unwrap_or_else(|_| Ok(self.description(Vec::new(), limits)))
    }

    pub fn command(&self, command: Command) {
        let _ = self.commands.send(command);
    }

    /// For a command that may stop the guest, which first gets to send what it has left.
    pub fn command_once_sent(self: &Arc<Self>, command: Command) {
        if !self.gateway.outflow.is_active() {
            return self.command(command);
        }
        let sandbox = self.clone();
        tokio::spawn(async move {
            sandbox.gateway.outflow.ended().await;
            sandbox.command(command);
        });
    }

    /// Returns when the task is over. Unless the daemon is stopping, nothing of the sandbox is then
    /// left on the host.
    pub async fn gone(&self) {
        self.commands.closed().await;
    }

    pub fn set_farewell(&self, error: Error) {
        let _ = self.farewell.set(error);
    }

    pub fn farewell(&self) -> Error {
        self.farewell.get().cloned().unwrap_or_else(|| Error::internal("the sandbox's task died"))
    }

    fn description(&self, mut jobs: Vec<LiveJob>, limits: &Limits) -> Description {
        let (record, state) = (self.record().clone(), self.status().state);
        let mut usage = self.meter().map(|meter| meter.usage()).unwrap_or_default();
        usage.cpu_seconds = (usage.cpu_seconds + record.cpu_seconds).max(0.0);
        if let Some(checkpoint) = record.checkpoint.as_ref().filter(|_| state == State::Hibernated)
        {
            (jobs, usage.disk_bytes) = (checkpoint.jobs.clone(), checkpoint.disk_bytes);
        }
        Description { record, state, jobs, usage: Some(usage), expires_at: self.expires_at(limits) }
    }

    pub(super) async fn request<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T> {
        let (sender, answer) = oneshot::channel();
        self.command(command(sender));
        answer.await.unwrap_or_else(|_| Err(self.farewell()))
    }
}

/// Counts as one of a sandbox's `streams` or `tunnels` while it lives.
pub struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    pub fn among(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::SeqCst);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Keeps a sandbox running, and gives access to its agent.
pub struct Lease {
    pub(super) sandbox: Arc<Sandbox>,
    pub(super) channel: Arc<Channel>,
    pub(super) reach: Reach,
}

pub enum Reach {
    Full,
    /// Does not count as a use, and so does not put off an idle sandbox's end.
    Visit,
    /// The agent has let a deadline pass, and may have hung.
    Doubtful(Rescuer),
    /// The channel leads to a rescuing agent, which ends with this lease.
    FilesOnly,
}

impl Lease {
    /// Says that the call lasts as long as a person likes, so that nothing waits for its end.
    pub fn as_stream(&self) -> Counted<'_> {
        Counted::among(&self.sandbox.streams)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        match self.reach {
            Reach::FilesOnly => self.channel.close(Error::internal("the call is over")),
            Reach::Visit => self.sandbox.command(Command::Leave { used: false }),
            Reach::Full | Reach::Doubtful(_) => {
                self.sandbox.command_once_sent(Command::Leave { used: true })
            }
        }
    }
}
