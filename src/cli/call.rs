//! `cryobox call`: any tool, from a shell.

use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;

use super::client::Client;
use crate::api::control::Shares;
use crate::api::mcp::tools;

pub async fn call(client: &Client, tool: &str, json: String, shares: Shares) -> Result<()> {
    tools::find(tool)?;
    let json = if json == "-" {
        std::io::read_to_string(std::io::stdin()).context("cannot read stdin")?
    } else {
        json
    };
    let arguments = serde_json::from_str(json.trim_start_matches('\u{feff}'))
        .context(r#"the arguments must be one JSON object, such as '{"code": "1+1"}'"#)?;

    let cancel = CancellationToken::new();
    let on_interrupt = cancel.clone();
    tokio::spawn(async move { tokio::signal::ctrl_c().await.map(|()| on_interrupt.cancel()) });
    let answer = client.call(tool, arguments, &shares, &cancel).await?;
    super::print(&format!("{:#}\n", answer.value))
}
