//! `cryobox image`: lists, pulls, imports and removes images.

use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;

use super::client::Client;
use super::table::table;
use super::{print, progress, pull};
use crate::api::control::ControlRequest;
use crate::api::control::ImageInfo;
use crate::image::{self, layout};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the images
    #[command(alias = "list")]
    Ls {
        /// Print JSON, with each image's full digest
        #[arg(long)]
        json: bool,
    },
    /// Get an image from an OCI registry, replacing any image of that name
    Pull {
        #[command(flatten)]
        source: pull::Source,
        /// What to call it [default: REF]
        #[arg(long)]
        name: Option<String>,
    },
    /// Unpack a root file system or an OCI layout, replacing any image of that name
    Import {
        name: String,
        /// A tar, tar.gz or tar.zst file, - for stdin, or the folder of an OCI layout
        tarball: PathBuf,
    },
    /// Remove an image. Sandboxes that use it keep it until they end
    Rm { name: String },
}

pub async fn run(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Ls { json } => {
            let images: Vec<ImageInfo> = client.ask(&ControlRequest::ListImages, None).await?;
            if json { print(&format!("{:#}\n", serde_json::json!(images))) } else { show(images) }
        }
        Command::Pull { source, name } => {
            let name = name.unwrap_or(source.reference.clone());
            image::check_name(&name)?;
            client.ask::<()>(&ControlRequest::CheckAdmin, None).await?;
            // /tmp is often in memory.
            let parent = std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into());
            let folder = super::private_folder(parent)?;
            let pulled = async {
                let pulled = pull::pull(&source, folder.path()).await;
                pulled.with_context(|| format!("cannot pull {:?}", source.reference))?;
                import(client, name, folder.path()).await
            };
            super::until_interrupted(pulled).await
        }
        Command::Import { name, tarball } => import(client, name, &tarball).await,
        Command::Rm { name } => Ok(client.ask(&ControlRequest::RemoveImage { name }, None).await?),
    }
}

async fn import(client: &Client, name: String, source: &Path) -> Result<()> {
    let (file, packing) = if source.is_dir() {
        ensure!(
            source.join(layout::MARKER).exists(),
            "{source:?} is a folder, and not an OCI layout; pack it with `tar -C FOLDER -cf FILE .` first"
        );
        let ((reader, writer), folder) = (std::io::pipe()?, source.to_owned());
        let pack = move || {
            let mut tar = tar::Builder::new(writer);
            tar.append_dir_all("", folder).and_then(|()| tar.finish())
        };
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
    show(vec![imported?])
}

fn show(images: Vec<ImageInfo>) -> Result<()> {
    let row = |ImageInfo { name, digest, size, languages }| {
        let languages: Vec<String> = languages.iter().map(ToString::to_string).collect();
        [name, format!("{digest:.12}"), HumanBytes(size).to_string(), languages.join(", ")]
    };
    print(&table(["NAME", "DIGEST", "SIZE", "LANGUAGES"], images.into_iter().map(row)))
}
