//! `cryobox image build`: sends a Dockerfile and its folder to the daemon, and pulls the images
//! that it starts from.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::registry::Access;
use super::{context, pull};
use crate::api::control::{Build, BuildReport, ControlRequest, Event, ImageInfo};
use crate::cli::client::{self, Client};
use crate::cli::sandboxes::mebibytes;
use crate::cli::{variable, warn};
use crate::image;
use crate::util::text_file;

const STDIN: &str = "-";

#[derive(clap::Args)]
pub struct Arguments {
    /// What to call the image
    #[arg(short, long = "tag", value_name = "NAME")]
    tag: String,
    /// The Dockerfile, or - for stdin [default: DIR/Dockerfile]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// The folder that COPY takes files from, or - for none and a Dockerfile on stdin
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Give an ARG a value, or that of one of our variables; may be repeated
    #[arg(long = "build-arg", value_name = "NAME[=VALUE]", value_parser = variable)]
    args: Vec<(String, String)>,
    /// Build this stage, rather than the last
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Take every step again
    #[arg(long)]
    no_cache: bool,
    /// If a RUN fails, make a sandbox of its files to look into
    #[arg(long)]
    keep_failed: bool,
    /// What each RUN may reach
    #[arg(long, value_parser = ["public", "allowlist", "none"])]
    network: Option<String>,
    /// CPU limit for each RUN, in cores [default: the host's]
    #[arg(long)]
    cpus: Option<f64>,
    /// Memory limit for each RUN, in MiB or as 4g [default: 8g, or what the host has]
    #[arg(short, long = "memory", value_name = "SIZE", value_parser = mebibytes)]
    memory_mb: Option<u64>,
    /// Disk limit for each RUN, in MiB or as 20g
    #[arg(long = "disk", value_name = "SIZE", value_parser = mebibytes)]
    disk_mb: Option<u64>,
}

pub async fn build(client: &Client, arguments: Arguments) -> Result<ImageInfo> {
    let Arguments { tag: name, file, folder, target, no_cache, keep_failed, .. } = arguments;
    image::check_name(&name)?;
    let folder = Some(folder).filter(|folder| folder != STDIN);
    let file = file.or(folder.as_deref().map(default_file)).unwrap_or(STDIN.into());
    let dockerfile =
        text_file::read(if file == Path::new(STDIN) { Path::new("/dev/stdin") } else { &file });
    let build = Build {
        dockerfile: dockerfile.with_context(|| format!("cannot read the Dockerfile {file:?}"))?,
        args: arguments.args.into_iter().collect(),
        target,
        no_cache,
        keep_failed,
        network: serde_json::from_value(arguments.network.into())?,
        cpus: arguments.cpus,
        memory_mb: arguments.memory_mb,
        disk_mb: arguments.disk_mb,
    };
    let pack = move || match folder {
        Some(folder) => context::pack(Some((&folder, &context::ignored(&folder, &file)?))),
        None => context::pack(None),
    };
    let context = tokio::task::spawn_blocking(pack).await??;

    let request = ControlRequest::BuildImage { name, build };
    let mut report = attempt(client, &request, &context).await?;
    if let BuildReport::Needs(references) = report {
        for reference in references {
            warn(&format!("pulling {reference}"));
            pull::pull(client, &reference, &Access::default(), reference.clone()).await?;
        }
        report = attempt(client, &request, &context).await?;
    }
    match report {
        BuildReport::Built(image) => Ok(image),
        BuildReport::Needs(_) => bail!("a base image was just removed; try again"),
        BuildReport::Failed { cause, sandbox: None } => bail!("{cause}"),
        BuildReport::Failed { cause, sandbox: Some(id) } => {
            bail!("{cause}, or look into its files with `cryobox shell {id}`")
        }
    }
}

fn default_file(folder: &Path) -> PathBuf {
    let files = ["Dockerfile", "dockerfile", "Containerfile"].map(|name| folder.join(name));
    files.iter().find(|file| file.exists()).unwrap_or(&files[0]).clone()
}

async fn attempt(client: &Client, request: &ControlRequest, context: &File) -> Result<BuildReport> {
    let connection = client.send(request, Some(context)).await?;
    loop {
        let event = client::next(&connection).await?;
        match event.message {
            Event::Stderr => drop(std::io::stderr().write_all(&event.body)),
            other => return Ok(client::result(other)?),
        }
    }
}
