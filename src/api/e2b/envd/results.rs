//! A cell's output, as the lines of JSON that the code interpreter's SDKs read.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::Visitor;
use super::stream::{Gone, Lines, Sender};
use crate::api::Wording;
use crate::service::{Batch, Call, Code, Follower, Lease};
use crate::wire::{CellEvent, Language, Report, Status};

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
    /// For stdout and stderr: the start of a character whose end is still to come.
    unfinished: [Vec<u8>; 2],
    has_sent_error: bool,
}

impl<'a> Output<'a> {
    pub fn new(visitor: &'a Visitor, sender: &'a Sender, language: Language) -> Self {
        Self { visitor, sender, language, unfinished: Default::default(), has_sent_error: false }
    }

    pub async fn relay(mut self, follower: &mut Follower, warning: String) -> Result<(), Gone> {
        let mut lines = Lines::default();
        self.send_text(1, warning.as_bytes(), false).await?;
        loop {
            let Batch { output, events, report, .. } = match follower.next().await {
                Ok(batch) => batch,
                // The SDKs then look whether the sandbox is still there, and say so.
                Err(error) if error.code == Code::Ended => {
                    self.sender.abort().await;
                    return Ok(());
                }
                Err(error) => {
                    return self
                        .send_error("SandboxError", &Wording::Commands.error(error).message, "")
                        .await;
                }
            };
            for (stream, bytes) in output.iter().enumerate() {
                self.send_text(stream, bytes, report.is_some()).await?;
            }
            for event in lines.feed(&events) {
                self.send_event(event).await?;
            }
            if let Some(report) = report {
                self.send_outcome(report).await?;
                return self.send(json!({"type": "end_of_execution"})).await;
            }
        }
    }

    async fn send_text(&mut self, stream: usize, bytes: &[u8], is_last: bool) -> Result<(), Gone> {
        let mut bytes = [&self.unfinished[stream], bytes].concat();
        let held =
            bytes.utf8_chunks().last().filter(|_| !is_last).map_or(0, |it| it.invalid().len());
        self.unfinished[stream] = bytes.split_off(bytes.len() - held);
        let (kind, text) = (["stdout", "stderr"][stream], String::from_utf8_lossy(&bytes));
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
        self.send_text(1, format!("cryobox: {note}\n").as_bytes(), true).await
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
