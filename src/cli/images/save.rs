//! `cryobox image save` and `push`. Both first make an OCI layout of the daemon's layers.

use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use oci_spec::image::{ANNOTATION_REF_NAME, Descriptor, MediaType};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempDir};
use tokio::task::spawn_blocking;

use super::registry::Access;
use crate::api::control::{ControlRequest, Event};
use crate::cli::client::{self, Client};
use crate::cli::{print, private_folder, progress};
use crate::image::{config, layout, registry};
use crate::wire::ImageConfig;

struct Layout {
    folder: TempDir,
    manifest: Descriptor,
    config: Descriptor,
    layers: Vec<Descriptor>,
}

/// Without a file, this writes to stdout.
pub async fn save(client: &Client, name: &str, file: Option<PathBuf>) -> Result<()> {
    let cannot = || format!("cannot write to {:?}", file.clone().unwrap_or("stdout".into()));
    ensure!(
        file.is_some() || !io::stdout().is_terminal(),
        "stdout is a terminal; name a file with -o, or redirect it"
    );
    // A device or a pipe is written to, and a file is replaced once it is whole.
    let replaced = file.as_ref().filter(|path| path.is_file() || !path.exists());
    let partial =
        replaced.map(|path| NamedTempFile::with_prefix_in(".cryobox-", path.with_file_name(".")));
    let partial = partial.transpose().with_context(cannot)?;
    let output: Box<dyn Write + Send> = match (&partial, &file) {
        (Some(partial), _) => Box::new(partial.reopen()?),
        (None, Some(path)) => {
            Box::new(File::options().write(true).open(path).with_context(cannot)?)
        }
        (None, None) => Box::new(io::stdout()),
    };
    let layout = Layout::of(client, name).await?;
    layout.name(name)?;
    let folder = layout.folder.path().to_owned();
    spawn_blocking(move || super::pack_folder(&folder, output)).await?.with_context(cannot)?;
    if let Some((partial, path)) = partial.zip(replaced) {
        partial.as_file().sync_all()?;
        partial.persist(path).with_context(cannot)?;
    }
    Ok(())
}

pub async fn push(client: &Client, name: &str, reference: &str, access: &Access) -> Result<()> {
    let context = || format!("cannot push to {reference:?}");
    let repository = access.open(reference).with_context(context)?;
    let Layout { folder, manifest, layers, .. } = Layout::of(client, name).await?;
    let bar = progress::bar("uploading", Some(layers.iter().map(Descriptor::size).sum()));
    repository
        .push(folder.path(), &manifest, |bytes| bar.inc(bytes))
        .await
        .with_context(context)?;
    drop(bar);
    print(&format!("{}\n", manifest.digest()))
}

impl Layout {
    async fn of(client: &Client, name: &str) -> Result<Self> {
        let folder = private_folder(super::temporary_folder())?;
        fs::create_dir_all(folder.path().join("blobs/sha256"))?;
        let connection =
            client.send(&ControlRequest::SaveImage { name: name.into() }, None).await?;
        let (mut layers, mut diff_ids, bar) =
            (Vec::new(), Vec::new(), progress::bar("packing", None));
        let config: ImageConfig = loop {
            let event = client::next(&connection).await?;
            let (Event::Archive, Some(tarball)) = (&event.message, event.file) else {
                break client::result(event.message)?;
            };
            let (path, tarball) = (folder.path().to_owned(), bar.wrap_read(tarball));
            let added = spawn_blocking(move || add_layer(&path, tarball)).await?;
            let (layer, diff_id) =
                added.context("cannot pack a layer; free some space, or set TMPDIR")?;
            layers.push(layer);
            diff_ids.push(diff_id);
        };
        let config =
            add_json(folder.path(), MediaType::ImageConfig, &config::to_oci(&config, &diff_ids))?;
        let kind = MediaType::ImageManifest;
        let manifest =
            json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": layers});
        let manifest = add_json(folder.path(), kind, &manifest)?;
        Ok(Self { folder, manifest, config, layers })
    }

    /// Writes the index that OCI's tools read, and the one that `docker load` does.
    fn name(&self, name: &str) -> Result<()> {
        let reference = registry::parse(name).ok().filter(|it| it.digest().is_none());
        let tag = reference.as_ref().and_then(|it| it.tag()).unwrap_or("latest");
        let mut manifest = self.manifest.clone();
        manifest.set_annotations(Some([(ANNOTATION_REF_NAME.into(), tag.into())].into()));
        layout::write_index(self.folder.path(), &manifest)?;

        let layers = self.layers.iter().map(layout::path_of).collect::<Result<Vec<_>, _>>()?;
        let tags: Vec<_> = reference.iter().map(|it| it.whole()).collect();
        let entry =
            json!({"Config": layout::path_of(&self.config)?, "RepoTags": tags, "Layers": layers});
        Ok(fs::write(self.folder.path().join("manifest.json"), json!([entry]).to_string())?)
    }
}

/// Returns the digest of the plain tarball too.
fn add_layer(folder: &Path, mut tarball: impl Read) -> Result<(Descriptor, String)> {
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 256 << 10]);
    let blob = NamedTempFile::new_in(folder)?;
    let mut output = GzEncoder::new(BufWriter::new(blob.as_file()), Compression::new(3));
    while let count @ 1.. = tarball.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
        output.write_all(&buffer[..count])?;
    }
    output.finish()?.flush()?;
    let diff_id = format!("sha256:{}", hex::encode(hasher.finalize()));
    Ok((add(folder, MediaType::ImageLayerGzip, blob)?, diff_id))
}

fn add_json(folder: &Path, kind: MediaType, value: &Value) -> Result<Descriptor> {
    let mut blob = NamedTempFile::new_in(folder)?;
    blob.write_all(value.to_string().as_bytes())?;
    add(folder, kind, blob)
}

fn add(folder: &Path, kind: MediaType, blob: NamedTempFile) -> Result<Descriptor> {
    let digest: oci_spec::image::Digest = registry::digest_of(blob.reopen()?)?.parse()?;
    let descriptor = Descriptor::new(kind, blob.as_file().metadata()?.len(), digest);
    blob.persist(folder.join(layout::path_of(&descriptor)?))?;
    Ok(descriptor)
}
