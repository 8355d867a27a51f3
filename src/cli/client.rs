//! Talks to the daemon over its control socket.

use std::fs::File;
use std::io::ErrorKind;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::{launch, share};
use crate::api::control::{ClientMessage, Connection, ControlRequest, Event, Received};
use crate::api::control::{Code, Error, Result, Shares};
use crate::api::mcp::tools::{Answer, Object};
use crate::daemon::{Layout, Options};

const MAX_ATTEMPTS: usize = 5;

pub struct Client {
    options: Options,
    /// Found once, so that a client stays with one daemon.
    layout: Result<Layout>,
    launching: Mutex<()>,
}

impl Client {
    pub fn new(options: Options) -> Self {
        let layout = Layout::new(options.state_dir.as_deref()).map_err(unavailable);
        Self { options, layout, launching: Mutex::new(()) }
    }

    /// Returns None if no daemon is running.
    pub async fn connect(&self) -> Result<Option<Connection>> {
        connect(self.layout()?).await
    }

    /// Sends a request, starting the daemon if need be.
    pub async fn send(&self, request: &ControlRequest, file: Option<&File>) -> Result<Connection> {
        let connection = self.connect_or_launch().await?;
        // If the daemon hung up, it has said why, or the next read will tell that it has gone.
        let _ = connection.send(request, &[], file).await;
        Ok(connection)
    }

    async fn connect_or_launch(&self) -> Result<Connection> {
        if let Some(connection) = self.connect().await? {
            return Ok(connection);
        }
        let _one_at_a_time = self.launching.lock().await;
        launch::launch(&self.options, self.layout()?).await
    }

    /// For a request that has only its result.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        request: &ControlRequest,
        file: Option<&File>,
    ) -> Result<T> {
        result(next(&self.send(request, file).await?).await?.message)
    }

    /// For a command of ours that stands for a tool.
    pub async fn tool(&self, name: &str, arguments: Value) -> Result<Value> {
        self.tool_sharing(name, arguments, &Shares::default()).await
    }

    /// What the pages of a listing have in `field`.
    pub async fn all_pages(&self, tool: &str, mut query: Value, field: &str) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        loop {
            let mut page = self.tool(tool, query.clone()).await?;
            all.extend(page[field].as_array_mut().map(std::mem::take).unwrap_or_default());
            query["cursor"] = page["next_cursor"].take();
            if query["cursor"].is_null() {
                return Ok(all);
            }
        }
    }

    pub async fn tool_sharing(
        &self,
        name: &str,
        arguments: Value,
        shares: &Shares,
    ) -> Result<Value> {
        let arguments = serde_json::from_value(arguments).map_err(Error::internal)?;
        Ok(self.call(name, arguments, shares, &CancellationToken::new()).await?.value)
    }

    pub async fn call(
        &self,
        tool: &str,
        arguments: Object,
        shares: &Shares,
        cancel: &CancellationToken,
    ) -> Result<Answer> {
        let request = ControlRequest::Call { tool: tool.into(), arguments };
        for _ in 0..MAX_ATTEMPTS {
            let connection = self.connect_or_launch().await?;
            let sent = connection.send(&request, &[], None).await.is_ok();
            match cancel.run_until_cancelled(connection.receive()).await {
                // A socket is reset if it closes with something unread. So a daemon that was just
                // going has not seen the request, and the next one can have it.
                Some(Err(error)) if !sent || error.kind() == ErrorKind::ConnectionReset => {}
                first => {
                    let first = first.map(|event| event.map_err(|_| daemon_gone()));
                    return Self::follow(&connection, first, shares, cancel).await;
                }
            }
        }
        Err(unavailable("the daemon hangs up without reading the call; try again in a moment"))
    }

    /// Handles a call's events, from the first until its result. No event means that it has been
    /// cancelled.
    async fn follow(
        connection: &Connection,
        mut latest: Option<Result<Received<Event>>>,
        shares: &Shares,
        cancel: &CancellationToken,
    ) -> Result<Answer> {
        loop {
            let Some(event) = latest else {
                let _ = connection.send(&ClientMessage::Cancel, &[], None).await;
                return Err(Error::cancelled());
            };
            let (question, shares) = (event?.message, shares.clone());
            if let Event::Done(_) = question {
                return result(question);
            }
            let answered = tokio::task::spawn_blocking(move || answer(question, &shares)).await;
            let (message, file) = answered.map_err(Error::internal)?;
            let _ = connection.send(&message, &[], file.as_ref()).await;
            latest = cancel.run_until_cancelled(next(connection)).await;
        }
    }

    pub fn layout(&self) -> Result<&Layout> {
        self.layout.as_ref().map_err(Error::clone)
    }
}

/// To one of the daemon's questions about the shared folders.
fn answer(question: Event, shares: &Shares) -> (ClientMessage, Option<File>) {
    let answer = match question {
        Event::Open { url, include_ignored } => {
            return match share::open_shared(shares, &url, include_ignored) {
                Ok((source, file)) => (ClientMessage::Opened(Ok(source)), Some(file)),
                Err(error) => (ClientMessage::Opened(Err(error)), None),
            };
        }
        Event::Grant(path) => shares.grant(&path).map(serde_json::to_value),
        Event::List { path, depth, limit } => {
            shares.list(&path, depth, limit).map(serde_json::to_value)
        }
        other => result(other).map(Ok),
    };
    (ClientMessage::Answer(answer.and_then(|value| value.map_err(Error::internal))), None)
}

pub async fn connect(layout: &Layout) -> Result<Option<Connection>> {
    let socket = layout.control_socket();
    let error = match UnixStream::connect(&socket).await {
        Ok(stream) => return Ok(Some(Connection::new(stream))),
        Err(error) => error,
    };
    match error.kind() {
        // A daemon that dies at this very moment gives a reset.
        ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => Ok(None),
        ErrorKind::PermissionDenied => Err(Code::Forbidden.because(format!(
            "you may not use the daemon at {socket:?}; join the group that socket_group names in \
             its configuration and log in again, or use sudo"
        ))),
        _ => Err(unavailable(format!("cannot reach the daemon at {socket:?}: {error}; try again"))),
    }
}

pub async fn next(connection: &Connection) -> Result<Received<Event>> {
    connection.receive().await.map_err(|_| daemon_gone())
}

/// For a request that only looks on.
pub async fn next_seen(connection: &Connection) -> Result<Event> {
    let stopped = |_| unavailable("the daemon has stopped; run this again to start it");
    Ok(connection.receive().await.map_err(stopped)?.message)
}

fn daemon_gone() -> Error {
    Code::Interrupted.because(
        "the daemon went away, and the call may have run; check with listSandboxes before you \
         repeat it",
    )
}

pub fn result<T: DeserializeOwned>(event: Event) -> Result<T> {
    match event {
        Event::Done(value) => serde_json::from_value(value?).map_err(Error::internal),
        _ => Err(Error::internal("the daemon sent something that was not asked for")),
    }
}

pub fn unavailable(cause: impl std::fmt::Display) -> Error {
    Code::Unavailable.because(format!("{cause:#}"))
}
