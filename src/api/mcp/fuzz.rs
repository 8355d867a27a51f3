//! The fuzz target for MCP requests and their arguments.

use futures_util::FutureExt;
use rmcp::model::{ClientRequest, JsonRpcMessage};

use super::line::Line;
use super::tools::{self, Object, ToolEntry};
use crate::service::Code;
use crate::util::quota::ByteBudget;

/// Takes lines of JSON-RPC, and also a byte that picks a tool, followed by its arguments.
pub fn arguments(data: &[u8]) {
    let (mut input, budget) = (data, ByteBudget::default());
    while let Some(line) = Line::read(&mut input, &budget).now_or_never().unwrap() {
        let id = line.id();
        let Some(Ok(JsonRpcMessage::Request(request))) = line.parse() else { continue };
        assert!(id.is_none_or(|id| id == request.id), "a refusal would answer another request");
        if let ClientRequest::CallToolRequest(call) = request.request
            && let Ok(tool) = tools::find(&call.params.name)
        {
            check(tool, call.params.arguments.unwrap_or_default());
        }
    }
    if let Some((&index, json)) = data.split_first()
        && let Ok(given) = serde_json::from_slice(json)
    {
        check(&tools::all()[usize::from(index) % tools::all().len()], given);
    }
}

/// The tool must parse whatever the schema accepts. Anything else must get a short refusal.
fn check(tool: &ToolEntry, given: Object) {
    match super::arguments::read(&tool.definition.input_schema, given) {
        Ok(read) => (tool.parse)(read).unwrap(),
        Err(error) => {
            assert!(matches!(error.code, Code::InvalidArgument | Code::LimitExceeded));
            assert!(error.message.len() < 2000, "{error}");
        }
    }
}
