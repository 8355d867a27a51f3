//! What tools may do with the host's files.

use std::fs::File;
use std::path::PathBuf;

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

use crate::service::{Code, Download, Error, Grant, Result, Shares};
use crate::wire::Listing;

/// The folders that a caller has shared. cryobox's own commands answer in their own process, with
/// their user's rights.
pub trait LocalFiles: Sync {
    fn open(
        &self,
        url: String,
        include_ignored: bool,
    ) -> BoxFuture<'_, Result<(LocalSource, File)>>;

    fn grant(&self, path: PathBuf) -> BoxFuture<'_, Result<Grant>>;

    fn list(&self, path: PathBuf, depth: u32, limit: usize) -> BoxFuture<'_, Result<Listing>>;

    /// If the caller is on another host, copies a download there, and gives its path there.
    fn deliver<'a>(&'a self, _: &'a Download) -> BoxFuture<'a, Result<Option<PathBuf>>> {
        Box::pin(std::future::ready(Ok(None)))
    }

    /// If the caller is on another host, a download of theirs that is there, and its name.
    fn open_download(&self, _place: String) -> BoxFuture<'_, Result<Option<(String, File)>>> {
        Box::pin(std::future::ready(Ok(None)))
    }
}

/// What an opened `file://` URL holds.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LocalSource {
    File {
        name: String,
        executable: bool,
    },
    /// As a tar file.
    Folder {
        ignored: u64,
        special: u64,
    },
}

pub fn local_path(url: &str) -> Result<PathBuf> {
    url::Url::parse(url).ok().and_then(|url| url.to_file_path().ok()).ok_or_else(|| {
        Code::InvalidArgument
            .because("that is not the URL of a local file; write it as file:///absolute/path")
    })
}

/// For any other caller, the daemon answers from the operator's settings.
impl LocalFiles for Shares {
    fn open(&self, _: String, _: bool) -> BoxFuture<'_, Result<(LocalSource, File)>> {
        Box::pin(std::future::ready(Err(Code::Forbidden.because(
            "the daemon opens no host files; connect with `cryobox mcp --share DIR`, mount a folder \
             that the operator shares, or send the data as base64",
        ))))
    }

    fn grant(&self, path: PathBuf) -> BoxFuture<'_, Result<Grant>> {
        let shares = self.clone();
        blocking(move || Shares::grant(&shares, &path))
    }

    fn list(&self, path: PathBuf, depth: u32, limit: usize) -> BoxFuture<'_, Result<Listing>> {
        let shares = self.clone();
        blocking(move || Shares::list(&shares, &path, depth, limit))
    }
}

fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> BoxFuture<'static, Result<T>> {
    Box::pin(async { tokio::task::spawn_blocking(work).await.map_err(Error::internal)? })
}
