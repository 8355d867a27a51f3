//! Copies an image from a registry into an OCI layout.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use futures_util::{StreamExt, TryStreamExt, stream};
use oci_spec::image::{Descriptor, MediaType};
use reqwest::header::{ACCEPT, HeaderValue, RANGE};
use reqwest::{Method, StatusCode};
use sha2::{Digest, Sha256};

use super::{Failure, Repository, Result, read, succeeded, unreadable, with_retries};
use crate::image::layout::{self, Document};

const PARALLEL_FETCHES: usize = 3;

/// The manifest of the image that is for this host.
pub struct Remote {
    pub manifest: Descriptor,
    pub layers: Vec<Descriptor>,
    config: Descriptor,
    bytes: Vec<u8>,
}

impl Remote {
    /// What a download takes, if the lowest `stored` layers need none.
    pub fn blobs(&self, stored: usize) -> Vec<&Descriptor> {
        let mut blobs: Vec<_> = self.layers.iter().skip(stored).chain([&self.config]).collect();
        blobs.sort_by_key(|blob| blob.digest().digest());
        blobs.dedup_by_key(|blob| blob.digest().digest());
        blobs
    }

    pub fn bytes_to_download(&self, stored: usize) -> u64 {
        self.blobs(stored).iter().map(|blob| blob.size()).fold(0, u64::saturating_add)
    }
}

impl Repository {
    pub async fn resolve(&self) -> Result<Remote> {
        let image = &self.image;
        let mut wanted = image.digest().or(image.tag()).unwrap_or("latest").to_owned();
        for _ in 0..layout::MAX_NESTING {
            let bytes = with_retries(|| self.get_manifest(&wanted)).await?;
            match Document::parse(&bytes)? {
                Document::Index { manifests } => {
                    wanted = layout::choose(&manifests)?.digest().to_string()
                }
                Document::Manifest { config, layers } => {
                    layout::check_manifest(&config, &layers)?;
                    let digest: oci_spec::image::Digest =
                        digest_of(&bytes[..])?.parse().map_err(|_| unreadable())?;
                    let size = bytes.len() as u64;
                    let manifest = Descriptor::new(MediaType::ImageManifest, size, digest);
                    return Ok(Remote { manifest, layers, config: *config, bytes });
                }
            }
        }
        Err(Failure::Refused("the registry's indexes lead to no image".into()))
    }

    /// Goes on from whatever an earlier download has left in `folder`. `progress` is told of the
    /// bytes that are there.
    pub async fn download(
        &self,
        remote: &Remote,
        stored: usize,
        folder: &Path,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<()> {
        fs::create_dir_all(folder.join("blobs/sha256"))?;
        fs::write(folder.join(layout::path_of(&remote.manifest)?), &remote.bytes)?;
        layout::write_index(folder, &remote.manifest)?;
        let fetch = async |blob: &Descriptor| {
            let path = folder.join(layout::path_of(blob)?);
            let length = || path.metadata().map_or(0, |meta| meta.len());
            progress(length());
            loop {
                let before = length();
                match with_retries(|| self.get_blob(blob, &path, progress)).await {
                    // However often it breaks, it will get there.
                    Err(Failure::Passing(_)) if length() > before + (1 << 20) => {}
                    result => return result,
                }
            }
        };
        let fetches: Vec<_> = remote.blobs(stored).into_iter().map(&fetch).collect();
        stream::iter(fetches).buffer_unordered(PARALLEL_FETCHES).try_collect().await
    }

    async fn get_manifest(&self, tag_or_digest: &str) -> Result<Vec<u8>> {
        let response = self.send(|| {
            let mut request = self.request(Method::GET, &format!("manifests/{tag_or_digest}"))?;
            let types = HeaderValue::try_from(layout::DOCUMENTS.join(", "));
            request.headers_mut().extend(types.map(|types| (ACCEPT, types)));
            Ok(request)
        });
        let bytes = read(succeeded(response.await?).await?).await?;
        if tag_or_digest.contains(':') && tag_or_digest != digest_of(&bytes[..])? {
            return Err(Failure::Passing("a manifest does not match its digest".into()));
        }
        Ok(bytes)
    }

    async fn get_blob(
        &self,
        blob: &Descriptor,
        path: &Path,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<()> {
        let mut file = File::options().append(true).create(true).open(path)?;
        let mut length = file.metadata()?.len();
        if length < blob.size() {
            let response = self.send(|| {
                let mut request = self.request(Method::GET, &format!("blobs/{}", blob.digest()))?;
                let range = HeaderValue::try_from(format!("bytes={length}-")).ok();
                request.headers_mut().extend(range.filter(|_| length > 0).map(|it| (RANGE, it)));
                Ok(request)
            });
            let mut response = succeeded(response.await?).await?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                file.set_len(0)?;
                length = 0;
            }
            while length <= blob.size()
                && let Some(chunk) = response.chunk().await?
            {
                file.write_all(&chunk)?;
                length += chunk.len() as u64;
                progress(chunk.len() as u64);
            }
        }
        if length < blob.size() {
            return Err(Failure::Passing(format!("the blob {} was cut short", blob.digest())));
        }
        let whole = File::open(path)?;
        let found = tokio::task::spawn_blocking(|| digest_of(whole)).await;
        if found.map_err(io::Error::other)?? != blob.digest().to_string() {
            file.set_len(0)?;
            return Err(Failure::Passing(format!("{} does not match its digest", blob.digest())));
        }
        Ok(())
    }
}

pub fn digest_of(mut input: impl Read) -> io::Result<String> {
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 256 << 10]);
    while let count @ 1.. = input.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    Ok(format!("sha256:{}", hex::encode(hasher.finalize())))
}
