//! `cryobox image pull`: downloads the layers that the daemon lacks into an OCI layout, which the
//! daemon then imports like any other.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::registry::Access;
use crate::api::control::{ControlRequest, ImageInfo};
use crate::cli::client::Client;
use crate::cli::progress;
use crate::image::{self, layout};

pub async fn pull(
    client: &Client,
    reference: &str,
    access: &Access,
    name: String,
) -> Result<ImageInfo> {
    image::check_name(&name)?;
    let context = || format!("cannot pull {reference:?}");
    let repository = access.open(reference).with_context(context)?;
    let remote = repository.resolve().await.with_context(context)?;
    let (folder, _lock) = folder_for(remote.manifest.digest().digest()).await?;

    let request = ControlRequest::CountLayers(layout::layer_ids(&remote.layers));
    let stored = client.ask(&request, None).await?;
    let bar = progress::bar("downloading", Some(remote.bytes_to_download(stored)));
    let downloaded = repository.download(&remote, stored, &folder, &|bytes| bar.inc(bytes)).await;
    drop(bar);
    let imported = match downloaded {
        // The folder stays, for the next try.
        Err(failure) if failure.may_pass() => return Err(failure).with_context(context),
        Err(failure) => Err(failure).with_context(|| format!("{} into {folder:?}", context())),
        Ok(()) => super::import(client, name, &folder).await,
    };
    fs::remove_dir_all(folder)?;
    imported
}

/// The same for each pull of one image by one user, so that a broken download goes on. It is locked
/// while the file is open.
async fn folder_for(digest: &str) -> Result<(PathBuf, File)> {
    let uid = nix::unistd::geteuid().as_raw();
    let path = super::temporary_folder().join(format!("cryobox-pull-{uid}-{digest}"));
    let lock = move || {
        loop {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
            made.with_context(|| format!("cannot make {path:?}; set TMPDIR"))?;
            let Ok(before) = fs::symlink_metadata(&path) else { continue };
            let is_private = before.is_dir() && before.uid() == uid && before.mode() & 0o77 == 0;
            ensure!(is_private, "{path:?} is not yours alone; remove it, or set TMPDIR");
            let Ok(folder) = File::open(&path) else { continue };
            folder.lock()?;
            // Whoever had the lock may have removed it.
            let locked = folder.metadata()?;
            if locked.nlink() > 0 && locked.ino() == before.ino() {
                return Ok((path, folder));
            }
        }
    };
    tokio::task::spawn_blocking(lock).await?
}
