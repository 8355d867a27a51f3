//! The records, in SQLite: which sandboxes and snapshots exist, whose they are, where their state
//! is, and how the dead ones ended.
//!
//! The daemon works from memory, and writes here only when one of those changes, so a call to a
//! sandbox that is awake never waits for the disk. Values of `envs` are never in the records.

mod records;
mod schema;

use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use crate::locked::Locked;

use anyhow::{Context, Result};
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, params};
use serde::de::DeserializeOwned;

pub use records::*;

/// The most tombstones kept, whatever their age.
const MAX_TOMBSTONES: u32 = 100_000;

#[derive(Clone, Copy)]
pub enum Durability {
    /// Survives a crash of the daemon.
    Lazy,
    /// Survives a power cut, and so do all earlier writes.
    Sure,
}

pub struct Store(Mutex<Connection>);

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let mut connection = Connection::open(path)?;
            schema::migrate(&mut connection)?;
            connection.pragma_update(None, "journal_mode", "WAL")?;
            anyhow::Ok(Self(Mutex::new(connection)))
        };
        open().with_context(|| format!("cannot open the records in {path:?}"))
    }

    pub fn save(&self, record: &Record, durability: Durability) -> Result<()> {
        let ended_at = record.ending.as_ref().map(|ending| ending.at.as_millisecond());
        let values =
            params![record.id, record.owner, record.name, ended_at, serde_json::to_string(record)?];
        self.writer(durability)?
            .prepare_cached(
                "INSERT OR REPLACE INTO sandboxes (id, owner, name, ended_at, record) \
             VALUES (?, ?, ?, ?, ?)",
            )?
            .execute(values)
            .context("saving the sandbox's record")?;
        Ok(())
    }

    /// Removes some snapshots and adds one, durably, and all or nothing.
    pub fn exchange_snapshots(&self, old: &[String], new: Option<&Snapshot>) -> Result<()> {
        let mut connection = self.writer(Durability::Sure)?;
        let transaction = connection.transaction()?;
        for id in old {
            transaction.execute("DELETE FROM snapshots WHERE id = ?", [id])?;
        }
        if let Some(new) = new {
            let values = params![new.id, serde_json::to_string(new)?];
            transaction.execute("INSERT INTO snapshots (id, record) VALUES (?, ?)", values)?;
        }
        transaction.commit().context("saving the snapshot's record")
    }

    pub fn save_token(&self, token: &Token) -> Result<()> {
        let insert = "INSERT OR REPLACE INTO tokens (name, record) VALUES (?, ?)";
        let values = params![token.name, serde_json::to_string(token)?];
        self.writer(Durability::Sure)?.execute(insert, values).map(drop).context("saving the token")
    }

    pub fn remove_token(&self, name: &str) -> Result<()> {
        let removed =
            self.writer(Durability::Sure)?.execute("DELETE FROM tokens WHERE name = ?", [name]);
        removed.map(drop).context("removing the token")
    }

    pub fn tokens(&self) -> Result<Vec<Token>> {
        self.read_all("SELECT record FROM tokens")
    }

    /// Makes all writes so far survive a power cut.
    pub fn flush(&self) -> Result<()> {
        let flushed = self.connection().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
        flushed.context("flushing the records")
    }

    /// The sandboxes that have not ended.
    pub fn live(&self) -> Result<Vec<Record>> {
        self.read_all("SELECT record FROM sandboxes WHERE ended_at IS NULL")
    }

    pub fn snapshots(&self) -> Result<Vec<Snapshot>> {
        self.read_all("SELECT record FROM snapshots")
    }

    /// The owner's ended sandbox with this id, or the last to end with this name.
    pub fn tombstone(&self, owner: &str, id_or_name: &str) -> Result<Option<Record>> {
        let connection = self.connection();
        let mut query = connection.prepare_cached(
            // With OR, SQLite would go through all of the owner's. Each save gives a row the highest
            // rowid, and by that order the index spares it going through all of one name.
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

    pub fn forget_ended_before(&self, time: Timestamp) -> Result<()> {
        self.writer(Durability::Lazy)?.execute(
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

    fn writer(&self, durability: Durability) -> Result<MutexGuard<'_, Connection>> {
        let level = match durability {
            Durability::Lazy => "NORMAL",
            Durability::Sure => "FULL",
        };
        let connection = self.connection();
        connection.pragma_update(None, "synchronous", level)?;
        Ok(connection)
    }

    fn connection(&self) -> MutexGuard<'_, Connection> {
        self.0.locked()
    }
}

fn parse<T: DeserializeOwned>(text: String) -> Result<T> {
    serde_json::from_str(&text).context("reading a record")
}
