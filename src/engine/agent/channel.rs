//! The daemon's end of the channel to one guest agent.
//!
//! The guest agent is not trusted: an answer is read only if it was asked for, only up to a size
//! and only until a deadline, and anything that is not a frame breaks the channel. Unsolicited
//! output is read slowly once there has been much of it.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::engine::sandbox::Presence;
use crate::engine::{Code, Error, Result};
use crate::runtime::Pipes;
use crate::util::clock::Clock;
use crate::util::json_limits;
use crate::wire::frame::{self, Decoder, Frame, Header};
use crate::wire::{self, AgentRequest, Feature, Hello, Reader, Refusal, RequestId, message};

/// How long the guest agent may take over anything, beyond a wait that it was asked for.
pub const TIMEOUT: Duration = Duration::from_secs(30);
/// Late answers to abandoned requests are not a fault. After this many such bytes in a row, each
/// read is followed by a pause, so that the full FIFO throttles the guest agent.
const MAX_STRAY_BYTES: usize = 32 << 20;
const STRAY_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Health {
    /// A job is live.
    pub busy: bool,
    /// The guest agent has broken the protocol.
    pub broken: bool,
    /// The guest agent has missed a deadline, and has sent nothing since.
    pub silent: bool,
}

pub struct Channel {
    session: u64,
    frames: mpsc::Sender<Vec<u8>>,
    requests: Mutex<Requests>,
    health: watch::Sender<Health>,
    closed: CancellationToken,
}

#[derive(Default)]
struct Requests {
    last_id: RequestId,
    open: HashMap<RequestId, PartialAnswer>,
    closed_by: Option<Error>,
    /// The guest lives on in a checkpoint.
    is_hibernated: bool,
    /// As listed in the guest agent's `Hello`.
    features: Vec<Feature>,
    /// Measures deadlines, and stops while the sandbox is frozen.
    clock: Clock,
}

struct PartialAnswer {
    so_far: Vec<u8>,
    max_bytes: usize,
    reply: oneshot::Sender<Result<Vec<u8>>>,
}

impl Channel {
    pub fn open(pipes: Pipes) -> Arc<Self> {
        let (frames, queue) = mpsc::channel(2);
        let channel = Arc::new(Self {
            session: rand::random::<u64>().max(1),
            frames,
            // Random, so that ids do not collide with transfers left over from an earlier session.
            requests: Mutex::new(Requests { last_id: rand::random(), ..Requests::default() }),
            health: watch::Sender::default(),
            closed: CancellationToken::new(),
        });
        let (closed, reader) = (channel.closed.clone(), channel.clone());
        tokio::spawn(closed.clone().run_until_cancelled_owned(write_frames(pipes.to_agent, queue)));
        tokio::spawn(closed.run_until_cancelled_owned(async move {
            let _ = reader.read_frames(pipes.from_agent).await;
            reader.health.send_modify(|health| health.broken = true);
        }));
        channel
    }

    pub async fn handshake(&self, readers: Vec<Reader>) -> Result<()> {
        let _ = self.frames.send(frame::padding()).await;
        let hello: Hello =
            self.ask(&AgentRequest::Hello { version: wire::VERSION, readers }).await?;
        if hello.version > wire::VERSION {
            return Err(Error::internal(format_args!(
                "the guest agent speaks protocol {}, which is too new",
                hello.version
            )));
        }
        self.requests().features = hello.features;
        Ok(())
    }

    pub fn supports(&self, feature: Feature) -> bool {
        self.requests().features.contains(&feature)
    }

    /// For a second guest agent, which is the same program as the first and gives no greeting. If
    /// the first never gave one, it is left to the second to refuse what it does not know.
    pub fn inherit_features(&self, first: &Self) {
        let known = Some(first.requests().features.clone()).filter(|it| !it.is_empty());
        self.requests().features = known.unwrap_or(Hello::ours().features);
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// Fails every call, present and future, with `error`.
    pub fn close(&self, error: Error) {
        let mut requests = self.requests();
        requests.closed_by.get_or_insert(error);
        requests.open.clear();
        self.closed.cancel();
    }

    /// Call this before it is closed.
    pub fn mark_hibernated(&self) {
        self.requests().is_hibernated = true;
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    pub fn is_hibernated(&self) -> bool {
        self.requests().is_hibernated
    }

    pub fn session(&self) -> u64 {
        self.session
    }

    pub fn presence(&self) -> Presence {
        Presence::Awake { session: self.session }
    }

    pub fn stop_clock(&self) {
        self.requests().clock.stop();
    }

    pub fn start_clock(&self) {
        self.requests().clock.start();
    }

    /// For a request whose answer does not matter.
    pub async fn tell(&self, request: &AgentRequest) {
        let _ = self.send(request, &[], Duration::ZERO).await;
    }

    /// The same without waiting. If there is room, it goes ahead of whatever is sent next.
    pub fn tell_in_order(self: &Arc<Self>, request: AgentRequest) {
        let channel = self.clone();
        let mut told = Box::pin(async move { channel.tell(&request).await });
        if (&mut told).now_or_never().is_none() {
            tokio::spawn(told);
        }
    }

    /// For a request that has no body and does not wait.
    pub async fn ask<T: DeserializeOwned>(&self, request: &AgentRequest) -> Result<T> {
        Ok(self.send(request, &[], Duration::ZERO).await?.answer().await?.0)
    }

    /// Returns once the request is on its way, ahead of any that is sent later.
    pub async fn send(
        &self,
        request: &AgentRequest,
        body: &[u8],
        wait: Duration,
    ) -> Result<PendingRequest<'_>> {
        if let Some(missing) = request.required_feature().filter(|&it| !self.supports(it)) {
            return Err(too_old(missing));
        }
        let ((reply, receiver), max_bytes) = (oneshot::channel(), request.max_answer_bytes());
        let id = {
            let mut requests = self.requests();
            requests.closed_by.clone().map_or(Ok(()), Err)?;
            let id = requests.last_id.checked_add(1).unwrap_or(1);
            requests.last_id = id;
            requests.open.insert(id, PartialAnswer { so_far: Vec::new(), max_bytes, reply });
            id
        };
        let pending =
            PendingRequest { channel: self, id, receiver, deadline: self.now() + wait + TIMEOUT };
        for (payload, more) in frame::split(&message::encode(request, body)) {
            let bytes =
                frame::encode(Header { session: self.session, id, more, busy: false }, payload);
            self.until(pending.deadline, self.frames.send(bytes))
                .await?
                .map_err(|_| self.why_closed())?;
        }
        Ok(pending)
    }

    fn now(&self) -> Instant {
        self.requests().clock.now()
    }

    async fn until<T>(&self, deadline: Instant, work: impl Future<Output = T>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            let left = deadline.saturating_duration_since(self.now());
            match timeout(left, &mut work).await {
                Ok(result) => return Ok(result),
                Err(_) if left.is_zero() => break,
                Err(_) => {}
            }
        }
        self.health.send_modify(|health| health.silent = true);
        Err(Error::internal(format_args!(
            "the sandbox did not answer within {} s of when it should have, and the call may still \
             run; the file tools work even if it has hung",
            TIMEOUT.as_secs()
        )))
    }

    /// Ends when the guest agent breaks the protocol.
    async fn read_frames(&self, pipe: pipe::Receiver) -> Option<()> {
        let mut decoder = Decoder::for_session(self.session);
        // What comes before our session's first frame is an earlier daemon's.
        let (mut skipped_at_start, mut stray) = (None, 0usize);
        loop {
            pipe.readable().await.ok()?;
            let mut bytes = Vec::with_capacity(4 * frame::MAX_FRAME);
            match pipe.try_read_buf(&mut bytes) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => continue,
                result => result.ok().filter(|&count| count > 0)?,
            };
            decoder.feed(&bytes);
            stray = stray.saturating_add(bytes.len());
            while let Some(frame) = decoder.next_frame() {
                if self.accept(frame) {
                    stray = 0;
                }
                skipped_at_start.get_or_insert(decoder.skipped());
            }
            if skipped_at_start.is_some_and(|skipped| skipped != decoder.skipped()) {
                return None;
            }
            if stray > MAX_STRAY_BYTES {
                sleep(STRAY_DELAY).await;
            }
            tokio::task::consume_budget().await;
        }
    }

    /// Returns whether the frame adds to an answer.
    fn accept(&self, Frame { header, payload }: Frame<&[u8]>) -> bool {
        // Health is updated first, so that whoever gets this answer cannot pause a busy sandbox.
        self.health.send_if_modified(|health| {
            let new = Health { busy: header.busy, silent: false, ..*health };
            std::mem::replace(health, new) != new
        });
        let mut requests = self.requests();
        let Entry::Occupied(mut entry) = requests.open.entry(header.id) else { return false };
        let PartialAnswer { so_far, max_bytes, .. } = entry.get_mut();
        message::append(so_far, payload, header.more);
        if so_far.len() > *max_bytes {
            let _ = entry.remove().reply.send(Err(too_large()));
        } else if !header.more {
            let PartialAnswer { so_far, reply, .. } = entry.remove();
            let _ = reply.send(Ok(so_far));
        }
        !payload.is_empty()
    }

    fn why_closed(&self) -> Error {
        self.requests()
            .closed_by
            .clone()
            .unwrap_or_else(|| Error::internal("the channel to the sandbox broke"))
    }

    fn requests(&self) -> MutexGuard<'_, Requests> {
        self.requests.lock()
    }
}

fn too_old(missing: Feature) -> Error {
    Code::Conflict.because(format!(
        "the sandbox comes from an older cryobox, whose guest agent cannot {}; restart it, which \
         keeps its files, and take any snapshots from that",
        missing.ability()
    ))
}

fn too_large() -> Error {
    Code::LimitExceeded
        .because("the sandbox's answer is too large, and the call may have run; ask for less")
}

/// A task of its own writes the frames, so that a caller who gives up never leaves half of one.
async fn write_frames(mut pipe: pipe::Sender, mut queue: mpsc::Receiver<Vec<u8>>) {
    while let Some(frame) = queue.recv().await {
        if pipe.write_all(&frame).await.is_err() {
            return;
        }
    }
}

/// A request that has been sent.
pub struct PendingRequest<'a> {
    channel: &'a Channel,
    pub id: RequestId,
    receiver: oneshot::Receiver<Result<Vec<u8>>>,
    deadline: Instant,
}

impl PendingRequest<'_> {
    /// The answer and its body. Safe to cancel and call again.
    pub async fn answer<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<u8>)> {
        let (answer, body) = self.answer_or_refusal().await?;
        Ok((answer?, body))
    }

    pub async fn answer_or_refusal<T: DeserializeOwned>(
        &mut self,
    ) -> Result<(Result<T, Refusal>, Vec<u8>)> {
        let bytes = self.channel.until(self.deadline, &mut self.receiver).await?;
        let bytes = bytes.map_err(|_| self.channel.why_closed())??;
        json_limits::check(message::head(&bytes).unwrap_or_default()).map_err(|_| too_large())?;
        message::decode(bytes).map_err(|error| {
            Error::internal(format_args!(
                "the sandbox's answer is unreadable ({:?})",
                error.classify()
            ))
        })
    }
}

impl Drop for PendingRequest<'_> {
    fn drop(&mut self) {
        self.channel.requests().open.remove(&self.id);
    }
}
