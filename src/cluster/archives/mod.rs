//! Archives in the bucket, which share their chunks and are removed once nothing needs them.
//!
//! Each object is a *pack* with a random name, and never changes. A pack holds chunks as an
//! archive's frames, or it is a *manifest*: an archive in which each chunk has its pack's name for
//! data. The database lists every pack before it is written, and each archive after all its packs.

mod bucket;
mod download;
mod upload;

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::Result;
use super::database::Database;
use crate::chunks::Hash;

pub use bucket::Bucket;
pub use download::Download;
pub use upload::Upload;

const REQUESTS_AT_ONCE: usize = 4;
/// In each of two generations. One takes about 60 bytes, and stands for 16 KiB.
const MAX_KNOWN_CHUNKS: usize = 1 << 19;

type Pack = [u8; 16];

pub struct Archives {
    database: Database,
    bucket: Bucket,
    known: Mutex<KnownChunks>,
}

/// Where the chunks are that this host has lately sent or fetched. No two owners share one, so an
/// owner's data leaves the bucket with what that owner has.
#[derive(Default)]
struct KnownChunks {
    newer: HashMap<Hash, Stored>,
    older: HashMap<Hash, Stored>,
}

#[derive(Clone, Copy)]
struct Stored {
    pack: Pack,
    /// How many that pack has.
    chunks: u32,
}

impl KnownChunks {
    fn get(&self, owner: &Hash, hash: &Hash) -> Option<Stored> {
        let key = blake3::keyed_hash(owner, hash);
        self.newer.get(key.as_bytes()).or(self.older.get(key.as_bytes())).copied()
    }

    fn set(&mut self, owner: &Hash, hash: &Hash, stored: Option<Stored>) {
        let key = blake3::keyed_hash(owner, hash).into();
        if self.newer.len() >= MAX_KNOWN_CHUNKS {
            self.older = std::mem::take(&mut self.newer);
        }
        self.older.remove(&key);
        match stored {
            Some(stored) => self.newer.insert(key, stored),
            None => self.newer.remove(&key),
        };
    }
}

impl Archives {
    pub(super) fn bucket(&self) -> &Bucket {
        &self.bucket
    }
    pub(super) fn new(database: &Database, bucket: Bucket) -> Self {
        Self { database: database.clone(), bucket, known: Mutex::default() }
    }

    /// If there is such an archive, it stays for long enough to be named as needed.
    pub async fn keep(&self, name: &str) -> Result<bool> {
        self.database
            .execute("UPDATE archives SET unused_since = NULL WHERE name = $1", &[&name])
            .await
    }

    /// Keeps these for as long as the host is listed, in place of any that it has named before.
    pub async fn keep_for_host(&self, host: &str, names: &[String]) -> Result<()> {
        self.database
            .execute("UPDATE hosts SET needs = $2 WHERE id = $1", &[&host, &names])
            .await
            .map(drop)
    }

    /// Removes what nothing has needed for `grace`, which must outlast any call.
    pub async fn collect(&self, grace: Duration) -> Result<()> {
        const MARK: &str = "
            WITH needed AS (
                SELECT unnest(needs) AS name FROM sandboxes WHERE ended_at IS NULL
                UNION SELECT unnest(needs) FROM catalog UNION SELECT unnest(needs) FROM archives
                UNION SELECT unnest(needs) FROM hosts
            ), judged AS (
                SELECT name, needed.name IS NULL AS is_unused FROM archives LEFT JOIN needed USING (name)
            )
            UPDATE archives SET unused_since = CASE WHEN is_unused THEN now() END FROM judged
            WHERE judged.name = archives.name AND is_unused = (unused_since IS NULL)";
        const DROP: &str =
            "DELETE FROM archives WHERE unused_since < now() - make_interval(secs => $1)";
        const CONDEMN: &str = "
            UPDATE packs SET is_removed = true WHERE used_at < now() - make_interval(secs => $1)
            AND NOT is_removed AND NOT EXISTS (
                SELECT FROM (SELECT unnest(packs) FROM archives) AS used (name)
                WHERE used.name = packs.name
            )";
        let seconds = grace.as_secs_f64();
        self.database.execute(MARK, &[]).await?;
        self.database.execute(DROP, &[&seconds]).await?;
        self.database.execute(CONDEMN, &[&seconds]).await?;
        let condemned = self.database.query("SELECT name FROM packs WHERE is_removed", &[]).await?;
        let names: Vec<String> = condemned.iter().map(|row| row.get(0)).collect();
        let remove = async |name: String| {
            self.bucket.remove(&object_name(&name)).await?;
            self.database.execute("DELETE FROM packs WHERE name = $1", &[&name]).await.map(drop)
        };
        let removals = futures_util::stream::iter(names).map(remove);
        removals.buffer_unordered(REQUESTS_AT_ONCE).try_collect().await
    }
}

fn object_name(pack: &str) -> String {
    format!("packs/{pack}")
}

fn pack_of(data: &[u8]) -> io::Result<Pack> {
    data.try_into().map_err(|_| crate::chunks::damaged("its manifest is damaged"))
}
