//! A cell's output, as the lines of JSON that the code interpreter's SDKs read.

use std::pin::pin;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, timeout_at};

use super::Visitor;
use super::stream::{Gone, Lines, Sender};
use crate::api::Wording;
use crate::service::{self, Batch, Call, Code, Follower, Lease};
use crate::wire::{CellEvent, Language, Report, Status};

/// Jupyter gathers text for this long, so programs expect a whole `print` in one message.
const GATHERING: Duration = Duration::from_millis(200);
const MAX_GATHERED_BYTES: usize = 256 << 10;
const MAX_PICTURE_BYTES: usize = 12 << 20;
/// A result's field for each MIME type. Any other goes under `extra`.
const FIELDS: &[(&str, &str)] = &[
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
    ("e2b/data", "data"),
    ("e2b/chart", "chart"),
];

pub struct Output<'a> {
    visitor: &'a Visitor,
    sender: &'a Sender,
    language: Language,
    /// What has yet to be sent of stdout and stderr, and by when.
    gathered: [Vec<u8>; 2],
    due: Option<Instant>,
    has_sent_error: bool,
}

impl<'a> Output<'a> {
    pub fn new(visitor: &'a Visitor, sender: &'a Sender, language: Language) -> Self {
        let (gathered, due, has_sent_error) = Default::default();
        Self { visitor, sender, language, gathered, due, has_sent_error }
    }

    pub async fn relay(mut self, follower: &mut Follower, warning: String) -> Result<(), Gone> {
        let mut lines = Lines::default();
        self.gather([Vec::new(), warning.into()]);
        loop {
            let Batch { output, events, report, skipped } = match self.next(follower).await? {
                Ok(batch) => batch,
                Err(error) => return self.fail(error).await,
            };
            if skipped > 0 {
                self.send_note(&format!("{skipped} bytes of the cell's output are gone")).await?;
            }
            self.gather(output);
            let events: Vec<CellEvent> = lines.feed(&events);
            let is_large = self.gathered.iter().any(|bytes| bytes.len() > MAX_GATHERED_BYTES);
            let has_result = events.iter().any(|it| !matches!(it, CellEvent::Count { .. }));
            if is_large || has_result || report.is_some() {
                self.flush(report.is_some()).await?;
            }
            for event in events {
                self.send_event(event).await?;
            }
            if let Some(report) = report {
                self.send_outcome(report).await?;
                return self.send(json!({"type": "end_of_execution"})).await;
            }
        }
    }

    async fn next(&mut self, follower: &mut Follower) -> Result<service::Result<Batch>, Gone> {
        let mut next = pin!(follower.next());
        if let Some(due) = self.due {
            if let Ok(batch) = timeout_at(due, &mut next).await {
                return Ok(batch);
            }
            self.flush(false).await?;
        }
        Ok(next.await)
    }

    async fn fail(&mut self, error: service::Error) -> Result<(), Gone> {
        self.flush(true).await?;
        if error.code == Code::Ended {
            // The SDKs then look whether the sandbox is still there, and say so.
            self.sender.abort().await;
            return Ok(());
        }
        self.send_error("SandboxError", &Wording::Commands.error(error).message, "").await
    }

    fn gather(&mut self, output: [Vec<u8>; 2]) {
        for (gathered, bytes) in self.gathered.iter_mut().zip(output).filter(|it| !it.1.is_empty())
        {
            gathered.extend(bytes);
            self.due.get_or_insert(Instant::now() + GATHERING);
        }
    }

    /// Before the end, it holds back the start of a character whose rest is still to come.
    async fn flush(&mut self, is_last: bool) -> Result<(), Gone> {
        self.due = None;
        for stream in 0..2 {
            let mut bytes = std::mem::take(&mut self.gathered[stream]);
            let last = bytes.utf8_chunks().last().filter(|_| !is_last);
            let held = last.map_or(0, |it| it.invalid().len());
            self.gathered[stream] = bytes.split_off(bytes.len() - held);
            self.send_text(stream, &bytes).await?;
        }
        Ok(())
    }

    async fn send_text(&self, stream: usize, bytes: &[u8]) -> Result<(), Gone> {
        let (kind, text) = (["stdout", "stderr"][stream], String::from_utf8_lossy(bytes));
        // E2B's Java sends the end of a line by itself, and programs read the first message.
        let line = text.strip_suffix('\n').filter(|_| self.language.name() == "java");
        for part in
            line.map_or([&*text, ""], |line| [line, "\n"]).iter().filter(|it| !it.is_empty())
        {
            let timestamp = Timestamp::now().as_nanosecond() as i64;
            self.send(json!({"type": kind, "text": part, "timestamp": timestamp})).await?;
        }
        Ok(())
    }

    async fn send_event(&mut self, event: CellEvent) -> Result<(), Gone> {
        match event {
            CellEvent::Count { count } => {
                self.send(json!({"type": "number_of_executions", "execution_count": count})).await
            }
            CellEvent::Result { is_main_result, data } => {
                self.send(result(is_main_result, data)).await
            }
            CellEvent::Error { name, value, traceback } => {
                self.send_error(&name, &value, &traceback).await
            }
        }
    }

    /// Covers the drivers that send no events, and what no driver lives to tell.
    async fn send_outcome(&mut self, report: Report) -> Result<(), Gone> {
        let Report { status, exit_code, value, error, images, state_lost, notes, .. } = report;
        for path in images {
            let kind = if path.ends_with(".png") { "image/png" } else { "image/jpeg" };
            let read = async move |call: Call, lease: Lease| {
                lease.read_whole(&path, MAX_PICTURE_BYTES, &call.cancel).await
            };
            match self.visitor.call("e2b.files.read", read).await {
                Ok(bytes) => self.send(single(false, kind, BASE64_STANDARD.encode(bytes))).await?,
                Err(error) => self.send_note(&format!("a picture is missing: {}", error.1)).await?,
            }
        }
        if let Some(text) = value {
            self.send(single(true, "text/plain", text)).await?;
        }
        if state_lost {
            self.send_note("the interpreter has been restarted, and its variables are gone")
                .await?;
        }
        if status == Status::Ok {
            return Ok(());
        }
        let notes = Wording::Commands.notes(notes).join("; ");
        let traceback = error.unwrap_or_default();
        let first = traceback.lines().next().unwrap_or_default();
        let (name, value) = match (first.split_once(": "), exit_code) {
            _ if status == Status::OutOfMemory => ("MemoryError", notes),
            _ if self.has_sent_error && notes.is_empty() => return Ok(()),
            _ if self.has_sent_error => return self.send_note(&notes).await,
            (Some((name, value)), _) => (name, value.into()),
            (None, Some(code)) if first.is_empty() => ("ExitCode", code.to_string()),
            (None, _) => ("Error", [first, &notes].join(" ").trim().into()),
        };
        self.send_error(name, &value, &traceback).await
    }

    async fn send_note(&mut self, note: &str) -> Result<(), Gone> {
        self.send_text(1, format!("cryobox: {note}\n").as_bytes()).await
    }

    async fn send_error(&mut self, name: &str, value: &str, traceback: &str) -> Result<(), Gone> {
        self.has_sent_error = true;
        self.send(json!({"type": "error", "name": name, "value": value, "traceback": traceback}))
            .await
    }

    async fn send(&self, message: Value) -> Result<(), Gone> {
        // Python's client would end a line at these too.
        let text = message.to_string().replace('\u{85}', "\\u0085").replace('\u{2028}', "\\u2028");
        self.sender.send(text.replace('\u{2029}', "\\u2029") + "\n").await
    }
}

fn single(is_main_result: bool, kind: &str, text: String) -> Value {
    result(is_main_result, Map::from_iter([(kind.into(), text.into())]))
}

fn result(is_main_result: bool, mut data: Map<String, Value>) -> Value {
    let mut result = json!({"type": "result", "is_main_result": is_main_result});
    for (kind, field) in FIELDS {
        data.remove(*kind).into_iter().for_each(|value| result[field] = value);
    }
    // As on E2B, a string comes without its quotes.
    let bare =
        |quote| result["text"].as_str()?.strip_prefix(quote)?.strip_suffix(quote).map(String::from);
    if let Some(text) = ['\'', '"'].into_iter().find_map(bare) {
        result["text"] = text.into();
    }
    result["extra"] = data.into();
    result
}
