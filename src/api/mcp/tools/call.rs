//! One call of a tool: its arguments are read, it goes through the service, and its result is made
//! safe.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{Answer, LocalFiles, Object, Tool, ToolEntry, argument_warnings};
use crate::api::mcp::arguments;
use crate::api::{Wording, notices};
use crate::service::{
    Bearer, Call, Caller, Code, Error, Lease, NoticeReader, Owner, Reply, Result, Route, Service,
};
use crate::wire::{Note, ReportOptions};

/// How often a call follows a sandbox that has moved just as the call arrived.
const MAX_MOVES: usize = 3;

/// Who calls a tool, and what their transport can do.
pub struct ToolClient<'a> {
    pub service: &'a Arc<Service>,
    pub owner: &'a Owner,
    pub bearer: Option<&'a Bearer>,
    pub files: &'a dyn LocalFiles,
    /// Where they reach the API, if that is over HTTP.
    pub base_url: Option<&'a str>,
}

/// What a tool runs with.
pub struct ToolCall<'a> {
    call: Call,
    pub client: &'a ToolClient<'a>,
}

impl Deref for ToolCall<'_> {
    type Target = Call;

    fn deref(&self) -> &Call {
        &self.call
    }
}

impl ToolCall<'_> {
    /// Enters the sandbox, and subtracts the time that waking took from `view.wait_ms`, since the
    /// client's own timeout has been running all along. Enough is left for a quick run to end.
    pub async fn enter_to_wait(&self, sandbox: &str, view: &mut ReportOptions) -> Result<Lease> {
        const LEAST_MS: u64 = 2000;
        let arrived = Instant::now();
        let lease = self.enter(sandbox).await?;
        let left = view.wait_ms.saturating_sub(arrived.elapsed().as_millis() as u64);
        view.wait_ms = left.max(view.wait_ms.min(LEAST_MS));
        Ok(lease)
    }
}

impl ToolEntry {
    /// In a cluster, it runs on the host that has its sandbox.
    pub async fn call(
        &self,
        arguments: Object,
        client: &ToolClient<'_>,
        cancel: CancellationToken,
    ) -> Result<Answer> {
        let mut moves = 0;
        while let Some(destination) = client
            .service
            .is_clustered()
            .then(|| self.destination(client.owner, &arguments))
            .flatten()
        {
            let route = cancel.run_until_cancelled(client.service.route(destination)).await;
            let route =
                route.ok_or_else(Error::cancelled)?.map_err(|it| Wording::Tools.error(it))?;
            let result = match route {
                Route::There(stream) => {
                    Box::pin(self.relay(stream, arguments.clone(), client, &cancel)).await
                }
                _ => Box::pin(self.call_here(arguments.clone(), client, cancel.clone())).await,
            };
            moves += 1;
            if moves > MAX_MOVES || !result.as_ref().is_err_and(|error| error.is_move) {
                return result;
            }
        }
        self.call_here(arguments, client, cancel).await
    }

    pub(super) async fn call_here(
        &self,
        arguments: Object,
        client: &ToolClient<'_>,
        cancel: CancellationToken,
    ) -> Result<Answer> {
        let (owner, bearer) = (client.owner.clone(), client.bearer.cloned());
        let caller = Caller { owner, bearer, reader: NoticeReader::Tool, cancel };
        let reply = client.service.call(caller, &self.definition.name, |call| async move {
            let arguments = arguments::read(&self.definition.input_schema, arguments)?;
            let warnings = argument_warnings::notes(&arguments);
            let sandbox = arguments["sandbox_id"].as_str().map(str::to_owned);
            let call = ToolCall { call, client };
            let answer = (self.run)(arguments, &call).await;
            let mut answer = answer.inspect_err(|_| call.set_intended_target(sandbox))?;
            notices::add_notes(&mut answer.value, warnings);
            Ok(answer)
        });
        let Reply { value: mut answer, notices } = reply.await.map_err(|error| {
            let mut error = Wording::Tools.error(error);
            show_nuls(&mut error.message);
            error
        })?;
        if notices.rollback.is_some() && self.has_result_field("state_lost") {
            answer.value["state_lost"] = true.into();
        }
        notices::add(&mut answer.value, notices, Wording::Tools);
        show_all_nuls(&mut answer.value);
        Ok(answer)
    }

    fn has_result_field(&self, name: &str) -> bool {
        let schema = self.definition.output_schema.as_ref();
        schema.is_some_and(|schema| schema["properties"].get(name).is_some())
    }
}

pub(super) async fn run<T: Tool>(arguments: Value, call: &ToolCall<'_>) -> Result<Answer> {
    let tool: T = serde_json::from_value(arguments)
        .map_err(|error| Code::InvalidArgument.because(error.to_string()))?;
    let output = tool.run(call).await?;
    let value = serde_json::to_value(&output).map_err(Error::internal)?;
    Ok(Answer { value, links: T::links(&output), pictures: T::pictures(output) })
}

/// Words notes for the `notes` field of a result.
pub fn worded(notes: Vec<Note>) -> Vec<String> {
    Wording::Tools.notes(notes)
}

/// Adds the fields of notices to the output schema of a tool that works on one sandbox.
pub(super) fn declare_notices(input: &Object, output: &mut Object) {
    let required = input.get("required").and_then(Value::as_array);
    let has_target =
        required.is_some_and(|names| names.iter().any(|it| it == "sandbox_id" || it == "path"));
    let Some(Value::Object(fields)) = output.get_mut("properties").filter(|_| has_target) else {
        return;
    };
    fields.entry("notes").or_insert(json!({
        "description": "Things that you should know.",
        "type": "array",
        "items": {"type": "string"},
    }));
    fields.entry("state_lost").or_insert(json!({
        "description": "Present once after a crash: variables and processes are lost. Files are not, unless rolled_back_to is present.",
        "type": "boolean",
    }));
    fields.entry("rolled_back_to").or_insert(json!({
        "description": "Present once after a crash: the sandbox is as it was at this time, in unix seconds.",
        "type": "integer",
    }));
    fields.entry("damaged_at").or_insert(json!({
        "description": "Present once if the host's disk lost writes: files written shortly before this time, in unix seconds, may be damaged.",
        "type": "integer",
    }));
}

/// A NUL in one result can break every later turn of a conversation.
fn show_nuls(text: &mut String) {
    if text.contains('\0') {
        *text = text.replace('\0', "␀");
    }
}

fn show_all_nuls(value: &mut Value) {
    match value {
        Value::String(text) => show_nuls(text),
        Value::Array(items) => items.iter_mut().for_each(show_all_nuls),
        Value::Object(fields) => fields.values_mut().for_each(show_all_nuls),
        _ => {}
    }
}
