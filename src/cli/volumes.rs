//! `cryobox volume`: folders that outlive sandboxes.

use anyhow::Result;
use jiff::Timestamp;

use super::client::Client;
use super::print;
use super::sandboxes::mebibytes;
use super::table::{HOST, span, table};
use crate::api::control::{ControlRequest, VolumeInfo};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a volume, or change its size. A sandbox that names one makes it too
    Create {
        name: String,
        /// Its limit, in MiB or as 20g [default: 10g]
        #[arg(long = "size", value_name = "SIZE", value_parser = mebibytes)]
        size_mb: Option<u64>,
    },
    /// List your volumes
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Print only the names
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Destroy volumes that no sandbox or snapshot has, with their files
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

pub async fn run(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Create { name, size_mb } => {
            let request = ControlRequest::CreateVolume { name, size_mb };
            print(&format!("{}\n", client.ask::<VolumeInfo>(&request, None).await?.name))
        }
        Command::Ls { json, quiet } => {
            let volumes: Vec<VolumeInfo> = client.ask(&ControlRequest::ListVolumes, None).await?;
            print(&match (json, quiet) {
                (true, _) => format!("{:#}\n", serde_json::json!(volumes)),
                (_, true) => volumes.iter().map(|volume| format!("{}\n", volume.name)).collect(),
                _ => {
                    table(["NAME", "USED", "SANDBOXES", "AGE", HOST], volumes.into_iter().map(row))
                }
            })
        }
        Command::Rm { names } => {
            for name in names {
                client
                    .ask::<()>(&ControlRequest::RemoveVolume { name: name.clone() }, None)
                    .await?;
                print(&format!("{name}\n"))?;
            }
            Ok(())
        }
    }
}

fn row(volume: VolumeInfo) -> [String; 5] {
    let limit = if volume.is_limited { format!("/{}", volume.size_mb) } else { String::new() };
    [
        volume.name,
        format!("{}{limit} MiB", volume.used_mb),
        volume.sandboxes.len().to_string(),
        span(Timestamp::now().as_second() - volume.created_at.as_second()),
        volume.host.unwrap_or_default(),
    ]
}
