//! `cryobox host`: the hosts of a cluster.

use anyhow::{Result, ensure};

use super::client::Client;
use super::table::{table, text};
use super::{print, warn};
use crate::api::control::{ControlRequest, DrainReport, HostInfo, HostState};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the cluster's hosts
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Print only the names
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Move a host's sandboxes away with their memory. It takes no new ones until it restarts
    Drain {
        /// Its name or id [default: this host]
        host: Option<String>,
    },
}

pub async fn run(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Ls { json, quiet } => {
            let hosts: Vec<HostInfo> = client.ask(&ControlRequest::ListHosts, None).await?;
            let heading = [
                "NAME",
                "STATE",
                "ADDRESS",
                "SANDBOXES",
                "AWAKE",
                "CPUS",
                "FREE MEMORY",
                "FREE DISK",
                "VERSION",
            ];
            print(&match (json, quiet) {
                (true, _) => format!("{:#}\n", serde_json::json!(hosts)),
                (_, true) => hosts.iter().map(|host| format!("{}\n", host.name)).collect(),
                _ => table(heading, hosts.into_iter().map(row)),
            })
        }
        Command::Drain { host } => {
            let DrainReport { moved, pinned, failures } =
                client.ask(&ControlRequest::DrainHost(host), None).await?;
            print(&format!("moved {moved} sandbox{}\n", if moved == 1 { "" } else { "es" }))?;
            for id in pinned {
                warn(&format!("{id} has a mount or a volume, and stays with the host"));
            }
            failures.iter().for_each(|(id, cause)| warn(&format!("{id} has not moved: {cause}")));
            ensure!(failures.is_empty(), "the host is not empty; mend that, and drain it again");
            Ok(())
        }
    }
}

fn row(host: HostInfo) -> [String; 9] {
    let is_live = matches!(host.state, HostState::Ready | HostState::Draining);
    let size =
        |mb: u64| if is_live { format!("{:.1} GiB", mb as f64 / 1024.0) } else { "-".into() };
    [
        format!("{}{}", host.name, if host.is_current { " *" } else { "" }),
        text(&serde_json::json!(host.state)),
        host.address,
        host.sandboxes.to_string(),
        host.awake.to_string(),
        host.cpus.to_string(),
        size(host.free_memory_mb),
        size(host.free_disk_mb),
        host.version,
    ]
}
