//! `cryobox snapshot`: saved states of sandboxes, to go back to or to copy.

use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::client::Client;
use super::table::{expiry, span, table, text};
use super::{print, print_notes, warn};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Save a sandbox's files, variables and processes, and print the snapshot's id
    Create {
        /// The sandbox's id or name
        sandbox: String,
        /// A name that works wherever the id does
        name: Option<String>,
        /// If a snapshot has that name, delete that one
        #[arg(long, requires = "name")]
        replace: bool,
        /// Delete it after this many seconds [default: never]
        #[arg(long, value_name = "SECONDS")]
        max_alive_time: Option<f64>,
    },
    /// List your snapshots
    #[command(alias = "list")]
    Ls {
        /// Only those of this sandbox
        sandbox: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Print only the ids
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Roll a sandbox back to a snapshot, losing all that has changed since
    Restore {
        /// The sandbox's id or name
        sandbox: String,
        /// The snapshot's id or name
        snapshot: String,
    },
    /// Delete snapshots. Their copies are not harmed
    Rm {
        /// Their ids or names
        #[arg(required = true, value_name = "SNAPSHOT")]
        snapshots: Vec<String>,
    },
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    let answer = async |tool: &str, arguments: Value, field: &str| {
        let result = client.tool(tool, arguments).await?;
        print_notes(&result);
        print(&(text(&result[field]) + "\n"))
    };
    let mut code = ExitCode::SUCCESS;
    match command {
        Command::Create { sandbox, name, replace, max_alive_time } => {
            let arguments = json!({
                "sandbox_id": sandbox, "name": name, "replace": replace,
                "max_alive_time": max_alive_time,
            });
            answer("createSnapshot", arguments, "snapshot_id").await?
        }
        Command::Ls { sandbox, json, quiet } => {
            let all = list(client, sandbox).await?;
            let heading = ["ID", "NAME", "SANDBOX", "IMAGE", "SIZE", "AGE", "EXPIRES"];
            print(&match (json, quiet) {
                (true, _) => format!("{:#}\n", json!(all)),
                (_, true) => all.iter().map(|it| text(&it["snapshot_id"]) + "\n").collect(),
                _ => table(heading, all.iter().map(row)),
            })?
        }
        Command::Restore { sandbox, snapshot } => {
            let arguments = json!({"sandbox_id": sandbox, "snapshot_id": snapshot});
            answer("restoreSnapshot", arguments, "sandbox_id").await?
        }
        Command::Rm { snapshots } => {
            for snapshot in snapshots {
                let arguments = json!({"snapshot_id": snapshot});
                if let Err(error) = answer("deleteSnapshot", arguments, "deleted").await {
                    warn(&error.to_string());
                    code = ExitCode::FAILURE;
                }
            }
        }
    }
    Ok(code)
}

/// The newest first. A sandbox that has ended is known only by its id.
async fn list(client: &Client, sandbox: Option<String>) -> Result<Vec<Value>> {
    let mut all = client.all_pages("listSnapshots", json!({}), "snapshots").await?;
    if let Some(sandbox) = sandbox {
        let query = json!({"sandbox_id": sandbox});
        let named = client.all_pages("listSandboxes", query, "sandboxes").await?;
        let is_named =
            |id: &Value| *id == sandbox || named.iter().any(|it| it["sandbox_id"] == *id);
        all.retain(|snapshot| is_named(&snapshot["sandbox_id"]));
        anyhow::ensure!(
            !named.is_empty() || !all.is_empty(),
            "you have no sandbox with the id or name {sandbox:?}; see `cryobox ls`"
        );
    }
    all.sort_by_key(|snapshot| std::cmp::Reverse(snapshot["created_at"].as_i64()));
    Ok(all)
}

fn row(snapshot: &Value) -> [String; 7] {
    [
        text(&snapshot["snapshot_id"]),
        text(&snapshot["name"]),
        text(&snapshot["sandbox_id"]),
        text(&snapshot["image"]),
        format!("{} MiB", snapshot["size"].as_u64().unwrap_or(0).div_ceil(1 << 20)),
        span(Timestamp::now().as_second() - snapshot["created_at"].as_i64().unwrap_or(0)),
        expiry(&snapshot["expires_at"]),
    ]
}
