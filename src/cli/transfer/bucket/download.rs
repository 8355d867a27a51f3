//! Reads an archive from a bucket, with the data of its chunks put back.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Cursor, Read};
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::runtime::Handle;

use super::{Bucket, PACKS, upload};
use crate::archive::{self, Frame};
use crate::chunks::Hash;

/// A checkpoint's chunks alternate between the packs of all the exports that first had them.
const MAX_CACHED_BYTES: usize = 256 << 20;

/// `Read` blocks, so it is not for the async runtime's own thread.
pub struct Download {
    bucket: Bucket,
    runtime: Handle,
    manifest: Cursor<Vec<u8>>,
    packs: HashMap<Hash, Arc<str>>,
    /// The chunks that have been fetched and not yet used, and their order.
    fetched: HashMap<Hash, Vec<u8>>,
    order: VecDeque<Hash>,
    fetched_bytes: usize,
    unread: Cursor<Vec<u8>>,
}

impl Download {
    pub async fn begin(bucket: Bucket) -> Result<Self> {
        let name = match bucket.archive.clone() {
            Some(name) => name,
            None => {
                let names = bucket.list(bucket.kind).await?;
                let latest = names.into_iter().rfind(|name| upload::is_archive_name(name));
                latest.with_context(|| format!("it has no {}", bucket.kind))?
            }
        };
        let (mut manifest, mut header) =
            (Cursor::new(bucket.get(bucket.kind, &name).await?), Vec::new());
        archive::read_header(&mut manifest)?;
        archive::write_header(&mut header)?;
        let (mut present, mut packs, mut ahead) =
            (bucket.chunks().await?, HashMap::new(), manifest.clone());
        while ahead.position() < ahead.get_ref().len() as u64 {
            if let Frame::Chunk(hash, _) = Frame::read(&mut ahead)? {
                packs.insert(hash, present.remove(&hash).context("some of its packs are missing")?);
            }
        }
        let (runtime, (fetched, order, fetched_bytes)) = (Handle::current(), Default::default());
        Ok(Self {
            bucket,
            runtime,
            manifest,
            packs,
            fetched,
            order,
            fetched_bytes,
            unread: Cursor::new(header),
        })
    }

    /// An archive has each chunk once, so one that has been taken is not needed again.
    fn take(&mut self, hash: &Hash) -> Result<Vec<u8>> {
        let pack = self.packs.remove(hash).context("its manifest is damaged")?;
        if let Some(data) = self.fetched.remove(hash) {
            self.fetched_bytes -= data.len();
            return Ok(data);
        }
        while self.fetched_bytes > MAX_CACHED_BYTES
            && let Some(oldest) = self.order.pop_front()
        {
            self.fetched_bytes -= self.fetched.remove(&oldest).map_or(0, |data| data.len());
        }
        let (frames, mut found) = (self.runtime.block_on(self.bucket.get(PACKS, &pack))?, None);
        let mut frames = &frames[..];
        while !frames.is_empty() {
            let Frame::Chunk(other, data) = Frame::read(&mut frames)? else { break };
            if other == *hash {
                found = Some(data);
            } else if self.packs.contains_key(&other) && !self.fetched.contains_key(&other) {
                self.fetched_bytes += data.len();
                self.order.push_back(other);
                self.fetched.insert(other, data);
            }
        }
        found.with_context(|| format!("{} is damaged", self.bucket.url(PACKS, &pack)))
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let is_read = |cursor: &Cursor<Vec<u8>>| cursor.position() == cursor.get_ref().len() as u64;
        if is_read(&self.unread) && !is_read(&self.manifest) {
            let (mut frame, mut bytes) = (Frame::read(&mut self.manifest)?, Vec::new());
            if let Frame::Chunk(hash, data) = &mut frame {
                *data = self.take(hash).map_err(|error| io::Error::other(format!("{error:#}")))?;
            }
            frame.write(&mut bytes)?;
            self.unread = Cursor::new(bytes);
        }
        self.unread.read(buffer)
    }
}
