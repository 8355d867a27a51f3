//! Sends a bucket those of an archive's chunks that it lacks.

use std::collections::{HashSet, VecDeque};
use std::io::{BufReader, Read};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::{Bucket, INDEXES, PACKS};
use crate::archive::{self, Frame};
use crate::chunks::Hash;

/// A break costs the packs that were on their way.
const PACK_BYTES: usize = 8 << 20;
const PACKS_AT_ONCE: usize = 4;

pub struct Upload {
    bucket: Bucket,
    runtime: Handle,
    present: HashSet<Hash>,
    manifest: Vec<u8>,
    pack: Vec<u8>,
    index: Vec<u8>,
    sending: VecDeque<JoinHandle<Result<u64>>>,
    sent_bytes: u64,
}

impl Upload {
    pub async fn begin(bucket: Bucket) -> Result<Self> {
        ensure!(bucket.archive.is_none(), "that is an archive; name only its prefix");
        let (runtime, present) = (Handle::current(), bucket.chunks().await?.into_keys().collect());
        let (manifest, pack, index, sending) = Default::default();
        Ok(Self { bucket, runtime, present, manifest, pack, index, sending, sent_bytes: 0 })
    }

    /// Blocks until the bucket has every chunk.
    pub fn write(&mut self, archive: impl Read) -> Result<()> {
        let mut archive = BufReader::with_capacity(256 << 10, archive);
        archive::read_header(&mut archive)?;
        archive::write_header(&mut self.manifest)?;
        loop {
            let frame = Frame::read(&mut archive)?;
            let Frame::Chunk(hash, _) = frame else {
                frame.write(&mut self.manifest)?;
                match frame {
                    Frame::End => return self.send_pack(0),
                    _ => continue,
                }
            };
            Frame::Chunk(hash, Vec::new()).write(&mut self.manifest)?;
            if self.present.insert(hash) {
                frame.write(&mut self.pack)?;
                self.index.extend(hash);
            }
            if self.pack.len() >= PACK_BYTES {
                self.send_pack(PACKS_AT_ONCE - 1)?;
            }
        }
    }

    /// Returns the archive's URL, and the bytes that were sent.
    pub async fn commit(self) -> Result<(String, u64)> {
        let time = Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ");
        let (kind, name) = (self.bucket.kind, format!("{time}-{:08x}", rand::random::<u32>()));
        let bytes = self.bucket.put(kind, &name, &self.manifest).await?;
        Ok((self.bucket.url(kind, &name), self.sent_bytes + bytes))
    }

    /// Waits until no more than `still_sending` packs are on their way.
    fn send_pack(&mut self, still_sending: usize) -> Result<()> {
        let (pack, index) = (std::mem::take(&mut self.pack), std::mem::take(&mut self.index));
        let (bucket, name) = (self.bucket.clone(), format!("{:032x}", rand::random::<u128>()));
        if !pack.is_empty() {
            self.sending.push_back(self.runtime.spawn(async move {
                Ok(bucket.put(PACKS, &name, &pack).await?
                    + bucket.put(INDEXES, &name, &index).await?)
            }));
        }
        while self.sending.len() > still_sending
            && let Some(oldest) = self.sending.pop_front()
        {
            self.sent_bytes += self.runtime.block_on(oldest)??;
        }
        Ok(())
    }
}

/// These sort by their time.
pub fn is_archive_name(name: &str) -> bool {
    name.len() == "20260101T000000.000Z-00000000".len() && name.get(19..21) == Some("Z-")
}
