//! A shell in a sandbox. Its screen is a stream, and keys come back by requests of their own. It is
//! one call, so the audit log tells nothing of the typing.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Path, State};
use axum::response::Response;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::{Mutex, Notify, mpsc};
use tokio::time::{sleep, timeout};

use super::Shared;
use super::client::{Client, Frames, Json, Refusal};
use super::screen::{self, Screen};
use crate::service::{Call, Code, Error, Follower, Input, Lease, Owner, Result, RunOptions};
use crate::wire::{Command, Envs, JobKind, TerminalSize};

const MAX_PER_OWNER: usize = 16;
const FRAME_INTERVAL: Duration = Duration::from_millis(16);
const SESSION_CHECK: Duration = Duration::from_secs(1);
/// How long the emulator works before it rests for as long.
const SLICE: Duration = Duration::from_millis(20);

/// Of more output than the first at once, only the second is drawn. The rest would scroll away
/// unseen, and meanwhile hide the answer to Ctrl-C.
const FLOOD_BYTES: usize = 256 << 10;
const FLOOD_END_BYTES: usize = 32 << 10;

/// The open ones, by their owners and ids.
#[derive(Default)]
pub struct Terminals(parking_lot::Mutex<HashMap<(Owner, String), mpsc::Sender<Control>>>);

#[derive(Deserialize)]
pub struct Opening {
    sandbox: String,
    size: TerminalSize,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    Input(String),
    Resize(TerminalSize),
    /// By this many lines towards the oldest.
    Scroll(i32),
}

struct Terminal {
    screen: Arc<Mutex<Screen>>,
    changed: Notify,
    frames: Frames,
}

impl Terminals {
    fn add(&self, owner: &Owner, prefix: String) -> Result<(String, mpsc::Receiver<Control>)> {
        let mut open = self.0.lock();
        open.retain(|_, controls| !controls.is_closed());
        if open.keys().filter(|it| it.0 == *owner).count() >= MAX_PER_OWNER {
            let message = format!("you have {MAX_PER_OWNER} terminals open; close one");
            return Err(Code::Unavailable.because(message));
        }
        let (id, (sender, controls)) =
            (prefix + &hex::encode(rand::random::<[u8; 8]>()), mpsc::channel(4));
        open.insert((owner.clone(), id.clone()), sender);
        Ok((id, controls))
    }
}

pub async fn open(
    State(shared): State<Arc<Shared>>,
    client: Client,
    Json(Opening { sandbox, size }): Json<Opening>,
) -> Response {
    client.clone().stream("console.terminal", async move |call, frames| {
        let ((id, controls), size) = (
            shared.terminals.add(&call.owner, shared.service.code_prefix())?,
            screen::bounded(size),
        );
        let lease = call.enter(&sandbox).await?;
        let _stream = lease.as_stream();
        let command = Command { terminal: Some(size), keep_stdin: true, ..Command::shell() };
        let envs = Envs::from([("TERM".into(), "xterm-256color".into())]);
        let options = RunOptions { envs, timeout: None };
        let (mut follower, run) =
            call.run_piped(&lease, JobKind::Command(command), options).await?;

        let (screen, changed) = (Arc::new(Screen::new(size).into()), Notify::new());
        let terminal = Terminal { screen, changed, frames };
        let served = async {
            terminal.frames.send(json!({"id": id})).await?;
            tokio::select! {
                ended = terminal.read(&call, (&lease, &run.job), &mut follower) => ended,
                Err(error) = terminal.obey(controls, (&lease, &run.job)) => Err(error),
                Err(error) = terminal.draw(&client) => Err(error),
            }
        };
        let ended = call.cancel.run_until_cancelled(served).await;
        follower.cancel();
        ended.unwrap_or(Ok(()))
    })
}

pub async fn control(
    State(shared): State<Arc<Shared>>,
    client: Client,
    Path(id): Path<String>,
    Json(control): Json<Control>,
) -> Result<Json<()>, Refusal> {
    let closed = || Code::Ended.because("the terminal has closed; open another");
    let controls = shared.terminals.0.lock().get(&(client.bearer.owner(), id)).cloned();
    controls.ok_or_else(closed)?.send(control).await.map_err(|_| closed())?;
    Ok(Json(()))
}

impl Terminal {
    /// Returns when the shell has ended.
    async fn read(
        &self,
        call: &Call,
        (lease, job): (&Lease, &str),
        follower: &mut Follower,
    ) -> Result<()> {
        loop {
            let batch = call.next_output(follower).await?;
            let replies = self.emulate(batch.output.concat()).await?;
            if let Some(report) = batch.report {
                self.send_changes().await?;
                return self.frames.send(json!({"exit": report.exit_code})).await;
            }
            if !replies.is_empty() {
                // The program may have gone, or may not be reading.
                let _ = timeout(SESSION_CHECK, lease.send_input(job, Input::Bytes(replies))).await;
            }
        }
    }

    /// Some escape codes are far more work than bytes, so a flood gets at most half of a core.
    async fn emulate(&self, output: Vec<u8>) -> Result<Vec<u8>> {
        let mut at = if output.len() > FLOOD_BYTES { output.len() - FLOOD_END_BYTES } else { 0 };
        let output = Arc::new(output);
        while at < output.len() {
            let (mut screen, bytes) = (self.screen.clone().lock_owned().await, output.clone());
            let began = Instant::now();
            let work = move || screen.feed(&bytes[at..], began + SLICE);
            at += tokio::task::spawn_blocking(work).await.map_err(Error::internal)?;
            self.changed.notify_one();
            sleep(began.elapsed()).await;
        }
        Ok(self.screen.lock().await.take_replies())
    }

    async fn obey(
        &self,
        mut controls: mpsc::Receiver<Control>,
        (lease, job): (&Lease, &str),
    ) -> Result<()> {
        while let Some(control) = controls.recv().await {
            let mut screen = self.screen.lock().await;
            let input = match control {
                Control::Input(text) => {
                    screen.scroll(i32::MIN);
                    Some(text).filter(|it| !it.is_empty()).map(|it| Input::Bytes(it.into()))
                }
                Control::Resize(size) => Some(Input::TerminalSize(screen.resize(size))),
                Control::Scroll(lines) => {
                    screen.scroll(lines);
                    None
                }
            };
            drop(screen);
            self.changed.notify_one();
            if let Some(input) = input {
                // If the shell has ended, its output says so.
                let _ = lease.send_input(job, input).await;
            }
        }
        Ok(())
    }

    async fn draw(&self, client: &Client) -> Result<Infallible> {
        loop {
            client.check_session().await?;
            self.send_changes().await?;
            sleep(FRAME_INTERVAL).await;
            let _ = timeout(SESSION_CHECK, self.changed.notified()).await;
        }
    }

    async fn send_changes(&self) -> Result<()> {
        let changes = self.screen.lock().await.take_changes();
        match changes {
            Some(changes) => self.frames.send(json!({"screen": changes})).await,
            None => Ok(()),
        }
    }
}
