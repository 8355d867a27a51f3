//! What every call goes through: its arguments are read, it is audited, and its result is made safe.

use serde_json::Value;

use super::{Answer, Caller, Entry, Object, Tool, slips, tidings};
use crate::engine::{Code, Error, Reader, Result};
use crate::mcp::arguments;

impl Entry {
    pub async fn call(&self, arguments: Object, caller: &Caller<'_>) -> Result<Answer> {
        let arguments = arguments::read(&self.definition.input_schema, arguments);
        let given = |name: &str| arguments.as_ref().ok()?[name].as_str();
        let mut deed =
            caller.engine.begin(caller.owner, &self.definition.name, given("sandbox_id"));
        let snapshot = given("snapshot_id").or(given("from_snapshot")).map(String::from);
        let result = async { self.carry_out(arguments?, caller).await }.await;
        let field = |name: &str| result.as_ref().ok()?.value[name].as_str();
        deed.subject = field("snapshot_id").map(String::from).or(snapshot);
        let killed = result.as_ref().ok().and_then(|answer| answer.value["killed"].as_array());
        let killed = killed.into_iter().flatten().filter_map(Value::as_str);
        let ids: Vec<_> = killed.chain(field("sandbox_id")).collect();
        caller.engine.conclude(deed, &result, field("status"), &ids);
        result
    }

    async fn carry_out(&self, arguments: Value, caller: &Caller<'_>) -> Result<Answer> {
        let concerned = tidings::concerns(&self.definition.input_schema);
        let sandbox = arguments["sandbox_id"].as_str().filter(|_| concerned).map(String::from);
        let slips = slips::notes(&arguments);
        let mut result = (self.run)(arguments, caller).await;
        result.iter_mut().for_each(|answer| tidings::add_notes(&mut answer.value, &slips));
        // A program may not read an error's words, and nobody reads a cancelled call's result.
        let told = result.is_ok() && !caller.cancel.is_cancelled();
        let reader = if told { Reader::Tool } else { Reader::Doubtful };
        if let Some(news) = sandbox.map(|id| caller.engine.tidings(caller.owner, &id, reader)) {
            let output = self.definition.output_schema.as_deref();
            match &mut result {
                Ok(answer) => tidings::tell(&mut answer.value, output, &news),
                Err(error) => tidings::explain(error, &news),
            }
        }
        result.map_err(|mut error| {
            if error.code == Code::Internal {
                tracing::error!(tool = %self.definition.name, owner = %caller.owner, "{:?}", error.message);
            }
            show_nuls(&mut error.message);
            error
        })
    }
}

pub(super) async fn run<T: Tool>(arguments: Value, caller: &Caller<'_>) -> Result<Answer> {
    let tool: T = serde_json::from_value(arguments)
        .map_err(|error| Code::InvalidArgument.because(error.to_string()))?;
    let output = tool.call(caller).await?;
    let mut value = serde_json::to_value(&output).map_err(Error::internal)?;
    show_all_nuls(&mut value);
    Ok(Answer { value, links: T::links(&output), pictures: T::pictures(output) })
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
