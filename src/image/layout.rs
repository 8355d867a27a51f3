//! Unpacks an OCI image layout into a root file system. Every blob is checked against its digest.

use std::io::Read;
use std::path::Path;

use oci_client::manifest as media;
use oci_spec::image::{Arch, Descriptor, DigestAlgorithm, Os, Platform};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::root::{MAX_JSON_BYTES, Root};
use super::unpack::{Unpacked, unpack_layer};
use super::{Error, Result};
use crate::wire::ImageConfig;

pub const MARKER: &str = "oci-layout";
pub const INDEX: &str = "index.json";
pub const MAX_NESTING: usize = 4;
const MAX_LAYERS: usize = 1000;
/// The media types of a [`Document`].
pub const DOCUMENTS: &[&str] = &[
    media::OCI_IMAGE_INDEX_MEDIA_TYPE,
    media::OCI_IMAGE_MEDIA_TYPE,
    media::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    media::IMAGE_MANIFEST_MEDIA_TYPE,
];
const CONFIGURATIONS: &[&str] = &[
    media::IMAGE_CONFIG_MEDIA_TYPE,
    media::IMAGE_DOCKER_CONFIG_MEDIA_TYPE,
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

#[derive(Deserialize)]
struct OciConfiguration {
    os: Option<Os>,
    architecture: Option<Arch>,
    config: Option<oci_spec::image::Config>,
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
    if layers.len() > MAX_LAYERS {
        return Err(Error::TooLarge(format!("the image has over {MAX_LAYERS} layers; squash it")));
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

pub(super) fn is_in(folder: &Root) -> bool {
    [MARKER, INDEX].iter().all(|name| folder.has_file(Path::new(name)))
}

/// Refuses an image that is packed in a way that we would take for a root with no programs.
pub(super) fn check_is_no_archive(root: &Root) -> Result<()> {
    let dockers = root.read_json::<serde_json::Value>("manifest.json").unwrap_or_default();
    if dockers[0]["Layers"].is_array() {
        return Err(Error::Invalid(
            "the tarball is in Docker's older format; use `podman save --format oci-archive`, \
             `docker save` of version 25 or later, or `docker export`"
                .into(),
        ));
    }
    match &root.list(Path::new("/"))?[..] {
        [only] if root.has_file(&Path::new(only).join(MARKER)) => Err(Error::Invalid(
            "the OCI layout lies in a folder of the tarball; unpack that, and import the folder"
                .into(),
        )),
        _ => Ok(()),
    }
}

pub(super) fn unpack(layout: &Root, root: &Root, max_bytes: u64) -> Result<Unpacked> {
    let mut document = layout.read_json(INDEX).map_err(|_| invalid("has no readable index"))?;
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
    let (config, layers) = match document {
        Document::Manifest { config, layers } if !digest.is_empty() => (config, layers),
        _ => return Err(invalid(&format!("leads to no manifest within {MAX_NESTING} indexes"))),
    };
    check_manifest(&config, &layers)?;
    let image_config = image_config(&read(layout, &config)?)?;
    let mut size = 0;
    for layer in &layers {
        let unpacked = unpack_layer(open(layout, layer)?, root, max_bytes - size)?;
        check(layer, &unpacked.digest)?;
        size += unpacked.size;
    }
    let file = root.entry(Path::new(ImageConfig::FILE))?.create_file()?;
    serde_json::to_writer(file, &image_config).map_err(std::io::Error::from)?;
    Ok(Unpacked { digest, size })
}

fn image_config(bytes: &[u8]) -> Result<ImageConfig> {
    let OciConfiguration { os, architecture, config } =
        serde_json::from_slice(bytes).map_err(|_| invalid("has an unreadable configuration"))?;
    if os.is_some_and(|it| it != Os::Linux) || architecture.is_some_and(|it| it != Arch::default())
    {
        return Err(foreign());
    }
    let config = config.unwrap_or_default();
    let pairs = config.env().iter().flatten().filter(|pair| !pair.contains('\0'));
    let workdir = config.working_dir().as_ref().filter(|folder| !folder.is_empty());
    Ok(ImageConfig {
        envs: pairs
            .filter_map(|pair| pair.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        workdir: workdir.map(|folder| Path::new("/").join(folder).display().to_string()),
    })
}

fn open(layout: &Root, blob: &Descriptor) -> Result<impl Read + use<>> {
    layout
        .open_file(&path_of(blob)?)
        .map_err(|_| invalid(&format!("lacks the blob {}", blob.digest())))
}

fn read(layout: &Root, blob: &Descriptor) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = open(layout, blob)?.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes);
    if read.map_err(|_| invalid("has a blob that is no file"))? as u64 > MAX_JSON_BYTES {
        let most = MAX_JSON_BYTES >> 20;
        return Err(Error::TooLarge(format!(
            "the image has a manifest or configuration of over {most} MiB; rebuild it with less in it"
        )));
    }
    check(blob, &hex::encode(Sha256::digest(&bytes))).map(|()| bytes)
}

fn check(blob: &Descriptor, found: &str) -> Result<()> {
    if blob.digest().digest() == found {
        return Ok(());
    }
    Err(invalid(&format!("has a blob that does not match its digest {}", blob.digest())))
}

fn invalid(fault: &str) -> Error {
    Error::Invalid(format!("the OCI image {fault}; build, export or pull it again"))
}

fn foreign() -> Error {
    Error::Invalid(format!("the image is not for linux/{}; use one that is", Arch::default()))
}
