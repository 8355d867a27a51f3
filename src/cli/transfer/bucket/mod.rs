//! Archives in an S3 bucket, where they share their chunks.
//!
//! | Under the prefix | Holds |
//! |---|---|
//! | `packs/ID` | Chunks, as an archive's frames |
//! | `indexes/ID` | The hashes of that pack's chunks |
//! | `exports/NAME`, `backups/NAME` | An archive whose chunks have no data |
//!
//! Each is written only after all that it names, and none is ever changed or removed. So a break
//! harms nothing, and several hosts can write at once.

mod download;
mod upload;

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::AmazonS3;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};

use super::key::Key;
use crate::chunks::Hash;
use crate::util::s3;

pub use download::Download;
pub use upload::Upload;

const PACKS: &str = "packs";
const INDEXES: &str = "indexes";
const MAX_OBJECT_BYTES: u64 = 4 << 30;
const REQUESTS_AT_ONCE: usize = 16;
/// For one request, which may carry a pack over a slow line.
const TIMEOUT: &str = "5m";
const RETRY_TIME: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub struct Bucket {
    store: Arc<AmazonS3>,
    name: String,
    prefix: Path,
    /// The folder for this kind of archive.
    kind: &'static str,
    /// The archive that the URL names, if it names one.
    archive: Option<String>,
    key: Key,
}

impl Bucket {
    pub async fn open(url: &str, is_backup: bool, key: Key) -> Result<Self> {
        let (name, mut parts) =
            s3::parse_url(url).context("it names no bucket; write s3://BUCKET/PREFIX")?;
        let kind = if is_backup { "backups" } else { "exports" };
        let archive = match parts[..] {
            [.., folder, archive] if folder == kind && upload::is_archive_name(archive) => {
                Some(archive.into())
            }
            _ => None,
        };
        parts.truncate(parts.len() - if archive.is_some() { 2 } else { 0 });
        let builder = s3::builder(name, TIMEOUT)?;
        let prefix: Path = parts.into_iter().collect();
        // With the library's few retries, so that a wrong address is told of soon.
        builder.clone().build()?.list_with_delimiter(Some(&prefix)).await?;
        let retry =
            RetryConfig { max_retries: 1000, retry_timeout: RETRY_TIME, ..Default::default() };
        let store = builder.with_retry(retry).build()?;
        Ok(Self { store: store.into(), name: name.into(), prefix, kind, archive, key })
    }

    fn url(&self, folder: &str, name: &str) -> String {
        format!("s3://{}/{}", self.name, self.path(folder, name))
    }

    /// The pack of each chunk that is there.
    async fn chunks(&self) -> Result<HashMap<Hash, Arc<str>>> {
        let (packs, mut indexes) = (self.list(PACKS).await?, self.list(INDEXES).await?);
        indexes.retain(|name| packs.binary_search(name).is_ok());
        let read =
            async |name: String| anyhow::Ok((self.get(INDEXES, &name).await?, Arc::from(name)));
        let mut indexes = futures_util::stream::iter(indexes).map(read).buffered(REQUESTS_AT_ONCE);
        let mut chunks = HashMap::new();
        while let Some((index, pack)) = indexes.try_next().await? {
            ensure!(
                !index.starts_with(b"age-encryption"),
                "it is encrypted; pass its key with --key"
            );
            chunks.extend(index.as_chunks().0.iter().map(|hash| (*hash, Arc::clone(&pack))));
        }
        Ok(chunks)
    }

    /// In order.
    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let listed =
            self.store.list_with_delimiter(Some(&self.prefix.clone().join(folder))).await?;
        let mut names: Vec<String> =
            listed.objects.iter().filter_map(|it| Some(it.location.filename()?.into())).collect();
        names.sort();
        Ok(names)
    }

    async fn get(&self, folder: &str, name: &str) -> Result<Vec<u8>> {
        let object = self.store.get(&self.path(folder, name)).await?;
        ensure!(object.meta.size <= MAX_OBJECT_BYTES, "{} is too large", self.url(folder, name));
        let (stored, mut plain) = (object.bytes().await?, Vec::new());
        self.key.decrypt(&stored[..])?.read_to_end(&mut plain)?;
        Ok(plain)
    }

    /// Returns the bytes that were sent.
    async fn put(&self, folder: &str, name: &str, plain: &[u8]) -> Result<u64> {
        let mut stored = Vec::new();
        self.key.encrypt(&mut stored, |output| output.write_all(plain))?;
        let bytes = stored.len() as u64;
        self.store.put(&self.path(folder, name), stored.into()).await?;
        Ok(bytes)
    }

    fn path(&self, folder: &str, name: &str) -> Path {
        self.prefix.clone().join(folder).join(name)
    }
}
