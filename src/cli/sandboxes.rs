//! `cryobox create`, `ls` and `kill`.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::client::Client;
use super::table::{HOST, expiry, span, table, text};
use super::{pair, print, variable, warn};
use crate::api::control::{Access, Share, Shares};

/// The fields are the tool's arguments.
#[derive(clap::Args, Serialize)]
pub struct Create {
    /// A name that works wherever the id does
    #[arg(long = "name", value_name = "NAME")]
    sandbox_name: Option<String>,
    /// If a live sandbox has that name, print its id instead
    #[arg(long)]
    reuse: bool,
    /// The image [default: the daemon's]
    #[arg(long)]
    image: Option<String>,
    /// The same as --image
    #[arg(value_name = "IMAGE", conflicts_with = "image")]
    #[serde(skip)]
    positional_image: Option<String>,
    /// Start as a copy of this snapshot
    #[arg(long, value_name = "SNAPSHOT")]
    from_snapshot: Option<String>,
    /// Make this many alike, all or none, and print an id on each line
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<usize>,
    /// Whom its calls act as [default: the image's USER, or root]
    #[arg(short, long)]
    user: Option<String>,
    /// The folder in which code starts [default: the image's WORKDIR]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Start the image's ENTRYPOINT and CMD as a job
    #[arg(long)]
    run_image_command: bool,
    /// CPU limit, in cores
    #[arg(long)]
    cpus: Option<f64>,
    /// Memory limit, in MiB or as 4g
    #[arg(short, long = "memory", value_name = "SIZE", value_parser = mebibytes)]
    memory_mb: Option<u64>,
    /// Disk limit, in MiB or as 20g
    #[arg(long = "disk", value_name = "SIZE", value_parser = mebibytes)]
    disk_mb: Option<u64>,
    /// Destroy it after this many seconds [default: never]
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    max_alive_time: Option<f64>,
    /// What it may reach
    #[arg(long, value_parser = ["public", "allowlist", "none"])]
    network: Option<String>,
    /// Reach only this host; may be repeated
    #[arg(long = "allow-host", value_name = "HOST")]
    allow_hosts: Option<Vec<String>>,
    /// Never reach this host; may be repeated
    #[arg(long = "deny-host", value_name = "HOST")]
    deny_hosts: Option<Vec<String>>,
    /// Set a variable, or pass on one of ours; may be repeated
    #[arg(short, long = "env", value_name = "NAME[=VALUE]", value_parser = variable)]
    #[serde(serialize_with = "as_map")]
    envs: Vec<(String, String)>,
    /// Mount a folder of the host. MODE is ro, or unprotected to let it change .git and the
    /// like; may be repeated
    #[arg(long = "mount", value_name = "HOST:GUEST[:MODE]", value_parser = mount)]
    mounts: Vec<String>,
    /// Attach a volume, which is made if need be; may be repeated
    #[arg(short, long = "volume", value_name = "NAME:GUEST[:ro]", value_parser = volume)]
    #[serde(serialize_with = "as_map")]
    volumes: Vec<(String, String)>,
    /// Let it use a secret; may be repeated
    #[arg(long = "secret", value_name = "NAME")]
    secrets: Vec<String>,
    /// Give it a label; may be repeated
    #[arg(short = 'l', long = "label", value_name = "KEY=VALUE", value_parser = pair)]
    #[serde(serialize_with = "as_map")]
    metadata: Vec<(String, String)>,
}

#[derive(clap::Args)]
pub struct List {
    /// Print JSON, with all that is known of each
    #[arg(long)]
    pub json: bool,
    /// Print only the ids
    #[arg(short, long, conflicts_with = "json")]
    pub quiet: bool,
    /// Only those with this label; may be repeated
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    pub label: Vec<(String, String)>,
}

pub async fn create(client: &Client, mut new: Create) -> Result<()> {
    new.image = new.image.or(new.positional_image.take());
    // As with Docker, a volume that is a path means a mount.
    for (guest, source) in new.volumes.extract_if(.., |(_, name)| name.starts_with(['/', '.', '~']))
    {
        let (host, mode) = source.split_at(source.rfind(':').unwrap_or(source.len()));
        new.mounts.push(mount(&format!("{host}:{guest}{mode}")).map_err(anyhow::Error::msg)?);
    }
    // The user has typed these paths.
    let all = Shares::new(vec![Share { folder: "/".into(), access: Access::Unprotected }], false);
    let sandbox = client.tool_sharing("createSandbox", json!(new), &all).await?;
    super::print_notes(&sandbox);
    let ids = sandbox["sandbox_ids"].as_array().cloned();
    let ids = ids.unwrap_or_else(|| vec![sandbox["sandbox_id"].clone()]);
    print(&ids.iter().map(|id| format!("{}\n", text(id))).collect::<String>())
}

pub async fn list(client: &Client, List { json, quiet, label }: List) -> Result<()> {
    let query = json!({"metadata": BTreeMap::from_iter(label)});
    let mut all = client.all_pages("listSandboxes", query, "sandboxes").await?;
    all.sort_by_key(|sandbox| std::cmp::Reverse(sandbox["created_at"].as_i64()));
    let heading = [
        "ID", "NAME", "STATE", "IMAGE", "MEMORY", "JOBS", "AGE", "EXPIRES", "CPU", "PORTS", HOST,
        "LABELS",
    ];
    print(&match (json, quiet) {
        (true, _) => format!("{:#}\n", json!(all)),
        (_, true) => all.iter().map(|sandbox| text(&sandbox["sandbox_id"]) + "\n").collect(),
        _ => table(heading, all.iter().map(row)),
    })
}

/// Goes on to the other sandboxes if one cannot be killed.
pub async fn kill(client: &Client, sandboxes: Vec<String>) -> Result<ExitCode> {
    let mut code = ExitCode::SUCCESS;
    for sandbox in sandboxes {
        match client.tool("killSandbox", json!({"sandbox_id": sandbox})).await {
            Ok(killed) => print(&(text(&killed["killed"][0]) + "\n"))?,
            Err(error) => {
                warn(&error.to_string());
                code = ExitCode::FAILURE;
            }
        }
    }
    Ok(code)
}

fn row(sandbox: &Value) -> [String; 12] {
    let ports = sandbox["ports"].as_array().into_iter().flatten();
    let labels = sandbox["metadata"].as_object().into_iter().flatten();
    let since = |field: &str| Timestamp::now().as_second() - sandbox[field].as_i64().unwrap_or(0);
    [
        text(&sandbox["sandbox_id"]),
        text(&sandbox["sandbox_name"]),
        text(&sandbox["state"]),
        text(&sandbox["image"]),
        format!("{}/{} MiB", sandbox["memory_used_mb"], sandbox["memory_mb"]),
        sandbox["jobs"].as_array().map_or(0, Vec::len).to_string(),
        span(since("created_at")),
        expiry(&sandbox["expires_at"]),
        format!("{:.1}s", sandbox["cpu_seconds"].as_f64().unwrap_or(0.0)),
        joined(ports.map(|port| format!("{}->{}", port["host_port"], port["port"]))),
        sandbox["host"].as_str().unwrap_or_default().into(),
        joined(labels.map(|(key, value)| format!("{key}={}", text(value)))),
    ]
}

/// `--json` has what does not fit.
fn joined(items: impl Iterator<Item = String>) -> String {
    const MAX_CHARS: usize = 60;
    match items.collect::<Vec<_>>().join(",") {
        all if all.is_empty() => "-".into(),
        all if all.chars().count() > MAX_CHARS => format!("{all:.MAX_CHARS$}…"),
        all => all,
    }
}

fn as_map<S: serde::Serializer>(pairs: &[(String, String)], to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(pairs.iter().cloned())
}

/// Makes the host's path absolute.
fn mount(text: &str) -> Result<String, &'static str> {
    let (host, guest) = text.rsplit_once(":/").ok_or("write HOST_FOLDER:/PATH, such as .:/work")?;
    let in_home = host.strip_prefix("~/").or((host == "~").then_some(""));
    let host =
        in_home.and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or(host.into());
    let host = std::path::absolute(host).map_err(|_| "the host's folder is missing")?;
    Ok(format!("{}:/{guest}", host.display()))
}

/// Gives the path, and the name with any mode.
fn volume(text: &str) -> Result<(String, String), &'static str> {
    let (name, rest) = text.rsplit_once(":/").ok_or("write NAME:/PATH, such as cache:/data")?;
    let (path, mode) = rest.split_at(rest.rfind(':').unwrap_or(rest.len()));
    Ok((format!("/{path}"), format!("{name}{mode}")))
}

pub fn mebibytes(text: &str) -> Result<u64, &'static str> {
    let text = text.to_lowercase();
    let text = text.trim_end_matches('b').trim_end_matches('i');
    let (number, unit) =
        text.strip_suffix('g').map_or((text.trim_end_matches('m'), 1.0), |it| (it, 1024.0));
    let size = number.trim().parse::<f64>().ok().filter(|&number| number > 0.0);
    size.map(|size| (size * unit).ceil() as u64).ok_or("write a size such as 512m or 4g")
}
