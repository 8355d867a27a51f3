//! MCP on the daemon's unix socket.

use std::sync::Arc;

use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;

use super::server::{self, Backend};
use super::tools::{Answer, Object, ToolClient, ToolEntry};
use crate::service::{Owner, Result, Service, Shares};
use crate::util::quota::ByteBudget;

pub async fn serve(stream: UnixStream, budget: ByteBudget, service: Arc<Service>, owner: Owner) {
    let (input, output) = stream.into_split();
    server::serve(SocketClient { service, owner }, false, budget, input, output).await
}

struct SocketClient {
    service: Arc<Service>,
    owner: Owner,
}

impl Backend for SocketClient {
    async fn call(
        &self,
        tool: &'static ToolEntry,
        arguments: Object,
        cancel: CancellationToken,
    ) -> Result<Answer> {
        let Self { service, owner } = self;
        let client =
            ToolClient { service, owner, bearer: None, files: &Shares::default(), base_url: None };
        tool.call(arguments, &client, cancel).await
    }
}
