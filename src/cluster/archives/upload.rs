//! Sends the bucket those of an archive's chunks that it is not known to have.

use std::collections::{HashMap, VecDeque};
use std::io;

use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::{Archives, Pack, REQUESTS_AT_ONCE, Stored, object_name};
use crate::archive::{self, Frame, Output};
use crate::chunks::Hash;
use crate::cluster::{Outage, Result};

const PACK_BYTES: usize = 8 << 20;
/// A pack of which an archive uses less than one part in this many is not used for the next. So
/// what a sandbox still has of old packs moves to new ones, and the old ones can go.
const SPARSE: u32 = 4;

/// Every method blocks.
pub struct Upload<'a> {
    archives: &'a Archives,
    runtime: Handle,
    owner: Hash,
    needs: Vec<String>,
    manifest: Vec<u8>,
    /// The pack that is being filled.
    pack: (Pack, Vec<u8>),
    packs: HashMap<Pack, Use>,
    sending: VecDeque<AbortOnDropHandle<Result<()>>>,
}

/// What the archive has of one pack.
#[derive(Default)]
struct Use {
    hashes: Vec<Hash>,
    /// How many chunks it has, if it was there before.
    of: Option<u32>,
}

impl Archives {
    /// `needs` names the archives that must stay for as long as this one.
    pub fn upload(&self, owner: &str, needs: &[String], runtime: Handle) -> io::Result<Upload<'_>> {
        let (mut manifest, owner) = (Vec::new(), blake3::hash(owner.as_bytes()).into());
        archive::write_header(&mut manifest)?;
        let (pack, (packs, sending)) = ((rand::random(), Vec::new()), Default::default());
        let needs = needs.to_vec();
        Ok(Upload { archives: self, runtime, owner, needs, manifest, pack, packs, sending })
    }
}

impl Upload<'_> {
    pub fn commit(mut self, name: &str) -> Result<()> {
        const COMMIT: &str = "
            WITH kept AS (
                UPDATE packs SET used_at = now() WHERE name = ANY (ARRAY(
                    SELECT name FROM packs WHERE name = ANY ($3) ORDER BY name FOR UPDATE
                )) AND NOT is_removed RETURNING name
            )
            INSERT INTO archives (name, manifest, packs, needs)
            SELECT $1, $2, $3, $4 WHERE (SELECT count(*) FROM kept) = cardinality($3)
            AND (SELECT count(*) FROM archives WHERE name = ANY ($4)) = cardinality($4)
            ON CONFLICT (name) DO UPDATE SET unused_since = NULL";
        self.send_pack(REQUESTS_AT_ONCE)?;
        self.pack.1 = zstd::encode_all(&self.manifest[..], 1)
            .map_err(|it| Outage::of_bucket(it.to_string()))?;
        let manifest = hex::encode(self.pack.0);
        self.send_pack(0)?;
        let packs: Vec<_> = self.packs.keys().map(hex::encode).chain([manifest.clone()]).collect();
        let database = &self.archives.database;
        let is_whole = self
            .runtime
            .block_on(database.execute(COMMIT, &[&name, &manifest, &packs, &self.needs]))?;

        let mut known = self.archives.known.lock();
        for (&pack, Use { hashes, of }) in &self.packs {
            let (used, chunks) = (hashes.len() as u32, of.unwrap_or(hashes.len() as u32));
            let stored = (is_whole && used * SPARSE >= chunks).then_some(Stored { pack, chunks });
            hashes.iter().for_each(|hash| known.set(&self.owner, hash, stored));
        }
        is_whole
            .then_some(())
            .ok_or(Outage { is_stale: true, ..Outage::of_bucket("a part has gone") })
    }

    /// Waits until no more than `still_sending` packs are on their way.
    fn send_pack(&mut self, still_sending: usize) -> Result<()> {
        // So that a slow upload's first packs, and what it needs, are not taken for leftovers.
        const LIST: &str = "
            WITH kept AS (UPDATE packs SET used_at = now() WHERE name = ANY (ARRAY(
                SELECT name FROM packs WHERE name = ANY ($2) AND used_at < now() - interval '20 s'
                FOR UPDATE SKIP LOCKED
            ))), needed AS (
                UPDATE archives SET unused_since = NULL
                WHERE name = ANY ($3) AND unused_since IS NOT NULL
            )
            INSERT INTO packs (name) VALUES ($1)";
        let (pack, data) = std::mem::replace(&mut self.pack, (rand::random(), Vec::new()));
        if !data.is_empty() {
            let (database, bucket) = (self.archives.database.clone(), self.archives.bucket.clone());
            let (name, others) =
                (hex::encode(pack), Vec::from_iter(self.packs.keys().map(hex::encode)));
            let needs = self.needs.clone();
            self.sending.push_back(AbortOnDropHandle::new(self.runtime.spawn(async move {
                database.execute(LIST, &[&name, &others, &needs]).await?;
                bucket.put(&object_name(&name), data).await
            })));
        }
        while self.sending.len() > still_sending
            && let Some(oldest) = self.sending.pop_front()
        {
            self.runtime.block_on(oldest).map_err(|it| Outage::of_bucket(it.to_string()))??;
        }
        Ok(())
    }

    fn add_chunk(&mut self, hash: Hash, pack: Pack, of: Option<u32>) -> io::Result<()> {
        self.packs.entry(pack).or_insert(Use { hashes: Vec::new(), of }).hashes.push(hash);
        Frame::Chunk(hash, pack.into()).write(&mut self.manifest)
    }
}

impl Output for &mut Upload<'_> {
    fn reuse(&mut self, hash: &Hash) -> io::Result<bool> {
        let known = self.archives.known.lock().get(&self.owner, hash);
        let added = known.map(|Stored { pack, chunks }| self.add_chunk(*hash, pack, Some(chunks)));
        Ok(added.transpose()?.is_some())
    }

    fn add(&mut self, frame: &Frame) -> io::Result<()> {
        let Frame::Chunk(hash, _) = frame else { return frame.write(&mut self.manifest) };
        frame.write(&mut self.pack.1)?;
        self.add_chunk(*hash, self.pack.0, None)?;
        if self.pack.1.len() >= PACK_BYTES {
            self.send_pack(REQUESTS_AT_ONCE - 1).map_err(io::Error::other)?;
        }
        Ok(())
    }
}
