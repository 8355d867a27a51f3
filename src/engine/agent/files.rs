//! Moving files in and out, a chunk at a time.

use std::io::Read;

use futures_util::FutureExt;
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::channel::TIMEOUT;
use crate::engine::capacity::limits;
use crate::engine::{Code, Error, Lease, Result, blocking};
use crate::network::Failure;
use crate::util::json_limits;
use crate::wire::{
    AgentRequest, CHUNK_BYTES, Edit, Exported, FileInfo, FileOperation, LineRange, Lines, Listing,
    MAX_ENTRIES, Remedy, RequestId, Source, Stored, Target,
};

pub struct Upload {
    pub kind: UploadKind,
    pub data: Box<dyn Read + Send>,
}

pub enum UploadKind {
    File {
        name: String,
        executable: bool,
    },
    /// The data is a tar stream.
    Folder,
    /// The data is what the host now has of a folder.
    Baseline,
}

impl Lease {
    pub async fn list_files(&self, path: String, depth: u32, limit: usize) -> Result<Listing> {
        check_path("path", &path)?;
        let request = self.as_caller(AgentRequest::List { path, depth, limit });
        let (mut listing, _): (Listing, _) =
            self.channel.send(&request, &[], TIMEOUT).await?.answer().await?;
        listing.entries.truncate(limit);
        Ok(listing)
    }

    pub async fn operate(&self, path: String, operation: FileOperation) -> Result<Vec<FileInfo>> {
        check_path("path", &path)?;
        if let FileOperation::Move { to } = &operation {
            check_path("the destination", to)?;
        }
        let request = self.as_caller(AgentRequest::Operate { path, operation });
        let ((), body) = self.channel.send(&request, &[], TIMEOUT).await?.answer().await?;
        let (mut entries, mut labels) = (Vec::new(), 0);
        for line in body.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
            json_limits::check(line)?;
            let entry: FileInfo = serde_json::from_slice(line).map_err(Error::internal)?;
            labels += entries.push_mut(entry).labels.len();
            if entries.len().max(labels / 4) > MAX_ENTRIES {
                return Err(Code::LimitExceeded.because("the listing is too large; ask for less"));
            }
        }
        Ok(entries)
    }

    /// Returns None for a picture.
    pub async fn read_lines(&self, range: LineRange) -> Result<Option<Lines>> {
        check_path("path", &range.path)?;
        Ok(self
            .channel
            .send(&self.as_caller(AgentRequest::ReadLines(range)), &[], TIMEOUT)
            .await?
            .answer()
            .await?
            .0)
    }

    /// Returns the number of replacements.
    pub async fn edit(&self, edit: Edit) -> Result<u64> {
        check_path("path", &edit.path)?;
        limits::check_text("old_text", &edit.old)?;
        limits::check_text("new_text", &edit.new)?;
        Ok(self
            .channel
            .send(&self.as_caller(AgentRequest::Edit(edit)), &[], TIMEOUT)
            .await?
            .answer()
            .await?
            .0)
    }

    /// Reads a small file into memory.
    pub async fn read_whole(
        &self,
        path: &str,
        max_bytes: usize,
        cancel: &CancellationToken,
    ) -> Result<Vec<u8>> {
        let append = move |mut bytes: Vec<u8>, chunk: Vec<u8>| {
            bytes.extend(chunk);
            let too_large = || {
                Code::LimitExceeded.because(format!("it is larger than {} MiB", max_bytes >> 20))
            };
            std::future::ready(
                Some(bytes).filter(|bytes| bytes.len() <= max_bytes).ok_or_else(too_large),
            )
        };
        Ok(self.pull(Source::Path(path.into()), Vec::new(), append, cancel).await?.0)
    }

    /// Folds a download's chunks into `sink`.
    pub async fn pull<S, F: Future<Output = Result<S>>>(
        &self,
        source: Source,
        mut sink: S,
        append: impl Fn(S, Vec<u8>) -> F,
        cancel: &CancellationToken,
    ) -> Result<(S, Exported)> {
        if let Source::Path(path) | Source::Changes(path) = &source {
            check_path("path", path)?;
        }
        let mut call =
            self.channel.send(&self.as_caller(AgentRequest::Get { source }), &[], TIMEOUT).await?;
        let transfer = call.id;
        let pulled = async move {
            loop {
                let answer =
                    cancel.run_until_cancelled(call.answer()).await.ok_or_else(Error::cancelled)?;
                let (exported, chunk): (Option<Exported>, _) = answer?;
                if exported.is_none() {
                    if chunk.len() < CHUNK_BYTES {
                        return Err(Error::internal("the sandbox sent a short chunk"));
                    }
                    // The next chunk travels while this one is written.
                    call =
                        self.channel.send(&AgentRequest::Pull { transfer }, &[], TIMEOUT).await?;
                }
                sink = append(sink, chunk).await?;
                if let Some(exported) = exported {
                    return Ok((sink, exported));
                }
            }
        };
        self.close_transfer(Some(transfer), pulled.await).await
    }

    /// Returns what was stored, and the SHA-256 of what was sent.
    pub async fn upload(
        &self,
        path: String,
        upload: Upload,
        cancel: &CancellationToken,
    ) -> Result<(Stored, String)> {
        check_path("save_path", &path)?;
        let target = match upload.kind {
            UploadKind::File { name, executable } => Target::File { path, name, executable },
            UploadKind::Folder => Target::Folder { path },
            UploadKind::Baseline => Target::Baseline { path },
        };
        let mut transfer = None;
        let result = self.push_all(target, upload.data, &mut transfer, cancel).await;
        self.close_transfer(transfer, result).await
    }

    async fn push_all(
        &self,
        target: Target,
        data: Box<dyn Read + Send>,
        transfer: &mut Option<RequestId>,
        cancel: &CancellationToken,
    ) -> Result<(Stored, String)> {
        let mut next = blocking(move || read_chunk((data, Sha256::new()))).boxed();
        let mut target = Some(target);
        while !cancel.is_cancelled() {
            let (source, chunk) =
                cancel.run_until_cancelled(next).await.ok_or_else(Error::cancelled)??;
            let more = chunk.len() == CHUNK_BYTES;
            let hash = source.1.clone();
            // The next chunk is read while this one travels.
            next =
                blocking(move || if more { read_chunk(source) } else { Err(Error::cancelled()) })
                    .boxed();
            let request = match target.take() {
                Some(target) => self.as_caller(AgentRequest::Put { target, more }),
                None => AgentRequest::Push { transfer: transfer.unwrap_or_default(), more },
            };
            let mut call = self.channel.send(&request, &chunk, TIMEOUT).await?;
            transfer.get_or_insert(call.id);
            match call.answer().await?.0 {
                Some(stored) => return Ok((stored, hex::encode(hash.finalize()))),
                None if more => {}
                None => {
                    return Err(Error::internal("the sandbox did not confirm the upload"));
                }
            }
        }
        Err(Error::cancelled())
    }

    /// Lets the guest agent drop a transfer that failed on this side.
    async fn close_transfer<T>(&self, transfer: Option<RequestId>, result: Result<T>) -> Result<T> {
        if let (Some(request), Err(_)) = (transfer, &result) {
            let _ = self.channel.ask::<()>(&AgentRequest::Abandon { request }).await;
        }
        result
    }
}

/// A URL would pass for a relative path, and be reported as missing or be created.
pub(in crate::engine) fn check_path(what: &str, path: &str) -> Result<()> {
    limits::check_path(what, path)?;
    let is_scheme = |word: &str| !word.is_empty() && word.chars().all(char::is_alphanumeric);
    if path.split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme)) {
        let message = format!(
            "{what} is a URL, but must be a path inside the sandbox, such as /home/user/data"
        );
        return Err(Code::InvalidArgument.because(message).with(Remedy::UploadFromUrl));
    }
    Ok(())
}

type Hashing = (Box<dyn Read + Send>, Sha256);

fn read_chunk((mut data, mut hasher): Hashing) -> Result<(Hashing, Vec<u8>)> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES + 1);
    let read = data.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut chunk);
    read.map_err(|error| match Failure::within(&error) {
        Some(failure) => failure.into(),
        None => Code::InvalidArgument
            .because(format!("cannot read the file to upload: {error}; check it and try again")),
    })?;
    hasher.update(&chunk);
    Ok(((data, hasher), chunk))
}
