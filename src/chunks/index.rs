//! The chunk store's database, in SQLite. Nothing of it is kept in memory, however large it is.
//!
//! A chunk's `refs` is the number of stored folders that have it. That changes only in the
//! transaction that adds or removes the folder.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;

use rusqlite::{Connection, OptionalExtension, Row, params};

use super::pack::Extent;
use super::{Hash, damaged};

const SCHEMA: &str = "
    BEGIN;
    CREATE TABLE IF NOT EXISTS chunks (
        id      INTEGER PRIMARY KEY,
        hash    BLOB NOT NULL,
        size    INTEGER NOT NULL,
        pack    INTEGER NOT NULL,
        start   INTEGER NOT NULL,
        length  INTEGER NOT NULL,
        refs    INTEGER NOT NULL,
        damaged INTEGER NOT NULL DEFAULT 0
    ) STRICT;
    CREATE INDEX IF NOT EXISTS chunks_by_hash ON chunks (substr(hash, 1, 6));
    CREATE INDEX IF NOT EXISTS chunks_by_place ON chunks (pack, start);
    CREATE INDEX IF NOT EXISTS damaged_chunks ON chunks (id) WHERE damaged;
    -- `chunks` is zstd of each id less the one before it, in 8 bytes, little-endian.
    CREATE TABLE IF NOT EXISTS manifests (
        folder TEXT NOT NULL,
        file   TEXT NOT NULL,
        chunks BLOB NOT NULL,
        UNIQUE (folder, file)
    ) STRICT;
    -- Chunks that have gone, and are still in their packs.
    CREATE TABLE IF NOT EXISTS dead (
        pack  INTEGER NOT NULL,
        start INTEGER NOT NULL,
        PRIMARY KEY (pack, start)
    ) STRICT, WITHOUT ROWID;
    COMMIT;
";
const COLUMNS: &str = "id, hash, size, pack, start, length";

#[derive(Clone, Copy)]
pub struct Chunk {
    pub id: i64,
    pub hash: Hash,
    pub size: u32,
    pub extent: Extent,
}

pub struct Index(Connection);

impl Index {
    pub fn open(path: &Path) -> io::Result<Self> {
        let connection = Connection::open(path).map_err(to_io)?;
        connection.set_prepared_statement_cache_capacity(32);
        let settings = "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;
            PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8000000";
        connection
            .execute_batch(settings)
            .and_then(|()| connection.execute_batch(SCHEMA))
            .map_err(to_io)?;
        Ok(Self(connection))
    }

    /// What `work` changes survives a power cut, all or nothing.
    pub fn transaction<T>(&mut self, work: impl FnOnce(&Self) -> io::Result<T>) -> io::Result<T> {
        let transaction = self.0.unchecked_transaction().map_err(to_io)?;
        let result = work(self)?;
        transaction.commit().map_err(to_io).map(|()| result)
    }

    /// The chunk's id, and whether it is known to be damaged.
    pub fn find(&self, hash: &Hash) -> io::Result<Option<(i64, bool)>> {
        let query = "SELECT id, damaged FROM chunks WHERE substr(hash, 1, 6) = ? AND hash = ?";
        self.one(query, params![&hash[..6], hash], |row| Ok((row.get(0)?, row.get(1)?)))
    }

    pub fn chunk(&self, id: i64) -> io::Result<Chunk> {
        let found = self.one(&format!("SELECT {COLUMNS} FROM chunks WHERE id = ?"), [id], chunk)?;
        found.ok_or_else(|| damaged(format!("chunk {id} is not in the index")))
    }

    pub fn chunks_after(&self, id: i64, count: u32) -> io::Result<Vec<Chunk>> {
        let query = format!("SELECT {COLUMNS} FROM chunks WHERE id > ? ORDER BY id LIMIT ?");
        self.all(&query, params![id, count], chunk)
    }

    /// Returns its id. It has one reference.
    pub fn insert(&self, hash: &Hash, size: u32, at: Extent) -> io::Result<i64> {
        let insert =
            "INSERT INTO chunks (hash, size, pack, start, length, refs) VALUES (?, ?, ?, ?, ?, 1)";
        self.execute(insert, params![hash, size, at.pack, at.start as i64, at.length])?;
        Ok(self.0.last_insert_rowid())
    }

    pub fn add_reference(&self, id: i64) -> io::Result<()> {
        self.execute("UPDATE chunks SET refs = refs + 1 WHERE id = ?", [id])
    }

    pub fn drop_reference(&self, id: i64) -> io::Result<()> {
        let update = "UPDATE chunks SET refs = refs - 1 WHERE id = ? RETURNING refs";
        if self.one(update, [id], |row| row.get(0))? == Some(0) {
            self.mark_dead(self.chunk(id)?.extent)?;
            self.execute("DELETE FROM chunks WHERE id = ?", [id])?;
        }
        Ok(())
    }

    /// Does nothing if it has gone or been replaced since it was read.
    pub fn set_damaged(
        &self,
        Chunk { id, extent, .. }: &Chunk,
        is_damaged: bool,
    ) -> io::Result<()> {
        let update = "UPDATE chunks SET damaged = ? WHERE id = ? AND pack = ?";
        self.execute(update, params![is_damaged, id, extent.pack])
    }

    pub fn damaged(&self) -> io::Result<HashSet<i64>> {
        Ok(self
            .all("SELECT id FROM chunks WHERE damaged", [], |row| row.get(0))?
            .into_iter()
            .collect())
    }

    /// Whether the folder can be listed, and has none of these chunks.
    pub fn is_free_of(&self, folder: &str, ids: &HashSet<i64>) -> bool {
        let is_free = |file: &String| {
            self.manifest(folder, file).is_ok_and(|its| !its.iter().any(|id| ids.contains(id)))
        };
        self.files(folder).is_ok_and(|files| files.iter().all(is_free))
    }

    /// Puts a good copy in place of a damaged chunk.
    pub fn replace(&self, id: i64, at: Extent) -> io::Result<()> {
        self.mark_dead(self.chunk(id)?.extent)?;
        let update = "UPDATE chunks SET pack = ?, start = ?, length = ?, damaged = 0 WHERE id = ?";
        self.execute(update, params![at.pack, at.start as i64, at.length, id])
    }

    pub fn mark_dead(&self, at: Extent) -> io::Result<()> {
        self.execute("INSERT OR IGNORE INTO dead VALUES (?, ?)", [at.pack, at.start as i64])
    }

    pub fn packs_with_dead(&self) -> io::Result<Vec<i64>> {
        self.all("SELECT DISTINCT pack FROM dead", [], |row| row.get(0))
    }

    pub fn dead_in(&self, pack: i64) -> io::Result<Vec<u64>> {
        let query = "SELECT start FROM dead WHERE pack = ? ORDER BY start";
        self.all(query, [pack], |row| offset(row, 0))
    }

    pub fn forget_dead_in(&self, pack: i64) -> io::Result<()> {
        self.execute("DELETE FROM dead WHERE pack = ?", [pack])
    }

    pub fn live_in(&self, pack: i64) -> io::Result<Vec<Range<u64>>> {
        let query = "SELECT start, start + length FROM chunks WHERE pack = ? ORDER BY start";
        self.all(query, [pack], |row| Ok(offset(row, 0)?..offset(row, 1)?))
    }

    pub fn has_pack(&self, pack: i64) -> io::Result<bool> {
        Ok(self.one("SELECT 1 FROM chunks WHERE pack = ? LIMIT 1", [pack], |_| Ok(()))?.is_some())
    }

    pub fn folders(&self) -> io::Result<Vec<String>> {
        self.all("SELECT DISTINCT folder FROM manifests", [], |row| row.get(0))
    }

    pub fn has_folder(&self, folder: &str) -> io::Result<bool> {
        Ok(!self.files(folder)?.is_empty())
    }

    /// In order of name.
    pub fn files(&self, folder: &str) -> io::Result<Vec<String>> {
        let query = "SELECT file FROM manifests WHERE folder = ? ORDER BY file";
        self.all(query, [folder], |row| row.get(0))
    }

    pub fn manifest(&self, folder: &str, file: &str) -> io::Result<Vec<i64>> {
        let query = "SELECT chunks FROM manifests WHERE folder = ? AND file = ?";
        let stored: Option<Vec<u8>> = self.one(query, [folder, file], |row| row.get(0))?;
        let steps = stored.and_then(|stored| zstd::decode_all(&stored[..]).ok());
        let steps = steps.ok_or_else(|| damaged(format!("cannot read the manifest of {file}")))?;
        let step = |id: &mut i64, bytes: &[u8; 8]| {
            *id = id.wrapping_add(i64::from_le_bytes(*bytes));
            Some(*id)
        };
        Ok(steps.as_chunks().0.iter().scan(0, step).collect())
    }

    pub fn add_manifest(&self, folder: &str, file: &str, ids: &[i64]) -> io::Result<()> {
        let steps = ids.iter().zip([0].iter().chain(ids)).map(|(id, before)| id - before);
        let steps: Vec<u8> = steps.flat_map(i64::to_le_bytes).collect();
        let mut encoder = zstd::Encoder::new(Vec::new(), super::ZSTD_LEVEL)?;
        encoder.include_checksum(true)?;
        encoder.set_pledged_src_size(Some(steps.len() as u64))?;
        io::Write::write_all(&mut encoder, &steps)?;
        let values = params![folder, file, encoder.finish()?];
        self.execute("INSERT INTO manifests VALUES (?, ?, ?)", values)
    }

    pub fn remove_manifests(&self, folder: &str) -> io::Result<()> {
        self.execute("DELETE FROM manifests WHERE folder = ?", [folder])
    }

    fn execute(&self, sql: &str, values: impl rusqlite::Params) -> io::Result<()> {
        self.0.prepare_cached(sql).and_then(|mut it| it.execute(values)).map(drop).map_err(to_io)
    }

    fn one<T>(
        &self,
        sql: &str,
        values: impl rusqlite::Params,
        read: impl FnOnce(&Row) -> rusqlite::Result<T>,
    ) -> io::Result<Option<T>> {
        let found = self.0.prepare_cached(sql).and_then(|mut it| it.query_row(values, read));
        found.optional().map_err(to_io)
    }

    fn all<T>(
        &self,
        sql: &str,
        values: impl rusqlite::Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> io::Result<Vec<T>> {
        let mut query = self.0.prepare_cached(sql).map_err(to_io)?;
        query.query_map(values, read).and_then(Iterator::collect).map_err(to_io)
    }
}

fn chunk(row: &Row) -> rusqlite::Result<Chunk> {
    let extent = Extent { pack: row.get(3)?, start: offset(row, 4)?, length: row.get(5)? };
    Ok(Chunk { id: row.get(0)?, hash: row.get(1)?, size: row.get(2)?, extent })
}

fn offset(row: &Row, column: usize) -> rusqlite::Result<u64> {
    row.get(column).map(i64::cast_unsigned)
}

fn to_io(error: rusqlite::Error) -> io::Error {
    let is_full = error.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull);
    let kind = if is_full { ErrorKind::StorageFull } else { ErrorKind::Other };
    io::Error::new(kind, format!("cannot use the index of chunks: {error}"))
}
