//! Calls on files that need more than the sandbox. The others are methods of the lease.

use std::fs::File;
use std::path::PathBuf;

use jiff::Timestamp;

use super::downloads::PartialDownload;
use super::pictures::Picture;
use super::{Call, Code, Download, Incoming, Lease, Owner, Result, Service, Upload, cut_off};
use crate::engine::blocking;
use crate::wire::Source;

impl Service {
    /// Stores a download that another host has made for a user of this one. Returns its path.
    pub async fn receive_download(
        &self,
        owner: &Owner,
        name: &str,
        incoming: &mut Incoming,
    ) -> Result<PathBuf> {
        let allowance = self.engine.capacity.download_allowance(owner);
        let mut file = allowance.and_then(|allowance| self.downloads.start(owner, allowance));
        // All of it is read even after a failure, since the call's result follows on the stream.
        loop {
            let part = incoming.receive_part().await.map_err(|_| cut_off())?;
            if part.is_empty() {
                let mut download = file?.finish_as(name)?;
                download.keep();
                return Ok(download.host_path);
            }
            file = blocking(move || file?.append(&part)).await;
        }
    }

    /// The owner's own download and its name, if this is its URL or its path.
    pub fn open_download(&self, owner: &Owner, place: &str) -> Option<(String, File)> {
        let path = place.split('?').next()?;
        let (folder, name) = path.rsplit_once("/downloads/")?.1.split_once('/')?;
        let name = percent_encoding::percent_decode_str(name).decode_utf8().ok()?;
        let (file, _) = self.downloads.open_file(owner, folder, &name)?;
        Some((name.into(), file))
    }
}

impl Call {
    /// Something to upload, which is fetched under the sandbox's network policy as it is read.
    pub fn fetch(&self, lease: &Lease, url: &str) -> Result<Upload> {
        self.engine().fetches.prepare(lease, url)
    }

    /// Copies a file, or a zip of a folder, to the host, for the owner to read.
    pub async fn download(&self, lease: &Lease, source: Source) -> Result<Download> {
        let allowance = self.engine().capacity.download_allowance(&self.owner)?;
        let file = self.service.downloads.start(&self.owner, allowance)?;
        let append = |file: PartialDownload, chunk: Vec<u8>| blocking(move || file.append(&chunk));
        let (file, exported) = lease.pull(source, file, append, &self.cancel).await?;
        file.finish(exported)
    }

    /// An earlier download, by the last two parts of its path, with its size.
    pub fn open_download(&self, folder: &str, name: &str, expires: i64) -> Result<(File, u64)> {
        self.set_subject(folder);
        let opened = self.service.downloads.open_file(&self.owner, folder, name);
        opened
            .filter(|_| Timestamp::now().as_second() < expires)
            .ok_or_else(|| Code::Ended.because("this download has expired; ask for the file again"))
    }

    /// The file as a valid PNG or JPEG of a modest size. The file itself is not changed.
    pub async fn picture(&self, lease: &Lease, path: &str) -> Result<Picture> {
        self.service.pictures.read(&self.owner, lease, path, &self.cancel).await
    }
}
