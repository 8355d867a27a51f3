//! The handle by which calls reach a sandbox's task.

pub mod batch;
pub mod boot;
pub mod create;
mod idle;
pub mod initial_envs;
pub mod launch;
pub mod lifecycle;
pub mod lifetime;
pub mod live_instance;
mod mailbox;
pub mod network_policy;
pub mod notices;
pub mod ports;
mod readers;
mod record_writer;
pub mod registry;
pub mod task;
pub mod update;

use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::future::OptionFuture;
use jiff::{SignedDuration, Timestamp};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::agent::channel::Channel;
use super::agent::rescue::Rescues;
use super::capacity::disk_use;
use super::capacity::host_memory::Growth;
use super::snapshots::SavedState;
use super::snapshots::table::Snapshot;
use super::storage::Artifacts;
use super::timeline::Timeline;
use super::{Engine, Error, Lease, Limits, Owner, Result, Update};
use crate::network::{Gateway, Network};
use crate::runtime::{Meter, Usage};
use crate::store::{EndReason, Record};
use crate::wire::{AgentRequest, LiveJob};
use lifecycle::RequiredState;
use mailbox::Mailbox;
use notices::PendingNotices;

/// One sandbox that is slow to answer must not spoil a listing of many.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(2);
const SHELL_START: Duration = Duration::from_millis(1200);
/// A sandbox has a task for at least this long before it expires.
pub const EXPIRY_LEAD: SignedDuration = SignedDuration::from_secs(90);

pub type ReplySender<T> = oneshot::Sender<Result<T>>;

/// A request that waits in the sandbox's lifecycle queue.
pub enum SandboxRequest {
    /// Wake the sandbox, and keep it running until the lease is dropped.
    Enter(ReplySender<Lease>),
    /// The required state says how active calls are treated.
    Hibernate(RequiredState, ReplySender<()>),
    /// With whether that counts as using the sandbox.
    Save(bool, ReplySender<Box<SavedState>>),
    Update(Box<Update>, ReplySender<()>),
    Restore(Arc<Snapshot>, ReplySender<()>),
    /// With a new `disk_mb`, if any.
    Restart(RequiredState, Option<u64>, ReplySender<()>),
    /// Open or close this port. Answers with the port on the host.
    Expose(u16, bool, ReplySender<Option<u16>>),
}

impl SandboxRequest {
    pub fn required_state(&self) -> RequiredState {
        match self {
            Self::Enter(_) => RequiredState::Running,
            Self::Hibernate(required_state, _) | Self::Restart(required_state, ..) => {
                *required_state
            }
            Self::Save(..) => RequiredState::Saved,
            Self::Update(..) | Self::Restore(..) | Self::Expose(..) => RequiredState::Any,
        }
    }

    /// Whether anybody waits for its answer.
    pub fn is_awaited(&self) -> bool {
        !match self {
            Self::Enter(reply) => reply.is_closed(),
            Self::Expose(.., reply) => reply.is_closed(),
            Self::Save(_, reply) => reply.is_closed(),
            Self::Hibernate(_, reply)
            | Self::Update(_, reply)
            | Self::Restore(_, reply)
            | Self::Restart(.., reply) => reply.is_closed(),
        }
    }

    pub fn refuse(self, error: Error) {
        match self {
            Self::Enter(reply) => drop(reply.send(Err(error))),
            Self::Expose(.., reply) => drop(reply.send(Err(error))),
            Self::Save(_, reply) => drop(reply.send(Err(error))),
            Self::Hibernate(_, reply)
            | Self::Update(_, reply)
            | Self::Restore(_, reply)
            | Self::Restart(.., reply) => drop(reply.send(Err(error))),
        }
    }
}

pub enum TaskCommand {
    Queue(SandboxRequest),
    /// Answer once nothing is left to do, and change nothing. A running sandbox gives a lease.
    Inspect(ReplySender<Option<Lease>>),
    Release {
        used: bool,
    },
    /// The record has changed in a way that need not reach the disk at once.
    Record,
    /// Look at what is due.
    Check,
    End(EndReason, String),
    /// End unless the sandbox has been used since this time. It answers only if it stays.
    Prune(Timestamp, ReplySender<()>),
    /// Leave this host for any other, with whether to wake there. Answers whether it does.
    Depart(bool, ReplySender<bool>),
    /// The daemon is stopping.
    Close,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Running,
    Paused,
    Hibernated,
    Ended,
}

/// Where a sandbox's guest agent is, for those who wait for it without waking it.
#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Hibernated,
    Awake { session: u64 },
    Gone,
}

/// What others may know of a sandbox without waiting for its task.
#[derive(Default)]
pub struct SandboxStatus {
    pub state: State,
    /// Awake, with nothing asked of it and no job.
    pub idle: bool,
    /// A hibernation is in progress.
    pub hibernating: bool,
    /// A call is active.
    pub in_use: bool,
    pub meter: Weak<Meter>,
    pub growth: Weak<Growth>,
}

pub struct Sandbox {
    pub id: String,
    pub owner: Owner,
    /// Made for one call: it is not listed, never hibernates, and leaves no record.
    pub ephemeral: bool,
    pub rescues: Rescues,
    pub timeline: Arc<Timeline>,
    network: Arc<Network>,
    /// Made when it is first needed, since most of those that are stored never wake.
    gateway: OnceLock<Arc<Gateway>>,
    /// Some call other than the one that made it has found it by its id or name.
    pub was_looked_up: AtomicBool,
    /// The call that made it no longer wants it.
    abandoned: CancellationToken,
    /// How many of its leases are for interactive streams, which cannot be hurried, and how many
    /// for connections to its ports, which can be cut.
    pub streams: AtomicUsize,
    pub tunnels: AtomicUsize,
    preview_slots: Arc<tokio::sync::Semaphore>,
    /// How many followers its watchers have.
    pub watchers: AtomicUsize,
    pub presence: watch::Sender<Presence>,
    pub(in crate::engine) readers: Mutex<readers::Readers>,
    pub(in crate::engine) pending_notices: Mutex<PendingNotices>,
    pub(in crate::engine) idle_since: Mutex<Instant>,
    pub(in crate::engine) writing: tokio::sync::Mutex<()>,
    record: Mutex<Record>,
    /// Here rather than with the task, so that neither a panic nor a shutdown releases them.
    artifacts: Mutex<Option<Artifacts>>,
    status: Mutex<SandboxStatus>,
    pub(in crate::engine) mailbox: Mailbox,
    /// What calls get once the task takes no more commands.
    exit_error: OnceLock<Error>,
}

/// A sandbox as a caller sees it.
#[derive(Serialize, Deserialize)]
pub struct Description {
    pub record: Record,
    pub state: State,
    pub jobs: Vec<LiveJob>,
    pub usage: Option<Usage>,
    pub expires_at: Option<Timestamp>,
}

impl Sandbox {
    /// It starts parked.
    pub fn new(
        engine: &Arc<Engine>,
        owner: Owner,
        record: Record,
        artifacts: Artifacts,
        ephemeral: bool,
    ) -> Arc<Self> {
        let is_stored = record.instance.is_none() && record.initial.is_none();
        let state = if is_stored { State::Hibernated } else { State::Running };
        Arc::new_cyclic(|sandbox| Self {
            id: record.id.clone(),
            timeline: engine.timelines.of(&owner, &record, !ephemeral).into(),
            owner,
            ephemeral,
            rescues: Rescues::default(),
            network: engine.network.clone(),
            gateway: OnceLock::new(),
            was_looked_up: false.into(),
            abandoned: CancellationToken::new(),
            streams: 0.into(),
            tunnels: 0.into(),
            preview_slots: tokio::sync::Semaphore::new(ports::MAX_CONNECTIONS).into(),
            watchers: 0.into(),
            readers: Mutex::default(),
            presence: watch::Sender::new(Presence::Hibernated),
            pending_notices: Mutex::default(),
            idle_since: Instant::now().into(),
            writing: Default::default(),
            record: Mutex::new(record),
            artifacts: Mutex::new(Some(artifacts)),
            status: Mutex::new(SandboxStatus { state, ..SandboxStatus::default() }),
            mailbox: Mailbox::new(engine, sandbox.clone()),
            exit_error: OnceLock::new(),
        })
    }

    /// Its record must not be locked.
    pub fn gateway(&self) -> &Arc<Gateway> {
        self.gateway.get_or_init(|| {
            let config = self.record().config.clone();
            let policy = network_policy::policy(&config);
            let gateway = Gateway::new(self.network.clone(), self.owner.to_string(), policy);
            super::secrets::tell_gateway(&gateway, &self.id, &config);
            let timeline = self.timeline.clone();
            gateway.report_contacts(move |host, denial| timeline.note_contact(host, denial));
            gateway
        })
    }

    fn note_creation(&self) {
        let source = {
            let record = self.record();
            record.from_snapshot.clone().unwrap_or(record.config.image.clone())
        };
        self.timeline.note("create", &source);
    }

    /// It has a new guest agent, or a new channel to one.
    fn note_session(&self, channel: &Arc<Channel>) {
        let saved = self.record().checkpoint.as_ref().map(|checkpoint| checkpoint.jobs.clone());
        self.timeline.on_session_start(channel, saved.unwrap_or_default());
    }

    /// Whether it needs a task although nothing is asked of it.
    pub fn needs_task(&self, limits: &Limits) -> bool {
        let expires_soon =
            self.expires_at(limits).is_some_and(|end| Timestamp::now() + EXPIRY_LEAD > end);
        let record = self.record();
        let is_stored = record.instance.is_none() && record.initial.is_none();
        expires_soon || !is_stored || record.wake_on_start || !record.ports.is_empty()
    }

    pub fn id(self: &Arc<Self>) -> &String {
        &self.id
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock()
    }

    pub fn checkpoint_id(&self) -> Option<String> {
        Some(self.record().checkpoint.as_ref()?.id.clone())
    }

    /// When it will end unless it is used, if ever.
    pub fn expires_at(&self, limits: &Limits) -> Option<Timestamp> {
        let deadline = self.record().deadline;
        limits.expiry(deadline, *self.idle_since.lock())
    }

    /// None once it has ended.
    pub fn artifacts(&self) -> MutexGuard<'_, Option<Artifacts>> {
        self.artifacts.lock()
    }

    pub fn status(&self) -> MutexGuard<'_, SandboxStatus> {
        self.status.lock()
    }

    /// None while it has no instance.
    pub fn meter(&self) -> Option<Arc<Meter>> {
        self.status().meter.upgrade()
    }

    /// Wakes the sandbox for one call.
    pub async fn enter(&self) -> Result<Lease> {
        self.ask(SandboxRequest::Enter).await
    }

    /// Like `enter`, but if the guest agent has hung, the lease still reaches the files.
    pub async fn enter_or_rescue(&self) -> Result<Lease> {
        self.enter().await?.or_rescue().await
    }

    pub async fn hibernate(&self, required_state: RequiredState) -> Result<()> {
        self.ask(|reply| SandboxRequest::Hibernate(required_state, reply)).await
    }

    /// Returns whether it has left this host.
    pub(in crate::engine) async fn depart(&self, wakes: bool) -> Result<bool> {
        let is_leaving = self.request(|reply| TaskCommand::Depart(wakes, reply)).await?;
        OptionFuture::from(is_leaving.then(|| self.gone())).await;
        Ok(is_leaving)
    }

    pub async fn ask<T>(
        &self,
        request: impl FnOnce(ReplySender<T>) -> SandboxRequest,
    ) -> Result<T> {
        self.request(|reply| TaskCommand::Queue(request(reply))).await
    }

    /// Waits for any boot, save or pause that is under way.
    pub async fn describe(&self, limits: &Limits) -> Result<Description> {
        let inspected = self.request(TaskCommand::Inspect).await?;
        OptionFuture::from(self.meter().map(|meter| disk_use::refresh(meter, false))).await;
        let Some(lease) = inspected else {
            return Ok(self.description(Vec::new(), limits));
        };
        let answer = timeout(DESCRIBE_TIMEOUT, lease.channel.ask(&AgentRequest::Jobs)).await;
        let jobs: Vec<LiveJob> = answer.ok().and_then(Result::ok).unwrap_or_default();
        if jobs.is_empty() {
            // It may be starting the shell for its next command, and is then about to pause.
            let _ = timeout(SHELL_START, lease.channel.health().wait_for(|it| !it.busy)).await;
            drop(lease);
            self.request(TaskCommand::Inspect).await?;
        }
        Ok(self.description(jobs, limits))
    }

    /// Like `describe`, but waits only for a moment.
    pub async fn describe_quickly(&self, limits: &Limits) -> Result<Description> {
        let described = timeout(DESCRIBE_TIMEOUT, self.describe(limits)).await;
        described.unwrap_or_else(|_| Ok(self.description(Vec::new(), limits)))
    }

    pub fn command(&self, command: TaskCommand) {
        self.mailbox.send(command);
    }

    /// For a command that may stop the guest. It waits until the guest has sent its pending network
    /// data.
    pub fn command_once_sent(self: &Arc<Self>, command: TaskCommand) {
        if !self.gateway().outbound.is_active() {
            return self.command(command);
        }
        let sandbox = self.clone();
        tokio::spawn(async move {
            sandbox.gateway().outbound.ended().await;
            sandbox.command(command);
        });
    }

    /// Returns when the task is over. Unless the daemon is stopping, nothing of the sandbox is then
    /// left on the host.
    pub async fn gone(&self) {
        self.mailbox.closed().await;
    }

    pub fn set_exit_error(&self, error: Error) {
        let _ = self.exit_error.set(error);
        self.presence.send_replace(Presence::Gone);
    }

    pub fn exit_error(&self) -> Error {
        self.exit_error.get().cloned().unwrap_or_else(|| Error::internal("the sandbox's task died"))
    }

    /// As it is this moment, without asking its task.
    pub fn description(&self, mut jobs: Vec<LiveJob>, limits: &Limits) -> Description {
        let (record, state) = (self.record().clone(), self.status().state);
        let mut usage = self.meter().map(|meter| meter.usage()).unwrap_or_default();
        usage.cpu_seconds = (usage.cpu_seconds + record.cpu_seconds).max(0.0);
        if let Some(checkpoint) = record.checkpoint.as_ref().filter(|_| state == State::Hibernated)
        {
            (jobs, usage.disk_bytes) = (checkpoint.jobs.clone(), checkpoint.disk_bytes);
        }
        Description { record, state, jobs, usage: Some(usage), expires_at: self.expires_at(limits) }
    }

    pub(in crate::engine) async fn request<T>(
        &self,
        command: impl FnOnce(ReplySender<T>) -> TaskCommand,
    ) -> Result<T> {
        let (sender, answer) = oneshot::channel();
        self.command(command(sender));
        answer.await.unwrap_or_else(|_| Err(self.exit_error()))
    }
}
