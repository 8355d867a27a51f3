//! Envd's Process service: commands and terminals.

use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::post;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::StreamExt;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Visitor;
use super::connect::{self, Message, Result, RpcError, Stream, invalid};
use crate::api::Wording;
use crate::api::e2b::Routes;
use crate::api::e2b::body::{self, Json};
use crate::service::{self, Batch, Code, Error, Follower, Input, Lease, LogKind, RunOptions};
use crate::wire::{
    CHUNK_BYTES, Command, Envs, JobControl, JobKind, Process, Report, Signal, Status, TerminalSize,
};

/// A list of processes shows this much of each argument and value, and this many of them.
const LABEL_PART_BYTES: usize = 2048;
const LABEL_PARTS: usize = 32;
/// Some clients buffer a message before they look at it.
const MESSAGE_BYTES: usize = 192 << 10;
/// In a stream of input.
const MAX_SILENCE: Duration = Duration::from_secs(3600);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: Envs,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

/// What the guest agent keeps for us with each process.
#[derive(Default, Serialize, Deserialize)]
struct Label {
    config: Config,
    tag: Option<String>,
    has_terminal: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
struct Pty {
    size: Size,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Size {
    cols: u16,
    rows: u16,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

/// Any request about a process that exists.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct About {
    process: Selector,
    pty: Option<Pty>,
    input: Option<Data>,
    signal: Option<Value>,
}

/// In base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Data {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Data },
    Keepalive(IgnoredAny),
}

pub fn routes() -> Routes {
    Router::new()
        .route("/process.Process/Start", post(start))
        .route("/process.Process/Connect", post(reconnect))
        .route("/process.Process/List", post(list))
        .route("/process.Process/Update", post(resize))
        .route("/process.Process/SendInput", post(send_input))
        .route("/process.Process/StreamInput", post(stream_input))
        .route("/process.Process/SendSignal", post(send_signal))
        .route("/process.Process/CloseStdin", post(close_stdin))
}

async fn start(visitor: Visitor, headers: HeaderMap, Message(asked): Message<Start>) -> Response {
    let (timeout, has_terminal) = (connect::timeout(&headers), asked.pty.is_some());
    connect::respond(&headers, &keepalive(), async move |stream| {
        let options = RunOptions { envs: asked.process.envs.clone(), timeout };
        let work = JobKind::Command(asked.into_command(&visitor.sandbox));
        let start = async |call: service::Call, lease| {
            // The SDKs would take a missing program or folder for a missing process.
            call.run_piped(&lease, work, options).await.map_err(|error| match error.code {
                Code::NotFound => Error { code: Code::InvalidArgument, remedy: None, ..error },
                _ => error,
            })
        };
        let ((follower, run), warning) = visitor.run("e2b.process.start", start).await?;
        let first = Batch { output: [Vec::new(), warning.into()], ..Batch::default() };
        relay(&stream, (run.report.pid.unwrap_or_default(), has_terminal), follower, first).await
    })
}

/// It gets what no reader has got yet, even if the process has ended since.
async fn reconnect(
    visitor: Visitor,
    headers: HeaderMap,
    Message(about): Message<About>,
) -> Response {
    connect::respond(&headers, &keepalive(), async move |stream| {
        let attach = async move |_, lease: Lease| {
            let process = about.process.find(&lease, false).await?;
            Ok((lease.follow_late(process.job.clone(), LogKind::Job).await?, process))
        };
        let ((follower, first), process) = visitor.call("e2b.process.connect", attach).await?;
        relay(&stream, (process.pid, Label::of(&process).has_terminal), follower, first).await
    })
}

async fn list(visitor: Visitor, _: Message<IgnoredAny>) -> Result<Json<Value>> {
    let all = visitor.call("e2b.process.list", async |_, lease| lease.processes().await).await?;
    let describe = |process: &Process| {
        let Label { config, tag, .. } = Label::of(process);
        json!({"pid": process.pid, "config": config, "tag": tag})
    };
    let running: Vec<_> = all.iter().filter(|it| it.is_running).map(describe).collect();
    Ok(Json(json!({"processes": running})))
}

async fn resize(visitor: Visitor, Message(about): Message<About>) -> Result<Json<Value>> {
    let size = about.pty.map(|pty| Input::TerminalSize(pty.into()));
    give(&visitor, about.process, size.into_iter().collect()).await
}

async fn send_input(visitor: Visitor, Message(about): Message<About>) -> Result<Json<Value>> {
    let input = about.input.ok_or_else(|| invalid("give the input"))?;
    give(&visitor, about.process, input.decode()?).await
}

async fn close_stdin(visitor: Visitor, Message(about): Message<About>) -> Result<Json<Value>> {
    give(&visitor, about.process, vec![Input::Bytes(Vec::new())]).await
}

/// The answer comes when the client's stream has ended.
async fn stream_input(visitor: Visitor, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let forward = async {
        connect::is_stream(&head.headers)?;
        let (mut parts, mut bytes, mut selector) = (body.into_data_stream(), Vec::new(), None);
        let silence = connect::timeout(&head.headers).unwrap_or(MAX_SILENCE).min(MAX_SILENCE);
        let late = |_| RpcError::deadline_exceeded();
        while let Some(part) = tokio::time::timeout(silence, parts.next()).await.map_err(late)? {
            bytes.extend_from_slice(&part.map_err(body::broke_off)?);
            while let Some(message) = connect::take_message(&mut bytes)? {
                let input = match body::parse(&message)? {
                    InputEvent::Start { process } => {
                        selector = Some(process);
                        Vec::new()
                    }
                    InputEvent::Data { input } => input.decode()?,
                    InputEvent::Keepalive(_) => continue,
                };
                let process = selector.clone().ok_or_else(|| invalid("start with the process"))?;
                give(&visitor, process, input).await?;
            }
        }
        Ok::<_, RpcError>(())
    };
    let forwarded = forward.await;
    connect::respond(&head.headers, &json!({}), async |stream| {
        forwarded?;
        stream.send(json!({})).await
    })
}

async fn send_signal(visitor: Visitor, Message(about): Message<About>) -> Result<Json<Value>> {
    let signal = match about.signal.unwrap_or_default() {
        it if it == "SIGNAL_SIGKILL" || it == 9 => Signal::Kill,
        it if it == "SIGNAL_SIGTERM" || it == 15 => Signal::Terminate,
        _ => return Err(invalid("the signal must be SIGKILL or SIGTERM").into()),
    };
    let work = async move |call: service::Call, lease| {
        let job = about.process.find(&lease, true).await?.job;
        let control = JobControl { stdin: None, close_stdin: false, signal: Some(signal) };
        call.control_job(&lease, job, control).await
    };
    visitor.call("e2b.process.signal", work).await?;
    Ok(Json(json!({})))
}

async fn give(visitor: &Visitor, process: Selector, inputs: Vec<Input>) -> Result<Json<Value>> {
    let work = async move |call: service::Call, lease| {
        let job = process.find(&lease, true).await?.job;
        for input in inputs {
            let sent = call.cancel.run_until_cancelled(lease.send_input(&job, input)).await;
            sent.ok_or_else(Error::cancelled)?.map_err(|error| Error { remedy: None, ..error })?;
        }
        Ok(())
    };
    visitor.call("e2b.process.input", work).await?;
    Ok(Json(json!({})))
}

async fn relay(
    stream: &Stream,
    (pid, has_terminal): (u32, bool),
    mut follower: Follower,
    mut batch: Batch,
) -> Result<()> {
    stream.send(json!({"event": {"start": {"pid": pid}}})).await?;
    let names = if has_terminal { ["pty"; 2] } else { ["stdout", "stderr"] };
    loop {
        let Batch { output: [stdout, stderr], skipped, report, .. } = batch;
        let gap = format!("cryobox: {skipped} bytes of output that nobody was reading are gone\n");
        let gap = if skipped > 0 { gap.into_bytes() } else { Vec::new() };
        for (name, bytes) in [(names[1], gap), (names[0], stdout), (names[1], stderr)] {
            for part in bytes.chunks(MESSAGE_BYTES).map(|part| BASE64_STANDARD.encode(part)) {
                // Base64 needs no escaping, and this is the bulk of a large output.
                stream.send(format!(r#"{{"event":{{"data":{{"{name}":"{part}"}}}}}}"#)).await?;
            }
        }
        if let Some(report) = report {
            return stream.send(json!({"event": {"end": end_of(report)?}})).await;
        }
        batch = follower.next().await?;
    }
}

/// The words are those of Go, which programs may look for.
fn end_of(Report { status, exit_code, signal, notes, .. }: Report) -> Result<Value> {
    let words = match (status, exit_code, signal) {
        (Status::Timeout, ..) => return Err(RpcError::deadline_exceeded()),
        (_, Some(code), _) => format!("exit status {code}"),
        (_, _, Some(libc::SIGTERM)) => "signal: terminated".into(),
        (_, _, Some(libc::SIGKILL) | None) => "signal: killed".into(),
        (_, _, Some(number)) => format!("signal: {number}"),
    };
    let mut end = json!({"exitCode": exit_code.unwrap_or(-1), "exited": exit_code.is_some(), "status": words});
    if exit_code != Some(0) {
        end["error"] = [vec![words], Wording::Commands.notes(notes)].concat().join("; ").into();
    }
    Ok(end)
}

fn keepalive() -> Value {
    json!({"event": {"keepalive": {}}})
}

impl Start {
    fn into_command(self, sandbox: &str) -> Command {
        let Self { process, pty, tag, stdin } = self;
        let label = Label {
            config: process.shortened(),
            tag: tag.map(|it| shortened(&it)),
            has_terminal: pty.is_some(),
        };
        let Config { cmd, args, cwd, .. } = process;
        let argv = [vec![cmd], args].concat();
        let (line, is_login) = match &argv.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["/bin/bash", "-l", "-c", line] if pty.is_none() => (line.to_string(), true),
            all => (all.join(" "), false),
        };
        let markers = [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", sandbox)];
        Command {
            line,
            argv: if is_login { Vec::new() } else { argv },
            is_login,
            markers: markers.map(|(name, value)| (name.into(), value.into())).into(),
            cwd: cwd.filter(|cwd| !cwd.is_empty()),
            keep_stdin: pty.is_some() || stdin != Some(false),
            terminal: pty.map(Into::into),
            label: serde_json::to_string(&label).ok(),
            ..Command::default()
        }
    }
}

impl Config {
    fn shortened(&self) -> Self {
        let envs = self.envs.iter().take(LABEL_PARTS);
        Self {
            cmd: shortened(&self.cmd),
            args: self.args.iter().take(LABEL_PARTS).map(|it| shortened(it)).collect(),
            envs: envs.map(|(name, value)| (shortened(name), shortened(value))).collect(),
            cwd: self.cwd.as_deref().map(shortened),
        }
    }
}

fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(LABEL_PART_BYTES)].into()
}

impl Label {
    fn of(process: &Process) -> Self {
        serde_json::from_str(&process.label).unwrap_or_default()
    }
}

impl Selector {
    async fn find(&self, lease: &Lease, must_run: bool) -> service::Result<Process> {
        let is_it = |process: &Process| match self {
            Self::Pid(pid) => process.pid == *pid,
            Self::Tag(tag) => Label::of(process).tag == Some(shortened(tag)),
        };
        let mut newest_first = lease.processes().await?.into_iter().rev();
        let found = newest_first.find(|it| is_it(it) && (it.is_running || !must_run));
        found.ok_or_else(|| {
            Code::NotFound.because(match self {
                Self::Pid(pid) => format!("process with pid {pid} not found"),
                Self::Tag(tag) => format!("process with tag {tag:.100} not found"),
            })
        })
    }
}

impl Data {
    fn decode(self) -> service::Result<Vec<Input>> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        let bytes = BASE64_STANDARD.decode(text).map_err(|_| invalid("the input is not base64"))?;
        Ok(bytes.chunks(CHUNK_BYTES).map(|part| Input::Bytes(part.into())).collect())
    }
}

impl From<Pty> for TerminalSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}
