//! Unpacks an OCI image layout into layers. Every blob is checked against its digest.

use std::fs;
use std::io::{self, Read};
use std::path::Path;

use oci_spec::image::{Arch, Descriptor, DigestAlgorithm, Os, Platform};
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::unpack::{Tarball, unpack};
use super::{Error, Image, ImageStore, Layer, Result, Room, config, layer_id};
use crate::layers::{MAX_LAYERS, MAX_TEXT_BYTES, View};

pub const MARKER: &str = "oci-layout";
const INDEX: &str = "index.json";
pub const MAX_NESTING: usize = 4;
/// The media types of a [`Document`].
pub const DOCUMENTS: &[&str] = &[
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];
const CONFIGURATIONS: &[&str] = &[
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    // As older versions of Docker wrote.
    "application/octet-stream",
];
/// `docker save` marks a signature or an attestation with this.
const SUBJECT: &str = "io.containerd.manifest.subject";

/// An index or a manifest, in OCI's form or Docker's.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Document {
    Index { manifests: Vec<Descriptor> },
    Manifest { config: Box<Descriptor>, layers: Vec<Descriptor> },
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).map_err(|_| invalid("has a manifest in an unknown format"))
    }
}

/// The entry of an image's index that is for this host.
pub fn choose(entries: &[Descriptor]) -> Result<&Descriptor> {
    suitable(entries).next().ok_or_else(foreign)
}

fn suitable(entries: &[Descriptor]) -> impl Iterator<Item = &Descriptor> {
    entries.iter().filter(|entry| {
        let is_ours =
            |it: &Platform| *it.os() == Os::Linux && *it.architecture() == Arch::default();
        DOCUMENTS.contains(&entry.media_type().as_ref())
            && entry.annotations().as_ref().is_none_or(|it| !it.contains_key(SUBJECT))
            && entry.platform().as_ref().is_none_or(is_ours)
    })
}

/// Unlike an image's index, a layout's may list images that have nothing to do with each other.
fn check_has_one_image(entries: &[Descriptor]) -> Result<()> {
    let variant = |it: &Descriptor| it.platform().as_ref().and_then(|it| it.variant().clone());
    let first = choose(entries)?;
    if suitable(entries).any(|it| it.digest() != first.digest() && variant(it) == variant(first)) {
        let several = "the layout holds several images; export just the one that you want";
        return Err(Error::Invalid(several.into()));
    }
    Ok(())
}

/// Refuses a manifest that is of something else, such as a Helm chart, or has too many layers.
pub fn check_manifest(config: &Descriptor, layers: &[Descriptor]) -> Result<()> {
    if !CONFIGURATIONS.contains(&config.media_type().as_ref()) {
        let kind = format!("{:.100}", config.media_type().as_ref());
        return Err(Error::Invalid(format!("that is no image, but a {kind:?}; name an image")));
    }
    if layers.len() >= MAX_LAYERS {
        return Err(super::too_many_layers());
    }
    if config.size() > MAX_TEXT_BYTES {
        return Err(too_long());
    }
    Ok(())
}

/// Where a blob lies in a layout.
pub fn path_of(blob: &Descriptor) -> Result<String> {
    match blob.digest().algorithm() {
        DigestAlgorithm::Sha256 => Ok(format!("blobs/sha256/{}", blob.digest().digest())),
        _ => Err(invalid("has a digest that is not SHA-256")),
    }
}

/// Makes `folder` a layout of the one image whose manifest this is.
pub fn write_index(folder: &Path, manifest: &Descriptor) -> io::Result<()> {
    fs::write(folder.join(MARKER), json!({"imageLayoutVersion": "1.0.0"}).to_string())?;
    fs::write(folder.join(INDEX), json!({"schemaVersion": 2, "manifests": [manifest]}).to_string())
}

/// The ids that these layers have in the store, lowest first.
pub fn layer_ids(layers: &[Descriptor]) -> Vec<String> {
    let next = |below: &mut Option<String>, layer: &Descriptor| {
        Some(below.insert(layer_id(below.as_deref(), layer.digest().digest())).clone())
    };
    layers.iter().scan(None, next).collect()
}

pub(super) fn is_in(folder: &View) -> bool {
    [MARKER, INDEX].iter().all(|name| folder.has_file(name))
}

/// Refuses an image that is packed in a way that we would take for a root with no programs.
pub(super) fn check_is_no_archive(root: &View) -> Result<()> {
    let dockers: serde_json::Value =
        serde_json::from_str(&root.read_text("manifest.json")).unwrap_or_default();
    if dockers[0]["Layers"].is_array() {
        return Err(Error::Invalid(
            "the tarball is in Docker's older format; use `podman save --format oci-archive`, \
             `docker save` of version 25 or later, or `docker export`"
                .into(),
        ));
    }
    match &root.root()?.map(|top| top.children()).transpose()?.unwrap_or_default()[..] {
        [only] if root.has_file(only.path.join(MARKER)) => Err(Error::Invalid(
            "the OCI layout lies in a folder of the tarball; unpack that, and import the folder"
                .into(),
        )),
        _ => Ok(()),
    }
}

impl ImageStore {
    /// The layout may lack the blobs of layers that `owner` can use already.
    pub fn add_layout(&self, layout: &View, owner: &str, mut room: Room) -> Result<Image> {
        let (config, blobs) = find_manifest(layout)?;
        check_manifest(&config, &blobs)?;
        let (config, ids) = (config::from_oci(&read(layout, &config)?)?, layer_ids(&blobs));
        let mut top: Option<Layer> = self.topmost_usable(&ids, owner)?;
        let stored = ids.iter().position(|id| top.as_ref().is_some_and(|it| it.id() == id));
        for (blob, id) in blobs.iter().zip(&ids).skip(stored.map_or(0, |index| index + 1)) {
            let mut draft = self.draft(top.as_ref(), room)?;
            check(blob, &unpack(open(layout, blob)?, Tarball::Layer, &mut draft)?)?;
            room.new_bytes -= draft.size;
            top = Some(self.install(draft, id)?);
        }
        self.configure(top.as_ref(), &config)
    }
}

fn find_manifest(layout: &View) -> Result<(Box<Descriptor>, Vec<Descriptor>)> {
    let mut document = serde_json::from_str(&layout.read_text(INDEX))
        .map_err(|_| invalid("has no readable index"))?;
    let mut digest = String::new();
    for _ in 0..MAX_NESTING {
        let Document::Index { manifests } = &document else { break };
        if digest.is_empty() {
            check_has_one_image(manifests)?;
        }
        let chosen = choose(manifests)?;
        digest = chosen.digest().digest().into();
        document = Document::parse(&read(layout, chosen)?)?;
    }
    match document {
        Document::Manifest { config, layers } if !digest.is_empty() => Ok((config, layers)),
        _ => Err(invalid(&format!("leads to no manifest within {MAX_NESTING} indexes"))),
    }
}

fn open(layout: &View, blob: &Descriptor) -> Result<impl Read + use<>> {
    layout.open(path_of(blob)?).map_err(|_| invalid(&format!("lacks the blob {}", blob.digest())))
}

fn read(layout: &View, blob: &Descriptor) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if open(layout, blob)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_TEXT_BYTES
    {
        return Err(too_long());
    }
    check(blob, &hex::encode(Sha256::digest(&bytes))).map(|()| bytes)
}

fn check(blob: &Descriptor, found: &str) -> Result<()> {
    if blob.digest().digest() == found {
        return Ok(());
    }
    Err(invalid(&format!("has a blob that does not match its digest {}", blob.digest())))
}

pub(super) fn too_long() -> Error {
    Error::TooLarge(format!(
        "the image has a manifest or configuration of over {} MiB; rebuild it with less in it",
        MAX_TEXT_BYTES >> 20
    ))
}

pub(super) fn invalid(fault: &str) -> Error {
    Error::Invalid(format!("the OCI image {fault}; build, export or pull it again"))
}

pub(super) fn foreign() -> Error {
    Error::Invalid(format!("the image is not for linux/{}; use one that is", Arch::default()))
}
