//! Copies an image from an OCI layout to a registry.

use std::fs::{self, File};
use std::path::Path;

use oci_spec::image::Descriptor;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, LOCATION};
use reqwest::{Method, Request};

use super::{Repository, Result, succeeded, unreadable, with_retries};
use crate::image::layout::{self, Document};

impl Repository {
    /// Sends only the blobs that the registry lacks. `progress` is told the size of each.
    pub async fn push(
        mut self,
        folder: &Path,
        manifest: &Descriptor,
        progress: impl Fn(u64),
    ) -> Result<()> {
        self.actions = "pull,push";
        let path = |blob| layout::path_of(blob).map(|path| folder.join(path));
        let Document::Manifest { config, layers } = Document::parse(&fs::read(path(manifest)?)?)?
        else {
            return Err(unreadable());
        };
        for blob in layers.iter().chain([&*config]) {
            let path = folder.join(layout::path_of(blob)?);
            with_retries(|| self.put_blob(blob, &path)).await?;
            progress(blob.size());
        }
        let (target, path) =
            (format!("manifests/{}", self.image.tag().unwrap_or("latest")), path(manifest)?);
        let put = || with_body(self.request(Method::PUT, &target)?, &path, layout::DOCUMENTS[1]);
        with_retries(async || succeeded(self.send(put).await?).await.map(drop)).await
    }

    async fn put_blob(&self, blob: &Descriptor, path: &Path) -> Result<()> {
        let head = || self.request(Method::HEAD, &format!("blobs/{}", blob.digest()));
        if self.send(head).await?.status().is_success() {
            return Ok(());
        }
        let begun = self.send(|| {
            let mut request = self.request(Method::POST, "blobs/uploads/")?;
            request.headers_mut().insert(CONTENT_LENGTH, 0.into());
            Ok(request)
        });
        let begun = succeeded(begun.await?).await?;
        let location = begun.headers().get(LOCATION).and_then(|it| it.to_str().ok());
        let mut url = location.and_then(|it| begun.url().join(it).ok()).ok_or_else(unreadable)?;
        url.query_pairs_mut().append_pair("digest", blob.digest().as_ref());
        let put =
            || with_body(Request::new(Method::PUT, url.clone()), path, "application/octet-stream");
        succeeded(self.send(put).await?).await.map(drop)
    }
}

fn with_body(mut request: Request, path: &Path, kind: &'static str) -> Result<Request> {
    let file = File::open(path)?;
    request.headers_mut().insert(CONTENT_LENGTH, file.metadata()?.len().into());
    request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    *request.body_mut() = Some(tokio::fs::File::from_std(file).into());
    Ok(request)
}
