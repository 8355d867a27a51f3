//! Serves the tool table to one MCP client, of either protocol generation.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, ErrorData,
    Implementation, ListResourceTemplatesResult, ListResourcesResult, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, Resource, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{RoleServer, ServerHandler, ServiceExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::schema::Object;
use super::tools::{self, Answer, ResourceLink, ToolEntry};
use super::transport::{Admission, LineTransport};
use crate::api::Wording;
use crate::service::{Code, Error, Result, Shares};
use crate::util::quota::ByteBudget;

const INSTRUCTIONS: &str = "\
    Runs code in isolated Linux sandboxes on the user's own machine. For a single snippet use \
    directRunCode. For anything with several steps, call createSandbox once and pass its \
    sandbox_id to the other tools: variables, files and processes last between calls, and an \
    idle sandbox costs nothing. A run that is still going after `wait` seconds comes back as a \
    job; follow it with readJob. To try something that you may want to undo, or several things \
    from one starting point, use createSnapshot.";

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
/// Some clients close the connection on a message over 10 MiB.
const MAX_MESSAGE_BYTES: usize = 9_800 << 10;

type Page = Option<PaginatedRequestParams>;
type Context = RequestContext<RoleServer>;

/// Where calls are carried out: in this process, or in the daemon.
pub trait Backend: Send + Sync + 'static {
    fn call(
        &self,
        tool: &'static ToolEntry,
        arguments: Object,
        cancel: CancellationToken,
    ) -> impl Future<Output = Result<Answer>> + Send;

    fn shares(&self) -> Shares {
        Shares::default()
    }
}

/// Returns when the client has gone and all of its calls are over. With `plain`, results have no
/// structured content, and tools no output schemas.
pub async fn serve(
    backend: impl Backend,
    plain: bool,
    budget: ByteBudget,
    input: impl AsyncRead + Send + Unpin + 'static,
    output: impl AsyncWrite + Send + Unpin + 'static,
) {
    match (Server { backend: Arc::new(backend), plain })
        .serve(LineTransport::new(input, output, budget))
        .await
    {
        Ok(service) => drop(service.waiting().await),
        Err(_) => tracing::debug!("a client left before it made a call"),
    }
}

pub(super) struct Server<B> {
    pub backend: Arc<B>,
    pub plain: bool,
}

impl<B: Backend> ServerHandler for Server<B> {
    fn get_info(&self) -> ServerConfig {
        // There are no prompts, and the conformance suite wants to be told so by an empty list.
        ServerConfig::new(ServerCapabilities::builder().enable_prompts().enable_tools().build())
            .with_server_info(Implementation::new(
                env!("CARGO_PKG_NAME"),
                env!("CARGO_PKG_VERSION"),
            ))
            .with_instructions(instructions(&self.backend.shares()))
    }

    async fn list_tools(&self, _: Page, _: Context) -> Result<ListToolsResult, ErrorData> {
        let mut tools: Vec<_> = tools::all().iter().map(|tool| tool.definition.clone()).collect();
        for tool in tools.iter_mut().filter(|_| self.plain) {
            tool.output_schema = None;
        }
        Ok(ListToolsResult::with_all_items(tools))
    }

    // Some clients ask for these whatever the server's capabilities, and treat an error as a fault.
    async fn list_resources(&self, _: Page, _: Context) -> Result<ListResourcesResult, ErrorData> {
        Ok(Default::default())
    }

    async fn list_resource_templates(
        &self,
        _: Page,
        _: Context,
    ) -> Result<ListResourceTemplatesResult, ErrorData> {
        Ok(Default::default())
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: Context,
    ) -> Result<CallToolResponse, ErrorData> {
        let tool = tools::find(&request.name)
            .map_err(|error| ErrorData::invalid_params(error.message, None))?;
        let admission = context.extensions.get::<Admission>().cloned();
        let cancel = admission.as_ref().map(|it| it.cancel.clone()).unwrap_or_default();
        // Over HTTP, a client of the stateless protocol cancels by hanging up.
        let by_hanging_up = admission.is_none() && context.meta.protocol_version().is_some();
        let unless_answered = by_hanging_up.then(|| cancel.clone().drop_guard());
        let (backend, arguments) = (self.backend.clone(), request.arguments.unwrap_or_default());
        // In a task of its own, a call cannot be dropped halfway, and its panic becomes an error.
        let call = tokio::spawn(async move {
            let _until_the_end = admission;
            backend.call(tool, arguments, cancel).await
        });
        let joined = tokio::select! {
            joined = call => joined,
            never = report_progress(&context) => match never {},
            () = context.ct.cancelled(), if by_hanging_up => {
                return Err(ErrorData::internal_error("the client hung up", None));
            }
        };
        unless_answered.map(DropGuard::disarm);
        let answer = joined.unwrap_or_else(|_| Err(Error::internal("the tool panicked")));
        // Text only: some clients check an error's structured content against the schema.
        let as_text = |error| {
            CallToolResult::error(vec![ContentBlock::text(Wording::Tools.error(error).to_string())])
        };
        // Clients that predate resource links refuse a result that has one.
        let knows_links = context.protocol_version().is_none_or(|it| it.as_str() >= "2025-06-18");
        let result =
            answer.and_then(|answer| self.present(answer, knows_links)).unwrap_or_else(as_text);
        Ok(result.into())
    }
}

fn instructions(shares: &Shares) -> String {
    let Some(folders) = shares.describe() else { return INSTRUCTIONS.into() };
    format!(
        "{INSTRUCTIONS} The user shares these folders of the host: {folders}. List one by giving its \
         file:// URL to listSandboxFiles, and work on it with createSandbox's mounts."
    )
}

/// Tells a client that asked for progress that the call is still alive, until this is dropped.
async fn report_progress(context: &Context) -> std::convert::Infallible {
    if let Some(token) = context.meta.get_progress_token() {
        let started = Instant::now();
        while context.ct.run_until_cancelled(tokio::time::sleep(PROGRESS_INTERVAL)).await.is_some()
        {
            let seconds = started.elapsed().as_secs();
            let progress = ProgressNotificationParam::new(token.clone(), seconds as f64);
            let _ = context
                .peer
                .notify_progress(progress.with_message(format!("running for {seconds} s")))
                .await;
        }
    }
    std::future::pending().await
}

impl<B> Server<B> {
    /// Some clients show the model only the structured content and others only the first block,
    /// so each is complete.
    fn present(
        &self,
        Answer { value, pictures, links }: Answer,
        with_links: bool,
    ) -> Result<CallToolResult> {
        let text = value.to_string();
        let size = 2 * text.len() + text.matches(['"', '\\']).count();
        let mut bytes_left = MAX_MESSAGE_BYTES.checked_sub(size).ok_or_else(|| {
 Code::LimitExceeded.because("the call has run, but its result would not fit in a message of 10 MiB; ask for less at once")
})?;
        let mut content = vec![ContentBlock::text(text)];
        for picture in pictures {
            let Some(left) = bytes_left.checked_sub(picture.base64.len()) else {
                content.push(ContentBlock::text(
                    "The other pictures do not fit here; see them with readSandboxFile.",
                ));
                break;
            };
            bytes_left = left;
            content.push(ContentBlock::image(picture.base64, picture.mime_type));
        }
        let link = |link: ResourceLink| {
            ContentBlock::resource_link(Resource::new(link.uri, link.name).with_size(link.size))
        };
        content.extend(links.into_iter().filter(|_| with_links).map(link));
        let mut result = CallToolResult::success(content);
        result.structured_content = (!self.plain).then_some(value);
        Ok(result)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

    use super::*;

    struct Panicking;

    impl Backend for Panicking {
        async fn call(
            &self,
            _: &'static ToolEntry,
            _: Object,
            _: CancellationToken,
        ) -> Result<Answer> {
            panic!("a bug in a tool");
        }
    }

    #[tokio::test]
    async fn a_panic_in_a_handler_gets_an_error_and_the_server_goes_on() {
        let (client, server) = tokio::io::duplex(1 << 16);
        let (input, output) = tokio::io::split(server);
        tokio::spawn(serve(Panicking, false, ByteBudget::default(), input, output));
        let mut client = BufReader::new(client);
        let meta = json!({
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {},
        });
        for id in 1..=2 {
            let params = json!({"name": "listSandboxes", "_meta": meta});
            let request =
                json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params});
            client.write_all(format!("{request}\n").as_bytes()).await.unwrap();
            let mut line = String::new();
            client.read_line(&mut line).await.unwrap();
            let reply: Value = serde_json::from_str(&line).unwrap();
            assert_eq!(
                (&reply["id"], &reply["result"]["isError"]),
                (&json!(id), &json!(true)),
                "{reply}"
            );
            assert!(
                reply["result"]["content"][0]["text"].as_str().unwrap().starts_with("internal: ")
            );
        }
    }
}
