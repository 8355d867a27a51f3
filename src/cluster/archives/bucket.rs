//! The bucket's objects.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hyper::body::Bytes;
use object_store::aws::AmazonS3;
use object_store::path::Path;
use object_store::{ObjectStoreExt, RetryConfig};

use crate::cluster::{Outage, Result};
use crate::util::s3;

/// A caller may be waiting, and whatever nobody waits for is tried again later.
const RETRY_TIME: Duration = Duration::from_secs(5);
const TIMEOUT: &str = "60s";

#[derive(Clone)]
pub struct Bucket {
    store: Arc<AmazonS3>,
    prefix: Path,
}

impl Bucket {
    pub fn open(url: &str) -> anyhow::Result<Self> {
        let (name, prefix) = s3::parse_url(url).context("that is no s3:// URL")?;
        let retry = RetryConfig { max_retries: 5, retry_timeout: RETRY_TIME, ..Default::default() };
        let store = s3::builder(name, TIMEOUT)?.with_retry(retry).build()?;
        Ok(Self { store: store.into(), prefix: prefix.into_iter().collect() })
    }

    pub async fn put(&self, name: &str, data: Vec<u8>) -> Result<()> {
        self.store.put(&self.path(name), data.into()).await.map(drop).map_err(outage)
    }

    pub async fn get(&self, name: &str) -> Result<Bytes> {
        self.store.get(&self.path(name)).await.map_err(outage)?.bytes().await.map_err(outage)
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        match self.store.delete(&self.path(name)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            removed => removed.map_err(outage),
        }
    }

    fn path(&self, name: &str) -> Path {
        name.split('/').fold(self.prefix.clone(), Path::join)
    }
}

fn outage(error: object_store::Error) -> Outage {
    let cause = format!("{:#}", anyhow::Error::from(error).root_cause());
    Outage::of_bucket(format!("{:.300}", cause.replace(char::is_control, " ")))
}
