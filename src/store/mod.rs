//! The records, in SQLite: which sandboxes and snapshots exist, whose they are, where their state
//! is, and how past sandboxes ended.
//!
//! The daemon works from memory, and writes here only when one of those changes, so a call to a
//! sandbox that is awake never waits for the disk. Values of `envs` are never in the records.

mod records;
mod schema;

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use rusqlite::{Connection, OptionalExtension, params};
use serde::de::DeserializeOwned;

pub use records::*;

/// The most tombstones kept, whatever their age.
const MAX_TOMBSTONES: u32 = 100_000;

#[derive(Clone, Copy)]
pub enum Durability {
    /// Survives a crash of the daemon, and survives a power cut after the next [`Store::sync`].
    Unsynced,
    /// Survives a power cut, and so do all earlier writes.
    Synced,
}

/// Every method may block, so none is for the async runtime's own threads.
pub struct Store {
    connection: Mutex<Connection>,
    /// SQLite's write-ahead log. It is synced here rather than by SQLite, which would keep everyone
    /// else from the records for as long as a busy disk takes.
    log: File,
    unsynced: AtomicBool,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let mut connection = Connection::open(path)?;
            schema::migrate(&mut connection)?;
            connection.pragma_update(None, "journal_mode", "WAL")?;
            // The log is made at the first read.
            connection.execute_batch("PRAGMA synchronous = NORMAL; SELECT 1 FROM tokens")?;
            let log = File::open(path.with_extension("db-wal"))?;
            // What the last daemon wrote is about to be acted on.
            log.sync_data()?;
            anyhow::Ok(Self { connection: connection.into(), log, unsynced: false.into() })
        };
        open().with_context(|| format!("cannot open the records in {path:?}"))
    }

    /// Whether this error of ours means that the disk is full.
    pub fn is_disk_full(error: &(dyn std::error::Error + 'static)) -> bool {
        let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
        code == Some(rusqlite::ErrorCode::DiskFull)
    }

    pub fn save(&self, record: &Record, durability: Durability) -> Result<()> {
        let ended_at = record.ending.as_ref().map(|ending| ending.at.as_millisecond());
        let values =
            params![record.id, record.owner, record.name, ended_at, serde_json::to_string(record)?];
        self.connection()
            .prepare_cached(
                "INSERT OR REPLACE INTO sandboxes (id, owner, name, ended_at, record) \
             VALUES (?, ?, ?, ?, ?)",
            )?
            .execute(values)
            .context("saving the sandbox's record")?;
        self.written(durability)
    }

    /// For a sandbox that has moved to another host. It leaves no tombstone.
    pub fn remove(&self, id: &str) -> Result<()> {
        let removed = self.connection().execute("DELETE FROM sandboxes WHERE id = ?", [id]);
        removed.context("removing the sandbox's record")?;
        self.written(Durability::Synced)
    }

    /// Removes some snapshots and adds one, durably, and all or nothing.
    pub fn exchange_snapshots(&self, old: &[String], new: Option<&SnapshotRecord>) -> Result<()> {
        let mut connection = self.connection();
        let transaction = connection.transaction()?;
        for id in old {
            transaction.execute("DELETE FROM snapshots WHERE id = ?", [id])?;
        }
        if let Some(new) = new {
            let values = params![new.id, serde_json::to_string(new)?];
            transaction.execute("INSERT INTO snapshots (id, record) VALUES (?, ?)", values)?;
        }
        transaction.commit().context("saving the snapshot's record")?;
        drop(connection);
        self.written(Durability::Synced)
    }

    pub fn note_snapshot_use(&self, id: &str, time: Timestamp) -> Result<()> {
        let update =
            "UPDATE snapshots SET record = json_set(record, '$.last_used', ?) WHERE id = ?";
        self.connection().execute(update, [&time.to_string(), id])?;
        self.written(Durability::Unsynced)
    }

    pub fn save_token(&self, token: &Token) -> Result<()> {
        let insert = "INSERT OR REPLACE INTO tokens (name, record) VALUES (?, ?)";
        let values = params![token.name, serde_json::to_string(token)?];
        self.connection().execute(insert, values).context("saving the token")?;
        self.written(Durability::Synced)
    }

    pub fn remove_token(&self, name: &str) -> Result<()> {
        let removed = self.connection().execute("DELETE FROM tokens WHERE name = ?", [name]);
        removed.context("removing the token")?;
        self.written(Durability::Synced)
    }

    pub fn tokens(&self) -> Result<Vec<Token>> {
        self.read_all("SELECT record FROM tokens")
    }

    pub fn save_volume(&self, volume: &VolumeRecord) -> Result<()> {
        let insert = "INSERT OR REPLACE INTO volumes (id, record) VALUES (?, ?)";
        let values = params![volume.id, serde_json::to_string(volume)?];
        self.connection().execute(insert, values).context("saving the volume's record")?;
        self.written(Durability::Synced)
    }

    pub fn remove_volume(&self, id: &str) -> Result<()> {
        let removed = self.connection().execute("DELETE FROM volumes WHERE id = ?", [id]);
        removed.context("removing the volume's record")?;
        self.written(Durability::Synced)
    }

    pub fn volumes(&self) -> Result<Vec<VolumeRecord>> {
        self.read_all("SELECT record FROM volumes")
    }

    pub fn is_synced(&self) -> bool {
        !self.unsynced.load(Ordering::SeqCst)
    }

    /// Makes all writes so far survive a power cut.
    pub fn sync(&self) -> Result<()> {
        self.unsynced.store(false, Ordering::SeqCst);
        let synced = self.log.sync_data().context("syncing the records");
        synced.inspect_err(|_| self.unsynced.store(true, Ordering::SeqCst))
    }

    /// Moves all writes so far into the main file.
    pub fn flush(&self) -> Result<()> {
        let flushed = self.connection().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
        flushed.context("flushing the records")
    }

    /// The sandboxes that have not ended.
    pub fn live(&self) -> Result<Vec<Record>> {
        self.read_all("SELECT record FROM sandboxes WHERE ended_at IS NULL")
    }

    pub fn snapshots(&self) -> Result<Vec<SnapshotRecord>> {
        self.read_all("SELECT record FROM snapshots")
    }

    /// The owner's ended sandbox with this id, or the last to end with this name.
    pub fn tombstone(&self, owner: &str, id_or_name: &str) -> Result<Option<Record>> {
        let connection = self.connection();
        let mut query = connection.prepare_cached(
            // With OR, SQLite would scan all of the owner's rows. Each save gives a row the highest
            // rowid, so ordering by it lets the index avoid scanning all rows of one name.
            "SELECT record FROM (
                SELECT * FROM sandboxes WHERE +owner = ?1 AND id = ?2
                UNION ALL SELECT * FROM (
                    SELECT * FROM sandboxes WHERE owner = ?1 AND name = ?2
                    AND +ended_at IS NOT NULL ORDER BY rowid DESC LIMIT 1
                )
            ) WHERE +ended_at IS NOT NULL ORDER BY +ended_at DESC LIMIT 1",
        )?;
        query.query_row([owner, id_or_name], |row| row.get(0)).optional()?.map(parse).transpose()
    }

    pub fn tombstone_of_any_owner(&self, id: &str) -> Result<Option<Record>> {
        let query = "SELECT record FROM sandboxes WHERE id = ? AND ended_at IS NOT NULL";
        let found = self.connection().query_row(query, [id], |row| row.get(0)).optional()?;
        found.map(parse).transpose()
    }

    pub fn forget_ended_before(&self, time: Timestamp) -> Result<()> {
        self.connection().execute(
            "DELETE FROM sandboxes WHERE ended_at < ?1 OR ended_at <= (SELECT ended_at FROM sandboxes ORDER BY ended_at DESC LIMIT 1 OFFSET ?2)",
            params![time.as_millisecond(), MAX_TOMBSTONES],
        )?;
        Ok(())
    }

    fn read_all<T: DeserializeOwned>(&self, query: &str) -> Result<Vec<T>> {
        let connection = self.connection();
        let mut query = connection.prepare(query)?;
        query.query_map([], |row| row.get(0))?.map(|text| parse(text?)).collect()
    }

    fn written(&self, durability: Durability) -> Result<()> {
        self.unsynced.store(true, Ordering::SeqCst);
        match durability {
            Durability::Unsynced => Ok(()),
            Durability::Synced => self.sync(),
        }
    }

    fn connection(&self) -> MutexGuard<'_, Connection> {
        self.connection.lock()
    }
}

fn parse<T: DeserializeOwned>(text: String) -> Result<T> {
    serde_json::from_str(&text).context("reading a record")
}
