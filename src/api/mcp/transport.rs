//! One JSON message a line, over any byte stream.
//!
//! rmcp's own transport drops what it cannot parse, and takes any number of requests at once.
//! This one answers every bad line, bounds what a client can have in progress, and tells a
//! cancellation from a connection that closed: only the first ends a run.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rmcp::RoleServer;
use rmcp::model::{
    ClientJsonRpcMessage, ClientNotification, ErrorData, GetExtensions, JsonRpcMessage, RequestId,
    ServerJsonRpcMessage,
};
use rmcp::transport::Transport;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::line::Line;
use crate::service::Error;
use crate::util::quota::{ByteBudget, ByteReservation};

/// Requests in progress on one connection. Beyond this, they are refused.
const MAX_REQUESTS: usize = 256;
/// Requests whose answers are not yet written. Beyond this, the connection is not read.
const MAX_UNANSWERED: usize = 2 * MAX_REQUESTS;

/// Found in a request's extensions. It must be kept until the call is over, even a cancelled one,
/// since that may go on for a while.
#[derive(Clone)]
pub struct Admission {
    /// Fires when the client cancels the request.
    pub cancel: CancellationToken,
    _taken: Arc<(Slot, ByteReservation)>,
}

type Slot = Arc<OwnedSemaphorePermit>;
type Outgoing = (Vec<u8>, Option<Slot>, ByteReservation);
type InProgress = HashMap<RequestId, (CancellationToken, Slot)>;

pub struct LineTransport {
    messages: mpsc::Receiver<ClientJsonRpcMessage>,
    replies: Option<Replies>,
    /// Limits the progress notifications that a client has not read. Any more are dropped.
    notifications: Arc<Semaphore>,
    reader: JoinHandle<()>,
    writer: JoinHandle<()>,
}

impl LineTransport {
    pub fn new(
        input: impl AsyncRead + Send + Unpin + 'static,
        output: impl AsyncWrite + Send + Unpin + 'static,
        budget: ByteBudget,
    ) -> Self {
        let (outgoing, queue) = mpsc::unbounded_channel();
        let (incoming, messages) = mpsc::channel(1);
        let replies = Replies { outgoing, budget, in_progress: Arc::default() };
        let reader = tokio::spawn(read_messages(
            BufReader::with_capacity(64 << 10, input),
            incoming,
            replies.clone(),
        ));
        Self {
            messages,
            replies: Some(replies),
            notifications: Semaphore::new(MAX_REQUESTS).into(),
            reader,
            writer: tokio::spawn(write_lines(output, queue)),
        }
    }
}

impl Transport<RoleServer> for LineTransport {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        if let Some(replies) = &self.replies {
            match id_of(&message).map(|id| replies.in_progress().remove(id)) {
                // The request was cancelled, and gets no answer.
                Some(None) => {}
                Some(Some((_, slot))) => replies.send(&message, Some(slot)),
                None if matches!(message, JsonRpcMessage::Notification(_)) => {
                    if let Ok(slot) = self.notifications.clone().try_acquire_owned() {
                        replies.send(&message, Some(slot.into()));
                    }
                }
                None => replies.send(&message, None),
            }
        }
        std::future::ready(Ok(()))
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        self.messages.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        self.reader.abort();
        if self.replies.take().is_some() {
            (&mut self.writer).await?;
        }
        Ok(())
    }
}

impl Drop for LineTransport {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

#[derive(Clone)]
struct Replies {
    outgoing: mpsc::UnboundedSender<Outgoing>,
    budget: ByteBudget,
    in_progress: Arc<Mutex<InProgress>>,
}

impl Replies {
    fn send(&self, message: &ServerJsonRpcMessage, slot: Option<Slot>) {
        let line = line_of(message);
        match self.budget.take(line.len()) {
            Ok(reservation) => drop(self.outgoing.send((line, slot, reservation))),
            Err(exceeded) => {
                let text = format!(
                    "interrupted: the call has run, but its answer was dropped: {exceeded}; read \
                     answers as they come"
                );
                let error = ErrorData::internal_error(text, None);
                let line = line_of(&ServerJsonRpcMessage::error(error, id_of(message).cloned()));
                drop(self.outgoing.send((line, slot, ByteReservation::default())));
            }
        }
    }

    fn in_progress(&self) -> MutexGuard<'_, InProgress> {
        self.in_progress.lock()
    }

    /// Keeps track of a message. Returns it, unless it had to be refused.
    fn admit(
        &self,
        mut message: ClientJsonRpcMessage,
        slot: Slot,
        reservation: ByteReservation,
    ) -> Option<ClientJsonRpcMessage> {
        let mut in_progress = self.in_progress();
        match &mut message {
            JsonRpcMessage::Request(request) => {
                let refusal = if in_progress.contains_key(&request.id) {
                    "a request with this id is still in progress; give each its own id".into()
                } else if in_progress.len() >= MAX_REQUESTS {
                    format!(
                        "unavailable: this connection has {MAX_REQUESTS} requests in progress; \
                         wait for one to end"
                    )
                } else {
                    let token = CancellationToken::new();
                    let admission = Admission {
                        cancel: token.clone(),
                        _taken: (slot.clone(), reservation).into(),
                    };
                    request.request.extensions_mut().insert(admission);
                    in_progress.insert(request.id.clone(), (token, slot));
                    return Some(message);
                };
                let error = ErrorData::invalid_request(refusal, None);
                self.send(
                    &ServerJsonRpcMessage::error(error, Some(request.id.clone())),
                    Some(slot),
                );
                None
            }
            JsonRpcMessage::Notification(notification) => {
                if let ClientNotification::CancelledNotification(cancelled) =
                    &notification.notification
                    && let Some((token, _)) =
                        cancelled.params.request_id.as_ref().and_then(|id| in_progress.remove(id))
                {
                    token.cancel();
                }
                Some(message)
            }
            // The server sends no requests, so it expects no responses.
            JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_) => None,
        }
    }
}

fn line_of(message: &ServerJsonRpcMessage) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("messages are plain data");
    line.push(b'\n');
    line
}

/// The request that a message answers.
fn id_of(message: &ServerJsonRpcMessage) -> Option<&RequestId> {
    match message {
        JsonRpcMessage::Response(response) => Some(&response.id),
        JsonRpcMessage::Error(error) => error.id.as_ref(),
        _ => None,
    }
}

/// The message sent to a client whose connection is refused.
pub fn refusal(error: &Error) -> Vec<u8> {
    let error = ErrorData::invalid_request(error.to_string(), None);
    line_of(&ServerJsonRpcMessage::error(error, None))
}

async fn read_messages(
    mut input: impl AsyncBufRead + Unpin,
    incoming: mpsc::Sender<ClientJsonRpcMessage>,
    replies: Replies,
) {
    let slots = Arc::new(Semaphore::new(MAX_UNANSWERED));
    while let Ok(slot) = slots.clone().acquire_owned().await
        && let Some(mut line) = Line::read(&mut input, &replies.budget).await
    {
        let message = match line.parse() {
            None => None,
            Some(Ok(message)) => {
                replies.admit(message, slot.into(), std::mem::take(&mut line.reservation))
            }
            Some(Err(error)) => {
                replies.send(&ServerJsonRpcMessage::error(error, line.id()), Some(slot.into()));
                None
            }
        };
        drop(line);
        if let Some(message) = message
            && incoming.send(message).await.is_err()
        {
            return;
        }
    }
    // A client may close its side and still wait for its answers.
    let _ = slots.acquire_many(MAX_UNANSWERED as u32).await;
}

async fn write_lines(
    mut output: impl AsyncWrite + Unpin,
    mut queue: mpsc::UnboundedReceiver<Outgoing>,
) {
    while let Some((line, _slot, _reservation)) = queue.recv().await {
        if output.write_all(&line).await.is_err() || output.flush().await.is_err() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn progress_does_not_pile_up_for_a_client_that_has_stopped_reading() {
        let (mut client, output) = tokio::io::duplex(1);
        let mut lines = LineTransport::new(tokio::io::empty(), output, ByteBudget::default());
        let progress = r#"{"jsonrpc": "2.0", "method": "notifications/progress",
            "params": {"progressToken": 1, "progress": 2}}"#;
        for _ in 0..10_000 {
            lines.send(serde_json::from_str(progress).unwrap()).await.unwrap();
        }
        let mut written = String::new();
        tokio::try_join!(lines.close(), client.read_to_string(&mut written)).unwrap();
        assert_eq!(written.lines().count(), MAX_REQUESTS);
    }
}
