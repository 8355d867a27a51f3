//! `cryobox image` and its commands.

mod build;
mod context;
mod pull;
mod registry;
mod save;

use std::fs::File;
use std::io::{BufWriter, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use walkdir::WalkDir;

use super::client::Client;
use super::table::table;
use super::{print, progress, temporary_folder, until_interrupted};
use crate::api::control::{ControlRequest, ImageInfo};
use crate::image::layout;
use registry::Access;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the images
    #[command(alias = "list")]
    Ls {
        /// Print JSON, with each image's full digest
        #[arg(long)]
        json: bool,
    },
    /// Build a Dockerfile, replacing any image of that name
    Build(Box<build::Arguments>),
    /// Make an image of a sandbox's files, replacing any image of that name
    Commit { sandbox: String, name: String },
    /// Get an image from an OCI registry, replacing any image of that name
    Pull {
        /// The image, such as alpine:3 or registry.example.com/team/tools:1
        #[arg(value_name = "REF")]
        reference: String,
        #[command(flatten)]
        access: Access,
        /// What to call it [default: REF]
        #[arg(long)]
        name: Option<String>,
    },
    /// Unpack a root file system or an OCI layout, replacing any image of that name
    Import {
        name: String,
        /// A tarball, which may be compressed, - for stdin, or the folder of an OCI layout
        tarball: PathBuf,
    },
    /// Send an image to an OCI registry, and print its digest there
    Push {
        name: String,
        /// Where to, such as registry.example.com/team/tools:1 [default: NAME]
        #[arg(value_name = "REF")]
        reference: Option<String>,
        #[command(flatten)]
        access: Access,
    },
    /// Write an image as a tarball of an OCI layout
    Save {
        name: String,
        /// Write to this file, rather than to stdout
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Remove an image. Sandboxes that use it keep it until they end
    Rm { name: String },
    /// Empty your build cache
    Prune,
}

pub async fn run(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Ls { json } => {
            let images: Vec<ImageInfo> = client.ask(&ControlRequest::ListImages, None).await?;
            if json { print(&format!("{:#}\n", serde_json::json!(images))) } else { show(images) }
        }
        Command::Build(arguments) => {
            show(vec![until_interrupted(build::build(client, *arguments)).await?])
        }
        Command::Commit { sandbox, name } => {
            show(vec![client.ask(&ControlRequest::CommitImage { sandbox, name }, None).await?])
        }
        Command::Pull { reference, access, name } => {
            let name = name.unwrap_or(reference.clone());
            show(vec![until_interrupted(pull::pull(client, &reference, &access, name)).await?])
        }
        Command::Import { name, tarball } => show(vec![import(client, name, &tarball).await?]),
        Command::Push { name, reference, access } => {
            let reference = reference.as_ref().unwrap_or(&name);
            until_interrupted(save::push(client, &name, reference, &access)).await
        }
        Command::Save { name, output } => {
            until_interrupted(save::save(client, &name, output)).await
        }
        Command::Prune => Ok(client.ask(&ControlRequest::PruneBuildCache, None).await?),
        Command::Rm { name } => Ok(client.ask(&ControlRequest::RemoveImage { name }, None).await?),
    }
}

async fn import(client: &Client, name: String, source: &Path) -> Result<ImageInfo> {
    let (file, packing) = if source.is_dir() {
        ensure!(
            source.join(layout::MARKER).exists(),
            "{source:?} is a folder, and not an OCI layout; pack it with `tar -C FOLDER -cf FILE .` first"
        );
        let ((reader, writer), folder) = (std::io::pipe()?, source.to_owned());
        let pack = move || pack_folder(&folder, writer);
        (OwnedFd::from(reader).into(), Some(tokio::task::spawn_blocking(pack)))
    } else if source == Path::new("-") {
        ensure!(
            !std::io::stdin().is_terminal(),
            "stdin is a terminal; pipe a tarball in, or name a file"
        );
        (std::io::stdin().as_fd().try_clone_to_owned()?.into(), None)
    } else {
        (File::open(source).with_context(|| format!("cannot open {source:?}"))?, None)
    };
    let request = ControlRequest::ImportImage { name };
    let imported = progress::following("unpacking", &file, client.ask(&request, Some(&file))).await;
    drop(file);
    if let Some(packing) = packing
        && let Err(error) = packing.await?
        && error.kind() != std::io::ErrorKind::BrokenPipe
    {
        return Err(error).with_context(|| format!("cannot read {source:?}"));
    }
    Ok(imported?)
}

fn pack_folder(folder: &Path, output: impl Write) -> std::io::Result<()> {
    let mut tar = tar::Builder::new(BufWriter::with_capacity(256 << 10, output));
    tar.sparse(false);
    tar.mode(tar::HeaderMode::Deterministic);
    for entry in WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name() {
        let path = entry?.into_path();
        tar.append_path_with_name(&path, path.strip_prefix(folder).unwrap_or(&path))?;
    }
    tar.into_inner()?.flush()
}

fn show(images: Vec<ImageInfo>) -> Result<()> {
    let row = |ImageInfo { name, digest, size, languages, shared }| {
        let languages: Vec<String> = languages.iter().map(ToString::to_string).collect();
        let (size, users) = (HumanBytes(size).to_string(), if shared { "everyone" } else { "you" });
        [name, format!("{digest:.12}"), size, users.into(), languages.join(", ")]
    };
    print(&table(["NAME", "DIGEST", "SIZE", "FOR", "LANGUAGES"], images.into_iter().map(row)))
}
