//! Reads an archive from the bucket. Its chunks alternate between packs, so all are fetched into an
//! unnamed file first.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufWriter, Cursor, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use futures_util::StreamExt;
use tokio::runtime::Handle;

use super::{Archives, REQUESTS_AT_ONCE, Stored, object_name, pack_of};
use crate::archive::{self, Frame};
use crate::chunks::{Hash, damaged};

/// It reads as the archive did, and blocks.
pub struct Download {
    manifest: Cursor<Vec<u8>>,
    chunks: File,
    /// Each one's offset and length there.
    places: HashMap<Hash, (u64, usize)>,
    unread: Cursor<Vec<u8>>,
}

impl Archives {
    /// Blocks. None if there is no such archive. The error may wrap an `Outage`.
    pub fn download(
        &self,
        (owner, name): (&str, &str),
        scratch: &Path,
        runtime: &Handle,
    ) -> io::Result<Option<Download>> {
        const FIND: &str =
            "UPDATE archives SET unused_since = NULL WHERE name = $1 RETURNING manifest";
        let found =
            runtime.block_on(self.database.query(FIND, &[&name])).map_err(io::Error::other)?;
        let Some(row) = found.first() else { return Ok(None) };
        let manifest = runtime.block_on(self.bucket.get(&object_name(row.get(0))));
        let mut manifest = Cursor::new(zstd::decode_all(&manifest.map_err(io::Error::other)?[..])?);
        archive::read_header(&mut manifest)?;
        let (start, mut wanted) = (manifest.position(), HashMap::<_, HashSet<_>>::new());
        while !is_read(&manifest) {
            if let Frame::Chunk(hash, pack) = Frame::read(&mut manifest)? {
                wanted.entry(pack_of(&pack)?).or_default().insert(hash);
            }
        }
        manifest.set_position(start);

        let fetch = |(pack, hashes)| {
            let (bucket, name) = (self.bucket.clone(), object_name(&hex::encode(pack)));
            runtime.spawn(async move { (pack, hashes, bucket.get(&name).await) })
        };
        let mut fetched = futures_util::stream::iter(wanted).map(fetch).buffered(REQUESTS_AT_ONCE);
        let (mut spool, owner) =
            (BufWriter::new(tempfile::tempfile_in(scratch)?), blake3::hash(owner.as_bytes()));
        let (mut places, mut offset) = (HashMap::new(), 0);
        while let Some(next) = runtime.block_on(fetched.next()) {
            let (pack, hashes, data) = next?;
            let (mut frames, mut chunks) = (Cursor::new(data.map_err(io::Error::other)?), 0);
            while !is_read(&frames) {
                chunks += 1;
                if let Frame::Chunk(hash, data) = Frame::read(&mut frames)?
                    && hashes.contains(&hash)
                {
                    spool.write_all(&data)?;
                    places.insert(hash, (offset, data.len()));
                    offset += data.len() as u64;
                }
            }
            let mut known = self.known.lock();
            hashes
                .iter()
                .for_each(|it| known.set(owner.as_bytes(), it, Some(Stored { pack, chunks })));
        }
        let unread = Cursor::new(manifest.get_ref()[..start as usize].to_vec());
        Ok(Some(Download { manifest, chunks: spool.into_inner()?, places, unread }))
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if is_read(&self.unread) && !is_read(&self.manifest) {
            let (mut frame, mut bytes) = (Frame::read(&mut self.manifest)?, Vec::new());
            if let Frame::Chunk(hash, data) = &mut frame {
                let place = self.places.get(hash).ok_or_else(|| damaged("a pack lacks a chunk"))?;
                data.resize(place.1, 0);
                self.chunks.read_exact_at(data, place.0)?;
            }
            frame.write(&mut bytes)?;
            self.unread = Cursor::new(bytes);
        }
        self.unread.read(buffer)
    }
}

fn is_read(cursor: &Cursor<impl AsRef<[u8]>>) -> bool {
    cursor.position() == cursor.get_ref().as_ref().len() as u64
}
