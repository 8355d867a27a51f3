//! The records, in SQLite: which sandboxes exist, whose they are, and how the dead ones ended.
//!
//! The daemon works from memory and writes here only when a sandbox starts or ends, so no call
//! waits for the disk. Values of `envs` are never stored: only the sandbox itself has them.

mod schema;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

/// The most tombstones kept, whatever their age.
const MAX_TOMBSTONES: u32 = 100_000;

/// What is known of a sandbox, live or ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub owner: String,
    pub name: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub image: String,
    /// The content addresses of what the sandbox runs on.
    pub image_digest: String,
    pub agent_digest: String,
    pub languages: Vec<String>,
    pub cpus: f64,
    pub memory_mb: u64,
    pub disk_mb: u64,
    pub network: String,
    pub created_at: Timestamp,
    /// Without one, the sandbox ends some time after its last use.
    pub deadline: Option<Timestamp>,
    pub last_used: Timestamp,
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub at: Timestamp,
    pub reason: EndReason,
    /// What happened, in words.
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    Killed,
    Expired,
    Crashed,
}

impl EndReason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Killed => "killed",
            Self::Expired => "expired",
            Self::Crashed => "crashed",
        }
    }
}

pub struct Store(Mutex<Connection>);

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let mut connection = Connection::open(path)?;
            schema::migrate(&mut connection)?;
            connection.pragma_update(None, "journal_mode", "WAL")?;
            connection.pragma_update(None, "synchronous", "NORMAL")?;
            anyhow::Ok(Self(Mutex::new(connection)))
        };
        open().with_context(|| format!("cannot open the records in {path:?}"))
    }

    pub fn save(&self, record: &Record) -> Result<()> {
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
        Ok(())
    }

    /// The sandboxes that have not ended.
    pub fn live(&self) -> Result<Vec<Record>> {
        let connection = self.connection();
        let mut query =
            connection.prepare("SELECT record FROM sandboxes WHERE ended_at IS NULL")?;
        query.query_map([], |row| row.get(0))?.map(|text| parse(text?)).collect()
    }

    /// The owner's ended sandbox with this id, or the last to end with this name.
    pub fn tombstone(&self, owner: &str, id_or_name: &str) -> Result<Option<Record>> {
        let connection = self.connection();
        let mut query = connection.prepare_cached(
            "SELECT record FROM sandboxes WHERE owner = ?1 AND (id = ?2 OR name = ?2) AND \
             ended_at IS NOT NULL
             ORDER BY ended_at DESC LIMIT 1",
        )?;
        query.query_row([owner, id_or_name], |row| row.get(0)).optional()?.map(parse).transpose()
    }

    pub fn forget_ended_before(&self, time: Timestamp) -> Result<()> {
        self.connection().execute(
            "DELETE FROM sandboxes WHERE ended_at < ?1 OR ended_at <
             (SELECT ended_at FROM sandboxes ORDER BY ended_at DESC LIMIT 1 OFFSET ?2)",
            params![time.as_millisecond(), MAX_TOMBSTONES],
        )?;
        Ok(())
    }

    fn connection(&self) -> MutexGuard<'_, Connection> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn parse(text: String) -> Result<Record> {
    serde_json::from_str(&text).context("reading a sandbox's record")
}
