//! `cryobox token`: manages the tokens that HTTP callers present.

use anyhow::Result;

use super::client::Client;
use super::table::table;
use super::{print, warn};
use crate::api::control::ControlRequest;
use crate::api::control::TokenInfo;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token, and print it. It cannot be shown again
    Create {
        /// The owner of what the token makes [default: a new name]
        name: Option<String>,
        /// Take the place of the token of this name, and keep its sandboxes
        #[arg(long)]
        replace: bool,
    },
    /// List the tokens
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Revoke a token, and the URLs of its downloads
    Rm {
        name: String,
        /// Also destroy its sandboxes, snapshots, volumes, secrets and downloads, which otherwise stay
        #[arg(long)]
        kill: bool,
    },
}

pub async fn run(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Create { name, replace } => {
            let name = name.unwrap_or_else(|| format!("token-{:08x}", rand::random::<u32>()));
            let token: TokenInfo =
                client.ask(&ControlRequest::CreateToken { name, replace }, None).await?;
            warn(&format!("made the token {}", token.name));
            describe_owned(&token, "belong to it from before");
            print(&format!("{}\n", token.secret.unwrap_or_default()))
        }
        Command::Ls { json } => {
            let tokens: Vec<TokenInfo> = client.ask(&ControlRequest::ListTokens, None).await?;
            if json {
                return print(&format!("{:#}\n", serde_json::json!(tokens)));
            }
            let row = |it: TokenInfo| {
                [it.name, format!("{:.0}", it.created_at), it.sandboxes.to_string()]
            };
            print(&table(["NAME", "CREATED", "SANDBOXES"], tokens.into_iter().map(row)))
        }
        Command::Rm { name, kill } => {
            let token: TokenInfo =
                client.ask(&ControlRequest::RemoveToken { name, kill }, None).await?;
            describe_owned(
                &token,
                "stay, for a new token of that name or `cryobox prune --all-owners`",
            );
            Ok(())
        }
    }
}

fn describe_owned(TokenInfo { sandboxes, snapshots, .. }: &TokenInfo, fate: &str) {
    if sandboxes + snapshots > 0 {
        warn(&format!("{sandboxes} sandboxes and {snapshots} snapshots {fate}"));
    }
}
